"""Collects the rollouts of a cohort's runs. With `train.max_lag`, those of later steps are begun in a thread.

Step t is sampled with the weights after step t - 1 - max_lag, however fast each part runs. So a run does not depend on
timing, and resumes exactly.
"""

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Protocol
from weakref import WeakSet

from grpoflow.rollouts.sampler import Draw, Drawn, draw, with_shares
from grpoflow.train import distributed


@dataclass(frozen=True, eq=False)
class Request:
    """One round of sampling for one step of a run."""

    draw: Draw
    #: Gives the sampler the weights of `draw`. It is called just before they are needed, in the thread that samples.
    load_weights: Callable[[], None] = lambda: None


class Collector(Protocol):
    """Turns requests into rollouts."""

    def collect(self, requests: Sequence[Sequence[Request]]) -> list[Drawn]:
        """For each run, the groups of its first request. Its others are for later steps, and will be made again."""

    def cancel(self, requests: Sequence[Request]) -> None:
        """Drop the requests of a run that is ending, and wait until its engine is no longer in use."""


class LocalCollector:
    """Samples in this process."""

    def __init__(self) -> None:
        self._begun: dict[Request, AsyncResult[dict[Request, Drawn]]] = {}
        self._wanted: WeakSet[Request] = WeakSet()
        # Its thread is a daemon, so a sampler that hangs cannot keep the process alive.
        self._thread: ThreadPool | None = None

    def collect(self, requests: Sequence[Sequence[Request]]) -> list[Drawn]:
        if not self._thread and all(len(own) == 1 for own in requests):
            return list(_sample([own[0] for own in requests]).values())
        self._thread, began = self._thread or ThreadPool(1), time.perf_counter()
        for equally_far in itertools.zip_longest(*requests):
            if batch := [request for request in equally_far if request and request not in self._begun]:
                self._begin(batch, self._thread)
        outcomes = [self._begun[own[0]].get()[own[0]].outcome for own in requests]
        for own in requests:
            del self._begun[own[0]]
        return with_shares(outcomes, time.perf_counter() - began)

    def _begin(self, batch: list[Request], thread: ThreadPool) -> None:
        self._wanted.update(batch)
        work = thread.apply_async(lambda: _sample([request for request in batch if request in self._wanted]))
        self._begun |= dict.fromkeys(batch, work)

    def cancel(self, requests: Sequence[Request]) -> None:
        self._wanted.difference_update(requests)
        for work in filter(None, [self._begun.pop(request, None) for request in requests]):
            work.wait()

    def close(self) -> None:
        """End the thread."""
        if self._thread:
            self._thread.terminate()


def _sample(batch: Sequence[Request]) -> dict[Request, Drawn]:
    for request in batch:
        request.load_weights()
    return dict(zip(batch, draw([request.draw for request in batch]), strict=True))


class GatheringCollector:
    """For a run in several processes. Each samples its own requests, if it has any, and all get every group."""

    def __init__(self, own: Collector) -> None:
        self._own = own

    def cancel(self, requests: Sequence[Request]) -> None:
        self._own.cancel(requests)

    def collect(self, requests: Sequence[Sequence[Request]]) -> list[Drawn]:
        began = time.perf_counter()
        try:
            groups = distributed.gather(lambda: self._own.collect(requests)[0].groups() if requests[0] else [])
        except distributed.EXPECTED as error:
            return [Drawn(error)]
        return [Drawn(groups, time.perf_counter() - began)]
