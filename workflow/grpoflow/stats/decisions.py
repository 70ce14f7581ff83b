"""From a contrast's paired differences to its verdict, and to what would settle it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from grpoflow.core.records import Floats
from grpoflow.stats.intervals import ALPHA, ENOUGH_SEEDS, paired_interval, seeds_needed
from grpoflow.stats.metrics import sign_of

Row = dict[str, Any]

NO_INTERVAL: Row = {"estimate": None, "low": None, "high": None, "p": None, "seeds": 0, "prompts": 0}
_PROMPT_FACTORS = (2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Rule:
    """What decides a contrast, as the study declared it."""

    metric: str
    quality_metric: str
    #: None leaves it to each contrast. The one in force is `margin` in the main metric's row.
    margin: float | None = None
    equivalence: float | None = None
    better: Mapping[str, str] = field(default_factory=dict)

    def sign(self, metric: str) -> int:
        """1 if more of a metric is better, and else -1."""
        return sign_of(metric, self.better)

    def as_gain(self, metric: str, row: Row) -> Row:
        """A row of differences, turned so that more is better."""
        if self.sign(metric) > 0 or row["estimate"] is None:
            return row
        bounds = {} if row["low"] is None else {"low": -row["high"], "high": -row["low"]}
        return row | {"estimate": -row["estimate"]} | bounds

    def guard(self, table: Mapping[str, Row]) -> Row | None:
        """The gain in the metric that a winner must not lose, if the arms measure it."""
        if self.quality_metric == self.metric or self.quality_metric not in table:
            return None
        return self.as_gain(self.quality_metric, table[self.quality_metric])

    def verdict(self, table: Mapping[str, Row]) -> str:
        """`table` has each metric's row, and the main one has its corrected p in `p_holm`."""
        main, quality = self.as_gain(self.metric, table[self.metric]), self.guard(table)
        if main["p"] is None:
            return "one_prompt"
        if (
            is_testable(main)
            and self.equivalence
            and -self.equivalence < main["low"] <= main["high"] < self.equivalence
        ):
            return "equivalent"
        if main["low"] == main["high"] == 0:
            return "same"
        if not is_testable(main):
            return "few_seeds"
        if main["p_holm"] >= ALPHA:
            return "open"
        if main["estimate"] < 0:
            return "worse"
        keeps_quality = not quality or (is_testable(quality) and quality["low"] >= -main["margin"])
        return "wins" if keeps_quality and not main.get("more_collapses") else "fails_margin"

    def is_settled(self, table: Mapping[str, Row]) -> bool:
        """Whether more seeds could not be expected to change the verdict."""
        main, quality = table[self.metric], self.guard(table)
        if main["verdict"] == "fails_margin":
            is_lost = quality and is_testable(quality) and quality["high"] < -main["margin"]
            return bool(is_lost or main.get("more_collapses"))
        return main["verdict"] not in ("open", "few_seeds", "unmeasured")

    def needs(
        self, table: Mapping[str, Row], differences: Mapping[str, Floats], level: float, guard_level: float
    ) -> Row:
        """The seeds in all that would probably settle a contrast, and the test prompts if seeds alone would not."""
        main, quality = table[self.metric], self.guard(table)
        if main["verdict"] in ("open", "few_seeds"):
            inside = self.equivalence and abs(main["estimate"]) < self.equivalence
            nulls = [0.0, *([float(np.copysign(self.equivalence or 0, main["estimate"]))] if inside else [])]
            differences_SP = differences[self.metric]
        elif quality and main["verdict"] == "fails_margin" and not self.is_settled(table):
            nulls, level = [-main["margin"] * self.sign(self.quality_metric)], guard_level
            differences_SP = differences[self.quality_metric]
        else:
            return {}
        for factor in (1, *_PROMPT_FACTORS):
            if found := [count for null in nulls if (count := seeds_needed(differences_SP, level, null, factor))]:
                if factor == 1:
                    return {"seeds_needed": min(found)}
                if min(found) <= max(2 * main["seeds"], 10):
                    return {"prompts_needed": factor * main["prompts"], "seeds_with_prompts": min(found)}
        return {}


def row_of(differences_SP: Floats, level: float) -> Row:
    """One metric's interval."""
    interval = paired_interval(differences_SP, level)
    absent_SP = np.isnan(differences_SP)
    missing = {"missing_pairs": int(absent_SP.sum()), "missing_in_seeds": int(absent_SP[~absent_SP.all(axis=1)].sum())}
    return (asdict(interval) if interval else NO_INTERVAL) | missing | {"level": level}


def is_testable(row: Row) -> bool:
    """Whether an interval speaks of the method, and not only of these checkpoints."""
    return row["p"] is not None and row["seeds"] >= ENOUGH_SEEDS


def corrected(row: Row, level: float) -> float | None:
    """A look's p, scaled so that it is below `ALPHA` exactly when it is below the look's `level`."""
    return min(1.0, row["p"] * ALPHA / level) if is_testable(row) else None
