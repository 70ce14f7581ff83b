"""A contrast's verdict in plain sentences."""

import json
from collections.abc import Collection
from typing import Any

from grpoflow.report.cost import dollars
from grpoflow.report.measures import remarks_on_measure
from grpoflow.report.sql import grouped
from grpoflow.report.wording import count, duration, figure, named_seeds, phrase
from grpoflow.stats.decisions import Rule
from grpoflow.stats.intervals import ENOUGH_SEEDS, MOST_SEEDS

Row = dict[str, Any]

_HEADLINES = {
    "wins": "{arm} beats {baseline} on {metric}.",
    "worse": "{arm} is worse than {baseline} on {metric}.",
    "fails_margin": "{arm} gains {metric} over {baseline}, but fails the {quality} margin, so it does not win.",
    "open": "No difference in {metric} is shown between {arm} and {baseline}.",
    "same": "{arm} and {baseline} do not differ at all in {metric}, and neither wins.",
    "equivalent": "{arm} and {baseline} are equivalent in {metric}: any difference is too small to matter.",
    "few_seeds": "{arm} against {baseline}: too few seeds to name a winner.",
    "one_prompt": "{arm} against {baseline}: one test prompt gives no interval, so no winner is named.",
    "no_runs": "{arm} and {baseline} cannot be compared: no seed has a result for both.",
    "no_shared_prompts": "{arm} and {baseline} cannot be compared: they share no test prompts.",
    "unmeasured": "{arm} and {baseline} cannot be compared: no test prompt has {metric} measured for both.",
}
_COLLAPSES = "{arm} gains {metric} over {baseline}, but collapses under more seeds, so it does not win."
#: Each verdict in a word or two.
LABELS = {
    **{"wins": "wins", "worse": "worse", "fails_margin": "fails the margin", "open": "no difference shown"},
    **{"equivalent": "equivalent", "same": "identical", "few_seeds": "too few seeds", "one_prompt": "one prompt"},
    **dict.fromkeys(("no_runs", "no_shared_prompts", "unmeasured"), "cannot be compared"),
}
_FLAGS = {"collapsed": "collapsed", "outlying": "is an outlier"}
#: A verdict names a gate pass that is this far below the arm's own start, or below the other arm's.
_NOTABLE_LOSS = 0.1


def verdict(
    rows: dict[str, Row],
    declared: dict[str, str],
    config: dict[str, Any],
    metrics: list[str],
    single: Collection[str] = (),
) -> Row:
    """The `headline`, `why` and `detail` of one contrast, from its rows by metric.

    `metrics` are all that the study has. The `single` arms have one saved policy under all of their several seeds.
    """
    comparison, rule = config["comparison"], Rule(**config["comparison"])
    main, guard = rows[comparison["metric"]], comparison["quality_metric"]
    names = {side: main[side] or declared[side] for side in ("arm", "baseline")}
    headline = _HEADLINES[main["verdict"]].format(**names, metric=phrase(main["metric"]), quality=phrase(guard or "-"))
    if main["verdict"] == "fails_margin" and main["more_collapses"]:
        headline = _COLLAPSES.format(**names, metric=phrase(main["metric"]))
    detail = [
        f"{main[side]} is the {'choice' if main['suspect'] else 'best'} of the sweep {declared[side]} on validation."
        if main[side]
        else f"No arm of the sweep {declared[side]} has {phrase(main['metric'])} on validation."
        for side in names
        if main[side] != declared[side]
    ]
    if main["arm"] and main["baseline"]:
        detail += remarks_on_measure(config["arms"], main["arm"], main["baseline"])
    detail += [
        f"{count(row['trained_prompts'], 'test prompt')} that an arm trained on "
        f"{'is' if row['trained_prompts'] == 1 else 'are'} left out of both arms' {phrase(row['metric'])}."
        for row in filter(None, map(rows.get, dict.fromkeys((main["metric"], guard))))
        if row["trained_prompts"]
    ]
    if main["prompts"]:
        quality = rows.get(guard) if guard != main["metric"] else None
        unchecked = main["verdict"] == "wins" and guard in metrics and guard not in rows
        detail = [
            _difference(main, len(config["contrasts"]), len(config.get("looks", ())), single),
            f"For {phrase(main['metric'])}, lower is better." if rule.sign(main["metric"]) < 0 else "",
            f"The interval lies within {comparison['equivalence']:g} of 0." if main["verdict"] == "equivalent" else "",
            f"By seed: {by_seed(main)}." if main.get("by_seed") and main["seeds"] > 1 else "",
            _second_opinion(main, rows.get(f"train_{main['metric']}")),
            _repeats(main, single),
            _margin(quality, rule, main["margin"], main["verdict"]) if quality else "",
            f"Not both arms measure {phrase(guard)}, so the margin was not checked." if unchecked else "",
            _outlook(main),
            _variance(main) if main["verdict"] == "open" and main.get("buy_next") else "",
            _gaps(main, main.get("planned_seeds") or len(config["seeds"])),
            *detail,
        ]
    said = {"headline": headline, "why": main["why"] or "", "detail": " ".join(filter(None, detail))}
    return {"kind": main["verdict"], "suspect": bool(main["suspect"]), **said}


