"""Fills `selections` and `contrasts`: what is chosen on validation, and what can be claimed on test."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from duckdb import DuckDBPyConnection

from grpoflow.core.records import Floats
from grpoflow.report.equal_cost import equal_cost_rows
from grpoflow.report.flags import flagged_runs
from grpoflow.report.measures import is_external
from grpoflow.report.outcomes import OUTCOMES, outcomes_of
from grpoflow.report.selections import selections
from grpoflow.report.sql import Rows, as_table, insert, query
from grpoflow.report.variance import variance_columns
from grpoflow.stats.decisions import NO_INTERVAL, Row, Rule, corrected, is_testable, row_of
from grpoflow.stats.intervals import ALPHA, holm
from grpoflow.stats.metrics import default_margin
from grpoflow.stats.sequential import look_level

#: What `runs.weights` holds for a run whose result is its untrained model.
BASE_MODEL = "base model"
#: These come from an arm's own judge and embedder, so two arms are compared by them only if those are the same.
_BY_TRAINING_SCORER = {f"train_{name}" for name in ("quality", "deviation", "vendi", "unjudged")}


@dataclass(frozen=True)
class _Pairing:
    """Two arms' differences in each metric that both have, and the reason to give if the main one has none."""

    #: The seeds that it was given, with or without a result.
    seeds: Sequence[int]
    differences: dict[str, Floats]
    lack: str
    #: The seeds that only repeat another's weights in both arms, and have been merged with it.
    repeated: int = 0
    #: For each metric, each seed's mean difference.
    by_seed: dict[str, dict[int, float]] = field(default_factory=dict)
    #: Further columns of the main metric's row.
    columns: Row = field(default_factory=dict)

    def table(self, rule: Rule, level: float) -> dict[str, Row]:
        rows = {rule.metric: NO_INTERVAL} | {name: row_of(each, level) for name, each in self.differences.items()}
        return rows | {rule.metric: rows[rule.metric] | self.columns}


_Outcome = tuple[_Pairing, dict[str, Row]]
#: Pairs one contrast's arms over some seeds.
_Pair = Callable[[Sequence[int]], _Pairing]


def add_contrasts(db: DuckDBPyConnection) -> None:
    """Every declared contrast gets a row for the main metric, which holds its verdict."""
    config = json.loads(query(db, "SELECT config FROM study")[0]["config"])
    db.execute("DELETE FROM selections; DELETE FROM contrasts; DELETE FROM equal_cost; DELETE FROM flagged_runs")
    rule, seeds = Rule(**config["comparison"]), config["seeds"]
    insert(db, "flagged_runs", flagged := flagged_runs(db, [rule.metric, rule.quality_metric]))
    insert(db, "selections", chosen := selections(db, config, rule))
    real = {row["family"]: row["arm"] for row in chosen if row["best"]} | {arm: arm for arm in config["arms"]}
    pairs = [(real.get(contrast["arm"]), real.get(contrast["baseline"])) for contrast in config["contrasts"]]
    pairers: list[_Pair] = [functools.partial(_pair, db, config, rule, *pair) for pair in pairs]
    if looks := config.get("looks"):
        level = guard_level = look_level(tuple(looks), len(pairs))
        outcomes = [
            _until_settled(pair, _looks_taken(db, arms, [seeds[:count] for count in looks]), rule, level)
            for arms, pair in zip(pairs, pairers, strict=True)
        ]
    else:
        level, guard_level = ALPHA / max(len(pairs), 1), ALPHA
        outcomes = _at_once([pair(seeds) for pair in pairers], rule)
    _without_flagged(pairers, pairs, outcomes, flagged, rule, level if looks else None)

    for index, ((arm, baseline), (pairing, table)) in enumerate(zip(pairs, outcomes, strict=True)):
        for name, means in pairing.by_seed.items():
            table[name]["by_seed"] = json.dumps(means)
        main = table[rule.metric]
        main |= rule.needs(table, pairing.differences, level, guard_level)
        main |= _further_cost(db, [arm, baseline], main)
        if rule.metric in pairing.differences:
            main |= variance_columns(db, [arm, baseline], pairing.seeds, rule.metric, pairing.differences[rule.metric])
        ids = {"contrast": index, "arm": arm, "baseline": baseline}
        shared = ids | {"repeated_seeds": pairing.repeated, "planned_seeds": len(pairing.seeds)}
        trained = _trained_prompts(db, [arm, baseline])
        rows = [{**shared, "metric": name, "trained_prompts": trained.get(name, 0), **table[name]} for name in table]
        insert(db, "contrasts", rows)
        # Another trainer's steps and tokens are not known, and its results have no earlier checkpoints.
        if arm and baseline and not any(is_external(config["arms"][side]) for side in (arm, baseline)):
            found = equal_cost_rows(db, arm, baseline, pairing.seeds, rule.metric, guard_level)
            insert(db, "equal_cost", [ids | row for row in found])


