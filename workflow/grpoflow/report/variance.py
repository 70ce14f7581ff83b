"""Where a contrast's variance comes from, and whether more seeds, prompts or samples are the best buy."""

from collections.abc import Sequence

from duckdb import DuckDBPyConnection

from grpoflow.core.records import Floats
from grpoflow.report.sql import query, quoted
from grpoflow.stats.decisions import Row
from grpoflow.stats.intervals import variance_split

#: A group's samples share in these values, so their spread within it says little of its mean's.
_OF_GROUPS = ("deviation", "coverage", "darling")
#: Samples need no new data, so they are advised when they narrow the interval nearly as cheaply as prompts would.
_PROMPTS_SURCHARGE = 1.1


def variance_columns(
    db: DuckDBPyConnection, arms: Sequence[str | None], seeds: Sequence[int], metric: str, differences_SP: Floats
) -> Row:
    """The best buy is the one whose doubling gives the least product of the runs' seconds and the squared width."""
    if not (split := variance_split(differences_SP, _sampling_variance(db, arms, seeds, metric))):
        return {}
    [spent] = query(
        db,
        """SELECT (SELECT coalesce(sum(seconds), 0) FROM steps WHERE list_contains($arms, arm)) AS training,
            (SELECT coalesce(sum(eval_seconds), 0) FROM runs WHERE list_contains($arms, arm)) AS evaluation""",
        arms=list(arms),
    )
    # Without a time for training, as in a table of scores, the three count as equally dear.
    more = spent["evaluation"] / sum(spent.values()) if spent["training"] else 1.0
    prices = {"seeds": 2.0, "prompts": (1 + more) * _PROMPTS_SURCHARGE, "samples": 1 + more}
    best = min(split, key=lambda name: prices[name] * split[name][1] ** 2)
    shares = {f"{name}_share": share for name, (share, _) in split.items()}
    return shares | {"buy_next": best, "width_if_bought": split[best][1]}


def _sampling_variance(
    db: DuckDBPyConnection, arms: Sequence[str | None], seeds: Sequence[int], metric: str
) -> float | None:
    """The mean variance of a prompt's paired difference over its samples, if the metric is a mean over those."""
    name = {"accuracy": "correct"}.get(metric, metric)
    if name not in db.table("test_samples").columns or name.endswith(_OF_GROUPS):
        return None
    difference = f"a.{quoted(name)}::DOUBLE - b.{quoted(name)}::DOUBLE"
    [row] = query(
        db,
        f"""WITH chosen AS (
            SELECT samples.* FROM test_samples samples JOIN runs USING (arm, seed)
            WHERE step = chosen_step AND suite IS NULL AND list_contains(?, seed)
        ),
        pairs AS (
            SELECT seed, prompt_id, var_samp({difference} ORDER BY sample) / count({difference}) AS variance
            FROM chosen a JOIN chosen b USING (seed, prompt_id, sample) WHERE a.arm = ? AND b.arm = ? GROUP BY ALL
        )
        SELECT avg(variance ORDER BY seed, prompt_id) AS variance FROM pairs""",
        list(seeds),
        *arms,
    )
    return None if row["variance"] is None else float(row["variance"])
