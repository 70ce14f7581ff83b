"""The memory planner: a pure function of a model's shape, an arm and the size of a GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from grpoflow.config.engines import SHARE_ALONE, SHARE_BESIDE_TRAINER, EngineConfig
from grpoflow.config.settings import Arm
from grpoflow.planning.footprint import Footprint
from grpoflow.planning.model_shape import ModelShape
from grpoflow.study.plan import micro_batch_size, micro_batch_sizes

#: Cards are sold by this unit: an "80 GB" H100 has about 80 of them.
GB = 2**30
#: The CUDA context, the embedder and the embedded judge.
_RESERVED = 1.5 * GB
#: The share of a card that a plan may fill. The driver takes some, and the rest allows for errors of estimate.
_USABLE = 0.95
#: torch's allocator holds more than its tensors take.
_FRAGMENTATION = 1.1
#: What a sleeping vLLM keeps on the GPU.
_ASLEEP = 1 * GB
#: With a cache for fewer sequences than this, vLLM would run but sample very slowly.
_FEWEST_SEQUENCES = 4
_LAST_RESORT = "use a larger card, a smaller model, or more processes with resources.shard"


@dataclass(frozen=True)
class MemoryPlan:
    """Whether an arm's settings, as they stand, fit a card."""

    shape: ModelShape
    arm: Arm
    card_gb: float
    #: `torch`, `vllm` or `server`.
    engine: str
    #: How many such runs share the job.
    runs: int = 1

    @property
    def peak_gb(self) -> float:
        """The most that the trainer and any sampler on its GPU hold at once."""
        needs = self._footprint
        if self._engine.in_process and not self.arm.train.is_supervised:
            phases = (needs.update, needs.torch_sampler)  # with lag they overlap
            return self._trainer(sum(phases) if self.arm.train.max_lag else max(phases)) / GB
        if not self._shares_gpu:
            return self._trainer(needs.update) / GB
        if self.arm.engine.sleep:
            return max(self._trainer(needs.update) + _ASLEEP, self._trainer(0) + self._vllm) / GB
        return (self._trainer(needs.update) + self._vllm) / GB

    @property
    def faults(self) -> list[str]:
        """What will not fit."""
        faults, engine = [], self.arm.engine
        if self._shares_gpu or (engine.own_gpus and not self.arm.train.is_supervised):
            least = self._footprint.vllm(_FEWEST_SEQUENCES, engine.own_gpus or 1)
            if least > self._vllm:
                faults.append(f"vLLM needs {least / GB:.1f} GB and its share is {self._vllm / GB:.1f}")
        if self.peak_gb > _USABLE * self.card_gb:
            who = "training beside vLLM" if self._shares_gpu else "training"
            faults.append(f"{who} needs {self.peak_gb:.1f} GB of the {_USABLE * self.card_gb:.1f} that are usable")
        return faults

    @property
    def holds_batch(self) -> bool:
        """Whether vLLM, if there is one, has room for every run's adapter and for one run's batch."""
        alone = Footprint(self.shape, self.arm)
        needed = alone.vllm() + self._footprint.vllm(1) - alone.vllm(1)
        return not self._shares_gpu or needed <= self._vllm

    def describe(self) -> str:
        """The plan in one line, with what to change if it does not fit."""
        if self.faults:
            remedy = next(self._remedies(), _LAST_RESORT)
            return f"will not fit in {self.card_gb:.0f} GB, by estimate: {' and '.join(self.faults)}; {remedy}"
        chosen = [f"micro-batches of {self.arm.train.micro_batch_size}"] if self.arm.train.micro_batch_size else []
        if self._shares_gpu:
            chosen += [f"vLLM's share {self._share:.2f}", f"sleep {'on' if self.arm.engine.sleep else 'off'}"]
        return ", ".join([f"an estimated {self.peak_gb:.1f} of {self.card_gb:.0f} GB", *chosen])

    @property
    def _engine(self) -> EngineConfig:
        return self.arm.engine.of_kind(self.engine)

    @property
    def _footprint(self) -> Footprint:
        return Footprint(self.shape, self.arm, self.runs)

    @property
    def _shares_gpu(self) -> bool:
        return self._engine.shares_gpu and not self.arm.train.is_supervised

    @property
    def _share(self) -> float:
        return self.arm.engine.memory_share or (SHARE_BESIDE_TRAINER if self._shares_gpu else SHARE_ALONE)

    @property
    def _vllm(self) -> float:
        return self._share * self.card_gb * GB

    def _trainer(self, working: float) -> float:
        return _RESERVED + self._footprint.resident + _FRAGMENTATION * working

    def _remedies(self) -> Iterator[str]:
        """Changes after which the planner finds a fit, those that leave the method alone first."""
        changes: list[dict[str, Any]] = [{}, {"train.gradient_checkpointing": True}]
        if self._engine.shares_gpu:
            changes.append(changes[1] | {"engine.kind": "server"})
        sharded = {"engine.kind": "server"} if self._engine.shares_gpu else {}
        changes += [changes[1] | sharded | {"resources.processes": n, "resources.shard": True} for n in (2, 4, 8)]
        for change in changes:
            arm = self.arm.changed(change)
            if not plan_memory(self.shape, arm, self.card_gb, change.get("engine.kind", self.engine), self.runs).faults:
                wanted = {"resources.plan_memory": True} | change
                new = [key for key, value in wanted.items() if self.arm.changed({key: value}) != self.arm]
                yield "set " + " and ".join(f"{key}: {str(wanted[key]).lower()}" for key in new)

    def with_share(self) -> "MemoryPlan":
        """vLLM gets enough for a whole batch if there is room, and else all that the trainer leaves."""
        if not self._shares_gpu or self.arm.engine.memory_share:
            return self
        needs, card = self._footprint, self.card_gb * GB
        room = _USABLE * card - self._trainer(0 if self.arm.engine.sleep else needs.update)
        wanted, least = (math.ceil(100 * each / card) for each in (1.1 * needs.vllm(), needs.vllm(_FEWEST_SEQUENCES)))
        share = min(max(least, min(wanted, math.floor(100 * room / card))), 95) / 100
        return replace(self, arm=self.arm.changed({"engine.memory_share": share}))


