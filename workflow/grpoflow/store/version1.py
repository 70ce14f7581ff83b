"""Migrates a store of version 1, which commits 9ec5183 and 28fd714 wrote.

Nothing recorded the settings behind its keys, so a stored result can be identified only by working out the old key of a
wanted one. What no study has asked for yet stays where it is, and is migrated when one does.
"""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, TypeVar

from grpoflow.config.block import Block
from grpoflow.config.engines import EngineConfig
from grpoflow.config.settings import Arm
from grpoflow.store.artifact import Artifact, Prepared
from grpoflow.store.formats import Damaged, read_record
from grpoflow.store.layout import ArmStore, Store
from grpoflow.store.run import Run
from grpoflow.store.seals import Stored
from grpoflow.store.spec import declaration
from grpoflow.store.version1_keys import DEFAULTS, Keys, defaults_of, differences
from grpoflow.study.layers import flattened
from grpoflow.study.models import content_id, listing
from grpoflow.study.plan import auto_obstacle, user_code
from grpoflow.study.resolved import Study
from grpoflow.study.setups import Setup
from grpoflow.system.files import remove
from grpoflow.system.hashing import digest, file_digests
from grpoflow.system.locks import lease

log = logging.getLogger(__name__)

B = TypeVar("B", bound=Block)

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
    for arm in record["arms"].values():
        tasks = (
            arm["task"],
            arm["eval"].get("task"),
            *(suite["task"] for suite in arm["eval"].get("suites", {}).values()),
        )
        for task in (task for task in tasks if task and task["kind"] == "story"):
            task.setdefault("fitted_gates", False)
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


def _as_version1(block: B, old_defaults: bool) -> B:
    """Settings as version 1 could have had them: the newer ones at their earlier values, and perhaps its defaults."""
    defaults, changes = defaults_of(block), dict[str, Any]()
    for name, value in block:
        if before := declaration(type(block), name)[1]:
            changes[name] = before.value
        elif isinstance(value, Block):
            changes[name] = _as_version1(value, old_defaults)
        elif old_defaults and name in defaults and name not in block.model_fields_set:
            changes[name] = defaults[name]
    return block.model_copy(update=changes)


def _as_accepted(arm: Arm) -> Arm:
    """With one update on each batch, `cispo` and `sapo` are refused now. They gave the gradients of these losses."""
    same = {"cispo": "dapo", "sapo": "grpo"}.get(arm.train.loss) if arm.train.is_on_policy else None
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
        "imported": study.imported,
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
                    f"as they are now; if one has changed since those runs, edit the function to train anew"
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


class _Migration:
    """Finds what version 1 stored for one study, whose `arms` are as that version had them."""

    def __init__(self, study: Study, arms: dict[str, Arm], store: Store, memory: _Memory) -> None:
        self._arms, self._memory = arms, memory
        # What had its version 1 default counts as unset, whether or not the study wrote it out.
        written = {name: list(flattened(differences(arm))) for name, arm in arms.items()}
        accepted = {name: _as_accepted(arm) for name, arm in arms.items()}
        self._store = Store(study.model_copy(update={"arms": accepted, "written": written}))
        self._store.unmigrated = store.unmigrated
        self._keys = Keys(self._store, memory.adopted)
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
            for setup in Setup.all_of(self._arms[name]):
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
        as_adopted = Keys(self._store, {*adopted, *unseen})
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
                    seeds=[42] if study.seeds == [42] else None,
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
        named = {"advantage": differences(train.advantage) if train.advantage else {"kind": "gdpo"}}
        estimators = [named, *_SPELLINGS.get(train.estimator, ())][:: 1 if train.advantage else -1]
        checkpointing = [{}, {"gradient_checkpointing": True}][:: -1 if train.gradient_checkpointing else 1]
        savings = dict.fromkeys([(train.save_every, train.keep), *sorted(self._memory.savings, key=str)])
        starts = [self._starts(key, name, seed) for key, name in old.starts.items()]
        choices: list[list[Any]] = [_engines(old.engine), list(savings), estimators, checkpointing, *starts]
        for engine, saving, *parts in itertools.product(*choices):
            given = zip(("save_every", "keep"), saving, strict=True)
            parts.append({name: value for name, value in given if value != DEFAULTS["TrainConfig"][name]})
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
                            if setup.uses_verifier and name in setup.scorers:  # an older verifier gave them
                                continue
                            if (found := common / "scores" / f"{self._keys.scores(key, setup, name)}.json").exists():
                                self._add(Artifact(scores.spec, found), scores)
