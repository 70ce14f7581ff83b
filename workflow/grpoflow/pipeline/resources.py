"""What each job asks for: all that it wants on a cluster, and no more than there is on one machine."""

import functools
from contextlib import suppress
from typing import Any

from grpoflow.config.settings import Arm
from grpoflow.errors import UserError
from grpoflow.pipeline.grouping import DEFAULT_THREADS
from grpoflow.store.formats import Damaged, read_record
from grpoflow.store.layout import Store
from grpoflow.study.plan import job_gpus
from grpoflow.study.setups import Setup
from grpoflow.system import gpus, machine

_BASE_MEMORY_MB = 4000


class Resources:
    """Use it only once Snakemake builds the DAG, which is when it knows its executor."""

    def __init__(self, workflow: Any, store: Store) -> None:
        self._workflow, self._store = workflow, store

    def limit_to_machine(self) -> None:
        """Keep the jobs that run side by side within this machine's cores, memory and GPUs."""
        self._workflow.register_resource("_cores", self._cores)
        for name, amount in (("mem_mb", machine.memory_mb()), ("gpu", len(self._gpus))):
            if name not in self._workflow.global_resources:
                self._workflow.register_resource(name, amount)

    def threads(self, arm: Arm) -> int:
        """The threads of a job that loads a model."""
        wanted = arm.resources.threads or DEFAULT_THREADS
        return min(wanted, self._cores) if self._workflow.local_exec else wanted

    def gpus(self, arm: Arm, stage: str) -> int:
        """A job's GPUs. A machine that has none runs everything on its CPU."""
        wanted = job_gpus(arm, stage)
        if not self._workflow.local_exec:
            return wanted * (arm.resources.nodes if stage == "train" else 1)
        if 0 < len(self._gpus) < wanted and not self._workflow.dryrun:
            raise UserError(f"a {stage} job needs {wanted} GPUs, and this machine has {len(self._gpus)}")
        return wanted if self._gpus else 0

    def across_nodes(self, arm: Arm) -> dict[str, int | str]:
        """With `mpi`, the SLURM executor leaves `srun` to the job. `gres` puts as many GPUs on every node."""
        nodes = arm.resources.nodes
        if nodes > 1 and self._workflow.is_main_process and self._workflow.local_exec and not self._workflow.dryrun:
            raise UserError(f"resources.nodes is {nodes}, which needs a SLURM job; use --profile profiles/slurm")
        if nodes == 1:
            return {"nodes": 1}
        asked = (self._workflow.resource_settings.overwrite_resources.get("train") or {}).get("gpu")
        without_gpus = str(getattr(asked, "value", asked)) == "0"
        gres = {} if without_gpus else {"gres": f"gpu:{job_gpus(arm, 'train')}"}
        return {"nodes": nodes, "tasks": nodes, "mpi": "srun", **gres}

    def memory_mb(self, arm: Arm | None, further_mb: float = 0) -> int:
        """The memory of a job that loads `arm`'s policy, or of any other. One that wants all there is runs alone.

        `further_mb` is for the other runs that share the job.
        """
        wanted = _BASE_MEMORY_MB + further_mb
        if arm:
            others = bool(arm.starts.get("teacher")) + bool(Setup.of(arm).frozen_model)
            copies = [(arm.model, 16 if arm.adapter.kind == "full" else 4 * (1 + others)), (arm.teacher_model, 4)]
            with suppress(Damaged):  # in a dry run, the models need not be pinned
                wanted += sum(n * read_record(self._store.pin(model))["bytes"] / 1e6 for model, n in copies if model)
            wanted = (arm.resources.memory_gb or 0) * 1000 or wanted * arm.resources.processes
        return int(min(wanted, machine.memory_mb()) if self._workflow.local_exec else wanted)

    @property
    def local_cores(self) -> int | None:
        """The cores that jobs may use on this machine, or None if they run on a cluster."""
        return self._cores if self._workflow.local_exec else None

    @functools.cached_property
    def _cores(self) -> int:
        return min(self._workflow.resource_settings.cores or machine.cores(), machine.cores())

    @functools.cached_property
    def _gpus(self) -> list[str]:
        return gpus.visible()
