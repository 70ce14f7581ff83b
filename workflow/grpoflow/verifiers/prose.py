"""What the constraints count in a response. Everything here takes linear time."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

_SENTENCE_END = re.compile(r"(?<![.!?])[.!?]++[\"'\u201d\u2019)\]*]*+\s++")
_NOT_AN_END = re.compile(r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|vs|[A-HJ-Z]|[A-Za-z]\.[A-Za-z])|\n *[0-9]{1,2})\Z")


def count_sentences(text: str) -> int:
    """A sentence ends at `.`, `!` or `?` and a space, but not after a title, an initial or a list's number."""
    text = "\n" + text
    count = start = 0
    for end in _SENTENCE_END.finditer(text):
        if not (end[0].rstrip() == "." and _NOT_AN_END.search(text, max(end.start() - 8, 0), end.start())):
            count += any(map(str.isalnum, text[start : end.start()]))
            start = end.end()
    return count + any(map(str.isalnum, text[start:]))


def count_word(text: str, word: str) -> int:
    """How often a word or phrase stands by itself, in any case."""
    return len(re.findall(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE))


def count_placeholders(text: str) -> int:
    """Such as [address]."""
    return len(re.findall(r"\[[^\[\]\n]*+\]", text))


def count_highlights(text: str) -> int:
    """Such as *this* or **this**."""
    found = re.findall(r"\*([^*\n]*+)\*", text) + re.findall(r"\*\*([^*\n]*+)\*\*", text)
    return sum(bool(inside.strip()) for inside in found)


def has_all(text: str, words: list[str]) -> bool:
    """Whether each word occurs, in any case, even inside a longer one."""
    return all(word.lower() in text.lower() for word in words)


def has_title(text: str) -> bool:
    """Such as <<this>>."""
    return any(line.partition("<<")[2].rpartition(">>")[0].strip("<> \t") for line in text.split("\n"))


def is_quoted(text: str) -> bool:
    """Whether double quotation marks enclose the text."""
    return len(text) > 1 and text[0] == text[-1] == '"'


def is_json(text: str) -> bool:
    """Whether the whole text is JSON."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def divided(text: str, divider: str) -> list[str]:
    """The parts between dividers, or none if one in the middle is empty."""
    parts = [part.strip() for part in text.split(divider)]
    return list(filter(None, parts)) if all(parts[1:-1]) else []


def has_two_responses(text: str) -> bool:
    """Whether six asterisks divide two texts that differ."""
    parts = divided(text, "******")
    return len(parts) == len(set(parts)) == 2


def languages() -> list[str]:
    """The codes of the languages that can be told apart."""
    return list(_detectors().get_lang_list())


def is_in(text: str, language: str) -> bool:
    """Whether the text is in a language. One without letters is in none."""
    from langdetect import LangDetectException  # type: ignore[import-untyped]

    detector = _detectors().create()
    detector.append(text[:10_000].lower())  # it skips words in capitals
    try:
        return bool(detector.detect() == language)
    except LangDetectException:
        return False


@cache
def _detectors() -> Any:
    from langdetect import PROFILES_DIRECTORY, DetectorFactory

    factory = DetectorFactory()
    factory.load_json_profile([path.read_text("utf-8") for path in sorted(Path(PROFILES_DIRECTORY).iterdir())])
    factory.set_seed(0)
    return factory
