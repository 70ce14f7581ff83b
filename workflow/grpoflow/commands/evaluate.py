"""`grpoflow evaluate`."""

from grpoflow.cohort import Cohort
from grpoflow.commands.terminal import print_table
from grpoflow.core.records import mean_of
from grpoflow.errors import UserError
from grpoflow.evaluate.sample import sample
from grpoflow.evaluate.score import score
from grpoflow.models.fetch import pin
from grpoflow.pipeline.preflight import require_budget
from grpoflow.store.layout import Store
from grpoflow.store.studies import open_store
from grpoflow.study.setups import Setup
from grpoflow.system import gpus

_SHOWN = ("accuracy", "reward", "format", "quality", "gate_pass", "deviation", "vendi", "words")


def evaluate(store: Store) -> None:
    """Sample and score the checkpoints that the DAG would, under the same keys, so that it reuses them."""
    require_budget(store)
    gpus.use(gpus.visible(), 1)
    store = open_store(store.study, write=True)
    for model in store.study.model_listings:
        if not store.pin(model).exists() and any(store.arm(name).is_ready for name in store.study.arms):
            pin(store, model)
    arms = {name: arm for name in store.study.arms if (arm := store.arm(name)).is_ready}
    for name, arm in arms.items():
        if not all(store.data(each).path.exists() for each in Setup.all_of(arm.config)):
            raise UserError(f"the data that {name} is evaluated on is not prepared; run the workflow")
    runs = [(name, seed) for name, seed in store.study.runs if name in arms and arms[name].samples(seed)]
    if not runs:
        raise UserError(f"{store.study.results} has no checkpoint of {store.study.source} yet")
    rows = []
    for arm, seed in ((arms[name], seed) for name, seed in runs):
        wanted = arm.samples(seed)  # training may add more meanwhile
        for stage in (sample, score):
            with Cohort(store, [(arm.name, seed)]) as cohort:
                stage(cohort, wanted)
        for (split, step), samples in wanted.items():
            groups = [group["metrics"] for group in arm.scores(samples, split)[""].read()["groups"]]
            means = {name: mean_of([group[name] for group in groups]) for name in _SHOWN if name in groups[0]}
            shown = {name: None if mean is None else f"{mean:.3f}" for name, mean in means.items()}
            rows.append({"arm": arm.name, "seed": seed, "split": split, "step": step, **shown})
    header = list(dict.fromkeys(name for row in rows for name in row))
    print_table(header, ([row.get(name) for name in header] for row in rows))
