"""What the stages pass to one another."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

#: The `gate` of a completion that passed every gate.
PASS = "pass"


class Diverged(Exception):
    """The policy's numbers are no longer finite."""


@dataclass(frozen=True, slots=True)
class Example:
    """One prompt. Its id is a hash of its normalised text."""

    id: str
    prompt: str
    #: The row's chat as JSON, or nothing if its prompt is plain text.
    messages: str = ""
    #: As JSON, what the task checks a completion against, if anything.
    reference: str = ""


@dataclass(frozen=True)
class Completion:
    """What the policy wrote. It is truncated if it reached the token limit without ending its turn."""

    text: str
    truncated: bool
    token_ids: tuple[int, ...] = ()

    @property
    def reply(self) -> str:
        """The text after any thinking, indentation and all. Thinking that never ends leaves none."""
        return self.text.partition("</think>")[2] if self.text.lstrip().startswith("<think>") else self.text

    @property
    def answer(self) -> str:
        """The reply without surrounding space."""
        return self.reply.strip()


@dataclass(frozen=True)
class Group:
    """The completions of one prompt, which are scored together."""

    example: Example
    completions: list[Completion]


@dataclass(frozen=True)
class GroupScore:
    """A task's opinion of a group. Each array has one entry per completion."""

    #: What training rewards. NaN marks a row without a verdict, which counts nowhere.
    channels: dict[str, Floats]
    #: What was measured, before caps and floors. NaN where a row has no such value.
    values: dict[str, Floats]
    #: `PASS`, or the reason for failing.
    gates: list[str]
    #: Figures of the group as a whole. None where it has too few completions to give one.
    metrics: dict[str, float | None]
    #: Every reason for which the task can fail a completion.
    reasons: tuple[str, ...] = ()
    #: The channels in which NaN means only that the channel does not apply to the row.
    partial: frozenset[str] = frozenset()
    #: What a frozen model made of each completion, in a task that has one.
    responses: list[str] | None = None


@dataclass(frozen=True)
class Request:
    """One completion to sample."""

    prompt_ids: tuple[int, ...]
    seed: int


@dataclass(frozen=True)
class Sampling:
    """How to sample: from the whole distribution at `temperature`, until a stop id or `max_tokens`."""

    max_tokens: int
    temperature: float
    stop_ids: frozenset[int]


@dataclass(frozen=True)
class Policy:
    """The weights after `version` steps: saved in a folder, or the trainer's own if that is None."""

    version: int
    weights: Path | None = None


@dataclass(frozen=True)
class Sample:
    """The answer to request number `index`. Log-probabilities are taken after temperature."""

    index: int
    token_ids: list[int]
    logprobs: list[float]
    truncated: bool
    #: The steps that the weights which made it had been trained for.
    version: int = 0


def optional(value: float) -> float | None:
    """A number as it is stored: None in place of NaN or infinity."""
    return float(value) if np.isfinite(value) else None


def mean_of(values: "Floats | list[float | None]") -> float | None:
    """The mean of the values that there are, or None if there are none."""
    array = np.array(values, dtype=np.float64)
    present = array[~np.isnan(array)]
    return float(present.mean()) if present.size else None
