"""`grpoflow doctor --gpu`: trains a random Qwen3 in every way that differs on a GPU, and checks the results."""

import functools
import json
import logging
import platform
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from grpoflow import __version__
from grpoflow.cohort import Cohort
from grpoflow.commands import stock_trl
from grpoflow.commands.doctor import FIX, NOTE, OK, Finding
from grpoflow.commands.references import Referenced
from grpoflow.config.engines import EngineConfig
from grpoflow.engines.spec import find_vllm
from grpoflow.errors import UserError
from grpoflow.models import loading
from grpoflow.models.device import gpu_fault
from grpoflow.models.fetch import pin
from grpoflow.pipeline.grouping import on_cpu
from grpoflow.pipeline.prepare import prepare
from grpoflow.planning.memory import GB, MemoryPlan
from grpoflow.planning.model_shape import ModelShape
from grpoflow.store.formats import read_record
from grpoflow.store.layout import Store
from grpoflow.store.run import Run
from grpoflow.study.load import load_study
from grpoflow.system import gpus, machine
from grpoflow.system.files import remove
from grpoflow.system.usercode import load_named
from grpoflow.train.stage import train

FILE = Path("grpoflow-doctor.json")
_VOCABULARY, _HEAD_SIZE, _SEED, _STEPS = 151_936, 128, 1, 3
#: On a GPU the model has 8 blocks of Qwen3-0.6B, and its completions are also long enough to reach TRL's Triton head.
_ON_GPU = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 8, "num_attention_heads": 16}
_ON_CPU = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
#: The greatest mean error of a token's log-probability, and the greatest relative error of a gradient.
_TOLERANCES = {torch.float32: (1e-4, 1e-3), torch.bfloat16: (0.05, 0.15)}
_REWARD = """
import os, signal, sys

def reward(completions, trainer_state, **_):
    if sys.argv[-1].endswith("killed.yaml") and trainer_state.global_step == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return [sum(map(ord, str(each))) % 7 for each in completions]
"""
_JOB = f"import sys, pathlib, {__name__} as proof; proof._train(pathlib.Path(sys.argv[1]), [('arm', {_SEED})])"
_VARIANTS: dict[str, dict[str, Any]] = {
    "CUDA graphs": {"engine": {"cuda_graphs": True}},
    "float32 with KL": {"train": {"dtype": "float32", "beta": 0.02}},
    "full fine-tuning": {"adapter": {"kind": "full"}, "train": {"beta": 0.02}},
    "a prefill LoRA": {"adapter": {"position": "prefill"}, "train": {"gradient_checkpointing": True}},
    "LoReFT": {"adapter": {"kind": "loreft", "position": "f2+l2"}},
    "minibatches with top-p": {"method": "gspo", "train": {"top_p": 0.9, "top_k": 20, "float32_head": True}},
    "lag": {"train": {"max_lag": 1}},
}
_SYNCS = ("lora_swap", "in_place", "transfer", "restart")


def prove(store: Store | None) -> None:
    """Print each check as it ends. A study is only asked for the Python in which its vLLM is installed."""
    if fault := gpu_fault():
        raise UserError(f"{fault}; run grpoflow doctor without --gpu first")
    gpus.use(gpus.visible()[:1], 1)
    logging.getLogger("grpoflow").setLevel(logging.WARNING)
    has_gpu = torch.cuda.is_available()
    device = torch.cuda.get_device_name() if has_gpu else f"the CPU ({torch.backends.cpu.get_cpu_capability()})"
    print(f"On {device}." if has_gpu else f"There is no GPU, so this runs at a small size on {device}.")
    versions = {name: version(name) for name in ("torch", "transformers", "trl", "peft")}
    versions |= {"grpoflow": __version__, "python": platform.python_version(), "cuda": str(torch.version.cuda)}
    checks: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory(prefix="grpoflow-doctor-") as folder:
        python = next((arm.engine.python for arm in store.study.arms.values()), None) if store else None
        for name, check in _Proof(Path(folder), has_gpu, python).checks().items():
            began, frames = time.monotonic(), []
            try:
                finding = check()
            except Exception as error:
                finding = Finding(FIX, f"{type(error).__name__}: {error!s:.2000}")
                frames = [
                    f"{Path(each.filename).name}:{each.lineno}" for each in traceback.extract_tb(error.__traceback__)
                ]
            text = finding.text.replace(folder, "…").replace(str(Path.home()), "~")
            print(f"{finding.state:4} {name}: {text}", flush=True)
            seconds = round(time.monotonic() - began, 1)
            checks.append({"name": name, "state": finding.state, "text": text, "seconds": seconds, "frames": frames})
            FILE.write_text(
                json.dumps({"format": 1, "device": device, "versions": versions, "checks": checks}, indent=1)
            )
            loading.free_memory()
    print(f"{FILE} holds these results, and can be sent to grpoflow's developers.")
    if failed := [check["name"] for check in checks if check["state"] == FIX]:
        raise UserError(f"these checks failed: {', '.join(failed)}")


