"""Makes what the user's code has read part of a result's identity, as if the study had declared it.

That is known only once the code has run. So a result lists its reads, and if one has changed since, the wanted result
is the one whose spec has that read's present hash as well. Going back to an earlier file finds the earlier result.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from grpoflow.store.artifact import Artifact
from grpoflow.store.formats import Damaged, read_record, write_record
from grpoflow.store.spec import Spec
from grpoflow.system.files import remove
from grpoflow.system.locks import lease
from grpoflow.system.reads import Reads, changed_error, present_digest

A = TypeVar("A", bound=Artifact)

#: The entry of a spec's content that holds such hashes.
READS = "reads"


class Readings:
    """Gives each read one hash for a whole command. The file `path` passes them from the controller to its jobs."""

    def __init__(self, path: Path, is_frozen: bool) -> None:
        self._path, self._is_frozen = path, is_frozen
        #: The results that a lookup has passed over. Later lookups need their lists of reads.
        self.superseded: set[Path] = set()

    @functools.cached_property
    def _digests(self) -> Reads:
        return self._kept() if self._is_frozen else {}

    def _kept(self) -> Reads:
        with suppress(Damaged):
            return dict(read_record(self._path)[READS])
        return {}

    def digest(self, name: str) -> str | None:
        """The hash that a read had when this command first met it."""
        if name not in self._digests:
            self._digests[name] = present_digest(name)
        return self._digests[name]

    def changed(self, artifact: Artifact) -> Reads:
        """The present hash of each of a result's reads that has changed."""
        return {name: self.digest(name) for name, was in artifact.reads().items() if was != self.digest(name)}

    def current(self, spec: Spec, find: Callable[[Spec], A], changed: Callable[[A], Mapping[str, object]]) -> A:
        """The result of `spec`, or the one that takes its place because what that read has `changed`."""
        known = spec.content.get(READS, {})
        found = find(spec)
        if not (more := {name: value for name, value in changed(found).items() if name not in known}):
            return found
        self.superseded.add(found.folder)
        return self.current(replace(spec, content=spec.content | {READS: known | more}), find, changed)

    def freeze(self) -> None:
        """Begin a command with the hashes that its controller has planned by."""
        if self._digests:
            write_record(self._path, {READS: self._digests})
        else:
            remove(self._path)

    def keep(self, reads: Reads) -> None:
        """Tell the command's later jobs what this one has read, and refuse it if an earlier one read otherwise."""
        if reads and self._is_frozen:
            with lease(self._path):
                kept = self._kept()
                if differing := [name for name, value in reads.items() if kept.get(name, value) != value]:
                    raise changed_error(differing[0])
                if reads.keys() - kept.keys():
                    write_record(self._path, {READS: kept | reads})
