"""The `quality` channel."""

from grpoflow.rewards.group import ChannelScores, JudgedGroup
from grpoflow.study.setups import Setup


def score(group: JudgedGroup, setup: Setup) -> ChannelScores:
    """The judge's score."""
    return group.with_failures_lowest(group.quality_N)
