"""The policy writes a system prompt, and is rewarded for what a frozen model answers under it."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from grpoflow.config.tasks import PromptopsTaskConfig
from grpoflow.core.records import Completion, Example, Group, GroupScore
from grpoflow.core.text import words_of
from grpoflow.data.entries import Reading
from grpoflow.data.rows import Row
from grpoflow.errors import suggest
from grpoflow.study.setups import Setup
from grpoflow.tasks.base import Tools, regroup
from grpoflow.tasks.checked import CheckedTask
from grpoflow.tasks.code import code_reference
from grpoflow.tasks.math import math_reference
from grpoflow.verifiers import extraction, reveals

_FORMATS = {
    "math": "the final number inside <answer></answer> tags",
    "code": "one Python code block",
    "json": "one JSON object with the fields that the task names",
}
_BASELINES = {"accuracy_no_prompt": None, "accuracy_step_by_step": "Think step by step, then give your answer."}


class PromptopsTask(CheckedTask):
    """Channels: `correctness` and `format` of the frozen model's answer, and the system prompt's `brevity`."""

    def __init__(self, setup: Setup, tools: Tools) -> None:
        super().__init__(setup, tools)
        self._baselines: dict[Example, dict[str, float | None]] = {}

    @staticmethod
    def read(row: Row, config: PromptopsTaskConfig) -> Reading:
        kind, question = row.text("type").lower(), row.text(*config.PROMPT)
        if kind == "math":
            reference = math_reference(row, config)
        elif kind == "code":
            reference = code_reference(row, config.PROMPT)
        elif kind == "json":
            reference = extraction.reference(
                row.structured("schema") if row.has("schema") else None, row.structured("expected")
            )
        else:
            raise ValueError(f"unknown type {kind!r:.60}; {suggest(kind, _FORMATS)}")
        prompt = question and f"Task: {question}\nRequired format: {_FORMATS[kind]}."
        return Reading(prompt, reference | {"source": kind, "question": question})

    def own_scores(self, groups: Sequence[Group], step: int | None) -> list[GroupScore]:
        rows = [(group.example, said) for group in groups for said in group.completions]
        answers = iter(self._ask([(example, said.answer) for example, said in rows if not said.truncated]))
        answered = [(example, Completion("", True) if said.truncated else next(answers)) for example, said in rows]
        if self.tools.evaluating:
            self._measure_baselines([group.example for group in groups])
        pairs = zip(self.verdicts(answered), (answer.text for _, answer in answered), strict=True)
        return [
            self._with_prompts(group, self.summary(group, [verdict for verdict, _ in own]), [text for _, text in own])
            for group, own in regroup(groups, pairs)
        ]

    def _with_prompts(self, group: Group, score: GroupScore, responses: list[str]) -> GroupScore:
        assert isinstance(self.setup.task, PromptopsTaskConfig)
        reference, brief = json.loads(group.example.reference), self.setup.task.brief_words
        words_G = np.array([len(words_of(said.answer)) for said in group.completions], dtype=np.float64)
        brevity_G = brief / np.maximum(words_G, brief) * [not said.truncated for said in group.completions]
        # What the question itself holds is no leak, and neither is a prompt that repeats the question.
        given = reveals(reference, reference["question"])
        leaked_G = np.array(
            [not given and reveals(reference, said.answer) for said in group.completions], dtype=np.float64
        )
        metrics = {"words": float(words_G.mean()), "leaked": float(leaked_G.mean())}
        return replace(
            score,
            channels=score.channels | {"brevity": brevity_G},
            values=score.values | {"words": words_G, "leaked": leaked_G},
            metrics=score.metrics | metrics | self._baselines.get(group.example, {}),
            responses=responses,
        )

    def _measure_baselines(self, examples: list[Example]) -> None:
        new = [example for example in examples if example not in self._baselines]
        for name, system in _BASELINES.items():
            answers = self._ask([(example, system) for example in new])
            for example, verdict in zip(new, self.verdicts(list(zip(new, answers, strict=True))), strict=True):
                self._baselines.setdefault(example, {})[name] = float(verdict.correct)

    def _ask(self, items: Sequence[tuple[Example, str | None]]) -> list[Completion]:
        assert self.tools.respond
        return self.tools.respond([(system, json.loads(example.reference)["question"]) for example, system in items])
