"""The advantage of gigpo.yaml."""

from collections import defaultdict
from typing import Any

import numpy as np


def advantage(rewards: np.ndarray, turns: Any, mask: np.ndarray, discount: float, weight: float) -> np.ndarray:
    """For each token, its episode's advantage plus its turn's."""
    found: np.ndarray = (rewards - rewards.mean(axis=1, keepdims=True))[..., None] * mask
    for prompt, group in enumerate(turns):
        visits = defaultdict(list)
        for sample, episode in enumerate(group):
            future = 0.0
            for turn in reversed(episode):
                future = turn.reward + discount * future
                visits[turn.observation].append((sample, turn, future))
        for alike in visits.values():
            mean = np.mean([future for _, _, future in alike])
            for sample, turn, future in alike:
                found[prompt, sample, turn.start : turn.end] += weight * (future - mean)
    return found
