"""What differs between the arms, what the runs ran on, and how to repeat them."""

import json
from collections.abc import Callable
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
    versions = [{"run": run, "name": k, "value": v} for run in machines for k, v in machines[run].items()]
    report.exports.add("versions", versions)

    def named(runs: list[str]) -> str:
        return ", ".join(runs) if 2 * len(runs) <= len(machines) else count(len(runs), "run")

    return {
        "arms": len(settings),
        "differences": Table(["Setting", "Value", "Arms"], _by_value(settings, 2, ", ".join), left=3),
        "machines": Table(["What", "Value", "Runs"], _by_value(machines, 1, named), left=3),
        "command": report.config["command"],
    }


def _by_value(owners: dict[str, dict[str, Any]], least: int, named: Callable[[list[str]], str]) -> list[list[str]]:
    """For each name that has `least` values or more, a row for each value and who has it."""
    rows = []
    for key in dict.fromkeys(key for values in owners.values() for key in values):
        group: dict[str, list[str]] = {}
        for owner, values in owners.items():
            group.setdefault(setting(values.get(key, _ABSENT)), []).append(owner)
        if len(group) >= least:
            rows += [["" if index else key, value, named(who)] for index, (value, who) in enumerate(group.items())]
    return rows
