"""Prompts with constraints that a program can check: IFEval, and Tülu's RLVR rows."""

from grpoflow.config.tasks import InstructionsTaskConfig
from grpoflow.data.entries import Reading, prompt_of
from grpoflow.data.rows import Row
from grpoflow.tasks.checked import CheckedTask
from grpoflow.verifiers import Reference, constraints


class InstructionsTask(CheckedTask):
    """Rewards meeting every constraint."""

    @staticmethod
    def read(row: Row, config: InstructionsTaskConfig) -> Reading:
        return Reading(prompt_of(row, *config.PROMPT), constraints_reference(row))


def constraints_reference(row: Row) -> Reference:
    """A row's constraints, in either layout."""
    if row.find("instruction_id_list", "ground_truth") == row.names.get("instruction_id_list"):
        return constraints.ifeval_reference(row.structured("instruction_id_list"), row.structured("kwargs"))
    return constraints.tulu_reference(row.structured("ground_truth"))
