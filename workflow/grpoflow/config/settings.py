"""Every setting of a study. `config/README.md` and `config/schema.json` are written from these classes."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from grpoflow.config.adapters import AnyAdapterConfig, LoraAdapterConfig
from grpoflow.config.block import Block, invalid
from grpoflow.config.engines import VLLM_RANKS, EngineConfig
from grpoflow.config.judges import ApiJudgeConfig, EmbeddedJudgeConfig, JudgeConfig
from grpoflow.config.tasks import AnyTaskConfig, PromptopsTaskConfig
from grpoflow.config.training import OPEN_CHANNELS, RewardConfig, TrainConfig
from grpoflow.errors import suggest


class EvalConfig(Block):
    """Evaluation of step 0, every `every` steps and the last step on validation prompts, and of the result on test."""

    every: int | None = Field(None, ge=1)
    """A multiple of `train.save_every` and `train.keep`. Unset: the first such multiple from 10."""
    prompts: int = Field(16, ge=1)
    """Validation prompts to use, at most."""
    test_prompts: int | None = Field(None, ge=1)
    """Test prompts to use, at most. Unset: all."""
    select: Literal["last", "best"] = "last"
    """The checkpoint that a run is compared by: its last, or its best by the main metric on validation. `best`
    samples every evaluated checkpoint on the test prompts."""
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

    def most_prompts(self, split: str) -> int | None:
        """The cap on a held-out split's prompts."""
        return self.test_prompts if split == "test" else self.prompts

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
    reward_drop: float = Field(0.5, ge=0)
    """In tasks other than `story`, stop when the main reward has lost this share of its size, beyond noise."""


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
    """Memory per job. Unset: for each process, 4 GB plus 4 times the size of the model's files, as much again for
    a teacher or a frozen model, or 16 times for a `full` adapter."""
    processes: int = Field(1, ge=1)
    """Training processes for each run, with a GPU each, on one node."""
    shard: bool = False
    """Spread the frozen weights over those processes (FSDP). Otherwise each has a copy (DDP)."""


