"""Train, validation and test splits that share no prompt."""

import itertools
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from grpoflow.config.hashing import derive_seed, digest
from grpoflow.config.settings import Arm, StoryTaskConfig
from grpoflow.core.records import Example
from grpoflow.data.tables import read_rows
from grpoflow.errors import UserError, suggest

if TYPE_CHECKING:
    from grpoflow.models.renderer import Renderer

SPLITS = ("train", "validation", "test")
_SPLIT_NAMES = {**{name: name for name in SPLITS}, **dict.fromkeys(("val", "valid", "dev"), "validation")}


@dataclass(frozen=True, slots=True)
class Entry:
    """A prompt, where it stands, and the split that its file gives it."""

    example: Example
    place: str
    split: str


@dataclass
class Splits:
    """Each split's examples in file order, and a line about each row that was left out."""

    examples: dict[str, list[Example]] = field(default_factory=lambda: {name: [] for name in SPLITS})
    dropped: list[str] = field(default_factory=list)

    def drop(self, entry: Entry, reason: str) -> None:
        """Leave a row out, and say why."""
        self.dropped.append(f"{entry.place}: dropped {entry.example.prompt[:60]!r}: {reason}")


def example_of(prompt: str) -> Example:
    """A prompt with its id, which ignores case, spacing and Unicode form."""
    return Example(digest(" ".join(unicodedata.normalize("NFKC", prompt).casefold().split()))[:16], prompt)


def read_entries(task: StoryTaskConfig) -> Iterator[Entry]:
    """Every row of a task's files, unfiltered."""
    for row in read_rows(Path(task.data), ["prompt"], ["split"], task.columns):
        name = row.text("split").lower() or "train"
        if name not in _SPLIT_NAMES:
            raise UserError(f"{row.place}: unknown split {name!r}; {suggest(name, SPLITS)}")
        yield Entry(example_of(row.text("prompt")), row.place, _SPLIT_NAMES[name])
    if task.test_data:
        for row in read_rows(Path(task.test_data), ["prompt"], names=task.columns):
            yield Entry(example_of(row.text("prompt")), row.place, "test")


def read_splits(arm: Arm, renderer: "Renderer") -> Splits:
    """Read an arm's data. A published split wins; the others are taken from train by each prompt's hash."""
    task, splits = arm.task, Splits()
    for entry in _fitting(_distinct(read_entries(task), splits), arm, renderer, splits):
        splits.examples[entry.split].append(entry.example)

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
            f"{task.data}: no prompt is left to train on after the held-out splits: {usable} are usable "
            f"and {len(splits.dropped)} were dropped{first}"
        )
    splits.examples["train"] = train
    return splits


def _distinct(entries: Iterator[Entry], splits: Splits) -> Iterator[Entry]:
    """One entry per prompt. A held-out copy wins over a training one, and else the first."""
    kept: dict[str, Entry] = {}
    for entry in entries:
        if not entry.example.prompt:
            splits.drop(entry, "the prompt is empty")
        elif (earlier := kept.setdefault(entry.example.id, entry)) is not entry:
            held_out = SPLITS.index(entry.split) > SPLITS.index(earlier.split)
            winner, loser = (entry, earlier) if held_out else (earlier, entry)
            kept[entry.example.id] = winner
            splits.drop(loser, f"the same prompt as {winner.place}")
    return iter(kept.values())


def _fitting(entries: Iterator[Entry], arm: Arm, renderer: "Renderer", splits: Splits) -> Iterator[Entry]:
    limit, cause = arm.task.max_prompt_tokens, "task.max_prompt_tokens"
    if renderer.context and renderer.context - arm.train.max_tokens < limit:
        limit, cause = renderer.context - arm.train.max_tokens, "the model's context less train.max_tokens"
    while batch := list(itertools.islice(entries, 1024)):
        for entry, ids in zip(batch, renderer.render([entry.example.prompt for entry in batch]), strict=True):
            if len(ids) > limit:
                splits.drop(entry, f"too long: {len(ids)} tokens, and {cause} is {limit}")
            else:
                yield entry
