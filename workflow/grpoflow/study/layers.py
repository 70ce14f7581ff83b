"""An arm's settings as layers: the study's method, the study, the arm's method, the arm, and its swept values."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpoflow.config.settings import Arm, StudyFile
from grpoflow.config.training import FUNCTIONS, FunctionConfig
from grpoflow.errors import UserError, suggest
from grpoflow.study.document import Document, KeyPath, missing_file, read_document
from grpoflow.study.idle import with_another_trainer
from grpoflow.study.sweeps import overlay

METHODS = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("config/methods/*.yaml"))}

# Two ways to make several updates from a batch. Where a method is involved, the upper layer's way replaces the other.
_ALTERNATIVES = {"minibatches": "iterations", "iterations": "minibatches"}


@dataclass(frozen=True)
class Layer:
    """Some settings, and where in which file they stand."""

    data: Mapping[str, Any]
    document: Document
    place: KeyPath = ()
    #: The method that they come from, as the study names it.
    method: str | None = None

    def has(self, key: KeyPath) -> bool:
        """Whether this layer sets `key`."""
        return bool(_without(self.data, key) != self.data)

    def without(self, key: KeyPath) -> "Layer":
        """This layer with `key` unset."""
        return Layer(_without(self.data, key), self.document, self.place, self.method)


def method_layer(name: Any, document: Document, place: KeyPath) -> Layer:
    """The settings of the method that is named at `place`: a shipped one, or the user's file."""
    name = str(name)
    if name in METHODS:
        source = _shipped(name)
    elif not name.endswith((".yaml", ".yml")):
        raise document.error(place, f"{name!r:.60} is not known; {suggest(name, METHODS)} (your own is a .yaml file)")
    elif not Path(name).is_file():
        raise document.error(place, f"{name}: {missing_file(Path(name))}")
    else:
        source = read_document(Path(name))
    if "method" in source.data:
        raise source.error(("method",), "a method cannot name another; copy that method's settings into this file")
    if shared := sorted(source.data.keys() & (StudyFile.model_fields.keys() - Arm.model_fields.keys())):
        raise source.error((shared[0],), "is shared by all arms, so a method cannot set it")
    return Layer(source.data, source, method=name)


@functools.cache
def _shipped(name: str) -> Document:
    return read_document(METHODS[name])


def merge(layers: Sequence[Layer]) -> dict[str, Any]:
    """The settings that the layers come to, each winning over those before it."""
    merged: dict[str, Any] = {}
    for index, layer in enumerate(layers):
        above = layers[index + 1 :]
        for upper in above if layer.method else (upper for upper in above if upper.method):
            for name in _replaced_by(upper):
                layer = layer.without(("train", name))
        merged = overlay(merged, layer.data)
    return merged


def origin(layers: Sequence[Layer], key: KeyPath) -> Layer | None:
    """The layer that an arm's value of `key` comes from."""
    return next((layer for layer in reversed(layers) if layer.has(key)), None)


def layered_error(layers: Sequence[Layer], family: str, key: KeyPath, reason: str) -> UserError:
    """An error about one of an arm's settings, placed where the user can change it."""
    study = layers[-1].document
    found = next(filter(None, (origin(layers, key[:length]) for length in range(len(key), 0, -1))), layers[-1])
    if found.method in METHODS:
        named = origin(layers, ("method",)) or layers[-1]
        return study.error((*named.place, "method"), f"{found.method} sets {'.'.join(key)}: {reason}")
    return found.document.error((*found.place, *key), reason if found.place else f"{reason} (in arm {family})")


def differences(arm: Arm, baseline: Arm) -> dict[str, tuple[Any, Any]]:
    """Each setting in which two arms differ, by dotted name, with the baseline's value and then the arm's."""
    theirs, ours = map(_in_effect, (baseline, arm))
    unknown = tuple(f"{key}." for each in (arm, baseline) for key, _ in with_another_trainer(each))
    theirs, ours = (
        {k: value for k, value in each.items() if not f"{k}.".startswith(unknown)} for each in (theirs, ours)
    )
    return {key: (theirs.get(key), ours.get(key)) for key in theirs | ours if theirs.get(key) != ours.get(key)}


def _in_effect(arm: Arm) -> dict[str, Any]:
    """An arm's settings, with the estimator, the averaging and the weights that the unset ones come to."""
    settings = arm.model_dump(mode="json", exclude={"method"})
    settings["reward"] |= {name: weight for name, weight in arm.reward_weights.items() if name in settings["reward"]}
    for key in FUNCTIONS:
        if isinstance(block := getattr(arm.train, key), FunctionConfig):
            settings["train"] |= {key: block.kind, **{f"{key}.{name}": each for name, each in block.options.items()}}
    settings["train"] |= {"advantage": arm.train.estimator, "average_over": arm.train.averaging}
    return flattened(settings)


def flattened(block: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted names."""
    found: dict[str, Any] = {}
    for key, value in block.items():
        found |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


def _replaced_by(upper: Layer) -> set[str]:
    """The settings under `train` that a lower layer loses to `upper`."""
    names = {"average_over"} if upper.method and upper.has(("train", "loss_type")) else set()
    return names | {other for own, other in _ALTERNATIVES.items() if upper.has(("train", own))}


def _without(data: Any, key: KeyPath) -> Any:
    if not isinstance(data, Mapping) or key[0] not in data:
        return data
    if len(key) == 1:
        return {name: value for name, value in data.items() if name != key[0]}
    return {**data, key[0]: _without(data[key[0]], key[1:])}
