"""A small fitted scorer that needs no key. `scripts/fit_judge.py` fits its weights."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from grpoflow.config.judges import EmbeddedJudgeConfig, JudgeWeights
from grpoflow.config.rewards import MIDDLE_SCORE
from grpoflow.core.records import Floats
from grpoflow.errors import UserError
from grpoflow.judge.features import Features
from grpoflow.judge.interface import Caller, median_of
from grpoflow.judge.ledger import Call, Ledger, Usage
from grpoflow.models.fetch import locate
from grpoflow.planning.shared import Shared
from grpoflow.store.layout import Store

_LEAST_SPREAD = 1e-6


def raw_scores(weights: JudgeWeights, embeddings_ND: Floats, named: Mapping[str, Floats]) -> Floats:
    """A linear function of the embedding and of each term's clipped feature."""
    raw_N: Floats = embeddings_ND @ np.array(weights.embedding)
    for term in weights.terms:
        raw_N += term.weight * named[term.feature].clip(term.low, term.high)
    return raw_N


@dataclass(frozen=True)
class Scale:
    """Puts raw scores on a logistic curve from 0 to 10, after taking out what they owe to length."""

    center: float
    spread: float
    #: The raw score's slope in the logarithm of the number of words, and the range in which that was measured.
    slope: float = 0.0
    lengths: tuple[float, float] = (0.0, 0.0)

    @classmethod
    def of(cls, raw_N: Floats, length_N: Floats) -> Self:
        """These completions' median gets 5 and their quartiles about 3.5 and 6.5, which leaves room to improve."""
        slope = 0.0 if np.ptp(length_N) == 0 else float(np.polyfit(length_N, raw_N, 1)[0])
        low, center, high = np.percentile(raw_N - slope * length_N, [25, 50, 75]).tolist()
        if high - low < _LEAST_SPREAD:
            cause = "most of the untrained model's completions are alike, so the embedded judge has no scale"
            raise UserError(f"{cause}; sample at a higher temperature, or give judge.weights that have their own")
        return cls(center, (high - low) / (2 * math.log(6.5 / 3.5)), slope, (length_N.min(), length_N.max()))

    def scores(self, raw_N: Floats, length_N: Floats) -> Floats:
        """From 0 to 10."""
        scaled_N: Floats = 10 * expit((raw_N - self.slope * length_N.clip(*self.lengths) - self.center) / self.spread)
        return scaled_N


class EmbeddedJudge:
    """Its verdicts cost nothing, so they are not cached. Those of a run are in the ledger all the same."""

    def __init__(self, store: Store, config: EmbeddedJudgeConfig, caller: Caller, shared: Shared) -> None:
        self._weights = weights = store.study.weights_of(config)
        models = {role: locate(store, name) for role, name in weights.models.items()}
        key = ("judge", *models.values(), weights.layers)
        self._features = shared.once(key, lambda: Features(**models, layers=weights.layers))
        self._shared = shared
        self._scale = Scale(weights.center, weights.spread) if weights.center is not None and weights.spread else None
        self._ledger = Ledger(store.ledger, caller, "embedded", "embedded", (0, 0, 0)) if caller.arm else None

    def probe(self) -> None:
        """Check that the weights fit their embedder."""
        embeddings, _ = self._features.measure([("A prompt.", "A story.")])
        if embeddings.shape[1] != len(self._weights.embedding):
            model = self._weights.encoder or self._weights.embedder
            raise UserError(f"judge.weights were not fitted on embeddings like those of {model}")

    def anchor(self, items: Sequence[tuple[str, str]]) -> float:
        """The runs of a job measure these completions once, and the ledger does not count them."""
        measured = self._shared.once((self._features, *items), lambda: self._features.measure(items))
        raw_N, length_N = raw_scores(self._weights, *measured), measured[1]["length"]
        if self._weights.center is None:
            self._scale = Scale.of(raw_N, length_N)
            return MIDDLE_SCORE
        assert self._scale
        return median_of(self._scale.scores(raw_N, length_N).tolist())

    def prefetch(self, item: tuple[str, str], step: int | None) -> None:
        """It is quickest in one batch, and would only compete with the sampler."""

    def close(self) -> None:
        """It has no calls under way."""

    def rate(self, items: Sequence[tuple[str, str]], step: int | None) -> list[float | None]:
        """A score for each (prompt, story)."""
        if not items:
            return []
        started = time.monotonic()
        assert self._scale, "`anchor` sets the scale"
        measured = self._features.measure(items)
        raw_N = raw_scores(self._weights, *measured)
        verdicts: list[float | None] = self._scale.scores(raw_N, measured[1]["length"]).tolist()
        if self._ledger:
            latency = round((time.monotonic() - started) / len(items), 4)
            self._ledger.record([Call("ok", step, Usage(), latency=latency)] * len(items))
        return verdicts
