"""What a reward would teach, from the start model's own completions and from probes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grpoflow.algorithms.advantages import advantages
from grpoflow.config.settings import Arm
from grpoflow.core.interfaces import Task
from grpoflow.core.records import Completion, Example, Floats, Group, GroupScore, mean_of, optional
from grpoflow.core.text import repeated_share
from grpoflow.explain.probes import Turns, probes
from grpoflow.explain.signs import tokens_of
from grpoflow.rewards.statistics import ROUNDING, is_tied, weighted_sum
from grpoflow.study.setups import Setup

#: Plays each script on its example, as if the policy had written it.
Perform = Callable[[Sequence[tuple[Example, Turns]]], list[Completion]]


@dataclass(frozen=True)
class Probe:
    """Its mean `reward`, and the share of groups in which it `wins` over the median real completion."""

    name: str
    reward: float | None
    wins: float
    paid: bool


@dataclass(frozen=True)
class Preview:
    """Of one arm. `signal_share` is that of the groups whose rewards are not all equal."""

    arm: str
    signal_share: float
    truncated: float
    probes: list[Probe]
    median_reward: float | None
    #: Within groups, with the advantage.
    correlations: dict[str, float]
    best: dict[str, Any]
    worst: dict[str, Any]


def preview(name: str, arm: Arm, task: Task, groups: Sequence[Group], perform: Perform) -> Preview:
    """Score real groups, and then each with the probes added."""
    scores = task.score(groups, None)
    merits = [_merit(arm, score) for score in scores]
    rows = [(group.example, said) for group in groups for said in group.completions]
    merit_N, reward_N = np.concatenate(merits), np.concatenate([_reward(arm, score) for score in scores])
    ranked = np.argsort(np.nan_to_num(merit_N), kind="stable")
    best, worst = (
        {"prompt": rows[i][1].asked(rows[i][0]).prompt, "completion": rows[i][1].text, "reward": optional(reward_N[i])}
        for i in (ranked[-1], ranked[0])
    )
    return Preview(
        name,
        float(np.mean([not is_tied(merit_G) for merit_G in merits])),
        float(np.mean([said.truncated for _, said in rows])),
        _probed(arm, task, groups, merits, perform),
        None if np.isnan(reward_N).all() else float(np.nanmedian(reward_N)),
        _correlations(groups, scores, merit_N, arm.reward_weights),
        best,
        worst,
    )


def _reward(arm: Arm, score: GroupScore) -> Floats:
    return weighted_sum(score.channels, arm.reward_weights, score.partial)


def _merit(arm: Arm, score: GroupScore) -> Floats:
    """What orders a group's advantages. GDPO weighs each channel by its spread, and the others go by the reward."""
    if arm.train.estimator == "gdpo":
        return advantages([score], arm)
    reward_G = _reward(arm, score)
    return reward_G - (mean_of(reward_G) or 0.0)


def _turns(said: Completion) -> Turns:
    return [turn.text for turn in said.episode.turns] if said.episode else [said.text]


def _probed(arm: Arm, task: Task, groups: Sequence[Group], merits: Sequence[Floats], perform: Perform) -> list[Probe]:
    """A probe is made from the median completion, so it is paid only if what it changes is paid."""
    typical = [
        _turns(group.completions[np.argsort(np.nan_to_num(merit_G), kind="stable")[(len(merit_G) - 1) // 2]])
        for group, merit_G in zip(groups, merits, strict=True)
    ]
    scripts = [
        probes(group.completions[0].asked(group.example).prompt, own, list(map(_turns, group.completions)), other)
        for group, own, other in zip(groups, typical, [*typical[1:], typical[0]], strict=True)
    ]
    names = list(scripts[0])
    played = {
        name: perform([(group.example, own[name]) for group, own in zip(groups, scripts, strict=True)])
        for name in names
    }
    found = []
    # Diversity depends on a group's other completions, so there each probe joins the real ones alone.
    for batch in [[name] for name in names] if Setup.of(arm).uses_embedder else [names]:
        joined = [
            replace(group, completions=[*group.completions, *(played[name][place] for name in batch)])
            for place, group in enumerate(groups)
        ]
        scores, size = task.score(joined, None), len(groups[0].completions)
        merit_PG, reward_PG = (np.stack([measure(arm, score) for score in scores]) for measure in (_merit, _reward))
        median_P = np.median(np.nan_to_num(merit_PG[:, :size]), axis=1)
        for column, name in enumerate(batch, size):
            wins = float(np.mean(merit_PG[:, column] > median_P + ROUNDING))
            found.append(Probe(name, mean_of(reward_PG[:, column]), wins, wins > 0.5))
    return found


def _correlations(
    groups: Sequence[Group], scores: Sequence[GroupScore], merit_N: Floats, weights: Mapping[str, float]
) -> dict[str, float]:
    """The strongest comes first. What never varies within a group has none."""

    def of_each(measure: Callable[[Example, Completion], float]) -> list[Floats]:
        return [np.array([measure(group.example, said) for said in group.completions], dtype=float) for group in groups]

    def from_prompt(example: Example, said: Completion) -> float:
        words = set(tokens_of(said.answer))
        return len(words & set(tokens_of(said.asked(example).prompt))) / max(1, len(words))

    features = {
        "tokens": of_each(lambda _, said: len(said.token_ids)),
        "truncated": of_each(lambda _, said: said.truncated),
        "repeated words": of_each(lambda _, said: repeated_share(tokens_of(said.answer), 1)),
        "words from the prompt": of_each(from_prompt),
    }
    paid = [name for name, weight in weights.items() if weight]
    features |= {name: [score.channels[name] for score in scores] for name in paid if len(paid) > 1}
    found = {}
    for name, values in features.items():
        centred_N = np.concatenate([own_G - (mean_of(own_G) or 0.0) for own_G in values])
        known_N = ~np.isnan(centred_N + merit_N)
        if not (is_tied(centred_N[known_N]) or is_tied(merit_N[known_N])):
            found[name] = float(np.corrcoef(centred_N[known_N], merit_N[known_N])[0, 1])
    return dict(sorted(found.items(), key=lambda item: -abs(item[1])))
