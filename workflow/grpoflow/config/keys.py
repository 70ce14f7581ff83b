"""Stage keys: a hash of everything that affects a stage's result, and of nothing else.

Settings at their defaults are left out, so a release that adds a setting keeps every stored key. A
release that changes what a stage computes raises that stage's version instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from grpoflow.config.engines import EngineConfig
from grpoflow.config.hashing import digest
from grpoflow.config.judges import ApiJudgeConfig
from grpoflow.config.rubric import SYSTEM
from grpoflow.config.settings import Arm
from grpoflow.config.study import Study

VERSIONS = {"prepare": 1, "train": 1, "sample": 1, "score": 1, "database": 1, "report": 1}

_ROW_SETTINGS = {"columns", "max_rows", "validation_share", "test_share", "max_prompt_tokens"}
_PROMPT_SETTINGS = {"system", "template", "thinking"}
_ENGINE_SETTINGS, _SYNC_SETTINGS = {"kind", "batch_size", "args"}, {"sync", "sync_every"}
_VERDICT_SETTINGS = {"model", "structured", "temperature", "max_tokens", "max_tokens_field", "extra"}


def stage_key(stage: str, *parts: object) -> str:
    """The key of `stage` for these inputs."""
    return digest(stage, VERSIONS[stage], *parts)


def prepare_key(study: Study, arm: Arm) -> str:
    """The key of an arm's splits. The model is in it because its tokenizer says which prompts fit."""
    files = [study.data_digests.get(path or "") for path in (arm.task.data, arm.task.test_data)]
    settings = _changed(arm.task, include=_ROW_SETTINGS | _PROMPT_SETTINGS)
    return stage_key("prepare", files, settings, study.model_listings[arm.model], arm.train.max_tokens)


@dataclass(frozen=True)
class Keys:
    """The keys of one arm's later stages, given what stands for its rows and for each model."""

    study: Study
    arm: Arm
    rows: str
    model_id: Callable[[str], str]

    def checkpoints(self, seed: int) -> str:
        """The key of a run's checkpoints. It leaves out `steps`, so that a run can be extended."""
        arm = self.arm
        blocks = [_changed(block) for block in (arm.adapter, arm.reward, arm.guardrail)]
        train = _changed(arm.train, exclude={"steps"})
        return stage_key("train", seed, self._policy(arm.engine, _SYNC_SETTINGS), self._scoring(arm), blocks, train)

    def run(self, seed: int) -> str:
        """The key of a whole run."""
        return digest(self.checkpoints(seed), self.arm.train.steps)

    def samples(self, checkpoint: object) -> str:
        """The key of the evaluation samples of `checkpoint`, which is None for the untrained model."""
        arm = self.arm
        sizes = (arm.eval.prompts, arm.eval.samples, arm.eval_temperature, arm.train.max_tokens)
        return stage_key("sample", checkpoint, self._policy(arm.eval_engine, set()), sizes)

    def scores(self, samples: str, opinion: Arm) -> str:
        """The key of one opinion of some samples."""
        measures = (opinion.eval.stories_per_set, opinion.reward.coverage_lambda)
        return stage_key("score", samples, self._scoring(opinion), measures)

    def _policy(self, engine: EngineConfig, more: set[str]) -> list[object]:
        prompt = _changed(self.arm.task, include=_PROMPT_SETTINGS)
        return [self.model_id(self.arm.model), self.rows, prompt, _changed(engine, _ENGINE_SETTINGS | more)]

    def _scoring(self, arm: Arm) -> list[object]:
        if isinstance(arm.judge, ApiJudgeConfig):
            settings = _changed(arm.judge, include=_VERDICT_SETTINGS)
            judge: object = [arm.judge.source, settings, SYSTEM, self.study.rubric_of(arm.judge)]
        else:
            judge = _changed(self.study.weights_of(arm.judge), exclude={"credit", "embedder", "language_model"})
        gates = _changed(arm.task, exclude={"data", "test_data"} | _ROW_SETTINGS)
        return [gates, judge, [self.model_id(name) for name in self.study.scoring_models(arm)]]


def _changed(block: BaseModel, include: set[str] | None = None, exclude: set[str] | None = None) -> dict[str, Any]:
    return block.model_dump(mode="json", exclude_defaults=True, include=include, exclude=exclude)
