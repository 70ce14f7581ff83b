"""What every judge offers."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from grpoflow.errors import UserError


class JudgeStopped(UserError):
    """No more verdicts can be had for now. Those already paid for are kept."""

    def __str__(self) -> str:
        return f"{self.args[0]}. Once that is put right, the same command carries on from here"


@dataclass(frozen=True)
class Caller:
    """Whose calls the ledger is recording. Commands that belong to no run have no arm or seed."""

    stage: str
    arm: str | None = None
    seed: int | None = None


def median_of(verdicts: Sequence[float | None]) -> float:
    """The median of the verdicts that were given."""
    if not (given := [verdict for verdict in verdicts if verdict is not None]):
        raise JudgeStopped("the judge gave no verdict on the untrained model's completions, which set reward.tau")
    return statistics.median(given)


class Judge(Protocol):
    """Rates completions from 0 to 10."""

    def probe(self) -> None:
        """Raise `JudgeStopped` now if verdicts will not come."""

    def anchor(self, items: Sequence[tuple[str, str]]) -> float:
        """The median score of the untrained model's completions. A judge without a scale of its own sets it on them."""

    def prefetch(self, item: tuple[str, str], step: int | None) -> None:
        """Start rating an item that the next call of `rate` will include, if that saves time."""

    def rate(self, items: Sequence[tuple[str, str]], step: int | None) -> list[float | None]:
        """A score for each (prompt, completion), or None where the judge gave no usable verdict."""

    def close(self) -> None:
        """Send nothing more of what was prefetched, and wait for the calls in flight."""


class Remembering:
    """A judge that is not asked again about what an earlier call has rated."""

    def __init__(self, judge: Judge) -> None:
        self._judge, self._verdicts = judge, dict[tuple[str, str], float | None]()
        self.probe, self.anchor, self.prefetch, self.close = judge.probe, judge.anchor, judge.prefetch, judge.close

    def rate(self, items: Sequence[tuple[str, str]], step: int | None) -> list[float | None]:
        """A score for each item."""
        if new := [item for item in items if item not in self._verdicts]:
            self._verdicts |= zip(new, self._judge.rate(new, step), strict=True)
        return [self._verdicts[item] for item in items]

    def forget(self) -> None:
        """Begin anew."""
        self._verdicts.clear()
