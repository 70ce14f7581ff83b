"""Each sweep's best arm, chosen on the validation split."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection

from grpoflow.report.sql import Rows, as_table, query
from grpoflow.stats.decisions import Rule
from grpoflow.stats.intervals import paired_interval

#: A point is dropped when its interval against the leader, at this level, lies below 0.
_DROP_LEVEL = 0.01


def selections(db: DuckDBPyConnection, config: dict[str, Any], rule: Rule) -> Rows:
    """A row for each swept arm. One that lacks a seed can be best only if all do, and a tie goes to the first."""
    metric, tuning = rule.metric, config.get("tuning_seeds")
    seeds, families = tuning or config["seeds"], dict[str, list[str]]()
    for arm, sweep in config["sweeps"].items():
        families.setdefault(sweep["family"], []).append(arm)
    found = []
    for family, arms in families.items():
        rows = _standings(db, arms, seeds, metric)
        dropped = _race(db, rows, tuning, rule) if tuning else {}
        for row in rows:
            row |= {"family": family, "settings": json.dumps(config["sweeps"][row["arm"]]["values"]), "metric": metric}
            complete = row["seeds"] == (row["tried"] if tuning else len(seeds))
            row |= {"complete": complete, "dropped_after": dropped.get(row["arm"]), "best": False}
        if leader := _leader([row for row in rows if row["arm"] not in dropped], rule):
            leader["best"] = True
        found += rows
    return found


def _standings(db: DuckDBPyConnection, arms: Sequence[str], seeds: Sequence[int], metric: str) -> Rows:
    """Each arm's mean over these seeds, the number that gave a value, and the number that were tried."""
    found = query(
        db,
        """SELECT r.arm, avg(value ORDER BY r.seed) AS value, count(value) AS seeds, count(*) AS tried FROM runs r
        LEFT JOIN metrics m ON m.arm = r.arm AND m.seed = r.seed
            AND step = chosen_step AND metric = ? AND isfinite(value)
        WHERE list_contains(?, r.arm) AND list_contains(?, r.seed) GROUP BY r.arm""",
        *(metric, list(arms), list(seeds)),
    )
    by_arm = {row["arm"]: row for row in found}
    return [by_arm.get(arm, {"arm": arm, "value": None, "seeds": 0, "tried": 0}) for arm in arms]


def _leader(rows: Rows, rule: Rule) -> dict[str, Any] | None:
    measured = [row for row in rows if row["seeds"]]
    return max(
        measured, key=lambda row: (row.get("complete", True), rule.sign(rule.metric) * row["value"]), default=None
    )


def _race(db: DuckDBPyConnection, standings: Rows, seeds: Sequence[int], rule: Rule) -> dict[str, int]:
    """Replay the tuning, and give each dropped point the number of seeds after which it was dropped."""
    tried, dropped = {row["arm"]: row["tried"] for row in standings}, dict[str, int]()
    for count in range(1, len(seeds)):
        alive = [arm for arm in tried if arm not in dropped]
        if any(tried[arm] < count for arm in alive):
            break
        if leader := _leader(_standings(db, alive, seeds[:count], rule.metric), rule):
            dropped |= {arm: count for arm in alive if _is_plainly_worse(db, arm, leader["arm"], seeds[:count], rule)}
    return dropped


def _is_plainly_worse(db: DuckDBPyConnection, arm: str, leader: str, seeds: Sequence[int], rule: Rule) -> bool:
    """Whether it is behind under every seed, and by more than the noise. A point with no value is not shown to be."""
    [found] = query(
        db,
        """WITH chosen AS (
            FROM prompt_metrics JOIN runs USING (arm, seed)
            WHERE step = chosen_step AND metric = ? AND list_contains(?, seed) AND isfinite(value)
        )
        SELECT list(seed) AS seeds, list(prompt_id) AS prompts, list(a.value - b.value) AS differences
        FROM chosen a JOIN chosen b USING (seed, prompt_id) WHERE a.arm = ? AND b.arm = ?""",
        *(rule.metric, list(seeds), arm, leader),
    )
    if not found["seeds"]:
        return False
    differences_SP = rule.sign(rule.metric) * as_table(found["seeds"], found["prompts"], found["differences"])
    interval = paired_interval(differences_SP, _DROP_LEVEL)
    behind = bool((np.nanmean(differences_SP, axis=1) < 0).all())
    return behind and interval is not None and interval.high is not None and interval.high < 0
