"""Finds test prompts that some arm trains on. An arm's own splits share none, but other data can."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from grpoflow.store.layout import Store
from grpoflow.study.setups import Setup

#: The ids in each split of a task's data, or None if they are not known yet.
ReadIds = Callable[[Store, Setup], Mapping[str, set[str]] | None]


@dataclass(frozen=True)
class Overlap:
    """Of the `prompts` that are `tested`, so many are `shared` with the training data of the `trained` arms."""

    tested: str
    trained: str
    shared: int
    prompts: int

    def __str__(self) -> str:
        found = f"{self.shared:,} of the {self.prompts:,} prompts of {self.tested}"
        return f"{found} are also in the training data of {self.trained}, whose contrasts leave them out"


def overlaps(store: Store, read: ReadIds) -> tuple[list[Overlap], dict[str, list[str]]]:
    """Each test set and training set that share prompts, and for each arm its held-out prompts that it has met.

    An arm has also met the training prompts of the arms that it starts from or is taught by.
    """
    study = store.study
    setups: dict[Path, Setup] = {}

    def place(setup: Setup) -> Path:
        setups[path := store.data(setup).path] = setup
        return path

    training = {name: place(Setup.of(arm)) for name, arm in study.arms.items() if arm.train.steps}
    tested = {name: [place(each) for each in Setup.measuring(arm).with_suites] for name, arm in study.arms.items()}
    ids = {path: own for path, setup in setups.items() if len(setups) > 1 and (own := read(store, setup))}

    @functools.cache
    def shared(held_out: Path, split: str, trained: Path) -> set[str]:
        return ids.get(held_out, {}).get(split, set()) & ids.get(trained, {}).get("train", set())

    met: dict[str, set[str]] = defaultdict(set)
    arms: dict[tuple[str, Path, Path], list[str]] = defaultdict(list)
    for name, arm in study.arms.items():
        lineage = {training[each] for each, _ in study.with_parents([(name, 0)]) if each in training}
        labels = ["the test split", *(f"the suite {suite}" for suite in arm.eval.suites)]
        for (label, held_out), trained in itertools.product(zip(labels, tested[name], strict=True), sorted(lineage)):
            met[name] |= shared(held_out, "validation", trained) | shared(held_out, "test", trained)
            if shared(held_out, "test", trained):
                arms[label, held_out, trained].append(name)
    found = [
        Overlap(label, ", ".join(names), len(shared(held_out, "test", trained)), len(ids[held_out]["test"]))
        for (label, held_out, trained), names in arms.items()
    ]
    return found, {name: sorted(prompts) for name, prompts in met.items()}


def prepared_ids(store: Store, setup: Setup) -> dict[str, set[str]] | None:
    """A `ReadIds` for prepared data."""
    import pyarrow.ipc

    found: dict[str, set[str]] = defaultdict(set)
    for path in store.data(setup).arrow.path.glob("*/*.arrow"):
        with pyarrow.ipc.open_stream(path) as reader:
            found[path.parent.name].update(reader.read_all()["id"].to_pylist())
    return found or None
