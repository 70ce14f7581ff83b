"""Settings that are valid one by one, but that contradict each other or do nothing in their arm."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import cast

from grpoflow.config.rewards import ADDED_CHANNELS, OWN_CHANNELS
from grpoflow.config.settings import Arm
from grpoflow.config.training import TrainConfig
from grpoflow.config.user_rewards import channel_of
from grpoflow.errors import suggest
from grpoflow.study import idle
from grpoflow.study.layers import flattened
from grpoflow.study.plan import vllm_obstacle
from grpoflow.study.setups import Setup

MAX_COMPLETIONS, MAX_EVALUATIONS, MAX_WEIGHT = 1_000_000, 10_000, 1e15
_HIGH_LEARNING_RATE = 0.1


class Severity(Enum):
    """What a conflict leads to."""

    #: The arm cannot run, and is refused.
    ERROR = auto()
    #: The setting does nothing. It is refused, unless a method brought it.
    IDLE = auto()
    #: The setting is for another kind of arm. It is refused only if the arm itself sets it.
    FOREIGN = auto()
    #: The setting is valid, but seldom what was meant.
    WARNING = auto()


@dataclass(frozen=True)
class Conflict:
    """What is wrong with the setting of this dotted name."""

    key: str
    reason: str
    severity: Severity = Severity.ERROR


_POSITION_IN_EPISODES = Conflict(
    "adapter.position", "counts from the ends of one prompt, and an episode has several; use all"
)


def conflicts(arm: Arm) -> Iterator[Conflict]:
    """Everything that is wrong with an arm. A later check may assume that the earlier ones found no error."""
    for check in (_idle_settings, _turns, _sizes, _update, _hardware, _engines, _lag, _channels, _reward_range):
        yield from check(arm)


def conflicts_in_evaluation(arm: Arm) -> Iterator[Conflict]:
    """The errors that show only once an arm has its measure."""
    setup = Setup.measuring(arm)
    places = {"eval": setup} | {f"eval.suites.{split.partition('/')[2]}": each for split, each in setup.suites.items()}
    for key, each in places.items():
        if not each.eval.temperature and each.eval.samples > 1:
            reason = f"0 is greedy, so the {each.eval.samples} samples of a prompt are all the same; set samples: 1"
            yield Conflict(f"{key}.temperature", reason)
        if arm.adapter.positions and each.task.has_turns:
            yield _POSITION_IN_EPISODES
        taken = {*each.task.CHANNELS, *each.task.VALUES, *each.reward_weights, *each.built_in_metrics}
        for name in map(channel_of, arm.eval.metrics):
            if name.casefold() in map(str.casefold, taken):
                reason = f"{name!r} is already a channel or metric in this arm; rename the function"
                yield Conflict("eval.metrics", reason)
    yield from _taken_names(setup, "eval.task")


def _taken_names(setup: Setup, key: str) -> Iterator[Conflict]:
    task = setup.task
    for name in task.own_channels if task.environment else ():
        if name in (*ADDED_CHANNELS, *setup.built_in_metrics):
            yield Conflict(f"{key}.weights.{name}", "is the name of a built-in channel or metric; rename the reward")
    for name in task.reward_channels:
        if name.casefold() in {*task.own_channels, *task.VALUES, *setup.added_channels, *setup.built_in_metrics}:
            reason = f"{name!r} is the name of a built-in channel or metric in this arm; rename your reward"
            yield Conflict(f"{key}.reward", reason)


def _idle(key: str, reason: str) -> Conflict:
    return Conflict(key, reason, Severity.IDLE)


def _idle_settings(arm: Arm) -> Iterator[Conflict]:
    given = [f"{name}." for name in flattened(arm.model_dump(exclude_defaults=True, exclude_unset=arm.is_external))]
    found = [Conflict(*each, Severity.FOREIGN) for each in idle.for_other_arms(arm)]
    found += [_idle(*each) for each in (*idle.in_training(arm), *idle.in_scoring(Setup.of(arm)))]
    return (each for each in found if any(name.startswith(f"{each.key}.") for name in given))


def _turns(arm: Arm) -> Iterator[Conflict]:
    if arm.task.has_turns and arm.train.is_supervised:
        yield Conflict("train.objective", "sft learns single replies; give this arm a task without turns or tools")
    elif arm.task.has_turns and arm.resources.shard and not arm.engine.uses_vllm:
        reason = "its processes must sample in step, and episodes advance on their own; use engine.kind: vllm or server"
        yield Conflict("resources.shard", reason)
    if arm.adapter.positions and arm.task.has_turns:
        yield _POSITION_IN_EPISODES


def _sizes(arm: Arm) -> Iterator[Conflict]:
    if arm.checkpoints and arm.command:
        yield Conflict("command", "cannot be combined with checkpoints; make them two arms")
    if arm.is_external:
        return
    train, every = arm.train, arm.eval.every
    if train.completions > MAX_COMPLETIONS:
        yield Conflict("train.group_size", f"a step may have at most {MAX_COMPLETIONS:,} completions")
    if every and train.steps // every > MAX_EVALUATIONS:
        yield Conflict("eval.every", f"a run may be evaluated at most {MAX_EVALUATIONS:,} times")
    if not train.is_supervised:
        if train.completions % (train.micro_batch_size or 1):
            yield Conflict("train.micro_batch_size", f"must divide a step's {train.completions} completions")
        if train.completions % (arm.resources.world_size * (train.micro_batch_size or 1)):
            yield Conflict("resources.processes", f"a step's {train.completions} completions must divide among them")
    if train.minibatches > train.completions:
        yield Conflict("train.minibatches", f"must be at most a step's {train.completions} completions")
    if train.minibatches > 1 and train.iterations > 1:
        yield Conflict("train.minibatches", "cannot be combined with iterations, which repeats the whole batch")
    if train.keep and train.keep % train.save_every:
        yield Conflict("train.keep", f"must be a multiple of save_every ({train.save_every})")
    for name in ("steps", "save_every"):
        if getattr(train, name) % train.iterations and not (name == "steps" and train.epochs):
            yield Conflict(f"train.{name}", f"must be a multiple of iterations ({train.iterations})")
    if train.epochs and train.steps != TrainConfig.model_fields["steps"].default:
        yield Conflict("train.epochs", "stands in place of steps; give one of them")
    if every and (train.epochs or every < train.steps) and every % train.kept_every:
        setting = "train.keep" if train.keep else "train.save_every"
        yield Conflict("eval.every", f"must be a multiple of {setting} ({train.kept_every}), not {every}")


def _update(arm: Arm) -> Iterator[Conflict]:
    train = arm.train
    if train.estimator == "none" and not (train.own_loss or (arm.teacher and train.beta)):
        reason = "none leaves nothing to learn from; give the arm a `teacher`, as in {model: NAME}, and a train.beta"
        yield Conflict("train.advantage", reason)
    if train.estimator == "pass_at_k" and train.advantage and cast("int", train.advantage.k) >= train.group_size:
        reason = f"must be below train.group_size ({train.group_size}), or every advantage is 0"
        yield Conflict("train.advantage.k", reason)
    if train.loss in ("cispo", "sapo") and train.is_on_policy:
        reason = f"{train.loss} gives the plain policy gradient unless a batch has minibatches or iterations"
        yield _idle("train.loss_type", reason)
    if train.learning_rate >= _HIGH_LEARNING_RATE and train.optimizer != "sgd":
        reason = f"{train.optimizer} moves each weight by up to {train.learning_rate:g} a step, which ruins most models"
        yield Conflict("train.learning_rate", reason, Severity.WARNING)


def _hardware(arm: Arm) -> Iterator[Conflict]:
    train, shard = arm.train, arm.resources.shard
    full = arm.adapter.kind == "full"
    if shard and arm.engine.merges and not full:
        yield Conflict("engine.sync", f"{arm.engine.sync} needs whole weights, which resources.shard splits up")
    if full and train.load_in_4bit:
        yield Conflict("train.load_in_4bit", "acts on frozen weights, and a full adapter leaves none")
    if full and shard and train.optimizer not in ("adamw", "sgd"):
        yield Conflict("train.optimizer", f"{train.optimizer} cannot update sharded weights; use adamw or sgd")
    if shard and arm.engine.cuda_graphs:
        yield Conflict("engine.cuda_graphs", "needs whole weights, which resources.shard splits up")
    if shard and train.load_in_4bit:
        yield Conflict("resources.shard", "cannot split 4-bit weights")


def _engines(arm: Arm) -> Iterator[Conflict]:
    if arm.eval.engine and arm.eval.engine.sync != "auto":
        yield _idle("eval.engine.sync", "does nothing, since evaluation loads saved checkpoints")
    if arm.eval.engine and arm.eval.engine.sleep:
        yield _idle("eval.engine.sleep", "does nothing, since evaluation has the GPU to itself")
    for key, engine in (("engine", arm.engine), ("eval.engine", arm.eval_engine)):
        if not engine.uses_vllm:
            continue
        if obstacle := vllm_obstacle(arm, merged=engine.merges and key == "engine"):
            yield Conflict(f"{key}.kind", f"{obstacle}; use kind: torch")
        if arm.adapter.positions and engine.url:
            yield Conflict(f"{key}.url", "an adapter with a position needs a vLLM that grpoflow starts")
        if arm.adapter.vllm_form == "whole" and (engine.url or engine.sync.startswith("lora")):
            yield Conflict(
                f"{key}.sync", "a full adapter needs restart, in_place or transfer, on a vLLM that grpoflow starts"
            )


def _lag(arm: Arm) -> Iterator[Conflict]:
    train, engine = arm.train, arm.engine
    if not train.max_lag:
        return
    obstacles = {
        "cannot be combined with iterations; use minibatches": train.iterations > 1,
        "cannot be combined with retire_at, which needs the earlier batches' scores": train.retire_at,
        "cannot be combined with a curriculum, which needs the earlier batches' scores": train.curriculum,
        f"cannot be combined with engine.sync: {engine.sync}": engine.restarts or engine.sync == "transfer",
        "needs vLLM awake during the update, so engine.sleep must be off": engine.sleep,
        "needs engine.kind: server when a run has several processes": arm.resources.world_size > 1
        and not engine.is_server,
        "cannot keep earlier versions of sharded weights": arm.resources.shard and arm.adapter.kind == "full",
        "cannot capture engine.cuda_graphs while the learner uses the GPU": engine.cuda_graphs,
    }
    yield from (Conflict("train.max_lag", reason) for reason, holds in obstacles.items() if holds)


def _channels(arm: Arm) -> Iterator[Conflict]:
    reward, task, weights, setup = arm.reward, arm.task, arm.reward_weights, Setup.of(arm)
    for name in reward.given:
        if name in task.reward_channels and name not in task.CHANNELS:
            yield Conflict(f"reward.{name}", "one of your functions has this name; weight it in task.reward")
        if name not in (*task.CHANNELS, *ADDED_CHANNELS):
            yield Conflict(f"reward.{name}", f"the {task.kind} task has no such channel")
    yield from _taken_names(setup, "task")
    if not any(weights.values()):
        yield Conflict("reward", "every channel's weight is 0, so nothing would be learned")
    for name, weight in weights.items():
        if abs(weight) > MAX_WEIGHT:  # the square of a weighted reward must not overflow
            key = "task.reward" if name in task.reward_channels else f"reward.{name}"
            yield Conflict(key, f"a weight's size may be at most {MAX_WEIGHT:g}, and that of {name} is {weight:g}")
    for name in reward.min_std:
        if name not in weights:
            yield Conflict(f"reward.min_std.{name}", f"no such channel; {suggest(name, weights)}")
    if reward.darling and arm.train.estimator != "dr_grpo":
        yield Conflict("reward.darling", "needs train: {advantage: dr_grpo}, which centres rewards and does not divide")


def _reward_range(arm: Arm) -> Iterator[Conflict]:
    """The range of the user's own rewards is not known until they are called, and is checked then."""
    estimator = arm.train.estimator
    weights = {name: weight for name, weight in arm.reward_weights.items() if weight}
    if arm.train.placebo or arm.task.environment or weights.keys() & arm.task.reward_channels.keys():
        return
    bounded = weights.keys() <= OWN_CHANNELS.keys() and sum(weights.values()) <= 1
    binary = bounded and list(weights.values()) == [1] and all(OWN_CHANNELS[name].binary for name in weights)
    if (estimator == "maxrl" and not bounded) or (estimator in ("pass_at_k", "raft") and not binary):
        needed = "between 0 and 1" if estimator == "maxrl" else "of 0 or 1"
        terms = " + ".join(f"{weight:g} {name}" for name, weight in weights.items())
        yield Conflict("train.advantage", f"{estimator} needs rewards {needed}, and this arm's reward is {terms}")
