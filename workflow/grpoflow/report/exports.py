"""The report's charts and tables as files, for papers."""

import csv
import re
from pathlib import Path

from grpoflow.report.sql import Rows
from grpoflow.store.seals import Stored

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


class Exports:
    """Collects files under names that are safe and distinct on any file system."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[Rows, str | None]] = {}
        #: Files of plain text, by name.
        self.texts: dict[str, str] = {}

    def add(self, name: str, rows: Rows, svg: str | None = None) -> None:
        """A table, or a chart with the numbers behind it."""
        stem = free = re.sub(r"[^a-z0-9_]+", "-", name.lower())[:100].strip("-")
        copies = 1
        while free in self._files:
            copies += 1
            free = f"{stem}-{copies}"
        if rows:
            self._files[free] = rows, svg

    def write(self, folder: Path) -> None:
        """Replace the folder, so that nothing of an earlier report stays."""
        with Stored(folder).writing() as draft:
            draft.mkdir()
            for name, text in self.texts.items():
                (draft / name).write_text(text, encoding="utf-8")
            for name, (rows, svg) in self._files.items():
                if svg:
                    (draft / f"{name}.svg").write_text(svg, encoding="utf-8")
                with (draft / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
                    lines = [rows[0], *(row.values() for row in rows)]
                    csv.writer(file).writerows([_inert(cell) for cell in line] for line in lines)


def _inert(cell: object) -> object:
    """A spreadsheet takes a cell that starts with an apostrophe as text."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
