"""Small helpers around a DuckDB connection."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection

Rows = list[dict[str, Any]]


def run_script(db: DuckDBPyConnection, name: str) -> None:
    """Run one of this package's SQL files."""
    db.execute(Path(__file__).with_name(name).read_text(encoding="utf-8"))


def query(db: DuckDBPyConnection, sql: str, *parameters: object) -> Rows:
    """A query's rows as dictionaries."""
    cursor = db.execute(sql, parameters)
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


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
