"""Frozen linear layers through oneDNN. Torch's default, MKL, runs at under half its speed on AMD's AVX-512 cores."""

from typing import Any

import torch
from torch import Tensor

_FEWEST_ROWS = 64  # oneDNN reorders the weight on every call, which costs more than it saves on fewer rows


def _is_faster() -> bool:
    """With AVX2 only, MKL is as fast, and does not reorder the weight."""
    return bool(torch.backends.mkldnn.is_available()) and torch.backends.cpu.get_cpu_capability() != "AVX2"


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """The faster product of float32 matrices on this CPU. It has no gradient."""
    return onednn_linear(x, weight, None) if _is_faster() and len(x) >= _FEWEST_ROWS else x @ weight.T


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN's product, with a weight that is plain or already laid out for it. It has no gradient."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return onednn_linear(gradients[0], ctx.weight.T, None), None, None


class _FrozenLinear(torch.nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if x.shape[:-1].numel() < _FEWEST_ROWS or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        product: Tensor = _FrozenProduct.apply(x.flatten(0, -2), self.weight, self.bias)  # type: ignore[no-untyped-call]
        return product.view(*x.shape[:-1], -1)


def use_onednn(model: torch.nn.Module) -> None:
    """Send through oneDNN each linear layer whose weights are frozen, float32, on a CPU and not sharded."""
    if not _is_faster():
        return
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and all(map(_is_plain_and_frozen, layer.parameters())):
            layer.__class__ = _FrozenLinear


def _is_plain_and_frozen(weight: Tensor) -> bool:
    plain = type(weight) is torch.nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
    return plain and not weight.requires_grad
