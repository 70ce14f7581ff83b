"""The contrasts and each arm's results on the test split, and quality against diversity."""

import json
import textwrap
from typing import Any

from markupsafe import Markup

from grpoflow.report import charts
from grpoflow.report.context import Cell, Report, Table
from grpoflow.report.sql import Rows
from grpoflow.report.verdicts import by_seed
from grpoflow.report.wording import count, duration, figure, phrase, title

#: A step's label is left out if another is within these shares of the chart's width and height.
_LABEL_ROOM = (0.12, 0.06)
_COSTS = {"steps": "Equal steps", "tokens": "Equal tokens", "seconds": "Equal time"}
#: The metrics that cover only the completions which passed the gates.
_ON_PASSING = ("quality", "deviation", "coverage", "vendi", "distinct_1", "distinct_2")


def content(report: Report) -> dict[str, Any]:
    """Plots of the metrics that decide a verdict, and tables of all."""
    contrasts = report.query("FROM contrasts ORDER BY rowid")
    report.exports.add("contrasts", contrasts)
    deciding = dict.fromkeys([report.main, report.config["comparison"]["quality_metric"]])
    estimated = [row for row in contrasts if row["estimate"] is not None]
    varied = {report.main} | {row["metric"] for row in estimated if row["estimate"] or row["se"]}
    return {
        "forests": [chart for metric in deciding if (chart := _forest(report, estimated, metric))],
        "differences": _differences(report, [row for row in estimated if row["metric"] in varied]),
        "same": [phrase(name) for name in report.metrics if name in {row["metric"] for row in estimated} - varied],
        "gaps": any(
            row["missing_pairs"]
            or row["seeds"] + (row.get("repeated_seeds") or 0)
            < (row.get("planned_seeds") or len(report.config["seeds"]))
            for row in estimated
        ),
        "looks": len(report.config.get("looks", ())),
        "equal_cost": _equal_cost(report),
        "main": phrase(report.main),
        "results": _results(report),
        "pass_at_k": _pass_at_k(report),
        "diverse": "deviation" in report.metrics,
        "trade_off": _trade_off(report),
    }


def contrast_name(row: dict[str, Any]) -> str:
    """A contrast as its arm less its baseline."""
    return f"{row['arm']} \N{MINUS SIGN} {row['baseline']}"


def _forest(report: Report, contrasts: Rows, metric: str) -> Markup | None:
    rows = [
        {
            "row": row["contrast"],
            "contrast": contrast_name(row),
            **{key: row[key] for key in ("estimate", "low", "high")},
        }
        for row in contrasts
        if row["metric"] == metric
    ]
    if not rows:
        return None
    margins = {row["margin"] for row in contrasts if row["verdict"]}
    margin = margins.pop() if len(margins) == 1 and metric != report.main else None
    seeds = [
        {"row": row["contrast"], "estimate": value}
        for row in contrasts
        if row["metric"] == metric
        for value in json.loads(row.get("by_seed") or "{}").values()
    ]
    spec = charts.forest(f"Difference in {phrase(metric)}", margin and margin * report.rule.sign(metric), seeds)
    return report.chart(f"contrasts-{metric}", rows, spec)


def _bounds(row: dict[str, Any]) -> str:
    return "" if row["low"] is None else f"{figure(row['low'], '+')} to {figure(row['high'], '+')}"


def _equal_cost(report: Report) -> Table:
    found = report.query("FROM equal_cost ORDER BY rowid")
    report.exports.add("equal-cost", found)
    cells: dict[tuple[int, str], dict[str, Cell]] = {}
    for row in found:
        budget = duration(row["budget"]) if row["cost"] == "seconds" else f"{row['budget']:,.0f} {row['cost']}"
        cell = figure(row["estimate"], "+"), f"{_bounds(row)}\nat {budget}"
        cells.setdefault((row["contrast"], contrast_name(row)), {})[row["cost"]] = cell
    rows = [[label, *(row.get(cost, "none") for cost in _COSTS)] for (_, label), row in cells.items()]
    return Table(["Contrast", *_COSTS.values()], rows)


def _pass_at_k(report: Report) -> list[Markup]:
    """A curve for the test split and for each suite that has pass@k. Accuracy is pass@1."""
    found = report.by_arm(
        r"""SELECT arm, regexp_extract(metric, '^(.*/)?(pass@\d+|accuracy)$', 1) AS suite,
            coalesce(try_cast(split_part(metric, '@', 2) AS INTEGER), 1) AS k, avg(value ORDER BY seed) AS value
        FROM test_metrics JOIN runs USING (arm, seed)
        WHERE step = chosen_step AND regexp_full_match(metric, '([^/]*/)?(pass@\d+|accuracy)')
        GROUP BY ALL ORDER BY k"""
    )
    curves = []
    for suite in sorted({row["suite"] for row in found if row["k"] > 1}):
        rows = [{"arm": row["arm"], "k": row["k"], "value": row["value"]} for row in found if row["suite"] == suite]
        heading = f"pass@k in the suite {suite[:-1]}" if suite else "pass@k on the test split"
        shown, ks = list(dict.fromkeys(row["arm"] for row in rows)), sorted({row["k"] for row in rows})
        curves.append(report.chart(f"pass-at-k-{suite}", rows, charts.pass_at_k(heading, report.arms, shown, ks)))
    return curves


