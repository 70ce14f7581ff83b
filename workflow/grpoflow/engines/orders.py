"""What a run asks of the engine that it shares with others."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from grpoflow.core.interfaces import Engine
from grpoflow.core.records import Request, Sample, Sampling, WeightsVersion

#: Each completion with the number of its order, or the exception that ends that order.
Results = Iterator[tuple[int, Sample | Exception]]


@dataclass(frozen=True)
class Order:
    """One call of `Engine.generate`. `engine` is the run's own, which knows its adapter."""

    engine: Engine
    requests: Sequence[Request]
    policy: WeightsVersion
    sampling: Sampling
    #: A name for weights that other runs may have too.
    weights_name: str | None = None


#: Samples several orders, in one batch if it can.
Batcher = Callable[[Sequence[Order]], Results]


def once_each(batcher: Batcher, orders: Sequence[Order]) -> Results:
    """Sample the orders. Those for the same requests under the same weights are sampled once."""
    alike: dict[object, list[int]] = defaultdict(list)
    for number, order in enumerate(orders):
        same = (order.weights_name, tuple(order.requests), order.sampling)
        alike[same if order.weights_name else number].append(number)
    copies = list(alike.values())
    try:
        for place, result in batcher([orders[numbers[0]] for numbers in copies]):
            yield from ((number, result) for number in copies[place])
    except Exception as error:  # of the batch as a whole, as when memory runs out
        yield from ((number, error) for number in range(len(orders)))


def one_by_one(orders: Sequence[Order]) -> Results:
    """Sample each order by its own engine."""
    for number, order in enumerate(orders):
        try:
            for sample in order.engine.generate(order.requests, order.policy, order.sampling):
                yield number, sample
        except Exception as error:
            yield number, error
