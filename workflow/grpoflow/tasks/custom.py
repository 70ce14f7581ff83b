"""A user's own reward functions, called as TRL calls them."""

import ast
import asyncio
import inspect
import json
import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from grpoflow.config.settings import Arm
from grpoflow.config.tasks import CustomTaskConfig, channel_of
from grpoflow.core.records import PASS, Completion, Example, Floats, Group, GroupScore, mean_of
from grpoflow.core.usercode import describe_failure, load_named
from grpoflow.data.entries import Reading, prompt_of
from grpoflow.data.rows import Row
from grpoflow.errors import UserError, suggest
from grpoflow.rewards.advantages import weighted_sum
from grpoflow.tasks.base import BaseTask, Tools, regroup

Rows = Sequence[tuple[Example, Completion]]
_ALWAYS_GIVEN = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}


class CustomTask(BaseTask):
    """One channel for each function. None means that a function does not apply to a row."""

    def __init__(self, arm: Arm, tools: Tools) -> None:
        super().__init__(arm, tools)
        assert isinstance(arm.task, CustomTaskConfig)
        self._functions = {target: load_named(target, tools.code) for target in arm.task.reward}

    @staticmethod
    def read(row: Row, config: CustomTaskConfig) -> Reading:
        """Every other column is kept, under its own name and any that `columns` gives it."""
        skipped = {row.names.get(name) for name in ("prompt", "completion", "truncated")}
        cells = {name.strip(): value for name, value in row.cells.items() if name not in skipped and name.strip()}
        cells |= {name: row.value(name) for name in row.mapped - {"prompt"}}
        plain = {
            name: value.replace("\r\n", "\n") if isinstance(value, str) else value for name, value in cells.items()
        }
        return Reading(prompt_of(row, *config.PROMPT), dict(sorted(plain.items())))

    @staticmethod
    def check(config: CustomTaskConfig, examples: Sequence[Example], code: Mapping[str, str]) -> None:
        """See that each plain function's parameters have columns, without running its file."""
        given = _ALWAYS_GIVEN.union(*(json.loads(example.reference) for example in examples))
        for file, _, name in (target.rpartition(":") for target in config.reward):
            for node in ast.parse(code[file]).body:
                if (
                    isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
                    and node.name == name
                    and not node.decorator_list
                ):
                    for needed in node.args.args[: len(node.args.args) - len(node.args.defaults)]:
                        if not {needed.arg} & {*given, *map(str.lower, given)}:
                            cause = f"{name} takes {needed.arg!r}, which is no column of the data"
                            raise UserError(f"{file}:{node.lineno}: {cause}; {suggest(needed.arg, given)}")

    def own_scores(self, groups: Sequence[Group], step: int | None) -> list[GroupScore]:
        rows = [(group.example, said) for group in groups for said in group.completions]
        rewards = {channel_of(target): self._rewards(target, rows, step) for target in self._functions}
        scores = []
        for group, own in regroup(groups, range(len(rows))):
            channels = {name: values[own] for name, values in rewards.items()}
            weights = self.arm.task.channels
            total = weighted_sum(channels, weights, channels) if any(weights.values()) else np.zeros(len(own))
            metrics = {name: mean_of(values) for name, values in {"reward": total, **channels}.items()}
            metrics["truncated"] = float(np.mean([said.truncated for said in group.completions]))
            scores.append(GroupScore(channels, {}, [PASS] * len(own), metrics, partial=frozenset(channels)))
        return scores

    def _rewards(self, target: str, rows: Rows, step: int | None) -> Floats:
        try:
            returned = self._call(target, rows, step)
        except (Exception, SystemExit) as error:
            culprit = next((row for row in rows if self._fails_alike(target, row, step, error)), None)
            where = f"on {_describe(culprit)}" if culprit else f"on a batch of {len(rows)} rows"
            raise UserError(f"{target} raised {describe_failure(error, target)} {where}") from error
        returned = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(returned, list | tuple) or len(returned) != len(rows):
            found = f"{len(returned)} rewards" if isinstance(returned, list | tuple) else f"{returned!r:.60}"
            wanted = f"a list of {len(rows)}, one for each completion"
            raise UserError(f"{target} returned {found}, not {wanted}; the first is {_describe(rows[0])}")
        for value, row in zip(returned, rows, strict=True):
            if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
                raise UserError(f"{target} returned {value!r:.60}, not a finite number or None, on {_describe(row)}")
        return np.array([None if value is None else float(value) for value in returned], dtype=np.float64)

    def _fails_alike(
        self, target: str, row: tuple[Example, Completion], step: int | None, error: BaseException
    ) -> bool:
        try:
            self._call(target, [row], step)
        except (Exception, SystemExit) as again:
            return type(again) is type(error)
        return False

    def _call(self, target: str, rows: Rows, step: int | None) -> Any:
        """A chat row's prompt and completion are lists of messages, and a text row's are text."""
        cells = [json.loads(example.reference) for example, _ in rows]
        keywords: dict[str, Any] = {name: [own.get(name) for own in cells] for name in set().union(*cells)}
        keywords = {name.lower(): column for name, column in keywords.items()} | keywords
        keywords |= {
            "prompts": [json.loads(example.messages) if example.messages else example.prompt for example, _ in rows],
            "completions": [
                [{"role": "assistant", "content": said.text}] if example.messages else said.text
                for example, said in rows
            ],
            "completion_ids": [list(said.token_ids) for _, said in rows],
            "trainer_state": SimpleNamespace(global_step=max(0, (step or 0) - 1), max_steps=self.arm.train.steps),
            # TRL's extra logs have no place in the tables; a function of weight 0 is recorded instead.
            **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
        }
        function = self._functions[target]
        parameters = inspect.signature(function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            keywords = {name: value for name, value in keywords.items() if name in parameters}
        returned = function(**keywords)
        return _LOOP.run(returned) if inspect.iscoroutine(returned) else returned


# One loop for the whole job, since a function may keep a client that is bound to it.
_LOOP = asyncio.Runner()


def _describe(row: tuple[Example, Completion]) -> str:
    example, said = row
    return f"row {example.id} (prompt {example.prompt[:60]!r}, completion {said.text[:60]!r})"
