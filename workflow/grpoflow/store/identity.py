"""The spec of each stage, from a study's settings.

Which settings a spec holds follows from their own declarations (`config/stages.py`). This file resolves the unset ones,
so that two spellings of one experiment give one spec, and puts digests in place of the names of files and models.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from grpoflow.config.adapters import AdapterConfig, CustomAdapterConfig
from grpoflow.config.block import Block
from grpoflow.config.engines import EngineConfig
from grpoflow.config.environments import package_of
from grpoflow.config.gates import gate_weights
from grpoflow.config.judges import ApiJudgeConfig
from grpoflow.config.settings import Arm
from grpoflow.config.stages import PREPARE, SAMPLE, SCORE, TRAIN
from grpoflow.config.user_rewards import channel_of, is_function, model_and_label
from grpoflow.store.spec import Spec, declared, values_before
from grpoflow.study import idle
from grpoflow.study.plan import micro_batch_size, user_code
from grpoflow.study.resolved import Study
from grpoflow.study.rubric import SYSTEM
from grpoflow.study.setups import Setup
from grpoflow.system.hashing import digest

#: Raise these when a verifier judges some answer otherwise, or the reader reads some file otherwise. Stored samples
#: are then scored again, and stored runs and splits are kept and marked.
VERIFIER_VERSION, READER_VERSION = 3, 3

Entries = dict[str, Any]


@dataclass(frozen=True)
class Specs:
    """`model_id` gives a model's revision or content, or None until it is pinned."""

    study: Study
    model_id: Callable[[str], str | None]

    def data(self, setup: Setup) -> Spec:
        """The spec of a task's splits. The model is in it because its tokenizer says which prompts fit."""
        task, digests = setup.task, self.study.data_digests
        settings = declared(PREPARE, task=task) | {"task.max_turn_tokens": None, "train.max_tokens": setup.turn_tokens}
        flags = {name: True for name in ("is_suite", "keeps_columns", "keeps_demonstration") if getattr(setup, name)}
        content: Entries = {
            f"task.{key}": [
                digests[each] if isinstance(each, str) else each.model_dump() for each in getattr(task, key)
            ]
            for key in ("data", "test_data")
        }
        files = {name: digests[name] for name in (*task.data, *task.test_data) if isinstance(name, str)}
        return Spec.of("prepare", settings | flags, content | {"model": self.model_id(setup.model)}, files=files)

    def run(self, name: str, arm: Arm, engine: EngineConfig, rows: str | None) -> Spec:
        """The spec of an arm's runs, without their seed and the policies that they start from.

        `engine` is resolved, and `rows` is the digest of the training split.
        """
        if arm.is_external:
            return self._external_run(arm, engine, rows)
        setup, train = Setup.of(arm), arm.train
        without = {key for key, _ in (*idle.for_other_arms(arm), *idle.in_training(arm), *idle.in_scoring(setup))}
        without |= {"eval", "adapter", *(() if setup.uses_judge else ("judge",))}
        settings = declared(TRAIN, without, arm=arm.changed({"engine": engine}))
        resolved = {
            "train.steps": None if train.epochs else train.steps,
            "train.advantage.kind": train.estimator.rpartition(":")[2],
            "train.loss_type": train.loss.rpartition(":")[2],
            "train.average_over": train.averaging,
            "train.epsilon": train.epsilon or 0.2,
            "train.epsilon_high": train.epsilon_high or (5.0 if train.loss == "cispo" else train.epsilon or 0.2),
            # The number of processes is in no spec, so this is the size that one process would take.
            "train.micro_batch_size": micro_batch_size(arm.changed({"resources.processes": 1, "resources.nodes": 1})),
            "reward.tau": self.study.tau(setup),
            "engine.sync": engine.sync_for(arm.adapter.vllm_form == "whole"),
            **{f"reward.{channel}": weight for channel, weight in (arm.task.CHANNELS | arm.reward.given).items()},
        }
        settings |= {key: value for key, value in resolved.items() if key.removesuffix(".kind") not in without}
        settings |= _adapter(arm.adapter) | _episodes(setup) | _scoring(setup)
        for key, function in train.functions.items():  # `_code` knows each by its name and its text
            settings = {name: value for name, value in settings.items() if not name.startswith(f"train.{key}.")}
            settings |= {f"train.{key}.kind": function.kind.rpartition(":")[2]} if key != "loss_type" else {}
            settings |= _options(f"train.{key}", function.options)
        code = [(key, target) for key, target in user_code(arm) if not key.startswith("eval.")]
        content = {"model": self.model_id(arm.model), "rows": rows} | self._code(code, setup)
        content |= {"teacher": self.model_id(arm.teacher_model)} if arm.teacher_model else {}
        data = self.data(setup)
        return Spec.of(
            "train",
            settings,
            content | self._package(setup) | self._scorers(setup),
            files=data.notes["files"] | self._files(code, setup),
            data=data.settings,
            seeds=None if self.study.sets_seeds else self.study.seeds,
            defaults=sorted(_at_default(arm, "", self.study.written.get(name))),
            before=values_before(TRAIN | PREPARE, arm, ["eval"]),
            saving=[train.save_every, train.keep],
        )

    def _external_run(self, arm: Arm, engine: EngineConfig, rows: str | None) -> Spec:
        """The engine is that of evaluation. A checkpoint's content joins the spec with its seed."""
        settings: Entries = {"train.steps": 1, "train.schedule": "constant", "engine.kind": engine.kind}
        content: Entries = {"model": self.model_id(arm.model)}
        files = self.study.command_files(arm)
        if arm.command:
            settings |= {"command": arm.command} | {
                f"task.{key}": getattr(arm.task, key) for key in ("system", "template")
            }
            content |= {"rows": rows, "the command's files": digest(sorted(files.values()))}
            for script in self.study.scripts(arm):
                content |= {f"the version of {name}": own for name, own in self.study.imported.get(script, {}).items()}
        return Spec.of("train", settings, content, files=files, defaults=[], before={}, saving=[1, None])

    def samples(self, arm: Arm, setup: Setup, engine: EngineConfig, split: str, rows: str, policy: Entries) -> Spec:
        """The spec of the samples of a held-out split. `policy` names a checkpoint, and is empty for the base model."""
        without = {
            "eval.engine",
            "eval.task",
            "train.max_tokens",
            "eval.prompts" if split == "test" else "eval.test_prompts",
        }
        without |= {key for key, _ in idle.without_turns(setup)}
        settings = declared(SAMPLE, without, task=setup.task, train=setup.loading, eval=setup.eval, engine=engine)
        settings |= {"split": split, "eval.max_tokens": setup.max_tokens} | _episodes(setup)
        code = [(f"task.{key}", target) for key, target in setup.task.episode_code]
        if policy:
            settings |= _adapter(arm.adapter)
            code += [(key, target) for key, target in user_code(arm) if key == "adapter.kind"]
        content = {"model": self.model_id(setup.model), "rows": rows, "checkpoint": policy}
        content |= self._code(code, setup) | self._package(setup)
        return Spec.of("sample", settings, content, files=self._files(code, setup))

    def scores(self, samples: str, scorer: Setup) -> Spec:
        """The spec of the task's own scores of some samples."""
        without = {
            "eval.judge",
            *(key for key, _ in idle.in_scoring(scorer)),
            *(() if scorer.uses_judge else ["judge"]),
        }
        settings = declared(SCORE, without, task=scorer.task, reward=scorer.reward, judge=scorer.judge)
        settings = {key: value for key, value in settings.items() if key.partition(".")[0] not in without}
        settings |= {"eval.set_size": scorer.eval.stories_per_set, "channels": sorted(scorer.reward_weights)}
        code = [("task.reward", target) for target in scorer.task.reward_functions]
        content = {"samples": samples} | self._code(code, scorer) | self._scorers(scorer)
        content |= {"verifier": VERIFIER_VERSION} if scorer.uses_verifier else {}
        if self.study.sets_scale(scorer):
            anchor = self.study.anchor_of(scorer)
            content["eval.anchor"] = self.anchor(anchor, anchor.eval.temperature).key
        return Spec.of("score", settings | _scoring(scorer), content, files=self._files(code, scorer))

    def anchor(self, setup: Setup, temperature: float | None) -> Spec:
        """The spec of the untrained model's completions, on which a judge's scale and `reward.tau` are set."""
        settings = declared(SAMPLE, dict(idle.without_turns(setup)), task=setup.task, train=setup.loading)
        settings |= {"temperature": temperature, "train.max_tokens": setup.max_tokens} | _episodes(setup)
        code = [(f"task.{key}", target) for key, target in setup.task.episode_code]
        return Spec.of(
            "anchor", settings, {"rows": self.data(setup).key} | self._code(code, setup) | self._package(setup)
        )

    def metric(self, samples: str, setup: Setup, target: str) -> Spec:
        """The spec of the scores that one of `eval.metrics` gives."""
        code = [("eval.metrics", target)]
        settings = {"metric": channel_of(target), "task.reward_format": setup.task.reward_format}
        settings |= _options(f"eval.metrics.{channel_of(target)}", setup.eval.metrics[target])
        content = {"samples": samples, "rows": self.data(setup.for_metrics).key} | self._code(code, setup)
        return Spec.of("score", settings, content, files=self._files(code, setup))

    def kl(self, samples: str) -> Spec:
        """The spec of the samples' KL divergence from their run's start."""
        return Spec.of("score", {"metric": "kl"}, {"samples": samples})

    def _code(self, code: Iterable[tuple[str, str]], setup: Setup) -> Entries:
        """A function is known by its name and what it can reach, so that moving the file reruns nothing."""
        found, study = Entries(), self.study
        for key, file, name in ((key, *target.rpartition(":")[::2]) for key, target in code):
            found[f"{key} {name}"] = study.code_id(f"{file}:{name}", setup.files)
            found |= {f"the version of {package}": own for package, own in study.imported.get(file, {}).items()}
        return found

    def _files(self, code: Iterable[tuple[str, str]], setup: Setup) -> dict[str, str]:
        """The digest of each file behind `_code`, by its name."""
        found: dict[str, str] = {}
        for file in (target.rpartition(":")[0] for _, target in code):
            found |= {file: digest(self.study.code[file])} | self.study.helpers.get(file, {})
            found |= self.study.declared_files(setup.files)
        return found

    def _package(self, setup: Setup) -> Entries:
        package = package_of(setup.task.environment or "")
        return {f"the version of {package}": self.study.packages[package]} if package else {}

    def _scorers(self, setup: Setup) -> Entries:
        """The models and the rubric that score completions."""
        found: Entries = {"embedder": self.model_id(setup.embedder)} if setup.uses_embedder else {}
        found |= {"task.frozen.model": self.model_id(setup.frozen_model)} if setup.frozen_model else {}
        for reward in (reward for reward in setup.task.reward if not is_function(reward)):
            found[f"task.reward {channel_of(reward)}"] = self.model_id(model_and_label(reward)[0])
        if setup.uses_judge and isinstance(setup.judge, ApiJudgeConfig):
            found["judge.rubric"] = digest(SYSTEM, self.study.rubric_of(setup.judge))
        elif setup.uses_judge and not isinstance(setup.judge, ApiJudgeConfig):
            weights = self.study.weights_of(setup.judge)
            found["judge.weights"] = digest(weights.numbers)
            found |= {f"the judge's {role}": self.model_id(name) for role, name in weights.models.items()}
        if setup.has_fitted_gates:
            gates = gate_weights()
            found["the gates' weights"] = digest(gates.model_dump(include={"gates"}))
            found["the gates' embedder"] = self.model_id(gates.embedder)
        return found


