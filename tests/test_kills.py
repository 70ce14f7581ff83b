"""SIGKILL at 20 seeded moments, all through the DAG: `make test-slow ARGS='-s tests/test_kills.py'`."""

import random
import time

import pytest

from harness import wait_for

TABLES = ("runs", "steps", "rollouts", "samples", "metrics", "prompt_metrics", "contrasts")
REPEATABLE = "COLUMNS(lambda c: c NOT LIKE '%seconds' AND c <> 'peak_memory_gb')"
MOMENTS = ["sampling", "saving"] * 5 + ["evaluating"] * 3 + ["scoring"] * 3 + ["database"] * 4


@pytest.mark.slow
def test_twenty_kills_change_nothing(project, twin):
    for each in (project, twin):
        each.write_prompts(
            [
                f"cat {word} dog"
                for word in ["the", "a", "king", "river", "moon", "door", "old", "small", "blue", "quiet"]
            ]
        )
        each.edit(train={"steps": 60, "learning_rate": 0.002, "beta": 0.02}, adapter={"dropout": 0.05})
        each.edit(arms={"same": {}}, eval={"samples": 32}, resources={"memory_gb": 1e6}, guardrail={"enabled": False})
    run, chance = project.prepare().arm("e0").run(42), random.Random(0)

    def count(pattern):
        return sum(1 for _ in project.results.glob(pattern))

    for moment in MOMENTS:
        step = run.steps_done() + chance.randint(2, 4)
        samples, scores = count("store/samples/*/samples.json") + 2, count("store/scores/*/scores.json") + 2
        drafts = set(project.results.glob(".study.duckdb*"))
        reached, within = {
            "sampling": (run.step_file(step).exists, 0.05),
            "saving": (run.step_file(step + step % 2).exists, 0.0),
            "evaluating": (lambda n=samples: count("store/samples/*/samples.json") >= n, 0.1),
            "scoring": (lambda n=scores: count("store/scores/*/scores.json") >= n, 0.1),
            "database": (lambda old=drafts: set(project.results.glob(".study.duckdb*")) - old, 0.5),
        }[moment]
        with project.running() as controller:
            wait_for(reached, 300, every=0.002)
            time.sleep(chance.uniform(0, within))
            assert controller.poll() is None
        print(f"killed while {moment}: {run.steps_done()} steps, {count('store/runs/**/.*.draft')} drafts left")

    project.snakemake()
    twin.run()
    assert project.adapter() == twin.adapter()
    assert project.records() == twin.records()
    for table in TABLES:
        query = f"SELECT {REPEATABLE} FROM {table} ORDER BY ALL"
        assert project.sql(query) == twin.sql(query), table
    assert project.sql("SELECT count(*) FROM rollouts") == [(2 * 60 * 16,)]
    assert not count(".*.draft*")
