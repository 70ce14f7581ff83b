"""Settings of each kind of trainable part."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, JsonValue, Tag, field_validator

from grpoflow.config.block import CODE_NAME, Block, default_kind, invalid
from grpoflow.config.engines import VLLM_RANKS
from grpoflow.config.stages import (
    SAMPLING,
)
from grpoflow.errors import suggest

_POSITION = re.compile(r"all|prefill|first|last|f[1-9]\d*(\+l[1-9]\d*)?|l[1-9]\d*")


def position_counts(position: str) -> tuple[int, int] | None:
    """How many of the prompt's first and last tokens a `position` stands for, or None for `all`."""
    spelled = {"prefill": f"f{2**31}", "first": "f1", "last": "l1"}.get(position, position)
    counts = {side: int(count) for side, count in re.findall(r"([fl])(\d+)", spelled)}
    return (counts.get("f", 0), counts.get("l", 0)) if counts else None


class AdapterConfig(Block):
    """What every adapter has."""

    AFFECTS = SAMPLING
    #: The default of `train.learning_rate`. `docs/adapters.md` has the measurements behind each.
    LEARNING_RATE: ClassVar[float] = 3e-4

    kind: str

    @property
    def vllm_form(self) -> Literal["lora", "whole"] | None:
        """How vLLM can serve what is saved, if it can."""
        return None

    @property
    def positions(self) -> tuple[int, int] | None:
        """How many of the prompt's first and last tokens it acts on, or None if it acts on every token."""
        return None


class PositionedConfig(AdapterConfig):
    """An adapter that can be limited to some tokens."""

    position: str = "all"
    """The tokens that the adapter acts on: `all`, `prefill` for every token of the prompt, the prompt's `first` or
    `last` token, or counts such as `f7+l7` for its first seven and last seven."""

    @field_validator("position")
    @classmethod
    def _known(cls, position: str) -> str:
        if not _POSITION.fullmatch(position):
            choices = ("all", "prefill", "first", "last", "f7+l7")
            raise invalid("", f"{position!r:.60} is not known; {suggest(position, choices)}")
        return position

    @property
    def positions(self) -> tuple[int, int] | None:
        return position_counts(self.position)


class LoraAdapterConfig(PositionedConfig):
    """A PEFT LoRA."""

    kind: Literal["lora"] = "lora"
    rank: int = Field(16, ge=1, le=1024)
    """The rank of each update."""
    alpha: int = Field(32, ge=1)
    """Updates are scaled by `alpha / rank`."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input. It applies in the update, and never in sampling."""
    target_modules: list[str] | None = Field(None, min_length=1)
    """The linear layers to adapt, such as `[q_proj, v_proj]`. Unset: all of the language model's but the output
    head. A vision or audio tower, a routed expert and a router are never adapted."""

    @field_validator("target_modules", mode="before", json_schema_input_type=list[str] | str | None)
    @classmethod
    def _in_any_order(cls, given: Any) -> Any:
        names = [given] if isinstance(given, str) else given
        return None if names == ["all-linear"] else sorted(set(map(str, names))) if isinstance(names, list) else names

    @property
    def vllm_form(self) -> Literal["lora"]:
        return "lora"

    @property
    def vllm_rank(self) -> int | None:
        """The least of vLLM's ranks that holds this adapter, if any does."""
        return next((rank for rank in VLLM_RANKS if rank >= self.rank), None)


class FullAdapterConfig(AdapterConfig):
    """Every weight is trained."""

    LEARNING_RATE = 1e-5

    kind: Literal["full"]

    @property
    def vllm_form(self) -> Literal["whole"]:
        return "whole"


class ReftAdapterConfig(PositionedConfig):
    """Low-rank edits to the output of transformer blocks."""

    LEARNING_RATE = 1e-4

    kind: Literal["loreft", "direft"]
    rank: int = Field(4, ge=1, le=1024)
    """The rank of each edit."""
    layers: list[int] | None = Field(None, min_length=1)
    """The blocks to edit, counted from 0. `all` or unset: every one."""

    @field_validator("layers", mode="before", json_schema_input_type=list[int] | Literal["all"] | None)
    @classmethod
    def _all(cls, given: Any) -> Any:
        return None if given == "all" else given


class CustomAdapterConfig(AdapterConfig):
    """An adapter of your own, with `kind: file.py:Class`."""

    kind: str = Field(pattern=CODE_NAME)
    options: dict[str, JsonValue] = {}
    """Keyword arguments for the class."""


def _variant(block: Any) -> Any:
    kind = block.get("kind") if isinstance(block, dict) else getattr(block, "kind", None)
    return {"loreft": "reft", "direft": "reft"}.get(str(kind), "file.py:Class" if ".py:" in str(kind) else kind)


AnyAdapterConfig = Annotated[
    Annotated[LoraAdapterConfig, Tag("lora")]
    | Annotated[FullAdapterConfig, Tag("full")]
    | Annotated[ReftAdapterConfig, Tag("reft")]
    | Annotated[CustomAdapterConfig, Tag("file.py:Class")],
    Discriminator(_variant),
    default_kind("lora"),
]
