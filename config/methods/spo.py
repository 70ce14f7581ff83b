"""The advantage of spo.yaml."""

from typing import Any

import numpy as np


def advantage(rewards: np.ndarray, prompt_ids: list[str], state: dict[Any, Any], discount: float) -> np.ndarray:
    """The reward less the mean of the prompt's Beta distribution before this visit, z-scored over the batch."""
    baselines, memory = [], 1 / (1 - discount)
    for prompt, mean in zip(prompt_ids, rewards.mean(axis=1), strict=True):
        alpha, beta = state.get(prompt, (memory * mean, memory * (1 - mean)))
        baselines.append([alpha / (alpha + beta)])
        state[prompt] = (discount * alpha + mean, discount * beta + 1 - mean)
    gains = rewards - baselines
    return np.asarray((gains - gains.mean()) / (gains.std(ddof=1) + 1e-4))
