"""What is rewarded and measured: one file per kind of task."""

from grpoflow.config.settings import Arm
from grpoflow.core.interfaces import Task
from grpoflow.core.store import Store
from grpoflow.judge import Judge
from grpoflow.models.fetch import locate
from grpoflow.tasks.story import StoryTask


def build_task(store: Store, arm: Arm, judge: Judge) -> Task:
    """The task of `arm`, or of one of its `opinions`, with its models loaded."""
    from grpoflow.models.embedder import load_embedder

    return StoryTask(arm, judge, load_embedder(locate(store, arm.embedder).folder).embed)
