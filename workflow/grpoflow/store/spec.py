"""A stage's spec: its resolved settings and the digests of what it reads. The spec's hash is the stage's key."""

import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from grpoflow.config.block import Block
from grpoflow.config.stages import BY_CONTENT, EVERY_STAGE, Affects, Before
from grpoflow.store.formats import Damaged, read_record, write_record
from grpoflow.system.hashing import digest

SPEC = "spec.json"
#: Raise a stage's version when it computes something else from the same spec. Its stored results are then made again.
VERSIONS = {"prepare": 1, "train": 1, "sample": 1, "score": 1, "anchor": 1, "database": 2}


@dataclass(frozen=True)
class Spec:
    """Two specs are equal exactly when their results are interchangeable."""

    stage: str
    version: int
    #: By dotted name. Unset and idle settings are left out.
    settings: dict[str, Any]
    #: A digest of each thing that the stage reads, or None while the job that makes it has yet to run.
    content: dict[str, Any]
    #: What explains a spec without being part of its key, such as the names of its files.
    notes: dict[str, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, stage: str, settings: dict[str, Any], content: dict[str, Any], **notes: Any) -> Self:
        """A spec for today's version of a stage."""
        given = {name: value for name, value in settings.items() if value is not None}
        return cls(stage, VERSIONS[stage], given, content, notes)

    @functools.cached_property
    def key(self) -> str:
        """The name of the folder that holds the result."""
        return digest(self.stage, self.version, self.settings, self.content)

    def changed(self, settings: dict[str, Any]) -> Self:
        """This spec with other values for some settings. None takes a setting out."""
        return replace(self, settings={k: v for k, v in (self.settings | settings).items() if v is not None})

    def noting(self, **notes: Any) -> Self:
        """This spec with further notes."""
        return replace(self, notes=self.notes | notes)

    def write(self, folder: Path) -> None:
        """Put `spec.json` into a result's folder."""
        identity = {"stage": self.stage, "version": self.version, "settings": self.settings, "content": self.content}
        write_record(folder / SPEC, {"key": self.key, **identity, "notes": self.notes}, indent=1)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """What `write` wrote, or None if that is missing or damaged. The folder's name still identifies the result."""
        try:
            record = read_record(folder / SPEC)
            key, spec = record.pop("key"), cls(**record)
        except (Damaged, KeyError, TypeError):
            return None
        return spec if spec.key == key else None


@functools.cache
def declaration(block: type[Block], name: str) -> tuple[Affects | None, Before | None]:
    """What a setting declares beside its default, in this class or in the one that it overrides."""
    classes = (each for each in block.__mro__ if issubclass(each, Block))
    fields = (each.model_fields[name] for each in classes if name in each.model_fields)
    marks = [mark for each in fields for mark in each.metadata]
    affects = next((mark for mark in marks if isinstance(mark, Affects)), None)
    return affects, next((mark for mark in marks if isinstance(mark, Before)), None)


def declared(stage: Affects, without: Collection[str] = (), **blocks: Block) -> dict[str, Any]:
    """The settings of these blocks that affect a stage by their values, under names such as `train.steps`."""
    found: dict[str, Any] = {}
    for prefix, block in blocks.items():
        for name, value, before in _settings(stage, block, f"{prefix}." if prefix != "arm" else "", without):
            if not (before and value == before.value):
                parts = {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else None
                found |= {name: value} if parts is None else parts
    return {name: value for name, value in found.items() if name not in without}


def values_before(stage: Affects, arm: Block, without: Collection[str]) -> dict[str, Any]:
    """For each of an arm's settings that is newer than some stored results, the value that they had without it."""
    return {name: before.value for name, _, before in _settings(stage, arm, "", without) if before}


def _settings(
    stage: Affects, block: Block, prefix: str, without: Collection[str]
) -> Iterator[tuple[str, Any, Before | None]]:
    for name, value in block:
        own, before = declaration(type(block), name)
        affects = block.AFFECTS if own is None else own
        if prefix + name in without:
            continue
        if not isinstance(value, Block):
            assert affects is not None, f"{type(block).__name__}.{name} declares no stage"
            if affects & stage and BY_CONTENT not in affects:
                yield prefix + name, value, before
        elif own is None:
            yield from _settings(stage, value, f"{prefix}{name}.", without)
        elif own & stage:  # a block that is used in another role, as an engine is for a frozen model
            yield from _settings(EVERY_STAGE, value, f"{prefix}{name}.", without)
