"""The score stage: each of an arm's opinions of each checkpoint's samples."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path

from grpoflow.core.files import lease, read_record, write_record
from grpoflow.core.interfaces import Task
from grpoflow.core.records import Completion, Example, Group, optional
from grpoflow.core.store import ArmStore
from grpoflow.judge import Caller, build_judge
from grpoflow.tasks import build_task

log = logging.getLogger(__name__)


def score(arm: ArmStore, seed: int, files: Mapping[int, Path]) -> None:
    """Score each step's file of samples, unless another job has."""

    @functools.cache
    def task(prefix: str) -> Task:
        opinion = arm.config.opinions[prefix]
        return build_task(arm.store, opinion, build_judge(arm.store, opinion.judge, Caller("eval", arm.name, seed)))

    for step, samples in files.items():
        for prefix, path in arm.scores(samples).items():
            with lease(path):
                if path.exists():
                    continue
                groups = [
                    Group(
                        Example(group["prompt_id"], group["prompt"]),
                        [Completion(row["text"], row["truncated"]) for row in group["completions"]],
                    )
                    for group in read_record(samples)["groups"]
                ]
                scored = [
                    {
                        "gates": result.gates,
                        "values": {name: list(map(optional, values)) for name, values in result.values.items()},
                        "metrics": result.metrics,
                    }
                    for result in task(prefix).score(groups, step)
                ]
                write_record(path, {"groups": scored})
                log.info("%s seed %d: scored step %d", arm.name, seed, step)
