"""The interfaces that carry all variation. Nothing else branches on a task's, engine's or adapter's kind."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from grpoflow.core.records import Completion, Example, Group, GroupScore, Policy, Request, Sample, Sampling

if TYPE_CHECKING:
    from torch.nn import Module


class Task(Protocol):
    """Scores whole groups, for training, evaluation and `grpoflow score` alike."""

    def expect(self, example: Example, completion: Completion, step: int | None) -> None:
        """Hear of a completion that will be scored, and start on anything slow while the rest are sampled."""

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

    #: Whether the policy is the base architecture with other weights, or with a PEFT LoRA, on every token.
    mergeable: bool

    def build(self, base: "Module") -> "Module":
        """Make `base` trainable, starting as the identity."""

    def save(self, model: "Module", folder: Path) -> None:
        """Write the trainable part."""

    def load(self, model: "Module", folder: Path) -> None:
        """Read what `save` wrote into a model that `build` made."""

    def update_norms(self, model: "Module") -> dict[str, float] | None:
        """The norm of what training has added to each module, or None if that is how far its weights moved."""


class Servable(Adapter, Protocol):
    """An adapter that vLLM can serve."""

    def save_merged(self, model: "Module", folder: Path) -> None:
        """Write the policy as an ordinary transformers model, leaving `model` as it is."""

    def is_identity(self, folder: Path) -> bool:
        """Whether what `save` wrote is known to leave the base model unchanged."""
