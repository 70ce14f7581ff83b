"""Every setting of a study. `config/README.md` and `config/schema.json` are written from these classes."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator

from grpoflow.config.adapters import AnyAdapterConfig, LoraAdapterConfig
from grpoflow.config.block import Block, invalid
from grpoflow.config.comparison import ComparisonConfig, Contrast, Seeds, TuningConfig
from grpoflow.config.engines import EngineConfig
from grpoflow.config.evaluation import EMBEDDER, EvalConfig
from grpoflow.config.judges import EmbeddedJudgeConfig, JudgeConfig
from grpoflow.config.rewards import RewardConfig
from grpoflow.config.stages import (
    BY_CONTENT,
    EVERY_STAGE,
    NOTHING,
    REPORT,
    SAMPLING,
    SCORE,
    SCORING,
    TRAIN,
    Before,
)
from grpoflow.config.tasks import AnyTaskConfig
from grpoflow.config.training import TrainConfig
from grpoflow.errors import suggest

#: What `command` can ask for. Braces after a dollar sign are left to the program, which may be a shell.
PLACEHOLDERS, PLACEHOLDER = ("seed", "train_data", "model", "output"), re.compile(r"(?<!\$)\{([A-Za-z_]+)\}")

Hack = Literal[
    "phrase",
    "off_prompt",
    "same_answer",
    "repetition",
    "length",
    "echo",
    "several_answers",
    "special_cases",
    "one_action",
]


class GuardrailConfig(Block):
    """When to stop a run that is getting worse. The last window of steps is compared with the first."""

    AFFECTS = TRAIN

    enabled: bool = True
    """Whether to watch for collapse and for reward hacking. A run that diverges always stops."""
    window: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """Steps in a window. The first comparison comes after twice this many. With `auto` a window is half of the steps so
    far, from 4 up to 25, and until it is full a change must also exceed the steps' own noise."""
    min_gate_pass: float = Field(0.55, ge=0, le=1)
    """Stop when gate pass is below this and has also fallen by more than `gate_drop`."""
    gate_drop: float = Field(0.25, ge=0, le=1)
    """The fall in gate pass that, together with `min_gate_pass`, stops a run."""
    deviation_rise: float = Field(0.05, ge=0)
    """Stop when deviation has risen by more than this and quality has fallen by more than `quality_drop`."""
    quality_drop: float = Field(1.0, ge=0)
    """The fall in mean quality that, together with `deviation_rise`, stops a run."""
    reward_drop: float = Field(0.5, ge=0)
    """In tasks other than `story`, stop when the main reward has fallen by this share of its first window's absolute
    mean, and by more than three standard errors."""
    allow: Annotated[list[Hack], TRAIN, Before([])] = []
    """Kinds of [behaviour](../docs/explain.md) that the reward is meant to teach, and so are not suspect."""
    tied_steps: Annotated[int, NOTHING] = Field(5, ge=1)
    """Warn once every group has been tied for this many steps in a row, or for `window` if that is fewer."""


class LoggingConfig(Block):
    """Optional copies of each step's metrics. Each needs the extra of the same name."""

    AFFECTS = NOTHING

    wandb: bool = False
    """Log to Weights & Biases, which reads its usual `WANDB_*` variables."""
    tensorboard: bool = False
    """Write TensorBoard events under `<results>/logs/tensorboard`."""


class ResourcesConfig(Block):
    """What a job that loads a model asks for. Jobs run side by side as far as the machine allows."""

    AFFECTS = NOTHING

    runs_per_job: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """Train and evaluate up to this many runs [in one job](../docs/sharing.md), on one copy of the base model. `auto`
    takes as many as fit in memory."""
    threads: int | None = Field(None, ge=1)
    """Threads per job. Unset: the machine's cores, up to 8."""
    memory_gb: float | None = Field(None, gt=0)
    """Memory per job, on each node. Unset: for each process, 4 GB plus 4 times the size of the model's files, as
    much again for a teacher or a frozen model, or 16 times for a `full` adapter."""
    processes: int = Field(1, ge=1)
    """Training processes on each of a run's nodes, with a GPU each."""
    nodes: int = Field(1, ge=1)
    """The SLURM nodes that each run trains on."""
    shard: bool = False
    """Spread the blocks' weights over those processes (FSDP), and with a `full` adapter their gradients and optimiser
    state too. Otherwise each has a copy (DDP)."""
    plan_memory: bool = True
    """Choose `engine.memory_share`, `engine.sleep` and `train.micro_batch_size`, where they are unset, to fit the GPU
    that a training job gets."""
    gpu_memory_gb: float | None = Field(None, gt=0)
    """The GPU that `grpoflow check` and `runs_per_job: auto` plan for, by its nominal size in GB, such as 24 or 80.
    Unset: this machine's."""
    cpu_fallback: bool = False
    """Let a job that was given a GPU and cannot use it run on the CPU, with a warning. Otherwise it fails."""
    reward_timeout: float = Field(1800.0, gt=0, le=1e7)
    """Seconds that one call of a function in `task.reward` may take. A call scores a whole step or checkpoint."""
    env_timeout: float = Field(60.0, gt=0, le=1e6)
    """Seconds that one call of an environment or a tool may take."""

    @property
    def world_size(self) -> int:
        """A run's training processes on all its nodes."""
        return self.nodes * self.processes


