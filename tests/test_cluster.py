"""Several processes, GPUs, deadlines and full disks, as far as one CPU machine shows them."""

import contextlib
import math
import os
import re
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pynvml
import pytest
import torch
from safetensors.torch import load

from grpoflow.config.engines import EngineConfig
from grpoflow.engines.spec import resolve_engine
from grpoflow.engines.vllm.engine import names_same_model
from grpoflow.errors import UserError
from grpoflow.store.formats import read_record
from grpoflow.study.plan import auto_obstacle, vllm_obstacle
from grpoflow.system import gpus
from grpoflow.system.deadline import OutOfTime, seconds_in
from harness import wait_for
from tiny import OWN_ADAPTER

SPY = f"""{OWN_ADAPTER}
import os, pathlib
from grpoflow.engines.torch.engine import TorchEngine

def init(self, model, adapter, batch_size, graphs=False, *_, init=TorchEngine.__init__):
    pathlib.Path("rank-" + os.environ["RANK"]).write_text(str(os.getpid()) + " " + str(graphs))
    init(self, model, adapter, batch_size)

TorchEngine.__init__ = init
"""


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.processes
@pytest.mark.parametrize("shard", [False, True], ids=["ddp", "fsdp"])
def test_two_processes_make_the_one_process_update(project, twin, shard):
    """Three groups of four over two processes, so that one group's rows are split between them."""
    for each in (project, twin):
        each.edit(train={"steps": 3, "prompts_per_step": 3, "group_size": 4, "beta": 0.02}, reward={"deviation": 0.5})
    project.edit(resources={"processes": 2, "shard": shard}).prepare()
    project.snakemake(project.results / "e0/seed-42/run.json")
    twin.run("train")
    assert project.outcome()["hardware"]["processes"] == 2
    for ours, theirs in zip(project.records(), twin.records(), strict=True):
        for name in ("completion", "advantage"):
            expected = [row[name] for row in theirs["rollouts"]]
            assert [row[name] for row in ours["rollouts"]] == pytest.approx(expected, abs=1e-4)
        assert ours["figures"]["grad_norm"] == pytest.approx(theirs["figures"]["grad_norm"], rel=1e-3)
    torch.testing.assert_close(load(project.adapter()), load(twin.adapter()), atol=3e-4, rtol=0)


