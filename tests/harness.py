"""A study folder that tests drive as a user would, or stage by stage in their own process."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import duckdb
from ruamel.yaml import YAML

from grpoflow.commands.init import init
from grpoflow.config.load import load_study, overlay
from grpoflow.core.store import Store
from grpoflow.pipeline.jobs import STAGES
from tiny import PROMPTS

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


class Project:
    def __init__(self, folder, models):
        self.folder = folder
        self.results = folder / "results"
        self.config = folder / "config" / "config.yaml"
        self.data = folder / "prompts.jsonl"
        self.env = {"HF_HUB_OFFLINE": "1"}
        init(folder)
        self.write_prompts(PROMPTS)
        self.settings = {}
        self.edit(
            model=str(models["policy"]),
            results=str(self.results),
            embedder=str(models["embedder"]),
            judge={"kind": "embedded", "weights": str(models["weights"])},
            task={"data": str(self.data), "system": None, "template": "{prompt}", "min_words": 3, "min_sentences": 0},
            adapter={"rank": 4},
            train={"steps": 4, "max_tokens": 16, "temperature": 1.0, "learning_rate": 0.01, "save_every": 2},
            eval={"every": 2, "prompts": 4, "samples": 8, "set_size": 2},
            resources={"threads": 1},
            arms={"e0": {}},
        )

    def write_prompts(self, prompts):
        self.data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))

    def edit(self, **changes):
        self.settings = overlay(self.settings, changes)
        YAML(typ="safe").dump(self.settings, self.config)
        return self

    @property
    def store(self):
        return Store(load_study(self.config))

    def start(self, program, *args, **options):
        command = [BIN / program, *map(str, args)]
        return subprocess.Popen(command, cwd=self.folder, env=os.environ | self.env, text=True, **options)

    def call(self, program, *args, ok=True):
        process = self.start(program, *args, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        out, err = process.communicate()
        assert (process.returncode == 0) == ok, out + err
        return subprocess.CompletedProcess(args, process.returncode, out, err)

    def snakemake(self, *args, ok=True):
        done = self.call("snakemake", *args, "--cores", "8", ok=ok)
        return done.stdout + done.stderr

    def prepare(self):
        store = self.store
        for name in store.study.model_listings:
            STAGES["fetch"](store, store.pin(name).stem)
        for arm in store.study.arms:
            STAGES["prepare"](store, store.splits(arm).parent.name)
        return store

    def run(self, *stages):
        """The DAG's stages without Snakemake, which spares each job's start-up."""
        store = self.prepare()
        for stage in stages or ("train", "sample", "score", "database", "report"):
            for run in store.study.runs if stage in ("train", "sample", "score") else [()]:
                STAGES[stage](store, *map(str, run))
        return self

    def sql(self, query, *parameters):
        with duckdb.connect(self.results / "study.duckdb", read_only=True) as db:
            return db.execute(query, parameters).fetchall()

    def outcome(self, arm="e0", seed=42):
        return json.loads((self.results / arm / f"seed-{seed}" / "run.json").read_text())

    def adapter(self, arm="e0", seed=42):
        return (self.results / arm / f"seed-{seed}" / "final" / "adapter_model.safetensors").read_bytes()

    def records(self, arm="e0", seed=42):
        """A run's step records, without their timings."""
        records = [
            json.loads(path.read_text()) for path in sorted(self.store.arm(arm).run(seed).folder.glob("steps/0*"))
        ]
        for record in records:
            record["figures"] = {name: value for name, value in record["figures"].items() if "seconds" not in name}
        return records

    def trained(self):
        """When each step in the store was written, which changes exactly when something trains."""
        return {path: path.stat().st_mtime_ns for path in self.results.glob("store/runs/*/*/steps/0*.json")}
