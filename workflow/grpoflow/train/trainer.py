"""TRL's GRPO trainer, with our prompts, sampling, advantages and checkpoints hooked in."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from grpoflow.config.hashing import derive_seed
from grpoflow.config.settings import Arm
from grpoflow.core.interfaces import Adapter, Task
from grpoflow.core.records import Example, Policy
from grpoflow.engines.groups import Drawn, GroupSampler
from grpoflow.models import loading
from grpoflow.train.batch import Batch
from grpoflow.train.packing import can_pack, packed_logprobs
from grpoflow.train.schedule import prompt_order

_TRL_FIGURES = {
    "loss": "loss",
    "grad_norm": "grad_norm",
    "learning_rate": "learning_rate",
    "entropy": "entropy",
    "kl": "kl",
    "clip_ratio": "clip_ratio/region_mean",
}


@dataclass(frozen=True)
class Parts:
    """What a run is made of."""

    arm: Arm
    seed: int
    examples: Sequence[Example]
    adapter: Adapter
    sampler: GroupSampler
    task: Task


def trl_config(arm: Arm, seed: int, scratch: Path) -> GRPOConfig:
    """One generation batch per optimiser step, so that training is on-policy."""
    train = arm.train
    micro = train.micro_batch_size or max(size for size in range(1, 9) if train.completions % size == 0)
    return GRPOConfig(
        output_dir=str(scratch),
        seed=seed,
        max_steps=train.steps,
        num_generations=train.group_size,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=train.completions // micro,
        max_completion_length=train.max_tokens,
        temperature=train.temperature,
        learning_rate=train.learning_rate,
        lr_scheduler_type="constant",
        beta=train.beta,
        loss_type="dapo",
        disable_dropout=True,
        gradient_checkpointing=train.gradient_checkpointing,
        bf16=loading.dtype() == torch.bfloat16,
        use_cpu=loading.device().type == "cpu",
        pad_to_multiple_of=None,
        shuffle_dataset=False,
        save_strategy="no",
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to=[name for name, wanted in arm.logging.model_dump().items() if wanted],
    )


class StudyTrainer(GRPOTrainer):
    """Calls `on_step(figures, rollouts)` after each optimiser step. Saving and stopping are the caller's."""

    def __init__(
        self,
        model: Any,
        args: GRPOConfig,
        parts: Parts,
        on_step: Callable[[dict[str, Any], list[dict[str, Any]]], None],
    ) -> None:
        self._parts = parts
        self._on_step = on_step
        train = parts.arm.train
        # The whole run is one pass over this, so TRL's sampler never has an epoch to reshuffle.
        order = prompt_order(len(parts.examples), parts.seed, train.steps, train.prompts_per_step)
        dataset = Dataset.from_dict({"prompt": [parts.examples[row].prompt for row in order], "row": order})
        super().__init__(
            model=model,
            args=args,
            train_dataset=dataset,
            processing_class=parts.sampler.renderer.tokenizer,
            reward_funcs=self._reward,
            rollout_func=self._rollout,
        )
        self.remove_callback(PrinterCallback)
        if "ref" in getattr(model, "peft_config", {}):
            model.delete_adapter("ref")  # TRL's copy of the untrained adapter, which is the identity

    def save_state_to(self, folder: Path) -> None:
        """Write what `train(resume_from_checkpoint=folder)` needs, the weights aside."""
        self._save_optimizer_and_scheduler(str(folder))
        self.state.log_history.clear()
        self.state.save_to_json(str(folder / "trainer_state.json"))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The adapter has loaded the weights already."""

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self._started = time.perf_counter()
        self._step_number = self.state.global_step + 1
        self._gaps: list[Tensor] = []
        # TRL shuffles the batch with torch's generator, whose state must not depend on earlier steps.
        torch.manual_seed(derive_seed("step", self._parts.seed, self._step_number))
        self._examples = [self._parts.examples[row["row"]] for row in inputs[:: self.num_generations]]
        output: dict[str, Any] = super()._generate_and_score_completions(inputs)

        advantages = torch.from_numpy(self._batch.advantages).to(output["advantages"])
        output["advantages"] = advantages.nan_to_num()
        # TRL leaves tokens outside `tool_mask` out of the loss; here they are the rows without a verdict.
        output["tool_mask"] = output["completion_mask"] * ~advantages.isnan()[:, None]
        output["num_items_in_batch"] = output["tool_mask"].sum()
        self._scored = time.perf_counter()
        return output

    def _rollout(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        policy = Policy(self.state.global_step)
        self._drawn: list[Drawn] = self._parts.sampler.draw(
            self._examples, policy, "train", self._parts.seed, self._step_number
        )
        self._sampled = time.perf_counter()
        samples = [(drawn.prompt_ids, sample) for drawn in self._drawn for sample in drawn.samples]
        return {
            "prompt_ids": [list(prompt_ids) for prompt_ids, _ in samples],
            "completion_ids": [sample.token_ids for _, sample in samples],
            "logprobs": [sample.logprobs for _, sample in samples],
        }

    def _reward(self, prompts: list[str], **_: Any) -> list[float]:
        """Score the step. TRL's advantages from the values returned here are replaced by the batch's own."""
        self._referenced = time.perf_counter()
        scores = self._parts.task.score([drawn.group for drawn in self._drawn], self._step_number)
        self._batch = Batch(self._drawn, scores, self._parts.arm.reward)
        return [row["reward"] or 0.0 for row in self._batch.rollouts]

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
        loss = super()._compute_loss(model, inputs)
        self._gaps.append((self._logprobs - inputs["sampling_per_token_logps"])[inputs["completion_mask"].bool()])
        return loss

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """Add our figures to TRL's, for W&B and TensorBoard too, and hand the step on."""
        if "loss" not in logs:  # the summary at the end of training
            return
        now = time.perf_counter()
        figures = {
            **self._batch.figures(),
            "logprob_gap": torch.cat(self._gaps).abs().mean().item(),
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
        figures |= {name: logs.get(theirs) for name, theirs in _TRL_FIGURES.items()}
        self._on_step({"step": self.state.global_step, **figures}, self._batch.rollouts)
