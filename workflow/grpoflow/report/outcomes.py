"""Each run's result on each test prompt, as contrasts and the ranking count it."""

from collections.abc import Sequence
from typing import Any

from grpoflow.stats.decisions import Rule

#: A prompt that an arm trained on is left out. A collapsed run has no value where none of its completions passed.
#: Leaving that out would flatter its arm, so it gets the worst value that any of these runs has.
OUTCOMES = """
    WITH chosen AS (
        SELECT arm, seed, prompt_id, metric, if(isfinite(value), value, NULL) AS value,
            coalesce(lacks_values, false) AND list_contains($deciding, metric) AS is_collapsed
        FROM test_prompt_metrics JOIN runs USING (arm, seed) LEFT JOIN flagged_runs USING (arm, seed)
        ANTI JOIN trained_prompts USING (arm, prompt_id)
        WHERE step = chosen_step AND list_contains($arms, arm) AND list_contains($seeds, seed)
    ),
    worst AS (
        SELECT metric, if(list_contains($lower, metric), max(value), min(value)) AS worst FROM chosen GROUP BY metric
    ),
    applicable AS (SELECT DISTINCT metric, prompt_id, worst FROM chosen JOIN worst USING (metric) WHERE value NOT NULL)
    SELECT arm, seed, prompt_id, metric, coalesce(value, if(is_collapsed, worst, NULL)) AS value
    FROM chosen LEFT JOIN applicable USING (metric, prompt_id)
"""


def outcomes_of(arms: Sequence[str | None], seeds: Sequence[int], rule: Rule) -> dict[str, Any]:
    """The parameters of `OUTCOMES`."""
    deciding = [rule.metric, rule.quality_metric]
    lower = [metric for metric in deciding if rule.sign(metric) < 0]
    return {"arms": list(arms), "seeds": list(seeds), "deciding": deciding, "lower": lower}
