"""`grpoflow report`."""

import json
import tempfile
from pathlib import Path

import duckdb

from grpoflow.errors import UserError
from grpoflow.pipeline.survey import Survey
from grpoflow.report.database import fill_database
from grpoflow.report.page import write_report
from grpoflow.report.sql import query
from grpoflow.store.layout import Store
from grpoflow.store.seals import Stored
from grpoflow.store.studies import frozen_path, predecessor
from grpoflow.system.files import remove


def report(store: Store, as_json: bool = False) -> bool:
    """Write the page from a scratch database, since `study.duckdb` is the workflow's. Returns whether a run failed."""
    study = store.study
    if not frozen_path(study.results).exists():
        raise UserError(f"{study.results} holds no results of {study.source} yet")
    if other := predecessor(store):
        raise UserError(f"{study.results} holds the report of {other.source}, which this would replace")
    with tempfile.TemporaryDirectory(prefix="grpoflow-") as folder:
        with duckdb.connect(database := Path(folder, "study.duckdb")) as db:
            fill_database(db, store)
            [runs] = query(db, "SELECT count(chosen_step) AS ended, count(*) AS planned FROM runs")
            found = {
                "verdicts": query(db, "FROM contrasts WHERE verdict NOT NULL ORDER BY contrast"),
                "runs": query(db, "SELECT arm, seed, status, reason, chosen_step, diagnosis FROM runs ORDER BY rowid"),
            }
        partial, is_current = None, ("database",) not in Survey(store).due
        if runs["ended"] < runs["planned"] or (study.has_rounds and not is_current):
            partial = (
                f"{runs['ended']} of the {runs['planned']} runs so far planned have been evaluated to their end. "
                "A verdict can still change, and stopping because of one voids its error rate."
            )
        write_report(database, store.report, partial)
    if not is_current:
        remove(Stored(store.report).seal)  # so that the workflow replaces it
    if as_json:  # JSON has no infinity, which `df` can be
        text = json.dumps({"report": str(store.report), "partial": partial, **found, "failures": store.failed()})
        print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2))
    else:
        print(f"{store.report} is partial. {partial}" if partial else f"The report is {store.report}.")
    return bool(store.failed())
