"""Migrates a store of version 1, which commits 9ec5183 and 28fd714 wrote. No other file knows their keys.

Such a key hashed the settings that differed from that version's defaults, and nothing recorded them, so a stored result
can be identified only by working out the old key of a wanted one. What no study has asked for yet stays where it is,
and is migrated when one does.
"""

import functools
import itertools
import json
import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, TypeVar

from grpoflow.config.adapters import CustomAdapterConfig
from grpoflow.config.block import Block
from grpoflow.config.engines import EngineConfig
from grpoflow.config.environments import package_of
from grpoflow.config.judges import ApiJudgeConfig
from grpoflow.config.settings import Arm
from grpoflow.config.tasks import PromptopsTaskConfig
from grpoflow.config.training import LOADING
from grpoflow.config.user_rewards import channel_of, is_function, model_and_label
from grpoflow.store.artifact import Artifact, Prepared
from grpoflow.store.formats import Damaged, read_record
from grpoflow.store.layout import ArmStore, Store
from grpoflow.store.run import Run
from grpoflow.store.seals import Stored
from grpoflow.store.spec import declaration
from grpoflow.study.layers import flattened
from grpoflow.study.models import content_id, listing
from grpoflow.study.plan import auto_obstacle, user_code
from grpoflow.study.resolved import Study
from grpoflow.study.rubric import SYSTEM
from grpoflow.study.setups import Setup
from grpoflow.system.files import remove
from grpoflow.system.hashing import digest, file_digests
from grpoflow.system.locks import lease

log = logging.getLogger(__name__)

B = TypeVar("B", bound=Block)

#: The default of each setting of version 1, by its class. A task's also has those of `TaskConfig`.
_DEFAULTS = json.loads(Path(__file__).with_name("version1_defaults.json").read_bytes())
_ROWS = {"columns", "max_rows", "validation_share", "test_share", "max_prompt_tokens", "mbpp_splits", "verifiers"}
_ROWS |= {"problems", "gold_list", "decimal_comma"}
_PROMPT = {"kind", "system", "template", "thinking"}
_EPISODE = {"env", "env_args", "tools", "max_turns", "max_turn_tokens", "max_episode_tokens"}
_ENGINE = {"kind", "batch_size", "args", "cuda_graphs"}
_VERDICT = {"model", "structured", "temperature", "max_tokens", "max_tokens_field", "extra"}
#: The ways in which `aggregation` and `scale_rewards` chose an estimator.
_SUMMED = {"aggregation": "sum_then_normalize"}
_SPELLINGS: dict[str, list[dict[str, str]]] = {
    "gdpo": [{}],
    "grpo": [_SUMMED, _SUMMED | {"scale_rewards": "group"}],
    "lite_ppo": [_SUMMED | {"scale_rewards": "batch"}],
    "dr_grpo": [_SUMMED | {"scale_rewards": "none"}],
}


def upgraded_study(record: dict[str, Any]) -> dict[str, Any]:
    """The content of a `store/study.json` in today's format."""
    if "format" in record:
        return record
    starts = {}
    for arm in record["arms"].values():
        given = {key: arm["train"].pop(key, None) for key in ("aggregation", "scale_rewards")}
        chosen = {key: value for key, value in given.items() if value not in (None, "normalize_then_sum")}
        if chosen:
            arm["train"]["advantage"] = next(kind for kind, spellings in _SPELLINGS.items() if chosen in spellings)
        for name in filter(record["data_digests"].__contains__, (arm["init_from"], arm["teacher"])):
            starts[name] = {"id": record["data_digests"][name], "former_ids": []}
    return {"format": 2, "starts": starts, **record, "judge_weights": record["weights"]}


