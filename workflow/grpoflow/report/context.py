"""What every section of the report reads from, and hands its charts and tables to."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from duckdb import DuckDBPyConnection
from markupsafe import Markup

from grpoflow.report import charts
from grpoflow.report.exports import Exports
from grpoflow.report.paths import PathHider
from grpoflow.report.sql import Rows, query
from grpoflow.report.wording import in_order
from grpoflow.stats.decisions import Rule

#: Text, or text with a small note under it.
Cell = str | tuple[str, str]


@dataclass(frozen=True)
class Table:
    """The first `left` columns are words. The others are numbers, and go on in a further table when there are many."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    left: int = 1


class Report:
    """A study's database, with the exports made from it so far."""

    def __init__(self, db: DuckDBPyConnection) -> None:
        self.db = db
        self.exports = Exports()
        [study] = query(db, "FROM study")
        config = json.loads(study["config"])
        folders, command = config.pop("folders", ()), config.pop("command")
        self.paths = PathHider([config, study["source"]], folders)
        self.source: str = self.paths(study["source"])
        self.outdated: str | None = self.paths(study.get("outdated"))
        self.config: dict[str, Any] = self.paths(config | {"command": command})
        self.arms: list[str] = list(self.config["arms"])
        self.rule = Rule(**self.config["comparison"])
        self.main = self.rule.metric
        self.runs = self.query("FROM runs ORDER BY rowid")
        found = self.query("SELECT metric FROM metrics UNION SELECT metric FROM test_metrics")
        #: Whether evaluation has a judge of its own. If not, the training judge's metrics only repeat the others.
        self.two_judges = any(arm["eval"].get("judge") not in (None, arm["judge"]) for arm in config["arms"].values())
        repeats = set() if self.two_judges else {"train_quality", "train_unjudged"} - {self.main}
        self.metrics = in_order({row["metric"] for row in found} - repeats, self.main)

    def query(self, sql: str, *parameters: object, **named: object) -> Rows:
        """A query's rows. All the report's text is read here, so this is where paths are shortened."""
        rows = query(self.db, sql, *parameters, **named)
        return [{key: cell if key == "prompt_id" else self.paths(cell) for key, cell in row.items()} for row in rows]

    def by_arm(self, sql: str, *parameters: object, **named: object) -> Rows:
        """A query's rows, with the arms in the study's order."""
        return sorted(self.query(sql, *parameters, **named), key=lambda row: self.arms.index(row["arm"]))

    def weights(self) -> dict[str, list[str | None]]:
        """For each arm, what identifies the weights of each of its runs that has a result."""
        ended = [run for run in self.runs if run["chosen_step"] is not None]
        return {arm: [run.get("weights") for run in ended if run["arm"] == arm] for arm in self.arms}

    def measures(self, table: str) -> list[str]:
        """A table's DOUBLE columns."""
        relation = self.db.table(table)
        return in_order(name for name, kind in zip(relation.columns, relation.types, strict=True) if kind == "DOUBLE")

    def chart(self, name: str, rows: Rows, spec: charts.Spec, columns: Mapping[str, str] | None = None) -> Markup:
        """Draw `rows`, and export both the drawing and the rows. `columns` renames some of them in the export."""
        svg, names = charts.draw(spec, rows), columns or {}
        self.exports.add(name, [{names.get(key, key): value for key, value in row.items()} for row in rows], svg)
        figure = Markup('<figure data-name="{}"><div role="img" aria-label="{}">{}</div></figure>')
        return figure.format(name, spec["title"]["text"], Markup(svg))
