"""Settings of training."""

import math
import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, JsonValue, field_validator, model_validator

from grpoflow.config.block import CODE_NAME, Block, WithOptions, invalid
from grpoflow.config.stages import (
    NOTHING,
    PREPARE,
    SAMPLING,
    TRAIN,
    Before,
)
from grpoflow.errors import UserError, suggest

MAX_STEPS, MAX_SAMPLES = 999_999, 100_000
TrlLoss = Literal["grpo", "dr_grpo", "dapo", "bnpo", "cispo", "sapo"]
Estimator = Literal["gdpo", "grpo", "dr_grpo", "rloo", "reinforce_pp", "lite_ppo", "maxrl", "pass_at_k", "raft", "none"]
Averaging = Literal["tokens", "completions", "prompts", "max_tokens", "micro_batch_tokens"]
CodeName = Annotated[str, Field(pattern=CODE_NAME)]

#: What each of TRL's losses averages over. A loss of the user's own averages over tokens.
TRL_AVERAGING: dict[str, Averaging] = {
    **{"dapo": "tokens", "cispo": "tokens", "grpo": "completions", "sapo": "completions"},
    **{"dr_grpo": "max_tokens", "bnpo": "micro_batch_tokens"},
}
#: The settings that can name a function of the user's.
FUNCTIONS = ("advantage", "loss_type", "curriculum", "add_trajectories")
#: The settings that only reinforcement learning reads.
ALGORITHM = {
    *FUNCTIONS,
    *("average_over", "epsilon", "epsilon_high", "beta"),
    *("minibatches", "iterations", "drop_tied", "max_refills", "retire_at", "placebo", "mask_truncated", "max_lag"),
}
#: The settings that say how the base model is loaded, in training and in evaluation.
LOADING = {"dtype", "attention", "trust_remote_code", "load_in_4bit"}


def _name_or_code(given: Any, names: tuple[str, ...]) -> Any:
    if given in names or (isinstance(given, str) and re.fullmatch(CODE_NAME, given)):
        return given
    raise invalid("", f"{given!r:.60} is not known; {suggest(str(given), names)} (your own is file.py:function)")


