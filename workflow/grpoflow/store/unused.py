"""What a results folder holds that no arm uses. The ledger, the paid verdicts and the models' pins are never that."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from grpoflow.errors import UserError
from grpoflow.store.common import is_shared
from grpoflow.store.layout import ArmStore, Store
from grpoflow.store.published import OUTDATED, left_over
from grpoflow.store.seals import Stored
from grpoflow.store.studies import kept_folder, open_store, other_studies
from grpoflow.study.setups import Setup
from grpoflow.system.locks import is_leased

_KINDS = {
    "runs/*/[!.]*": "run",
    "samples/[!.]*": "samples",
    "scores/[!.]*": "scores",
    "data/[!.]*": "prepared data",
    "hub/[!.]*": "Hub data",
    "replaced/[!.]*": "replaced weights",
    "studies/[!.]*": "another study's report",
}
_COMMON = ("run", "samples", "scores", "replaced weights")


@dataclass(frozen=True)
class Unused:
    """A file or folder, and what deleting it means."""

    path: Path
    kind: str
    #: The paths to delete. In an arm's folder they leave out whatever the user has put there.
    parts: tuple[Path, ...]
    #: The bytes that come free. A file that is hard-linked to one that stays counts for nothing.
    size: int = 0


def unused(store: Store) -> list[Unused]:
    """Everything that neither this study nor another with the same results has a use for."""
    stores = [store, *map(open_store, other_studies(store))]
    used = {path.resolve() for each in stores for path in _used(each, each is store)}
    above_used = {parent for path in used for parent in path.parents}
    found = [Unused(path, "published result", tuple(_published_parts(path))) for path in left_over(store)]
    for pattern, kind in _KINDS.items():
        if kind in _COMMON and is_shared(store):
            continue
        paths = (path for path in sorted(store.root.glob(pattern)) if kind != "run" or not is_leased(path.parent))
        found += [Unused(path, kind, (path, Stored(path).seal)) for path in paths]
    return _with_sizes([item for item in found if item.path.resolve() not in used | above_used])


def _used(store: Store, is_current: bool) -> Iterator[Path]:
    study = store.study
    yield from () if is_current else [kept_folder(store, study)]
    yield from (store.published(*run) for run in study.runs)
    # A study may name a folder of the results as a model, a starting point, data or code.
    yield from map(Path, (*study.model_listings, *study.data_digests, *study.code, *study.files))
    for arm in map(store.arm, study.arms):
        if is_current and not arm.is_ready and any(store.common.glob("runs/*")):
            cause = f"the data and models of {arm.name} are not prepared, so which runs it uses is not known"
            raise UserError(f"{study.source}: {cause}; run the workflow first")
        for setup in Setup.all_of(arm.config):
            yield store.data(setup).folder
            yield from (path for record in store.downloads(setup.task) for path in (record, record.with_suffix("")))
        for seed in study.seeds_of(arm.name) if arm.is_ready else ():
            yield from _used_by_run(arm, seed)
    yield from store.readings.superseded


def _used_by_run(arm: ArmStore, seed: int) -> Iterator[Path]:
    """A run that has not ended also uses the runs that it can go on from, and their samples."""
    lenders = arm.lenders(seed)
    yield from (run.folder for run in (arm.run(seed), *lenders))
    for samples in (arm.samples(seed), *(arm.samples_of(run, seed, arm.config.train.steps) for run in lenders)):
        yield from (each.path for each in arm.with_scores(samples))


def _published_parts(folder: Path) -> Iterator[Path]:
    for each in (folder, *sorted(folder.glob("seed-*/"))):
        for name in ("final", "run.json", "spec.json"):
            yield from (each / name, Stored(each / name).seal)
        yield from (each / OUTDATED, *each.glob(".seed-*.lock"))


def _with_sizes(items: list[Unused]) -> list[Unused]:
    def files(item: Unused) -> list[os.stat_result]:
        paths = (path for part in item.parts for path in (part, *(() if part.is_symlink() else part.rglob("*"))))
        return [path.lstat() for path in paths if path.is_file()]

    links: Counter[int] = Counter()
    sized = []
    for item in items:
        size = 0
        for stat in files(item):
            links[stat.st_ino] += 1
            size += stat.st_size * (links[stat.st_ino] == stat.st_nlink)
        sized.append(Unused(item.path, item.kind, item.parts, size))
    return sized
