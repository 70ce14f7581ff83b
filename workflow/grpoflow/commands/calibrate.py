"""`grpoflow calibrate`."""

import json
from collections.abc import Sequence
from pathlib import Path

from scipy.stats import spearmanr

from grpoflow.config.judges import EmbeddedJudgeConfig
from grpoflow.core.text import words_of
from grpoflow.data.tables import read_rows
from grpoflow.errors import UserError
from grpoflow.judge import Caller, build_judge
from grpoflow.store.layout import Store

_LEAST_ROWS = 3


def calibrate(store: Store, name: str, file: Path, evaluation: bool) -> None:
    """Ask the judge alone, with no gates, about completions that have been rated."""
    arm = store.study.arms[name]
    config = arm.eval.judge if evaluation else arm.judge
    if config is None:
        raise UserError(f"{store.study.source}: eval.judge: is not set")
    rows = list(read_rows(file, ["prompt", "completion", "rating"]))
    items = [(row.text("prompt"), row.text("completion")) for row in rows]
    ratings = [row.number("rating") for row in rows]
    if len(rows) < _LEAST_ROWS or len(set(ratings)) == 1:
        raise UserError(f"{file}: a correlation needs at least {_LEAST_ROWS} rows, with ratings that differ")

    judge = build_judge(store, config, Caller("calibrate"))
    if isinstance(config, EmbeddedJudgeConfig):  # the file stands in for an untrained model's completions
        judge.anchor(items)
    verdicts = judge.rate(items, None)
    judged = [index for index, verdict in enumerate(verdicts) if verdict is not None]
    scores = [verdict for verdict in verdicts if verdict is not None]
    ratings, lengths = ([ratings[index] for index in judged], [len(words_of(items[index][1])) for index in judged])
    figures = {
        "rows": len(rows),
        "judged": len(judged),
        "spearman": _spearman(scores, ratings),
        "length_spearman": _spearman(scores, lengths),
        "rating_length_spearman": _spearman(ratings, lengths),
        "distinct_scores": len(set(scores)),
    }
    print(json.dumps(figures))


def _spearman(first: Sequence[float], second: Sequence[float]) -> float | None:
    """None where either side is constant, which has no ranks to compare."""
    return float(spearmanr(first, second).statistic) if min(len(set(first)), len(set(second))) > 1 else None
