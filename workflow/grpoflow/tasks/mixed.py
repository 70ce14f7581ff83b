"""Rows from several sources, as in Tülu's RLVR mix."""

from grpoflow.config.tasks import MixedTaskConfig
from grpoflow.data.entries import Reading, prompt_of
from grpoflow.data.rows import Row
from grpoflow.errors import suggest
from grpoflow.tasks.checked import CheckedTask
from grpoflow.tasks.code import code_reference
from grpoflow.tasks.instructions import constraints_reference
from grpoflow.tasks.math import math_reference

_KNOWN = {"gsm8k": "math", "math": "math", "ifeval": "instructions", "code": "code"}


class MixedTask(CheckedTask):
    """Each row goes to its source's verifier."""

    @staticmethod
    def read(row: Row, config: MixedTaskConfig) -> Reading:
        source = row.text("dataset", "data_source").lower()
        verifiers = _KNOWN | {name.lower(): verifier for name, verifier in config.verifiers.items()}
        match verifiers.get(source):
            case "math":
                reference = math_reference(row)
            case "instructions":
                reference = constraints_reference(row)
            case "code":
                reference = code_reference(row, config.PROMPT)
            case _:
                raise ValueError(
                    f"no verifier for {source!r:.60}; {suggest(source, verifiers)} (task.verifiers adds one)"
                )
        return Reading(prompt_of(row, *config.PROMPT), reference | {"source": source})