@pytest.mark.processes
def test_a_sharded_full_fine_tune_makes_the_one_process_update_and_resumes_either_way(project, twin):
    for each in (project, twin):
        train = {"steps": 6, "group_size": 4, "beta": 0.02, "learning_rate": 1e-3, "max_grad_norm": 0.1}
        each.edit(adapter={"kind": "full"}, train=train)
    twin.run("train")
    for steps, processes in ((2, 1), (4, 2), (6, 1)):
        project.edit(train={"steps": steps}, resources={"processes": processes, "shard": processes > 1}).run("train")
    for ours, theirs in zip(project.records(), twin.records(), strict=True):
        assert [row["completion"] for row in ours["rollouts"]] == [row["completion"] for row in theirs["rollouts"]]
        for name in ("grad_norm", "kl"):
            assert ours["figures"][name] == pytest.approx(theirs["figures"][name], rel=1e-2, abs=1e-6)
    weights = [load((each.results / "e0/seed-42/final/model.safetensors").read_bytes()) for each in (project, twin)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.processes
def test_every_process_gets_the_engines_settings_and_ends_with_a_dead_worker_or_a_killed_job(project):
    """The adapter's file is run by each process, and reports on its engine."""
    (project.folder / "spy.py").write_text(SPY)
    project.edit(
        adapter={"kind": "spy.py:Shift", "options": {"scale": 1}}, engine={"kind": "torch", "cuda_graphs": True}
    )
    project.edit(resources={"processes": 2}, train={"steps": 900}, guardrail={"enabled": False})
    with contextlib.chdir(project.folder):
        run = project.prepare().arm("e0").run(42)
    for victim in ("worker", "job"):
        step = run.steps_done() + 3
        with project.running() as controller:
            wait_for(run.step_file(step).exists)
            reports = [(project.folder / f"rank-{rank}").read_text().split() for rank in range(2)]
            assert [graphs for _, graphs in reports] == ["True", "True"]
            workers = [psutil.Process(int(pid)) for pid, _ in reports]
            (workers[1] if victim == "worker" else workers[1].parent()).kill()
            wait_for(lambda: not any(map(is_alive, workers)), 60)  # noqa: B023
            assert controller.wait(60)


@pytest.mark.parametrize(
    ("served", "same"),
    [
        ("Qwen/Qwen3-4B", True),
        ("/models/qwen3-4b/", True),
        ("/cache/models--Qwen--Qwen3-4B/snapshots/0123abc", True),
        ("Qwen/Qwen3-4B-Base", False),
        ("/models/Qwen3-4B/checkpoint-10", False),
        ("other/Qwen3-4B", False),
    ],
)
def test_a_users_server_must_serve_our_model_and_not_one_with_a_longer_name(served, same):
    assert names_same_model(served, "Qwen/Qwen3-4B") == same


@pytest.mark.processes
def test_concurrent_jobs_get_different_gpus(project):
    """The devices are only names here: torch finds none of them, and trains on the CPU."""
    project.env["CUDA_VISIBLE_DEVICES"] = "5,7"
    project.edit(arms={"e1": {"reward": {"deviation": 0.5}}}, engine={"kind": "torch"})
    project.edit(resources={"cpu_fallback": True}).prepare()
    output = project.snakemake("--until", "train")
    assert sorted(re.findall(r"train e\d.seed-42 has GPU (\S+)", output)) == ["5", "7"]


def test_a_claim_takes_only_free_gpus_and_gives_them_back(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    with gpus.claim(tmp_path, 1) as first, gpus.claim(tmp_path, 2) as second:
        assert (first, second) == (["0"], ["1", "2"])
    with gpus.claim(tmp_path, 3) as third:
        assert third == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("gpu", "python", "rank", "expected"),
    [
        (True, "sh", 12, ("vllm", "there is a GPU, and vLLM can serve the adapter")),
        (False, "sh", 12, ("torch", "there is no GPU")),
        (True, "no-such-vllm", 12, ("torch", "vLLM is not installed")),
        (True, "sh", 600, ("torch", "vLLM serves ranks up to 512")),
    ],
)
def test_auto_says_which_engine_and_why(project, gpu, python, rank, expected):
    arm = project.edit(adapter={"rank": rank}).store.study.arms["e0"]
    engine, reason = resolve_engine(EngineConfig(python=python), vllm_obstacle(arm), gpu)
    assert (engine.kind, reason) == expected


def test_auto_keeps_vllm_off_a_sharded_trainers_gpus(project):
    arm = project.edit(resources={"processes": 2, "shard": True}).store.study.arms["e0"]
    assert resolve_engine(EngineConfig(python="sh"), auto_obstacle(arm), True)[0].kind == "torch"


def test_check_refuses_a_vllm_that_is_not_there(project, cli):
    code, _, err = cli("check", project.edit(engine={"kind": "vllm", "python": "no-such-vllm"}).config)
    assert code == 2
    assert "engine.python: no-such-vllm is not a program" in err


def test_a_run_saves_before_its_deadline_and_keeps_its_engine(project, twin, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(time.time()))
    with pytest.raises(OutOfTime, match="saved at step 1 of 4"):
        project.run("train")
    assert not project.store.arm("e0").run(42).outcome.exists()
    monkeypatch.delenv("SLURM_JOB_END_TIME")
    expected = twin.run("train").adapter()
    monkeypatch.setattr(
        "grpoflow.train.stage.resolve_engine", lambda *_: (EngineConfig(kind="vllm"), "this node has a GPU")
    )
    assert project.run("train").adapter() == expected
    assert project.outcome()["engine"] == "torch"


def test_squeue_times():
    texts = ("4:05", "2:00:01", "1-00:00:30\n", "UNLIMITED")
    assert [seconds_in(text) for text in texts] == [245, 7201, 86430, math.inf]


def test_a_full_disk_is_a_clear_error_that_loses_nothing(project, twin):
    expected = twin.edit(train={"steps": 12}).run("train").adapter()
    project.results.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400k", "tmpfs", project.results], check=False).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        with pytest.raises(UserError, match="the disk is full"):
            project.edit(train={"steps": 12}).run("train")
        run = project.store.arm("e0").run(42)
        assert read_record(run.checkpoint(run.saved_steps()[-1]) / "checkpoint.json")
        saved = {path: when for path, when in project.trained().items() if int(path.stem) <= run.saved_steps()[-1]}
        subprocess.run(["mount", "-o", "remount,size=50m", project.results], check=True)
        assert project.run("train").adapter() == expected
        assert saved
        assert saved.items() <= project.trained().items()
    finally:
        subprocess.run(["umount", "--lazy", project.results], check=True)


def test_a_tethered_process_and_its_children_end_with_a_killed_parent():
    script = (
        "import os, time; from grpoflow.system.tether import Tethered;"
        "child = Tethered(['sh', '-c', 'sleep 60 & sleep 60'], os.environ); time.sleep(60)"
    )
    parent = psutil.Popen([sys.executable, "-c", script], env=os.environ)
    try:
        wait_for(lambda: sum(child.name() == "sleep" for child in parent.children(recursive=True)) == 2)
        family = parent.children(recursive=True)
    finally:
        parent.kill()
    assert not psutil.wait_procs(family, timeout=10)[1]


def test_the_gpus_are_those_that_the_driver_lists(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": [80, 24].__getitem__,
        "nvmlDeviceGetMemoryInfo": lambda size: SimpleNamespace(total=size * 2**30),
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    assert (gpus.visible(), gpus.memory_gb()) == (["0", "1"], 24)
    monkeypatch.setattr(pynvml, "nvmlInit", Mock(side_effect=pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)))
    assert (gpus.visible(), gpus.memory_gb()) == ([], None)
