"""Stops a run that is getting worse."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpoflow.config.settings import GuardrailConfig
from grpoflow.core.records import mean_of

History = Sequence[Mapping[str, Any]]


def collapse(history: History, config: GuardrailConfig) -> str | None:
    """Why the run should stop, going by its last window of steps against its first."""
    if not config.enabled or len(history) < 2 * config.window:
        return None

    def change(name: str) -> tuple[float, float]:
        windows = (history[: config.window], history[-config.window :])
        first, last = (mean_of([step.get(name) for step in window]) for window in windows)
        return (0.0, 0.0) if first is None or last is None else (first, last)

    passed, passing = change("gate_pass")
    if passing < config.min_gate_pass and passed - passing > config.gate_drop:
        return f"gate pass fell from {passed:.2f} to {passing:.2f}"
    (deviated, deviating), (was, now) = change("deviation"), change("quality")
    if deviating - deviated > config.deviation_rise and was - now > config.quality_drop:
        return f"deviation rose from {deviated:.2f} to {deviating:.2f} while quality fell from {was:.1f} to {now:.1f}"
    return None


def stalled(history: History, config: GuardrailConfig) -> bool:
    """Whether a window has just ended in which every group was tied. That is worth a warning, not a stop."""
    return len(history) % config.window == 0 and all(step["tied_groups"] == 1 for step in history[-config.window :])
