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
from grpoflow.config.settings import Arm, Contrast, StudyFile
from grpoflow.config.study import Study
from grpoflow.errors import suggest

ARM_NAME = r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,79}"
_RESERVED_NAMES = {"data", "logs", "store", "study.duckdb", "report.html"}
_DEFAULT_KINDS = {"task": "story", "adapter": "lora", "engine": "auto", "judge": "embedded"}
_STUDY_KEYS = StudyFile.model_fields.keys() - Arm.model_fields.keys()

ArmT = TypeVar("ArmT", bound=Arm)


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `changes` into `base`, key by key. A block whose `kind` changes is replaced whole."""
    merged = dict(base)
    for key, new in changes.items():
        old = base.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            kind = old.get("kind", _DEFAULT_KINDS.get(key))
            if new.get("kind", kind) == kind:
                new = overlay(old, new)
        merged[key] = new
    return merged


def load_study(path: Path, overrides: Mapping[str, Any] | None = None) -> Study:
    """Read and check a study. Paths in it are relative to the working directory."""
    document = read_document(path)
    data = overlay(document.data, overrides or {})
    top = _validate(StudyFile, data, document, ())
    _check_names(top, document)

    shared = {key: value for key, value in data.items() if key not in _STUDY_KEYS}
    arms, inputs = {}, Inputs(document)
    for name, changes in top.arms.items():
        if fixed := sorted(_STUDY_KEYS & (changes or {}).keys()):
            raise document.error(("arms", name, fixed[0]), "is shared by all arms; set it at the top level")
        arms[name] = _validate(Arm, overlay(shared, changes or {}), document, ("arms", name))
        inputs.add(name, arms[name])

    first, *others = arms
    return Study(
        source=path,
        results=Path(top.results),
        seeds=top.seeds,
        arms=arms,
        contrasts=top.contrasts or [Contrast(arm=name, baseline=first) for name in others],
        budget_usd=_budget(arms, document),
        rubrics=inputs.rubrics,
        weights=inputs.weights,
        data_digests=inputs.data_digests,
        model_listings=inputs.model_listings,
    )


def _validate(block: type[ArmT], data: dict[str, Any], document: Document, parent: KeyPath) -> ArmT:
    try:
        return block.model_validate(data)
    except ValidationError as errors:
        key, reason = _describe(errors.errors()[0])
        raise document.error((*parent, *key), reason) from None


def _describe(error: ErrorDetails) -> tuple[KeyPath, str]:
    parts = [str(part) for part in error["loc"] if part != "[key]"]
    # After `judge`, pydantic names the variant that it tried, which is no key of the file.
    key = tuple(part for before, part in zip(["", *parts], parts, strict=False) if before != "judge")
    context, found = error.get("ctx", {}), error["input"]
    match error["type"]:
        case "setting":
            return (*key, *context["key"].split(".")), context["reason"]
        case "missing":
            return key, "is required"
        case "literal_error":
            return key, _not_a_choice(found, context["expected"])
        case "union_tag_invalid":
            return (*key, "kind"), _not_a_choice(context["tag"], context["expected_tags"])
        case "model_type" | "model_attributes_type" | "dict_type":
            return key, "should be a block of settings, as in {key: value}"
        case "string_pattern_mismatch" if key[-1] == "api_key_env":
            return key, "should be the name of an environment variable, not the key itself"
    return key, f"{error['msg'].removeprefix('Input ')}; found {found!r:.60}"


def _not_a_choice(found: object, expected: str) -> str:
    choices = re.findall(r"'([^']*)'", expected)
    return f"{found!r:.60} is not known; {suggest(str(found), choices)}"


def _check_names(top: StudyFile, document: Document) -> None:
    taken = set(_RESERVED_NAMES)
    for name in top.arms:
        if not re.fullmatch(ARM_NAME, name):
            raise document.error(("arms", name), "an arm's name is up to 80 letters, digits and _ . + -")
        if name.casefold() in taken:
            raise document.error(("arms", name), "this name is taken in the results folder")
        taken.add(name.casefold())
    if len(set(top.seeds)) < len(top.seeds):
        raise document.error(("seeds",), "lists a seed twice")
    for index, contrast in enumerate(top.contrasts):
        for role, name in contrast.model_dump().items():
            if name not in top.arms:
                raise document.error(("contrasts", str(index), role), f"no arm {name!r}; {suggest(name, top.arms)}")


def _budget(arms: dict[str, Arm], document: Document) -> float | None:
    """The study's one budget, after checking that every paid call can be counted against it."""
    judges = {
        (name, *key): judge
        for name, arm in arms.items()
        for key, judge in ((("judge",), arm.judge), (("eval", "judge"), arm.eval.judge))
        if isinstance(judge, ApiJudgeConfig)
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
