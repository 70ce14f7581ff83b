"""`grpoflow status`."""

import json
import math
import time
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import timedelta
from statistics import fmean
from typing import Any

import duckdb

from grpoflow.commands.terminal import print_table
from grpoflow.core.records import mean_of
from grpoflow.errors import UserError
from grpoflow.pipeline.survey import Survey
from grpoflow.report.cost import dollars, load_ledger, spending
from grpoflow.report.states import State, diagnosis_of, state_of
from grpoflow.store.changes import Changes
from grpoflow.store.formats import Damaged
from grpoflow.store.layout import ArmStore, Store
from grpoflow.store.published import left_over
from grpoflow.store.rounds import planned_runs
from grpoflow.store.run import Run
from grpoflow.store.studies import takeover_warnings

_RECENT_STEPS = 5
#: A step is overdue once it has taken this many times the slowest recent one, and these seconds more for a checkpoint.
_PATIENCE, _GRACE_SECONDS = 3, 2


def show_status(store: Store, as_json: bool = False) -> bool:
    """Returns whether a run has failed. Spend includes a run's earlier attempts and settings."""
    with duckdb.connect() as db:
        load_ledger(db, store)
        cost = spending(db)
    spent, survey = {(part["arm"], part["seed"]): part["total_usd"] for part in cost["by_run"]}, Survey(store)
    runs: list[dict[str, Any]] = [
        _run(store, *run) | {"spent_usd": spent.get(run, 0.0), "would_train": ("train", *run) in survey.due}
        for run in planned_runs(store)
    ]
    notes, has_failed = [*_reasons(store, survey), *_store_notes(store, survey)], bool(failures := store.failed())
    if as_json:
        print(
            json.dumps({"runs": runs, "failures": failures, "notes": notes, "spent_usd": cost["total_usd"]}, indent=2)
        )
        return has_failed
    print_table(
        ("arm", "seed", "state", "step", "training reward", "time left", "evaluated", "spent"),
        (
            (
                *(run["arm"], run["seed"], "not started" if run["status"] == "missing" else run["status"]),
                f"{run['step']}/{run['steps']}",
                None if run["reward"] is None else f"{run['reward']:.2f}",
                *(run["time_left"], ", ".join(map(str, run["evaluated"])) or None, dollars(run["spent_usd"])),
            )
            for run in runs
        ),
    )
    untrained = ", ".join(f"{run['arm']} seed {run['seed']}" for run in runs if run["would_train"])
    print(
        *(f"{run['arm']} seed {run['seed']}: {remark}" for run in runs for remark in run["remarks"]),
        f"The workflow would train: {untrained}." if untrained else "The workflow would train nothing.",
        *notes,
        f"Spent in all: {dollars(cost['total_usd'])}",
        sep="\n",
    )
    return has_failed


def _run(store: Store, name: str, seed: int) -> dict[str, Any]:
    """Reward and pace are means of the last few steps."""
    state, train = state_of(store, name, seed), store.study.arms[name].train
    reward, left, evaluated = None, None, []
    remarks = [state.reason] if state.status in ("stopped", "failed", "damaged") else []
    if state.run and state.status != "damaged":
        recent = state.run.history(state.steps, max(1, state.steps - _RECENT_STEPS + 1))
        reward = mean_of([metrics.get("reward") for metrics in recent]) if recent else None
        if not (state.run.outcome.exists() or store.study.arms[name].is_external):
            left, remark = _time_left(state, state.run, [step["seconds"] for step in recent])
            remarks.append(remark)
        if state.steps:
            evaluated = [step for split, step in store.arm(name).evaluated(seed) if split == "validation"]
    remarks.append((diagnosis := diagnosis_of(store, name, state)) and f"not learning, {diagnosis}")
    remarks.append(state.trained_under and f"trained under an {state.trained_under}")
    goal = state.run.steps if state.run else f"{train.epochs:g} epochs" if train.epochs else train.steps
    return (
        {"arm": name, "seed": seed, "status": state.status, "reason": state.reason, "step": state.steps, "steps": goal}
        | {"reward": reward, "time_left": left, "evaluated": evaluated, "diagnosis": diagnosis}
        | {"remarks": list(filter(None, remarks))}
    )


def _time_left(state: State, run: Run, seconds: list[float]) -> tuple[str | None, str | None]:
    """The estimate from recent steps' `seconds`, and a remark. Their pace says nothing of a run that has gone quiet."""
    if state.status == "running":
        marks = (run.attempt_mark, run.step_file(state.steps), run.beginning.path)
        quiet = time.time() - max((path.stat().st_mtime for path in marks if path.exists()), default=time.time())
        if not seconds:
            return "unknown", f"no step has ended in {_clock(quiet)}"
        if quiet > _PATIENCE * max(seconds) + _GRACE_SECONDS:
            remark = f"no step has ended in {_clock(quiet)}, though one took {fmean(seconds):.2g} s; it may be stuck"
            return f"{_clock(quiet - fmean(seconds))} overdue", remark
    return (_clock(fmean(seconds) * (run.steps - state.steps)) if seconds else None), None


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=max(1, math.ceil(seconds))))


def _reasons(store: Store, survey: Survey) -> list[str]:
    """Why each stale stage would run, in a line for each arm. A run that is merely new or unfinished gets none."""
    changes, seeds, planned = Changes(store), defaultdict(list), Counter(name for name, _ in planned_runs(store))
    for arm in map(store.arm, store.study.arms):
        for seed in store.study.seeds_of(arm.name):
            with suppress(Damaged):
                if (stages := survey.stages((arm.name, seed))) and (
                    found := _differences(changes, arm, seed, stages[0])
                ):
                    seeds[arm.name, f"{', '.join(found)} (reruns {stages[0]})"].append(seed)
    lines = []
    for (name, reason), own in seeds.items():
        is_all = len(own) == planned[name]
        lines.append(f"{name}{'' if is_all else ' seed ' + ', '.join(map(str, own))}: {reason}")
    try:
        changes.refuse_changed_defaults(store.study.runs)
    except UserError as refusal:
        lines.append(f"The workflow would stop: {refusal}")
    return lines


def _differences(changes: Changes, arm: ArmStore, seed: int, stage: str) -> list[str]:
    if stage == "train":
        return changes.of_run(arm, seed)
    absent = (each for each in arm.with_scores(arm.samples(seed)) if not each.path.exists())
    return list(dict.fromkeys(line for each in absent for line in changes.of_evaluation(each)))


def _store_notes(store: Store, survey: Survey) -> list[str]:
    notes, study = takeover_warnings(store), store.study
    if store.stored_runs() and (unready := [name for name in study.arms if not store.arm(name).is_ready]):
        cause = "data or models that are new, changed or moved, so the workflow has yet to see which stored runs fit"
        notes.append(f"{', '.join(unready)}: {cause}.")
    if store.database.exists() and ("database",) in survey.due:
        notes.append(f"{store.report} and {store.database} are out of date; run the workflow to replace them.")
    if folders := left_over(store):
        notes.append(f"Not part of the study: {', '.join(map(str, folders))}. `grpoflow prune` can delete them.")
    return notes
