"""Writes `COMMIT-settings.tar.xz`, a study folder whose arms use the settings of commit 28fd714. Run it like `make.py`.

Beside the study that ran last, its store holds a run of an earlier learning rate, which no file describes any more.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from make_local import FILES, TASK, without_owner

import tiny
from grpoflow.commands.init import init
from harness import BIN

MORE_FILES = {
    "game.py": tiny.GAME,
    "words.py": "HINT = 'king'\n",
    "metric.py": "def letters(completions, **_):\n    return list(map(len, completions))\n",
    "late.py": "def late(completions, trainer_state, **_):\n"
    "    return [c.count('moon') / trainer_state.max_steps for c in completions]\n",
    "notes.txt": "moon\n",
}
ARMS = {
    "plain": {},
    "spelled": {"train": {"aggregation": "sum_then_normalize", "gradient_checkpointing": True}, "reward": {"tau": 3.0}},
    "dapo": {"method": "dapo", "files": ["notes.txt"], "engine": {"kind": "torch"}},
    "child": {"init_from": "plain", "train": {"beta": 0.05, "epochs": 0.1}},
    "tested": {
        "eval": {"metrics": ["metric.py:letters"], "kl": True, "suites": {"sums": {"task": {"kind": "math", **TASK}}}}
    },
    "late": {"task": {"reward": {"late.py:late": 1.0}}},
    "game": {"task": {"kind": "env", "env": "game.py:Game", "max_turns": 2, "max_turn_tokens": 4, "problems": 20}},
}
del ARMS["tested"]["eval"]["suites"]["sums"]["task"]["test_data"]


def run(arms, results="results", *targets, **train):
    study = {
        "model": "policy",
        "results": results,
        "task": {"kind": "custom", "reward": {"reward.py:moon": 1.0}, **TASK},
        "adapter": {"rank": 2},
        "train": {"steps": 4, "max_tokens": 6, "temperature": 1.0, "learning_rate": 0.01, "save_every": 2, **train},
        "eval": {"every": 4, "prompts": 2, "samples": 2},
        "resources": {"threads": 1, "runs_per_job": "auto"},
        "arms": arms,
    }
    Path("config/config.yaml").write_text(json.dumps(study, indent=1))
    subprocess.run([BIN / "snakemake", *targets, "--cores", "1"], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})


if __name__ == "__main__":
    target = Path(__file__).absolute().with_name(f"{sys.argv[1]}-settings.tar.xz")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        init(Path())
        tiny.make_policy(Path("policy"))
        for name, text in (FILES | MORE_FILES).items():
            Path(name).write_text(text)
        run({"plain": {}}, "unbroken", "unbroken/plain/final", steps=6)
        shutil.copy("unbroken/plain/final/adapter_model.safetensors", "expected.safetensors")
        run({"plain": {}}, learning_rate=0.02)
        run(ARMS)
        for name in ("results/logs", "results/report"):
            shutil.rmtree(name)
        with tarfile.open(target, "w:xz") as archive:
            kept = ("Snakefile", "config/config.yaml", "profiles", "policy", "results", "expected.safetensors")
            for name in (*kept, *FILES, *MORE_FILES):
                archive.add(name, filter=without_owner)
