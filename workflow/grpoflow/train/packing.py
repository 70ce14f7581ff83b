"""Log-probabilities of a micro-batch from one sequence, with no padding and each prompt in it once."""

from typing import Any

import torch
from torch import Tensor

from grpoflow.models.loading import is_plain_decoder
from grpoflow.models.positions import prompt_lengths

# Attention over the packed sequence grows with its square, and past this outweighs what packing saves.
_MAX_TOKENS = 2048
_IGNORED = -100


def can_pack(model: Any, rows: int, length: int) -> bool:
    """Whether packing is exact for this model, and worth while for this many tokens."""
    plain = is_plain_decoder(model) and model.dtype == torch.float32
    return plain and model.config._attn_implementation == "sdpa" and rows * length <= _MAX_TOKENS


def packed_logprobs(model: Any, ids_BL: Tensor, mask_BL: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies of each row's last `kept` tokens, which are its completion.

    A prompt, less its last token, is a trunk. Each completion is a branch that starts with that token.
    """
    mask_BL = mask_BL.bool()
    trunks: dict[tuple[int, ...], int] = {}
    entries: list[tuple[int, ...]] = []  # token, label, position, owner, trunk, prompt length
    for ids, mask in zip(ids_BL, mask_BL, strict=True):
        *shared, last = ids[:-kept][mask[:-kept]].tolist()
        completion = ids[-kept:][mask[-kept:]].tolist()
        if tuple(shared) not in trunks:
            trunks[tuple(shared)] = owner = len(entries)
            entries += [
                (token, _IGNORED, position, owner, owner, len(shared) + 1) for position, token in enumerate(shared)
            ]
        trunk, owner = trunks[tuple(shared)] if shared else -1, len(entries)
        pairs = enumerate(zip([last, *completion], completion, strict=False), start=len(shared))
        entries += [(token, label, position, owner, trunk, len(shared) + 1) for position, (token, label) in pairs]

    tokens, labels, positions, owners, own_trunks, lengths = torch.tensor(entries, device=ids_BL.device).T
    visible = ((owners[:, None] == owners) | (own_trunks[:, None] == owners)).tril()
    with prompt_lengths(lengths[None]):
        output = model(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=visible[None, None],
            shift_labels=labels[None],
            fused_lm_head=True,
        )
    scored, places = labels != _IGNORED, mask_BL[:, -kept:]
    logprobs, entropies = (
        values.new_zeros(places.shape).masked_scatter(places, values[0, scored])
        for values in (output.log_probs, output.entropy)
    )
    return logprobs, entropies
