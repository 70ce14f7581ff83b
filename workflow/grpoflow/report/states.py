"""Where each run stands, read from the store while jobs may be writing to it."""

from dataclasses import dataclass, replace

from grpoflow.explain.diagnosis import diagnose
from grpoflow.store.formats import Damaged, read_record
from grpoflow.store.layout import ArmStore, Store
from grpoflow.store.run import Run
from grpoflow.store.seals import Check
from grpoflow.system.locks import is_leased

_MOST_STEPS_READ = 120


@dataclass(frozen=True)
class State:
    """`status` is finished, stopped, running, failed, interrupted, damaged or missing."""

    status: str
    reason: str | None = None
    steps: int = 0
    #: None until the arm's models are pinned and its data prepared.
    run: Run | None = None
    #: `older verifier`, `older reader` or `older verifier and reader`.
    trained_under: str | None = None


def state_of(store: Store, arm: str, seed: int) -> State:
    """The state of a run under the study's present settings."""
    if not (results := store.arm(arm)).is_ready:
        failures = [path for stage in ("fetch", "download", "prepare") for path in store.failures.glob(f"{stage}.*")]
        return State("missing", min(failures).read_text(encoding="utf-8") if failures else "it has not started")
    try:
        state = _state(results, seed)
    except Damaged as error:
        return State("damaged", str(error))
    older = results.older_parts(state.run) if state.run and state.status != "missing" else []
    return replace(state, trained_under=f"older {' and '.join(older)}") if older else state


def diagnosis_of(store: Store, arm: str, state: State) -> str | None:
    """Why a run is not learning, by its steps so far."""
    if not state.run or state.status == "damaged":
        return None
    stopped, config = state.reason if state.status == "stopped" else None, store.arm(arm).config
    # A long run is judged by evenly spaced steps, since each has a file of its own.
    steps = range(1, state.steps + 1, 1 + state.steps // _MOST_STEPS_READ)
    history = [metrics for step in steps for metrics in state.run.history(step, step)]
    return diagnose(history, config, stopped, state.run.outcome.exists())


def _state(arm: ArmStore, seed: int) -> State:
    run, failure = arm.run(seed), arm.store.failure("train", arm.name, seed)
    if run.outcome.exists():
        if damage := arm.damage(seed, Check.SIZES):
            raise Damaged(damage[0])
        outcome = read_record(run.outcome)
        return State(outcome["status"], outcome["reason"], outcome["steps"], run)
    steps = run.steps_done()
    if is_leased(run.family):
        return State("running", None, steps, run)
    if failure.exists():
        return State("failed", failure.read_text(encoding="utf-8"), steps, run)
    if steps or run.attempt_mark.exists():
        return State("interrupted", "its job was killed or ran out of time", steps, run)
    return State("missing", "it has not started", steps, run)
