"""What a user's code has read besides its own source. A result is stale once any of that has changed.

A read is named by a file's path, by a folder's path and a slash, or by `$` and a variable's name.
"""

import functools
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from grpoflow.errors import UserError
from grpoflow.system.hashing import digest, file_digest
from grpoflow.system.imports import absolute, is_library
from grpoflow.system.opened import Access, install_hooks
from grpoflow.system.secrets import looks_like_key
from grpoflow.system.workspace import Workspace

#: A hash of each thing that was read, or None if it was not there.
Reads = dict[str, str | None]

#: Holds the controller's `variable_digests` for its jobs, whose own environments a cluster adds to.
DIGESTS_VARIABLE = "GRPOFLOW_VARIABLE_DIGESTS"
MAX_READS = 10_000

_SYSTEM_FOLDERS = ("/dev/", "/etc/", "/proc/", "/run/", "/sys/", "/usr/lib/", "/usr/share/zoneinfo/")
#: These say where a job runs, and differ from one shell or node to the next.
_OF_THE_MACHINE = re.compile(
    r"(SLURM|SSH|XDG|LC|GRPOFLOW)_.*|HOME|PATH|PWD|OLDPWD|USER|LOGNAME|HOSTNAME|LANG|TERM|SHELL|SHLVL|TMPDIR|_"
    r"|CUDA_VISIBLE_DEVICES|\w+_NUM_THREADS"
)
#: What the user's code has written in this process, such as its logs and caches, and their folders. They are no inputs.
_written: set[str] = set()


def variable_digests(secrets: Collection[str]) -> dict[str, str]:
    """A hash of each variable that a result can depend on."""
    return {name: digest(value) for name, value in os.environ.items() if _counts(name, secrets)}


def _counts(variable: str, secrets: Collection[str]) -> bool:
    return not (variable in secrets or looks_like_key(variable) or _OF_THE_MACHINE.fullmatch(variable))


def present_digest(name: str) -> str | None:
    """The hash of a read as it is now."""
    if name.startswith("$"):
        given = os.environ.get(DIGESTS_VARIABLE)
        return dict(json.loads(given) if given else variable_digests(())).get(name[1:])
    path = Path(name)
    if name.endswith("/"):
        return digest(sorted(each.name for each in path.glob("[!._]*"))) if path.is_dir() else None
    if not (path.is_file() and os.access(path, os.R_OK)):
        return None
    stat = path.stat()
    return _file_digest(absolute(path), stat.st_size, stat.st_ctime_ns)


@functools.cache
def _file_digest(path: str, *_state: int) -> str:
    return file_digest(Path(path))


def changed_error(name: str) -> UserError:
    """A result would otherwise rest on two versions of something, or on another than its key names."""
    return UserError(f"{name}: it changed after the study started; run the command again")


class Watch:
    """Collects one run's reads, and refuses one that is no longer what the study started with.

    `declared` has the hashes of the files that are in the run's key already. `expected` gives that of any other read.
    Nothing at or below the `ignored` paths counts.
    """

    def __init__(
        self,
        declared: Mapping[str, str],
        expected: Callable[[str], str | None],
        ignored: Collection[Path],
        secrets: Collection[str],
    ) -> None:
        self._declared = {os.path.realpath(name): (name, value) for name, value in declared.items()}
        self._expected, self._secrets, self._folder = expected, secrets, f"{Path.cwd()}/"
        self._ignored = tuple(f"{os.path.realpath(path)}/" for path in ignored)
        self._reads: Reads = {}
        self._accesses: dict[str, set[Access]] = defaultdict(set)
        self.failure: UserError | None = None

    def __call__(self, access: Access, target: str) -> None:
        """Take in one opening."""
        if access is Access.VARIABLE:
            if _counts(target, self._secrets):
                self._add(f"${target}")
        elif declared := self._declared.get(os.path.realpath(target)):
            self._require(*declared)
        elif access is Access.WRITE or (access is Access.READ_NEW and self._name(target) not in self._reads):
            own, folder = self._name(target), self._name(str(Path(target).parent))
            _written.update((own, f"{own}/", f"{folder}/"))
        elif self._is_input(target, access):
            name = self._name(target) + "/" * (access is Access.LIST)
            if name in _written:
                return
            self._add(name)
            self._accesses[name].add(access)
            if not self._may_write(name):
                self._require(name, self._reads[name])

    def reads(self, earlier: Reads) -> Reads:
        """The undeclared inputs so far, with those of `earlier` attempts.

        A file that the code could write to, and that has changed, is its own.
        """
        if self.failure:
            raise self.failure
        _written.update(
            name for name, was in self._reads.items() if self._may_write(name) and present_digest(name) != was
        )
        return {name: value for name, value in (earlier | self._reads).items() if name not in _written}

    def require_declared(self) -> None:
        """Check every declared file, since a library that opens one from C is not noticed."""
        for name, value in self._declared.values():
            self._require(name, value)

    def _may_write(self, name: str) -> bool:
        """Whether the code could change a file unseen."""
        return Access.UPDATE in self._accesses[name] or self._accesses[name] == {Access.NAME}

    def _name(self, path: str) -> str:
        """Paths in the study's folder are relative, so that it can be moved."""
        name = path.removeprefix(self._folder)
        return f"./{name}" if name.startswith("$") else name

    def _is_input(self, path: str, access: Access) -> bool:
        real = f"{os.path.realpath(path)}/"
        if is_library(f"{path}/") or ".egg-info" in path or real.startswith(self._ignored):
            return False
        if access is Access.LIST and any(each.startswith(real) for each in (self._folder, *self._ignored)):
            return False  # the study's own work changes these folders
        if access is not Access.LIST and Path(path).is_dir():
            return False
        of_system = (*_SYSTEM_FOLDERS, f"{Path.home()}/.", f"{sys.base_prefix}/lib/")
        return path.startswith(self._folder) or not (path.startswith(of_system) or "cache" in path)

    def _add(self, name: str) -> None:
        if name not in self._reads:
            if len(self._reads) >= MAX_READS:
                self._fail(UserError(f"{name}: your code has read more than {MAX_READS:,} files; join them into fewer"))
            self._reads[name] = self._expected(name)

    def _require(self, name: str, value: str | None) -> None:
        if present_digest(name) != value:
            self._fail(changed_error(name))

    def _fail(self, error: UserError) -> None:
        self.failure = error
        raise error


@contextmanager
def watching(watch: Watch) -> Iterator[Watch]:
    """A block in which `watch` is told of all that the current workspace's code opens."""
    install_hooks()
    watch.require_declared()
    watches = Workspace.current.watches
    watches.append(watch)
    try:
        yield watch
    finally:
        watches.remove(watch)


def refuse_changed_files() -> None:
    """Raise the error about a changed file again, in case the user's code caught it."""
    for watch in Workspace.current.watches:
        if isinstance(watch, Watch) and watch.failure:
            raise watch.failure
