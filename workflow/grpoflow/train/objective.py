"""A micro-batch's whole loss, and the sums from which a step's metrics are made."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from grpoflow.algorithms.losses import clipped_tokens, kl_penalty, own_loss, sampler_correction
from grpoflow.algorithms.own import OnDemand, OwnFunctions
from grpoflow.config.settings import Arm
from grpoflow.core.records import Batch, mean_of
from grpoflow.models import loading
from grpoflow.system.hashing import derive_seed
from grpoflow.train.logprobs import TokenScores, as_rows
from grpoflow.train.minibatches import Row, rows_of


@dataclass(frozen=True)
class MicroBatch:
    """Tensors of [rows, tokens] that hold the policy's own tokens only. Padding is 0, and outside `mask`."""

    rows: Sequence[Row]
    logprobs: Tensor
    unfiltered_logprobs: Tensor
    entropy: Tensor
    old_logprobs: Tensor
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None
    #: 1 for each token in the loss.
    mask: Tensor
    #: [rows, 1], unless there is one for each token.
    advantages: Tensor
    #: [rows, 1].
    weights: Tensor
    aux_loss: Tensor | None

    @classmethod
    def of(cls, rows: Sequence[Row], scores: TokenScores) -> "MicroBatch":
        """The rows with their forward pass."""
        device = scores.logprobs[0].device

        def stored(name: str) -> Tensor | None:
            values = [getattr(row.trajectory, name) for row in rows]
            return None if values[0] is None else as_rows(values, device)

        logprobs, old, sampler = as_rows(scores.logprobs, device), stored("old_logprobs"), stored("logprobs")
        old = logprobs.detach() if old is None else old
        tokens, advantages, weights = as_rows([[row.tokens, row.advantage, row.weight] for row in rows], device).split(
            1, 1
        )
        if rows[0].token_advantages:
            advantages = as_rows([row.by_token for row in rows], device)
        return cls(
            rows=rows,
            logprobs=logprobs,
            unfiltered_logprobs=as_rows(scores.unfiltered, device),
            entropy=as_rows(scores.entropy, device),
            old_logprobs=old,
            sampler_logprobs=old if sampler is None else sampler,
            reference_logprobs=stored("reference_logprobs"),
            mask=(torch.arange(logprobs.shape[1], device=device) < tokens).float(),
            advantages=advantages,
            weights=weights,
            aux_loss=scores.aux_loss,
        )


@dataclass(frozen=True)
class Tally:
    """Sums over one micro-batch in one process. None marks what the arm does not measure."""

    loss: float
    tokens: float
    entropy: float
    kl: float | None
    clipped: float | None
    #: The sampler's and the learner's log-probabilities are compared on every token, in the loss or not.
    gap: float
    gap_tokens: int


class LibraryLoss(Protocol):
    """TRL's loss, as the learner offers it."""

    args: Any

    def __call__(self, micro: MicroBatch, weights_R1: Tensor) -> Tensor:
        """The weighted sum of the tokens' losses, plus the terms that TRL averages by itself."""


