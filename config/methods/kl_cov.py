"""The loss of kl_cov.yaml."""

from torch import Tensor


def loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    batch_logprobs: Tensor,
    batch_advantages: Tensor,
    share: float,
    beta: float,
) -> Tensor:
    """The unclipped loss, plus beta times the size of the log-ratio for the chosen tokens."""

    def covariance(of_logprobs: Tensor, of_advantages: Tensor) -> Tensor:
        return (of_logprobs - batch_logprobs.mean()) * (of_advantages - batch_advantages.mean())

    count = max(1, int(share * len(batch_logprobs)))
    least = covariance(batch_logprobs, batch_advantages).topk(count).values[-1]
    log_ratio = logprobs - old_logprobs
    return -advantages * log_ratio.exp() + beta * log_ratio.abs() * (covariance(old_logprobs, advantages) >= least)
