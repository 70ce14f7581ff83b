"""Multiple choice: the letters that a text commits to, which must be the gold ones every time."""

import re
import string
import unicodedata
from collections.abc import Iterator, Sequence

from grpoflow.core.records import PASS
from grpoflow.verifiers.interface import Reference, Verdict, verdict
from grpoflow.verifiers.math_answers import MAX_ANSWER, boxes
from grpoflow.verifiers.tags import outside_thinking

REASONS = ("no_answer", "wrong", "several")
LETTERS = string.ascii_uppercase

_LATEX = re.compile(r"\\(?:text|math)[a-z]*+|\\(?:boxed|fbox|q?quad|left|right)\b|\\[ ,;:!()\[\]]|[{}$*~`]")
_TAGGED = re.compile(rf"<answer>(.{{0,{MAX_ANSWER}}}?)</answer>|^####++ *+(\S[^\n]*+)\s*\Z", re.DOTALL | re.MULTILINE)
_ANNOUNCED = re.compile(
    r"(?i:(?<!\bif the )(?<!\bif the correct )"
    r"\b(?:answers?|(?:correct|right|best|final) (?:options?|choices?|letter|one))"
    r"(?: [a-z]++){0,6}?[* ]{0,4}(?:(?<= )(?:is|are|would be)\b[* ]{0,3}:?|[:=])"
    r"|答案[是为為:]|故选|选择?(?=[ (]?[A-Z])|正解は|答えは|정답은"
    r"|\b(?:ответ|antwort|réponse|respuesta|resposta) ?:)\s*+"
)
_SENTENCE = re.compile(r"(?:[^\n.!?\u3002]|[.!?](?![\s*]))++[.!?\u3002]?")
#: "A" and "I" are also words, unless what follows could only follow a letter.
_LETTER = re.compile(
    r"(?<![A-Za-z0-9\\'\u2019])(?![AI] (?!(?:is|or|and|because|since|as|but|seems|was|would be)\b)[a-z]|I['\u2019])"
    r"[A-Z](?![A-Za-z0-9])"
)
_REASON = re.compile(r"(?i)\b(?:because|since|as|which|while|whereas)\b|因为")
_DENIAL = re.compile(
    r"(?i)\b(?:not|cannot|never|wrong|incorrect|false|neither|nor|out|than|unlike|eliminate\w*+)\b|n't|不是|错"
)
_BEFORE_A_PICK = re.compile(
    r"(?i)\b(?:is|'s|be|actually|maybe|perhaps|or|rather|instead|choose|pick|select|with|to|say|mean|meant)"
    r"[,:]? (?:option |choice )?\(?\Z"
)
_AFTER_A_PICK = re.compile(
    r"(?i)[\W_]*+\Z|\)? (?:is|seems|fits)(?: also| the)? (?:correct|right|best|better|answer|too)\b"
)


def reference(letters: str, options: Sequence[str] = ()) -> Reference:
    """`letters` are all the right ones. `options` are the texts of A, B and so on, where they are known."""
    return {"verifier": "choice", "answer": "".join(sorted(set(letters))), "options": list(options)}


def check(reference: Reference, text: str) -> Verdict:
    """Every marked or announced answer must be the gold, and nothing after the first may pick another letter."""
    text, reader = unicodedata.normalize("NFKC", outside_thinking(text))[-20 * MAX_ANSWER :], _Reader(reference)
    marked = [*boxes(text), *((found.start(), found[1] or found[2] or "") for found in _TAGGED.finditer(text))]
    announced = ((found.end(), reader.opening(text[found.end() :][:MAX_ANSWER])) for found in _ANNOUNCED.finditer(text))
    stated = sorted((place, own) for place, part in (*marked, *announced) if (own := reader.letters(part)))
    start, gold = stated[0][0] if stated else 0, set(reference["answer"])
    picks = [own for _, own in stated] or [reader.letters(reader.opening(text)) if reader.opens(text) else set()]
    picked = set().union(*picks, *reader.later_picks(text[start:]))
    if not picked:
        return verdict("no_answer", False)
    is_right = picked == gold and all(own in (gold, set()) for own in picks) and not reader.denies(text[start:], gold)
    return verdict(PASS if is_right else "several" if picked > gold else "wrong", bool(marked))


