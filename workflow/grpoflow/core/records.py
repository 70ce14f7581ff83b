"""What the stages pass to one another."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from grpoflow.config.training import TrainConfig
from grpoflow.core.episodes import Episode

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

#: The `gate` of a completion that passed every gate.
PASS = "pass"


class Diverged(Exception):
    """The policy's numbers are no longer finite."""


class Stopped(Exception):
    """A run ends early for `reason`. The weights after step `sound` are the last that can be trusted."""

    def __init__(self, reason: str, sound: int, behaviour: dict[str, object] | None = None) -> None:
        """`behaviour` is the row of `behaviours` for a run that was gaming its reward."""
        super().__init__(reason, sound, behaviour)
        self.reason, self.sound, self.behaviour = reason, sound, behaviour


@dataclass(frozen=True, slots=True)
class Example:
    """One prompt. Its id is a hash of its normalised text."""

    id: str
    prompt: str
    #: The row's chat as JSON, or nothing if its prompt is plain text.
    messages: str = ""
    #: As JSON, what the task checks a completion against, if anything.
    reference: str = ""

    @property
    def begun(self) -> str:
        """The start of a reply with which the chat ends, if it does. The policy continues that."""
        last = json.loads(self.messages)[-1] if '"assistant"' in self.messages else {}
        return last["content"] if last.get("role") == "assistant" else ""

    def with_opening(self, opening: str) -> "Example":
        """This example as an environment posed it, with `opening` as its last user message."""
        if opening == self.prompt:
            return self
        earlier = json.loads(self.messages or "[]")[:-1]
        messages = json.dumps([*earlier, {"role": "user", "content": opening}]) if self.messages else ""
        return replace(self, prompt=opening, messages=messages)


#: How each family of models opens its thinking, and what comes before its reply. The second is gpt-oss's.
_THINKING = {
    "<think>": re.compile("</think>"),
    "<|channel|>": re.compile(r"<\|channel\|>final\b.{0,80}?<\|message\|>"),
    "<|channel>": re.compile(r"<channel\|>"),
    "[THINK]": re.compile(r"\[/THINK\]"),
    "<seed:think>": re.compile("</seed:think>"),
}


@dataclass(frozen=True)
class Completion:
    """What the policy wrote. It is truncated if it reached the token limit without ending its turn."""

    text: str
    truncated: bool
    token_ids: tuple[int, ...] = ()
    #: In a task with turns. `text` is then the transcript if the task has an environment, and else the last turn.
    episode: Episode | None = None

    def asked(self, example: Example) -> Example:
        """The example that the policy was shown."""
        return example.with_opening(self.episode.opening) if self.episode else example

    def for_judge(self, example: Example) -> tuple[str, str]:
        """The prompt and the text that a judge rates."""
        return (self.episode.opening, self.episode.transcript) if self.episode else (example.prompt, self.answer)

    @property
    def reply(self) -> str:
        """The text after any thinking, indentation and all. Thinking that never ends leaves none."""
        for opening, closing in _THINKING.items():
            if self.text.lstrip().startswith(opening):
                return "".join(closing.split(self.text, maxsplit=1)[1:])
        return self.text

    @property
    def answer(self) -> str:
        """The reply without surrounding space."""
        return self.reply.strip()


@dataclass(frozen=True)
class Group:
    """The completions of one prompt, which are scored together."""

    example: Example
    completions: list[Completion]

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""

        def completion(row: dict[str, Any]) -> Completion:
            episode = Episode.from_record(row["episode"]) if row.get("episode") else None
            return Completion(row["text"], row["truncated"], tuple(row["token_ids"]), episode)

        return cls(Example(**record["example"]), list(map(completion, record["completions"])))


@dataclass(frozen=True)
class GroupScore:
    """A group's scores. Each array has one entry per completion."""

    #: What training rewards. NaN marks a row without a verdict, which counts nowhere.
    channels: dict[str, Floats]
    #: What was measured, before caps and floors. NaN where a row has no such value.
    values: dict[str, Floats]
    #: `PASS`, or the reason for failing.
    gates: list[str]
    #: Metrics of the group as a whole. None where it has too few completions to give one.
    metrics: dict[str, float | None]
    #: Every reason for which the task can fail a completion.
    reasons: tuple[str, ...] = ()
    #: The channels in which NaN means only that the channel does not apply to the row.
    partial: frozenset[str] = frozenset()
    #: What a frozen model made of each completion, in a task that has one.
    responses: list[str] | None = None
    #: What the user's reward functions passed to `log_metric` while they scored this group's batch.
    logged: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Request:
    """One completion to sample."""

    prompt_ids: tuple[int, ...]
    seed: int
    #: The `Sample.past` of the episode's last turn, whose tokens `prompt_ids` must begin with.
    past: object = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Sampling:
    """How to sample: at `temperature`, among the tokens that `top_k` and `top_p` keep, until a stop id or the limit."""

    max_tokens: int
    temperature: float
    stop_ids: frozenset[int]
    top_p: float = 1.0
    top_k: int = 0
    #: Whether more turns will follow under the same weights, so that the engine stays ready until its `rest`.
    continues: bool = False


