"""Builds `study.duckdb` from the store, beside its final place, and renames it in."""

import json
import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import duckdb

from grpoflow.config.evaluation import SUITE
from grpoflow.config.rewards import ADDED_CHANNELS
from grpoflow.config.settings import Arm
from grpoflow.core.records import Example, mean_of
from grpoflow.data.overlaps import overlaps, prepared_ids
from grpoflow.report.behaviours import add_behaviours
from grpoflow.report.contrasts import BASE_MODEL, add_contrasts
from grpoflow.report.cost import load_ledger
from grpoflow.report.episodes import episode_columns, insert_completions, make_room_for_user_columns
from grpoflow.report.reasons import add_reasons, suspicion
from grpoflow.report.sql import Rows, insert, query, run_script
from grpoflow.report.states import diagnosis_of, state_of
from grpoflow.stats.metrics import sign_of
from grpoflow.store.artifact import Artifact
from grpoflow.store.cards import note_suspects
from grpoflow.store.formats import read_record
from grpoflow.store.layout import ArmStore, Store
from grpoflow.store.rounds import planned_runs
from grpoflow.store.run import Run
from grpoflow.store.seals import Check, Stored
from grpoflow.study.idle import with_another_trainer
from grpoflow.study.resolved import Study
from grpoflow.study.setups import Setup
from grpoflow.system.files import remove

#: The version of the tables, in `study.format`.
FORMAT = 1
_BY_SCORER = {
    "vendi",
    "unjudged",
    *(name for name, channel in ADDED_CHANNELS.items() if channel.always or channel.metric),
}
_PREFIXES = {"validation": "", "test": "test_"}
_SECOND = "train_"
_OUTCOME = ("final_step", "key", "engine", "trainable_parameters", "peak_memory_gb")


def build_database(store: Store) -> None:
    """A notebook that has the old file open keeps it, and never blocks this."""
    study = store.study
    for torn in study.results.glob(f".{store.database.name}.*"):  # what a killed build left
        remove(torn)
    remove(store.database_spec)
    with Stored(store.database).writing() as draft, duckdb.connect(draft) as db:
        fill_database(db, store)
        runs = query(db, "SELECT arm, list(key) AS keys FROM runs WHERE key NOT NULL GROUP BY arm")
        suspects = {key: why for row in runs if (why := suspicion(db, row["arm"])) for key in row["keys"]}
    note_suspects(store, suspects)


def fill_database(db: duckdb.DuckDBPyConnection, store: Store) -> None:
    """Make every table from what the store holds now."""
    add_results(db, store, planned_runs(store))
    _add_prompts(db, store)
    pairs = query(db, "SELECT arm, baseline FROM contrasts WHERE verdict NOT NULL AND prompts > 0 ORDER BY contrast")
    add_behaviours(db, store.study.arms, [(row["arm"], row["baseline"]) for row in pairs])
    add_reasons(db, _config(store))


def add_results(
    db: duckdb.DuckDBPyConnection, store: Store, runs: Sequence[tuple[str, int]], with_training: bool = True
) -> None:
    """Make the tables, and fill them from these runs. Verdicts need none of the training steps or judge calls."""
    run_script(db, "schema.sql")
    make_room_for_user_columns(db, store.study)
    insert(db, "study", [{"format": FORMAT, "source": str(store.study.source), "config": json.dumps(_config(store))}])
    for name, seed in runs:
        _add_run(db, store, name, seed, with_training)
    for prefix in _PREFIXES.values():
        db.execute(
            f"""INSERT INTO {prefix}metrics SELECT arm, seed, step, metric, avg(value ORDER BY prompt_id),
            count(value), count(*) - count(value) FROM {prefix}prompt_metrics GROUP BY ALL ORDER BY ALL"""
        )
    found, trained = overlaps(store, prepared_ids)
    insert(db, "test_overlaps", list(map(asdict, found)))
    insert(db, "trained_prompts", [{"arm": arm, "prompt_id": each} for arm, ids in trained.items() for each in ids])
    if with_training:
        load_ledger(db, store)
    add_contrasts(db)


