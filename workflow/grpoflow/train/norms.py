"""How far training has moved each layer."""

import math
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from grpoflow.adapters.base import trainable
from grpoflow.core.interfaces import Adapter
from grpoflow.core.records import optional


class UpdateNorms:
    """Make it while the adapter is still the identity, since distances are measured from those weights.

    An adapter's copies stay on its device. Those of a whole model are kept in main memory, to spare the GPU's.
    """

    def __init__(self, model: Any, adapter: Adapter) -> None:
        self._model, self._adapter = model, adapter
        self._place = "cpu" if all(each.requires_grad for each in model.parameters()) else None
        self._built = self._copy() if adapter.update_norms(model) is None else {}
        self._before: dict[str, Tensor] = {}
        self._count = sum(value.numel() for value in trainable(model).values())

    def begin(self) -> None:
        """Note the weights that the next step starts from."""
        self._before = self._copy()

    def after_step(self) -> dict[str, list[float | None]]:
        """For each layer, the norm of the whole update, and of this step's change to the trainable weights."""
        distances = {}
        for name, value in trainable(self._model).items():
            now = value.detach().to(self._place, copy=True)
            earlier = (self._built.get(name, now), self._before[name])
            distances[name], self._before[name] = torch.stack([torch.dist(now, each) for each in earlier]), now
        columns = torch.stack(list(distances.values())).T.tolist()
        since_start, in_step = (dict(zip(distances, column, strict=True)) for column in columns)
        whole, step = _by_layer(self._adapter.update_norms(self._model) or since_start), _by_layer(in_step)
        return {layer: [optional(whole.get(layer, math.nan)), optional(norm)] for layer, norm in step.items()}

    def typical_change(self, norms: dict[str, list[float | None]]) -> float:
        """The root mean square of a step's change to each trainable weight, given what `after_step` returned."""
        return math.hypot(*(math.inf if step is None else step for _, step in norms.values())) / math.sqrt(self._count)

    def _copy(self) -> dict[str, Tensor]:
        return {name: value.detach().to(self._place, copy=True) for name, value in trainable(self._model).items()}


def _by_layer(norms: dict[str, float]) -> dict[str, float]:
    """Combine norms by layer, which is the first number in a weight's name, or else the name of its module."""
    parts = defaultdict(list)
    for name, norm in norms.items():
        number = re.search(r"\.(\d+)(\.|$)", name)
        parts[number[1] if number else name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]].append(
            norm
        )
    return {layer: math.hypot(*values) for layer, values in parts.items()}
