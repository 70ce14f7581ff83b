"""Marks the results that no longer show the study as it is, until a job replaces them."""

import html
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from grpoflow.errors import UserError
from grpoflow.pipeline.survey import Survey
from grpoflow.store.formats import Damaged
from grpoflow.store.layout import Store
from grpoflow.store.published import OUTDATED, left_over
from grpoflow.store.seals import Check, Stored
from grpoflow.system.files import remove, share, staged

_BANNER = re.compile(r'<main>(<p class="warning" id="outdated">.*?</p>)?')


def mark_report(store: Store, reason: str) -> None:
    """Put `reason` at the top of the report, beside its exports, and in the database's `study.outdated`."""
    remove(store.database_spec)
    sound = [path for path in (store.report, store.database) if not Stored(path).damage(Check.SIZES)]
    if store.report.exists():
        banner = f'<main><p class="warning" id="outdated"><b>This report is out of date.</b> {html.escape(reason)}</p>'
        page = _BANNER.sub(lambda _: banner, store.report.read_text(encoding="utf-8", errors="replace"), count=1)
        with staged(store.report) as draft:
            draft.write_text(page, encoding="utf-8")
    if store.exports.is_dir():
        _mark(store.exports, f"These files are out of date. {reason}")
    if store.database.exists():
        import duckdb

        # A notebook may hold the database open, so a copy is marked. One that does not open can mislead nobody.
        with staged(store.database) as draft:
            shutil.copyfile(store.database, draft)
            with suppress(duckdb.CatalogException, duckdb.IOException), duckdb.connect(draft) as db:
                db.execute("ALTER TABLE study ADD COLUMN IF NOT EXISTS outdated VARCHAR")
                db.execute("UPDATE study SET outdated = ?", [reason])
    for path in sound:
        remove(Stored(path).seal)
        Stored(path).record()


def mark_folders(store: Store, survey: Survey) -> list[str]:
    """Mark each published folder that is not current, and return a warning about those newly left over."""
    study, warnings = store.study, []
    folders: dict[tuple[object, ...], Path] = {("final", arm): study.results / arm for arm in study.arms}
    folders |= {("publish", *run): store.published(*run) for run in study.runs}
    for job, folder in folders.items():
        if (folder / "final").exists() and job in survey.due:
            _mark(folder, f"This result is out of date: {study.source} has changed, and has not yet replaced it.")
        else:
            remove(folder / OUTDATED)
    for folder in left_over(store):
        if not (folder / OUTDATED).exists():
            warnings.append(f"{folder} is no longer part of {study.source}; `grpoflow prune` can delete it")
        for each in (folder, *folder.glob("seed-*/")):
            _mark(each, f"This result is not part of {study.source}, the study that last ran in these results.")
    return warnings


def _held(store: Store) -> Path:
    return store.root / ".held.duckdb"


def hold_database(store: Store) -> None:
    """Snakemake deletes the database before it runs the job that builds it, and that job may fail."""
    remove(_held(store))
    if store.database.exists():
        share(store.database, _held(store))


def release_database(store: Store) -> None:
    """Put the database back if no job has replaced it."""
    if _held(store).exists() and not store.database.exists():
        _held(store).rename(store.database)
        with suppress(UserError):  # the job may have failed for want of room
            mark_report(store, "The job that was to replace it failed.")
    remove(_held(store))


def report_partly(store: Store) -> None:
    """After a failure, report on what there is. An earlier report is always replaced, or it would pass for this one."""
    if store.failure("database").exists() or store.failure("report").exists():
        return
    if store.database.exists() or store.report.exists() or any(_is_evaluated(store, *run) for run in store.study.runs):
        from grpoflow.report.database import build_database
        from grpoflow.report.page import write_report

        try:
            build_database(store)
            write_report(store.database, store.report)
        except UserError as error:
            print(f"error: the report could not be brought up to date: {error}", file=sys.stderr)
            mark_report(store, "The run that was to replace it failed.")
        else:
            print(f"{store.report} covers the runs that ended, and names the others.", file=sys.stderr)


def _is_evaluated(store: Store, name: str, seed: int) -> bool:
    with suppress(Damaged):
        return (arm := store.arm(name)).is_ready and arm.is_evaluated(seed)
    return False


def _mark(folder: Path, text: str) -> None:
    if not (folder / OUTDATED).exists() or (folder / OUTDATED).read_bytes() != f"{text}\n".encode():
        with staged(folder / OUTDATED) as draft:
            draft.write_text(f"{text}\n", encoding="utf-8")
