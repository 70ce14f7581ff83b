"""The verdicts, what the study took, and what a reader must know before trusting them."""

from typing import Any

from grpoflow.report.context import Report
from grpoflow.report.contrasts import BASE_MODEL
from grpoflow.report.cost import spending
from grpoflow.report.sections import ranking
from grpoflow.report.sql import Rows, grouped
from grpoflow.report.verdicts import cautions, grouped_flags, verdict
from grpoflow.report.wording import count, meaning, named_seeds, phrase
from grpoflow.study.layers import flattened

_USUAL = ("finished", "stopped")


def content(report: Report) -> dict[str, Any]:
    """A verdict for each declared contrast, and a warning for each run that did not go as planned."""
    config, said = report.config, verdicts(report)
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
        "ranking": ranking.table(report),
        "flagged": flagged,
        "cost": spending(report.db),
        "troubles": [*troubles(report), *_doubts(report, flagged)],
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


def troubles(report: Report) -> Rows:
    """The runs that did not finish, or have no result."""
    notes = []
    for run in report.runs:
        status, step = run["status"], run["chosen_step"]
        if status != "finished" or step is None:
            fate = f"{status} after {count(run['steps'], 'step')}" if run["steps"] else status
            fate = f"still {fate}" if status == "running" else fate
            fate += ", but not evaluated to its end" if step is None and status in _USUAL else ""
            effect = "In no comparison." if step is None else f"Compared by the checkpoint of step {step:,}."
            notes.append(run | {"what": fate, "effect": effect, "cause": run["reason"]})
    return _lines(notes)


def _doubts(report: Report, flagged: Rows) -> Rows:
    """The runs that are compared, but are flagged, were trained in a way that their key omits, or did not learn."""
    notes = [
        {"arm": arm, "seed": seed, "what": kind, "effect": f"In the comparisons, though {reason}."}
        for arm, kind, seeds, reason in grouped_flags(flagged)
        for seed in seeds
    ]
    for run in report.runs:
        if older := run["trained_under"]:
            effect = "Its samples are scored by today's verifier, but a new run could learn something else."
            notes.append(run | {"what": f"trained under an {older}", "effect": effect, "reason": None})
        if why := run["diagnosis"]:
            notes.append(run | {"what": "did not learn", "effect": "", "reason": why, "cause": why.partition(":")[0]})
    return _lines(notes)


def _lines(notes: Rows) -> Rows:
    """Seeds of an arm with the same note and cause share a line, which gives the first one's reason."""
    alike = grouped(notes, lambda note: (note["arm"], note["what"], note["effect"], note.get("cause")))
    return [
        {
            "what": f"{arm}, {named_seeds([run['seed'] for run in runs])}: {what}.",
            "effect": effect,
            "reason": runs[0].get("reason"),
        }
        for (arm, what, effect, _), runs in alike.items()
    ]
