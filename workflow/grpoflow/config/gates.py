"""The weights of the story gates that `scripts/fit_gates.py` fits."""

import functools
from pathlib import Path
from typing import Literal

from grpoflow.config.block import Block

GATE_WEIGHTS = Path(__file__).with_name("gate_weights.json")


class Gate(Block):
    """A story fails if the bias and its weighted features, and its weighted embedding, add up to more than 0."""

    bias: float
    features: dict[str, float]
    embedding: list[float] = []


class GateWeights(Block):
    """Each gate by its reason, in the order in which they are tried."""

    format: Literal[1]
    credit: str
    embedder: str
    gates: dict[str, Gate]


@functools.cache
def gate_weights() -> GateWeights:
    """The shipped weights."""
    return GateWeights.model_validate_json(GATE_WEIGHTS.read_bytes())
