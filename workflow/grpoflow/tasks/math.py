"""Problems with a final answer: GSM8K, MATH, Minerva, OlympiadBench, verl's layout, and data for SFT."""

import re
from typing import Any

from grpoflow.config.tasks import MathGoldSettings, MathTaskConfig
from grpoflow.data.entries import Reading, prompt_of
from grpoflow.data.rows import Row
from grpoflow.tasks.checked import CheckedTask
from grpoflow.tasks.choice import options_of
from grpoflow.tasks.columns import gold_cell
from grpoflow.verifiers import Reference, mathematics
from grpoflow.verifiers.math_answers import final_answer
from grpoflow.verifiers.math_golds import is_worked_solution
from grpoflow.verifiers.math_notation import prose_words

_GOLDS = ("answer", "solution", "ground_truth", "reward_model", "final_answer")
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
        refuse_options(row, config)
        return Reading(prompt_of(row, *config.PROMPT), math_reference(row, config))


def refuse_options(row: Row, config: MathGoldSettings) -> None:
    """Refuse a question whose options the policy would not see, or whose gold is their index."""
    question = row.cells.get(row.names.get("question", ""))
    if not (isinstance(question, dict) and "choices" in question):
        if not row.has("choices", "options") or not str(row.value("choices", "options")).startswith(("[", "{")):
            return
        options, gold = options_of(row), row.value(*_GOLDS) if row.has(*_GOLDS) else ""
        is_index = type(gold) is int or (isinstance(gold, str) and gold.isdigit())
        is_index = is_index and 0 <= int(gold) < len(options) and str(gold) not in options.values()
        is_unseen = row.mapped.isdisjoint(config.PROMPT) and row.chat(*config.PROMPT) is None
        if not (options and (is_index or (is_unseen and str(gold).strip() in ("", *options)))):
            return
    raise ValueError("this is a question with options, and its gold names one of them; set task.kind: choice")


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
    return gold_cell(row, next(ours for ours in (*columns, *_GOLDS) if row.names.get(ours) == name))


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
