"""The main metric against each swept setting, on the validation split."""

import json
from collections import Counter
from collections.abc import Callable
from typing import Any

from markupsafe import Markup

from grpoflow.report import charts
from grpoflow.report.context import Cell, Report, Table
from grpoflow.report.sql import Rows
from grpoflow.report.wording import count, figure, phrase, setting, title


def content(report: Report) -> dict[str, Any]:
    """A table for each sweep, and a chart for each of its settings."""
    chosen = report.query("FROM selections ORDER BY rowid")
    report.exports.add("selections", chosen)
    families: dict[str, Rows] = {}
    for row in report.by_arm(
        """FROM selections LEFT JOIN (
            SELECT arm, min(value) AS low, max(value) AS high FROM metrics JOIN runs USING (arm, seed)
            WHERE step = chosen_step AND metric = ? AND isfinite(value) AND list_contains(?, seed) GROUP BY arm
        ) USING (arm)""",
        report.main,
        report.config.get("tuning_seeds") or report.config["seeds"],
    ):
        row["suspect"] = bool(report.query("FROM behaviours WHERE arm = ? AND suspect LIMIT 1", row["arm"]))
        fates = Counter(_fate(run) for run in report.runs if run["arm"] == row["arm"])
        families.setdefault(row["family"], []).append(row | {"settings": json.loads(row["settings"]), "fates": fates})
    return {"main": phrase(report.main), "families": [_family(report, *family) for family in families.items()]}


def _fate(run: dict[str, Any]) -> str:
    return "unevaluated" if run["status"] in ("finished", "stopped") and run["chosen_step"] is None else run["status"]


def _listed(fates: Counter[str], but: str = "") -> list[str]:
    return [f"{runs} {fate}" for fate, runs in fates.items() if fate != but]


def _family(report: Report, name: str, arms: Rows) -> dict[str, Any]:
    keys = list(arms[0]["settings"])
    rows: list[list[Cell]] = [
        [
            (arm["arm"], ", ".join(_listed(arm["fates"]))),
            ", ".join(setting(arm["settings"][key]) for key in keys),
            (figure(arm["value"]), _remark(arm)),
        ]
        for arm in arms
    ]
    return {
        "name": name,
        "best": next((arm for arm in arms if arm["best"]), None),
        "charts": [_chart(report, name, arms, key) for key in keys if any(arm["seeds"] for arm in arms)],
        "table": Table(["Arm", ", ".join(key.rpartition(".")[2] for key in keys), title(report.main)], rows, left=2),
    }


def _chart(report: Report, family: str, arms: Rows, key: str) -> Markup:
    """Arms that agree in the other swept settings share a line."""
    values = [arm["settings"][key] for arm in arms]
    is_numeric = all(type(value) in (int, float) for value in values)
    place: Callable[[Any], Any] = float if is_numeric else setting
    rows: Rows = []
    for arm in arms:
        others = [f"{name.rpartition('.')[2]} {setting(v)}" for name, v in arm["settings"].items() if name != key]
        fates = sum((each["fates"] for each in arms if each["settings"][key] == arm["settings"][key]), Counter[str]())
        rows.append(
            {"swept": place(arm["settings"][key]), "line": ", ".join(others)}
            | {column: arm[column] for column in ("arm", "value", "low", "high")}
            | {"best": arm["best"] and not arm["suspect"]}
            | {"note": ", ".join(_listed(fates, but="finished"))}
        )
    order, lines = list(dict.fromkeys(map(place, values))), list(dict.fromkeys(row["line"] for row in rows))
    notes = {row["swept"]: row.pop("note") for row in rows}
    spec = charts.sweep(f"{family}, by {key}", key, f"{phrase(report.main)} on validation", order, lines, notes)
    return report.chart(f"sweep-{family}-{key}", rows, spec)


def _remark(arm: dict[str, Any]) -> str:
    if arm.get("dropped_after"):
        return f"dropped after {count(arm['dropped_after'], 'seed')}"
    if arm["suspect"]:
        return "chosen, but suspect" if arm["best"] else "suspect"
    return "best" if arm["best"] else "" if arm["complete"] or not arm["seeds"] else "lacks a seed"
