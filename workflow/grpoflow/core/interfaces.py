"""The interfaces that carry all variation. Nothing else branches on a task's, engine's or adapter's kind."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from grpoflow.core.records import (
    Batch,
    Completion,
    Example,
    Group,
    GroupScore,
    Request,
    RolloutGroup,
    Sample,
    Sampling,
    WeightsVersion,
)

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


class Task(Protocol):
    """Scores whole groups, for training, evaluation and `grpoflow score` alike."""

    def prefetch(self, example: Example, completion: Completion, step: int | None) -> None:
        """Start any slow work, such as a judge call, on a completion that `score` will be given."""

    def score(self, groups: Sequence[Group], step: int | None) -> list[GroupScore]:
        """Score several groups at once, so that their judge calls overlap. `step` is for the ledger."""


class GroupScorer(Protocol):
    """Scores a training step's rollouts."""

    def score(self, groups: Sequence[RolloutGroup], step: int) -> list[GroupScore]:
        """Each group's channels and gates."""


class BatchSelector(Protocol):
    """Estimates advantages, and decides which groups are learned from."""

    def extend(self, batch: Batch, groups: Sequence[RolloutGroup]) -> list[RolloutGroup]:
        """The groups with any trajectories that the method adds to them."""

    def select(self, batch: Batch, groups: Sequence[RolloutGroup], scores: Sequence[GroupScore]) -> Batch:
        """`batch` with these groups added."""


class StepRecorder(Protocol):
    """Stores each step, saves checkpoints and decides when a run stops."""

    def record(self, step: int, batch: Batch, update: Mapping[str, float | None]) -> None:
        """Store a step with the learner's metrics."""

    def save(self) -> None:
        """Write a checkpoint of the last recorded step."""

    def steps_done(self) -> int:
        """The last step that has been recorded."""


class Engine(Protocol):
    """Samples completions."""

    def generate(self, requests: Sequence[Request], policy: WeightsVersion, sampling: Sampling) -> Iterator[Sample]:
        """Yield each completion as it finishes. Its randomness comes from its request's seed alone."""

    def rest(self) -> None:
        """Free what was held for a `Sampling` that continues."""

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

    def merged_weights(self, model: "Module") -> Iterator[tuple[str, "Tensor"]]:
        """The policy's parameters one by one, under the base model's names."""

    def is_identity(self, folder: Path) -> bool:
        """Whether what `save` wrote is known to leave the base model unchanged."""


class ServableLora(Servable, Protocol):
    """An adapter that vLLM can load beside its base."""

    def copy_for_vllm(self, folder: Path, target: Path, amplified: bool) -> None:
        """Copy what `save` wrote in PEFT's format. If `amplified`, the update is so large that no rounding hides it."""
