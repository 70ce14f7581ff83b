"""Where everything lives under a study's results folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import Timeout

from grpoflow.config.engines import EngineConfig
from grpoflow.config.settings import Arm
from grpoflow.config.tasks import HubData, TaskConfig
from grpoflow.errors import UserError
from grpoflow.store.artifact import Artifact, Prepared
from grpoflow.store.formats import Damaged, read_record
from grpoflow.store.identity import READER_VERSION, VERIFIER_VERSION, Specs
from grpoflow.store.reads import READS, Readings
from grpoflow.store.run import Run
from grpoflow.store.seals import Check
from grpoflow.store.spec import SPEC, Spec
from grpoflow.study.models import has_content, listing, pin_path, pinned_ids
from grpoflow.study.plan import auto_obstacle, evaluations, user_code
from grpoflow.study.resolved import Study
from grpoflow.study.setups import Setup
from grpoflow.study.starts import Manifest
from grpoflow.system import locks
from grpoflow.system.files import staged
from grpoflow.system.hashing import digest
from grpoflow.system.reads import changed_error

#: A run's samples, by split and step. A suite counts as a split.
Samples = dict[tuple[str, int], Artifact]


class Store:
    """`<results>/store` holds what is costly to make, under its key, out of Snakemake's reach."""

    def __init__(self, study: Study, accounts: "Store | None" = None) -> None:
        """`accounts` is another store, whose ledger and verdicts this one is to use."""
        self.study = study
        self.root = study.results / "store"
        #: Where runs, samples, scores and verdicts are, which other studies may use too.
        self.common = study.common_store or self.root
        self.ledger: Path = accounts.ledger if accounts else self.root / "ledger"
        self.verdicts: Path = accounts.verdicts if accounts else self.common / "verdicts"
        self.failures = self.root / "failures"
        self.database = study.results / "study.duckdb"
        #: The folder of the spec from which the database was built. There is none while it is partial or outdated.
        self.database_spec = self.root / "database"
        self.report = study.results / "report.html"
        self.exports = study.results / "report"
        #: What a migration will move, by the path that it will have. A reader that may write nothing finds it here.
        self.unmigrated: dict[Path, Artifact] = {}
        self.readings = Readings(self.root / "reads.json", study.is_frozen)
        self._model_ids: dict[str, str] = {}
        #: The listings of the local models that are known to have their pinned content.
        self._sound_listings = set(study.model_listings.values())

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Be the only controller of these results. The lock ends with its holder."""
        results = self.study.results
        try:
            lock = locks.acquire(self.root / ".controller.lock", wait=False)
        except Timeout:
            raise UserError(f"another snakemake is running on {results}; wait for it to end, or stop it") from None
        except OSError as error:
            raise UserError(f"{self.study.source}: results: cannot write to {results}: {error.strerror}") from None
        try:
            yield
        finally:
            lock.release()

    @property
    def specs(self) -> Specs:
        """What makes the specs of this study's stages."""
        return Specs(self.study, self.model_id)

    def pin(self, model: str) -> Path:
        """The record of which revision or content a model's name stands for in this study."""
        return pin_path(self.study.results, self.study.model_listings[model])

    def model_id(self, model: str) -> str | None:
        """What stands for a model in specs, once it is pinned."""
        if model not in self._model_ids:
            with suppress(Damaged):
                self._model_ids[model] = read_record(self.pin(model))["id"]
        return self._model_ids.get(model)

    def refuse_changed_model(self, model: str) -> None:
        """A job must read the model that its keys name. The files are hashed only if their sizes or times differ."""
        is_local = self.study.model_listings[model] != model
        if is_local and (now := listing(Path(model))) not in self._sound_listings:
            if not has_content(Path(model), pinned_ids(self.pin(model)), None):
                raise changed_error(model)
            self._sound_listings.add(now)

    def download(self, source: HubData) -> Path:
        """The record of a Hub data set's copy, which lies beside it in a folder of the same name."""
        return self.root / "hub" / f"{digest(source.model_dump(exclude_none=True))}.json"

    def downloads(self, task: TaskConfig) -> dict[Path, HubData]:
        """The Hub data sets that a task reads."""
        return {self.download(each): each for each in (*task.data, *task.test_data) if isinstance(each, HubData)}

    def data(self, setup: Setup) -> Prepared:
        """A task's prepared splits."""
        spec = self.specs.data(setup)
        return Prepared(spec, self._place(self.root / "data" / spec.key / "splits.json"))

    def run(self, spec: Spec) -> Run:
        """The run of a spec. Under a constant schedule its family leaves out the length."""
        length = {"train.steps": None} if spec.settings["train.schedule"] == "constant" else {}
        content = {name: value for name, value in spec.content.items() if name != READS}
        family = replace(spec, content=content).changed({"train.save_every": None, "train.keep": None} | length).key
        path = self.common / "runs" / family / spec.key / "run.json"
        return Run(self.unmigrated[path].spec if path in self.unmigrated else spec, self._place(path))

    def evaluation(self, spec: Spec) -> Artifact:
        """The samples, the scores or the anchor of a spec."""
        return Artifact(spec, self._place(self.common / f"{spec.stage}s" / spec.key / f"{spec.stage}s.json"))

    def _place(self, path: Path) -> Path:
        return self.unmigrated[path].path if path in self.unmigrated else path

    def stored_runs(self, beside: Run | None = None) -> list[Run]:
        """Every run in the store, whichever study it is of, or those of one run's family."""
        family = next((new for new, old in self.unmigrated.items() if beside and old.path == beside.path), None)
        pattern = f"runs/{family.parts[-3] if family else beside.family.name if beside else '*'}/*"
        folders = (path.parent for path in sorted(self.common.glob(f"{pattern}/{SPEC}")))
        found = [Run.at(folder, spec) for folder in folders if (spec := Spec.read(folder))]
        return found + [
            old for new, old in self.unmigrated.items() if isinstance(old, Run) and new.parent.match(pattern)
        ]

    def published(self, arm: str, seed: int) -> Path:
        """The folder in which users find a run."""
        return self.study.results / arm / f"seed-{seed}"

    def failure(self, *job: object) -> Path:
        """The message of a job that has failed for good, named by its stage and wildcards."""
        return self.failures / ".".join(map(str, job))

    def failed(self) -> dict[str, str]:
        """The message of each `failure` of the last command, by its name."""
        return {path.name: path.read_text(encoding="utf-8") for path in sorted(self.failures.glob("[!.]*"))}

    def fail(self, failure: Path, message: str) -> None:
        """Leave a `failure`, if the disk has room for it. The job's exit code does not depend on that."""
        with suppress(OSError, UserError), staged(failure) as draft:
            draft.write_text(message, encoding="utf-8")

    def arm(self, name: str) -> "ArmStore":
        """One arm's results."""
        return ArmStore(self, name)


