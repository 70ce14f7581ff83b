"""One budget for the whole study, held by reading every job's ledger before each call."""

import threading
from pathlib import Path
from typing import Any

from grpoflow.judge.interface import JudgeStopped
from grpoflow.store.journal import Journal
from grpoflow.study.resolved import Study

#: From this share of the budget on, each check also opens the ledgers of idle jobs.
_EXACT_FROM = 0.8


class Budget:
    """Counts as `report/ledger.sql` does, and adds an allowance for calls whose cost is not known."""

    def __init__(self, ledger: Path, study: Study) -> None:
        self._study = study
        self._prices = study.prices
        self._journal = Journal(ledger)
        self._lock = threading.Lock()
        self._unknown: set[tuple[str, int]] = set()
        self._billed_calls = 0
        self.spent = 0.0

    def check(self, guess_usd: float) -> None:
        """Refuse another call at the limit. `guess_usd` prices unknown calls until one has been billed."""
        if self._study.budget_usd is None:
            return
        with self._lock:
            for file, row in self._journal.read_new(quick=self.spent < _EXACT_FROM * self._study.budget_usd):
                self._count(file, row)
            allowance = len(self._unknown) * (self.spent / self._billed_calls if self._billed_calls else guess_usd)
            if self.spent + allowance >= self._study.budget_usd:
                held = f", and ${allowance:.4f} is held for {len(self._unknown)} calls in flight or of unknown cost"
                raise JudgeStopped(
                    f"the budget of ${self._study.budget_usd:g} is reached: ${self.spent:.4f} is spent"
                    f"{held if self._unknown else ''}; raise budget_usd in {self._study.source}"
                )

    def _count(self, file: str, row: dict[str, Any]) -> None:
        if row["cached"]:
            return
        cost = row.get("reported_usd")
        prices = self._prices.get((row["source"], row["model"])) or row.get("prices")
        if cost is None and "input_tokens" in row:
            tokens = (row["input_tokens"] - row["cached_tokens"], row["cached_tokens"], row["output_tokens"])
            if prices:
                cost = (tokens[0] * prices[0] + tokens[1] * prices[1] + tokens[2] * prices[2]) / 1e6
            elif not any(tokens):
                cost = 0.0
        if cost is None:
            self._unknown.add((file, row["id"]))
        else:
            self._unknown.discard((file, row["id"]))
            self.spent += cost
            self._billed_calls += cost > 0