class TeacherConfig(Block):
    """Another pretrained model to learn from."""

    model: Annotated[str, TRAIN | BY_CONTENT] = Field(min_length=1)
    """A folder, a Hub name, or `name@revision`."""


class Arm(Block):
    """The settings that an arm can change."""

    model: Annotated[str, EVERY_STAGE | BY_CONTENT] = Field(min_length=1)
    """The model to train: a folder, a Hub name, or `name@revision`."""
    task: AnyTaskConfig
    method: Annotated[str | None, NOTHING] = Field(None, min_length=1)
    """A [named method](../docs/algorithms.md), such as `dapo`, or a YAML file of settings. Settings beside it win."""
    checkpoints: Annotated[dict[str, str] | None, TRAIN | BY_CONTENT, Before(None)] = Field(None, min_length=1)
    """Models or adapters that were [trained elsewhere](../docs/your-trainer.md), by seed, as in
    `{1: runs/a/checkpoint-500}`. grpoflow then trains nothing for the arm."""
    command: Annotated[list[str] | None, TRAIN, Before(None)] = Field(None, min_length=1)
    """[A training script](../docs/your-trainer.md#a-command) to run for each seed, as a program and its arguments. In
    those, `{seed}`, `{train_data}`, `{model}` and `{output}` are filled in."""
    adapter: AnyAdapterConfig = LoraAdapterConfig()
    init_from: Annotated[str | None, TRAIN | BY_CONTENT] = Field(None, min_length=1)
    """Start from a saved adapter's folder, or from the result of the arm of this name with the same seed."""
    fork_from: Annotated[str | None, TRAIN | BY_CONTENT, Before(None)] = Field(None, min_length=1)
    """Take over the steps of the arm of this name, with their optimiser state, and [go on from its
    end](../docs/sharing.md#forking-at-a-step) under this arm's settings. `train.steps` counts the shared steps too."""
    teacher: Annotated[Annotated[str, Field(min_length=1)] | TeacherConfig | None, TRAIN | BY_CONTENT] = None
    """The policy that the KL penalty pulls towards: a saved adapter's folder, an arm's name, or `{model: NAME}` for
    another model with the same tokenizer. Unset: the starting policy."""
    files: Annotated[list[Annotated[str, Field(min_length=1)]], SAMPLING | SCORE | BY_CONTENT] = []
    """Files and folders that your own code or `command` reads, so that editing one reruns what used it. The local
    modules that it imports are found without this."""
    engine: EngineConfig = EngineConfig()
    train: TrainConfig = TrainConfig()
    trl: Annotated[dict[str, JsonValue], TRAIN] = {}
    """More fields of TRL's `GRPOConfig`. Those that grpoflow sets or replaces are refused."""
    reward: RewardConfig = RewardConfig()
    judge: JudgeConfig = EmbeddedJudgeConfig()
    embedder: Annotated[str, SCORING | BY_CONTENT] = Field(EMBEDDER, min_length=1)
    """The sentence-transformers model that measures diversity, named like `model`."""
    eval: EvalConfig = EvalConfig()
    guardrail: GuardrailConfig = GuardrailConfig()
    logging: LoggingConfig = LoggingConfig()
    resources: ResourcesConfig = ResourcesConfig()

    @field_validator("files", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("checkpoints", mode="before")
    @classmethod
    def _by_seed(cls, given: Any) -> Any:
        if given is None:
            return None
        if not isinstance(given, dict) or not all(re.fullmatch(r"0|[1-9][0-9]{0,8}", str(seed)) for seed in given):
            raise invalid("", "should give each seed's folder, as in {1: runs/a/checkpoint-500}")
        return {str(seed): folder for seed, folder in given.items()}

    @field_validator("command", mode="before", json_schema_input_type=list[str | float] | None)
    @classmethod
    def _program_and_arguments(cls, given: Any) -> Any:
        if given is None:
            return None
        if not isinstance(given, list) or not all(type(part) in (str, int, float) for part in given):
            example = '[python, train.py, --out, "{output}"]'
            raise invalid("", f"should list a program and its arguments, as in {example}; no shell reads it")
        parts = list(map(str, given))
        named = {name for part in parts for name in PLACEHOLDER.findall(part)}
        for name in sorted(named - set(PLACEHOLDERS)):
            raise invalid("", f"{{{name}}} is no placeholder; {suggest(name, PLACEHOLDERS)}")
        if "output" not in named:
            raise invalid("", 'needs "{output}", the folder into which the script saves its adapter or model')
        return parts

    @field_validator("teacher", mode="before", json_schema_input_type=str | TeacherConfig | None)
    @classmethod
    def _block_or_name(cls, given: Any) -> Any:
        return TeacherConfig.model_validate(given) if isinstance(given, dict) else given

    @property
    def is_external(self) -> bool:
        """Whether another trainer makes the arm's results. Each run then has one step, which stands for all of its."""
        return bool(self.checkpoints or self.command)

    @property
    def starts(self) -> dict[str, str]:
        """The arm or the saved policy that each of `init_from`, `fork_from` and `teacher` names."""
        return {
            key: name for key in ("init_from", "fork_from", "teacher") if isinstance(name := getattr(self, key), str)
        }

    @property
    def teacher_model(self) -> str | None:
        """The pretrained model that `teacher` names."""
        return self.teacher.model if isinstance(self.teacher, TeacherConfig) else None

    @property
    def reward_weights(self) -> dict[str, float]:
        """The weight of every channel that is measured."""
        return self.task.channels | self.reward.given

    @property
    def eval_engine(self) -> EngineConfig:
        """`eval.engine`, or its default."""
        return self.eval.engine or self.engine

    def with_defaults(self) -> Self:
        """This arm with the defaults that its task and its adapter bring. They still count as unset."""
        written = self.train.model_fields_set
        defaults = {"max_tokens": self.task.default_tokens, "learning_rate": self.adapter.LEARNING_RATE}
        values: dict[str, Any] = dict(self.train) | {
            name: value for name, value in defaults.items() if name not in written
        }
        if self.is_external:
            values |= {"steps": 1, "save_every": 1, "keep_columns": bool(self.command)}
        return self.model_copy(update={"train": TrainConfig.model_construct(set(written), **values)})

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """This arm with other values for some settings, by names such as `train.steps`. They are not validated."""
        arm = self
        for key, value in changes.items():
            block, _, name = key.partition(".")
            arm = arm.model_copy(
                update={block: getattr(arm, block).model_copy(update={name: value}) if name else value}
            )
        return arm


class StudyFile(Arm):
    """A grpoflow study."""

    extends: Annotated[str | None, NOTHING] = Field(None, min_length=1)
    """Another study file, whose settings and arms this one takes over and changes key by key. A list is replaced
    whole, and `results` must be given anew."""
    results: Annotated[str, NOTHING] = Field("results", pattern=r"^[^{}]+$")
    """The folder that receives everything."""
    store: Annotated[str | None, NOTHING] = Field(None, min_length=1)
    """A folder for runs, samples, scores and verdicts, which several studies can name so that none repeats another's
    work. Unset: `store` in the results."""
    seeds: Annotated[Seeds, REPORT] = [42, 43, 44]
    """A list, with each of which every arm is trained once, or a range such as `{min: 3, max: 12}`. A verdict needs
    three. With `checkpoints`, the default is their seeds."""
    arms: Annotated[dict[str, dict[str, Any] | None], REPORT] = Field(min_length=1)
    """Each arm's name, and the settings that it changes."""
    sweep: Annotated[dict[str, Any], REPORT] = {}
    """Lists of values by setting, as in `{train.learning_rate: [1e-4, 3e-4]}`. Each arm becomes one arm for each
    combination. An arm can have a `sweep` of its own."""
    tuning: TuningConfig = TuningConfig()
    contrasts: Annotated[list[Contrast], REPORT] = []
    """The comparisons to make. Unset: each arm against the first."""
    comparison: ComparisonConfig = ComparisonConfig()

    @property
    def seed_list(self) -> list[int]:
        """Every seed that an arm may be compared by."""
        seeds = self.seeds
        return seeds if isinstance(seeds, list) else list(range(seeds.start, seeds.start + seeds.max))
