"""The memory planner, and `grpoflow doctor`."""

import json
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from grpoflow.engines.spec import EngineSpec
from grpoflow.engines.vllm.server import VllmServer
from grpoflow.models.fetch import fetch
from grpoflow.planning.memory import MemoryPlan, plan_memory
from grpoflow.planning.model_shape import ModelShape
from grpoflow.planning.shared import Shared
from grpoflow.system.machine import free_port
from grpoflow.train.run import _planned

#: The sizes in Qwen3-4B's `config.json`.
QWEN3_4B = {
    **{"num_hidden_layers": 36, "hidden_size": 2560, "intermediate_size": 9728, "vocab_size": 151936},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True},
}
SHAPE = ModelShape.of(QWEN3_4B)


@pytest.fixture
def arm(project):
    def edited(**changes):
        project.edit(train={"prompts_per_step": 8, "max_tokens": 512, "gradient_checkpointing": True})
        return project.edit(task={"max_prompt_tokens": 512}).edit(**changes).store.study.arms["e0"]

    return edited


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mixtral", "gpt2"])
def test_the_shape_counts_a_models_weight_matrices(tmp_path, architecture):
    model = AutoModelForCausalLM.from_pretrained(tiny.make_policy(tmp_path, architecture))
    matrices = [
        w for name, w in model.named_parameters() if w.dim() > 1 and not name.endswith(("wpe.weight", ".gate.weight"))
    ]
    assert ModelShape.read(tmp_path / "config.json").parameters == sum(weight.numel() for weight in matrices)


def test_the_default_share_cannot_hold_a_4b_model_in_24_gb_and_the_planner_finds_one_that_can(arm):
    assert SHAPE.parameters == pytest.approx(4.02e9, rel=0.01)
    said = MemoryPlan(SHAPE, arm().changed({"resources.plan_memory": False}), 24, "vllm").describe()
    assert "vLLM needs" in said
    assert said.endswith("set resources.plan_memory: true")
    plan = plan_memory(SHAPE, arm(), 24, "vllm")
    assert not plan.faults
    assert plan.arm.engine.memory_share * 24 * 2**30 > 2 * SHAPE.parameters


def test_a_large_card_keeps_the_fastest_settings_and_a_smaller_one_never_gets_faster_ones(arm):
    plans = [plan_memory(SHAPE, arm(), card, "vllm") for card in (80, 40, 24, 22)]
    assert (plans[0].arm.train.micro_batch_size, plans[0].arm.engine.sleep) == (8, False)
    assert plans[-1].arm.engine.sleep
    assert all(plan.peak_gb <= plan.card_gb and not plan.faults for plan in plans)


def test_a_full_fine_tune_beside_vllm_does_not_fit_80_gb_and_the_remedy_does(arm):
    full = arm(adapter={"kind": "full"}, train={"beta": 0.02})
    said = MemoryPlan(SHAPE, full, 80, "vllm").describe()
    assert "engine.kind: server and resources.processes: 2 and resources.shard: true" in said
    assert not plan_memory(SHAPE, arm(resources={"processes": 2, "shard": True}), 80, "server").faults


def test_the_planner_keeps_what_the_arm_sets_and_whatever_would_change_the_result(arm):
    assert plan_memory(replace(SHAPE, experts=2), arm(), 16, "vllm").arm.train.micro_batch_size == 8
    assert plan_memory(SHAPE, arm(train={"loss_type": "bnpo"}), 16, "vllm").arm.train.micro_batch_size == 8
    fixed = arm(train={"micro_batch_size": 16, "max_lag": 1}, engine={"memory_share": 0.5})
    assert plan_memory(SHAPE, fixed, 16, "vllm").arm == fixed


def test_check_says_what_will_not_fit(project, cli, tmp_path):
    assert "GPU memory" not in cli("check", project.config)[1]
    config = tiny.make_policy(tmp_path / "large") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | QWEN3_4B))
    out = cli("check", project.edit(model=str(config.parent), resources={"plan_memory": False}).config)[1]
    assert "GPU memory of e0: will not fit in 24 GB" in out
    assert "80 GB" not in out
    out = cli("check", project.edit(resources={"plan_memory": True, "gpu_memory_gb": 24}).config)[1]
    assert "of 24 GB, micro-batches of" in out


def test_a_jobs_plan_reaches_the_vllm_on_each_processs_own_gpu(project, arm, monkeypatch):
    config = arm(resources={"plan_memory": True, "processes": 2}, engine={"kind": "vllm", "python": sys.executable})
    store = SimpleNamespace(config=config, store=project.store)
    monkeypatch.setattr(ModelShape, "read", lambda *_: SHAPE)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=22 * 2**30))
    monkeypatch.setattr("grpoflow.engines.vllm.server.require_compiler", lambda _: None)
    for name, value in {"CUDA_VISIBLE_DEVICES": "4,6", "LOCAL_RANK": "1", "VLLM_CACHE_ROOT": project.folder}.items():
        monkeypatch.setenv(name, str(value))
    planned, source = _planned(store, config, Shared()), fetch(store.config.model)
    spec = EngineSpec.of_policy(planned, source, None, None, None, project.folder / "log", project.folder / "scratch")
    with closing(VllmServer(planned.engine, spec)) as server:
        command, environment = server._command(source.folder, True), server._environment()
    assert {"--enable-sleep-mode", f"--gpu-memory-utilization={planned.engine.memory_share}"} <= set(command)
    assert planned.engine.memory_share > 0.4
    assert (environment["CUDA_VISIBLE_DEVICES"], environment.get("LOCAL_RANK")) == ("6", None)


def findings(out):
    return {line.split()[0]: line.split()[1] for line in out.splitlines()[2:] if line.strip()}


def test_doctor_passes_a_node_that_has_what_the_study_needs_and_pays_nothing(project, provider, cli):
    code, out, _ = cli("doctor", project.edit(judge=provider.judge()).config)
    assert (code, provider.requests) == (0, [])
    assert findings(out).items() >= {"GPU": "note", "locks": "ok", "judge": "ok"}.items()
    assert not project.results.exists()


def test_doctor_names_each_thing_to_fix(moon, cli, monkeypatch):
    mount = psutil.disk_partitions(all=True)[0]._replace(mountpoint=str(moon.folder), opts="rw,localflock")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    for name, value in {"CUDA_VISIBLE_DEVICES": "63", "CC": "no-such-compiler", "PATH": ""}.items():
        monkeypatch.setenv(name, value)
    judge = {"kind": "api", "model": "m", "base_url": f"http://127.0.0.1:{free_port()}", "api_key_env": None}
    moon.task("code", [{"prompt": "p", "tests": "assert f()"}])
    moon.edit(judge=judge, reward={"quality": 1}, engine={"kind": "vllm", "python": "no-such-python"})
    code, _, err = cli("doctor", moon.config)
    assert (code, err) == (2, "error: fix on this node: GPU, compiler, locks, sandbox, vLLM, judge\n")