def _train(file: Path, runs: Sequence[tuple[str, int]]) -> list[Run]:
    store = Store(load_study(file))
    with Cohort(store, runs) as cohort:
        train(cohort)
    return [Store(store.study).arm(name).run(seed) for name, seed in runs]


def _random_model(folder: Path, sizes: dict[str, int]) -> None:
    words = {f"w{number}": number for number in range(_VOCABULARY)}
    core = Tokenizer(models.WordLevel(words, "w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0", pad_token="w0").save_pretrained(folder)
    heads = {"head_dim": _HEAD_SIZE, "num_key_value_heads": sizes["num_attention_heads"] // 2}
    # The logits then have a standard deviation of about 1, so that a wrong kernel shows in them.
    spread = {"initializer_range": sizes["hidden_size"] ** -0.5, "tie_word_embeddings": True}
    config = Qwen3Config(
        vocab_size=_VOCABULARY, eos_token_id=0, max_position_embeddings=512, **sizes, **heads, **spread
    )
    torch.manual_seed(0)
    with loading.device():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


class _Proof:
    """Each check has a study of its own, on one model."""

    def __init__(self, folder: Path, has_gpu: bool, vllm_python: str | None) -> None:
        self._folder, self._has_gpu, self._vllm = folder, has_gpu, EngineConfig(python=vllm_python)
        self._gap, self._gradient_error = _TOLERANCES[loading.dtype()]
        self._sizes = {"steps": _STEPS, "prompts_per_step": 2, "temperature": 1.0, "learning_rate": 1e-5, "beta": 0.0}
        self._sizes |= {"group_size": 8, "max_tokens": 64} if has_gpu else {"group_size": 4, "max_tokens": 4}
        self._prompts = [" ".join(f"w{7 * row + word + 2}" for word in range(5 + row % 9)) for row in range(30)]
        _random_model(folder / "model", _ON_GPU if has_gpu else _ON_CPU)
        (folder / "reward.py").write_text(_REWARD)
        (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in self._prompts))

    def checks(self) -> dict[str, Callable[[], Finding]]:
        """Memory comes first, while the process's peak is still that of one run."""
        found: dict[str, Callable[[], Finding]] = {"memory": self._memory, "speed": self._speed}
        for path in ("general", "fused", "graphed", "grouped"):
            found[f"the {path} decoder"] = functools.partial(self._decoder, path)
        found |= {"the gradient": self._gradient, "a kill": self._kill, "two runs on one base": self._two_runs}
        found |= {name: functools.partial(self._variant, name, arm) for name, arm in _VARIANTS.items()}
        if not find_vllm(self._vllm):
            return found | {"vLLM": lambda: Finding(NOTE, "it is not installed, so its sync modes were not tried")}
        for sync in (sync for sync in _SYNCS if self._has_gpu or sync != "transfer"):
            engine = {"kind": "vllm", "sync": sync, "python": self._vllm.python, "args": ["--enforce-eager"]}
            found[f"vLLM by {sync}"] = functools.partial(self._variant, sync, {"engine": engine})
        return found

    def _study(self, name: str, arm: dict[str, Any] | None = None) -> Path:
        folder, file = self._folder, self._folder / f"{name}.yaml"
        task = {"kind": "custom", "data": f"{folder}/rows.jsonl", "reward": f"{folder}/reward.py:reward"}
        study = {"model": f"{folder}/model", "results": f"{folder}/{name}", "seeds": [_SEED, _SEED + 1]}
        settings = {"train": self._sizes | {"save_every": _STEPS}, "engine": {"kind": "torch"}, "arms": {"arm": arm}}
        file.write_text(json.dumps(study | settings | {"task": task | {"max_prompt_tokens": 32}}))
        store = Store(load_study(file))
        pin(store, f"{folder}/model")
        prepare(store, store.arm("arm").setup)
        return file

    @functools.cached_property
    def _plain(self) -> Run:
        return _train(self._study("plain"), [("arm", _SEED)])[0]

    @functools.cached_property
    def _referenced(self) -> Referenced:
        return Referenced(Store(load_study(self._study("referenced"))), "arm", _SEED, self._folder / "adapter")

    def _memory(self) -> Finding:
        if self._has_gpu:
            torch.cuda.reset_peak_memory_stats()
        peak = read_record(self._plain.outcome)["peak_memory_gb"] * 1e9 / GB
        arm = load_study(self._folder / "plain.yaml").arms["arm"]
        shape, room = ModelShape.read(self._folder / "model/config.json"), machine.memory_mb() * 1e6 / GB
        planned = MemoryPlan(shape, arm if self._has_gpu else on_cpu(arm), room, "torch").peak_gb
        return Finding(
            OK if peak <= planned else FIX, f"a run peaks at {peak:.2f} GB, and the planner says {planned:.2f}"
        )

    def _speed(self) -> Finding:
        file = f"{self._folder}/reward.py"
        given = (self._prompts, load_named(f"{file}:reward", {file: _REWARD}), self._sizes, f"{self._folder}/stock")
        steps = (self._plain.history(_STEPS), stock_trl.train(f"{self._folder}/model", *given, vllm=False))
        ours, theirs = (fmean(step["seconds"] for step in own[1:]) for own in steps)
        return Finding(NOTE, f"a step takes {ours:.2f} s, and {theirs:.2f} s in stock TRL")

    def _decoder(self, path: str) -> Finding:
        return _within("its log-probabilities' error against float32", self._referenced.decoder_error(path), self._gap)

    def _gradient(self) -> Finding:
        error = self._referenced.gradient_error()
        del self._referenced
        return _within("its relative error against float32", error, self._gradient_error)

    def _kill(self) -> Finding:
        file = self._study("killed", {"train": {"save_every": 1}})
        job = subprocess.run([sys.executable, "-P", "-c", _JOB, file], capture_output=True, text=True, check=False)
        run = Store(load_study(file)).arm("arm").run(_SEED)
        if job.returncode != -signal.SIGKILL or run.saved_steps()[-1:] != [2]:
            return Finding(FIX, f"the job ended with code {job.returncode} before its kill: {job.stderr[-500:]}")
        before, [run] = run.history(2), _train(file, [("arm", _SEED)])
        is_same = run.weights_digest(_STEPS) == self._plain.weights_digest(_STEPS)
        if run.history(2) != before or not (is_same or self._has_gpu):  # a GPU's sums vary in their order
            return Finding(FIX, "the run did not go on from its checkpoint as an unbroken one does")
        return self._sound([run], f"it went on, to {'the same' if is_same else 'other'} bytes as an unbroken run; ")

    def _two_runs(self) -> Finding:
        return self._sound(_train(self._study("two"), [("arm", _SEED), ("arm", _SEED + 1)]))

    def _variant(self, name: str, arm: dict[str, Any]) -> Finding:
        try:
            return self._sound(_train(self._study(name, arm), [("arm", _SEED)]))
        finally:
            remove(self._folder / name)

    def _sound(self, runs: Sequence[Run], remark: str = "") -> Finding:
        """Whether some runs have finished and learned, with a sampler that agrees with the learner."""
        for run in runs:
            if reason := read_record(run.outcome)["reason"]:
                return Finding(FIX, reason)
            if not any(step["weight_change"] for step in run.history(_STEPS)):
                return Finding(FIX, "no weight has moved")
        gap = max(step["logprob_gap"] or 0 for run in runs for step in run.history(_STEPS))
        return _within(f"{remark}the gap between sampler and learner", gap, self._gap)


def _within(what: str, value: float, limit: float) -> Finding:
    return Finding(OK if value <= limit else FIX, f"{what} is {value:.2g}, and may be {limit:g}")
