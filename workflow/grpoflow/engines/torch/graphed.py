"""Decoding with fixed shapes, so that a GPU can replay each step as one CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from grpoflow.engines.torch.fused import FusedDecoder
from grpoflow.engines.torch.past import BatchPast, Past, row_past


class GraphedDecoder(FusedDecoder):
    """From its first step on, finished rows stay in the batch and every step attends over the whole cache."""

    can_branch = False

    def __init__(self, model: Any, dtype: torch.dtype | None = None) -> None:
        super().__init__(model, dtype)
        self._live: Tensor | None = None

    def start(self, ids_BT: Tensor, mask_BT: Tensor, new_tokens: int, past: BatchPast | None = None) -> Tensor:
        self._live = None
        return super().start(ids_BT, mask_BT, new_tokens, past)

    def past(self, row: int) -> Past | None:
        if self._live is None:
            return super().past(row)
        layers, row = [(block.cache_2BHLD[0], block.cache_2BHLD[1]) for block in self._blocks], int(self._live[row])
        return row_past(layers, row, self._mask[row, : int(self._slot)])

    def select(self, rows: Tensor, most: int) -> None:
        if self._live is None:
            super().select(rows, most)
        else:
            self._live = self._live[rows]

    def step(self, ids_B: Tensor) -> Tensor:
        if self._live is None:
            self._live = torch.arange(len(ids_B), device=ids_B.device)
            self._ids_B1, self._slot = ids_B[:, None].clone(), ids_B.new_tensor([self._seen])
            self._replay = _captured(lambda: self._read(self._ids_B1, self._mask, self._slot), ids_B.is_cuda)
        self._ids_B1[self._live, 0] = ids_B
        logits = self._replay()[self._live]
        self._slot += 1
        return logits


def _captured(work: Callable[[], Tensor], on_gpu: bool) -> Callable[[], Tensor]:
    """`work` as a graph. It is run once beforehand, as capture requires, so it must be safe to repeat."""
    if not on_gpu:
        return work
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
