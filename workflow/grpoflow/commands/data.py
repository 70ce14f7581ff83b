"""`grpoflow data`."""

import json
import sys

from grpoflow.pipeline.screening import splits_of
from grpoflow.store.layout import Store


def show_data(store: Store, arm: str) -> None:
    """Print what the prepare stage would write, split by split."""
    splits = splits_of(store, store.arm(arm).setup)
    for split, examples in splits.examples.items():
        for example in examples:
            more = {name: json.loads(text) for name in ("messages", "reference") if (text := getattr(example, name))}
            print(json.dumps({"id": example.id, "split": split, "prompt": example.prompt, **more}))
    for line in (*splits.dropped, *splits.warnings, *splits.summary):
        print(line, file=sys.stderr)