@dataclass(frozen=True)
class WeightsVersion:
    """The weights after `version` steps: saved in a folder, or the trainer's own if that is None."""

    version: int
    weights: Path | None = None


@dataclass(frozen=True)
class Sample:
    """The answer to request number `index`. Log-probabilities are those of the distribution that was sampled from."""

    index: int
    token_ids: list[int]
    logprobs: list[float]
    truncated: bool
    #: The steps that the weights which made it had been trained for.
    version: int = 0
    #: If the sampling `continues`, whatever the engine keeps to spare reading these tokens again.
    past: object = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Trajectory:
    """One rollout as tokens. Each tuple of log-probabilities has one entry for each of the policy's own tokens."""

    token_ids: tuple[int, ...]
    #: Which tokens the policy wrote. Only these are in the loss, and they need not be consecutive.
    loss_mask: tuple[bool, ...]
    #: As the sampler gave them. None for a demonstration, which was not sampled.
    logprobs: tuple[float, ...] | None
    #: The steps that the weights which made it had been trained for.
    version: int
    truncated: bool = False
    #: Under the KL reference, in an arm that has one.
    reference_logprobs: tuple[float, ...] | None = None
    #: Under the learner's weights before the batch's first update, if the batch serves several.
    old_logprobs: tuple[float, ...] | None = None
    #: How many tokens `top_k` and `top_p` kept at each place under those weights.
    support_sizes: tuple[int, ...] | None = None
    #: The entropy and the self-certainty at each place under those weights, if a function of the user's names them.
    entropy: tuple[float, ...] | None = None
    certainty: tuple[float, ...] | None = None
    #: Whether `train.add_trajectories` put it into its group. `logprobs` are then those of whatever wrote it.
    added: bool = False

    @classmethod
    def of_turn(cls, prompt_ids: Sequence[int], sample: Sample) -> "Trajectory":
        """A prompt followed by one completion."""
        mask = (False,) * len(prompt_ids) + (True,) * len(sample.token_ids)
        return cls((*prompt_ids, *sample.token_ids), mask, tuple(sample.logprobs), sample.version, sample.truncated)

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the policy's first."""
        return self.loss_mask.index(True)

    @property
    def policy_tokens(self) -> int:
        """The number of tokens that the policy wrote."""
        return sum(self.loss_mask)


@dataclass(frozen=True)
class RolloutGroup:
    """The rollouts of one prompt: as text for the scorer, and as tokens for the learner."""

    group: Group
    trajectories: list[Trajectory]

    @property
    def sampled(self) -> int:
        """How many of them the policy has just written. Any that were added follow those."""
        return sum(not row.added for row in self.trajectories)


@dataclass(frozen=True)
class ScoredGroup:
    """A group in a batch."""

    rollouts: RolloutGroup
    score: GroupScore
    #: One for each rollout. NaN marks a rollout without a verdict, which counts nowhere.
    advantages: Floats
    #: Whether it was left out of the update for being tied.
    dropped: bool = False
    #: Whether its prompt is to be retired.
    solved: bool = False
    #: If the advantage has a value for each of the policy's tokens. `advantages` are then their means.
    token_advantages: list[Floats] | None = None


@dataclass(frozen=True)
class Batch:
    """Every group that was sampled for `step`, the dropped ones included, in so many rounds of sampling."""

    step: int
    groups: tuple[ScoredGroup, ...] = ()
    rounds: int = 0

    @property
    def kept(self) -> list[ScoredGroup]:
        """The groups to learn from."""
        return [group for group in self.groups if not group.dropped]

    def is_full(self, train: TrainConfig) -> bool:
        """Whether it has all its groups, or has had its last refill."""
        return len(self.kept) == train.prompts_per_step or self.rounds > train.max_refills

    @property
    def solved(self) -> frozenset[str]:
        """The ids of the prompts to retire."""
        return frozenset(group.rollouts.group.example.id for group in self.groups if group.solved)


def optional(value: float) -> float | None:
    """A number as it is stored: None in place of NaN or infinity."""
    return float(value) if np.isfinite(value) else None


def mean_of(values: "Floats | list[float | None]") -> float | None:
    """The mean of the values that there are, or None if there are none."""
    array = np.array(values, dtype=np.float64)
    present = array[~np.isnan(array)]
    return float(present.mean()) if present.size else None