class Objective:
    """The policy term, which is TRL's or the user's, plus the KL term, under the arm's averaging."""

    def __init__(self, own: OwnFunctions, library: LibraryLoss, shares_weights: bool) -> None:
        self._train, self._own, self._library, self._shares_weights = own.arm.train, own, library, shares_weights

    def has_gradient(self, row: Row) -> bool:
        """Whether a row can move the weights. Only TRL's losses are known to vanish with the advantage."""
        return bool(
            row.tokens and (any(row.token_advantages or [row.advantage]) or self._train.beta or self._train.own_loss)
        )

    def __call__(self, micro: MicroBatch, accumulation: int, step: int, of_batch: OnDemand) -> tuple[Tensor, Tally]:
        """The micro-batch's part of the loss of an update that has `accumulation` micro-batches in this process."""
        target = self._train.own_loss
        # Dividing afterwards leaves the weights as they are, and averages the entropy bonus and the router loss.
        loss = self._library(micro, micro.weights * (0 if target else accumulation)) / accumulation
        if target and micro.mask.any():
            loss = loss + self._own_term(micro, step, of_batch)
        kl = None
        if micro.reference_logprobs is not None:
            kl = kl_penalty(micro.unfiltered_logprobs, micro.reference_logprobs) * micro.mask
            if self._library.args.use_bias_correction_kl:
                kl = kl * (micro.logprobs - micro.old_logprobs).exp()
            loss = loss + self._train.beta * (kl * micro.weights).sum()
        return loss, self._tally(micro, loss, kl)

    def _own_term(self, micro: MicroBatch, step: int, of_batch: OnDemand) -> Tensor:
        """The function gets only the rows in the loss, so that it can divide by each row's `mask.sum()`."""
        rows_R = micro.mask.any(dim=1)
        names = ("logprobs", "old_logprobs", "advantages", "mask", "entropy", "sampler_logprobs", "reference_logprobs")
        tensors = {name: None if getattr(micro, name) is None else getattr(micro, name)[rows_R] for name in names}
        occasion = (
            derive_seed([row.trajectory.token_ids for row in micro.rows])
            if "rng" in self._own.names("loss_type")
            else 0
        )
        losses = own_loss(self._own, step, tensors, of_batch, occasion)
        if not self._shares_weights:
            losses = losses * sampler_correction(micro.old_logprobs, micro.sampler_logprobs)[rows_R]
        return (losses * micro.weights[rows_R]).sum()

    @torch.no_grad()
    def _tally(self, micro: MicroBatch, loss: Tensor, kl: Tensor | None) -> Tally:
        args, clipped = self._library.args, None
        if not (self._train.own_loss or self._train.is_supervised or args.loss_type == "sapo"):
            bounds = (1 - args.epsilon, 1 + (args.epsilon_high or args.epsilon))
            bounds = (0.0, args.epsilon_high) if args.loss_type == "cispo" else bounds
            log_ratio, by_row = micro.logprobs - micro.old_logprobs, args.importance_sampling_level == "sequence"
            clipped = float(clipped_tokens(log_ratio, micro.advantages, micro.mask, bounds, by_row).sum())
        return Tally(
            loss=float(loss),
            tokens=float(micro.mask.sum()),
            entropy=float((micro.entropy * micro.mask).sum()),
            kl=None if kl is None else float(kl.sum()),
            clipped=clipped,
            gap=float((micro.old_logprobs - micro.sampler_logprobs).abs().sum()),
            gap_tokens=sum(len(row.trajectory.logprobs or ()) for row in micro.rows if not row.trajectory.added),
        )


def batch_figures(batch: Batch, arm: Arm) -> OnDemand:
    """For a loss of the user's, a value for each token in the whole batch's loss, as it was before the first update."""

    def flat(values: Callable[[Row], Sequence[float] | None]) -> Callable[[], Tensor]:
        def compute() -> Tensor:
            found = [value for row in rows_of(batch, arm) if row.tokens for value in values(row) or ()]
            return torch.tensor(found, dtype=torch.float32, device=loading.device())

        return functools.cache(compute)

    return {
        "batch_entropy": flat(lambda row: row.trajectory.entropy),
        "batch_logprobs": flat(lambda row: row.trajectory.old_logprobs or row.trajectory.logprobs),
        "batch_advantages": flat(lambda row: row.by_token),
    }


def summary(by_process: Sequence[Sequence[Tally]], updates: int) -> dict[str, float | None]:
    """A step's metrics from each process's tallies. Entropy and KL are means of the micro-batches' means, as in TRL."""
    tallies = [tally for own in by_process for tally in own]

    def ratio(some: Sequence[Tally], name: str, per: str = "tokens") -> float | None:
        total = sum(getattr(tally, per) for tally in some)
        return (
            sum(getattr(tally, name) for tally in some) / total
            if total and getattr(some[0], name) is not None
            else None
        )

    return {
        "loss": sum(tally.loss for tally in tallies) / len(by_process) / updates,
        **{name: mean_of([ratio(some, name) for some in zip(*by_process, strict=True)]) for name in ("entropy", "kl")},
        "clip_ratio": ratio(tallies, "clipped"),
        "logprob_gap": ratio(tallies, "gap", "gap_tokens"),
    }
