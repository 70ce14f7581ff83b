"""Files whose time tells Snakemake that a job's key has changed."""

import tempfile
from pathlib import Path

from grpoflow.config.keys import Keys, prepare_key, stage_key
from grpoflow.core.files import staged
from grpoflow.core.store import Store


class Stamps:
    """A stamp's key goes by the names and bytes of inputs, which are known before any job has run.

    The job then works out the key of its result from the pinned models and prepared rows, and returns at
    once if the store has it.
    """

    def __init__(self, store: Store, may_write: bool) -> None:
        self._store, self._study = store, store.study
        # A dry run changes nothing. It gets a new file elsewhere, which Snakemake takes as a change too.
        self._scratch = None if may_write else tempfile.TemporaryDirectory(prefix="grpoflow-")
        self._keys = {
            name: Keys(
                self._study, arm, prepare_key(self._study, arm), self._study.model_listings.__getitem__
            )
            for name, arm in self._study.arms.items()
        }

    def data(self, arm: str) -> Path:
        """The stamp of the published splits."""
        return self._stamp("data", self._keys[arm].rows)

    def train(self, arm: str, seed: int) -> Path:
        """The stamp of one run."""
        return self._stamp(f"{arm}.seed-{seed}.train", self._keys[arm].run(seed))

    def final(self, arm: str, seed: int) -> Path:
        """The stamp of an arm's result."""
        return self._stamp(f"{arm}.final", self._keys[arm].run(seed))

    def sample(self, arm: str, seed: int) -> Path:
        """The stamp of one run's evaluation samples."""
        return self._stamp(f"{arm}.seed-{seed}.sample", self._sample_key(arm, seed))

    def score(self, arm: str, seed: int) -> Path:
        """The stamp of their scores."""
        return self._stamp(f"{arm}.seed-{seed}.score", self._score_key(arm, seed))

    def database(self) -> Path:
        """The stamp of the database, which money spent outside the workflow renews too."""
        study, database = self._study, self._store.database
        runs = [(arm, seed, self._score_key(arm, seed)) for arm, seed in study.runs]
        contrasts = [contrast.model_dump() for contrast in study.contrasts]
        key = stage_key("database", runs, contrasts, sorted(study.prices.items()))
        built = database.stat().st_mtime if database.exists() else 0
        spent_since = any(path.stat().st_mtime > built for path in self._store.ledger.glob("*.jsonl"))
        return self._stamp("database", key, renew=spent_since)

    def report(self) -> Path:
        """The stamp of the report."""
        return self._stamp("report", stage_key("report"))

    def _sample_key(self, arm: str, seed: int) -> str:
        keys = self._keys[arm]
        return keys.samples((keys.run(seed), keys.arm.eval_steps(keys.arm.train.steps)))

    def _score_key(self, arm: str, seed: int) -> str:
        keys, samples = self._keys[arm], self._sample_key(arm, seed)
        return " ".join(keys.scores(samples, opinion) for opinion in keys.arm.opinions.values())

    def _stamp(self, name: str, key: str, renew: bool = False) -> Path:
        path = self._store.root / "stamps" / name
        if renew or not path.exists() or path.read_text() != key:
            path = Path(self._scratch.name, name) if self._scratch else path
            with staged(path) as draft:
                draft.write_text(key)
        return path
