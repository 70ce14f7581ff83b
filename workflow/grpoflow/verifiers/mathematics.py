"""The final answer of a math problem, compared with the gold one.

A reference keeps the gold as the data spells it. Notation is rewritten only here, so stored rows need no migration.
"""

import re
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real

from grpoflow.core.records import PASS
from grpoflow.verifiers.interface import Reference, Verdict, verdict
from grpoflow.verifiers.math_answers import (
    MAX_ANSWER,
    announced_answer,
    final_answer,
    is_bare,
    is_unworked,
    unmarked_answer,
)
from grpoflow.verifiers.math_forms import same_form
from grpoflow.verifiers.math_languages import in_ascii, with_digits
from grpoflow.verifiers.math_notation import NUMBER, is_plain, prose_words, to_latex, value_of
from grpoflow.verifiers.math_pool import MathPool
from grpoflow.verifiers.math_units import Quantity, changes_a_number, is_word, split_unit, units_agree
from grpoflow.verifiers.tags import last_answer, outside_thinking

REASONS = ("no_answer", "wrong", "timeout", "error")

_OWN_NUMBER = re.compile(rf"(?<![\w.]){NUMBER}(?!\w)")
_DECIMAL_COMMA = re.compile(r"-?[0-9]++,[0-9]++")
#: An option's letter before its value, as in `\text{(B)} 42`, with no second option after it.
_OPTION = re.compile(
    r"(?P<open>\\text\{ ?)?\((?P<letter>[A-E])\) ?+(?P<closed>\})?+ ?+(?!.*\([A-E]\))(?P<value>[^-+*/^=}].*|-[0-9\\].*)"
)
_TEXT = re.compile(r"\\text\{([^{}]*+)\}")
_LEAD_IN = re.compile(r"(?:\\text\{[A-Za-z':, ]++\} ?|[A-Za-z':,]++ )++(?=[-0-9\u20ac\u00a3]|\\(?:\$|frac|sqrt))")
_VERB = re.compile(r"\b(?:is|are|was|were|be|has|have|had|equals?|gets?|makes?|costs?|needs?|takes?)\b")
_SEPARATOR = re.compile(
    r"\\text\{ ?(?:and|or) ?\}|\b(?:and|or)\b(?=.*[0-9])|;|(?<![0-9]),|,(?![0-9]{3}(?![0-9]))|[(\[{]|[)\]}]"
)


def reference(gold: str) -> Reference:
    """From a bare answer, or a solution with `####`, `\\boxed{}` or a closing phrase such as "A: 18"."""
    if not isinstance(gold, str):
        raise ValueError(f"the answer must be text, not {gold!r}")
    marked = gold if is_plain(gold) else final_answer(gold)
    return {"verifier": "math", "answer": _concluded(gold.strip()) if marked is None else marked}


def gold_text(gold: object) -> str:
    """A gold that is a number, written out without an exponent."""
    if isinstance(gold, bool) or not isinstance(gold, str | Real | Decimal):
        raise ValueError(f"the answer must be text or a number, not {gold!r:.60}")
    return gold if isinstance(gold, str) else str(gold) if "/" in str(gold) else f"{Decimal(str(gold)):f}"


def list_reference(golds: Sequence[str], alternatives: bool) -> Reference:
    """From several golds, of which a completion must give any one (`alternatives`) or else all."""
    answers = [without_dollars(reference(gold)["answer"]) for gold in golds]
    if not alternatives:
        return {"verifier": "math", "answer": ", ".join(answers) if all(answers) else ""}
    first, *others = list(dict.fromkeys(filter(None, answers))) or [""]
    return {"verifier": "math", "answer": first} | ({"alternatives": others} if others else {})


def without_dollars(gold: str) -> str:
    """A formula without its delimiters, unless they show that the `m` of `$2 m$` is a variable."""
    inside = re.fullmatch(r"\$++([^$]++)\$++\.?", gold)
    return inside[1].strip() if inside and read_gold(inside[1]) == read_gold(gold) else gold


