"""The arms in order of the main metric, each with its seeds, its verdicts and its cost."""

from typing import Any

import numpy as np

from grpoflow.report.context import Report, Table
from grpoflow.report.cost import dollars, spending
from grpoflow.report.outcomes import OUTCOMES, outcomes_of
from grpoflow.report.sql import Rows, as_table
from grpoflow.report.verdicts import label
from grpoflow.report.wording import duration, figure, setting, title
from grpoflow.stats.intervals import paired_interval
from grpoflow.stats.metrics import limits_of
from grpoflow.study.layers import flattened

DAGGER = "\N{DAGGER}"
_MOST_CHANGES, _CHANGE_CHARACTERS = 3, 50


def ranked(report: Report) -> Rows:
    """Each arm, the best first and those without a result last, with its mean, its interval and each seed's value."""
    found = report.query(
        f"""SELECT arm, list(seed) AS seeds, list(prompt_id) AS prompts, list(value) AS values
        FROM ({OUTCOMES}) WHERE metric = $main AND value NOT NULL GROUP BY arm""",
        main=report.main,
        **outcomes_of(report.arms, report.config["seeds"], report.rule),
    )
    rows: dict[str, dict[str, Any]] = {}
    for arm in report.arms:
        seeds = [run["seed"] for run in report.runs if run["arm"] == arm and run["seed"] in report.config["seeds"]]
        flagged = [run["seed"] for run in report.query("FROM flagged_runs WHERE arm = ?", arm)]
        rows[arm] = {"arm": arm, "value": None, "low": None, "high": None}
        rows[arm] |= {"by_seed": dict.fromkeys(seeds), "flagged": flagged}
    for each in found:
        row, values_SP = rows[each["arm"]], as_table(each["seeds"], each["prompts"], each["values"])
        interval, means = paired_interval(values_SP), np.nanmean(values_SP, axis=1).tolist()
        assert interval
        row["by_seed"] |= dict(zip(sorted(set(each["seeds"])), means, strict=True))
        # Seeds weigh equally, as in the results table, even where some have a value on fewer prompts.
        row["value"] = float(np.mean(means))
        least, most = limits_of(report.main) if np.nanmin(values_SP) >= 0 else (-np.inf, np.inf)
        for side, end in (("low", interval.low), ("high", interval.high)):
            row[side] = end if end is None else float(np.clip(row["value"] + end - interval.estimate, least, most))
    sign = report.rule.sign(report.main)
    return sorted(rows.values(), key=lambda row: np.inf if row["value"] is None else -sign * row["value"])


def with_bounds(value: float | None, row: dict[str, Any], sign: str = "") -> str:
    """A value with the interval of its row."""
    bounds = "" if row["low"] is None else f" ({figure(row['low'], sign)} to {figure(row['high'], sign)})"
    return figure(value, sign) + bounds


def table(report: Report) -> Table:
    """The rows of `ranked`. A flagged seed's value has a dagger."""
    suspect = {row["arm"] for row in report.query("SELECT arm FROM behaviours WHERE suspect")}
    verdicts = report.query("FROM contrasts WHERE verdict IS NOT NULL ORDER BY contrast")
    seconds = report.query(
        """SELECT arm, sum(seconds) AS seconds
        FROM (SELECT arm, seconds FROM steps UNION ALL SELECT arm, eval_seconds FROM runs) GROUP BY arm"""
    )
    hours, parts = {row["arm"]: row["seconds"] for row in seconds}, spending(report.db)["by_arm_and_stage"]
    rows, exported = [], []
    for row in ranked(report):
        arm, costs = row["arm"], [part["total_usd"] for part in parts if part["arm"] == row["arm"]]
        usd, values = None if None in costs else sum(costs), row["by_seed"].items()
        seeds = ", ".join(f"{seed}:\xa0{figure(value)}{DAGGER * (seed in row['flagged'])}" for seed, value in values)
        against = "; ".join(f"against {each['baseline']}: {label(each)}" for each in verdicts if each["arm"] == arm)
        words = [with_bounds(row["value"], row), against, _changes(report, arm), seeds]
        rows.append([(arm, "suspect") if arm in suspect else arm, *words, duration(hours.get(arm)), dollars(usd)])
        exported.append(
            {key: row[key] for key in ("arm", "value", "low", "high")}
            | {"seconds": hours.get(arm), "usd": usd, "suspect": arm in suspect}
        )
    report.exports.add("ranking", exported)
    words = [f"{title(report.main)} (95% interval)", "Verdict", f"Changes from {report.arms[0]}", "By seed"]
    return Table(["Arm", *words, "Time", "Judging"], rows, left=5)


def _changes(report: Report, arm: str) -> str:
    own, first = (flattened(report.config["arms"][name]) for name in (arm, report.arms[0]))
    said = [f"{key}\xa0{setting(value)}" for key, value in own.items() if value != first.get(key)]
    shown = [text[:_CHANGE_CHARACTERS] + "\N{HORIZONTAL ELLIPSIS}" * (len(text) > _CHANGE_CHARACTERS) for text in said]
    return ", ".join(shown[:_MOST_CHANGES] + [f"and {len(said) - _MOST_CHANGES} more"] * (len(said) > _MOST_CHANGES))
