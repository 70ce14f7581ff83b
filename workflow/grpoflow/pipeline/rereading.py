"""Finds the stored splits that an older reader misread, for tasks that have no verifier.

Few such files were misread, so marking all their runs would hide the ones that matter.
"""

from contextlib import suppress

from grpoflow.errors import UserError
from grpoflow.pipeline.screening import entries_of
from grpoflow.store.formats import Damaged, write_record
from grpoflow.store.identity import READER_VERSION
from grpoflow.store.layout import ArmStore, Store


def compare_readers(store: Store) -> list[str]:
    """Read the data of older splits again, once, and note whether the rows differ. Returns a warning if they do."""
    warnings: list[str] = []
    for arm in map(store.arm, store.study.arms):
        with suppress(Damaged):  # the survey names the file
            is_older = arm.data.record.get("reader", 1) < READER_VERSION and not arm.had_first_reader
            if is_older and arm.was_misread is None:
                write_record(arm.rereading, {"misread": not _is_read_alike(arm)})
                if arm.was_misread:
                    warnings.append(
                        f"an older reader misread {arm.setup.task.data_name}. The stored splits and runs are kept "
                        f"and marked; delete {arm.data.folder} to train on the rows that `grpoflow data` shows"
                    )
    return warnings


def _is_read_alike(arm: ArmStore) -> bool:
    """Whether today's reader gives every stored row."""
    stored = [example for split in arm.data.record["counts"] for example in arm.data.examples(split)]
    try:
        return {entry.example for entry in entries_of(arm.store, arm.setup)}.issuperset(stored)
    except UserError:  # today's reader refuses the file
        return False
