"""`grpoflow score`."""

import json
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np

from grpoflow.algorithms.own import OwnFunctions
from grpoflow.algorithms.selection import Algorithm
from grpoflow.config.tasks import TaskConfig
from grpoflow.core.records import Completion, Example, Group, RolloutGroup, ScoredGroup, Trajectory, optional
from grpoflow.data.entries import read, warnings_of
from grpoflow.data.layouts import known_columns
from grpoflow.data.tables import read_rows
from grpoflow.errors import UserError
from grpoflow.judge import Caller
from grpoflow.models.fetch import locate
from grpoflow.pipeline.screening import training_examples
from grpoflow.planning.shared import Shared
from grpoflow.rewards.rows import reward_rows
from grpoflow.scoring import build_task, judge_of
from grpoflow.store.layout import Store
from grpoflow.tasks import reader_of, task_class
from grpoflow.tasks.checked import CheckedTask, build_checker


def score_file(store: Store, name: str, file: Path) -> None:
    """Score a file as training would score one batch, and print the rows in the file's order."""
    arm, setup, caller = store.study.arms[name], store.arm(name).setup, Caller("score")
    if arm.task.environment:
        raise UserError(f"{store.study.source}: {name} is scored by its environment as it plays, and not from a file")
    groups: dict[Example, Group] = {}
    first_places: dict[Example, str] = {}
    places, said, tokenize = [], set[str](), _tokenizer(store, name)
    for row in read_rows(file, [*known_columns(arm.task), "completion"], arm.task.columns, strict=False):
        example, _ = read(row, reader_of(arm.task, setup.keeps_columns))
        if not example.prompt:
            raise UserError(f"{row.place}: the prompt is empty")
        key, text = Example(example.id, "", reference=example.reference), row.verbatim("completion")
        if first_places.setdefault(key, row.place) == row.place:
            for line in warnings_of(row, said):
                print(line, file=sys.stderr)
        group = groups.setdefault(key, Group(example, []))
        places.append((key, len(group.completions)))
        group.completions.append(Completion(text, row.flag("truncated"), tokenize(text)))

    refused = _refused(arm.task, first_places)
    groups = {key: group for key, group in groups.items() if key not in refused}
    with Shared() as shared:
        judge = judge_of(store, setup, caller, shared)
        task = build_task(store, setup, judge, caller, shared, arm.train.steps, training_examples)
        scores = task.score(list(groups.values()), None)
    batch = [
        ScoredGroup(_rollouts(group), score, np.zeros(0)) for group, score in zip(groups.values(), scores, strict=True)
    ]
    algorithm = Algorithm(OwnFunctions(arm, store.study.seeds[0], store.study.code))
    remaining = (advantage for group in algorithm.with_advantages(batch, 1) for advantage in group.advantages)
    rows = {
        (key, index): {"id": key.id, **row, "advantage": optional(next(remaining))}
        for key, score in zip(groups, scores, strict=True)
        for index, row in enumerate(reward_rows(score, arm.reward_weights))
    }
    unscored = {"gate": "refused", "correct": False, **dict.fromkeys((*arm.reward_weights, "reward", "advantage"))}
    for key, index in places:
        cells = {"id": key.id, **unscored} if key in refused else rows[key, index]
        print(
            json.dumps(
                cells | {"correct": bool(cells["correct"])} if {"correct", "correctness"} <= cells.keys() else cells
            )
        )


def _rollouts(group: Group) -> RolloutGroup:
    """The completions as trajectories, though nothing has sampled them."""
    rows = [Trajectory(said.token_ids, (True,) * len(said.token_ids), None, 0) for said in group.completions]
    return RolloutGroup(group, rows)


def _refused(task: TaskConfig, places: dict[Example, str]) -> set[Example]:
    """The examples that preparing would drop for their gold answer or tests. Each is named, as is any doubt."""
    if not issubclass(task_class(task), CheckedTask):
        return set()
    with closing(build_checker(task)) as checker:
        findings = dict(zip(places, checker.examine([json.loads(key.reference) for key in places]), strict=True))
    for key, finding in findings.items():
        if remark := f"refused: {finding.flaw}" if finding.flaw else finding.doubt:
            print(f"{places[key]}: {remark}", file=sys.stderr)
    return {key for key, finding in findings.items() if finding.flaw}


def _tokenizer(store: Store, name: str) -> Callable[[str], tuple[int, ...]]:
    """The model is fetched only for a reward or an advantage that may read tokens."""
    arm = store.study.arms[name]
    if not (arm.task.reward_functions or arm.train.own_advantage or arm.reward.overlong is not None):
        return lambda _: ()
    from grpoflow.models.renderer import Renderer

    tokenizer = Renderer(locate(store, arm.model), arm.task, arm.train.trust_remote_code).tokenizer
    return lambda text: tuple(tokenizer.encode(text, add_special_tokens=False))
