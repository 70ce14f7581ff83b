"""Finds test prompts that some arm trains on. An arm's own splits share none, but other data can."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from grpoflow.config.evaluation import SUITE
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
        return f"{found} are also in the training data of {self.trained}, which flatters the result on them"


def overlaps(store: Store, read: ReadIds) -> list[Overlap]:
    """Each pair of a test set and a training set that have prompts in common."""
    study = store.study
    tests: dict[Path, dict[str, None]] = defaultdict(dict)
    arms: dict[Path, list[str]] = defaultdict(list)
    readers = {}
    for name, arm in study.arms.items():
        own = Setup.of(arm)
        arms[record := store.data(own).path].append(name)
        readers[record] = own
        for split, suite in own.suites.items():
            readers[record := store.data(suite).path] = suite
            tests[record][f"the suite {split.removeprefix(SUITE)}"] = None
    for record, names in arms.items():
        tests[record][f"the test split of {', '.join(names)}"] = None
    ids = {record: found for record, setup in readers.items() if len(readers) > 1 and (found := read(store, setup))}
    return [
        Overlap(" and ".join(tests[tested]), ", ".join(trainers), len(common), len(ids[tested]["test"]))
        for tested in ids
        for trained in (record for record in arms if record in ids)
        if (trainers := [name for name in arms[trained] if study.arms[name].train.steps])
        and (common := ids[tested]["test"] & ids[trained]["train"])
    ]


def prepared_ids(store: Store, setup: Setup) -> dict[str, set[str]] | None:
    """A `ReadIds` for prepared data."""
    import pyarrow.ipc

    found: dict[str, set[str]] = defaultdict(set)
    for path in store.data(setup).arrow.path.glob("*/*.arrow"):
        with pyarrow.ipc.open_stream(path) as reader:
            found[path.parent.name].update(reader.read_all()["id"].to_pylist())
    return found or None
