"""The files through which the controller and a cohort's jobs speak. They last for one command."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from grpoflow.store.formats import read_record, write_record
from grpoflow.store.layout import Store
from grpoflow.system.files import remove, staged
from grpoflow.system.locks import claim, is_leased


class Requests:
    """A job is asked to bring some runs through a stage, and leaves a receipt for each that it did."""

    def __init__(self, store: Store) -> None:
        self.folder = store.root / "jobs"

    def write(self, stage: str, job: str, runs: Sequence[tuple[str, int]]) -> None:
        """Ask a job for these runs."""
        write_record(self.folder / f"{job}.{stage}.json", {"runs": runs})

    def read(self, stage: str, job: str) -> list[tuple[str, int]]:
        """What `write` wrote."""
        return [(arm, seed) for arm, seed in read_record(self.folder / f"{job}.{stage}.json")["runs"]]

    @contextmanager
    def working(self, stage: str, job: str) -> Iterator[None]:
        """Leave a mark that only a kill does not remove."""
        mark = self.folder / f"{job or 'study'}.{stage}.working"
        with ExitStack() as stack:
            if claim(mark, stack, wait=False):
                mark.touch()
                stack.callback(remove, mark)
            yield

    def killed(self) -> list[tuple[str, str]]:
        """The stage and name of each job that has ended without a word, and has not been started again."""
        marks = (mark for mark in sorted(self.folder.glob("*.working")) if not is_leased(mark) and mark.exists())
        return [(stage, job) for job, _, stage in (mark.stem.rpartition(".") for mark in marks)]

    def receipts(self, stage: str, job: str) -> Path:
        """The job's output: a folder with a file for each run that succeeded."""
        return self.folder / f"{job}.{stage}"

    def receipt(self, stage: str, job: str, run: tuple[str, int]) -> Path:
        """One of those files."""
        return self.receipts(stage, job) / f"{run[0]}.seed-{run[1]}"

    def write_receipts(self, stage: str, job: str, runs: Sequence[tuple[str, int]]) -> None:
        """End a job. The time makes the content new, without which Snakemake would not rerun the jobs that follow."""
        with staged(self.receipts(stage, job)) as draft:
            draft.mkdir()
            for run in runs:
                write_record(draft / self.receipt(stage, job, run).name, {"time": time.time()})
