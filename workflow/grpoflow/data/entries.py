"""A task's rows as examples, each with its place and any published split."""

import json
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpoflow.config.tasks import Source, TaskConfig
from grpoflow.core.records import Example
from grpoflow.data.hub import SPLIT_NAMES, hub_cells
from grpoflow.data.layouts import known_columns
from grpoflow.data.rows import Row
from grpoflow.data.tables import named, read_rows
from grpoflow.errors import UserError, suggest
from grpoflow.store.layout import Store
from grpoflow.system.hashing import digest

Prompt = str | list[dict[str, str]]


@dataclass(frozen=True, slots=True)
class Reading:
    """What a task makes of a row. It raises ValueError, with the cause, for one that it cannot read."""

    prompt: Prompt
    reference: Mapping[str, Any] | None = None
    split: str | None = None
    #: What else tells this problem from another with the same prompt.
    variant: str = ""


Reader = Callable[[Row], Reading]


@dataclass(frozen=True, slots=True)
class Entry:
    """An example, where it stands, and its split. Rows of `test_data` have the split `test_data`."""

    example: Example
    place: str
    split: str
    #: What the user should know about how it was read, each line with its place.
    warnings: tuple[str, ...] = ()


def prompt_of(row: Row, *columns: str) -> Prompt:
    """A cell that holds text or a chat."""
    chat = row.chat(*columns)
    return row.text(*columns) if chat is None else chat


def example_of(prompt: Prompt, reference: Mapping[str, Any] | None = None) -> Example:
    """The id ignores case, spacing, Unicode form and system messages, so that no copy of a prompt is held out."""
    text, messages = prompt, ""
    if not isinstance(text, str):
        turns = [turn for turn in text if turn["role"] != "system"]
        turns = turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns  # a reply that has only begun
        text = "\n\n".join(turn["content"] if len(turns) == 1 else "{role}: {content}".format(**turn) for turn in turns)
        messages = json.dumps(prompt)
    normal = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return Example(digest(normal)[:16], text, messages, "" if reference is None else json.dumps(reference, default=str))


def read(row: Row, reader: Reader) -> tuple[Example, str | None]:
    """A row's example, and the split that its task gives it."""
    try:
        reading = reader(row)
    except ValueError as error:
        raise UserError(f"{row.place}: {error}") from None
    example = example_of(reading.prompt, reading.reference)
    return replace(example, id=digest(example.id, reading.variant)[:16]) if reading.variant else example, reading.split


def read_entries(
    store: Store, task: TaskConfig, reader: Reader, source: Source, held_out: bool, is_suite: bool = False
) -> Iterator[Entry]:
    """Every row of one source, unfiltered. A held-out file need not have the columns that `columns` maps."""
    known, said = known_columns(task), set[str]()
    if isinstance(source, str):
        rows = read_rows(Path(source), known, task.columns, not held_out)
    else:
        rows = named(source.hub, hub_cells(source, store.download(source)), known, task.columns, not held_out)
    for row in rows:
        example, split = read(row, reader)
        name = row.text("split").lower() if row.has("split") else split or "train"
        name = "test" if is_suite else name
        if name not in SPLIT_NAMES and not held_out:
            raise UserError(f"{row.place}: unknown split {name!r}; {suggest(name, SPLIT_NAMES)}")
        if not held_out:
            yield Entry(example, row.place, SPLIT_NAMES[name], warnings_of(row, said))
        elif name == "test" or not (row.has("split") and _has_several_splits(source)):
            yield Entry(example, row.place, "test_data", warnings_of(row, said))


def warnings_of(row: Row, said: set[str]) -> tuple[str, ...]:
    """A row's notes as lines. `said` collects the notes on its whole file, so that each is given once."""
    if not (row.notes or row.file_notes):
        return ()
    new = [f"{note} (here and in any later row)" for note in dict.fromkeys(row.file_notes) if note not in said]
    said.update(row.file_notes)
    return tuple(f"{row.place}: {note}" for note in (*new, *dict.fromkeys(row.notes)))


def _has_several_splits(source: Source) -> bool:
    """Whether `test_data` may be a whole data set, of which only the test split is meant."""
    return (Path(source) / "dataset_dict.json").exists() if isinstance(source, str) else source.split is None


def sources_of(task: TaskConfig) -> list[tuple[Source, bool]]:
    """Each of a task's sources, and whether it is held out."""
    return [*((source, False) for source in task.data), *((source, True) for source in task.test_data)]
