"""Validation completions side by side, chosen by their place and never by their score."""

import json
import math
import re
from collections import defaultdict
from operator import itemgetter
from typing import Any

import numpy as np

from grpoflow.config.environments import ENVIRONMENT
from grpoflow.core.records import PASS
from grpoflow.report.context import Report
from grpoflow.report.sections.ranking import ranked
from grpoflow.report.sql import Rows, grouped
from grpoflow.report.wording import TIMES, figure

_PROMPTS, _CHECKPOINTS, _SAMPLES, _CHARACTERS, _LINES, _PANES = 8, 4, 2, 1500, 40, 3
_MESSAGE_CHARACTERS, _MESSAGE_LINES = 600, 16
_EPISODE = itemgetter("arm", "seed", "step", "prompt_id", "sample")
#: Many runs leave room for fewer prompts: prompts times runs stay within this.
_CELLS = 200


def content(report: Report) -> dict[str, Any]:
    """The samples of every run, and panes that each show one arm, seed and checkpoint of them."""
    evaluated = report.query("SELECT DISTINCT arm, seed, step FROM samples ORDER BY step")
    newest = {(row["arm"], row["seed"]): row["step"] for row in evaluated}
    runs = [run for run in report.runs if (run["arm"], run["seed"]) in newest]
    runs.sort(key=lambda run: run["chosen_step"] is None)
    prompts = _prompts(report, max(1, min(_PROMPTS, _CELLS // max(len(runs), 1))))
    every = sorted({row["step"] for row in evaluated})
    steps = [every[round(place)] for place in np.linspace(0, len(every) - 1, min(len(every), _CHECKPOINTS))]
    ids = [prompt["prompt_id"] for prompt in prompts]
    results = {}
    for run in runs:  # a run that is under way is shown at its newest evaluated checkpoint
        step = newest[run["arm"], run["seed"]] if run["chosen_step"] is None else run["chosen_step"]
        results[report.arms.index(run["arm"]), run["seed"]] = step
    cells: dict[str, Rows] = defaultdict(list)
    for row in _samples(report, ids, sorted({*steps, *results.values()})):
        place = (report.arms.index(row["arm"]), row["seed"])
        if row["step"] in (*steps, results[place]):
            cells["{}-{}-{}-{}".format(ids.index(row["prompt_id"]), *place, row["step"])].append(row)
    return {
        "prompts": prompts,
        "arms": {arm: report.arms[arm] for arm in sorted({arm for arm, _ in results})},
        "seeds": sorted({seed for _, seed in results}),
        "steps": steps,
        "results": {f"{arm}-{seed}": step for (arm, seed), step in results.items()},
        "cells": dict(cells),
        "panes": _panes(report, results),
        "samples": _SAMPLES,
        "characters": _CHARACTERS,
    }


def _prompts(report: Report, limit: int) -> Rows:
    prompts = report.query(
        """WITH ranked AS (
            SELECT prompt_id, row_number() OVER (PARTITION BY arm ORDER BY prompt_id) AS place
            FROM (SELECT DISTINCT arm, prompt_id FROM samples)
        )
        SELECT prompt_id, any_value(prompt) AS prompt, any_value(reference) AS reference
        FROM ranked LEFT JOIN prompts USING (prompt_id) GROUP BY prompt_id ORDER BY min(place), prompt_id LIMIT ?""",
        limit,
    )
    for prompt in prompts:
        text = prompt["prompt"] or prompt["prompt_id"]
        reference = None if '"has_prompt"' in (prompt["reference"] or "") else prompt["reference"]  # a game has none
        prompt |= {"label": " ".join(text.split())[:70], "prompt": _cut(text), "reference": _cut(reference)}
    return prompts


def _panes(report: Report, results: dict[tuple[int, int], int]) -> Rows:
    """At first the panes show the first arm and the best others, or a single arm's start and result."""
    firsts = {arm: next(seed for each, seed in results if each == arm) for arm in sorted({arm for arm, _ in results})}
    order = [*list(firsts)[:1], *(report.arms.index(row["arm"]) for row in ranked(report)), *firsts]
    shown = [arm for arm in dict.fromkeys(order) if arm in firsts][:_PANES]
    panes = [{"arm": arm, "seed": firsts[arm], "choice": "result", "step": results[arm, firsts[arm]]} for arm in shown]
    return [panes[0] | {"choice": 0, "step": 0}, *panes] if len(panes) == 1 else panes


def _samples(report: Report, prompt_ids: list[str], steps: list[int]) -> Rows:
    rows = report.query(
        "FROM samples WHERE list_contains(?, prompt_id) AND list_contains(?, step) AND sample < ? ORDER BY ALL",
        *(prompt_ids, steps, _SAMPLES),
    )
    played = report.query(
        """FROM turns WHERE split = 'validation' AND list_contains(?, prompt_id) AND list_contains(?, step)
        AND sample < ? ORDER BY turn""",
        *(prompt_ids, steps, _SAMPLES),
    )
    turns = grouped(played, _EPISODE)
    measures = [name for name in report.measures("samples") if name not in ("correct", "words", "tool_errors")]
    return [
        {
            **{key: row[key] for key in ("arm", "seed", "prompt_id", "step", "tokens")},
            **{key: _cut(row[key]) for key in ("completion", "response")},
            **_episode(report, row, turns.get(_EPISODE(row), [])),
            "failed": row["gate"] != PASS,
            "outcome": f"failed: {row['gate']}" if row["gate"] != PASS else "correct" if row.get("correct") else "pass",
            "scores": [f"{name} {figure(row[name])}" for name in measures if row[name] is not None],
        }
        for row in rows
    ]


def _episode(report: Report, sample: dict[str, Any], turns: Rows) -> dict[str, Any]:
    """An episode's messages as the policy saw them, and its reward under its arm's weights, part by part."""
    if not turns:
        return {"conversation": []}
    arm, paid = report.config["arms"][sample["arm"]], dict[str, float]()
    task = arm["eval"].get("task") or arm["task"]
    weights = report.config["weights"][sample["arm"]] or report.config["measured_weights"][sample["arm"]]
    said = [("user", "Tools", ", ".join(task.get("tools", ())) or None)]
    said += [("user", message["role"].capitalize(), message["content"]) for message in turns[0]["chat"]]
    for turn in turns:
        notes = [f"Turn {turn['turn']}", *["cut off"] * turn["truncated"]]
        # Without `task.weights`, all of an environment's rewards share one weight.
        named = {
            name: (weights.get(name, weights.get(ENVIRONMENT, 0)), value)
            for name, value in json.loads(turn["channels"]).items()
        }
        paid |= {name: paid.get(name, 0) + weight * value for name, (weight, value) in named.items()}
        if named:
            parts = [f"{weight:g} {TIMES} {name} {figure(value)}" for name, (weight, value) in named.items()]
            notes.append(f"reward {figure(sum(map(math.prod, named.values())))} = {' + '.join(parts)}")
        source = str(turn["source"]).capitalize() + ", not shown to the policy" * (turn is turns[-1])
        said += [("policy", ", ".join(notes), turn["completion"]), ("user", source, turn["observation"])]
    for name in (name for name, weight in weights.items() if weight and name not in (*paid, ENVIRONMENT)):
        paid[name] = weights[name] * sample[name] if sample.get(name) is not None else math.nan
    known = {name: value for name, value in paid.items() if not math.isnan(value)}
    total = f"Total reward {figure(sum(known.values()))}"
    total += " =" * bool(known) + " +".join(f" {figure(value)} for {name}" for name, value in known.items())
    total += "".join(f", without {name}, which was not measured" for name in paid if name not in known)
    messages = [(*each, _cut(text, _MESSAGE_CHARACTERS, _MESSAGE_LINES)) for *each, text in said if text is not None]
    return {"conversation": messages, "total": total}


def _cut(text: str | None, characters: int = _CHARACTERS, lines: int = _LINES) -> str | None:
    """Keep both ends of a text with many characters or lines, since an answer comes last."""
    if text is None:
        return None
    breaks = [found.start() for found in re.finditer(r"\r\n|[\n\r]", text)]
    head, tail = characters // 2, len(text) - characters // 2
    if len(breaks) > lines:
        head, tail = min(head, breaks[lines // 2]), max(tail, breaks[-lines // 2])
    return text if head >= tail else f"{text[:head]}\n[… {tail - head:,} characters left out …]\n{text[tail:]}"
