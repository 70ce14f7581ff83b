"""Settings of evaluation."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from grpoflow.config.block import Block, invalid
from grpoflow.config.engines import EngineConfig
from grpoflow.config.judges import JudgeConfig
from grpoflow.config.stages import (
    BY_CONTENT,
    PREPARE,
    REPORT,
    SAMPLE,
    SCORE,
    Before,
)
from grpoflow.config.tasks import AnyTaskConfig
from grpoflow.config.training import MAX_SAMPLES, CodeName
from grpoflow.config.user_rewards import by_name, channel_of

#: Where a split's name is expected, this prefix and a suite's name stand for that suite's prompts.
SUITE = "suite/"
#: The default embedder of training, and the one that then measures the result.
EMBEDDER, SECOND_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"


class SuiteConfig(Block):
    """A further task to evaluate on. Every row of its data is a test prompt, and its metrics are `suite/metric`."""

    task: Annotated[AnyTaskConfig, PREPARE | SAMPLE | SCORE]
    """With the settings of `task`. It takes nothing from the arm's own task."""
    temperature: Annotated[float | None, SAMPLE] = Field(None, ge=0, le=2)
    """The sampling temperature; 0 is greedy. Unset: as in `eval`."""
    top_p: Annotated[float | None, SAMPLE] = Field(None, gt=0, le=1)
    """Nucleus sampling's share of the probability. Unset: as in `eval`."""
    max_tokens: Annotated[int | None, SAMPLE] = Field(None, ge=1, le=10_000_000)
    """The longest completion. Unset: as in `eval`, or the default of the suite's kind of task if that is longer and the
    study sets no length."""
    samples: Annotated[int | None, SAMPLE] = Field(None, ge=1, le=MAX_SAMPLES)
    """Completions of each prompt. Unset: as in `eval`."""
    kl: Annotated[bool, REPORT] = True
    """Measure `suite/kl`, the result's KL divergence from its start. That takes two passes over each completion."""

    @model_validator(mode="after")
    def _has_no_splits(self) -> Self:
        for name in self.task.model_dump(
            exclude_defaults=True, include={"test_data", "test_share", "validation_share"}
        ):
            raise invalid(f"task.{name}", "does nothing in a suite, where every row of `data` is a test prompt")
        return self


class EvalConfig(Block):
    """Evaluation of step 0, every `every` steps and the last step on validation prompts, and of the result on test.
    What is unset here is [the study's](../docs/evaluation.md#one-measure-for-all-arms), and not the arm's own."""

    task: Annotated[AnyTaskConfig | None, PREPARE | SAMPLE | SCORE, Before(None)] = None
    """Settings of `task` that differ in evaluation, such as `{system: Think first.}`, or a task of another `kind`."""
    every: Annotated[int | None, REPORT] = Field(None, ge=1)
    """Steps between evaluations on validation prompts. It must be a multiple of `train.save_every` and `train.keep`.
    Unset: the smallest such multiple that is at least 10."""
    prompts: Annotated[int, SAMPLE] = Field(16, ge=1)
    """Validation prompts to use, at most."""
    test_prompts: Annotated[int | None, SAMPLE] = Field(None, ge=1)
    """Test prompts to use, at most. Unset: all."""
    select: Annotated[Literal["last", "best"], REPORT] = "last"
    """The checkpoint that a run is compared by: its last, or its best by the main metric on validation. `best`
    samples every evaluated checkpoint on the test prompts."""
    samples: Annotated[int, SAMPLE] = Field(4, ge=1, le=MAX_SAMPLES)
    """Completions of each prompt."""
    max_tokens: Annotated[int | None, PREPARE | SAMPLE, Before(None)] = Field(None, ge=1, le=10_000_000)
    """The longest completion. Unset: `train.max_tokens`."""
    temperature: Annotated[float | None, SAMPLE] = Field(None, ge=0, le=2)
    """The sampling temperature; 0 is greedy. Unset: `train.temperature`."""
    top_p: Annotated[float | None, SAMPLE] = Field(None, gt=0, le=1)
    """Nucleus sampling's share of the probability; 1 turns it off. Unset: `train.top_p`."""
    top_k: Annotated[int | None, SAMPLE] = Field(None, ge=0)
    """Sample among this many likeliest tokens; 0 turns it off. Unset: `train.top_k`."""
    set_size: Annotated[int | None, SCORE] = Field(None, ge=2)
    """The Vendi score and distinct n-grams grow with the number of texts, so they use exactly this many passing
    completions of each prompt. Unset: half of `samples`, at least 2."""
    engine: Annotated[EngineConfig | None, SAMPLE] = None
    """An engine for evaluation only, with the settings of `engine`. Unset: the one that the run trained with."""
    judge: Annotated[JudgeConfig | None, SCORE] = None
    """The judge of evaluation, with the settings of `judge`. Unset: `judge`."""
    embedder: Annotated[str | None, SCORE | BY_CONTENT] = Field(None, min_length=1)
    """The embedder of evaluation. Unset: `sentence-transformers/all-mpnet-base-v2` as a second opinion if `embedder` is
    the default, and else `embedder`."""
    anchor: Annotated[str | None, SCORE | BY_CONTENT, Before(None)] = Field(None, min_length=1)
    """The arm whose untrained model sets [the embedded judge's scale](../docs/judges.md#the-scale) in evaluation.
    Unset: the first of the arms that are compared."""
    channels: Annotated[list[Literal["quality", "deviation"]], SCORE, Before([])] = []
    """Channels to measure without a weight. One that `comparison` names is added by itself if any arm has it."""
    metrics: Annotated[dict[CodeName, dict[str, JsonValue]], SCORE | BY_CONTENT] = {}
    """Functions of your own, as `file.py:function`, that score the stored samples. Each is called like a reward, and
    its metric takes its name. `{kind: file.py:function, option: value}` gives one options."""
    suites: Annotated[dict[str, SuiteConfig], REPORT] = {}
    """Further tasks to evaluate on, by name."""
    kl: Annotated[bool, REPORT] = False
    """Measure `kl`, each result's KL divergence from its start, on the test prompts."""

    @field_validator("task", mode="before", json_schema_input_type=dict[str, Any] | None)
    @classmethod
    def _completed_by_the_study(cls, given: Any) -> Any:
        """Only tells editors that a study gives some of a task's settings. `study/yardsticks.py` adds the others."""
        return given

    @field_validator("metrics", mode="before", json_schema_input_type=str | list[str | dict[str, Any]] | dict[str, Any])
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        return by_name(given, {})

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        if len({channel_of(name).casefold() for name in self.metrics}) < len(self.metrics):
            raise invalid("metrics", "two functions have the same name, and each needs a metric of its own")
        if any("weight" in options for options in self.metrics.values()):
            raise invalid("metrics", "a metric has no weight, and no option may take that name")
        for name in self.suites:
            if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,59}", name) or name == "accuracy":
                raise invalid("suites", f"a suite's name is up to 60 letters, digits and _ . -, and not {name!r:.70}")
        return self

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
