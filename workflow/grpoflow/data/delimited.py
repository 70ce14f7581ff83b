"""The records of a CSV or TSV file."""

import csv
import logging
from collections.abc import Iterator
from pathlib import Path

from grpoflow.errors import UserError

log = logging.getLogger(__name__)

_QUOTING = 'a cell that opens with a quotation mark must be enclosed in them, with its own doubled ("""Ten"" is what?")'


def records(
    path: Path, lines: Iterator[str], first: int, delimiter: str, width: int, spaced: bool
) -> Iterator[tuple[str, list[str]]]:
    """The place and cells of each record. `first` is the number of the first line, and `width` that of the columns."""
    reader, number, warned = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True), first, False
    try:
        for cells in reader:
            last = first + reader.line_num - 1
            # A stray quote swallows the rows up to the next one, so each of the record's lines has a row's delimiters.
            own = delimiter.join(cells).split("\n")
            if len(own) > 1 and all(line.count(delimiter) == width - 1 for line in own):
                doubt = f"{path}:{number}: a quoted cell runs to line {last}, over lines that look like separate rows"
                if delimiter == "\t" and width > 1:
                    raise UserError(f"{doubt}; {_QUOTING}")
                if not warned and (delimiter != "," or (width > 1 and len(own) > 2)):
                    log.warning("%s; if they are, remove its quote (only a file's first such line is named)", doubt)
                    warned = True
            yield f"{path}:{number}", cells
            number = last + 1
    except csv.Error as error:
        raise UserError(f"{path}:{number}: not valid CSV ({error}); {_QUOTING}") from None
