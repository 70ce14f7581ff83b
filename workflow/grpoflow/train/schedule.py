"""Which prompts each step trains on: a function of the seed, the step and the retired prompts, or a curriculum."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from grpoflow.config.training import TrainConfig
from grpoflow.core.records import Batch, Example
from grpoflow.system.hashing import derive_seed

#: Gives the ids of so many of some prompts, for a batch.
Choose = Callable[[Sequence[Example], int, Batch], list[str]]


def _batch_rows(count: int, seed: int, index: int, size: int) -> list[int]:
    """Each epoch is a fresh shuffle, cut to whole steps so that no step has a prompt twice."""
    epoch, place = divmod(index, count // size)
    rows: list[int] = _shuffle(count, seed, epoch)[place * size : (place + 1) * size].tolist()
    return rows


@functools.lru_cache(maxsize=64)  # one for each run of a cohort
def _shuffle(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng(derive_seed("order", seed, epoch)).permutation(count)


class PromptSchedule:
    """The prompts of each round of sampling. Arms with one seed get the same ones in a step's first round."""

    def __init__(
        self, examples: Sequence[Example], seed: int, train: TrainConfig, choose: Choose | None = None
    ) -> None:
        """`choose` is the arm's curriculum."""
        self.iterations = train.iterations
        self._examples, self._seed, self._train, self._choose = examples, seed, train, choose

    def is_full(self, batch: Batch) -> bool:
        """Whether a batch has all its groups, or has had its last refill."""
        return batch.is_full(self._train)

    def steps_of(self, batch: Batch) -> range:
        """The steps that learn from a batch."""
        return range(batch.step, batch.step + self.iterations)

    def prompts(self, batch: Batch, retired: frozenset[str]) -> list[Example]:
        """The prompts that a batch still needs, which is not full."""
        size = self._train.prompts_per_step
        missing = size - len(batch.kept)
        if self._choose:
            return self._chosen(self._choose, batch, missing, retired)
        rows = _batch_rows(len(self._examples), self._seed, (batch.step - 1) // self.iterations, size)
        scheduled = [] if batch.rounds else [self._examples[row] for row in rows]
        chosen = [example for example in scheduled if example.id not in retired]
        if len(chosen) < missing:
            taken = {example.id for example in (*chosen, *(group.rollouts.group.example for group in batch.groups))}
            chosen += islice(self._spares(batch.step, taken, retired), missing - len(chosen))
        return chosen

    def _chosen(self, choose: Choose, batch: Batch, missing: int, retired: frozenset[str]) -> list[Example]:
        """A curriculum chooses among the prompts that the batch lacks. Retired ones return if too few are left."""
        taken = {group.rollouts.group.example.id for group in batch.groups}
        free = {example.id: example for example in self._examples if example.id not in taken}
        active = [example for example in free.values() if example.id not in retired]
        offered = active if len(active) >= missing else list(free.values())
        return [free[key] for key in choose(offered, min(missing, len(offered)), batch)] if offered else []

    def _spares(self, step: int, taken: set[str], retired: frozenset[str]) -> Iterator[Example]:
        """Other prompts, in an order of the step's own. Retired ones come last, so that a batch is never left empty."""
        order = np.random.default_rng(derive_seed("spares", self._seed, step)).permutation(len(self._examples))
        for wanted_retired in (False, True):
            for example in map(self._examples.__getitem__, order):
                if example.id not in taken and (example.id in retired) == wanted_retired:
                    yield example
