"""LoReFT and DiReFT (arXiv 2404.03592): low-rank edits to the output of transformer blocks."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from grpoflow.adapters.base import BaseAdapter, product_norm
from grpoflow.config.adapters import ReftAdapterConfig
from grpoflow.errors import UserError
from grpoflow.models.positions import PositionMask


class LoReft(nn.Module):
    """Rᵀ(Wh + b - Rh). R is made orthonormal from `basis` each time, so no optimiser can spoil it."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.basis = nn.Parameter(nn.init.orthogonal_(torch.empty(rank, width)))
        self.weight = nn.Parameter(self.rotation().detach().contiguous())
        self.bias = nn.Parameter(torch.zeros(rank))

    def rotation(self) -> Tensor:
        """R."""
        q, r = torch.linalg.qr(self.basis.T)
        rows: Tensor = (q * r.diagonal().sign()).T
        return rows

    def factors(self) -> tuple[Tensor, Tensor]:
        """The edit is (h downᵀ + b) up."""
        rotation = self.rotation()
        return self.weight - rotation, rotation


class DiReft(nn.Module):
    """W₂ᵀ(W₁h + b)."""

    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(nn.init.orthogonal_(torch.empty(rank, width)))
        self.up = nn.Parameter(torch.zeros(rank, width))
        self.bias = nn.Parameter(torch.zeros(rank))

    def factors(self) -> tuple[Tensor, Tensor]:
        """The edit is (h downᵀ + b) up."""
        return self.down, self.up


class Reft(BaseAdapter):
    """The edits are in `model.edits`, by layer, and are computed in float32."""

    def __init__(self, config: ReftAdapterConfig) -> None:
        self._config = config

    def build(self, base: Any) -> Any:
        """Freeze `base`, and hook an edit onto each chosen block."""
        config, sizes = self._config, base.config.get_text_config()
        lists = (module for module in base.get_decoder().modules() if isinstance(module, nn.ModuleList))
        blocks = next((found for found in lists if len(found) == sizes.num_hidden_layers), None)
        if blocks is None:
            raise UserError(f"adapter.kind: {config.kind} cannot find the blocks of a {sizes.model_type} model")
        if outside := [layer for layer in config.layers or () if not 0 <= layer < len(blocks)]:
            raise UserError(f"adapter.layers: there is no layer {outside[0]}; the model has 0 to {len(blocks) - 1}")
        if config.rank > sizes.hidden_size:
            raise UserError(f"adapter.rank: must be at most the model's width, {sizes.hidden_size}")
        base.requires_grad_(False)
        kind, mask = LoReft if config.kind == "loreft" else DiReft, PositionMask(base, config.position)
        layers = sorted(set(config.layers or range(len(blocks))))
        base.edits = nn.ModuleDict(
            {str(layer): kind(sizes.hidden_size, config.rank).to(base.device) for layer in layers}
        )
        for layer in layers:
            blocks[layer].register_forward_hook(_hook(base.edits[str(layer)], mask))
        return base

    @torch.no_grad()
    def update_norms(self, model: Any) -> dict[str, float]:
        """The norm of each edit as an affine map."""
        norms = {}
        for layer, edit in model.edits.items():
            down, up = edit.factors()
            norms[f"edits.{layer}"] = product_norm(up.T, torch.cat([down, edit.bias[:, None]], dim=1))
        return norms


def _hook(edit: Any, mask: PositionMask) -> Any:
    def edited(_: Any, __: Any, output: Any) -> Any:
        hidden_BTE = output[0] if isinstance(output, tuple) else output
        with torch.autocast(hidden_BTE.device.type, enabled=False):
            down, up = edit.factors()
            hidden_BTE = hidden_BTE + mask(F.linear(hidden_BTE.float(), down, edit.bias) @ up).to(hidden_BTE.dtype)
        return (hidden_BTE, *output[1:]) if isinstance(output, tuple) else hidden_BTE

    return edited
