"""What an arm's settings imply for its jobs: their GPUs and keys, and what is evaluated and how."""

from grpoflow.config.adapters import CustomAdapterConfig, LoraAdapterConfig
from grpoflow.config.engines import VLLM_RANKS
from grpoflow.config.judges import ApiJudgeConfig
from grpoflow.config.settings import Arm
from grpoflow.study.setups import Setup

#: A judge's scale and `reward.tau` are set on so many of the untrained model's completions.
ANCHOR_PROMPTS, ANCHOR_SAMPLES = 64, 4


def user_code(arm: Arm) -> list[tuple[str, str]]:
    """Each setting that names a function or class of the user's, with that name as `file.py:name`."""
    tasks = [
        ("eval.task", arm.eval.task or arm.task),
        *(("eval.suites", each.task) for each in arm.eval.suites.values()),
    ]
    named = [
        *(("task.reward", function) for function in arm.task.reward_functions),
        *((f"task.{key}", target) for key, target in arm.task.episode_code),
        ("adapter.kind", arm.adapter.kind if isinstance(arm.adapter, CustomAdapterConfig) else None),
        *((f"train.{key}", function.kind) for key, function in arm.train.functions.items()),
        *(("eval.metrics", function) for function in arm.eval.metrics),
        *((key, target) for key, task in tasks for _, target in task.episode_code),
        *((key, function) for key, task in tasks for function in task.reward_functions),
    ]
    return [(key, target) for key, target in named if target]


def api_judges(arm: Arm) -> list[ApiJudgeConfig]:
    """The API judges of an arm's training and evaluation."""
    return [each.judge for each in scorers_of(arm) if each.uses_judge and isinstance(each.judge, ApiJudgeConfig)]


def scorers_of(arm: Arm) -> list[Setup]:
    """Every setup that scores an arm's completions, the one of training first."""
    return [Setup.of(arm), *(each for setup in Setup.measuring(arm).with_suites for each in setup.scorers.values())]


def job_gpus(arm: Arm, stage: str) -> int:
    """The GPUs that a stage's job can use on each of its nodes."""
    if stage == "train":
        return arm.resources.processes + (0 if arm.train.is_supervised or arm.is_external else arm.engine.own_gpus)
    if stage == "sample":
        return 0 if arm.eval_engine.url else arm.eval_engine.own_gpus or 1
    return int(any(setup.eval.kl or scores_on_gpu(setup) for setup in Setup.measuring(arm).with_suites))


def scores_on_gpu(setup: Setup) -> bool:
    """Whether scoring runs a frozen model or a reward model in the job."""
    return bool((setup.frozen_engine and not setup.frozen_engine.url) or setup.task.reward_models)


def micro_batch_size(arm: Arm) -> int:
    """`train.micro_batch_size`, or its default."""
    return arm.train.micro_batch_size or micro_batch_sizes(arm)[0]


def micro_batch_sizes(arm: Arm) -> list[int]:
    """The sizes up to 8 that divide each process's share of a step, the largest first."""
    rows = max(1, arm.train.completions // arm.resources.world_size)
    return [size for size in range(8, 0, -1) if rows % size == 0]


def job_secrets(arm: Arm, stage: str) -> set[str]:
    """The environment variables with keys that a stage's job needs."""
    frozen = [each.frozen_engine for each in Setup.all_of(arm)]
    scorers = [*api_judges(arm), *frozen] if stage in ("train", "score") else []
    users = [*scorers, {"train": arm.engine, "sample": arm.eval_engine}.get(stage)]
    users = [] if stage == "train" and arm.is_external else users
    return {user.api_key_env for user in users if user and user.api_key_env}


def vllm_obstacle(arm: Arm, merged: bool = False) -> str | None:
    """Why vLLM cannot sample the arm's policy, or None if it can."""
    if not arm.adapter.vllm_form:
        return "vLLM cannot serve this adapter"
    if arm.adapter.positions and merged:
        return "an adapter that acts on some positions only cannot be merged"
    if arm.train.load_in_4bit:
        return "vLLM would not sample from the 4-bit base"
    if isinstance(arm.adapter, LoraAdapterConfig) and not (merged or arm.adapter.vllm_rank):
        return f"vLLM serves ranks up to {VLLM_RANKS[-1]}"
    return None


def auto_obstacle(arm: Arm) -> str | None:
    """Why `engine: auto` does not take vLLM for training, even with a GPU and vLLM at hand."""
    sharded = "the trainer is sharded, so its GPUs may have no room for a whole model; engine.kind can say otherwise"
    return vllm_obstacle(arm) or (sharded if arm.resources.shard else None)


def eval_steps(arm: Arm, last: int) -> list[int]:
    """The steps to evaluate in a run whose result is the checkpoint of step `last`."""
    kept = arm.train.kept_every
    return [*range(0, last, arm.eval.every or kept * -(-10 // kept)), last]


def evaluations(arm: Arm, last: int) -> list[tuple[str, int]]:
    """Each split and step to sample in a run whose result is the checkpoint of step `last`."""
    steps = eval_steps(arm, last)
    tested = [step for step in steps if step in (0, last) or arm.eval.select == "best"]
    return [*(("validation", step) for step in steps), *(("test", step) for step in tested)]


def scores_with_a_model(arm: Arm) -> bool:
    """Whether an arm's score job loads a language model."""
    return any(each.frozen_model or each.eval.kl for each in Setup.measuring(arm).with_suites)
