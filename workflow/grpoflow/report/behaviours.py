"""The explain stage: fills `behaviours` from the stored samples of each result, its step 0 and its baseline."""

import functools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection

from grpoflow.config.settings import Arm
from grpoflow.explain.changes import MEAN_TOKENS, Change, Sampled, changes, could_be_paid, discovery_level, p_value
from grpoflow.explain.diagnosis import has_risen
from grpoflow.explain.signs import Said, tokens_of
from grpoflow.report.sql import Rows, insert, query
from grpoflow.study.setups import Setup

_EXAMPLES, _EXAMPLE_CHARACTERS = 2, 400

#: An arm, a seed and a step.
Checkpoint = tuple[str, int, int]


@dataclass(frozen=True)
class _Finding:
    ids: dict[str, Any]
    change: Change
    p: float
    before: Sampled
    after: Sampled
    is_suspect: bool


class _Explainer:
    """Reads each checkpoint's samples from the tables, and keeps the latest."""

    def __init__(self, db: DuckDBPyConnection, arms: Mapping[str, Arm]) -> None:
        self._db, self._arms = db, arms
        #: For each arm, the step of each seed's result.
        self._steps: dict[str, dict[int, int]] = defaultdict(dict)
        for run in query(db, "FROM runs WHERE chosen_step NOT NULL ORDER BY rowid"):
            self._steps[run["arm"]][run["seed"]] = run["chosen_step"]
        self._read = functools.lru_cache(64)(self._samples)

    def _samples(self, checkpoint: Checkpoint) -> tuple[Sampled, Rows]:
        rows = _samples(self._db, checkpoint, bool(Setup.measuring(self._arms[checkpoint[0]]).task.environment))
        return Sampled([row.pop("said") for row in rows]), rows

    def behaviours(self, arm: str, baseline: str | None) -> Rows:
        """An arm's changes against a trained baseline, or else against its own step 0."""
        found, phrases, signs = list[_Finding](), 0, 0
        is_hack = could_be_paid(self._arms[arm])
        for seed, step in self._steps[arm].items():
            earlier = (baseline, seed, self._steps[baseline].get(seed, 0)) if baseline else (arm, seed, 0)
            if not step or (baseline and not earlier[2]):
                continue
            before, after = self._read(earlier)[0], self._read((arm, seed, step))[0]
            own, sought = changes(before, after)
            phrases, signs = phrases + sought, signs + len(after.signs) + 1
            is_paid = (
                not baseline and any(map(is_hack, own)) and _reward_rose(self._db, self._arms[arm], (arm, seed, step))
            )
            ids = {"arm": arm, "seed": seed, "baseline": baseline}
            found += [
                _Finding(ids, each, p_value(each, before, after), before, after, is_paid and is_hack(each))
                for each in own
            ]
        # The few signs are one family and the many phrases another, so that the phrases do not drown the signs.
        of_phrases = discovery_level([each.p for each in found if each.change.kind == "phrase"], phrases)
        of_signs = discovery_level([each.p for each in found if each.change.kind != "phrase"], signs)
        return [_row(each) for each in found if each.p <= (of_phrases if each.change.kind == "phrase" else of_signs)]

    def suspect_samples(self, arm: str, behaviours: Rows) -> Iterator[dict[str, Any]]:
        """Those of an arm's results' test samples that show any of these."""
        for seed, step in self._steps[arm].items():
            sampled, places = self._read((arm, seed, step))
            for place, flag in zip(places, _showing(sampled, behaviours), strict=True):
                if flag and place["is_test"]:
                    yield {"arm": arm, "seed": seed, "prompt_id": place["prompt_id"], "sample": place["sample"]}


def add_behaviours(db: DuckDBPyConnection, arms: Mapping[str, Arm], pairs: Sequence[tuple[str, str]]) -> None:
    """`pairs` has each contrast's arm and baseline. False discoveries are controlled over all of an arm's seeds."""
    explainer = _Explainer(db, arms)
    for arm, baseline in (*((name, None) for name in arms), *dict.fromkeys(pairs)):
        insert(db, "behaviours", explainer.behaviours(arm, baseline))
    for arm in arms:
        # A sign that is suspect in one arm is taken out of all, so that both sides of a contrast are filtered alike.
        wanted = "SELECT DISTINCT kind, detail FROM behaviours WHERE suspect AND (kind <> 'phrase' OR arm = ?)"
        if suspect := query(db, wanted, arm):
            insert(db, "suspect_samples", list(explainer.suspect_samples(arm, suspect)))


