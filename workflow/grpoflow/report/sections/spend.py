"""What the study cost in dollars, and each run in time and memory."""

from typing import Any

from grpoflow.report.context import Cell, Report, Table
from grpoflow.report.cost import dollars, spending
from grpoflow.report.wording import duration

_COUNTS = {
    "calls": "Calls",
    "failed_calls": "Failed",
    "cache_hits": "Cache hits",
    "input_tokens": "Tokens in",
    "output_tokens": "Tokens out",
}
_RUN_SIZES = ("Steps", "Tokens sampled", "Trainable parameters")
_RUN_COSTS = ("Median step", "Peak memory", "Training", "Evaluation")


def content(report: Report) -> dict[str, Any]:
    """The judges' ledger by arm and stage, and the table of runs."""
    cost = report.paths(spending(report.db))
    report.exports.add("cost", cost["by_arm_and_stage"])
    calls: list[list[Cell]] = [
        [
            (part["arm"] or "no arm", f"{part['stage']}, {part['model']}"),
            dollars(part["total_usd"]),
            *(f"{part[name]:,}" for name in _COUNTS),
        ]
        for part in cost["by_arm_and_stage"]
    ]
    runs = report.query(
        """SELECT runs.* EXCLUDE (versions, hardware), step_seconds, train_seconds, sampled_tokens, dropped_tokens
        FROM runs LEFT JOIN (
            SELECT arm, seed, sum(tokens) AS sampled_tokens, sum(tokens) FILTER (group_dropped) AS dropped_tokens
            FROM rollouts GROUP BY ALL
        ) USING (arm, seed) LEFT JOIN (
            SELECT arm, seed, median(seconds) AS step_seconds, sum(seconds) AS train_seconds FROM steps GROUP BY ALL
        ) USING (arm, seed) ORDER BY runs.rowid"""
    )
    report.exports.add("runs", runs)
    return {
        "cost": cost,
        "budget": report.config["budget_usd"],
        "calls": Table(["Arm, stage and judge", "Cost", *_COUNTS.values()], calls),
        "runs": Table(["Run", *_RUN_SIZES, *_RUN_COSTS], [_run(run) for run in runs]),
    }


def _run(run: dict[str, Any]) -> list[Cell]:
    def shown(name: str, form: str = "") -> str:
        return "" if run[name] is None else form.format(run[name]) if form else duration(run[name])

    chosen = "no result" if run["chosen_step"] is None else shown("chosen_step", "result: {:,}")
    return [
        (run["arm"], f"seed {run['seed']}, {run['status']}"),
        (shown("steps", "{:,}"), "" if run["chosen_step"] == run["steps"] else chosen),
        (shown("sampled_tokens", "{:,}"), shown("dropped_tokens", "{:,} thrown away")),
        shown("trainable_parameters", "{:,}"),
        shown("step_seconds"),
        shown("peak_memory_gb", "{:.2f} GB"),
        shown("train_seconds"),
        shown("eval_seconds"),
    ]
