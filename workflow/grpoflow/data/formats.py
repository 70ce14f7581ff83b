"""A reader for each format. Each yields places and cells, given the columns by which to know a header."""

import csv
import gzip
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

from grpoflow.data.delimited import records
from grpoflow.data.rows import MAX_DEPTH, MAX_ROW_CHARS, check_nesting, fold, no_column
from grpoflow.errors import UserError

MAX_JSON_CHARS = 200_000_000
MAX_XLSX_BYTES = 2_000_000_000  # unpacked
_HEADER_WITHIN = 20  # rows, so that a title may stand above it
_DELIMITERS = ",;\t"

Cells = Iterator[tuple[str, Sequence[str], Sequence[Any]]]


@contextmanager
def _open(path: Path) -> Iterator[IO[str]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        # Undecodable bytes are kept as surrogates until their line is known, and then refused.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: not a whole gzip file: {error}") from None


def _lines(path: Path, limit: int = MAX_ROW_CHARS) -> Iterator[str]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), start=1):
            if len(line) > limit:
                raise UserError(f"{path}:{number}: a line may hold at most {limit:,} characters")
            if "\0" in line or (not line.isascii() and line.encode(errors="replace").decode() != line):
                raise UserError(f"{path}:{number}: not UTF-8 text; save the file as UTF-8")
            yield line


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is too deeply nested or a number is too long")
        raise UserError(f"{path}:{first_line + getattr(error, 'lineno', 1) - 1}: not valid JSON: {cause}") from None
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_nesting(f"{path}:{first_line}", value)
    return value


def _objects(rows: Iterable[tuple[str, Any]]) -> Cells:
    for place, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{place}: each row must be a JSON object")
        yield place, tuple(row), tuple(row.values())


def _jsonl(path: Path, _: Sequence[str]) -> Cells:
    lines = ((number, line.strip()) for number, line in enumerate(_lines(path), start=1))
    return _objects((f"{path}:{number}", _parse(line, path, number)) for number, line in lines if line)


def _json(path: Path, known: Sequence[str]) -> Cells:
    """A list of objects, an object that holds one such list, or JSON lines, which `datasets` also calls .json."""
    lines, size = [], 0
    for line in _lines(path, MAX_JSON_CHARS):
        if (size := size + len(line)) > MAX_JSON_CHARS:
            raise UserError(f"{path}: a .json file may hold at most {MAX_JSON_CHARS:,} characters; use .jsonl")
        lines.append(line)
    filled = [line.strip() for line in lines if line.strip()]
    if not filled or (len(filled) > 1 and filled[0].startswith("{") and filled[0].endswith("}")):
        return _jsonl(path, known)
    rows = _parse("".join(lines), path, 1)
    if isinstance(rows, dict):
        lists = [name for name, value in rows.items() if isinstance(value, list)]
        first = next(iter(rows[lists[0]]), None) if len(lists) == 1 else None
        holds_rows = isinstance(first, dict) and _known_in(list(first), known)
        if len(lists) != 1 or (_known_in(lists, known) and not holds_rows):
            raise UserError(f"{path}: expected one list of rows, and found the keys {', '.join(rows):.200}")
        rows = rows[lists[0]]
    return _objects((f"{path}: row {n}", row) for n, row in enumerate(rows if isinstance(rows, list) else [rows], 1))


def _known_in(cells: Sequence[Any], known: Sequence[str]) -> int:
    return len({fold(str(cell)) for cell in cells} & set(map(fold, known)))


def _numbered(place: str, first: Sequence[Any], known: Sequence[str]) -> list[str]:
    """The columns' names in a table that has no header, if `task.columns` names them by number."""
    numbers, texts = [f"#{number}" for number in range(1, len(first) + 1)], [str(cell).strip() for cell in first]
    if any(re.fullmatch(r"#[0-9]+", name) for name in known):
        return numbers
    if any(re.fullmatch(r"-?[0-9][0-9.,]*|.{60,}|.*[?.!\u3002\uff1f]", text) for text in texts):
        advice = "add one, or name the columns by number, as in task.columns: {prompt: 1, answer: 2}"
        raise UserError(f"{place}: the header is missing, as the first row looks like data; {advice}")
    raise no_column(place, known[:1], texts)


def _under(header: Sequence[str], rows: Iterable[tuple[str, Sequence[Any]]], advice: str) -> Cells:
    """The rows below a header, less empty ones and repeats of it."""
    names = tuple(header)
    for place, cells in rows:
        filled = [bool(str(cell).strip()) for cell in cells]
        if any(filled[len(names) :]):
            raise UserError(f"{place}: {len(cells)} cells under {len(names)} columns; {advice}")
        if any(filled) and tuple(cells) != names:
            yield place, names, [*cells[: len(names)], *[""] * (len(names) - len(cells))]


