"""Rows of JSONL, CSV and Parquet files, each with its place. No type is ever guessed."""

import csv
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from grpoflow.config.document import missing_file
from grpoflow.errors import UserError, suggest

MAX_LINE_CHARS = 10_000_000
_HEADER_WITHIN = 20  # lines, so that a title may stand above it
_DELIMITERS = ",;\t"
_NUMBER, _FLAG = TypeAdapter[float](FiniteFloat), TypeAdapter(bool)

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    """A row's cells under the names that were asked for. An optional column that is absent is None."""

    place: str
    cells: dict[str, Any]

    def text(self, column: str) -> str:
        """A cell that must be text, without surrounding space. An empty cell is ''."""
        value = self.cells[column]
        if value is not None and not isinstance(value, str):
            raise UserError(f"{self.place}: {column} must be text, not {value!r:.60}")
        text = (value or "").replace("\r\n", "\n").strip()
        if text.encode(errors="replace").decode() != text:
            raise UserError(f"{self.place}: {column} holds half of a Unicode surrogate pair")
        return text

    def number(self, column: str) -> float:
        """A cell that must be a finite number, or text that spells one with a decimal point."""
        return self._as(_NUMBER, column, "a number such as 3.5")

    def flag(self, column: str) -> bool:
        """A cell that must be true or false. An empty one is false."""
        return self.cells[column] not in (None, "") and self._as(_FLAG, column, "true or false")

    def _as(self, kind: TypeAdapter[T], column: str, expected: str) -> T:
        value = self.cells[column]
        try:
            return kind.validate_python(value.strip() if isinstance(value, str) else value)
        except ValidationError:
            raise UserError(f"{self.place}: {column} must be {expected}, not {value!r:.60}") from None


def read_rows(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), names: Mapping[Any, str] | None = None
) -> Iterator[Row]:
    """Yield a file's rows. `names` maps our column names to the file's; case and stray spaces are ignored."""
    if not path.is_file():
        raise UserError(f"{path}: {missing_file(path)}")
    if path.suffix.lower() not in _READERS:
        raise UserError(f"{path}: cannot read {path.suffix!r} files; {suggest(path.suffix, _READERS)}")
    wanted = {column: (names or {}).get(column, column) for column in (*required, *optional)}
    needed = [name for column, name in wanted.items() if column in required or column in (names or {})]
    found = False
    for place, cells in _READERS[path.suffix.lower()](path, needed[0]):
        by_name = {_fold(name): value for name, value in cells}
        if len(by_name) < len(cells):
            present = [_fold(name) for name, _ in cells]
            if twice := [name for name in wanted.values() if present.count(_fold(name)) > 1]:
                raise UserError(f"{place}: there are two columns named {twice[0]!r}")
        if absent := [name for name in needed if _fold(name) not in by_name]:
            raise _no_column(place, absent[0], [name for name, _ in cells])
        found = True
        yield Row(place, {column: by_name.get(_fold(name)) for column, name in wanted.items()})
    if not found:
        raise UserError(f"{path}: the file has no rows")


Cells = Iterator[tuple[str, list[tuple[str, Any]]]]


def _fold(name: str) -> str:
    return name.strip().casefold()


def _no_column(place: str, name: str, present: Iterable[str]) -> UserError:
    return UserError(f"{place}: no column {name!r}; {suggest(name, present)} (task.columns maps names)")


def _lines(path: Path) -> Iterator[str]:
    # Undecodable bytes are kept as surrogates until their line is known, and then refused.
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), start=1):
            if len(line) > MAX_LINE_CHARS:
                raise UserError(f"{path}:{number}: a line may hold at most {MAX_LINE_CHARS:,} characters")
            if "\0" in line or line.encode(errors="replace").decode() != line:
                raise UserError(f"{path}:{number}: not UTF-8 text; save the file as UTF-8")
            yield line


def _jsonl(path: Path, _: str) -> Cells:
    for number, line in enumerate(_lines(path), start=1):
        if line.strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "it is too deeply nested or a number is too long")
                raise UserError(f"{path}:{number}: not valid JSON: {cause}") from None
            if not isinstance(row, dict):
                raise UserError(f"{path}:{number}: each line must be a JSON object")
            yield f"{path}:{number}", list(row.items())


def _csv(path: Path, column: str) -> Cells:
    csv.field_size_limit(MAX_LINE_CHARS)
    head = list(itertools.islice(_lines(path), _HEADER_WITHIN))
    if not any(line.strip() for line in head):
        return
    splits = [
        (skip, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for skip, line in enumerate(head)
        for delimiter in ("\t" if path.suffix.lower() == ".tsv" else _DELIMITERS)
    ]
    headers = [split for split in splits if _fold(column) in map(_fold, split[2])]
    if not headers:
        top = next(skip for skip, line in enumerate(head) if line.strip())
        widest = max((cells for skip, _, cells in splits if skip == top), key=len)
        raise _no_column(f"{path}:{top + 1}", column, widest)
    skip, delimiter, header = headers[0]
    lines = itertools.islice(_lines(path), skip + 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = skip + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                reason = f"{len(cells)} cells under {len(header)} columns; quote text that holds {delimiter!r}"
                raise UserError(f"{path}:{start}: {reason}")
            if any(cell.strip() for cell in cells) and cells != header:
                yield f"{path}:{start}", list(itertools.zip_longest(header, cells[: len(header)]))
            start = skip + reader.line_num + 2
    except csv.Error as error:
        raise UserError(f"{path}:{start}: not valid CSV ({error}); check this row's quotation marks") from None


def _parquet(path: Path, _: str) -> Cells:
    import pyarrow.parquet

    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(4096) for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield f"{path}: row {number}", list(row.items())
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path}: not a readable Parquet file: {error}") from None


_READERS: dict[str, Callable[[Path, str], Cells]] = {".jsonl": _jsonl, ".csv": _csv, ".tsv": _csv, ".parquet": _parquet}
