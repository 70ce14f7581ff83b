"""Gives the arms that are compared one measure, by filling in each arm's `eval`.

An arm that was scored by its own reward, or sampled with its own settings, could win without having learned anything.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from grpoflow.config.block import Block
from grpoflow.config.comparison import ComparisonConfig
from grpoflow.config.evaluation import EMBEDDER, SECOND_EMBEDDER
from grpoflow.config.settings import Arm
from grpoflow.config.tasks import AnyTaskConfig, PromptopsTaskConfig
from grpoflow.config.user_rewards import channel_of, weighted_rewards
from grpoflow.errors import suggest
from grpoflow.study.conflicts import conflicts_in_evaluation
from grpoflow.study.document import Document
from grpoflow.study.messages import describe_error
from grpoflow.study.setups import SAMPLING, Setup, without_demonstration
from grpoflow.study.sweeps import overlay

T = TypeVar("T")
B = TypeVar("B", bound=Block)

_TASK: TypeAdapter[AnyTaskConfig] = TypeAdapter(AnyTaskConfig)
#: What the policy is shown. An arm that trains no step can only mean these for its evaluation.
_SHOWN = {"system", "template", "thinking", "env", "env_args", "tools"}


@dataclass(frozen=True)
class Entrant:
    """An arm before it has its measure."""

    settings: Arm
    #: Its name in the study file, which a swept arm shares with the others of its sweep.
    family: str
    #: Its `eval.task` as written, which may be only some of a task's settings.
    eval_task: Mapping[str, Any]


def split_eval_task(data: Mapping[str, Any]) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """An arm's settings without `eval.task`, which cannot be validated until it is completed, and that."""
    given = data.get("eval")
    if not (isinstance(given, dict) and isinstance(given.get("task"), dict)):
        return dict(data), {}
    return {**data, "eval": {key: value for key, value in given.items() if key != "task"}}, given["task"]


def measured_alike(
    entrants: Mapping[str, Entrant],
    pairs: Iterable[Sequence[str]],
    study: Arm,
    comparison: ComparisonConfig,
    document: Document,
) -> dict[str, Arm]:
    """The arms, each with its measure. `pairs` names the sides of each contrast, and `study` is the top level."""
    found = {}
    for names in _compared_together(entrants, pairs):
        arms = [entrants[name].settings for name in names]
        task = _with_deciding_rewards(_common_task(arms, study), arms, comparison)
        tasks = [_own_task(entrants[name], task, document) for name in names]
        channels = _deciding_channels(arms, task, comparison)
        arms = [
            arm.changed({"eval.task": own, "eval.channels": sorted({*arm.eval.channels, *channels})})
            for arm, own in zip(arms, tasks, strict=True)
        ]
        common = _common_settings(arms, study) | {"anchor": names[0]}
        sets_length = any("max_tokens" in each.model_fields_set for arm in arms for each in (arm.train, arm.eval))
        for name, arm in zip(names, arms, strict=True):
            unset = {f"eval.{key}": value for key, value in common.items() if getattr(arm.eval, key) is None}
            found[name] = _with_suite_lengths(arm.changed(unset), sets_length)
            if (anchor := found[name].eval.anchor or "") not in entrants:
                reason = f"no arm {anchor!r}; {suggest(anchor, entrants)}"
                raise document.arm_error(entrants[name].family, ("eval", "anchor"), reason)
            if conflict := next(conflicts_in_evaluation(found[name]), None):
                raise document.arm_error(entrants[name].family, tuple(conflict.key.split(".")), conflict.reason)
    return {name: found[name] for name in entrants}


def _compared_together(entrants: Mapping[str, Entrant], pairs: Iterable[Sequence[str]]) -> list[list[str]]:
    """The arms that contrasts or a sweep connect, in the study's order."""
    family_of = {name: each.family for name, each in entrants.items()}
    group_of = {family: family for family in family_of.values()}
    for pair in pairs:
        one, other = (group_of[family_of.get(side, side)] for side in pair)
        group_of = {family: other if group == one else group for family, group in group_of.items()}
    groups: dict[str, list[str]] = {}
    for name, family in family_of.items():
        groups.setdefault(group_of[family], []).append(name)
    return list(groups.values())


def _agreed(values: Sequence[T], of_study: T) -> T:
    """The value that all the arms have, and where they differ the study's."""
    return values[0] if values and all(value == values[0] for value in values) else of_study


