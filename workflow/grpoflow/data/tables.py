"""Rows of any source, under the names that a task knows."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from grpoflow.data.formats import READERS, Cells
from grpoflow.data.hub import folder_cells
from grpoflow.data.layouts import joined
from grpoflow.data.rows import Row, fold, no_column
from grpoflow.errors import UserError, suggest
from grpoflow.study.document import missing_file

#: From our name for a column to the file's, or to several of the file's that are joined.
Names = Mapping[str, str | list[str]]


def read_rows(path: Path, known: Sequence[str], names: Names | None = None, strict: bool = True) -> Iterator[Row]:
    """The rows of a file or folder. A header is known by any of the `known` columns; see `named` for the rest."""
    names = names or {}
    if path.is_dir():
        return named(str(path), folder_cells(path, str(path)), known, names, strict)
    if not path.is_file():
        raise UserError(f"{path}: {missing_file(path)}")
    suffix = "".join(path.suffixes[-2 if path.suffix.lower() == ".gz" else -1 :]).lower()
    if suffix not in READERS:
        raise UserError(f"{path}: cannot read {suffix!r} files; {suggest(suffix, READERS)}")
    return named(str(path), READERS[suffix](path, [*_wanted(names), *known]), known, names, strict)


def named(source: str, table: Cells, known: Sequence[str], names: Names, strict: bool) -> Iterator[Row]:
    """`names` maps our columns to the table's, which must have them all if `strict`."""
    place, wanted = "", _wanted(names)

    @functools.lru_cache(maxsize=64)
    def lookup(header: Sequence[str]) -> tuple[dict[str, str], frozenset[str], dict[str, list[str]]]:
        folded = [fold(name) for name in header]
        if twice := [name for name in (*known, *wanted) if folded.count(fold(name)) > 1]:
            raise UserError(f"{place}: there are two columns named {twice[0]!r}")
        found = dict(zip(folded, header, strict=True))
        if strict and (absent := [name for name in wanted if fold(name) not in found]):
            raise no_column(place, absent[:1], header)
        parts = {
            ours: [found.get(fold(name), "") for name in _wanted({ours: theirs})] for ours, theirs in names.items()
        }
        mapped = {ours: theirs[0] for ours, theirs in parts.items() if len(theirs) == 1 and theirs[0]}
        joins = {ours: theirs for ours, theirs in parts.items() if len(theirs) > 1 and all(theirs)}
        return found | mapped, frozenset(mapped), joins

    for place, header, cells in table:
        found, mapped, joins = lookup(header)
        row = Row(place, dict(zip(header, cells, strict=True)), found, mapped)
        for ours, theirs in joins.items():
            row = joined(row, ours, theirs)
        yield row
    if not place:
        raise UserError(f"{source}: the file has no rows")


def _wanted(names: Names) -> list[str]:
    return [name for theirs in names.values() for name in ([theirs] if isinstance(theirs, str) else theirs)]
