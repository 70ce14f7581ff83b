"""The report of a large study: 10 arms, 5 seeds and 1,000 steps, with 16 rollouts a step and 30 layers.

    python benchmarks/report.py

The database is synthetic. Taking the contrasts and writing the report with its exports are timed together.
"""

import sys
import tempfile
import time
from pathlib import Path

import duckdb

from grpoflow.report.contrasts import add_contrasts
from grpoflow.report.page import write_report

SECONDS, MEGABYTES = 60, 10


def build(path: Path) -> None:
    """Completions are longer than the report shows, so that its size is at its cap."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from synthetic import Arm, Study

    arms = {f"arm-{index}": Arm({"deviation": index / 100}) for index in range(10)}
    study = Study(arms, seeds=(1, 2, 3, 4, 5), steps=1000, checkpoints=10, prompts=100, rollouts=16, layers=30)
    study.figures = ("gate_pass", "words", "tokens", "entropy", "kl", "loss", "grad_norm", "logprob_gap")
    study.write(path, "UPDATE samples SET completion = repeat(completion, 10) WHERE prompt_id < 'p010'")


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        database, report = Path(folder) / "study.duckdb", Path(folder) / "report.html"
        build(database)
        started, cpu_started = time.perf_counter(), time.process_time()
        with duckdb.connect(database) as db:
            add_contrasts(db)
        write_report(database, report)
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        megabytes = report.stat().st_size / 1e6
    print(f"{seconds:.1f} s (target {SECONDS}), {cpu_seconds:.1f} s of CPU, {megabytes:.1f} MB (target {MEGABYTES})")
    return 0 if seconds < SECONDS and megabytes < MEGABYTES else 1


if __name__ == "__main__":
    sys.exit(main())
