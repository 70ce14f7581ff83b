"""`grpoflow data`."""

import json
import sys

from grpoflow.core.store import Store
from grpoflow.data.prepare import arm_splits


def show_data(store: Store, arm: str) -> None:
    """Print what the prepare stage would write, split by split."""
    splits = arm_splits(store, arm)
    for split, examples in splits.examples.items():
        for example in examples:
            print(json.dumps({"id": example.id, "split": split, "prompt": example.prompt}))
    for line in splits.dropped:
        print(line, file=sys.stderr)
