"""What a study has spent and will spend, read from the ledger's files through DuckDB."""

import glob
import logging
from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection

from grpoflow.config.judges import ApiJudgeConfig
from grpoflow.judge.estimate import Calls, Counts, planned_calls, prompts_evaluated, study_calls, total_usd
from grpoflow.report.sql import query, run_script
from grpoflow.store import journal
from grpoflow.store.artifact import Artifact
from grpoflow.store.formats import check_format
from grpoflow.store.layout import Store
from grpoflow.store.rounds import planned_runs
from grpoflow.store.seals import ledger_loss
from grpoflow.study.plan import evaluations

log = logging.getLogger(__name__)

_LINE_COLUMNS = {
    **dict.fromkeys(("arm", "stage", "source", "model", "status", "detail"), "VARCHAR"),
    **dict.fromkeys(("format", "id", "seed", "step"), "BIGINT"),
    **dict.fromkeys(("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens"), "BIGINT"),
    **dict.fromkeys(("time", "latency", "reported_usd"), "DOUBLE"),
    "cached": "BOOLEAN",
    "prices": "DOUBLE[]",
}
_SUMS = """
    count(*) FILTER (NOT cached) AS calls,
    count(*) FILTER (cached) AS cache_hits,
    count(*) FILTER (status NOT IN ('ok', 'unknown')) AS failed_calls,
    count(*) FILTER (cost_usd IS NULL) AS unknown_calls,
    coalesce(sum(input_tokens), 0) AS input_tokens,
    coalesce(sum(output_tokens), 0) AS output_tokens,
    if(bool_or(cost_usd IS NULL AND input_tokens IS NOT NULL), NULL, coalesce(sum(cost_usd), 0)) AS total_usd,
    sum(saved_usd) AS saved_usd
"""


def load_ledger(db: DuckDBPyConnection, store: Store) -> None:
    """Make the `judge_calls` table. Torn lines are passed over, so jobs may be writing meanwhile."""
    if loss := ledger_loss(store.ledger):
        log.warning("warning: %s", loss)
    columns = ", ".join(f"{name} {kind}" for name, kind in _LINE_COLUMNS.items())
    db.execute(f"CREATE TEMP TABLE ledger_lines ({columns}, file VARCHAR)")
    # DuckDB reads the brackets and stars of a path as a pattern, hence the escaping.
    if files := sorted(store.ledger.glob("*.jsonl")):
        db.execute(
            """INSERT INTO ledger_lines BY NAME SELECT * EXCLUDE (filename), parse_filename(filename) AS file
            FROM read_ndjson(?, columns = ?, ignore_errors = true, filename = true, hive_partitioning = false)
            WHERE format IS NOT NULL""",
            [[glob.escape(str(path)) for path in files], _LINE_COLUMNS],
        )
    newest = query(db, "SELECT coalesce(max(format), 0) AS format FROM ledger_lines")[0]["format"]
    check_format(store.ledger, newest, journal.FORMAT)
    db.execute("CREATE TEMP TABLE prices (source VARCHAR, model VARCHAR, rates DOUBLE[])")
    for (source, model), rates in store.study.prices.items():
        db.execute("INSERT INTO prices VALUES (?, ?, ?)", [source, model, list(rates)])
    run_script(db, "ledger.sql")
    db.execute("DROP TABLE ledger_lines; DROP TABLE prices")


def spending(db: DuckDBPyConnection) -> dict[str, Any]:
    """Totals, and the same by arm, stage and judge. `total_usd` is None where billed tokens have no price."""
    parts = query(
        db, f"SELECT arm, stage, model, {_SUMS} FROM judge_calls GROUP BY ALL ORDER BY arm, stage DESC, model"
    )
    statuses = query(db, "SELECT status, count(*) AS calls FROM judge_calls WHERE NOT cached GROUP BY ALL ORDER BY ALL")
    return {
        **query(db, f"SELECT {_SUMS} FROM judge_calls")[0],
        "by_arm_and_stage": parts,
        "by_run": query(db, f"SELECT arm, seed, {_SUMS} FROM judge_calls GROUP BY ALL ORDER BY arm, seed"),
        "by_status": {row["status"]: row["calls"] for row in statuses},
    }


def remaining_usd(db: DuckDBPyConnection, store: Store, counts: Counts) -> float | None:
    """The work still to do, at what a verdict has cost so far, failed attempts included, or else the estimate."""
    observed = query(
        db,
        """SELECT source, model, sum(cost_usd) / count(*) FILTER (status = 'ok' AND cost_usd IS NOT NULL) AS usd
        FROM judge_calls WHERE NOT cached GROUP BY ALL HAVING bool_or(status = 'ok' AND cost_usd IS NOT NULL)""",
    )
    rates = {(row["source"], row["model"]): row["usd"] for row in observed}
    return total_usd(
        (calls.count, rates.get((calls.judge.source, calls.judge.model), calls.usd))
        for calls in _remaining_calls(store, counts)
        if isinstance(calls.judge, ApiJudgeConfig)
    )


def dollars(amount: float | None) -> str:
    """An amount for people to read."""
    return "unknown" if amount is None else f"${amount:,.2f}" if amount >= 1 or not amount else f"${amount:.4f}"


def _remaining_calls(store: Store, counts: Counts) -> list[Calls]:
    calls = [each for each in study_calls(store.study, counts) if not store.arm(each.arm).is_ready]
    planned = planned_runs(store)
    for arm in (arm for arm in map(store.arm, store.study.arms) if arm.is_ready):
        name, steps = arm.name, 0
        splits: list[str] = []
        known: dict[Path, tuple[str, Artifact]] = {}
        for seed in (seed for each, seed in planned if each == name):
            run = arm.run(seed)
            if run.outcome.exists():
                known |= {
                    own.path: (split, own) for (split, _), own in arm.samples(seed).items() if split in counts[name]
                }
                continue
            steps += run.steps - run.steps_done()
            for split, step in evaluations(arm.config, run.steps):
                if arm.is_untrained(step):
                    own = arm.samples_at(run, seed, split, step)
                    known[own.path] = split, own
                else:
                    splits.append(split)
        splits += [split for split, own in known.values() if not arm.scores(own, split)[""].path.exists()]
        calls += planned_calls(store.study, name, steps, prompts_evaluated(arm.config, counts[name], splits))
    return calls
