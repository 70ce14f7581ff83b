"""What an answer costs, as ratios from one run on an idle machine.

    python benchmarks/cost.py [width] [loop] [--against COMMIT] [--seeds N] [--keep FOLDER]

`width` runs the methods study as an earlier commit had it and as it is now. An interval's squared width falls in
proportion to the work, so the CPU seconds to reach a given width are in the ratio of seconds times squared width.
The study's own three seeds estimate a width poorly, so `--seeds` sets more. In a kept folder only the added seeds run.
`loop` times a tiny five-arm study, at first and after an edit, against one process that does the same stages.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import duckdb

import grpoflow

ROOT = Path(__file__).parents[1]
SNAKEMAKE = [sys.executable, "-m", "snakemake", "--cores", "all"]
REWARD = (
    "def reward(completions, bonus):\n    return [c.split().count('moon') + bonus * len(c) / {} for c in completions]"
)
#: The tests' harness runs the due stages by plain calls.
IN_ONE_PROCESS = """
from pathlib import Path
from grpoflow.system.process import set_up_process
set_up_process()
from harness import Project
project = Project.existing(Path.cwd()).share("train", "sample", "score")
project.update()
project.report()
"""


def timed(command: list[str], folder: Path, *python_path: Path) -> tuple[float, float]:
    """Seconds by the clock, and CPU seconds of all its processes."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, python_path))}
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])


def methods_study(folder: Path, commit: str, seeds: int) -> tuple[float, dict[str, float]]:
    """Its CPU seconds, and each contrast's half-width. Both commits' scores go through the same statistics."""
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)
    study = folder / "config/methods.yaml"
    study.write_text(re.sub(r"(?m)^seeds: .*", f"seeds: {list(range(11, 11 + seeds))}", study.read_text()))
    clock, cpu = timed([*SNAKEMAKE, "--configfile", "config/methods.yaml"], folder, folder / "workflow")
    with duckdb.connect(folder / "results-methods/study.duckdb", read_only=True) as db:
        scores = db.sql("FROM test_prompt_metrics WHERE metric = 'accuracy' AND step > 0 ORDER BY ALL").df()
        phases = db.sql(
            """SELECT round(sum(sample_seconds)), round(sum(update_seconds)), round(sum(reward_seconds)),
            (SELECT round(sum(eval_seconds)) FROM runs) FROM steps"""
        ).fetchall()[0]
    widths = {row.arm: (row.high - row.low) / 2 for row in grpoflow.compare(scores, "grpo").itertuples()}
    print(f"{commit}: {cpu:.0f} CPU s in {clock:.0f} s; in all runs, sample, update, reward, evaluation: {phases}")
    print("  half-widths:", ", ".join(f"{arm} {value:.3f}" for arm, value in widths.items()), flush=True)
    return cpu, widths


def width(folder: Path, against: str, seeds: int) -> None:
    cpu, widths = methods_study(folder / "now", "HEAD", seeds)
    old_cpu, old_widths = methods_study(folder / "old", against, seeds)
    variance = geometric_mean((widths[arm] / old_widths[arm]) ** 2 for arm in widths)
    print(f"CPU seconds {cpu / old_cpu:.2f}x, squared width {variance:.2f}x")
    print(f"CPU seconds for a given width: {variance * cpu / old_cpu:.2f}x (at most 0.5)")


def loop(folder: Path) -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    import tiny
    from harness import Project

    models, seconds = tiny.make_models(folder / "models"), {}
    for name, command in (("workflow", SNAKEMAKE), ("one process", [sys.executable, "-c", IN_ONE_PROCESS])):
        project = Project(folder / name, models)
        project.task("custom", [{"prompt": each} for each in tiny.PROMPTS], reward={"r.py:reward": {"bonus": 0}})
        arms = {f"e{n}": {"task": {"reward": {"r.py:reward": {"bonus": n}}}} for n in range(1, 5)}
        project.edit(arms=arms, seeds=[1, 2, 3], resources={"runs_per_job": "auto", "threads": None})
        for edit, divisor in (("at first", 100), ("after an edit", 200)):
            (project.folder / "r.py").write_text(REWARD.format(divisor))
            seconds[f"{name}, {edit}"] = timed(command, project.folder, ROOT / "workflow", ROOT / "tests")[0]
    print(json.dumps({name: round(value, 1) for name, value in seconds.items()}))
    for edit in ("at first", "after an edit"):
        print(f"{edit}: {seconds[f'workflow, {edit}'] / seconds[f'one process, {edit}']:.2f}x one process (at most 2)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["width", "loop"])
    parser.add_argument("--against", default="28fd714", metavar="COMMIT")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave the studies' results here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if "width" in args.parts:
            width(args.keep or Path(scratch), args.against, args.seeds)
        if "loop" in args.parts:
            loop(args.keep or Path(scratch))


if __name__ == "__main__":
    main()
