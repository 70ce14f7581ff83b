"""What differs between the arms, what the runs ran on, and how to repeat them."""

import json
from typing import Any

from grpoflow.report.context import Report, Table
from grpoflow.report.wording import count, setting
from grpoflow.study.layers import flattened

_ABSENT = "(does not apply)"


def content(report: Report) -> dict[str, Any]:
    """Each value that differs, with the arms or runs that have it."""
    settings = {arm: flattened(values) for arm, values in report.config["arms"].items()}
    rows = [{"arm": arm, "setting": key, "value": value} for arm in settings for key, value in settings[arm].items()]
    report.exports.add("settings", rows)
    differences = [
        [key if index == 0 else "", value, ", ".join(arms)]
        for key, groups in _grouped(settings).items()
        if len(groups) > 1
        for index, (value, arms) in enumerate(groups.items())
    ]
    machines = {
        f"{run['arm']} seed {run['seed']}": {
            "training engine": run["engine"],
            "evaluation engine": run["eval_engine"],
            **flattened(json.loads(run["versions"])),
            **flattened({"hardware": json.loads(run["hardware"] or "{}")}),
        }
        for run in report.runs
        if run["versions"]
    }
    used = [
        [
            key if index == 0 else "",
            value,
            ", ".join(runs) if 2 * len(runs) <= len(machines) else count(len(runs), "run"),
        ]
        for key, groups in _grouped(machines).items()
        for index, (value, runs) in enumerate(groups.items())
    ]
    report.exports.add(
        "versions", [{"run": run, "name": k, "value": v} for run in machines for k, v in machines[run].items()]
    )
    return {
        "arms": len(settings),
        "differences": Table(["Setting", "Value", "Arms"], differences, left=3),
        "machines": Table(["What", "Value", "Runs"], used, left=3),
        "command": report.config["command"],
    }


def _grouped(owners: dict[str, dict[str, Any]]) -> dict[str, dict[str, list[str]]]:
    """For each name, its values and who has each."""
    groups: dict[str, dict[str, list[str]]] = {key: {} for values in owners.values() for key in values}
    for key, group in groups.items():
        for owner, values in owners.items():
            group.setdefault(setting(values.get(key, _ABSENT)), []).append(owner)
    return groups
