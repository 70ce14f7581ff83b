"""What each arm has learned, and where each contrast's difference comes from."""

import json
from typing import Any

from grpoflow.explain.changes import describe
from grpoflow.report.context import Report, Table
from grpoflow.report.sections.results import contrast_name
from grpoflow.report.wording import count, figure

#: Of an arm's behaviours against one reference, the page shows so many. The export has all.
_MOST_SHOWN = 6
_PARTS = {"estimate": "Difference", "from_finishing": "From finishing and form", "from_content": "From content"}
_PARTS |= {"clean_estimate": "Without suspect completions"}


def content(report: Report) -> dict[str, Any]:
    """Seeds that changed alike share an entry, with the first one's examples."""
    report.exports.add("behaviours", report.query("FROM behaviours ORDER BY rowid"))
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in report.by_arm(
        """SELECT arm, baseline, kind, detail, in_training, bool_or(suspect) AS suspect, count(*) AS seeds,
            avg(before) AS before, avg(after) AS after, first(examples ORDER BY rowid) AS examples, min(rowid) AS place
        FROM behaviours GROUP BY arm, baseline, kind, detail, in_training, behaviours.after > behaviours.before
        ORDER BY baseline NULLS FIRST, suspect DESC, seeds DESC, place"""
    ):
        said = describe(row["kind"], row["detail"], row["before"], row["after"], row["baseline"])
        where = ", in training" if row["in_training"] else ""
        entry = {"said": f"{said}, under {count(row['seeds'], 'seed')}{where}", "examples": json.loads(row["examples"])}
        groups.setdefault(f"{row['arm']} against {row['baseline'] or 'its step 0'}", []).append(row | entry)
    return {"groups": {name: own[:_MOST_SHOWN] for name, own in groups.items()}, "sources": _sources(report)}


def _sources(report: Report) -> Table:
    found = report.query("FROM contrasts WHERE verdict NOT NULL AND prompts > 0 ORDER BY contrast")
    rows = [[contrast_name(row), *(figure(row[name], "+") for name in _PARTS)] for row in found]
    return Table(["Contrast", *_PARTS.values()], rows)
