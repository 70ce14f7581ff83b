"""One run while it trains: its parts, the batch that it is filling, and how it ends."""

import logging
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from grpoflow import __version__
from grpoflow.adapters.base import trainable
from grpoflow.algorithms.own import OwnFunctions
from grpoflow.algorithms.selection import Algorithm, Imitation
from grpoflow.cohort import Member
from grpoflow.config.settings import Arm
from grpoflow.core.interfaces import BatchSelector, GroupScorer, StepRecorder, Task
from grpoflow.core.records import Batch, Diverged, Example, GroupScore, RolloutGroup, Stopped
from grpoflow.engines.spec import require_vllm
from grpoflow.errors import UserError
from grpoflow.judge import Caller, Judge, JudgeStopped
from grpoflow.models import loading
from grpoflow.models.device import require_compiler
from grpoflow.models.fetch import locate
from grpoflow.models.onednn import use_onednn
from grpoflow.planning.memory import GB, plan_memory
from grpoflow.planning.model_shape import ModelShape
from grpoflow.planning.shared import Shared
from grpoflow.planning.sharing import widest
from grpoflow.rewards.functions import demonstration
from grpoflow.scoring import build_task
from grpoflow.store.formats import read_record
from grpoflow.store.identity import VERIFIER_VERSION
from grpoflow.store.layout import ArmStore
from grpoflow.store.seals import Check
from grpoflow.system.deadline import Deadline, OutOfTime
from grpoflow.system.machine import peak_memory_gb
from grpoflow.system.workspace import seed_global_generators
from grpoflow.train import distributed
from grpoflow.train.collector import Collector, Request
from grpoflow.train.distributed import from_leader, on_leader
from grpoflow.train.learner import Learner
from grpoflow.train.loggers import open_loggers
from grpoflow.train.monitor import Monitor, Stopwatch
from grpoflow.train.policy import load_for_training
from grpoflow.train.progress import Progress
from grpoflow.train.requests import Requester
from grpoflow.train.schedule import PromptSchedule
from grpoflow.train.sharded import GatheringMonitor

log = logging.getLogger(__name__)

_LIBRARIES = ("torch", "transformers", "trl", "peft", "sentence-transformers")


@dataclass(frozen=True)
class Scorer:
    """Shows the task the text of the rollouts. Supervised training has no task, and its groups have no channels."""

    task: Task | None

    def score(self, groups: Sequence[RolloutGroup], step: int) -> list[GroupScore]:
        """Each group's channels and gates."""
        if self.task is None:
            return [GroupScore({}, {}, [], {}) for _ in groups]
        return self.task.score([rollouts.group for rollouts in groups], step)


