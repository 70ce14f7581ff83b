"""Routes each reference to its verifier."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from grpoflow.core.records import PASS
from grpoflow.verifiers import code, constraints, countdown, extraction, mathematics
from grpoflow.verifiers.interface import Reference, Verdict
from grpoflow.verifiers.math_pool import MathPool
from grpoflow.verifiers.sandbox import Sandbox

Item = TypeVar("Item")
Result = TypeVar("Result")

_REVEALS: Mapping[str, Callable[[Reference, str], bool]] = {
    "math": mathematics.reveals,
    "code": code.reveals,
    "json": extraction.reveals,
}


class Checker:
    """Checks `workers` texts at a time. Any thread may call it, and processes start only when they are needed."""

    def __init__(self, sandbox: Sandbox, workers: int) -> None:
        self._workers = workers
        self._turn = threading.Lock()
        self._math = pool = MathPool(sandbox.timeout)
        self._verifiers: Mapping[str, Callable[[Reference, str], Verdict]] = {
            "math": lambda reference, text: mathematics.check(reference, text, pool),
            "code": lambda reference, text: code.check(reference, text, sandbox),
            "instructions": constraints.check,
            "countdown": countdown.check,
            "json": extraction.check,
        }

    def check(self, items: Sequence[tuple[Reference, str]]) -> list[Verdict]:
        """A verdict for each pair of a reference and a model's text, in order."""
        return self._map(lambda item: self._verifiers[item[0]["verifier"]](*item), items)

    def flaws(self, references: Sequence[Reference]) -> list[str | None]:
        """For each reference, why no text could pass it, or None."""
        golds = {row["answer"] for row in references if row["verifier"] == "math"}
        hard = sorted(gold for gold in golds if gold and not mathematics.is_plain(gold))
        reasons = self._map(lambda gold: self._math.compare(gold, gold, marked=True), hard)
        flawed = {"": "the gold answer is empty"} | {
            gold: "the gold answer does not verify against itself"
            for gold, reason in zip(hard, reasons, strict=True)
            if reason != PASS
        }

        def flaw(row: Reference) -> str | None:
            if row["verifier"] == "math":
                return flawed.get(row["answer"])
            return code.flaw(row) if row["verifier"] == "code" else None

        return [flaw(row) for row in references]

    def close(self) -> None:
        """End the workers. They also end with this process."""
        with self._turn:
            self._math.close()

    def _map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        with self._turn, ThreadPoolExecutor(self._workers) as threads:
            return list(threads.map(function, items))


def reveals(reference: Reference, text: str) -> bool:
    """Whether a system prompt gives away the answer to a math, code or JSON task."""
    return reference["verifier"] in _REVEALS and _REVEALS[reference["verifier"]](reference, text)
