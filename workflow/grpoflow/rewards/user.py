"""Adds the channels of `task.reward` to a task's own."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from grpoflow.config.environments import EPISODE_METRICS
from grpoflow.config.user_rewards import channel_of, column_of
from grpoflow.core.records import Floats, Group, GroupScore, mean_of
from grpoflow.rewards.functions import Rows
from grpoflow.rewards.statistics import weighted_sum
from grpoflow.study.setups import Setup

#: A user's function or a reward model. It takes the rows, the step and `log_metric`, and gives NaN for no opinion.
UserReward = Callable[[Rows, int | None, Callable[[str, float], None]], Floats]


class LoggedMetrics:
    """Gathers what the user's functions pass to `log_metric`, by its column of `steps`."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._values = setup, dict[str, list[float]]()

    def log(self, name: str, value: float) -> None:
        """The `log_metric` of those functions."""
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(name, str) or not name or not isinstance(number, numbers.Real):
            raise TypeError(f"log_metric takes a name and a number, not {name!r:.40} and {value!r:.40}")
        if math.isfinite(number):
            self._values.setdefault(_logged_column(name, self._setup), []).append(float(number))

    def take(self) -> dict[str, list[float]]:
        """The values since the last call."""
        values, self._values = self._values, {}
        return values


def with_user_rewards(
    setup: Setup,
    rewards: Mapping[str, UserReward],
    groups: Sequence[Group],
    own: Sequence[GroupScore],
    step: int | None,
) -> list[GroupScore]:
    """Score every completion, truncated ones too, by each of `rewards`, in one call for the whole batch."""
    logged = LoggedMetrics(setup)
    rows = [(said.asked(group.example), said) for group in groups for said in group.completions]
    found = {channel_of(name): reward(rows, step, logged.log) for name, reward in rewards.items()}
    means = {name: fmean(values) for name, values in logged.take().items()}
    ends = np.cumsum([len(group.completions) for group in groups])
    scores = []
    for group, score, end in zip(groups, own, ends, strict=True):
        channels = {name: values[end - len(group.completions) : end] for name, values in found.items()}
        metrics = {name: mean_of(values) for name, values in channels.items()}
        if setup.task.METRIC == "reward":
            weights = setup.task.reward_channels
            metrics["reward"] = mean_of(weighted_sum(channels, weights, channels)) if any(weights.values()) else 0.0
        scores.append(
            replace(
                score,
                channels=score.channels | channels,
                metrics=metrics | score.metrics,
                partial=frozenset(channels),
                logged=means,
            )
        )
    return scores


def _logged_column(name: str, setup: Setup) -> str:
    """A logged metric's column of `steps`, in lower case because DuckDB tells no names apart by case."""
    taken = {
        known.casefold()
        for known in (*setup.reward_weights, *setup.added_channels, *setup.task.VALUES, *setup.task.MEASURES)
    }
    taken |= set(EPISODE_METRICS) if setup.task.has_turns else set()
    column = column_of(name.casefold())
    while column in taken:
        column += "_logged"
    return column
