"""Asks the judge and the embedder about each group, and computes the channels that the arm adds to its task's."""

from collections.abc import Callable, Sequence
from importlib import import_module

import numpy as np

from grpoflow.config.rewards import ADDED_CHANNELS
from grpoflow.core.records import Floats, Group, GroupScore, mean_of
from grpoflow.core.text import words_of
from grpoflow.judge import Judge
from grpoflow.rewards import diversity
from grpoflow.rewards.group import ChannelScores, JudgedGroup
from grpoflow.study.setups import Setup


class JudgeScores:
    """Each of `Arm.added_channels` comes from the function `score` in this package's module of the same name."""

    def __init__(
        self, setup: Setup, judge: Judge | None, embed: Callable[[Sequence[str]], Floats] | None, tau: float
    ) -> None:
        self._setup, self._judge, self._embed, self._tau = setup, judge, embed, tau
        self._channels: dict[str, Callable[[JudgedGroup, Setup], ChannelScores]] = {
            name: import_module(f"grpoflow.rewards.{name}").score for name in setup.added_channels
        }

    def score(
        self, groups: Sequence[Group], fit: Sequence[Sequence[bool]], own: Sequence[GroupScore], step: int | None
    ) -> list[GroupScore]:
        """`fit` says which completions passed the gates. `own` has the task's scores, which mark wrong answers."""
        items = [
            completion.for_judge(group.example)
            for group, flags in zip(groups, fit, strict=True)
            for completion, flag in zip(group.completions, flags, strict=True)
            if flag
        ]
        verdicts = iter(self._judge.rate(items, step) if self._judge else [0.0] * len(items))
        scores = []
        for group, flags, score in zip(groups, fit, own, strict=True):
            quality_G = np.array([next(verdicts) if flag else None for flag in flags], dtype=np.float64)
            wrong_G, rated_G = score.values.get("correct", np.ones(len(flags))) == 0, ~np.isnan(quality_G)
            poor_G = quality_G < self._tau if self._judge else wrong_G
            texts_N = [said.answer for said, rated in zip(group.completions, rated_G, strict=True) if rated]
            embeddings_ND = self._embed(texts_N) if self._embed else np.zeros((len(texts_N), 0))
            judged = JudgedGroup(
                group.completions, ~np.array(flags), rated_G, poor_G, quality_G[rated_G], embeddings_ND
            )
            scores.append(self._group_score(judged))
        return scores

    def _group_score(self, group: JudgedGroup) -> GroupScore:
        scored = {name: channel(group, self._setup) for name, channel in self._channels.items()}
        channels = {name: scores.rewarded_G for name, scores in scored.items()}
        values = {name: scores.measured_G for name, scores in scored.items() if scores.measured_G is not None}
        metrics = {name: mean_of(row) for name, row in (channels | values).items() if ADDED_CHANNELS[name].metric}
        if self._judge:
            metrics["unjudged"] = float((~group.failed_G & ~group.rated_G).mean())
        if self._embed:
            metrics |= self._set_metrics(group.texts_N, group.embeddings_ND)
        return GroupScore(channels, values, [], metrics)

    def _set_metrics(self, texts: list[str], embeddings_ND: Floats) -> dict[str, float | None]:
        """Vendi and distinct n-grams grow with the number of texts, so every group contributes the same number."""
        size = self._setup.eval.stories_per_set
        if len(texts) < size:
            return dict.fromkeys(("vendi", "distinct_1", "distinct_2"))
        words = [words_of(text) for text in texts[:size]]
        return {
            "vendi": diversity.vendi(embeddings_ND[:size]),
            **{f"distinct_{n}": diversity.distinct(words, n) for n in (1, 2)},
        }
