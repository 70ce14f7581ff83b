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

    name: str

    def generate(self, requests: Sequence[Request], policy: Policy, sampling: Sampling) -> Iterator[Sample]:
        """Yield each completion as it finishes. Its randomness comes from its request's seed alone."""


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