def _differences(report: Report, contrasts: Rows) -> Table:
    cells: dict[tuple[int, str], dict[str, Cell]] = {}
    for row in contrasts:
        seeds = textwrap.fill(f"by seed: {by_seed(row)}", 26) if row.get("by_seed") and row["seeds"] > 1 else ""
        cell = figure(row["estimate"], "+"), f"{_bounds(row)}\n{seeds}".strip()
        cells.setdefault((row["contrast"], contrast_name(row)), {})[row["metric"]] = cell
    metrics = [name for name in report.metrics if any(name in row for row in cells.values())]
    rows = [[label, *(row.get(name, "none") for name in metrics)] for (_, label), row in cells.items()]
    return Table(["Contrast", *map(title, metrics)], rows)


def _results(report: Report) -> Table:
    found = report.by_arm(
        """SELECT arm, metric, avg(value) FILTER (step = chosen_step) AS value,
        avg(value) FILTER (step = 0) AS at_step_0, count(*) FILTER (step = chosen_step) AS seeds,
        max(prompts + left_out) AS prompts, sum(left_out) FILTER (step = chosen_step) AS left_out,
        sum(left_out) FILTER (step = 0) AS left_out_at_step_0
        FROM test_metrics JOIN runs USING (arm, seed) WHERE chosen_step IS NOT NULL GROUP BY ALL ORDER BY ALL"""
    )
    passing = _passing(report)
    for row in found:
        suite, _, name = row["metric"].rpartition("/")
        counts = passing.get((row["arm"], suite or None)) if name.removeprefix("train_") in _ON_PASSING else None
        row |= {"passing_samples": None, "samples": None, **(counts or {})}
    report.exports.add("results", found)
    metrics = [name for name in report.metrics if any(row["metric"] == name for row in found)]
    rows: list[list[Cell]] = []
    for arm, weights in report.weights().items():
        own = {row["metric"]: row for row in found if row["arm"] == arm}
        of_task = [row for name, row in own.items() if "/" not in name]
        seeds, prompts = (max((row[key] for row in of_task), default=0) for key in ("seeds", "prompts"))
        distinct = seeds if None in weights else len(set(weights))
        runs = count(seeds, "seed") if distinct >= seeds else f"{count(distinct, 'run')} under {count(seeds, 'seed')}"
        extent = f"{runs}, {count(prompts, 'prompt')}" if own else "no result"
        rows.append([(arm, extent), *(_result(own[name]) if name in own else "none" for name in metrics)])
    return Table(["Arm", *map(title, metrics)], rows if found else [])


def _passing(report: Report) -> dict[tuple[str, str | None], dict[str, int]]:
    """For each arm and suite, how many of its results' test samples were fit to be judged."""
    columns = report.db.table("test_samples").columns
    # In a checked task a wrong answer is judged too, so there the scores show which were fit.
    scored = [f"{name} NOT NULL" for name in ("quality", "deviation") if name in columns and "correct" in columns]
    found = report.query(
        f"""SELECT arm, suite, count(*) FILTER ({" OR ".join(scored) or "gate = 'pass'"}) AS passing_samples,
            count(*) AS samples
        FROM test_samples JOIN runs USING (arm, seed) WHERE step = chosen_step GROUP BY ALL"""
    )
    return {(row.pop("arm"), row.pop("suite")): row for row in found}


def _result(row: dict[str, Any]) -> Cell:
    pairs, notes = row["seeds"] * row["prompts"], []
    notes.append("unmeasured at step 0" if row["at_step_0"] is None else f"from {figure(row['at_step_0'])}")
    if row["at_step_0"] is not None and row["left_out_at_step_0"]:
        notes.append(f"(on {pairs - row['left_out_at_step_0']:,} of {pairs:,} at step 0)")
    if row["samples"]:
        notes.append(f"on {row['passing_samples']:,} of {row['samples']:,} samples")
    if row["left_out"]:
        notes.append(f"{row['left_out']:,} of {pairs:,} left out")
    return figure(row["value"]), "\n".join(notes)


def _trade_off(report: Report) -> Markup | None:
    """Where nothing is judged, the study's first other metric stands in for quality."""
    others = [name for name in report.metrics if name != "deviation"]
    quality = next((name for name in (report.config["comparison"]["quality_metric"], *others) if name in others), "")
    rows = report.by_arm(
        """SELECT arm, step, avg(value) FILTER (metric = 'deviation') AS x, avg(value) FILTER (metric = ?) AS y
        FROM metrics GROUP BY arm, step HAVING isfinite(x + y) ORDER BY step""",
        quality,
    )
    if not rows:
        return None
    last = {row["arm"]: row["step"] for row in rows}
    _label_steps(rows)
    spec = charts.trade_off(f"{title(quality)} against diversity, by step", report.arms, list(last), phrase(quality))
    return report.chart("trade-off", rows, spec, {"x": "deviation", "y": quality})


def _label_steps(rows: Rows) -> None:
    """Label the latest steps first, and only where no other label is in the way."""
    spans = [(max(row[axis] for row in rows) - min(row[axis] for row in rows)) or 1 for axis in "xy"]
    placed: Rows = []
    for row in reversed(rows):
        gaps = (
            [abs(row[axis] - other[axis]) / span for axis, span in zip("xy", spans, strict=True)] for other in placed
        )
        crowded = any(across < _LABEL_ROOM[0] and up < _LABEL_ROOM[1] for across, up in gaps)
        row["label"] = "" if crowded else str(row["step"])
        placed += [] if crowded else [row]
