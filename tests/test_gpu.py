"""`grpoflow doctor --gpu`, on a GPU if there is one. The other tests hide it, so these start processes."""

import json
import subprocess
import sys

import pytest

from grpoflow.system import gpus


@pytest.mark.processes
def test_the_proof_passes_and_leaves_a_file_without_paths(project, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    project.call("grpoflow", "doctor", "--gpu")
    text = (project.folder / "grpoflow-doctor.json").read_text()
    states = {check["name"]: check["state"] for check in json.loads(text)["checks"]}
    assert {name for name, state in states.items() if state != "ok"} <= {"speed", "vLLM"}
    assert {"memory", "the graphed decoder", "the gradient", "a kill", "two runs on one base"} < states.keys()
    assert "/" not in text


SEND = """
import pickle, subprocess, sys, torch
from grpoflow.engines.vllm.transfer import ipc_handles
weight = torch.arange(6, device="cuda", dtype=torch.bfloat16)
subprocess.run([sys.executable, "-c", sys.argv[1]], input=pickle.dumps(ipc_handles([weight])), check=True)
"""
RECEIVE = """
import pickle, sys, torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor
[handle] = pickle.loads(sys.stdin.buffer.read())
print(rebuild_cuda_tensor(*handle[str(torch.cuda.get_device_properties(0).uuid)]).sum().item())
"""


@pytest.mark.gpu
def test_another_process_reads_a_weight_by_its_ipc_handle(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if not gpus.visible():
        pytest.skip("there is no GPU")
    assert subprocess.check_output([sys.executable, "-c", SEND, RECEIVE], text=True).strip() == "15.0"
