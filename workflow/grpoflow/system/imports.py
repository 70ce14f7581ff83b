"""Imports a user's local modules from their source as the study read it, and keeps each folder's modules apart.

Two folders may each have a `utils.py`, and Python has one table of modules. So the modules and search path that
belong to a folder of the user's code are put in place whenever a file of that folder is loaded or called.
"""

import linecache
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import invalidate_caches
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, ModuleType

from grpoflow.system.workspace import Workspace

_LIBRARY_FOLDERS = tuple(
    f"{folder}/"
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        site.getusersitepackages(),
        Path(__file__).parents[1],
    )
)
#: The source of every module of the user's that has been compiled, by its file name.
user_files: dict[str, str] = {}


def is_library(path: str) -> bool:
    """Whether an absolute path belongs to Python, an installed package or grpoflow."""
    return path.startswith(_LIBRARY_FOLDERS) or "/site-packages/" in path or "/dist-packages/" in path


def absolute(path: str | Path) -> str:
    """A path in the one form by which files are compared here."""
    return os.path.normpath(Path(path).absolute())


def compile_source(source: str, file: str) -> CodeType:
    """Tracebacks will quote the source that runs, even if the file has been edited since the study read it."""
    user_files[file] = source
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    return compile(source, file, "exec", dont_inherit=True)


class Scope:
    """The search path and the imported modules of one folder of the user's code."""

    active: "Scope | None" = None

    def __init__(self, folder: str) -> None:
        #: The study's source of each module, by absolute path.
        self.sources: dict[str, str] = {}
        #: The files that the study names, once they have run.
        self.loaded: dict[str, ModuleType] = {}
        self.names: set[str] = set()
        self._before: list[str] = []
        self._after = [folder]
        self._modules: dict[str, ModuleType] = {}

    def activate(self) -> None:
        """Take the place of the scope that was active."""
        if Scope.active is self:
            return
        if previous := Scope.active:
            previous._modules = {name: sys.modules.pop(name) for name in previous.names if name in sys.modules}
            for entry in (*previous._before, *previous._after):
                if entry in sys.path:
                    sys.path.remove(entry)
        Scope.active = self
        sys.modules.update(self._modules)
        sys.path[:] = [*self._before, *sys.path, *self._after]

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Run one of the folder's files. What it adds to `sys.path` becomes part of this scope."""
        self.activate()
        invalidate_caches()
        known = list(sys.path)
        try:
            yield
        finally:
            added = [entry for entry in sys.path if entry not in known and not is_library(absolute(entry))]
            first = sys.path.index(known[0]) if known[0] in sys.path else 0
            self._before[:0] = [entry for entry in added if sys.path.index(entry) < first]
            self._after += [entry for entry in added if sys.path.index(entry) >= first]

    def holds(self, path: str) -> bool:
        """Whether a module's file or a package's folder is the user's."""
        folders = tuple(f"{absolute(entry)}/" for entry in (*self._before, *self._after))
        inside = path.startswith(folders) or any(f"{known}/".startswith(f"{path}/") for known in self.sources)
        return inside and not is_library(f"{path}/")


def scope_of(file: str, sources: Mapping[str, str]) -> Scope:
    """The scope of a file's folder. It begins anew if any source differs from what it has been given before.

    Each of the runs that share a job has its own, so that a module's global state is that of one run.
    """
    scopes: dict[str, Scope] = Workspace.current.scopes
    folder, given = str(Path(absolute(file)).parent), {absolute(name): text for name, text in sources.items()}
    scope = scopes.get(folder)
    if not scope or any(scope.sources.get(path, text) != text for path, text in given.items()):
        scope = scopes[folder] = Scope(folder)
    scope.sources |= given
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _FINDER)
    return scope


class _SourceLoader(SourceFileLoader):
    """Never uses cached bytecode, which Python would trust after an edit that keeps the file's size and second."""

    source: str | None = None

    def get_code(self, fullname: str) -> CodeType:
        return compile_source(
            decode_source(self.get_data(self.path)) if self.source is None else self.source, self.path
        )


class _Finder(MetaPathFinder):
    """Finds a module as Python would, and takes over its loading if it is the user's."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        scope, spec = Scope.active, PathFinder.find_spec(name, path, target)
        if not scope or not spec:
            return None
        places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
        if not places or not all(scope.holds(absolute(place)) for place in places):
            return None
        scope.names.add(name)
        if not spec.origin or not isinstance(spec.loader, SourceFileLoader):
            return None
        loader = spec.loader = _SourceLoader(name, absolute(spec.origin))
        loader.source = scope.sources.get(loader.path)
        return spec


_FINDER = _Finder()