def golds_of(reference: Reference) -> list[str]:
    """Every answer that a reference accepts. An earlier release stored some worked solutions whole."""
    return [_concluded(gold) for gold in (reference["answer"], *reference.get("alternatives", ()))]


def check(reference: Reference, text: str, pool: MathPool) -> Verdict:
    """Judge a completion by what stands outside its thinking."""
    text = outside_thinking(text).strip()
    tagged, golds = last_answer(text), golds_of(reference)
    formatted = bool(tagged and re.search(r"\w", tagged[1]) and not prose_words(tagged[1]))
    answer = final_answer(text)
    marked = answer is not None
    if answer is None:
        text = in_ascii(with_digits(text)).strip()
        alone = text in golds or is_bare(text)
        answer = text if alone or re.fullmatch(r"[A-Za-z]++\.?", text) else unmarked_answer(text)
    reasons = [compare(gold, answer, pool, marked) for gold in golds]
    return verdict(PASS if PASS in reasons else reasons[0], formatted)


def compare(gold: str, answer: str, pool: MathPool, marked: bool = True) -> str:
    """`PASS`, or why an answer is not the gold. Only what cannot be settled as text goes to a worker."""
    if not answer or len(answer) > MAX_ANSWER:
        return "no_answer"
    if is_plain(gold) and (is_plain(answer) or (marked and "." in gold and _DECIMAL_COMMA.fullmatch(answer))):
        return _compare_values(gold, answer if is_plain(answer) else answer.replace(",", "."), pool)
    if len(gold) > MAX_ANSWER:
        return "wrong"
    gold_latex, latex = (to_latex(in_ascii(with_digits(each))) for each in (gold, answer))
    if (option := _OPTION.fullmatch(latex)) and not _OPTION.match(gold_latex):
        value = option["value"].removesuffix("}") if option["open"] and not option["closed"] else option["value"]
        latex = option["letter"] if _spelling(gold_latex) in tuple("ABCDE") else to_latex(value)
    if {_brackets(gold_latex), _brackets(latex)} == {"set", "ordered"}:
        return "wrong"
    if (same := same_form(gold_latex, latex)) is not None:
        return PASS if same else "wrong"
    wanted = read_gold(gold)
    given = _quantity(latex if prose_words(wanted.value) else _without_lead_in(latex, "=" not in gold), False)
    if not given.value:
        return "no_answer"
    # `15 + 11` has the value 26, and a policy that is paid for it learns to repeat the question.
    if not units_agree(wanted.units, given.units) or (is_plain(wanted.value) and is_unworked(given.value, marked)):
        return "wrong"
    reason = _compare_values(wanted.value, given.value, pool)
    if reason == "wrong" and bool(wanted.units) != bool(given.units):
        # What was taken for a unit on one side may be a variable on the other, as with "2 m" and "2m".
        return _compare_values(gold_latex, latex, pool)
    return reason


def read_gold(gold: str) -> Quantity:
    """A gold's value as LaTeX, and its unit. Between dollar signs, a letter is a variable."""
    latex = to_latex(in_ascii(with_digits(gold)))
    is_sentence = bool(_VERB.search(latex))
    return _quantity(_without_lead_in(latex, True) if is_sentence else latex, bool(re.match(r"\$.*\$|\\\(", gold)))


def reveals(reference: Reference, text: str) -> bool:
    """Whether a gold answer stands in the text by itself. The numbers of a numbered list do not count."""
    text = text if text.isascii() else f"{text}\n{in_ascii(text)}"
    text = re.sub(r"(?im)^[ \t]*+(?:step )?[0-9]{1,2}[.):](?= +\S)", "", text)

    def stands(gold: str) -> bool:
        if is_plain(gold):
            return any(value_of(number) == value_of(gold) for number in _OWN_NUMBER.findall(text))
        return bool(gold and re.search(rf"(?<!\w){re.escape(gold)}(?!\w)", text))

    return any(map(stands, golds_of(reference)))


