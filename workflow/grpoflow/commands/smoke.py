"""`grpoflow smoke` and `grpoflow debug`, which train one arm for a moment in this process."""

import pdb
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

from grpoflow.cohort import Cohort
from grpoflow.commands.terminal import print_table
from grpoflow.config.judges import ApiJudgeConfig, EmbeddedJudgeConfig, JudgeWeights
from grpoflow.config.settings import LoggingConfig
from grpoflow.errors import UserError
from grpoflow.evaluate.sample import sample
from grpoflow.evaluate.score import score
from grpoflow.explain.diagnosis import History, cause_of_ties
from grpoflow.judge.estimate import Counts, prompts_evaluated, study_prompts
from grpoflow.models.fetch import pin
from grpoflow.models.loading import free_memory
from grpoflow.pipeline.preflight import preflight, require_budget
from grpoflow.pipeline.prepare import prepare, sized
from grpoflow.store.formats import read_record
from grpoflow.store.layout import Store
from grpoflow.study.inputs import SHIPPED_WEIGHTS
from grpoflow.study.plan import api_judges
from grpoflow.study.resolved import SHIPPED, Study
from grpoflow.study.setups import Setup
from grpoflow.system import gpus, machine
from grpoflow.system.imports import user_files
from grpoflow.system.usercode import describe_failure, user_traceback
from grpoflow.train.stage import train

_BATCHES = 2


@contextmanager
def _scratch(store: Store, name: str, paid: bool, batches: int) -> Iterator[Store]:
    """A prepared store for a short run of one arm. Only paid calls leave a trace, in the study's ledger and cache."""
    if store.study.arms[name].is_external:
        raise UserError(f"{name} is made by another trainer, so there is nothing to try; name another arm with --arm")
    gpus.use(gpus.visible(), store.study.arms[name].resources.processes)
    with tempfile.TemporaryDirectory(prefix="grpoflow-smoke-") as folder:
        scratch = Store(_trial(store.study, name, Path(folder), paid, batches), store if paid else None)
        for model in scratch.study.models(name):
            pin(scratch, model)
        for setup in Setup.all_of(scratch.study.arms[name]):
            prepare(scratch, setup)
        yield scratch


def _checked(store: Store, paid: bool) -> tuple[Store, Counts]:
    preflight(store)
    if paid:
        require_budget(store)
    return sized(store)


def debug(store: Store, name: str, paid: bool) -> None:
    """Learn from one batch with all of the user's code in this process, and with no time limit on it."""
    store, seed = _checked(store, paid)[0], store.study.seeds[0]
    alone = {"resources.processes": 1, "resources.nodes": 1, "resources.shard": False, "resources.reward_timeout": 1e7}
    arms = store.study.arms | {name: store.study.arms[name].changed(alone)}
    store = Store(store.study.model_copy(update={"arms": arms, "is_debugged": True}))
    with _scratch(store, name, paid, 1) as scratch:
        try:
            with Cohort(scratch, [(name, seed)]) as cohort:
                train(cohort)
        except Exception as error:
            _post_mortem(error)
            raise
        record = read_record(scratch.arm(name).run(seed).step_file(1))
    columns = ("prompt_id", "completion", "gate", "reward", "advantage")
    print_table(columns, ([_shown(row.get(column)) for column in columns] for row in record["rollouts"]))
    print(", ".join(f"{key} {_shown(value)}" for key, value in record["figures"].items() if value is not None))


def _shown(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)


def _post_mortem(error: BaseException) -> None:
    """Stop in the exception that has passed through the user's code, if one has."""
    if any(frame.filename in user_files for frame in traceback.extract_tb(error.__traceback__)):
        print(user_traceback(error), file=sys.stderr)
        pdb.post_mortem(error.__traceback__)
        raise UserError(f"your code raised {describe_failure(error, '')}") from error
    if error.__cause__:
        _post_mortem(error.__cause__)


