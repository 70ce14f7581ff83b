"""Which GPUs a process uses. All of this must happen before torch first looks for one."""

import itertools
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pynvml
from filelock import FileLock, Timeout

log = logging.getLogger(__name__)

#: Where every study on a machine claims its GPUs. TMPDIR is not used, since it can differ between their shells.
CLAIMS = Path("/tmp")
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_SPARE = "GRPOFLOW_SERVER_GPUS"


def visible() -> list[str]:
    """The NVIDIA GPUs that this process may use."""
    if _VISIBLE in os.environ:
        return [name for name in os.environ[_VISIBLE].split(",") if name not in ("", "-1")]
    with _driver() as count:
        return [str(index) for index in range(count)]


def memory_gb() -> float | None:
    """The size of this machine's smallest GPU in GiB, if it has any that this process may use."""
    with _driver() as count, suppress(pynvml.NVMLError):  # a GPU in MIG mode or with unified memory gives no size
        devices = map(pynvml.nvmlDeviceGetHandleByIndex, range(count if visible() else 0))
        return min((pynvml.nvmlDeviceGetMemoryInfo(device).total / 2**30 for device in devices), default=None)
    return None


@contextmanager
def _driver() -> Iterator[int]:
    """Open NVML and yield the number of GPUs. Unlike CUDA, it can be asked before a process has chosen its devices."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # the machine has no driver
        yield 0
        return
    try:
        yield pynvml.nvmlDeviceGetCount()
    finally:
        pynvml.nvmlShutdown()


def allocated() -> bool:
    """Whether this process was given a GPU, by SLURM or by `use`."""
    return bool(visible() or os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS"))


def use(devices: list[str], own: int) -> None:
    """Let torch see the first `own` devices, and keep the rest for a vLLM server."""
    os.environ[_VISIBLE], os.environ[_SPARE] = ",".join(devices[:own]), ",".join(devices[own:])


def spare() -> list[str]:
    """The devices that `use` kept for a server."""
    return [name for name in os.environ.get(_SPARE, "").split(",") if name]


@contextmanager
def claim(folder: Path, count: int) -> Iterator[list[str]]:
    """Hold `count` of the visible GPUs, or all if there are fewer, against other jobs that claim in `folder`."""
    devices = visible() if count else []
    for attempt in itertools.count():
        with ExitStack() as locks:
            held: list[str] = []
            for device in devices:
                if len(held) < count:
                    with suppress(Timeout):
                        name = f".grpoflow-gpu.{socket.gethostname()}.{device.replace('/', '_')}.lock"
                        locks.enter_context(FileLock(folder / name, timeout=0, mode=0o666))
                        held.append(device)
            if len(held) == min(count, len(devices)):
                yield held
                return
        if not attempt:
            log.info("waiting for %d of GPUs %s, which other jobs hold", count, ",".join(devices))
        time.sleep(1)
