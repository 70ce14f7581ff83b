"""From a study file's `arms` to checked settings: sweeps expanded, methods applied and conflicts refused."""

import re
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from grpoflow.config.settings import Arm, StudyFile
from grpoflow.config.training import ALGORITHM
from grpoflow.study.conflicts import Severity, conflicts
from grpoflow.study.document import Document, KeyPath
from grpoflow.study.layers import Layer, layered_error, merge, method_layer, origin
from grpoflow.study.messages import describe_error
from grpoflow.study.sweeps import MAX_ARMS, Swept, count_arms, expand
from grpoflow.study.yardsticks import Entrant, split_eval_task

ARM_NAME = r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,149}"
MAX_STUDY_ARMS, MAX_RUNS = 10 * MAX_ARMS, 50_000
#: Each arm has its own copy of the study's settings, which is hashed into its keys and stored with its runs.
MAX_SETTINGS_CHARACTERS = 100_000_000
STUDY_KEYS = StudyFile.model_fields.keys() - Arm.model_fields.keys()
_RESERVED_NAMES = {"data", "logs", "store", "study.duckdb", "report", "report.html"}


@dataclass
class Arms:
    """A study's arms by name, the origin of the swept ones, and the warnings about their settings."""

    #: The top level as an arm that changes nothing.
    top: Entrant
    entrants: dict[str, Entrant] = field(default_factory=dict)
    sweeps: dict[str, Swept] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def read_arms(top: StudyFile, data: dict[str, Any], document: Document) -> Arms:
    """`top` is the study file's `data`, validated."""
    shared = Layer({key: value for key, value in data.items() if key not in STUDY_KEYS}, document)
    _check_size(top, shared)
    points: list[tuple[str, str, list[Layer]]] = []
    arms, taken = Arms(_validated(_with_method(shared, []), next(iter(top.arms)))), set(_RESERVED_NAMES)
    for family, given in top.arms.items():
        changes, place = {key: value for key, value in (given or {}).items() if key != "sweep"}, ("arms", family)
        if fixed := sorted(STUDY_KEYS & changes.keys()):
            raise document.error((*place, fixed[0]), "is shared by all arms; set it at the top level")
        for name, values, swept in expand(family, _sweeps_of(top, family), document):
            if not re.fullmatch(ARM_NAME, name):
                raise document.error(place, "an arm's name is up to 150 letters, digits and _ . + -")
            if name.casefold() in taken:
                raise document.error(place, f"this name is taken in the results folder: {name}")
            taken.add(name.casefold())
            points.append((family, name, [Layer(each, document, place) for each in (changes, *values)]))
            if swept:
                arms.sweeps[name] = swept
    for family, name, own in points:
        layers = _with_method(shared, own)
        if any(layer.method == "placebo" for layer in layers):
            layers[:1] = _algorithm_of_baseline(top, family, shared)
        arms.entrants[name] = _settle(layers, family, arms.warnings)
    arms.warnings = list(dict.fromkeys(arms.warnings))
    return arms


def _sweeps_of(top: StudyFile, family: str) -> dict[KeyPath, Any]:
    return {("sweep",): top.sweep, ("arms", family, "sweep"): (top.arms[family] or {}).get("sweep", {})}


def _check_size(top: StudyFile, shared: Layer) -> None:
    """Refuse a study that is too large before its sweeps are expanded, which could take all the memory there is."""
    arms, characters, inherited = 0, 0, len(repr((shared.data, top.sweep)))
    for family, given in top.arms.items():
        count = count_arms(family, _sweeps_of(top, family), shared.document)
        arms, characters = arms + count, characters + count * (inherited + len(repr(given)))
        for size, limit, what in (
            (arms, MAX_STUDY_ARMS, "arms, sweeps included"),
            (arms * len([*top.seed_list, *top.tuning.seeds]), MAX_RUNS, "runs, which are its arms times its seeds"),
            (characters, MAX_SETTINGS_CHARACTERS, "characters of settings, added up over its arms"),
        ):
            if size > limit:
                raise shared.document.error(("arms",), f"a study may have at most {limit:,} {what}")


def _with_method(shared: Layer, own: list[Layer]) -> list[Layer]:
    """A method goes just under the settings that stand beside it. An arm's method replaces the study's."""
    named = origin([shared, *own], ("method",))
    if not named or named.data["method"] is None:
        return [shared, *own]
    method = method_layer(named.data["method"], named.document, (*named.place, "method"))
    return [method, shared, *own] if named is shared else [shared, method, *own]


def _algorithm_of_baseline(top: StudyFile, family: str, shared: Layer) -> list[Layer]:
    """The layers under a placebo, which is its baseline with another reward: the study's, and that arm's algorithm."""
    baseline = next((pair.baseline for pair in top.contrasts if pair.arm == family), next(iter(top.arms)))
    given = top.arms.get(baseline) or {} if baseline != family else {}
    changes: dict[str, Any] = {key: given[key] for key in ("method", "trl") if key in given}
    if isinstance(train := given.get("train"), dict):
        changes["train"] = {name: value for name, value in train.items() if name in ALGORITHM}
    return _with_method(shared, [Layer(changes, shared.document, ("arms", baseline))])


def _validated(layers: list[Layer], family: str) -> Entrant:
    data, eval_task = split_eval_task(merge(layers))
    try:
        return Entrant(Arm.model_validate(data).with_defaults(), family, eval_task)
    except ValidationError as errors:
        raise layered_error(layers, family, *describe_error(errors.errors()[0])) from None


def _settle(layers: list[Layer], family: str, warnings: list[str]) -> Entrant:
    """Validate an arm. An idle setting that it merely inherits is taken out, and the arm validated again."""
    entrant, found = _validated(layers, family), []
    for conflict in conflicts(entrant.settings):
        key = tuple(conflict.key.split("."))
        source, error = origin(layers, key), layered_error(layers, family, key, conflict.reason)
        if conflict.severity is Severity.WARNING:
            found.append(str(error))
            continue
        if source and source.method and conflict.severity is Severity.IDLE:
            warnings.append(f"{error}; it is left out")
        elif not (source and source.place != ("arms", family) and conflict.severity is Severity.FOREIGN):
            raise error
        return _settle([layer.without(key) if layer is source else layer for layer in layers], family, warnings)
    warnings += found
    return entrant
