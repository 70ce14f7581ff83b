"""The size and checksum of each stored file, kept in a hidden seal beside the file or its folder.

What commit 9ec5183 stored has no seal. It is checked by its content once, and sealed if it passes.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from grpoflow.errors import UserError
from grpoflow.store.formats import Damaged, read_record, write_record
from grpoflow.system.files import remove, share, staged
from grpoflow.system.hashing import digest, file_digest, folder_files

#: A model card is the user's to edit, so only its loss is damage.
_EDITABLE = "README.md"
#: A journal only grows.
_APPENDED = ".jsonl"
_LEAST_LINKED_BYTES = 2**20


class Check(IntEnum):
    """How closely files are examined."""

    #: Reads no stored file and writes nothing, as a dry run must.
    SIZES = 1
    #: Also hashes the files whose time has changed since they were last found sound. It still writes nothing.
    PLANNING = 2
    #: The same, and notes in the seal what it has found.
    CHANGED = 3
    #: Hashes every file, for a job that is about to use them.
    BYTES = 4


class Entry(NamedTuple):
    """One file of a seal."""

    size: int
    #: Its time when it was last found sound.
    mtime_ns: int
    sha256: str
    #: Whether it has failed a check since, so that its time proves nothing.
    suspect: bool = False


@dataclass(frozen=True)
class Stored:
    """A file or folder with its seal."""

    path: Path
    #: For a small record that cannot be made again: its seal holds a copy.
    copied: bool = False
    #: What the seal is named after and lies beside, if not `path`.
    sealed_as: Path | None = None
    #: Whether content that has no seal is sound. Unset: if its JSON files parse.
    is_sound: Callable[[], bool] | None = None

    @property
    def seal(self) -> Path:
        """The file that holds the sizes and checksums."""
        place = self.sealed_as or self.path
        return place.with_name(f".{place.name.replace('.', '_')}.seal")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Like `staged`, and then seals what was written."""
        with staged(self.path) as draft:
            yield draft
            remove(self.seal)
        self.record()

    def write_record(self, record: dict[str, Any], indent: int | None = None) -> None:
        """Write a JSON record, and seal it."""
        remove(self.seal)
        write_record(self.path, record, indent)
        self.record()

    def discard(self) -> None:
        """Delete the content and its seal."""
        remove(self.path)
        remove(self.seal)

    def record(self, digests: Mapping[str, str] | None = None) -> None:
        """Seal the files as they are. `digests` has the hashes that are known already, by relative name."""
        known, entries = self.entries(), {}
        for name, path in self._files().items():
            stat, old = path.stat(), known.get(name)
            same = old.sha256 if old and old[:2] == (stat.st_size, stat.st_mtime_ns) else None
            entries[name] = Entry(
                stat.st_size, stat.st_mtime_ns, (digests or {}).get(name) or same or file_digest(path)
            )
        if entries != known:
            self._write_seal(entries, self.path.read_text(encoding="utf-8") if self.copied else None)

    def link_to_equals(self, first_with: Callable[[str, Path], Path]) -> None:
        """Make each large file a hard link to the first one with its hash, which `first_with` keeps track of."""
        entries = self.entries()
        for name, entry in entries.items():
            path = self.path / name
            first = first_with(entry.sha256, path) if entry.size >= _LEAST_LINKED_BYTES else path
            if first != path and first.is_file() and file_digest(first) == entry.sha256:
                with staged(path) as draft:
                    share(first, draft)
        self.record({name: entry.sha256 for name, entry in entries.items()})

    def entries(self) -> dict[str, Entry]:
        """What the seal says of each file, by relative name. A single file's name is empty."""
        return {name: Entry(*entry) for name, entry in self._read_seal().get("files", {}).items()}

    def digest(self) -> str | None:
        """The `folder_digest` that the content had when it was sealed."""
        entries = self.entries()
        return digest({name: entry.sha256 for name, entry in entries.items()}) if entries else None

    def damage(self, check: Check) -> list[Path]:
        """The files that are missing, or are not as they were stored."""
        entries = self.entries()
        if not entries:
            return self._unsealed_damage(check)
        now = {name: self._examined(name, entry, check) for name, entry in entries.items()}
        renewed = {name: now[name] or entry._replace(suspect=True) for name, entry in entries.items()}
        if check >= Check.CHANGED and renewed != entries:
            with suppress(OSError, UserError):
                self._write_seal(renewed, self._read_seal().get("copy"))
        return [self.path / name for name, entry in now.items() if entry is None]

    def require(self, check: Check) -> Path:
        """The path, once it has passed the check."""
        if found := self.damage(check):
            raise Damaged(found[0])
        return self.path

    def restore(self, *copies: Path) -> bool:
        """Mend what is damaged, from the seal's own copy or from folders with the same files. True if all is sound."""
        damaged, text = self.damage(Check.CHANGED), self._read_seal().get("copy")
        for name, entry in self.entries().items() if damaged else ():
            same = (copy / name for copy in copies if (copy / name).is_file())
            if self.path / name not in damaged:
                continue
            source = next((path for path in same if file_digest(path) == entry.sha256), None)
            if source or text:
                with staged(self.path / name) as draft:
                    if source:
                        shutil.copyfile(source, draft)
                    else:
                        draft.write_text(str(text), encoding="utf-8")
                    os.utime(draft, ns=(entry.mtime_ns, entry.mtime_ns))  # no newer than before, so nothing reruns
        return not damaged or not self.damage(Check.BYTES)

    def _examined(self, name: str, entry: Entry, check: Check) -> Entry | None:
        """The entry with the file's present time, or None if the file is damaged."""
        try:
            stat = (self.path / name).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if (name == _EDITABLE and stat.st_size) or (name.endswith(_APPENDED) and stat.st_size > entry.size):
            return entry
        if stat.st_size != entry.size:
            return None
        if check is Check.SIZES or (check < Check.BYTES and stat.st_mtime_ns == entry.mtime_ns and not entry.suspect):
            return entry
        sound = file_digest(self.path / name) == entry.sha256
        return Entry(entry.size, stat.st_mtime_ns, entry.sha256) if sound else None

    def _unsealed_damage(self, check: Check) -> list[Path]:
        files = list(self._files().values())
        found = [path for path in files if not path.stat().st_size] if files else [self.path]
        if found or check is Check.SIZES:
            return found
        found = [path for path in files if path.suffix == ".json" and not _parses(path)]
        if not found and self.is_sound and not self.is_sound():
            found = [self.path]
        if not found and check >= Check.CHANGED:
            with suppress(OSError, UserError):
                self.record()
        return found

    def _files(self) -> dict[str, Path]:
        return {"": self.path} if self.path.is_file() else folder_files(self.path)

    def _read_seal(self) -> dict[str, Any]:
        """A damaged seal counts as none, so that sound content is never thrown away for its sake."""
        try:
            seal = read_record(self.seal)
        except Damaged:
            return {}
        return seal if seal.pop("checksum", None) == digest(seal) else {}

    def _write_seal(self, entries: Mapping[str, Entry], copy: str | None) -> None:
        seal = {"files": dict(entries), "copy": copy}
        write_record(self.seal, {**seal, "checksum": digest(seal)})


def _parses(path: Path) -> bool:
    with suppress(ValueError):
        json.loads(path.read_bytes())
        return True
    return False


def ledger_loss(folder: Path) -> Damaged | None:
    """The error for a ledger that has lost lines since it was last sealed, which nothing can rebuild."""
    ledger = Stored(folder)
    if not ledger.entries() or not (damage := ledger.damage(Check.SIZES)):
        return None
    cost = "the calls that it recorded are missing from the study's spend and budget"
    return Damaged(damage[0], f"{cost}. Restore it from a backup, or delete {ledger.seal} to go on without them")


def seal_ledger(folder: Path) -> None:
    """Note how long each of the ledger's files is, unless that would hide a loss."""
    if folder.is_dir() and not ledger_loss(folder):
        Stored(folder).record()


def stored_dataset(folder: Path) -> Stored:
    """A folder that `datasets` saved."""

    def loads() -> bool:
        from datasets import load_from_disk

        with suppress(OSError, ValueError, KeyError, IndexError):
            load_from_disk(folder)
            return True
        return False

    return Stored(folder, is_sound=loads)