def _csv(path: Path, known: Sequence[str]) -> Cells:
    csv.field_size_limit(MAX_ROW_CHARS)
    splits = [
        (skip, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for skip, line in enumerate(itertools.islice(_lines(path), _HEADER_WITHIN))
        for delimiter in ("\t" if ".tsv" in path.name.lower() else _DELIMITERS)
        if line.strip()
    ]
    if not splits:
        return iter(())
    skip, delimiter, header = max(splits, key=lambda split: _known_in(split[2], known))
    if not _known_in(header, known):
        # The delimiter cuts every line into as many cells. If a comma does so too, it is more likely part of the text.
        widths = {each: {len(cells) for _, own, cells in splits if own == each} for _, each, _ in splits}
        delimiter = max(widths, key=lambda each: (len(widths[each]) == 1 < max(widths[each])) * (1 + (each != ",")))
        first = next(cells for _, own, cells in splits if own == delimiter)
        skip, header = -1, _numbered(f"{path}:{splits[0][0] + 1}", first, known)

    # Space after a delimiter is noise, but for a completion, which may be indented code.
    spaced = f"{delimiter} " in next(itertools.islice(_lines(path), max(skip, 0), None)) or "completion" not in known
    rows = records(path, itertools.islice(_lines(path), skip + 1, None), skip + 2, delimiter, len(header), spaced)
    return _under(header, rows, f"quote text that holds {delimiter!r}")


def _cell_text(cell: Any) -> Any:
    """A workbook's number with the 15 digits that a spreadsheet shows, and never with an exponent."""
    if isinstance(cell, float):
        return f"{Decimal(f'{cell:.15g}'):f}"
    return "" if cell is None else str(cell) if isinstance(cell, int) else cell


def _xlsx(path: Path, known: Sequence[str]) -> Cells:
    """Numbers become text, as in a CSV. Dates stay dates, so that a `1/2` which became one is refused."""
    import openpyxl

    def rows(sheet: Any) -> Iterator[tuple[str, list[Any]]]:
        sheet.reset_dimensions()  # some programs record them wrongly
        for number, cells in enumerate(sheet.iter_rows(values_only=True), start=1):
            yield f"{path}: sheet {sheet.title!r}, row {number}", [_cell_text(cell) for cell in cells]

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_XLSX_BYTES:
                raise UserError(f"{path}: a workbook may unpack to at most {MAX_XLSX_BYTES:,} bytes")
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        heads = {
            sheet: [cells for _, cells in itertools.islice(rows(sheet), _HEADER_WITHIN)] for sheet in book.worksheets
        }
        sheets = [sheet for sheet, head in heads.items() if any(_known_in(cells, known) for cells in head)]
        if not sheets:
            sheet, first = next(
                ((sheet, row) for sheet in heads for row in heads[sheet] if any(row)), (book.active, [])
            )
            yield from _under(_numbered(str(path), first, known), rows(sheet), "give each column a name")
            book.close()
            return
        if len(sheets) > 1:
            raise UserError(f"{path}: sheets {sheets[0].title!r} and {sheets[1].title!r} both hold prompts; keep one")
        head = heads[sheets[0]]
        header = max(head, key=lambda cells: _known_in(cells, known))
        below = itertools.islice(rows(sheets[0]), head.index(header) + 1, None)
        yield from _under([str(cell) for cell in header], below, "give each column a name")
        book.close()
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError) as error:
        raise UserError(f"{path}: not a readable .xlsx file: {error}") from None


def arrow_cells(name: object, batches: Iterable[Any], split: str | None = None) -> Cells:
    """The rows of Arrow batches. `split` is the published split that they are all in."""
    rows = (row for batch in batches for row in batch.to_pylist())
    label = f"{name}: {split} row" if split else f"{name}: row"
    return _objects((f"{label} {n}", row | {"split": split} if split else row) for n, row in enumerate(rows, start=1))


def _parquet(path: Path, _: Sequence[str]) -> Cells:
    import pyarrow.parquet

    try:
        yield from arrow_cells(path, pyarrow.parquet.ParquetFile(path).iter_batches(4096))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path}: not a readable Parquet file: {error}") from None


_TEXT = {".jsonl": _jsonl, ".ndjson": _jsonl, ".json": _json, ".csv": _csv, ".tsv": _csv}
READERS: dict[str, Callable[[Path, Sequence[str]], Cells]] = {
    **_TEXT,
    **{f"{suffix}.gz": reader for suffix, reader in _TEXT.items()},
    ".parquet": _parquet,
    ".xlsx": _xlsx,
}
