"""Which runs can share a job and its base model, and what such a job needs."""

from collections.abc import Sequence
from typing import Any

from grpoflow.config.adapters import LoraAdapterConfig
from grpoflow.config.settings import Arm
from grpoflow.config.training import LOADING
from grpoflow.study.plan import job_secrets, micro_batch_size, user_code
from grpoflow.study.resolved import Study
from grpoflow.study.setups import Setup


def sharing_obstacle(arm: Arm) -> str | None:
    """Why each of an arm's runs needs a job of its own, or None if they can share one."""
    obstacles = {
        "resources.runs_per_job is 1": arm.resources.runs_per_job == 1,
        "another trainer makes it": arm.is_external,
        "its adapter is not a LoRA on every position": not isinstance(arm.adapter, LoraAdapterConfig)
        or arm.adapter.position != "all",
        "it trains in several processes": arm.resources.world_size > 1,
        "its teacher is a second model": arm.teacher,
        "its base model is quantised": arm.train.load_in_4bit,
        f"engine.sync: {arm.engine.sync} needs a vLLM of its own": arm.engine.restarts or arm.engine.merges,
        "a CUDA graph holds one adapter": arm.engine.cuda_graphs or arm.eval_engine.cuda_graphs,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def common_ground(study: Study, name: str, seed: int) -> dict[str, Any]:
    """What must be equal among the runs of a job, by the words for it.

    A job waits for every run that one of its own starts from, so one failure would hold up unrelated runs.
    """
    arm = study.arms[name]
    return {
        "model": arm.model,
        **{f"train.{key}": getattr(arm.train, key) for key in sorted({*LOADING, "float32_head"})},
        "engine": arm.engine,
        "eval.engine": arm.eval.engine,
        "resources": arm.resources.model_dump(exclude={"reward_timeout", "env_timeout"}),
        "the frozen model": [(each.frozen_model, each.frozen_engine) for each in (Setup.of(arm), Setup.measuring(arm))],
        "API keys": [passed_keys(study, arm, stage) for stage in ("train", "sample")],
        "the run that it starts from": [(parent, seed) for parent in study.parents(name)],
    }


def passed_keys(study: Study, arm: Arm, stage: str) -> set[str]:
    """The variables with API keys that a job of this arm is given."""
    needed = job_secrets(arm, stage)
    in_episodes = any(setup.task.episode_code for setup in Setup.all_of(arm))
    if in_episodes or (stage != "sample" and any(key.startswith(("task.", "eval.")) for key, _ in user_code(arm))):
        needed |= {"OPENAI_API_KEY"} - study.secrets  # a user's function may call a model itself
    return needed


def shared_batch_size(arms: Sequence[Arm]) -> int:
    """The most completions that the runs of a job sample at once, given each run's arm."""
    return max(arms[0].engine.batch_size, sum(min(arm.engine.batch_size, arm.train.completions) for arm in arms))


def widest(arms: Sequence[Arm]) -> Arm:
    """An arm that needs at least as much memory as any of these, which can share a job."""

    def largest(block: str, *names: str) -> dict[str, Any]:
        return {name: max(getattr(getattr(arm, block), name) for arm in arms) for name in names}

    first = next((arm for arm in arms if not arm.train.is_supervised), arms[0])
    train = largest("train", "prompts_per_step", "group_size", "max_tokens", "beta", "top_k", "max_lag")
    train["top_p"] = min(arm.train.top_p for arm in arms)
    train["gradient_checkpointing"] = all(arm.train.gradient_checkpointing for arm in arms)
    if any(arm.train.micro_batch_size for arm in arms):
        train["micro_batch_size"] = max(map(micro_batch_size, arms))
    if len({arm.train.optimizer for arm in arms}) > 1:
        train["optimizer"] = "adamw"
    adapter = largest("adapter", "rank")
    if any(arm.adapter.model_dump()["target_modules"] != first.adapter.model_dump()["target_modules"] for arm in arms):
        adapter["target_modules"] = None
    task = largest("task", "max_prompt_tokens")
    if any(arm.task.has_turns for arm in arms):  # the result may be of either kind, so it gets the sizes of both
        train["max_tokens"] = max(Setup.of(arm).policy_tokens for arm in arms)
        longest = max(Setup.of(arm).rollout_tokens for arm in arms)
        task = {"max_prompt_tokens": longest - train["max_tokens"], "max_episode_tokens": longest}
        task |= {"max_turns": 1, "max_turn_tokens": None}
    changes = {"train": train, "adapter": adapter, "task": task}
    return first.model_copy(
        update={block: getattr(first, block).model_copy(update=values) for block, values in changes.items()}
    )
