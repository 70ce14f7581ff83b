"""What a paper needs of a study: a LaTeX table of its results, and a paragraph on its methods."""

import re
import shlex
from typing import Any

from grpoflow.report.context import Report
from grpoflow.report.measures import is_external
from grpoflow.report.sections.ranking import ranked
from grpoflow.report.sql import Rows
from grpoflow.report.verdicts import label
from grpoflow.report.wording import count, figure, phrase, setting, title
from grpoflow.study.layers import flattened

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\N{MINUS SIGN}": "$-$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "\n": " "},
}
#: The settings of the first arm that the paragraph gives, each in its phrase.
_SETTINGS = {
    "train.steps": "{} steps",
    "train.prompts_per_step": "{} prompts a step",
    "train.group_size": "{} completions a prompt",
    "train.max_tokens": "at most {} tokens a completion",
    "train.temperature": "temperature {}",
    "train.optimizer": "the {} optimiser",
    "train.learning_rate": "learning rate {}",
    "train.schedule": "a {} schedule",
    "train.beta": "a KL weight of {}",
    "train.loss_type": "the {} loss",
    "train.loss_type.kind": "the {} loss",
    "train.curriculum.kind": "the curriculum {}",
    "train.add_trajectories.kind": "trajectories added by {}",
    "teacher.model": "the teacher {}",
    "method": "the method {}",
}


def content(report: Report) -> dict[str, Any]:
    """Both are also exported, as `results.tex` and `methods.txt`."""
    arms = ranked(report)
    latex, methods = _latex(report, arms) if arms else "", _methods(report)
    report.exports.add_text("results.tex", latex)
    report.exports.add_text("methods.txt", f"{methods}\n")
    return {"latex": latex, "methods": methods}


def _latex(report: Report, arms: Rows) -> str:
    def with_bounds(value: float | None, row: dict[str, Any], sign: str = "") -> str:
        bounds = "" if row["low"] is None else f" ({figure(row['low'], sign)}, {figure(row['high'], sign)})"
        return figure(value, sign) + bounds

    def line(*cells: object) -> str:
        return " & ".join(map(_escaped, cells)) + r" \\"

    contrasts, rows = report.query("FROM contrasts WHERE verdict IS NOT NULL ORDER BY contrast"), []
    for arm in arms:
        own = [arm["arm"], len(arm["by_seed"]), with_bounds(arm["value"], arm)]
        against = [
            [row["baseline"] or "", with_bounds(row["estimate"], row, "+"), label(row)]
            for row in contrasts
            if row["arm"] == arm["arm"]
        ]
        rows += [line(*([""] * 3 if index else own), *cells) for index, cells in enumerate(against or [[""] * 3])]
    header = line("Arm", "Seeds", f"{title(report.main)} (95% CI)", "Against", "Difference (95% CI)", "Verdict")
    table = [r"\begin{tabular}{lrllll}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    said = (f"{row['arm']} against {row['baseline']}: {row['why']}" for row in contrasts if row["prompts"])
    reasons = [rf"\par {_escaped(text)}" for text in said]
    return "\n".join([r"% Needs \usepackage{booktabs}.", *table, *reasons, ""])


def _escaped(text: object) -> str:
    return re.sub(r"(?s).", lambda c: _LATEX.get(c[0], c[0]), str(text))


def _methods(report: Report) -> str:
    config = report.config
    external = [arm for arm in report.arms if is_external(config["arms"][arm])]
    first, *others = [arm for arm in report.arms if arm not in external] or external[:1]
    settings = {arm: flattened(values) for arm, values in config["arms"].items()}
    base, comparison = settings[first], config["comparison"]
    adapter = " ".join(
        f"{name} {base[key]}"
        for name, key in (("the adapter", "adapter.kind"), ("of rank", "adapter.rank"))
        if key in base
    )
    forms = dict(_SETTINGS)
    if base.get("task.env") or base.get("task.tools"):
        tokens = base["task.max_turn_tokens"] or base["train.max_tokens"]
        forms["train.max_tokens"] = f"at most {count(base['task.max_turns'], 'turn')} of {tokens} tokens an episode"
        forms |= {"task.env": "the environment {}"} | ({"task.tools": "the tools {}"} if base["task.tools"] else {})
    given = [
        adapter,
        *(form.format(setting(base[key])) for key, form in forms.items() if base.get(key) is not None),
    ]
    rewards = " + ".join(
        f"{weight:g} \N{MULTIPLICATION SIGN} {name}" for name, weight in config["weights"][first].items() if weight
    )
    sentences = [
        f"We trained {base['model']} on the {base['task.kind']} task with grpoflow.",
        f"The arm {first} used {', '.join(filter(None, given))}, and the reward {rewards}.",
    ]
    if first in external:
        sentences = [f"We compared results of {base['model']} on the {base['task.kind']} task with grpoflow."]
    for arm in external:
        command = config["arms"][arm].get("command")
        sentences.append(
            f"The arm {arm} was trained {f'by the command {shlex.join(command)}' if command else 'elsewhere'}."
        )
    for arm in others:
        changes = [f"{key} = {setting(value)}" for key, value in settings[arm].items() if value != base.get(key)]
        sentences.append(f"The arm {arm} {'set ' + ', '.join(changes) if changes else 'had the same settings'}.")
    [found] = report.query(
        "SELECT count(DISTINCT prompt_id) AS prompts FROM test_prompt_metrics WHERE metric = ?", report.main
    )
    if looks := config.get("looks"):
        seeds = f"Seeds were added from {looks[0]} up to {looks[-1]} until each contrast was settled"
        correction = (
            f"at one Pocock-type level that keeps the error rate at 5% over {len(looks)} looks and all contrasts"
        )
    else:
        seeds = f"Each arm was trained with {count(len(config['seeds']), 'seed')}"
        correction = "at the 5% level, with Holm's correction over the contrasts"
    if config["sweeps"]:
        fresh = " and on separate seeds" if config.get("tuning_seeds") else ""
        sentences.append(f"Swept settings were chosen on validation prompts{fresh}.")
    prompts = count(found["prompts"], "held-out test prompt")
    sentences += [
        f"{seeds}, and arms were compared by {phrase(report.main)} on {prompts}.",
        f"Differences were paired by seed and prompt, with Banerjee's t intervals over both, and tested {correction}.",
    ]
    if comparison["quality_metric"] in report.metrics and comparison["quality_metric"] != report.main:
        margins = report.query("SELECT DISTINCT margin FROM contrasts WHERE margin NOT NULL ORDER BY margin")
        if most := " or ".join(f"{row['margin']:.3g}" for row in margins):
            sentences.append(f"A winner could lose at most {most} in {phrase(comparison['quality_metric'])}.")
    if comparison.get("equivalence"):
        sentences.append(f"Arms counted as equivalent if the interval lay within {comparison['equivalence']:g} of 0.")
    return " ".join(sentences)
