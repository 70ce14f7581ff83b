"""The look stage: after each round of runs, decides which to add. The decision follows from the stored scores alone."""

import json
import logging
from collections.abc import Iterable

import duckdb

from grpoflow.pipeline.survey import RunName, results_spec
from grpoflow.report.database import add_results
from grpoflow.report.sql import Rows, query
from grpoflow.store.formats import write_record
from grpoflow.store.layout import Store
from grpoflow.store.rounds import look_path, planned_runs
from grpoflow.study.resolved import Study
from grpoflow.system.files import remove

log = logging.getLogger(__name__)


def look(store: Store, number: int) -> None:
    """Store the decision after a round, with the figures that it rests on."""
    study, done = store.study, planned_runs(store, number)
    with duckdb.connect() as db:
        add_results(db, store, done, with_training=False)
        selections = query(db, "FROM selections ORDER BY rowid")
        contrasts = query(db, "FROM contrasts WHERE verdict IS NOT NULL ORDER BY contrast")
    for wanted in (_tuning(study, selections), _first(study, selections), _unsettled(study, contrasts)):
        if added := sorted(study.with_parents(wanted) - set(done)):
            break
    for later in look_path(store, number).parent.glob("[0-9]*.json"):
        if int(later.stem) > number:
            remove(later)
    shown = ("arm", "baseline", "seeds", "estimate", "low", "high", "level", "verdict", "settled")
    tested = [{key: row[key] for key in shown} for row in contrasts if row["planned_seeds"]]
    record = {
        "key": results_spec(store, done).key,
        "added": added,
        "contrasts": tested,
        "sweeps": [row | {"settings": json.loads(row["settings"])} for row in selections],
    }
    write_record(look_path(store, number), record, indent=2)
    for row in tested:
        log.info(
            "look %d: %s against %s is %s after %d seeds",
            number,
            *(row[key] for key in shown[:2]),
            row["verdict"],
            row["seeds"],
        )
    log.info(
        "look %d: %s", number, f"adding {', '.join(f'{a} seed {s}' for a, s in added)}" if added else "no more runs"
    )


def _tuning(study: Study, selections: Rows) -> Iterable[RunName]:
    """The next tuning seed, for the points of each sweep that still has several."""
    alive = [row for row in selections if study.tuning_seeds and row["dropped_after"] is None]
    for row in alive:
        if sum(other["family"] == row["family"] for other in alive) > 1:
            yield from ((row["arm"], seed) for seed in study.tuning_seeds[: row["tried"] + 1])


def _first(study: Study, selections: Rows) -> Iterable[RunName]:
    """The first seeds, for every arm but the points that tuning has passed over."""
    named = {name for contrast in study.contrasts for name in (contrast.arm, contrast.baseline)}
    passed_over = {row["arm"] for row in selections if study.tuning_seeds and not row["best"]} - named
    return ((arm, seed) for arm in study.arms if arm not in passed_over for seed in study.first_seeds)


def _unsettled(study: Study, contrasts: Rows) -> Iterable[RunName]:
    """The next look's seeds, for both arms of each contrast that is not settled."""
    for row in contrasts:
        count = next((count for count in study.looks if count > row["planned_seeds"]), 0)
        if not row["settled"] and row["arm"] and row["baseline"]:
            yield from ((row[side], seed) for side in ("arm", "baseline") for seed in study.seeds[:count])
