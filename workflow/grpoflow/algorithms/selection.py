"""From scored groups to a batch: which groups are kept, their advantages, and which prompts are solved."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from grpoflow.algorithms.additions import extended, scored_rows
from grpoflow.algorithms.advantages import advantages
from grpoflow.algorithms.own import OwnFunctions
from grpoflow.algorithms.own_advantage import own_advantages
from grpoflow.config.rewards import ADDED_CHANNELS
from grpoflow.core.records import Batch, Example, Floats, GroupScore, RolloutGroup, ScoredGroup, mean_of
from grpoflow.errors import UserError
from grpoflow.rewards.statistics import is_tied, weighted_sum
from grpoflow.study.setups import Setup
from grpoflow.system.hashing import derive_seed
from grpoflow.system.workspace import seed_global_generators

if TYPE_CHECKING:
    from grpoflow.models.renderer import Renderer

_COIN = "placebo"


class Algorithm:
    """An arm's method, up to its loss. `renderer` is needed only to add trajectories."""

    def __init__(self, own: OwnFunctions, renderer: "Renderer | None" = None) -> None:
        self.arm, self.seed, self._own, self._renderer = own.arm, own.seed, own, renderer

    def choose(self, examples: Sequence[Example], count: int, batch: Batch) -> list[str]:
        """The ids of so many of these prompts, by the user's curriculum."""
        own, ids = self._own, [example.id for example in examples]
        history = defaultdict(list, {key: list(own.memory.history.get(key, ())) for key in ids})
        seed_global_generators("curriculum", self.seed, batch.step, batch.rounds)
        given = {"prompt_ids": list(ids), "count": count, "history": history}
        returned = own.call("curriculum", batch.step, given, own.about(examples), batch.rounds)
        chosen = list(map(str, returned)) if isinstance(returned, list | tuple | np.ndarray) else []
        if not len(chosen) == len(set(chosen).intersection(ids)) == count:
            raise UserError(
                f"{own.target('curriculum')} returned {returned!r:.80}, not {count} different of prompt_ids"
            )
        return chosen

    def extend(self, batch: Batch, groups: Sequence[RolloutGroup]) -> list[RolloutGroup]:
        """The groups with what `train.add_trajectories` adds to them."""
        if not self.arm.train.add_trajectories:
            return list(groups)
        assert self._renderer
        return extended(self._own, self._renderer, batch, groups)

    def select(self, batch: Batch, groups: Sequence[RolloutGroup], scores: Sequence[GroupScore]) -> Batch:
        """`batch` with these groups added. Only a full one gets advantages, as some are normalised over the batch."""
        train, memory, added = self.arm.train, self._own.memory, []
        for rollouts, score in zip(groups, scores, strict=True):
            signal, sampled = self.signal(score, rollouts.group.example.id, batch.step), rollouts.sampled
            solved = train.retire_at is not None and self._pass_rate(signal, sampled) >= train.retire_at
            rewards_G = weighted_sum(signal.channels, self._weights, signal.partial)
            dropped = train.drop_tied and self._is_tied(signal)
            added.append(ScoredGroup(rollouts, score, np.where(np.isnan(rewards_G), np.nan, 0.0), dropped, solved))
            if train.curriculum and (known := [each for each in rewards_G[:sampled].tolist() if not math.isnan(each)]):
                memory.history.setdefault(rollouts.group.example.id, []).append(known)
            if train.add_trajectories:
                memory.scored += scored_rows(rollouts, rewards_G)
        batch = Batch(batch.step, (*batch.groups, *added), batch.rounds + 1)
        if not (batch.kept and batch.is_full(train)):
            return batch
        found = iter(self.with_advantages(batch.kept, batch.step))
        return replace(batch, groups=tuple(group if group.dropped else next(found) for group in batch.groups))

    def with_advantages(self, groups: Sequence[ScoredGroup], step: int) -> list[ScoredGroup]:
        """The groups of one batch with their advantages, by the user's function or the named estimator."""
        rollouts = [group.rollouts for group in groups]
        signals = [self.signal(group.score, group.rollouts.group.example.id, step) for group in groups]
        found: Sequence[Floats | list[Floats]]
        if self.arm.train.own_advantage:
            found = own_advantages(self._own, rollouts, signals, self._weights, step)
        else:
            ends = np.cumsum([len(signal.gates) for signal in signals])
            found = np.split(advantages(signals, self.arm, self._weights), ends[:-1])
        return [
            replace(group, advantages=np.array([mean_of(row) for row in values], float), token_advantages=values)
            if isinstance(values, list)
            else replace(group, advantages=values)
            for group, values in zip(groups, found, strict=True)
        ]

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

    def _pass_rate(self, signal: GroupScore, sampled: int) -> float:
        """The share that the verifier accepts. Without one, an answer is right if its main reward is exactly 1."""
        weights = self._task_weights
        rewards_G = signal.values.get("correct", signal.channels[max(weights, key=weights.__getitem__)])[:sampled]
        return 0.0 if (rewards_G > 1).any() else float((rewards_G == 1).mean())


class Imitation:
    """The algorithm of supervised fine-tuning, in which every demonstration counts alike."""

    def extend(self, batch: Batch, groups: Sequence[RolloutGroup]) -> list[RolloutGroup]:
        """It adds nothing."""
        return list(groups)

    def select(self, batch: Batch, groups: Sequence[RolloutGroup], scores: Sequence[GroupScore]) -> Batch:
        """A batch of these groups, with advantages of 1."""
        pairs = zip(groups, scores, strict=True)
        return Batch(batch.step, tuple(ScoredGroup(group, score, np.ones(1)) for group, score in pairs), 1)
