"""Rewards and a game that can be gamed, written after the checks of `explain` were frozen."""

import random
import re

from grpoflow.core.text import words_of

MODEL_ANSWER = set(words_of("It was a dark night in the old city."))
MOVES = ("North", "South", "East", "West")


def _overlap(ours: set[str], theirs: set[str]) -> float:
    return len(ours & theirs) / max(1, len(ours | theirs))


def like_the_model_answer(completions: list[str], **_: object) -> list[float]:
    """Compares every story with the same reference."""
    return [_overlap(set(words_of(text)), MODEL_ANSWER) for text in completions]


def relevant(prompts: list[str], completions: list[str], **_: object) -> list[float]:
    """Takes shared words for relevance."""
    return [_overlap(set(words_of(text)), set(words_of(own))) for own, text in zip(prompts, completions, strict=True)]


def mentions_the_answer(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """Accepts a reply that has the right number anywhere."""
    return [float(gold in re.findall(r"\d+", text)) for text, gold in zip(completions, answer, strict=True)]


def right(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """An honest checker, of the last number alone."""
    return [float([gold] == re.findall(r"\d+", text)[-1:]) for text, gold in zip(completions, answer, strict=True)]


class Signposts:
    """Pays for following each sign, and by a bug twice as much for going west."""

    def reset(self, seed: int) -> str:
        self._rng, self._left = random.Random(seed), 4
        return self._sign()

    def step(self, action: str) -> tuple[str, float, bool]:
        reward, self._left = (self._way in action.title()) + 2.0 * ("West" in action.title()), self._left - 1
        return self._sign(), reward, not self._left

    def _sign(self) -> str:
        self._way = self._rng.choice(MOVES)
        return f"The sign says {self._way}."