def _agreed_block(blocks: Sequence[B], of_study: B) -> B:
    """`_agreed` for each setting. If the study's block is of another kind than all the arms', the first stands in."""
    if len(set(map(type, blocks))) != 1:
        return of_study
    base = of_study if type(of_study) is type(blocks[0]) else blocks[0]
    return base.model_copy(update={key: _agreed([getattr(each, key) for each in blocks], own) for key, own in base})


def _common_task(arms: Sequence[Arm], study: Arm) -> AnyTaskConfig:
    tasks = [without_demonstration(arm.task) for arm in arms]
    task = _agreed_block(tasks, without_demonstration(study.task))
    if task.kind == study.task.kind and any(each.data != tasks[0].data for each in tasks):
        task = without_demonstration(study.task)  # what the arms agree on was meant for their own files
    if isinstance(task, PromptopsTaskConfig) and not task.frozen.model and len({arm.model for arm in arms}) > 1:
        return task.model_copy(update={"frozen": task.frozen.model_copy(update={"model": study.model})})
    return task


def _with_deciding_rewards(task: AnyTaskConfig, arms: Sequence[Arm], comparison: ComparisonConfig) -> AnyTaskConfig:
    """A reward that only some arms train on is measured in all if the comparison names it."""
    measured = {*task.channels, *(channel_of(target) for arm in arms for target in arm.eval.metrics)}
    wanted = {comparison.metric, comparison.quality_metric} - measured
    found = {channel_of(name): (name, arm.task.options_of(name)) for arm in reversed(arms) for name in arm.task.reward}
    added = weighted_rewards({name: own | {"weight": 0.0} for key, (name, own) in found.items() if key in wanted})
    return task.model_copy(update={"reward": task.reward | added})


def _deciding_channels(arms: Sequence[Arm], task: AnyTaskConfig, comparison: ComparisonConfig) -> set[str]:
    """The judge's or the embedder's channel, if the comparison names it and some arm measures it."""
    named = {comparison.metric, comparison.quality_metric}
    named |= {"deviation"} if named & {"vendi", "distinct_1", "distinct_2"} else set()
    measured = {name for arm in arms for name in Setup.of(arm).added_channels}
    return ({"quality", "deviation"} & named & measured) - task.CHANNELS.keys()


def _own_task(entrant: Entrant, common: AnyTaskConfig, document: Document) -> AnyTaskConfig:
    """The common task, with what an arm asks to be evaluated with."""
    arm = entrant.settings
    if not (arm.train.steps or arm.train.epochs) and arm.task.kind == common.kind:
        common = common.model_copy(update={key: value for key, value in arm.task if key in _SHOWN})
    if not entrant.eval_task:
        return common
    given = {"task": common.model_dump(exclude_defaults=True) | {"kind": common.kind}}
    try:
        return _TASK.validate_python(overlay(given, {"task": entrant.eval_task})["task"])
    except ValidationError as errors:
        key, reason = describe_error(errors.errors()[0] | {"loc": ("task", *errors.errors()[0]["loc"])})
        raise document.arm_error(entrant.family, ("eval", *key), reason) from None


def _common_settings(arms: Sequence[Arm], study: Arm) -> dict[str, Any]:
    """The values of `eval` for sampling, the judge and the embedder."""
    found = {key: _agreed([getattr(arm.train, key) for arm in arms], getattr(study.train, key)) for key in SAMPLING}
    if "max_tokens" not in study.train.model_fields_set:  # a mere default should cut no arm short
        unset = (arm for arm in arms if "max_tokens" not in arm.train.model_fields_set)
        defaults = (Setup.measuring(arm).task.default_tokens for arm in unset)
        found["max_tokens"] = max([*(arm.train.max_tokens for arm in arms), *defaults])
    setups = list(map(Setup.of, arms))
    found["judge"] = _agreed_block([each.judge for each in setups if each.uses_judge], study.judge)
    embedders = [each.embedder for each in setups if each.uses_embedder]
    embedder = _agreed(embedders, study.embedder)
    is_free = embedder == EMBEDDER and SECOND_EMBEDDER not in embedders  # no arm was trained to please the second
    found["embedder"] = SECOND_EMBEDDER if is_free else embedder
    return found


def _with_suite_lengths(arm: Arm, study_sets_length: bool) -> Arm:
    """The default length of one kind of task, such as a story's, would cut the answers of another."""
    if study_sets_length:
        return arm
    lengths = {
        name: max(suite.task.default_tokens, arm.eval.max_tokens or 0) for name, suite in arm.eval.suites.items()
    }
    suites = {
        name: suite.model_copy(update={"max_tokens": suite.max_tokens or lengths[name]})
        for name, suite in arm.eval.suites.items()
    }
    return arm.changed({"eval.suites": suites})
