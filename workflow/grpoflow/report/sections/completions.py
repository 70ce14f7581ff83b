"""Validation completions side by side, chosen by their place and never by their score."""

from typing import Any

import numpy as np

from grpoflow.core.records import PASS
from grpoflow.report.charts import colour_of
from grpoflow.report.context import Report
from grpoflow.report.sql import Rows
from grpoflow.report.wording import figure

_PROMPTS, _CHECKPOINTS, _SAMPLES, _CHARACTERS = 8, 4, 2, 1500
#: Many arms leave room for fewer prompts: prompts times arms stay within this.
_COLUMNS = 80


def content(report: Report) -> dict[str, Any]:
    """A panel for each prompt and checkpoint, with a column for each arm."""
    prompts = report.query(
        """WITH ranked AS (
            SELECT prompt_id, row_number() OVER (PARTITION BY arm ORDER BY prompt_id) AS place
            FROM (SELECT DISTINCT arm, prompt_id FROM samples)
        )
        SELECT prompt_id, any_value(prompt) AS prompt, any_value(reference) AS reference
        FROM ranked LEFT JOIN prompts USING (prompt_id) GROUP BY prompt_id ORDER BY min(place), prompt_id LIMIT ?""",
        max(1, min(_PROMPTS, _COLUMNS // len(report.arms))),
    )
    evaluated = report.query("SELECT DISTINCT arm, seed, step FROM samples")
    every = sorted({row["step"] for row in evaluated})
    steps = [every[round(place)] for place in np.linspace(0, len(every) - 1, min(len(every), _CHECKPOINTS))]
    sampled = {(row["arm"], row["seed"]) for row in evaluated}
    runs: dict[str, dict[str, Any]] = {}
    for run in sorted(report.runs, key=lambda run: run["chosen_step"] is None):
        if (run["arm"], run["seed"]) in sampled:
            runs.setdefault(run["arm"], run)

    ids = [prompt["prompt_id"] for prompt in prompts]
    samples = {arm: _samples(report, run, ids, steps) for arm, run in runs.items()}
    for prompt in prompts:
        text = prompt["prompt"] or prompt["prompt_id"]
        prompt |= {"label": " ".join(text.split())[:70], "prompt": _cut(text), "reference": _cut(prompt["reference"])}
        prompt["panels"] = [
            [_column(arm, runs.get(arm), step, samples.get(arm, []), prompt["prompt_id"]) for arm in report.arms]
            for step in (None, *steps)
        ]
    return {
        "prompts": prompts,
        "checkpoints": ["Each run's result", *(f"Step {step:,}" for step in steps)],
        "colours": colour_of(report.arms),
        "samples": _SAMPLES,
        "characters": _CHARACTERS,
    }


def _samples(report: Report, run: dict[str, Any], prompt_ids: list[str], steps: list[int]) -> Rows:
    rows = report.query(
        """FROM samples WHERE arm = ? AND seed = ? AND list_contains(?, prompt_id) AND list_contains(?, step)
        AND sample < ? ORDER BY sample""",
        *(run["arm"], run["seed"], prompt_ids, [*steps, run["chosen_step"]], _SAMPLES),
    )
    measures = [name for name in report.measures("samples") if name not in ("correct", "words")]
    return [
        {
            **{key: row[key] for key in ("prompt_id", "step")},
            **{key: _cut(row[key]) for key in ("completion", "response")},
            "failed": row["gate"] != PASS,
            "outcome": f"failed: {row['gate']}" if row["gate"] != PASS else "correct" if row.get("correct") else "pass",
            "scores": [f"{name} {figure(row[name])}" for name in measures if row[name] is not None],
            "tokens": row["tokens"],
        }
        for row in rows
    ]


def _column(arm: str, run: dict[str, Any] | None, step: int | None, samples: Rows, prompt_id: str) -> dict[str, Any]:
    """No `step` stands for the one that the run is compared by."""
    step = run["chosen_step"] if run and step is None else step
    rows = [row for row in samples if (row["prompt_id"], row["step"]) == (prompt_id, step)]
    return {"arm": arm, "place": f"seed {run['seed']}, step {step:,}" if run and rows else "", "rows": rows}


def _cut(text: str | None) -> str | None:
    """Keep both ends of a long text, since an answer comes last."""
    if text is None or len(text) <= _CHARACTERS:
        return text
    half = _CHARACTERS // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
