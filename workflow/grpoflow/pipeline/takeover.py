"""What a controller does to the results, once it holds their lock and before it starts any job."""

from grpoflow.pipeline.outdated import mark_folders, mark_report
from grpoflow.pipeline.preflight import warn
from grpoflow.pipeline.requests import Requests
from grpoflow.pipeline.rereading import compare_readers
from grpoflow.pipeline.survey import Survey
from grpoflow.store.common import join
from grpoflow.store.layout import Store
from grpoflow.store.seals import seal_ledger
from grpoflow.store.studies import freeze, open_store
from grpoflow.system.files import remove


def take_over(store: Store, survey: Survey) -> None:
    """Migrate the store, freeze the study, forget the last command's jobs, and mark what is out of date."""
    join(store)
    open_store(store.study, write=True)  # before freezing, since it reads the study that an earlier release froze
    store.unmigrated.clear()
    freeze(store)
    store.readings.freeze()
    for folder in (Requests(store).folder, store.failures):
        remove(folder)
    warn(compare_readers(store))
    seal_ledger(store.ledger)
    if ("database",) in survey.due:
        started = f"The workflow has since been started on {store.study.source.name}, and has not replaced it."
        mark_report(store, started)
    warn(mark_folders(store, survey))