def _concluded(gold: str) -> str:
    """The answer that a worked solution announces in its last lines, or else the gold as it is."""
    if ":" not in gold and "nswer" not in gold.lower():
        return gold
    return announced_answer("\n".join(gold.split("\n")[-3:])) or gold


def _compare_values(gold: str, answer: str, pool: MathPool) -> str:
    if is_plain(gold) and is_plain(answer):
        if value_of(gold) == value_of(answer):
            return PASS
        if not re.search(r"\.[0-9]{5}", f"{gold} {answer}"):  # a longer decimal may be the other one, rounded
            return "wrong"
    if _spelling(gold) == _spelling(answer):
        return PASS
    return pool.compare(gold, answer, marked=True)


def _spelling(latex: str) -> str:
    """Equal spellings are equal answers. The letter of a multiple-choice option may have either case."""
    if option := re.fullmatch(r"(?:\\text\{)? ?\(?([A-Ea-e])[). ]*+\}?", latex):
        return option[1].upper()
    return re.sub(r" ?([-+=]) ?", r"\1", latex)


def _brackets(latex: str) -> str | None:
    """Whether several items stand in a set's braces, or in order as in a point or an interval."""
    for kind, form in (("set", r"\\\{([^|:]*)\\\}"), ("ordered", r"[(\[](.*)[)\]]")):
        if (inside := re.fullmatch(form, latex)) and "\\mid" not in latex and len(_items(inside[1])) > 1:
            return kind
    return None


def _without_lead_in(latex: str, may_drop_equation: bool) -> str:
    """`She has 18 eggs` and `Total cost = 18` from the number on."""
    left, _, right = latex.rpartition("=")
    words = _TEXT.sub(r" \1 ", left)
    if may_drop_equation and any(map(is_word, prose_words(words))) and not re.search(r"\^|[0-9][a-z]\b", words):
        return right.strip()
    lead_in = _LEAD_IN.match(latex)
    words = _TEXT.sub(r" \1 ", lead_in[0]) if lead_in else ""
    if lead_in and not changes_a_number(words) and any(is_word(word) or word == "is" for word in prose_words(words)):
        return latex[lead_in.end() :]
    return latex


def _quantity(latex: str, letters_are_variables: bool) -> Quantity:
    """The items of a list lose their unit only if they share it, since `2 hours, 30 minutes` is no list of two."""
    items = _items(latex)
    split = [split_unit(item, letters_are_variables) for item in items]
    units = {item.units for item in split if item.units}
    if len(units) > 1:
        return Quantity(latex)
    values = (item.value.replace(",", "") if is_plain(item.value) else _as_word(item.value) for item in split)
    return Quantity(", ".join(values), frozenset().union(*units))


def _items(latex: str) -> list[str]:
    """The parts between the commas that stand outside brackets and numbers."""
    items, start, depth = [], 0, 0
    for found in _SEPARATOR.finditer(latex):
        depth += (found[0] in "([{") - (found[0] in ")]}")
        if depth == 0 and found[0] not in ")]};":
            items.append(latex[start : found.start()])
            start = found.end()
    return [item.strip() for item in (*items, latex[start:]) if item.strip()]


def _as_word(item: str) -> str:
    """Words as one symbol each. math-verify would multiply their letters, and find `east` equal to `seat`."""

    def symbol(found: re.Match[str]) -> str:
        words = re.findall("[A-Za-z]+", _TEXT.sub(r" \1 ", found[0]))
        if len("".join(words)) > 1 and ("\\" in found[0] or any(map(is_word, words))):
            return rf"\text{{{''.join(words).lower()}}}"
        return found[0]

    phrase = r"(?:\\text\{[A-Za-z' .-]++\}|[A-Za-z']++|(?<=[a-z]{3})-(?=[a-z]{3})| )++"
    return re.sub(rf"(?:\A|(?<=\A[(\[])|(?<=,)){phrase}(?=,|[)\]]?\Z)", symbol, item)
