"""Small helpers around a DuckDB connection."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection

from grpoflow.core.records import Floats

Rows = list[dict[str, Any]]


def run_script(db: DuckDBPyConnection, name: str) -> None:
    """Run one of this package's SQL files."""
    db.execute(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def query(db: DuckDBPyConnection, sql: str, *parameters: object, **named: object) -> Rows:
    """A query's rows as dictionaries."""
    cursor = db.execute(sql, named or parameters)
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def grouped(rows: Iterable[dict[str, Any]], key: Callable[[dict[str, Any]], Any]) -> dict[Any, Rows]:
    """The rows under each value of `key`, in the order in which they came."""
    groups: dict[Any, Rows] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def as_table(rows: Sequence[Any], columns: Sequence[Any], values: Sequence[float | None], height: int = 0) -> Floats:
    """Values as a matrix by their row and column, with NaN where there is none. It has at least `height` rows."""
    row_places, column_places = (np.unique(axis, return_inverse=True)[1] for axis in (rows, columns))
    table = np.full((max(height, row_places.max() + 1), column_places.max() + 1), np.nan)
    table[row_places, column_places] = np.array(values, dtype=np.float64)
    return table


def quoted(name: str) -> str:
    """A column's name, safe to put into SQL."""
    return '"' + name.replace('"', '""') + '"'


def insert(db: DuckDBPyConnection, table: str, rows: Sequence[dict[str, Any]]) -> None:
    """Append rows, adding a DOUBLE column for each name that the table lacks."""
    import pyarrow

    if not rows:
        return
    names = list(dict.fromkeys(name for row in rows for name in row))
    known = db.table(table).columns
    for name in names:
        if name not in known:
            db.execute(f"ALTER TABLE {table} ADD COLUMN {quoted(name)} DOUBLE")
    db.register("incoming", pyarrow.table({name: [row.get(name) for row in rows] for name in names}))
    db.execute(f"INSERT INTO {table} BY NAME FROM incoming")
    db.unregister("incoming")
