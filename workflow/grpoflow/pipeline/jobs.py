"""What each rule runs: `python -m grpoflow.pipeline.jobs STAGE LOG [WILDCARD ...]`.

The train, sample and score jobs take the name of a cohort. Each stage imports what it needs when it is called, so that
one with nothing to do returns at once.
"""

import gc
import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from importlib import import_module
from pathlib import Path

from grpoflow.cohort import Cohort, Member
from grpoflow.errors import UserError
from grpoflow.pipeline.requests import Requests
from grpoflow.pipeline.survey import RUN_STAGES, RunName, database_spec, preparations
from grpoflow.store.cards import mark_cards
from grpoflow.store.formats import Damaged
from grpoflow.store.layout import Store
from grpoflow.store.published import OUTDATED
from grpoflow.store.seals import Check, Stored, seal_ledger, stored_dataset
from grpoflow.store.studies import open_store
from grpoflow.study.plan import job_gpus
from grpoflow.study.resolved import Study
from grpoflow.system import gpus
from grpoflow.system.deadline import Interrupted
from grpoflow.system.files import remove
from grpoflow.system.process import describe, file_handler, set_up_process
from grpoflow.system.secrets import take_secret
from grpoflow.system.workspace import Workspace, labelled_prints

log = logging.getLogger("grpoflow.jobs")

#: Names the file in which the controller froze the study.
STUDY_VARIABLE = "GRPOFLOW_STUDY"
#: Set when jobs run on the controller's machine.
SHARED_MACHINE_VARIABLE = "GRPOFLOW_SHARED_MACHINE"


def frozen_study() -> Study:
    """The study as it was when the controller started."""
    return Study.model_validate_json(Path(os.environ[STUDY_VARIABLE]).read_bytes())


def _fetch(store: Store, key: str) -> None:
    from grpoflow.models.fetch import pin

    name = next(name for name in store.study.model_listings if store.pin(name).stem == key)
    log.info("fetching %s", name)
    pin(store, name)


def _download(store: Store, key: str) -> None:
    from grpoflow.data.hub import download

    found = (pair for setup in preparations(store).values() for pair in store.downloads(setup.task).items())
    record, source = next((record, source) for record, source in found if record.stem == key)
    copy = stored_dataset(record.with_suffix(""))
    remove(copy.seal)
    download(source, record)
    copy.record()


def _prepare(store: Store, key: str) -> None:
    from grpoflow.pipeline.prepare import prepare

    prepare(store, preparations(store)[key])


def _data(store: Store) -> None:
    _copy(store.arm(next(iter(store.study.arms))).data.arrow, store.study.results / "data")


def _publish(store: Store, arm: str, seed: str) -> None:
    from grpoflow.train.publish import copy_result

    copy_result(store.arm(arm), int(seed))


def _final(store: Store, arm: str) -> None:
    first, final = store.published(arm, store.study.seeds[0]) / "final", store.study.results / arm / "final"
    _copy(Stored(first), final)
    Stored(final).link_to_equals(lambda _, path: first / path.relative_to(final))  # the store can restore both
    remove(store.study.results / arm / OUTDATED)
    mark_cards(store, arm, store.study.seeds[0])


def _look(store: Store, number: str) -> None:
    from grpoflow.pipeline.looks import look

    look(store, int(number))


def _database(store: Store) -> None:
    from grpoflow.report.database import build_database

    spec = database_spec(store)
    build_database(store)
    spec.write(store.database_spec)
    seal_ledger(store.ledger)


def _report(store: Store) -> None:
    from grpoflow.report.page import write_report

    write_report(Stored(store.database).require(Check.SIZES), store.report)
    log.info("the report is %s", store.report)


def _copy(source: Stored, target: Path) -> None:
    source.require(Check.CHANGED)
    with Stored(target).writing() as draft:
        shutil.copytree(source.path, draft, ignore=shutil.ignore_patterns(".*"))


STAGES: dict[str, Callable[..., None]] = {
    job.__name__[1:]: job for job in (_fetch, _download, _prepare, _data, _publish, _final, _look, _database, _report)
}
_COHORT_MODULES = {"train": "train.stage", "sample": "evaluate.sample", "score": "evaluate.score"}


def cohort_stage(stage: str) -> Callable[[Cohort], None]:
    """The function that takes a cohort through one of `RUN_STAGES`."""
    work: Callable[[Cohort], None] = getattr(import_module(f"grpoflow.{_COHORT_MODULES[stage]}"), stage)
    return work


