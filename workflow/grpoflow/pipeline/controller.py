"""The study as the Snakemake process sees it: each rule's inputs, resources and command."""

import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from filelock import FileLock, Timeout

from grpoflow import BUNDLE
from grpoflow.config.document import parse_yaml
from grpoflow.config.load import load_study
from grpoflow.config.settings import Arm
from grpoflow.config.study import Study
from grpoflow.core import machine
from grpoflow.core.files import read_record, remove, staged
from grpoflow.core.store import Store
from grpoflow.errors import UserError, suggest
from grpoflow.pipeline.jobs import STUDY_VARIABLE, frozen_study
from grpoflow.pipeline.preflight import preflight
from grpoflow.pipeline.stamps import write_stamps

DEFAULT_STUDY = Path("config/config.yaml")
_MAX_DEFAULT_THREADS = 8
_BASE_MEMORY_MB = 4000

Inputs = dict[str, Path | list[Path]]


def _refuse(message: object) -> NoReturn:
    """End Snakemake with one line. It wraps any exception from here, SystemExit too, in a traceback."""
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(2)


def _typed(value: Any) -> Any:
    """Snakemake hands over the values inside a `--config` block as text."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|true|false|null", value):
        return parse_yaml(value)
    return value


def _read_study(workflow: Any) -> Study:
    if not workflow.is_main_process:
        return frozen_study()
    files = workflow.overwrite_configfiles or [DEFAULT_STUDY]
    if len(files) > 1:
        raise UserError("a study is one file, so give --configfile one")
    study = load_study(Path(files[0]), _typed(dict(workflow.config_settings.config)))
    preflight(Store(study))
    return study


class Controller:
    """Reads the study when the Snakefile is parsed, and writes nothing until jobs are to run."""

    conda = str(BUNDLE / "envs" / "conda.yaml")

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        try:
            self.study = _read_study(workflow)
        except UserError as error:
            _refuse(error)
        self.store = Store(self.study)
        self.results = self.study.results

    def start(self) -> None:
        """Freeze the study for the jobs, and keep them within this machine."""
        remove(self.store.failures)
        frozen = self.store.root / "study.json"
        with staged(frozen) as draft:
            draft.write_text(self.study.model_dump_json(), encoding="utf-8")
        os.environ[STUDY_VARIABLE] = str(frozen.absolute())
        if self._workflow.local_exec:
            self._workflow.register_resource("_cores", self._cores)
            for name, amount in (("mem_mb", machine.memory_mb()), ("gpu", 1)):
                if name not in self._workflow.global_resources:
                    self._workflow.register_resource(name, amount)

    def explain_failure(self) -> None:
        """Repeat the jobs' own messages below Snakemake's."""
        for message in dict.fromkeys(path.read_text() for path in sorted(self.store.failures.glob("*"))):
            print(f"error: {message}", file=sys.stderr)

    def job(self, stage: str) -> Callable[[Any], list[str]]:
        """A stage's command, less the keys that it has no need of."""

        def command(wildcards: Any) -> list[str]:
            needed = set()
            if stage in ("train", "score"):
                needed = {judge.api_key_env for judge in self._arm(wildcards).api_judges}
            hidden = {judge.api_key_env for judge in self.study.api_judges} | {"OPENAI_API_KEY"}
            unset = [f"--unset={name}" for name in sorted(filter(None, hidden - needed))]
            return ["env", *unset, sys.executable, "-m", "grpoflow.pipeline.jobs", stage]

        return command

    def everything(self) -> list[Path]:
        """The default target. It lists each run, so that a deleted one is made again."""
        runs = [self.store.published(*run) / name for run in self.study.runs for name in ("final", "run.json")]
        finals = [self.results / arm / "final" for arm in self.study.arms]
        return [self.store.report, self.store.database, self.results / "data", *finals, *runs]

    def tokenizer_pin(self, wildcards: Any) -> Path:
        """The model whose tokenizer the prepare job needs."""
        return self.store.pin(self.study.arms[self.store.arm_with_splits(wildcards.key)].model)

    def data_inputs(self, wildcards: Any) -> Inputs:
        """The inputs of the data rule."""
        arm = next(iter(self.study.arms))
        return {"stamp": self._stamp("data"), "splits": self.store.splits(arm)}

    def train_inputs(self, wildcards: Any) -> Inputs:
        """The inputs of the train rule."""
        arm = self._arm(wildcards)
        return {
            "stamp": self._stamp("train", *self._run(wildcards)),
            "splits": self.store.splits(wildcards.arm),
            "models": [self.store.pin(name) for name in (arm.model, *self.study.scoring_models(arm))],
        }

    def final_inputs(self, wildcards: Any) -> Inputs:
        """The inputs of the final rule."""
        self._arm(wildcards)
        run = (wildcards.arm, self.study.seeds[0])
        folder = self.store.published(*run)
        return {"stamp": self._stamp("final", wildcards.arm), "final": folder / "final", "data": self.results / "data"}

    def sample_inputs(self, wildcards: Any) -> Inputs:
        """The inputs of the sample rule."""
        run = self._run(wildcards)
        return {"stamp": self._stamp("sample", *run), "run": self.store.published(*run) / "run.json"}

    def score_inputs(self, wildcards: Any) -> Inputs:
        """The inputs of the score rule."""
        run = self._run(wildcards)
        models = [self.store.pin(name) for name in self.study.models(wildcards.arm)]
        return {"stamp": self._stamp("score", *run), "samples": self._done(*run, "sampled"), "models": models}

    def database_inputs(self, wildcards: Any) -> Inputs:
        """The inputs of the database rule."""
        return {"stamp": self._stamp("database"), "scores": [self._done(*run, "scored") for run in self.study.runs]}

    def report_inputs(self, wildcards: Any) -> Inputs:
        """The inputs of the report rule."""
        return {"stamp": self._stamp("report"), "database": self.store.database}

    def threads(self, wildcards: Any) -> int:
        """The threads of a job that loads a model."""
        return min(self._arm(wildcards).resources.threads or _MAX_DEFAULT_THREADS, self._cores)

    def gpus(self, wildcards: Any) -> int:
        """The GPUs of a job that loads the policy."""
        return int(machine.has_gpu())

    def memory(self, stage: str) -> Callable[..., int]:
        """A stage's memory in MB. A job that wants more than the machine has runs alone."""

        def megabytes(wildcards: Any, input: Any) -> int:  # naming `input` makes Snakemake wait for the pins
            wanted: float = _BASE_MEMORY_MB
            if stage in ("train", "sample"):
                arm = self._arm(wildcards)
                pin = self.store.pin(arm.model)
                size = read_record(pin)["bytes"] if pin.exists() else 0
                wanted = (arm.resources.memory_gb or 0) * 1000 or wanted + 4 * size / 1e6
            return int(min(wanted, machine.memory_mb()))

        return megabytes

    @functools.cached_property
    def _cores(self) -> int:
        return min(self._workflow.resource_settings.cores or machine.cores(), machine.cores())

    @functools.cached_property
    def _stamps(self) -> dict[str, Path]:
        """First used while the DAG is built, which is when Snakemake knows whether it will run jobs."""
        workflow = self._workflow
        running = workflow.is_main_process and workflow.executor_plugin is not None and not workflow.dryrun
        if running:
            try:
                self.store.root.mkdir(parents=True, exist_ok=True)
                self._lock = FileLock(self.store.root / ".controller.lock", thread_local=False)
                self._lock.acquire(timeout=0)
            except Timeout:
                _refuse(f"another snakemake is running on {self.results}; wait for it to end, or stop it")
            except OSError as error:
                _refuse(f"{self.study.source}: results: cannot write to {self.results}: {error.strerror}")
            return write_stamps(self.store, None)
        self._scratch = tempfile.TemporaryDirectory(prefix="grpoflow-")
        return write_stamps(self.store, Path(self._scratch.name))

    def _stamp(self, *job: object) -> Path:
        return self._stamps[".".join(map(str, job))]

    def _arm(self, wildcards: Any) -> Arm:
        try:
            return self.study.arm(wildcards.arm)
        except UserError as error:
            _refuse(error)

    def _run(self, wildcards: Any) -> tuple[str, int]:
        self._arm(wildcards)
        if wildcards.seed not in map(str, self.study.seeds):
            hint = suggest(wildcards.seed, map(str, self.study.seeds))
            _refuse(f"{self.study.source}: seeds: no seed {wildcards.seed}; {hint}")
        return wildcards.arm, int(wildcards.seed)

    def _done(self, arm: str, seed: int, what: str) -> Path:
        return self.store.root / "done" / f"{arm}.seed-{seed}.{what}"
