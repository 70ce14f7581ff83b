"""What is rewarded and measured: one file per kind of task."""

import functools

from grpoflow.config.tasks import TaskConfig
from grpoflow.data.entries import Reader
from grpoflow.tasks.base import BaseTask
from grpoflow.tasks.code import CodeTask
from grpoflow.tasks.countdown import CountdownTask
from grpoflow.tasks.custom import CustomTask
from grpoflow.tasks.instructions import InstructionsTask
from grpoflow.tasks.math import MathTask
from grpoflow.tasks.mixed import MixedTask
from grpoflow.tasks.promptops import PromptopsTask
from grpoflow.tasks.story import StoryTask

_KINDS: dict[str, type[BaseTask]] = {
    "story": StoryTask,
    "math": MathTask,
    "code": CodeTask,
    "instructions": InstructionsTask,
    "mixed": MixedTask,
    "countdown": CountdownTask,
    "promptops": PromptopsTask,
    "custom": CustomTask,
}


def task_class(config: TaskConfig) -> type[BaseTask]:
    """The class of a kind of task."""
    return _KINDS[config.kind]


def reader_of(config: TaskConfig) -> Reader:
    """How a task reads its rows."""
    return functools.partial(task_class(config).read, config=config)
