"""`grpoflow evaluate`."""

from grpoflow.commands.terminal import print_table
from grpoflow.core import gpus
from grpoflow.core.files import read_record
from grpoflow.core.records import mean_of
from grpoflow.core.store import Store
from grpoflow.errors import UserError
from grpoflow.evaluate.sample import sample
from grpoflow.evaluate.score import score

_SHOWN = ("quality", "gate_pass", "deviation", "vendi", "words")


def evaluate(store: Store) -> None:
    """Sample and score the checkpoints that the DAG would, under the same keys, so that it reuses them."""
    gpus.use(gpus.visible(), 1)
    runs = [(store.arm(name), seed) for name, seed in store.study.runs if store.is_ready(name)]
    work = [(arm, seed, files) for arm, seed in runs if (files := arm.samples(seed))]
    if not work:
        raise UserError(f"{store.study.results} has no checkpoint of {store.study.source} yet")
    rows = []
    for arm, seed, files in work:
        sample(arm, seed, files)
        score(arm, seed, files)
        for step, samples in files.items():
            groups = read_record(arm.scores(samples)[""])["groups"]
            means = [mean_of([group["metrics"][name] for group in groups]) for name in _SHOWN]
            rows.append([arm.name, seed, step, *(None if mean is None else f"{mean:.3f}" for mean in means)])
    print_table(("arm", "seed", "step", *_SHOWN), rows)
