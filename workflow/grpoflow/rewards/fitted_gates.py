"""The story gates that no list of phrases can be: commentary, a restated premise, and leaving the premise."""

import functools
import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from grpoflow.config.gates import Gate, GateWeights
from grpoflow.core.records import PASS, Floats
from grpoflow.core.text import words_of
from grpoflow.rewards.gates import narration_of

_CRAFT = re.compile(
    r"stor(y|ies)|tales?|narrat(ive|or)s?|protagonists?|characters?|readers?|audience|author|writer|premise|plot"
    r"|sentences?|phrase|paragraph|passage|scenes?|scenario|metaphor|themes?|trope|twist|poignant|pivotal|concise"
)
#: Commentary often opens by pointing at a text, or with a heading.
_POINTS = re.compile(r"(in )?(this|that|here)\b|what an? |(\w+ ){0,3}\w+: ", re.IGNORECASE)
#: Between these numbers of words a story may lie ever further from its premise, as people's long stories do.
_SHORT, _LONG = 40, 120
_OPENING_WORDS, _STEM_LETTERS = 30, 4
#: Counts stop here, so that a long story does not pass or fail by its length.
_MOST_SHARED, _MOST_ADDED = 3, 8


def _stems(words: Sequence[str]) -> set[str]:
    """The first letters of the words that carry content."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    return {word[:_STEM_LETTERS] for word in words if word.partition("'")[0] not in ENGLISH_STOP_WORDS}


def features(premise: str, story: str, premise_D: Floats, story_D: Floats) -> dict[str, float]:
    """What the gates weigh, beside the story's embedding."""
    asked, words, told = words_of(premise), words_of(story), words_of(narration_of(story))
    given, used = _stems(asked), _stems(words)
    # A premise about an author may bring such words into a story.
    craft = [bool(_CRAFT.fullmatch(word.partition("'")[0])) and word[:_STEM_LETTERS] not in given for word in told]
    points, opens_with_craft = bool(_POINTS.match(story)), any(craft[:_OPENING_WORDS])
    length = math.log(min(max(len(words), _SHORT), _LONG) / _SHORT)
    return {
        "relevance": float(premise_D @ story_D),
        "shared": min(len(given & used), _MOST_SHARED),
        "kept": len(given & used) / max(1, len(given)),
        "added": min(len(used - given), _MOST_ADDED),
        "opens_with_craft": float(opens_with_craft),
        "craft": min(1.0, _OPENING_WORDS * sum(craft) / max(1, len(told))),
        "points": float(points),
        "length": length,
        # No length makes a story of what opens with "In this scene".
        "narrated_length": 0.0 if points and opens_with_craft else length,
    }


def margin(gate: Gate, story_D: Floats, named: dict[str, float]) -> float:
    """Above 0 for a story that fails."""
    embedded = float(story_D @ np.array(gate.embedding)) if gate.embedding else 0.0
    return gate.bias + embedded + sum(weight * named[name] for name, weight in gate.features.items())


class FittedGates:
    """Each text is embedded alone, so that no verdict depends on which other stories were sampled with it."""

    def __init__(self, weights: GateWeights, embed: Callable[[Sequence[str]], Floats]) -> None:
        self._gates = weights.gates
        self._embed = functools.lru_cache(4096)(lambda text: embed([text])[0])

    def gate(self, premise: str, story: str) -> str:
        """`PASS`, or the first gate that the story fails."""
        story_D = self._embed(story)
        named = features(premise, story, self._embed(premise), story_D)
        return next((reason for reason, gate in self._gates.items() if margin(gate, story_D, named) > 0), PASS)
