"""A batch as rows of the `rollouts` table, and as the part of a `steps` row that describes it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from grpoflow.config.settings import Arm
from grpoflow.core.records import PASS, Batch, Completion, Floats, mean_of, optional
from grpoflow.rewards.rows import reward_rows
from grpoflow.rewards.statistics import is_tied


def rollout_rows(batch: Batch, arm: Arm) -> list[dict[str, Any]]:
    """A row for each completion that was sampled. Demonstrations and added trajectories get none."""
    if arm.train.is_supervised:
        return []
    return [
        {
            "prompt_id": group.rollouts.group.example.id,
            "sample": index,
            "completion": group.rollouts.group.completions[index].text,
            "tokens": group.rollouts.trajectories[index].policy_tokens,
            "truncated": group.rollouts.trajectories[index].truncated,
            "policy_version": group.rollouts.trajectories[index].version,
            "advantage": optional(group.advantages[index]),
            **({"group_dropped": True} if group.dropped else {}),
            **_episode_columns(group.rollouts.group.completions[index]),
            **row,
        }
        for group in batch.groups
        for index, row in enumerate(reward_rows(group.score, arm.reward_weights)[: group.rollouts.sampled])
    ]


def _episode_columns(said: Completion) -> dict[str, Any]:
    return said.episode.columns if said.episode else {}


def batch_metrics(batch: Batch, rows: list[dict[str, Any]], arm: Arm) -> dict[str, float | None]:
    """Means over every sampled completion, dropped or not. Measured values leave out the rows that have none."""
    if arm.train.is_supervised:
        shown = [row for group in batch.groups for row in group.rollouts.trajectories]
        return {
            "tokens": float(np.mean([row.policy_tokens for row in shown])),
            "truncated": float(np.mean([row.truncated for row in shown])),
        }
    scores, weights = [group.score for group in batch.groups], arm.reward_weights
    gates = Counter(row["gate"] for row in rows)
    tied = {name: [is_tied(score.channels[name]) for score in scores] for name in weights}
    silent = np.all([tied[name] for name, weight in weights.items() if weight], axis=0)
    if arm.teacher or arm.train.own_advantage:  # either can teach a group whose rewards are tied
        values = (np.concatenate(group.token_advantages or [group.advantages]) for group in batch.groups)
        silent &= [not (arm.teacher or np.nan_to_num(each).any()) for each in values]
    logged = dict.fromkeys(name for score in scores for name in score.logged)
    measured = dict.fromkeys(name for score in scores for name in score.values)

    def values_of(name: str) -> Iterator[Floats]:
        """An environment's named reward is 0 in a round of sampling that never earned it."""
        found = ((group.score.values.get(name), group.rollouts.sampled) for group in batch.groups)
        return (np.zeros(sampled) if values is None else values[:sampled] for values, sampled in found)

    by_row = (row for group in batch.groups for row in group.token_advantages or group.advantages[:, None])

    return {
        **{name: mean_of([score.logged.get(name) for score in scores]) for name in logged},
        **{name: mean_of([row[name] for row in rows]) for name in ("reward", "tokens", "truncated", *weights)},
        **{name: mean_of(np.concatenate(list(values_of(name)))) for name in measured},
        **{f"gate_{reason}": gates[reason] / len(rows) for reason in (PASS, *scores[0].reasons, *gates)},
        **{f"tied_{name}": float(np.mean(groups)) for name, groups in tied.items()},
        "tied_groups": float(silent.mean()),
        "advantage_size": mean_of([mean_of(np.abs(row)) for row in by_row]),
        "unjudged": float(np.mean([row["advantage"] is None for row in rows])),
    }