def _adapter(adapter: AdapterConfig) -> Entries:
    settings = declared(SAMPLE, adapter=adapter)
    if positions := adapter.positions:
        counts = (f"{side}{count}" for side, count in zip("fl", positions, strict=True) if count)
        settings["adapter.position"] = "+".join(counts).replace(f"f{2**31}", "prefill")
    if isinstance(adapter, CustomAdapterConfig):
        settings["adapter.kind"] = adapter.kind.rpartition(":")[2]
    return settings


def _options(prefix: str, options: Mapping[str, Any]) -> Entries:
    """A spec leaves out what is None, but a function's own default for an option may be something else."""
    return {f"{prefix}.{name}": "null" if value is None else value for name, value in options.items()}


def _episodes(setup: Setup) -> Entries:
    task, env = setup.task, setup.task.environment
    if not task.has_turns:
        return {}
    tools = [tool.rpartition(":")[2] for tool in task.tools]
    named = env.rpartition(":")[2] if env and is_function(env) else env
    return {"task.tools": tools, "task.env": named, "task.max_turn_tokens": setup.turn_tokens}


def _scoring(setup: Setup) -> Entries:
    settings: Entries = {f"task.reward.{name}": weight for name, weight in setup.task.reward_channels.items()}
    for function in setup.task.reward_functions:
        settings |= _options(f"task.reward.{channel_of(function)}", setup.task.options_of(function))
    if not setup.task.reward_functions:  # it then serves `eval.metrics` alone
        settings["task.reward_format"] = None
    if setup.uses_judge and isinstance(setup.judge, ApiJudgeConfig):
        settings["judge.provider"] = setup.judge.source
    return settings


def _at_default(block: Block, prefix: str, written: list[str] | None) -> Iterator[str]:
    """The names of the settings that the study leaves unset, or gives their default values."""
    for name, value in (pair for pair in block if pair[0] in type(block).model_fields):  # an option has no default
        if isinstance(value, Block):
            yield from _at_default(value, f"{prefix}{name}.", written)
        elif value == type(block).model_fields[name].default or (written is not None and prefix + name not in written):
            yield prefix + name
