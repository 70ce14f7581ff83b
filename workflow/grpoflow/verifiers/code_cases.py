"""Tests that are published as data: the inputs and outputs of APPS, TACO, CodeContests, LiveCodeBench and Code-R1."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from grpoflow.verifiers import code
from grpoflow.verifiers.interface import Reference

# JSON has no tuples, and rounds floats.
_SAME = """
def same_value(found, expected):
    if isinstance(expected, list):
        same_length = isinstance(found, (list, tuple)) and len(found) == len(expected)
        return same_length and all(map(same_value, found, expected))
    if isinstance(expected, dict):
        found = {str(key): value for key, value in found.items()} if isinstance(found, dict) else None
        return found is not None and found.keys() == expected.keys() and all(
            same_value(found[key], expected[key]) for key in found
        )
    if isinstance(expected, float) and isinstance(found, (int, float)):
        return math.isclose(found, expected, rel_tol=1e-6)
    return found == expected
"""


def reference_of(tests: Any, starter_code: str = "", function: str | None = None) -> Reference | None:
    """The reference for an object of tests, a list of cases, or the JSON of either. None for tests that are source.

    `function` is the one that `functional` cases call.
    """
    if isinstance(tests, str) and re.match(r"\s*(?:\[\s*)?\{\s*\"", tests):
        try:
            tests = json.loads(tests)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the tests are not valid JSON: {error}") from None
    if isinstance(tests, list | tuple) and tests and all(isinstance(case, Mapping) for case in tests):
        if not all("input" in case and "output" in case for case in tests):
            raise ValueError("each test case must have an input and an output")
        kinds = {case.get("testtype") or case.get("type") for case in tests} - {None, "stdin", "stdin_stdout"}
        if kinds == {"functional"}:
            return _functional(tests, function, starter_code)
        if kinds:
            raise ValueError(f"a test case must be for standard input, or functional, and not {kinds.pop()!r}")
        tests = {"inputs": [case["input"] for case in tests], "outputs": [case["output"] for case in tests]}
    if not isinstance(tests, Mapping):
        return None
    if source := tests.get("functional") or tests.get("pytest"):
        return code.reference([source])
    inputs, outputs = (tests.get(f"{name}s", tests.get(name)) for name in ("input", "output"))
    if tests and not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise ValueError("the tests must have lists named inputs and outputs, or source named functional or pytest")
    inputs, outputs = inputs or [], outputs or []
    if tests.get("fn_name") and inputs:
        return _calls(tests["fn_name"], inputs, outputs, "class Solution" in starter_code)
    return code.program_reference([_lines(given) for given in inputs], [_lines(printed) for printed in outputs])


def _functional(cases: Sequence[Mapping[str, Any]], function: str | None, starter_code: str) -> Reference:
    """LiveCodeBench gives a call's arguments as JSON, one on each line."""
    named = function or next(iter(re.findall(r"(?m)^[ \t]*+def (\w+)", starter_code)), None)
    if not named:
        raise ValueError("functional test cases need metadata.func_name, or starter_code with the function")
    try:
        inputs = [[json.loads(line) for line in case["input"].split("\n") if line.strip()] for case in cases]
        outputs = [json.loads(case["output"]) for case in cases]
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"a functional test case must hold JSON, with one argument on each line: {error}") from None
    return _calls(named, inputs, outputs, "class Solution" in starter_code, may_be_wrapped=False)


def _lines(value: Any) -> str:
    """APPS gives some inputs and outputs as lists of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError(f"a test's input or output must be text or a list of lines, not {value!r:.60}")
    return "\n".join(map(str, lines)).replace("\r\n", "\n")


def _calls(name: Any, inputs: list[Any], outputs: list[Any], is_method: bool, may_be_wrapped: bool = True) -> Reference:
    """With `fn_name`, each input is a call's arguments."""
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"fn_name {name!r:.60} is not a Python name")
    if len(inputs) != len(outputs) or not all(isinstance(arguments, list) for arguments in inputs):
        raise ValueError("with fn_name, each input must be a list of arguments, and have an output")
    # APPS wraps the results of some sources in a list, which looks the same as results that are lists of one.
    wrapped = may_be_wrapped and all(isinstance(output, list) and len(output) == 1 for output in outputs)
    function = f"Solution().{name}" if is_method else name
    tests = [
        f"found = {function}(*json.loads({json.dumps(arguments)!r}))\n"
        f"expected = json.loads({json.dumps(output)!r})\n"
        f"assert same_value(found, expected){' or same_value(found, expected[0])' * wrapped}"
        for arguments, output in zip(inputs, outputs, strict=True)
    ]
    return code.reference(tests, _SAME)