def migrate(store: Store, earlier: Iterable[Study], write: bool) -> None:
    """Give today's keys to what version 1 stored for this study, and for the `earlier` ones that ran in its results.

    Unless it may `write`, it only fills `store.unmigrated`, through which readers find everything where it still is.
    """
    if not _has_version1(store):
        return
    memory = _Memory(store)
    # A run may have been stored when the study's unset settings had other defaults.
    studies = [(_with_helpers(each, store.study), True) for each in earlier] + [
        (store.study, False),
        (store.study, True),
    ]
    seen = []
    for study, old_defaults in studies:
        arms = {name: _as_version1(arm, old_defaults) for name, arm in study.arms.items()}
        if (arms, study.model_listings, study.data_digests) not in seen:
            seen.append((arms, study.model_listings, study.data_digests))
            _Migration(study, arms, store, memory).plan()
    if write:
        with lease(store.common / "migration"):
            memory.write()
            for target, old in store.unmigrated.items():
                _move(old, target)
        store.unmigrated.clear()
        for name in ("stamps", "done"):
            remove(store.root / name)


def _has_version1(store: Store) -> bool:
    """Only today's artifacts are folders with a spec."""
    runs = (path for path in store.common.glob("runs/*/[0-9]*") if len(path.name) < 7)
    data = (path for path in store.root.glob("data/*/splits.json") if not path.with_name("spec.json").exists())
    files = (store.common.glob(f"{kind}/[!.]*.json") for kind in ("samples", "scores"))
    return any(itertools.chain(runs, data, *files))


def _move(old: Artifact, target: Path) -> None:
    """Each step is a rename, so a migration that is killed loses nothing and goes on at the next start."""
    if target.exists() or not old.folder.exists():  # another job has been quicker
        return
    if old.spec.stage in ("sample", "score"):
        old.spec.write(target.parent)
        for source, copy in ((old.stored.seal, Stored(target).seal), (old.path, target)):
            with suppress(FileNotFoundError):
                source.rename(copy)
        remove(old.path.with_name(f".{old.path.name}.lock"))
        return
    with lease(old.folder.parent):  # a job of the earlier release may still be training it
        if isinstance(old, Prepared):
            Stored(old.path, copied=True).write_record(old.record | {"digests": old.digests}, indent=2)
        old.spec.write(old.folder)
        target.parents[1].mkdir(parents=True, exist_ok=True)
        old.folder.rename(target.parent)
    remove(Run.at(old.folder, old.spec).attempt_mark)
    with suppress(OSError):
        old.folder.parent.rmdir()


def _defaults(block: Block) -> dict[str, Any]:
    return {
        key: value for each in reversed(type(block).__mro__) for key, value in _DEFAULTS.get(each.__name__, {}).items()
    }


def _as_version1(block: B, old_defaults: bool) -> B:
    """Settings as version 1 could have had them: the newer ones at their earlier values, and perhaps its defaults."""
    defaults, changes = _defaults(block), dict[str, Any]()
    for name, value in block:
        if isinstance(value, Block):
            changes[name] = _as_version1(value, old_defaults)
        elif before := declaration(type(block), name)[1]:
            changes[name] = before.value
        elif old_defaults and name in defaults and name not in block.model_fields_set:
            changes[name] = defaults[name]
    return block.model_copy(update=changes)


def _changed(block: Block, include: Collection[str] | None = None, exclude: Collection[str] = ()) -> dict[str, Any]:
    """What version 1 hashed of a block: the settings that differed from its defaults."""
    defaults, found = _defaults(block), dict[str, Any]()
    for name, value in block:
        if name in exclude or (include is not None and name not in include) or declaration(type(block), name)[1]:
            continue
        if isinstance(value, Block):
            found |= {name: inner} if (inner := _changed(value)) else {}
        elif name not in defaults or value != defaults[name]:
            found[name] = value
    return found


def _as_accepted(arm: Arm) -> Arm:
    """With one update on each batch, `cispo` and `sapo` are refused now. They gave the gradients of these losses."""
    same = {"cispo": "dapo", "sapo": "grpo"}.get(arm.train.loss_type) if arm.train.is_on_policy else None
    return arm.changed({"train.loss_type": same}) if same else arm


def _engines(engine: EngineConfig) -> list[EngineConfig]:
    """An engine under each name that version 1 may have known it by."""
    kinds = [engine.kind, "auto", *(engine.resolved(suits).kind for suits in (False, True))]
    return [engine.of_kind(kind) for kind in dict.fromkeys(kinds)]


