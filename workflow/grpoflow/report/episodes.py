"""Puts rollouts and samples into their tables, and their episodes' turns into `turns`."""

from typing import Any

from duckdb import DuckDBPyConnection

from grpoflow.config.tasks import TaskConfig
from grpoflow.core.episodes import Episode
from grpoflow.core.records import Example
from grpoflow.models.chats import chat_of
from grpoflow.report.sql import Rows, insert
from grpoflow.study.resolved import Study
from grpoflow.study.setups import Setup

_SPLITS = {"rollouts": "train", "samples": "validation", "test_samples": "test"}
_PLACE = ("arm", "seed", "suite", "step", "prompt_id", "sample")


def make_room_for_user_columns(db: DuckDBPyConnection, study: Study) -> None:
    """A user's reward may be named `turns` in a task that has none, and its values need not be whole."""
    setups = (each for arm in study.arms.values() for each in Setup.all_of(arm) if not each.task.has_turns)
    if any(name.casefold() == "turns" for setup in setups for name in setup.metrics):
        for table in _SPLITS:
            db.execute(f"ALTER TABLE {table} DROP turns")


def episode_columns(record: dict[str, Any], example: Example, task: TaskConfig) -> dict[str, Any]:
    """What an evaluated episode adds to its sample's row. Its first turn has the chat that the policy was shown."""
    episode = Episode.from_record(record)
    chat, columns = chat_of(example.with_opening(episode.opening), task), episode.columns
    columns["episode_turns"][0]["chat"] = [{key: each.get(key) for key in ("role", "content")} for each in chat]
    return columns


def insert_completions(db: DuckDBPyConnection, table: str, rows: Rows) -> None:
    """A row of an episode holds its turns under `episode_turns`. Any other row has one turn."""
    turns = [
        {"split": _SPLITS[table], **{key: row.get(key) for key in _PLACE}, **turn}
        for row in rows
        for turn in row.get("episode_turns", ())
    ]
    relation = db.table(table)
    counts_turns = str(dict(zip(relation.columns, relation.types, strict=True)).get("turns")) == "INTEGER"
    single = {"turns": 1} if counts_turns else {}
    insert(db, table, [single | {key: value for key, value in row.items() if key != "episode_turns"} for row in rows])
    insert(db, "turns", turns)