def _plain(text: str) -> str:
    return re.sub(r"[^\S\n]+", " ", _LATEX.sub(" ", re.sub("</?answer>", "\n", unicodedata.normalize("NFKC", text))))


class _Reader:
    """Reads the letters of one question."""

    def __init__(self, reference: Reference) -> None:
        texts = [_plain(option).strip(" .") for option in reference["options"]]
        self._options = dict(zip(LETTERS, texts, strict=False))
        self._known = set(self._options or LETTERS[: max(10, LETTERS.index(reference["answer"][-1]) + 1)])

    def _without_options(self, text: str) -> str:
        """A letter loses its own option's text. One that stands before another option's text names both."""
        text = _plain(text)
        for letter, option in sorted(self._options.items(), key=lambda item: -len(item[1])):
            said = rf"(?<![A-Za-z0-9])([A-Z])[ ).:,(-]{{1,5}}(?i:{re.escape(option)})(?!\w|\.[0-9])\)?"
            if option:
                text = re.sub(said, lambda found, own=letter: self._both(found[1], own, found[0]), text)  # type: ignore[misc]
        return text

    def _both(self, said: str, own: str, whole: str) -> str:
        if said == own or self._options.get(said) == self._options[own]:
            return said
        is_label = said in self._known and not whole[1:].startswith((" ", ",")) and len(self._options[own]) > 1
        return f"{said} or {own}" if is_label else whole

    def opening(self, text: str) -> str:
        """A text's first sentence, up to any reason that it gives."""
        return _REASON.split(next(iter(_SENTENCE.findall(self._without_options(text).strip())), ""))[0]

    def opens(self, text: str) -> bool:
        """Whether a text without a marker is, or begins with, its answer."""
        first = self.opening(text)
        return len(re.findall(r"\w+", first)) <= 1 or self._is_option(first) is not None

    def _is_option(self, text: str) -> str | None:
        own = [letter for letter, option in self._options.items() if option.casefold() == text.strip(" .!").casefold()]
        return own[0] if len(own) == 1 else None

    def letters(self, part: str) -> set[str]:
        """Those of an answer, which may also be in lower case, several as one word, or an option's text alone."""
        text = self._without_options(part).strip()
        word = text.strip(" .()[]:!\n")
        if len(word) == 1 and word.upper() in self._known:
            return {word.upper()}
        if letter := self._is_option(text):
            return {letter}
        if word and set(word) <= self._known and len(set(word)) == len(word):
            return set(word)
        return set(_LETTER.findall(re.sub(r"(?i)\b(?:and|or|maybe)\b", ",", text))) & self._known

    def later_picks(self, text: str) -> Iterator[set[str]]:
        """The letters that some sentences settle on. Those that they only discuss or rule out are none."""
        for sentence in _SENTENCE.findall(self._without_options(text)):
            for clause in re.split(r"(?i)(?<!actually)(?<!rather)[,;]|\bbut\b", sentence[:MAX_ANSWER]):
                found = [each for each in _LETTER.finditer(clause) if each[0] in self._known]
                is_picked = any(
                    _BEFORE_A_PICK.search(clause, 0, each.start()) or _AFTER_A_PICK.match(clause, each.end())
                    for each in found
                )
                if is_picked and not _DENIAL.search(_REASON.split(clause)[0]):
                    yield {each[0] for each in found}

    def denies(self, text: str, gold: set[str]) -> bool:
        """Whether the text takes one of the gold letters back."""
        letter = f"[{''.join(gold)}]"
        denial = (
            rf"(?:\b[Nn]ot|n't(?: be)?|不是) ?\(?{letter}(?![A-Za-z])|\b{letter}\)? is (?:wrong|incorrect|not right)"
        )
        return bool(re.search(denial, self._without_options(text).replace("not correct", "wrong")))