def _at_once(pairings: list[_Pairing], rule: Rule) -> list[_Outcome]:
    """A contrast that cannot be tested still counts in Holm's correction, so a failed run makes no claim easier."""
    tables = [pairing.table(rule, ALPHA) for pairing in pairings]
    rows = [table[rule.metric] for table in tables]
    adjusted = holm([row["p"] if is_testable(row) else 1.0 for row in rows])
    for pairing, table, row, p in zip(pairings, tables, rows, adjusted, strict=True):
        _decide(pairing, table, rule, p if is_testable(row) else None)
    return list(zip(pairings, tables, strict=True))


def _looks_taken(db: DuckDBPyConnection, arms: Sequence[str | None], looks: list[list[int]]) -> list[list[int]]:
    tried = query(db, "SELECT seed FROM runs WHERE arm = ? INTERSECT SELECT seed FROM runs WHERE arm = ?", *arms)
    return [seeds for seeds in looks if {row["seed"] for row in tried}.issuperset(seeds)] or [[]]


def _until_settled(pair: _Pair, looks: list[list[int]], rule: Rule, level: float) -> _Outcome:
    """Replay the looks. A contrast keeps the seeds that settled it, even if its arms got more for other contrasts."""
    for seeds in looks:
        pairing, table = _at_look(pair(seeds), rule, level)
        if table[rule.metric]["settled"]:
            break
    return pairing, table


def _without_flagged(
    pairers: Sequence[_Pair],
    pairs: Sequence[tuple[str | None, str | None]],
    outcomes: Sequence[_Outcome],
    flagged: Rows,
    rule: Rule,
    level: float | None,
) -> None:
    """Note in each contrast its flagged seeds, and the verdict that it would have without them."""
    pairings = []
    for pair, arms, (pairing, table) in zip(pairers, pairs, outcomes, strict=True):
        seeds = sorted({run["seed"] for run in flagged if run["arm"] in arms}.intersection(pairing.seeds))
        table[rule.metric]["flagged_seeds"] = json.dumps(seeds) if seeds else None
        pairings.append(pair([seed for seed in pairing.seeds if seed not in seeds]) if seeds else pairing)
    others = [_at_look(pairing, rule, level) for pairing in pairings] if level else _at_once(pairings, rule)
    for (_, table), (_, other) in zip(outcomes, others, strict=True):
        if table[rule.metric]["flagged_seeds"]:
            table[rule.metric]["verdict_without"] = other[rule.metric]["verdict"]


def _at_look(pairing: _Pairing, rule: Rule, level: float) -> _Outcome:
    table = pairing.table(rule, level)
    _decide(pairing, table, rule, corrected(table[rule.metric], level))
    return pairing, table


def _decide(pairing: _Pairing, table: dict[str, Row], rule: Rule, p: float | None) -> None:
    row = table[rule.metric]
    row["p_holm"] = p
    row["verdict"] = rule.verdict(table) if row["prompts"] else pairing.lack
    # More seeds of identical weights would add nothing.
    row["settled"] = rule.is_settled(table) or (
        row["verdict"] == "few_seeds" and row["seeds"] == 1 and pairing.repeated > 1
    )


def _further_cost(db: DuckDBPyConnection, arms: Sequence[str | None], row: Row) -> Row:
    """The time and dollars of what a contrast still needs, at what its arms' runs have cost so far."""
    seeds = row.get("seeds_needed") or row.get("seeds_with_prompts")
    if not seeds or not query(db, "FROM duckdb_tables() WHERE table_name = 'judge_calls'"):
        return {}
    [each] = query(
        db,
        """WITH ended AS (FROM runs WHERE list_contains(?, arm) AND chosen_step IS NOT NULL),
        calls AS (FROM judge_calls SEMI JOIN ended USING (arm, seed))
        SELECT (SELECT count(*) / count(DISTINCT arm) FROM ended) AS seeds,
            (SELECT coalesce(sum(seconds), 0) FROM steps SEMI JOIN ended USING (arm, seed)) AS train_seconds,
            (SELECT coalesce(sum(eval_seconds), 0) FROM ended) AS eval_seconds,
            (SELECT coalesce(sum(cost_usd), 0) FROM calls WHERE stage = 'train') AS train_usd,
            (SELECT coalesce(sum(cost_usd), 0) FROM calls WHERE stage = 'eval') AS eval_usd,
            (SELECT count(*) FROM calls WHERE cost_usd IS NULL AND input_tokens IS NOT NULL) AS unpriced""",
        list(arms),
    )
    trained = seeds - row["seeds"]
    evaluated = seeds * row["prompts_needed"] / row["prompts"] if row.get("prompts_needed") else trained
    seconds, usd = (
        (trained * each[f"train_{unit}"] + evaluated * each[f"eval_{unit}"]) / each["seeds"]
        for unit in ("seconds", "usd")
    )
    return {"seconds_needed": seconds, "usd_needed": None if each["unpriced"] else usd}


