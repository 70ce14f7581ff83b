"""From scored groups to a batch: which groups are kept, their advantages, and which prompts are solved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from grpoflow.algorithms.advantages import advantages, own_advantages
from grpoflow.config.rewards import ADDED_CHANNELS
from grpoflow.config.settings import Arm
from grpoflow.core.records import Batch, Floats, GroupScore, RolloutGroup, ScoredGroup
from grpoflow.rewards.statistics import is_tied, weighted_sum
from grpoflow.study.setups import Setup
from grpoflow.system.hashing import derive_seed

_COIN = "placebo"


@dataclass(frozen=True)
class Algorithm:
    """An arm's method, up to its loss. `code` has the source of the user's files."""

    arm: Arm
    seed: int
    code: Mapping[str, str]

    def select(self, batch: Batch, groups: Sequence[RolloutGroup], scores: Sequence[GroupScore]) -> Batch:
        """`batch` with these groups added. Advantages are estimated anew, as some are normalised over the batch."""
        train, added = self.arm.train, []
        for rollouts, score in zip(groups, scores, strict=True):
            signal = self.signal(score, rollouts.group.example.id, batch.step)
            solved = train.retire_at is not None and self._pass_rate(signal) >= train.retire_at
            unjudged_G = np.isnan(weighted_sum(signal.channels, self._weights, signal.partial))
            added.append(
                ScoredGroup(
                    rollouts,
                    score,
                    np.where(unjudged_G, np.nan, 0.0),
                    train.drop_tied and self._is_tied(signal),
                    solved,
                )
            )
        batch = Batch(batch.step, (*batch.groups, *added), batch.rounds + 1)
        if not batch.kept:
            return batch
        signals = [self.signal(group.score, group.rollouts.group.example.id, batch.step) for group in batch.kept]
        lengths = [[row.policy_tokens for row in group.rollouts.trajectories] for group in batch.kept]
        found = iter(self.advantages(signals, lengths, batch.step).reshape(len(signals), -1))
        return replace(
            batch,
            groups=tuple(group if group.dropped else replace(group, advantages=next(found)) for group in batch.groups),
        )

    def advantages(self, signals: Sequence[GroupScore], lengths: Sequence[Sequence[int]], step: int) -> Floats:
        """One for each completion, by the user's function or the named estimator."""
        if target := self.arm.train.own_advantage:
            return own_advantages(target, self.code, signals, self._weights, lengths, step)
        return advantages(signals, self.arm, self._weights)

    def signal(self, score: GroupScore, prompt_id: str, step: int) -> GroupScore:
        """What the arm learns from: a group's scores, or under `train.placebo` a coin for each completion."""
        if not self.arm.train.placebo:
            return score
        coins = np.random.default_rng(derive_seed(_COIN, self.seed, step, prompt_id)).integers(2, size=len(score.gates))
        return GroupScore({_COIN: coins.astype(np.float64)}, {}, score.gates, {})

    @property
    def _weights(self) -> dict[str, float]:
        return {_COIN: 1.0} if self.arm.train.placebo else self.arm.reward_weights

    @property
    def _task_weights(self) -> dict[str, float]:
        """The weights without those that only shape the reward, unless there are no others."""
        shaping = {name for name in Setup.of(self.arm).added_channels if ADDED_CHANNELS[name].shaping}
        weights = {name: weight for name, weight in self._weights.items() if weight}
        return {name: weight for name, weight in weights.items() if name not in shaping} or weights

    def _is_tied(self, signal: GroupScore) -> bool:
        return is_tied(weighted_sum(signal.channels, self._task_weights, signal.partial))

    def _pass_rate(self, signal: GroupScore) -> float:
        """The share that the verifier accepts. Without one, an answer is right if its main reward is exactly 1."""
        weights = self._task_weights
        rewards_G = signal.values.get("correct", signal.channels[max(weights, key=weights.__getitem__)])
        return 0.0 if (rewards_G > 1).any() else float((rewards_G == 1).mean())


class Imitation:
    """The algorithm of supervised fine-tuning, in which every demonstration counts alike."""

    def select(self, batch: Batch, groups: Sequence[RolloutGroup], scores: Sequence[GroupScore]) -> Batch:
        """A batch of these groups, with advantages of 1."""
        pairs = zip(groups, scores, strict=True)
        return Batch(batch.step, tuple(ScoredGroup(group, score, np.ones(1)) for group, score in pairs), 1)
