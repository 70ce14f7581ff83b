"""What `grpoflow check` says of GPU memory."""

import functools
from collections import defaultdict

from grpoflow.errors import UserError
from grpoflow.models.fetch import config_file
from grpoflow.pipeline.grouping import expected_engine
from grpoflow.planning.memory import MemoryPlan, plan_memory
from grpoflow.planning.model_shape import ModelShape
from grpoflow.store.layout import Store
from grpoflow.system import gpus

_COMMON_CARDS_GB = (24, 80)


def print_memory(store: Store) -> None:
    """A line for each arm and card. Where no card is known, only what would not fit a common one is shown."""
    arms_by_line = defaultdict(list)
    shape_of = functools.cache(lambda *models: ModelShape.read(*(config_file(store, name) for name in models if name)))
    own_card_gb = gpus.memory_gb()
    for name, arm in (pair for pair in store.study.arms.items() if not pair[1].is_external):
        try:
            shape = shape_of(arm.model, arm.teacher_model)
        except UserError as error:
            arms_by_line[f"not estimated; {error}"].append(name)
            continue
        known = arm.resources.gpu_memory_gb or own_card_gb
        for card_gb in [known] if known else _COMMON_CARDS_GB:
            plan = (plan_memory if arm.resources.plan_memory else MemoryPlan)(shape, arm, card_gb, expected_engine(arm))
            if known or plan.faults:
                arms_by_line[plan.describe()].append(name)
    for line, names in arms_by_line.items():
        print(f"GPU memory of {', '.join(names)}: {line}.")
