"""Calls the user's functions on made-up batches, so that a mistake is found before a model loads."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from grpoflow.algorithms.additions import ask_for_additions
from grpoflow.algorithms.own import OwnFunctions
from grpoflow.algorithms.selection import Algorithm
from grpoflow.config.settings import Arm
from grpoflow.core.records import PASS, Batch, Completion, Example, Group, GroupScore, RolloutGroup, Trajectory
from grpoflow.errors import UserError
from grpoflow.study.setups import Setup

log = logging.getLogger(__name__)

_LONGEST, _STEPS = 64, 6


def try_own_functions(arm: Arm, code: Mapping[str, str], rows: Sequence[Example] = ()) -> None:
    """Raise `UserError` if one fails. One that names `columns` is tried only on `rows` of the real data."""
    own, moves = OwnFunctions(arm, 0, code), dict[str, bool]()
    examples = [Example(f"{index:016x}", f"prompt {index}") for index in range(2 * arm.train.prompts_per_step)]
    if any("columns" in own.names(key) for key in arm.train.functions):
        examples = list(rows)
    if not arm.train.functions or len(examples) < arm.train.prompts_per_step:
        return
    algorithm, random, key = Algorithm(own), np.random.default_rng(0), ""
    try:
        for step in range(1, _STEPS + 1):  # the functions share their state, so they are called in training's order
            chosen, batch = examples[: arm.train.prompts_per_step], Batch(step, rounds=arm.train.max_refills)
            if (key := "curriculum") in arm.train.functions:
                ids = algorithm.choose(examples, len(chosen), batch)
                chosen = [example for example in examples if example.id in ids]
            if (key := "add_trajectories") in arm.train.functions:
                ask_for_additions(own, chosen, batch)
            key, groups = "advantage", [_group(example, arm, random) for example in chosen]
            scores = [_score(arm, step * len(chosen) + row) for row in range(len(chosen))]
            found = [
                each.token_advantages or [each.advantages] for each in algorithm.select(batch, groups, scores).kept
            ]
            moves[key] = moves.get(key, False) or any(row.any() for rows in found for row in rows)
            if (key := "loss_type") in arm.train.functions:
                moves[key] = _try_loss(own)
            key = next(iter(arm.train.functions))
            own.end_step()
    except UserError as error:
        raise UserError(f"train.{key}, on a made-up batch: {error}") from error
    for key in (key for key in arm.train.functions if not moves.get(key, True)):
        log.warning("warning: train.%s: %s gives a gradient of zero on a made-up batch", key, own.target(key))


def _group(example: Example, arm: Arm, random: np.random.Generator) -> RolloutGroup:
    said, rows = [], []
    for length in random.integers(1, min(_LONGEST, Setup.of(arm).policy_tokens) + 1, arm.train.group_size).tolist():
        ids = tuple(random.integers(10, size=length).tolist())
        logprobs, entropy, certainty = (tuple(random.uniform(0.1, 3, length) * sign) for sign in (-1, 1, 1))
        said.append(Completion(" ".join(map(str, ids)), False, ids))
        rows.append(Trajectory((0, *ids), (False, *[True] * length), logprobs, 0, entropy=entropy, certainty=certainty))
    return RolloutGroup(Group(example, said), rows)


def _score(arm: Arm, turn: int) -> GroupScore:
    """By turns a group with one right answer, one wrong one, none right, all right, and twice with graded rewards.

    A method that learns from only some of a group, such as its shortest completions, finds a signal in the last kind.
    """
    size, kind = arm.train.group_size, (turn - arm.train.prompts_per_step) % _STEPS
    rewards_G = np.random.default_rng(turn).random(size)
    if kind < 4:
        rewards_G = (np.arange(size) < (1, size - 1, 0, size)[kind]).astype(np.float64)
    return GroupScore(
        dict.fromkeys([*arm.reward_weights, *Setup.of(arm).added_channels], rewards_G), {}, [PASS] * size, {}
    )


def _try_loss(own: OwnFunctions) -> bool:
    """Rows of several lengths, with advantages of both signs and 0, at a ratio of 1 and away from it."""
    import torch

    from grpoflow.algorithms.losses import own_loss

    random = torch.Generator().manual_seed(0)
    mask = (torch.arange(7) < torch.tensor([[7], [1], [4], [2], [6]])).float()
    target, moves = own.target("loss_type"), False
    for drift in (0.0, 0.3):
        old_logprobs = -(0.5 + 3 * torch.rand(mask.shape, generator=random)) * mask
        logprobs = (old_logprobs + drift * (2 * torch.rand(mask.shape, generator=random) - 1) * mask).requires_grad_()
        entropy = torch.rand(mask.shape, generator=random).requires_grad_()
        advantages = torch.tensor([[1.5], [-0.5], [0.0], [-1.5], [0.5]])
        keywords = {
            "logprobs": logprobs,
            "old_logprobs": old_logprobs,
            "advantages": advantages,
            "mask": mask,
            "entropy": entropy * mask,
            "sampler_logprobs": old_logprobs.clone(),
            "reference_logprobs": old_logprobs.clone() if own.arm.train.beta else None,
        }
        whole = {"entropy": entropy.detach(), "logprobs": old_logprobs, "advantages": advantages.expand_as(mask)}
        loss = own_loss(own, 1, keywords, {f"batch_{name}": each[mask.bool()].clone for name, each in whole.items()})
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