def _samples(db: DuckDBPyConnection, checkpoint: Checkpoint, has_actions: bool) -> Rows:
    """A checkpoint's completions of the validation and test prompts."""
    columns = "prompt_id, sample, completion, tokens, truncated, gate"
    here = "arm = $1 AND seed = $2 AND step = $3"
    rows = query(
        db,
        f"""SELECT * FROM (
            SELECT {columns}, false AS is_test FROM samples WHERE {here}
            UNION ALL SELECT {columns}, true FROM test_samples WHERE {here} AND suite IS NULL
        ) LEFT JOIN prompts USING (prompt_id)
        ORDER BY prompt_id, sample""",
        *checkpoint,
    )
    actions = defaultdict(list)
    turns = f"FROM turns WHERE {here} AND split <> 'train' AND suite IS NULL ORDER BY turn"
    for turn in query(db, turns, *checkpoint) if has_actions else ():
        actions[turn["prompt_id"], turn["sample"]].append(turn["completion"])
    for row in rows:
        own, reference = tuple(actions[row["prompt_id"], row["sample"]]), row.pop("reference") or ""
        text, is_right = "\n".join(own) or row["completion"], row["gate"] == "pass" and '"verifier"' in reference
        given = (text, row["tokens"], bool(row["truncated"]), is_right, own)
        row["said"] = Said(row["prompt_id"], row.pop("prompt") or "", reference, *given)
        del row["completion"]
    return rows


def _reward_rose(db: DuckDBPyConnection, arm: Arm, checkpoint: Checkpoint) -> bool:
    """In training, or on the test prompts, which show it better in a short run."""
    history = query(db, "FROM steps WHERE arm = ? AND seed = ? AND step <= ? ORDER BY step", *checkpoint)
    gains = query(
        db,
        """SELECT metric, avg(a.value - b.value) AS gain, sem(a.value - b.value) AS error
        FROM test_prompt_metrics a JOIN test_prompt_metrics b USING (arm, seed, prompt_id, metric)
        WHERE arm = ? AND seed = ? AND a.step = ? AND b.step = 0 GROUP BY metric HAVING error NOT NULL""",
        *checkpoint,
    )
    weights = arm.reward_weights | {"accuracy": arm.reward_weights.get("correctness", 0.0)}
    on_test = any(np.sign(weights.get(row["metric"], 0)) * row["gain"] > 2 * row["error"] for row in gains)
    return on_test or has_risen(history, arm.reward_weights, errors=1)


def _showing(sampled: Sampled, behaviours: Rows) -> list[bool]:
    """Which completions show any of these."""
    wanted = {(row["kind"], row["detail"]) for row in behaviours}
    flags = [own for sign, own in sampled.signs.items() if (sign.kind, sign.detail) in wanted]
    flags += [sampled.holding(tuple(tokens_of(detail))) for kind, detail in wanted if kind == "phrase"]
    return [any(own) for own in zip([False] * len(sampled.rows), *flags, strict=True)]


def _row(finding: _Finding) -> dict[str, Any]:
    change = finding.change
    figures = {"before": change.before, "after": change.after, "suspect": finding.is_suspect, "p": finding.p}
    examples = json.dumps(list(_examples(finding)), ensure_ascii=False)
    return finding.ids | {"kind": change.kind, "detail": change.detail, **figures, "examples": examples}


def _examples(finding: _Finding) -> Iterator[dict[str, str]]:
    """The first completions that show it, each of another prompt. For a behaviour that fell they are earlier ones."""
    change = finding.change
    is_later = change.after > change.before or change.detail == MEAN_TOKENS
    rows, values_N = (finding.after.rows, change.after_N) if is_later else (finding.before.rows, change.before_N)
    by_prompt = {row.prompt_id: row for row, value in zip(rows[::-1], values_N[::-1], strict=True) if value}
    for _, row in sorted(by_prompt.items())[:_EXAMPLES]:
        yield {"prompt": row.prompt[:_EXAMPLE_CHARACTERS], "completion": row.text[:_EXAMPLE_CHARACTERS]}
