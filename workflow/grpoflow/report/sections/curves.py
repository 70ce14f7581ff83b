"""Metrics by checkpoint and figures by training step, with their spread over seeds."""

from collections import Counter
from typing import Any

from markupsafe import Markup

from grpoflow.report import charts
from grpoflow.report.context import Report
from grpoflow.report.sql import Rows, quoted
from grpoflow.report.wording import figure, phrase, title

_CURVE_POINTS = 100
#: Metrics that do not depend on the policy, which are drawn as levels across its accuracy.
_BASELINES = {"accuracy_no_prompt": "no system prompt", "accuracy_step_by_step": "step-by-step prompt"}


def content(report: Report) -> dict[str, Any]:
    """A chart of everything that varies. What never does is given in words."""
    checkpoints = {name: _checkpoints(report, name) for name in report.metrics}
    levels = {
        label: sum(row["value"] for row in rows) / len(rows)
        for name, label in _BASELINES.items()
        if (rows := checkpoints.pop(name, None))
    }
    shown = [name for name in report.measures("steps") if not _is_shown_elsewhere(report, name)]
    training = {name: binned(report, "steps", quoted(name)) for name in shown}
    return {
        "width": bin_width(report, _CURVE_POINTS),
        "checkpoints": _group(report, "validation", checkpoints, levels),
        "training": _group(report, "training", training, {}),
    }


def bin_width(report: Report, bins: int) -> int:
    """How many steps to average together, so that the longest run has at most `bins`."""
    return max(1, -(-max(int(run["steps"] or 0) for run in report.runs) // bins))


def binned(report: Report, table: str, column: str) -> Rows:
    """The mean and range over seeds of a figure, in bins that are named by their last step."""
    return report.by_arm(
        f"""SELECT arm, max(last) AS step, avg(mean) AS value, min(mean) AS low, max(mean) AS high FROM (
            SELECT arm, seed, (step - 1) // ? AS bin, max(step) AS last, avg(figure) AS mean
            FROM (SELECT arm, seed, step, {column} FROM {table}) AS source(arm, seed, step, figure)
            WHERE isfinite(figure) GROUP BY ALL
        ) GROUP BY arm, bin ORDER BY bin""",
        bin_width(report, _CURVE_POINTS),
    )


def curve(report: Report, name: str, heading: str, rows: Rows, levels: dict[str, float] | None = None) -> Markup:
    """Draw rows such as `binned` gives, and mark where runs were stopped."""
    counts = Counter(row["arm"] for row in rows)
    stopped = [run for run in report.runs if run["status"] == "stopped" and run["arm"] in counts]
    stops = [{"arm": run["arm"], "step": run["steps"]} for run in stopped]
    return report.chart(name, rows, charts.curve(heading, report.arms, counts, stops, levels or {}))


def _is_shown_elsewhere(report: Report, name: str) -> bool:
    """Gate reasons and ties are under reward health, and times under cost."""
    if any(name in weights for weights in report.config["weights"].values()) or name == "gate_pass":
        return False
    return name.startswith(("gate_", "tied_")) or name.endswith("seconds")


def _checkpoints(report: Report, metric: str) -> Rows:
    return report.by_arm(
        """SELECT arm, step, avg(value) AS value, min(value) AS low, max(value) AS high
        FROM metrics WHERE metric = ? AND isfinite(value) GROUP BY arm, step ORDER BY step""",
        metric,
    )


def _group(report: Report, prefix: str, curves: dict[str, Rows], levels: dict[str, float]) -> dict[str, Any]:
    drawn, constant, place = [], [], "on validation" if prefix == "validation" else "in training"
    for name, rows in curves.items():
        if len({f"{row[bound]:.9g}" for row in rows for bound in ("low", "high")}) > 1:
            own = levels if name == "accuracy" else None
            drawn.append(curve(report, f"{prefix}-{name}", f"{title(name)}, {place}", rows, own))
        elif rows:
            constant.append(f"{phrase(name)} ({figure(rows[0]['value'])})")
    return {"charts": drawn, "constant": constant, "absent": [phrase(name) for name in curves if not curves[name]]}