def _with_helpers(earlier: Study, study: Study) -> Study:
    """Commit 9ec5183 recorded neither a file's imports nor a saved policy's own id, so those of today stand in."""
    same = [
        file for file in study.helpers.keys() - earlier.helpers.keys() if earlier.code.get(file) == study.code[file]
    ]
    starts = {name: own for name, own in study.starts.items() if earlier.data_digests.get(name) in own.former_ids}
    helpers = {file: study.helpers[file] for file in same}
    changes: dict[str, Any] = {
        "helpers": earlier.helpers | helpers,
        "starts": earlier.starts | starts,
        "common_store": study.common_store,
    }
    if same:  # nor could it declare files
        arms = {name: arm.changed({"files": study.arms.get(name, arm).files}) for name, arm in earlier.arms.items()}
        changes |= {"code": study.code | earlier.code, "arms": arms, "files": study.files}
    return earlier.model_copy(update=changes)


class _Memory:
    """`store/released.json`: what a later migration needs to know, once the study of version 1 is no longer there."""

    def __init__(self, store: Store) -> None:
        self._stored = Stored(store.root / "released.json", copied=True)
        self._record = read_record(self._stored.path) if self._stored.path.exists() else {}
        #: For each file's text together with what it imports and reads, the hash of its text alone.
        self.adopted: dict[str, str] = dict(self._record.get("adopted", {}))
        #: Each `train.save_every` with its `train.keep` that a stored run may have.
        self.savings = {tuple(saving) for saving in self._record.get("savings", ())}
        for path in store.common.glob("runs/*/[0-9]*/beginning.json"):
            with suppress(Damaged, KeyError):
                began = read_record(path)
                self.savings.add((began["save_every"], began["keep"]))
        #: The paths that are to be moved.
        self.taken: set[Path] = set()
        self.warnings: list[str] = []
        #: The pins of commit 9ec5183 that are to be given their model's content, and that model's folder.
        self.pins: dict[Path, str] = {}

    def adopt(self, study: Study, file: str, dependencies: dict[str, str]) -> None:
        """Commit 9ec5183 keyed a file by its text alone. Its runs go to the first dependencies seen with that text."""
        source = digest(study.code[file])
        if source not in self.adopted.values():
            self.adopted[digest(study.code[file], dependencies)] = source
            if dependencies:
                names = ", ".join(name.removeprefix("files: ") for name in dependencies)
                self.warnings.append(
                    f"{file} depends on {names}, which an earlier release did not record. Its runs adopt these files "
                    f"as they are now; if one has changed since those runs, edit {file} to train them anew"
                )

    def write(self) -> None:
        for warning in self.warnings:
            log.warning("warning: %s", warning)
        record = self._record | {"adopted": self.adopted, "savings": sorted(map(list, self.savings), key=str)}
        if record != self._record:
            self._stored.write_record(record, indent=2)
        for path, folder in self.pins.items():  # so that the model keeps its id when a README in it is edited
            content = {"content": content_id(file_digests(Path(folder)))}
            Stored(path, copied=True).write_record(read_record(path) | content, indent=2)


