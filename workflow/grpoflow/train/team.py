"""The processes of a run on several GPUs.

The job's own process leads: it alone holds the lease and the keys, scores, saves and decides when to stop.
The others only sample and compute gradients, and are tethered to it.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate.utils import broadcast_object_list
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from grpoflow.core.store import ArmStore
from grpoflow.core.tether import Tethered
from grpoflow.errors import UserError
from grpoflow.models import loading

T = TypeVar("T")

_PATIENCE = timedelta(hours=2)  # followers wait while the leader starts vLLM or waits for a judge


@contextmanager
def followers(arm: ArmStore, *arguments: object) -> Iterator[None]:
    """Start the other processes, if the run has any, and join them as their leader."""
    size = arm.config.resources.processes
    if size == 1:
        yield
        return
    if 0 < torch.cuda.device_count() < size:
        raise UserError(f"resources.processes is {size}, but this job has {torch.cuda.device_count()} GPUs to train on")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="grpoflow-team-")))
        (folder / "study.json").write_text(arm.store.study.model_dump_json(), encoding="utf-8")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
        command = [sys.executable, "-m", "grpoflow.train.follower", str(folder), arm.name, *map(str, arguments)]
        others = [stack.enter_context(closing(Tethered([*command, str(rank)], environment))) for rank in range(1, size)]
        while len(list(folder.glob("ready-*"))) < len(others):
            if not all(other.running for other in others):
                raise UserError("one of the run's processes ended as it started; its message is above")
            time.sleep(0.1)
        join(folder, 0, size)
        yield


def join(folder: Path, rank: int, size: int) -> None:
    """Meet the others through a file, so that no port is fixed. accelerate then finds the group made."""
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    if on_gpu := loading.device().type == "cuda":
        torch.cuda.set_device(rank)
    if rank:
        (folder / f"ready-{rank}").touch()
    meeting = (folder / "meeting").as_uri()
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo", init_method=meeting, rank=rank, world_size=size, timeout=_PATIENCE
    )


def from_leader(work: Callable[[], T]) -> T:
    """Do `work` in the leader alone, and give its result to everyone."""
    if not distributed.is_initialized():
        return work()
    result: T = broadcast_object_list([work() if distributed.get_rank() == 0 else None])[0]
    return result


def shard(model: Any) -> None:
    """Spread each block's frozen weights over the processes, by FSDP. The adapter stays whole in each."""
    mesh = init_device_mesh(loading.device().type, (distributed.get_world_size(),))
    trainable = {parameter for parameter in model.parameters() if parameter.requires_grad}
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=trainable)
    model.to(loading.device())
    # The trainer then leaves the model unwrapped, and averages the gradients of its unsharded parameters.
    model.is_distributed_loading_by_transformers = True
