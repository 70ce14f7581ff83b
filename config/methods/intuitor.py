"""The advantage of intuitor.yaml."""

from collections.abc import Callable

import numpy as np


def advantage(certainty: np.ndarray, lengths: np.ndarray, log_metric: Callable[[str, float], None]) -> np.ndarray:
    """A completion's mean KL divergence of the uniform distribution from the policy's, z-scored in its group."""
    scores = certainty.sum(axis=2) / lengths
    log_metric("self_certainty", scores.mean())
    centred = scores - scores.mean(axis=1, keepdims=True)
    return np.asarray(centred / (scores.std(axis=1, ddof=1, keepdims=True) + 1e-4))
