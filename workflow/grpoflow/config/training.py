"""Settings of training, and of the reward that it follows."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from grpoflow.config.block import Block, invalid

#: The channels that any task can add.
OPEN_CHANNELS = ("quality", "deviation", "coverage", "darling")
#: The settings that say how the base model is loaded, in training and in evaluation.
LOADING = {"dtype", "attention", "trust_remote_code", "load_in_4bit"}


class TrainConfig(Block):
    """The size and pace of training."""

    steps: int = Field(20, ge=0, le=999_999)
    """Optimiser steps. Under a constant schedule, raising it extends a finished run. 0 only evaluates."""
    epochs: float | None = Field(None, gt=0)
    """Passes over the training prompts, in place of `steps`."""
    prompts_per_step: int = Field(2, ge=1)
    """Prompts in each step."""
    group_size: int = Field(8, ge=2)
    """Completions of each prompt."""
    max_tokens: int = Field(72, ge=1)
    """A completion that has not ended by this length is truncated, in evaluation too."""
    temperature: float = Field(0.9, gt=0, le=2)
    """The sampling temperature."""
    learning_rate: float = Field(3e-4, gt=0)
    """The learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after warm-up."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the learning rate rises from 0."""
    optimizer: Literal["adamw", "adamw_8bit", "adafactor", "sgd"] = "adamw"
    """The optimiser. `adamw_8bit` needs the `bitsandbytes` extra."""
    weight_decay: float = Field(0.0, ge=0)
    """Weight decay."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Gradients are clipped to this norm. 0 does not clip."""
    loss_type: Literal["grpo", "dr_grpo", "dapo", "bnpo", "cispo", "sapo"] = "dapo"
    """TRL's loss of that name."""
    iterations: int = Field(1, ge=1)
    """Optimiser steps on each batch. Above 1, all but the first are off-policy."""
    epsilon: float | None = Field(None, gt=0)
    """The probability ratio is clipped below 1 less this. Unset: 0.2."""
    epsilon_high: float | None = Field(None, gt=0)
    """The ratio is clipped above 1 plus this, or for `cispo` above this. Unset: `epsilon`, or 5 for `cispo`."""
    aggregation: Literal["normalize_then_sum", "sum_then_normalize"] = "normalize_then_sum"
    """Whether each channel is normalised in its group (GDPO), or only their weighted sum."""
    scale_rewards: Literal["group", "batch", "none"] | None = None
    """With `sum_then_normalize`, whose standard deviation divides the centred sum. Unset: `group`."""
    mask_truncated: bool = False
    """Leave truncated completions out of the loss, which makes truncation free."""
    beta: float = Field(0.0, ge=0)
    """The weight of the KL penalty towards the starting policy, or `teacher`."""
    micro_batch_size: int | None = Field(None, ge=1)
    """Completions in each backward pass. Unset: the largest number up to 8 that divides a step's."""
    gradient_checkpointing: bool = False
    """Recompute activations, to save memory."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The base model's precision. `auto` is bfloat16 on a GPU that has it, and else float32."""
    attention: Literal["auto", "sdpa", "eager", "flash_attention_2"] = "auto"
    """The attention implementation. `auto` leaves it to transformers."""
    load_in_4bit: bool = False
    """Quantise the frozen base to NF4 (QLoRA). It needs the `bitsandbytes` extra."""
    trust_remote_code: bool = False
    """Run the Python files that come with the model."""
    save_every: int = Field(5, ge=1)
    """Steps between checkpoints. The last step is always saved."""
    keep: int | None = Field(None, ge=1)
    """Keep old checkpoints only at multiples of this step. Unset: keep the weights of all."""

    @model_validator(mode="after")
    def _sizes_divide(self) -> Self:
        if self.micro_batch_size and self.completions % self.micro_batch_size:
            raise invalid("micro_batch_size", f"must divide a step's {self.completions} completions")
        if self.keep and self.keep % self.save_every:
            raise invalid("keep", f"must be a multiple of save_every ({self.save_every})")
        for name in ("steps", "save_every"):
            if getattr(self, name) % self.iterations and not (name == "steps" and self.epochs):
                raise invalid(name, f"must be a multiple of iterations ({self.iterations})")
        return self

    @model_validator(mode="after")
    def _nothing_is_idle(self) -> Self:
        if self.epochs and self.steps != TrainConfig.model_fields["steps"].default:
            raise invalid("epochs", "stands in place of steps; give one of them")
        if self.scale_rewards and self.aggregation == "normalize_then_sum":
            raise invalid("scale_rewards", "does nothing unless aggregation is sum_then_normalize")
        for name, unclipped in (("epsilon", ("cispo", "sapo")), ("epsilon_high", ("sapo",))):
            if getattr(self, name) and self.loss_type in unclipped:
                raise invalid(name, f"does nothing with loss_type: {self.loss_type}")
            if getattr(self, name) and self.iterations == 1:
                raise invalid(name, "does nothing with iterations: 1, where the ratio is always 1")
        return self

    def for_prompts(self, count: int) -> "TrainConfig":
        """These settings with `epochs` turned into `steps`, for so many training prompts."""
        if not self.epochs:
            return self
        batches = math.ceil(self.epochs * max(1, count // self.prompts_per_step))
        return self.model_copy(update={"steps": batches * self.iterations, "epochs": None})

    @property
    def completions(self) -> int:
        """Completions in each step."""
        return self.prompts_per_step * self.group_size

    @property
    def kept_every(self) -> int:
        """Steps between the checkpoints whose weights stay."""
        return self.keep or self.save_every


class RewardConfig(Block):
    """Each channel's weight. A channel that is set, even to 0, is measured. Unset: the task's own weight."""

    quality: float | None = Field(None, ge=0)
    """The judge's score. 1 for stories; any other task can add it."""
    deviation: float | None = Field(None, ge=0)
    """A completion's mean distance from the others of its group. 0 for stories; any task can add it."""
    coverage: float | None = Field(None, ge=0)
    """A completion's contribution to its group's log-determinant. 0 for stories; any task can add it."""
    darling: float | None = Field(None, ge=0)
    """Quality times the rarity of a completion's idea in its group. It needs `train.scale_rewards: none`."""
    correctness: float | None = Field(None, ge=0)
    """Whether the verifier accepts the answer. 1 for checkable tasks."""
    format: float | None = Field(None, ge=0)
    """Whether the answer has the required form. 0.1 for `countdown` and `promptops`."""
    brevity: float | None = Field(None, ge=0)
    """Whether a system prompt is short. 0.1 for `promptops`."""
    tau: float = Field(5.0, ge=0, le=10)
    """A completion of lower quality cannot gain by being different."""
    coverage_lambda: float = Field(0.01, ge=1e-6)
    """The λ added to the similarity matrix's diagonal in `coverage`."""
    same_idea: float = Field(0.93, gt=0, lt=1)
    """For `darling`, the cosine from which two completions have the same idea. Fitted for the default embedder."""
    shuffle: bool = False
    """A control: deal the diversity values out at random among the passing completions."""
    min_std: dict[str, Annotated[float, Field(ge=0)]] = {}
    """Per channel, the least standard deviation to divide by, so that tiny differences stay tiny."""

    @property
    def given(self) -> dict[str, float]:
        """The weights that are set."""
        return self.model_dump(include={*OPEN_CHANNELS, "correctness", "format", "brevity"}, exclude_none=True)
