"""Every setting of a study. `config/README.md` and `config/schema.json` are written from these classes."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from grpoflow.config.block import Block, invalid
from grpoflow.config.engines import VLLM_RANKS, EngineConfig
from grpoflow.config.judges import ApiJudgeConfig, EmbeddedJudgeConfig, JudgeConfig

StoryChannel = Literal["quality", "deviation", "coverage"]


class StoryTaskConfig(Block):
    """The prompts, and what counts as a story."""

    kind: Literal["story"] = "story"
    """Short stories, scored by gates, a judge and diversity."""
    data: str = Field(min_length=1)
    """A JSONL, CSV or Parquet file with a `prompt` column."""
    test_data: str | None = Field(None, min_length=1)
    """A file that is the test split. Unset: the test split is taken from `data`."""
    columns: dict[Literal["prompt", "split"], str] = {}
    """The file's own names for columns, as in `{prompt: premise}`."""
    max_rows: int | None = Field(None, ge=3)
    """Use a fixed sample of this many prompts. Held-out splits that the files publish stay whole."""
    validation_share: float = Field(0.1, gt=0, le=0.45)
    """The share of prompts held out for evaluating checkpoints."""
    test_share: float = Field(0.1, gt=0, le=0.45)
    """The share of prompts held out as the test split."""
    system: str | None = "You write very short stories."
    """The system message. `null` sends none."""
    template: str = "Write a story in three sentences about this: {prompt}"
    """The user message. `{prompt}` stands for the row's prompt."""
    thinking: bool = False
    """Let a model whose chat template has a thinking mode, such as Qwen3, think first."""
    max_prompt_tokens: int = Field(1024, ge=1)
    """Longer prompts are dropped and named, as are those that leave no room in the model's context."""
    min_words: int = Field(25, ge=1)
    """A story with fewer words fails the `too_short` gate."""
    min_sentences: int = Field(2, ge=0)
    """A story with fewer sentences fails the `too_short` gate."""

    @model_validator(mode="after")
    def _template_has_prompt(self) -> Self:
        if "{prompt}" not in self.template:
            raise invalid("template", "must contain {prompt}")
        return self

    def instruction(self, prompt: str) -> str:
        """The user message for a row's prompt."""
        return self.template.replace("{prompt}", prompt)


class LoraAdapterConfig(Block):
    """The part of the model that is trained."""

    kind: Literal["lora"] = "lora"
    """A PEFT LoRA on every linear layer but the output head."""
    rank: int = Field(16, ge=1, le=1024)
    """The rank of each update."""
    alpha: int = Field(32, ge=1)
    """Updates are scaled by `alpha / rank`."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input, in the update alone."""

    @property
    def vllm_rank(self) -> int | None:
        """The least of vLLM's ranks that holds this adapter, or None if vLLM cannot serve it."""
        return next((rank for rank in VLLM_RANKS if rank >= self.rank), None)


class TrainConfig(Block):
    """The size and pace of training. The optimiser is AdamW at a constant rate, with the DAPO loss."""

    steps: int = Field(20, ge=1, le=999_999)
    """Optimiser steps. Raising it extends a finished run."""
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
    beta: float = Field(0.0, ge=0)
    """The weight of the KL penalty towards the untrained model."""
    micro_batch_size: int | None = Field(None, ge=1)
    """Completions in each backward pass. Unset: the largest number up to 8 that divides a step's."""
    gradient_checkpointing: bool = False
    """Recompute activations, to save memory."""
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
        return self

    @property
    def completions(self) -> int:
        """Completions in each step."""
        return self.prompts_per_step * self.group_size

    @property
    def kept_every(self) -> int:
        """Steps between the checkpoints whose weights stay."""
        return self.keep or self.save_every


class StoryRewardConfig(Block):
    """The weight of each channel. Every arm measures all three, whatever their weights."""

    quality: float = Field(1.0, ge=0)
    """The weight of the judge's score."""
    deviation: float = Field(0.0, ge=0)
    """The weight of a story's mean distance from the others of its group."""
    coverage: float = Field(0.0, ge=0)
    """The weight of a story's contribution to its group's log-determinant."""
    tau: float = Field(5.0, ge=0, le=10)
    """A story of lower quality cannot gain by being different."""
    coverage_lambda: float = Field(0.01, ge=1e-6)
    """The λ added to the similarity matrix's diagonal in `coverage`."""
    shuffle: bool = False
    """A control: deal the diversity values out at random among the passing completions."""
    min_std: dict[StoryChannel, Annotated[float, Field(ge=0)]] = {}
    """Per channel, the least standard deviation to divide by, so that tiny differences stay tiny."""

    @model_validator(mode="after")
    def _rewards_something(self) -> Self:
        if not any(self.weights.values()):
            raise invalid("quality", "every channel's weight is 0, so nothing would be learned")
        return self

    @property
    def weights(self) -> dict[str, float]:
        """Each channel's weight."""
        return {"quality": self.quality, "deviation": self.deviation, "coverage": self.coverage}

    @property
    def least_std(self) -> dict[str, float]:
        """Each channel's `min_std`."""
        return dict.fromkeys(self.weights, 0.0) | {str(name): std for name, std in self.min_std.items()}


