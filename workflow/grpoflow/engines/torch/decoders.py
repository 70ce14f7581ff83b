"""The step from tokens to next-token logits, for any causal model."""

from typing import Any, Protocol

from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache, DynamicLayer

from grpoflow.engines.torch.past import BatchPast, Past, row_past
from grpoflow.models.positions import positions_of, prompt_lengths


class Decoder(Protocol):
    """Holds the attention cache of a batch whose prompts are padded on the left."""

    #: Whether `select` may still take a row several times after the first `step`.
    can_branch: bool

    def start(self, ids_BT: Tensor, mask_BT: Tensor, new_tokens: int, past: BatchPast | None = None) -> Tensor:
        """Read what `past` lacks of the prompts, and return the logits of their next tokens."""

    def past(self, row: int) -> Past | None:
        """What a row has read so far, if this decoder can start from that again."""

    def select(self, rows: Tensor, most: int) -> None:
        """Make these rows the batch. A row may be taken several times, and the batch may later grow to `most` rows."""

    def step(self, ids_B: Tensor) -> Tensor:
        """Read one more token of each row, and return the logits of the next."""


class GeneralDecoder:
    """Calls the model as it is, adapter and all."""

    can_branch = True

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = None

    def start(self, ids_BT: Tensor, mask_BT: Tensor, new_tokens: int, past: BatchPast | None = None) -> Tensor:
        self._mask, self._cache = mask_BT, DynamicCache() if past else None
        self._lengths = mask_BT.sum(dim=1, keepdim=True)
        for layer, (keys, values) in enumerate(past.layers() if past else ()):
            self._cache.update(keys, values, layer)
        return self._forward(ids_BT[:, past.columns if past else 0 :])

    def past(self, row: int) -> Past | None:
        """Sliding windows and recurrent layers keep their state in other forms, so such models read each turn anew."""
        if type(self._cache) is not DynamicCache or any(type(each) is not DynamicLayer for each in self._cache.layers):
            return None
        return row_past([(layer.keys, layer.values) for layer in self._cache.layers], row, self._mask[row])

    def select(self, rows: Tensor, most: int) -> None:
        self._mask, self._lengths = self._mask[rows], self._lengths[rows]
        self._cache.reorder_cache(rows)

    def step(self, ids_B: Tensor) -> Tensor:
        self._mask = F.pad(self._mask, (0, 1), value=1)
        return self._forward(ids_B[:, None])

    def _forward(self, ids_BT: Tensor) -> Tensor:
        with prompt_lengths(self._lengths):
            output = self._model(
                input_ids=ids_BT,
                attention_mask=self._mask,
                position_ids=positions_of(self._mask)[:, -ids_BT.shape[1] :],
                past_key_values=self._cache,
                use_cache=True,
                logits_to_keep=1,
            )
        self._cache = output.past_key_values
        logits: Tensor = output.logits[:, -1]
        return logits
