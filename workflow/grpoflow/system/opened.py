"""Notices the files, folders and environment variables that a user's code reads, through hooks in the interpreter."""

import ast
import functools
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from types import FrameType
from typing import Any

from grpoflow.system.imports import absolute, user_files
from grpoflow.system.workspace import Workspace


class Access(Enum):
    """What the code did with a file, a folder or a variable."""

    READ, WRITE, LIST, VARIABLE = auto(), auto(), auto(), auto()
    #: It opened a file in a way that allows both reading and writing, as with a database.
    UPDATE = auto()
    #: It read a file that is newer than a program which it has started, and so may be that program's output.
    READ_NEW = auto()
    #: Its source names the file. That is the only sign of one that a library opens from C, as pyarrow does.
    NAME = auto()


#: With an absolute path, or a variable's name.
Opening = tuple[Access, str]

_SPAWNS = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"}
_BY_EVENT = {"sqlite3.connect": Access.UPDATE, "os.listdir": Access.LIST, "os.scandir": Access.LIST}
_BY_EVENT |= dict.fromkeys(("os.rename", "os.remove", "os.mkdir"), Access.WRITE)
#: The modules through which code reads a variable on its own behalf.
_ENVIRON_MODULES = {"os", "collections.abc", "posixpath", __name__}
#: Linux stamps files by this clock, which lags the exact one by some milliseconds.
_CLOCK_REALTIME_COARSE = 5


class _Hooks(threading.local):
    is_busy = False
    #: Where the user's code last went through all variables, as it does to copy them for a child process.
    copying_at: tuple[int, int] | None = None


_hooks = _Hooks()
_first_spawn: list[float] = []


def record_openings() -> list[Opening]:
    """In a process that runs user code for a job: the list to which each opening is added from now on."""
    events: list[Opening] = []
    install_hooks()
    Workspace.current.watches.append(lambda *event: events.append(event))
    return events


def replay_openings(events: list[Opening], workspace: Workspace) -> None:
    """Treat what such a process opened as if the code had run in this one."""
    for watch in workspace.watches[-1:]:
        for event in events:
            watch(*event)


@functools.cache
def install_hooks() -> None:
    """From now on, tell the current workspace's watch. Python cannot remove an audit hook, so there is one."""
    sys.addaudithook(_audit)
    os.environ.__class__ = _WatchedEnviron


def notice_named_files(file: str, source: str) -> None:
    """Tell of each existing file that a string in the user's source names, from there or from the working directory."""
    with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        texts = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
        names = {text for text in texts if isinstance(text, str) and "." in text and text.isprintable()}
        for path in sorted({absolute(folder / name) for name in names for folder in (Path(), Path(file).parent)}):
            if os.path.isfile(path):  # noqa: PTH113 (unlike Path.is_file, it allows a string that is too long)
                _tell(lambda: (Access.NAME, path))  # noqa: B023 (it is called at once)


def _tell(find: Callable[[], Opening | None]) -> None:
    if (watches := Workspace.current.watches) and not _hooks.is_busy:
        _hooks.is_busy = True  # the watch opens files itself
        try:
            if opening := find():
                watches[-1](*opening)
        finally:
            _hooks.is_busy = False


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" or event in _BY_EVENT or event in _SPAWNS:
        _tell(functools.partial(_opening, event, arguments, sys._getframe(0).f_back))


def _opening(event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> Opening | None:
    libraries = []
    while frame and frame.f_code.co_filename not in user_files:
        libraries.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    if not frame:
        return None
    if event in _SPAWNS:
        _first_spawn[:] = _first_spawn or [time.clock_gettime(_CLOCK_REALTIME_COARSE)]
        return None
    if not isinstance(name := arguments[event == "os.rename"], str | bytes | os.PathLike):
        return None
    path, access = absolute(_source_of(os.fsdecode(name))), _BY_EVENT.get(event) or _access_of(arguments[2])
    if any(library.startswith("importlib") for library in libraries) and access is not Access.READ:
        return None  # Python is looking for a module, or caching one's bytecode
    with suppress(OSError, ValueError):
        if access is Access.READ and _first_spawn and Path(path).stat().st_mtime >= _first_spawn[0]:
            return Access.READ_NEW, path
    return access, path


def _access_of(flags: int) -> Access:
    if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        return Access.WRITE
    return Access.UPDATE if flags & os.O_RDWR else Access.READ


def _source_of(name: str) -> str:
    """A module's source file, given its cached bytecode. Any other name is returned as it is."""
    path = Path(name)
    return (
        str(path.parent.with_name(f"{path.name.partition('.')[0]}.py")) if path.parent.name == "__pycache__" else name
    )


class _WatchedEnviron(os._Environ[str]):
    """Python has no audit event for reading a variable. What libraries read for themselves is not reported."""

    def __getitem__(self, name: str) -> str:
        if frame := _reader():
            is_copy = _hooks.copying_at == (id(frame), frame.f_lasti)
            if not is_copy or name in user_files[frame.f_code.co_filename]:
                _tell(lambda: (Access.VARIABLE, name))
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        if frame := _reader():
            _hooks.copying_at = (id(frame), frame.f_lasti)
        return super().__iter__()


def _reader() -> FrameType | None:
    """The frame that is reading the environment, if it is the user's."""
    frame: FrameType | None = sys._getframe(0)
    while frame and frame.f_globals.get("__name__") in _ENVIRON_MODULES:
        frame = frame.f_back
    return frame if frame and frame.f_code.co_filename in user_files else None
