"""Tasks whose answers a verifier checks."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from grpoflow.config.tasks import SandboxedTaskConfig, TaskConfig
from grpoflow.core.records import Completion, Example, Group, GroupScore
from grpoflow.system import machine
from grpoflow.tasks.base import BaseTask, regroup
from grpoflow.verifiers import Checker, Verdict
from grpoflow.verifiers.sandbox import Sandbox

_MAX_WORKERS = 8
_TRUNCATED = Verdict(correct=False, reason="truncated", formatted=False, share=0.0)


def sandbox_of(task: TaskConfig) -> Sandbox:
    """The sandbox that a task's settings describe."""
    return Sandbox(**task.sandbox.model_dump()) if isinstance(task, SandboxedTaskConfig) else Sandbox()


def build_checker(task: TaskConfig) -> Checker:
    """Its workers start when they are first needed. The caller closes it."""
    return Checker(sandbox_of(task), min(machine.cores(), _MAX_WORKERS))


def runs_code(task: TaskConfig, examples: Iterable[Example]) -> bool:
    """Whether any of these examples needs the sandbox."""
    references = (json.loads(example.reference) for example in examples)
    return isinstance(task, SandboxedTaskConfig) and any(reference["verifier"] == "code" for reference in references)


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The unbiased estimate of the chance that at least one of k samples is correct."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


class CheckedTask(BaseTask):
    """Channels: `correctness`, and `format` where the task has it. A truncated completion is wrong."""

    @staticmethod
    def check(config: TaskConfig, examples: Sequence[Example], code: Mapping[str, str]) -> None:
        if runs_code(config, examples):
            sandbox_of(config).require()

    def text(self, completion: Completion) -> str:
        """What the verifier is shown."""
        return completion.reply

    def verdicts(self, items: Sequence[tuple[Example, Completion]]) -> list[Verdict]:
        """Check each completion against its example."""
        assert self.tools.checker
        whole = [(json.loads(example.reference), self.text(said)) for example, said in items if not said.truncated]
        found = iter(self.tools.checker.check(whole))
        return [_TRUNCATED if said.truncated else next(found) for _, said in items]

    def own_scores(self, groups: Sequence[Group], step: int | None) -> list[GroupScore]:
        verdicts = self.verdicts([(group.example, said) for group in groups for said in group.completions])
        return [self.summary(group, own) for group, own in regroup(groups, verdicts)]

    def summary(self, group: Group, verdicts: list[Verdict]) -> GroupScore:
        """A group's score. A row that names its `source` also counts in that source's accuracy."""
        correct_G = np.array([verdict.correct for verdict in verdicts], dtype=np.float64)
        channels, count = {"correctness": correct_G}, len(verdicts)
        metrics: dict[str, float | None] = {"accuracy": float(correct_G.mean())}
        for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
            metrics[f"pass@{k}"] = pass_at_k(count, int(correct_G.sum()), k)
        del metrics["pass@1"]  # that is the accuracy
        if "format" in self.setup.reward_weights:
            channels["format"] = np.array([verdict.formatted for verdict in verdicts], dtype=np.float64)
            metrics["format"] = float(channels["format"].mean())
        reference = json.loads(group.example.reference)
        if reference["verifier"] == "qa":
            metrics["f1"] = float(np.mean([verdict.share for verdict in verdicts]))
        if source := reference.get("source"):
            metrics[f"accuracy/{source}"] = metrics["accuracy"]
        metrics["truncated"] = float(np.mean([completion.truncated for completion in group.completions]))
        return GroupScore(channels, {"correct": correct_G}, [verdict.reason for verdict in verdicts], metrics)
