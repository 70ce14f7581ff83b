"""Train, validation and test splits that share no prompt."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from grpoflow.config.tasks import TaskConfig
from grpoflow.core.records import Example
from grpoflow.data.entries import Entry
from grpoflow.errors import UserError
from grpoflow.system.hashing import derive_seed

SPLITS = ("train", "validation", "test")
_RANKS = (*SPLITS, "test_data")

_CONFLICT = (
    "had the prompt of another row and a different answer; if a prompt is spread over several columns, join them "
    "as in task.columns: {prompt: [context, question]}"
)


class Doubt(str):
    """A screen's remark on a row that it keeps."""


#: For each example, why it cannot be used, or a `Doubt`, or None.
Screen = Callable[[Sequence[Example]], Sequence[str | None]]
#: Whether two examples with one prompt ask for different answers.
Conflict = Callable[[Example, Example], bool]


@dataclass
class Splits:
    """Each split's examples in file order, and a line about each row that was left out or is in doubt."""

    examples: dict[str, list[Example]] = field(default_factory=lambda: {name: [] for name in SPLITS})
    dropped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: How many dropped rows had each of the faults that may mean that the file is misread.
    faults: Counter[str] = field(default_factory=Counter)

    @property
    def summary(self) -> list[str]:
        """A line that counts the rows with each fault."""
        return [f"{count:,} dropped {'row' if count == 1 else 'rows'} {fault}" for fault, count in self.faults.items()]

    def drop(self, entry: Entry, reason: str) -> None:
        """Leave a row out, and say why."""
        self.dropped.append(f"{entry.place}: dropped {entry.example.prompt[:60]!r}: {reason}")


def split_entries(
    task: TaskConfig,
    entries: Iterable[Entry],
    screens: Sequence[Screen],
    conflict: Conflict | None = None,
    is_suite: bool = False,
) -> Splits:
    """A published split wins; the others are taken from train by each prompt's hash."""
    splits = Splits()
    kept = _distinct(entries, splits, conflict)
    for screen in screens:
        kept = _screened(kept, screen, splits)
    if is_suite:
        return _all_for_test(task, [entry.example for entry in kept], splits)
    for entry in kept:
        if entry.split == "test" and task.test_data:
            splits.drop(entry, "task.test_data replaces the test split that it is in")
        else:
            splits.examples[entry.split.removesuffix("_data")].append(entry.example)

    usable = sum(map(len, splits.examples.values()))
    train = splits.examples["train"]
    if task.max_rows:
        chosen = set(sorted(example.id for example in train)[: task.max_rows])
        train = [example for example in train if example.id in chosen]
    left = 1.0
    for name, share in (("test", task.test_share), ("validation", task.validation_share)):
        if train and not splits.examples[name]:
            lots = {example.id: derive_seed(name, example.id) / 2**31 for example in train}
            line = max(share / left, min(lots.values()))  # a small file still gets one prompt in each
            left -= share
            splits.examples[name] = [example for example in train if lots[example.id] <= line]
            train = [example for example in train if lots[example.id] > line]
    if not train:
        first = f" (first, {splits.dropped[0]})" if splits.dropped else ""
        raise UserError(
            f"{task.data_name}: no prompt is left to train on after the held-out splits: {usable} are usable "
            f"and {len(splits.dropped)} were dropped{first}" + "".join(f". {line}" for line in splits.summary)
        )
    splits.examples["train"] = train
    return splits


def _all_for_test(task: TaskConfig, examples: list[Example], splits: Splits) -> Splits:
    if not examples:
        raise UserError(
            f"{task.data_name}: the suite has no usable prompt" + "".join(f"; {x}" for x in splits.dropped[:1])
        )
    splits.examples = {"test": sorted(examples, key=lambda example: example.id)[: task.max_rows]}
    return splits


def _distinct(entries: Iterable[Entry], splits: Splits, conflict: Conflict | None) -> Iterator[Entry]:
    """One entry per prompt. A held-out copy wins over a training one, and else the first."""
    kept: dict[str, Entry] = {}
    for entry in entries:
        splits.warnings += entry.warnings
        if not entry.example.prompt:
            splits.drop(entry, "the prompt is empty")
        elif (earlier := kept.setdefault(entry.example.id, entry)) is not entry:
            held_out = _RANKS.index(entry.split) > _RANKS.index(earlier.split)
            winner, loser = (entry, earlier) if held_out else (earlier, entry)
            kept[entry.example.id] = winner
            if conflict and conflict(winner.example, loser.example):
                splits.drop(loser, f"a different answer to the same prompt as {winner.place}")
                splits.faults[_CONFLICT] += 1
            else:
                splits.drop(loser, f"the same prompt as {winner.place}")
    return iter(kept.values())


def _screened(entries: Iterator[Entry], screen: Screen, splits: Splits) -> Iterator[Entry]:
    while batch := list(itertools.islice(entries, 1024)):
        for entry, flaw in zip(batch, screen([entry.example for entry in batch]), strict=True):
            if isinstance(flaw, Doubt):
                splits.warnings.append(f"{entry.place}: {flaw}")
            elif flaw:
                splits.drop(entry, flaw)
                continue
            yield entry
