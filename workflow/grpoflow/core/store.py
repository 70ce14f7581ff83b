"""Where everything lives under a study's results folder."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from grpoflow.config.hashing import digest
from grpoflow.config.keys import Keys, prepare_key
from grpoflow.config.settings import Arm
from grpoflow.config.study import Study
from grpoflow.core.files import read_record, staged
from grpoflow.core.run import Run
from grpoflow.errors import UserError


class Store:
    """`<results>/store` holds what is costly to make, under its key, out of Snakemake's reach."""

    def __init__(self, study: Study, accounts: "Store | None" = None) -> None:
        """`accounts` is another store, whose ledger and verdicts this one is to use."""
        self.study = study
        self.root = study.results / "store"
        self.ledger: Path = accounts.ledger if accounts else self.root / "ledger"
        self.verdicts: Path = accounts.verdicts if accounts else self.root / "verdicts"
        self.failures = self.root / "failures"
        self.database = study.results / "study.duckdb"
        self.report = study.results / "report.html"

    def pin(self, model: str) -> Path:
        """The record of which revision or content a model's name stands for in this study."""
        return self.root / "models" / f"{digest(self.study.model_listings[model])}.json"

    def splits(self, arm: str) -> Path:
        """The record of an arm's prepared data. The Arrow files lie beside it."""
        return self.root / "data" / prepare_key(self.study, self.study.arms[arm]) / "splits.json"

    def arm_with_splits(self, key: str) -> str:
        """An arm whose prepared data has this key."""
        return next(arm for arm in self.study.arms if self.splits(arm).parent.name == key)

    def published(self, arm: str, seed: int) -> Path:
        """The folder in which users find a run."""
        return self.study.results / arm / f"seed-{seed}"

    def done(self, stage: str, arm: str, seed: int) -> Path:
        """The small file that tells Snakemake that a sample or score job has ended."""
        return self.root / "done" / f"{arm}.seed-{seed}.{stage}"

    def failure(self, *job: object) -> Path:
        """The message of a job that has failed for good, named by its stage and wildcards."""
        return self.failures / ".".join(map(str, job))

    def fail(self, failure: Path, message: str) -> None:
        """Leave a `failure`, if the disk has room for it. The job's exit code does not depend on that."""
        with suppress(OSError, UserError), staged(failure) as draft:
            draft.write_text(message, encoding="utf-8")

    def is_ready(self, arm: str) -> bool:
        """Whether an arm's models are pinned and its data prepared, so that its keys are known."""
        return self.splits(arm).exists() and all(self.pin(name).exists() for name in self.study.models(arm))

    def arm(self, name: str) -> "ArmStore":
        """One arm's results, once it `is_ready`."""
        return ArmStore(self, name)


@dataclass(frozen=True)
class ArmStore:
    """One arm's part of the store, found by the content of its models and rows."""

    store: Store
    name: str

    @property
    def config(self) -> Arm:
        """The arm's settings."""
        return self.store.study.arms[self.name]

    @cached_property
    def keys(self) -> Keys:
        """The arm's stage keys."""
        rows = read_record(self.store.splits(self.name))["rows"]
        return Keys(self.store.study, self.config, rows, lambda name: read_record(self.store.pin(name))["id"])

    def run(self, seed: int) -> Run:
        """The run with this seed."""
        return Run(self.store.root / "runs" / self.keys.checkpoints(seed), self.config.train.steps)

    def samples(self, seed: int) -> dict[int, Path]:
        """Where the samples of each step to evaluate go. A run that has not ended gives those saved so far."""
        run = self.run(seed)
        last = read_record(run.outcome)["final_step"] if run.outcome.exists() else run.steps
        return {
            step: self._samples((run.weights_digest(step), seed, step)) if step else self.untrained_samples()
            for step in self.config.eval_steps(last)
            if run.checkpoint(step).exists()
        }

    def evaluated(self, seed: int) -> dict[int, Path]:
        """Those of `samples` that have all their scores."""
        found = self.samples(seed).items()
        return {step: path for step, path in found if all(scores.exists() for scores in self.scores(path).values())}

    def is_evaluated(self, seed: int) -> bool:
        """Whether a run has ended and has all its scores."""
        return self.run(seed).outcome.exists() and self.evaluated(seed) == self.samples(seed)

    def untrained_samples(self) -> Path:
        """Where the samples of step 0 go, for every seed of every arm that starts from the same model."""
        return self._samples(None)

    def _samples(self, checkpoint: object) -> Path:
        return self.store.root / "samples" / f"{self.keys.samples(checkpoint)}.json"

    def scores(self, samples: Path) -> dict[str, Path]:
        """Where each of the arm's opinions of some samples goes."""
        keys = {prefix: self.keys.scores(samples.stem, view) for prefix, view in self.config.opinions.items()}
        return {prefix: self.store.root / "scores" / f"{key}.json" for prefix, key in keys.items()}
