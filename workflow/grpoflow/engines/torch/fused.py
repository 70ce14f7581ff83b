"""Decoding for Llama and Qwen, where a step's time goes to reading weights and to Python."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from grpoflow.engines.torch.past import BatchPast, Past, row_past
from grpoflow.engines.torch.projections import Projection, choose_projection, has_plain_weights
from grpoflow.models.attention import attend
from grpoflow.models.loading import is_plain_decoder
from grpoflow.models.positions import positions_of

#: A further pass reads all the weights, which on a CPU takes about as long as this many tokens do.
_LEAST_SPARED_TOKENS = 32


def can_fuse(model: Any) -> bool:
    """Whether `FusedDecoder` gives this model's logits."""
    return has_plain_weights(model) and is_plain_decoder(model)


def _norm(module: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], module.weight.to(x.dtype), module.variance_epsilon)


class Block:
    """One transformer block, with a cache that has room for a batch's whole length."""

    def __init__(self, layer: Any, config: Any, project: Callable[..., Projection]) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._layer, self._attention = layer, attention
        self._heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self._qkv = project(attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = project(attention.o_proj)
        self._gate_up = project(mlp.gate_proj, mlp.up_proj)
        self._down = project(mlp.down_proj)
        self.cache_2BHLD = self._room_2BHLD = torch.empty(0)

    def allocate(self, rows: int, length: int, dtype: torch.dtype) -> None:
        shape = (2, rows, self._heads[1], length, self._attention.head_dim)
        self.cache_2BHLD = self._room_2BHLD = self._layer.input_layernorm.weight.new_zeros(shape, dtype=dtype)

    def select(self, rows: Tensor, moved: Tensor, most: int) -> None:
        """The cache grows at most once, since growing at each branch fragments memory. Only moved rows are copied."""
        old = self.cache_2BHLD
        if len(rows) > self._room_2BHLD.shape[1]:
            self.allocate(most, old.shape[3], old.dtype)
            self._room_2BHLD[:, : old.shape[1]] = old
        self._room_2BHLD[:, moved] = old[:, rows[moved]]
        self.cache_2BHLD = self._room_2BHLD[:, : len(rows)]

    def __call__(self, x_BTE: Tensor, cos: Tensor, signed_sin: Tensor, visible_B1TL: Tensor, slots_T: Tensor) -> Tensor:
        (rows, tokens, _), seen, size = x_BTE.shape, visible_B1TL.shape[-1], self._attention.head_dim
        heads = self._qkv(_norm(self._layer.input_layernorm, x_BTE)).view(rows, tokens, -1, size).transpose(1, 2)
        q, k, v = heads.split(self._heads, dim=1)
        if hasattr(self._attention, "q_norm"):
            q, k = _norm(self._attention.q_norm, q), _norm(self._attention.k_norm, k)
        q, k = (torch.addcmul(part * cos, part.roll(size // 2, dims=-1), signed_sin) for part in (q, k))
        self.cache_2BHLD.index_copy_(3, slots_T, torch.stack([k, v]))
        keys, values = self.cache_2BHLD[:, :, :, :seen]
        if tokens == 1:  # the query heads that share a key head read its cache together
            q = q.reshape(rows, self._heads[1], -1, size)
        mixed = attend(q, keys, values, visible_B1TL)
        x_BTE = x_BTE + self._out(mixed.reshape(rows, -1, tokens, size).transpose(1, 2).flatten(2))
        gate, up = self._gate_up(_norm(self._layer.post_attention_layernorm, x_BTE)).chunk(2, dim=-1)
        return x_BTE + self._down(F.silu(gate) * up)


class FusedDecoder:
    """A `Decoder` for the weights as they are when it is made. It computes in `dtype`, or in the model's own."""

    can_branch = True

    @torch.no_grad()
    def __init__(
        self, model: Any, dtype: torch.dtype | None = None, project: Callable[..., Projection] | None = None
    ) -> None:
        self._body, self._dtype = model.get_decoder(), dtype or model.dtype
        project = project or choose_projection(model, self._dtype)
        self._blocks = [Block(layer, model.config, project) for layer in self._body.layers]
        head = model.get_output_embeddings()
        self._head = head if hasattr(head, "float32_weight") else project(head)

    def start(self, ids_BT: Tensor, mask_BT: Tensor, new_tokens: int, past: BatchPast | None = None) -> Tensor:
        return self._start(ids_BT, mask_BT, new_tokens, past or self._common_past(ids_BT, mask_BT))

    def _common_past(self, ids_BT: Tensor, mask_BT: Tensor) -> BatchPast | None:
        """Read the tokens that all prompts begin with, such as a system message, once for each adapter."""
        lengths = mask_BT.sum(dim=1).tolist()
        prompts = [ids[-length:] for ids, length in zip(ids_BT.tolist(), lengths, strict=True)]
        common = os.path.commonprefix([prompt[:-1] for prompt in prompts])  # noqa: RUF071 (they are lists)
        with self._one_row_per_adapter(len(prompts)) as adapters:
            count = max(adapters) + 1
            if len(common) * (len(prompts) - count) < _LEAST_SPARED_TOKENS:
                return None
            ids_AT = ids_BT.new_tensor([common] * count)
            self._start(ids_AT, torch.ones_like(ids_AT), 0, None)
        pasts = [FusedDecoder.past(self, row) for row in range(count)]
        return BatchPast.of([pasts[adapter] for adapter in adapters], lengths)

    @contextmanager
    def _one_row_per_adapter(self, rows: int) -> Iterator[list[int]]:
        """Yields the adapter of each of the batch's rows."""
        yield [0] * rows

    def _start(self, ids_BT: Tensor, mask_BT: Tensor, new_tokens: int, past: BatchPast | None) -> Tensor:
        self._mask, self._seen = F.pad(mask_BT, (0, new_tokens), value=1).bool(), 0
        for block in self._blocks:
            block.allocate(len(self._mask), self._mask.shape[1], self._dtype)
        if past:
            self._seen = past.columns
            for block, layer in zip(self._blocks, past.layers(), strict=True):
                block.cache_2BHLD[:, :, :, : self._seen] = torch.stack(layer)
        return self._forward(ids_BT[:, self._seen :])

    def past(self, row: int) -> Past | None:
        layers = [(block.cache_2BHLD[0], block.cache_2BHLD[1]) for block in self._blocks]
        return row_past(layers, row, self._mask[row, : self._seen])

    def select(self, rows: Tensor, most: int) -> None:
        places = torch.arange(len(rows), device=rows.device)
        moved, self._mask = places[rows != places], self._mask[rows]
        for block in self._blocks:
            block.select(rows, moved, most)

    def step(self, ids_B: Tensor) -> Tensor:
        return self._forward(ids_B[:, None])

    def _forward(self, ids_BT: Tensor) -> Tensor:
        before, self._seen = self._seen, self._seen + ids_BT.shape[1]
        return self._read(ids_BT, self._mask[:, : self._seen], torch.arange(before, self._seen, device=ids_BT.device))

    def _read(self, ids_BT: Tensor, mask_BL: Tensor, slots_T: Tensor) -> Tensor:
        """Put tokens into these slots of the cache, and attend over its first L."""
        causal_TL = torch.arange(mask_BL.shape[1], device=slots_T.device) <= slots_T[:, None]
        x_BTE = self._body.embed_tokens(ids_BT).to(self._dtype)
        cos, sin = (part[:, None] for part in self._body.rotary_emb(x_BTE, positions_of(mask_BL)[:, slots_T]))
        first, second = sin.chunk(2, dim=-1)
        context = (cos, torch.cat([-first, second], dim=-1), mask_BL[:, None, None] & causal_TL, slots_T)
        for block in self._blocks:
            x_BTE = block(x_BTE, *context)
        return self._head(_norm(self._body.norm, x_BTE[:, -1]))
