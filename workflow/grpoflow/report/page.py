"""Writes `report.html` from the database alone."""

import json
from pathlib import Path
from typing import Any

import duckdb
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from grpoflow.core.files import staged
from grpoflow.evaluate.statistics import ENOUGH_SEEDS
from grpoflow.report import charts
from grpoflow.report.cost import dollars, spending
from grpoflow.report.sql import query, quoted

_TRAINING = ("reward", "gate_pass", "quality", "deviation", "tokens", "entropy", "kl", "grad_norm", "tied_groups")
_CHECKPOINTS = (
    *("quality", "train_quality", "gate_pass", "deviation", "train_deviation"),
    *("vendi", "train_vendi", "distinct_2", "words"),
)
_TITLES = {
    "train_quality": "Quality, by the training judge",
    "train_deviation": "Deviation, by the training embedder",
    "train_vendi": "Vendi, by the training embedder",
    "distinct_2": "Distinct word pairs",
    "kl": "KL",
    "grad_norm": "Gradient norm",
}
_CURVE_POINTS = 200
_PROMPTS_SHOWN, _SAMPLES_SHOWN = 5, 3


def write_report(database: Path, path: Path) -> None:
    """One file, with no script and nothing to fetch."""
    with duckdb.connect(database, read_only=True) as db:
        content = _content(db)
    pages = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    pages.filters |= {"dollars": dollars, "figure": _figure, "label": _title}
    with staged(path) as draft:
        draft.write_text(pages.get_template("report.html.j2").render(content), encoding="utf-8")


def _content(db: duckdb.DuckDBPyConnection) -> dict[str, Any]:
    study = query(db, "FROM study")[0]
    config = json.loads(study["config"])
    arms = list(config["arms"])
    measured = {row["metric"] for row in query(db, "SELECT DISTINCT metric FROM metrics")}
    metrics = [name for name in _CHECKPOINTS if name in measured]
    results = query(
        db,
        """SELECT stage, arm, metric, avg(value) AS value,
        sum(left_out) AS left_out, sum(prompts + left_out) AS prompts
        FROM metrics JOIN runs USING (arm, seed), (VALUES ('start'), ('final')) stages(stage)
        WHERE step = if(stage = 'start', 0, final_step) GROUP BY ALL""",
    )
    contrasts = query(db, "FROM contrasts")
    return {
        "source": study["source"],
        "config": config,
        "colours": charts.colour_of(arms),
        "metrics": metrics,
        "results": {(row["arm"], row["stage"], row["metric"]): row for row in results},
        "result_rows": [(f"Untrained ({arms[0]})", arms[0], "start"), *((arm, arm, "final") for arm in arms)],
        "contrasts": {(row["arm"], row["baseline"], row["metric"]): row for row in contrasts},
        "enough_seeds": ENOUGH_SEEDS,
        "runs": query(
            db,
            """SELECT runs.*, seconds FROM runs
            LEFT JOIN (SELECT arm, seed, sum(seconds) AS seconds FROM steps GROUP BY ALL) USING (arm, seed)
            ORDER BY runs.rowid""",
        ),
        "trade_off": _trade_off(db, arms),
        "checkpoint_charts": [chart for name in metrics if (chart := _checkpoint_curve(db, arms, name))],
        "training_charts": [chart for name in _TRAINING if (chart := _training_curve(db, arms, name))],
        "stories": _stories(db, arms, config["seeds"][0]),
        "cost": spending(db),
    }


def _trade_off(db: duckdb.DuckDBPyConnection, arms: list[str]) -> Markup | None:
    rows = query(
        db,
        """SELECT arm, step, avg(value) FILTER (metric = 'quality') AS quality,
        avg(value) FILTER (metric = 'deviation') AS deviation
        FROM metrics GROUP BY arm, step HAVING deviation IS NOT NULL ORDER BY arm, step""",
    )
    return Markup(charts.trade_off(rows, arms)) if rows else None


def _checkpoint_curve(db: duckdb.DuckDBPyConnection, arms: list[str], name: str) -> Markup | None:
    rows = query(
        db,
        """SELECT arm, step, avg(value) AS value, min(value) AS low, max(value) AS high
        FROM metrics WHERE metric = ? AND value IS NOT NULL GROUP BY arm, step ORDER BY arm, step""",
        name,
    )
    return Markup(charts.curve(rows, arms, _title(name), points=True)) if rows else None


def _training_curve(db: duckdb.DuckDBPyConnection, arms: list[str], name: str) -> Markup | None:
    """Long runs are averaged in bins of steps, which keeps the file small."""
    if name not in db.table("steps").columns:
        return None
    rows = query(
        db,
        f"""WITH size AS (SELECT ceil(max(step) / ?) AS width FROM steps),
        bins AS (
            SELECT arm, seed, (ceil(step / width) * width)::INTEGER AS bin, avg({quoted(name)}) AS mean
            FROM steps, size GROUP BY ALL
        )
        SELECT arm, bin AS step, avg(mean) AS value, min(mean) AS low, max(mean) AS high
        FROM bins WHERE mean IS NOT NULL GROUP BY arm, bin ORDER BY arm, bin""",
        _CURVE_POINTS,
    )
    return Markup(charts.curve(rows, arms, _title(name), points=False)) if rows else None


def _stories(db: duckdb.DuckDBPyConnection, arms: list[str], seed: int) -> list[dict[str, Any]]:
    """The first samples of the first prompts, from the untrained model and from each arm's result."""
    prompts = query(db, "FROM prompts SEMI JOIN samples USING (prompt_id) ORDER BY prompt_id LIMIT ?", _PROMPTS_SHOWN)
    for prompt in prompts:
        rows = query(
            db,
            """SELECT samples.*, final_step FROM samples JOIN runs USING (arm, seed)
            WHERE prompt_id = ? AND seed = ? AND sample < ? ORDER BY sample""",
            *(prompt["prompt_id"], seed, _SAMPLES_SHOWN),
        )
        prompt["columns"] = [(None, [row for row in rows if (row["arm"], row["step"]) == (arms[0], 0)])]
        prompt["columns"] += [
            (arm, [row for row in rows if (row["arm"], row["step"]) == (arm, row["final_step"])]) for arm in arms
        ]
    return prompts


def _title(name: str) -> str:
    return _TITLES.get(name, name.replace("_", " ").capitalize())


def _figure(value: float | None, sign: str = "") -> str:
    if value is None:
        return "none"
    return f"{value:{sign}.{1 if abs(value) >= 10 else 2 if abs(value) >= 1 else 3}f}"