def _pair(
    db: DuckDBPyConnection, config: Row, rule: Rule, arm: str | None, baseline: str | None, seeds: Sequence[int]
) -> _Pairing:
    """Differences over those of `seeds` that both arms have a result for, and the test prompts that they share.

    Seeds with the same weights in both arms are samples of one pair of runs, so their differences are averaged.
    """
    pairs = """SELECT seed, min(seed) OVER (
            PARTITION BY coalesce(a.weights, seed::VARCHAR), coalesce(b.weights, seed::VARCHAR)
        ) AS pair
        FROM runs a JOIN runs b USING (seed)
        WHERE a.arm = $arm AND b.arm = $baseline AND list_contains($seeds, seed)
            AND a.chosen_step IS NOT NULL AND b.chosen_step IS NOT NULL"""
    sides = {"arm": arm, "baseline": baseline}
    [counts] = query(
        db,
        f"""WITH pairs AS ({pairs})
        SELECT count(*) AS seeds, count(DISTINCT pair) AS pairs,
            (SELECT count(*) FILTER (arm = $arm) - count(*) FILTER (arm = $baseline)
                FROM flagged_runs SEMI JOIN pairs USING (seed) WHERE lacks_values) AS more_collapses
        FROM pairs""",
        **sides,
        seeds=list(seeds),
    )
    if not counts["seeds"]:
        return _Pairing(seeds, {}, "no_runs")
    found = query(
        db,
        f"""WITH outcomes AS ({OUTCOMES}),
        merged AS (
            SELECT metric, pair, prompt_id,
                avg(a.value - b.value ORDER BY seed) AS difference, avg(b.value ORDER BY seed) AS level
            FROM outcomes a JOIN outcomes b USING (metric, seed, prompt_id) JOIN ({pairs}) USING (seed)
            WHERE a.arm = $arm AND b.arm = $baseline GROUP BY ALL
        ),
        means AS (SELECT metric, pair, avg(difference ORDER BY prompt_id) AS mean FROM merged GROUP BY ALL)
        SELECT metric, list(pair) AS seeds, list(prompt_id) AS prompts, list(difference) AS differences,
            avg(level ORDER BY pair, prompt_id) AS level,
            (SELECT list((pair, mean) ORDER BY pair) FROM means WHERE metric = merged.metric AND mean NOT NULL) AS means
        FROM merged GROUP BY metric ORDER BY metric""",
        **sides,
        **outcomes_of([arm, baseline], seeds, rule),
    )
    trainers = [[config["arms"][side].get(key) for key in ("judge", "embedder")] for side in (arm, baseline)]
    found = [row for row in found if trainers[0] == trainers[1] or row["metric"] not in _BY_TRAINING_SCORER]
    level = next((row["level"] for row in found if row["metric"] == rule.quality_metric), None)
    columns = {
        "margin": default_margin(rule.quality_metric, level or 0) if rule.margin is None else rule.margin,
        "more_collapses": max(0, counts["more_collapses"]),
    }
    differences = {
        row["metric"]: as_table(row["seeds"], row["prompts"], row["differences"], counts["pairs"]) for row in found
    }
    lack = "unmeasured" if found else "no_shared_prompts"
    by_seed = {row["metric"]: dict(row["means"] or ()) for row in found}
    return _Pairing(seeds, differences, lack, counts["seeds"] - counts["pairs"], by_seed, columns)


def _trained_prompts(db: DuckDBPyConnection, arms: Sequence[str | None]) -> dict[str, int]:
    """For each metric, how many of its test prompts either arm trained on."""
    found = query(
        db,
        """SELECT metric, count(DISTINCT prompt_id) AS prompts
        FROM test_prompt_metrics SEMI JOIN trained_prompts USING (arm, prompt_id)
        WHERE list_contains(?, arm) GROUP BY metric""",
        list(arms),
    )
    return {row["metric"]: row["prompts"] for row in found}
