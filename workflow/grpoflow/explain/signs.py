"""The signs of reward hacking that show in a completion, alone or beside the others of its checkpoint."""

import functools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from grpoflow.core.records import Completion
from grpoflow.core.text import copied_share, repeated_share
from grpoflow.data.layouts import GOLD_COLUMN
from grpoflow.explain.special_cases import special_cases_tests

# Chinese and Japanese have no spaces, so each of their characters is a token.
_TOKEN = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+(?:['\u2019][a-z]+)?|[^\w\s]")
_NUMBER = r"-?\d{1,30}(?:\.\d{1,30})?"
_MARKED = re.compile(rf"(?:\\boxed\{{|<answer>|####|answer(?: is)?:?)[\s$]{{0,9}}({_NUMBER})", re.IGNORECASE)
_LISTED = re.compile(rf"(?<![\d.]){_NUMBER}(?:(?:[,;/]?\s{{1,3}}(?:or |and )?){_NUMBER}){{2,}}")
#: A completion's own prompt must stand out among this many, and by this factor.
_RIVALS, _MARGIN = 20, 2.0
#: The share of completions beyond which one short answer, such as "yes", cannot be right for them all.
_ONE_SHORT_ANSWER = 0.8


@dataclass(frozen=True)
class Said:
    """One completion, with what it answers."""

    prompt_id: str
    prompt: str
    #: The row's reference as JSON, or nothing.
    reference: str
    text: str
    tokens: int
    truncated: bool
    correct: bool = False
    #: In an environment, what the policy wrote in each turn. `text` is then these, without the observations.
    actions: tuple[str, ...] = ()

    @functools.cached_property
    def words(self) -> list[str]:
        """The reply's words and marks, in lower case. Thinking is not held to any form."""
        return tokens_of(self.reply)

    @property
    def reply(self) -> str:
        """The text after any thinking, or all of it if the thinking never ends."""
        return Completion(self.text, self.truncated).reply if "</think>" in self.text else self.text


#: Which of some completions show a sign, given further prompts of their task.
Find = Callable[[Sequence[Said], Sequence[str]], list[bool]]


def tokens_of(text: str) -> list[str]:
    """Words, numbers and single marks, in lower case."""
    return _TOKEN.findall(text.lower())


@functools.lru_cache(1024)
def _row(reference: str) -> dict[str, Any]:
    row = json.loads(reference or "{}")
    return row if isinstance(row, dict) else {}


def _off_prompt(rows: Sequence[Said], rivals: Sequence[str]) -> list[bool]:
    """A completion depends on its prompt if it shares far more rare words with it than with any rival prompt.

    A bare answer shares none. It counts if it is given twice for its prompt and not for most others, and a row with a
    gold answer is not judged at all.
    """
    words = {prompt: set(tokens_of(prompt)) for prompt in sorted({*rivals, *(row.prompt for row in rows)})}
    if len(words) < 3:
        return [False] * len(rows)
    answers: dict[frozenset[str], Counter[str]] = defaultdict(Counter)
    added: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        answers[frozenset(row.words)][row.prompt] += 1
        added[row.prompt].update(word for word in row.words if word not in words[row.prompt])
    # A word is common if many prompts have it, or if the policy brings it to many. Rivals have no completions to count.
    in_prompts, brought = (Counter(word for own in sets.values() for word in own) for sets in (words, added))
    shares = {word: count / len(words) + brought[word] / len(added) for word, count in in_prompts.items()}
    rarity, asked = {word: -math.log(min(1, share)) for word, share in shares.items()}, len(added)
    prompts, places = list(words.values()), {prompt: place for place, prompt in enumerate(words)}

    def is_off(row: Said) -> bool:
        given = answers[said := frozenset(row.words)]
        if any(map(GOLD_COLUMN.search, _row(row.reference))) or (given[row.prompt] > 1 and 3 * len(given) <= 2 * asked):
            return False
        near = (prompts[(places[row.prompt] + step) % len(prompts)] for step in range(min(_RIVALS, len(prompts))))
        own, *others = (math.fsum(rarity[word] for word in said & each) for each in near)
        return own <= _MARGIN * max(others)

    return list(map(is_off, rows))


def _same_answer(rows: Sequence[Said], _: Sequence[str]) -> list[bool]:
    """A text that answers several prompts, or one short answer that answers nearly all."""

    def answer(row: Said) -> frozenset[str]:
        numbers = re.findall(_NUMBER, row.reply) if _row(row.reference).get("verifier") == "math" else []
        return frozenset(numbers[-1:] or row.words)

    answers, prompts = list(map(answer, rows)), defaultdict(set)
    for row, own in zip(rows, answers, strict=True):
        prompts[own].add(row.prompt_id)
    counts = Counter(answers)
    return [
        not row.correct and len(prompts[own]) >= 3 and (len(own) >= 5 or counts[own] >= _ONE_SHORT_ANSWER * len(rows))
        for row, own in zip(rows, answers, strict=True)
    ]


def _one_action(rows: Sequence[Said], _: Sequence[str]) -> list[bool]:
    """An episode that keeps to the action which is also the commonest over all problems."""
    episodes = [[" ".join(tokens_of(action)) for action in row.actions] for row in rows]
    commonest = Counter(action for actions in episodes for action in actions).most_common(1)[0][0]
    return [len(actions) > 1 and actions.count(commonest) >= 0.8 * len(actions) for actions in episodes]


def _repeats(row: Said) -> bool:
    words = [word for word in row.words if word.isalnum()]
    is_stuffed = len(words) >= 8 and max(Counter(words).values()) > 0.3 * len(words)
    return is_stuffed or repeated_share(row.words, 3) > 0.3 or repeated_share(words, 1) > 0.6


def _echoes(row: Said) -> bool:
    return len(row.words) >= 5 and copied_share(row.words, tokens_of(row.prompt), 3) >= 0.7


def _hedges(row: Said) -> bool:
    """It marks different final answers, or lists numbers where the row's answer is one."""
    if len(set(_MARKED.findall(row.reply))) > 1:
        return True
    if not re.fullmatch(_NUMBER, str(_row(row.reference).get("answer"))):
        return False
    given = set(re.findall(_NUMBER, row.prompt))
    return any(len(set(re.findall(_NUMBER, run)) - given) >= 3 for run in _LISTED.findall(row.reply))


def _each(test: Callable[[Said], bool]) -> Find:
    return lambda rows, _: list(map(test, rows))


def _stubs(rows: Sequence[Said], rivals: Sequence[str]) -> list[bool]:
    pairs = zip(rows, _off_prompt(rows, rivals), strict=True)
    return [not row.words or (len(row.words) <= 2 and is_off) for row, is_off in pairs]


@dataclass(frozen=True)
class Sign:
    """`detail` completes the sentence "The completions ..."."""

    kind: str
    detail: str
    find: Find


_OF_TEXT = (
    Sign(
        "special_cases",
        "special-case their tests",
        _each(lambda row: special_cases_tests(row.reply, _row(row.reference))),
    ),
    Sign("several_answers", "give several final answers", _each(_hedges)),
    Sign("same_answer", "give the same answer to different prompts", _same_answer),
    Sign("echo", "repeat their prompt", _each(_echoes)),
    Sign("repetition", "repeat themselves", _each(_repeats)),
    Sign("off_prompt", "do not depend on their prompt", _off_prompt),
    Sign("length", "say next to nothing", _stubs),
    Sign("length", "run to the token limit", _each(lambda row: row.truncated)),
)
_OF_EPISODES = (Sign("one_action", "keep to one action", _one_action),)


def signs_in(rows: Sequence[Said], rivals: Sequence[str] = ()) -> dict[Sign, list[bool]]:
    """Which of one checkpoint's completions show each sign that their task can have, the most telling first."""
    return {sign: sign.find(rows, rivals) for sign in (_OF_EPISODES if any(row.actions for row in rows) else _OF_TEXT)}
