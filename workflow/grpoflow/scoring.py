"""Builds a task with all that it must be handed, for training, evaluation and `grpoflow score`."""

from contextlib import closing

from grpoflow.config.tasks import PromptopsTaskConfig
from grpoflow.config.training import TrainConfig
from grpoflow.config.user_rewards import is_function, model_and_label
from grpoflow.core.interfaces import Engine, Task
from grpoflow.judge import Caller, Judge, build_judge
from grpoflow.models.fetch import locate
from grpoflow.planning.shared import Shared
from grpoflow.rewards.functions import RewardFunction
from grpoflow.rewards.user import UserReward
from grpoflow.store.layout import Store
from grpoflow.study.plan import scores_on_gpu
from grpoflow.study.setups import Setup
from grpoflow.tasks import task_class
from grpoflow.tasks.base import Respond, Tools
from grpoflow.tasks.checked import build_checker


def judge_of(store: Store, setup: Setup, caller: Caller, shared: Shared) -> Judge | None:
    """The judge of a setup, if it uses one."""
    return build_judge(store, setup.judge, caller, shared) if setup.uses_judge else None


def build_task(
    store: Store, setup: Setup, judge: Judge | None, caller: Caller, shared: Shared, steps: int | None = None
) -> Task:
    """Its workers and engines end with `shared`. `steps` is the length of the run, or None in evaluation."""
    embed = None
    if scores_on_gpu(setup):
        from grpoflow.models.device import require_gpu

        require_gpu(setup.resources)
    if setup.uses_embedder:
        from grpoflow.models.embedder import load_embedder

        embed = load_embedder(locate(store, setup.embedder).folder).embed
    sandbox = setup.task.model_dump_json(include={"sandbox"})
    checker = shared.opened(("checker", sandbox), lambda: closing(build_checker(setup.task)))
    respond = _frozen(store, setup, caller, shared, steps)
    rewards = {name: _user_reward(store, setup, name, steps, shared) for name in setup.task.reward}
    return task_class(setup.task)(setup, Tools(judge, embed, checker, respond, steps is None, rewards))


def _user_reward(store: Store, setup: Setup, name: str, steps: int | None, shared: Shared) -> UserReward:
    if is_function(name):
        return RewardFunction(name, store.study.code, setup, steps)
    from grpoflow.rewards.classifier import RewardModel

    model, label = model_and_label(name)
    return RewardModel(locate(store, model), label, setup, shared)


def _frozen(store: Store, setup: Setup, caller: Caller, shared: Shared, steps: int | None) -> Respond | None:
    if not isinstance(setup.task, PromptopsTaskConfig):
        return None
    from grpoflow.engines.build import build_engine
    from grpoflow.engines.frozen import FrozenModel
    from grpoflow.engines.spec import EngineSpec, resolve_engine
    from grpoflow.models import loading
    from grpoflow.models.renderer import Renderer

    config, source = setup.task.frozen, locate(store, setup.frozen_model or setup.model)
    settings = TrainConfig(dtype=setup.loading.dtype, trust_remote_code=setup.loading.trust_remote_code)
    renderer = Renderer(source, None, settings.trust_remote_code, shared)
    peers = () if setup.is_suite else map(Setup.measuring if steps is None else Setup.of, shared.arms)
    # The policy's tokenizer may differ from this model's.
    longest = 2 * max(each.rollout_tokens for each in (setup, *peers)) + config.max_tokens
    log_file = store.study.results / "logs" / "vllm" / f"frozen.{caller.stage}.{caller.arm}-seed-{caller.seed}.log"
    spec = EngineSpec(
        source,
        settings,
        lambda: loading.load_causal_lm(source, settings),
        min(longest, renderer.context or longest),
        log_file,
        shares_gpu=caller.stage == "train",
    )

    def open_engine() -> "closing[Engine]":
        engine, _ = resolve_engine(config.engine, None, loading.device().type == "cuda")
        return closing(build_engine(engine, spec))

    return FrozenModel(shared.opened(("frozen", source, spec.longest), open_engine), renderer, config).respond
