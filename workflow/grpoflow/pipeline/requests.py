"""The files through which the controller and a cohort's jobs speak. They last for one command."""

import time
from collections.abc import Sequence
from pathlib import Path

from grpoflow.store.formats import read_record, write_record
from grpoflow.store.layout import Store
from grpoflow.system.files import staged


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
