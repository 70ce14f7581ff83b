"""How sure a difference between two arms is."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from grpoflow.core.records import Floats

#: With fewer seeds than this, an interval describes the checkpoints at hand and not the method.
ENOUGH_SEEDS = 3


@dataclass(frozen=True)
class Interval:
    """A mean difference and its 95% interval, which one prompt cannot give."""

    estimate: float
    seeds: int
    prompts: int
    se: float | None = None
    df: float | None = None
    low: float | None = None
    high: float | None = None


def paired_interval(differences_SP: Floats) -> Interval | None:
    """A t interval over seeds and prompts, from paired differences. NaN marks a pair that is missing."""
    present_SP = ~np.isnan(differences_SP)
    differences_SP = differences_SP[present_SP.any(axis=1)][:, present_SP.any(axis=0)]
    seeds, prompts = differences_SP.shape
    if not prompts:
        return None
    estimate = float(np.nanmean(differences_SP))
    if prompts < 2:
        return Interval(estimate, seeds, prompts)
    means = [np.nanmean(differences_SP, axis=0)]
    if seeds >= ENOUGH_SEEDS:
        means.append(np.nanmean(differences_SP, axis=1))
    variances = [(float(values.var(ddof=1)) / len(values), len(values) - 1) for values in means]
    total = sum(variance for variance, _ in variances)
    df = total**2 / sum(variance**2 / free for variance, free in variances) if total else prompts - 1
    reach = float(stdtrit(df, 0.975)) * total**0.5
    return Interval(estimate, seeds, prompts, total**0.5, df, estimate - reach, estimate + reach)
