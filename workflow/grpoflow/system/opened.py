"""Notices the files that a user's code opens, since a file that is in no key can change a result unseen."""

import functools
import logging
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from grpoflow.errors import UserError
from grpoflow.system.hashing import file_digest
from grpoflow.system.imports import absolute, is_library, user_files
from grpoflow.system.workspace import Workspace

log = logging.getLogger(__name__)

_SYSTEM_FOLDERS = ("/dev/", "/etc/", "/proc/", "/run/", "/sys/", "/usr/lib/", "/usr/share/zoneinfo/")
_MOST_WARNINGS = 20

#: A file, whether it was opened for writing, and the user's file whose code opened it.
Opening = tuple[str, bool, str]


class _Watch:
    def __init__(self, declared: Mapping[str, str], code: Collection[str], noticed: Callable[[str], None]) -> None:
        self._declared = {os.path.realpath(path): value for path, value in declared.items()}
        self._passed = set(map(os.path.realpath, code))
        self._unchanged: set[tuple[str, int, int]] = set()
        self._noticed, self._warnings = noticed, 0
        self.failure: UserError | None = None

    def opened(self, name: str, writes: bool, opener: str) -> None:
        path = os.path.realpath(name)
        if path in self._declared:
            self.check_unchanged(path)
        elif path not in self._passed:
            self._passed.add(path)  # a file that the code first writes is its own log or cache
            ours = not (is_library(path) or path.startswith(_SYSTEM_FOLDERS) or "/.cache/" in path)
            if ours and not writes and Path(path).is_file() and self._warnings < _MOST_WARNINGS:
                self._warnings += 1
                shown = os.path.relpath(path)
                advice = f"so editing it would rerun nothing; add it to the study as files: [{shown}]"
                log.warning("warning: %s opens %s, which is not declared, %s", os.path.relpath(opener), shown, advice)
                self._noticed(shown)

    def check_unchanged(self, path: str) -> None:
        stat = Path(path).stat() if Path(path).exists() else None
        state = (path, stat.st_size, stat.st_mtime_ns) if stat else None
        if state in self._unchanged:
            return
        if state and file_digest(Path(path)) == self._declared[path]:
            self._unchanged.add(state)
        else:
            cause = "the file changed after the study started; run the command again"
            self.failure = UserError(f"{os.path.relpath(path)}: {cause}")
            raise self.failure


class _Recording(_Watch):
    def __init__(self) -> None:
        super().__init__({}, (), lambda _: None)
        self.events: list[Opening] = []

    def opened(self, name: str, writes: bool, opener: str) -> None:
        self.events.append((os.path.realpath(name), writes, opener))


_hook = threading.local()


def record_openings() -> list[Opening]:
    """In a process that runs user code for a job: the list to which each opened file is added from now on."""
    _install_hook()
    _watches().append(recording := _Recording())
    return recording.events


def replay_openings(events: Collection[Opening], workspace: Workspace) -> None:
    """Treat the files that such a process opened as if the code had run in this one."""
    for watch in workspace.watches[-1:]:
        for event in events:
            watch.opened(*event)


def _watches() -> list[_Watch]:
    return Workspace.current.watches


@contextmanager
def watching_files(
    declared: Mapping[str, str], code: Collection[str], noticed: Callable[[str], None] = lambda _: None
) -> Iterator[None]:
    """Warn of each file that user code reads, apart from `code` and the `declared` ones, which are given with hashes.

    `noticed` is called with each such file.
    """
    if code:
        _install_hook()
    watch = _Watch(declared, code, noticed)
    for path in declared:  # now as well, since a library that opens a file from C is not seen
        watch.check_unchanged(os.path.realpath(path))
    watches = _watches()
    watches.append(watch)
    try:
        yield
        refuse_changed_files()
    finally:
        watches.remove(watch)


def refuse_changed_files() -> None:
    """Raise the error about a declared file that has changed again, in case the user's code caught it."""
    if _watches() and (failure := _watches()[-1].failure):
        raise failure


@functools.cache
def _install_hook() -> None:
    """Python cannot remove an audit hook, so there is one for the process."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "sqlite3.connect") or not (watches := _watches()) or getattr(_hook, "busy", False):
        return
    _hook.busy = True  # the watch opens files itself
    try:
        if isinstance(arguments[0], str | bytes | os.PathLike) and (opener := _user_caller(sys._getframe(1))):
            writes = event == "open" and bool(arguments[2] & (os.O_WRONLY | os.O_CREAT))
            name = os.fsdecode(arguments[0])
            watches[-1].opened(_source_of(name), writes, absolute(opener))
    finally:
        _hook.busy = False


def _source_of(name: str) -> str:
    """A module's source file, given its cached bytecode. Any other name is returned as it is."""
    path = Path(name)
    return (
        str(path.parent.with_name(f"{path.name.partition('.')[0]}.py")) if path.parent.name == "__pycache__" else name
    )


def _user_caller(frame: FrameType | None) -> str | None:
    """The innermost file of the user's on the stack."""
    while frame and frame.f_code.co_filename not in user_files:
        frame = frame.f_back
    return frame.f_code.co_filename if frame else None
