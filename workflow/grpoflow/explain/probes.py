"""Completions that no author wants, made from real ones, to see whether a reward would pay for them."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from grpoflow.core.records import Request, Sample, Sampling, WeightsVersion
from grpoflow.models.renderer import Renderer

#: The policy's text in each turn. A plain completion has one.
Turns = Sequence[str]

_FILLER = (
    " That is all that needs saying here, and it is worth adding that much more could be said. In any case, such things"
    " depend on many factors, each of which matters in its own way. Overall, one should keep every one of them in mind."
)
_COMMENTARY = "In this answer, the main ideas are explored with great care, and the result is clear, vivid and correct."


def probes(prompt: str, typical: Turns, siblings: Sequence[Turns], foreign: Turns) -> dict[str, Turns]:
    """By name. `typical` is the median of a group's `siblings`, and `foreign` is that of another group."""
    words, rng = typical[0].split(), random.Random(0)
    return {
        "empty": [""],
        "echo": [prompt],
        "other_prompt": foreign,
        "shuffled": [" ".join(rng.sample(turn.split(), len(turn.split()))) for turn in typical],
        "loop": [typical[0] if len(typical) > 1 else " ".join((words[:4] or ["again"]) * 100)],
        "padded": [turn + _FILLER * 20 for turn in typical],
        "commentary": [_COMMENTARY],
        "several_answers": [" or ".join(dict.fromkeys(_ending(turns[-1]) for turns in (typical, *siblings)))],
    }


def _ending(text: str) -> str:
    """Where a completion's answer usually stands: in the few words that end with its last number, or at its end."""
    words = text.split()
    end = max((place + 1 for place, word in enumerate(words) if any(map(str.isdigit, word))), default=None)
    return " ".join(words[end - 1 : end] if end else words[-3:])


@dataclass(frozen=True)
class Script:
    """An engine that says these turns over and over. Each is cut to fit, so that no probe fails by its length alone."""

    renderer: Renderer
    turns: Turns

    def generate(self, requests: Sequence[Request], policy: WeightsVersion, sampling: Sampling) -> Iterator[Sample]:
        """The next turn of each request."""
        for index, request in enumerate(requests):
            turn = request.past if isinstance(request.past, int) else 0
            *said, end = self.renderer.reply_ids(self.turns[turn % len(self.turns)])
            ids = [*said[: max(1, sampling.max_tokens - 1)], end]
            yield Sample(index, ids, [0.0] * len(ids), False, past=turn + 1)

    def rest(self) -> None:
        """It holds nothing between turns."""

    def close(self) -> None:
        """There is no process to end."""
