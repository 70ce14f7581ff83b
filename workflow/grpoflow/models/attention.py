"""Grouped-query attention that stays on SDPA's fast kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def _groups_natively(q: Tensor, mask: Tensor | None) -> bool:
    """On CUDA only flash attention shares key heads, and it takes neither a mask nor float32."""
    return not q.is_cuda or (mask is None and q.dtype != torch.float32)


def attend(q_BHTD: Tensor, k_BGLD: Tensor, v_BGLD: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    """Where need be the key heads are repeated, since SDPA would otherwise hold every score at once."""
    if (copies := q_BHTD.shape[1] // k_BGLD.shape[1]) > 1 and not _groups_natively(q_BHTD, mask):
        k_BGLD, v_BGLD, copies = k_BGLD.repeat_interleave(copies, dim=1), v_BGLD.repeat_interleave(copies, dim=1), 1
    return F.scaled_dot_product_attention(q_BHTD, k_BGLD, v_BGLD, mask, enable_gqa=copies > 1, **options)
