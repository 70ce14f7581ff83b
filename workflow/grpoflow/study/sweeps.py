"""Overlays, and the arms that a sweep expands into."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, JsonValue

from grpoflow.config.training import FUNCTIONS
from grpoflow.config.user_rewards import by_name, is_function
from grpoflow.study.document import Document, KeyPath
from grpoflow.system.hashing import digest

MAX_ARMS = 500
_MAX_LABEL = 24
_DEFAULT_KINDS = {"task": "story", "adapter": "lora", "engine": "auto", "judge": "embedded"}
_LENGTHS = {"steps", "epochs"}


class Swept(BaseModel):
    """The arm that a swept arm came from, and the values that it was given."""

    family: str
    values: dict[str, JsonValue]


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `changes` into `base`, key by key. A block whose `kind` changes is replaced whole."""
    merged = dict(base)
    for key, new in changes.items():
        old, new = _as_blocks(key, base.get(key), new)
        if isinstance(old, dict) and isinstance(new, dict):
            if key == "train" and _LENGTHS & new.keys():  # each stands in place of the other
                old = {name: value for name, value in old.items() if name not in _LENGTHS}
            kind = old.get("kind", _DEFAULT_KINDS.get(key))
            if new.get("kind", kind) == kind:
                new = overlay(old, new)
        merged[key] = new
    return merged


def _as_blocks(key: str, old: Any, new: Any) -> tuple[Any, Any]:
    """A function that is given by its name alone, or with only its weight, can still get options from above."""
    if key in FUNCTIONS and isinstance(old, str) and isinstance(new, dict):
        return {"kind": old}, new
    if key == "reward" and isinstance(old, str | list) and isinstance(new, dict) and "kind" not in new:
        if isinstance(old, str) and not any(mark in str(name) for name in new for mark in ":/"):
            return {"kind": old}, new
        return (by_name(old, 1.0) if all(isinstance(each, dict) for each in new.values()) else old), new
    if is_function(str(key)) and isinstance(old, dict) != isinstance(new, dict) and old is not None:
        return (old, {"weight": new}) if isinstance(old, dict) else ({"weight": old}, new)
    return old, new


def count_arms(family: str, sweeps: Mapping[KeyPath, Any], document: Document) -> int:
    """How many arms `expand` would give."""
    return math.prod(map(len, _all_axes(family, sweeps, document).values()))


def expand(
    family: str, sweeps: Mapping[KeyPath, Any], document: Document
) -> Iterator[tuple[str, list[dict[str, Any]], Swept | None]]:
    """Each arm's name, overlays and origin. `sweeps` are the blocks that apply, by their place in the file."""
    axes = _all_axes(family, sweeps, document)
    leaves = [path[-1] for path in axes]
    for values in itertools.product(*axes.values()):
        name, changed = family, []
        for path, value in zip(axes, values, strict=True):
            setting = path[-1] if leaves.count(path[-1]) == 1 else ".".join(path)
            name += f"-{_label(setting.rpartition(':')[2])}-{_label(value)}"
            for key in reversed(path):
                value = {key: value}
            changed.append(value)
        given = {".".join(path): value for path, value in zip(axes, values, strict=True)}
        yield name, changed, Swept(family=family, values=given) if axes else None


def _all_axes(family: str, sweeps: Mapping[KeyPath, Any], document: Document) -> dict[KeyPath, list[Any]]:
    axes = {path: values for place, block in sweeps.items() for path, values in _axes(block, place, (), document)}
    if math.prod(map(len, axes.values())) > MAX_ARMS:
        raise document.error(("arms", family, "sweep"), f"a sweep may make at most {MAX_ARMS} arms")
    return dict(sorted(axes.items()))


def _axes(block: Any, place: KeyPath, path: KeyPath, document: Document) -> Iterator[tuple[KeyPath, list[Any]]]:
    if isinstance(block, dict):
        for key, inner in block.items():
            parts = (str(key),) if path else tuple(str(key).split("."))
            yield from _axes(inner, (*place, str(key)), (*path, *parts), document)
    elif not (path and isinstance(block, list) and block):
        raise document.error(place, "a sweep gives each setting a list of values, as in {adapter.rank: [1, 16]}")
    elif len(set(map(_label, block))) < len(block):
        raise document.error(place, "lists a value twice")
    else:
        yield path, block


def _label(value: Any) -> str:
    """A value as part of a name. It depends on that value alone, so adding another renames nothing."""
    if isinstance(value, list):
        text = "+".join(map(str, value))
    else:
        text = f"{value:.12g}" if isinstance(value, float) else str(value)
    plain = re.sub(r"[^A-Za-z0-9_.+-]+", "_", text).strip("_.")
    return plain if plain == text and len(text) <= _MAX_LABEL else f"{plain[-_MAX_LABEL + 5 :]}_{digest(text)[:4]}"
