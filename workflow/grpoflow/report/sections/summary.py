"""The verdicts, what the study took, and what a reader must know before trusting them."""

from typing import Any

from grpoflow.report.context import Report
from grpoflow.report.contrasts import BASE_MODEL
from grpoflow.report.cost import spending
from grpoflow.report.sections import ranking
from grpoflow.report.sql import Rows
from grpoflow.report.verdicts import cautions, grouped_flags, verdict
from grpoflow.report.wording import count, meaning, phrase
from grpoflow.study.layers import flattened

_USUAL = ("finished", "stopped")


def content(report: Report) -> dict[str, Any]:
    """A verdict for each declared contrast, and a warning for each run that did not go as planned."""
    config, said, arms = report.config, verdicts(report), ranking.ranked(report)
    report.exports.add("verdicts", [pair | text for pair, text in zip(config["contrasts"], said, strict=True)])
    [totals] = report.query(
        """SELECT (SELECT coalesce(sum(seconds), 0) FROM steps) AS train_seconds,
        (SELECT sum(eval_seconds) FROM runs) AS eval_seconds,
        (SELECT count(value) FROM test_metrics WHERE metric = ?) AS measured""",
        report.main,
    )
    flagged = report.query("FROM flagged_runs ORDER BY rowid")
    return totals | {
        "source": report.source,
        "subject": subject(report),
        "arms": len(report.arms),
        "seeds": len({run["seed"] for run in report.runs}.intersection(config["seeds"])),
        "test_prompts": test_prompts(report),
        "main": phrase(report.main),
        "meaning": meaning(report.main),
        "better": "more" if report.rule.sign(report.main) > 0 else "less",
        "verdicts": said,
        "ranking": ranking.table(report, arms),
        "best": ranking.best(report, arms),
        "flagged": flagged,
        "cost": spending(report.db),
        "troubles": [*troubles(report), *_flags(flagged), *_caveats(report), *_stalled(report)],
        "outdated": report.outdated,
        "weak_judge": any(
            config["judged"][name] and (arm["eval"].get("judge") or arm["judge"])["kind"] == "embedded"
            for name, arm in config["arms"].items()
        ),
    }


def subject(report: Report) -> str:
    """The study's models and tasks."""
    arms = report.config["arms"].values()
    models, kinds = (dict.fromkeys(flattened(arm)[key] for arm in arms) for key in ("model", "task.kind"))
    return f"{' and '.join(models)} on the {' and '.join(kinds)} task"


def test_prompts(report: Report) -> int:
    """How many prompts the main metric was measured on."""
    return len(report.query("SELECT DISTINCT prompt_id FROM test_prompt_metrics WHERE metric = ?", report.main))


def verdicts(report: Report) -> Rows:
    """The words of each declared contrast's verdict."""
    config, rows = report.config, report.query("FROM contrasts ORDER BY rowid")
    single = [
        arm
        for arm, weights in report.weights().items()
        if len(weights) > 1 and len(set(weights)) == 1 and weights[0] not in (None, BASE_MODEL)
    ]
    shares = report.query(
        """SELECT arm, avg(value) FILTER (step = 0) AS before, avg(value) FILTER (step = chosen_step) AS after
        FROM test_metrics JOIN runs USING (arm, seed) WHERE metric = 'gate_pass' AND chosen_step NOT NULL
        GROUP BY arm"""
    )
    gate_pass = {row["arm"]: (row["before"], row["after"]) for row in shares}
    flagged, found = report.query("FROM flagged_runs ORDER BY rowid"), []
    for index, declared in enumerate(config["contrasts"]):
        own = {row["metric"]: row for row in rows if row["contrast"] == index}
        caution = " ".join(cautions(own[report.main], flagged, gate_pass))
        found.append(verdict(own, declared, config, report.metrics, single) | {"caution": caution})
    return found


def _caveats(report: Report) -> list[dict[str, str | None]]:
    """A line for the seeds of each arm that were trained in a way that their key does not show."""
    groups: dict[tuple[str, str, str], list[int]] = {}
    for run in report.runs:
        if older := run.get("trained_under"):
            effect = "Its samples are scored by today's verifier, but a new run could learn something else."
            groups.setdefault((run["arm"], f"trained under an {older}", effect), []).append(run["seed"])
    return [
        {"what": f"{_runs(arm, seeds)}: {what}.", "effect": effect, "reason": None}
        for (arm, what, effect), seeds in groups.items()
    ]


def _stalled(report: Report) -> list[dict[str, str | None]]:
    """Seeds of an arm with the same kind of diagnosis share a line, which gives the first one's."""
    groups: dict[tuple[str, str], Rows] = {}
    for run in (run for run in report.runs if run["diagnosis"]):
        groups.setdefault((run["arm"], run["diagnosis"].partition(":")[0]), []).append(run)
    return [
        {
            "what": f"{_runs(arm, [run['seed'] for run in runs])}: did not learn.",
            "effect": "",
            "reason": runs[0]["diagnosis"],
        }
        for (arm, _), runs in groups.items()
    ]


def _flags(flagged: Rows) -> list[dict[str, str | None]]:
    """Seeds of an arm that have the same flag share a line."""
    return [
        {"what": f"{_runs(arm, seeds)}: {kind}.", "effect": f"In the comparisons, though {reason}.", "reason": None}
        for arm, kind, seeds, reason in grouped_flags(flagged)
    ]


def _runs(arm: str, seeds: list[int]) -> str:
    return f"{arm}, seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"


def troubles(report: Report) -> list[dict[str, str | None]]:
    """Seeds of an arm that met the same fate share a line."""
    groups: dict[tuple[str, str, str | None, int | None], list[int]] = {}
    for run in report.runs:
        status, step = run["status"], run["chosen_step"]
        if status != "finished" or step is None:
            fate = f"{status} after {count(run['steps'], 'step')}" if run["steps"] else status
            fate = f"still {fate}" if status == "running" else fate
            fate += ", but not evaluated to its end" if step is None and status in _USUAL else ""
            groups.setdefault((run["arm"], fate, run["reason"], step), []).append(run["seed"])
    return [
        {
            "what": f"{_runs(arm, seeds)}: {fate}.",
            "effect": "In no comparison." if step is None else f"Compared by the checkpoint of step {step:,}.",
            "reason": reason,
        }
        for (arm, fate, reason, step), seeds in groups.items()
    ]
