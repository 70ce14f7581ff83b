"""What follows each step: its record, the guardrail, a checkpoint, and a look at the job's deadline."""

import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from grpoflow.config.settings import Arm
from grpoflow.core.records import Batch, Example, Stopped
from grpoflow.explain.changes import describe
from grpoflow.explain.diagnosis import cause_of_ties, diagnose
from grpoflow.store.run import Run
from grpoflow.system.deadline import Deadline, OutOfTime
from grpoflow.train import guardrail
from grpoflow.train.gaming import GamingWatch
from grpoflow.train.loggers import Logger
from grpoflow.train.norms import UpdateNorms
from grpoflow.train.tables import batch_metrics, rollout_rows

log = logging.getLogger(__name__)

MAX_LOGPROB_GAP = 0.1
#: A model's weights are far smaller than this. Normalisation layers keep its logits finite however large they grow,
#: so a step that overwrites them shows in nothing but its size.
MAX_WEIGHT_CHANGE = 1.0
_PHASES = ("sample", "reference", "reward", "update")


def is_save_step(arm: Arm, step: int) -> bool:
    """Whether a checkpoint follows this step in a run that is not interrupted."""
    return step % arm.train.save_every == 0 or step == arm.train.steps


class Stopwatch:
    """Adds up the time that a step spends in each phase. In a shared job, that is the run's share of the time."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(_PHASES, 0.0)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        """Count the block's time towards `phase`."""
        started = time.perf_counter()
        yield
        self.add(phase, time.perf_counter() - started)

    def add(self, phase: str, seconds: float) -> None:
        """Count some time towards `phase`."""
        self._seconds[phase] += seconds

    def take(self) -> dict[str, float]:
        """The times since the last call, as columns of `steps`."""
        seconds, self._seconds = self._seconds, dict.fromkeys(_PHASES, 0.0)
        return {"seconds": sum(seconds.values()), **{f"{phase}_seconds": value for phase, value in seconds.items()}}


class Monitor:
    """The leader's record of one attempt at a run, which begins after step `start`."""

    def __init__(
        self,
        arm: Arm,
        run: Run,
        label: str,
        start: int,
        write_checkpoint: Callable[[Path, Path], None],
        norms: UpdateNorms,
        loggers: Sequence[Logger],
        deadline: Deadline,
        examples: Sequence[Example],
    ) -> None:
        self._arm, self._run, self._label = arm, run, label
        self._write_checkpoint, self._norms, self._loggers, self._deadline = write_checkpoint, norms, loggers, deadline
        self._history = run.history(start)
        self._watch = GamingWatch(arm, examples)
        self._watch.resume(run, start)
        self._diagnosed: set[str] = set()
        self._ends = deque([time.monotonic()], maxlen=11)
        norms.begin()

    def steps_done(self) -> int:
        """The last step that has been recorded."""
        return len(self._history)

    def record(self, step: int, batch: Batch, update: Mapping[str, float | None]) -> None:
        """Store a step with the learner's metrics. Raises `Stopped` or `OutOfTime` if the run is not to go on."""
        rows = rollout_rows(batch, self._arm)
        norms = self._norms.after_step()
        change = self._norms.typical_change(norms)
        metrics = {**batch_metrics(batch, rows, self._arm), **update, "weight_change": change}
        rows = rows if step == batch.step else []  # a batch that serves several steps is stored with the first
        if self._arm.train.drop_tied:
            metrics["dropped_tokens"] = float(sum(row["tokens"] for row in rows if "group_dropped" in row))
        present = {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}
        self._history.append({"step": step, **dict.fromkeys(metrics), **present})
        self._watch.add(rows)
        self._run.write_step(step, self._history[-1], rows, norms, batch.solved)
        for logger in self._loggers:
            logger(step, present)
        if self._arm.engine.restarts and batch.groups[0].rollouts.trajectories[0].version != batch.step - 1:
            update = {**update, "logprob_gap": None}  # the sampler has older weights, so a gap is no fault
        self._stop_if_diverged(step, update, change)
        self._apply_guardrail(step)
        self._warn_if_not_learning(step)
        if is_save_step(self._arm, step):
            self.save()
        self._stop_before_deadline(step)

    def save(self) -> None:
        """Write a checkpoint of the last recorded step, unless there is one."""
        step = self.steps_done()
        if step not in self._run.saved_steps():
            self._run.save(step, self._write_checkpoint, self._arm.train.kept_every)

    def _stop_if_diverged(self, step: int, update: Mapping[str, float | None], change: float) -> None:
        """`update` describes the weights after the step before, so if it is faulty the sound ones are two back."""
        if not all(math.isfinite(update[name] or 0) for name in ("loss", "grad_norm", "logprob_gap")):
            raise Stopped(f"diverged at step {step}: the loss or its gradient is not finite", step - 2)
        if (gap := update["logprob_gap"] or 0) > MAX_LOGPROB_GAP:
            cause = f"the sampler's and the trainer's log-probabilities differ by {gap:.2f} a token"
            raise Stopped(f"diverged at step {step}: {cause}", step - 2)
        if change > MAX_WEIGHT_CHANGE:
            cause = f"it changed the trainable weights by {change:.3g} each; lower train.learning_rate"
            raise Stopped(f"diverged at step {step}: {cause}", step - 1)

    def _apply_guardrail(self, step: int) -> None:
        arm, window = self._arm, guardrail.window_at(step, self._arm.guardrail)
        if arm.train.is_supervised:
            return
        main, weight = (None, 1.0) if arm.task.HAS_GATES else guardrail.main_channel(arm.reward_weights)
        if reason := guardrail.collapse(self._history, arm.guardrail, main, weight):
            raise Stopped(f"guardrail at step {step}: {reason}", step - window)
        if change := self._watch.gaming(self._history):
            found = {"kind": change.kind, "detail": change.detail, "before": change.before, "after": change.after}
            advice = f"if that is wanted, set guardrail.allow: [{change.kind}]"
            reason = f"it is gaming its reward, as {describe(change.kind, change.detail, change.before, change.after)}"
            raise Stopped(f"guardrail at step {step}: {reason}; {advice}", step - window, found)
        if tied := guardrail.stalled(self._history, arm.guardrail):
            effect = f"every group of the last {tied} steps was tied, so it is learning nothing"
            cause = cause_of_ties(self._history[-tied:], self._history[:-tied])
            log.warning("warning: %s: %s. Likely cause, %s", self._label, effect, cause)
            self._diagnosed.add(cause.partition(":")[0])

    def _warn_if_not_learning(self, step: int) -> None:
        """Each cause is named once. This reads all steps so far, so it looks at steps 5, 10, 20 and so on."""
        has_ended = step == self._run.steps
        is_due = has_ended or (step % 5 == 0 and (step // 5).bit_count() == 1)
        cause = diagnose(self._history, self._arm, has_ended=has_ended) if is_due else None
        if cause and (word := cause.partition(":")[0]) not in self._diagnosed:
            self._diagnosed.add(word)
            log.warning("warning: %s: not learning by step %d, %s", self._label, step, cause)

    def _stop_before_deadline(self, step: int) -> None:
        """Steps are timed by the wall clock here, since they include the work of the job's other runs."""
        self._ends.append(time.monotonic())
        slowest = max(later - earlier for earlier, later in itertools.pairwise(self._ends))
        steps, batch = self._run.steps, self._arm.train.iterations  # a run can only resume between batches
        if step < steps and step % batch == 0 and not self._deadline.allows(1.5 * slowest * batch):
            raise OutOfTime(f"{self._label}: saved at step {step} of {steps}, as the job's time is nearly up")
