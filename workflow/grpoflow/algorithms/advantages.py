"""From a batch's scores to its advantages, in float64, by a named estimator or by the user's function."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from grpoflow.algorithms.estimators import ESTIMATORS
from grpoflow.config.settings import Arm
from grpoflow.core.records import Floats, GroupScore, mean_of
from grpoflow.errors import UserError
from grpoflow.rewards.statistics import ROUNDING, weighted_sum, z_score
from grpoflow.system.usercode import call_named


def advantages(groups: Sequence[GroupScore], arm: Arm, weights: Mapping[str, float] | None = None) -> Floats:
    """One for each completion, by the arm's named estimator. NaN marks a row without a verdict."""
    weights, train = weights or arm.reward_weights, arm.train
    if train.estimator == "gdpo":
        least = arm.reward.min_std
        scaled = [{name: z_score(row, least.get(name, 0)) for name, row in group.channels.items()} for group in groups]
        found_PG = z_score(
            _padded(weighted_sum(z, weights, group.partial) for z, group in zip(scaled, groups, strict=True))
        )
    else:
        rewards_PG = _rewards(groups, weights)
        _check_range(rewards_PG, train.estimator)
        options = train.advantage.model_dump(exclude={"kind"}, exclude_none=True) if train.advantage else {}
        found_PG = ESTIMATORS[train.estimator](rewards_PG, **options)
    # Subtracting a mean leaves rounding errors where the result is 0, and only an exact 0 skips the backward pass.
    found_PG[np.abs(found_PG) <= ROUNDING * np.nan_to_num(np.abs(found_PG)).max()] = 0.0
    return _unpadded(found_PG, groups)


def own_advantages(
    target: str,
    code: Mapping[str, str],
    groups: Sequence[GroupScore],
    weights: Mapping[str, float],
    lengths: Sequence[Sequence[int]],
    step: int,
) -> Floats:
    """One for each completion, as the user's function returns it, and NaN for a row without a verdict.

    The function never sees NaN: such a row holds the mean of its group's others, and `valid` is false for it.
    """
    rewards_PG = _rewards(groups, weights)
    valid_PG = ~np.isnan(rewards_PG)
    keywords = {
        "rewards": _filled(rewards_PG),
        "channels": {name: _filled(_padded(group.channels[name] for group in groups)) for name in groups[0].channels},
        "lengths": np.nan_to_num(_padded(np.array(row, dtype=np.float64) for row in lengths)).astype(np.int64),
        "valid": valid_PG.copy(),
        "weights": dict(weights),
        "step": step,
    }
    returned = call_named(target, code, keywords)
    try:
        found_PG = np.array(returned.tolist() if hasattr(returned, "tolist") else returned, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"{target} returned {returned!r:.60}, not an array of numbers") from None
    if found_PG.shape != rewards_PG.shape:
        wanted = f"the shape of rewards, {list(rewards_PG.shape)}"
        raise UserError(
            f"{target} returned {'None' if returned is None else f'the shape {list(found_PG.shape)}'}, not {wanted}"
        )
    if (faulty := np.argwhere(valid_PG & ~(np.abs(found_PG) <= np.finfo(np.float32).max))).size:
        value, rewards_G = found_PG[tuple(faulty[0])], rewards_PG[faulty[0, 0]].round(4).tolist()
        raise UserError(
            f"{target} returned {'NaN' if np.isnan(value) else value} for a group with the rewards {rewards_G}"
        )
    return _unpadded(np.where(valid_PG, found_PG, np.nan), groups)


def _rewards(groups: Sequence[GroupScore], weights: Mapping[str, float]) -> Floats:
    return _padded(weighted_sum(group.channels, weights, group.partial) for group in groups)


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


def _padded(rows: Iterable[Floats]) -> Floats:
    """Groups as one array. Those of `grpoflow score` can differ in size, and the shorter are padded with NaN."""
    groups = list(rows)
    width = max(map(len, groups))
    return np.stack([np.pad(row, (0, width - len(row)), constant_values=np.nan) for row in groups])


def _unpadded(values_PG: Floats, groups: Sequence[GroupScore]) -> Floats:
    sizes = (len(next(iter(group.channels.values()))) for group in groups)
    return np.concatenate([row[:size] for row, size in zip(values_PG, sizes, strict=True)])


def _filled(values_PG: Floats) -> Floats:
    return np.where(np.isnan(values_PG), [[mean_of(row) or 0.0] for row in values_PG], values_PG)
