"""`grpoflow doctor`: whether this login or compute node can run a study, and what to fix."""

import socket
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from grpoflow.commands.terminal import print_table
from grpoflow.config.engines import EngineConfig
from grpoflow.engines.spec import find_vllm
from grpoflow.errors import UserError
from grpoflow.judge.provider import Provider
from grpoflow.models.device import compiler_fault, gpu_fault
from grpoflow.store.layout import Store
from grpoflow.study.setups import Setup
from grpoflow.system import gpus, locks
from grpoflow.system.process import describe
from grpoflow.tasks.checked import sandbox_of
from grpoflow.verifiers.sandbox import Sandbox

OK, NOTE, FIX = "ok", "note", "fix"
#: Mount options under which a lock holds on one node only.
_LOCAL_LOCKS = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}
_VLLM_SERIES = "0.32."


@dataclass(frozen=True)
class Finding:
    """`NOTE` marks something that only some studies, or only other nodes, need."""

    state: str
    text: str


def doctor(store: Store | None) -> None:
    """Print a finding for each part. With a study, what it needs must work. No judge is paid."""
    checks: dict[str, Callable[[Store | None], Finding]] = {
        "GPU": _gpu,
        "compiler": _compiler,
        "locks": _locks,
        "sandbox": _sandbox,
        "vLLM": _vllm,
        "judge": _judge,
    }
    findings = {}
    for name, check in checks.items():
        try:
            findings[name] = check(store)
        except (UserError, OSError, subprocess.SubprocessError) as error:
            findings[name] = Finding(FIX, describe(error))
    print_table((socket.gethostname(), "state", "finding"), ((name, f.state, f.text) for name, f in findings.items()))
    if failed := [name for name, finding in findings.items() if finding.state == FIX]:
        raise UserError(f"fix on this node: {', '.join(failed)}")


def _gpu(_: Store | None) -> Finding:
    if fault := gpu_fault():
        return Finding(FIX, f"{fault}; install a CUDA build of torch that this driver supports (see nvidia-smi)")
    if not torch.cuda.is_available():
        return Finding(
            NOTE, "there is none, so jobs here use the CPU; on a cluster, run `srun --gpus=1 grpoflow doctor`"
        )
    card = torch.cuda.get_device_properties(0)
    return Finding(OK, f"{torch.cuda.device_count()} x {card.name}, {card.total_memory / 2**30:.0f} GB")


def _compiler(_: Store | None) -> Finding:
    if fault := compiler_fault():
        return Finding(FIX if gpus.allocated() else NOTE, f"Triton, which GPU jobs use, cannot compile: {fault}")
    return Finding(OK, "a C compiler and Python's headers are here")


def _locks(store: Store | None) -> Finding:
    results = (store.study.results if store else Path()).resolve()
    folder = next(path for path in (results, *results.parents) if path.exists())
    with tempfile.TemporaryDirectory(prefix=".grpoflow-doctor-", dir=folder) as scratch:
        has_flock = locks.has_flock(Path(scratch))
    if not has_flock:
        return Finding(
            NOTE, f"{folder} has no flock, so a killed job's lock clears after {locks.MARKER_LIFETIME:.0f} s"
        )
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    mount = max(mounts, key=lambda mount: len(mount.mountpoint), default=None)
    if mount and (local := _LOCAL_LOCKS & set(mount.opts.split(","))):
        cause = f"{mount.mountpoint} is mounted with {min(local)}, so two nodes could train one run at once"
        return Finding(FIX, f"{cause}; put the results on another file system")
    return Finding(OK, f"flock works in {folder}")


def _sandbox(store: Store | None) -> Finding:
    try:
        Sandbox().require()
    except UserError as error:
        tasks = [arm.task for arm in store.study.arms.values()] if store else []
        needed = any(task.kind == "code" and sandbox_of(task).enabled for task in tasks)
        return Finding(FIX if needed else NOTE, f"tasks that run code cannot: {error}")
    return Finding(OK, "bubblewrap starts a process")


def _vllm(store: Store | None) -> Finding:
    arms = store.study.arms.values() if store else ()
    engines = [
        engine
        for arm in arms
        for engine in (arm.engine, arm.eval_engine, *(each.frozen_engine for each in Setup.all_of(arm)))
        if engine
    ]
    started = [engine for engine in engines if engine.starts_vllm]
    versions = []
    for engine in {engine.python: engine for engine in started or engines or [EngineConfig()]}.values():
        if not (python := find_vllm(engine)):
            advice = f"{engine.python} is not a program" if engine.python else "run pip install -r envs/vllm.txt"
            return Finding(FIX if started else NOTE, f"it is not installed, so only the torch engine works; {advice}")
        script = "import vllm; print(vllm.__version__)"
        done = subprocess.run([python, "-P", "-c", script], capture_output=True, text=True, timeout=600, check=False)
        last = ((done.stderr if done.returncode else done.stdout).strip().splitlines() or [""])[-1]
        if done.returncode or not last.startswith(_VLLM_SERIES):
            return Finding(FIX, f"{python} must import vLLM {_VLLM_SERIES}x, and gives {last:.200}")
        versions.append(last)
    return Finding(OK, f"version {', '.join(versions)}")


def _judge(store: Store | None) -> Finding:
    if not store:
        return Finding(NOTE, "name a study's file to try its judges")
    judges = {(judge.base_url, judge.api_key_env): judge for judge in store.study.api_judges}
    for judge in judges.values():
        reply = Provider(judge).knock()
        if reply.status in ("unreachable", "timeout", "dropped"):
            return Finding(
                FIX, f"{judge.base_url} cannot be reached ({reply.detail}); set HTTPS_PROXY if this node needs one"
            )
        if reply.status == "bad_key":
            return Finding(
                NOTE,
                f"{judge.base_url} will not list its models ({reply.detail}); the key is bad, or restricted to chat",
            )
    return Finding(OK, f"{', '.join(url for url, _ in judges)} answers" if judges else "the study calls no API judge")
