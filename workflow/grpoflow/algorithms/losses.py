"""The terms of the loss that TRL does not supply, as pure functions of tensors of [rows, tokens]."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from grpoflow.algorithms.own import OnDemand, OwnFunctions
from grpoflow.errors import UserError

#: The cap on the weight that corrects for a sampler with other weights or kernels. It is TRL's default too.
_MAX_CORRECTION = 3.0


def kl_penalty(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimate of each token's KL divergence from the reference, which is never negative."""
    log_ratio = reference_logprobs - logprobs
    return log_ratio.exp() - log_ratio - 1


def sampler_correction(old_logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """Truncated importance weights: the learner's probability of each token over the sampler's."""
    return (old_logprobs - sampler_logprobs).exp().clamp(max=_MAX_CORRECTION)


def clipped_tokens(
    log_ratio: Tensor, advantages: Tensor, mask: Tensor, bounds: tuple[float, float], by_row: bool
) -> Tensor:
    """The tokens whose ratio has passed a bound in the direction of their advantage. `by_row` is GSPO's one ratio."""
    if by_row:
        log_ratio = (log_ratio * mask).sum(dim=1, keepdim=True) / mask.sum(dim=1, keepdim=True).clamp(min=1)
    ratio = log_ratio.exp()
    return mask.bool() & torch.where(advantages < 0, ratio < bounds[0], (advantages > 0) & (ratio > bounds[1]))


def own_loss(
    own: OwnFunctions, step: int, keywords: Mapping[str, Any], of_batch: OnDemand, occasion: int = 0
) -> Tensor:
    """Each token's loss by the user's function, and 0 outside the mask."""
    target, logprobs, mask = own.target("loss_type"), keywords["logprobs"], keywords["mask"].bool()
    loss = own.call("loss_type", step, keywords, of_batch, occasion)
    if not isinstance(loss, Tensor):
        raise UserError(f"{target} returned {loss!r:.60}, not a tensor with the loss of each token")
    if loss.shape != logprobs.shape:
        wanted = f"the shape of logprobs, {list(logprobs.shape)}: return each token's loss, and grpoflow averages them"
        raise UserError(f"{target} returned the shape {list(loss.shape)}, not {wanted}")
    if not loss.requires_grad:
        raise UserError(f"{target} returned a loss that is detached from logprobs, so nothing would be learned")
    return loss.where(mask, 0.0)
