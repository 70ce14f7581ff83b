"""The study as the Snakemake process sees it: each rule's inputs, resources and command."""

import functools
import itertools
import json
import os
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

from snakemake.settings.types import DeploymentMethod

from grpoflow import BUNDLE
from grpoflow.config.settings import Arm
from grpoflow.errors import REFUSED, UserError, suggest
from grpoflow.pipeline.grouping import Grouping, Job
from grpoflow.pipeline.jobs import SHARED_MACHINE_VARIABLE, STUDY_VARIABLE, frozen_study
from grpoflow.pipeline.outdated import hold_database, release_database, report_partly
from grpoflow.pipeline.preflight import preflight, require_budget, restore_models, warn
from grpoflow.pipeline.requests import Requests
from grpoflow.pipeline.resources import Resources
from grpoflow.pipeline.retries import Retries
from grpoflow.pipeline.slurm import recognise_ended_jobs
from grpoflow.pipeline.survey import RUN_STAGES, RunName, Survey, preparation, preparations
from grpoflow.pipeline.takeover import take_over
from grpoflow.pipeline.terminal import Terminal
from grpoflow.planning.sharing import passed_keys
from grpoflow.store.layout import Store
from grpoflow.store.rounds import look_path, planned_runs, round_runs
from grpoflow.store.seals import Check, seal_ledger
from grpoflow.store.studies import frozen_path, open_store
from grpoflow.study.document import parse_yaml
from grpoflow.study.load import load_study
from grpoflow.study.plan import job_gpus, scores_with_a_model
from grpoflow.study.resolved import Study
from grpoflow.study.setups import Setup
from grpoflow.system.files import remove
from grpoflow.system.process import describe
from grpoflow.system.reads import DIGESTS_VARIABLE, variable_digests

DEFAULT_STUDY = Path("config/config.yaml")

Inputs = Callable[[Any], list[Path]]


def _refuse(message: object) -> NoReturn:
    """End Snakemake with one line. It wraps any exception from here, SystemExit too, in a traceback."""
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(REFUSED)


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        _refuse(describe(error))


def _typed(value: Any) -> Any:
    """Snakemake hands over the values inside a `--config` block as text."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, str) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|true|false|null", value):
        return parse_yaml(value)
    return value


def _read_study(workflow: Any, module_config: dict[str, Any] | None) -> Study:
    """As a module, the command line's config is the other workflow's, and ours is the module's own."""
    if module_config is None:
        files, overrides = (
            workflow.overwrite_configfiles or [DEFAULT_STUDY],
            _typed(dict(workflow.config_settings.config)),
        )
    else:
        overrides = dict(module_config)
        files = [overrides.pop("study", DEFAULT_STUDY)]
    if len(files) > 1:
        raise UserError("a study is one file, so give --configfile one")
    return load_study(Path(files[0]), overrides)


