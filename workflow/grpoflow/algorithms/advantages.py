"""From a batch's scores to its advantages, in float64, by a named estimator."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from grpoflow.algorithms.estimators import ESTIMATORS
from grpoflow.config.settings import Arm
from grpoflow.core.records import Floats, GroupScore
from grpoflow.errors import UserError
from grpoflow.rewards.statistics import ROUNDING, weighted_sum, z_score


def advantages(groups: Sequence[GroupScore], arm: Arm, weights: Mapping[str, float] | None = None) -> Floats:
    """One for each completion, by the arm's named estimator. NaN marks a row without a verdict."""
    weights, train = weights or arm.reward_weights, arm.train
    if train.estimator == "gdpo":
        least = arm.reward.min_std
        scaled = [{name: z_score(row, least.get(name, 0)) for name, row in group.channels.items()} for group in groups]
        found_PG = z_score(
            padded(weighted_sum(z, weights, group.partial) for z, group in zip(scaled, groups, strict=True))
        )
    else:
        rewards_PG = summed_rewards(groups, weights)
        _check_range(rewards_PG, train.estimator)
        options = train.advantage.options if train.advantage else {}
        found_PG = ESTIMATORS[train.estimator](rewards_PG, **options)
    # Subtracting a mean leaves rounding errors where the result is 0, and only an exact 0 skips the backward pass.
    found_PG[np.abs(found_PG) <= ROUNDING * np.nan_to_num(np.abs(found_PG)).max()] = 0.0
    return _unpadded(found_PG, groups)


def summed_rewards(groups: Sequence[GroupScore], weights: Mapping[str, float]) -> Floats:
    """The weighted sum of each completion's channels, as [prompts, group]."""
    return padded(weighted_sum(group.channels, weights, group.partial) for group in groups)


def _check_range(rewards_PG: Floats, estimator: str) -> None:
    rewards = rewards_PG[~np.isnan(rewards_PG)]
    if estimator == "maxrl":
        needed, outside = "between 0 and 1", rewards[(rewards < 0) | (rewards > 1 + ROUNDING)]
    elif estimator in ("pass_at_k", "raft"):
        needed, outside = "of 0 or 1", rewards[(rewards != 0) & (rewards != 1)]
    else:
        return
    if outside.size:
        raise UserError(f"train.advantage: {estimator} needs rewards {needed}, and a completion got {outside[0]:g}")


def padded(rows: Iterable[Floats]) -> Floats:
    """Groups as one array. Where they differ in size, the shorter are padded with NaN."""
    groups = list(rows)
    width = max(map(len, groups))
    return np.stack([np.pad(row, (0, width - len(row)), constant_values=np.nan) for row in groups])


def _unpadded(values_PG: Floats, groups: Sequence[GroupScore]) -> Floats:
    sizes = (len(next(iter(group.channels.values()))) for group in groups)
    return np.concatenate([row[:size] for row, size in zip(values_PG, sizes, strict=True)])