class EvalConfig(Block):
    """Evaluation of step 0, every `every` steps and the last step, on validation prompts."""

    every: int | None = Field(None, ge=1)
    """A multiple of `train.save_every` and `train.keep`. Unset: the first such multiple from 10."""
    prompts: int = Field(16, ge=1)
    """Validation prompts to use, at most."""
    samples: int = Field(4, ge=1)
    """Completions of each prompt."""
    temperature: float | None = Field(None, gt=0, le=2)
    """The sampling temperature. Unset: `train.temperature`."""
    set_size: int | None = Field(None, ge=2)
    """Vendi and distinct n-grams use this many passing stories. Unset: half of `samples`, at least 2."""
    engine: EngineConfig | None = None
    """An engine for evaluation only, with the settings of `engine`. Unset: the one that the run trained with."""
    judge: JudgeConfig | None = None
    """A second judge, for evaluation only, with the settings of `judge`."""
    embedder: str | None = Field(None, min_length=1)
    """A second embedder, for evaluation only."""

    @model_validator(mode="after")
    def _set_fits(self) -> Self:
        if self.set_size and self.set_size > self.samples:
            raise invalid("set_size", f"must be at most samples ({self.samples})")
        return self

    @property
    def stories_per_set(self) -> int:
        """`set_size`, or its default."""
        return self.set_size or max(2, self.samples // 2)


class GuardrailConfig(Block):
    """When to stop a run that is getting worse. The last window of steps is compared with the first."""

    enabled: bool = True
    """Whether to watch for collapse. A run that diverges always stops."""
    window: int = Field(25, ge=1)
    """Steps in a window. Nothing is compared before there are two."""
    min_gate_pass: float = Field(0.55, ge=0, le=1)
    """Stop when gate pass is below this and has also fallen by more than `gate_drop`."""
    gate_drop: float = Field(0.25, ge=0, le=1)
    """See `min_gate_pass`."""
    deviation_rise: float = Field(0.05, ge=0)
    """Stop when deviation has risen by more than this and quality has fallen by more than `quality_drop`."""
    quality_drop: float = Field(1.0, ge=0)
    """See `deviation_rise`."""


class LoggingConfig(Block):
    """Optional copies of each step's figures. Each needs the extra of the same name."""

    wandb: bool = False
    """Log to Weights & Biases, which reads its usual `WANDB_*` variables."""
    tensorboard: bool = False
    """Write TensorBoard events under `<results>/logs/tensorboard`."""


class ResourcesConfig(Block):
    """What a job that loads a model asks for. Jobs run side by side as far as the machine allows."""

    threads: int | None = Field(None, ge=1)
    """Threads per job. Unset: the machine's cores, up to 8."""
    memory_gb: float | None = Field(None, gt=0)
    """Memory per job. Unset: 4 GB plus four times the size of the model's files, for each process."""
    processes: int = Field(1, ge=1)
    """Training processes for each run, with a GPU each, on one node."""
    shard: bool = False
    """Spread the frozen weights over those processes (FSDP). Otherwise each has a copy (DDP)."""


class Arm(Block):
    """The settings that an arm can change."""

    model: str = Field(min_length=1)
    """The model to train: a folder, a Hub name, or `name@revision`."""
    task: StoryTaskConfig
    adapter: LoraAdapterConfig = LoraAdapterConfig()
    engine: EngineConfig = EngineConfig()
    train: TrainConfig = TrainConfig()
    reward: StoryRewardConfig = StoryRewardConfig()
    judge: JudgeConfig = EmbeddedJudgeConfig()
    embedder: str = Field("sentence-transformers/all-MiniLM-L6-v2", min_length=1)
    """The sentence-transformers model that measures diversity, named like `model`."""
    eval: EvalConfig = EvalConfig()
    guardrail: GuardrailConfig = GuardrailConfig()
    logging: LoggingConfig = LoggingConfig()
    resources: ResourcesConfig = ResourcesConfig()

    @model_validator(mode="after")
    def _evaluates_saved_steps(self) -> Self:
        every, kept = self.eval.every, self.train.kept_every
        if every and every < self.train.steps and every % kept:
            setting = "train.keep" if self.train.keep else "train.save_every"
            raise invalid("eval.every", f"must be a multiple of {setting} ({kept}), not {every}")
        return self

    @model_validator(mode="after")
    def _parts_work_together(self) -> Self:
        train, resources, second = self.train, self.resources, self.eval.engine
        if train.completions % (resources.processes * (train.micro_batch_size or 1)):
            raise invalid("resources.processes", f"a step's {train.completions} completions must divide among them")
        if resources.shard and resources.processes == 1:
            raise invalid("resources.shard", "does nothing with one process")
        if resources.shard and self.engine.merges:
            raise invalid("engine.sync", f"{self.engine.sync} needs whole weights, which resources.shard splits up")
        if second and second.sync != "auto":
            raise invalid("eval.engine.sync", "does nothing, since evaluation loads saved checkpoints")
        as_lora = [self.eval_engine, *([] if self.engine.merges else [self.engine])]
        if self.adapter.vllm_rank is None and any(engine.kind in ("vllm", "server") for engine in as_lora):
            raise invalid("adapter.rank", f"vLLM serves ranks up to {VLLM_RANKS[-1]}; use engine kind torch")
        return self

    @property
    def eval_engine(self) -> EngineConfig:
        """`eval.engine`, or its default."""
        return self.eval.engine or self.engine

    def gpus(self, stage: str) -> int:
        """The GPUs that a stage's job can use."""
        if stage == "train":
            return self.resources.processes + self.engine.own_gpus
        return (self.eval_engine.own_gpus or 1) if stage == "sample" and not self.eval_engine.url else 0

    def secrets(self, stage: str) -> set[str]:
        """The environment variables with keys that a stage's job needs."""
        judges = self.api_judges
        engine = {"train": self.engine, "sample": self.eval_engine}.get(stage)
        names = [judge.api_key_env for judge in judges if stage in ("train", "score")]
        return {name for name in (*names, engine.api_key_env if engine else None) if name}

    def eval_steps(self, last: int) -> list[int]:
        """The steps to evaluate in a run whose result is the checkpoint of step `last`."""
        kept = self.train.kept_every
        return [*range(0, last, self.eval.every or kept * -(-10 // kept)), last]

    @property
    def eval_temperature(self) -> float:
        """`eval.temperature`, or its default."""
        return self.eval.temperature or self.train.temperature

    @property
    def api_judges(self) -> list[ApiJudgeConfig]:
        """The API judges of training and of evaluation."""
        return [judge for judge in (self.judge, self.eval.judge) if isinstance(judge, ApiJudgeConfig)]

    @property
    def opinions(self) -> dict[str, "Arm"]:
        """The ways in which evaluation samples are scored, by the prefix of their metrics' names."""
        judge, embedder = self.eval.judge or self.judge, self.eval.embedder or self.embedder
        if (judge, embedder) == (self.judge, self.embedder):
            return {"": self}
        return {"": self.model_copy(update={"judge": judge, "embedder": embedder}), "train_": self}


class Contrast(Block):
    """One comparison between two arms."""

    arm: str
    """The arm under test."""
    baseline: str
    """The arm that it is compared with."""


class ComparisonConfig(Block):
    """What decides a contrast. Declare it before the study runs."""

    metric: str | None = Field(None, min_length=1)
    """The main metric, of which more is better. Unset: `deviation` for stories, `reward` for `custom`, else
    `accuracy`."""
    quality_metric: str = Field("quality", min_length=1)
    """The metric that a winner must not lose, in a study that measures it."""
    margin: float = Field(0.5, ge=0)
    """How much of `quality_metric` a winner may lose."""


class StudyFile(Arm):
    """A grpoflow study."""

    results: str = Field("results", pattern=r"^[^{}]+$")
    """The folder that receives everything."""
    seeds: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field([42], min_length=1)
    """Each arm is trained once with each seed."""
    arms: dict[str, dict[str, Any] | None] = Field(min_length=1)
    """Each arm's name, and the settings that it changes."""
    contrasts: list[Contrast] = []
    """The comparisons to make. Unset: each arm against the first."""
    comparison: ComparisonConfig = ComparisonConfig()