@dataclass(frozen=True)
class ArmStore:
    """Finds one arm's artifacts by their specs. It keeps what it has read, so make a new one after a job has run."""

    store: Store
    name: str
    #: The kind of engine that a job has taken for `auto`.
    engine_kind: str | None = None

    @cached_property
    def setup(self) -> Setup:
        """That of the task that the arm trains on."""
        return Setup.of(self.store.study.arms[self.name])

    @cached_property
    def measuring(self) -> Setup:
        """That of the task that it is evaluated on."""
        return Setup.measuring(self.store.study.arms[self.name])

    @cached_property
    def data(self) -> Prepared:
        """The arm's splits."""
        return self.store.data(self.setup)

    @cached_property
    def is_ready(self) -> bool:
        """Whether the models that it trains with are pinned and its data is prepared, so that its runs can be found."""
        with suppress(Damaged):
            return all(map(self.store.model_id, self.store.study.training_models(self.name))) and bool(
                self.data.digests
            )
        return False

    @cached_property
    def config(self) -> Arm:
        """The arm's settings, with its length in steps once it `is_ready`."""
        arm = self.store.study.arms[self.name]
        return (
            arm.changed({"train": arm.train.for_prompts(self.data.record["counts"]["train"])}) if self.is_ready else arm
        )

    def config_of(self, seed: int) -> Arm:
        """`config`, with the adapter that another trainer's run has turned out to have."""
        if self.config.is_external and self.is_ready and (outcome := self.run(seed).outcome).exists():
            adapter = Manifest.model_validate({"model": "", "adapter": read_record(outcome)["adapter"]}).adapter
            return self.config.changed({"adapter": adapter})
        return self.config

    @cached_property
    def _specs(self) -> dict[str, Spec]:
        """By each kind of engine that the arm's runs may have."""
        arm, rows = self.config, self.data.digests["train"] if self.is_ready else None
        own = arm.engine.of_kind(self.engine_kind) if self.engine_kind else arm.engine
        engines = (own.resolved(vllm_suits=False), own.resolved(vllm_suits=not auto_obstacle(arm)))
        return {
            each.kind: self.store.specs.run(self.name, arm, each, rows)
            for each in {e.kind: e for e in engines}.values()
        }

    def specs(self, seed: int) -> list[Spec]:
        """A run's spec. With `engine: auto` there is one for each engine that the hardware may give."""
        starts = {key: self._start_id(name, seed) for key, name in self.config.starts.items()}
        if (stem := self.config.fork_from) and starts["fork_from"]:  # its steps and its state count as well
            starts["fork_from"] = digest(starts["fork_from"], self.store.arm(stem).run(seed).spec.key)
        if folder := (self.config.checkpoints or {}).get(str(seed)):
            starts["checkpoints"] = self.store.model_id(folder)
        return [replace(each.changed({"seed": seed}), content=each.content | starts) for each in self._specs.values()]

    def _start_id(self, name: str, seed: int) -> str | None:
        """Another arm's result is known by its weights, and so only once that run has ended."""
        if name not in self.store.study.arms:
            return self.store.study.starts[name].id
        with suppress(Damaged):
            run = self.store.arm(name).run(seed)
            return run.weights_digest(read_record(run.outcome)["final_step"])
        return None

    def start(self, name: str, seed: int) -> Path:
        """The folder of the saved policy that an `init_from` or `teacher` names."""
        return self.store.published(name, seed) / "final" if name in self.store.study.arms else Path(name)

    def run(self, seed: int) -> Run:
        """The run with this seed. `engine: auto` keeps to a stored run whose engine it would have taken there."""
        runs = [self._with_own_saving(spec, seed) for spec in self.specs(seed)]
        fitting = runs if len(runs) == 1 else [run for run in runs if run.notes.get("auto_engine", True)] or runs
        return fitting[0] if len(fitting) == 1 else max(fitting, key=lambda run: (run.has_begun, run.folder.exists()))

    def _current_run(self, spec: Spec) -> Run:
        """A run that an older verifier began is not finished under today's, which would mix two rewards."""

        def changed(run: Run) -> dict[str, object]:
            is_mixing = self._had_older_verifier(run) and not (run.outcome.exists() or run.stored.seal.exists())
            return self._changed_reads(run) | ({"the verifier": VERIFIER_VERSION} if is_mixing else {})

        return self.store.readings.current(spec, self.store.run, changed)

    def _current_evaluation(self, spec: Spec) -> Artifact:
        return self.store.readings.current(spec, self.store.evaluation, self._changed_reads)

    def _changed_reads(self, artifact: Artifact) -> dict[str, object]:
        return dict(self.store.readings.changed(artifact)) if self._has_user_code else {}

    @cached_property
    def _has_user_code(self) -> bool:
        return bool(user_code(self.config))

    def _had_older_verifier(self, run: Run) -> bool:
        rewarded = self.setup.uses_verifier and self.config.train.steps and not self.config.train.is_supervised
        rewarded = rewarded and not self.config.is_external
        return bool(rewarded and run.origin().get("verifier", VERIFIER_VERSION) < VERIFIER_VERSION)

    def _with_own_saving(self, spec: Spec, seed: int) -> Run:
        """`save_every` and `keep` enter the spec only if the stored run lacks a checkpoint that this arm needs."""
        train, plain = self.config.train, self._current_run(spec)
        if plain.notes["saving"] == spec.notes["saving"]:
            return plain
        own = self._current_run(spec.changed({"train.save_every": train.save_every, "train.keep": train.keep}))
        with suppress(Damaged):
            outcome = read_record(plain.outcome)
            if not own.folder.exists() and outcome["final_step"] == self._final_step(outcome):
                return own if self._gaps(plain, seed, outcome["final_step"], Check.SIZES) else plain
        return own

    def _final_step(self, outcome: dict[str, Any]) -> int:
        """The result's step under this arm's saving. A stopped run's is that of its last sound checkpoint."""
        if not outcome["reason"]:
            return int(outcome["final_step"])
        train, sound = self.config.train, max(0, outcome.get("sound_step", outcome["steps"]))
        saved = range(0, max(1, outcome["steps"]), train.save_every)
        return max(step for step in saved if step <= sound and (step % train.kept_every == 0 or step in saved[-2:]))

    def engine(self, run: Run) -> EngineConfig:
        """The engine that a run trains with."""
        return self.config.engine.of_kind(run.spec.settings["engine.kind"])

    def lenders(self, seed: int) -> list[Run]:
        """The stored runs that this one can go on from, itself included. There are none once it has ended."""
        run = self.run(seed)
        family = [] if run.outcome.exists() else self.store.stored_runs(run)
        alike = (each for each in family if each.can_lend_to(run))
        return [each for each in alike if not (self._changed_reads(each) or self._had_older_verifier(each))]

    def resume(self, seed: int) -> int:
        """Take a run back to the last step that it can go on from, and return that step."""
        own = self.run(seed)

        def first_gap(run: Run) -> int | None:  # step 0 needs no training, so it is no gap
            return min(self._gaps(run, seed, own.steps, Check.CHANGED).keys() - {0}, default=None)

        if not self.config.fork_from:
            return own.resume(self.lenders(seed), first_gap, self._is_stem)
        stem = self.store.arm(self.config.fork_from)
        shared, whose = stem.run(seed), f"fork_from: {stem.name} seed {seed}"
        if stem.data.digests["train"] != self.data.digests["train"]:
            raise UserError(f"{whose} has other training prompts, and those cannot change within a run")
        if reason := read_record(shared.outcome)["reason"]:
            raise UserError(f"{whose} stopped early ({reason}), so there is nothing to go on from")
        if (start := own.resume([*self.lenders(seed), shared], first_gap, self._is_stem)) < shared.steps:
            raise UserError(f"{whose} lacks a checkpoint that this arm evaluates; give both the same eval.every")
        return start

    @cached_property
    def _is_stem(self) -> bool:
        """Whether another arm forks from this one, and so needs the trainer's state at its last step."""
        return any(arm.fork_from == self.name for arm in self.store.study.arms.values())

    def damage(self, seed: int, check: Check) -> list[Path]:
        """What is lost of an ended run. A checkpoint that is no longer needed for any samples does not count."""
        run = self.run(seed)
        if found := run.damage(check):
            return found
        if self._is_stem and not read_record(run.outcome)["reason"] and (found := run.state_damage(check)):
            return found
        gaps = self._gaps(run, seed, read_record(run.outcome)["final_step"], min(check, Check.CHANGED))
        return [path for paths in gaps.values() for path in paths]

    def _gaps(self, run: Run, seed: int, last: int, check: Check) -> dict[int, list[Path]]:
        """The damaged weights of each step up to `last` that has yet to be sampled."""
        found = self.samples_of(run, seed, last)
        wanted = self._evaluations(last)
        unsampled = {each[1] for each in wanted if each not in found or found[each].damage(check)}
        return {step: lost for step in sorted(unsampled) if (lost := run.stored_weights(step).damage(check))}

    def older_parts(self, run: Run) -> list[str]:
        """Which of `verifier` and `reader` have been corrected since a run was trained, or its data prepared."""
        older = {
            "verifier": self._had_older_verifier(run),
            "reader": self.had_first_reader or self.was_misread,
        }
        return [name for name, is_older in older.items() if is_older]

    @property
    def had_first_reader(self) -> bool:
        """Whether the first release read its golds. That spelled them otherwise, so none can be compared."""
        return self.setup.uses_verifier and self.data.record.get("reader", 1) == 1

    @property
    def rereading(self) -> Path:
        """The record of whether today's reader still gives the rows of the arm's prepared data."""
        return self.store.root / "reread" / f"{self.data.record['rows']}.{READER_VERSION}.json"

    @property
    def was_misread(self) -> bool | None:
        """What `rereading` holds, or None if the data has yet to be read again."""
        with suppress(Damaged):
            return bool(read_record(self.rereading)["misread"])
        return None

    @cached_property
    def _sources(self) -> dict[str, tuple[Setup, Prepared, str]]:
        """For each prepared split and suite: its setup, its data, and its split there. Training waits for none."""
        held_out = self.store.data(self.measuring)
        found = {split: (self.measuring, held_out, split) for split in ("validation", "test")}
        found |= {split: (suite, self.store.data(suite), "test") for split, suite in self.measuring.suites.items()}
        return {split: source for split, source in found.items() if source[1].path.exists()}

    def source(self, split: str) -> tuple[Setup, Prepared, str]:
        """The setup and the data that a split or a suite is evaluated with, and its split in that data."""
        return self._sources[split]

    @property
    def can_evaluate(self) -> bool:
        """Whether every model and data set of evaluation is there, so that its samples and scores can be found."""
        models, setups = self.store.study.models(self.name), Setup.all_of(self.config)
        return all(map(self.store.model_id, models)) and all(self.store.data(each).path.exists() for each in setups)

    def _evaluations(self, last: int) -> list[tuple[str, int]]:
        own = evaluations(self.config, last)
        suites = [name for name in self._sources if name not in ("validation", "test")]
        wanted = [*own, *((suite, step) for suite in suites for split, step in own if split == "test")]
        return [(split, step) for split, step in wanted if split in self._sources]

    def is_untrained(self, step: int) -> bool:
        """Whether the policy at `step` is the base model, which is sampled once for every arm and seed."""
        return not step and not self.config.init_from

    def eval_engine(self, run: Run) -> EngineConfig:
        """`eval.engine`, or the engine that the run trained with."""
        return self.config.eval.engine or self.engine(run)

    def samples_at(self, run: Run, seed: int, split: str, step: int) -> Artifact:
        """The samples of one checkpoint. They are known by its weights, and so serve every run that has those."""
        policy = {} if self.is_untrained(step) else {"weights": run.weights_digest(step), "seed": seed, "step": step}
        setup, data, own_split = self.source(split)
        given = (self.config, setup, self.eval_engine(run), own_split, data.digests[own_split], policy)
        return self._current_evaluation(self.store.specs.samples(*given))

    def samples_of(self, run: Run, seed: int, last: int) -> Samples:
        """The samples of a result at step `last`, as far as `run` has the checkpoints for them."""
        found = {}
        for split, step in self._evaluations(last):
            with suppress(Damaged):
                found[split, step] = self.samples_at(run, seed, split, step)
        return found

    def samples(self, seed: int) -> Samples:
        """A run's samples. One that has not ended gives the checkpoints so far, on validation alone."""
        run = self.run(seed)
        if run.outcome.exists():
            wanted = self._evaluations(read_record(run.outcome)["final_step"])
        else:
            planned = self._evaluations(self.config.train.steps)
            wanted = [(split, step) for split, step in planned if split == "validation" and run.weights(step).exists()]
        return {(split, step): self.samples_at(run, seed, split, step) for split, step in wanted}

    def scores(self, samples: Artifact, split: str) -> dict[str, Artifact]:
        """A split's scores: by the prefix of each of its `scorers`, by each of `eval.metrics`, and `kl`."""
        (setup, _, own_split), specs, key = self.source(split), self.store.specs, samples.spec.key
        found = {prefix: specs.scores(key, scorer) for prefix, scorer in setup.scorers.items()}
        found |= {target: specs.metric(key, setup, target) for target in setup.eval.metrics}
        found |= {"kl": specs.kl(key)} if setup.eval.kl and own_split == "test" else {}
        return {name: self._current_evaluation(spec) for name, spec in found.items()}

    def with_scores(self, samples: Samples) -> list[Artifact]:
        """These samples, and all their scores."""
        return [each for (split, _), own in samples.items() for each in (own, *self.scores(own, split).values())]

    def evaluated(self, seed: int) -> Samples:
        """Those of `samples` that have all their scores."""
        found = self.samples(seed).items()
        return {what: own for what, own in found if all(each.path.exists() for each in self.with_scores({what: own}))}

    def is_evaluated(self, seed: int) -> bool:
        """Whether a run has ended and has all its scores."""
        return self.run(seed).outcome.exists() and self.can_evaluate and self.evaluated(seed) == self.samples(seed)
