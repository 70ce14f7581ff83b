"""Decodes one batch. Rows share a place in the decoder until they differ, and leave it as they finish."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from grpoflow.core.records import Floats, Request, Sample, Sampling
from grpoflow.engines.torch.decoders import Decoder
from grpoflow.engines.torch.past import BatchPast, Past
from grpoflow.models.support import restrict, support_sizes

NOT_FINITE = "the policy's logits are not finite"


@dataclass(frozen=True)
class Row:
    """One completion of a batch, and the number of the adapter that writes it."""

    request: Request
    sampling: Sampling
    adapter: int = 0


def distinct_prompts(rows: Sequence[Row]) -> list[tuple[int, tuple[int, ...]]]:
    """The adapter and tokens of each prompt that a decoder starts from, in its order."""
    return list(dict.fromkeys((row.adapter, row.request.prompt_ids) for row in rows))


def has_diverged(sample: Sample) -> bool:
    """Whether `decode` ended a row because its logits were not finite."""
    return math.isnan(sample.logprobs[-1])


@torch.no_grad()
def decode(decoder: Decoder, rows: Sequence[Row], device: torch.device) -> Iterator[Sample]:
    """Yield each row's completion as it finishes."""
    places = {prompt: place for place, prompt in enumerate(distinct_prompts(rows))}
    prompts = [torch.tensor(ids, device=device) for _, ids in places]
    ids = pad_sequence(prompts, batch_first=True, padding_side="left")
    mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
    slots = [places[row.adapter, row.request.prompt_ids] for row in rows]
    longest = max(row.sampling.max_tokens for row in rows)
    pasts = {(row.adapter, row.request.prompt_ids): cast("Past | None", row.request.past) for row in rows}
    logits = decoder.start(ids, mask, longest, BatchPast.of(list(pasts.values()), list(map(len, prompts))))

    # Each sample has its own stream of random numbers, so they do not depend on its neighbours.
    streams = [np.random.default_rng(row.request.seed) for row in rows]
    side = math.isqrt(logits.shape[1] - 1) + 1
    tokens: list[list[int]] = [[] for _ in rows]
    logprobs: list[list[float]] = [[] for _ in rows]
    live = list(range(len(rows)))
    for position in range(longest):
        noise_B2S = torch.from_numpy(np.stack([_noise(streams[row], side) for row in live])).to(device)
        chosen = _draw_each(
            logits[slots] if slots != list(range(len(logits))) else logits,
            noise_B2S,
            [rows[row].sampling for row in live],
        )
        #: The rows that go on, by their slot and their token. A decoder that cannot branch gets one for each row.
        branches: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for row, slot, (token, logprob) in zip(live, slots, chosen, strict=True):
            tokens[row].append(token)
            logprobs[row].append(logprob)
            ended = token in rows[row].sampling.stop_ids
            if ended or position + 1 == rows[row].sampling.max_tokens or math.isnan(logprob):
                past = decoder.past(slot) if rows[row].sampling.continues else None
                yield Sample(row, tokens[row], logprobs[row], not ended, past=past)
            else:
                branches[slot, token, 0 if decoder.can_branch else row].append(row)
        if not branches:
            return
        order = _in_place(list(branches))
        live = [row for branch in order for row in branches[branch]]
        if (parents := [branch[0] for branch in order]) != list(range(len(logits))):
            decoder.select(torch.tensor(parents, device=device), len(live))
        slots = [slot for slot, branch in enumerate(order) for _ in branches[branch]]
        logits = decoder.step(torch.tensor([branch[1] for branch in order], device=device))


def _in_place(branches: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """An order in which as many branches as possible keep their slot, so that little of the cache is moved."""
    staying = {branch[0]: branch for branch in branches}
    moving = (branch for branch in branches if staying[branch[0]] != branch or branch[0] >= len(branches))
    return [staying.get(slot) or next(moving) for slot in range(len(branches))]


def _noise(stream: np.random.Generator, side: int) -> Floats:
    """One token's noise, for the columns of `_draw`'s square and for the places in a column."""
    return stream.gumbel(size=(2, side))


def _draw_each(logits_BV: Tensor, noise_B2S: Tensor, samplings: Sequence[Sampling]) -> list[tuple[int, float]]:
    """Each row's token and its log-probability, under the row's own settings."""
    slots_by_sampling = defaultdict(list)
    for slot, sampling in enumerate(samplings):
        slots_by_sampling[sampling].append(slot)
    if len(slots_by_sampling) == 1:
        return _draw(logits_BV, noise_B2S, samplings[0])
    chosen: dict[int, tuple[int, float]] = {}
    for sampling, slots in slots_by_sampling.items():
        chosen |= zip(slots, _draw(logits_BV[slots], noise_B2S[slots], sampling), strict=True)
    return [chosen[slot] for slot in range(len(samplings))]


def _draw(logits_BV: Tensor, noise_B2S: Tensor, sampling: Sampling) -> list[tuple[int, float]]:
    """Pick each row's token by the Gumbel-max trick. A row that has no distribution gets NaN.

    Close policies with the same noise mostly pick the same token (arXiv 2502.01754), which pairs the arms' samples.
    Noise for the whole vocabulary would be slow to make, so the tokens are laid out in a square of side S. A column is
    picked by its total probability, and then a token in it. Common tokens have close ids, and so get a column each.
    """
    if not sampling.temperature:  # greedy, where each token has a probability of 1
        top_B, tokens_B = logits_BV.float().max(dim=1)
        return _on_host(tokens_B, top_B * 0)
    logprobs_BV = torch.log_softmax(logits_BV.float() / sampling.temperature, dim=-1)
    if sampling.top_p < 1 or sampling.top_k:
        logprobs_BV = restrict(logprobs_BV, support_sizes(logprobs_BV, sampling.top_p, sampling.top_k))
    rows_B, side = torch.arange(len(logits_BV), device=logits_BV.device), noise_B2S.shape[2]
    square_BSS = pad(logprobs_BV, (0, side * side - logprobs_BV.shape[1]), value=-math.inf).view(-1, side, side)
    totals_BS = square_BSS.exp().sum(dim=1)
    column_B = (totals_BS.log() + noise_B2S[:, 0]).argmax(dim=1)
    line_B = (square_BSS[rows_B, :, column_B] + noise_B2S[:, 1]).argmax(dim=1)
    chosen_B = square_BSS[rows_B, line_B, column_B].where(totals_BS.sum(dim=1).isfinite(), math.nan)
    tokens_B = (line_B * side + column_B).clamp(max=logits_BV.shape[1] - 1)
    return _on_host(tokens_B, chosen_B)


def _on_host(tokens_B: Tensor, logprobs_B: Tensor) -> list[tuple[int, float]]:
    """In one transfer, since each waits for the GPU. A float32 holds any token's id exactly."""
    return [(int(token), logprob) for token, logprob in torch.stack([tokens_B.float(), logprobs_B], dim=1).tolist()]
