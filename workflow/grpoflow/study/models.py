"""Knows a model's folder by its content, wherever it lies and whatever documents are kept in it."""

import itertools
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from grpoflow.system.hashing import digest, file_digests, folder_files

_DOCUMENT = re.compile(
    r"(.*/)?(readme|licen[cs]e|notice|changelog|citation|authors)[^/]*"
    r"|.*\.(md|rst|html|pdf|ipynb|log|png|jpe?g|gif|svg|webp|pyc)"
    r"|(.*/)?(?![^/]*(vocab|merges|dict|token|bpe|template))[^/]*\.txt",
    re.IGNORECASE,
)
_MOST_DOCUMENTS_VARIED = 8


def is_document(name: str) -> bool:
    """Whether a file in a model's folder is for people to read, so that no library loads it."""
    return bool(_DOCUMENT.fullmatch(name))


def listing(folder: Path) -> str:
    """A hash of a folder's place and its files' sizes and times. While it holds, the files need no new hashing."""
    stats = {name: path.stat() for name, path in folder_files(folder).items()}
    return digest(os.fspath(folder.resolve()), {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()})


def content_id(digests: Mapping[str, str]) -> str:
    """A hash of a model's files apart from its documents, given each file's hash by name."""
    return digest({name: value for name, value in digests.items() if not is_document(name)})


def possible_ids(digests: Mapping[str, str]) -> set[str]:
    """`content_id`, and the hashes that commit 9ec5183, which counted documents, gave before some were added."""
    documents = list(filter(is_document, digests))
    counts = range(len(documents) + 1) if len(documents) <= _MOST_DOCUMENTS_VARIED else (0, 1, len(documents))
    added = (names for count in counts for names in itertools.combinations(documents, count))
    return {digest({name: value for name, value in digests.items() if name not in names}) for names in added}


def pin_path(results: Path, model_listing: str) -> Path:
    """The record of which revision or content a study found under a Hub name or a `listing`."""
    return results / "store" / "models" / f"{digest(model_listing)}.json"


def pinned_ids(pin: Path) -> set[str]:
    """The hashes that a pin holds for a local model. There are none if it cannot be read."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(pin.read_bytes())
        return set() if record["revision"] else {record["id"], record.get("content") or record["id"]}
    return set()


def has_content(folder: Path, ids: set[str], results: Path | None) -> bool:
    """Whether a model's folder has one of these hashes. A pin in `results` can spare reading the weights."""
    if results and ids & pinned_ids(pin_path(results, listing(folder))):
        return True
    return bool(ids & possible_ids(file_digests(folder)))
