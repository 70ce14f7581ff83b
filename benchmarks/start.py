"""What comes before training: planning a large study, and preparing a million prompts.

python benchmarks/start.py [planning] [preparing]
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from grpoflow.models.fetch import pin
from grpoflow.pipeline.prepare import prepare
from grpoflow.store.layout import Store
from grpoflow.study.load import load_study
from grpoflow.system.machine import peak_memory_gb
from grpoflow.system.process import set_up_process

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBLEM = (
    "A shop sold {0} pencils on Monday and twice as many on Tuesday. On Wednesday it sold 7 fewer than on Tuesday, "
    "and on Thursday it was closed for stocktaking. How many pencils did the shop sell in those four days altogether?"
)


def planning(folder: Path) -> None:
    arms = {f"e{n}": {"reward": {"deviation": n / 10}} for n in range(10)}
    task = {"data": "data/story_prompts.jsonl"}
    study = {"model": MODEL, "results": str(folder / "results"), "seeds": [1, 2, 3, 4, 5], "task": task, "arms": arms}
    (folder / "study.yaml").write_text(json.dumps(study))
    command = [sys.executable, "-m", "snakemake", "--dry-run", "--configfile", str(folder / "study.yaml")]
    times = []
    for _ in range(4):
        started = time.perf_counter()
        subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
        times.append(f"{time.perf_counter() - started:.1f}")
    print(f"dry run of 10 arms and 5 seeds: {', '.join(times[1:])} s (must be under 5)")


def prepare_rows(folder: Path, rows: int) -> tuple[float, float]:
    set_up_process()
    with (folder / "rows.jsonl").open("w") as file:
        for n in range(rows):
            print(json.dumps({"question": PROBLEM.format(n), "answer": f"#### {5 * n - 7}"}), file=file)
    task = {"kind": "math", "data": str(folder / "rows.jsonl")}
    (folder / "study.yaml").write_text(
        json.dumps({"model": MODEL, "results": str(folder), "task": task, "arms": {"e0": {}}})
    )
    started = time.perf_counter()
    store = Store(load_study(folder / "study.yaml"))
    pin(store, MODEL)
    prepare(store, store.arm("e0").setup)
    return time.perf_counter() - started, peak_memory_gb()


def preparing(folder: Path) -> None:
    times = []
    for rows in (250_000, 1_000_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, memory = pool.submit(prepare_rows, folder, rows).result()
        times.append(seconds)
        print(f"preparing {rows:,} math problems: {seconds:.0f} s, {memory:.2f} GB")
    print(f"four times the rows take {times[1] / times[0]:.1f} times as long (a million must be under 120 s and 2 GB)")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["planning", "preparing"]:
        with tempfile.TemporaryDirectory() as scratch:
            {"planning": planning, "preparing": preparing}[part](Path(scratch))
