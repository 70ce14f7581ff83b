"""Compares two arms where they have had the same steps, tokens or time, since some methods sample more than others.

Only validation prompts are evaluated at every checkpoint, so these comparisons are on those, and give no verdict.
"""

from collections.abc import Sequence
from dataclasses import asdict

from duckdb import DuckDBPyConnection

from grpoflow.report.sql import Rows, as_table, query
from grpoflow.stats.intervals import paired_interval

#: What each step costs. Tokens are all that were sampled, those of dropped groups included.
_COSTS = {
    "steps": "SELECT arm, seed, step, 1 AS cost FROM steps",
    "tokens": "SELECT arm, seed, step, sum(tokens) AS cost FROM rollouts WHERE arm IN ($1, $2) GROUP BY ALL",
    "seconds": "SELECT arm, seed, step, seconds AS cost FROM steps",
}
_AT_BUDGET = """
    WITH costs AS ({costs}),
    curves AS (
        FROM prompt_metrics ANTI JOIN trained_prompts USING (arm, prompt_id)
        WHERE arm IN ($1, $2) AND list_contains($3, seed) AND metric = $4
    ),
    spent AS (
        SELECT p.arm, p.seed, p.step, coalesce(sum(c.cost ORDER BY c.step), 0) AS spent
        FROM (SELECT DISTINCT arm, seed, step FROM curves) p
        LEFT JOIN costs c ON c.arm = p.arm AND c.seed = p.seed AND c.step <= p.step GROUP BY ALL
    ),
    budgets AS (
        SELECT seed, min(total) AS budget FROM (SELECT arm, seed, max(spent) AS total FROM spent GROUP BY ALL)
        GROUP BY seed HAVING count(*) = 2 AND min(total) > 0
    ),
    around AS (
        SELECT arm, seed, budget,
            max(step) FILTER (spent <= budget) AS before, max(spent) FILTER (spent <= budget) AS low,
            min(step) FILTER (spent >= budget) AS after, min(spent) FILTER (spent >= budget) AS high
        FROM spent JOIN budgets USING (seed) GROUP BY arm, seed, budget
    ),
    interpolated AS (
        SELECT r.arm, r.seed, a.prompt_id, budget,
            if(high = low, a.value, a.value + (b.value - a.value) * (budget - low) / (high - low)) AS value
        FROM around r
        JOIN curves a ON a.arm = r.arm AND a.seed = r.seed AND a.step = r.before
        JOIN curves b ON b.arm = r.arm AND b.seed = r.seed AND b.step = r.after AND b.prompt_id = a.prompt_id
    )
    SELECT list(seed) AS seeds, list(prompt_id) AS prompts, list(a.value - b.value) AS differences,
        avg(a.budget::DOUBLE ORDER BY seed, prompt_id) AS budget
    FROM interpolated a JOIN interpolated b USING (seed, prompt_id) WHERE a.arm = $1 AND b.arm = $2
"""


def equal_cost_rows(
    db: DuckDBPyConnection, arm: str, baseline: str, seeds: Sequence[int], metric: str, level: float
) -> Rows:
    """A row for each kind of cost.

    For each seed the budget is what the cheaper of the two runs spent in all. The other run's value at that budget is
    interpolated, prompt by prompt, between its evaluated checkpoints on either side.
    """
    rows = []
    for cost, costs in _COSTS.items():
        [found] = query(db, _AT_BUDGET.format(costs=costs), arm, baseline, list(seeds), metric)
        table = as_table(found["seeds"], found["prompts"], found["differences"]) if found["seeds"] else None
        if table is not None and (interval := paired_interval(table, level)):
            shown = {key: value for key, value in asdict(interval).items() if key not in ("se", "df", "p")}
            rows.append({"metric": metric, "cost": cost, "budget": found["budget"], **shown})
    return rows
