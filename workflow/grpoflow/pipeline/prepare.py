"""The prepare stage: writes a task's splits as Arrow that `datasets` opens, and the record of what they hold."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path

from grpoflow.core.records import Example
from grpoflow.data.entries import sources_of
from grpoflow.pipeline.screening import splits_of
from grpoflow.pipeline.survey import preparation
from grpoflow.store.artifact import contents
from grpoflow.store.formats import Damaged, read_record
from grpoflow.store.identity import READER_VERSION
from grpoflow.store.layout import Store
from grpoflow.study.setups import Setup
from grpoflow.system.hashing import digest, file_digest, folder_digest
from grpoflow.system.locks import lease
from grpoflow.system.reads import changed_error
from grpoflow.tasks.checked import runs_code

log = logging.getLogger(__name__)

_DROPS_SHOWN = 20


def prepare(store: Store, setup: Setup) -> None:
    """Write the splits, and a hash of each for the later stages' specs. No newer reader reads stored splits again."""
    data = store.data(setup)
    with lease(data.folder):
        is_recorded = data.stored.restore()
        if is_recorded and data.arrow.restore(store.study.results / "data"):
            return
        splits = splits_of(store, setup)
        for path in (source for source, _ in sources_of(setup.task) if isinstance(source, str)):
            if (folder_digest if Path(path).is_dir() else file_digest)(Path(path)) != store.study.data_digests[path]:
                raise changed_error(path)
        store.refuse_changed_model(setup.model)
        held = {split: contents(examples) for split, examples in splits.examples.items()}
        rows, before = digest(held), read_record(data.path) if is_recorded else {}
        if before.get("rows", rows) != rows:
            cause = "today's reader reads other rows from the data, so it cannot be rebuilt"
            raise Damaged(
                data.arrow.path, f"{cause}; restore it, or delete {data.folder} to train again on today's rows"
            )
        data.spec.write(data.folder)
        with data.arrow.writing() as draft:
            _write_arrow(splits.examples, rows, draft)
        counts = {split: len(examples) for split, examples in splits.examples.items()}
        code = runs_code(setup.task, (example for examples in splits.examples.values() for example in examples))
        hashes = {
            "rows": rows,
            "digests": {split: digest(own) for split, own in held.items()},
            "reader": READER_VERSION,
        }
        named = {"dropped": splits.dropped, "warnings": [*splits.summary, *splits.warnings]}
        data.write(before | {**hashes, "counts": counts, "runs_code": code, **named}, indent=2)
    for line in (*splits.dropped[:_DROPS_SHOWN], *named["warnings"][:_DROPS_SHOWN]):
        log.warning("%s", line)
    log.info("prompts: %s; %d dropped, all named in %s", counts, len(splits.dropped), data.path)


def _write_arrow(splits: Mapping[str, Sequence[Example]], fingerprint: str, folder: Path) -> None:
    """Every column is text. Without a fingerprint, `datasets` would copy the whole table to make one."""
    import pyarrow
    from datasets import Dataset, DatasetDict

    def table(examples: Sequence[Example]) -> pyarrow.Table:
        return pyarrow.table({each.name: [getattr(row, each.name) for row in examples] for each in fields(Example)})

    parts = {split: Dataset(table(rows), fingerprint=f"{fingerprint}-{split}") for split, rows in splits.items()}
    DatasetDict(parts).save_to_disk(folder)


def sized(store: Store, sparing: bool = False) -> tuple[Store, dict[str, dict[str, int]]]:
    """The study with its epochs as steps, and the size of each arm's splits.

    Data that is not yet prepared is read unscreened. If `sparing`, none is downloaded unless a cost or a length
    depends on it.
    """
    found: dict[str, dict[str, int]] = {}

    def sizes(setup: Setup, needed: bool) -> dict[str, int]:
        if (data := store.data(setup)).path.exists():
            return dict(data.record["counts"])
        if (job := preparation(store, setup)) not in found and (needed or not store.downloads(setup.task)):
            found[job] = {split: len(rows) for split, rows in splits_of(store, setup, False).examples.items()}
        return found.get(job, {})

    counts = {}
    for name, arm in store.study.arms.items():
        setups = (Setup.of(arm), Setup.measuring(arm))
        needed = bool(any(each.uses_judge for each in setups) or arm.train.epochs or not sparing)
        trained, measured = (sizes(each, needed) for each in setups)
        if trained and measured:
            counts[name] = measured | {"train": trained["train"]}
    resized = Store(store.study.for_prompts({name: sizes["train"] for name, sizes in counts.items()}))
    resized.unmigrated = store.unmigrated
    return resized, counts
