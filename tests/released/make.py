"""Freezes what a release offers and stores. Run it with that release's package and tests on the path:

    git worktree add ../release COMMIT
    PYTHONPATH=../release/workflow:../release/tests python tests/released/make.py COMMIT

It writes `COMMIT.json`, the release's public surface, and `COMMIT.tar.xz`, a study folder with its results. The models
are in a Hub cache inside the folder, and every path is relative, so that the folder works wherever it is unpacked.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import duckdb
import typer
from grpoflow.config.passthrough import PASSED

import grpoflow
import tiny
from grpoflow.cli import app
from grpoflow.commands.init import init
from grpoflow.config.settings import StudyFile
from harness import BIN, wait_for
from mock_provider import KEY, MockProvider

ENVIRONMENT = {"HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": "1", "MOCK_JUDGE_KEY": KEY, "CUDA_VISIBLE_DEVICES": ""}
ARMS = {
    "lora": {},
    "reft": {"adapter": {"kind": "loreft", "position": "f2+l2"}, "train": {"beta": 0.05}},
    "full": {"adapter": {"kind": "full"}, "train": {"learning_rate": 0.001}},
}
KILLED = {"killed": {"reward": {"deviation": 0.5}, "train": {"warmup_steps": 3}}}


def surface():
    package = Path(grpoflow.__file__).parent
    rules = "".join(path.read_text() for path in sorted(grpoflow.BUNDLE.glob("rules/*.smk")))
    return {
        "schema": StudyFile.model_json_schema(),
        "trl": sorted(PASSED),
        "commands": {
            name: [[parameter.opts, parameter.required, parameter.default] for parameter in command.params]
            for name, command in typer.main.get_command(app).commands.items()
        },
        "rules": re.findall(r"^rule (\w+):", rules, re.MULTILINE),
        "make": re.search(r"\.PHONY: (.*)", (package.parents[1] / "Makefile").read_text())[1].split(),
    }


def into_hub(name, make):
    repository = Path("hub", "models--" + name.replace("/", "--"))
    make(repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    return name


def write_study(provider, arms, results="results"):
    policy, embedder = "tiny/policy", "tiny/embedder"
    study = {
        "model": policy,
        "embedder": embedder,
        "results": results,
        "task": {"data": "prompts.jsonl", "system": None, "template": "{prompt}", "min_words": 3, "min_sentences": 0},
        "adapter": {"rank": 4},
        "judge": provider.judge(provider="mock"),
        "train": {"steps": 4, "max_tokens": 16, "temperature": 1.0, "learning_rate": 0.01, "save_every": 2},
        "eval": {"every": 2, "prompts": 3, "test_prompts": 3, "samples": 4},
        "resources": {"threads": 1},
        "arms": arms,
    }
    study["eval"]["judge"] = {
        "kind": "embedded",
        "weights": tiny.make_judge_weights(Path("w.json"), embedder, policy).name,
    }
    Path("config/config.yaml").write_text(json.dumps(study, indent=1))


def snakemake(*targets):
    return subprocess.Popen([BIN / "snakemake", *targets, "--cores", "2"], start_new_session=True)


def make_study(provider):
    """Three arms that ended, one killed during step 4 with its checkpoint at 2, and what the release makes of both."""
    init(Path())
    into_hub("tiny/policy", tiny.make_policy)
    into_hub("tiny/embedder", tiny.make_embedder)
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in tiny.PROMPTS))
    write_study(provider, ARMS)
    assert snakemake().wait() == 0
    write_study(provider, ARMS | KILLED)
    before, provider.delay = set(Path().glob("results/store/runs/*/4/steps/000003.json")), 1.0
    controller = snakemake("results/killed/final")
    wait_for(lambda: set(Path().glob("results/store/runs/*/4/steps/000003.json")) - before)
    os.killpg(controller.pid, signal.SIGKILL)

    provider.delay, longer = (
        0.0,
        {name: {**arm, "train": {**arm.get("train", {}), "steps": 6}} for name, arm in ARMS.items()},
    )
    write_study(provider, longer | KILLED, "unbroken")
    assert snakemake("--until", "train").wait() == 0
    for final in Path().glob("unbroken/*/seed-42/final"):
        Path("expected").mkdir(exist_ok=True)
        shutil.copy(next(final.glob("*.safetensors")), f"expected/{final.parts[1]}.safetensors")

    write_study(provider, ARMS)
    with duckdb.connect("results/study.duckdb", read_only=True) as db:
        assert db.execute("SELECT count(*) FROM runs WHERE status = 'finished'").fetchall() == [(len(ARMS),)]
    shutil.rmtree("results/logs")
    for pin in Path().glob("results/store/models/*.json"):  # the only files with absolute paths
        written = pin.stat()
        pin.write_text(pin.read_text().replace(f"{Path.cwd()}/", ""))
        os.utime(pin, ns=(written.st_atime_ns, written.st_mtime_ns))


def anonymous(member):
    member.uname = member.gname = ""
    return member


if __name__ == "__main__":
    stem = Path(__file__).absolute().with_name(sys.argv[1])
    stem.with_suffix(".json").write_text(json.dumps(surface()) + "\n")
    with tempfile.TemporaryDirectory() as folder, MockProvider() as running, patch.dict(os.environ, ENVIRONMENT):
        os.chdir(folder)
        make_study(running)
        with tarfile.open(stem.with_suffix(".tar.xz"), "w:xz") as archive:
            kept = (
                "Snakefile",
                "config/config.yaml",
                "profiles",
                "hub",
                "prompts.jsonl",
                "w.json",
                "results",
                "expected",
            )
            for name in kept:
                archive.add(name, filter=anonymous)
