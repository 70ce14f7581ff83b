"""Rows of any source, under the names that a task knows."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from grpoflow.config.document import missing_file
from grpoflow.data.formats import READERS, Cells
from grpoflow.data.hub import folder_cells
from grpoflow.data.rows import Row, fold, no_column
from grpoflow.errors import UserError, suggest


def read_rows(
    path: Path, known: Sequence[str], names: Mapping[str, str] | None = None, strict: bool = True
) -> Iterator[Row]:
    """The rows of a file or folder. A header is known by any of the `known` columns; see `named` for the rest."""
    names = names or {}
    if path.is_dir():
        return named(str(path), folder_cells(path, str(path)), known, names, strict)
    if not path.is_file():
        raise UserError(f"{path}: {missing_file(path)}")
    suffix = "".join(path.suffixes[-2 if path.suffix.lower() == ".gz" else -1 :]).lower()
    if suffix not in READERS:
        raise UserError(f"{path}: cannot read {suffix!r} files; {suggest(suffix, READERS)}")
    return named(str(path), READERS[suffix](path, [*names.values(), *known]), known, names, strict)


def named(source: str, table: Cells, known: Sequence[str], names: Mapping[str, str], strict: bool) -> Iterator[Row]:
    """`names` maps our columns to the table's, which must have them all if `strict`."""
    place = ""

    @functools.lru_cache(maxsize=64)
    def lookup(header: Sequence[str]) -> tuple[dict[str, str], frozenset[str]]:
        folded = [fold(name) for name in header]
        if twice := [name for name in (*known, *names.values()) if folded.count(fold(name)) > 1]:
            raise UserError(f"{place}: there are two columns named {twice[0]!r}")
        found = dict(zip(folded, header, strict=True))
        if strict and (absent := [name for name in names.values() if fold(name) not in found]):
            raise no_column(place, absent[:1], header)
        mapped = {ours: found[fold(theirs)] for ours, theirs in names.items() if fold(theirs) in found}
        return found | mapped, frozenset(mapped)

    for place, header, cells in table:
        yield Row(place, dict(zip(header, cells, strict=True)), *lookup(header))
    if not place:
        raise UserError(f"{source}: the file has no rows")
