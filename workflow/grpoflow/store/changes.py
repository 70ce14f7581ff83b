"""Why a stage would run again: the difference between a stored spec and the wanted one."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from grpoflow.config.judges import EmbeddedJudgeConfig, JudgeWeights
from grpoflow.errors import UserError
from grpoflow.store.artifact import Artifact
from grpoflow.store.formats import Damaged, read_record
from grpoflow.store.layout import ArmStore, Store
from grpoflow.store.reads import READS
from grpoflow.store.run import Run
from grpoflow.store.spec import SPEC, Spec
from grpoflow.study.inputs import EARLIER_WEIGHTS
from grpoflow.system.hashing import digest

_SAVING = {"train.save_every", "train.keep"}
#: The stored and the wanted value of each of some settings.
_Changed = dict[str, tuple[Any, Any]]


def changed_settings(stored: Spec, wanted: Spec) -> _Changed:
    """Each setting that differs, with its stored and its wanted value. A run's include those of its data."""
    before = wanted.notes.get("before", {})
    was, now = (before | spec.notes.get("data", {}) | spec.settings for spec in (stored, wanted))
    is_known = wanted.content.get("rows", "") is not None
    if is_known and stored.content.get("rows") == wanted.content.get("rows"):  # the data's settings changed no row
        was, now = before | stored.settings, before | wanted.settings
    unknown = {"train.steps", "train.epochs"} if "train.epochs" in now else set()
    names = (name for name in was | now if was.get(name) != now.get(name) and name not in unknown)
    return {name: (was.get(name), now.get(name)) for name in names}


def changed_content(stored: Spec, wanted: Spec) -> list[str]:
    """What the stage reads that has changed, by the names of files where the specs have them."""
    was, now = ({name: value for name, value in each.content.items() if name != READS} for each in (stored, wanted))
    read, reading = (each.content.get(READS, {}) for each in (stored, wanted))
    differing = [name for name in was | now if was.get(name) != now.get(name)]
    old, new = (spec.notes.get("files", {}) for spec in (stored, wanted))
    files = [name for name, value in new.items() if value not in old.values()] if differing else []
    known = [name for name in differing if now.get(name, "") is not None]
    # Code and rows are named by their files, and rows also follow from the settings that `changed_settings` names.
    explained = {name for name in known if files and (" " in name or name == "rows")}
    explained |= {"rows"} if stored.notes.get("data") != wanted.notes.get("data") else set()
    reads = [name for name in read | reading if read.get(name, "") != reading.get(name, "")]
    return [*files, *reads, *(name for name in known if name not in explained)]


def describe(stored: Spec, wanted: Spec) -> list[str]:
    """The differences in words, such as `train.learning_rate 3e-4 → 7e-4` and `reward.py changed`."""
    found = [f"{name} {_shown(old)} → {_shown(new)}" for name, (old, new) in changed_settings(stored, wanted).items()]
    found += [f"{name} changed" for name in changed_content(stored, wanted)]
    return found + ([f"this release has changed the {wanted.stage} stage"] if stored.version != wanted.version else [])


def _shown(value: Any) -> str:
    """A value as a study file would give it."""
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        mantissa, _, exponent = f"{value:.14e}".partition("e")
        return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    is_word = isinstance(value, str) and value.isidentifier() and value not in ("true", "false", "null")
    return "unset" if value is None else value if is_word else json.dumps(value, ensure_ascii=False)


