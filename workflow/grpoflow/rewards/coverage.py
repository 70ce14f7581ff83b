"""The `coverage` channel, after DQO (arXiv 2509.04784)."""

from grpoflow.rewards.diversity import coverage
from grpoflow.rewards.group import ChannelScores, JudgedGroup
from grpoflow.study.setups import Setup


def score(group: JudgedGroup, setup: Setup) -> ChannelScores:
    """Each completion's contribution to the log-determinant of its group's similarities."""
    measured_N = coverage(group.embeddings_ND, setup.reward.coverage_lambda) if len(group.embeddings_ND) > 1 else None
    return group.as_diversity(measured_N, setup.reward.shuffle)
