"""Divides a batch into updates, each update among the processes, and each share into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch

from grpoflow.algorithms.averaging import token_weights
from grpoflow.config.settings import Arm
from grpoflow.config.training import Averaging
from grpoflow.core.records import Batch, Trajectory
from grpoflow.study.plan import micro_batch_size
from grpoflow.study.setups import Setup
from grpoflow.train import distributed

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    """A trajectory as the loss sees it."""

    trajectory: Trajectory
    advantage: float
    #: The number of its group in the batch.
    group: int
    #: Whether it has a verdict. A row without one is not even in the loss's denominator.
    judged: bool
    #: Its tokens in the loss: none if it has no verdict, or if it is truncated and the arm masks such rows.
    tokens: int
    #: What each of its tokens' losses is multiplied by in this process's sum.
    weight: float = 0.0
    #: If the advantage has a value for each token. `advantage` is then their mean.
    token_advantages: tuple[float, ...] | None = None

    @property
    def by_token(self) -> Sequence[float]:
        """The advantage of each of the policy's tokens."""
        return self.token_advantages or [self.advantage] * self.trajectory.policy_tokens


def chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Consecutive parts of `size` items. The last may be smaller."""
    return [items[first : first + size] for first in range(0, len(items), size)]


def equal_share(items: Sequence[T], filler: T) -> Sequence[T]:
    """This process's part of `items`. Fillers make all parts the same size, as DDP and FSDP need passes in step."""
    return distributed.own_share([*items, *[filler] * (-len(items) % distributed.size())])


def rows_of(batch: Batch, arm: Arm) -> list[Row]:
    """The rows of the groups that are learned from, without their weights."""
    rows = []
    for index, group in enumerate(batch.kept):
        for place, (trajectory, advantage) in enumerate(
            zip(group.rollouts.trajectories, group.advantages, strict=True)
        ):
            judged = not np.isnan(advantage)
            counts = judged and not (trajectory.truncated and arm.train.mask_truncated)
            row = Row(trajectory, float(advantage) if judged else 0.0, index, judged, trajectory.policy_tokens * counts)
            by_token = tuple(np.nan_to_num(group.token_advantages[place]).tolist()) if group.token_advantages else None
            rows.append(replace(row, token_advantages=by_token) if by_token else row)
    return rows


def minibatches(batch: Batch, arm: Arm) -> list[list[Sequence[Row]]]:
    """This process's micro-batches for each of the batch's updates. Ties in length are broken by torch's generator."""
    rows = rows_of(batch, arm)
    count = arm.train.minibatches
    parts = (rows[len(rows) * index // count : len(rows) * (index + 1) // count] for index in range(count))
    return [_micro_batches(part, arm) for part in parts if part]


def weights_of(rows: Sequence[Row], averaging: Averaging, completions: int, max_tokens: int) -> list[float]:
    """The weight of each row's tokens, if these rows are all that is averaged over."""
    tokens, groups = [row.tokens for row in rows], [row.group for row in rows]
    return [float(weight) for weight in token_weights(averaging, tokens, groups, completions, max_tokens)]


def _micro_batches(rows: list[Row], arm: Arm) -> list[Sequence[Row]]:
    def weighted(rows: Sequence[Row], scale: float) -> list[Row]:
        weights = weights_of(rows, arm.train.averaging, sum(row.judged for row in rows), Setup.of(arm).policy_tokens)
        return [replace(row, weight=scale * weight) for row, weight in zip(rows, weights, strict=True)]

    # The processes' gradients are averaged, so each process's sum is scaled up by their number.
    own = equal_share(weighted(rows, distributed.size()), replace(rows[0], advantage=0.0, judged=False, tokens=0))
    # Rows of similar length share a micro-batch, which spares padding.
    shuffled = [own[index] for index in torch.randperm(len(own)).tolist()]
    parts = chunks(sorted(shuffled, key=lambda row: row.trajectory.policy_tokens), micro_batch_size(arm))
    if arm.train.averaging == "micro_batch_tokens":
        return [weighted(part, 1 / len(parts)) for part in parts]
    return parts
