"""The score stage: each checkpoint's samples, scored by its task's scorers and `eval.metrics`, and their KL."""

import functools
import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from grpoflow.cohort import Cohort, Member
from grpoflow.config.evaluation import SUITE
from grpoflow.config.user_rewards import channel_of
from grpoflow.core.records import Floats, Group, mean_of, optional
from grpoflow.errors import UserError
from grpoflow.evaluate.sample import read_groups
from grpoflow.judge import Caller
from grpoflow.judge.interface import Remembering
from grpoflow.planning.shared import Shared
from grpoflow.rewards.functions import RewardFunction
from grpoflow.scoring import build_task, judge_of
from grpoflow.store.artifact import Artifact, State
from grpoflow.store.formats import describe_damage
from grpoflow.store.layout import Store
from grpoflow.store.seals import Check
from grpoflow.study.setups import Setup
from grpoflow.system.locks import lease
from grpoflow.system.workspace import seed_global_generators

log = logging.getLogger(__name__)

#: Gives the stored record of each group's scores, from a split's name, its groups and the step that wrote them.
Scorer = Callable[[str, Sequence[Group], int], list[dict[str, Any]]]
#: By split and settings. Two scorers that differ only in their embedder share a judge, and its verdicts.
Judges = dict[tuple[str, str], Remembering]


def score(cohort: Cohort, only: Collection[tuple[str, int]] | None = None) -> None:
    """Score each run's samples, or `only` those of some splits and steps, unless another run or job has."""
    for member in cohort.unfinished():
        with member.working():
            member.watch()
            _score_run(member, cohort.shared, only)
            member.end()


def _score_run(member: Member, shared: Shared, only: Collection[tuple[str, int]] | None) -> None:
    arm = member.arm
    judges: Judges = {}
    scorer_of = functools.cache(lambda split, name: _scorer(member, shared, judges, split, name))
    for (split, step), samples in arm.samples(member.seed).items():
        for judge in judges.values():
            judge.forget()
        for name, scores in arm.scores(samples, split).items() if only is None or (split, step) in only else ():
            with lease(scores.folder):
                if is_scored(samples, scores):
                    continue
                if scores.state(Check.CHANGED) is State.DAMAGED:
                    log.warning("warning: %s, and is scored again", describe_damage(scores.path))
                groups = read_groups(samples)
                scorer = scorer_of(split if split.startswith(SUITE) and name != "kl" else "test", name)
                seed_global_generators(samples.spec.key)
                started, scored = time.perf_counter(), scorer(split, groups, step)
                seconds = time.perf_counter() - started
                member.vouch_for(scores, arm.store.study.models(arm.name))
                scores.write({"samples": samples.stored.digest(), "seconds": seconds, "groups": scored})
                log.info("%s: scored step %d on %s", member.label, step, split)


def _scorer(member: Member, shared: Shared, judges: Judges, split: str, name: str) -> Scorer:
    """What makes the scores of this name, for a suite or for the arm's own task."""
    arm, setup = member.arm, member.arm.source(split)[0]
    if name == "kl":
        from grpoflow.evaluate.forgetting import Forgetting

        forgetting = Forgetting(arm, member.seed, shared)
        return lambda split, groups, step: _of_rows(
            "kl", forgetting.measure(arm.source(split)[0], groups, step), groups
        )
    if name in setup.eval.metrics:
        return functools.partial(_own_metric, arm.store, setup, name)
    scorer, caller = setup.scorers[name], Caller("eval", arm.name, member.seed)
    key = (split, scorer.judge.model_dump_json())
    if key not in judges and (judge := judge_of(arm.store, scorer, caller, shared)):
        judges[key] = Remembering(judge)
    task = build_task(arm.store, scorer, judges.get(key), caller, shared)
    return lambda _, groups, step: [
        {
            "gates": result.gates,
            "responses": result.responses,
            "values": {name: list(map(optional, row)) for name, row in (result.channels | result.values).items()},
            "metrics": result.metrics,
        }
        for result in task.score(groups, step)
    ]


def _own_metric(
    store: Store, setup: Setup, target: str, split: str, groups: Sequence[Group], step: int
) -> list[dict[str, Any]]:
    """The samples' own examples may lack the data's other columns, so those are looked up in rows that have them."""
    if not setup.is_suite:
        whole = {each.id: each for each in store.data(setup.for_metrics).examples(split)}
        if lost := [group.example.prompt for group in groups if group.example.id not in whole]:
            raise UserError(f"{setup.task.data_name}: today's reader has no {split} prompt {lost[0]!r:.60}")
        groups = [replace(group, example=whole[group.example.id]) for group in groups]
    function = RewardFunction(target, store.study.code, setup.for_metrics, None)
    rows = [(said.asked(group.example), said) for group in groups for said in group.completions]
    return _of_rows(channel_of(target), function(rows, step, lambda *_: None), groups)


def _of_rows(name: str, values: Floats, groups: Sequence[Group]) -> list[dict[str, Any]]:
    parts = np.split(values, np.cumsum([len(group.completions) for group in groups])[:-1])
    return [{"values": {name: list(map(optional, part))}, "metrics": {name: mean_of(part)}} for part in parts]


def is_scored(samples: Artifact, scores: Artifact) -> bool:
    """Whether the scores are whole, and are not those of earlier samples that have been drawn again."""
    drawn = samples.stored.digest()
    return scores.state(Check.CHANGED) is State.WHOLE and drawn in (None, scores.read().get("samples", drawn))
