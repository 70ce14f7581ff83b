"""Fills `flagged_runs`: the runs that ended, but collapsed or lie far from their arm's other seeds."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection

from grpoflow.report.sql import Rows, as_table, query
from grpoflow.report.wording import figure, phrase
from grpoflow.stats.outliers import outlying_seed

#: A run has collapsed if every group of its last so many steps was tied, unless it had solved the task: most of its
#: answers were right, or every completion earned the highest reward that the run ever got.
_TIED_STEPS = 5
#: Or if its gate pass on the test prompts has fallen by this much, to under half of what it was.
_GATE_DROP = 0.25


def flagged_runs(db: DuckDBPyConnection, metrics: list[str]) -> Rows:
    """One row for each such run. `metrics` are those that decide a verdict."""
    found: dict[tuple[str, int], dict[str, Any]] = {}
    for row in (*_failing_gates(db), *_unmeasured(db, metrics), *_without_signal(db), *_outlying(db, metrics)):
        found.setdefault((row["arm"], row["seed"]), {"lacks_values": False} | row)
    return list(found.values())


def _without_signal(db: DuckDBPyConnection) -> Iterator[dict[str, Any]]:
    columns = db.table("steps").columns
    if "tied_groups" not in columns:
        return
    right = "correct > 0.5" if "correct" in columns else "false"
    solved = f"coalesce({right} OR (worst < best AND reward > best - 1e-6), false)"
    for row in query(
        db,
        f"""WITH ranges AS (SELECT arm, seed, min(reward) AS worst, max(reward) AS best FROM rollouts GROUP BY ALL)
        SELECT arm, seed, coalesce(max(step) FILTER (tied_groups IS DISTINCT FROM 1 OR {solved}), 0) + 1 AS first
        FROM steps JOIN runs USING (arm, seed) LEFT JOIN ranges USING (arm, seed)
        WHERE step <= chosen_step GROUP BY arm, seed
        HAVING max(step) - first + 1 >= ? ORDER BY ALL""",
        _TIED_STEPS,
    ):
        reason = f"every group was tied from step {row.pop('first'):,} on"
        yield row | {"kind": "collapsed", "reason": reason}


def _failing_gates(db: DuckDBPyConnection) -> Iterator[dict[str, Any]]:
    for row in query(
        db,
        """SELECT arm, seed, avg(value) FILTER (step = 0) AS before, avg(value) FILTER (step = chosen_step) AS after
        FROM test_metrics JOIN runs USING (arm, seed) WHERE metric = 'gate_pass' GROUP BY arm, seed
        HAVING before - after > ? AND after < before / 2 ORDER BY ALL""",
        _GATE_DROP,
    ):
        reason = f"its gate pass fell from {row.pop('before'):.2f} to {row.pop('after'):.2f}"
        yield row | {"kind": "collapsed", "reason": reason, "lacks_values": True}


def _unmeasured(db: DuckDBPyConnection, metrics: list[str]) -> Iterator[dict[str, Any]]:
    """A result with no value at all, though its start or another of its arm's seeds has some."""
    for row in query(
        db,
        """SELECT arm, seed, metric FROM test_prompt_metrics JOIN runs USING (arm, seed)
        WHERE list_contains(?, metric) AND chosen_step NOT NULL GROUP BY arm, seed, metric
        QUALIFY count(*) FILTER (isfinite(value) AND step = chosen_step) = 0
            AND sum(count(*) FILTER (isfinite(value))) OVER (PARTITION BY arm, metric) > 0
        ORDER BY ALL""",
        metrics,
    ):
        reason = f"it has no {phrase(row.pop('metric'))} on any test prompt"
        yield row | {"kind": "collapsed", "reason": reason, "lacks_values": True}


def _outlying(db: DuckDBPyConnection, metrics: list[str]) -> Iterator[dict[str, Any]]:
    for row in query(
        db,
        """SELECT arm, metric, list(seed) AS seeds, list(prompt_id) AS prompts, list(value) AS values
        FROM test_prompt_metrics JOIN runs USING (arm, seed)
        WHERE step = chosen_step AND list_contains(?, metric) AND isfinite(value) GROUP BY ALL ORDER BY arm, metric""",
        metrics,
    ):
        values_SP = as_table(row["seeds"], row["prompts"], row["values"])
        if (place := outlying_seed(values_SP)) is not None:
            means_S = np.nanmean(values_SP, axis=1)
            others = np.delete(means_S, place)
            reason = (
                f"its {phrase(row['metric'])} is {figure(means_S[place])}, "
                f"and the other seeds' {figure(others.min())} to {figure(others.max())}"
            )
            yield {"arm": row["arm"], "seed": sorted(set(row["seeds"]))[place], "kind": "outlying", "reason": reason}
