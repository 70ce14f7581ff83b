"""Where each contrast's difference comes from, and the sentence that says so."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from duckdb import DuckDBPyConnection

from grpoflow.explain.changes import describe
from grpoflow.report.sql import Rows, as_table, query, quoted
from grpoflow.report.wording import count, figure, phrase
from grpoflow.stats.intervals import paired_interval

Row = dict[str, Any]

#: A completion has finished in due form if it has passed its gates, or its verifier could read an answer.
_FINISHED = """NOT coalesce(truncated, false) AND gate IN (
    'pass', 'wrong', 'wrong_numbers', 'unmet', 'schema', 'undefined', 'error', 'exited', 'timeout', 'unsupported'
)"""
#: These belong to a prompt's completions together, though the tables have a column of the name.
_OF_GROUPS = ("deviation", "coverage")
_CHOSEN = """FROM {table} JOIN runs USING (arm, seed) ANTI JOIN trained_prompts USING (arm, prompt_id)
    WHERE step = chosen_step AND arm IN ($arm, $baseline) AND list_contains($seeds, seed)"""


def add_reasons(db: DuckDBPyConnection, config: Mapping[str, Any]) -> None:
    """Fill in the main row of each contrast."""
    for main in query(db, "FROM contrasts WHERE verdict IS NOT NULL ORDER BY contrast"):
        sides = {"arm": main["arm"], "baseline": main["baseline"], "seeds": config["seeds"][: main["planned_seeds"]]}
        suspects = [found for side in ("arm", "baseline") if (found := suspicion(db, main[side], sides["seeds"]))]
        columns: Row = {"suspect": bool(suspects)}
        if main["prompts"]:
            ours, theirs = (
                _sample_value(db, main["metric"], config["measured_weights"][main[side]])
                for side in ("arm", "baseline")
            )
            value = ours and theirs and f"if(arm = $arm, {ours}, {theirs})"
            columns |= (_split(db, sides, main["metric"], value) if value else {}) | _clean(db, sides, main, value)
        columns["why"] = _why(db, main | columns, suspects, sides["seeds"])
        changes = ", ".join(f"{name} = ?" for name in columns)
        db.execute(
            f"UPDATE contrasts SET {changes} WHERE contrast = ? AND verdict NOT NULL",
            [*columns.values(), main["contrast"]],
        )


def suspicion(db: DuckDBPyConnection, arm: str | None, seeds: Sequence[int] | None = None) -> str | None:
    """A clause about the suspect behaviour that most of an arm's seeds have, if any has one."""
    found = query(
        db,
        """SELECT kind, detail, avg(before) AS before, avg(after) AS after, count(DISTINCT seed) AS seeds,
            bool_and(in_training) AS in_training
        FROM behaviours WHERE suspect AND arm = $1 AND ($2 IS NULL OR list_contains($2, seed))
        GROUP BY kind, detail ORDER BY seeds DESC, min(rowid) LIMIT 1""",
        arm,
        None if seeds is None else list(seeds),
    )
    for row in found:
        shown = describe(row["kind"], row["detail"], row["before"], row["after"])
        stopped = ", until the guardrail stopped it" if row["in_training"] else ""
        return f"{arm} is suspect, since its reward rose under {count(row['seeds'], 'seed')} while {shown}{stopped}"
    return None


def _sample_value(db: DuckDBPyConnection, metric: str, weights: Mapping[str, float]) -> str | None:
    """SQL for one completion's value of a metric, if it has one. `weights` are those of the metric `reward`."""
    columns, name = db.table("test_samples").columns, metric.rpartition("/")[2]
    if metric == "reward":
        terms = [f"{weight!r} * coalesce({quoted(each)}, 0)" for each, weight in weights.items() if each in columns]
        return " + ".join(terms) or None
    name = {"accuracy": "correct"}.get(name, name)
    return (
        f"{quoted(name)}::DOUBLE"
        if name in columns and name not in _OF_GROUPS and not metric.startswith("accuracy/")
        else None
    )


def _samples(metric: str) -> tuple[str, Row]:
    return _CHOSEN.format(table="test_samples") + " AND suite IS NOT DISTINCT FROM $suite", {
        "suite": metric.rpartition("/")[0] or None
    }


def _split(db: DuckDBPyConnection, sides: Row, metric: str, value: str) -> Row:
    """Kitagawa's decomposition into the part from finishing more often, and that from what is then written."""
    samples, suite = _samples(metric)
    found = query(
        db,
        f"""WITH own AS (SELECT arm, seed, prompt_id, {value} AS value, {_FINISHED} AS finished {samples}),
        paired AS (FROM own WHERE value NOT NULL QUALIFY count(DISTINCT arm) OVER (PARTITION BY seed, prompt_id) = 2)
        SELECT arm, avg(value ORDER BY value) AS mean, avg(finished::INTEGER) AS share,
            avg(value ORDER BY value) FILTER (finished) AS done,
            avg(value ORDER BY value) FILTER (NOT finished) AS undone
        FROM paired GROUP BY arm ORDER BY arm = $baseline""",
        **sides,
        **suite,
    )
    if len(found) < 2:
        return {}
    ours, theirs = found
    done, undone = ([row[key] for row in found if row[key] is not None] or [0.0] for key in ("done", "undone"))
    finishing = (ours["share"] - theirs["share"]) * (sum(done) / len(done) - sum(undone) / len(undone))
    return {"from_finishing": finishing, "from_content": ours["mean"] - theirs["mean"] - finishing}


