"""Whether the reward carried a signal, and what else it may have been rewarding."""

import itertools
from collections.abc import Callable
from typing import Any

from grpoflow.core.records import PASS
from grpoflow.report.context import Report, Table
from grpoflow.report.sections.curves import binned, curve
from grpoflow.report.sql import Rows, quoted
from grpoflow.report.wording import figure, in_order, phrase, share, title


def content(report: Report) -> dict[str, Any]:
    """Gates, ties and correlations in training, and the two judges on validation."""
    channels = in_order(name for weights in report.config["weights"].values() for name in weights)
    gates = report.by_arm(
        """SELECT arm, gate AS measure, count(*) / sum(count(*)) OVER (PARTITION BY arm) AS value
        FROM rollouts WHERE gate IS NOT NULL GROUP BY arm, gate ORDER BY gate <> ?, gate""",
        PASS,
    )
    figures = report.measures("steps")
    tied = {"tied_groups": "Every weighted channel"} | {f"tied_{name}": title(name) for name in channels}
    ties = {label: f"avg({quoted(name)})" for name, label in tied.items() if name in figures}
    rows = binned(report, "steps", "tied_groups") if "tied_groups" in figures else []
    return {
        "weights": _weights(report),
        "gates": _table(report, "gates", gates, share),
        "ties": _table(report, "ties", _per_arm(report, ties, "steps"), share),
        "ties_chart": curve(report, "training-tied_groups", title("tied_groups"), rows) if rows else None,
        "correlations": _table(report, "correlations", _correlations(report, channels), _correlation),
        "judges": _table(report, "judges", _judges(report), figure),
    }


def _weights(report: Report) -> Table:
    arms: dict[str, list[str]] = {}
    for arm, weights in report.config["weights"].items():
        terms = [f"{weight:g} \N{MULTIPLICATION SIGN} {name}" for name, weight in weights.items() if weight]
        arms.setdefault(" + ".join(terms), []).append(arm)
    return Table(["Reward", "Arms"], [[reward, ", ".join(names)] for reward, names in arms.items()], left=2)


def _correlation(value: float | None) -> str:
    return "none" if value is None else f"{value:z.2f}".replace("-", "\N{MINUS SIGN}")


def _table(report: Report, name: str, rows: Rows, show: Callable[[float | None], str]) -> Table:
    """Arms by measures. A gate that an arm never met has a share of 0."""
    report.exports.add(name, rows)
    values = {(row["arm"], row["measure"]): row["value"] for row in rows}
    arms, measures = (dict.fromkeys(row[key] for row in rows) for key in ("arm", "measure"))
    cells = [[arm, *(show(values.get((arm, measure), 0)) for measure in measures)] for arm in arms]
    return Table(["Arm", *measures], cells)


def _per_arm(report: Report, measures: dict[str, str], source: str) -> Rows:
    """A row for each arm and labelled aggregate."""
    if not measures:
        return []
    found = report.by_arm(f"SELECT arm, [{', '.join(measures.values())}] AS found FROM {source} GROUP BY arm")
    return [
        {"arm": row["arm"], "measure": label, "value": value}
        for row in found
        for label, value in zip(measures, row["found"], strict=True)
    ]


def _correlations(report: Report, channels: list[str]) -> Rows:
    """Pooled within groups, since an update sees only how a completion differs from the rest of its group."""
    known = report.measures("rollouts")
    columns = {name: f"raw_{name}" if f"raw_{name}" in known else name for name in channels if name in known}
    pairs = {
        f"{title(name)} and length": (column, "tokens") for name, column in ({"reward": "reward"} | columns).items()
    }
    pairs |= {f"{title(a)} and {phrase(b)}": (columns[a], columns[b]) for a, b in itertools.combinations(columns, 2)}
    sums = ", ".join(
        f"regr_{kind}({quoted(a)}, {quoted(b)}) AS {kind}{index}"
        for index, (a, b) in enumerate(pairs.values())
        for kind in ("sxy", "sxx", "syy")
    )
    ratios = {label: f"sum(sxy{n}) / nullif(sqrt(sum(sxx{n}) * sum(syy{n})), 0)" for n, label in enumerate(pairs)}
    return _per_arm(report, ratios, f"(SELECT arm, {sums} FROM rollouts GROUP BY arm, seed, step, prompt_id)")


def _judges(report: Report) -> Rows:
    """How far the training judge and embedder agree with those of evaluation, and the gain that each sees."""
    known, measures = report.measures("samples"), {}
    for name in ("quality", "deviation"):
        if {name, f"train_{name}"} <= set(known):
            measures[f"{title(name)}: correlation"] = f"nullif(corr({name}, train_{name}), 'nan')"
            for stage, column in (("training", f"train_{name}"), ("evaluation", name)):
                gain = f"avg({column}) FILTER (step = chosen_step) - avg({column}) FILTER (step = 0)"
                measures[f"{title(name)}: gain by the {stage} scorer"] = gain
    runs = "(SELECT arm, seed, chosen_step FROM runs WHERE chosen_step IS NOT NULL)"
    return _per_arm(report, measures, f"samples JOIN {runs} USING (arm, seed)")
