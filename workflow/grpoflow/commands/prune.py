"""`grpoflow prune`."""

from contextlib import nullcontext, suppress

from rich.filesize import decimal

from grpoflow.commands.terminal import print_table
from grpoflow.report.wording import count
from grpoflow.store.common import is_shared
from grpoflow.store.layout import Store
from grpoflow.store.unused import Unused, unused
from grpoflow.system.files import remove

_GROUPED = ("samples", "scores")


def prune(store: Store, delete: bool) -> None:
    """List what no arm uses. To delete it, take the workflow's lock, so that no study starts to use it meanwhile."""
    if not store.root.is_dir():
        print(f"{store.study.results} holds no results.")
        return
    with store.exclusive() if delete else nullcontext():
        items = unused(store)
        if is_shared(store):
            print(f"Other studies may use the runs, samples and scores in {store.common}, so those are left alone.")
        if not items:
            print(f"Everything in {store.study.results} is in use.")
            return
        _show(store, items)
        total = decimal(sum(item.size for item in items))
        if not delete:
            print(f"No arm uses these {total}. Nothing was deleted; add --delete to delete them.")
            return
        for item in items:
            _delete(item)
        print(f"Deleted {total}. The ledger and the paid verdicts are kept.")


def _show(store: Store, items: list[Unused]) -> None:
    rows = [(item.kind, str(item.path), decimal(item.size)) for item in items if item.kind not in _GROUPED]
    for kind in _GROUPED:
        if sizes := [item.size for item in items if item.kind == kind]:
            rows.append((kind, f"{count(len(sizes), 'result')} in {store.root / kind}", decimal(sum(sizes))))
    print_table(("what", "where", "size"), rows)


def _delete(item: Unused) -> None:
    if item.kind == "run":  # first, so that a kill cannot leave part of a run that counts as ended
        remove(item.path / "run.json")
    for part in item.parts:
        remove(part)
    if item.kind == "run":
        remove(item.path.with_name(f".{item.path.name}.attempt"))
    for folder in (*item.path.glob("seed-*/"), item.path, *([item.path.parent] if item.kind == "run" else ())):
        with suppress(OSError):  # it is gone already, or holds other runs or the user's own files
            folder.rmdir()
