"""Samples from any transformers causal model, with a seed per sample."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from grpoflow.core.interfaces import Adapter
from grpoflow.core.records import Diverged, Policy, Request, Sample, Sampling


class TorchEngine:
    """Reads each distinct prompt once, and drops rows from the batch as they finish."""

    name = "torch"

    def __init__(self, model: Any, adapter: Adapter, batch_size: int) -> None:
        self._model = model
        self._adapter = adapter
        self._batch_size = batch_size
        self._loaded: Path | None = None

    def generate(self, requests: Sequence[Request], policy: Policy, sampling: Sampling) -> Iterator[Sample]:
        """Yield each completion as it finishes."""
        if policy.weights and policy.weights != self._loaded:
            self._adapter.load(self._model, policy.weights)
            self._loaded = policy.weights
        was_training = self._model.training
        self._model.eval()
        try:
            for first in range(0, len(requests), self._batch_size):
                yield from self._batch(requests[first : first + self._batch_size], first, sampling)
        finally:
            self._model.train(was_training)

    @torch.no_grad()
    def _batch(self, requests: Sequence[Request], first: int, sampling: Sampling) -> Iterator[Sample]:
        device = self._model.device
        prompts = list(dict.fromkeys(request.prompt_ids for request in requests))
        rows = [torch.tensor(prompt, device=device) for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
        logits, cache = self._forward(ids, mask, None)

        # Each sample's random numbers are drawn up front, so they do not depend on its neighbours.
        draws = np.stack(
            [np.random.default_rng(request.seed).random(sampling.max_tokens) for request in requests]
        )
        draws_BT = torch.from_numpy(draws).to(device)
        tokens: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in requests]
        live = list(range(len(requests)))
        copies = torch.tensor([prompts.index(request.prompt_ids) for request in requests], device=device)
        cache.reorder_cache(copies)
        logits, mask = logits[copies], mask[copies]

        for position in range(sampling.max_tokens):
            chosen, chosen_logprobs = _draw(logits, draws_BT[live, position], sampling.temperature)
            keep = []
            for slot, (row, token) in enumerate(zip(live, chosen, strict=True)):
                tokens[row].append(token)
                logprobs[row].append(chosen_logprobs[slot])
                ended = token in sampling.stop_ids
                if ended or position + 1 == sampling.max_tokens:
                    yield Sample(first + row, tokens[row], logprobs[row], truncated=not ended)
                else:
                    keep.append(slot)
            if not keep:
                return
            if len(keep) < len(live):
                cache.reorder_cache(torch.tensor(keep, device=device))
                mask, live = mask[keep], [live[slot] for slot in keep]
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            logits, cache = self._forward(
                torch.tensor([[tokens[row][-1]] for row in live], device=device), mask, cache
            )

    def _forward(self, ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        output = self._model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        return output.logits[:, -1], output.past_key_values


def _draw(
    logits_BV: torch.Tensor, uniform_B: torch.Tensor, temperature: float
) -> tuple[list[int], list[float]]:
    """Pick each row's token by inverting its cumulative distribution."""
    logprobs_BV = torch.log_softmax(logits_BV.float() / temperature, dim=-1)
    cumulative_BV = logprobs_BV.exp().cumsum(dim=-1, dtype=torch.float64)
    total_B1 = cumulative_BV[:, -1:]
    if not total_B1.isfinite().all():
        raise Diverged("the policy's logits are not finite")
    tokens_B1 = torch.searchsorted(cumulative_BV, uniform_B[:, None] * total_B1, right=True)
    return tokens_B1[:, 0].tolist(), logprobs_BV.gather(1, tokens_B1)[:, 0].tolist()
