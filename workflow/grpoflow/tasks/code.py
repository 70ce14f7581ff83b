"""Python that must pass tests: MBPP and HumanEval."""

from grpoflow.config.tasks import CodeTaskConfig
from grpoflow.data.entries import Reading, prompt_of
from grpoflow.data.rows import Row
from grpoflow.tasks.checked import CheckedTask
from grpoflow.verifiers import Reference, code

_TESTS = ("test_list", "tests", "test", "ground_truth")


class CodeTask(CheckedTask):
    """Rewards passing every test."""

    @staticmethod
    def read(row: Row, config: CodeTaskConfig) -> Reading:
        prompt, reference = prompt_of(row, *config.PROMPT), code_reference(row, config.PROMPT)
        if prompt and isinstance(prompt, str):
            if row.has("entry_point"):
                prompt = f"Complete this function.\n\n```python\n{prompt}\n```"
            else:  # one test, or the policy could not know the function's name
                prompt = f"{prompt}\nIt should pass this test:\n{_tests(row)[0]}"
        return Reading(
            prompt,
            reference,
            _mbpp_split(row.integer("task_id")) if config.mbpp_splits and not row.has("entry_point") else None,
        )


def code_reference(row: Row, prompt_columns: tuple[str, ...]) -> Reference:
    """A row's tests. With an `entry_point`, the prompt is the start of the program."""
    if row.has("entry_point"):
        prefix = row.verbatim(*prompt_columns).rstrip() + "\n"
        return code.reference([row.text(*_TESTS)], entry_point=row.text("entry_point"), prefix=prefix)
    setup = [row.text("test_setup_code")] if row.has("test_setup_code") else []
    imports = row.structured("test_imports") if row.has("test_imports") else []
    return code.reference(_tests(row), "\n".join([*(row.checked("test_imports", line) for line in imports), *setup]))


def _tests(row: Row) -> list[str]:
    value = row.value(*_TESTS)
    listed = not isinstance(value, str) or value.lstrip().startswith("[")
    tests = row.structured(*_TESTS) if listed else [value]
    if not isinstance(tests, list) or not any(tests):
        raise ValueError(f"{row.find(*_TESTS)} must be a list of tests, and has none")
    return [row.checked("a test", test).strip() for test in tests]


def _mbpp_split(task_id: int) -> str:
    return "test" if 11 <= task_id <= 510 else "validation" if 511 <= task_id <= 600 else "train"
