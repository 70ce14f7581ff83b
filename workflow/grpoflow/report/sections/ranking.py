"""The arms in order of the main metric, each with its seeds, its verdicts and its cost."""

from typing import Any

import numpy as np

from grpoflow.report.context import Report, Table
from grpoflow.report.cost import dollars, spending
from grpoflow.report.measures import measure_of
from grpoflow.report.outcomes import OUTCOMES, outcomes_of
from grpoflow.report.sql import Rows, as_table
from grpoflow.report.verdicts import label
from grpoflow.report.wording import duration, figure, title
from grpoflow.stats.intervals import paired_interval


def ranked(report: Report) -> Rows:
    """Each arm that has a result, the best first, with its mean, its interval and each seed's value."""
    found = report.by_arm(
        f"""SELECT arm, list(seed) AS seeds, list(prompt_id) AS prompts, list(value) AS values
        FROM ({OUTCOMES}) WHERE metric = $main AND value NOT NULL GROUP BY arm""",
        main=report.main,
        **outcomes_of(report.arms, report.config["seeds"], report.rule),
    )
    rows = []
    for row in found:
        values_SP = as_table(row["seeds"], row["prompts"], row["values"])
        interval, means = paired_interval(values_SP), np.nanmean(values_SP, axis=1).tolist()
        assert interval
        by_seed = dict(zip(sorted(set(row["seeds"])), means, strict=True))
        # Seeds weigh equally, as in the results table, even where some have a value on fewer prompts.
        value = float(np.mean(means))
        low, high = (None if end is None else value + end - interval.estimate for end in (interval.low, interval.high))
        rows.append({"arm": row["arm"], "value": value, "low": low, "high": high, "by_seed": by_seed})
    return sorted(rows, key=lambda row: -report.rule.sign(report.main) * row["value"])


def table(report: Report, arms: Rows) -> Table:
    """The rows of `ranked`. A flagged seed's value has a dagger."""
    flagged = {(run["arm"], run["seed"]) for run in report.query("FROM flagged_runs")}
    suspect = {row["arm"] for row in report.query("SELECT arm FROM behaviours WHERE suspect")}
    verdicts = report.query("FROM contrasts WHERE verdict IS NOT NULL ORDER BY contrast")
    seconds = report.query(
        """SELECT arm, sum(seconds) AS seconds
        FROM (SELECT arm, seconds FROM steps UNION ALL SELECT arm, eval_seconds FROM runs) GROUP BY arm"""
    )
    hours, parts = {row["arm"]: row["seconds"] for row in seconds}, spending(report.db)["by_arm_and_stage"]
    rows, exported = [], []
    for row in arms:
        arm, costs = row["arm"], [part["total_usd"] for part in parts if part["arm"] == row["arm"]]
        usd = None if None in costs else sum(costs)
        seeds = (figure(value) + "\N{DAGGER}" * ((arm, seed) in flagged) for seed, value in row["by_seed"].items())
        against = "; ".join(f"against {each['baseline']}: {label(each)}" for each in verdicts if each["arm"] == arm)
        bounds = "" if row["low"] is None else f" ({figure(row['low'])} to {figure(row['high'])})"
        rows.append(
            [
                (arm, "suspect") if arm in suspect else arm,
                figure(row["value"]) + bounds,
                " ".join(seeds),
                against,
                duration(hours.get(arm)),
                dollars(usd),
            ]
        )
        exported.append(
            {key: row[key] for key in ("arm", "value", "low", "high")}
            | {"seconds": hours.get(arm), "usd": usd, "suspect": arm in suspect}
        )
    report.exports.add("ranking", exported)
    return Table(["Arm", f"{title(report.main)} (95% interval)", "By seed", "Verdict", "Time", "Judging"], rows, left=4)


def best(report: Report, arms: Rows) -> dict[str, Any] | None:
    """The first of several arms, unless it ties with the second, is suspect, has collapsed or has another measure."""
    if len(arms) < 2 or arms[0]["value"] == arms[1]["value"]:
        return None
    first, *others = (measure_of(report.config["arms"][row["arm"]]) for row in arms)
    is_flawed = report.query(
        """SELECT arm FROM flagged_runs WHERE arm = $1 AND lacks_values
        UNION SELECT arm FROM behaviours WHERE arm = $1 AND suspect""",
        arms[0]["arm"],
    )
    return None if is_flawed or any(other != first for other in others) else arms[0]
