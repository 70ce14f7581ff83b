"""What every judge offers."""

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


class Judge(Protocol):
    """Rates completions from 0 to 10."""

    def probe(self) -> None:
        """Raise `JudgeStopped` now if verdicts will not come."""

    def prefetch(self, item: tuple[str, str], step: int | None) -> None:
        """Start rating an item that the next call of `rate` will include, if that saves time."""

    def rate(self, items: Sequence[tuple[str, str]], step: int | None) -> list[float | None]:
        """A score for each (prompt, completion), or None where the judge gave no usable verdict."""

    def close(self) -> None:
        """Send nothing more of what was prefetched, and wait for the calls in flight."""
