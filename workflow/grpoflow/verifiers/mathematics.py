"""The final answer of a math problem: finding it in a text, and comparing it with the gold one."""

import re
from decimal import Decimal

from grpoflow.core.records import PASS
from grpoflow.verifiers.interface import Reference, Verdict, verdict
from grpoflow.verifiers.math_pool import MathPool
from grpoflow.verifiers.tags import last_answer

REASONS = ("no_answer", "wrong", "timeout", "error")
MAX_ANSWER = 1000

_NUMBER = r"-?(?:[0-9]{1,3}(?:,[0-9]{3})++(?![0-9])|[0-9]++)(?:\.[0-9]++)?+"
_PLAIN = re.compile(_NUMBER)
_OWN_NUMBER = re.compile(rf"(?<![\w.]){_NUMBER}(?!\w)")
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*+")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_UNBRACED = re.compile(r"[^$\s]*")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\],; ]|\\q?quad|\\text|[{}]|or|and|maybe)*+")
_HASHES = re.compile(r"####++\s*+([^\n]*+)")
_LATEX_WORDS = re.compile(r"\\(?:text|mbox|math|begin|end|operatorname)[a-z]*+\{[^{}]*+\}|\\[a-zA-Z]++")
_WORD = re.compile(r"\b(?!(?:sqrt|sin|cos|tan|log|exp|pi)\b)(?:[A-Za-z]{3,}+|is|or)\b")
_NUMBER_IN_WORDS = re.compile(rf"(?:[A-Za-z':,]++\s++)*+\\?\$?({_NUMBER})(?:\s++[A-Za-z]{{2,}}+)*+\.?")
_CHANGES_A_NUMBER = re.compile(r"\b(?:not|or|than|minus|negative|sqrt|root|pi|squared|cubed|sin|cos|tan|log)\b", re.I)
_OR = r"(?:(?: [a-z]++)?,? (?:or|and|maybe|or maybe) |[,;]\s?)"
_GUESSES = re.compile(rf"(?<![\w.,])(?>{_NUMBER})(?:(?:{_OR}{_NUMBER})++|(?:\s++{_NUMBER}){{2,}}+)[A-Za-z .!?]*+\Z")


def reference(gold: str) -> Reference:
    """From a solution with `####` or `\\boxed{}`, or a bare answer."""
    if not isinstance(gold, str):
        raise ValueError(f"the answer must be text, not {gold!r}")
    marked = None if is_plain(gold) else final_answer(gold)
    return {"verifier": "math", "answer": gold.strip() if marked is None else marked}


def is_plain(answer: str) -> bool:
    """Whether an answer is a decimal number and no more."""
    return bool(_PLAIN.fullmatch(answer))


def final_answer(text: str) -> str | None:
    """What the last marker holds, or None if there is no marker."""
    found = [marker for marker in (last_answer(text), _last_boxes(text), _last_hashes(text)) if marker]
    return max(found)[1] if found else None


def check(reference: Reference, text: str, pool: MathPool) -> Verdict:
    """Judge a completion."""
    tagged = last_answer(text)
    formatted = bool(tagged and re.search(r"\w", tagged[1]) and not _has_words(tagged[1]))
    return verdict(_reason(reference["answer"], text.strip(), pool), formatted)


def reveals(reference: Reference, text: str) -> bool:
    """Whether the gold answer stands in the text by itself. The numbers of a numbered list do not count."""
    gold = reference["answer"]
    text = re.sub(r"(?im)^[ \t]*+(?:step )?[0-9]{1,2}[.):](?= +\S)", "", text)
    if is_plain(gold):
        return any(_value(number) == _value(gold) for number in _OWN_NUMBER.findall(text))
    return bool(gold and re.search(rf"(?<!\w){re.escape(gold)}(?!\w)", text))


def _reason(gold: str, text: str, pool: MathPool) -> str:
    answer = final_answer(text)
    if answer is None:
        if text == gold or not ("\n" in text or _has_words(text)):
            answer = text
        elif guesses := _GUESSES.search(text[-MAX_ANSWER:].replace("$", "").replace("*", "")):
            answer = ", ".join(dict.fromkeys(_PLAIN.findall(guesses[0])))
        else:
            return pool.compare(gold, text, marked=False)
    if not answer or len(answer) > MAX_ANSWER:
        return "no_answer"
    if is_plain(gold):
        if (worded := _NUMBER_IN_WORDS.fullmatch(answer)) and not _CHANGES_A_NUMBER.search(answer):
            answer = worded[1]
        if is_plain(answer) and "." not in gold + answer:
            return PASS if _value(answer) == _value(gold) else "wrong"
    return pool.compare(gold, answer, marked=True)


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def _has_words(text: str) -> bool:
    return bool(_WORD.search(_LATEX_WORDS.sub(" ", text)))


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
    found = [line for line in _HASHES.finditer(text) if line.end() >= end or not _has_words(line[1])]
    return (found[-1].start(), found[-1][1].partition("</answer>")[0].strip()) if found else None
