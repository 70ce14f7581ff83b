"""`grpoflow smoke`."""

import resource
import sys
import tempfile
import time
from pathlib import Path

from grpoflow.config.inputs import SHIPPED_WEIGHTS
from grpoflow.config.judges import ApiJudgeConfig, EmbeddedJudgeConfig, JudgeWeights
from grpoflow.config.study import SHIPPED, Study
from grpoflow.core import gpus
from grpoflow.core.files import read_record
from grpoflow.core.store import Store
from grpoflow.data.prepare import prepare
from grpoflow.errors import UserError
from grpoflow.evaluate.sample import sample
from grpoflow.evaluate.score import score
from grpoflow.judge import Caller, build_judge
from grpoflow.models.fetch import pin
from grpoflow.pipeline.preflight import preflight
from grpoflow.train.stage import check_prompts, train

_STEPS = 2


def smoke(store: Store, name: str, dry: bool, paid: bool) -> None:
    """Try one arm at its real sizes. Only paid calls leave a trace, in the study's ledger and cache."""
    preflight(store)
    gpus.use(gpus.visible(), store.study.arms[name].resources.processes)
    seed = store.study.seeds[0]
    with tempfile.TemporaryDirectory(prefix="grpoflow-smoke-") as folder:
        scratch = Store(_trial(store.study, name, Path(folder), paid and not dry), store if paid else None)
        for model in scratch.study.models(name):
            pin(scratch, model)
        prepare(scratch, name)
        arm = scratch.arm(name)
        check_prompts(arm)
        if dry:
            from grpoflow.train.attempt import Attempt

            with Attempt(arm, seed, build_judge(scratch, arm.config.judge, Caller("smoke"))).trainer() as trainer:
                print(f"The trainer builds, with {trainer.get_num_trainable_parameters():,} trainable parameters.")
        else:
            train(arm, seed)
            run = arm.run(seed)
            if reason := read_record(run.outcome)["reason"]:
                raise UserError(f"the trial stopped: {reason}")
            started, last = time.monotonic(), {_STEPS: arm.samples(seed)[_STEPS]}
            sample(arm, seed, last)
            score(arm, seed, last)
            _project(store.study, run.history(_STEPS)[-1]["seconds"], time.monotonic() - started)
    _show_memory()


def _trial(study: Study, name: str, results: Path, paid: bool) -> Study:
    """The study with one short arm, and with the embedded judge standing in unless calls may be paid for."""
    arm = study.arms[name]
    changes = {"train": arm.train.model_copy(update={"steps": _STEPS}), "logging": type(arm.logging)()}
    weights, listings = dict(study.weights), dict(study.model_listings)
    if arm.api_judges and not paid:
        print("No API judge is called, so its time is not in the figures. --paid calls it.")
        changes["eval"] = arm.eval.model_copy(update={"judge": None})
        if isinstance(arm.judge, ApiJudgeConfig):
            changes["judge"] = EmbeddedJudgeConfig()
            weights[SHIPPED] = JudgeWeights.model_validate_json(SHIPPED_WEIGHTS.read_bytes())
            listings |= {model: model for model in (weights[SHIPPED].embedder, weights[SHIPPED].language_model)}
    arms = {name: arm.model_copy(update=changes)}
    return study.model_copy(update={"results": results, "arms": arms, "weights": weights, "model_listings": listings})


def _project(study: Study, step_seconds: float, evaluation_seconds: float) -> None:
    arms = [study.arms[name] for name, _ in study.runs]
    steps = sum(arm.train.steps for arm in arms)
    evaluations = 1 + sum(len(arm.eval_steps(arm.train.steps)) - 1 for arm in arms)
    minutes = (steps * step_seconds + evaluations * evaluation_seconds) / 60
    print(f"A step takes {step_seconds:.1f} s, and evaluating a checkpoint {evaluation_seconds:.1f} s.")
    print(f"Projected time: {minutes:.1f} minutes for {steps} steps and {evaluations} evaluations, one job at a time.")


def _show_memory() -> None:
    import torch

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    on_gpu = f", and {torch.cuda.max_memory_allocated() / 1e9:.1f} GB on the GPU" if torch.cuda.is_available() else ""
    print(f"Peak memory: {peak / 1e9:.1f} GB{on_gpu}.")
