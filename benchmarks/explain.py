"""The time that explaining takes, for a study of the default one's size and for larger ones.

    python benchmarks/explain.py

The completions are made up from the shipped premises. Two arms in three drift from their prompts, as the default's do.
"""

import itertools
import json
import random
import sys
import time
from pathlib import Path

import duckdb

from grpoflow.report.behaviours import add_behaviours
from grpoflow.report.sql import insert, run_script
from grpoflow.study.load import load_study

SECONDS, LINEAR = 60, 1.5
#: Only 64 checkpoints are kept in memory. Past that, a seed's six are read 13 times in all.
REREADING = 13 / 6
PREMISES = [json.loads(line)["prompt"] for line in Path("data/story_prompts.jsonl").read_text().splitlines()]
WORDS = " ".join(PREMISES).split()


def seconds(prompts: int, seeds: int) -> tuple[float, int]:
    """The time, and the number of samples."""
    arms, rng = load_study(Path("config/config.yaml")).arms, random.Random(0)
    with duckdb.connect() as db:
        run_script(db, "schema.sql")
        insert(db, "prompts", [{"prompt_id": str(i), "prompt": text} for i, text in enumerate(PREMISES[:prompts])])
        for ids in ({"arm": arm, "seed": seed} for arm in arms for seed in range(seeds)):
            insert(db, "runs", [ids | {"chosen_step": 10}])
            insert(db, "steps", [ids | {"step": step, "quality": float(step)} for step in range(1, 11)])
            rows = []
            for step, place, sample in itertools.product((0, 10), range(prompts), range(4)):
                own = [] if step and ids["arm"] != "e0" else rng.sample(PREMISES[place].split(), 5)
                said = {"completion": " ".join(own + rng.sample(WORDS, 20)), "tokens": 30, "gate": "pass"}
                rows.append(ids | said | {"step": step, "prompt_id": str(place), "sample": sample})
            insert(db, "test_samples", rows)
        began = time.perf_counter()
        add_behaviours(db, arms, [("e1", "e0"), ("e2", "e0")])
        return time.perf_counter() - began, len(arms) * seeds * prompts * 8


if __name__ == "__main__":
    seconds(4, 1)
    (base, samples), *larger = (seconds(*size) for size in ((24, 4), (384, 4), (24, 64)))
    ratios = [spent / count / (base / samples) for spent, count in larger]
    print(f"{samples:,} samples take {base:.1f} s (must be under {SECONDS})")
    print(f"a sample takes {ratios[0]:.2f} times as long with 16 times the prompts, and {ratios[1]:.2f} with the seeds")
    sys.exit(base > SECONDS or max(ratios[0], ratios[1] / REREADING) > LINEAR)
