"""Samples from any transformers causal model, with a seed per sample."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from grpoflow.core.interfaces import Adapter
from grpoflow.core.records import Diverged, Request, Sample, Sampling, WeightsVersion
from grpoflow.engines.torch.batch import NOT_FINITE, Row, decode, has_diverged
from grpoflow.engines.torch.decoders import Decoder, GeneralDecoder
from grpoflow.engines.torch.fused import FusedDecoder, can_fuse
from grpoflow.engines.torch.graphed import GraphedDecoder
from grpoflow.errors import UserError
from grpoflow.models.loading import is_plain_decoder

log = logging.getLogger(__name__)

_DECODERS: dict[str, Callable[[Any, torch.dtype | None], Decoder]] = {
    "general": lambda model, _: GeneralDecoder(model),
    "fused": FusedDecoder,
    "graphed": GraphedDecoder,
}


class TorchEngine:
    """Samples with the fastest decoder that suits the model and its adapter."""

    def __init__(
        self,
        model: Any,
        adapter: Adapter | None,
        batch_size: int,
        graphs: bool = False,
        dtype: torch.dtype | None = None,
        kept: dict[Hashable, Decoder] | None = None,
    ) -> None:
        """`dtype` is the precision to compute in, where that is not the weights' own. `kept` is the job's `decoder`."""
        self._model, self.dtype = model, dtype
        self._adapter = adapter
        self._batch_size = batch_size
        self._loaded: Path | None = None
        self._kept = {} if kept is None else kept
        plain = adapter is None or adapter.mergeable
        if graphs and not (plain and is_plain_decoder(model)):
            raise UserError("engine.cuda_graphs: needs a Llama or Qwen model, with a full adapter or an ordinary LoRA")
        self.path = "graphed" if graphs else "fused" if plain and can_fuse(model) else "general"
        log.info("sampling on %s, by the %s path", model.device, self.path)

    def generate(self, requests: Sequence[Request], policy: WeightsVersion, sampling: Sampling) -> Iterator[Sample]:
        """Yield each completion as it finishes."""
        model = self.model_at(policy)
        model.eval()  # the learner sets the mode that it needs before each update
        decoder = self.decoder((self, policy), lambda: _DECODERS[self.path](model, self.dtype), sampling.continues)
        for first in range(0, len(requests), self._batch_size):
            rows = [Row(request, sampling) for request in requests[first : first + self._batch_size]]
            for sample in decode(decoder, rows, model.device):
                if has_diverged(sample):
                    raise Diverged(NOT_FINITE)
                yield replace(sample, index=first + sample.index, version=policy.version)

    def decoder(self, key: Hashable, build: Callable[[], Decoder], keep: bool) -> Decoder:
        """A decoder may copy the weights, which takes as long as a short turn. So a job keeps one between turns."""
        if not keep:
            return build()
        if key not in self._kept:
            self._kept.clear()
            self._kept[key] = build()
        return self._kept[key]

    def rest(self) -> None:
        """Free the decoder that was kept between turns."""
        self._kept.clear()

    def model_at(self, policy: WeightsVersion) -> Any:
        """The model, with these weights."""
        if self._adapter and policy.weights and policy.weights != self._loaded:
            self._adapter.load(self._model, policy.weights)
            self._loaded = policy.weights
        return self._model

    def close(self) -> None:
        """There is no process to end."""
