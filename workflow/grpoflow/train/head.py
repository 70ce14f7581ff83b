"""Log-probabilities from a frozen output head on a CPU, without ever holding the logits.

A micro-batch's logits are far larger than the CPU's cache, so each pass over them waits for memory. Here they are made
for a slice of the vocabulary at a time. The gradient of a token's log-probability is its row of the head less the
expected row, so the same pass adds that up, and the backward pass has no product left to do.
"""

from typing import Any

import torch
from torch import Tensor

from grpoflow.models.onednn import linear

_SLICE = 1024


def suits(head: Any) -> bool:
    """Whether `head_logprobs` can stand for this layer."""
    plain = isinstance(head, torch.nn.Linear) and head.bias is None and type(head.weight) is torch.nn.Parameter
    return plain and head.weight.is_cpu and head.weight.dtype == torch.float32 and not head.weight.requires_grad


def head_logprobs(hidden_NE: Tensor, head: Any, labels_N: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each label's log-probability, and each position's entropy, which has no gradient."""
    scaled_NE = hidden_NE / temperature
    with torch.no_grad():
        normaliser_N, entropy_N, expected_NE = _over_vocabulary(scaled_NE, head, hidden_NE.requires_grad)
        own_NE = head.weight[labels_N]
        logprobs_N = torch.linalg.vecdot(scaled_NE, own_NE) - normaliser_N
    if not hidden_NE.requires_grad:
        return logprobs_N, entropy_N
    # The added term is 0, and has the log-probability's gradient.
    return logprobs_N + torch.linalg.vecdot(scaled_NE - scaled_NE.detach(), own_NE - expected_NE), entropy_N


def _over_vocabulary(x_NE: Tensor, head: Any, with_expected: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The log of the softmax's normaliser, its entropy, and its expected row. Sums are kept below a running maximum."""
    top_N1 = x_NE.new_full((len(x_NE), 1), torch.finfo(x_NE.dtype).min / 2)
    total_N1, weighted_N1, expected_NE = torch.zeros_like(top_N1), torch.zeros_like(top_N1), torch.zeros_like(x_NE)
    for rows_SE in head.weight.split(_SLICE):
        logits_NS = linear(x_NE, rows_SE)
        before_N1, top_N1 = top_N1, torch.maximum(top_N1, logits_NS.amax(dim=1, keepdim=True))
        shrink_N1, shares_NS = (before_N1 - top_N1).exp(), logits_NS.sub_(top_N1).exp()
        weighted_N1 = (weighted_N1 + (before_N1 - top_N1) * total_N1) * shrink_N1
        weighted_N1 += logits_NS.mul_(shares_NS).sum(dim=1, keepdim=True)
        total_N1 = total_N1 * shrink_N1 + shares_NS.sum(dim=1, keepdim=True)
        if with_expected:
            expected_NE = torch.addcmul(linear(shares_NS, rows_SE.T), expected_NE, shrink_N1)
    return (top_N1 + total_N1.log())[:, 0], (total_N1.log() - weighted_N1 / total_N1)[:, 0], expected_NE / total_N1
