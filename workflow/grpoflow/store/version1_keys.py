"""The keys of version 1, which hashed the settings that differed from that version's defaults."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpoflow.config.adapters import CustomAdapterConfig
from grpoflow.config.block import Block
from grpoflow.config.engines import EngineConfig
from grpoflow.config.environments import package_of
from grpoflow.config.judges import ApiJudgeConfig
from grpoflow.config.settings import Arm
from grpoflow.config.tasks import PromptopsTaskConfig
from grpoflow.config.training import LOADING
from grpoflow.config.user_rewards import channel_of, is_function, model_and_label
from grpoflow.store.layout import Store
from grpoflow.store.spec import declaration
from grpoflow.study.rubric import SYSTEM
from grpoflow.study.setups import Setup
from grpoflow.system.hashing import digest

#: The default of each setting of version 1, by its class. A task's also has those of `TaskConfig`.
DEFAULTS = json.loads(Path(__file__).with_name("version1_defaults.json").read_bytes())
_ROWS = {"columns", "max_rows", "validation_share", "test_share", "max_prompt_tokens", "mbpp_splits", "verifiers"}
_ROWS |= {"problems", "gold_list", "decimal_comma"}
_PROMPT = {"kind", "system", "template", "thinking"}
_EPISODE = {"env", "env_args", "tools", "max_turns", "max_turn_tokens", "max_episode_tokens"}
_ENGINE = {"kind", "batch_size", "args", "cuda_graphs"}
_VERDICT = {"model", "structured", "temperature", "max_tokens", "max_tokens_field", "extra"}


def defaults_of(block: Block) -> dict[str, Any]:
    """The defaults that a block had in version 1."""
    return {
        key: value for each in reversed(type(block).__mro__) for key, value in DEFAULTS.get(each.__name__, {}).items()
    }


def differences(block: Block, include: Collection[str] | None = None, exclude: Collection[str] = ()) -> dict[str, Any]:
    """What version 1 hashed of a block: the settings that differed from its defaults."""
    defaults, found = defaults_of(block), dict[str, Any]()
    for name, value in block:
        if name in exclude or (include is not None and name not in include) or declaration(type(block), name)[1]:
            continue
        if isinstance(value, Block):
            found |= {name: inner} if (inner := differences(value)) else {}
        elif name not in defaults or value != defaults[name]:
            found[name] = value
    return found


@dataclass(frozen=True)
class Keys:
    """Each method gives the name under which version 1 stored a stage's result."""

    store: Store
    #: The user's files that are known by their text alone. See `version1._Memory.adopted`.
    adopted: Collection[str]

    def data(self, setup: Setup) -> str:
        study, task = self.store.study, setup.task
        files = [
            [study.data_digests[each] if isinstance(each, str) else differences(each) for each in sources]
            for sources in (task.data, task.test_data)
        ]
        settings = differences(task, _ROWS | _PROMPT) | ({"test_share": 1.0} if setup.is_suite else {})
        settings |= {name: True for name in ("keeps_columns", "keeps_demonstration") if getattr(setup, name)}
        return digest("prepare", 1, files, settings, study.model_listings[setup.model], setup.turn_tokens)

    def family(self, arm: Arm, seed: int, engine: EngineConfig, spelling: dict[str, Any]) -> str:
        setup, constant = Setup.of(arm), arm.train.schedule == "constant"
        reward = {
            name: value for name, value in differences(arm.reward).items() if arm.task.channels.get(name) != value
        }
        varied = {
            "advantage",
            "gradient_checkpointing",
            "save_every",
            "keep",
            *(("steps", "epochs") if constant else ()),
        }
        train = differences(arm.train, exclude=varied) | spelling | ({"trl": arm.trl} if arm.trl else {})
        own_code = {"advantage": arm.train.own_advantage, "loss_type": arm.train.own_loss}
        train |= {name: self._code(target, setup) for name, target in own_code.items() if target}
        blocks = [self._adapter(arm), reward, differences(arm.guardrail, exclude={"tied_steps"})]
        policy = self._policy(setup, "train", differences(engine, _ENGINE | {"sync", "sync_every"}))
        return digest("train", 1, seed, policy, self._scoring(setup), blocks, train)

    def samples(self, arm: Arm, setup: Setup, engine: EngineConfig, split: str, policy: dict[str, Any]) -> str:
        given = setup.eval
        sizes: list[Any] = [given.most_prompts(split), given.samples, given.temperature, setup.turn_tokens]
        filters = ({"top_p": given.top_p} if given.top_p != 1 else {}) | ({"top_k": given.top_k} if given.top_k else {})
        checkpoint, adapter = (list(policy.values()), self._adapter(arm)) if policy else (None, None)
        sampled = self._policy(setup, split, differences(engine, _ENGINE))
        return digest("sample", 1, checkpoint, adapter, split, sampled, sizes + ([filters] if filters else []))

    def scores(self, samples: str, setup: Setup, name: str) -> str:
        if name == "kl":
            return digest("score", 1, samples, "kl")
        if name in setup.eval.metrics:
            given = (self.data(setup.for_metrics), setup.task.reward_format)
            return digest("score", 1, samples, self._code(name, setup), given)
        scorer, reward = setup.scorers[name], setup.reward
        measures = [setup.eval.stories_per_set, reward.coverage_lambda, sorted(setup.reward_weights), reward.same_idea]
        measures += differences(reward, {"overlong_share"}).items()
        measures += ["one trainer_state"] if self.mentions(setup, "trainer_state") else []
        return digest("score", 1, samples, self._scoring(scorer), measures)

    def mentions(self, setup: Setup, word: str) -> bool:
        """Whether a word stands in the file of a reward function, or in one of its helpers."""
        study, files = self.store.study, [target.rpartition(":")[0] for target in setup.task.reward_functions]
        helpers = {value for file in files for value in study.helpers.get(file, {}).values()}
        return any(word in text and (name in files or digest(text) in helpers) for name, text in study.code.items())

    def _adapter(self, arm: Arm) -> dict[str, Any]:
        own = isinstance(arm.adapter, CustomAdapterConfig)
        return differences(arm.adapter) | ({"kind": self._code(arm.adapter.kind, Setup.of(arm))} if own else {})

    def _code(self, target: str, setup: Setup) -> str:
        file, _, name = target.rpartition(":")
        text, dependencies = self.store.study.code[file], self.store.study.dependencies(file, setup.files)
        whole = digest(text, dependencies)
        return digest(whole if dependencies and whole not in self.adopted else text, name)

    def _policy(self, setup: Setup, split: str, engine: dict[str, Any]) -> list[Any]:
        task, record = setup.task, self.store.data(setup).record
        prompt = differences(task, _PROMPT) | differences(setup.loading, LOADING)
        if task.has_turns:
            tools = [self._code(tool, setup) if is_function(tool) else tool for tool in task.tools]
            prompt["episodes"] = differences(task, _EPISODE) | {"tools": tools}
            if env := task.environment:
                package = package_of(env)
                named = [env, self.store.study.packages[package]] if package else self._code(env, setup)
                prompt["episodes"]["env"] = named
        return [self.store.model_id(setup.model), record.get("ids", {}).get(split, record["rows"]), prompt, engine]

    def _scoring(self, setup: Setup) -> list[Any]:
        study = self.store.study
        judge: object = None
        if setup.uses_judge and isinstance(setup.judge, ApiJudgeConfig):
            judge = [setup.judge.source, differences(setup.judge, _VERDICT), SYSTEM, study.rubric_of(setup.judge)]
        elif setup.uses_judge and not isinstance(setup.judge, ApiJudgeConfig):
            judge = study.weights_of(setup.judge).numbers
        task = differences(setup.task, exclude={"data", "test_data"} | _ROWS | _EPISODE)
        if setup.task.reward:
            task["reward"] = {self._reward(name, setup): weight for name, weight in setup.task.reward.items()}
        if isinstance(setup.task, PromptopsTaskConfig):
            frozen = setup.task.frozen
            task["frozen"] = [frozen.max_tokens, frozen.temperature, differences(frozen.engine, _ENGINE)]
        return [task, judge, [self.store.model_id(name) for name in study.scoring_models(setup)]]

    def _reward(self, name: str, setup: Setup) -> str:
        if is_function(name):
            return self._code(name, setup)
        model, label = model_and_label(name)
        return digest(self.store.model_id(model), label, channel_of(name))
