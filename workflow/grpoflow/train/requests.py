"""What a run asks the collector for: which prompts, from which of its processes, and with which weights."""

import functools
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, cast

from grpoflow.adapters.base import trainable
from grpoflow.cohort import Member
from grpoflow.config.settings import Arm
from grpoflow.core.interfaces import Task
from grpoflow.core.records import Batch, Completion, Example, WeightsVersion
from grpoflow.engines.build import build_for_run
from grpoflow.engines.spec import EngineSpec
from grpoflow.models.fetch import locate
from grpoflow.planning.shared import Shared
from grpoflow.rollouts.episode import Demonstrations
from grpoflow.rollouts.sampler import Draw, Sampler
from grpoflow.system.files import remove
from grpoflow.system.hashing import derive_seed
from grpoflow.tasks import task_class
from grpoflow.train import distributed
from grpoflow.train.collector import Request
from grpoflow.train.history import WeightHistory, copy_weights
from grpoflow.train.policy import LoadedPolicy, load_for_sampling, start_of
from grpoflow.train.schedule import PromptSchedule

if TYPE_CHECKING:
    from grpoflow.engines.vllm.engine import VllmEngine


def is_divided(arm: Arm) -> bool:
    """Whether a run's processes sample different prompts. A sharded model's forward pass needs all of them at once."""
    return (
        distributed.size() > 1 and not arm.train.is_supervised and not (arm.resources.shard and arm.engine.in_process)
    )


class Requester:
    """Holds a run's engine. `config` is the arm's, with the engine resolved and the memory planner's choices."""

    def __init__(
        self,
        member: Member,
        config: Arm,
        policy: LoadedPolicy,
        schedule: PromptSchedule,
        task: Task | None,
        history: WeightHistory | None,
        shared: Shared,
    ) -> None:
        self._config, self._seed, self._schedule, self._task, self._history = (
            config,
            member.seed,
            schedule,
            task,
            history,
        )
        self._ahead: dict[int, Request] = {}
        self._exported: dict[int, Path] = {}
        #: The model that the engine samples from, or whose weights it is given.
        self._model = policy.model if config.engine.in_process else policy.whole
        #: None in a process that leaves sampling to the leader.
        self.sampler: Sampler | None = None
        if config.train.is_supervised:
            self.sampler = Sampler(Demonstrations(policy.renderer, config.train.max_tokens), 1)
        elif not (config.engine.is_server and distributed.rank()):
            if history and config.engine.in_process:
                self._model = load_for_sampling(member.arm, member.seed, policy, shared)
            self.sampler = self._sampler(member, policy, shared)

    def _sampler(self, member: Member, policy: LoadedPolicy, shared: Shared) -> Sampler:
        arm, seed, config, study = member.arm, member.seed, self._config, member.arm.store.study
        process = f".process-{distributed.rank()}" if distributed.rank() else ""
        log_file = study.results / "logs" / "vllm" / f"train.{arm.name}-seed-{seed}{process}.log"
        source, scratch = locate(arm.store, config.model), arm.run(seed).folder / f".engine{process}.draft"
        given = (policy.renderer.context, policy.adapter, lambda: self._model, log_file, scratch)
        spec = EngineSpec.of_policy(config, source, *given)
        engine, batcher = build_for_run(config.engine, spec, shared)
        member.stack.enter_context(closing(engine))
        sizes = (config.train.group_size, config.train, config.engine.batch_size)
        sampler = Sampler.of(study, arm.setup, policy.renderer, *sizes, member.stack)
        sampler.engine, sampler.batcher, sampler.start = engine, batcher, start_of(arm, seed)
        return sampler

    def requests(self, batch: Batch, retired: frozenset[str]) -> list[Request]:
        """For the prompts that `batch` lacks, and then for those of the later steps that the lag allows."""
        if not self.sampler:
            return []
        train, step = self._config.train, batch.step
        if self._history:
            self._history.remember(step - 1)
        own = self._ahead.pop(step, None) or self._request(self.sampler, self._schedule.prompts(batch, retired), step)
        for later in range(step + 1, min(step + train.max_lag, train.steps) + 1):
            if later not in self._ahead:
                self._ahead[later] = self._request(self.sampler, self._schedule.prompts(Batch(later), retired), later)
        return [own, *self._ahead.values()]

    def _request(self, sampler: Sampler, examples: Sequence[Example], step: int) -> Request:
        def finished(example: Example, completion: Completion) -> None:
            if self._task:  # so that judge calls start early
                self._task.prefetch(example, completion, step)

        config, history, version = self._config, self._history, max(0, step - 1 - self._config.train.max_lag)
        pose = task_class(config.task).posed
        examples = [pose(each, config.task, derive_seed("posed", self._seed, step, each.id)) for each in examples]
        own = distributed.own_share(examples) if is_divided(config) and not config.engine.is_server else examples
        folder = self._export(sampler, history, version) if history and not config.engine.in_process else None
        draw = Draw(sampler, own, WeightsVersion(version, folder), ("train", self._seed, step), finished)
        if history and not folder:
            return Request(draw, functools.partial(copy_weights, history[version], trainable(self._model)))
        return Request(draw)

    def _export(self, sampler: Sampler, history: WeightHistory, version: int) -> Path:
        """An earlier version of the weights, in a folder for vLLM."""
        if version not in self._exported:
            for old in [old for old in self._exported if old < version - self._config.train.max_lag - 1]:
                remove(self._exported.pop(old))
            with history.applied(version):
                self._exported[version] = cast("VllmEngine", sampler.engine).export(f"version-{version}")
        return self._exported[version]
