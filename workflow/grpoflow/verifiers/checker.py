"""Routes each reference to its verifier."""

import functools
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from grpoflow.verifiers import choice, code, constraints, countdown, extraction, math_golds, mathematics, short_answers
from grpoflow.verifiers.interface import Finding, Reference, Verdict
from grpoflow.verifiers.math_notation import is_plain
from grpoflow.verifiers.math_pool import MathPool
from grpoflow.verifiers.sandbox import Sandbox

Item = TypeVar("Item")
Result = TypeVar("Result")

_REVEALS: Mapping[str, Callable[[Reference, str], bool]] = {
    "math": mathematics.reveals,
    "code": code.reveals,
    "json": extraction.reveals,
}
_SOUND = Finding()
_GOLDS_REMEMBERED = 200_000


class Checker:
    """Checks `workers` texts at a time. Any thread may call it, and processes start only when they are needed."""

    def __init__(self, sandbox: Sandbox, workers: int) -> None:
        self._sandbox, self._workers = sandbox, workers
        self._turn = threading.Lock()
        self._math = pool = MathPool(sandbox.timeout)
        self._examine_gold = functools.lru_cache(_GOLDS_REMEMBERED)(lambda gold: math_golds.examine(gold, pool))
        self._verifiers: Mapping[str, Callable[[Reference, str], Verdict]] = {
            "math": lambda reference, text: mathematics.check(reference, text, pool),
            "code": lambda reference, text: code.check(reference, text, sandbox),
            "instructions": constraints.check,
            "countdown": countdown.check,
            "json": extraction.check,
            "choice": choice.check,
            "qa": short_answers.check,
        }

    def check(self, items: Sequence[tuple[Reference, str]]) -> list[Verdict]:
        """A verdict for each pair of a reference and a model's text, in order."""
        return self._map(lambda item: self.check_one(*item), items)

    def check_one(self, reference: Reference, text: str) -> Verdict:
        """One verdict, in the caller's thread and without waiting for other callers."""
        return self._verifiers[reference["verifier"]](reference, text)

    def examine(self, references: Sequence[Reference]) -> list[Finding]:
        """For each reference, whether it can tell right answers from wrong ones. Equal ones are examined once."""
        keys = [json.dumps(row) if _needs_examining(row) else "" for row in references]
        distinct = {key: row for key, row in zip(keys, references, strict=True) if key}
        found = dict(zip(distinct, self._map(self._examine, list(distinct.values())), strict=True))
        return [found.get(key, _SOUND) for key in keys]

    def flaws(self, references: Sequence[Reference]) -> list[str | None]:
        """For each reference, why it cannot judge a text, or None."""
        return [finding.flaw for finding in self.examine(references)]

    def close(self) -> None:
        """End the workers. They also end with this process."""
        with self._turn:
            self._math.close()

    def _examine(self, reference: Reference) -> Finding:
        if reference["verifier"] == "code":
            return Finding(code.flaw(reference) or code.flaw_when_run(reference, self._sandbox))
        if reference["verifier"] == "countdown":
            return Finding(countdown.flaw(reference))
        if reference["verifier"] in ("choice", "qa"):
            return Finding("the gold answer is empty")
        findings = [self._examine_gold(gold) for gold in mathematics.golds_of(reference)]
        return max(findings, key=lambda finding: (bool(finding.flaw), bool(finding.doubt)))

    def _map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        with self._turn, ThreadPoolExecutor(self._workers) as threads:
            return list(threads.map(function, items))


def _needs_examining(reference: Reference) -> bool:
    """A plain number is compared exactly, so it accepts itself and rejects its neighbours by construction."""
    if reference["verifier"] == "math":
        return "alternatives" in reference or not is_plain(reference["answer"])
    if reference["verifier"] in ("choice", "qa"):
        return not reference["answer"]
    return reference["verifier"] == "code" or (reference["verifier"] == "countdown" and len(reference["nums"]) == 1)


def reveals(reference: Reference, text: str) -> bool:
    """Whether a system prompt gives away the answer to a math, code or JSON task."""
    return reference["verifier"] in _REVEALS and _REVEALS[reference["verifier"]](reference, text)
