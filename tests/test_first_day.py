"""Faults of a first day on a GPU cluster, as far as a machine without a GPU shows them."""

import errno
import gc
import os
import subprocess
import sys
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import Timeout
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Gemma3Config

import grpoflow
import tiny
from grpoflow.core.records import Example
from grpoflow.engines.vllm.extension.grpoflow_worker import PositionedLora
from grpoflow.errors import UserError
from grpoflow.models import loading
from grpoflow.models.device import compiler_fault
from grpoflow.models.fetch import fetch
from grpoflow.models.renderer import Renderer
from grpoflow.pipeline import jobs
from grpoflow.pipeline.slurm import StatusReader
from grpoflow.system import locks


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS"])
def test_a_job_that_cannot_use_its_gpu_fails_unless_the_study_allows_the_cpu(project, monkeypatch, variable):
    monkeypatch.setenv(variable, "63")
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("a model was loaded"))
    with pytest.raises(UserError, match=r"was given a GPU on .* and cannot use it: .*resources\.cpu_fallback"):
        project.run("train")
    monkeypatch.undo()
    monkeypatch.setenv(variable, "63")
    assert project.edit(resources={"cpu_fallback": True}).run("train").outcome()["hardware"]["device"] == "cpu"
    with pytest.raises(UserError, match="cannot use it"):
        project.edit(resources={"cpu_fallback": False}).run("sample")


def test_a_missing_compiler_or_header_is_named(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\necho {tmp_path}\n")
    python.chmod(0o755)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "no C compiler (no-such-compiler)" in compiler_fault(python)
    monkeypatch.setenv("CC", "sh")
    assert "has no Python.h" in compiler_fault(python)
    (tmp_path / "Python.h").touch()
    assert compiler_fault(python) is None


def test_a_chat_template_always_sees_the_same_date(tmp_path):
    template = "Today is {{ strftime_now('%d %b %Y') }}. " + tiny.CHAT_TEMPLATE
    (tiny.make_policy(tmp_path) / "chat_template.jinja").write_text(template)
    renderer = Renderer(fetch(str(tmp_path)), None)
    renderer.tokenizer.add_tokens(["2024."])
    assert renderer.tokenizer.convert_tokens_to_ids("2024.") in renderer.render([Example("", "cat")])[0]


def test_smoke_frees_the_trainer_before_it_evaluates(moon, cli, monkeypatch):
    loaded, alive, real = [], [], loading.load_causal_lm

    def load(*args, **options):
        alive.append([weight() is not None for weight in loaded])
        model = real(*args, **options)
        loaded.append(weakref.ref(model.get_input_embeddings().weight))
        return model

    monkeypatch.setattr(loading, "load_causal_lm", load)
    gc.disable()
    try:
        assert cli("smoke", moon.edit(resources={"nodes": 2, "shard": True}).config)[0] == 0
    finally:
        gc.enable()
    assert alive == [[], [False]]


def test_a_preempted_job_counts_as_ended_unless_slurm_requeues_it():
    read = StatusReader()
    assert read({"1": "PREEMPTED", "2": "PREEMPTED", "3": "CANCELLED by 1000"})["3"] == "CANCELLED"
    assert read({"1": "PREEMPTED", "2": "PENDING"}) == {"1": "CANCELLED", "2": "PENDING"}
    assert read({"2": "PREEMPTED"}) == {"2": "PREEMPTED"}


HOLDER = """
import errno, fcntl, pathlib, socket, sys, time
def flock(*_): raise OSError(errno.ENOSYS, "no flock")
fcntl.flock, socket.gethostname = flock, lambda: "another-node"
from grpoflow.system import locks
locks.MARKER_LIFETIME = 1.0
with locks.lease(pathlib.Path(sys.argv[1])):
    print(flush=True)
    time.sleep(60)
"""


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_lock_holds_while_its_process_lives_and_clears_after_a_kill(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(locks, "MARKER_LIFETIME", 1.0)
    path, file = tmp_path / "run", tmp_path / ".run.lock"
    with subprocess.Popen([sys.executable, "-c", HOLDER, path], stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            time.sleep(1.2)
            assert locks.is_leased(path)
            with pytest.raises(Timeout):
                locks.acquire(file, wait=False)
        finally:
            holder.kill()
    time.sleep(1.1)
    assert not locks.is_leased(path)
    locks.acquire(file, wait=False).release()


def test_two_studies_claim_gpus_in_one_place(project, twin, monkeypatch):
    monkeypatch.setenv(jobs.SHARED_MACHINE_VARIABLE, "1")
    monkeypatch.setenv("GRPOFLOW_SERVER_GPUS", "")
    cards, taken = f"GPU-{os.getpid()}a,GPU-{os.getpid()}b", []
    monkeypatch.setattr(jobs.gpus, "CLAIMS", project.folder.parent)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cards)
    with jobs._gpus(project.store, "train", "e0.seed-42", [("e0", 42)]):
        taken.append(os.environ["CUDA_VISIBLE_DEVICES"])
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cards)
        with jobs._gpus(twin.store, "train", "e0.seed-42", [("e0", 42)]):
            taken.append(os.environ["CUDA_VISIBLE_DEVICES"])
    assert taken == cards.split(",")


def make_gemma(folder):
    words = tiny.tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {**sizes, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": len(words), "eos_token_id": 1}
    config = Gemma3Config(text_config=text, vision_config={**sizes, "image_size": 16, "patch_size": 8})
    config.mm_tokens_per_image = 4
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("targets", [None, ["q_proj"]])
def test_a_lora_leaves_the_vision_tower_alone_and_a_stored_one_keeps_its_targets(moon, tmp_path, monkeypatch, targets):
    def towers(seed):
        final = Path(moon.results, "e0", f"seed-{seed}", "final")
        grpoflow.load(final)
        return {"vision" in name for name in load_file(final / "adapter_model.safetensors")}

    moon.edit(model=make_gemma(tmp_path / "gemma"), adapter={"target_modules": targets}, train={"steps": 2})
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("grpoflow.adapters.lora.Lora._other_modalities", lambda *_: [])
        moon.run("train")
    moon.edit(seeds=[42, 1], train={"steps": 4}).run("train", "sample")
    assert (towers(42), towers(1)) == ({True, False}, {False})


def test_an_adapter_on_a_4_bit_base_stays_float32(moon):
    moon.edit(train={"load_in_4bit": True, "dtype": "bfloat16", "steps": 1}).run("train")
    weights = load_file(moon.results / "e0/seed-42/final/adapter_model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.float32}


def test_the_vllm_extension_masks_a_prompt_that_is_read_in_pieces():
    """Three rows: tokens 0 and 1 of a prompt of 5, tokens 2 to 4 of another, and a sampled token."""
    worker, scheduled = PositionedLora(), np.array([2, 3, 1])
    batch = SimpleNamespace(num_computed_tokens_cpu=np.array([0, 2, 5, 9]), num_prompt_tokens=np.array([5, 5, 5, 9]))
    batch.make_lora_inputs = lambda scheduled, _: ((), (7,) * scheduled.sum(), set())
    worker.model_runner = SimpleNamespace(input_batch=batch)
    worker.limit_lora_to_prompt("1", "2")
    assert batch.make_lora_inputs(scheduled, None)[1] == (7, 0, 0, 7, 7, 0)
