"""Warnings about what the store already holds, given before any job starts."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from grpoflow.store.formats import Damaged
from grpoflow.store.layout import ArmStore, Store
from grpoflow.store.studies import kept_folder, predecessor
from grpoflow.study.plan import user_code
from grpoflow.system.hashing import file_digest


def cautions(store: Store) -> list[str]:
    """Each thing that would otherwise make a result wrong or vanish without a word."""
    study, found = store.study, []
    if last := predecessor(store):
        found.append(
            f"{study.results} holds the results of {last.source}. Running {study.source} replaces its report and "
            f"database, and keeps them in {kept_folder(store, last)}; give each study its own `results` to avoid this"
        )
    for arm in (arm for arm in map(store.arm, study.arms) if arm.is_ready):
        with suppress(Damaged):  # the survey names the file
            found += [*_mixed_training(arm), *_undeclared_files(arm)]
    return found


def _mixed_training(arm: ArmStore) -> Iterator[str]:
    """Runs that are about to go on from steps that an older verifier rewarded, or from an older reader's rows."""
    store, steps = arm.store, arm.config.train.steps
    for seed in store.study.seeds_of(arm.name):
        begun = [run for run in arm.lenders(seed) if 0 < max(run.saved_steps(), default=0) < steps]
        if not (older := dict.fromkeys(part for run in begun for part in arm.older_parts(run))):
            continue
        folders = [run.family for run in begun if "verifier" in arm.older_parts(run)]
        if "reader" in older:
            folders += [arm.data.folder]
        to_delete = ", ".join(map(str, dict.fromkeys(folders)))
        yield (
            f"{arm.name} seed {seed} is about to be extended, but was trained under an older {' and '.join(older)}, so "
            f"its result will not be a new run's. To train it afresh, delete {to_delete}"
        )


def _undeclared_files(arm: ArmStore) -> Iterator[str]:
    opened: dict[str, set[str]] = defaultdict(set)
    for seed in arm.store.study.seeds_of(arm.name) if user_code(arm.config) else ():
        for run in (arm.run(seed), *arm.lenders(seed)):
            for name, was in run.opened_files().items():
                opened[name].add(was)
    for name, hashes in opened.items():
        changed = Path(name).is_file() and hashes != {file_digest(Path(name))}
        state = "and has changed since, so the stored runs are stale" if changed else "so editing it reruns nothing"
        yield f"the code of {arm.name} opened {name}, which is not declared, {state}; add it as files: [{name}]"