@dataclass(frozen=True)
class _Keys:
    """Version 1's keys."""

    store: Store
    #: The user's files that are known by their text alone. See `_Memory.adopted`.
    adopted: Collection[str]

    def data(self, setup: Setup) -> str:
        study, task = self.store.study, setup.task
        files = [
            [study.data_digests[each] if isinstance(each, str) else _changed(each) for each in sources]
            for sources in (task.data, task.test_data)
        ]
        settings = _changed(task, _ROWS | _PROMPT) | ({"test_share": 1.0} if setup.is_suite else {})
        settings |= {name: True for name in ("keeps_columns", "keeps_demonstration") if getattr(setup, name)}
        return digest("prepare", 1, files, settings, study.model_listings[setup.model], setup.turn_tokens)

    def family(self, arm: Arm, seed: int, engine: EngineConfig, spelling: dict[str, Any]) -> str:
        setup, constant = Setup.of(arm), arm.train.schedule == "constant"
        reward = {name: value for name, value in _changed(arm.reward).items() if arm.task.channels.get(name) != value}
        varied = {
            "advantage",
            "gradient_checkpointing",
            "save_every",
            "keep",
            *(("steps", "epochs") if constant else ()),
        }
        train = _changed(arm.train, exclude=varied) | spelling | ({"trl": arm.trl} if arm.trl else {})
        own_code = {"advantage": arm.train.own_advantage, "loss_type": arm.train.own_loss}
        train |= {name: self._code(target, setup) for name, target in own_code.items() if target}
        blocks = [self._adapter(arm), reward, _changed(arm.guardrail, exclude={"tied_steps"})]
        policy = self._policy(setup, "train", _changed(engine, _ENGINE | {"sync", "sync_every"}))
        return digest("train", 1, seed, policy, self._scoring(setup), blocks, train)

    def samples(self, arm: Arm, setup: Setup, engine: EngineConfig, split: str, policy: dict[str, Any]) -> str:
        given = setup.eval
        sizes: list[Any] = [given.most_prompts(split), given.samples, given.temperature, setup.turn_tokens]
        filters = ({"top_p": given.top_p} if given.top_p != 1 else {}) | ({"top_k": given.top_k} if given.top_k else {})
        checkpoint, adapter = (list(policy.values()), self._adapter(arm)) if policy else (None, None)
        sampled = self._policy(setup, split, _changed(engine, _ENGINE))
        return digest("sample", 1, checkpoint, adapter, split, sampled, sizes + ([filters] if filters else []))

    def scores(self, samples: str, setup: Setup, name: str) -> str:
        if name == "kl":
            return digest("score", 1, samples, "kl")
        if name in setup.eval.metrics:
            given = (self.data(setup.for_metrics), setup.task.reward_format)
            return digest("score", 1, samples, self._code(name, setup), given)
        scorer, reward = setup.scorers[name], setup.reward
        measures = [setup.eval.stories_per_set, reward.coverage_lambda, sorted(setup.reward_weights), reward.same_idea]
        measures += _changed(reward, {"overlong_share"}).items()
        measures += ["one trainer_state"] if self.mentions(setup, "trainer_state") else []
        measures += [("verifier", 2)] if setup.uses_verifier else []
        return digest("score", 1, samples, self._scoring(scorer), measures)

    def mentions(self, setup: Setup, word: str) -> bool:
        """Whether a word stands in the file of a reward function, or in one of its helpers."""
        study, files = self.store.study, [target.rpartition(":")[0] for target in setup.task.reward_functions]
        helpers = {value for file in files for value in study.helpers.get(file, {}).values()}
        return any(word in text and (name in files or digest(text) in helpers) for name, text in study.code.items())

    def _adapter(self, arm: Arm) -> dict[str, Any]:
        own = isinstance(arm.adapter, CustomAdapterConfig)
        return _changed(arm.adapter) | ({"kind": self._code(arm.adapter.kind, Setup.of(arm))} if own else {})

    def _code(self, target: str, setup: Setup) -> str:
        file, _, name = target.rpartition(":")
        text, dependencies = self.store.study.code[file], self.store.study.dependencies(file, setup.files)
        whole = digest(text, dependencies)
        return digest(whole if dependencies and whole not in self.adopted else text, name)

    def _policy(self, setup: Setup, split: str, engine: dict[str, Any]) -> list[Any]:
        task, record = setup.task, self.store.data(setup).record
        prompt = _changed(task, _PROMPT) | _changed(setup.loading, LOADING)
        if task.has_turns:
            tools = [self._code(tool, setup) if is_function(tool) else tool for tool in task.tools]
            prompt["episodes"] = _changed(task, _EPISODE) | {"tools": tools}
            if env := task.environment:
                package = package_of(env)
                named = [env, self.store.study.packages[package]] if package else self._code(env, setup)
                prompt["episodes"]["env"] = named
        return [self.store.model_id(setup.model), record.get("ids", {}).get(split, record["rows"]), prompt, engine]

    def _scoring(self, setup: Setup) -> list[Any]:
        study = self.store.study
        judge: object = None
        if setup.uses_judge and isinstance(setup.judge, ApiJudgeConfig):
            judge = [setup.judge.source, _changed(setup.judge, _VERDICT), SYSTEM, study.rubric_of(setup.judge)]
        elif setup.uses_judge and not isinstance(setup.judge, ApiJudgeConfig):
            judge = study.weights_of(setup.judge).model_dump(exclude={"credit", "embedder", "language_model"})
        task = _changed(setup.task, exclude={"data", "test_data"} | _ROWS | _EPISODE)
        if setup.task.reward:
            task["reward"] = {self._reward(name, setup): weight for name, weight in setup.task.reward.items()}
        if isinstance(setup.task, PromptopsTaskConfig):
            frozen = setup.task.frozen
            task["frozen"] = [frozen.max_tokens, frozen.temperature, _changed(frozen.engine, _ENGINE)]
        return [task, judge, [self.store.model_id(name) for name in study.scoring_models(setup)]]

    def _reward(self, name: str, setup: Setup) -> str:
        if is_function(name):
            return self._code(name, setup)
        model, label = model_and_label(name)
        return digest(self.store.model_id(model), label, channel_of(name))


