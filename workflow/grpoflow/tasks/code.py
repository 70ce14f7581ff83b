"""Python that must pass tests: MBPP, HumanEval, APPS, CodeContests, LiveCodeBench and Code-R1."""

import base64
import io
import pickle
import re
import zlib
from typing import Any

from grpoflow.config.tasks import CodeTaskConfig
from grpoflow.data.entries import Reading, prompt_of
from grpoflow.data.rows import Row
from grpoflow.tasks.checked import CheckedTask
from grpoflow.verifiers import Reference, code, code_cases

_TESTS = ("test_list", "tests", "test", "ground_truth")
_CONTEST_TESTS = ("public_tests", "private_tests", "generated_tests")
_LISTED_CASES = ("public_test_cases", "private_test_cases")
_MOST_UNPACKED_BYTES = 200_000_000
_DATA_AS_TEXT = re.compile(r"""\s*(?:\[\s*)?\{\s*["']\w+["']\s*:.*[}\]]\s*\Z""", re.DOTALL)


class CodeTask(CheckedTask):
    """Rewards passing every test."""

    @staticmethod
    def read(row: Row, config: CodeTaskConfig) -> Reading:
        prompt, reference = prompt_of(row, *config.PROMPT), code_reference(row, config.PROMPT)
        if prompt and isinstance(prompt, str):
            prompt = _with_interface(prompt, row, reference)
        return Reading(
            prompt,
            reference,
            _mbpp_split(row.integer("task_id")) if config.mbpp_splits and not row.has("entry_point") else None,
        )


def _with_interface(prompt: str, row: Row, reference: Reference) -> str:
    """The prompt with what the policy could not otherwise know: the function's name, or where the input comes from."""
    if "inputs" in reference:
        return f"{prompt}\n\nRead from standard input, and print to standard output."
    if reference["prefix"]:
        return f"Complete this function.\n\n```python\n{prompt}\n```"
    if reference["entry_point"]:
        return f"{prompt}\nName the function {reference['entry_point']}."
    if _cases(row) is not None and row.has("starter_code"):
        return f"{prompt}\n\nStart from this code:\n\n```python\n{row.text('starter_code')}\n```"
    return f"{prompt}\nIt should pass this test:\n{reference['tests'][0]}"


def code_reference(row: Row, prompt_columns: tuple[str, ...]) -> Reference:
    """A row's tests. With an `entry_point`, a prompt that is Python is the start of the program."""
    starter = row.text("starter_code") if row.has("starter_code") else ""
    metadata = row.structured("metadata") if row.has("metadata") and row.has(*_LISTED_CASES) else None
    function = metadata.get("func_name") if isinstance(metadata, dict) else None
    if reference := code_cases.reference_of(_cases(row), starter, function):
        return reference
    if row.has("entry_point"):
        prefix = row.verbatim(*prompt_columns).rstrip() + "\n" if row.chat(*prompt_columns) is None else ""
        return code.reference(_tests(row), "", row.text("entry_point"), prefix if code.is_prefix(prefix) else "")
    setup = [row.text("test_setup_code")] if row.has("test_setup_code") else []
    imports = row.structured("test_imports") if row.has("test_imports") else []
    lines = [*(row.checked("test_imports", line) for line in imports), *setup]
    return code.with_mentions(code.reference(_tests(row), "\n".join(lines)), str(row.value(*prompt_columns)))


def _cases(row: Row) -> Any:
    """The row's tests if they are data, and None if they are Python."""
    if row.has(*_TESTS):
        value = row.value(*_TESTS)
        if isinstance(value, str) and _DATA_AS_TEXT.match(value):
            value = row.structured(*_TESTS)
        return value if isinstance(value, dict) or (isinstance(value, list) and dict in map(type, value)) else None
    if row.has(*_LISTED_CASES):
        return [case for name in _LISTED_CASES if row.has(name) for case in _unpacked(row, name)] or {}
    if "input_output" in row.names:  # APPS leaves it empty for a problem without tests
        return row.structured("input_output") if row.has("input_output") else {}
    if row.has("inputs", "outputs"):
        return {name: row.structured(name) for name in ("inputs", "outputs")}
    if groups := [row.structured(name) for name in _CONTEST_TESTS if row.has(name)]:
        parts = [code_cases.reference_of(group or {}) or {} for group in groups]
        if not all("inputs" in part for part in parts):
            raise ValueError(f"{', '.join(_CONTEST_TESTS)} must each hold the lists input and output")
        return {name: [case for part in parts for case in part[name]] for name in ("inputs", "outputs")}
    if row.has("reward_model"):
        holder = row.structured("reward_model")
        truth = holder.get("ground_truth") if isinstance(holder, dict) else None
        if code_cases.reference_of(truth) is None:
            raise ValueError("reward_model.ground_truth must hold inputs and outputs, or functional or pytest tests")
        return truth
    return None


class _TextUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it holds an object from {module}")


def _unpacked(row: Row, column: str) -> list[Any]:
    """LiveCodeBench's private cases are JSON text that is pickled, compressed and written in base64."""
    value = row.value(column)
    if isinstance(value, str) and not value.lstrip().startswith("["):
        unpacker = zlib.decompressobj()
        try:
            packed = unpacker.decompress(base64.b64decode(value), _MOST_UNPACKED_BYTES)
            if unpacker.unconsumed_tail:
                raise ValueError(f"it may unpack to at most {_MOST_UNPACKED_BYTES:,} bytes")
            value = _TextUnpickler(io.BytesIO(packed)).load()
        except (ValueError, zlib.error, pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"{column} is neither a JSON list nor packed as LiveCodeBench's are: {error}") from None
    if not isinstance(cases := row.parsed(column, value), list):
        raise ValueError(f"{column} must be a list of test cases")
    return cases


def _tests(row: Row) -> list[str]:
    value = row.value(*_TESTS)
    listed = not isinstance(value, str) or value.lstrip().startswith("[")
    tests = row.structured(*_TESTS) if listed else [value]
    if not isinstance(tests, list) or not any(tests):
        raise ValueError(f"{row.find(*_TESTS)} must be a list of tests, and has none")
    return [row.checked("a test", test).strip() for test in tests]


def _mbpp_split(task_id: int) -> str:
    return "test" if 11 <= task_id <= 510 else "validation" if 511 <= task_id <= 600 else "train"
