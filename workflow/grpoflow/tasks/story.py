"""Short stories: gates, then the judge's quality, then diversity among the stories that passed."""

from collections.abc import Callable, Sequence

import numpy as np

from grpoflow.config.hashing import derive_seed
from grpoflow.config.settings import Arm
from grpoflow.core.records import PASS, Floats, Group, GroupScore, mean_of
from grpoflow.judge import Judge
from grpoflow.rewards import diversity
from grpoflow.rewards.advantages import failure_value
from grpoflow.rewards.gates import REASONS, gate
from grpoflow.rewards.text import words_of


class StoryTask:
    """Channels: `quality`, `deviation` and `coverage`."""

    def __init__(self, arm: Arm, judge: Judge, embed: Callable[[Sequence[str]], Floats]) -> None:
        self._arm = arm
        self._judge = judge
        self._embed = embed

    def score(self, groups: Sequence[Group], step: int | None) -> list[GroupScore]:
        """Score each group. Only the stories that pass the gates are shown to the judge."""
        gates = [self._gates(group) for group in groups]
        passing = [
            (group.example.prompt, completion.answer)
            for group, reasons in zip(groups, gates, strict=True)
            for completion, reason in zip(group.completions, reasons, strict=True)
            if reason == PASS
        ]
        verdicts = iter(self._judge.rate(passing, step))
        qualities = [[next(verdicts) if reason == PASS else None for reason in reasons] for reasons in gates]
        return [
            self._score(group, reasons, np.array(quality, dtype=np.float64))
            for group, reasons, quality in zip(groups, gates, qualities, strict=True)
        ]

    def _gates(self, group: Group) -> list[str]:
        task = self._arm.task
        instruction = task.instruction(group.example.prompt)
        return [gate(story, instruction, task.min_words, task.min_sentences) for story in group.completions]

    def _score(self, group: Group, gates: list[str], quality_G: Floats) -> GroupScore:
        reward = self._arm.reward
        failed_G = np.array(gates) != PASS
        rated_G = ~np.isnan(quality_G)
        stories = [completion.answer for completion in group.completions]
        rated = [story for story, is_rated in zip(stories, rated_G, strict=True) if is_rated]
        embeddings_ND = self._embed(rated)

        values = {"quality": quality_G, **{name: np.full(len(gates), np.nan) for name in ("deviation", "coverage")}}
        if len(rated) > 1:
            values["deviation"][rated_G] = diversity.deviation(embeddings_ND)
            values["coverage"][rated_G] = diversity.coverage(embeddings_ND, reward.coverage_lambda)

        channels = {}
        for name, measured_G in values.items():
            passing_N = np.nan_to_num(measured_G[rated_G])  # a lone story's diversity is silent
            if name != "quality" and len(rated):
                capped_N = np.minimum(passing_N, passing_N.mean())
                passing_N = np.where(quality_G[rated_G] < reward.tau, capped_N, passing_N)
                if reward.shuffle:
                    passing_N = np.random.default_rng(derive_seed("shuffle", rated)).permutation(passing_N)
            channels[name] = np.full(len(gates), np.nan)
            channels[name][rated_G] = passing_N
            channels[name][failed_G] = failure_value(passing_N, gap_when_tied=float(name == "quality"))

        values["words"] = np.array([len(words_of(story)) for story in stories], dtype=np.float64)
        metrics = {
            "quality": mean_of(quality_G),
            "gate_pass": 1 - float(failed_G.mean()),
            "deviation": mean_of(values["deviation"]),
            **self._set_metrics(rated, embeddings_ND),
            "words": mean_of(values["words"][rated_G]),
            "unjudged": float((~failed_G & ~rated_G).mean()),
        }
        return GroupScore(channels, values, gates, metrics, REASONS)

    def _set_metrics(self, stories: list[str], embeddings_ND: Floats) -> dict[str, float | None]:
        """Measures that depend on the number of stories, so they are taken on the same number everywhere."""
        size = self._arm.eval.stories_per_set
        if len(stories) < size:
            return dict.fromkeys(("vendi", "distinct_1", "distinct_2"))
        words = [words_of(story) for story in stories[:size]]
        return {
            "vendi": diversity.vendi(embeddings_ND[:size]),
            **{f"distinct_{n}": diversity.distinct(words, n) for n in (1, 2)},
        }
