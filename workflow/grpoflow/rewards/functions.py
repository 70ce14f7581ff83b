"""A user's own reward functions, called as TRL calls them."""

import asyncio
import copy
import inspect
import json
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from grpoflow.config.tasks import TaskConfig
from grpoflow.config.training import MAX_STEPS
from grpoflow.core.records import Completion, Example, Floats
from grpoflow.errors import UserError, suggest
from grpoflow.models.chats import chat_of
from grpoflow.study.setups import Setup
from grpoflow.system.timeout import TimedOut, time_limit
from grpoflow.system.usercode import (
    call_with_keywords,
    check_options,
    definition_of,
    describe_failure,
    load_named,
    user_traceback,
)
from grpoflow.system.workspace import Workspace

Rows = Sequence[tuple[Example, Completion]]
#: Where a task that has a reference of its own keeps a row's columns, and where any task keeps its answer for SFT.
COLUMNS, DEMONSTRATION = "grpoflow_columns", "grpoflow_demonstration"
#: Larger rewards would overflow when they are squared for a standard deviation, or stored as float32 advantages.
MAX_REWARD = 1e15

_ALWAYS_GIVEN = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
_TEXT_FOR_MESSAGES = (
    "; its prompts and completions were text, and `task.reward_format: messages` passes lists of messages"
)
# One loop for the whole job, since a function may keep a client that is bound to it.
_LOOP = asyncio.Runner()


def columns_of(example: Example) -> dict[str, Any]:
    """The other columns of an example's row."""
    reference: dict[str, Any] = json.loads(example.reference)
    reference.pop(DEMONSTRATION, None)
    return dict(reference.get(COLUMNS, reference))


def demonstration(example: Example) -> str:
    """The answer that SFT learns for an example, which is empty if its row has none."""
    return str(json.loads(example.reference)[DEMONSTRATION])


def check_parameters(task: TaskConfig, examples: Sequence[Example], code: Mapping[str, str]) -> None:
    """See that each plain function's parameters have columns, without running its file."""
    for target in task.reward_functions:
        given = _ALWAYS_GIVEN.union(*map(columns_of, examples), ["environments"] if task.environment else [])
        given |= {"state", *task.options_of(target)}
        if (node := definition_of(target, code)) and not node.decorator_list:
            for needed in node.args.args[: len(node.args.args) - len(node.args.defaults)]:
                if needed.arg not in {*given, *map(str.lower, given)}:
                    cause = f"{node.name} takes {needed.arg!r}, which is no column of the data and no option"
                    place = f"{target.rpartition(':')[0]}:{node.lineno}"
                    raise UserError(f"{place}: {cause}; {suggest(needed.arg, given)}")
            if not node.args.kwarg:
                parameters = [each.arg for each in (*node.args.args, *node.args.kwonlyargs)]
                for name in task.options_of(target).keys() - parameters:
                    raise UserError(f"{target} takes no option {name!r}; {suggest(name, parameters)}")


class TrainerState:
    """The part of TRL's that rewards use. A run that reads `max_steps` lends no steps to one of another length."""

    def __init__(self, global_step: int, max_steps: int) -> None:
        self.global_step, self._length, self._on_reading = global_step, max_steps, Workspace.current.on_reading_length

    @property
    def max_steps(self) -> int:
        """The run's length."""
        self._on_reading()
        return self._length

    def __reduce__(self) -> tuple[Any, ...]:
        return SimpleNamespace, (), {"global_step": self.global_step, "max_steps": self.max_steps}