class _Migration:
    """Finds what version 1 stored for one study, whose `arms` are as that version had them."""

    def __init__(self, study: Study, arms: dict[str, Arm], store: Store, memory: _Memory) -> None:
        self._arms, self._memory = arms, memory
        # What had its version 1 default counts as unset, whether or not the study wrote it out.
        written = {name: list(flattened(_changed(arm))) for name, arm in arms.items()}
        accepted = {name: _as_accepted(arm) for name, arm in arms.items()}
        self._store = Store(study.model_copy(update={"arms": accepted, "written": written}))
        self._store.unmigrated = store.unmigrated
        self._keys = _Keys(self._store, memory.adopted)
        memory.savings |= {(arm.train.save_every, arm.train.keep) for arm in arms.values()}

    def plan(self) -> None:
        store, study = self._store, self._store.study
        for name, listed in study.model_listings.items():
            with suppress(Damaged):
                if (
                    "content" not in read_record(store.pin(name))
                    and Path(name).is_dir()
                    and listing(Path(name)) == listed
                ):
                    self._memory.pins[store.pin(name)] = name
        for name in TopologicalSorter({name: study.parents(name) for name in study.arms}).static_order():
            for setup in Setup.of(self._arms[name]).with_data:
                data = store.data(setup)
                old = replace(data, path=store.root / "data" / self._keys.data(setup) / "splits.json")
                with suppress(Damaged):
                    if store.model_id(setup.model) and not data.folder.exists() and old.digests:
                        self._add(old, data)
            for seed in study.seeds_of(name) if (arm := store.arm(name)).is_ready else ():
                self._runs(arm, seed)
                self._evaluations(arm, seed)

    def _add(self, old: Artifact, new: Artifact) -> None:
        if not new.path.exists() and self._memory.taken.isdisjoint((old.path, new.path)):
            self._memory.taken.add(old.path)
            self._store.unmigrated[new.path] = old

    def _runs(self, arm: ArmStore, seed: int) -> None:
        """A run of every length, under every spelling that version 1 took for another experiment."""
        old = self._arms[arm.name].changed({"train.steps": arm.config.train.steps, "train.epochs": None})
        files = {target.rpartition(":")[0] for key, target in user_code(old) if not key.startswith("eval.")}
        study, adopted = self._store.study, self._memory.adopted
        code = {file: study.dependencies(file, old.files) for file in sorted(files)}
        unseen = [
            digest(study.code[file], code[file]) for file in code if digest(study.code[file]) not in adopted.values()
        ]
        as_adopted = _Keys(self._store, {*adopted, *unseen})
        for keys, (engine, saving, spelling) in itertools.product((self._keys, as_adopted), self._spellings(old, seed)):
            for folder in sorted(self._store.common.glob(f"runs/{keys.family(old, seed, engine, spelling)}/[0-9]*")):
                origin = Run.at(folder, arm.specs(seed)[0]).origin()
                if not origin or (keys is as_adopted and origin["verifier"] > 1):
                    continue
                for file in code if origin["verifier"] == 1 else ():
                    self._memory.adopt(study, file, code[file])
                auto = engine.of_kind("auto").resolved(origin["hardware"]["device"] != "cpu" and not auto_obstacle(old))
                [spec] = replace(arm, engine_kind=origin["engine"]).specs(seed)
                spec = spec.changed({"train.steps": int(folder.name)}).noting(
                    saving=list(saving),
                    auto_engine=engine.is_auto or origin["engine"] == auto.kind,
                    reads_length=keys.mentions(arm.setup, "max_steps"),
                )
                if self._store.run(spec).notes["saving"] != list(saving):
                    spec = spec.changed({"train.save_every": saving[0], "train.keep": saving[1]})
                if not (new := self._store.run(spec)).folder.exists():
                    self._add(Run.at(folder, spec), new)

    def _spellings(self, old: Arm, seed: int) -> Iterator[tuple[EngineConfig, tuple[Any, ...], dict[str, Any]]]:
        """The arm's own spelling comes first, so that its run wins if version 1 trained one experiment twice."""
        train = old.train
        named = {"advantage": _changed(train.advantage) if train.advantage else {"kind": "gdpo"}}
        estimators = [named, *_SPELLINGS.get(train.estimator, ())][:: 1 if train.advantage else -1]
        checkpointing = [{}, {"gradient_checkpointing": True}][:: -1 if train.gradient_checkpointing else 1]
        savings = dict.fromkeys([(train.save_every, train.keep), *sorted(self._memory.savings, key=str)])
        starts = [self._starts(key, name, seed) for key in ("init_from", "teacher") if (name := getattr(old, key))]
        choices: list[list[Any]] = [_engines(old.engine), list(savings), estimators, checkpointing, *starts]
        for engine, saving, *parts in itertools.product(*choices):
            given = zip(("save_every", "keep"), saving, strict=True)
            parts.append({name: value for name, value in given if value != _DEFAULTS["TrainConfig"][name]})
            yield engine, saving, functools.reduce(dict.__or__, parts)

    def _starts(self, key: str, name: str, seed: int) -> list[dict[str, str]]:
        """Each way in which version 1 may have known the policy that a run starts from."""
        if name not in self._arms:
            policy = self._store.study.starts[name]
            return [{key: value} for value in (policy.id, *policy.former_ids)]
        parent = self._store.arm(name)
        origin = parent.run(seed).origin() if parent.is_ready else {}
        return [{key: origin["key"]}] if "key" in origin else []

    def _evaluations(self, arm: ArmStore, seed: int) -> None:
        old, common = self._arms[arm.name], self._store.common
        for run in self._store.stored_runs(arm.run(seed)):
            for (split, _), samples in arm.samples_of(run, seed, run.origin().get("final_step", run.steps)).items():
                (setup, _, own_split), engine = arm.source(split), arm.eval_engine(run)
                for spelled in [engine] if old.eval.engine else _engines(engine):
                    key = self._keys.samples(old, setup, spelled, own_split, samples.spec.content["checkpoint"])
                    with suppress(Damaged):
                        path = common / "samples" / f"{key}.json"
                        if path.exists() and (old.eval.engine or read_record(path)["engine"] == engine.kind):
                            self._add(Artifact(samples.spec, path), samples)
                    # The scores of samples that were drawn under another name are not those of the migrated ones.
                    if not path.exists() or self._store.evaluation(samples.spec).path == path:
                        for name, scores in arm.scores(samples, split).items():
                            if (found := common / "scores" / f"{self._keys.scores(key, setup, name)}.json").exists():
                                self._add(Artifact(scores.spec, found), scores)
