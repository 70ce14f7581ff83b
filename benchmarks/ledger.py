"""A million judge calls: building their table, and starting a job on their cache and budget.

    make bench

Each is timed in a process of its own, against a plain `json.loads` of the same ledger in the same run.
"""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import duckdb

from grpoflow.judge import Caller
from grpoflow.judge.budget import Budget
from grpoflow.judge.cache import VerdictCache
from grpoflow.judge.ledger import Call, Ledger, Usage
from grpoflow.report.cost import load_ledger
from grpoflow.store.journal import Journal
from grpoflow.store.layout import Store
from grpoflow.study.load import load_study
from grpoflow.system.hashing import digest

CALLS, JOBS = 1_000_000, 100
USAGE = Usage(500, 100, 40)
SOURCE = "http://127.0.0.1/v1"


def open_store(folder: Path) -> Store:
    judge = {"kind": "api", "model": "m", "base_url": SOURCE, "price_in": 1, "price_out": 2, "budget_usd": 1e6}
    study = {"model": "m", "results": str(folder), "task": {"data": __file__}, "judge": judge, "arms": {"e0": {}}}
    (folder / "study.yaml").write_text(json.dumps(study))
    return Store(load_study(folder / "study.yaml"))


def fill(store: Store) -> None:
    """Each paid call has two ledger lines, as in a real run, and one verdict."""
    for job in range(JOBS):
        ledger, count = Ledger(store.ledger, Caller("train", "e0", job), SOURCE, "m", (1, 1, 2)), CALLS // JOBS
        calls = (Call("unknown", 1), Call("ok", 1, USAGE, latency=0.8))
        ledger._journal.append(ledger._row(attempt, call) for attempt in range(count) for call in calls)
        verdicts = ({"key": digest(job, n), "score": 7.0, "usage": [500, 100, 40, 0, None]} for n in range(count))
        Journal(store.verdicts).append(verdicts)


def parse_plainly(store: Store) -> None:
    for path in store.ledger.glob("*.jsonl"):
        for line in path.read_text().splitlines():
            json.loads(line)


def build_table(store: Store) -> None:
    with duckdb.connect(store.database) as db:
        load_ledger(db, store)
        assert db.sql("SELECT count(*), round(sum(cost_usd)) FROM judge_calls").fetchall() == [(CALLS, 580)]


def open_cache(store: Store) -> None:
    cache = VerdictCache(store.verdicts)
    cache.refresh()
    assert cache.get(digest(JOBS - 1, 0)) == (7.0, USAGE)


def check_budget(store: Store) -> None:
    budget = Budget(store.ledger, store.study)
    budget.check(0)
    assert round(budget.spent) == 580


def timed(work: Callable[[Store], None], folder: Path) -> tuple[float, float]:
    store, started = open_store(folder), time.perf_counter()
    work(store)
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main() -> int:
    measured = {}
    with tempfile.TemporaryDirectory() as folder:
        fill(open_store(Path(folder)))
        for work in (parse_plainly, build_table, open_cache, check_budget):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, gigabytes = measured[work] = pool.submit(timed, work, Path(folder)).result()
            ratio = seconds / measured[parse_plainly][0]
            print(f"{work.__name__:14} {seconds:5.1f} s  {ratio:5.2f} x  {gigabytes:.2f} GB")
    seconds, gigabytes = measured[build_table]
    return 0 if seconds < 30 and gigabytes < 2 else 1


if __name__ == "__main__":
    sys.exit(main())
