"""Decides when a cohort's job is no longer worth submitting again.

Snakemake knows only a fixed count of retries, which the SLURM profile sets high, for runs that outlast the queue's
limit. A run's own error uses none of them, since its job still succeeds. Snakemake asks for a job's resources anew
before each attempt, and that is where a job that is getting nowhere is noticed.
"""

from contextlib import suppress

from grpoflow.errors import UserError
from grpoflow.pipeline.requests import Requests
from grpoflow.store.formats import Damaged
from grpoflow.store.layout import ArmStore, Store

_FRUITLESS_ATTEMPTS = 3


class Retries:
    """Keeps how far each job had come before each of its attempts."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._progress: dict[tuple[str, str], dict[int, int]] = {}

    def before(self, stage: str, job: str, attempt: int) -> None:
        """Fail the job's runs once it has made no progress for long, so that its next attempt ends at once."""
        marks = self._progress.setdefault((stage, job), {1: 0})
        if attempt in marks:
            return
        store = Store(self._store.study)
        runs = [(store.arm(name), seed) for name, seed in Requests(store).read(stage, job)]
        marks[attempt] = sum(_progress(arm, stage, seed) for arm, seed in runs)
        fruitless = list(marks.values()).count(marks[attempt]) - 1
        message = f"its job failed {_FRUITLESS_ATTEMPTS} times in a row with no progress"
        if fruitless > _FRUITLESS_ATTEMPTS:  # it cannot even start, as when sbatch refuses it
            raise UserError(f"{stage}.{job}: {message}")
        for arm, seed in runs if fruitless == _FRUITLESS_ATTEMPTS else ():
            failure = store.failure(stage, arm.name, seed)
            if not (failure.exists() or (stage == "train" and arm.is_ready and arm.run(seed).outcome.exists())):
                store.fail(failure, message)


def _progress(arm: ArmStore, stage: str, seed: int) -> int:
    """A number that grows when a job saves something."""
    with suppress(Damaged):
        if stage == "train":
            run = arm.run(seed)
            return max([*run.saved_steps(), *(path.stat().st_mtime_ns for path in run.output.rglob("*"))], default=0)
        return sum(each.path.exists() for each in arm.with_scores(arm.samples(seed)))
    return 0
