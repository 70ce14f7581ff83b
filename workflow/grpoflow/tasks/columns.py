"""What tasks read alike in a row: its gold, its other columns, SFT's answer, and a begun reply."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from grpoflow.config.tasks import TaskConfig
from grpoflow.data.layouts import GOLD_COLUMN
from grpoflow.data.rows import Row
from grpoflow.verifiers.math_answers import announced_answer, final_answer

_NESTED = ("ground_truth", "solution", "target", "answer")  # some copies of MATH have lost the backslashes of `target`
_OPEN_ENDS, _LONGEST_START = (":", ",", "=", "{", "(", "...", "\u2026", "\uff1a", " is"), 300
# A worked solution comes before a bare answer.
_DEMONSTRATIONS = (
    "completion",
    "response",
    "output",
    "solution",
    "canonical_solution",
    "code",
    "answer",
    "final_answer",
)


def gold_cell(row: Row, *columns: str, leaves: Collection[str] = ()) -> tuple[str, Any]:
    """Where a row's gold is, and its value. An object is opened, unless it has one of the keys `leaves`."""
    name = row.find(*columns)
    gold = row.cells[name]
    if name == row.names.get("reward_model"):  # verl keeps the gold inside, sometimes a level further down
        gold = row.structured("reward_model")
    while isinstance(gold, dict) and gold.keys().isdisjoint(leaves):
        if not (keys := [key for key in _NESTED if key in gold]):
            advice = "put the answer into a column of its own, or check it by a reward of yours under task.kind: custom"
            raise ValueError(f"{name} is an object, with the keys {', '.join(map(str, gold)):.200}; {advice}")
        name, gold = f"{name}.{keys[0]}", gold[keys[0]]
    return name, gold


def begun_reply(row: Row, task: TaskConfig, reference: Mapping[str, Any] | None) -> str:
    """The start of a reply with which a row's chat ends, for the policy to continue. A whole reply is an answer."""
    text, is_open = row.reply_at_end(*task.PROMPT) if row.has(*task.PROMPT) and not task.environment else ("", False)
    if is_open or not (text and any(map(GOLD_COLUMN.search, row.names))):
        return text if is_open else ""
    is_open = text.rstrip().endswith(_OPEN_ENDS) or text.count("```") % 2 == 1
    is_open |= any(text.count(f"<{tag}>") > text.count(f"</{tag}>") for tag in ("think", "answer"))
    # A short turn that gives no answer, where the gold shows what one would look like, is a start too.
    if (gold := (reference or {}).get("answer")) and len(text) < _LONGEST_START and not is_open:
        gives_answer = final_answer(text) or announced_answer(text) or re.search(r"[0-9]\W*\Z", text)
        is_open = not (gives_answer or re.search(rf"(?i)(?<!\w){re.escape(gold)}(?!\w)", text) or len(text.split()) < 3)
    if is_open:
        row.file_notes.append("the chat ends with the start of a reply, which the policy continues")
    return text if is_open else ""


def other_columns(row: Row) -> dict[str, Any]:
    """Every column but the prompt, under its own name and any that `task.columns` gives it."""
    skipped = {row.names.get(name) for name in ("prompt", "completion", "truncated")}
    cells = {name.strip(): value for name, value in row.cells.items() if name not in skipped and name.strip()}
    cells |= {name: row.value(name) for name in row.mapped - {"prompt"}}
    plain = {name: value.replace("\r\n", "\n") if isinstance(value, str) else value for name, value in cells.items()}
    return dict(sorted(plain.items()))


def demonstration_of(row: Row, task: TaskConfig, reference: Mapping[str, Any], is_begun: bool) -> str:
    """The mapped column, or else a chat's last turn if that is the assistant's, or else a column of a usual name."""
    is_mapped = "demonstration" in row.names
    if not (is_mapped or is_begun) and row.has(*task.PROMPT) and (turn := row.last_reply(*task.PROMPT)):
        return turn
    columns = ("demonstration",) if is_mapped else _DEMONSTRATIONS
    if reference.get("verifier") in ("choice", "qa") and not (is_mapped or row.has(*_DEMONSTRATIONS[:4])):
        return f"<answer>{reference['answer']}</answer>" if reference["answer"] else ""  # the cell may be an index
    if not row.has(*columns):
        return ""
    value = row.value(*columns)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        return _from_list([str(item).strip() for item in value], row.find(*columns) == row.names.get("solution"), task)
    # Code that continues its prompt begins with its indentation.
    return row.last_reply(*columns) or row.verbatim(*columns).strip("\n").rstrip()


def _from_list(items: list[str], are_steps: bool, task: TaskConfig) -> str:
    """The paragraphs of a solution, or golds: one of several alternatives, or all the parts."""
    if are_steps:
        return "\n\n".join(items)
    return ", ".join(items if getattr(task, "gold_list", None) == "parts" else items[:1])