class TrainingRun:
    """Each of a run's processes has one. The job holds the run's lease, and only the leader has a `judge`."""

    def __init__(self, member: Member, judge: Judge | None, shared: Shared, collector: Collector) -> None:
        """Load the models, and build the parts as they were at the run's last checkpoint."""
        arm, seed, deadline = member.arm, member.seed, Deadline()
        self._member, self._stored, self._runs_in_job = member, arm.run(seed), len(shared.arms) or 1
        self._hardware = _hardware(arm.config)
        self._start = start = from_leader(lambda: arm.resume(seed))
        self.config = config = _planned(arm, arm.config.changed({"engine": arm.engine(self._stored)}), shared)
        train, task = config.train, None
        own = OwnFunctions(config, seed, arm.store.study.code)
        require_compiler()
        if config.engine.starts_vllm and not train.is_supervised:
            require_compiler(require_vllm(config.engine))
        if not (distributed.rank() or train.is_supervised):
            caller = Caller("train", arm.name, seed)
            task = build_task(arm.store, arm.setup, judge, caller, shared, train.steps, state=own.memory.state)
        examples = _training_examples(arm)
        self.policy = policy = load_for_training(arm, seed, shared)
        algorithm = on_leader(lambda: Algorithm(own, policy.renderer))
        self.algorithm: BatchSelector = Imitation() if train.is_supervised else algorithm
        self.schedule = PromptSchedule(examples, seed, train, algorithm.choose if train.curriculum else None)
        shares_weights = (config.engine.in_process and not train.max_lag) or train.is_supervised
        tokenizer = policy.renderer.tokenizer
        self.learner = learner = Learner(policy.model, tokenizer, own, policy.reference, shares_weights)
        if learner.logprobs.packs and not config.resources.shard:
            use_onednn(policy.model)
        log.info("training by the %s path", "packed" if learner.logprobs.packs else "general")
        from_leader(lambda: self._save_beginning(shared))
        if start:
            policy.load(self._stored.weights(start))
        if 0 < start < train.steps:
            learner.load_state(self._stored.trainer_state(start))
        self.requester = Requester(member, config, policy, self.schedule, task, learner.history, shared)
        self.scorer: GroupScorer = on_leader(lambda: Scorer(task))
        self.monitor: StepRecorder = on_leader(lambda: self._monitor(deadline, examples))
        if learner.sharded:
            self.monitor = GatheringMonitor(self.monitor, config, learner.sharded, policy.model, policy.whole)
        self._retired = self._stored.retired(start) if train.retire_at else frozenset()
        self._timed = Stopwatch()
        #: The batch that is being filled, and what to sample next.
        self.batch, self.requests = Batch(start + 1), list[Request]()
        member.stack.callback(lambda: collector.cancel(self.requests))

    @property
    def is_over(self) -> bool:
        """Whether the run has ended, has failed or must wait for another job."""
        return self._member.is_over

    @property
    def trainable_parameters(self) -> int:
        """How many weights learn."""
        return sum(parameter.numel() for parameter in trainable(self.policy.model).values())

    @contextmanager
    def working(self, sampling_seconds: float = 0.0) -> Iterator[Stopwatch]:
        """The run's own part of a round. If it is stopped, it ends with its outcome, or with a checkpoint to go on."""
        self._timed.add("sample", sampling_seconds)
        with self._member.working():
            seed_global_generators(self._member.seed, self.batch.step, self.batch.rounds)
            try:
                yield self._timed
            except Diverged as error:
                done = self.monitor.steps_done()
                self._end(f"diverged after step {done}: {error}", done - 1)
            except Stopped as stop:
                self._end(stop.reason, stop.sound, stop.behaviour)
            except (JudgeStopped, OutOfTime):
                self.monitor.save()
                raise

    def advance(self, batch: Batch) -> None:
        """Go on from a batch: to its refill, to the next step, or to the end."""
        if self.schedule.is_full(batch):
            self._retired, batch = self._retired | batch.solved, Batch(self.schedule.steps_of(batch).stop)
        self.batch = batch
        if batch.step <= self.config.train.steps:
            self.requests = self.requester.requests(batch, self._retired)
        else:
            # A step's metrics show that the update before it left sound weights. The last update has no next step.
            self.learner.check_finite(self.policy.renderer.render([Example("", "a")])[0])
            self._end(None, self.config.train.steps)

    def _save_beginning(self, shared: Shared) -> None:
        """Call it while the weights are those of step 0, which follow from the seed alone."""
        run, label = self._stored, self._member.label
        if not (self._start and run.beginning.restore()):
            verifier = run.origin().get("verifier", VERIFIER_VERSION) if self._start else VERIFIER_VERSION
            began = {"engine": self.config.engine.kind, "hardware": self._hardware, "verifier": verifier}
            run.beginning.write_record(began)
        if (hardware := read_record(run.beginning.path)["hardware"]) != self._hardware:
            log.warning("%s began on %s, so rounding will differ from an unbroken run", label, hardware)
        if not self._start or run.stored_weights(0).damage(Check.CHANGED):
            run.save(0, lambda weights, _: self._write_checkpoint(weights, None), self.config.train.kept_every)
        with run.tokenizer.writing() as draft:
            self.policy.renderer.tokenizer.save_pretrained(draft)
        for stored in (run.stored_weights(0), run.tokenizer):  # both can be made again, so one copy is enough
            stored.link_to_equals(lambda sha256, path: shared.once(("file", sha256), lambda: path))
        if self._start:
            log.info("%s: carrying on from step %d", label, self._start)

    def _vouch(self) -> None:
        arm = self._member.arm
        self._member.vouch_for(self._stored, arm.store.study.training_models(arm.name))

    def _write_checkpoint(self, weights: Path, state: Path | None) -> None:
        self._vouch()
        self.policy.adapter.save(self.policy.whole, weights)
        if state:
            self.learner.save_state(state)

    def _monitor(self, deadline: Deadline, examples: Sequence[Example]) -> Monitor:
        assert self.policy.norms
        member, run, logs = self._member, self._stored, self._member.arm.store.study.results / "logs"
        name = f"{member.arm.name}-seed-{member.seed}"
        loggers = member.stack.enter_context(open_loggers(member.arm.config, logs, name, run.spec.key))
        progress = member.stack.enter_context(Progress(member.label, self._start, run.steps))
        parts = (self._write_checkpoint, self.policy.norms, [progress.update, *loggers], deadline, examples)
        return Monitor(member.arm.config, run, member.label, self._start, *parts)

    def _end(self, reason: str | None, sound: int, behaviour: dict[str, object] | None = None) -> None:
        steps = self.monitor.steps_done()
        from_leader(lambda: self._write_outcome(reason, steps, sound, behaviour))
        self._member.end()

    def _write_outcome(self, reason: str | None, steps: int, sound: int, behaviour: dict[str, object] | None) -> None:
        run, source = self._stored, locate(self._member.arm.store, self.config.model)
        libraries = {name: version(name) for name in _LIBRARIES}
        earlier = (step for step in reversed(run.saved_steps()) if step <= sound)
        outcome = {
            "status": "stopped" if reason else "finished",
            "reason": reason,
            "steps": steps,
            "final_step": next((step for step in earlier if not run.stored_weights(step).damage(Check.CHANGED)), 0),
            "sound_step": sound,
            **({"behaviour": behaviour} if behaviour else {}),
            "verifier": run.origin()["verifier"],
            **self.config.train.model_dump(include={"save_every", "keep"}),
            "key": run.spec.key,
            "base_model": source.name,
            "base_revision": source.revision,
            "engine": self.config.engine.kind,
            "engine_reason": run.notes.get("engine_reason", "the run began with it"),
            "trainable_parameters": self.trainable_parameters,
            "peak_memory_gb": torch.cuda.max_memory_allocated() / 1e9
            if torch.cuda.is_available()
            else peak_memory_gb(),
            "runs_in_job": self._runs_in_job,
            "versions": {"grpoflow": __version__, "python": platform.python_version(), **libraries},
            "hardware": self._hardware,
        }
        if not reason:
            run.stored_weights(run.steps).require(Check.CHANGED)
        self._vouch()
        run.finish(outcome)


