"""Finds the modules and packages that a user's Python file imports, directly or through others, without running it."""

import ast
import functools
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import decode_source
from pathlib import Path

from grpoflow.errors import UserError
from grpoflow.system.hashing import digest, file_digest

MAX_MODULES = 2000

_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class Helper:
    """A local module. `label` names it in a key, and stays the same when the study is moved."""

    path: Path
    label: str
    digest: str
    #: None if the file is not text that Python could read.
    source: str | None


def local_imports(file: Path) -> list[Helper]:
    """The modules beside `file` or on PYTHONPATH that it may import, even inside a function or a `try`."""
    file = _absolute(file)
    python_path = [_absolute(Path(entry)) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    python_path = [folder for folder in python_path if not _INSTALL_FOLDERS & set(folder.parts)]
    roots, found, searched = [file.parent, *python_path], {file: _read(file)}, None
    while searched != (len(roots), len(found)):  # a module can add a folder in which earlier imports are then found
        searched, pending = (len(roots), len(found)), list(found)
        while pending:
            importer = pending.pop()
            tree = found[importer][1]
            roots += [folder for folder in _added_folders(importer, tree) if folder not in roots]
            for path in _imported(importer, tree, roots):
                if path not in found:
                    found[path] = _read(path)
                    pending.append(path)
            if len(found) > MAX_MODULES:
                raise UserError(f"{file} imports more than {MAX_MODULES:,} local modules; install them as a package")

    def label(path: Path) -> str:
        folder = next((folder for folder in python_path if path.is_relative_to(folder)), None)
        if folder and not path.is_relative_to(file.parent):
            return f"PYTHONPATH/{path.relative_to(folder)}"
        return os.path.relpath(path, file.parent)

    return [
        Helper(path, label(path), file_digest(path) if source is None else digest(source), source)
        for path, (source, _) in sorted(found.items())
        if path != file
    ]


def package_versions(files: Iterable[Path]) -> dict[str, str]:
    """The version of each installed package that these files import, apart from grpoflow.

    A build's label, as in `2.13.0+cpu`, is left out, so that a study can move between a laptop and a cluster.
    """
    modules = {
        name.partition(".")[0]
        for file in files
        for node in _read(file)[1]
        for name in _names(node)
        if not getattr(node, "level", 0)
    }
    modules -= {"grpoflow", *sys.stdlib_module_names}
    packages = {package for module in modules for package in _packages_by_module().get(module, ())}
    return {package: metadata.version(package).partition("+")[0] for package in sorted(packages)}


_packages_by_module = functools.cache(metadata.packages_distributions)


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def _read(path: Path) -> tuple[str | None, list[ast.AST]]:
    """A module's source and syntax nodes. One that does not parse is reported if it is ever imported."""
    source = None
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        source = decode_source(path.read_bytes())
        return source, list(ast.walk(ast.parse(source)))
    return source, []


def _strings(nodes: list[ast.AST]) -> list[str]:
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def _added_folders(importer: Path, nodes: list[ast.AST]) -> list[Path]:
    """The folders that a module which touches `sys.path` may mean: those above it, and those that it names."""
    if not any(isinstance(node, ast.Attribute) and ast.unparse(node) == "sys.path" for node in nodes):
        return []
    bases = [*importer.parents[:3], Path.cwd()]
    names = [text for text in _strings(nodes) if 0 < len(text) < 200 and text.isprintable()]
    folders = (_absolute(base / name) for base in bases for name in (".", *names))
    return [folder for folder in dict.fromkeys(folders) if _is_local_folder(folder)]


def _is_local_folder(folder: Path) -> bool:
    with suppress(OSError):  # most of a module's strings are not paths, and some cannot be
        return folder.is_dir() and not _INSTALL_FOLDERS & set(folder.parts)
    return False


def _names(node: ast.AST) -> list[str]:
    """The dotted names that a statement or a call imports."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [".".join(filter(None, (node.module, alias.name))) for alias in node.names]
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
        return [name for name in _strings(list(node.args[:1])) if name.replace(".", "").isidentifier()]
    return []


def _imported(importer: Path, nodes: list[ast.AST], roots: list[Path]) -> Iterator[Path]:
    for node in nodes:
        level = getattr(node, "level", 0)
        folders = list(importer.parents[level - 1 : level]) if level else roots
        for parts in (name.split(".") for name in _names(node)):
            if folders is not roots or parts[0] not in ("grpoflow", *sys.builtin_module_names):
                for folder in folders:
                    yield from _module_files(folder, parts)


def _module_files(folder: Path, parts: list[str]) -> Iterator[Path]:
    """The files that importing a dotted name runs: each package's `__init__.py`, and the module's own."""
    for part in parts:
        if part == "*":
            yield from sorted(folder.glob("*.py")) if (folder / "__init__.py").is_file() else ()
            return
        yield from (path for path in (folder / part / "__init__.py", folder / f"{part}.py") if path.is_file())
        folder /= part