def _config(store: Store) -> dict[str, Any]:
    study = store.study
    arms = {name: store.arm(name).config for name in study.arms}
    return {
        **study.model_dump(mode="json", include={"seeds", "contrasts", "comparison", "sweeps", "budget_usd"}),
        **study.model_dump(include={"looks", "tuning_seeds"}, exclude_defaults=True),
        "arms": {name: _settings(store.arm(name).config_of(study.seeds[0])) for name in arms},
        "weights": {name: {} if arm.is_external else arm.reward_weights for name, arm in arms.items()},
        "measured_weights": {name: Setup.measuring(arm).task.channels for name, arm in arms.items()},
        "judged": {name: Setup.measuring(arm).uses_judge for name, arm in arms.items()},
        "command": _command(study),
        "folders": [str(path) for path in (Path.cwd(), study.results.absolute().parent, Path.home())],
    }


def _settings(arm: Arm) -> dict[str, Any]:
    """Those of another trainer's arm leave out what it ignores. Its adapter is known from its files."""
    settings = arm.model_dump(mode="json")
    for block, _, name in (key.partition(".") for key, _ in with_another_trainer(arm) if key != "adapter"):
        (settings[block] if name else settings).pop(name or block)
    return settings | ({"reward": {}} if arm.is_external else {})


def _command(study: Study) -> str:
    source = os.path.relpath(study.source) if study.source.is_relative_to(Path.cwd()) else str(study.source)
    changes = [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in study.overrides.items()
    ]
    return shlex.join(
        ["snakemake", "--cores", "all", "--configfile", source, *(["--config", *changes] if changes else [])]
    )


def _add_run(db: duckdb.DuckDBPyConnection, store: Store, name: str, seed: int, with_training: bool) -> None:
    state, ids = state_of(store, name, seed), {"arm": name, "seed": seed}
    row = {**ids, "status": state.status, "reason": state.reason, "steps": state.steps}
    if run := state.run:
        row |= {"trained_under": state.trained_under, "undeclared_files": ", ".join(run.reads()) or None}
        row["diagnosis"] = diagnosis_of(store, name, state) if with_training else None
        row["settings"] = json.dumps(run.spec.settings)
        row["folder"] = str(run.folder.relative_to(store.common))
        _add_steps(db, run, state.steps if with_training else 0, ids)
        row |= _add_evaluations(db, store.arm(name), seed)
        if run.outcome.exists():
            outcome: dict[str, Any] = read_record(run.outcome) | {"key": run.spec.key}
            row |= {column: outcome.get(column) for column in _OUTCOME}
            if gamed := dict(outcome.get("behaviour", {})):
                insert(db, "behaviours", [ids | gamed | {"suspect": True, "in_training": True, "examples": "[]"}])
            row |= {column: json.dumps(outcome[column]) for column in ("versions", "hardware")}
    insert(db, "runs", [row])


def _add_steps(db: duckdb.DuckDBPyConnection, run: Run, steps: int, ids: dict[str, Any]) -> None:
    records = {step: read_record(run.step_file(step)) for step in range(1, steps + 1)}
    # A step records only the gate reasons that it met.
    unmet = {name: 0.0 for record in records.values() for name in record["figures"] if name.startswith("gate_")}
    insert(db, "steps", [{**ids, **unmet, **record["figures"]} for record in records.values()])
    insert_completions(
        db,
        "rollouts",
        [
            {**ids, "step": n, "group_dropped": False, **row}
            for n, record in records.items()
            for row in record["rollouts"]
        ],
    )
    norms = [
        {**ids, "step": step, "layer": layer, "norm": norm, "step_norm": change}
        for step, record in records.items()
        for layer, (norm, change) in record.get("norms", {}).items()
    ]
    insert(db, "adapter_norms", norms)


