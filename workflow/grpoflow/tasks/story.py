"""Short stories: gates, then the judge's quality and diversity among the stories that passed."""

from collections.abc import Sequence

import numpy as np

from grpoflow.config.gates import gate_weights
from grpoflow.config.tasks import StoryTaskConfig
from grpoflow.core.records import PASS, Completion, Example, Group, GroupScore, mean_of
from grpoflow.core.text import words_of
from grpoflow.data.entries import Reading, prompt_of
from grpoflow.data.rows import Row
from grpoflow.rewards.gates import REASONS, gate
from grpoflow.tasks.base import BaseTask


class StoryTask(BaseTask):
    """It has only gates of its own: its channels are those that `JudgeScores` adds."""

    @staticmethod
    def read(row: Row, config: StoryTaskConfig) -> Reading:
        return Reading(prompt_of(row, *config.PROMPT))

    def is_fit(self, example: Example, completion: Completion) -> bool:
        return self._gate(example, completion) == PASS

    def own_scores(self, groups: Sequence[Group], step: int | None) -> list[GroupScore]:
        scores, reasons = [], (*REASONS, *(gate_weights().gates if self.tools.gate else ()))
        for group in groups:
            gates = [self._gate(group.example, story) for story in group.completions]
            words_G = np.array([len(words_of(story.answer)) for story in group.completions], dtype=np.float64)
            passed_G = np.array(gates) == PASS
            metrics = {"gate_pass": float(passed_G.mean()), "words": mean_of(words_G[passed_G])}
            scores.append(GroupScore({}, {"words": words_G}, gates, metrics, reasons))
        return scores

    def _gate(self, example: Example, story: Completion) -> str:
        task = self.setup.task
        assert isinstance(task, StoryTaskConfig)
        instruction = task.instruction(example.prompt, bool(example.messages))
        reason = gate(story, instruction, task.min_words, task.min_sentences)
        return self.tools.gate(example.prompt, story.answer) if reason == PASS and self.tools.gate else reason
