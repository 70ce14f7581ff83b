"""The `deviation` channel, as in DDPO (arXiv 2503.17126)."""

from grpoflow.rewards.diversity import deviation
from grpoflow.rewards.group import ChannelScores, JudgedGroup
from grpoflow.study.setups import Setup


def score(group: JudgedGroup, setup: Setup) -> ChannelScores:
    """Each completion's mean cosine distance from the others."""
    measured_N = deviation(group.embeddings_ND) if len(group.embeddings_ND) > 1 else None
    return group.as_diversity(measured_N, setup.reward.shuffle)
