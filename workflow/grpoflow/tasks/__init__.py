"""What is rewarded and measured: one file per kind of task."""

from dataclasses import replace

from grpoflow.config.tasks import TaskConfig
from grpoflow.data.entries import Reader, Reading
from grpoflow.data.layouts import with_prompt
from grpoflow.data.rows import Row
from grpoflow.rewards.functions import COLUMNS, DEMONSTRATION
from grpoflow.tasks.base import BaseTask
from grpoflow.tasks.choice import ChoiceTask
from grpoflow.tasks.code import CodeTask
from grpoflow.tasks.columns import begun_reply, demonstration_of, other_columns
from grpoflow.tasks.countdown import CountdownTask
from grpoflow.tasks.custom import CustomTask
from grpoflow.tasks.env import EnvTask
from grpoflow.tasks.instructions import InstructionsTask
from grpoflow.tasks.math import MathTask
from grpoflow.tasks.mixed import MixedTask
from grpoflow.tasks.promptops import PromptopsTask
from grpoflow.tasks.qa import QaTask
from grpoflow.tasks.story import StoryTask

_KINDS: dict[str, type[BaseTask]] = {
    "story": StoryTask,
    "math": MathTask,
    "choice": ChoiceTask,
    "qa": QaTask,
    "code": CodeTask,
    "instructions": InstructionsTask,
    "mixed": MixedTask,
    "countdown": CountdownTask,
    "promptops": PromptopsTask,
    "custom": CustomTask,
    "env": EnvTask,
}


def task_class(config: TaskConfig) -> type[BaseTask]:
    """The class of a kind of task."""
    return _KINDS[config.kind]


def reader_of(config: TaskConfig, columns: bool = False, demonstration: bool = False) -> Reader:
    """How a task reads its rows. The flags, which a `Setup` has, keep more of each row."""
    task = task_class(config)

    def read(given: Row) -> Reading:
        row = with_prompt(given, config)
        reading = task.read(row, config)
        if isinstance(reading.prompt, list) and (begun := begun_reply(row, config, reading.reference)):
            reading = replace(reading, prompt=[*reading.prompt, {"role": "assistant", "content": begun}])
        else:
            begun = ""
        if not (columns or demonstration):
            return reading
        more: dict[str, object] = {COLUMNS: other_columns(row)} if columns else {}
        if demonstration:
            more[DEMONSTRATION] = demonstration_of(row, config, reading.reference or {}, bool(begun))
        return replace(reading, reference={**(reading.reference or {}), **more})

    return read
