"""A study in one job, against a job for each run and against stock TRL, as ratios from one run on an idle machine.

    python benchmarks/study.py [jobs] [stock] [--device cpu] [--runs 9] [--random-weights BILLIONS] [--steps 20]

`jobs` times the `snakemake` command from its start to its report. `stock` times it up to the last trained adapter.
Times for a step leave out each run's first, and are per generated token.
"""

import argparse
import json
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import speed

from grpoflow.commands.stock_trl import Metrics
from grpoflow.models.fetch import fetch
from grpoflow.store.formats import read_record
from grpoflow.store.layout import Store
from grpoflow.study.load import load_study
from grpoflow.system import gpus
from grpoflow.system.process import set_up_process

DEFAULT_SIZES = speed.SIZES | {"max_tokens": 72, "temperature": 0.9, "beta": 0.0}
STORIES = {
    "task": {
        "kind": "story",
        "data": str(speed.ROOT / "data/story_prompts.jsonl"),
        "template": "Write a story in one sentence about this: {prompt}",
        "min_words": 10,
        "min_sentences": 1,
    },
    "train": {"steps": 3, "prompts_per_step": 2, "group_size": 8, "max_tokens": 48},
    "eval": {"prompts": 4, "test_prompts": 4, "samples": 4},
    "arms": {"e0": {}, "e1": {"reward": {"deviation": 0.5}}, "e2": {"reward": {"coverage": 0.5}}},
}


def shaped(study: Metrics, runs: int) -> Metrics:
    """Three arms if that divides the runs, and else one."""
    arms = dict(list(study["arms"].items())[: 1 if runs % 3 else 3])
    return study | {"arms": arms, "seeds": list(range(1, 1 + runs // len(arms)))}


def own_reward(folder: Path, steps: int) -> Metrics:
    """The reward that stock TRL is given too. The arms differ, so that they share no more than their first batch."""
    arms = {f"e{index}": {"train": {"learning_rate": rate}} for index, rate in enumerate((1e-5, 2e-5, 3e-5))}
    study = {"task": speed.custom_task(folder), "train": DEFAULT_SIZES | {"steps": steps}, "arms": arms}
    return study | {"eval": STORIES["eval"]}


def command(folder: Path, label: str, study: Metrics, runs_per_job: object, *targets: str) -> Metrics:
    """Run the workflow in a fresh results folder."""
    file = folder / f"{label}.yaml"
    file.write_text(json.dumps(study | {"results": str(folder / label), "resources": {"runs_per_job": runs_per_job}}))
    snakemake = [shutil.which("snakemake", path=Path(sys.executable).parent), *targets, "--cores", "all"]
    began = time.perf_counter()
    done = subprocess.run([*snakemake, "--configfile", file], cwd=speed.ROOT, capture_output=True, check=False)
    seconds = time.perf_counter() - began
    if done.returncode:
        sys.exit(done.stderr.decode())
    store = Store(load_study(file))
    runs = [store.arm(name).run(seed) for name, seed in store.study.runs]
    rows = study["train"]["prompts_per_step"] * study["train"]["group_size"]
    steps = [step | {"tokens": step["tokens"] * rows} for run in runs for step in run.history(run.steps, first=2)]
    return summary(label, seconds, steps, max(read_record(run.outcome)["peak_memory_gb"] for run in runs))


def stock_scripts(folder: Path, study: Metrics) -> Metrics:
    """One process after another, each with one run's learning rate, seed and prompts."""
    began, steps, memory = time.perf_counter(), [], 0.0
    for name, arm in study["arms"].items():
        for seed in study["seeds"]:
            work = (folder / f"stock-{name}-{seed}", study["model"], False, study["train"] | arm["train"], seed)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                (_, *later), peak = pool.submit(speed.with_memory, speed.stock_steps, *work).result()
            steps, memory = steps + later, max(memory, peak)
    return summary("stock", time.perf_counter() - began, steps, memory)


def summary(label: str, seconds: float, steps: list[Metrics], memory: float) -> Metrics:
    tokens = sum(step["tokens"] for step in steps)
    phases = {name: 1000 * sum(step.get(name, 0) for step in steps) / tokens for name in speed.PHASES}
    shown = ", ".join(f"{name.removesuffix('_seconds')} {value:.1f}" for name, value in phases.items())
    print(
        f"{label}: {seconds:.0f} s; {tokens / len(steps):.0f} tokens a step; ms a token: {shown}; peak {memory:.1f} GB"
    )
    return {"seconds": seconds, "per_token": phases["seconds"], "memory": memory}


def run(folder: Path, args: Any, model: str) -> None:
    if "jobs" in args.parts:
        # A model with random weights passes no gate, so no row of a story would have a gradient.
        study = shaped(own_reward(folder, 3) if args.random_weights else STORIES, args.runs) | {"model": model}
        ours, peer = command(folder, "shared", study, args.runs), command(folder, "separate", study, 1)
        print(f"  command, against a job for each run: {peer['seconds'] / ours['seconds']:.2f}x (must reach 1.5)")
        print(f"  step, against a job for each run: {peer['per_token'] / ours['per_token']:.2f}x (must reach 1.25)")
        print(f"  peak memory, against one run: {ours['memory'] / peer['memory']:.2f}x (at most 1.5)")
    if "stock" in args.parts:
        study = shaped(own_reward(folder, args.steps), args.runs) | {"model": model}
        results = [f"{folder}/trained/{arm}/seed-{seed}/final" for arm in study["arms"] for seed in study["seeds"]]
        ours, peer = command(folder, "trained", study, args.runs, *results), stock_scripts(folder, study)
        must = "must reach 4 with AVX-512, and 2.7 with AVX2"
        print(f"  command, against stock TRL: {peer['seconds'] / ours['seconds']:.2f}x ({must})")
        print(f"  step, against stock TRL: {peer['per_token'] / ours['per_token']:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["jobs", "stock"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-weights", type=float, metavar="BILLIONS", help="a Llama of this size in its place")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--steps", type=int, default=20, help="of each run, against stock TRL")
    args = parser.parse_args()
    if args.device == "cuda" and not gpus.visible():
        parser.error("there is no GPU")
    set_up_process()
    del os.environ["THP_MEM_ALLOC_ENABLE"]  # each contender inherits only the variables that quieten the libraries
    gpus.use([] if args.device == "cpu" else gpus.visible(), 1)
    import torch

    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    print(torch.cuda.get_device_name() if gpus.visible() else cpu)
    fetch(args.model)
    with tempfile.TemporaryDirectory() as name:
        folder, size = Path(name), args.random_weights
        run(folder, args, speed.random_model(folder / "model", args.model, size) if size else args.model)


if __name__ == "__main__":
    main()