class FunctionConfig(WithOptions):
    """A function of your own. Further keys reach it as keywords, and a name alone stands for `{kind: name}`."""

    AFFECTS = TRAIN

    kind: str
    """`file.py:function`."""

    @field_validator("kind", mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        if isinstance(given, str) and re.fullmatch(CODE_NAME, given):
            return given
        raise invalid("", f"should be file.py:function; found {given!r:.60}")


class AdvantageConfig(FunctionConfig):
    """How rewards become advantages. A name alone, as in `advantage: rloo`, stands for `{kind: rloo}`."""

    kind: str
    """`gdpo`, `grpo`, `dr_grpo`, `rloo`, `reinforce_pp`, `lite_ppo`, `maxrl`, `pass_at_k`, `raft`, `none`, or your own
    as `file.py:function`, which gets any further keys as keywords."""
    k: JsonValue = None
    """The k of `pass_at_k`, which must be below `train.group_size`."""

    @field_validator("kind", mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        return _name_or_code(given, get_args(Estimator))

    @model_validator(mode="after")
    def _options_fit_the_estimator(self) -> Self:
        if self.kind == "pass_at_k" and not (type(self.k) is int and self.k > 0):
            raise invalid("k", "is required as a whole number above 0, as in {kind: pass_at_k, k: 4}")
        for name in self.options if self.kind in get_args(Estimator) else ():
            if (name, self.kind) != ("k", "pass_at_k"):
                raise invalid(name, f"does nothing with {self.kind}, which takes no such option")
        return self

    @property
    def options(self) -> dict[str, JsonValue]:
        return super().options | ({} if self.k is None else {"k": self.k})


class TrainConfig(Block):
    """The size, pace and algorithm of training."""

    AFFECTS = TRAIN

    objective: Literal["grpo", "sft"] = "grpo"
    """`sft` trains on the data's own answers, `prompts_per_step` of them a step, and samples nothing."""
    steps: int = Field(20, ge=0, le=MAX_STEPS)
    """Optimiser steps, or batches with `minibatches`. Under a constant schedule, raising it extends a finished run.
    0 only evaluates."""
    epochs: float | None = Field(None, gt=0, le=MAX_STEPS)
    """Passes over the training prompts, in place of `steps`."""
    prompts_per_step: int = Field(2, ge=1, le=MAX_SAMPLES)
    """Prompts in each step."""
    group_size: int = Field(8, ge=2, le=MAX_SAMPLES)
    """Completions of each prompt."""
    max_tokens: Annotated[int, PREPARE | SAMPLING] = Field(default_factory=lambda: 512, ge=1, le=10_000_000)
    """A completion that has not ended by this length is truncated. Unset: 128 for `story` and `promptops`, 512 for
    other tasks, and 3,584 more with `task.thinking`."""
    temperature: float = Field(0.9, gt=0, le=2)
    """The sampling temperature."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together have this probability. 1 turns it off."""
    top_k: int = Field(0, ge=0, le=10_000_000)
    """Sample among this many likeliest tokens, before `top_p` is applied. 0 turns it off."""
    learning_rate: float = Field(default_factory=lambda: 3e-4, gt=0)
    """The learning rate. Unset: 1e-5 for a `full` adapter, 1e-4 for ReFT, and else 3e-4."""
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
    advantage: AdvantageConfig | None = None
    """The advantage estimator, by name or as `file.py:function`. Unset: `gdpo`."""
    loss_type: str | FunctionConfig = "dapo"
    """TRL's `grpo`, `dr_grpo`, `dapo`, `bnpo`, `cispo` or `sapo` loss, or your own as `file.py:function` or as
    `{kind: file.py:function, option: value}`. It does not change the advantage: for a whole recipe, use `method`."""
    curriculum: Annotated[FunctionConfig | None, Before(None)] = None
    """[A function](../docs/own-method.md#a-curriculum) that chooses each step's prompts. Unset: shuffled epochs."""
    add_trajectories: Annotated[FunctionConfig | None, Before(None)] = None
    """[A function](../docs/own-method.md#adding-trajectories) that adds completions to each group, from the data or
    from earlier steps."""
    keep_columns: Annotated[bool, NOTHING, Before(False)] = False
    """Keep the data's other columns for those functions. It is set by itself where a `def` in the function's own file
    names `columns`."""
    average_over: Averaging | None = None
    """What the loss is [averaged over](../docs/algorithms.md#averaging). Unset: as TRL does for `loss_type`, and
    `tokens` for your own."""
    minibatches: int = Field(1, ge=1)
    """Updates in a step, each on its share of the batch, against the log-probabilities from before the first."""
    iterations: int = Field(1, ge=1)
    """Optimiser steps on each batch. Above 1, all but the first are off-policy."""
    max_lag: int = Field(0, ge=0, le=16)
    """Sample this many batches ahead of the one being learned from, with weights that many steps old."""
    epsilon: float | None = Field(None, gt=0)
    """PPO's clipping range: the ratio of a token's new to its old probability is clipped to [1 - `epsilon`, 1 +
    `epsilon_high`]. Unset: 0.2."""
    epsilon_high: float | None = Field(None, gt=0)
    """The upper clipping range, as in DAPO's clip-higher. For `cispo` the ratio is capped at this value itself. Unset:
    `epsilon`, or 5 for `cispo`."""
    drop_tied: bool = False
    """Leave out of the batch each group whose completions all have the same reward."""
    max_refills: int = Field(0, ge=0, le=1000)
    """With `drop_tied`, how many times a step may sample new prompts in place of the dropped ones."""
    retire_at: float | None = Field(None, gt=0, le=1)
    """Stop training on a prompt once this share of a group's answers to it is right."""
    placebo: bool = False
    """A control: train on a random reward of 0 or 1 in place of the real one, which is still recorded and evaluated."""
    mask_truncated: bool = False
    """Leave truncated completions out of the loss. The policy is then not penalised for running out of tokens."""
    beta: float = Field(0.0, ge=0)
    """The weight of the KL penalty towards the starting policy, or `teacher`."""
    micro_batch_size: int | None = Field(None, ge=1)
    """Completions in each backward pass. Unset: the largest number up to 8 that divides the completions of a step."""
    gradient_checkpointing: Annotated[bool, NOTHING] = False
    """Recompute activations, to save memory."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], SAMPLING] = "auto"
    """The base model's precision. `auto` is bfloat16 on a GPU that has it, and else float32."""
    float32_head: bool = False
    """In training, compute the output head in float32 even when the rest of the model is in bfloat16."""
    attention: Annotated[Literal["auto", "sdpa", "eager", "flash_attention_2"], SAMPLING] = "auto"
    """The attention implementation. `auto` leaves it to transformers."""
    load_in_4bit: Annotated[bool, SAMPLING] = False
    """Quantise the frozen base to NF4 (QLoRA). It needs the `bitsandbytes` extra."""
    trust_remote_code: Annotated[bool, SAMPLING] = False
    """Run the Python files that come with the model."""
    save_every: Annotated[int, NOTHING] = Field(5, ge=1)
    """Steps between checkpoints. The last step is always saved."""
    keep: Annotated[int | None, NOTHING] = Field(None, ge=1)
    """Keep old checkpoints only at multiples of this step. Unset: keep the weights of all."""

    @field_validator("advantage", mode="before", json_schema_input_type=str | AdvantageConfig | None)
    @classmethod
    def _named(cls, given: Any) -> Any:
        return {"kind": given} if isinstance(given, str) else given

    @field_validator(
        "curriculum", "add_trajectories", mode="before", json_schema_input_type=CodeName | FunctionConfig | None
    )
    @classmethod
    def _named_function(cls, given: Any) -> Any:
        return {"kind": given} if isinstance(given, str) else given

    @field_validator("loss_type", mode="before", json_schema_input_type=TrlLoss | CodeName | FunctionConfig)
    @classmethod
    def _known_loss(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given if isinstance(given, FunctionConfig) else _name_or_code(given, get_args(TrlLoss))
        kind = _name_or_code(given.get("kind"), get_args(TrlLoss))
        for name in given.keys() - {"kind"} if kind in get_args(TrlLoss) else ():
            raise invalid(name, f"does nothing with {kind}; only a function of your own takes options")
        return FunctionConfig.model_validate(given) if len(given) > 1 else kind

    def for_prompts(self, count: int) -> "TrainConfig":
        """These settings with `epochs` turned into `steps`, for so many training prompts."""
        if not self.epochs:
            return self
        batches = math.ceil(self.epochs * max(1, count // self.prompts_per_step))
        if batches * self.iterations > MAX_STEPS:
            steps = f"{batches * self.iterations:,} steps over {count:,} prompts"
            raise UserError(f"train.epochs: {self.epochs:g} epochs are {steps}, and the limit is {MAX_STEPS:,}")
        return self.model_copy(update={"steps": batches * self.iterations, "epochs": None})

    @property
    def completions(self) -> int:
        """Completions in each step."""
        return self.prompts_per_step * (1 if self.is_supervised else self.group_size)

    @property
    def is_supervised(self) -> bool:
        """Whether the arm learns from the data's answers, and not from rewards."""
        return self.objective == "sft"

    @property
    def is_on_policy(self) -> bool:
        """Whether each batch is the policy's own and serves one update, so that the probability ratio is always 1."""
        return self.iterations == self.minibatches == 1 and not self.add_trajectories

    @property
    def estimator(self) -> str:
        """The kind of `advantage`, or its default."""
        return self.advantage.kind if self.advantage else "gdpo"

    @property
    def averaging(self) -> Averaging:
        """`average_over`, or its default."""
        return self.average_over or TRL_AVERAGING.get(self.loss, "tokens")

    @property
    def own_advantage(self) -> str | None:
        """The user's advantage function, if there is one."""
        return None if self.estimator in get_args(Estimator) else self.estimator

    @property
    def own_loss(self) -> str | None:
        """The user's loss function, if there is one."""
        return None if self.loss in TRL_AVERAGING else self.loss

    @property
    def loss(self) -> str:
        """The kind of `loss_type`."""
        return self.loss_type if isinstance(self.loss_type, str) else self.loss_type.kind

    @property
    def functions(self) -> dict[str, FunctionConfig]:
        """Each function of the user's, by the setting that names it."""
        loss = self.loss_type if isinstance(self.loss_type, FunctionConfig) else None
        found = {
            "advantage": self.own_advantage and self.advantage,
            "loss_type": self.own_loss and (loss or FunctionConfig(kind=self.loss)),
            "curriculum": self.curriculum,
            "add_trajectories": self.add_trajectories,
        }
        return {key: function for key, function in found.items() if function}

    @property
    def kept_every(self) -> int:
        """Steps between the checkpoints whose weights stay."""
        return self.keep or self.save_every
