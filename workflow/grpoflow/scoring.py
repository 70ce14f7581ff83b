"""Builds a task with all that it must be handed, for training, evaluation and `grpoflow score`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from types import SimpleNamespace
from typing import Any

from grpoflow.config.gates import gate_weights
from grpoflow.config.tasks import PromptopsTaskConfig
from grpoflow.config.training import TrainConfig
from grpoflow.config.user_rewards import is_function, model_and_label
from grpoflow.core.interfaces import Engine, Task
from grpoflow.core.records import Example, Floats, Group
from grpoflow.judge import Caller, Judge, build_judge
from grpoflow.models.fetch import locate
from grpoflow.planning.shared import Shared
from grpoflow.rewards.fitted_gates import FittedGates
from grpoflow.rewards.functions import RewardFunction
from grpoflow.rewards.user import UserReward
from grpoflow.store.artifact import State
from grpoflow.store.layout import Store
from grpoflow.store.seals import Check
from grpoflow.study.plan import ANCHOR_PROMPTS, ANCHOR_SAMPLES, scores_on_gpu
from grpoflow.study.setups import Setup
from grpoflow.system.locks import lease
from grpoflow.tasks import task_class
from grpoflow.tasks.base import BaseTask, Respond, Tools
from grpoflow.tasks.checked import build_checker

#: Gives the examples that a judge's scale is set on.
Examples = Callable[[Store, Setup], Sequence[Example]]

_FEWEST_TO_ANCHOR = 32


def judge_of(store: Store, setup: Setup, caller: Caller, shared: Shared) -> Judge | None:
    """The judge of a setup, if it uses one."""
    return build_judge(store, setup.judge, caller, shared) if setup.uses_judge else None


def _prepared_examples(store: Store, setup: Setup) -> list[Example]:
    return store.data(setup).examples("test" if setup.is_suite else "train")


def build_task(
    store: Store,
    setup: Setup,
    judge: Judge | None,
    caller: Caller,
    shared: Shared,
    steps: int | None = None,
    examples_of: Examples = _prepared_examples,
    state: dict[Any, Any] | None = None,
) -> Task:
    """Its workers and engines end with `shared`. `steps` is the length of the run, or None in evaluation."""
    if scores_on_gpu(setup):
        from grpoflow.models.device import require_gpu

        require_gpu(setup.resources)
    sandbox = setup.task.model_dump_json(include={"sandbox"})
    tools = Tools(
        judge=judge,
        embed=_embedding(store, setup.embedder) if setup.uses_embedder else None,
        checker=shared.opened(("checker", sandbox), lambda: closing(build_checker(setup.task))),
        respond=_frozen(store, setup, caller, shared),
        evaluating=steps is None,
        rewards={name: _user_reward(store, setup, name, steps, state, shared) for name in setup.task.reward},
        gate=_fitted_gate(store, setup, shared),
    )
    # Evaluation reports diversity as it was measured, so no threshold acts there.
    tau = 0.0 if steps is None else store.study.tau(setup)
    if judge and (tau is None or store.study.sets_scale(setup)):
        start = store.study.anchor_of(setup) if steps is None else setup
        temperature = start.eval.temperature if steps is None else start.loading.temperature
        groups = _untrained(store, start, temperature, examples_of, shared)
        gates = task_class(start.task)(start, replace(tools, gate=_fitted_gate(store, start, shared)))
        median = judge.anchor(_fittest(groups, gates))
        tau = median if tau is None else tau
    return task_class(setup.task)(setup, replace(tools, tau=tau or 0.0))


def _embedding(store: Store, model: str) -> Callable[[Sequence[str]], Floats]:
    from grpoflow.models.embedder import load_embedder

    return load_embedder(locate(store, model).folder).embed


def _fitted_gate(store: Store, setup: Setup, shared: Shared) -> Callable[[str, str], str] | None:
    if not setup.has_fitted_gates:
        return None
    weights = gate_weights()
    return shared.once(FittedGates, lambda: FittedGates(weights, _embedding(store, weights.embedder))).gate


def _untrained(
    store: Store, setup: Setup, temperature: float | None, examples_of: Examples, shared: Shared
) -> list[Group]:
    """The base model's completions of the first training prompts. The first job to need them stores them for all."""
    from grpoflow.models.renderer import Renderer
    from grpoflow.rollouts.sampler import Sampler
    from grpoflow.rollouts.start import sample_start

    source = locate(store, setup.model)
    stored = store.evaluation(store.specs.anchor(setup, temperature))

    def sample() -> list[Group]:
        renderer = Renderer(source, setup.task, setup.loading.trust_remote_code, shared)
        filters = SimpleNamespace(temperature=temperature, top_p=1.0, top_k=0)
        with ExitStack() as stack:
            sampler = Sampler.of(store.study, setup, renderer, ANCHOR_SAMPLES, filters, ANCHOR_PROMPTS, stack)
            return sample_start(source, setup, sampler, examples_of(store, setup)[:ANCHOR_PROMPTS], "anchor")

    if not store.data(setup).path.exists():  # a command that runs before the workflow leaves nothing behind
        return shared.once(stored.spec.key, sample)
    with lease(stored.folder):
        if stored.state(Check.CHANGED) is not State.WHOLE:
            stored.write({"groups": list(map(asdict, sample()))})
    return list(map(Group.from_record, stored.read()["groups"]))


def _fittest(groups: Sequence[Group], task: BaseTask) -> list[tuple[str, str]]:
    """What the judge is shown of the completions that pass the gates. Others make up the number if too few do."""
    rows = [(group.example, said) for group in groups for said in group.completions]
    failed = [not task.is_fit(*row) for row in rows]
    order = sorted(range(len(rows)), key=failed.__getitem__)[: max(failed.count(False), _FEWEST_TO_ANCHOR)]
    return [rows[index][1].for_judge(rows[index][0]) for index in order]


def _user_reward(
    store: Store, setup: Setup, name: str, steps: int | None, state: dict[Any, Any] | None, shared: Shared
) -> UserReward:
    if is_function(name):
        return RewardFunction(name, store.study.code, setup, steps, state)
    from grpoflow.rewards.classifier import RewardModel

    model, label = model_and_label(name)
    return RewardModel(locate(store, model), label, setup, shared)


def _frozen(store: Store, setup: Setup, caller: Caller, shared: Shared) -> Respond | None:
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
    peers = () if setup.is_suite else map(Setup.measuring if caller.stage == "eval" else Setup.of, shared.arms)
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
