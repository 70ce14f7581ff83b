"""Says where an arm is not measured as another is, or as it was trained."""

import json
from collections.abc import Mapping
from typing import Any

from grpoflow.study.layers import flattened

#: Each arm's settings, as the database holds them.
Arms = Mapping[str, Mapping[str, Any]]

#: These decide when and where an arm is evaluated, and not what its result on a test prompt is.
_NO_MEASURE = ("every", "prompts", "select", "engine", "channels", "metrics", "suites", "kl")
_SHOWN = ("kind", "system", "template", "thinking", "env", "env_args", "tools")
_MOST_NAMED = 4


def measure_of(arm: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `eval` that decide an arm's values, by dotted name."""
    return flattened({key: value for key, value in arm["eval"].items() if key not in _NO_MEASURE})


def is_external(arm: Mapping[str, Any]) -> bool:
    """Whether another trainer has made the arm's results."""
    return bool(arm.get("checkpoints") or arm.get("command"))


def remarks_on_measure(arms: Arms, arm: str, baseline: str) -> list[str]:
    """The sentences that a contrast's verdict needs."""
    ours, theirs = (
        measure_of(arms[name]) | _in_both(arms[name], arms[other]) for name, other in ((arm, baseline), (baseline, arm))
    )
    if ours.get("task.kind") != theirs.get("task.kind"):
        ours, theirs = ({"task.kind": each.get("task.kind")} for each in (ours, theirs))
    unlike = [
        f"eval.{key} is {_short(ours.get(key))} against {_short(theirs.get(key))}"
        for key in ours | theirs
        if ours.get(key) != theirs.get(key)
    ]
    more = f", and {len(unlike) - _MOST_NAMED} more" if len(unlike) > _MOST_NAMED else ""
    cause = f"{', '.join(unlike[:_MOST_NAMED])}{more}"
    found = (
        [f"The arms are not measured alike ({cause}), so the difference need not come from training."] if unlike else []
    )
    for name in dict.fromkeys((arm, baseline)):
        if arms[name].get("checkpoints"):
            found.append(f"{name} was trained elsewhere, so whether it has seen the test prompts is not known.")
        trained, measured = arms[name]["task"], arms[name]["eval"].get("task") or arms[name]["task"]
        if other := [f"task.{key}" for key in _SHOWN if trained.get(key) != measured.get(key)]:
            named = "task.kind" if "task.kind" in other else " and ".join(other)
            found.append(f"{name} is measured with another {named} than it trained with.")
    return found


def _in_both(arm: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """An arm's suites and metrics that the other also has. The rest are in no contrast."""
    suites = {
        name: suite for name, suite in arm["eval"].get("suites", {}).items() if name in other["eval"].get("suites", {})
    }
    theirs = {target.rpartition(":")[2] for target in other["eval"].get("metrics", ())}
    metrics = sorted(target for target in arm["eval"].get("metrics", ()) if target.rpartition(":")[2] in theirs)
    return flattened({"suites": suites, "metrics": metrics})


def _short(value: object) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else f"{text[:39]}\N{HORIZONTAL ELLIPSIS}"