def _add_evaluations(db: duckdb.DuckDBPyConnection, arm: ArmStore, seed: int) -> dict[str, Any]:
    """Add a run's samples and metrics, and return what `runs` says of them. Test shows only the chosen step."""
    files = arm.evaluated(seed)
    rows = {(split, step): _evaluated(arm, path, seed, step, split) for (split, step), path in files.items()}
    columns: dict[str, Any] = {}
    if arm.is_evaluated(seed):
        main, steps = arm.store.study.comparison.metric, [step for split, step in files if split == "test"]
        sign = sign_of(str(main), arm.store.study.comparison.better)

        def merit(step: int) -> tuple[float, int]:
            mean = mean_of([row["value"] for row in rows["validation", step][1] if row["metric"] == main])
            return -math.inf if mean is None or arm.config.eval.select == "last" else sign * mean, step

        chosen = max(steps[1:] or steps, key=merit)
        own = [
            (path, *arm.scores(path, split).values())
            for (split, step), path in files.items()
            if not arm.is_untrained(step)
        ]
        seconds = sum(file.read()["seconds"] for paths in own for file in paths)
        columns = {
            "chosen_step": chosen,
            "weights": _weights_id(arm, seed, chosen),
            "eval_seconds": seconds,
            "eval_engine": files["test", chosen].read()["engine"],
        }
    # A tuning seed's result helped to choose its arm, so it is kept out of the test tables.
    tested = () if seed in arm.store.study.tuning_seeds else (0, columns.get("chosen_step"))
    for prefix in _PREFIXES.values():
        shown = [
            pair
            for (split, step), pair in rows.items()
            if (split != "validation" and step in tested if prefix else split == "validation")
        ]
        insert_completions(db, f"{prefix}samples", [row for samples, _ in shown for row in samples])
        insert(db, f"{prefix}prompt_metrics", [row for _, metrics in shown for row in metrics])
    return columns


def _weights_id(arm: ArmStore, seed: int, step: int) -> str:
    """What tells identical policies apart from others. An untrained adapter's random half changes nothing."""
    if step:
        return arm.run(seed).weights_digest(step)
    start = arm.config.init_from
    if start in arm.store.study.arms:
        parent = arm.store.arm(str(start))
        return _weights_id(parent, seed, read_record(parent.run(seed).outcome)["final_step"])
    return arm.run(seed).weights_digest(0) if start else BASE_MODEL


def _evaluated(arm: ArmStore, samples: Artifact, seed: int, step: int, split: str) -> tuple[Rows, Rows]:
    """A checkpoint's samples and metrics. A second scorer adds only what it can differ in."""
    suite = split.removeprefix(SUITE) if split.startswith(SUITE) else None
    scored = {prefix: own.read()["groups"] for prefix, own in arm.scores(samples, split).items()}
    task = arm.measuring.suites.get(split, arm.measuring).task
    sample_rows: Rows = []
    metric_rows: Rows = []
    for index, group in enumerate(samples.read()["groups"]):
        example, main = Example(**group["example"]), scored[""][index]
        place = {"arm": arm.name, "seed": seed, "step": step, "prompt_id": example.id}
        values, metrics = (
            {
                (scorer if scorer == _SECOND else "") + name: value
                for scorer, groups in scored.items()
                for name, value in groups[index][part].items()
                if scorer != _SECOND or name in _BY_SCORER
            }
            for part in ("values", "metrics")
        )
        rows = [
            {
                **place,
                "sample": sample,
                "completion": completion["text"],
                "response": main["responses"] and main["responses"][sample],
                "tokens": len(completion["token_ids"]),
                "truncated": completion["truncated"],
                "gate": main["gates"][sample],
                **(episode_columns(completion["episode"], example, task) if completion.get("episode") else {}),
                **({"suite": suite} if suite else {}),
                **{name: column[sample] for name, column in values.items()},
            }
            for sample, completion in enumerate(group["completions"])
        ]
        metrics["tokens"] = mean_of([row["tokens"] for row in rows])
        sample_rows += rows
        metric_rows += [
            {**place, "metric": f"{suite}/{name}" if suite else name, "value": value} for name, value in metrics.items()
        ]
    return sample_rows, metric_rows


def _add_prompts(db: duckdb.DuckDBPyConnection, store: Store) -> None:
    """The text of every prompt that was trained or evaluated on."""
    import pyarrow.ipc

    prepared = (store.data(setup) for arm in store.study.arms.values() for setup in Setup.all_of(arm))
    folders = {data.arrow.require(Check.SIZES) for data in prepared if data.path.exists()}
    for path in sorted(path for folder in folders for path in folder.glob("*/*.arrow")):
        with pyarrow.ipc.open_stream(path) as reader:
            db.register("split", reader.read_all())
        db.execute(
            """INSERT INTO prompts SELECT id, prompt, nullif(reference, '') FROM split WHERE id IN (
                SELECT prompt_id FROM rollouts UNION SELECT prompt_id FROM samples
                UNION SELECT prompt_id FROM test_samples EXCEPT SELECT prompt_id FROM prompts
            )"""
        )
        db.unregister("split")
