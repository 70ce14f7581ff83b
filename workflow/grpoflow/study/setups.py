"""A task together with all that reading and scoring it takes. An arm trains on one, and is evaluated on others."""

from dataclasses import dataclass, replace

from grpoflow.config.engines import EngineConfig
from grpoflow.config.environments import EPISODE_METRICS
from grpoflow.config.evaluation import SUITE, EvalConfig, SuiteConfig
from grpoflow.config.judges import JudgeConfig
from grpoflow.config.rewards import ADDED_CHANNELS, RewardConfig
from grpoflow.config.settings import Arm, ResourcesConfig
from grpoflow.config.tasks import AnyTaskConfig, PromptopsTaskConfig, StoryTaskConfig
from grpoflow.config.training import TrainConfig
from grpoflow.config.user_rewards import RewardOptions, channel_of

#: The settings of sampling that `eval` has as well as `train`.
SAMPLING = {"temperature", "top_p", "top_k", "max_tokens"}


@dataclass(frozen=True)
class Setup:
    """Tasks, rewards and prepared data depend on this, and know nothing of how a policy is trained."""

    task: AnyTaskConfig
    reward: RewardConfig
    judge: JudgeConfig
    embedder: str
    #: With its sampling settings resolved.
    eval: EvalConfig
    #: The policy's base model, whose tokenizer says which prompts fit.
    model: str
    #: Read only for the settings of `LOADING`.
    loading: TrainConfig
    resources: ResourcesConfig
    #: What the user's code reads.
    files: list[str]
    #: The longest completion.
    max_tokens: int
    #: Whether every row is a test prompt.
    is_suite: bool = False
    #: Whether the prepared rows keep their other columns, for the user's functions, and their answers, for SFT.
    keeps_columns: bool = False
    keeps_demonstration: bool = False

    @classmethod
    def of(cls, arm: Arm) -> "Setup":
        """The setup of the task that an arm trains on."""
        train, given = arm.train, arm.eval.model_dump(include=SAMPLING, exclude_none=True)
        sampling = train.model_dump(include=SAMPLING) | given
        return cls(
            task=arm.task,
            reward=arm.reward,
            judge=arm.judge,
            embedder=arm.embedder,
            eval=arm.eval.model_copy(update=sampling),
            model=arm.model,
            loading=train,
            resources=arm.resources,
            files=arm.files,
            max_tokens=train.max_tokens,
            keeps_columns=bool(arm.task.reward_functions or train.keep_columns) and not arm.task.KEEPS_COLUMNS,
            keeps_demonstration=train.is_supervised,
        )

    @classmethod
    def measuring(cls, arm: Arm) -> "Setup":
        """The setup of the task that an arm is evaluated on. It reads training's prepared rows where those serve."""
        own, task = cls.of(arm), arm.eval.task or arm.task
        reward = arm.reward.model_copy(update={name: 0.0 for name in arm.eval.channels if name not in arm.reward.given})
        own = replace(own, reward=reward, max_tokens=arm.eval.max_tokens or own.max_tokens)
        if without_demonstration(task) == without_demonstration(arm.task) and not arm.train.keep_columns:
            return own
        keeps_columns = bool(task.reward_functions) and not task.KEEPS_COLUMNS
        return replace(own, task=task, keeps_columns=keeps_columns, keeps_demonstration=False)

    @classmethod
    def all_of(cls, arm: Arm) -> list["Setup"]:
        """Every setup whose rows an arm reads, in training or evaluation."""
        measuring = cls.measuring(arm)
        return [cls.of(arm), *measuring.with_suites, *([measuring.for_metrics] if arm.eval.metrics else [])]

    @property
    def suites(self) -> dict[str, "Setup"]:
        """The setup of each of `eval.suites`, by its name as a split."""
        return {SUITE + name: self._of_suite(suite) for name, suite in self.eval.suites.items()}

    def _of_suite(self, suite: SuiteConfig) -> "Setup":
        given = suite.model_dump(include={"temperature", "top_p", "samples", "kl"}, exclude_none=True)
        unused = dict.fromkeys(("task", "judge", "embedder", "test_prompts", *(["set_size"] if suite.samples else [])))
        return replace(
            self._with_eval_models,
            task=suite.task,
            reward=RewardConfig(),
            eval=self.eval.model_copy(update={"suites": {}} | unused | given),
            max_tokens=suite.max_tokens or self.max_tokens,
            is_suite=True,
            keeps_columns=not suite.task.KEEPS_COLUMNS,
            keeps_demonstration=False,
        )

    @property
    def with_suites(self) -> list["Setup"]:
        """This setup, and those of its suites."""
        return [self, *self.suites.values()]

    @property
    def for_metrics(self) -> "Setup":
        """The setup whose rewards are `eval.metrics`. Its rows keep their columns, and so may be prepared apart."""
        metrics = {
            name: RewardOptions.model_validate(given | {"weight": 0.0}) for name, given in self.eval.metrics.items()
        }
        task = self.task.model_copy(update={"reward": metrics})
        return replace(self, task=task, keeps_columns=not task.KEEPS_COLUMNS)

    @property
    def scorers(self) -> dict[str, "Setup"]:
        """What scores evaluation's samples, by the prefix of the metrics' names.

        With a second judge or embedder they are scored twice: by those, and with the prefix `train_` by training's.
        """
        second = self._with_eval_models
        differs = (self.uses_judge and second.judge != self.judge) or (
            self.uses_embedder and second.embedder != self.embedder
        )
        return {"": second, "train_": self} if differs else {"": self}

    @property
    def _with_eval_models(self) -> "Setup":
        return replace(self, judge=self.eval.judge or self.judge, embedder=self.eval.embedder or self.embedder)

    @property
    def reward_weights(self) -> dict[str, float]:
        """The weight of every channel that is measured."""
        return self.task.channels | self.reward.given

    @property
    def uses_judge(self) -> bool:
        """Whether completions are shown to a judge."""
        return any(ADDED_CHANNELS[name].judge for name in self._added)

    @property
    def uses_embedder(self) -> bool:
        """Whether diversity is measured."""
        return any(ADDED_CHANNELS[name].embedder for name in self._added)

    @property
    def has_fitted_gates(self) -> bool:
        """Whether stories must also pass the gates that need a model."""
        return isinstance(self.task, StoryTaskConfig) and self.task.fitted_gates

    @property
    def uses_verifier(self) -> bool:
        """Whether one of grpoflow's verifiers checks the completions."""
        return "correctness" in self.task.CHANNELS

    @property
    def added_channels(self) -> list[str]:
        """The channels of `rewards/` that are measured: those with a weight, and those that then cost nothing more."""
        added, judge, embedder = self._added, self.uses_judge, self.uses_embedder
        return [
            name
            for name, channel in ADDED_CHANNELS.items()
            if name in added or (channel.always and channel.judge <= judge and channel.embedder <= embedder)
        ]

    @property
    def _added(self) -> set[str]:
        return {name for name in ADDED_CHANNELS if name in self.task.CHANNELS or getattr(self.reward, name) is not None}

    @property
    def turn_tokens(self) -> int:
        """The most tokens that the policy writes at a time."""
        return (self.task.has_turns and self.task.max_turn_tokens) or self.max_tokens

    @property
    def policy_tokens(self) -> int:
        """The most tokens that the policy writes in a rollout, over all its turns."""
        if not self.task.has_turns:
            return self.max_tokens
        return min(self.task.max_turns * self.turn_tokens, self.task.max_episode_tokens)

    @property
    def rollout_tokens(self) -> int:
        """The most tokens of a rollout, with its prompt and any observations."""
        task = self.task
        return task.max_episode_tokens if task.has_turns else task.max_prompt_tokens + self.max_tokens

    @property
    def frozen_model(self) -> str | None:
        """The model that the task itself samples from, if it has one."""
        return self.task.frozen.model or self.model if isinstance(self.task, PromptopsTaskConfig) else None

    @property
    def frozen_engine(self) -> EngineConfig | None:
        """What samples `frozen_model`."""
        return self.task.frozen.engine if isinstance(self.task, PromptopsTaskConfig) else None

    @property
    def built_in_metrics(self) -> set[str]:
        """What evaluation measures, apart from accuracy by source and the user's own rewards."""
        task, samples = self.task, self.eval.samples
        names = {task.METRIC, *task.MEASURES, "tokens", *(EPISODE_METRICS if task.has_turns else ())}
        if task.METRIC == "accuracy":
            names |= {f"pass@{k}" for k in range(2, samples + 1) if k == samples or k.bit_count() == 1}
        by_scorer = {name for name in self.added_channels if ADDED_CHANNELS[name].metric}
        if self.uses_judge:
            by_scorer.add("unjudged")
        if self.uses_embedder:
            names, by_scorer = names | {"distinct_1", "distinct_2"}, by_scorer | {"vendi"}
        return names | {prefix + name for prefix in self.scorers for name in by_scorer}

    @property
    def metrics(self) -> set[str]:
        """What evaluation measures, here and in the suites, apart from accuracy by source."""
        own = {*self.built_in_metrics, *self.task.reward_channels, *map(channel_of, self.eval.metrics)}
        own |= self.task.own_channels.keys() if self.task.environment else set()
        own |= {f"{split.removeprefix(SUITE)}/{name}" for split, suite in self.suites.items() for name in suite.metrics}
        return own | ({"kl"} if self.eval.kl else set())


def without_demonstration(task: AnyTaskConfig) -> AnyTaskConfig:
    """A task less the column that only SFT reads. A reward function may read any column."""
    columns = {name: theirs for name, theirs in task.columns.items() if name != "demonstration"}
    return task if task.reward_functions else task.model_copy(update={"columns": columns})
