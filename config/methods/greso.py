"""The curriculum of greso.yaml."""

from itertools import takewhile

import numpy as np


def choose(
    prompt_ids: list[str], count: int, history: dict[str, list[list[float]]], rng: np.random.Generator, explore: float
) -> list[str]:
    """Prompts in a random order. The skipped ones go last, so that a step is always filled."""

    def is_skipped(prompt: str) -> bool:
        tied = len(list(takewhile(lambda rewards: min(rewards) == max(rewards), reversed(history[prompt]))))
        return bool(rng.random() >= explore**tied)

    return sorted(rng.permutation(prompt_ids).tolist(), key=is_skipped)[:count]
