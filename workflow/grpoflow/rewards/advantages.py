"""From channels to advantages, in float64. NaN marks a row that counts nowhere."""

from collections.abc import Mapping, Sequence

import numpy as np

from grpoflow.core.records import Floats

EPSILON = 1e-4
_TIE = 1e-9  # values this close differ by rounding alone


def is_tied(values: Floats) -> bool:
    """Whether the values tell no row from another."""
    present = values[~np.isnan(values)]
    return len(present) < 2 or bool(np.ptp(present) <= _TIE)


def z_score(values: Floats, min_std: float = 0.0) -> Floats:
    """(x - mean) / (sd + EPSILON), and exactly 0 for a tie."""
    if is_tied(values):
        return np.where(np.isnan(values), np.nan, 0.0)
    return (values - np.nanmean(values)) / (max(float(np.nanstd(values, ddof=1)), min_std) + EPSILON)


def gdpo(groups: Sequence[Mapping[str, Floats]], weights: Mapping[str, float], min_std: Mapping[str, float]) -> Floats:
    """Z-score each channel in its group, take the weighted sum, and z-score that over the batch."""
    sums = [
        weighted_sum({name: z_score(values, min_std[name]) for name, values in group.items()}, weights)
        for group in groups
    ]
    return z_score(np.concatenate(sums))


def weighted_sum(channels: Mapping[str, Floats], weights: Mapping[str, float]) -> Floats:
    """Each row's channels, weighted and added."""
    total: Floats = np.sum([weight * channels[name] for name, weight in weights.items()], axis=0)
    return total


def failure_value(passing: Floats, gap_when_tied: float) -> float:
    """What a failed row gets: the lowest passing value less one standard deviation; 0 if none passed."""
    if not len(passing):
        return 0.0
    spread = float(passing.std(ddof=1)) if len(passing) > 1 else 0.0
    return float(passing.min()) - (spread if spread > EPSILON else gap_when_tied)