class Controller:
    """Reads the study when the Snakefile is parsed, and writes nothing until jobs are to run.

    Snakemake asks for a run's own rules only if a target needs them. Each such question adds the run to its cohort's
    request, so a job does no more than the targets need.
    """

    conda = str(BUNDLE / "envs" / "conda.yaml")

    def __init__(self, workflow: Any, config: dict[str, Any]) -> None:
        self._workflow, self._is_module = workflow, not workflow.modifier.is_main_snakefile()
        self._uses_conda = DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method
        with _refusals():
            if workflow.is_main_process:
                self.store = open_store(_read_study(workflow, config if self._is_module else None))
                preflight(self.store, self._uses_conda)
                require_budget(self.store)
            else:  # the Snakemake that a cluster starts for one job
                self.store = Store(frozen_study())
        self.study, self.results = self.store.study, self.store.study.results
        self._resources, self._requests, self._retries = (
            Resources(workflow, self.store),
            Requests(self.store),
            Retries(self.store),
        )
        self._lock, self._terminal = ExitStack(), Terminal(workflow, self.store)
        #: The `look` checkpoint, which `report.smk` sets.
        self.look: Any = None
        #: The runs that can be grouped so far. A study with rounds adds to them after each look.
        self._known = dict.fromkeys(round_runs(self.store, 1) if self.study.has_rounds else self.study.runs)
        self._cohorts: dict[RunName, Job] = {}
        self._requested: dict[tuple[str, str], list[RunName]] = defaultdict(list)
        self._begun = self._requests.folder / f"{time.time_ns()}.begun"
        self._has_started = self._wants_database = self._wants_report = False
        self._package_path = (self.store.root / "package").absolute()

    def start(self) -> None:
        """Get ready for jobs: take the results over, and point the jobs to the frozen study."""
        if self._has_started:
            return
        self._has_started, survey = True, self._survey
        with _refusals():
            self._lock.enter_context(self.store.exclusive())
            take_over(self.store, survey)
            restore_models(self.store)
            for (stage, job), runs in self._requested.items():
                self._requests.write(stage, job, runs)
            if self._wants_database:
                hold_database(self.store)
        os.environ[STUDY_VARIABLE] = str(frozen_path(self.results).absolute())
        os.environ[DIGESTS_VARIABLE] = json.dumps(variable_digests(self.study.secrets))
        if self._workflow.local_exec:
            os.environ[SHARED_MACHINE_VARIABLE] = "1"
            self._resources.limit_to_machine()
        else:
            recognise_ended_jobs()
        if self._uses_conda:
            remove(self._package_path)
            self._package_path.mkdir()
            (self._package_path / "grpoflow").symlink_to(BUNDLE.parent)
        if not self._is_module:
            requested = {run for runs in self._requested.values() for run in runs}
            self._terminal.open(None if self.study.has_rounds else [run for run in self.study.runs if run in requested])

    def after_success(self) -> None:
        """End with the verdicts."""
        self._terminal.close()
        release_database(self.store)
        self._terminal.show_results(self._wants_report and self.store.database_spec.exists())

    def after_failure(self, logs: list[str]) -> None:
        """Report on the runs that did end, and repeat the jobs' own messages below Snakemake's."""
        self._terminal.close()
        store = Store(self.study)  # one that has seen nothing from before the jobs ran
        try:
            release_database(store)
            if self._wants_database:
                report_partly(store)
            seal_ledger(store.ledger)
        except (UserError, OSError) as error:  # the jobs' own messages matter more
            print(f"error: {describe(error)}", file=sys.stderr)
        self._terminal.show_failures(logs)

    def everything(self) -> list[Any]:
        """The default target. It lists each run, so that a deleted one is made again.

        In a study with rounds the runs are not known yet, so an input function stands for them.
        """

        def results(_: Any = None) -> list[Path]:
            runs = self._planned_runs()
            finals = [self.results / arm / "final" for arm, seed in runs if seed == self.study.seeds[0]]
            return [*finals, *(self.store.published(*run) / name for run in runs for name in ("final", "run.json"))]

        fixed = [self.store.report, self.store.database, self.results / "data"]
        return [*fixed, *([results] if self.study.has_rounds else results())]

    def job(self, stage: str) -> Callable[[Any], list[str]]:
        """A stage's command, less the keys that it has no need of."""

        def command(wildcards: Any) -> list[str]:
            # Snakemake calls no handler of a module. It asks for the commands once its DAG is complete.
            if self._is_module and self._runs_jobs:
                self.start()
            arm = self._hungriest(stage, wildcards) if stage in RUN_STAGES else None
            needed = passed_keys(self.study, arm, stage) if arm else set()
            unset = [f"-u{name}" for name in sorted({"OPENAI_API_KEY", *self.study.secrets} - needed)]
            # A conda environment has the dependencies, and gets this very package by its path.
            python = [f"PYTHONPATH={self._package_path}", "python"] if self._uses_conda else [sys.executable]
            return ["env", *unset, *python, "-P", "-m", "grpoflow.pipeline.jobs", stage]

        return command

    # What each rule waits for.

    def inputs(self, rule: str) -> Inputs:
        """A rule's inputs. A job that a cluster starts needs none, since the controller has waited for them."""

        def find(wildcards: Any) -> list[Path]:
            with _refusals():
                of_cohort = functools.partial(self._cohort_inputs, rule)
                found = of_cohort if rule in RUN_STAGES else getattr(self, f"_{rule}_inputs")
                return list(dict.fromkeys(found(wildcards))) if self._workflow.is_main_process else []

        return find

    def _if_due(self, *job: object) -> list[Path]:
        """Snakemake goes by files' times, so a job that is due follows the rule `begin`, which always runs."""
        return [self._begun] if job in self._survey.due else []

    def _begin_inputs(self, _: Any) -> list[Path]:
        return [Path(self._newest_file.name)]

    @functools.cached_property
    def _newest_file(self) -> Any:
        """An empty temporary file that is newer than any result, even on a file server whose clock is ahead."""
        file = tempfile.NamedTemporaryFile(prefix="grpoflow-")  # noqa: SIM115 (it lasts as long as the controller)
        os.utime(file.name, (time.time() + 86_400,) * 2)
        return file

    def _fetch_inputs(self, wildcards: Any) -> list[Path]:
        return self._if_due("fetch", wildcards.key)

    def _download_inputs(self, wildcards: Any) -> list[Path]:
        return self._if_due("download", wildcards.key)

    def _prepare_inputs(self, wildcards: Any) -> list[Path]:
        setup = self._preparations[wildcards.key]
        return [self._begun, self.store.pin(setup.model), *self.store.downloads(setup.task)]

    def _prepared(self, setups: list[Setup]) -> list[Path]:
        names = (preparation(self.store, setup) for setup in setups)
        return [self._requests.folder / f"{name}.prepare" for name in names if self._if_due("prepare", name)]

    def _data_inputs(self, _: Any) -> list[Path]:
        return [*self._if_due("data"), *self._prepared([Setup.of(next(iter(self.study.arms.values())))])]

    def _cohort_inputs(self, stage: str, wildcards: Any) -> list[Path]:
        runs = [run for run, job in self._cohorts.items() if job.name == wildcards.job]
        stages, found = self._survey.stages(runs[0]), [self._begun]
        found += [self._requests.receipts(before, wildcards.job) for before in stages[: stages.index(stage)]]
        for name in dict.fromkeys(name for name, _ in runs):
            setups = Setup.all_of(self.study.arms[name])
            found += self._prepared(setups[:1] if stage == "train" else [*setups, *self.study.anchors(name)])
            found += map(
                self.store.pin, self.study.models(name) if stage == "score" else self.study.training_models(name)
            )
        starts = ((parent, seed) for name, seed in runs for parent in self.study.parents(name) if stage == "train")
        return [*found, *(self.store.published(*run) / "final" for run in starts)]

    def _publish_inputs(self, wildcards: Any) -> list[Path]:
        run = self._run(wildcards)
        return [*self._if_due("publish", *run), *self._request("train", run)]

    def _final_inputs(self, wildcards: Any) -> list[Path]:
        self.study.arm(wildcards.arm)
        first = self.store.published(wildcards.arm, self.study.seeds[0])
        return [*self._if_due("final", wildcards.arm), first / "final", self.results / "data"]

    def _scored_inputs(self, wildcards: Any) -> list[Path]:
        return self._request("score", self._run(wildcards))

    def _look_inputs(self, wildcards: Any) -> list[Path]:
        """A look waits for its round's jobs, and not for their runs, so that a failed seed does not hold it up."""
        number = int(wildcards.round)
        if before := [look_path(self.store, number - 1)] if number > 1 else []:
            self.look.get(round=number - 1)
        runs = round_runs(self.store, number)
        self._known |= dict.fromkeys(runs)
        return [*self._if_due("look", number), *before, *(path for run in runs for path in self._request("score", run))]

    def _database_inputs(self, _: Any) -> list[Path]:
        self._wants_database = True
        due = (run for run in self._planned_runs() if self._survey.stages(run))
        scored = (self._requests.folder / f"{name}.seed-{seed}.scored" for name, seed in due)
        return [*self._if_due("database"), *scored, *self._prepared(list(self._preparations.values()))]

    def _report_inputs(self, _: Any) -> list[Path]:
        self._wants_report = True
        return [*self._if_due("report"), self.store.database]

    def _planned_runs(self) -> list[RunName]:
        """Until the last look has been taken, this raises the exception that makes Snakemake wait for the next."""
        for number in itertools.count(1) if self.study.has_rounds and self._workflow.is_main_process else ():
            self.look.get(round=number)
            if not round_runs(self.store, number + 1):
                break
        return planned_runs(self.store)

    def _request(self, stage: str, run: RunName) -> list[Path]:
        """Ask a run's cohort to bring it through a stage, unless it is past that. Returns that job's receipts."""
        if stage not in (stages := self._survey.stages(run)):
            return []
        job = self._cohort_of(run)
        for needed in stages[: stages.index(stage) + 1]:
            if run not in (requested := self._requested[needed, job.name]):
                requested[:] = sorted([*requested, run], key=job.runs.index)
                if self._has_started:  # a look has added runs
                    self._requests.write(needed, job.name, requested)
        return [self._requests.receipts(stage, job.name)]

    def _cohort_of(self, run: RunName) -> Job:
        """Runs that are equally far along are grouped together, when the first of them is asked for."""
        if run not in self._cohorts:
            stages = self._survey.stages
            peers = [
                each for each in self._known | {run: None} if each not in self._cohorts and stages(each) == stages(run)
            ]
            for job in self._grouping.jobs(peers):
                self._cohorts |= dict.fromkeys(job.runs, job)
        return self._cohorts[run]

    def receipt(self, stage: str) -> Callable[[Any], str]:
        """The file that shows that a run has come through a stage."""

        def path(wildcards: Any) -> str:
            run = self._run(wildcards)
            is_due = stage in self._survey.stages(run)
            return str(self._requests.receipt(stage, self._cohort_of(run).name, run) if is_due else self.store.root)

        return path

    # What each job asks for.

    def threads(self, stage: str) -> Callable[[Any], int]:
        """The threads of a cohort's job."""
        return lambda wildcards: self._resources.threads(self._hungriest(stage, wildcards))

    def resources(self, stage: str) -> dict[str, object]:
        """Those of a stage's jobs. What no arm needs is left to the profile."""
        if stage not in RUN_STAGES:
            return {"mem_mb": lambda _: self._resources.memory_mb(None)}

        def megabytes(wildcards: Any, input: Any) -> int:  # naming `input` makes Snakemake wait for the pins
            arm = self._hungriest(stage, wildcards)
            if stage == "score" and not scores_with_a_model(arm):
                return self._resources.memory_mb(None)
            return self._resources.memory_mb(arm, self._grouping.further_memory_mb(self._arms(stage, wildcards.job)))

        def checked(ask: Callable[[Arm], object]) -> Callable[[Any], object]:
            return _refusals()(lambda wildcards: ask(self._hungriest(stage, wildcards)))

        def attempts(wildcards: Any, attempt: int) -> int:
            if self._has_started:
                self._retries.before(stage, wildcards.job, attempt)
            return attempt

        found = {
            "mem_mb": megabytes,
            "gpu": checked(lambda arm: self._resources.gpus(arm, stage)),
            "attempts": attempts,
        }
        if stage == "train" and any(arm.resources.nodes > 1 for arm in self.study.arms.values()):
            spread = self._resources.across_nodes
            names = ("nodes", "tasks", "mpi", "gres")
            found |= {name: checked(lambda arm, name=name: spread(arm).get(name)) for name in names}  # type: ignore[misc]
        return {"nodes": 1, "tasks_per_gpu": 0, **found}

    def _arms(self, stage: str, job: str) -> list[Arm]:
        """The arm of each of a job's runs."""
        runs = self._requested[stage, job] if self._workflow.is_main_process else self._requests.read(stage, job)
        return [self.study.arms[name] for name, _ in runs]

    def _hungriest(self, stage: str, wildcards: Any) -> Arm:
        return max(self._arms(stage, wildcards.job), key=lambda arm: job_gpus(arm, stage))

    def _run(self, wildcards: Any) -> RunName:
        self.study.arm(wildcards.arm)
        if wildcards.seed not in map(str, seeds := self.study.seeds_of(wildcards.arm)):
            hint = suggest(wildcards.seed, map(str, seeds))
            raise UserError(f"{self.study.source}: seeds: no seed {wildcards.seed}; {hint}")
        return wildcards.arm, int(wildcards.seed)

    # These are first used while the DAG is built, which is when Snakemake knows its executor.

    @property
    def _runs_jobs(self) -> bool:
        workflow = self._workflow
        return bool(workflow.is_main_process and workflow.executor_plugin is not None and not workflow.dryrun)

    @functools.cached_property
    def _survey(self) -> Survey:
        survey = Survey(self.store, Check.PLANNING if self._runs_jobs else Check.SIZES)
        warn(survey.warnings.values())
        return survey

    @functools.cached_property
    def _preparations(self) -> dict[str, Setup]:
        return preparations(self.store)

    @functools.cached_property
    def _grouping(self) -> Grouping:
        return Grouping(self.store, self._resources.local_cores)
