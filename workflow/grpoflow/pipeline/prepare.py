"""The prepare stage: an arm's rows as its task reads them, screened and split."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from grpoflow.config.hashing import digest, file_digest, folder_digest
from grpoflow.config.settings import Arm
from grpoflow.core.files import lease, write_record
from grpoflow.core.records import Example
from grpoflow.core.store import Store
from grpoflow.data.arrow import write_splits
from grpoflow.data.entries import Entry, read_entries, sources_of
from grpoflow.data.splits import Screen, Splits, split_entries
from grpoflow.errors import UserError
from grpoflow.tasks import reader_of, task_class
from grpoflow.tasks.checked import CheckedTask, build_checker, runs_code

log = logging.getLogger(__name__)

_DROPS_SHOWN = 20


def arm_splits(store: Store, name: str, screened: bool = True) -> Splits:
    """Read an arm's data. Screening drops the prompts that are too long and the answers that cannot be checked."""
    arm = store.study.arms[name]
    task = arm.task

    def entries() -> Iterator[Entry]:
        for source, held_out in sources_of(task):
            yield from read_entries(store, task, reader_of(task), source, held_out)

    with closing(build_checker(task)) as checker:
        screens = [_length_screen(store, arm)] if screened else []
        if screened and issubclass(task_class(task), CheckedTask):
            screens.append(lambda examples: checker.flaws([json.loads(example.reference) for example in examples]))
        return split_entries(task, entries(), screens)


def prepare(store: Store, name: str) -> None:
    """Write an arm's splits, and a hash of their rows for the later stages' keys."""
    task, record = store.study.arms[name].task, store.splits(name)
    splits = arm_splits(store, name)
    for path in (source for source, _ in sources_of(task) if isinstance(source, str)):
        if (folder_digest if Path(path).is_dir() else file_digest)(Path(path)) != store.study.data_digests[path]:
            raise UserError(f"{path}: the file changed after the study started; run the command again")

    counts = {split: len(examples) for split, examples in splits.examples.items()}
    rows = digest({split: sorted(map(_content, examples)) for split, examples in splits.examples.items()})
    code = runs_code(task, (example for examples in splits.examples.values() for example in examples))
    with lease(record):
        write_splits(store, name, splits.examples, rows)
        write_record(record, {"rows": rows, "counts": counts, "runs_code": code, "dropped": splits.dropped}, indent=2)
    for line in splits.dropped[:_DROPS_SHOWN]:
        log.warning("%s", line)
    log.info("prompts: %s; %d dropped, all named in %s", counts, len(splits.dropped), record)


def _content(example: Example) -> str:
    return (
        digest(example.prompt, example.messages, example.reference)
        if example.messages or example.reference
        else example.prompt
    )


def _length_screen(store: Store, arm: Arm) -> Screen:
    from grpoflow.models.fetch import locate
    from grpoflow.models.renderer import Renderer

    renderer = Renderer(locate(store, arm.model), arm.task, arm.train.trust_remote_code)
    limit, cause = arm.task.max_prompt_tokens, "task.max_prompt_tokens"
    if renderer.context and renderer.context - arm.train.max_tokens < limit:
        limit, cause = renderer.context - arm.train.max_tokens, "the model's context less train.max_tokens"

    def screen(examples: Sequence[Example]) -> list[str | None]:
        doubtful = [example for example in examples if renderer.most_tokens(example) > limit]
        lengths = dict(zip(doubtful, map(len, renderer.render(doubtful)), strict=True))
        found = (lengths.get(example, 0) for example in examples)
        return [f"too long: {tokens} tokens, and {cause} is {limit}" if tokens > limit else None for tokens in found]

    return screen


def sized(store: Store, sparing: bool = False) -> tuple[Store, dict[str, dict[str, int]]]:
    """The study with its epochs as steps, and the size of each arm's splits.

    Data that is not yet prepared is read unscreened. If `sparing`, none is downloaded unless a cost or a length
    depends on it.
    """
    found: dict[Path, dict[str, int]] = {}
    for name, arm in store.study.arms.items():
        record, needed = store.splits(name), arm.uses_judge or arm.train.epochs or not sparing
        if record.exists():
            found[record] = store.arm(name).prepared["counts"]
        elif record not in found and (needed or not store.downloads(name)):
            found[record] = {split: len(rows) for split, rows in arm_splits(store, name, False).examples.items()}
    counts = {name: found[store.splits(name)] for name in store.study.arms if store.splits(name) in found}
    return Store(store.study.for_prompts({name: sizes["train"] for name, sizes in counts.items()})), counts
