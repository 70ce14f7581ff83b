"""The prepare stage: an arm's splits as Arrow, and reading them back."""

import logging
from pathlib import Path

from grpoflow.config.hashing import digest, file_digest
from grpoflow.core.files import lease, staged, write_record
from grpoflow.core.records import Example
from grpoflow.core.store import Store
from grpoflow.data.splits import Splits, read_splits
from grpoflow.errors import UserError
from grpoflow.models.fetch import locate

log = logging.getLogger(__name__)

_DROPS_SHOWN = 20


def arm_splits(store: Store, name: str) -> Splits:
    """Read an arm's files, with its model's tokenizer to say which prompts fit."""
    from grpoflow.models.renderer import Renderer

    arm = store.study.arms[name]
    return read_splits(arm, Renderer(locate(store, arm.model), arm.task))


def arrow_folder(store: Store, arm: str) -> Path:
    """The folder that `datasets.load_from_disk` opens."""
    return store.splits(arm).with_name("arrow")


def prepare(store: Store, name: str) -> None:
    """Write an arm's splits, and a hash of their rows for the later stages' keys."""
    from datasets import Dataset, DatasetDict

    task, record = store.study.arms[name].task, store.splits(name)
    splits = arm_splits(store, name)
    for path in filter(None, (task.data, task.test_data)):
        if file_digest(Path(path)) != store.study.data_digests[path]:
            raise UserError(f"{path}: the file changed after the study started; run the command again")

    tables = {
        split: {"id": [example.id for example in examples], "prompt": [example.prompt for example in examples]}
        for split, examples in splits.examples.items()
    }
    counts = {split: len(examples) for split, examples in splits.examples.items()}
    rows = digest({split: sorted(table["prompt"]) for split, table in tables.items()})
    with lease(record):
        with staged(arrow_folder(store, name)) as draft:
            DatasetDict({split: Dataset.from_dict(table) for split, table in tables.items()}).save_to_disk(draft)
        write_record(record, {"rows": rows, "counts": counts, "dropped": splits.dropped}, indent=2)
    for line in splits.dropped[:_DROPS_SHOWN]:
        log.warning("%s", line)
    log.info("prompts: %s; %d dropped, all named in %s", counts, len(splits.dropped), record)


def load_split(store: Store, arm: str, split: str) -> list[Example]:
    """A prepared split in order of id, so that the order of a file's rows changes nothing."""
    from datasets import load_from_disk

    table = load_from_disk(arrow_folder(store, arm) / split).to_dict()
    return [Example(*row) for row in sorted(zip(table["id"], table["prompt"], strict=True))]