class RewardFunction:
    """One function. It returns None for a row to which it does not apply."""

    def __init__(
        self, target: str, code: Mapping[str, str], setup: Setup, steps: int | None, state: dict[Any, Any] | None = None
    ) -> None:
        """`steps` and `state` are the run's in training. Evaluation has no length, and each call an empty state."""
        self._target, self._setup, self._steps = target, setup, steps
        self._function, self._state = load_named(target, code), state
        self._options = setup.task.options_of(target)

    def __call__(self, rows: Rows, step: int | None, log_metric: Callable[[str, float], None]) -> Floats:
        """Each row's reward, with NaN for None."""
        if self._options:
            taken = _ALWAYS_GIVEN.union(*(columns_of(example) for example, _ in rows), ["state"])
            check_options(self._target, self._function, self._options, taken)
        try:
            returned = self._call(rows, step, log_metric)
        except (Exception, SystemExit) as error:
            raise self._failure(error, rows, step) from error
        except TimedOut as error:
            limit = f"resources.reward_timeout ({self._setup.resources.reward_timeout:g} s)"
            summary = f"{self._target} did not score {len(rows)} rows within {limit}; the first is {_describe(rows[0])}"
            raise UserError(f"{summary}\n{user_traceback(error, False)}") from None
        returned = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(returned, list | tuple) or len(returned) != len(rows):
            found = f"{len(returned)} rewards" if isinstance(returned, list | tuple) else f"{returned!r:.60}"
            wanted = f"a list of {len(rows)}, one for each completion"
            raise UserError(f"{self._target} returned {found}, not {wanted}; the first is {_describe(rows[0])}")
        return np.array([self._number(*pair) for pair in zip(returned, rows, strict=True)], dtype=np.float64)

    def _number(self, value: Any, row: tuple[Example, Completion]) -> float:
        if value is None:
            return math.nan
        try:
            number = math.nan if isinstance(value, str | bytes) else float(value)
        except OverflowError:  # an integer past any float, which Python may also refuse to print
            raise UserError(f"{self._target} returned a number too large for a float, on {_describe(row)}") from None
        except (TypeError, ValueError, RuntimeError):
            number = math.nan
        if abs(number) <= MAX_REWARD:
            return number
        fault = (
            f"and a reward's size may be at most {MAX_REWARD:g}" if abs(number) > 0 else "not a finite number or None"
        )
        raise UserError(f"{self._target} returned {value!r:.60}, {fault}, on {_describe(row)}")

    def _failure(self, error: BaseException, rows: Rows, step: int | None) -> UserError:
        """The function is tried on each row alone, to find one that causes the error."""
        culprit = next((row for row in rows if self._fails_alike(row, step, error)), None)
        where = f"on {_describe(culprit)}" if culprit else f"on a batch of {len(rows)} rows"
        wanted_messages = "string indices" in str(error) or "'str' object has no attribute 'get'" in str(error)
        hint = _TEXT_FOR_MESSAGES if wanted_messages and not all(self._as_messages(row[0]) for row in rows) else ""
        summary = f"{self._target} raised {describe_failure(error, self._target)} {where}{hint}"
        return UserError(f"{summary}\n{user_traceback(error)}")

    def _fails_alike(self, row: tuple[Example, Completion], step: int | None, error: BaseException) -> bool:
        try:
            self._call([row], step, lambda *_, **__: None)
        except (Exception, SystemExit, TimedOut) as again:
            return type(again) is type(error) and user_traceback(again, False) == user_traceback(error, False)
        return False

    def _call(self, rows: Rows, step: int | None, log_metric: Callable[..., None]) -> Any:
        cells = [columns_of(example) for example, _ in rows]
        keywords: dict[str, Any] = {name: [own.get(name) for own in cells] for name in set().union(*cells)}
        keywords = {name.lower(): column for name, column in keywords.items()} | keywords
        keywords |= {
            "prompts": [self._prompt(example) for example, _ in rows],
            "completions": [_messages(said) if self._as_messages(example) else said.text for example, said in rows],
            "completion_ids": [list(said.token_ids) for _, said in rows],
            "trainer_state": self._trainer_state(step),
            "log_metric": log_metric,
            # TRL's extra columns have no place in the tables; a function of weight 0 is recorded instead.
            "log_extra": lambda *_, **__: None,
        }
        if self._setup.task.environment:
            states = (said.episode and said.episode.attributes for _, said in rows)
            keywords["environments"] = [SimpleNamespace(**state or {}) for state in states]
        if "state" in inspect.signature(self._function).parameters:  # a column of that name comes first
            keywords.setdefault("state", {} if self._state is None else self._state)
        keywords |= copy.deepcopy(self._options)
        with time_limit(self._setup.resources.reward_timeout):
            returned = call_with_keywords(self._function, keywords)
            return _LOOP.run(returned) if inspect.iscoroutine(returned) else returned

    def _as_messages(self, example: Example) -> bool:
        form = self._setup.task.reward_format
        return bool(example.messages) if form == "auto" else form == "messages"

    def _prompt(self, example: Example) -> Any:
        if self._setup.task.reward_format == "messages":
            return chat_of(example, self._setup.task)
        return json.loads(example.messages) if self._as_messages(example) else example.prompt

    def _trainer_state(self, step: int | None) -> TrainerState:
        """Evaluation stands at the end of every schedule, so that all checkpoints and arms meet the same reward."""
        if self._steps is None:
            return TrainerState(MAX_STEPS, MAX_STEPS)
        return TrainerState(max(0, (step or 0) - 1), self._steps)


def _messages(said: Completion) -> list[dict[str, str]]:
    return said.episode.messages if said.episode else [{"role": "assistant", "content": said.text}]


def _describe(row: tuple[Example, Completion]) -> str:
    example, said = row
    return f"row {example.id} (prompt {example.prompt[:60]!r}, completion {said.text[:60]!r})"
