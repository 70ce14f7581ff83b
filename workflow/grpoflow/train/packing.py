"""A micro-batch as one sequence, with no padding, and with the tokens that several rows begin with in it once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface

from grpoflow.core.records import Trajectory
from grpoflow.models.attention import attend
from grpoflow.models.loading import is_plain_decoder

#: The label of a position whose next token is not the policy's.
IGNORED = -100
_ATTENTION = "grpoflow_packed"


@dataclass(frozen=True)
class ModelInput:
    """A forward pass over some trajectories."""

    #: The model's keyword arguments.
    arguments: dict[str, Any]
    #: The next token at each position, or `IGNORED`.
    labels_BT: Tensor
    #: For each of the policy's tokens, row by row, its place among the positions that have a label.
    order_N: Tensor
    #: For adapters that act on some positions only.
    prompt_lengths: Tensor


def can_pack(model: Any) -> bool:
    """Whether packing is exact for this model."""
    return is_plain_decoder(model) and model.config._attn_implementation in ("sdpa", _ATTENTION)


def enable_packing(model: Any) -> None:
    """Give this model an attention function that takes packed input, and is SDPA for any other."""
    AttentionInterface.register(_ATTENTION, _attention)
    AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(_ATTENTION)


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *args: Any,
    layout: tuple[Tensor, Tensor] | None = None,
    **options: Any,
) -> Any:
    """Given a `layout`, attend within each row: one mask over the whole sequence would cost its length squared."""
    if layout is None:
        return AttentionInterface()["sdpa"](module, q, k, v, *args, **options)
    places_BL, slots_N = layout
    rows = (x[0].transpose(0, 1).index_select(0, places_BL.flatten()).unflatten(0, places_BL.shape) for x in (q, k, v))
    q, k, v = (x_BLHD.transpose(1, 2) for x_BLHD in rows)
    mixed_BHLD = attend(q, k, v, is_causal=True, scale=options["scaling"])
    return mixed_BHLD.transpose(1, 2).flatten(0, 1).index_select(0, slots_N)[None], None


def _labels(row: Trajectory) -> list[int]:
    """The label of each token but the last, which predicts nothing."""
    return [token if own else IGNORED for token, own in zip(row.token_ids[1:], row.loss_mask[1:], strict=True)]


def padded(rows: Sequence[Trajectory], device: torch.device) -> ModelInput:
    """One row for each trajectory. Padding is on the right, which leaves every token's position as it was sampled."""
    ids = [torch.tensor(row.token_ids) for row in rows]  # a router loss counts the last token too, as it does in TRL
    arguments = {
        "input_ids": pad_sequence(ids, batch_first=True).to(device),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True).to(device),
    }
    labels = pad_sequence([torch.tensor([*_labels(row), IGNORED]) for row in rows], True, IGNORED)
    order_N = torch.arange(sum(row.policy_tokens for row in rows), device=device)
    lengths = torch.tensor([[row.prompt_length] for row in rows], device=device)
    return ModelInput(arguments, labels.to(device), order_N, lengths)


def packed(rows: Sequence[Trajectory], device: torch.device, by_length: bool = True) -> ModelInput:
    """One row for all, as a tree. Trajectories share a token if they agree up to it and in its label.

    With `by_length` they must also agree in their prompt's length, which an adapter may act by.
    """
    nodes: dict[tuple[int, int, int], int] = {}  # by parent, token and label
    entries: list[tuple[int, ...]] = []  # token, label, position, row, prompt length
    places: list[Tensor] = []  # where each row's tokens are in the sequence
    for index, row in enumerate(rows):
        length = row.prompt_length
        path = [-1 - length * by_length]
        for at, (token, label) in enumerate(zip(row.token_ids, _labels(row), strict=False)):
            path.append(nodes.setdefault((path[-1], token, label), len(entries)))
            if path[-1] == len(entries):
                entries.append((token, label, at, index, length))
        places.append(torch.tensor(path[1:]))

    tokens, labels, positions, indices, lengths = torch.tensor(entries, device=device).T
    places_BL = pad_sequence(places, batch_first=True).to(device)
    arguments = {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        # `_attention` ignores this mask. Its four dimensions keep transformers from building one of its own.
        "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device),
        "layout": (places_BL, indices * places_BL.shape[1] + positions),
    }
    scored, visited = labels != IGNORED, torch.cat(places).to(device)
    return ModelInput(arguments, labels[None], (scored.cumsum(0) - 1)[visited[scored[visited]]], lengths[None])
