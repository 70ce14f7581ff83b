"""The `darling` channel, after Darling (arXiv 2509.02534)."""

from grpoflow.rewards.diversity import rarity
from grpoflow.rewards.group import ChannelScores, JudgedGroup
from grpoflow.study.setups import Setup


def score(group: JudgedGroup, setup: Setup) -> ChannelScores:
    """Quality times the share of the group that has another idea."""
    return group.with_failures_lowest(group.quality_N * rarity(group.embeddings_ND, setup.reward.same_idea))
