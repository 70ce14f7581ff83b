"""From channels to advantages, in float64. NaN marks a row that counts nowhere."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from grpoflow.config.settings import Arm
from grpoflow.core.records import Floats, GroupScore

EPSILON = 1e-4
_TIE = 1e-9  # values this close differ by rounding alone


def is_tied(values: Floats) -> bool:
    """Whether the values tell no row from another."""
    present = values[~np.isnan(values)]
    return len(present) < 2 or bool(np.ptp(present) <= _TIE)


def z_score(values: Floats, min_std: float = 0.0) -> Floats:
    """(x - mean) / (sd + EPSILON), and exactly 0 for a tie."""
    return _centred(values) / (max(_std(values), min_std) + EPSILON)


def advantages(groups: Sequence[GroupScore], arm: Arm) -> Floats:
    """One for each completion of a batch, as `train.aggregation` and `train.scale_rewards` say."""
    weights, least, train = arm.weights, arm.reward.min_std, arm.train
    if train.aggregation == "normalize_then_sum":  # GDPO
        scaled = [{name: z_score(row, least.get(name, 0)) for name, row in group.channels.items()} for group in groups]
        sums = [weighted_sum(channels, weights, group.partial) for channels, group in zip(scaled, groups, strict=True)]
        return z_score(np.concatenate(sums))
    sums = [weighted_sum(group.channels, weights, group.partial) for group in groups]
    if train.scale_rewards in (None, "group"):
        return np.concatenate([z_score(rewards) for rewards in sums])
    spread = _std(np.concatenate(sums)) + EPSILON if train.scale_rewards == "batch" else 1.0
    return np.concatenate([_centred(rewards) for rewards in sums]) / spread


def weighted_sum(channels: Mapping[str, Floats], weights: Mapping[str, float], partial: Collection[str] = ()) -> Floats:
    """Each row's weighted channels, added. NaN where one lacks a verdict, or where none applies."""
    terms = {name: weight * channels[name] for name, weight in weights.items() if weight}
    total = np.sum([np.nan_to_num(row) if name in partial else row for name, row in terms.items()], axis=0)
    return np.where(np.isnan(list(terms.values())).all(axis=0), np.nan, total)


def _centred(values: Floats) -> Floats:
    return np.where(np.isnan(values), np.nan, 0.0) if is_tied(values) else values - np.nanmean(values)


def _std(values: Floats) -> float:
    return 0.0 if is_tied(values) else float(np.nanstd(values, ddof=1))


def failure_value(passing: Floats, gap_when_tied: float) -> float:
    """What a failed row gets: the lowest passing value less one standard deviation; 0 if none passed."""
    if not len(passing):
        return 0.0
    spread = float(passing.std(ddof=1)) if len(passing) > 1 else 0.0
    return float(passing.min()) - (spread if spread > EPSILON else gap_when_tied)