def _clean(db: DuckDBPyConnection, sides: Row, main: Row, value: str | None) -> Row:
    """The difference among completions with no suspect behaviour. For a metric of whole groups, among such groups."""
    samples, given = _samples(main["metric"])
    if given["suite"] or not query(
        db, "FROM suspect_samples WHERE arm IN (?, ?) LIMIT 1", main["arm"], main["baseline"]
    ):
        return {f"clean_{name}": main[name] for name in ("estimate", "low", "high")}
    if value:
        own = f"""SELECT arm, seed, prompt_id, avg({value} ORDER BY sample) AS value
            FROM (SELECT test_samples.* {samples})
            ANTI JOIN suspect_samples USING (arm, seed, prompt_id, sample) GROUP BY ALL"""
    else:
        given = {"metric": main["metric"]}
        chosen = _CHOSEN.format(table="test_prompt_metrics")
        own = f"""FROM (SELECT arm, seed, prompt_id, value {chosen} AND metric = $metric)
            ANTI JOIN suspect_samples USING (arm, seed, prompt_id)"""
    [found] = query(
        db,
        f"""WITH own AS ({own})
        SELECT list(seed) AS seeds, list(prompt_id) AS prompts, list(a.value - b.value) AS differences
        FROM own a JOIN own b USING (seed, prompt_id) WHERE a.arm = $arm AND b.arm = $baseline""",
        **sides,
        **given,
    )
    table = as_table(found["seeds"], found["prompts"], found["differences"]) if found["seeds"] else None
    interval = None if table is None else paired_interval(table, main["level"])
    return {f"clean_{name}": getattr(interval, name, None) for name in ("estimate", "low", "high")}


def _why(db: DuckDBPyConnection, main: Row, suspects: list[str], seeds: Sequence[int]) -> str:
    if not main["prompts"]:
        clauses = [*suspects, "the arms have no results to compare"]
    elif suspects:
        clauses = [*suspects, _among_clean(main)]
    else:
        stalled = (_stalled(db, main[side], seeds) for side in dict.fromkeys(("arm", "baseline")))
        differs = main["low"] is not None and main["low"] * main["high"] > 0
        sources = [_source(main), _pass_at_k(db, main)] if differs else []
        clauses = list(filter(None, (*stalled, *sources)))
        clauses += [] if len(clauses) > 1 else filter(None, [_habit(db, main, seeds)])
    sentence = "; ".join(clauses) or "no change in the completions sets the arms apart"
    starts_with_name = any(sentence.startswith(f"{main[side]} ") for side in ("arm", "baseline"))
    return f"{sentence if starts_with_name else sentence[0].upper() + sentence[1:]}."


def _among_clean(main: Row) -> str:
    if main["clean_estimate"] is None:
        return "too few completions are free of that to compare"
    bounds = (
        "" if main["clean_low"] is None else f" ({figure(main['clean_low'], '+')} to {figure(main['clean_high'], '+')})"
    )
    return f"without such completions the difference is {figure(main['clean_estimate'], '+')}{bounds}"


def _stalled(db: DuckDBPyConnection, arm: str, seeds: Sequence[int]) -> str | None:
    """A diagnosis that more than half of an arm's seeds share."""
    found = query(
        db,
        """SELECT split_part(diagnosis, ':', 1) AS word, count(*) AS seeds FROM runs
        WHERE arm = ? AND list_contains(?, seed) AND diagnosis NOT NULL GROUP BY word ORDER BY seeds DESC, word""",
        arm,
        list(seeds),
    )
    return f"{arm} did not learn ({found[0]['word']})" if found and 2 * found[0]["seeds"] > len(seeds) else None


def _source(main: Row) -> str | None:
    if main.get("from_finishing") is None or not (whole := main["from_finishing"] + main["from_content"]):
        return None
    share = main["from_finishing"] / whole
    content = "being right once finished" if main["metric"].endswith("accuracy") else "what finished completions say"
    if 0.1 < share < 0.9:
        return f"{share:.0%} of the difference comes from finishing in due form, and the rest from {content}"
    return f"the difference comes from {content if share <= 0.1 else 'finishing in due form'}"


def _pass_at_k(db: DuckDBPyConnection, main: Row) -> str | None:
    """A gain in accuracy with none in pass@k means surer answers to the same problems."""
    if not main["metric"].endswith("accuracy") or main["estimate"] < 0:
        return None
    pattern = re.escape(main["metric"].removesuffix("accuracy")) + r"pass@\d+"
    rows: Rows = query(
        db, "FROM contrasts WHERE contrast = ? AND regexp_full_match(metric, ?)", main["contrast"], pattern
    )
    if not (row := max(rows, key=lambda row: int(row["metric"].rpartition("@")[2]), default=None)):
        return None
    outcome = "rose too" if row["low"] is not None and row["low"] > 0 else "is not shown to rise with pass@1"
    return f"{phrase(row['metric'])} {outcome} ({figure(row['estimate'], '+')})"


def _habit(db: DuckDBPyConnection, main: Row, seeds: Sequence[int]) -> str | None:
    """The behaviour in which the arm differs from its baseline under most seeds, and under more than half."""
    [untrained] = query(db, "SELECT bool_and(chosen_step = 0) AS is_so FROM runs WHERE arm = ?", main["baseline"])
    found = query(
        db,
        """SELECT kind, detail, avg(before) AS before, avg(after) AS after FROM behaviours
        WHERE arm = ? AND baseline IS NOT DISTINCT FROM ? AND list_contains(?, seed)
        GROUP BY kind, detail, behaviours.after > behaviours.before
        HAVING 2 * count(*) > ? ORDER BY count(*) DESC, min(rowid) LIMIT 1""",
        *(main["arm"], None if untrained["is_so"] else main["baseline"], list(seeds), len(seeds)),
    )
    for row in found:
        shown = describe(row["kind"], row["detail"], row["before"], row["after"], main["baseline"])
        return f"in {main['arm']}, {shown}"
    return None
