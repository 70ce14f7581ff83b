"""Episodes in an environment, which gives the rewards."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from grpoflow.config.environments import ENVIRONMENT
from grpoflow.config.rewards import ADDED_CHANNELS
from grpoflow.config.tasks import EnvTaskConfig
from grpoflow.config.user_rewards import column_of
from grpoflow.core.episodes import DONE, OUT_OF_CONTEXT, OUT_OF_TURNS
from grpoflow.core.records import PASS, Floats, Group, GroupScore, mean_of
from grpoflow.data.entries import Entry, Reading, example_of, prompt_of
from grpoflow.data.rows import Row
from grpoflow.errors import UserError
from grpoflow.rewards.functions import COLUMNS
from grpoflow.rewards.statistics import weighted_sum
from grpoflow.system.hashing import derive_seed
from grpoflow.tasks.base import BaseTask
from grpoflow.tasks.columns import other_columns
from grpoflow.tasks.episodes import episodes_of

#: Each split's seeds count up from here. `task.problems` is at most the gap, so they never overlap.
FIRST_SEEDS = {"train": 0, "validation": 1_000_000, "test": 2_000_000}


def seeded_entries(task: EnvTaskConfig, is_suite: bool) -> Iterator[Entry]:
    """The problems of a task without data. More of them leave the earlier ones in their splits."""
    shares = {"test": 1.0} if is_suite else {"validation": task.validation_share, "test": task.test_share}
    counts = {split: max(1, int(share * task.problems)) for split, share in shares.items()}
    for split, count in ({"train": task.problems - sum(counts.values())} | counts).items():
        for seed in range(FIRST_SEEDS[split], FIRST_SEEDS[split] + count):
            reference = {"seed": seed, "has_prompt": False, COLUMNS: {"seed": seed}}
            yield Entry(example_of(f"Seed {seed}", reference), f"seed {seed}", split)


class EnvTask(BaseTask):
    """An episode's reward is the sum over its turns. One that reaches a limit keeps what it has earned."""

    @staticmethod
    def read(row: Row, config: EnvTaskConfig) -> Reading:
        columns, has_prompt = other_columns(row), row.has(*config.PROMPT)
        level = {name: value for name, value in columns.items() if name != row.names.get("split")}
        variant = json.dumps(level, default=str, ensure_ascii=False)
        prompt = prompt_of(row, *config.PROMPT) if has_prompt else variant
        if row.has("seed") and not (row.text("seed").isascii() and row.text("seed").isdigit()):
            raise ValueError(f"the seed {row.text('seed')!r:.40} is not a whole number from 0")
        seed = int(row.text("seed")) if row.has("seed") else derive_seed("problem", prompt, variant)
        return Reading(prompt, {"seed": seed, "has_prompt": has_prompt, COLUMNS: columns}, variant=variant)

    def own_scores(self, groups: Sequence[Group], step: int | None) -> list[GroupScore]:
        task = self.setup.task
        assert isinstance(task, EnvTaskConfig)
        played = [turn for group in groups for episode in episodes_of(group) for turn in episode.turns]
        names = sorted({name for turn in played for name in turn.rewards})
        if task.weights and (unknown := [name for name in names if name not in task.weights]):
            raise UserError(f"{task.env} gave the reward {unknown[0]!r}, which has no weight in task.weights")
        columns = {name: self._column(name) for name in names if name not in (*task.own_channels, ENVIRONMENT)}
        scores = []
        for group in groups:
            channels = {name: _totals(group, [name] if task.weights else names) for name in task.own_channels}
            values = {column: _totals(group, [name]) for name, column in columns.items()}
            metrics = {name: mean_of(row) for name, row in (channels | values).items()}
            metrics["truncated"] = mean_of([said.truncated for said in group.completions])
            gates = [PASS if episode.end == DONE else episode.end for episode in episodes_of(group)]
            scores.append(GroupScore(channels, values, gates, metrics, (OUT_OF_TURNS, OUT_OF_CONTEXT)))
        return scores

    def score(self, groups: Sequence[Group], step: int | None) -> list[GroupScore]:
        """The metric `reward` is the weighted sum of the environment's rewards and the user's own."""
        weights, scores = self.setup.task.channels, super().score(groups, step)
        if not any(weights.values()):
            return [replace(score, metrics=score.metrics | {"reward": 0.0}) for score in scores]
        totals = (mean_of(weighted_sum(score.channels, weights, score.partial)) for score in scores)
        return [replace(score, metrics=score.metrics | {"reward": next(totals)}) for score in scores]

    def _column(self, name: str) -> str:
        """A named reward's column and metric, kept apart from the built-in ones."""
        taken = map(str.casefold, (*ADDED_CHANNELS, *self.setup.metrics, "correct", "accuracy", "suite"))
        return f"{name}_env" if name in taken or column_of(name) != name else name


def _totals(group: Group, names: Sequence[str]) -> Floats:
    """For each episode, the sum of these rewards over its turns."""
    rewards = ([turn.rewards.get(name, 0.0) for turn in each.turns for name in names] for each in episodes_of(group))
    return np.array([sum(own) for own in rewards], dtype=np.float64)
