"""Reach a target from some numbers."""

import re

from grpoflow.config.tasks import CountdownTaskConfig
from grpoflow.core.records import Completion
from grpoflow.data.entries import Reading
from grpoflow.data.rows import Row
from grpoflow.tasks.checked import CheckedTask
from grpoflow.verifiers import countdown


class CountdownTask(CheckedTask):
    """Channels: `correctness` and `format`. The prompt is written from the numbers, whatever the file has."""

    @staticmethod
    def read(row: Row, config: CountdownTaskConfig) -> Reading:
        given = row.value(*config.PROMPT)
        parts = map(str, given) if isinstance(given, list) else re.split(r"[\s,;]+", str(given).strip("[]() "))
        try:
            nums = sorted(map(int, parts))  # so that the same puzzle in another order is the same prompt
        except ValueError:
            raise ValueError(f"nums must be whole numbers, as in [3, 7, 25], not {given!r:.60}") from None
        target = row.integer("target")
        return Reading(
            f"Using the numbers {nums}, write an expression that equals {target}.", countdown.reference(nums, target)
        )

    def text(self, completion: Completion) -> str:
        return completion.text
