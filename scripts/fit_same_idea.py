"""Fit Darling's same-idea threshold, `reward.same_idea`, and print its held-out agreement.

    python scripts/fit_same_idea.py PAIRS [--embedder NAME]

PAIRS has `prompt`, `generation_0`, `generation_1` and `similar`, as in NoveltyBench.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from grpoflow.config.settings import Arm
from grpoflow.core.records import Floats
from grpoflow.data.tables import read_rows
from grpoflow.models.embedder import load_embedder
from grpoflow.models.fetch import fetch

FOLDS = 5
CANDIDATES = np.arange(1, 100) / 100


def fit(cosines: Floats, same: Floats) -> float:
    """The threshold that agrees with the most labels."""
    return float(CANDIDATES[((cosines >= CANDIDATES[:, None]) == same).mean(axis=1).argmax()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--embedder", default=Arm.model_fields["embedder"].default)
    args = parser.parse_args()

    rows, embedder = list(read_rows(args.pairs, ["prompt"])), load_embedder(fetch(args.embedder).folder)
    first, second = (embedder.embed([row.text(f"generation_{side}") for row in rows]) for side in (0, 1))
    cosines, same = (first * second).sum(axis=1), np.array([row.flag("similar") for row in rows])
    folds = np.unique([row.text("prompt") for row in rows], return_inverse=True)[1] % FOLDS
    thresholds = np.array([fit(cosines[folds != fold], same[folds != fold]) for fold in range(FOLDS)])
    agrees = (cosines >= thresholds[folds]) == same
    figures = {
        "pairs": len(rows),
        "threshold": fit(cosines, same),
        "held_out_agreement": agrees.mean(),
        "on_same": agrees[same].mean(),
        "on_different": agrees[~same].mean(),
        "commoner_label": max(same.mean(), 1 - same.mean()),
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
