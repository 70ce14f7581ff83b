"""Stops a run that is getting worse."""

import itertools
import math
from collections.abc import Mapping
from statistics import fmean, variance

from scipy.special import ndtr, stdtrit

from grpoflow.config.settings import GuardrailConfig
from grpoflow.explain.diagnosis import History

_STANDARD_ERRORS = 3  # a sparse reward can halve by chance, so a fall must also pass this many standard errors
_LEAST_WINDOW, _FULL_WINDOW = 4, 25


def main_channel(weights: Mapping[str, float]) -> tuple[str, float]:
    """The channel to watch, and its weight: the most heavily rewarded one, or if none is, the heaviest penalty."""
    return max(weights.items(), key=lambda item: (item[1] > 0, abs(item[1])))


def window_at(step: int, config: GuardrailConfig) -> int:
    """The steps in a window. Under `auto` it does not depend on the run's length, so that a run can be extended."""
    return min(_FULL_WINDOW, max(_LEAST_WINDOW, step // 2)) if config.window == "auto" else config.window


def collapse(history: History, config: GuardrailConfig, main: str | None = None, weight: float = 1.0) -> str | None:
    """Why the run should stop, by its last window of steps against its first, or None if it should not.

    A task without gates names its `main` channel. That collapses by falling, or by rising if its `weight` is negative.
    """
    size = window_at(len(history), config)
    if not config.enabled or len(history) < 2 * size:
        return None
    is_growing = config.window == "auto" and size < _FULL_WINDOW

    def change(name: str) -> tuple[float, float, float]:
        """Each window's mean, and the difference that chance could give."""
        first, last = ([s[name] for s in part if s.get(name) is not None] for part in (history[:size], history[-size:]))
        if not first or not last:
            return 0.0, 0.0, 0.0
        error = math.sqrt(sum(variance(values) / len(values) for values in (first, last) if len(values) > 1))
        if is_growing:  # a few steps give a poor estimate of their own spread
            return fmean(first), fmean(last), error * stdtrit(max(1, len(first + last) - 2), ndtr(_STANDARD_ERRORS))
        return fmean(first), fmean(last), error * _STANDARD_ERRORS if main else 0.0

    if main:
        was, now, chance = change(main)
        if math.copysign(1, weight) * (was - now) > max(config.reward_drop * abs(was), chance):
            return f"{main} {'fell' if weight > 0 else 'rose'} from {was:.2f} to {now:.2f}"
        return None
    passed, passing, chance = change("gate_pass")
    if passing < config.min_gate_pass and passed - passing > max(config.gate_drop, chance):
        return f"gate pass fell from {passed:.2f} to {passing:.2f}"
    (deviated, deviating, _), (was, now, chance) = change("deviation"), change("quality")
    if deviating - deviated > config.deviation_rise and was - now > max(config.quality_drop, chance):
        return f"deviation rose from {deviated:.2f} to {deviating:.2f} while quality fell from {was:.1f} to {now:.1f}"
    return None


def stalled(history: History, config: GuardrailConfig) -> int:
    """The steps in a row in which every group was tied, when they reach the limit or a whole window, and else 0.

    That is worth a warning, not a stop, since a run can recover.
    """
    tied = len(list(itertools.takewhile(lambda step: step["tied_groups"] == 1, reversed(history))))
    window = _FULL_WINDOW if config.window == "auto" else config.window
    return tied if tied == config.tied_steps or tied % window == 0 else 0
