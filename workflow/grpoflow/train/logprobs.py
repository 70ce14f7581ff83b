"""The forward pass of training: from trajectories to the log-probabilities of the policy's own tokens."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpoflow.config.training import TrainConfig
from grpoflow.core.records import Trajectory
from grpoflow.models import loading
from grpoflow.models.positions import prompt_lengths
from grpoflow.models.support import restrict, support_sizes
from grpoflow.planning.footprint import MOST_KEPT_LOGITS
from grpoflow.train import head
from grpoflow.train.packing import IGNORED, ModelInput, can_pack, enable_packing, packed, padded


@dataclass(frozen=True)
class TokenScores:
    """For each trajectory, a value for each of the policy's tokens."""

    #: Under the distribution that is sampled from: after temperature, `top_k` and `top_p`.
    logprobs: list[Tensor]
    #: After temperature alone, as are the entropies. The KL term compares these.
    unfiltered: list[Tensor]
    entropy: list[Tensor]
    #: How many tokens `top_k` and `top_p` kept.
    support_sizes: list[Tensor]
    #: A mixture of experts' load-balancing loss, for the whole pass.
    aux_loss: Tensor | None = None
    #: If asked for, the KL divergence of the uniform distribution from each position's.
    certainty: list[Tensor] | None = None

    def split(self, sizes: Iterable[int]) -> Iterator["TokenScores"]:
        """Consecutive parts of so many rows."""
        for first, end in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
            rows: dict[str, Any] = {name: own[first:end] for name, own in vars(self).items() if isinstance(own, list)}
            yield replace(self, **rows)

    @classmethod
    def merged(cls, first: "TokenScores", second: "TokenScores", from_first: Sequence[bool]) -> "TokenScores":
        """The rows of two passes, in the order in which `from_first` takes them."""

        def rows(name: str) -> list[Tensor]:
            sources = {True: iter(getattr(first, name)), False: iter(getattr(second, name))}
            return [next(sources[flag]) for flag in from_first]

        return cls(rows("logprobs"), rows("unfiltered"), rows("entropy"), rows("support_sizes"), first.aux_loss)


def as_rows(rows: Sequence[Tensor | Sequence[float]], device: torch.device) -> Tensor:
    """Values for each token as [rows, tokens], padded with 0."""
    return pad_sequence([torch.as_tensor(row, dtype=torch.float32) for row in rows], batch_first=True).to(device)


class LogProbs(torch.nn.Module):
    """A module, so that DDP can wrap it. `chunked` is `model` with a head that never holds all the logits at once."""

    def __init__(
        self,
        model: Any,
        chunked: Any,
        train: TrainConfig,
        with_aux_loss: bool,
        entropy_in_loss: bool,
        is_plain_lora: bool,
    ) -> None:
        super().__init__()
        self.model, self._chunked = model, [chunked]  # in a list, lest its parameters be registered a second time
        self._train, self._with_aux_loss, self._entropy_in_loss = train, with_aux_loss, entropy_in_loss
        self._filters = train.top_p < 1 or train.top_k > 0
        self.packs, self._is_plain_lora = can_pack(model), is_plain_lora
        if self.packs:
            enable_packing(model)
        whole = self._filters or entropy_in_loss or loading.dtype(train.dtype) != torch.float32
        # Other adapters, and FSDP, may act in the model's own `forward`, which that path passes by.
        self._slices_head = is_plain_lora and self.packs and not whole and head.suits(model.get_output_embeddings())

    def forward(self, rows: Sequence[Trajectory], with_certainty: bool = False) -> TokenScores:
        """Score some trajectories in one pass. Those that have `support_sizes` are renormalised over that many."""
        device = loading.device()
        given = packed(rows, device, not self._is_plain_lora) if self.packs else padded(rows, device)
        scored_BT, counts = given.labels_BT != IGNORED, [row.policy_tokens for row in rows]
        arguments = (
            given.arguments | {"use_cache": False} | ({"output_router_logits": True} if self._with_aux_loss else {})
        )
        few_logits = self.packs and sum(counts) * self.model.config.vocab_size <= MOST_KEPT_LOGITS
        with prompt_lengths(given.prompt_lengths), loading.mixed_precision(self._train):
            if self._slices_head and not with_certainty:
                hidden_NE = self.model.get_decoder()(**arguments).last_hidden_state[scored_BT]
                layer, labels_N = self.model.get_output_embeddings(), given.labels_BT[scored_BT]
                logprobs_N, entropy_N = head.head_logprobs(hidden_NE, layer, labels_N, self._train.temperature)
                values: tuple[Tensor, ...] = (logprobs_N, logprobs_N, entropy_N, torch.zeros_like(labels_N))
            elif few_logits or self._filters or with_certainty:  # the last two need each position's whole distribution
                output = self.model(**arguments, logits_to_keep=scored_BT.any(dim=0).nonzero()[:, 0])
                values = self._from_logits(output.logits, given, rows, with_certainty)
            else:
                output = self._chunked[0](**arguments, shift_labels=given.labels_BT, fused_lm_head=True)
                logprobs_N = output.log_probs[scored_BT]
                values = (logprobs_N, logprobs_N, output.entropy[scored_BT], torch.zeros_like(logprobs_N))
        logprobs, unfiltered, entropy, sizes, *certainty = (
            list(each.index_select(0, given.order_N).split(counts)) for each in values
        )
        aux_loss = output.aux_loss if self._with_aux_loss else None
        return TokenScores(logprobs, unfiltered, entropy, sizes, aux_loss, *certainty)

    def _from_logits(
        self, logits_BTV: Tensor, given: ModelInput, rows: Sequence[Trajectory], with_certainty: bool
    ) -> tuple[Tensor, ...]:
        scored_BT = given.labels_BT != IGNORED
        labels_N = given.labels_BT[scored_BT]
        logits_NV = logits_BTV.squeeze(0) if len(logits_BTV) == 1 else logits_BTV[scored_BT[:, scored_BT.any(dim=0)]]
        with torch.autocast(logits_NV.device.type, enabled=False):
            logprobs_NV = (logits_NV.float() / self._train.temperature).log_softmax(dim=1)
            unfiltered_N = logprobs_NV.gather(1, labels_N[:, None])[:, 0]
            # The entropy's gradient would keep a second copy of the logits until the backward pass.
            source_NV = logprobs_NV if self._entropy_in_loss else logprobs_NV.detach()
            entropy_N = -torch.linalg.vecdot(source_NV.exp(), source_NV)
            certainty = [-logprobs_NV.mean(dim=1) - math.log(logprobs_NV.shape[1])] if with_certainty else []
        if not self._filters:
            return unfiltered_N, unfiltered_N, entropy_N, torch.zeros_like(labels_N), *certainty
        if rows[0].support_sizes is None:
            sizes_N = support_sizes(logprobs_NV, self._train.top_p, self._train.top_k)
        else:
            of_rows_N = labels_N.new_tensor([size for row in rows for size in row.support_sizes or ()])
            sizes_N = torch.zeros_like(labels_N).scatter_reduce(0, given.order_N, of_rows_N, "amax")
        logprobs_N = restrict(logprobs_NV, sizes_N, labels_N).gather(1, labels_N[:, None])[:, 0]
        return logprobs_N, unfiltered_N, entropy_N, sizes_N, *certainty
