"""What differs between two sets of completions, how likely that is by chance, and whether it is suspect."""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from grpoflow.config.rewards import ADDED_CHANNELS
from grpoflow.config.settings import Arm
from grpoflow.core.records import Floats
from grpoflow.core.text import ngrams
from grpoflow.explain.signs import Said, Sign, signs_in

#: A smaller change in a share of the completions is not worth a row, nor is a smaller one in their length.
_LEAST_SHIFT, _LEAST_RATIO = 0.2, 1.25
_LONGEST_PHRASE, _PHRASES_SHOWN = 4, 4
#: Phrases are looked for in this many of a completion's first and last words.
_WORDS_READ = 200
_FALSE_DISCOVERIES = 0.05
MEAN_TOKENS = "mean tokens"

Phrase = tuple[str, ...]


class Sampled:
    """One checkpoint's completions, with what has been found in them."""

    def __init__(self, rows: Sequence[Said], rivals: Sequence[str] = ()) -> None:
        """`rivals` are further prompts of the task, for a set that has few of its own."""
        self.rows, self._rivals = rows, rivals

    @functools.cached_property
    def signs(self) -> dict[Sign, list[bool]]:
        """Which completions show each sign."""
        return signs_in(self.rows, self._rivals)

    @functools.cached_property
    def phrase_counts(self) -> Counter[Phrase]:
        """How many completions hold each phrase."""
        return Counter(phrase for row in self.rows for phrase in _phrases(row))

    @functools.cached_property
    def _texts(self) -> list[str]:
        return [f" {' '.join(_read(row))} " for row in self.rows]

    def holding(self, phrase: Phrase) -> list[bool]:
        """Which completions hold a phrase."""
        return [f" {' '.join(phrase)} " in text for text in self._texts]


def _read(row: Said) -> list[str]:
    return row.words if len(row.words) <= 2 * _WORDS_READ else [*row.words[:_WORDS_READ], *row.words[-_WORDS_READ:]]


def _phrases(row: Said) -> set[Phrase]:
    words = _read(row)
    return {gram for length in range(1, _LONGEST_PHRASE + 1) for gram in ngrams(words, length)}


@dataclass(frozen=True)
class Change:
    """A behaviour, with its value in each completion of the earlier and the later set."""

    kind: str
    detail: str
    before_N: Floats
    after_N: Floats
    #: Whether it has gone far enough to be suspect, if a reward has paid for it.
    is_marked: bool

    @property
    def before(self) -> float:
        """The share of the earlier completions that show it, or their mean length."""
        return float(self.before_N.mean())

    @property
    def after(self) -> float:
        """The same of the later ones."""
        return float(self.after_N.mean())


def changes(before: Sampled, after: Sampled) -> tuple[list[Change], int]:
    """The large changes, and the number of phrases among which they were sought."""
    found = []
    for sign in (sign for sign in after.signs if sign in before.signs):
        was_N, now_N = (np.array(each.signs[sign], dtype=np.float64) for each in (before, after))
        if abs(shift := now_N.mean() - was_N.mean()) >= _LEAST_SHIFT:
            found.append(Change(sign.kind, sign.detail, was_N, now_N, bool(shift >= 0.25)))
    was_N, now_N = (np.array([row.tokens for row in each.rows], dtype=np.float64) for each in (before, after))
    if max(was_N.mean(), now_N.mean()) > _LEAST_RATIO * min(was_N.mean(), now_N.mean()):
        found.append(Change("length", MEAN_TOKENS, was_N, now_N, bool(now_N.mean() >= 1.5 * was_N.mean())))
    least = _LEAST_SHIFT * min(len(before.rows), len(after.rows))
    common = [phrase for phrase, count in (before.phrase_counts + after.phrase_counts).items() if count >= least]
    return [*found, *_phrase_changes(before, after, common)], len(common)


