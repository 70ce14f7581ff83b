"""What the user's advantage is given, and what it may return."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpoflow.algorithms.advantages import padded, summed_rewards
from grpoflow.algorithms.own import OnDemand, OwnFunctions
from grpoflow.config.environments import ENVIRONMENT
from grpoflow.core.episodes import Turn
from grpoflow.core.records import Floats, GroupScore, Mask, RolloutGroup, Trajectory, mean_of
from grpoflow.errors import UserError


def own_advantages(
    own: OwnFunctions,
    rollouts: Sequence[RolloutGroup],
    groups: Sequence[GroupScore],
    weights: Mapping[str, float],
    step: int,
) -> list[Floats | list[Floats]]:
    """For each group, a value for each completion or for each of its tokens, as the user's function returns them.

    The function never sees NaN: a row without a verdict holds the mean of its group's others, and `valid` is false for
    it. Its advantages come back as NaN.
    """
    target, rewards_PG = own.target("advantage"), summed_rewards(groups, weights)
    valid_PG, filled_PG = ~np.isnan(rewards_PG), _filled(rewards_PG)

    def of_rows(value: Callable[[Trajectory], float]) -> Floats:
        return np.nan_to_num(padded(np.array(list(map(value, each.trajectories)), float) for each in rollouts))

    lengths_PG = of_rows(lambda row: row.policy_tokens).astype(np.int64)
    mask_PGT = np.arange(lengths_PG.max()) < lengths_PG[..., None]

    def of_tokens(name: str, dtype: type = np.float64) -> Floats:
        rows = [row for each in rollouts for row in each.trajectories]
        values = [_own_ids(row) if name == "token_ids" else getattr(row, name) for row in rows]
        if None in values:
            raise UserError(f"{target} names `{name}`, which only training has")
        found_PGT: Floats = np.zeros(mask_PGT.shape, dtype)
        found_PGT[mask_PGT] = list(itertools.chain(*values))
        return found_PGT

    given = {
        "rewards": filled_PG.copy(),
        "channels": {name: _filled(padded(group.channels[name] for group in groups)) for name in groups[0].channels},
        "lengths": lengths_PG.copy(),
        "valid": valid_PG.copy(),
        "weights": dict(weights),
        "prompt_ids": [each.group.example.id for each in rollouts],
    }
    on_demand: OnDemand = {
        **own.about([each.group.example for each in rollouts]),
        **{name: functools.partial(of_tokens, name) for name in ("logprobs", "entropy", "certainty")},
        "token_ids": lambda: of_tokens("token_ids", np.int64),
        "mask": mask_PGT.copy,
        "added": lambda: of_rows(lambda row: row.added).astype(bool),
        "texts": lambda: [[said.text for said in each.group.completions] for each in rollouts],
        "turns": lambda: [_turns(*pair, weights) for pair in zip(rollouts, filled_PG, strict=True)],
    }
    found = _checked(target, own.call("advantage", step, given, on_demand), rewards_PG, mask_PGT)
    return [
        [found[place, row, : each.policy_tokens] for row, each in enumerate(group.trajectories)]
        if found.ndim == 3
        else found[place, : len(group.trajectories)]
        for place, group in enumerate(rollouts)
    ]


@dataclass(frozen=True)
class TurnCredit:
    """One of a completion's turns, as the user's advantage sees it. Its tokens are `start:end` of the last axis."""

    start: int
    end: int
    #: What the policy was shown just before it, and what it wrote.
    observation: str
    text: str
    #: Weighted. The last turn also has what was paid for the whole, so that the turns add up to the reward.
    reward: float


def _turns(rollouts: RolloutGroup, rewards_G: Floats, weights: Mapping[str, float]) -> list[list[TurnCredit]]:
    found = []
    for said, row, total in zip(rollouts.group.completions, rollouts.trajectories, rewards_G, strict=False):
        turns = said.episode.turns if said.episode else (Turn(said.text, said.answer, row.policy_tokens, False),)
        shown = [said.asked(rollouts.group.example).prompt, *("\n".join(turn.observations) for turn in turns)]
        unnamed = weights.get(ENVIRONMENT, 0.0)  # without `task.weights`, all of an environment's rewards have this
        paid = [sum(weights.get(name, unnamed) * value for name, value in turn.rewards.items()) for turn in turns]
        paid[-1] += float(total) - sum(paid)
        spans = itertools.pairwise(itertools.accumulate((turn.tokens for turn in turns), initial=0))
        parts = zip(spans, shown, turns, paid, strict=False)
        found.append([TurnCredit(*span, before, turn.text, reward) for span, before, turn, reward in parts])
    return found


def _own_ids(row: Trajectory) -> list[int]:
    return list(itertools.compress(row.token_ids, row.loss_mask))


def _checked(target: str, returned: Any, rewards_PG: Floats, mask_PGT: Mask) -> Floats:
    """What the user's function returned, with NaN for the rows without a verdict."""
    try:
        found = np.array(returned.tolist() if hasattr(returned, "tolist") else returned, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"{target} returned {returned!r:.60}, not an array of numbers") from None
    if found.shape not in (rewards_PG.shape, mask_PGT.shape):
        wanted = f"the shape of rewards, {list(rewards_PG.shape)}, or of mask, {list(mask_PGT.shape)}"
        raise UserError(
            f"{target} returned {'None' if returned is None else f'the shape {list(found.shape)}'}, not {wanted}"
        )
    counts = ~np.isnan(rewards_PG) if found.ndim == 2 else mask_PGT & ~np.isnan(rewards_PG)[..., None]
    if (faulty := np.argwhere(counts & ~(np.abs(found) <= np.finfo(np.float32).max))).size:
        value, rewards_G = found[tuple(faulty[0])], rewards_PG[faulty[0, 0]].round(4).tolist()
        raise UserError(
            f"{target} returned {'NaN' if np.isnan(value) else value} for a group with the rewards {rewards_G}"
        )
    return np.where(counts, found, np.nan)


def _filled(values_PG: Floats) -> Floats:
    return np.where(np.isnan(values_PG), [[mean_of(row) or 0.0] for row in values_PG], values_PG)
