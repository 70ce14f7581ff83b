"""Content hashes, and the seeds derived from them."""

import hashlib
import json
from pathlib import Path


def digest(*parts: object) -> str:
    """A hash of JSON values that does not depend on the order of their keys."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def derive_seed(*parts: object) -> int:
    """A 31-bit seed that is a function of `parts` alone."""
    return int(digest(*parts), 16) % 2**31


def file_digest(path: Path) -> str:
    """A hash of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def folder_files(folder: Path) -> dict[str, Path]:
    """The files below a folder by relative name, leaving out hidden ones."""
    found = ((path.relative_to(folder), path) for path in sorted(folder.rglob("*")) if path.is_file())
    return {name.as_posix(): path for name, path in found if not any(p[0] == "." for p in name.parts)}


def file_digests(folder: Path) -> dict[str, str]:
    """A hash of each of a folder's files, by relative name."""
    return {name: file_digest(path) for name, path in folder_files(folder).items()}


def folder_digest(folder: Path) -> str:
    """A hash of the names and bytes of a folder's files."""
    return digest(file_digests(folder))
