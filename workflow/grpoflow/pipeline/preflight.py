"""Checks that are quick enough to make before any job starts, while earlier results are untouched."""

import itertools
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from grpoflow.engines.spec import require_vllm
from grpoflow.errors import UserError
from grpoflow.pipeline.survey import preparation
from grpoflow.store.artifact import Prepared
from grpoflow.store.changes import Changes
from grpoflow.store.formats import Damaged, read_record
from grpoflow.store.identity import READER_VERSION
from grpoflow.store.layout import Store
from grpoflow.store.seals import ledger_loss
from grpoflow.store.spec import Spec
from grpoflow.store.studies import takeover_warnings
from grpoflow.study.checkpoints import check_base, check_vocabulary, saved_policy
from grpoflow.study.setups import Setup

_ROWS_CHECKED = 10_000  # a fault further down stops the prepare job
_WARNINGS_SHOWN = 20

_TOKENIZER = "tokenizer.json"


def preflight(store: Store, under_conda: bool = False) -> None:
    """Refuse data that cannot be read and models that cannot be found, unless they are known already."""
    study = store.study
    if loss := ledger_loss(store.ledger):
        raise loss
    for warning in (*study.warnings, *takeover_warnings(store)):
        print(f"warning: {warning}", file=sys.stderr)
    Changes(store).refuse_changed_defaults(study.runs)
    setups = [setup for arm in study.arms.values() for setup in Setup.all_of(arm)]
    for setup in {
        (preparation(store, each), each.task.model_dump_json(), *each.eval.metrics): each for each in setups
    }.values():
        # A reward's file can change while the rows stay, and may then want a column that they lack.
        if setup.task.reward_functions or not store.data(setup).path.exists():
            _check_files(store, setup)
    for arm in study.arms.values():
        for engine in filter(None, (arm.engine, arm.eval_engine, *(each.frozen_engine for each in Setup.all_of(arm)))):
            if engine.starts_vllm and not under_conda:
                require_vllm(engine)
    for model in study.model_listings:
        if not store.pin(model).exists():
            from grpoflow.models.fetch import check_exists

            check_exists(model, study.source)
    for name, arm in study.arms.items():
        for seed, folder in (arm.checkpoints or {}).items():
            try:
                _check_checkpoint(store, saved_policy(Path(folder)), arm.model)
            except UserError as error:
                raise UserError(f"{study.source}: arms.{name}.checkpoints.{seed}: {error}") from None


def _check_checkpoint(store: Store, folder: Path, model: str) -> None:
    """What its small files show. The train stage checks the weights, and a tokenizer of another format."""
    from huggingface_hub.errors import EntryNotFoundError
    from tokenizers import Tokenizer

    from grpoflow.models.fetch import config_file

    check_base(folder, model, config_file(store, model))
    with suppress(EntryNotFoundError):
        if (folder / _TOKENIZER).is_file() and (ours := config_file(store, model, _TOKENIZER)).is_file():
            try:
                vocabularies = [Tokenizer.from_file(str(each)).get_vocab() for each in (folder / _TOKENIZER, ours)]
            except Exception as error:  # the library raises no narrower kind
                raise UserError(f"{folder / _TOKENIZER}: is damaged: {error!s:.100}") from None
            check_vocabulary(str(folder), vocabularies[0], model, vocabularies[1])


def require_budget(store: Store) -> None:
    """Refuse a study that would call a paid judge with no limit."""
    judge = next((judge for judge in store.study.api_judges if judge.is_paid), None)
    if judge is None or store.study.budget_usd is not None:
        return
    from grpoflow.judge.estimate import study_calls, total_usd
    from grpoflow.pipeline.prepare import sized
    from grpoflow.report.cost import dollars

    store, counts = sized(store, sparing=True)
    paid = [each for each in study_calls(store.study, counts) if getattr(each.judge, "is_paid", False)]
    usd, calls = total_usd((each.count, each.usd) for each in paid), sum(each.count for each in paid)
    key = "judge" if any(arm.judge == judge for arm in store.study.arms.values()) else "eval.judge"
    cost = "whose cost is not known until price_in and price_out are set" if usd is None else f"or {dollars(usd)}"
    raise UserError(
        f"{store.study.source}: {key}.budget_usd: is required, since {judge.model} is paid for. The estimate is "
        f"{calls:,} calls, {cost}. For a judge that is free, set both prices to 0"
    )


def warn(warnings: Collection[str]) -> None:
    """Print the first of some warnings."""
    for warning in list(warnings)[:_WARNINGS_SHOWN]:
        print(f"warning: {warning}", file=sys.stderr)
    if len(warnings) > _WARNINGS_SHOWN:
        print(f"warning: there are {len(warnings) - _WARNINGS_SHOWN} more like these", file=sys.stderr)


def _has_older_splits(store: Store, setup: Setup) -> bool:
    """Whether the stored splits were prepared by an older reader, which may have accepted what today's refuses."""
    wanted = store.specs.data(setup)
    stored = [
        Prepared(spec, path) for path in store.root.glob("data/*/splits.json") if (spec := Spec.read(path.parent))
    ]
    for each in (*stored, *store.unmigrated.values()):
        # A model that has been moved is not known again until it is pinned.
        model = {"model": wanted.content["model"] or each.spec.content.get("model")}
        with suppress(Damaged):
            if each.spec == replace(wanted, content=wanted.content | model):
                return bool(read_record(each.path).get("reader", 1) < READER_VERSION)
    return False


def _check_files(store: Store, setup: Setup) -> None:
    from grpoflow.data.entries import read_entries, sources_of
    from grpoflow.rewards.functions import check_parameters, demonstration
    from grpoflow.tasks import reader_of, task_class

    task, reader = setup.task, reader_of(setup.task, setup.keeps_columns, setup.keeps_demonstration)
    for source, held_out in sources_of(task):
        if isinstance(source, str):
            entries = itertools.islice(
                read_entries(store, task, reader, source, held_out, setup.is_suite), _ROWS_CHECKED
            )
            try:
                examples = [entry.example for entry in entries]
            except UserError as error:
                if not _has_older_splits(store, setup):
                    raise
                print(f"warning: {error}; the splits that an older reader prepared are kept", file=sys.stderr)
                continue
            if not any(example.prompt for example in examples):
                raise UserError(f"{source}: every prompt is empty")
            task_class(task).check(task, examples, store.study.code)
            check_parameters(task, examples, store.study.code)
            if setup.is_suite:
                check_parameters(setup.for_metrics.task, examples, store.study.code)
            if setup.keeps_demonstration and not held_out and not any(map(demonstration, examples)):
                advice = "name their column as task.columns: {demonstration: NAME}"
                raise UserError(f"{source}: has no answers for train.objective: sft to learn; {advice}")


def restore_models(store: Store) -> None:
    """Download again any pinned model that has left the Hub's cache, since jobs run offline."""
    for model in store.study.model_listings:
        if store.model_id(model) and not Path(read_record(store.pin(model))["folder"]).is_dir():
            from grpoflow.models.fetch import locate

            locate(store, model)
