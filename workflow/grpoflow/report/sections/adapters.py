"""Adapter health: how far each layer has moved from the base model, and how fast."""

from typing import Any

from grpoflow.report import charts
from grpoflow.report.context import Report
from grpoflow.report.sections.curves import bin_width, binned, curve

_BINS = 20
_TOTALS = {"norm": "Norm of the whole update", "step_norm": "Norm of each step's change"}


def content(report: Report) -> dict[str, Any]:
    """Curves over all layers together, and a heat map of layer by step for each arm."""
    totals = []
    for column, heading in _TOTALS.items():
        source = f"(SELECT arm, seed, step, sqrt(sum({column} * {column})) AS total FROM adapter_norms GROUP BY ALL)"
        if rows := binned(report, source, "total"):
            totals.append(curve(report, f"adapter-{column}", heading, rows))
    cells = report.query(
        """SELECT arm, layer, min(step) - 1 AS start, max(step) AS "end", avg(norm) AS norm, avg(step_norm) AS step_norm
        FROM adapter_norms WHERE isfinite(norm) GROUP BY arm, layer, (step - 1) // ?
        ORDER BY try_cast(layer AS INTEGER) NULLS FIRST, layer, start""",
        bin_width(report, _BINS),
    )
    maps = []
    for arm in report.arms:
        if rows := [row for row in cells if row["arm"] == arm]:
            spec = charts.heat_map(f"{arm}, by layer", list(dict.fromkeys(row["layer"] for row in rows)))
            maps.append(report.chart(f"adapter-layers-{arm}", rows, spec))
    return {"totals": totals, "maps": maps}
