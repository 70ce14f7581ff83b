"""Finds the final answer in a completion or a worked solution."""

import re
from collections.abc import Iterator

from grpoflow.verifiers.math_notation import NUMBER, SCALES, prose_words
from grpoflow.verifiers.math_units import is_unit
from grpoflow.verifiers.tags import last_answer

MAX_ANSWER = 1000

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*+")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^$\s]*")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\],; ]|\\q?quad|\\text|[{}]|or|and|maybe)*+")
_HASHES = re.compile(r"####++\s*+([^\n]*+)")
_OR = r"(?:(?: [a-z]++)?,? (?:or|and|maybe|or maybe) |[,;]\s?)"
_GUESSES = re.compile(rf"(?<![\w.,])(?>{NUMBER})(?:(?:{_OR}{NUMBER})++|(?:\s++{NUMBER}){{2,}}+)[A-Za-z .!?]*+\Z")
_ANNOUNCEMENT = re.compile(
    r"(?:(?i:\banswer(?: [a-z]++){0,6}? is\b\**+:?|\b(?:answer|ans)\**+ ?[:=])"
    r"|(?:^|(?<=[.!?] ))\**+(?:A|Result)\**+:)[\s*]*+",
    re.MULTILINE,
)
# Words too short for `prose_words`, which takes two letters for a product of variables.
_SHORT_PROSE = re.compile(r"\A=|(?:\A|[ ,])(?i:so|it|ok|we|he|be|if|oh|hm|um|I(?=['\u2019][a-z]))(?![\w^(]| ?[-+*/=^])")
_SENTENCE = re.compile(r"[^\n]*?(?=[.!] ++[A-Z]|[.!]?\**+[ \t]*+(?:\n|\Z))")
# A dollar sign before a digit opens a price and cannot close a formula.
_PIECE = re.compile(
    r"(?P<formula>\$\$[^$]{1,1000}+\$\$|\\\[.{1,1000}?\\\]|\\\(.{1,1000}?\\\)|(?<![\\0-9])\$[^$\n]{1,1000}+\$(?![0-9]))"
    r"|\n|(?:(?!\\[(\[])[^\s=])++|=",
    re.DOTALL,
)
_HAS_VALUE = re.compile(r"(?<![A-Za-z0-9]{2})[0-9]|[\u03c0\u221e\u00bc-\u00be]|\\(?:pi|infty)")
_OPERATOR = re.compile(r"[-+*/^=x\u00d7\u00f7\u00b7\u00b1\u2212\u221a]|\\(?:times|cdot|div|pm)")
_ARITHMETIC = re.compile(r"(?:[-+*/x0-9.,() ]|\\(?:times|cdot|div))++")
_FRACTION = re.compile(r"(?:[0-9]++ )?[0-9]++/[0-9]++")
_SUFFIXES = {*SCALES, "percent", "%", "squared", "cubed", "factorial", "am", "pm", "a.m", "p.m", "pi", "tenth", "third"}


def final_answer(text: str) -> str | None:
    """What the last marker holds, or None if there is no marker."""
    found = [marker for marker in (last_answer(text), _last_boxes(text), _last_hashes(text)) if marker]
    return max(found)[1] if found else None


def announced_answer(text: str) -> str | None:
    """The rest of the sentence after the last "The answer is", "Answer:" or "A:", if there is one."""
    if not (announcements := list(_ANNOUNCEMENT.finditer(text))):
        return None
    rest = text[announcements[-1].end() :][: MAX_ANSWER + 1]
    return next(_SENTENCE.finditer(rest))[0].strip("* ") or None


def is_unworked(answer: str, marked: bool) -> bool:
    """Whether an answer is arithmetic on plain numbers that is yet to be worked out, such as `15 + 11`.

    A `marked` product or quotient is not, since factors and fractions are usual forms of a final answer.
    """
    last = answer.rstrip(" =?.").rpartition("=")[2].strip(' "()').lstrip("-+")
    if not _ARITHMETIC.fullmatch(last) or _FRACTION.fullmatch(last):
        return False
    return bool(re.search(r"[0-9)] ?[-+]" if marked else r"[0-9)] ?[-+*/x\\]", last))


def is_bare(text: str) -> bool:
    """Whether a text without a marker is an answer and no more, so that it must be read whole."""
    return not ("\n" in text or prose_words(text) or _SHORT_PROSE.search(text) or announced_answer(text))


def unmarked_answer(text: str) -> str:
    """The answer in prose without a marker: the expression that it announces, or else its last one. May be empty."""
    end = text[-MAX_ANSWER:].replace("$", "").replace("*", "")
    if guesses := _GUESSES.search(end):
        return ", ".join(dict.fromkeys(re.findall(NUMBER, guesses[0])))
    text = re.sub(r"<<[^<>\n]*+>>", "", text)  # GSM8K's calculator notes, which models imitate
    if announced := announced_answer(text):
        if not prose_words(announced):
            return announced
        if found := _expression(announced, last="=" in announced):
            return found
    return _expression(text[-4 * MAX_ANSWER :], last=True) or announced or ""


