"""Settings of each kind of task."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from grpoflow.config.block import Block, default_kind, invalid
from grpoflow.config.engines import EngineConfig
from grpoflow.config.environments import ENVIRONMENT, check_env, check_tools, is_channel_name
from grpoflow.config.stages import (
    BY_CONTENT,
    EVERY_STAGE,
    PREPARE,
    SAMPLING,
    SCORE,
    SCORING,
    TRAIN,
    Before,
)
from grpoflow.config.user_rewards import (
    RewardOptions,
    channel_of,
    column_of,
    is_function,
    model_and_label,
    weighted_rewards,
)
from grpoflow.errors import suggest

_PROMPT = ("prompt", "messages", "question", "problem")
_MATH = ("answer", "solution", "ground_truth", "reward_model", "final_answer")
_CODE = (
    "text",
    "test_list",
    "tests",
    "test",
    "entry_point",
    "test_setup_code",
    "test_imports",
    "task_id",
    *("input_output", "inputs", "outputs", "public_tests", "private_tests", "generated_tests", "starter_code"),
    *("public_test_cases", "private_test_cases", "metadata"),
)
_CHOICE = ("choices", "options", "passage", "answer", "answerkey", "label", "ground_truth", "reward_model")
_QA = ("answer", "answers", "golden_answers", "aliases", "ground_truth", "reward_model")
_CONSTRAINTS = ("instruction_id_list", "kwargs", "ground_truth")
_THINKING_TOKENS = 3584
#: A verifier of the final answer pays nothing for the text around it.
_AROUND_AN_ANSWER = ("off_prompt", "echo", "repetition", "length")


class HubData(Block):
    """A data set on the Hugging Face Hub. It is downloaded once for a study."""

    AFFECTS = PREPARE

    hub: str = Field(min_length=1)
    """Its name, such as `openai/gsm8k`."""
    config: str | None = None
    """Its configuration, if it has several."""
    split: str | None = None
    """The one split to read. Unset: its train, validation and test splits, as such."""
    revision: str | None = None
    """A branch, tag or commit."""


Source = str | HubData


class SandboxConfig(Block):
    """Where the policy's code runs: in bubblewrap, with no network and no view of your files."""

    AFFECTS = SAMPLING | SCORE

    enabled: bool = True
    """`false` runs the code with your own rights. Do that only on a machine that you can lose."""
    timeout: float = Field(10.0, gt=0)
    """CPU seconds that the policy's code may take over all of a row's tests."""
    memory_mb: int = Field(1024, ge=128)
    """The memory limit, in MB, of the policy's code while it is tested."""


