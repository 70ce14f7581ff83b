"""Where published data sets keep a prompt that is not in one column of a usual name."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from grpoflow.config.tasks import TaskConfig
from grpoflow.data.rows import Row

#: Tried in order when a row has none of its task's own prompt columns. The filled ones of a group are joined.
_OTHER_PROMPTS = (
    *(("conversations",), ("conversation",), ("instruction", "input"), ("description",), ("input",)),
    *(("question_content",), ("question_stem",), ("ctx",), ("goal",), ("sentence",), ("query",)),
)
_CONTEXTS = ("body", "context", "passage", "input", "choices", "options")
_NUMBERED = re.compile(r"(?:n|nums?|numbers?)[ _-]?[0-9]{1,2}")
#: The names that a column with a row's right answer usually has.
GOLD_COLUMN = re.compile(r"answer|solution|truth|gold|label|target|expected|output|reward_model|test", re.IGNORECASE)


def known_columns(task: TaskConfig) -> tuple[str, ...]:
    """The names by which a table's header is recognised. The first is the one that an error asks for."""
    return (*task.PROMPT, *task.COLUMNS, *(name for group in _OTHER_PROMPTS for name in group), "split")


def with_prompt(row: Row, task: TaskConfig) -> Row:
    """The row with its prompt under the task's first name for one. A mapping in `task.columns` is never overruled."""
    if not row.mapped.isdisjoint(task.PROMPT):
        return row
    parts, unused = _prompt_columns(tuple(row.names), task.PROMPT, task.KEEPS_COLUMNS)
    for name in unused:
        if row.has(name) and name not in task.COLUMNS:
            mapping = f"task.columns: {{prompt: [{row.names[name]}, {row.find(*task.PROMPT)}]}}"
            row.file_notes.append(f"the column {row.names[name]!r} is not part of the prompt; {mapping} would join it")
    return joined(row, task.PROMPT[0], [row.names[name] for name in parts]) if parts else row


@functools.lru_cache(maxsize=64)
def _prompt_columns(
    names: Sequence[str], own: Sequence[str], keeps_columns: bool
) -> tuple[Sequence[str], Sequence[str]]:
    """The columns to join, if any, and those that look like a part of the prompt and are left out."""
    usual = [name for name in own if name in names]
    if usual == ["question"] and "body" in names and not keeps_columns:  # SVAMP
        return ("body", "question"), ()
    if usual:
        return (), [name for name in _CONTEXTS if name in names] if usual[0] in ("question", "problem") else ()
    if "nums" in own:
        return list(filter(_NUMBERED.fullmatch, names)), ()
    return next(([name for name in group if name in names] for group in _OTHER_PROMPTS if group[0] in names), ()), ()


def joined(row: Row, ours: str, columns: Sequence[str]) -> Row:
    """The row with these columns of the file as one, under our name for it. Empty cells are left out."""
    name, cells = " + ".join(columns), row.cells
    if len(columns) > 1:
        parts = (_as_text(row, column) for column in columns)
        cells = {**cells, name: "\n\n".join(filter(None, parts))}
    names: Mapping[str, str] = {**row.names, ours: name}
    return Row(row.place, cells, names, row.mapped | {ours}, row.notes, row.file_notes)


def _as_text(row: Row, column: str) -> str:
    """A list, such as a question's options, takes a line for each item."""
    value = row.cells[column]
    if isinstance(value, dict) and all(isinstance(part, list) for part in value.values()):  # HotpotQA's titles and text
        value = list(zip(*value.values(), strict=False))
    items = [item for item in _leaves(value) if item == item]  # NaN is an empty cell
    return "\n".join(row.checked(column, str(item) if type(item) in (int, float) else item).strip() for item in items)


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list | tuple) else [value]
