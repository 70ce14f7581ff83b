"""Decides which jobs are due, by looking up the artifact of each wanted spec. It writes nothing."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from grpoflow.store.artifact import Artifact, State
from grpoflow.store.formats import Damaged, describe_damage, read_record
from grpoflow.store.layout import ArmStore, Store
from grpoflow.store.published import is_published
from grpoflow.store.rounds import look_path, planned_runs
from grpoflow.store.seals import Check, Stored, stored_dataset
from grpoflow.store.spec import Spec
from grpoflow.study.setups import Setup
from grpoflow.study.starts import MANIFEST
from grpoflow.system.hashing import digest

RunName = tuple[str, int]
#: The stages that each run goes through, in order.
RUN_STAGES = ("train", "sample", "score")


def preparations(store: Store) -> dict[str, Setup]:
    """A setup for each set of splits that the study reads, by `preparation`."""
    setups = (setup for arm in store.study.arms.values() for setup in Setup.all_of(arm))
    return {preparation(store, setup): setup for setup in setups}


def preparation(store: Store, setup: Setup) -> str:
    """The name of the job that prepares some splits. Unlike their key, it is known before their model is pinned."""
    spec = store.specs.data(setup)
    return digest(spec.settings, spec.content | {"model": store.study.model_listings[setup.model]})


def results_spec(store: Store, runs: Sequence[RunName]) -> Spec:
    """What the verdicts on these runs rest on: the keys of their results, and how the study compares them."""
    study, arms = store.study, {name: store.arm(name) for name in store.study.arms}
    settings = study.model_dump(mode="json", include={"contrasts", "comparison", "sweeps", "looks", "tuning_seeds"})
    settings["eval"] = [[name, arm.eval.select, list(arm.eval.suites)] for name, arm in study.arms.items()]
    content = {}
    for name, seed in runs:
        with suppress(Damaged):
            if (arm := arms[name]).is_ready:
                found = (arm.run(seed), *arm.with_scores(arm.samples(seed)))
                content[f"{name} seed {seed}"] = digest([each.spec.key for each in found])
    return Spec.of("database", settings | {"seeds": study.seeds}, content)


def database_spec(store: Store) -> Spec:
    """The database also prices the ledger, and names the study's file."""
    spec = results_spec(store, planned_runs(store))
    ledger = digest({path.name: path.stat().st_size for path in store.ledger.glob("*.jsonl")})
    more = {"prices": digest(sorted(store.study.prices.items())), "source": store.study.source.name}
    return Spec.of("database", spec.settings | more, spec.content | {"ledger": ledger})


