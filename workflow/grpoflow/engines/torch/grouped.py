"""Decodes the rows of several LoRAs on one base in one batch, so that each step reads the base weights once."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpoflow.core.records import Diverged, Sample
from grpoflow.engines.orders import Order, Results, one_by_one
from grpoflow.engines.torch.batch import NOT_FINITE, Row, decode, distinct_prompts, has_diverged
from grpoflow.engines.torch.engine import TorchEngine
from grpoflow.engines.torch.fused import FusedDecoder
from grpoflow.engines.torch.projections import base_projection, joined_factors
from grpoflow.errors import UserError


class _Routing:
    """Which rows each of A adapters has, as a table with S slots for each. A spare slot repeats row 0, unused."""

    def assign(self, adapters: Sequence[int], count: int, device: torch.device) -> None:
        self.adapters, self.count = list(adapters), count
        rows: list[list[int]] = [[] for _ in range(count)]
        places = []
        for row, adapter in enumerate(adapters):
            places.append(len(rows[adapter]))
            rows[adapter].append(row)
        width = max(map(len, rows))
        self.rows_AS = torch.tensor([own + [0] * (width - len(own)) for own in rows], device=device)
        self.slots_B = torch.tensor(adapters, device=device) * width + torch.tensor(places, device=device)


class _GroupedProjection:
    """The base product for all rows, and two batched products for the adapters. No row's numbers reach another's."""

    def __init__(self, routing: _Routing, dtype: torch.dtype, layers: Sequence[Any], names: Sequence[str]) -> None:
        self._routing, self._dtype, self._names = routing, dtype, names
        self._base = base_projection(dtype, *layers)

    def stack(self, models: Sequence[Any]) -> None:
        """Take these models' LoRAs. Smaller ranks are padded with zeros."""
        factors = [joined_factors(self._dtype, *map(model.get_submodule, self._names)) for model in models]
        self._down_ARE = pad_sequence([down for down, _ in factors], batch_first=True)
        self._up_ARO = pad_sequence([up.T for _, up in factors], batch_first=True)

    def __call__(self, x_BTE: Tensor) -> Tensor:
        routing, out_BTO = self._routing, self._base(x_BTE)
        if not self._down_ARE.shape[1]:
            return out_BTO
        x_ANE = x_BTE.index_select(0, routing.rows_AS.flatten()).view(routing.count, -1, x_BTE.shape[-1])
        update_ANO = torch.bmm(torch.bmm(x_ANE, self._down_ARE.mT), self._up_ARO)
        return out_BTO.add_(update_ANO.view(-1, *out_BTO.shape[1:]).index_select(0, routing.slots_B))


class GroupedDecoder(FusedDecoder):
    """A `FusedDecoder` for the base of `model`, whose rows each have an adapter of their own."""

    def __init__(self, model: Any, dtype: torch.dtype | None) -> None:
        self._routing, self._device = _Routing(), model.device
        self._projections: list[_GroupedProjection] = []
        names = {module: name for name, module in model.named_modules()}

        def project(*layers: Any) -> _GroupedProjection:
            own_names = [names[layer] for layer in layers]
            self._projections.append(_GroupedProjection(self._routing, dtype or model.dtype, layers, own_names))
            return self._projections[-1]

        super().__init__(model, dtype, project)

    @torch.no_grad()
    def adapt(self, models: Sequence[Any], adapters: Sequence[int]) -> None:
        """Have the next batch's prompts read under the LoRAs of these models, by their numbers."""
        for projection in self._projections:
            projection.stack(models)
        self._routing.assign(adapters, len(models), self._device)

    @contextmanager
    def _one_row_per_adapter(self, rows: int) -> Iterator[list[int]]:
        adapters, count = self._routing.adapters, self._routing.count
        self._routing.assign(range(count), count, self._device)
        yield adapters
        self._routing.assign(adapters, count, self._device)

    def select(self, rows: Tensor, most: int) -> None:
        super().select(rows, most)
        routing = self._routing
        routing.assign([routing.adapters[row] for row in rows.tolist()], routing.count, self._device)


def sample_together(orders: Sequence[Order], batch_size: int) -> Results:
    """Sample the orders of torch engines that have one base. Outside the fused path, they are sampled in turn."""
    engines = [cast("TorchEngine", order.engine) for order in orders]
    continues = any(order.sampling.continues for order in orders)  # then one decoder serves every run's turns
    if (len(orders) == 1 and not continues) or any(engine.path != "fused" for engine in engines):
        yield from one_by_one(orders)
        return
    models: dict[int, Any] = {}
    for number, (engine, order) in enumerate(zip(engines, orders, strict=True)):
        try:
            models[number] = engine.model_at(order.policy)
        except UserError as error:
            yield number, error
    wanted = [(number, index) for number in models for index in range(len(orders[number].requests))]
    if not wanted:
        return
    build = functools.partial(GroupedDecoder, models[wanted[0][0]], engines[0].dtype)
    decoder = cast("GroupedDecoder", engines[0].decoder("grouped", build, continues))
    size = -(-len(wanted) // -(-len(wanted) // batch_size))  # batches of equal size
    for first in range(0, len(wanted), size):
        part = wanted[first : first + size]
        for sample in _decode(decoder, orders, models, part):
            number, index = part[sample.index]
            own = replace(sample, index=index, version=orders[number].policy.version)
            yield number, Diverged(NOT_FINITE) if has_diverged(sample) else own


def _decode(
    decoder: GroupedDecoder, orders: Sequence[Order], models: dict[int, Any], part: Sequence[tuple[int, int]]
) -> Iterator[Sample]:
    """`part` has the number of each row's order and of its request."""
    present = list(dict.fromkeys(number for number, _ in part))
    rows = [Row(orders[n].requests[index], orders[n].sampling, present.index(n)) for n, index in part]
    decoder.adapt([models[number] for number in present], [adapter for adapter, _ in distinct_prompts(rows)])
    return decode(decoder, rows, models[present[0]].device)
