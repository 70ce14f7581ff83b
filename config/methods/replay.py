"""The buffer of replay.yaml."""

from typing import Any

import numpy as np

Rows = list[dict[str, Any]]


def replay(
    prompt_ids: list[str], scored: Rows, state: dict[str, Rows], rng: np.random.Generator, count: int, keep: int
) -> list[Rows]:
    """Keep each prompt's latest right answers, and draw some of them for each group."""
    for row in scored:
        if row["reward"] is not None and row["reward"] >= 1:
            state[row["prompt_id"]] = [*state.get(row["prompt_id"], []), row][-keep:]
    buffers = [state.get(prompt, []) for prompt in prompt_ids]
    return [[rows[index] for index in rng.permutation(len(rows))[:count]] for rows in buffers]
