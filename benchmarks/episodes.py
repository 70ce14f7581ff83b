"""What keeping the attention cache between turns gains, on five-turn episodes of the treasure hunt.

The alternative samples every turn from scratch, in lockstep. Both keep their decoder, and so differ only in the cache.
"""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from grpoflow.core.interfaces import Engine
from grpoflow.core.records import Request, Sample, Sampling, WeightsVersion
from grpoflow.system.process import set_up_process

ROOT = Path(__file__).parents[1]
PROBLEMS, REPEATS, TURN_TOKENS = 2, 3, (2, 32)
ENDLESS = """
from treasure import TreasureHunt

class Endless(TreasureHunt):
    def step(self, action):
        return *super().step(action)[:2], False
"""


class FromScratch:
    """An engine that is never told what it has read before."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.rest, self.close = engine, engine.rest, engine.close

    def generate(self, requests: Sequence[Request], policy: WeightsVersion, sampling: Sampling) -> Iterator[Sample]:
        return self._engine.generate([replace(request, past=None) for request in requests], policy, sampling)


def compare(folder: Path, turn_tokens: int) -> None:
    from grpoflow.engines.torch.engine import TorchEngine
    from grpoflow.models.fetch import fetch
    from grpoflow.models.loading import load_causal_lm
    from grpoflow.models.renderer import Renderer
    from grpoflow.rollouts.sampler import Draw, Sampler, draw
    from grpoflow.study.load import load_study
    from grpoflow.study.setups import Setup
    from grpoflow.tasks.env import seeded_entries

    task = {"env": f"{folder}/endless.py:Endless", "max_turn_tokens": turn_tokens, "max_episode_tokens": 1024}
    study = load_study(Path("config/treasure.yaml"), {"task": task})
    arm = study.arms["grpo"]
    source, examples = fetch(arm.model), [entry.example for entry in seeded_entries(arm.task, False)][:PROBLEMS]
    engine, renderer = TorchEngine(load_causal_lm(source, arm.train), None, 64), Renderer(source, arm.task)
    seconds, tokens = [0.0, 0.0], [0, 0]
    with ExitStack() as stack:
        one = Sampler.of(study, Setup.of(arm), renderer, arm.train.group_size, arm.train, arm.engine.batch_size, stack)
        samplers = [replace(one, engine=each) for each in (engine, FromScratch(engine))]
        for repeat in range(REPEATS + 1):
            for index, sampler in enumerate(samplers):
                started = time.perf_counter()
                groups = draw([Draw(sampler, examples, WeightsVersion(0), (repeat,))])[0].groups()
                if repeat:  # the first is a warm-up
                    seconds[index] += time.perf_counter() - started
                    tokens[index] += sum(row.policy_tokens for group in groups for row in group.trajectories)
    gain = (seconds[1] / tokens[1]) / (seconds[0] / tokens[0])
    times = f"{seconds[0] / REPEATS:.1f} s against {seconds[1] / REPEATS:.1f}, for {tokens[0]} and {tokens[1]} tokens"
    print(f"turns of up to {turn_tokens} tokens: {times}, {gain:.2f}x (must reach 1.5)")


def main() -> None:
    set_up_process()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "treasure.py").write_bytes((ROOT / "config/treasure.py").read_bytes())
        Path(folder, "endless.py").write_text(ENDLESS)
        for turn_tokens in map(int, sys.argv[1:] or TURN_TOKENS):
            compare(Path(folder), turn_tokens)


if __name__ == "__main__":
    main()