def _planned(arm: ArmStore, config: Arm, shared: Shared) -> Arm:
    """The settings with those that `resources.plan_memory` chooses for the leader's GPU."""
    if not (config.resources.plan_memory and torch.cuda.is_available()):
        return config
    source, kind = locate(arm.store, config.model), config.engine.kind
    try:
        teacher = locate(arm.store, config.teacher_model).folder / "config.json" if config.teacher_model else None
        shape = ModelShape.read(source.folder / "config.json", teacher)
    except UserError as error:
        log.warning("warning: %s, so the run's memory is not planned", error)
        return config
    card_gb = from_leader(lambda: torch.cuda.get_device_properties(0).total_memory / GB)
    if shared.arms:  # they share one vLLM, so its settings are planned for all of them
        together = plan_memory(shape, widest(shared.arms), card_gb, kind, len(shared.arms))
        config = config.changed({"engine": together.arm.engine.of_kind(kind)})
    plan = plan_memory(shape, config, card_gb, kind, len(shared.arms) or 1)
    log.log(logging.WARNING if plan.faults else logging.INFO, "memory plan: %s", plan.describe())
    return plan.arm


def _training_examples(arm: ArmStore) -> list[Example]:
    examples, train = arm.data.examples("train"), arm.config.train
    if not train.is_supervised:
        return examples
    answered = list(filter(demonstration, examples))
    if len(answered) < train.prompts_per_step:
        found = f"{len(answered)} training rows with an answer, and train.prompts_per_step is {train.prompts_per_step}"
        advice = "task.columns: {demonstration: NAME} names the answers"
        raise UserError(f"{arm.config.task.data_name}: has {found}; {advice}")
    if unanswered := len(examples) - len(answered):
        log.warning("%d of %d training rows have no answer to learn, and are left out", unanswered, len(examples))
    return answered


def _hardware(arm: Arm) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name() if loading.device().type == "cuda" else "cpu",
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "processes": arm.resources.world_size,
        "dtype": str(loading.dtype(arm.train.dtype)).removeprefix("torch."),
    }
