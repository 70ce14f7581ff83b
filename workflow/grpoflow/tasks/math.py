"""Problems with a final answer: GSM8K, MATH, and verl's layout."""

from decimal import Decimal

from grpoflow.config.tasks import MathTaskConfig
from grpoflow.data.entries import Reading, prompt_of
from grpoflow.data.rows import Row
from grpoflow.tasks.checked import CheckedTask
from grpoflow.verifiers import Reference, mathematics

_NESTED = ("ground_truth", "solution", "target", "answer")  # some copies of MATH have lost the backslashes of `target`


class MathTask(CheckedTask):
    """Rewards the final answer."""

    @staticmethod
    def read(row: Row, config: MathTaskConfig) -> Reading:
        return Reading(prompt_of(row, *config.PROMPT), math_reference(row))


def math_reference(row: Row) -> Reference:
    """The gold answer. verl keeps it in `reward_model`, sometimes a level further down."""
    columns = MathTaskConfig.COLUMNS
    name = row.find(*columns)
    gold = row.structured(*columns) if name == row.names.get("reward_model") else row.cells[name]
    while isinstance(gold, dict):
        if not (keys := [key for key in _NESTED if key in gold]):
            raise ValueError(f"{name} has none of the keys {', '.join(_NESTED)}")
        gold = gold[keys[0]]
    if isinstance(gold, list) and len(gold) == 1:
        gold = gold[0]
    if isinstance(gold, int | float | Decimal) and not isinstance(gold, bool):
        gold = f"{Decimal(str(gold)):f}"
    return mathematics.reference(row.checked(name, gold).strip())
