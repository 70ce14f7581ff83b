"""One step's completions with their scores and advantages, and the record that is kept of them."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from grpoflow.config.settings import Arm
from grpoflow.core.records import PASS, Floats, GroupScore, mean_of, optional
from grpoflow.engines.groups import Drawn
from grpoflow.rewards.advantages import advantages, is_tied
from grpoflow.rewards.rows import reward_rows


@dataclass(frozen=True)
class Batch:
    """The groups of one optimiser step."""

    drawn: list[Drawn]
    scores: list[GroupScore]
    arm: Arm

    @cached_property
    def advantages(self) -> Floats:
        """One per completion. NaN for a row without a verdict."""
        return advantages(self.scores, self.arm)

    @cached_property
    def rollouts(self) -> list[dict[str, Any]]:
        """A row for each completion."""
        remaining = iter(self.advantages)
        return [
            {
                "prompt_id": drawn.group.example.id,
                "sample": index,
                "completion": drawn.group.completions[index].text,
                "tokens": len(drawn.samples[index].token_ids),
                "policy_version": drawn.samples[index].version,
                "advantage": optional(next(remaining)),
                **row,
            }
            for drawn, score in zip(self.drawn, self.scores, strict=True)
            for index, row in enumerate(reward_rows(score, self.arm.weights))
        ]

    @cached_property
    def counted(self) -> NDArray[np.bool_]:
        """Which rows count in the loss."""
        truncated = np.array([sample.truncated for drawn in self.drawn for sample in drawn.samples])
        counted: NDArray[np.bool_] = ~np.isnan(self.advantages) & ~(truncated & self.arm.train.mask_truncated)
        return counted

    @property
    def counted_tokens(self) -> int:
        """The tokens of those rows."""
        return sum(row["tokens"] for row, counts in zip(self.rollouts, self.counted, strict=True) if counts)

    def figures(self) -> dict[str, float | None]:
        """The step's means. Measured values leave out the rows that have none."""
        scores, weights = self.scores, self.arm.weights
        gates = Counter(row["gate"] for row in self.rollouts)
        tied = {name: [is_tied(score.channels[name]) for score in scores] for name in weights}
        silent = np.all([tied[name] for name, weight in weights.items() if weight], axis=0)
        return {
            **{name: mean_of([row[name] for row in self.rollouts]) for name in ("reward", "tokens", *weights)},
            **{name: mean_of(np.concatenate([s.values[name] for s in scores])) for name in scores[0].values},
            **{f"gate_{reason}": gates[reason] / len(self.rollouts) for reason in (PASS, *scores[0].reasons, *gates)},
            **{f"tied_{name}": float(np.mean(groups)) for name, groups in tied.items()},
            "tied_groups": float(silent.mean()),
            "unjudged": float(np.isnan(self.advantages).mean()),
        }
