"""Checks that are quick enough to make before any job starts, while earlier results are untouched."""

import itertools
from collections import deque
from pathlib import Path

from grpoflow.core.files import read_record
from grpoflow.core.store import Store
from grpoflow.data.splits import read_entries
from grpoflow.engines.choice import require_vllm
from grpoflow.errors import UserError

_ROWS_CHECKED = 10_000  # a fault further down stops the prepare job


def preflight(store: Store, under_conda: bool = False) -> None:
    """Refuse data that cannot be read and models that cannot be found, unless they are known already."""
    study = store.study
    for name in {store.splits(name): name for name in study.arms}.values():
        task = study.arms[name].task
        if not store.splits(name).exists():
            entries = itertools.islice(read_entries(task), _ROWS_CHECKED)
            if not deque((entry for entry in entries if entry.example.prompt), maxlen=1):
                raise UserError(f"{task.data}: every prompt is empty")
    for arm in study.arms.values():
        for engine in (arm.engine, arm.eval_engine):
            if engine.kind in ("vllm", "server") and not engine.url and not under_conda:
                require_vllm(engine)
    for model in study.model_listings:
        if not store.pin(model).exists():
            from grpoflow.models.fetch import check_exists

            check_exists(model, study.source)


def restore_models(store: Store) -> None:
    """Download again any pinned model that has left the Hub's cache, since jobs run offline."""
    for model in store.study.model_listings:
        if store.pin(model).exists() and not Path(read_record(store.pin(model))["folder"]).is_dir():
            from grpoflow.models.fetch import locate

            locate(store, model)
