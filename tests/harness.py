"""A study folder that tests drive as a user would, or stage by stage in their own process."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import get_args

import duckdb
import httpx2
import psutil
import pytest
from ruamel.yaml import YAML

from grpoflow.cohort import Cohort
from grpoflow.commands.init import init
from grpoflow.config.settings import Hack
from grpoflow.pipeline.grouping import Grouping
from grpoflow.pipeline.jobs import STAGES, cohort_stage, work_through
from grpoflow.pipeline.preflight import warn
from grpoflow.pipeline.requests import Requests
from grpoflow.pipeline.screening import splits_of
from grpoflow.pipeline.survey import RUN_STAGES, Survey, preparations
from grpoflow.pipeline.takeover import take_over
from grpoflow.store.seals import Check
from grpoflow.store.studies import open_store
from grpoflow.study.load import load_study
from grpoflow.study.sweeps import overlay
from grpoflow.system.machine import free_port
from grpoflow.system.tether import Tethered
from tiny import PROMPTS

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
VLLM = shutil.which(str(ROOT / ".venv-vllm/bin/python"))
#: What the changelog tells a study of an earlier release to add, to keep its runs.
OLD_DEFAULTS = {"seeds": [42], "guardrail": {"window": 25}}
TOY_GATES = {"min_words": 3, "min_sentences": 0, "fitted_gates": False}
NO_VLLM = "vLLM is not installed; `make test-cluster` installs its CPU build"


def wait_for(condition, seconds=180, every=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(every)


def is_alive_in(group, pid):
    """A killed job can outlast its controller by a moment, and holds its lease until its last thread ends."""
    with suppress(ProcessLookupError, psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return os.getpgid(pid) == group and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def stored(project, *parts):
    """The runs, samples and scores in a store, each file by its identity on disk, which a move leaves as it is."""
    folders = (project.results / "store" / part for part in parts or ("runs", "samples", "scores"))
    files = (path for folder in folders for path in folder.rglob("[!.]*") if path.name != "spec.json")
    return {(path.stat().st_ino, path.stat().st_mtime_ns) for path in files if path.is_file()}


def require(found, reason):
    """Skip without something that CI installs. In CI its absence is a failure."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextmanager
def serve_vllm(model, *options):
    """A vLLM server as a user would start one, on loopback and with the key `server-key`. Yields its URL."""
    require(VLLM, NO_VLLM)
    from grpoflow.engines.vllm.server import SERVER_MODULE

    port = free_port()
    fixed = ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--enforce-eager", "--api-key=server-key"]
    settings = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    settings |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}

    def answers():
        assert server.running
        with suppress(httpx2.TransportError):
            return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    with closing(
        Tethered([VLLM, "-m", SERVER_MODULE, f"--model={model}", *fixed, *options], os.environ | settings)
    ) as server:
        wait_for(answers, 600, every=1)
        yield f"http://127.0.0.1:{port}"


