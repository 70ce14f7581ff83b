"""The arms' folders in the results, and which of them are not current."""

import re
from contextlib import suppress
from pathlib import Path

from grpoflow.store.formats import Damaged, read_record
from grpoflow.store.layout import ArmStore, Store
from grpoflow.store.seals import Stored

#: The file that stands beside a `final` folder which is not the result of the study as it now is.
OUTDATED = "OUTDATED.txt"


def is_published(arm: ArmStore, seed: int) -> bool:
    """Whether the result in a run's published folder has the key that the run has now."""
    with suppress(Damaged):
        return bool(read_record(arm.store.published(arm.name, seed) / "run.json")["key"] == arm.run(seed).spec.key)
    return False


def left_over(store: Store) -> list[Path]:
    """The folders of arms and seeds that the study no longer has. Any other folder there is the user's own."""
    study, found = store.study, []
    for folder in sorted(study.results.glob("*/")):
        seeds = [path for path in sorted(folder.glob("seed-*/")) if re.fullmatch(r"seed-\d+", path.name)]
        if folder.name in study.arms:
            found += [path for path in seeds if int(path.name.removeprefix("seed-")) not in study.seeds_of(folder.name)]
        elif Stored(folder / "final").seal.exists() or any(map(_is_run_of_its_arm, seeds)):
            found.append(folder)
    return found


def _is_run_of_its_arm(folder: Path) -> bool:
    with suppress(Damaged):
        return read_record(folder / "run.json").get("arm") == folder.parent.name
    return False
