"""One attempt at a run: from its last checkpoint to its end, or to whatever stops it first."""

import logging
import math
import platform
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from grpoflow import __version__
from grpoflow.config.settings import Arm
from grpoflow.core.deadline import Deadline, OutOfTime
from grpoflow.core.files import read_record, staged, write_record
from grpoflow.core.machine import peak_memory_gb
from grpoflow.core.records import Diverged, optional
from grpoflow.core.store import ArmStore
from grpoflow.engines.choice import Choice, choose
from grpoflow.judge import Caller, Judge, JudgeStopped
from grpoflow.models import loading
from grpoflow.models.fetch import locate
from grpoflow.scoring import open_task
from grpoflow.train import guardrail, team
from grpoflow.train.assembly import assemble
from grpoflow.train.progress import Progress
from grpoflow.train.trainer import Leader, StudyTrainer

log = logging.getLogger(__name__)

MAX_LOGPROB_GAP = 0.1
_LIBRARIES = ("torch", "transformers", "trl", "peft", "sentence-transformers")


class _Stop(Exception):
    """The run ends early. The weights after step `sound` are the last that can be trusted."""

    def __init__(self, reason: str, sound: int) -> None:
        super().__init__(reason)
        self.sound = sound


class Attempt:
    """The leader's side of a run. The caller holds the run's lease."""

    def __init__(self, arm: ArmStore, seed: int, judge: Judge | None) -> None:
        self._arm, self._seed, self._judge, self._run = arm, seed, judge, arm.run(seed)
        self._label = f"{arm.name} seed {seed}"
        self._deadline = Deadline()
        self._start = self._run.resume()
        self._history = self._run.history(self._start)
        self._hardware = _hardware(arm.config)
        self._choice = self._pinned_engine()

    @contextmanager
    def trainer(self) -> Iterator[StudyTrainer]:
        """Load the models and build the trainer. Its engine and followers end with the block."""
        arm, choice = self._arm, self._choice
        with (
            open_task(arm.store, arm.config, self._judge, Caller("train", arm.name, self._seed)) as task,
            team.followers(arm, self._seed, choice.kind, self._start),
        ):
            self._trainer = assemble(arm, self._seed, choice.kind == "torch", Leader(choice, task, self._on_step))
            with closing(self._trainer.parts.sampler.engine):
                yield self._trainer

    def train(self) -> None:
        """Train to the end and write the run's outcome. A stopped judge or the deadline leaves a checkpoint."""
        run, start = self._run, self._start
        with self.trainer() as trainer:
            if start:
                log.info("%s: carrying on from step %d", self._label, start)
            else:
                self._save(0)
            with staged(run.tokenizer) as draft:
                trainer.parts.sampler.renderer.tokenizer.save_pretrained(draft)
            try:
                with Progress(self._label, start, run.steps) as self._progress:
                    trainer.train_from(run, start)
            except Diverged as error:
                self._finish(f"diverged after step {len(self._history)}: {error}", len(self._history) - 1)
            except _Stop as stop:
                self._finish(str(stop), stop.sound)
            except (JudgeStopped, OutOfTime):
                if len(self._history) not in run.saved_steps():
                    self._save(len(self._history))
                raise
            else:
                self._finish(None, run.steps)

    def _pinned_engine(self) -> Choice:
        """The engine of the attempt that began the run. `auto` must not change its mind on another node."""
        config, path = self._arm.config, self._run.beginning
        if not self._start:
            choice = choose(config.engine, config.vllm_obstacle(), loading.device().type == "cuda")
            write_record(path, {"engine": choice.kind, "reason": choice.reason, "hardware": self._hardware})
        began = read_record(path)
        if began["hardware"] != self._hardware:
            log.warning("%s began on %s, so rounding will differ from an unbroken run", self._label, began["hardware"])
        return Choice(began["engine"], began["reason"])

    def _on_step(self, figures: dict[str, Any], details: dict[str, Any]) -> None:
        config, step = self._arm.config, figures["step"]
        finite = all(math.isfinite(figures[name]) for name in ("loss", "grad_norm", "logprob_gap"))
        figures = {name: optional(value) if isinstance(value, float) else value for name, value in figures.items()}
        write_record(self._run.step_file(step), {"figures": figures, **details})
        self._history.append(figures)
        self._progress.update(figures)

        # Step n's figures describe the weights after step n - 1.
        if not finite:
            raise _Stop(f"diverged at step {step}: the loss or its gradient is not finite", step - 2)
        if figures["logprob_gap"] > MAX_LOGPROB_GAP:
            gap = f"the sampler's and the trainer's log-probabilities differ by {figures['logprob_gap']:.2f} a token"
            raise _Stop(f"diverged at step {step}: {gap}", step - 2)
        main = None if config.task.HAS_GATES else max(config.weights, key=config.weights.__getitem__)
        if reason := guardrail.collapse(self._history, config.guardrail, main):
            raise _Stop(f"guardrail at step {step}: {reason}", step - config.guardrail.window)
        if guardrail.stalled(self._history, config.guardrail):
            log.warning("%s: every group of the last %d steps was tied", self._label, config.guardrail.window)
        if step % config.train.save_every == 0 or step == self._run.steps:
            self._save(step)
        slowest = max(past["seconds"] for past in self._history[self._start :][-10:])
        batch = config.train.iterations  # a run can only resume between batches
        if step < self._run.steps and step % batch == 0 and not self._deadline.allows(1.5 * slowest * batch):
            raise OutOfTime(f"{self._label}: saved at step {step} of {self._run.steps}, as the job's time is nearly up")

    def _save(self, step: int) -> None:
        def write(weights: Path, state: Path) -> None:
            self._trainer.parts.adapter.save(self._trainer.model, weights)
            if step:
                self._trainer.save_state_to(state)

        self._run.save(step, write, self._arm.config.train.kept_every)

    def _finish(self, reason: str | None, sound: int) -> None:
        source = locate(self._arm.store, self._arm.config.model)
        libraries = {name: version(name) for name in _LIBRARIES}
        outcome = {
            "status": "stopped" if reason else "finished",
            "reason": reason,
            "steps": len(self._history),
            "final_step": max(step for step in self._run.saved_steps() if step <= max(0, sound)),
            "key": self._arm.keys.run(self._seed),
            "base_model": source.name,
            "base_revision": source.revision,
            "engine": self._choice.kind,
            "engine_reason": self._choice.reason,
            "trainable_parameters": self._trainer.get_num_trainable_parameters(),
            "peak_memory_gb": torch.cuda.max_memory_allocated() / 1e9
            if torch.cuda.is_available()
            else peak_memory_gb(),
            "versions": {"grpoflow": __version__, "python": platform.python_version(), **libraries},
            "hardware": self._hardware,
        }
        write_record(self._run.outcome, outcome, indent=2)


def _hardware(arm: Arm) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name() if loading.device().type == "cuda" else "cpu",
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "processes": arm.resources.processes,
        "dtype": str(loading.dtype(arm.train.dtype)).removeprefix("torch."),
    }