class Project:
    def __init__(self, folder, models):
        self._open(folder)
        init(folder)
        self.profile = folder / "profiles/default/config.yaml"
        # Most tests read Snakemake's own lines and the jobs'. tests/test_terminal.py puts the logger back.
        self.profile.write_text(self.profile.read_text().replace("\nlogger:", "\n# logger:"))
        self.write_prompts(PROMPTS)
        self.settings = {}
        self.edit(
            model=str(models["policy"]),
            results=str(self.results),
            embedder=str(models["embedder"]),
            judge={"kind": "embedded", "weights": str(models["weights"])},
            task={"data": str(self.data), "system": None, "template": "{prompt}", **TOY_GATES},
            adapter={"rank": 4},
            train={"steps": 4, "max_tokens": 16, "temperature": 1.0, "learning_rate": 0.01, "save_every": 2},
            eval={"every": 2, "prompts": 4, "test_prompts": 3, "samples": 8, "set_size": 2},
            resources={"threads": 1, "runs_per_job": 1},
            seeds=[42],
            guardrail={"allow": list(get_args(Hack))},  # the tests' toy rewards are meant to be gamed
            arms={"e0": {}},
        )

    @classmethod
    def existing(cls, folder):
        project = cls.__new__(cls)
        project._open(folder)
        project.settings = YAML(typ="safe").load(project.config)
        return project

    def _open(self, folder):
        self.folder = folder
        self.results = folder / "results"
        self.config = folder / "config" / "config.yaml"
        self.data = folder / "prompts.jsonl"
        self.env = {"HF_HUB_OFFLINE": "1"}

    def write_prompts(self, prompts):
        self.data.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))

    def task(self, kind, rows, **settings):
        """Change to another kind of task, on these rows."""
        self.data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return self.edit(
            task={"kind": kind, "data": str(self.data), "system": None, "template": "{prompt}", **settings}
        )

    def edit(self, **changes):
        self.settings = overlay(self.settings, changes)
        yaml = YAML(typ="safe")
        yaml.sort_base_mapping_type_on_output = False  # the first arm is the baseline
        yaml.dump(self.settings, self.config)
        return self

    @property
    def store(self):
        return open_store(load_study(self.config))

    def splits(self, screened=True):
        """The first arm's data as `prepare` reads it."""
        store = self.store
        return splits_of(store, store.arm("e0").setup, screened)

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

    @contextmanager
    def running(self, *args):
        """Snakemake in the background, with its output in `background.log`. It and its jobs end by SIGKILL."""
        with (self.folder / "background.log").open("a") as log:
            controller = self.start("snakemake", *args, "--cores", "2", start_new_session=True, stdout=log, stderr=log)
        try:
            yield controller
        finally:
            with suppress(ProcessLookupError):
                os.killpg(controller.pid, signal.SIGKILL)
            controller.wait()
            wait_for(lambda: not any(is_alive_in(controller.pid, pid) for pid in psutil.pids()))

    def prepare(self):
        store = self.store
        for name in store.study.model_listings:
            STAGES["fetch"](store, store.pin(name).stem)
        store = open_store(store.study, write=True)
        for name, setup in preparations(store).items():
            for record in store.downloads(setup.task):
                STAGES["download"](store, record.stem)
            STAGES["prepare"](store, name)
        return store

    def run(self, *stages):
        """The DAG's stages without Snakemake, which spares each job's start-up. Each run is a cohort of its own."""
        store = self.prepare()
        for stage in stages or (*RUN_STAGES, "database"):
            for run in store.study.runs if stage in RUN_STAGES else [()]:
                self.stage(stage, *run, store=store)
        return self

    def stage(self, stage, *wildcards, store=None):
        if stage in RUN_STAGES:
            with Cohort(store or self.store, [wildcards]) as cohort:
                cohort_stage(stage)(cohort)
        else:
            STAGES[stage](store or self.store, *map(str, wildcards))

    def share(self, *stages):
        """These stages in the jobs that `resources.runs_per_job` gives, without Snakemake."""
        store = self.prepare()
        for stage in stages:
            (self.results / "logs" / stage).mkdir(parents=True, exist_ok=True)
            for job in Grouping(store, None).jobs(store.study.runs):
                Requests(store).write(stage, job.name, job.runs)
                work_through(store, stage, job.name, self.results / "logs" / stage / "job.log")
        return self

    def update(self, until_database=True):
        """As Snakemake would, run only the jobs that are due. Returns their stages. No report is written."""
        store = self.store
        survey, ran = Survey(store, Check.PLANNING), set()
        warn(survey.warnings.values())
        take_over(store, survey)
        order = ("fetch", "download", "prepare", "data", "train", "publish", "sample", "score", "final", "database")
        for stage in order if until_database else order[:-1]:
            for _, *wildcards in sorted(job for job in survey.due if job[0] == stage):
                self.stage(stage, *wildcards, store=open_store(store.study, write=True))
                ran.add(stage)
        return ran

    def report(self):
        STAGES["report"](self.store)
        return self.store.report.read_text()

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