class Changes:
    """Compares wanted specs with all that a store holds."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._runs: dict[int, list[Run]] = defaultdict(list)
        for run in store.stored_runs():
            self._runs[run.spec.settings["seed"]].append(run)
        self._evaluations: dict[str, dict[str, list[Spec]]] = {}

    def of_run(self, arm: ArmStore, seed: int) -> list[str]:
        """How a run differs from the one that was last published for its arm and seed, if there is one."""
        with suppress(Damaged):
            key = read_record(self._store.published(arm.name, seed) / "run.json")["key"]
            for run in (run for run in self._runs[seed] if key in (run.spec.key, run.origin().get("key"))):
                own = arm.run(seed).spec
                wanted = [own] if READS in own.content else [own, *arm.specs(seed)]
                return min((describe(run.spec, each) for each in wanted), key=len)
        return []

    def of_evaluation(self, wanted: Artifact) -> list[str]:
        """How some samples or scores differ from the most alike stored ones of the same checkpoint or samples."""
        stage = wanted.spec.stage
        if stage not in self._evaluations:
            self._evaluations[stage] = defaultdict(list)
            specs = (Spec.read(path.parent) for path in self._store.common.glob(f"{stage}s/*/{SPEC}"))
            for spec in filter(None, (*specs, *(each.spec for each in self._store.unmigrated.values()))):
                self._evaluations[stage][_subject(spec)].append(spec)
        alike = self._evaluations[stage][_subject(wanted.spec)]
        return min((describe(stored, wanted.spec) for stored in alike), key=len, default=[])

    def refuse_changed_defaults(self, runs: Iterable[tuple[str, int]]) -> None:
        """Stop if one of these runs would be trained only because a default is no longer what a stored run had."""
        arms = {name: self._store.arm(name) for name in self._store.study.arms}
        changed: dict[str, _Changed] = {}
        for name, seed in runs:
            if self._runs[seed] and name not in changed and not arms[name].run(seed).has_begun:
                found = (self._by_defaults(arms[name], run, seed) for run in self._runs[seed] if run.has_begun)
                changed |= {name: changes} if (changes := min(filter(None, found), key=len, default=None)) else {}
        if (seeds := self._default_seeds()) or changed:
            raise self._refusal(changed, seeds)

    def _default_seeds(self) -> _Changed:
        """The default of `seeds` as it was for the stored runs and as it is now, if the study leaves it to that."""
        study = self._store.study
        if study.sets_seeds or all(self._runs[seed] for seed in study.seeds):
            return {}
        earlier = (run.spec.notes.get("seeds") for seed in study.seeds for run in self._runs[seed])
        return next(({"seeds": (seeds, study.seeds)} for seeds in earlier if seeds and seeds != study.seeds), {})

    def _by_defaults(self, arm: ArmStore, stored: Run, seed: int) -> _Changed:
        """The settings in which a stored run differs, if all of them had their defaults then and have them now."""
        written = {*self._store.study.written.get(arm.name, ()), *_SAVING}
        written |= {"train.steps"} if self._store.study.arms[arm.name].train.epochs else set()
        kind = stored.spec.settings["engine.kind"]
        for wanted in (spec for spec in arm.specs(seed) if spec.settings["engine.kind"] == kind):
            then = {
                *stored.spec.notes["defaults"],
                *(wanted.notes["before"].keys() - stored.spec.notes["before"].keys()),
            }
            now = set(wanted.notes["defaults"]) - written
            # The user may ask for another length or saving as well, since those keep the stored steps.
            asked = ({"train.steps"} | _SAVING) & written
            changes = {key: pair for key, pair in changed_settings(stored.spec, wanted).items() if key not in asked}
            others, judge = self._apart_from_new_scorers(arm, stored.spec, wanted)
            if changes.keys() <= then & now and not changed_content(stored.spec, others):
                return changes | judge
        return {}

    def _apart_from_new_scorers(self, arm: ArmStore, stored: Spec, wanted: Spec) -> tuple[Spec, _Changed]:
        """A wanted spec less the content that only new defaults bring, and the change if that is the shipped judge."""
        judge, changes = arm.config.judge, _Changed()
        kept: tuple[str, ...] = () if stored.settings.get("task.fitted_gates") else ("the gates'",)
        is_shipped = arm.setup.uses_judge and isinstance(judge, EmbeddedJudgeConfig)
        is_shipped &= "judge.weights" not in self._store.study.written.get(arm.name, ())
        if is_shipped and stored.content.get("judge.weights") == _earlier_weights() != wanted.content["judge.weights"]:
            kept += ("judge.weights", "the judge's encoder")
            changes["judge.weights"] = (str(EARLIER_WEIGHTS), None)
        own = {name: value for name, value in wanted.content.items() if not name.startswith(kept)}
        theirs = {name: value for name, value in stored.content.items() if name.startswith(kept)}
        return replace(wanted, content=own | theirs), changes

    def _refusal(self, by_arm: dict[str, _Changed], of_study: _Changed) -> UserError:
        """What all the arms need goes at the top level, and the rest into each arm."""
        arms = self._store.study.arms
        first = next(iter(by_arm.values()), {})
        alike = {key: pair for key, pair in first.items() if all(by_arm.get(arm, {}).get(key) == pair for arm in arms)}
        lines = of_study | alike
        for arm, changes in by_arm.items():
            swept = self._store.study.sweeps.get(arm)
            lines |= {
                f"arms.{swept.family if swept else arm}.{k}": pair for k, pair in changes.items() if k not in alike
            }
        every = [*of_study.items(), *(item for changes in by_arm.values() for item in changes.items())]
        said = ", ".join(dict.fromkeys(f"{name} from {_shown(old)} to {_shown(new)}" for name, (old, new) in every))
        keep, retrain = ({name: pair[side] for name, pair in lines.items()} for side in (0, 1))
        effect = f"the stored runs of {', '.join(by_arm)} would be trained again" if by_arm else "more runs would train"
        return UserError(
            f"{self._store.study.source}: this release has changed the default of {said}, so {effect}. Add one of "
            f"these to the study:\n  to keep the runs:  {_as_yaml(keep)}\n  to train them anew:  {_as_yaml(retrain)}"
        )


def _earlier_weights() -> str:
    return digest(JudgeWeights.model_validate_json(EARLIER_WEIGHTS.read_bytes()).numbers)


def _subject(spec: Spec) -> str:
    """What some samples or scores are of."""
    about = (spec.content.get("checkpoint"), spec.content.get("samples"))
    return json.dumps([spec.stage, *about, spec.settings.get("split"), spec.settings.get("metric")], sort_keys=True)


def _as_yaml(settings: dict[str, Any]) -> str:
    return "  and  ".join(_nested(list(settings.items())))


def _nested(settings: Sequence[tuple[str, Any]]) -> list[str]:
    blocks: dict[str, list[tuple[str, Any]]] = defaultdict(list)
    for name, value in settings:
        blocks[name.partition(".")[0]].append((name.partition(".")[2], value))
    return [
        f"{key}: {{{', '.join(_nested(inner))}}}"
        if inner[0][0]
        else f"{key}: {'null' if inner[0][1] is None else _shown(inner[0][1])}"
        for key, inner in blocks.items()
    ]
