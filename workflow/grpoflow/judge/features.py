"""What the embedded judge sees of a story."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoTokenizer

from grpoflow.config.training import TrainConfig
from grpoflow.core.records import Floats
from grpoflow.core.text import copied_share, repeated_share, window_variety, words_of
from grpoflow.models.embedder import load_embedder
from grpoflow.models.fetch import Pretrained
from grpoflow.models.loading import device, load_causal_lm
from grpoflow.models.onednn import use_onednn

_WINDOW_TOKENS = _BATCH_TOKENS = 256


class Features:
    """Embeds stories, and measures a few named things about each."""

    def __init__(
        self,
        embedder: Pretrained,
        language_model: Pretrained,
        encoder: Pretrained | None = None,
        layers: int | None = None,
    ) -> None:
        self._embedder = load_embedder(embedder.folder)
        self._tokenizer = AutoTokenizer.from_pretrained(language_model.folder)
        self._model = load_causal_lm(language_model, TrainConfig(dtype="float32"))
        use_onednn(self._model.requires_grad_(False))
        self._encoder = _Encoder(encoder, layers) if encoder and layers else None

    def measure(self, items: Sequence[tuple[str, str]]) -> tuple[Floats, dict[str, Floats]]:
        """The embeddings and named features of (prompt, story) pairs."""
        prompts, stories = zip(*items, strict=True)
        embeddings_ND = self._embedder.embed(stories)
        words = [words_of(story) for story in stories]
        named = {
            "relevance": (embeddings_ND * self._embedder.embed(prompts)).sum(axis=1),
            "copying": [copied_share(story, words_of(prompt)) for prompt, story in zip(prompts, words, strict=True)],
            "variety": [window_variety(story) for story in words],
            "repetition": [repeated_share(story, 3) for story in words],
            "word_length": [sum(map(len, story)) / max(1, len(story)) for story in words],
            "surprisal": self._surprisals(stories),
            "length": [math.log(max(1, len(story))) for story in words],
        }
        states_ND = self._encoder.states(stories) if self._encoder else embeddings_ND
        return states_ND, {name: np.array(values, dtype=np.float64) for name, values in named.items()}

    def _surprisals(self, stories: Sequence[str]) -> list[float]:
        """The language model's mean loss per token, in nats, over the whole of each story."""
        return _mean_over_tokens(stories, self._tokenizer, self._losses)

    @torch.no_grad()
    def _losses(self, windows: Sequence[tuple[int, ...]]) -> list[float]:
        """Each window's summed loss. Padding is on the right, where no real token attends to it."""
        rows = [torch.tensor([self._tokenizer.eos_token_id, *window], device=self._model.device) for window in windows]
        logits_BTV = self._model(pad_sequence([row[:-1] for row in rows], batch_first=True), use_cache=False).logits
        return [
            torch.nn.functional.cross_entropy(logits_TV[: len(row) - 1], row[1:], reduction="sum").item()
            for logits_TV, row in zip(logits_BTV, rows, strict=True)
        ]


class _Encoder:
    """The first layers of a BERT-like model. Its middle states tell more of a text's craft than its last do."""

    def __init__(self, source: Pretrained, layers: int) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(source.folder)
        model = AutoModel.from_pretrained(source.folder, num_hidden_layers=layers, add_pooling_layer=False)
        self._model = model.to(device()).eval()
        use_onednn(self._model.requires_grad_(False))

    def states(self, stories: Sequence[str]) -> Floats:
        """Each story's mean state."""
        return np.array(_mean_over_tokens(stories, self._tokenizer, self._sums), dtype=np.float64)

    @torch.no_grad()
    def _sums(self, windows: Sequence[tuple[int, ...]]) -> list[Floats]:
        first, last = self._tokenizer.cls_token_id, self._tokenizer.sep_token_id
        batch = self._tokenizer.pad({"input_ids": [[first, *window, last] for window in windows]}, return_tensors="pt")
        states_BTD = self._model(**batch.to(self._model.device)).last_hidden_state.cpu().numpy()
        return [
            states_TD[1 : len(window) + 1].sum(axis=0) for states_TD, window in zip(states_BTD, windows, strict=True)
        ]


def _mean_over_tokens(
    stories: Sequence[str], tokenizer: Any, sums: Callable[[Sequence[tuple[int, ...]]], list[Any]]
) -> list[Any]:
    """A mean over each story's tokens, however many. `sums` adds the quantity up over each of some windows."""
    texts = [" ".join(story.split()) or "." for story in stories]
    encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    windows = [
        [tuple(ids[start : start + _WINDOW_TOKENS]) for start in range(0, len(ids), _WINDOW_TOKENS)] for ids in encoded
    ]
    # Windows of similar length share a pass, since on a CPU a short one takes as long as reading the weights.
    waiting = sorted({window for own in windows for window in own}, key=lambda window: (-len(window), window))
    found: dict[tuple[int, ...], Any] = {}
    while waiting:
        count = _BATCH_TOKENS // len(waiting[0])
        batch, waiting = waiting[:count], waiting[count:]
        found |= zip(batch, sums(batch), strict=True)
    return [sum(found[window] for window in own) / sum(map(len, own)) for own in windows]
