"""The guardrail's watch on the completions themselves, by the signs that explain a result."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr, stdtrit

from grpoflow.config.settings import Arm
from grpoflow.core.records import Example, Floats
from grpoflow.explain.changes import MEAN_TOKENS, Change, Sampled, changes, could_be_paid
from grpoflow.explain.diagnosis import History, has_risen
from grpoflow.explain.signs import Said
from grpoflow.store.formats import read_record
from grpoflow.store.run import Run
from grpoflow.train.guardrail import window_at

#: So that the watch costs a large step little, it reads this many groups of a window, and so many of their completions.
_GROUPS, _COMPLETIONS = 32, 8
_FIRST_GROUPS = 4
#: A stop throws work away and is tried at every step, so it takes more than marking a result does.
_LEAST_RISE, _LEAST_SHARE, _STANDARD_ERRORS = 0.4, 0.6, 3

Rows = Sequence[Mapping[str, Any]]


class GamingWatch:
    """Compares the completions of a run's latest steps with those of its first."""

    def __init__(self, arm: Arm, examples: Sequence[Example]) -> None:
        self._arm, self._is_hack = arm, could_be_paid(arm)
        self._examples = {example.id: example for example in examples}
        self._size = window_at(0, arm.guardrail)
        self._rivals = [example.prompt for example in examples[:_GROUPS]]
        # A hack can take over within a few steps, so the first window is no longer than it must be.
        self._first_size = min(self._size, math.ceil(_FIRST_GROUPS / arm.train.prompts_per_step))
        self._first: list[list[Said]] = []
        self._latest: deque[list[Said]] = deque(maxlen=self._size)

    def resume(self, run: Run, start: int) -> None:
        """Take in the steps that an earlier attempt recorded."""
        batches = range(1, start + 1, self._arm.train.iterations)
        for step in sorted({*batches[: self._first_size], *batches[-self._size :]}):
            self.add(read_record(run.step_file(step))["rollouts"])

    def add(self, rows: Rows) -> None:
        """Take in a step's rollouts. A step that repeats a batch has none."""
        prompts = list(dict.fromkeys(row["prompt_id"] for row in rows))[: math.ceil(_GROUPS / self._size)]
        said = [self._said(row) for row in rows if row["prompt_id"] in prompts and row["sample"] < _COMPLETIONS]
        if said:
            (self._first if len(self._first) < self._first_size else self._latest).append(said)

    def _said(self, row: Mapping[str, Any]) -> Said:
        example, turns = self._examples[row["prompt_id"]], row.get("episode_turns", ())
        actions = tuple(turn["completion"] for turn in turns) if self._arm.task.environment else ()
        text, truncated = "\n".join(actions) or row["completion"], row.get("truncated", row["gate"] == "truncated")
        given = (text, row["tokens"], truncated, row.get("correct") == 1, actions)
        return Said(example.id, example.prompt, example.reference, *given)

    def gaming(self, history: History) -> Change | None:
        """A suspect behaviour that has taken over while the reward rose."""
        arm = self._arm
        if not arm.guardrail.enabled or len(self._latest) < self._size or len(history) < 2 * self._size:
            return None
        before, after = (
            Sampled([row for step in steps for row in step], self._rivals) for steps in (self._first, self._latest)
        )
        for change in filter(self._is_hack, changes(before, after)[0]):
            is_large = change.after >= _LEAST_SHARE and change.after - change.before >= _LEAST_RISE
            if is_large and change.detail != MEAN_TOKENS and _is_beyond_chance(change, before, after):
                return change if has_risen(history, arm.reward_weights, errors=1) else None
        return None


def _is_beyond_chance(change: Change, before: Sampled, after: Sampled) -> bool:
    """The two windows have different prompts, so this is a t-test over prompts."""

    def by_prompt(sampled: Sampled, values_N: Floats) -> Floats:
        groups = defaultdict(list)
        for row, value in zip(sampled.rows, values_N, strict=True):
            groups[row.prompt_id].append(value)
        return np.array([np.mean(values) for values in groups.values()])

    was_P, now_P = by_prompt(before, change.before_N), by_prompt(after, change.after_N)
    if min(len(was_P), len(now_P)) < 3:
        return False
    error = math.sqrt(was_P.var(ddof=1) / len(was_P) + now_P.var(ddof=1) / len(now_P))
    return bool(now_P.mean() - was_P.mean() > error * stdtrit(len(was_P) + len(now_P) - 2, ndtr(_STANDARD_ERRORS)))
