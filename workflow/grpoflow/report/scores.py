"""A study's statistics on anybody's table of scores."""

import json
from collections.abc import Mapping
from typing import Any, Literal

import duckdb
import numpy as np
import pandas as pd
from pydantic import ValidationError

from grpoflow.config.comparison import ComparisonConfig
from grpoflow.errors import UserError, suggest
from grpoflow.report.contrasts import add_contrasts
from grpoflow.report.sql import insert, run_script
from grpoflow.study.messages import describe_error

_KEYS = ("arm", "seed", "prompt_id")


def compare(
    frame: pd.DataFrame,
    baseline: str,
    metric: str | None = None,
    better: Literal["higher", "lower"] | Mapping[str, str] | None = None,
    **comparison: Any,
) -> pd.DataFrame:
    """Each arm against `baseline`, paired by seed and prompt, as rows of the table `contrasts`.

    `frame` has the columns `arm`, `seed`, `prompt_id` and `value`. Rows that agree in the first three are averaged, and
    a missing value is left out. With a column `metric` too, `metric` names the main one. `better` and the further
    keywords, such as `equivalence` or `margin`, are those of a study's `comparison`.
    """
    scores, baseline = _checked(frame), str(baseline)
    arms, metrics = (list(scores[name].unique()) for name in ("arm", "metric"))
    metric = metric or (metrics[0] if len(metrics) == 1 else None)
    if not metric:
        raise UserError(f"the table has several metrics, so name the main one as `metric`; {suggest('', metrics)}")
    for role, name, known in (("baseline", baseline, arms), ("metric", metric, metrics)):
        if name not in known:
            raise UserError(f"{role}: the table has no {name!r}; {suggest(name, known)}")
    seeds = {arm: set(own) for arm, own in scores.groupby("arm")["seed"]}
    if len(arms) < 2:
        raise UserError(f"the table has only the arm {baseline!r}")
    for arm in (arm for arm in arms if not seeds[arm] & seeds[baseline]):
        raise UserError(
            f"{arm} and {baseline} share no seed, and runs are paired by seed; number each arm's runs alike"
        )
    try:
        directions = {metric: better} if isinstance(better, str) else dict(better or {})
        rule = ComparisonConfig.model_validate({"metric": metric, "better": directions, **comparison})
    except ValidationError as errors:
        key, reason = describe_error(errors.errors()[0])
        raise UserError(f"{'.'.join(key)}: {reason}") from None
    if "quality_metric" in comparison and rule.quality_metric not in metrics:
        raise UserError(f"quality_metric: the table has no {rule.quality_metric!r}")
    config = {
        "comparison": rule.model_dump(),
        "seeds": sorted(map(int, scores["seed"].unique())),
        "arms": {arm: {} for arm in arms},
        "contrasts": [{"arm": arm, "baseline": baseline} for arm in arms if arm != baseline],
        "sweeps": {},
    }
    with duckdb.connect() as db:
        run_script(db, "schema.sql")
        insert(db, "study", [{"config": json.dumps(config)}])
        db.register("scores", scores)
        db.execute(
            """INSERT INTO test_prompt_metrics SELECT arm, seed, 1, prompt_id, metric, avg(value ORDER BY value)
                FROM scores GROUP BY ALL;
            INSERT INTO test_metrics SELECT arm, seed, step, metric, avg(value ORDER BY prompt_id), count(value),
                count(*) - count(value) FROM test_prompt_metrics GROUP BY ALL;
            INSERT INTO runs (arm, seed, chosen_step) SELECT DISTINCT arm, seed, 1 FROM scores ORDER BY ALL"""
        )
        add_contrasts(db)
        return db.execute("FROM contrasts ORDER BY verdict IS NULL, contrast, metric").df()


def _checked(given: Any) -> pd.DataFrame:
    """Names as text, seeds as whole numbers and values as floats."""
    frame = pd.DataFrame(given)
    for name in (*_KEYS, "value"):
        if name not in frame:
            raise UserError(f"the table has no column {name!r}; it needs {', '.join(_KEYS)} and value")
    frame = frame.assign(metric=frame.get("metric", "value"))
    for name in (name for name in (*_KEYS, "metric") if frame[name].isna().any()):
        raise UserError(f"row {frame[name].isna().idxmax()} has no {name}")
    values, seeds = (pd.to_numeric(frame[name], errors="coerce").astype(float) for name in ("value", "seed"))
    if (faulty := frame["value"].notna() & ~np.isfinite(values)).any():
        raise UserError(f"row {faulty.idxmax()}: the value {frame['value'][faulty].iloc[0]!r:.40} is no finite number")
    # Seeds with names are numbered in the order of those.
    numbers = seeds if (seeds % 1 == 0).all() else frame["seed"].astype(str).rank(method="dense")
    names = frame[["arm", "prompt_id", "metric"]].astype(str)
    return names.assign(seed=numbers.astype("int64"), value=values)
