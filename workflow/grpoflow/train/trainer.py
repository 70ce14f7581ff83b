"""TRL's GRPO trainer, with our prompts, sampling, advantages and checkpoints hooked in."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import add_fused_lm_head

from grpoflow.config.hashing import derive_seed
from grpoflow.config.settings import Arm
from grpoflow.core.interfaces import Adapter, Task
from grpoflow.core.records import Completion, Diverged, Example, GroupScore, Policy
from grpoflow.core.run import Run
from grpoflow.engines.choice import Choice
from grpoflow.engines.groups import Drawn, GroupSampler
from grpoflow.models.positions import prompt_lengths
from grpoflow.train.batch import Batch
from grpoflow.train.health import Health
from grpoflow.train.packing import can_pack, packed_logprobs
from grpoflow.train.products import use_onednn
from grpoflow.train.reference import Reference
from grpoflow.train.schedule import prompt_order
from grpoflow.train.team import from_leader

log = logging.getLogger(__name__)

_MEANS_OVER_ROWS = ("grpo", "sapo", "dr_grpo")
_PHASES = ("sample_seconds", "reference_seconds", "reward_seconds")
_TRL_FIGURES = ("loss", "grad_norm", "learning_rate", "entropy", "kl")


@dataclass(frozen=True)
class Parts:
    """What a run is made of, in each of its processes."""

    arm: Arm
    seed: int
    examples: Sequence[Example]
    adapter: Adapter
    sampler: GroupSampler
    #: Whether the sampler uses the trainer's own weights. If not, the loss is importance-corrected.
    shares_weights: bool
    reference: Reference | None
    health: Health | None


@dataclass(frozen=True)
class Leader:
    """What only a run's first process has. `on_step(figures, details)` follows each optimiser step."""

    choice: Choice
    task: Task
    on_step: Callable[[dict[str, Any], dict[str, Any]], None]


