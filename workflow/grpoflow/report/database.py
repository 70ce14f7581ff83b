"""Builds `study.duckdb` from the store, beside its final place, and renames it in."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from grpoflow.core.files import read_record, remove, staged
from grpoflow.core.records import mean_of
from grpoflow.core.store import Store
from grpoflow.data.prepare import arrow_folder
from grpoflow.evaluate.statistics import paired_interval
from grpoflow.report.cost import load_ledger
from grpoflow.report.sql import Rows, insert, query, run_script
from grpoflow.report.states import state_of

#: The version of the tables, in `study.format`.
FORMAT = 1
_OPINIONS = {"quality", "deviation", "coverage", "vendi", "unjudged"}


def build_database(store: Store) -> None:
    """A notebook that has the old file open keeps it, and never blocks this."""
    study = store.study
    for torn in study.results.glob(f".{store.database.name}.*"):  # what a killed build left
        remove(torn)
    with staged(store.database) as draft, duckdb.connect(draft) as db:
        run_script(db, "schema.sql")
        config = study.model_dump_json(include={"seeds", "arms", "contrasts", "budget_usd"})
        insert(db, "study", [{"format": FORMAT, "source": str(study.source), "config": config}])
        for name, seed in study.runs:
            _add_run(db, store, name, seed)
        _add_prompts(db, store)
        db.execute(
            """INSERT INTO metrics SELECT arm, seed, step, metric, avg(value ORDER BY prompt_id), count(value),
            count(*) - count(value) FROM prompt_metrics GROUP BY ALL ORDER BY ALL"""
        )
        for contrast in study.contrasts:
            insert(db, "contrasts", list(_contrasts(db, contrast.arm, contrast.baseline)))
        load_ledger(db, store)


def _add_run(db: duckdb.DuckDBPyConnection, store: Store, name: str, seed: int) -> None:
    state, ids = state_of(store, name, seed), {"arm": name, "seed": seed}
    row = {**ids, "status": state.status, "reason": state.reason, "steps": state.steps}
    if not state.run:
        insert(db, "runs", [row])
        return
    arm, run = store.arm(name), state.run
    evaluated = arm.evaluated(seed)
    if run.outcome.exists():
        outcome = read_record(run.outcome)
        row |= {column: outcome[column] for column in ("final_step", "key", "engine")}
        row |= {column: json.dumps(outcome[column]) for column in ("versions", "hardware")}
        if last := evaluated.get(outcome["final_step"]):
            row["eval_engine"] = read_record(last)["engine"]
    insert(db, "runs", [row])

    records = [read_record(run.step_file(step)) for step in range(1, state.steps + 1)]
    insert(db, "steps", [{**ids, **record["figures"]} for record in records])
    rollouts = [{**ids, "step": record["figures"]["step"], **row} for record in records for row in record["rollouts"]]
    insert(db, "rollouts", rollouts)

    samples: Rows = []
    metrics: Rows = []
    for step, path in evaluated.items():
        for prompt_samples, prompt_metrics in _evaluated(path, arm.scores(path), {**ids, "step": step}):
            samples += prompt_samples
            metrics += prompt_metrics
    insert(db, "samples", samples)
    insert(db, "prompt_metrics", metrics)


def _evaluated(samples: Path, scores: dict[str, Path], ids: dict[str, Any]) -> Iterator[tuple[Rows, Rows]]:
    """Each prompt's samples and metrics. A second opinion adds only what it can differ in."""
    opinions = {prefix: read_record(path)["groups"] for prefix, path in scores.items()}
    for index, group in enumerate(read_record(samples)["groups"]):
        place = {**ids, "prompt_id": group["prompt_id"]}
        values, metrics = (
            {
                prefix + name: value
                for prefix, groups in opinions.items()
                for name, value in groups[index][part].items()
                if not prefix or name in _OPINIONS
            }
            for part in ("values", "metrics")
        )
        rows = [
            {
                **place,
                "sample": sample,
                "completion": completion["text"],
                "tokens": completion["tokens"],
                "gate": opinions[""][index]["gates"][sample],
                **{name: column[sample] for name, column in values.items()},
            }
            for sample, completion in enumerate(group["completions"])
        ]
        metrics["tokens"] = mean_of([row["tokens"] for row in rows])
        yield rows, [{**place, "metric": name, "value": value} for name, value in metrics.items()]


def _add_prompts(db: duckdb.DuckDBPyConnection, store: Store) -> None:
    """The text of every prompt that was trained or evaluated on."""
    import pyarrow.ipc

    folders = {arrow_folder(store, name) for name in store.study.arms}
    for path in sorted(path for folder in folders for path in folder.glob("*/*.arrow")):
        with pyarrow.ipc.open_stream(path) as reader:
            db.register("split", reader.read_all())
        db.execute(
            """INSERT INTO prompts SELECT id, prompt FROM split WHERE id IN
            (SELECT prompt_id FROM rollouts UNION SELECT prompt_id FROM samples EXCEPT SELECT prompt_id FROM prompts)"""
        )
        db.unregister("split")


def _contrasts(db: duckdb.DuckDBPyConnection, arm: str, baseline: str) -> Iterator[dict[str, Any]]:
    """Each metric's paired difference between the two arms' results, on the validation prompts."""
    pairs = query(
        db,
        """WITH final AS (FROM prompt_metrics JOIN runs USING (arm, seed) WHERE step = final_step)
        SELECT metric, seed, prompt_id, a.value - b.value AS difference
        FROM final a JOIN final b USING (metric, seed, prompt_id) WHERE a.arm = ? AND b.arm = ? ORDER BY ALL""",
        arm,
        baseline,
    )
    for metric, rows in itertools.groupby(pairs, lambda row: row["metric"]):
        by_seed = itertools.groupby(rows, lambda row: row["seed"])
        differences = np.array([[row["difference"] for row in seed] for _, seed in by_seed], dtype=np.float64)
        if interval := paired_interval(differences):
            yield {"arm": arm, "baseline": baseline, "metric": metric, **asdict(interval)}
