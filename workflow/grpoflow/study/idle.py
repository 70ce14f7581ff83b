"""The settings that do nothing in an arm, whatever their values.

Giving one a value is refused, and a spec leaves them out, so that not even a changed default of one reruns anything.
"""

from collections.abc import Iterator

from grpoflow.config.settings import Arm, GuardrailConfig
from grpoflow.config.training import ALGORITHM, LOADING, TrainConfig
from grpoflow.study.passthrough import LOSS_FIELDS, unmet_need
from grpoflow.study.setups import SAMPLING, Setup

#: A setting's dotted name, and why it does nothing.
Idle = Iterator[tuple[str, str]]

_ONE_UPDATE = "does nothing with iterations: 1 and minibatches: 1, where the probability ratio is always 1"


def for_other_arms(arm: Arm) -> Idle:
    """Those that are for another kind of arm. A study may set them for all its arms, and this one then ignores them."""
    if arm.is_external:
        yield from with_another_trainer(arm)
    elif arm.train.is_supervised:
        names = [*(f"train.{name}" for name in sorted({*ALGORITHM, "group_size"})), "teacher"]
        for name in (*names, *(f"trl.{name}" for name in arm.trl if name in LOSS_FIELDS)):
            yield name, "does nothing with train.objective: sft"
    elif not arm.task.reward_functions:
        yield "task.columns.demonstration", "does nothing unless train.objective is sft"
    yield from without_turns(Setup.of(arm))


def with_another_trainer(arm: Arm) -> Idle:
    """All of training, apart from what says how an arm with `checkpoints` or a `command` is loaded and sampled."""
    blocks: tuple[str, ...] = ("method", "adapter", "init_from", "fork_from", "teacher", "trl", "logging")
    blocks += ("resources.shard", "resources.nodes")
    train = (f"train.{name}" for name in TrainConfig.model_fields if name not in LOADING | SAMPLING)
    guardrail = (f"guardrail.{name}" for name in GuardrailConfig.model_fields if name != "allow")
    for name in (*blocks, *train, *guardrail) if arm.is_external else ():
        yield name, "does nothing with `checkpoints` or `command`, where another trainer makes the results"


def without_turns(setup: Setup) -> Idle:
    """The limits of an episode, in a task that has one turn."""
    for name in () if setup.task.has_turns else ("max_turns", "max_turn_tokens", "max_episode_tokens"):
        yield f"task.{name}", "does nothing without task.tools or an environment"


def in_training(arm: Arm) -> Idle:
    """Those of the update and of batch selection."""
    train = arm.train
    for name, unclipped in (("epsilon", ("cispo", "sapo")), ("epsilon_high", ("sapo",))):
        if train.loss in unclipped or train.own_loss:
            yield f"train.{name}", f"does nothing with loss_type: {train.loss}"
        elif train.is_on_policy:
            yield f"train.{name}", _ONE_UPDATE
    if train.dtype == "float32":
        yield "train.float32_head", "does nothing with train.dtype: float32"
    if not train.beta:
        yield "teacher", "does nothing while train.beta is 0"
    if not train.drop_tied:
        yield "train.max_refills", "does nothing unless train.drop_tied is true"
    if not ("correctness" in arm.task.CHANNELS or arm.task.reward or arm.task.environment or train.placebo):
        yield "train.retire_at", f"does nothing in the {arm.task.kind} task, which has no right answers"
    if train.estimator != "gdpo":
        yield "reward.min_std", "does nothing unless train.advantage is gdpo"
    if not arm.engine.restarts:
        yield "engine.sync_every", "does nothing unless sync is lora_restart or restart"
    if arm.resources.world_size == 1:
        yield "resources.shard", "does nothing with one process"
    yield from _passed_to_trl(arm)


def _passed_to_trl(arm: Arm) -> Idle:
    needs_ratio = {"importance_sampling_level", "delta", "sapo_temperature_neg", "sapo_temperature_pos"}
    if arm.engine.in_process and not arm.train.max_lag:  # another sampler differs from the learner at once
        needs_ratio.add("off_policy_mask_threshold")
    for name, value in arm.trl.items():
        if reason := unmet_need(arm, name):
            yield f"trl.{name}", reason
        elif arm.train.is_on_policy and name in needs_ratio and value != "token":
            yield f"trl.{name}", _ONE_UPDATE
        elif name == "ddp_bucket_cap_mb" and (arm.resources.world_size == 1 or arm.resources.shard):
            yield f"trl.{name}", "does nothing without several processes under DDP"


def in_scoring(setup: Setup) -> Idle:
    """Those of channels that are not measured."""
    reward, measured = setup.reward, setup.added_channels
    if not (setup.task.reward_functions or setup.eval.metrics):
        yield "task.reward_format", "does nothing without a function in task.reward"
    if not (reward.deviation or reward.coverage):
        yield "reward.shuffle", "does nothing without a weight on deviation or coverage"
    if reward.overlong is None:
        yield "reward.overlong_share", "does nothing without a weight on overlong"
    needs = (("tau", "deviation"), ("tau", "quality"), ("coverage_lambda", "coverage"), ("same_idea", "darling"))
    for name, channel in needs:
        if channel not in measured:
            yield f"reward.{name}", f"does nothing unless {channel} is measured"