class StudyTrainer(GRPOTrainer):
    """Every process sees a step's whole batch, and learns from its own rows. Saving and stopping are the leader's."""

    def __init__(self, model: Any, args: GRPOConfig, parts: Parts, leader: Leader | None) -> None:
        self.parts, self._leader = parts, leader
        train = parts.arm.train
        # The whole run is one pass over this, so TRL's sampler never has an epoch to reshuffle.
        order = prompt_order(
            len(parts.examples), parts.seed, max(1, train.steps // train.iterations), train.prompts_per_step
        )
        self._schedule = [parts.examples[row] for row in order]
        super().__init__(
            model=model,
            args=args,
            train_dataset=Dataset.from_dict({"prompt": [example.id for example in self._schedule]}),
            processing_class=parts.sampler.renderer.tokenizer,
            reward_funcs=self._reward,
            rollout_func=self._rollout,
        )
        self.remove_callback(PrinterCallback)
        self.beta, self.ref_model = train.beta, parts.reference
        if teacher := parts.reference and parts.reference.teacher:
            add_fused_lm_head(
                getattr(teacher, "get_base_model", lambda: teacher)(),
                train.temperature,
                outputs=("log_probs", "entropy"),
            )
        self._learns: Tensor | None = None
        self._gaps: list[Tensor] = []
        self._phases: dict[str, float] = {}
        self._started: float | None = None
        if can_pack(model) and not parts.arm.resources.shard:
            use_onednn(model)
        log.info("training by the %s path", "packed" if can_pack(model) else "general")
        rows = train.completions // args.world_size
        self._own_rows = slice(args.process_index * rows, (args.process_index + 1) * rows)

    def train_from(self, run: Run, start: int) -> None:
        """Train from the checkpoint of step `start` to the last step."""
        if start:
            self.parts.adapter.load(self.model, run.weights(start))
        if self.parts.health:
            self.parts.health.begin()
        if start < run.steps:
            self.train(resume_from_checkpoint=str(run.state(start)) if start else None)
        # Each step shows that the one before left sound weights. This shows it of the last.
        prompt = self.parts.sampler.renderer.render(self._schedule[:1])
        with torch.no_grad():
            if not self.model(torch.tensor(prompt, device=self.args.device)).logits.isfinite().all():
                raise Diverged("the policy's logits are not finite")

    def save_state_to(self, folder: Path) -> None:
        """Write what resuming needs, the weights aside."""
        self._save_optimizer_and_scheduler(str(folder))
        self.state.log_history.clear()
        self.state.save_to_json(str(folder / "trainer_state.json"))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The adapter has loaded the weights already."""

    def training_step(self, *args: Any, **options: Any) -> Any:
        """Note when an optimiser step's first micro-batch begins."""
        self._started = self._started or time.perf_counter()
        return super().training_step(*args, **options)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self._step_number, self._gaps = self.state.global_step + 1, []
        # Dropout and TRL's shuffle of the batch use torch's generator, which must not depend on earlier steps.
        torch.manual_seed(derive_seed("step", self.parts.seed, self._step_number, self.args.process_index))
        output: dict[str, Any] = super()._generate_and_score_completions(inputs)

        advantages = torch.from_numpy(self._batch.advantages[self._own_rows]).to(output["advantages"])
        output["advantages"] = advantages.nan_to_num()
        # TRL leaves tokens outside `tool_mask` out of the loss; here they are the rows that do not count.
        counted = torch.from_numpy(self._batch.counted[self._own_rows]).to(advantages.device)
        output["tool_mask"] = output["completion_mask"] * counted[:, None]
        output["num_items_in_batch"] = torch.tensor(self._batch.counted_tokens, device=advantages.device)
        self._end_phase("reward_seconds")
        return output

    def _end_phase(self, name: str) -> None:
        self._phases[name] = time.perf_counter() - (self._started or time.perf_counter()) - sum(self._phases.values())

    def _rollout(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        self._drawn = self._draw()
        self._end_phase("sample_seconds")
        samples = [(drawn.prompt_ids, sample) for drawn in self._drawn for sample in drawn.samples][self._own_rows]
        return {
            "prompt_ids": [list(prompt_ids) for prompt_ids, _ in samples],
            "completion_ids": [sample.token_ids for _, sample in samples],
            "logprobs": [sample.logprobs for _, sample in samples],
        }

    def _draw(self) -> list[Drawn]:
        parts, step, count = self.parts, self._step_number, self.parts.arm.train.prompts_per_step
        first = (step - 1) // parts.arm.train.iterations * count
        examples = self._schedule[first : first + count]

        def finished(example: Example, completion: Completion) -> None:
            if self._leader:
                self._leader.task.expect(example, completion, step)

        def draw(chosen: Sequence[Example]) -> list[Drawn]:
            occasion = ("train", parts.seed, step)
            return parts.sampler.draw(chosen, Policy(step - 1), *occasion, finished=finished) if chosen else []

        if not parts.shares_weights:
            return from_leader(lambda: draw(examples))
        if parts.arm.resources.shard:  # each forward pass needs every process, so all sample the same in step
            return draw(examples)
        rank, size = self.args.process_index, self.args.world_size
        return list(gather_object(draw(examples[count * rank // size : count * (rank + 1) // size])))

    def _reward(self, prompts: list[str], **_: Any) -> list[float]:
        """Score the step. TRL's advantages from the values returned here are replaced by the batch's own."""

        def score() -> list[GroupScore]:
            assert self._leader
            return self._leader.task.score([drawn.group for drawn in self._drawn], self._step_number)

        self._end_phase("reference_seconds")
        self._batch = Batch(self._drawn, from_leader(score), self.parts.arm)
        return [row["reward"] or 0.0 for row in self._batch.rollouts[self._own_rows]]

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids: Tensor, mask: Tensor, kept: int, batch_size: int | None = None, **options: Any
    ) -> Any:
        if isinstance(model, Reference):
            with model.model() as reference:
                return self._get_per_token_logps_and_entropies(reference, ids, mask, kept, batch_size, **options)
        if not torch.is_grad_enabled():
            chunks = zip(ids.split(batch_size or len(ids)), mask.split(batch_size or len(ids)), strict=True)
            return torch.cat([self._forward(model, *chunk, kept, options)[0] for chunk in chunks]), None, None
        if (learns := self._learns) is None:
            result = self._forward(model, ids, mask, kept, options)
        else:
            # The other rows only add to the step's figures. They go first: a position mask lasts one pass.
            with torch.no_grad():
                idle = self._forward(self.model, ids[~learns], mask[~learns], kept, options)
            live = self._forward(model, ids[learns], mask[learns], kept, options)
            order = (~learns).argsort(stable=True).argsort()
            result = (*(torch.cat([live[part], idle[part]])[order] for part in (0, 1)), None)
        self._logprobs = result[0].detach()
        return result

    def _forward(self, model: Any, ids: Tensor, mask: Tensor, kept: int, options: dict[str, Any]) -> Any:
        if can_pack(getattr(model, "module", model)):
            with self.accelerator.autocast():
                return (*packed_logprobs(model, ids, mask, kept, self.temperature), None)
        with prompt_lengths(mask[:, :-kept].sum(dim=1, keepdim=True)):
            return super()._get_per_token_logps_and_entropies(model, ids, mask, kept, None, **options)

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        self._learns = self._rows_with_gradient(inputs)
        # TRL corrects for a sampler that differs only under `use_vllm`, which elsewhere means its own vLLM.
        self.use_vllm = not self.parts.shares_weights
        loss = super()._compute_loss(model, inputs)
        self.use_vllm = False
        if self.state.global_step + 1 == self._step_number:
            self._gaps.append((self._logprobs - inputs["sampling_per_token_logps"])[inputs["completion_mask"].bool()])
        if self.loss_type in _MEANS_OVER_ROWS:  # a row without a verdict is not in the denominator either
            judged = sum(row["advantage"] is not None for row in self._batch.rollouts)
            return loss * len(self._batch.rollouts) / max(1, judged)
        return loss

    def _rows_with_gradient(self, inputs: dict[str, Any]) -> Tensor | None:
        """The rows that need a backward pass, or None for all. One always gets it, so that every step is alike."""
        if self.args.world_size > 1 or self.aux_loss_enabled or self.args.entropy_coef:
            return None
        learns: Tensor = inputs["tool_mask"].any(dim=1) & ((inputs["advantages"] != 0) | bool(self.beta))
        learns[0] |= ~learns.any()
        return None if learns.all() else learns

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """Add our figures to TRL's, for W&B and TensorBoard too, and hand the step on."""
        if "loss" not in logs:  # the summary at the end of training
            return
        norms = self.parts.health.after_step() if self.parts.health else {}
        self._end_phase("update_seconds")
        gaps = gather_object(torch.cat(self._gaps).abs().tolist())
        figures = {
            **self._batch.figures(),
            "logprob_gap": sum(gaps) / len(gaps),
            "seconds": sum(self._phases.values()),
            **dict.fromkeys(_PHASES, 0.0) | self._phases,
        }
        self._started, self._phases = None, {}
        for name in [name for name in self._metrics["train"] if "reward" in name]:
            del self._metrics["train"][name]
        logs.update({name: value for name, value in figures.items() if value is not None})
        super().log(logs, start_time)
        if self._leader:
            figures |= {name: logs.get(name) for name in _TRL_FIGURES}
            figures["clip_ratio"] = logs.get("clip_ratio/region_mean", logs.get("cispo_clip_ratio"))
            rollouts = self._batch.rollouts if self.state.global_step == self._step_number else []
            self._leader.on_step({"step": self.state.global_step, **figures}, {"rollouts": rollouts, "norms": norms})
