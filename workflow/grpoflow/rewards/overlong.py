"""The `overlong` channel: the soft length penalty of DAPO (arXiv 2503.14476)."""

import numpy as np

from grpoflow.rewards.group import ChannelScores, JudgedGroup
from grpoflow.study.setups import Setup


def score(group: JudgedGroup, setup: Setup) -> ChannelScores:
    """0 for a short completion, then falling in a straight line to -1 at the token limit."""
    limit, tokens_G = setup.policy_tokens, np.array([len(said.token_ids) for said in group.completions])
    return ChannelScores(np.clip((limit - tokens_G) / (setup.reward.overlong_share * limit), 0, 1) - 1)
