"""Problems with a final answer: GSM8K, MATH, Minerva, OlympiadBench, verl's layout, and data for SFT."""

import re
from typing import Any

from grpoflow.config.tasks import MathGoldSettings, MathTaskConfig
from grpoflow.data.entries import Reading, prompt_of
from grpoflow.data.rows import Row
from grpoflow.tasks.checked import CheckedTask
from grpoflow.verifiers import Reference, mathematics
from grpoflow.verifiers.math_answers import final_answer
from grpoflow.verifiers.math_golds import is_worked_solution
from grpoflow.verifiers.math_notation import prose_words

_GOLDS = ("answer", "solution", "ground_truth", "reward_model", "final_answer")
_NESTED = ("ground_truth", "solution", "target", "answer")  # some copies of MATH have lost the backslashes of `target`
_LIST_AS_TEXT = re.compile(r"""\[\s*["'].*["']\s*\]""", re.DOTALL)
_DECIMAL_COMMA = re.compile(r"(\D{0,4}?)([0-9]{1,3}(?:[. \u00a0\u202f][0-9]{3})++|[0-9]++)(?:,([0-9]++))?(\D*+)")
#: Golds as a spreadsheet leaves them, which may not mean what they are read as.
_DOUBTS = {
    r"[^\w(\[{\\]{0,3}(?:0,[0-9]{3}|[0-9][0-9. \u00a0\u202f]*+,(?![0-9]{3}(?![0-9]))[0-9]++)[^0-9,)\]}]*+": (
        "is read as a list of two numbers; if its comma is a decimal one, set task.decimal_comma"
    ),
    r"-?[0-9]{1,3}(?:\.[0-9]{3}){2,}": "is not read as a number; if its points mark thousands, set task.decimal_comma",
    r"-?[1-9]\.[0-9]{5}E\+[0-9]{2}": "looks like a long number that a spreadsheet has rounded",
    r"[0-9]{1,2}-(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)": "looks like a fraction that became a date",
    r"None|none": "may be a missing value, and is read as a word",
}


class MathTask(CheckedTask):
    """Rewards the final answer."""

    @staticmethod
    def read(row: Row, config: MathTaskConfig) -> Reading:
        return Reading(prompt_of(row, *config.PROMPT), math_reference(row, config))


def math_reference(row: Row, config: MathGoldSettings | None = None) -> Reference:
    """The gold answer: a column of a usual name, or else Alpaca's `output`, or else a chat's last turn."""
    name, gold = _gold(row)
    if isinstance(gold, str) and _LIST_AS_TEXT.fullmatch(gold.strip()):
        gold = row.parsed(name, gold)
    listed = gold if isinstance(gold, list) else [gold]
    golds = [_spelled(row, name, each, bool(config and config.decimal_comma)) for each in listed] or [""]
    if len(golds) == 1:
        bare = name == row.names.get("final_answer") and "final_answer" not in row.mapped
        return mathematics.reference(mathematics.without_dollars(golds[0]) if bare else golds[0])
    if not (config and config.gold_list):
        raise ValueError(
            f"{name} is a list, {gold!r:.60}; set task.gold_list to alternatives if any one of them is right, "
            "or to parts if an answer must give them all"
        )
    return mathematics.list_reference(golds, config.gold_list == "alternatives")


def _gold(row: Row) -> tuple[str, Any]:
    columns = [column for column in _GOLDS if column in row.names]
    if not columns:
        if row.has(*MathTaskConfig.PROMPT) and (reply := row.last_reply(*MathTaskConfig.PROMPT)) is not None:
            return "the last turn", reply
        if "output" in row.names:
            return row.find("output"), row.value("output")
    name = row.find(*(columns or _GOLDS))
    if len(columns) > 1 and row.mapped.isdisjoint(columns) and _is_explanation(row, name):
        others = [column for column in columns if row.names[column] != name]
        name = row.find(*others) if row.has(*others) or "final_answer" in others else name
    gold = row.cells[name]
    if name == row.names.get("reward_model"):  # verl keeps the gold inside, sometimes a level further down
        gold = row.structured("reward_model")
    while isinstance(gold, dict):
        if not (keys := [key for key in _NESTED if key in gold]):
            raise ValueError(f"{name} has none of the keys {', '.join(_NESTED)}")
        gold = gold[keys[0]]
    return name, gold


def _is_explanation(row: Row, name: str) -> bool:
    """Whether a cell explains an answer that it does not mark, as OlympiadBench's `solution` does."""
    cell, is_solution = row.cells[name], name == row.names.get("solution")
    if isinstance(cell, list) or (isinstance(cell, str) and _LIST_AS_TEXT.fullmatch(cell)):
        return is_solution
    if not isinstance(cell, str) or final_answer(cell) is not None:
        return False
    return bool(prose_words(cell)) if is_solution else is_worked_solution(cell)


def _spelled(row: Row, name: str, gold: Any, decimal_comma: bool) -> str:
    """One gold as text, with a note on the row if its spelling is ambiguous."""
    if not isinstance(gold, str | None):
        try:
            return mathematics.gold_text(gold)
        except ValueError:
            pass
    text = row.checked(name, gold).strip()
    if decimal_comma and (number := _DECIMAL_COMMA.fullmatch(text)) and not re.search(r"[(\[{]|^0\.", text):
        before, whole, decimals, after = number.groups()
        return before + re.sub(r"\D", "", whole) + (f".{decimals}" if decimals else "") + after
    if len(text) < 40:
        row.notes.extend(f"the gold {text!r} {why}" for form, why in _DOUBTS.items() if re.fullmatch(form, text))
    return text
