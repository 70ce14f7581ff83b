"""Divides runs among jobs. How runs are grouped is in no key, so it can change from one command to the next."""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from grpoflow.config.settings import Arm
from grpoflow.errors import UserError
from grpoflow.pipeline.survey import RunName
from grpoflow.planning.footprint import Footprint
from grpoflow.planning.memory import GB, most_runs
from grpoflow.planning.model_shape import ModelShape
from grpoflow.planning.sharing import common_ground, sharing_obstacle, widest
from grpoflow.store.layout import Store
from grpoflow.study.plan import auto_obstacle, job_gpus
from grpoflow.system import gpus, machine

#: The card that `auto` plans for on a cluster whose cards it is not told.
ASSUMED_CARD_GB = 24
#: The share of a machine's main memory that `auto` fills.
_MEMORY_SHARE = 0.75
DEFAULT_THREADS = 8


@dataclass(frozen=True)
class Job:
    """Runs that train and are evaluated together, and why they are not with the others."""

    runs: tuple[RunName, ...]
    reason: str

    @property
    def name(self) -> str:
        """Such as `e0.seed-1.and-8`."""
        arm, seed = self.runs[0]
        return f"{arm}.seed-{seed}" + (f".and-{len(self.runs) - 1}" if len(self.runs) > 1 else "")


class Grouping:
    """`cores` are those that jobs may use on this machine, or None if they run on a cluster."""

    def __init__(self, store: Store, cores: int | None) -> None:
        self._store, self._cores = store, cores
        self.shape = functools.cache(self._shape)

    def jobs(self, runs: Sequence[RunName]) -> list[Job]:
        """Jobs of near-equal size. Runs with the same seed stay together, since they share their first batch."""
        study, jobs = self._store.study, []
        alike: dict[str, list[RunName]] = defaultdict(list)
        for run in sorted(runs, key=lambda run: run[1]):
            if obstacle := sharing_obstacle(study.arms[run[0]]):
                jobs.append(Job((run,), obstacle))
            else:
                alike[json.dumps(common_ground(study, *run), default=_as_text)].append(run)
        first = common_ground(study, *next(iter(alike.values()))[0]) if alike else {}
        for members in alike.values():
            ground = common_ground(study, *members[0])
            differing = [name for name, value in ground.items() if value != first[name]]
            count, limit = self._job_count(members)
            reasons = [*([f"differs from the first in {', '.join(differing)}"] if differing else []), limit]
            parts = (members[len(members) * i // count : len(members) * (i + 1) // count] for i in range(count))
            jobs += [Job(tuple(part), "; ".join(filter(None, reasons))) for part in parts]
        return jobs

    def further_memory_mb(self, arms: Sequence[Arm]) -> float:
        """The main memory that a job needs for its runs beyond the first."""
        with suppress(UserError):  # its jobs then ask for what one run does, and `resources.memory_gb` can say more
            if len(arms) > 1:
                one = Footprint(self.shape(arms[0].model), on_cpu(widest(arms)))
                on_host = one.own_state + (one.torch_sampler if self._cores and not gpus.visible() else 0)
                return (len(arms) - 1) * on_host / 1e6
        return 0

    def _job_count(self, runs: Sequence[RunName]) -> tuple[int, str]:
        """The number of jobs for runs that could all share one, and what calls for that many."""
        arm = widest([self._store.study.arms[name] for name, _ in runs])
        if (most := arm.resources.runs_per_job) != "auto":
            return -(-len(runs) // most), f"resources.runs_per_job is {most}" if most < len(runs) else ""
        try:
            most, room = self._most_runs(arm, len(runs))
        except UserError as error:
            return len(runs), f"auto cannot tell how many fit ({error})"
        needed, side_by_side = -(-len(runs) // most), min(len(runs), self._side_by_side(arm))
        if side_by_side > needed:
            return side_by_side, f"this machine runs {side_by_side} jobs side by side"
        return needed, f"{most} fit in {room}" if needed > 1 else f"all fit in {room}"

    def _most_runs(self, arm: Arm, limit: int) -> tuple[int, str]:
        shape = self.shape(arm.model)
        if self._cores and not gpus.visible():
            memory_gb = arm.resources.memory_gb or _MEMORY_SHARE * machine.memory_mb() * 1e6 / GB / self._side_by_side(
                arm
            )
            return most_runs(shape, on_cpu(arm), memory_gb, "torch", limit), f"{memory_gb:.0f} GB of main memory"
        known = arm.resources.gpu_memory_gb or (gpus.memory_gb() if self._cores else None)
        room = f"a card of {known:.0f} GB" if known else f"{ASSUMED_CARD_GB} GB, as resources.gpu_memory_gb is unset"
        return most_runs(shape, arm, known or ASSUMED_CARD_GB, expected_engine(arm), limit), room

    def _side_by_side(self, arm: Arm) -> int:
        """How many jobs this machine runs at once. With fewer, some of its GPUs or cores would idle."""
        if not self._cores:
            return 1
        if devices := len(gpus.visible()):
            return max(1, devices // job_gpus(arm, "train"))
        return max(1, self._cores // (arm.resources.threads or DEFAULT_THREADS))

    def _shape(self, model: str) -> ModelShape:
        from grpoflow.models.fetch import config_file

        return ModelShape.read(config_file(self._store, model))


def expected_engine(arm: Arm) -> str:
    """The engine that an arm would train with on a GPU, where vLLM is installed."""
    return arm.engine.resolved(not auto_obstacle(arm)).kind


def on_cpu(arm: Arm) -> Arm:
    """The arm as the memory planner must see it for a CPU, where `auto` is float32 and nothing is planned."""
    dtype = "float32" if arm.train.dtype == "auto" else arm.train.dtype
    return arm.changed({"train.dtype": dtype, "resources.plan_memory": False})


def _as_text(value: object) -> object:
    return sorted(value) if isinstance(value, set) else repr(value)
