"""Whether the reward carried a signal, and what else it may have been rewarding."""

import itertools
from collections.abc import Callable
from textwrap import shorten
from typing import Any

from grpoflow.core.records import PASS
from grpoflow.report.context import Cell, Report, Table
from grpoflow.report.sections.curves import binned, curve
from grpoflow.report.sql import Rows, quoted
from grpoflow.report.wording import TIMES, figure, in_order, phrase, share, title

_MOST_DISAGREEMENTS = 5


def content(report: Report) -> dict[str, Any]:
    """Gates, ties and correlations in training, and the two judges on validation."""
    channels = in_order(name for weights in report.config["weights"].values() for name in weights)
    gates = report.by_arm(
        """SELECT arm, gate AS measure, count(*) / sum(count(*)) OVER (PARTITION BY arm) AS value
        FROM rollouts WHERE gate IS NOT NULL GROUP BY arm, gate ORDER BY gate <> ?, gate""",
        PASS,
    )
    figures = report.measures("steps")
    tied = {"tied_groups": "No signal"} | {f"tied_{name}": title(name) for name in channels}
    ties = {label: f"avg({quoted(name)})" for name, label in tied.items() if name in figures}
    rows = binned(report, "steps", "tied_groups") if "tied_groups" in figures else []
    return {
        "weights": _weights(report),
        "gates": _table(report, "gates", gates, share),
        "ties": _table(report, "ties", _per_arm(report, ties, "steps"), share),
        "ties_chart": curve(report, "training-tied_groups", title("tied_groups"), rows) if rows else None,
        "correlations": _table(report, "correlations", _correlations(report, channels), _correlation),
        "judges": _table(report, "judges", _judges(report), figure),
        "disagreements": _disagreements(report) if "train_deviation" in report.metrics else None,
    }


def _weights(report: Report) -> Table:
    arms: dict[str, list[str]] = {}
    for arm, weights in report.config["weights"].items():
        terms = [f"{weight:g} {TIMES} {name}" for name, weight in weights.items() if weight]
        arms.setdefault(" + ".join(terms) or "Another trainer's", []).append(arm)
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
    for name in ("quality", "deviation")[not report.two_judges :]:
        if {name, f"train_{name}"} <= set(known):
            measures[f"{title(name)}: correlation"] = f"nullif(corr({name}, train_{name}), 'nan')"
            for stage, column in (("training", f"train_{name}"), ("evaluation", name)):
                gain = f"avg({column}) FILTER (step = chosen_step) - avg({column}) FILTER (step = 0)"
                measures[f"{title(name)}: gain by the {stage} scorer"] = gain
    runs = "(SELECT arm, seed, chosen_step FROM runs WHERE chosen_step IS NOT NULL)"
    return _per_arm(report, measures, f"samples JOIN {runs} USING (arm, seed)")


def _disagreements(report: Report) -> Table:
    """The results' groups whose deviation the two embedders rank furthest apart, among all those of the test split."""
    rows = report.query(
        """WITH groups AS (
            SELECT arm, seed, step, prompt_id, any_value(value) FILTER (metric = 'deviation') AS second,
                any_value(value) FILTER (metric = 'train_deviation') AS own
            FROM test_prompt_metrics JOIN runs USING (arm, seed) WHERE step = chosen_step
            GROUP BY ALL HAVING isfinite(second + own)
        ),
        ranked AS (
            SELECT *, percent_rank() OVER (ORDER BY own) AS own_rank,
                percent_rank() OVER (ORDER BY second) AS second_rank
            FROM groups ORDER BY abs(own_rank - second_rank) DESC, arm, seed, prompt_id LIMIT ?
        )
        SELECT arm, seed, prompt, own, own_rank, second, second_rank, abs(own_rank - second_rank) AS gap,
            list(completion ORDER BY sample) AS completions
        FROM ranked JOIN test_samples USING (arm, seed, step, prompt_id)
            JOIN (SELECT DISTINCT prompt_id, prompt FROM prompts) USING (prompt_id)
        WHERE suite IS NULL AND own_rank <> second_rank AND deviation NOT NULL
        GROUP BY ALL ORDER BY gap DESC, arm, seed, prompt""",
        _MOST_DISAGREEMENTS,
    )
    cells: list[list[Cell]] = [
        [
            (row["arm"], f"seed {row['seed']}"),
            (shorten(row["prompt"], 200), "\n".join(shorten(text, 200) for text in row["completions"][:4])),
            *((figure(row[key]), f"above {row[f'{key}_rank']:.0%}") for key in ("own", "second")),
        ]
        for row in rows
    ]
    return Table(["Arm", "Prompt and completions", "Training embedder", "Evaluation embedder"], cells, left=2)
