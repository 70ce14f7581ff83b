"""What `train.max_lag` gains when the sampler, the judge and the learner each take the same time.

Each waits for one second, as if it worked on a device of its own, on top of a tiny model's real work.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from grpoflow.system.process import set_up_process

DELAY, STEPS, WARM_UP = 1.0, 16, 4


def delayed(work: Callable[..., Any]) -> Callable[..., Any]:
    def wait_then_work(*args: Any, **options: Any) -> Any:
        time.sleep(DELAY)
        return work(*args, **options)

    return wait_then_work


def step_seconds(folder: Path, models: dict[str, Path], lag: int) -> float:
    """The mean time between two steps' records."""
    from grpoflow.train import collector
    from grpoflow.train.learner import Learner
    from harness import Project
    from mock_provider import KEY, MockProvider

    with (
        MockProvider() as provider,
        patch.dict("os.environ", MOCK_JUDGE_KEY=KEY),
        patch.object(collector, "draw", delayed(collector.draw)),
        patch.object(Learner, "update", delayed(Learner.update)),
    ):
        provider.delay = DELAY
        train = {"steps": STEPS, "max_lag": lag, "learning_rate": 1e-4, "save_every": STEPS}
        project = Project(folder, models).edit(judge=provider.judge(concurrency=16), train=train, eval={"every": STEPS})
        written = sorted(project.run("train").trained().values())[WARM_UP - 1 :]
    return fmean((later - earlier) / 1e9 for earlier, later in pairwise(written))


def main() -> None:
    set_up_process()
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tiny import make_models

    with tempfile.TemporaryDirectory() as folder:
        models = make_models(Path(folder, "models"))
        seconds = [step_seconds(Path(folder, str(lag)), models, lag) for lag in range(3)]
    for lag in (1, 2):
        gain = seconds[0] / seconds[lag]
        print(f"lag {lag}: {seconds[lag]:.2f} s a step against {seconds[0]:.2f}, {gain:.2f}x (must reach 1.8)")


if __name__ == "__main__":
    main()
