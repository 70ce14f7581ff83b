"""Where everything lives under a study's results folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from grpoflow.config.hashing import digest
from grpoflow.config.keys import Keys, prepare_key
from grpoflow.config.settings import Arm
from grpoflow.config.study import Study
from grpoflow.core.files import read_record
from grpoflow.core.run import Run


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
        """Where the samples of each evaluated step of an ended run go."""
        run = self.run(seed)
        return {
            step: self._samples((run.weights_digest(step), seed, step)) if step else self.untrained_samples()
            for step in self.config.eval_steps(read_record(run.outcome)["final_step"])
        }

    def untrained_samples(self) -> Path:
        """Where the samples of step 0 go, for every seed of every arm that starts from the same model."""
        return self._samples(None)

    def _samples(self, checkpoint: object) -> Path:
        return self.store.root / "samples" / f"{self.keys.samples(checkpoint)}.json"

    def scores(self, samples: Path) -> dict[str, Path]:
        """Where each of the arm's opinions of some samples goes."""
        keys = {prefix: self.keys.scores(samples.stem, view) for prefix, view in self.config.opinions.items()}
        return {prefix: self.store.root / "scores" / f"{key}.json" for prefix, key in keys.items()}