def smoke(store: Store, name: str, dry: bool, paid: bool) -> None:
    """Try one arm at its real sizes."""
    store, counts = _checked(store, paid)
    seed, trainer_gb = store.study.seeds[0], 0.0
    with _scratch(store, name, paid and not dry, _BATCHES) as scratch:
        with Cohort(scratch, [(name, seed)]) as cohort:
            train(cohort, dry)
        if not dry:
            arm = scratch.arm(name)
            run = arm.run(seed)
            if reason := read_record(run.outcome)["reason"]:
                raise UserError(f"the trial stopped: {reason}")
            trainer_gb = read_record(run.outcome)["peak_memory_gb"]
            _warn_of_ties(run.history(run.steps))
            free_memory()
            what = ("validation", run.steps)
            started = time.monotonic()
            for stage in (sample, score):
                with Cohort(scratch, [(name, seed)]) as cohort:
                    stage(cohort, [what])
            prompt_seconds = (time.monotonic() - started) / prompts_evaluated(arm.config, counts[name], what[:1])
            step_seconds = fmean(step["seconds"] for step in run.history(run.steps)[run.steps // _BATCHES :])
            _project(store.study, counts, step_seconds, prompt_seconds)
    _show_memory(trainer_gb)


def _warn_of_ties(history: History) -> None:
    if (tied := fmean(step.get("tied_groups", 0) for step in history)) > 0.5:
        effect = f"{tied:.0%} of the trial's groups were tied, and a tied group teaches nothing"
        print(f"warning: {effect}. Likely cause, {cause_of_ties(history)}", file=sys.stderr)


def _trial(study: Study, name: str, results: Path, paid: bool, batches: int) -> Study:
    """The study with one short arm, and with the embedded judge standing in unless calls may be paid for."""
    arm = study.arms[name]
    steps = batches * arm.train.iterations
    changes: dict[str, object] = {"train": arm.train.model_copy(update={"steps": steps}), "logging": LoggingConfig()}
    evaluation = arm.eval.model_copy(update={"suites": {}, "metrics": {}, "anchor": None})
    changes["eval"] = evaluation
    changes |= {key: None for key, start in arm.starts.items() if start in study.arms}
    if study.parents(name):
        print("The trial starts from the base model, and not from another arm's result.")
    if arm.eval.suites or arm.eval.metrics:
        print("The trial leaves out eval.suites and eval.metrics, so their time is not in the figures.")
    if arm.resources.nodes > 1:
        print(f"The trial runs on this node alone, and not on {arm.resources.nodes}.")
        shard = arm.resources.shard and arm.resources.processes > 1
        changes["resources"] = arm.resources.model_copy(update={"nodes": 1, "shard": shard})
    weights, listings = dict(study.judge_weights), dict(study.model_listings)
    if api_judges(arm) and not paid:
        print("No API judge is called, so its time is not in the figures. --paid calls it.")
        changes["eval"] = evaluation.model_copy(update={"judge": None})
        if isinstance(arm.judge, ApiJudgeConfig):
            changes["judge"] = EmbeddedJudgeConfig()
            weights[SHIPPED] = JudgeWeights.model_validate_json(SHIPPED_WEIGHTS.read_bytes())
            listings |= {model: model for model in weights[SHIPPED].models.values()}
    arms = {name: arm.model_copy(update=changes)}
    trial = {
        "results": results,
        "common_store": None,
        "arms": arms,
        "judge_weights": weights,
        "model_listings": listings,
    }
    return study.model_copy(update=trial | {"sweeps": {}, "tuning_seeds": []})


def _project(study: Study, counts: Counts, step_seconds: float, prompt_seconds: float) -> None:
    steps = sum(study.own_steps(name) for name, _ in study.runs)
    prompts = sum(study_prompts(study, counts).values())
    minutes = (steps * step_seconds + prompts * prompt_seconds) / 60
    print(f"A step takes {step_seconds:.1f} s, and evaluating a prompt {prompt_seconds:.1f} s.")
    print(
        f"Projected time: {minutes:.1f} minutes for {steps} steps and {prompts} evaluated prompts, one job at a time."
    )


def _show_memory(trainer_gb: float) -> None:
    """`trainer_gb` is the leader's peak on its device, which this process does not see if the run has several."""
    import torch

    if torch.cuda.is_available():
        on_gpu = max(trainer_gb, torch.cuda.max_memory_allocated() / 1e9)
        print(f"Peak memory: {machine.peak_memory_gb():.1f} GB, and {on_gpu:.1f} GB on the GPU.")
    else:
        print(f"Peak memory: {max(trainer_gb, machine.peak_memory_gb()):.1f} GB.")
