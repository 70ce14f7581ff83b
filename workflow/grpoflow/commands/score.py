"""`grpoflow score`."""

import json
from pathlib import Path

from grpoflow.core.records import Completion, Group, optional
from grpoflow.core.store import Store
from grpoflow.data.splits import example_of
from grpoflow.data.tables import read_rows
from grpoflow.errors import UserError
from grpoflow.judge import Caller, build_judge
from grpoflow.rewards.advantages import gdpo
from grpoflow.rewards.rows import reward_rows
from grpoflow.tasks import build_task


def score_file(store: Store, name: str, file: Path) -> None:
    """Score a file as training would score one batch, and print the rows in the file's order."""
    arm = store.study.arms[name]
    groups: dict[str, Group] = {}
    places = []
    for row in read_rows(file, ["prompt", "completion"], ["truncated"], arm.task.columns):
        example = example_of(row.text("prompt"))
        if not example.prompt:
            raise UserError(f"{row.place}: the prompt is empty")
        group = groups.setdefault(example.id, Group(example, []))
        places.append((example.id, len(group.completions)))
        group.completions.append(Completion(row.text("completion"), row.flag("truncated")))

    task = build_task(store, arm, build_judge(store, arm.judge, Caller("score")))
    scores = task.score(list(groups.values()), None)
    advantages = iter(gdpo([score.channels for score in scores], arm.reward.weights, arm.reward.least_std))
    rows = {
        (key, index): {"id": key, **row, "advantage": optional(next(advantages))}
        for key, score in zip(groups, scores, strict=True)
        for index, row in enumerate(reward_rows(score, arm.reward.weights))
    }
    for place in places:
        print(json.dumps(rows[place]))