class Arm(Block):
    """The settings that an arm can change."""

    model: str = Field(min_length=1)
    """The model to train: a folder, a Hub name, or `name@revision`."""
    task: AnyTaskConfig
    adapter: AnyAdapterConfig = LoraAdapterConfig()
    init_from: str | None = Field(None, min_length=1)
    """Start from a saved adapter's folder, or from the result of the arm of this name with the same seed."""
    teacher: str | None = Field(None, min_length=1)
    """The KL reference in place of the starting policy, named like `init_from`."""
    engine: EngineConfig = EngineConfig()
    train: TrainConfig = TrainConfig()
    trl: dict[str, JsonValue] = {}
    """More fields of TRL's `GRPOConfig`. Those that grpoflow sets or replaces are refused."""
    reward: RewardConfig = RewardConfig()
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
        if every and (self.train.epochs or every < self.train.steps) and every % kept:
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
        for name, wanted in (("resources.shard", resources.shard), ("train.load_in_4bit", train.load_in_4bit)):
            if wanted and self.adapter.kind == "full":
                raise invalid(name, "acts on frozen weights, and a full adapter leaves none")
        if resources.shard and self.engine.cuda_graphs:
            raise invalid("engine.cuda_graphs", "needs whole weights, which resources.shard splits up")
        if resources.shard and train.load_in_4bit:
            raise invalid("resources.shard", "cannot split 4-bit weights")
        if self.teacher and not train.beta:
            raise invalid("teacher", "does nothing while train.beta is 0")
        return self

    @model_validator(mode="after")
    def _engines_can_serve(self) -> Self:
        for key, engine in (("engine", self.engine), ("eval.engine", self.eval_engine)):
            if engine.kind not in ("vllm", "server"):
                continue
            if obstacle := self.vllm_obstacle(merged=engine.merges and key == "engine"):
                raise invalid(f"{key}.kind", f"{obstacle}; use kind: torch")
            if self.adapter.vllm_form == "whole" and (engine.url or engine.sync.startswith("lora")):
                raise invalid(f"{key}.sync", "a full adapter needs restart or in_place, on a vLLM that grpoflow starts")
        return self

    @model_validator(mode="after")
    def _rewards_make_sense(self) -> Self:
        reward, own = self.reward, self.task.channels
        for name in reward.given:
            if self.task.kind == "custom" and name in own:
                raise invalid(f"reward.{name}", "one of your functions has this name; weight it in task.reward")
            if name not in (*own, *OPEN_CHANNELS):
                raise invalid(f"reward.{name}", f"the {self.task.kind} task has no such channel")
        weights = self.weights
        if not any(weights.values()):
            raise invalid("reward", "every channel's weight is 0, so nothing would be learned")
        for name in reward.min_std:
            if name not in weights:
                raise invalid(f"reward.min_std.{name}", f"no such channel; {suggest(name, weights)}")
            if self.train.aggregation != "normalize_then_sum":
                raise invalid("reward.min_std", "does nothing unless train.aggregation is normalize_then_sum")
        if reward.darling and self.train.scale_rewards != "none":
            raise invalid("reward.darling", "needs train: {aggregation: sum_then_normalize, scale_rewards: none}")
        if reward.shuffle and not (reward.deviation or reward.coverage):
            raise invalid("reward.shuffle", "does nothing without a weight on deviation or coverage")
        return self

    @property
    def weights(self) -> dict[str, float]:
        """The weight of every channel that is measured."""
        return self.task.channels | self.reward.given

    @property
    def metrics(self) -> set[str]:
        """What evaluation measures, apart from accuracy by source."""
        task, samples = self.task, self.eval.samples
        own = {*task.channels} if task.kind == "custom" else set()
        if task.METRIC == "accuracy":
            own = {f"pass@{k}" for k in range(2, samples + 1) if k == samples or k.bit_count() == 1}
        opinions = {"quality", "unjudged"} if self.uses_judge else set()
        if self.uses_embedder:
            own, opinions = own | {"distinct_1", "distinct_2"}, opinions | {"deviation", "vendi"}
        return {
            task.METRIC,
            *task.MEASURES,
            "tokens",
            *own,
            *(prefix + name for prefix in self.opinions for name in opinions),
        }

    @property
    def uses_judge(self) -> bool:
        """Whether completions are shown to a judge."""
        return self.task.kind == "story" or bool({"quality", "darling"} & self.reward.given.keys())

    @property
    def uses_embedder(self) -> bool:
        """Whether diversity is measured."""
        return self.task.kind == "story" or bool({"deviation", "coverage", "darling"} & self.reward.given.keys())

    @property
    def frozen_model(self) -> str | None:
        """The model that the task itself samples from, if it has one."""
        return self.task.frozen.model or self.model if isinstance(self.task, PromptopsTaskConfig) else None

    @property
    def frozen_engine(self) -> EngineConfig | None:
        """What samples `frozen_model`."""
        return self.task.frozen.engine if isinstance(self.task, PromptopsTaskConfig) else None

    def vllm_obstacle(self, merged: bool = False) -> str | None:
        """Why stock vLLM cannot sample this policy, if it cannot."""
        if not self.adapter.vllm_form:
            return "vLLM cannot serve this adapter"
        if self.train.load_in_4bit:
            return "vLLM would not sample from the 4-bit base"
        if isinstance(self.adapter, LoraAdapterConfig) and not (merged or self.adapter.vllm_rank):
            return f"vLLM serves ranks up to {VLLM_RANKS[-1]}"
        return None

    @property
    def eval_engine(self) -> EngineConfig:
        """`eval.engine`, or its default."""
        return self.eval.engine or self.engine

    def gpus(self, stage: str) -> int:
        """The GPUs that a stage's job can use."""
        if stage == "train":
            return self.resources.processes + self.engine.own_gpus
        engine = {"sample": self.eval_engine, "score": self.frozen_engine}.get(stage)
        return (engine.own_gpus or 1) if engine and not engine.url else 0

    def secrets(self, stage: str) -> set[str]:
        """The environment variables with keys that a stage's job needs."""
        scorers = [*self.api_judges, self.frozen_engine] if stage in ("train", "score") else []
        users = [*scorers, {"train": self.engine, "sample": self.eval_engine}.get(stage)]
        return {user.api_key_env for user in users if user and user.api_key_env}

    def for_prompts(self, count: int) -> "Arm":
        """This arm with `train.epochs` turned into steps, for so many training prompts."""
        return self.model_copy(update={"train": self.train.for_prompts(count)})

    def eval_steps(self, last: int) -> list[int]:
        """The steps to evaluate in a run whose result is the checkpoint of step `last`."""
        kept = self.train.kept_every
        return [*range(0, last, self.eval.every or kept * -(-10 // kept)), last]

    def evaluations(self, last: int) -> list[tuple[str, int]]:
        """Each split and step to sample in such a run."""
        steps = self.eval_steps(last)
        tested = [step for step in steps if step in (0, last) or self.eval.select == "best"]
        return [*(("validation", step) for step in steps), *(("test", step) for step in tested)]

    @property
    def eval_temperature(self) -> float:
        """`eval.temperature`, or its default."""
        return self.eval.temperature or self.train.temperature

    @property
    def api_judges(self) -> list[ApiJudgeConfig]:
        """The API judges of training and of evaluation."""
        judges = (self.judge, self.eval.judge) if self.uses_judge else ()
        return [judge for judge in judges if isinstance(judge, ApiJudgeConfig)]

    @property
    def opinions(self) -> dict[str, "Arm"]:
        """The ways in which evaluation samples are scored, by the prefix of their metrics' names."""
        judge, embedder = self.eval.judge or self.judge, self.eval.embedder or self.embedder
        if not ((self.uses_judge and judge != self.judge) or (self.uses_embedder and embedder != self.embedder)):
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
    sweep: dict[str, Any] = {}
    """Lists of values by setting, as in `{train.learning_rate: [1e-4, 3e-4]}`. Each arm becomes one arm for each
    combination. An arm can have a `sweep` of its own."""
    contrasts: list[Contrast] = []
    """The comparisons to make. Unset: each arm against the first."""
    comparison: ComparisonConfig = ComparisonConfig()
