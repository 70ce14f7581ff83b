"""A row of any table, and its cells as the types that tasks ask for. No type is ever guessed."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from grpoflow.data.chats import Turn, is_templated, untemplated
from grpoflow.errors import UserError, suggest

MAX_ROW_CHARS = 10_000_000
MAX_DEPTH = 50
_NUMBER, _INTEGER, _FLAG = TypeAdapter[float](FiniteFloat), TypeAdapter(int), TypeAdapter(bool)
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")

T = TypeVar("T")

_CHAT = TypeAdapter(list[Turn])


def fold(name: str) -> str:
    """A column's name without the case and stray spaces that mean nothing."""
    return name.strip().casefold()


def no_column(place: str, names: Iterable[str], present: Iterable[str]) -> UserError:
    """The error for a table with none of these columns."""
    first, *others = names
    also = f" (or {', '.join(others)})" if others else ""
    return UserError(f"{place}: no column {first!r}{also}; {suggest(first, present)} (task.columns maps names)")


def check_nesting(place: str, value: Any) -> None:
    """Refuse lists and objects past `MAX_DEPTH`."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        holders = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not holders:
            return
        level = [item for holder in holders for item in holder]
    raise UserError(f"{place}: too deeply nested; the limit is {MAX_DEPTH} levels")


@dataclass(frozen=True, slots=True)
class Row:
    """Cells under the file's names. Methods take our names, and read the first of them that the row fills."""

    place: str
    cells: Mapping[str, Any]
    #: From our names, and from the folded names of all the file's columns, to the file's. Mapped ones come first.
    names: Mapping[str, str]
    mapped: frozenset[str] = frozenset()
    #: What its readers found doubtful in this row, and what they would say of any row of its file.
    notes: list[str] = field(default_factory=list)
    file_notes: list[str] = field(default_factory=list)

    def has(self, *columns: str) -> bool:
        """Whether any of these cells is filled."""
        return any(
            self.cells.get(self.names.get(column, "")) not in (None, "") for column in columns if column in self.names
        )

    def find(self, *columns: str) -> str:
        """The file's name for the first of these that is filled, or else is there."""
        present = [self.names[column] for column in columns if column in self.mapped]
        present = present or [self.names[column] for column in columns if column in self.names]
        if not present:
            raise no_column(self.place, columns, self.cells)
        return next((name for name in present if self.cells[name] not in (None, "")), present[0])

    def value(self, *columns: str) -> Any:
        """A cell as the file has it."""
        return self.cells[self.find(*columns)]

    def verbatim(self, *columns: str) -> str:
        """A cell that must be text. An empty cell is ''."""
        name = self.find(*columns)
        return self.checked(name, self.cells[name])

    def text(self, *columns: str) -> str:
        """The same without surrounding space."""
        return self.verbatim(*columns).strip()

    def checked(self, name: str, value: Any) -> str:
        """Some part of the row that must be text."""
        if value is not None and not isinstance(value, str):
            raise UserError(f"{self.place}: {name} must be text, not {value!r:.60}")
        text = (value or "").replace("\r\n", "\n")
        if len(text) > MAX_ROW_CHARS:
            raise UserError(f"{self.place}: a row may hold at most {MAX_ROW_CHARS:,} characters")
        if not text.isascii() and text.encode(errors="replace").decode() != text:
            raise UserError(f"{self.place}: {name} holds half of a Unicode surrogate pair")
        return text

    def structured(self, *columns: str) -> Any:
        """A list or an object. A text cell may spell it as JSON or Python does."""
        name = self.find(*columns)
        return self.parsed(name, self.cells[name])

    def parsed(self, name: str, value: Any) -> Any:
        """Some part of the row that must be a list or an object."""
        if not isinstance(value, str):
            return value
        for parse in (json.loads, ast.literal_eval):
            try:
                parsed = parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            check_nesting(self.place, parsed)
            return parsed
        raise UserError(f"{self.place}: {name} must be a JSON list or object, not {value!r:.60}")

    def chat(self, *columns: str) -> list[dict[str, str]] | None:
        """A cell's messages without the assistant's last turn, which is an answer. None if it is plain text."""
        name, messages = self.find(*columns), self._messages(*columns)
        if messages is None:
            return None
        while messages and messages[-1].role == "assistant":
            messages.pop()
        if messages and messages[-1].role != "user":
            raise UserError(f"{self.place}: {name} must end with a user's turn, not {messages[-1].role!r:.60}")
        return [{"role": turn.role, "content": self.checked(name, turn.content).strip()} for turn in messages]

    def last_reply(self, *columns: str) -> str | None:
        """The assistant's turn that ends a cell's chat, if the cell is a chat and ends with one."""
        messages = self._messages(*columns)
        if not messages or messages[-1].role != "assistant":
            return None
        return self.checked(self.find(*columns), messages[-1].content).strip()

    def reply_at_end(self, *columns: str) -> tuple[str, bool]:
        """The same turn with its trailing space, and whether a chat template's markers show it to be open."""
        value, messages = self.value(*columns), self._messages(*columns)
        if messages and messages[-1].role == "assistant":
            return self.checked(self.find(*columns), messages[-1].content).lstrip(), False
        text = value[0].get("content") if isinstance(value, list) and len(value) == 1 else value
        return (untemplated(text)[1], True) if isinstance(text, str) and is_templated(text) else ("", False)

    def _messages(self, *columns: str) -> list[Turn] | None:
        """Text that a chat template has written is a chat too, so that the model's template is applied only once."""
        name = self.find(*columns)
        value, turns = self.cells[name], None
        if isinstance(value, list) or (isinstance(value, str) and _CHAT_AS_TEXT.match(value)):
            turns = self._as(_CHAT, name, self.parsed(name, value), "messages, each with a role and text content")
            value = turns[0].content if turns else None
        if not (isinstance(value, str) and is_templated(value)):
            return turns
        inner, _ = untemplated(value)
        self.file_notes.append(f"{name} holds a chat template's markers, and is read as the chat that they mark")
        return [*inner, *(turns or [])[1:]]

    def number(self, column: str) -> float:
        """A cell that must be a finite number, or text that spells one with a decimal point."""
        return self._as(_NUMBER, column, self.value(column), "a number such as 3.5")

    def integer(self, column: str) -> int:
        """A cell that must be a whole number. `1.000` could be a thousand, and is refused."""
        value = self.value(column)
        if isinstance(value, str) and re.search(r"\.\d{3}\s*$", value):
            raise UserError(f"{self.place}: {column} {value!r:.60} is ambiguous; write it without separators")
        return self._as(_INTEGER, column, value, "a whole number")

    def flag(self, column: str) -> bool:
        """A cell that must be true or false. An empty or absent one is false."""
        return self.has(column) and self._as(_FLAG, column, self.value(column), "true or false")

    def _as(self, kind: TypeAdapter[T], name: str, value: Any, expected: str) -> T:
        try:
            return kind.validate_python(value.strip() if isinstance(value, str) else value)
        except ValidationError:
            raise UserError(f"{self.place}: {name} must be {expected}, not {value!r:.60}") from None
