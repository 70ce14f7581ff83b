"""The weight and settings of each built-in reward channel."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from grpoflow.config.block import Block
from grpoflow.config.stages import (
    SCORING,
    TRAIN,
)

#: The embedded judge's score for the median completion of the untrained model.
MIDDLE_SCORE = 5.0


@dataclass(frozen=True)
class Added:
    """Marks the weight of a channel that any task can add. The module `rewards/<name>.py` computes it."""

    #: Whether it needs the judge's scores, and the completions' embeddings.
    judge: bool = False
    embedder: bool = False
    #: Whether it is measured, even without a weight, in every arm that has what it needs.
    always: bool = False
    #: Whether its mean is an evaluation metric.
    metric: bool = False
    #: Whether it only shapes the reward, so that `train.drop_tied` disregards it.
    shaping: bool = False


@dataclass(frozen=True)
class Own:
    """Marks the weight of a channel that some tasks compute themselves. Its values lie between 0 and 1."""

    binary: bool = True


class RewardConfig(Block):
    """Each channel's weight. A channel that is set, even to 0, is measured. Unset: the task's own weight."""

    AFFECTS = TRAIN

    quality: Annotated[float | None, Added(judge=True, always=True, metric=True)] = Field(None, ge=0)
    """The weight of the judge's score, which runs from 0 to 10. Unset: 1 for stories, and not measured in other
    tasks."""
    deviation: Annotated[float | None, Added(embedder=True, always=True, metric=True)] = Field(None, ge=0)
    """The weight of deviation: the mean cosine distance from a completion's embedding to the others of its group.
    Unset: 0 for stories, and not measured in other tasks."""
    coverage: Annotated[float | None, Added(embedder=True, always=True)] = Field(None, ge=0)
    """The weight of coverage: how much a completion adds to the log-determinant of its group's similarity matrix.
    Unset: 0 for stories, and not measured in other tasks."""
    darling: Annotated[float | None, Added(judge=True, embedder=True)] = Field(None, ge=0)
    """The weight of Darling's reward: quality times the rarity of a completion's idea in its group. It needs
    `train.advantage: dr_grpo`."""
    overlong: Annotated[float | None, Added(shaping=True)] = Field(None, ge=0)
    """The weight of DAPO's soft length penalty, which is 0 until the last `overlong_share` of `train.max_tokens` and
    then falls linearly to -1."""
    correctness: Annotated[float | None, Own()] = Field(None, ge=0)
    """The weight of correctness, which is 1 if the verifier accepts the answer and else 0. Unset: 1 for checkable
    tasks."""
    format: Annotated[float | None, Own()] = Field(None, ge=0)
    """The weight of format, which is 1 if the answer has the required form and else 0. Unset: 0.1 for `countdown` and
    `promptops`."""
    brevity: Annotated[float | None, Own(binary=False)] = Field(None, ge=0)
    """The weight of brevity, which rewards a short system prompt. Unset: 0.1 for `promptops`."""
    tau: float | None = Field(None, ge=0, le=10)
    """The quality threshold, on the judge's scale of 0 to 10. The diversity reward of a completion that scores below it
    is capped at its group's mean, so that nonsense does not pay. Unset: the median score of the untrained model's
    completions, which is 5 under the embedded judge."""
    coverage_lambda: Annotated[float, SCORING] = Field(0.01, ge=1e-6)
    """The ridge term λ that `coverage` adds to the similarity matrix's diagonal, so that its log-determinant stays
    finite for duplicates."""
    same_idea: Annotated[float, SCORING] = Field(0.93, gt=0, lt=1)
    """For `darling`, the cosine similarity at or above which two completions count as the same idea. The default is
    fitted for the default embedder."""
    overlong_share: Annotated[float, SCORING] = Field(0.2, gt=0, le=1)
    """The share of `train.max_tokens`, at its end, over which `overlong` falls from 0 to -1."""
    shuffle: bool = False
    """A control: permute the diversity rewards at random among a group's passing completions, which keeps their size
    and removes their signal."""
    min_std: dict[str, Annotated[float, Field(ge=0)]] = {}
    """For each channel, a floor on the group's standard deviation when rewards are z-scored, as in `{deviation: 0.05}`,
    so that tiny differences give small advantages."""

    @property
    def given(self) -> dict[str, float]:
        """The weights that are set."""
        return self.model_dump(include={*ADDED_CHANNELS, *OWN_CHANNELS}, exclude_none=True)


_MARKS = [(name, mark) for name, field in RewardConfig.model_fields.items() for mark in field.metadata]
ADDED_CHANNELS = {name: mark for name, mark in _MARKS if isinstance(mark, Added)}
OWN_CHANNELS = {name: mark for name, mark in _MARKS if isinstance(mark, Own)}
