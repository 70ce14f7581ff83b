"""How sure a difference between two arms is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from grpoflow.core.records import Floats

#: With fewer seeds than this, an interval describes the checkpoints at hand and not the method.
ENOUGH_SEEDS = 3
#: The level of every two-sided test and interval.
ALPHA = 0.05
#: `seeds_needed` looks no further than this, and aims at this chance of a significant result.
MOST_SEEDS, POWER = 100, 0.8
_LEAST_P = 1e-12


@dataclass(frozen=True)
class Interval:
    """A mean difference with its 95% interval and two-sided p, which one prompt cannot give."""

    estimate: float
    seeds: int
    prompts: int
    se: float | None = None
    df: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None


def paired_interval(differences_SP: Floats, alpha: float = ALPHA) -> Interval | None:
    """Banerjee's interval over seeds and prompts, from paired differences. NaN marks a pair that is missing.

    The usual t interval pools the two degrees of freedom. When few seeds agree by chance those are too many, and equal
    arms then differ more often than `alpha` allows.
    """
    differences_SP = _without_empty(differences_SP)
    seeds, prompts = differences_SP.shape
    if not prompts:
        return None
    estimate = float(np.nanmean(differences_SP))
    if prompts < 2:
        return Interval(estimate, seeds, prompts)
    parts = [(_variance_of_means(differences_SP, axis=0) / prompts, prompts - 1)]
    if seeds >= ENOUGH_SEEDS:
        parts.append((_variance_of_means(differences_SP, axis=1) / seeds, seeds - 1))
    se, df = _combined(parts)
    reach = _reach(parts, alpha)
    p = _p_value(parts, abs(estimate)) if se and estimate else float(estimate == 0)
    return Interval(estimate, seeds, prompts, se, df, estimate - reach, estimate + reach, p)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values, in the order given."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return [min(float(p), 1.0) for p in adjusted]


def seeds_needed(differences_SP: Floats, alpha: float = ALPHA, null: float = 0.0, prompt_factor: int = 1) -> int | None:
    """The seeds in all that would tell the mean from `null`, if it and its spreads stay as they are.

    None when one seed or prompt shows no spread, or `MOST_SEEDS` would not do: seeds leave the prompts' share as it is.
    With a `prompt_factor`, the answer is for a test set that many times as large, and may be the seeds at hand.
    """
    differences_SP = _without_empty(differences_SP)
    seeds, prompts = differences_SP.shape
    if min(seeds, prompts) < 2:
        return None
    mean, (_, of_prompts, residual) = float(np.nanmean(differences_SP)), _components(differences_SP)
    of_seeds = _variance_of_means(differences_SP, axis=1)
    of_seeds -= min(of_seeds, residual / prompts) * (1 - 1 / prompt_factor)
    prompts *= prompt_factor
    for count in range(seeds + 1 if prompt_factor == 1 else max(seeds, ENOUGH_SEEDS), MOST_SEEDS + 1):
        parts = [((of_prompts + residual / count) / prompts, prompts - 1), (of_seeds / count, count - 1)]
        se, df = _combined(parts)
        if abs(mean - null) > _reach(parts, alpha) + stdtrit(df, POWER) * se:
            return count
    return None


def variance_split(differences_SP: Floats, of_samples: float | None) -> dict[str, tuple[float, float]]:
    """For seeds, prompts and samples: their share of the mean's variance, and the interval's width with twice as many.

    The width is relative to the present one. `of_samples` is the variance that sampling gives one pair's difference. If
    that is not known, all that seeds and prompts leave unexplained is put down to it.
    """
    differences_SP = _without_empty(differences_SP)
    seeds, prompts = differences_SP.shape
    if seeds < ENOUGH_SEEDS or prompts < 2:
        return {}
    of_seeds, of_prompts, residual = _components(differences_SP)
    sampling = residual if of_samples is None else min(residual, of_samples)

    def width(seeds: int, prompts: int, residual: float) -> float:
        both = residual / (seeds * prompts)
        return _reach([(of_seeds / seeds + both, seeds - 1), (of_prompts / prompts + both, prompts - 1)], ALPHA)

    # A seed's luck on single prompts shrinks with more prompts, and not with more samples.
    found = {
        "seeds": (of_seeds / seeds, width(2 * seeds, prompts, residual)),
        "prompts": ((of_prompts + (residual - sampling) / seeds) / prompts, width(seeds, 2 * prompts, residual)),
        "samples": (sampling / (seeds * prompts), width(seeds, prompts, residual - sampling / 2)),
    }
    total, now = sum(part for part, _ in found.values()), width(seeds, prompts, residual)
    return {name: (part / total, then / now) for name, (part, then) in found.items()} if total > _LEAST_P**2 else {}


def _components(differences_SP: Floats) -> tuple[float, float, float]:
    """The variances of the seeds' effects, of the prompts' effects and of the rest, by a two-way analysis."""
    seeds, prompts = differences_SP.shape
    residuals_SP = differences_SP - np.nanmean(differences_SP, axis=0) - np.nanmean(differences_SP, axis=1)[:, None]
    free = max(np.count_nonzero(~np.isnan(differences_SP)) - seeds - prompts + 1, 1)
    residual = float(np.nansum((residuals_SP + np.nanmean(differences_SP)) ** 2) / free)
    of_seeds = max(_variance_of_means(differences_SP, axis=1) - residual / prompts, 0)
    return of_seeds, max(_variance_of_means(differences_SP, axis=0) - residual / seeds, 0), residual


def _reach(parts: list[tuple[float, int]], alpha: float) -> float:
    """Half the interval's width. Each variance gets the t quantile of its own degrees of freedom."""
    return math.sqrt(sum(variance * stdtrit(free, alpha / 2) ** 2 for variance, free in parts))


def _p_value(parts: list[tuple[float, int]], distance: float) -> float:
    """The level at which the interval just reaches 0."""
    from scipy.optimize import brentq

    if _reach(parts, _LEAST_P) <= distance:
        return _LEAST_P
    return math.exp(brentq(lambda x: _reach(parts, math.exp(x)) - distance, math.log(_LEAST_P), 0, xtol=1e-9))


def _without_empty(differences_SP: Floats) -> Floats:
    present_SP = ~np.isnan(differences_SP)
    kept_SP: Floats = differences_SP[present_SP.any(axis=1)][:, present_SP.any(axis=0)]
    return kept_SP


def _variance_of_means(differences_SP: Floats, axis: int) -> float:
    return float(np.nanmean(differences_SP, axis=axis).var(ddof=1))


def _combined(parts: list[tuple[float, int]]) -> tuple[float, float]:
    """The standard error and Satterthwaite's degrees of freedom, from variances and theirs."""
    total = sum(variance for variance, _ in parts)
    return total**0.5, 1 / sum((variance / total) ** 2 / free for variance, free in parts) if total else parts[0][1]
