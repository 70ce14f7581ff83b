"""Each sweep's best arm, chosen on the validation split."""

import json
from typing import Any

from duckdb import DuckDBPyConnection

from grpoflow.report.sql import Rows, query


def selections(db: DuckDBPyConnection, config: dict[str, Any]) -> Rows:
    """A row for each swept arm. One that lacks a seed can be best only if all do, and a tie goes to the first."""
    metric = config["comparison"]["metric"]
    found = query(
        db,
        """SELECT arm, avg(value ORDER BY seed) AS value, count(*) AS seeds FROM metrics JOIN runs USING (arm, seed)
        WHERE step = chosen_step AND metric = ? AND isfinite(value) GROUP BY arm""",
        metric,
    )
    results = {row["arm"]: row for row in found}
    families: dict[str, Rows] = {}
    for arm, sweep in config["sweeps"].items():
        row = results.get(arm, {"arm": arm, "value": None, "seeds": 0})
        row |= {"family": sweep["family"], "settings": json.dumps(sweep["values"]), "metric": metric, "best": False}
        families.setdefault(sweep["family"], []).append(row | {"complete": row["seeds"] == len(config["seeds"])})
    for rows in families.values():
        if measured := [row for row in rows if row["seeds"]]:
            max(measured, key=lambda row: (row["complete"], row["value"]))["best"] = True
    return [row for rows in families.values() for row in rows]
