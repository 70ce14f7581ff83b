"""Log-probabilities of a micro-batch from one sequence, with no padding and each prompt in it once."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from grpoflow.models.loading import is_plain_decoder
from grpoflow.models.positions import prompt_lengths

_IGNORED = -100
# Up to this many logits are kept for the backward pass. Past it TRL's head computes them twice, in chunks.
_MOST_KEPT_LOGITS = 2**26


def can_pack(model: Any) -> bool:
    """Whether packing is exact for this model."""
    return is_plain_decoder(model) and model.dtype == torch.float32 and model.config._attn_implementation == "sdpa"


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *args: Any,
    layout: tuple[Tensor, Tensor] | None = None,
    **options: Any,
) -> Any:
    """Transformers' SDPA. Given a `layout`, it attends row by row: one mask over the sequence would cost its square."""
    if layout is None:
        return sdpa_attention_forward(module, q, k, v, *args, **options)
    places_BL, slots_N = layout
    rows = (x[0].transpose(0, 1).index_select(0, places_BL.flatten()).unflatten(0, places_BL.shape) for x in (q, k, v))
    q, k, v = (x_BLHD.transpose(1, 2) for x_BLHD in rows)
    mixed_BHLD = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=options["scaling"], enable_gqa=True)
    return mixed_BHLD.transpose(1, 2).flatten(0, 1).index_select(0, slots_N)[None], None


AttentionInterface.register("sdpa", _attention)


def packed_logprobs(
    model: Any, ids_BL: Tensor, mask_BL: Tensor, kept: int, temperature: float
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropies of each row's last `kept` tokens, which are its completion.

    A prompt, less its last token, is a trunk. Each completion is a branch that starts with that token.
    """
    mask_BL = mask_BL.bool()
    trunks: dict[tuple[int, ...], range] = {}
    entries: list[tuple[int, ...]] = []  # token, label, position, row, prompt length
    places: list[Tensor] = []  # where each row's tokens are in the sequence
    for row, (ids, mask) in enumerate(zip(ids_BL, mask_BL, strict=True)):
        *shared, last = ids[:-kept][mask[:-kept]].tolist()
        completion = ids[-kept:][mask[-kept:]].tolist()
        if tuple(shared) not in trunks:
            trunks[tuple(shared)] = range(len(entries), len(entries) + len(shared))
            entries += [(token, _IGNORED, position, row, len(shared) + 1) for position, token in enumerate(shared)]
        branch = range(len(entries), len(entries) + len(completion))
        places.append(ids.new_tensor([*trunks[tuple(shared)], *branch]))
        pairs = enumerate(zip([last, *completion], completion, strict=False), start=len(shared))
        entries += [(token, label, position, row, len(shared) + 1) for position, (token, label) in pairs]

    tokens, labels, positions, rows, lengths = ids_BL.new_tensor(entries).T
    places_BL = torch.nn.utils.rnn.pad_sequence(places, batch_first=True)
    with prompt_lengths(lengths[None]):
        values = _score(
            model,
            labels,
            temperature,
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=mask_BL.new_ones(1, 1, 1, 1),  # unused, but with four dimensions no other is built
            layout=(places_BL, rows * places_BL.shape[1] + positions),
            use_cache=False,
        )
    filled = mask_BL[:, -kept:]
    logprobs, entropies = (value_N.new_zeros(filled.shape).masked_scatter(filled, value_N) for value_N in values)
    return logprobs, entropies


def _score(model: Any, labels: Tensor, temperature: float, **inputs: Any) -> tuple[Tensor, Tensor]:
    """The log-probability and the entropy at each place that has a label."""
    scored = (labels != _IGNORED).nonzero()[:, 0]
    if len(scored) * getattr(model, "module", model).config.vocab_size > _MOST_KEPT_LOGITS:
        output = model(**inputs, shift_labels=labels[None], fused_lm_head=True)
        return output.log_probs[0, scored], output.entropy[0, scored]
    logprobs_NV = (model(**inputs, logits_to_keep=scored).logits.squeeze(0).float() / temperature).log_softmax(dim=1)
    return logprobs_NV.gather(1, labels[scored, None])[:, 0], -torch.linalg.vecdot(logprobs_NV.exp(), logprobs_NV)