def plan_memory(shape: ModelShape, arm: Arm, card_gb: float, engine: str, runs: int = 1) -> MemoryPlan:
    """The fastest settings that fit, or else the smallest. Those that the arm sets are kept.

    Sleep costs a copy of vLLM's weights each step, and a micro-batch of one row leaves the GPU idle, so sleep is tried
    before the micro-batch goes below half its usual size.
    """
    sizes = _micro_batch_choices(shape, arm)
    may_sleep = arm.engine.of_kind(engine).shares_gpu and not arm.train.max_lag
    choices = [(size, sleep) for size in sizes for sleep in sorted({arm.engine.sleep, arm.engine.sleep or may_sleep})]
    for size, sleep in sorted(choices, key=lambda choice: (2 * choice[0] < sizes[0], choice[1])):
        chosen = arm.changed({"train.micro_batch_size": size, "engine.sleep": sleep})
        plan = MemoryPlan(shape, chosen, card_gb, engine, runs).with_share()
        if not plan.faults:
            break
    return plan


def most_runs(shape: ModelShape, arm: Arm, card_gb: float, engine: str, limit: int) -> int:
    """How many runs, up to `limit`, can share a job without a slower plan than one run has. It is at least 1."""
    plan = plan_memory if arm.resources.plan_memory else MemoryPlan

    def fits(runs: int) -> bool:
        alone, together = (plan(shape, arm, card_gb, engine, count) for count in (1, runs))
        return not together.faults and together.holds_batch and together.arm.train == alone.arm.train

    return next((runs - 1 for runs in range(2, limit + 1) if not fits(runs)), limit)


def _micro_batch_choices(shape: ModelShape, arm: Arm) -> list[int]:
    """Some terms of the loss are averaged over each micro-batch, so with them another size would change the result."""
    has_entropy_term = bool(arm.trl.keys() & {"entropy_coef", "top_entropy_quantile"})
    size_matters = has_entropy_term or arm.train.averaging == "micro_batch_tokens" or shape.experts > 1
    return [micro_batch_size(arm)] if size_matters or arm.train.micro_batch_size else micro_batch_sizes(arm)
