"""The judge's quality, and diversity among the completions that are fit to be judged."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from grpoflow.config.hashing import derive_seed
from grpoflow.config.settings import Arm
from grpoflow.core.records import Floats, Group, GroupScore, mean_of
from grpoflow.judge import Judge
from grpoflow.rewards import diversity
from grpoflow.rewards.advantages import failure_value
from grpoflow.rewards.text import words_of

Mask = NDArray[np.bool_]


class Opinions:
    """Channels: `quality` with a judge, `deviation` and `coverage` with an embedder, and `darling` with both."""

    def __init__(self, arm: Arm, judge: Judge | None, embed: Callable[[Sequence[str]], Floats] | None) -> None:
        self._arm, self._judge, self._embed = arm, judge, embed

    def score(
        self, groups: Sequence[Group], fit: Sequence[Sequence[bool]], own: Sequence[GroupScore], step: int | None
    ) -> list[GroupScore]:
        """`own` is the task's view. With no judge, it is the wrong answers that cannot gain by being different."""
        items = [
            (group.example.prompt, completion.answer)
            for group, flags in zip(groups, fit, strict=True)
            for completion, flag in zip(group.completions, flags, strict=True)
            if flag
        ]
        verdicts = iter(self._judge.rate(items, step) if self._judge else [0.0] * len(items))
        scores = []
        for group, flags, score in zip(groups, fit, own, strict=True):
            quality_G = np.array([next(verdicts) if flag else None for flag in flags], dtype=np.float64)
            wrong_G = score.values.get("correct", np.ones(len(flags))) == 0
            poor_G = quality_G < self._arm.reward.tau if self._judge else wrong_G
            scores.append(self._group(group, ~np.array(flags), poor_G, quality_G))
        return scores

    def _group(self, group: Group, failed_G: Mask, poor_G: Mask, quality_G: Floats) -> GroupScore:
        reward, rated_G = self._arm.reward, ~np.isnan(quality_G)
        rated = [completion.answer for completion, kept in zip(group.completions, rated_G, strict=True) if kept]
        measured: dict[str, Floats] = {"quality": quality_G[rated_G]} if self._judge else {}
        metrics: dict[str, float | None] = {"unjudged": float((~failed_G & ~rated_G).mean())} if self._judge else {}
        if self._embed:
            embeddings_ND, silent_N = self._embed(rated), np.full(len(rated), np.nan)
            several = len(rated) > 1
            measured["deviation"] = diversity.deviation(embeddings_ND) if several else silent_N
            measured["coverage"] = diversity.coverage(embeddings_ND, reward.coverage_lambda) if several else silent_N
            if reward.darling is not None:
                measured["darling"] = measured["quality"] * diversity.rarity(embeddings_ND, reward.same_idea)
            metrics |= self._set_metrics(rated, embeddings_ND)

        channels, values = {}, {}
        for name, measured_N in measured.items():
            passing_N, is_diversity = np.nan_to_num(measured_N), name in ("deviation", "coverage")
            if is_diversity and rated:
                passing_N = np.where(poor_G[rated_G], np.minimum(passing_N, passing_N.mean()), passing_N)
                if reward.shuffle:
                    passing_N = np.random.default_rng(derive_seed("shuffle", rated)).permutation(passing_N)
            channels[name], values[name] = np.full((2, len(failed_G)), np.nan)
            values[name][rated_G], channels[name][rated_G] = measured_N, passing_N
            channels[name][failed_G] = failure_value(passing_N, gap_when_tied=float(not is_diversity))
        metrics |= {name: mean_of(values[name]) for name in ("quality", "deviation") if name in values}
        return GroupScore(channels, values, [], metrics)

    def _set_metrics(self, texts: list[str], embeddings_ND: Floats) -> dict[str, float | None]:
        """Measures that depend on the number of texts, so they are taken on the same number everywhere."""
        size = self._arm.eval.stories_per_set
        if len(texts) < size:
            return dict.fromkeys(("vendi", "distinct_1", "distinct_2"))
        words = [words_of(text) for text in texts[:size]]
        return {
            "vendi": diversity.vendi(embeddings_ND[:size]),
            **{f"distinct_{n}": diversity.distinct(words, n) for n in (1, 2)},
        }
