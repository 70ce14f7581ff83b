"""Which study a results folder belongs to, and what is kept of another study that used it before."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from grpoflow.errors import UserError
from grpoflow.store.formats import Damaged, check_format
from grpoflow.store.layout import Store
from grpoflow.store.version1 import migrate, upgraded_study
from grpoflow.study.resolved import Study
from grpoflow.system.files import remove, share, staged
from grpoflow.system.hashing import digest

_FROZEN = "study.json"


def frozen_path(results: Path) -> Path:
    """The study as it was when the workflow last started."""
    return results / "store" / _FROZEN


def study_in(results: Path) -> Study:
    """The study that last ran in a results folder, wherever that folder is now."""
    if not frozen_path(results).exists():
        raise UserError(f"{results} is not a results folder: it has no store/{_FROZEN}; name a study's YAML file")
    return _read(frozen_path(results), results)


def open_store(study: Study, write: bool = False) -> Store:
    """A study's store, with what an earlier release left in it. That is moved into place only if it may `write`."""
    store = Store(study)

    def earlier() -> Iterator[Study]:
        for path in (frozen_path(study.results), *sorted(store.root.glob(f"studies/*/{_FROZEN}"))):
            with suppress(Damaged, FileNotFoundError):
                yield _read(path, study.results)

    migrate(store, earlier(), write)
    return store


def predecessor(store: Store) -> Study | None:
    """The study that last ran in these results, if it came from another file."""
    with suppress(UserError):
        last = study_in(store.study.results)
        return None if _is_same(last, store.study) else last
    return None


def takeover_warnings(store: Store) -> list[str]:
    """What to say before a study replaces the report of a `predecessor`."""
    if not (last := predecessor(store)):
        return []
    return [
        f"{store.study.results} holds the results of {last.source}. Running {store.study.source} replaces its report "
        f"and database, and keeps them in {kept_folder(store, last)}; give each study its own `results` to avoid this"
    ]


def kept_folder(store: Store, study: Study) -> Path:
    """Where a study's report and database go when another takes over its results folder."""
    return store.root / "studies" / f"{study.source.stem}-{digest(study.place or str(study.source))[:6]}"


def other_studies(store: Store) -> list[Study]:
    """The other studies that have used these results and whose files are still there, each as it last ran."""
    found = [_read(path, store.study.results) for path in sorted(store.root.glob(f"studies/*/{_FROZEN}"))]
    found += filter(None, [predecessor(store)])
    return [study for study in found if not _is_same(study, store.study) and _file_of(study).is_file()]


def freeze(store: Store) -> None:
    """Write the study for its jobs to read. The report and database of a `predecessor` are kept first."""
    frozen = frozen_path(store.study.results)
    if last := predecessor(store):
        with staged(kept_folder(store, last)) as draft:
            draft.mkdir()
            for path in filter(Path.exists, (frozen, store.report, store.exports, store.database)):
                share(path, draft / path.name)
    remove(kept_folder(store, store.study))
    text = store.study.model_copy(update={"is_frozen": True}).model_dump_json().encode()
    if not frozen.exists() or frozen.read_bytes() != text:
        with staged(frozen) as draft:
            draft.write_bytes(text)


def _read(path: Path, results: Path) -> Study:
    try:
        record = upgraded_study(json.loads(path.read_bytes()))
        check_format(path, record["format"], 2)
        return Study.model_validate_json(json.dumps(record)).model_copy(update={"results": results})
    except (ValueError, KeyError, TypeError):
        raise Damaged(path, "name the study's YAML file instead, or run the workflow again") from None


def _file_of(study: Study) -> Path:
    return study.results.resolve() / study.place if study.place else study.source


def _is_same(last: Study, study: Study) -> bool:
    """A file of the same name whose old path is gone has been moved."""
    old, new = _file_of(last).resolve(), _file_of(study).resolve()
    return old == new or (old.name == new.name and not old.exists())
