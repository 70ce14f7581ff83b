"""The verifiers as plain functions, for a user's own reward functions.

Each takes a completion as a reward function gets it, text or a list of messages, and ignores its thinking.
A gold answer or tests that cannot tell right from wrong raise ValueError, so that they never become a score.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal

from grpoflow.core.records import Completion
from grpoflow.verifiers import choice, code, code_cases, constraints, countdown, extraction, mathematics, short_answers
from grpoflow.verifiers.checker import Checker
from grpoflow.verifiers.interface import Reference, Verdict
from grpoflow.verifiers.sandbox import Sandbox

#: Text, or chat messages of which the last is the model's.
Said = str | Sequence[Mapping[str, Any]]
Gold = str | int | float | Decimal

_DEFAULT_SANDBOX = Sandbox()


def text_of(completion: Said) -> str:
    """A completion's text."""
    text = completion[-1].get("content") if isinstance(completion, list | tuple) and completion else completion
    if not isinstance(text, str):
        raise TypeError(f"a completion must be text or a list of messages, not {completion!r:.60}")
    return text


def check_math(
    completion: Said, gold: Gold | Sequence[Gold], gold_list: Literal["alternatives", "parts"] | None = None
) -> Verdict:
    """Whether the final answer is `gold`: an answer or a worked solution. `gold_list` says what several golds are."""
    golds = [mathematics.gold_text(each) for each in (gold if isinstance(gold, list | tuple) else [gold])]
    if len(golds) == 1:
        return _check(mathematics.reference(golds[0]), text_of(completion))
    if gold_list not in ("alternatives", "parts"):
        raise ValueError('for a list of golds, gold_list must be "alternatives" (any one is right) or "parts" (all)')
    return _check(mathematics.list_reference(golds, gold_list == "alternatives"), text_of(completion))


def check_choice(completion: Said, letters: str, options: Sequence[str] = ()) -> Verdict:
    """Whether the reply picks just these `letters`, such as "B" or "BD". `options` are the texts of A, B and so on."""
    if not set(letters) <= set(choice.LETTERS[: len(options) or None]):
        raise ValueError(f"the gold must be the capital letters of some options, and not {letters!r:.40}")
    return _check(choice.reference(letters, options), _reply(completion))


def check_qa(completion: Said, gold: str | Sequence[str]) -> Verdict:
    """Whether the short answer is `gold` or one of several aliases. The verdict's `share` is the F1 of its words."""
    return _check(short_answers.reference([gold] if isinstance(gold, str) else gold), _reply(completion))


def check_code(
    completion: Said,
    tests: str | Sequence[Any] | Mapping[str, Any],
    setup: str = "",
    entry_point: str | None = None,
    prefix: str = "",
    sandbox: Sandbox = _DEFAULT_SANDBOX,
) -> Verdict:
    """Whether the code passes `tests`: Python source, a list of such, or `{"inputs": [...], "outputs": [...]}`."""
    reference = code_cases.reference_of(tests)
    if reference is None:
        reference = code.reference([tests] if isinstance(tests, str) else list(tests), setup, entry_point, prefix)
    return _check(reference, _reply(completion), sandbox)


def check_countdown(completion: Said, nums: Sequence[int], target: int) -> Verdict:
    """Whether the last <answer> reaches `target` with each of `nums` once."""
    return _check(countdown.reference(nums, target), text_of(completion))


def check_instructions(
    completion: Said,
    instructions: Sequence[str] | str | Mapping[str, Any],
    kwargs: Sequence[Mapping[str, Any] | None] | None = None,
) -> Verdict:
    """Whether the reply meets IFEval's `instruction_id_list` with its `kwargs`, or else Tülu's `ground_truth`."""
    if isinstance(instructions, str | Mapping):
        return _check(constraints.tulu_reference(instructions), _reply(completion))
    arguments = [None] * len(instructions) if kwargs is None else kwargs
    return _check(constraints.ifeval_reference(instructions, arguments), _reply(completion))


def check_json(completion: Said, expected: Any, schema: dict[str, Any] | None = None) -> Verdict:
    """Whether the reply's JSON has the `expected` values, and fits `schema` if there is one."""
    return _check(extraction.reference(schema, expected), _reply(completion))


def _reply(completion: Said) -> str:
    return Completion(text_of(completion), truncated=False).reply


def _check(reference: Reference, text: str, sandbox: Sandbox = _DEFAULT_SANDBOX) -> Verdict:
    if flaw := _flaw(json.dumps(reference), sandbox):
        raise ValueError(flaw)
    return _checker(sandbox).check_one(reference, text)


@functools.lru_cache(maxsize=256)
def _flaw(reference: str, sandbox: Sandbox) -> str | None:
    return _checker(sandbox).flaws([json.loads(reference)])[0]


@functools.cache
def _checker(sandbox: Sandbox) -> Checker:
    """One for the process, so that its workers start once. They end with the process."""
    return Checker(sandbox, workers=1)
