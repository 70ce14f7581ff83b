"""Calls the user's advantage and loss on a made-up batch, so that a mistake is found before a model loads."""

import logging
from collections.abc import Mapping

import numpy as np

from grpoflow.algorithms.advantages import own_advantages
from grpoflow.config.settings import Arm
from grpoflow.core.records import PASS, GroupScore
from grpoflow.errors import UserError
from grpoflow.study.setups import Setup

log = logging.getLogger(__name__)


def try_own_functions(arm: Arm, code: Mapping[str, str]) -> None:
    """Raise `UserError` if either function fails. Torch is imported only for a loss."""
    for key, target, trial in (
        ("train.advantage", arm.train.own_advantage, _try_advantage),
        ("train.loss_type", arm.train.own_loss, _try_loss),
    ):
        try:
            if target and not trial(target, arm, code):
                log.warning("warning: %s: %s gives a gradient of zero on a made-up batch", key, target)
        except UserError as error:
            raise UserError(f"{key}, on a made-up batch: {error}") from error


def _try_advantage(target: str, arm: Arm, code: Mapping[str, str]) -> bool:
    """Groups with one right answer, one wrong one, and, unless the arm drops tied groups, none right and all right."""
    size, prompts = arm.train.group_size, arm.train.prompts_per_step
    counts = [1, size - 1, *([] if arm.train.drop_tied else [0, size])]
    names, random = dict.fromkeys([*arm.reward_weights, *Setup.of(arm).added_channels]), np.random.default_rng(0)
    moves = False
    for first in range(0, len(counts), prompts):
        rewards = [(np.arange(size) < counts[(first + row) % len(counts)]).astype(np.float64) for row in range(prompts)]
        groups = [GroupScore(dict.fromkeys(names, row), {}, [PASS] * size, {}) for row in rewards]
        lengths = random.integers(1, Setup.of(arm).policy_tokens + 1, (prompts, size)).tolist()
        moves |= bool(own_advantages(target, code, groups, arm.reward_weights, lengths, 1).any())
    return moves


def _try_loss(target: str, arm: Arm, code: Mapping[str, str]) -> bool:
    """Rows of several lengths, with advantages of both signs and 0, at a ratio of 1 and away from it."""
    import torch

    from grpoflow.algorithms.losses import own_loss

    random = torch.Generator().manual_seed(0)
    mask = (torch.arange(7) < torch.tensor([[7], [1], [4], [2], [6]])).float()
    moves = False
    for drift in (0.0, 0.3):
        old_logprobs = -(0.5 + 3 * torch.rand(mask.shape, generator=random)) * mask
        logprobs = (old_logprobs + drift * (2 * torch.rand(mask.shape, generator=random) - 1) * mask).requires_grad_()
        entropy = torch.rand(mask.shape, generator=random).requires_grad_()
        keywords = {
            "logprobs": logprobs,
            "old_logprobs": old_logprobs,
            "advantages": torch.tensor([[1.5], [-0.5], [0.0], [-1.5], [0.5]]),
            "mask": mask,
            "entropy": entropy * mask,
            "sampler_logprobs": old_logprobs.clone(),
            "reference_logprobs": old_logprobs.clone() if arm.train.beta else None,
            "step": 1,
        }
        loss = own_loss(target, code, keywords)
        if not loss.isfinite().all():
            raise UserError(
                f"{target} returned {'NaN' if loss.isnan().any() else 'an infinite loss'} for a token in the mask"
            )
        (gradient,) = torch.autograd.grad(loss.sum(), logprobs, allow_unused=True)
        if gradient is None:
            raise UserError(f"{target} returned a loss that is detached from logprobs")
        if not gradient[mask.bool()].isfinite().all():
            raise UserError(f"{target} has a gradient that is NaN or infinite")
        moves |= bool(gradient[mask.bool()].any())
    return moves
