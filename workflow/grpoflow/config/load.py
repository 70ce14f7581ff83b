"""From a study file to a `Study`, or to one message that says what is wrong with it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from grpoflow.config.document import Document, KeyPath, read_document
from grpoflow.config.inputs import Inputs
from grpoflow.config.judges import ApiJudgeConfig
from grpoflow.config.passthrough import check_passthrough
from grpoflow.config.settings import Arm, Contrast, StudyFile
from grpoflow.config.starts import check_starts
from grpoflow.config.study import Study
from grpoflow.config.sweeps import Swept, expand, overlay
from grpoflow.errors import suggest

ARM_NAME = r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,149}"
_RESERVED_NAMES = {"data", "logs", "store", "study.duckdb", "report", "report.html"}
_STUDY_KEYS = StudyFile.model_fields.keys() - Arm.model_fields.keys()
_WITH_KINDS = ("task", "adapter", "judge")

ArmT = TypeVar("ArmT", bound=Arm)


def load_study(path: Path, overrides: Mapping[str, Any] | None = None) -> Study:
    """Read and check a study. Paths in it are relative to the working directory."""
    document = read_document(path)
    data = overlay(document.data, overrides or {})
    top = _validate(StudyFile, data, document, ())
    if len(set(top.seeds)) < len(top.seeds):
        raise document.error(("seeds",), "lists a seed twice")
    arms, sweeps = _arms(top, {key: value for key, value in data.items() if key not in _STUDY_KEYS}, document)

    families = {name: sweeps[name].family if name in sweeps else name for name in arms}
    inputs = Inputs(document)
    for name, arm in arms.items():
        check_passthrough(arm, families[name], document)
        inputs.add(families[name], arm)
    first, *others = top.arms
    contrasts = top.contrasts or [Contrast(arm=name, baseline=first) for name in others]
    _check_contrasts(contrasts, arms, families, document)
    metric = top.comparison.metric or next(iter(arms.values())).task.METRIC
    for key, name in top.comparison.model_dump(include={"metric", "quality_metric"}, exclude_defaults=True).items():
        known = {known for arm in arms.values() for known in arm.metrics}
        if name.partition("/")[0] not in known:
            raise document.error(("comparison", key), f"no arm measures {name!r}; {suggest(name, known)}")
    return Study(
        source=path,
        results=Path(top.results),
        seeds=top.seeds,
        arms=arms,
        sweeps=sweeps,
        contrasts=contrasts,
        comparison=top.comparison.model_copy(update={"metric": metric}),
        budget_usd=_budget(arms, document),
        rubrics=inputs.rubrics,
        weights=inputs.weights,
        code=inputs.code,
        data_digests=inputs.data_digests | check_starts(arms, families, document),
        model_listings=inputs.model_listings,
        overrides=dict(overrides or {}),
    )


def _arms(top: StudyFile, shared: dict[str, Any], document: Document) -> tuple[dict[str, Arm], dict[str, Swept]]:
    arms, sweeps, taken = {}, {}, set(_RESERVED_NAMES)
    for family, given in top.arms.items():
        changes, place = dict(given or {}), ("arms", family)
        blocks: dict[KeyPath, Any] = {("sweep",): top.sweep, (*place, "sweep"): changes.pop("sweep", {})}
        if fixed := sorted(_STUDY_KEYS & changes.keys()):
            raise document.error((*place, fixed[0]), "is shared by all arms; set it at the top level")
        for name, settings, swept in expand(family, overlay(shared, changes), blocks, document):
            if not re.fullmatch(ARM_NAME, name):
                raise document.error(place, "an arm's name is up to 150 letters, digits and _ . + -")
            if name.casefold() in taken:
                raise document.error(place, f"this name is taken in the results folder: {name}")
            taken.add(name.casefold())
            arms[name] = _validate(Arm, settings, document, place)
            if swept:
                sweeps[name] = swept
    return arms, sweeps


def _validate(block: type[ArmT], data: dict[str, Any], document: Document, parent: KeyPath) -> ArmT:
    try:
        return block.model_validate(data)
    except ValidationError as errors:
        key, reason = _describe(errors.errors()[0])
        raise document.error((*parent, *key), reason) from None


def _describe(error: ErrorDetails) -> tuple[KeyPath, str]:
    parts = [str(part) for part in error["loc"] if part != "[key]"]
    # After a block that has kinds, pydantic names the one that it tried, which is no key of the file.
    key = tuple(part for before, part in zip(["", *parts], parts, strict=False) if before not in _WITH_KINDS)
    context, found = error.get("ctx", {}), error["input"]
    match error["type"]:
        case "setting":
            return (*key, *filter(None, context["key"].split("."))), context["reason"]
        case "missing":
            return key, "is required"
        case "literal_error":
            return key, _not_a_choice(found, context["expected"])
        case "union_tag_invalid":
            return (*key, "kind"), _not_a_choice(
                context["tag"], context["expected_tags"].replace("'reft'", "'loreft', 'direft'")
            )
        case "model_type" | "model_attributes_type" | "dict_type" | "union_tag_not_found":
            return key, "should be a block of settings, as in {key: value}"
        case "string_pattern_mismatch" if key[-1] == "api_key_env":
            return key, "should be the name of an environment variable, not the key itself"
    return key, f"{error['msg'].removeprefix('Input ')}; found {found!r:.60}"


def _not_a_choice(found: object, expected: str) -> str:
    choices = re.findall(r"'([^']*)'", expected)
    return f"{found!r:.60} is not known; {suggest(str(found), choices)}"


def _check_contrasts(
    contrasts: list[Contrast], arms: dict[str, Arm], families: dict[str, str], document: Document
) -> None:
    """Either side may be a sweep, which stands for its best arm."""
    known = {*arms, *families.values()}
    for index, contrast in enumerate(contrasts):
        sides = []
        for role, name in contrast.model_dump().items():
            if name not in known:
                raise document.error(("contrasts", str(index), role), f"no arm {name!r}; {suggest(name, known)}")
            sides += [arm for own, arm in arms.items() if name in (own, families[own])]
        if any(arm.reward.darling for arm in sides) and any(
            arm.train.steps and arm.train.scale_rewards != "none" for arm in sides
        ):
            reason = f"{contrast.arm} against {contrast.baseline}: Darling's advantages are centred and not divided"
            raise document.error(("contrasts", str(index)), f"{reason}, so both need train.scale_rewards: none")


def _budget(arms: dict[str, Arm], document: Document) -> float | None:
    """The study's one budget, after checking that every paid call can be counted against it."""
    judges = {
        (name, *key): judge
        for name, arm in arms.items()
        for key, judge in ((("judge",), arm.judge), (("eval", "judge"), arm.eval.judge))
        if isinstance(judge, ApiJudgeConfig) and arm.uses_judge
    }
    budget = next((judge.budget_usd for judge in judges.values() if judge.budget_usd is not None), None)
    prices: dict[tuple[str, str], object] = {}
    for (name, *key), judge in judges.items():
        if judge.budget_usd not in (None, budget):
            reason = f"a study has one budget, and another judge sets it to {budget}"
            raise document.arm_error(name, (*key, "budget_usd"), reason)
        if budget is not None and judge.prices is None:
            reason = "budget_usd needs price_in and price_out to count by, on every API judge"
            raise document.arm_error(name, (*key, "price_in"), reason)
        if judge.prices and prices.setdefault((judge.source, judge.model), judge.prices) != judge.prices:
            raise document.arm_error(name, (*key, "price_in"), f"{judge.model} has other prices elsewhere")
    return budget