def work_through(store: Store, stage: str, job: str, log_file: Path) -> None:
    """Bring a job's requested runs through a stage, apart from those that have failed in this command.

    The job succeeds even if runs fail, so that Snakemake goes on with the others and does not submit it again.
    """
    requests, so_far = Requests(store), RUN_STAGES[: RUN_STAGES.index(stage) + 1]
    runs = [run for run in requests.read(stage, job) if not any(store.failure(s, *run).exists() for s in so_far)]
    logs = {run: log_file.with_name(f"{run[0]}.seed-{run[1]}.log") for run in runs}

    def failed(member: Member, error: Exception) -> None:
        run, who = (member.arm.name, member.seed), f"{member.label}: " if len(runs) > 1 else ""
        _record_failure(store, error, who, logs[run], stage, *run)

    if len(runs) > 1:
        log.info("%s: %d runs share this job", stage, len(runs))
    cohort = Cohort(store, runs, failed)
    try:
        with ExitStack() as stack, _gpus(store, stage, job, runs), labelled_prints(), cohort:
            for member, own in zip(cohort.members, logs.values(), strict=True):
                stack.enter_context(_own_log(own, member.workspace) if own != log_file else nullcontext())
            cohort_stage(stage)(cohort)
    except Exception as error:  # of the job as a whole
        for member in cohort.unfinished():
            member.error = error
            failed(member, error)
    if unfinished := sum(isinstance(member.error, Interrupted) for member in cohort.members):
        raise Interrupted(f"{unfinished} of {job}'s runs have yet to end")
    requests.write_receipts(
        stage, job, [run for run, member in zip(runs, cohort.members, strict=True) if not member.error]
    )


def _sample_ahead(store: Store, job: str) -> None:
    """On a CPU of the controller's machine, spare the sample job its imports, which take longer than a small study.

    That job still runs. It finds the samples stored, or meets any failure again and reports it.
    """
    requests = Requests(store)
    is_warm = "torch" in sys.modules and os.environ.get(SHARED_MACHINE_VARIABLE) and not gpus.visible()
    with suppress(Damaged):  # the targets ask for no samples
        runs = [run for run in requests.read("sample", job) if is_warm and requests.receipt("train", job, run).exists()]
        if runs and all(store.study.arms[name].eval_engine.resolved(False).in_process for name, _ in runs):
            gc.collect()  # the trained models
            with suppress(Exception), labelled_prints(), Cohort(store, runs, lambda *_: None) as cohort:
                cohort_stage("sample")(cohort)


def _record_failure(store: Store, error: Exception, who: str, log_file: Path, stage: str, *wildcards: object) -> None:
    """Leave the controller the reason, unless the work was only interrupted and so is worth another attempt."""
    if isinstance(error, Interrupted):
        log.warning("%s; the same command carries on", error)
    elif isinstance(error, UserError | OSError):
        log.error("%s%s", who, describe(error))
        store.fail(store.failure(stage, *wildcards), describe(error))
    else:
        log.error("%s%s failed", who, stage, exc_info=error)
        cause = f"{type(error).__name__} in {stage}: {' '.join(str(error).split()):.300}"
        store.fail(store.failure(stage, *wildcards), f"{cause}; see {log_file}")


@contextmanager
def _own_log(path: Path, workspace: Workspace) -> Iterator[None]:
    """Copy a run's lines to the log that it would have alone."""
    logger = logging.getLogger("grpoflow")
    with closing(file_handler(path, "w")) as handler:
        handler.addFilter(lambda _: Workspace.current is workspace)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)


@contextmanager
def _gpus(store: Store, stage: str, job: str, runs: Sequence[RunName]) -> Iterator[None]:
    """On a cluster a job uses the GPUs that it was given. On one machine it claims some that are free."""
    arms = [store.study.arms[name] for name, _ in runs]
    wanted = max((job_gpus(arm, stage) for arm in arms), default=0)
    is_shared = os.environ.get(SHARED_MACHINE_VARIABLE)
    with gpus.claim(gpus.CLAIMS, wanted) if is_shared else nullcontext(gpus.visible()) as devices:
        gpus.use(devices, arms[0].resources.processes if arms and stage == "train" else 1)
        if devices:
            log.info("%s %s has GPU %s", stage, job, ",".join(devices))
        yield


def main(stage: str, log_file: str, *wildcards: str) -> int:
    """Run one job. A failure leaves its message for the controller, and a later attempt then ends at once."""
    set_up_process(Path(log_file))
    if stage not in ("fetch", "download"):
        os.environ["HF_HUB_OFFLINE"] = "1"
    store = Store(frozen_study())
    for variable in store.study.secrets:
        take_secret(variable)
    if store.failure(stage, *wildcards).exists():
        return 1
    try:
        with Requests(store).working(stage, ".".join(wildcards)):
            if stage in ("prepare", *RUN_STAGES):  # a model that was moved is known again only now that it is pinned
                store = open_store(store.study, write=True)
            if stage in RUN_STAGES:
                work_through(store, stage, wildcards[0], Path(log_file))
                if stage == "train":
                    _sample_ahead(store, wildcards[0])
            else:
                gpus.use([], 1)
                STAGES[stage](store, *wildcards)
    except Exception as error:
        _record_failure(store, error, "", Path(log_file), stage, *wildcards)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
