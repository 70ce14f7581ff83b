"""Several linear layers that read one input, such as the query, key and value, applied as one projection."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from grpoflow.models.onednn import onednn_linear

Projection = Callable[[Tensor], Tensor]


def has_plain_weights(model: Any) -> bool:
    """Whether no weight is sharded or quantised."""
    return all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())


def choose_projection(model: Any, dtype: torch.dtype) -> Callable[..., Projection]:
    """The fastest way to join this model's layers that keeps its LoRA's update."""
    if not has_plain_weights(model):
        return _through_layers
    merges = dtype == torch.float32 and _suits_onednn(model.device, dtype)
    return _merged if merges else functools.partial(_unmerged, dtype)


def base_projection(dtype: torch.dtype, *layers: Any) -> Projection:
    """The layers without their LoRAs."""
    if _suits_onednn(layers[0].weight.device, dtype):
        return _onednn([layer.weight.to(dtype) for layer in layers], layers)
    bases = [(layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)) for layer in layers]
    if len(bases) == 1:
        return lambda x: F.linear(x, *bases[0])
    return lambda x: torch.cat([F.linear(x, *each) for each in bases], dim=-1)


def joined_factors(dtype: torch.dtype, *layers: Any) -> tuple[Tensor, Tensor]:
    """All the layers' LoRAs as the two factors of one low-rank product: [rank, inputs] and [outputs, rank]."""
    downs, ups = zip(*map(_lora_factors, layers), strict=True)
    return torch.cat(downs).to(dtype), torch.block_diag(*ups).to(dtype)


def _suits_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    available = device.type == "cpu" and torch.backends.mkldnn.is_available()
    return available and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _onednn(weights: Sequence[Tensor], layers: Sequence[Any]) -> Projection:
    """One product, on a copy of the weights that is laid out for oneDNN."""
    weight = torch.ops.mkldnn._reorder_linear_weight(torch.cat(list(weights)), 16)
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers]).to(weight.dtype)
    return lambda x: onednn_linear(x, weight, bias)


def _merged(*layers: Any) -> Projection:
    """Any LoRA is merged into oneDNN's copy of the weights."""
    merged = [
        sum((layer.get_delta_weight(name) for name in getattr(layer, "lora_A", ())), layer.weight) for layer in layers
    ]
    return _onednn(merged, layers)


def _unmerged(dtype: torch.dtype, *layers: Any) -> Projection:
    """The base weights where they are, and all the layers' LoRAs as one low-rank product.

    Merging into bfloat16 weights would round most of a small update away, and a GPU has no room for a second copy.
    """
    base, (down_RE, up_OR) = base_projection(dtype, *layers), joined_factors(dtype, *layers)
    if not len(down_RE):
        return base

    def adapted(x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        return base(rows).addmm_(F.linear(rows, down_RE), up_OR.T).view(*x.shape[:-1], -1)

    return adapted


def _lora_factors(layer: Any) -> tuple[Tensor, Tensor]:
    """A and the scaled B, which have rank 0 for a layer without a LoRA."""
    for name in getattr(layer, "lora_A", ()):
        return layer.lora_A[name].weight, layer.lora_B[name].weight * layer.scaling[name]
    return layer.weight[:0].float(), layer.weight[:, :0].float()


def _through_layers(*layers: Any) -> Projection:
    return lambda x: torch.cat([layer(x) for layer in layers], dim=-1)