class Survey:
    """The store as it is now, against the study."""

    def __init__(self, store: Store, check: Check = Check.SIZES) -> None:
        self._store, self._check, study = store, check, store.study
        #: Each job that has work to do, as its rule and wildcards, such as `("train", "e0", 42)`.
        self.due: set[tuple[object, ...]] = set()
        #: A warning for each damaged file.
        self.warnings: dict[Path, str] = {}
        for model in study.model_listings:
            self._require(self._is_sound(Stored(store.pin(model))), "fetch", store.pin(model).stem)
        for name, setup in preparations(store).items():
            self._require(self._is_whole(store.data(setup)), "prepare", name)
            for record in store.downloads(setup.task) if ("prepare", name) in self.due else ():
                self._require(self._is_sound(stored_dataset(record.with_suffix(""))), "download", record.stem)
        for arm in map(store.arm, study.arms):
            for seed in study.seeds_of(arm.name):
                self._run(arm, seed)
            first, final = (arm.name, study.seeds[0]), study.results / arm.name / "final"
            is_current = ("publish", *first) not in self.due and self._is_copy(final, store.published(*first) / "final")
            self._require(is_current, "final", arm.name)
        data = store.arm(next(iter(study.arms))).data
        self._require(data.path.exists() and self._is_copy(study.results / "data", data.arrow.path), "data")
        self._results()

    def stages(self, run: RunName) -> tuple[str, ...]:
        """The stages that a run has yet to come through."""
        return tuple(stage for stage in RUN_STAGES if (stage, *run) in self.due)

    def _require(self, is_done: bool, *job: object) -> None:
        if not is_done:
            self.due.add(job)

    def _run(self, arm: ArmStore, seed: int) -> None:
        """Once one of a run's stages is due, so are those after it."""
        done = []
        with suppress(Damaged):  # the job that meets the damaged record mends it
            done.append(arm.is_ready and self._is_trained(arm, seed))
            samples = arm.samples(seed) if done[0] else {}
            has_data = all(self._store.data(each).path.exists() for each in arm.measuring.with_suites)
            done.append(all([has_data, *map(self._is_whole, samples.values())]))
            done.append(False not in list(map(self._is_whole, arm.with_scores(samples))))
        first = [*done, False].index(False)
        self.due |= {(stage, arm.name, seed) for stage in RUN_STAGES[first:]}
        self._require(first > 0 and self._is_published(arm, seed), "publish", arm.name, seed)

    def _is_trained(self, arm: ArmStore, seed: int) -> bool:
        run = arm.run(seed)
        if not (run.outcome.exists() or run.stored.seal.exists()):
            return False
        remedy = f"{arm.name} seed {seed} will be restored, or rebuilt from its last good checkpoint"
        return self._is_clean(arm.damage(seed, self._check), remedy)

    def _is_published(self, arm: ArmStore, seed: int) -> bool:
        """A result names a local base model by its path, and so is published again when that has moved."""
        folder, model = self._store.published(arm.name, seed), arm.config.model
        if not (is_published(arm, seed) and all(self._is_sealed(folder / name) for name in ("final", "run.json"))):
            return False
        listings = (None, self._store.study.model_listings[model])
        has_specs = Spec.read(arm.run(seed).folder) and Spec.read(folder)
        return bool(has_specs) and read_record(folder / "final" / MANIFEST).get("model_listing") in listings

    def _results(self) -> None:
        """The looks, the database and the report. A look that is due may change which runs there are."""
        store, rounds = self._store, 1
        while store.study.has_rounds and look_path(store, rounds).exists():
            runs = planned_runs(store, rounds)
            with suppress(Damaged):
                if (
                    not any(map(self.stages, runs))
                    and read_record(look_path(store, rounds)).get("key") == results_spec(store, runs).key
                ):
                    rounds += 1
                    continue
            self.due.add(("look", rounds))
            break
        awaits = any(job[0] in ("prepare", "look") for job in self.due) or any(map(self.stages, planned_runs(store)))
        is_built = (
            self._is_sealed(store.database) and not awaits and Spec.read(store.database_spec) == database_spec(store)
        )
        self._require(is_built, "database")
        self._require(all([self._is_sealed(store.report), self._is_sealed(store.exports), is_built]), "report")

    def _is_whole(self, artifact: Artifact) -> bool:
        state = artifact.state(self._check)
        return state is State.WHOLE or (state is State.DAMAGED and self._is_clean(artifact.damage(self._check)))

    def _is_sound(self, stored: Stored) -> bool:
        return (stored.path.exists() or stored.seal.exists()) and self._is_clean(stored.damage(self._check))

    def _is_sealed(self, path: Path) -> bool:
        """For what is quick to make: one that has no seal is made again rather than examined."""
        return path.exists() and bool(Stored(path).entries()) and self._is_sound(Stored(path))

    def _is_copy(self, copy: Path, source: Path) -> bool:
        """A model card is the user's to edit, so it need not match."""
        ours, theirs = (
            {name: entry.sha256 for name, entry in Stored(path).entries().items() if name != "README.md"}
            for path in (copy, source)
        )
        return self._is_sealed(copy) and ours == theirs

    def _is_clean(self, damage: Sequence[Path], remedy: str = "will be restored or rebuilt") -> bool:
        if damage:
            more = f" (with {len(damage) - 1} more)" if len(damage) > 1 else ""
            self.warnings.setdefault(damage[0], f"{describe_damage(damage[0])}{more}, and {remedy}")
        return not damage