def label(main: Row) -> str:
    """A verdict in a word or two, with its mark."""
    return LABELS[main["verdict"]] + " (suspect)" * bool(main["suspect"])


def grouped_flags(flagged: list[Row]) -> list[tuple[str, str, list[int], str]]:
    """The arm, the kind of flag, the seeds that have it, and the reason of the first of them."""
    found = []
    for (arm, kind), runs in grouped(flagged, lambda run: (run["arm"], run["kind"])).items():
        reason = f"in seed {runs[0]['seed']}, for one, " * (len(runs) > 1) + runs[0]["reason"]
        found.append((arm, kind, [run["seed"] for run in runs], reason))
    return found


def cautions(main: Row, flagged: list[Row], gate_pass: dict[str, tuple[float | None, float | None]]) -> list[str]:
    """What must be read beside a verdict. `gate_pass` has each arm's share at step 0 and at its result."""
    arms, seeds, found = (main["arm"], main["baseline"]), json.loads(main.get("flagged_seeds") or "[]"), []
    own = [run for run in flagged if run["arm"] in arms and run["seed"] in seeds]
    for arm, kind, group, reason in grouped_flags(own):
        found.append(f"{arm} {named_seeds(group)} {_FLAGS[kind]}: {reason}.")
    if any(run["lacks_values"] for run in own):
        found.append("Where a collapsed seed has no value, it counts with the worst value of either arm.")
    if seeds and main["verdict_without"] == "no_runs":
        found.append("No other seed is left to compare.")
    elif seeds:
        without = f"Without {named_seeds(seeds)}"
        if main["verdict_without"] == main["verdict"]:
            found.append(f"{without}, the verdict holds.")
        else:
            found.append(f'{without}, the verdict does not hold: it would be "{LABELS[main["verdict_without"]]}".')
    shares = {arm: gate_pass[arm] for arm in arms if arm in gate_pass and None not in gate_pass[arm]}
    for arm, (before, after) in shares.items():
        best = max(other[1] or 0 for other in shares.values())
        if before is None or after is None or after > max(before, best) - _NOTABLE_LOSS:
            continue
        fell = before - after >= _NOTABLE_LOSS
        loss = f"fell from {before:.2f} to {after:.2f}" if fell else f"is {after:.2f}, against {best:.2f}"
        found.append(f"The gate pass of {arm} {loss}; quality and diversity cover only the completions that pass.")
    return found


def _estimate(row: Row) -> str:
    bounds = "" if row["low"] is None else f" (95% interval {figure(row['low'], '+')} to {figure(row['high'], '+')})"
    name = phrase(row["metric"])
    return f"The difference in {name}{',' * (',' in name)} is {figure(row['estimate'], '+')}{bounds}"


def _second_opinion(main: Row, trained: Row | None) -> str:
    """What the scorer that gave the reward makes of the same samples, if it is another."""
    if not trained or trained["estimate"] in (None, main["estimate"]):
        return ""
    if trained["low"] is None or main["low"] is None:
        return f"{_estimate(trained)}."
    ours, theirs = ((row["low"] > 0) - (row["high"] < 0) for row in (main, trained))
    if ours == theirs:
        return f"{_estimate(trained)}, so the two scorers agree."
    lone = "the training scorer" if theirs else "the scorer of evaluation"
    cause = "their intervals lie on opposite sides of 0" if ours and theirs else f"only {lone} leaves 0 out"
    return f"{_estimate(trained)}, so the two scorers disagree: {cause}."


def by_seed(row: Row) -> str:
    """Each seed's difference, in the order of the seeds."""
    return ", ".join(figure(value, "+") for value in json.loads(row.get("by_seed") or "{}").values())


def _repeats(main: Row, single: Collection[str]) -> str:
    if repeated := main.get("repeated_seeds"):
        seeds = count(main["seeds"] + repeated, "seed")
        return f"Identical weights count as one run, so the {seeds} give only {count(main['seeds'], 'pair')} of runs."
    alone = [main[side] for side in ("arm", "baseline") if main[side] in single]
    scope = "so this describes that checkpoint, and not the method that made it"
    return f"{alone[0]} has identical weights under every seed, which count as one run, {scope}." if alone else ""


