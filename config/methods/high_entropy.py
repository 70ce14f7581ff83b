"""The loss of high_entropy.yaml."""

import torch
from torch import Tensor


def loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, entropy: Tensor, batch_entropy: Tensor, share: float
) -> Tensor:
    """The clipped loss, as a mean over the kept tokens. The margin keeps a token's own rounding from dropping it."""
    least = batch_entropy.sort().values[int((1 - share) * len(batch_entropy))] - 1e-5
    ratio = (logprobs - old_logprobs).exp()
    clipped = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.28) * advantages)
    return clipped * (entropy >= least) / (batch_entropy >= least).float().mean()