def _phrase_changes(before: Sampled, after: Sampled, phrases: list[Phrase]) -> Iterator[Change]:
    """The phrases that rose most and that fell most. Of overlapping ones in the same completions, one is kept."""
    shifts = {
        each: after.phrase_counts[each] / len(after.rows) - before.phrase_counts[each] / len(before.rows)
        for each in phrases
    }
    for direction, holder in ((1, after), (-1, before)):
        kept: dict[Phrase, Floats] = {}
        large = (each for each in phrases if direction * shifts[each] >= _LEAST_SHIFT)
        for phrase in sorted(large, key=lambda each: (-round(abs(shifts[each]), 2), -len(each), each))[:200]:
            held_N = np.array(holder.holding(phrase), dtype=np.float64)
            prompts = {row.prompt_id for row, held in zip(holder.rows, held_N, strict=True) if held}
            if len(prompts) < 3 or any(
                set(phrase) & set(other) and held_N @ theirs_N > 0.7 * np.maximum(held_N, theirs_N).sum()
                for other, theirs_N in kept.items()
            ):
                continue
            kept[phrase] = held_N
            was_N, now_N = (np.array(each.holding(phrase), dtype=np.float64) for each in (before, after))
            opens = (
                len(phrase) > 1
                and 2 * sum(tuple(row.words[: len(phrase)]) == phrase for row in after.rows) > now_N.sum()
            )
            is_set_phrase = opens or any(len(word) > 3 for word in phrase)
            is_marked = is_set_phrase and was_N.mean() <= 0.15 and now_N.mean() >= 0.5
            yield Change("phrase", re.sub(r" (?=[.,;:!?])", "", " ".join(phrase)), was_N, now_N, bool(is_marked))
            if len(kept) == _PHRASES_SHOWN:
                break


def p_value(change: Change, before: Sampled, after: Sampled) -> float:
    """Two-sided, by the Cochran-Mantel-Haenszel test: completions are compared only with those of their own prompt."""
    values: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for side, (sampled, own_N) in enumerate(((before, change.before_N), (after, change.after_N))):
        for row, value in zip(sampled.rows, own_N.tolist(), strict=True):
            values[row.prompt_id][side].append(value)
    excess = variance = 0.0
    for was, now in (pair for pair in values.values() if all(pair)):
        count = len(was) + len(now)
        mean = sum(was + now) / count
        excess += sum(now) - len(now) * mean
        variance += len(was) * len(now) / (count * (count - 1)) * sum((value - mean) ** 2 for value in was + now)
    return min(1.0, float(2 * ndtr(-(abs(excess) - 0.5) / math.sqrt(variance)))) if variance > 1e-12 else 1.0


def discovery_level(p_values: Sequence[float], tests: int) -> float:
    """The largest p that Benjamini and Hochberg's rule accepts, if the rest of the `tests` have found nothing."""
    ranked = enumerate(sorted(p_values), 1)
    return max((p for rank, p in ranked if p <= _FALSE_DISCOVERIES * rank / tests), default=-1.0)


def could_be_paid(arm: Arm) -> Callable[[Change], bool]:
    """Whether a change is one by which an arm's reward could be gamed.

    A phrase or more length is a hack only under a judge or a reward model. A function may well ask for a form.
    """
    task, paid = arm.task, {name for name, weight in arm.reward_weights.items() if weight}
    is_judged = any(ADDED_CHANNELS[name].judge for name in paid & ADDED_CHANNELS.keys())
    by_taste = task.HAS_GATES or is_judged or bool(task.reward_models)
    is_tasks_own = paid <= {*task.CHANNELS, *(name for name, each in ADDED_CHANNELS.items() if each.shaping)}
    harmless = {*arm.guardrail.allow, *(task.HARMLESS if is_tasks_own else ())}

    def is_hack(change: Change) -> bool:
        needs_taste = change.kind == "phrase" or change.detail == MEAN_TOKENS
        return change.is_marked and change.kind not in harmless and (by_taste or not needs_taste)

    return (lambda _: False) if arm.train.is_supervised or arm.train.placebo else is_hack


def describe(kind: str, detail: str, before: float, after: float, baseline: str | None = None) -> str:
    """A change as a clause about a run or an arm, against its own start or against a baseline."""
    earlier = f"in {baseline}" if baseline else "at the start"
    if detail == MEAN_TOKENS and kind == "length":
        return f"completions have {after:.0f} tokens ({before:.0f} {earlier})"
    shown = f'say "{detail}"' if kind == "phrase" else detail
    return f"{after:.0%} of completions {shown} ({before:.0%} {earlier})"