def _difference(main: Row, contrasts: int, looks: int, single: Collection[str]) -> str:
    extent = count(main["seeds"], "paired seed")
    if main.get("repeated_seeds"):
        extent = f"{count(main['seeds'], 'pair')} of runs"
    elif main["arm"] in single or main["baseline"] in single:
        runs = [
            f"{count(1 if name in single else main['seeds'], 'run')} of {name}"
            for name in (main["arm"], main["baseline"])
        ]
        extent = ", ".join(runs)
    text = f"{_estimate(main)}, over {extent} and {count(main['prompts'], 'test prompt')}"
    if main["p_holm"] is None or main["verdict"] == "same":
        return f"{text}."
    p = "p < 0.001" if main["p_holm"] < 0.001 else f"p = {main['p_holm']:.3f}"
    if looks:
        return f"{text}; {p}. Both allow for {count(looks, 'look')} at {count(contrasts, 'contrast')}."
    text += f"; {p}" + (f" after Holm's correction for {contrasts} contrasts." if contrasts > 1 else ".")
    if main["verdict"] == "open" and main["low"] * main["high"] > 0:
        text += " The interval leaves out 0, but the result does not survive the correction."
    return text


def _margin(quality: Row, rule: Rule, margin: float, kind: str) -> str:
    if kind not in ("wins", "fails_margin"):
        return "" if quality["estimate"] is None else f"{_estimate(quality)}."
    if quality["low"] is None:
        return f"Too few test prompts have {phrase(quality['metric'])} to check its margin."
    gain = rule.as_gain(quality["metric"], quality)
    if gain["high"] < -margin:
        return f"{_estimate(quality)}, a loss beyond the margin of {margin:.3g}."
    if gain["low"] < -margin:
        return f"{_estimate(quality)}, so a loss beyond the margin of {margin:.3g} is not ruled out."
    few = f", but on only {count(quality['seeds'], 'seed')}" if quality["seeds"] < ENOUGH_SEEDS else ""
    return f"{_estimate(quality)}, which clears the margin of {margin:.3g}{few}."


def _outlook(main: Row) -> str:
    """What would settle a contrast that is still open."""
    needed = main["seeds_needed"]
    subject = "the margin" if main["verdict"] == "fails_margin" else f"the question of {phrase(main['metric'])}"
    cost = ""
    if main.get("seconds_needed") is not None:
        usd = main["usd_needed"]
        calls = "judge calls of unknown price" if usd is None else f"{dollars(usd)} in judge calls"
        cost = f" That would take about {duration(main['seconds_needed'])} more, and {calls}."
    settle = f"If these figures hold, about {needed} seeds in all would settle {subject}.{cost}" if needed else ""
    if prompts := main.get("prompts_needed"):
        needs = f"about {prompts:,} test prompts and {main['seeds_with_prompts']} seeds would settle {subject}"
        settle = f"If these figures hold, {needs}; on these test prompts, even {MOST_SEEDS} seeds would not.{cost}"
    if main["verdict"] == "few_seeds":
        if main.get("repeated_seeds"):
            return f"This describes these checkpoints, not the method. A claim needs {ENOUGH_SEEDS} runs that differ."
        scope = f"With fewer than {ENOUGH_SEEDS} seeds this describes these checkpoints, not the method."
        return f"{scope} {settle or f'A claim needs at least {ENOUGH_SEEDS} seeds, and 5 are better.'}"
    if main["verdict"] == "open":
        unsettled = f"even {MOST_SEEDS} seeds would not settle {subject} on these test prompts"
        return settle or f"If these figures hold, {unsettled}."
    return settle


def _variance(main: Row) -> str:
    seeds, prompts, samples = (f"{main[f'{name}_share']:.0%}" for name in ("seeds", "prompts", "samples"))
    what = {"seeds": "seeds", "prompts": "test prompts", "samples": "eval.samples"}[main["buy_next"]]
    return (
        f"Of the variance, {seeds} comes from seeds, {prompts} from prompts and {samples} from samples. The best buy "
        f"is twice the {what}, which would narrow the interval by about {1 - main['width_if_bought']:.0%}."
    )


def _gaps(main: Row, seeds: int) -> str:
    lost = seeds - main["seeds"] - (main.get("repeated_seeds") or 0)
    parts = [f"{lost} of {seeds} seeds"] if lost else []
    if pairs := main.get("missing_in_seeds", main["missing_pairs"]):  # a lost seed's pairs are not counted again
        parts.append(f"{count(pairs, 'pair')} of a seed and a prompt")
    return f"Left out, because one arm or both have no value: {', and '.join(parts)}." if parts else ""
