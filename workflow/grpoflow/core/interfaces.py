"""The interfaces that carry all variation. Nothing else branches on a task's, engine's or adapter's kind."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from grpoflow.core.records import Group, GroupScore, Policy, Request, Sample, Sampling

if TYPE_CHECKING:
    from torch.nn import Module


class Task(Protocol):
    """Scores whole groups, for training, evaluation and `grpoflow score` alike."""

    def score(self, groups: Sequence[Group], step: int | None) -> list[GroupScore]:
        """Score several groups at once, so that their judge calls overlap. `step` is for the ledger."""


class Engine(Protocol):
    """Samples completions."""

    def generate(self, requests: Sequence[Request], policy: Policy, sampling: Sampling) -> Iterator[Sample]:
        """Yield each completion as it finishes. Its randomness comes from its request's seed alone."""

    def close(self) -> None:
        """End any process that the engine started."""


class Adapter(Protocol):
    """The trainable part of a model."""

    #: Whether the trained part can be folded into the base weights without changing the policy.
    mergeable: bool

    def build(self, base: "Module") -> "Module":
        """Make `base` trainable, starting as the identity."""

    def save(self, model: "Module", folder: Path) -> None:
        """Write the trainable part."""

    def load(self, model: "Module", folder: Path) -> None:
        """Read what `save` wrote into a model that `build` made."""

    def save_merged(self, model: "Module", folder: Path) -> None:
        """Write a mergeable policy as an ordinary transformers model, leaving `model` as it is."""

    def is_identity(self, folder: Path) -> bool:
        """Whether what `save` wrote leaves the base model unchanged."""
