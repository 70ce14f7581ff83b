"""TRL's GRPO trainer, with our prompts, sampling, advantages and checkpoints hooked in."""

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

from grpoflow.config.hashing import derive_seed
from grpoflow.config.settings import Arm
from grpoflow.core.interfaces import Adapter, Task
from grpoflow.core.records import Diverged, Example, GroupScore, Policy
from grpoflow.core.run import Run
from grpoflow.engines.choice import Choice
from grpoflow.engines.groups import Drawn, GroupSampler
from grpoflow.train.batch import Batch
from grpoflow.train.packing import can_pack, packed_logprobs
from grpoflow.train.schedule import prompt_order
from grpoflow.train.team import from_leader

_TRL_FIGURES = {
    **{name: name for name in ("loss", "grad_norm", "learning_rate", "entropy", "kl")},
    "clip_ratio": "clip_ratio/region_mean",
}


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


@dataclass(frozen=True)
class Leader:
    """What only a run's first process has. `on_step(figures, rollouts)` follows each optimiser step."""

    choice: Choice
    task: Task
    on_step: Callable[[dict[str, Any], list[dict[str, Any]]], None]


class StudyTrainer(GRPOTrainer):
    """Every process sees a step's whole batch, and learns from its own rows. Saving and stopping are the leader's."""

    def __init__(self, model: Any, args: GRPOConfig, parts: Parts, leader: Leader | None) -> None:
        self.parts, self._leader = parts, leader
        train = parts.arm.train
        # The whole run is one pass over this, so TRL's sampler never has an epoch to reshuffle.
        order = prompt_order(len(parts.examples), parts.seed, train.steps, train.prompts_per_step)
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
        if "ref" in getattr(model, "peft_config", {}):
            model.delete_adapter("ref")  # TRL's copy of the untrained adapter, which is the identity
        rows = train.completions // args.world_size
        self._own_rows = slice(args.process_index * rows, (args.process_index + 1) * rows)

    def train_from(self, run: Run, start: int) -> None:
        """Train from the checkpoint of step `start` to the last step."""
        if start:
            self.parts.adapter.load(self.model, run.weights(start))
        if start < run.steps:
            self.train(resume_from_checkpoint=str(run.state(start)) if start else None)
        # Each step shows that the one before left sound weights. This shows it of the last.
        prompt = self.parts.sampler.renderer.render([self._schedule[0].prompt])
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

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self._started = time.perf_counter()
        self._step_number = self.state.global_step + 1
        self._gaps: list[Tensor] = []
        # Dropout and TRL's shuffle of the batch use torch's generator, which must not depend on earlier steps.
        torch.manual_seed(derive_seed("step", self.parts.seed, self._step_number, self.args.process_index))
        output: dict[str, Any] = super()._generate_and_score_completions(inputs)

        advantages = torch.from_numpy(self._batch.advantages[self._own_rows]).to(output["advantages"])
        output["advantages"] = advantages.nan_to_num()
        # TRL leaves tokens outside `tool_mask` out of the loss; here they are the rows without a verdict.
        output["tool_mask"] = output["completion_mask"] * ~advantages.isnan()[:, None]
        output["num_items_in_batch"] = torch.tensor(self._batch.judged_tokens, device=advantages.device)
        self._scored = time.perf_counter()
        return output

    def _rollout(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        self._drawn = self._draw()
        self._sampled = time.perf_counter()
        samples = [(drawn.prompt_ids, sample) for drawn in self._drawn for sample in drawn.samples][self._own_rows]
        return {
            "prompt_ids": [list(prompt_ids) for prompt_ids, _ in samples],
            "completion_ids": [sample.token_ids for _, sample in samples],
            "logprobs": [sample.logprobs for _, sample in samples],
        }

    def _draw(self) -> list[Drawn]:
        parts, step, count = self.parts, self._step_number, self.parts.arm.train.prompts_per_step
        examples = self._schedule[(step - 1) * count : step * count]

        def draw(chosen: Sequence[Example]) -> list[Drawn]:
            return parts.sampler.draw(chosen, Policy(step - 1), "train", parts.seed, step) if chosen else []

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

        self._referenced = time.perf_counter()
        self._batch = Batch(self._drawn, from_leader(score), self.parts.arm.reward)
        return [row["reward"] or 0.0 for row in self._batch.rollouts[self._own_rows]]

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids: Tensor, mask: Tensor, kept: int, batch_size: int | None = None, **options: Any
    ) -> Any:
        if can_pack(self.model, batch_size or len(ids), ids.shape[1]):
            result = (*packed_logprobs(model, ids, mask, kept, batch_size or len(ids)), None)
        else:
            result = super()._get_per_token_logps_and_entropies(model, ids, mask, kept, batch_size, **options)
        self._logprobs = result[0].detach()
        return result

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        # TRL corrects for a sampler that differs only under `use_vllm`, which elsewhere means its own vLLM.
        self.use_vllm = not self.parts.shares_weights
        loss = super()._compute_loss(model, inputs)
        self.use_vllm = False
        self._gaps.append((self._logprobs - inputs["sampling_per_token_logps"])[inputs["completion_mask"].bool()])
        return loss

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """Add our figures to TRL's, for W&B and TensorBoard too, and hand the step on."""
        if "loss" not in logs:  # the summary at the end of training
            return
        now = time.perf_counter()
        gaps = gather_object(torch.cat(self._gaps).abs().tolist())
        figures = {
            **self._batch.figures(),
            "logprob_gap": sum(gaps) / len(gaps),
            "seconds": now - self._started,
            "sample_seconds": self._sampled - self._started,
            "reference_seconds": self._referenced - self._sampled,
            "reward_seconds": self._scored - self._referenced,
            "update_seconds": now - self._scored,
        }
        for name in [name for name in self._metrics["train"] if "reward" in name]:
            del self._metrics["train"][name]
        logs.update({name: value for name, value in figures.items() if value is not None})
        super().log(logs, start_time)
        if self._leader:
            figures |= {name: logs.get(theirs) for name, theirs in _TRL_FIGURES.items()}
            self._leader.on_step({"step": self.state.global_step, **figures}, self._batch.rollouts)