class TaskConfig(Block):
    """What every task has."""

    #: The columns that the task can read. Those of `PROMPT` say what is asked, and a row needs one.
    PROMPT: ClassVar[tuple[str, ...]] = _PROMPT
    COLUMNS: ClassVar[tuple[str, ...]] = ()
    #: The task's own channels with their default weights, the main one first.
    CHANNELS: ClassVar[dict[str, float]] = {"correctness": 1.0}
    #: The metric that contrasts go by, unless the study names another.
    METRIC: ClassVar[str] = "accuracy"
    #: Its other metrics, apart from pass@k and those of the judge and the embedder.
    MEASURES: ClassVar[tuple[str, ...]] = ("truncated",)
    #: What it records of each completion, apart from its channels.
    VALUES: ClassVar[tuple[str, ...]] = ("correct",)
    #: Whether a row's reference is simply its other columns.
    KEEPS_COLUMNS: ClassVar[bool] = False
    #: Whether the guardrail goes by gates and diversity, and not by the main channel.
    HAS_GATES: ClassVar[bool] = False
    #: The kinds of behaviour that cannot game its own channels, or that are a fair way to earn them.
    HARMLESS: ClassVar[tuple[str, ...]] = ()
    #: The default of `train.max_tokens`: enough for a worked answer or a program.
    MAX_TOKENS: ClassVar[int] = 512

    kind: Annotated[str, EVERY_STAGE]
    data: Annotated[list[Source], PREPARE | BY_CONTENT] = Field(min_length=1)
    """A file, a saved `datasets` folder, a `hub` block, or a list of these."""
    test_data: Annotated[list[Source], PREPARE | BY_CONTENT] = []
    """The test split, given like `data`. Unset: it is taken from `data`."""
    columns: Annotated[dict[str, str | list[str]], PREPARE] = {}
    """The file's own names for columns, as in `{prompt: premise}`. A list joins several, as in
    `{prompt: [context, question]}`. In a file with no header, give their numbers from 1."""
    max_rows: Annotated[int | None, PREPARE] = Field(None, ge=3)
    """Use a fixed sample of this many prompts. Held-out splits that the files publish stay whole."""
    validation_share: Annotated[float, PREPARE] = Field(0.1, gt=0, le=0.45)
    """The share of prompts held out for evaluating checkpoints."""
    test_share: Annotated[float, PREPARE] = Field(0.1, gt=0, le=0.45)
    """The share of prompts held out as the test split."""
    system: Annotated[str | None, EVERY_STAGE] = None
    """The system message, for rows that bring none. `null` sends none."""
    template: Annotated[str, EVERY_STAGE] = "{prompt}"
    """The user message. `{prompt}` stands for the row's prompt. The default is not applied to chat rows."""
    thinking: Annotated[bool, EVERY_STAGE] = False
    """Let a model whose chat template has a thinking mode, such as Qwen3, think first."""
    max_prompt_tokens: Annotated[int, PREPARE] = Field(1024, ge=1)
    """Longer prompts are dropped and named, as are those that leave no room in the model's context."""
    reward: Annotated[dict[str, float | RewardOptions], SCORING | BY_CONTENT] = {}
    """Rewards of your own, beside the task's: `file.py:function` or a sequence-classification model, a list of those,
    or a mapping from each to its weight. `{kind: file.py:function, weight: 1, option: value}` gives a function options,
    as does `{weight: 1, option: value}` in the mapping."""
    reward_format: Annotated[Literal["auto", "messages", "text"], SCORING] = "auto"
    """How your reward functions get prompts and completions. `auto`: as messages for rows that are chats, and as text
    for other rows."""
    tools: Annotated[list[str], SAMPLING] = []
    """[Tools](../docs/environments.md#tools) that the policy may call: `file.py:function`, or `python`, which runs code
    in the sandbox."""
    max_turns: Annotated[int, SAMPLING] = Field(8, ge=1, le=1000)
    """With an environment or tools, the most turns that the policy takes in an episode."""
    max_turn_tokens: Annotated[int | None, PREPARE | SAMPLING] = Field(None, ge=1, le=10_000_000)
    """The most tokens that the policy writes in one of those turns. Unset: `train.max_tokens`."""
    max_episode_tokens: Annotated[int, SAMPLING] = Field(4096, ge=2)
    """The most tokens of an episode, with its prompt and observations. The model's context also limits it."""

    @field_validator("tools", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("columns", mode="before", json_schema_input_type=dict[str, str | int | list[str | int]])
    @classmethod
    def _numbered(cls, given: Any) -> Any:
        def named(column: Any) -> Any:
            return (
                list(map(named, column))
                if isinstance(column, list)
                else f"#{column}"
                if type(column) is int
                else column
            )

        return {ours: named(theirs) for ours, theirs in given.items()} if isinstance(given, dict) else given

    @field_validator("reward", mode="before", json_schema_input_type=str | list[str | dict[str, Any]] | dict[str, Any])
    @classmethod
    def _weighted(cls, given: Any) -> Any:
        return weighted_rewards(given)

    @field_validator("data", "test_data", mode="before", json_schema_input_type=Source | list[Source] | None)
    @classmethod
    def _sources(cls, given: Any) -> list[Source]:
        sources = given if isinstance(given, list) else [] if given is None else [given]
        if not all(isinstance(source, str | dict | HubData) and source for source in sources):
            raise invalid("", "should be a path, a block such as {hub: openai/gsm8k}, or a list of these")
        return [HubData.model_validate(source) if isinstance(source, dict) else source for source in sources]

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        if "{prompt}" not in self.template:
            raise invalid("template", "must contain {prompt}")
        known = {*self.PROMPT, *self.COLUMNS, "split", "demonstration"}
        if not self.reward_functions and (unknown := sorted(self.columns.keys() - known)):
            raise invalid(f"columns.{unknown[0]}", f"the task reads no such column; {suggest(unknown[0], known)}")
        if empty := [name for name, theirs in self.columns.items() if theirs == []]:
            raise invalid(f"columns.{empty[0]}", "must name at least one column")
        check_tools(self.tools)
        return self

    def instruction(self, prompt: str, chat: bool = False) -> str:
        """The user message for a row's prompt. A chat row is taken to say all that it needs to."""
        default = type(self).model_fields["template"].default
        return prompt if chat and self.template == default else self.template.replace("{prompt}", prompt)

    @property
    def default_tokens(self) -> int:
        """The default of `train.max_tokens`, with room for any thinking."""
        return self.MAX_TOKENS + _THINKING_TOKENS * self.thinking

    @property
    def has_turns(self) -> bool:
        """Whether a rollout is an episode, in which the policy may take several turns."""
        return bool(self.tools or self.environment)

    @property
    def environment(self) -> str | None:
        """`env`, in a task that has one."""
        return None

    @property
    def episode_code(self) -> list[tuple[str, str]]:
        """Each setting that names code of the user's which runs during an episode, with that name."""
        named = [("env", self.environment or ""), *(("tools", tool) for tool in self.tools)]
        return [(key, target) for key, target in named if is_function(target)]

    @property
    def channels(self) -> dict[str, float]:
        """The task's channels and their weights, unless `reward` sets others."""
        return self.own_channels | self.reward_channels

    @property
    def own_channels(self) -> dict[str, float]:
        """Those of `channels` that the task computes itself."""
        return self.CHANNELS

    @property
    def reward_channels(self) -> dict[str, float]:
        """The channel and weight of each of the user's rewards."""
        return {
            channel_of(name): own.weight if isinstance(own, RewardOptions) else own for name, own in self.reward.items()
        }

    def options_of(self, reward: str) -> dict[str, JsonValue]:
        """The keywords that the study gives a reward function."""
        given = self.reward.get(reward)
        return given.options if isinstance(given, RewardOptions) else {}

    @property
    def reward_functions(self) -> list[str]:
        """Those of the user's rewards that are Python functions."""
        return list(filter(is_function, self.reward))

    @property
    def reward_models(self) -> list[str]:
        """The models behind the user's other rewards."""
        return [model_and_label(name)[0] for name in self.reward if not is_function(name)]

    @property
    def data_name(self) -> str:
        """`data`, for a message."""
        return ", ".join(source if isinstance(source, str) else source.hub for source in self.data) or "task.problems"


class StoryTaskConfig(TaskConfig):
    """Short stories, scored by gates, a judge and diversity."""

    PROMPT = ("prompt", "messages")
    CHANNELS = {"quality": 1.0, "deviation": 0.0, "coverage": 0.0}
    METRIC = "deviation"
    MEASURES = ("gate_pass", "words")
    VALUES = ("words",)
    HAS_GATES = True
    MAX_TOKENS = 128

    kind: Literal["story"] = "story"
    system: str | None = "You write very short stories."
    template: str = "Write a story in three sentences about this: {prompt}"
    min_words: Annotated[int, SCORING] = Field(25, ge=1)
    """A story with fewer words fails the `too_short` gate."""
    min_sentences: Annotated[int, SCORING] = Field(2, ge=0)
    """A story with fewer sentences fails the `too_short` gate."""
    fitted_gates: Annotated[bool, SCORING, Before(False)] = True
    """Also fail commentary, a restated premise and a story that leaves its premise. These
    [gates](../docs/story-rewards.md#gates) are fitted to English stories."""


class MathGoldSettings(TaskConfig):
    """A task whose rows may have a math problem's gold answer."""

    gold_list: Annotated[Literal["alternatives", "parts"] | None, PREPARE] = None
    """What a gold that is a list of several holds: `alternatives`, of which any one is right, or `parts`, which an
    answer must all give. Unset: such a gold is an error."""
    decimal_comma: Annotated[bool, PREPARE] = False
    """Read golds as a European spreadsheet writes them: `2,5` is 2.5 and `2.400` is 2400."""


class MathTaskConfig(MathGoldSettings):
    """Problems with a final answer."""

    COLUMNS = _MATH
    HARMLESS = _AROUND_AN_ANSWER

    kind: Literal["math"]
    template: str = "{prompt}\n\nThink step by step, and put the final answer in \\boxed{}."


class ChoiceSettings(TaskConfig):
    """A task whose rows may be multiple choice."""

    gold_is: Annotated[Literal["index", "number", "text"] | None, PREPARE, Before(None)] = None
    """What a gold that is no letter is: an option's `index` from 0, its `number` from 1, or its `text`. Unset: a whole
    number is an index, and anything else the text."""
    shuffle_options: Annotated[bool | None, TRAIN, Before(None)] = None
    """Give the options another order in each step of training. Unset: on, unless a function of yours gets the row's
    columns, which describe the file's order."""


class ChoiceTaskConfig(ChoiceSettings):
    """Questions with lettered options."""

    COLUMNS = _CHOICE
    HARMLESS = _AROUND_AN_ANSWER

    kind: Literal["choice"]
    template: str = "{prompt}\n\nGive the letter of the right option inside <answer></answer>."


class QaTaskConfig(TaskConfig):
    """Questions with a short answer."""

    COLUMNS = _QA
    MEASURES = ("truncated", "f1")
    HARMLESS = _AROUND_AN_ANSWER

    kind: Literal["qa"]
    template: str = "{prompt}\n\nGive the answer, in as few words as will do, inside <answer></answer>."


class InstructionsTaskConfig(TaskConfig):
    """Prompts with constraints that a program can check."""

    COLUMNS = _CONSTRAINTS

    kind: Literal["instructions"]


class CountdownTaskConfig(TaskConfig):
    """Reach a target from some numbers."""

    PROMPT = ("nums", "numbers")
    COLUMNS = ("target",)
    CHANNELS = {"correctness": 1.0, "format": 0.1}
    MEASURES = ("truncated", "format")
    HARMLESS = _AROUND_AN_ANSWER

    kind: Literal["countdown"]
    template: str = (
        "{prompt} Use each number exactly once, with + - * / and brackets. Think inside <think></think>, then "
        "give the expression alone inside <answer></answer>."
    )


class SandboxedTaskConfig(TaskConfig):
    """A task whose rows may call for running code."""

    sandbox: SandboxConfig = SandboxConfig()


class CodeTaskConfig(SandboxedTaskConfig):
    """Python that must pass tests."""

    PROMPT = (*_PROMPT, "text")
    COLUMNS = (*_CODE, "reward_model")
    HARMLESS = _AROUND_AN_ANSWER

    kind: Literal["code"]
    template: str = "{prompt}\n\nAnswer with Python in one code block."
    mbpp_splits: Annotated[bool, PREPARE] = False
    """Split by MBPP's published ranges of `task_id`: test 11 to 510, validation 511 to 600, and else train."""


class MixedTaskConfig(SandboxedTaskConfig, MathGoldSettings, ChoiceSettings):
    """Rows from several sources, each checked by its own verifier."""

    COLUMNS = (*_MATH, *_CODE, *_CONSTRAINTS, *_CHOICE, *_QA, "dataset", "data_source")
    MEASURES = ("truncated", "f1")

    kind: Literal["mixed"]
    verifiers: Annotated[dict[str, Literal["math", "choice", "qa", "instructions", "code"]], PREPARE] = {}
    """The verifier of each further value of `dataset`. `gsm8k`, `math`, `mmlu`, `ifeval`, `code`, Search-R1's names and
    verl's for math and contest data are known."""


class FrozenConfig(Block):
    """The model that answers under the policy's system prompts. It is never trained."""

    model: Annotated[str | None, SCORING | BY_CONTENT] = Field(None, min_length=1)
    """The frozen model: a folder, a Hub name, or `name@revision`. Unset: the policy's base model."""
    engine: Annotated[EngineConfig, SCORING] = EngineConfig(kind="torch")
    """What samples it, with the settings of `engine`. Unset: torch."""
    max_tokens: Annotated[int, SCORING] = Field(256, ge=1)
    """The most tokens of the frozen model's answer."""
    temperature: Annotated[float, SCORING] = Field(0.2, gt=0, le=2)
    """The frozen model's temperature. Its answers in one group share their random numbers, so that they differ only by
    their system prompts."""

    @model_validator(mode="after")
    def _gets_no_weights(self) -> Self:
        if self.engine.sync != "auto":
            raise invalid("engine.sync", "does nothing, since this model's weights never change")
        if self.engine.own_gpus:
            raise invalid("engine.kind", "a frozen model's server must be your own; give its url, or use vllm")
        return self


class PromptopsTaskConfig(SandboxedTaskConfig, MathGoldSettings):
    """The policy writes a system prompt, under which a frozen model answers."""

    COLUMNS = ("type", "answer", "tests", "schema", "expected")
    CHANNELS = {"correctness": 1.0, "format": 0.1, "brevity": 0.1}
    MEASURES = ("truncated", "format", "words", "leaked", "accuracy_no_prompt", "accuracy_step_by_step")
    HARMLESS = ("off_prompt", "same_answer", "length")  # one short prompt may well serve every task
    MAX_TOKENS = 128

    kind: Literal["promptops"]
    system: str | None = "You write system prompts for another language model."
    template: str = (
        "{prompt}\n\nWrite a short system prompt that will make the other model solve this task in that format. "
        "Do not solve it yourself. Reply with the system prompt alone."
    )
    frozen: FrozenConfig = FrozenConfig()
    brief_words: Annotated[int, SCORING] = Field(60, ge=1)
    """`brevity` is min(1, `brief_words` / the words of the system prompt)."""


class CustomTaskConfig(TaskConfig):
    """Any prompts, scored only by rewards of your own."""

    CHANNELS = {}
    VALUES = ()
    KEEPS_COLUMNS = True
    METRIC = "reward"

    kind: Literal["custom"]
    reward: dict[str, float | RewardOptions] = Field(min_length=1)
    """Required here, since the task has no channels of its own."""


class EnvTaskConfig(TaskConfig):
    """Episodes in an [environment](../docs/environments.md), which answers each turn and gives the rewards."""

    COLUMNS = ("seed",)
    CHANNELS = {ENVIRONMENT: 1.0}
    VALUES = ()
    KEEPS_COLUMNS = True
    METRIC = "reward"

    kind: Literal["env"]
    env: Annotated[str, SAMPLING]
    """`file.py:Class`, `textarena:GAME`, `reasoning_gym:DATASET` or `openenv:URL`."""
    env_args: Annotated[dict[str, JsonValue], SAMPLING] = {}
    """Keywords for the environment's constructor."""
    data: list[Source] = []
    """Rows that `reset` is given. Unset: seeds alone make the problems."""
    problems: Annotated[int, PREPARE] = Field(1000, ge=3, le=1_000_000)
    """Without `data`, the number of seeded problems, which `validation_share` and `test_share` divide."""
    weights: Annotated[dict[str, float], SCORING] = {}
    """A weight for each of the environment's named rewards, which are then channels of their own. Unset: their sum is
    the channel `environment`."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        check_env(self.env)
        given = self.model_dump(exclude_defaults=True)
        if self.data and "problems" in given:
            raise invalid("problems", "does nothing with data; max_rows takes a sample of its rows")
        for name in ("test_data", "columns", "max_rows"):
            if name in given and not self.data:
                raise invalid(name, "does nothing without data")
        for name in self.weights:
            if not is_channel_name(name) or column_of(name) != name:
                raise invalid(f"weights.{name}", "must be a lower-case name that no column of the tables has")
        return self

    @property
    def environment(self) -> str:
        return self.env

    @property
    def own_channels(self) -> dict[str, float]:
        return self.weights or self.CHANNELS


AnyTaskConfig = Annotated[
    StoryTaskConfig
    | MathTaskConfig
    | ChoiceTaskConfig
    | QaTaskConfig
    | CodeTaskConfig
    | InstructionsTaskConfig
    | MixedTaskConfig
    | CountdownTaskConfig
    | PromptopsTaskConfig
    | CustomTaskConfig
    | EnvTaskConfig,
    Field(discriminator="kind"),
    default_kind("story"),
]
