"""A store that several studies use, which `store` names."""

from pathlib import Path

from grpoflow.store.layout import Store
from grpoflow.store.seals import Stored
from grpoflow.system.files import share, staged
from grpoflow.system.hashing import digest
from grpoflow.system.locks import lease

_USERS = "users"


def is_shared(store: Store) -> bool:
    """Whether other studies may need the runs, samples and scores that this one sees."""
    return _is_elsewhere(store) or (store.root / _USERS).exists()


def join(store: Store) -> None:
    """Note that the study uses the common store, and link into it what the study's own store holds."""
    if not _is_elsewhere(store):
        return
    results = str(store.study.results.resolve())
    if (note := store.common / _USERS / digest(results)).exists():
        return
    for pattern in ("runs/*/[!.]*", "samples/[!.]*", "scores/[!.]*", "verdicts/*.jsonl"):
        for path in sorted(store.root.glob(pattern)):
            target = store.common / path.relative_to(store.root)
            if not target.exists():
                with lease(target.parent if pattern.startswith("runs") else target):
                    _link(path, target)
    with staged(note) as draft:
        draft.write_text(f"{results}\n", encoding="utf-8")


def _is_elsewhere(store: Store) -> bool:
    return store.common.resolve() != store.root.resolve()


def _link(path: Path, target: Path) -> None:
    for source, copy in ((Stored(path).seal, Stored(target).seal), (path, target)):
        if source.exists():
            with staged(copy) as draft:
                share(source, draft)
