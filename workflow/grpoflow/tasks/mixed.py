"""Rows from several sources, as in Tülu's RLVR mix."""

from dataclasses import replace

from grpoflow.config.tasks import MixedTaskConfig
from grpoflow.core.records import Example
from grpoflow.data.entries import Reading, prompt_of
from grpoflow.data.rows import Row
from grpoflow.errors import suggest
from grpoflow.tasks.checked import CheckedTask
from grpoflow.tasks.choice import read_choice, shuffled
from grpoflow.tasks.code import code_reference
from grpoflow.tasks.instructions import constraints_reference
from grpoflow.tasks.math import math_reference, refuse_options
from grpoflow.tasks.qa import qa_reference

# Tülu's names, and those that verl sends to its scorers for GSM8K, MATH and programming contests.
_MATH = (
    *("gsm8k", "openai/gsm8k", "math", "lighteval/math", "digitallearninggmbh/math-lighteval"),
    *("huggingfaceh4/math-500", "math_dapo", "math_dapo_reasoning"),
)
_MATH_FAMILIES = ("aime", "numina_")
_CODE = ("code", "apps", "codecontests", "codeforces", "taco")
_KNOWN = {**dict.fromkeys(_MATH, "math"), **dict.fromkeys(_CODE, "code"), "ifeval": "instructions"}
_QA = ("qa", "nq", "triviaqa", "popqa", "hotpotqa", "2wikimultihopqa", "musique", "bamboogle")  # Search-R1's
_KNOWN |= {f"{prefix}{name}": "qa" for name in _QA for prefix in ("", "searchr1_")}
_KNOWN |= dict.fromkeys(("choice", "mmlu", "mmlu_pro", "arc", "commonsense_qa", "gpqa"), "choice")


class MixedTask(CheckedTask):
    """Each row goes to its source's verifier."""

    @staticmethod
    def read(row: Row, config: MixedTaskConfig) -> Reading:
        source = row.text("dataset", "data_source").lower()
        verifiers = _KNOWN | {name.lower(): verifier for name, verifier in config.verifiers.items()}
        match verifiers.get(source, "math" if source.startswith(_MATH_FAMILIES) else None):
            case "choice":
                reading = read_choice(row, config)
                return replace(reading, reference={**(reading.reference or {}), "source": source})
            case "qa":
                reference = qa_reference(row)
            case "math":
                refuse_options(row, config)
                reference = math_reference(row, config)
            case "instructions":
                reference = constraints_reference(row)
            case "code":
                reference = code_reference(row, config.PROMPT)
            case _:
                raise ValueError(
                    f"no verifier for {source!r:.60}; {suggest(source, verifiers)} (task.verifiers adds one)"
                )
        return Reading(prompt_of(row, *config.PROMPT), reference | {"source": source})

    @staticmethod
    def posed(example: Example, config: MixedTaskConfig, seed: int) -> Example:
        return shuffled(example, config, seed)
