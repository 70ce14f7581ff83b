"""A small fitted scorer that needs no key. `scripts/fit_judge.py` fits its weights."""

import time
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import expit

from grpoflow.config.judges import EmbeddedJudgeConfig, JudgeWeights
from grpoflow.core.records import Floats
from grpoflow.errors import UserError
from grpoflow.judge.features import Features
from grpoflow.judge.interface import Caller
from grpoflow.judge.ledger import Call, Ledger, Usage
from grpoflow.models.fetch import locate
from grpoflow.planning.shared import Shared
from grpoflow.store.layout import Store


def raw_scores(weights: JudgeWeights, embeddings_ND: Floats, named: Mapping[str, Floats]) -> Floats:
    """A linear function of the embedding and of each term's clipped feature."""
    raw_N: Floats = embeddings_ND @ np.array(weights.embedding)
    for term in weights.terms:
        raw_N += term.weight * named[term.feature].clip(term.low, term.high)
    return raw_N


def scores(weights: JudgeWeights, embeddings_ND: Floats, named: Mapping[str, Floats]) -> Floats:
    """Raw scores on a logistic curve from 0 to 10, on which the middling reference story gets 5."""
    scaled_N: Floats = 10 * expit((raw_scores(weights, embeddings_ND, named) - weights.center) / weights.spread)
    return scaled_N


class EmbeddedJudge:
    """Its verdicts cost nothing, so they are not cached. Those of a run are in the ledger all the same."""

    def __init__(self, store: Store, config: EmbeddedJudgeConfig, caller: Caller, shared: Shared) -> None:
        self._weights = store.study.weights_of(config)
        models = [locate(store, name) for name in store.study.judge_models(config)]
        self._features = shared.once(("judge", *models), lambda: Features(*models))
        self._ledger = Ledger(store.ledger, caller, "embedded", "embedded", (0, 0, 0)) if caller.arm else None

    def probe(self) -> None:
        """Check that the weights fit their embedder."""
        embeddings, _ = self._features.measure([("A prompt.", "A story.")])
        if embeddings.shape[1] != len(self._weights.embedding):
            raise UserError(f"judge.weights were not fitted on embeddings like those of {self._weights.embedder}")

    def prefetch(self, item: tuple[str, str], step: int | None) -> None:
        """It is quickest in one batch, and would only compete with the sampler."""

    def close(self) -> None:
        """It has no calls under way."""

    def rate(self, items: Sequence[tuple[str, str]], step: int | None) -> list[float | None]:
        """A score for each (prompt, story)."""
        if not items:
            return []
        started = time.monotonic()
        verdicts: list[float | None] = scores(self._weights, *self._features.measure(items)).tolist()
        if self._ledger:
            latency = round((time.monotonic() - started) / len(items), 4)
            self._ledger.record([Call("ok", step, Usage(), latency=latency)] * len(items))
        return verdicts