def _expression(text: str, last: bool) -> str:
    """The first or last formula or number, with the operands joined to it and any unit or scale after it."""
    pieces: list[str] = []
    valued: list[int] = []
    for found in _PIECE.finditer(text):
        is_formula = bool(found["formula"]) and not (found[0][0] == "$" and prose_words(found[0]))
        for piece in [found[0]] if is_formula or not found["formula"] else found[0].split():
            if is_formula or _HAS_VALUE.search(piece):
                valued.append(len(pieces))
            pieces.append(piece)
    if not valued:
        return ""

    def is_operand(index: int) -> bool:
        return index in valued or (0 <= index < len(pieces) and bool(re.fullmatch(r"\(?[a-z][).,]*", pieces[index])))

    def joined(left: int) -> bool:
        """Whether this piece and the next are one number, as in "2 400" and "1 1/2"."""
        pair = " ".join(pieces[max(left, 0) : left + 2])
        return bool(re.fullmatch(r"\D?[0-9]{1,3} (?:[0-9]{3}|[0-9]++/[0-9]++)\W*", pair))

    start = end = valued[-1 if last else 0]
    while (step := joined(start - 1)) or (is_operand(start - 2) and _OPERATOR.fullmatch(pieces[start - 1])):
        start -= 1 if step else 2
    while (step := joined(end)) or (is_operand(end + 2) and _OPERATOR.fullmatch(pieces[end + 1])):
        end += 1 if step else 2
    following = "".join(pieces[end + 1 : end + 2]).rstrip(".,;!?)*")
    if pieces[end][-1] not in ".,;!?" and following != "in":
        end += following.lower().removesuffix("s") in _SUFFIXES or is_unit(following)
    start -= start > 0 and pieces[start - 1] in ("not", "negative", "\u221a")
    return _trimmed(" ".join(pieces[start : end + 1]))


def _trimmed(expression: str) -> str:
    """Without the punctuation and emphasis of the sentence around it, and without a calculation that leads to it."""
    expression = re.sub(r"\A[A-Za-z]{2,}:|(?<=[0-9])-[a-z]{3,}\S*\Z", "", expression.strip("*_`\"'#.,;:!?\n"))
    if expression.count("(") != expression.count(")") and "[" not in expression and "]" not in expression:
        expression = expression.removeprefix("(").removesuffix(")").rstrip(".")
    if re.fullmatch(r"\$.*\$|\\[(\[].*\\[)\]]", expression, re.DOTALL) and expression.count("$") in (0, 2, 4):
        expression = re.sub(r"\A(?:\$\$?|\\[(\[])(.*?)(?:\$\$?|\\[)\]])\Z", r"\1", expression, flags=re.DOTALL)
    *sides, value = expression.split("=")
    if (
        sides
        and value.strip(" {}") == "0"
        and re.search(r"[A-Za-z]", re.sub(r"(?<=[0-9]) ?x ?(?=\$?[0-9])", "", sides[-1]))
    ):
        return f"{sides[-1].strip()} = 0"  # which may be an equation that is still to be solved
    return value.strip()


def _last_boxes(text: str) -> tuple[int, str] | None:
    """The last box. Boxes with only a comma, "or" or the like between them are one answer: a list."""
    answers: list[str] = []
    start = end = 0
    while box := _BOX.search(text, end):
        if not _BETWEEN_BOXES.fullmatch(text, end, box.start()):
            answers = []
        start, end = box.start(), _end_of_box(text, box.end())
        content = text[box.end() : end] if end <= len(text) else ""
        content = content[1:-1] if content.startswith("{") else content.rstrip(".,")
        answers.append(content.strip())
    return (start, ", ".join(dict.fromkeys(filter(None, answers)))) if answers else None


def boxes(text: str) -> Iterator[tuple[int, str]]:
    """Where each whole box starts, and what it holds."""
    end = 0
    while (box := _BOX.search(text, end)) and (end := _end_of_box(text, box.end())) <= len(text):
        yield box.start(), text[box.end() : end]


def _end_of_box(text: str, start: int) -> int:
    """Past the end of the text if the box is never closed."""
    if not text.startswith("{", start):
        return next(_UNBRACED.finditer(text, start)).end()
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.end()
    return len(text) + 1


def _last_hashes(text: str) -> tuple[int, str] | None:
    """The last `####` that is not a Markdown heading, which has words in it and text below it."""
    end = len(text.rstrip())
    found = [line for line in _HASHES.finditer(text) if line.end() >= end or not prose_words(line[1])]
    return (found[-1].start(), found[-1][1].partition("</answer>")[0].strip()) if found else None
