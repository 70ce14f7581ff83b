"""What the tasks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypeVar

from grpoflow.core.records import Completion, Example, Floats, Group, GroupScore
from grpoflow.data.entries import Reading
from grpoflow.data.rows import Row
from grpoflow.judge import Judge
from grpoflow.rewards.judge_scores import JudgeScores
from grpoflow.rewards.user import UserReward, with_user_rewards
from grpoflow.study.setups import Setup
from grpoflow.tasks.episodes import with_episode_measures
from grpoflow.verifiers import Checker

T = TypeVar("T")

#: A frozen model's answer to each (system prompt or None, question).
Respond = Callable[[Sequence[tuple[str | None, str]]], list[Completion]]


@dataclass(frozen=True)
class Tools:
    """What a task is handed. Each is there if the arm's settings call for it."""

    judge: Judge | None = None
    embed: Callable[[Sequence[str]], Floats] | None = None
    checker: Checker | None = None
    respond: Respond | None = None
    evaluating: bool = False
    #: The functions and models of `task.reward`, by their names there.
    rewards: Mapping[str, UserReward] = field(default_factory=dict)
    #: The verdict of the fitted gates on a premise and a story.
    gate: Callable[[str, str], str] | None = None
    #: `reward.tau`, resolved.
    tau: float = 0.0


class BaseTask(ABC):
    """A `Task` that gives its own channels, to which the user's rewards and the arm's other channels are added."""

    def __init__(self, setup: Setup, tools: Tools) -> None:
        self.setup, self.tools = setup, tools
        self._judge_scores = JudgeScores(setup, tools.judge, tools.embed, tools.tau) if setup.added_channels else None

    @staticmethod
    @abstractmethod
    def read(row: Row, config: Any) -> Reading:
        """A row's prompt, and what its completions are checked against."""

    @staticmethod
    def check(config: Any, examples: Sequence[Example], code: Mapping[str, str]) -> None:
        """Refuse, before any job starts, to score examples such as these."""
        return

    @staticmethod
    def posed(example: Example, config: Any, seed: int) -> Example:
        """An example as one step of training poses it."""
        return example

    @abstractmethod
    def own_scores(self, groups: Sequence[Group], step: int | None) -> list[GroupScore]:
        """The task's own channels, measures and gates."""

    def is_fit(self, example: Example, completion: Completion) -> bool:
        """Whether a completion is worth a judge's time. One that is not gets the lowest added channels."""
        return not completion.truncated and bool(completion.answer)

    def prefetch(self, example: Example, completion: Completion, step: int | None) -> None:
        if self.tools.judge and self.is_fit(example, completion):
            self.tools.judge.prefetch(completion.for_judge(example), step)

    def score(self, groups: Sequence[Group], step: int | None) -> list[GroupScore]:
        scores = list(map(with_episode_measures, groups, self.own_scores(groups, step)))
        if self.tools.rewards:
            scores = with_user_rewards(self.setup, self.tools.rewards, groups, scores, step)
        if not self._judge_scores:
            return scores
        fit = [[self.is_fit(group.example, completion) for completion in group.completions] for group in groups]
        return [
            replace(
                own,
                channels=own.channels | added.channels,
                values=added.values | own.values,
                metrics=added.metrics | own.metrics,
            )
            for own, added in zip(scores, self._judge_scores.score(groups, fit, scores, step), strict=True)
        ]


def regroup(groups: Sequence[Group], flat: Iterable[T]) -> Iterator[tuple[Group, list[T]]]:
    """Deal one item per completion back to the groups."""
    items = iter(flat)
    return ((group, list(islice(items, len(group.completions)))) for group in groups)
