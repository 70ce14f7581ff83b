"""Unit embeddings of whole texts."""

import functools
import itertools
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

from grpoflow.core.records import Floats
from grpoflow.models.loading import device


class Embedder:
    """A sentence-transformers model that reads past its own length limit."""

    def __init__(self, folder: Path) -> None:
        self._model = SentenceTransformer(str(folder), device=str(device()))
        # A sampling thread gates stories while the last step is scored, and a tokenizer serves one thread at a time.
        self._lock = threading.Lock()

    def embed(self, texts: Sequence[str]) -> Floats:
        """One unit row per text: the mean of its pieces' embeddings, weighted by their tokens."""
        if not texts:
            return np.zeros((0, self._model.get_embedding_dimension()))
        with self._lock:
            pieces = [(row, *piece) for row, text in enumerate(texts) for piece in self._pieces(text)]
            rows, parts, sizes = zip(*pieces, strict=True)
            vectors = self._model.encode(list(parts), normalize_embeddings=True, show_progress_bar=False)
        sums = np.zeros((len(texts), vectors.shape[1]))
        np.add.at(sums, list(rows), vectors * np.array(sizes)[:, None])
        unit: Floats = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return unit

    def _pieces(self, text: str) -> list[tuple[str, int]]:
        """Cut a text into equal pieces that fit, leaving room for special tokens and for split words."""
        encoded = self._model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts = [start for start, _ in encoded["offset_mapping"]]
        count = max(1, -(-len(starts) // int(self._model.max_seq_length * 0.9)))
        cuts = [0, *(starts[len(starts) * piece // count] for piece in range(1, count)), len(text)]
        return [(text[start:end], max(1, len(starts) // count)) for start, end in itertools.pairwise(cuts)]


@functools.cache
def load_embedder(folder: Path) -> Embedder:
    """The embedder in `folder`, loaded once however many parts of a job use it."""
    return Embedder(folder)
