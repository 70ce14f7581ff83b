"""What a paper needs of a study: a LaTeX table of its results, and its methods."""

import json
import re
import shlex
from typing import Any

from grpoflow.report.context import Report
from grpoflow.report.measures import is_external
from grpoflow.report.sections import ranking, summary
from grpoflow.report.verdicts import label
from grpoflow.report.wording import count, figure, phrase, title
from grpoflow.study.layers import flattened

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\N{MINUS SIGN}": "$-$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "\n": " "},
}
#: What pdfLaTeX sets without a package. Any other character stops it, and is written as its code point.
_TYPESET = re.compile("[ -~À-ÏÑ-Ýß-ïñ-ýÿ†…\u2013\u2014\u2018\u2019\u201c\u201d]")
_CAUTIONS = ("headline", "why", "caution")
#: The settings that a spec holds as digests, or that only decide where a run stops.
_BESIDE_SPEC = ("model", "task", "init_from", "fork_from", "guardrail")


def content(report: Report) -> dict[str, Any]:
    """Both are also exported, as `results.tex` and `methods.txt`."""
    latex, methods = _latex(report), [_design(report), *_settings(report)]
    report.exports.texts |= {"results.tex": latex, "methods.txt": "\n\n".join(methods) + "\n"}
    return {"latex": latex, "methods": methods}


def _latex(report: Report) -> str:
    def line(*cells: object) -> str:
        return " & ".join(map(_escaped, cells)) + r" \\"

    contrasts, rows = report.query("FROM contrasts WHERE verdict IS NOT NULL ORDER BY contrast"), []
    for arm in ranking.ranked(report):
        kept = sum(value is not None for value in arm["by_seed"].values())
        own = [arm["arm"], f"{kept} of {len(arm['by_seed'])}{ranking.DAGGER * bool(arm['flagged'])}"]
        own.append(ranking.with_bounds(arm["value"], arm))
        against = [
            [row["baseline"] or "", ranking.with_bounds(row["estimate"], row, "+"), figure(row["p_holm"]), label(row)]
            for row in contrasts
            if row["arm"] == arm["arm"]
        ]
        rows += [line(*([""] * 3 if index else own), *cells) for index, cells in enumerate(against or [[""] * 4])]
    header = line("Arm", "Seeds", title(report.main), "Against", "Difference", "p", "Verdict")
    table = [r"\begin{tabular}{lrlllrl}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    notes = [f"Differences were tested {_correction(report)}."]
    if not report.config.get("looks"):
        notes[0] += " The 95% intervals are not corrected, so one may exclude 0 where no difference is shown."
    if report.query("FROM flagged_runs"):
        notes.append(f"{ranking.DAGGER} A seed collapsed, or lies far from its arm's others.")
    notes += [f"{each['what']} {each['effect']}" for each in summary.troubles(report)]
    notes += [" ".join(filter(None, map(each.get, _CAUTIONS))) for each in summary.verdicts(report)]
    return "\n".join([r"% Needs \usepackage{booktabs}.", *table, *(rf"\par {_escaped(note)}" for note in notes), ""])


def _escaped(text: object) -> str:
    return "".join(_LATEX.get(c) or (c if _TYPESET.match(c) else f"(U+{ord(c):04X})") for c in str(text))


def _correction(report: Report) -> str:
    if looks := report.config.get("looks"):
        return f"at one Pocock-type level that keeps the error rate at 5% over {len(looks)} looks and all contrasts"
    return "at the 5% level, with Holm's correction over the contrasts"


def _design(report: Report) -> str:
    config, rule = report.config, report.rule
    said = [f"With grpoflow, we compared {count(len(report.arms), 'arm')} of {summary.subject(report)}."]
    for arm, settings in config["arms"].items():
        runs = [run for run in report.runs if run["arm"] == arm]
        command = settings.get("command")
        how = "was trained" if any(run["steps"] for run in runs) else "was not trained"
        if is_external(settings):
            how = f"was trained by the command {shlex.join(command)}" if command else "was trained elsewhere"
        kept = sum(run["chosen_step"] is not None for run in runs)
        said.append(f"The arm {arm} {how}, and has a result for {kept} of {count(len(runs), 'seed')}.")
    said += [str(each["what"]) for each in summary.troubles(report)]
    if looks := config.get("looks"):
        said.append(f"Seeds were added from {looks[0]} up to {looks[-1]} until each contrast was settled.")
    if config["sweeps"]:
        fresh = " and on separate seeds" if config.get("tuning_seeds") else ""
        said.append(f"Swept settings were chosen on validation prompts{fresh}.")
    said += [
        f"Arms were compared by {phrase(report.main)}",
        f"on {count(summary.test_prompts(report), 'held-out test prompt')}.",
        "Differences were paired by seed and prompt, with Banerjee's t intervals over both,",
        f"and tested {_correction(report)}.",
    ]
    margins = report.query("SELECT DISTINCT margin FROM contrasts WHERE margin NOT NULL ORDER BY margin")
    if margins and rule.quality_metric in set(report.metrics) - {report.main}:
        most = " or ".join(f"{row['margin']:.3g}" for row in margins)
        said.append(f"A winner could lose at most {most} in {phrase(rule.quality_metric)}.")
    if rule.equivalence:
        said.append(f"Arms counted as equivalent if the interval lay within {rule.equivalence:g} of 0.")
    return " ".join(said)


def _settings(report: Report) -> list[str]:
    """Those of training come from the runs' specs, which hold every setting that decides a run's weights."""
    arms, said = report.config["arms"], []
    trained = {
        run["arm"]: json.loads(run.get("settings") or "{}")
        | {"seed": None}
        | flattened({key: arms[run["arm"]].get(key) for key in _BESIDE_SPEC})
        for run in report.runs
        if run["steps"] and not is_external(arms[run["arm"]])
    }
    measured = {arm: flattened({"eval": settings["eval"]}) for arm, settings in arms.items()}
    for verb, by_arm in (("trained", trained), ("evaluated", measured)):
        first = next(iter(by_arm), None)
        for arm, own in by_arm.items():
            base, like = ({}, "") if arm == first else (by_arm[str(first)], f"as {first}")
            given = [key for key in sorted(own | base) if own.get(key) != base.get(key) and (base or own[key] != [])]
            listed = ", ".join(f"{key} = {json.dumps(own.get(key), ensure_ascii=False)}" for key in given)
            how = f"{like}, but with {listed}" if like and listed else like or f"with {listed}"
            said.append(f"The arm {arm} was {verb} {how}.")
    return said
