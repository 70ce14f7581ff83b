"""Short answers: exact match with any of a row's aliases after normalising both, and the F1 of their words."""

import calendar
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

from grpoflow.core.records import PASS
from grpoflow.verifiers.interface import Reference, Verdict, verdict
from grpoflow.verifiers.math_answers import MAX_ANSWER, announced_answer, final_answer
from grpoflow.verifiers.tags import outside_thinking

REASONS = ("no_answer", "wrong")

# A number keeps its sign and its point, C++ its pluses, and in Chinese and Japanese each character is a word.
_WORD = regex.compile(
    r"(?V1)(?:(?<!\w)-)?[0-9]++(?:\.[0-9]++)*+|[\p{Han}\p{Hiragana}\p{Katakana}]"
    r"|[[\p{L}\p{M}]--[\p{Han}\p{Hiragana}\p{Katakana}]]++[+#]*+"
)
_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_NUMBERS = {word: value for value, word in enumerate(f"{_UNITS} seventeen eighteen nineteen".split())}
_TENS = {word: 10 * n for n, word in enumerate(("twenty", "thirty", "forty", "fifty", "sixty", "seventy"), 2)}
_TENS |= {"eighty": 80, "ninety": 90}
_MONTHS = {own.lower(): name.lower() for name in calendar.month_name[1:] for own in (name, name[:3], name[:4])}


def reference(aliases: Sequence[str]) -> Reference:
    """Any one of `aliases` is right."""
    first, *others = list(dict.fromkeys(alias for alias in aliases if words_of(alias))) or [""]
    return {"verifier": "qa", "answer": first, "alternatives": others}


def words_of(answer: str) -> list[str]:
    """Without case, accents, punctuation and articles, with numbers in digits, and with a date in one order."""
    text = unicodedata.normalize(
        "NFKD", re.sub(r"\\(?:text|math)[a-z]*+", " ", answer).replace("&", " and ")
    ).casefold()
    text = regex.sub(r"(?<=\p{Latin})\p{M}++|['\u2019]|(?<=[0-9]),(?=[0-9]{3}\b)|(?<=[0-9])(?:st|nd|rd|th)\b", "", text)
    text = regex.sub(r"\p{Nd}", lambda digit: str(unicodedata.decimal(digit[0], 0)), text.replace("\u2212", "-"))
    found, words = _WORD.findall(re.sub(r"(?<=\b[a-z])\.(?=[a-z]\b)", "", text)), list[str]()
    for place, (before, word) in enumerate(zip(["", *found], found, strict=False), start=1):
        if before in _TENS and 0 < _NUMBERS.get(word, 0) < 10:
            words[-1] = str(_TENS[before] + _NUMBERS[word])
        elif word not in ("a", "an", "the") or place == len(found):  # as in "vitamin A"
            words.append(str((_NUMBERS | _TENS).get(word, word)))
    names = [word for word in words if not word.isdigit() and word != "of"]
    if len(names) == 1 and names[0] in _MONTHS and len(words) > 1:
        return sorted(_MONTHS.get(word, word) for word in words if word != "of")
    return words


def check(reference: Reference, text: str) -> Verdict:
    """The answer is the last marked one, or else the announced one, or else the whole text. `share` is its F1."""
    text = outside_thinking(text).strip()
    marked, announced = final_answer(text), announced_answer(text)
    # The announced sentence may end at an initial, as in "J. K. Rowling", so its whole line is tried too.
    line = announced and text[text.rfind(announced) :].partition("\n")[0]
    answers = [marked] if marked is not None else [announced, line] if announced and line else [text]
    given = [words for answer in answers if (words := words_of(answer[: MAX_ANSWER + 1]))]
    if not given:
        return verdict("no_answer", False)
    golds = list(map(words_of, (reference["answer"], *reference["alternatives"])))
    is_right = any(_spelling(gold) == _spelling(words) for gold in golds for words in given)
    share = max(_f1(gold, words) for gold in golds for words in given)
    return verdict(PASS if is_right else "wrong", marked is not None, share)


def _spelling(words: Sequence[str]) -> str:
    """Spaces count only between numbers, so that "Spider Man" is "Spiderman"."""
    return re.sub(r"(?<![0-9]) | (?![-0-9])", "", " ".join(words))


def _f1(gold: Sequence[str], given: Sequence[str]) -> float:
    return 2 * (Counter(gold) & Counter(given)).total() / (len(gold) + len(given))
