"""A stage's result: a folder that is named by its key, and holds its spec and its files' checksums."""

import functools
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from grpoflow.core.records import Example
from grpoflow.store.formats import Damaged, read_record, write_record
from grpoflow.store.seals import Check, Stored, stored_dataset
from grpoflow.store.spec import Spec
from grpoflow.system.files import remove
from grpoflow.system.hashing import digest
from grpoflow.system.reads import Reads

_READS = "opened.json"


class State(Enum):
    """All that decides whether a stage runs: it does unless its artifact is whole."""

    ABSENT, PARTIAL, WHOLE, DAMAGED = auto(), auto(), auto(), auto()


@dataclass(frozen=True)
class Artifact:
    """`path` is the record that a job writes last, and that so marks the artifact as made."""

    spec: Spec
    path: Path

    @property
    def folder(self) -> Path:
        """The folder that holds it."""
        return self.path.parent

    @property
    def stored(self) -> Stored:
        """The record with its seal."""
        return Stored(self.path)

    def damage(self, check: Check) -> list[Path]:
        """The files that are missing, or are not as they were stored."""
        return self.stored.damage(check)

    def state(self, check: Check) -> State:
        """How far it is made."""
        if self.path.exists() or self.stored.seal.exists():
            return State.DAMAGED if self.damage(check) else State.WHOLE
        return State.PARTIAL if self.folder.exists() else State.ABSENT

    def write(self, record: dict[str, Any], indent: int | None = None) -> None:
        """Store the spec and the record."""
        self.spec.write(self.folder)
        self.stored.write_record(record, indent)

    def read(self) -> dict[str, Any]:
        """The record, once it has passed its check."""
        return read_record(self.stored.require(Check.CHANGED))

    def reads(self) -> Reads:
        """What the user's code read in making it, apart from the files that its spec covers."""
        with suppress(Damaged):
            return dict(read_record(self.folder / _READS)["files"])
        return {}

    def note_reads(self, reads: Reads) -> None:
        """Store those."""
        if reads:
            write_record(self.folder / _READS, {"files": reads})
        else:
            remove(self.folder / _READS)


class Prepared(Artifact):
    """A task's splits as Arrow, and the record of what they hold."""

    @property
    def stored(self) -> Stored:
        return Stored(self.path, copied=True)

    @property
    def arrow(self) -> Stored:
        """The folder that `datasets.load_from_disk` opens."""
        return stored_dataset(self.folder / "arrow")

    def damage(self, check: Check) -> list[Path]:
        return self.stored.damage(check) or self.arrow.damage(check)

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """The splits' sizes, their digests, and the rows that were dropped."""
        return read_record(self.path)

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """A hash of each split's rows. A record of the first release has none, so its splits are read."""
        return self.record.get("digests") or {
            split: digest(contents(self.examples(split))) for split in self.record["counts"]
        }

    def examples(self, split: str) -> list[Example]:
        """A split in order of id, so that the order of a file's rows changes nothing."""
        import pyarrow.ipc

        rows: list[tuple[str, ...]] = []
        for path in sorted(self.arrow.require(Check.SIZES).glob(f"{split}/*.arrow")):
            with pyarrow.ipc.open_stream(path) as reader:
                table = reader.read_all().to_pydict()
            rows += zip(*(table[name] for name in ("id", "prompt", "messages", "reference")), strict=True)
        return [Example(*row) for row in sorted(rows)]


def contents(examples: Iterable[Example]) -> list[str]:
    """What a split's digest covers."""
    return sorted(
        digest(each.prompt, each.messages, each.reference) if each.messages or each.reference else each.prompt
        for each in examples
    )
