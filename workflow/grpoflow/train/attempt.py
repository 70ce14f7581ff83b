"""One attempt at a run: from its last checkpoint to its end, or to whatever stops it first."""

import logging
import math
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from grpoflow.adapters import build_adapter
from grpoflow.config.hashing import derive_seed
from grpoflow.core.files import staged, write_record
from grpoflow.core.records import Diverged, Policy, optional
from grpoflow.core.store import ArmStore
from grpoflow.data.prepare import load_split
from grpoflow.engines import build_engine
from grpoflow.engines.groups import GroupSampler
from grpoflow.errors import UserError
from grpoflow.judge import Judge, JudgeStopped
from grpoflow.models import loading
from grpoflow.models.fetch import locate
from grpoflow.models.renderer import Renderer
from grpoflow.tasks import build_task
from grpoflow.train import guardrail
from grpoflow.train.progress import Progress
from grpoflow.train.trainer import Parts, StudyTrainer, trl_config

log = logging.getLogger(__name__)

MAX_LOGPROB_GAP = 0.1
_LIBRARIES = ("grpoflow", "torch", "transformers", "trl", "peft", "sentence-transformers")


class _Stop(Exception):
    """The run ends early. The weights after step `sound` are the last that can be trusted."""

    def __init__(self, reason: str, sound: int) -> None:
        super().__init__(reason)
        self.sound = sound


class Attempt:
    """Loads the policy and builds the trainer. The caller holds the run's lease."""

    def __init__(self, arm: ArmStore, seed: int, judge: Judge) -> None:
        self._arm, self._run, config = arm, arm.run(seed), arm.config
        examples = load_split(arm.store, arm.name, "train")
        if len(examples) < config.train.prompts_per_step:
            raise UserError(
                f"{arm.store.study.source}: train.prompts_per_step is {config.train.prompts_per_step}, "
                f"but {config.task.data} leaves only {len(examples)} training prompts"
            )
        task = build_task(arm.store, config, judge)
        self._source = locate(arm.store, config.model)
        adapter = build_adapter(config.adapter, self._source.revision)
        base = loading.load_causal_lm(self._source)
        torch.manual_seed(derive_seed("adapter", seed))
        self._model = adapter.build(base)
        sampler = GroupSampler(
            build_engine(config.engine, self._model, adapter),
            Renderer(self._source, config.task),
            config.train.group_size,
            config.train.max_tokens,
            config.train.temperature,
        )
        self._parts = Parts(config, seed, examples, adapter, sampler, task)
        self._label = f"{arm.name} seed {seed}"
        args = trl_config(config, seed, self._run.folder)
        args.run_name = f"{arm.name}-seed-{seed}"
        if args.report_to:
            _direct_loggers(arm.store.study.results / "logs", args.run_name, arm.keys.run(seed))
        self.trainer = StudyTrainer(self._model, args, self._parts, self._on_step)

    def train(self) -> None:
        """Train to the end and write the run's outcome. A stopped judge leaves a checkpoint instead."""
        run = self._run
        start = run.resume()
        self._history = run.history(start)
        if start:
            log.info("%s: carrying on from step %d", self._label, start)
            self._parts.adapter.load(self._model, run.weights(start))
        else:
            self._save(0)
        with staged(run.tokenizer) as draft:
            self._parts.sampler.renderer.tokenizer.save_pretrained(draft)
        try:
            with Progress(self._label, start, run.steps) as self._progress:
                self._train_from(start)
        except _Stop as stop:
            self._finish("stopped", str(stop), max(step for step in run.saved_steps() if step <= stop.sound))
        except JudgeStopped:
            if len(self._history) not in run.saved_steps():
                self._save(len(self._history))
            raise
        else:
            self._finish("finished", None, run.steps)

    def _train_from(self, start: int) -> None:
        try:
            if start < self._run.steps:
                self.trainer.train(resume_from_checkpoint=str(self._run.state(start)) if start else None)
            # Each step shows that the one before left sound weights. This shows it of the last.
            sampler = self._parts.sampler
            last = GroupSampler(sampler.engine, sampler.renderer, 1, 1, sampler.temperature)
            last.draw(self._parts.examples[:1], Policy(self._run.steps))
        except Diverged as error:
            step = len(self._history)
            raise _Stop(f"diverged after step {step}: {error}", max(0, step - 1)) from None

    def _on_step(self, figures: dict[str, Any], rollouts: list[dict[str, Any]]) -> None:
        config, step = self._arm.config, figures["step"]
        finite = math.isfinite(figures["loss"]) and math.isfinite(figures["grad_norm"])
        figures = {name: optional(value) if isinstance(value, float) else value for name, value in figures.items()}
        write_record(self._run.step_file(step), {"figures": figures, "rollouts": rollouts})
        self._history.append(figures)
        self._progress.update(figures)

        # Step n's figures describe the weights after step n - 1.
        if not finite:
            raise _Stop(f"diverged at step {step}: the loss or its gradient is not finite", max(0, step - 2))
        if figures["logprob_gap"] > MAX_LOGPROB_GAP:
            gap = f"the sampler's and the trainer's log-probabilities differ by {figures['logprob_gap']:.2f} a token"
            raise _Stop(f"diverged at step {step}: {gap}", max(0, step - 2))
        if reason := guardrail.collapse(self._history, config.guardrail):
            raise _Stop(f"guardrail at step {step}: {reason}", step - config.guardrail.window)
        if guardrail.stalled(self._history, config.guardrail):
            log.warning("%s: every group of the last %d steps was tied", self._label, config.guardrail.window)
        if step % config.train.save_every == 0 or step == self._run.steps:
            self._save(step)

    def _save(self, step: int) -> None:
        def write(weights: Path, state: Path) -> None:
            self._parts.adapter.save(self._model, weights)
            if step:
                self.trainer.save_state_to(state)

        self._run.save(step, write, self._arm.config.train.kept_every)

    def _finish(self, status: str, reason: str | None, final_step: int) -> None:
        device = loading.device()
        outcome = {
            "status": status,
            "reason": reason,
            "steps": len(self._history),
            "final_step": final_step,
            "key": self._arm.keys.run(self._parts.seed),
            "base_model": self._source.name,
            "base_revision": self._source.revision,
            "engine": self._parts.sampler.engine.name,
            "versions": {"python": platform.python_version(), **{name: version(name) for name in _LIBRARIES}},
            "hardware": {
                "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
                "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
                "threads": torch.get_num_threads(),
                "dtype": str(loading.dtype()).removeprefix("torch."),
            },
        }
        write_record(self._run.outcome, outcome, indent=2)


def _direct_loggers(logs: Path, name: str, key: str) -> None:
    """Tell the optional loggers where to write. They take this from the environment alone."""
    os.environ["TENSORBOARD_LOGGING_DIR"] = str(logs / "tensorboard" / f"{name}-{key[:8]}")
    os.environ["WANDB_RUN_ID"] = key
    for variable, value in {"WANDB_DIR": str(logs), "WANDB_PROJECT": "grpoflow", "WANDB_RESUME": "allow"}.items():
        os.environ.setdefault(variable, value)
