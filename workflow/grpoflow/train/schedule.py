"""Which prompts each step trains on: a function of the seed and the step alone."""

import numpy as np

from grpoflow.config.hashing import derive_seed


def prompt_order(count: int, seed: int, steps: int, per_step: int) -> list[int]:
    """Indices of the prompts of steps 1 to `steps`, one step after another.

    Each epoch is a fresh shuffle, cut to whole steps so that no step has a prompt twice. A longer run
    begins with a shorter one's order.
    """
    per_epoch = count // per_step * per_step
    epochs = range(-(-steps * per_step // per_epoch))
    shuffles = (np.random.default_rng(derive_seed("order", seed, epoch)).permutation(count) for epoch in epochs)
    order: list[int] = np.concatenate([shuffle[:per_epoch] for shuffle in shuffles]).tolist()
    return order[: steps * per_step]
