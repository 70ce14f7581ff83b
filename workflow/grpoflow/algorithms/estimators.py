"""The named advantage estimators. Each takes rewards as [prompts, group], where NaN marks a row with no verdict."""

import math
from collections.abc import Callable

import numpy as np

from grpoflow.core.records import Floats
from grpoflow.rewards.statistics import EPSILON, centred, std, z_score


def _by_group(function: Callable[[Floats], Floats], rewards_PG: Floats) -> Floats:
    return np.stack([function(rewards_G) for rewards_G in rewards_PG])


def grpo(rewards_PG: Floats) -> Floats:
    """(r - group mean) / group sd."""
    return _by_group(z_score, rewards_PG)


def dr_grpo(rewards_PG: Floats) -> Floats:
    """r - group mean."""
    return _by_group(centred, rewards_PG)


def rloo(rewards_PG: Floats) -> Floats:
    """r - the mean of the group's other rewards, which is n / (n - 1) times r - group mean."""
    count_P1 = (~np.isnan(rewards_PG)).sum(axis=1, keepdims=True)
    advantages_PG: Floats = dr_grpo(rewards_PG) * count_P1 / np.maximum(count_P1 - 1, 1)
    return advantages_PG


def reinforce_pp(rewards_PG: Floats) -> Floats:
    """r - group mean, z-scored over the batch."""
    return z_score(dr_grpo(rewards_PG))


def lite_ppo(rewards_PG: Floats) -> Floats:
    """(r - group mean) / batch sd of r."""
    return dr_grpo(rewards_PG) / (std(rewards_PG) + EPSILON)


def maxrl(rewards_PG: Floats) -> Floats:
    """(r - group mean) / group mean, and 0 for a group whose rewards are all 0."""
    return _by_group(
        lambda rewards_G: centred(rewards_G) / (np.nanmean(rewards_G) if std(rewards_G) else 1), rewards_PG
    )


def raft(rewards_PG: Floats) -> Floats:
    """1 for a right answer and 0 for a wrong one, which is the reward itself."""
    return rewards_PG.copy()


def none(rewards_PG: Floats) -> Floats:
    """0, for an arm that learns from its teacher alone."""
    return rewards_PG * 0


def pass_at_k(rewards_PG: Floats, k: int) -> Floats:
    """The mean, over the subsets of k answers that hold an answer, of the subset's standardised best reward."""

    def group(rewards_G: Floats) -> Floats:
        right, wrong = int((rewards_G == 1).sum()), int((rewards_G == 0).sum())
        if not right or wrong < k:  # every subset has the same best reward
            return rewards_G * 0
        fails = math.comb(wrong, k) / math.comb(right + wrong, k)
        fails_given_wrong = math.comb(wrong - 1, k - 1) / math.comb(right + wrong - 1, k - 1)
        return (fails - (1 - rewards_G) * fails_given_wrong) / math.sqrt(fails * (1 - fails))

    return _by_group(group, rewards_PG)


#: By their names in `train.advantage`. GDPO is not among them, since it needs the channels and not their sum.
ESTIMATORS: dict[str, Callable[..., Floats]] = {
    each.__name__: each for each in (grpo, dr_grpo, rloo, reinforce_pp, lite_ppo, maxrl, raft, none, pass_at_k)
}
