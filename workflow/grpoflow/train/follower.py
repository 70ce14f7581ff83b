"""A process that shares a run's steps with its leader; `team.py` starts it."""

import sys
from pathlib import Path

from grpoflow.config.study import Study
from grpoflow.core.process import set_up_process
from grpoflow.core.store import Store


def main(folder: str, name: str, seed: str, engine: str, start: str, rank: str) -> None:
    """Train from step `start`, until the run ends or the leader leaves."""
    set_up_process()
    from grpoflow.train.assembly import assemble
    from grpoflow.train.team import join

    arm = Store(Study.model_validate_json(Path(folder, "study.json").read_bytes())).arm(name)
    join(Path(folder), int(rank), arm.config.resources.processes)
    assemble(arm, int(seed), engine == "torch", None).train_from(arm.run(int(seed)), int(start))


if __name__ == "__main__":
    main(*sys.argv[1:])
