"""The memory planner's estimates against measured peaks, on a random-weight Llama: bfloat16 on a GPU, else float32.

    python benchmarks/memory.py [--model FOLDER] [--tokens N]

Every row has a prompt of its own and runs to the token limit, as the planner assumes. On a GPU the peak is torch's
`max_memory_allocated`. On a CPU it is the most bytes that live tensors held at once.
"""

import argparse
import gc
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from speed import prepared, random_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from grpoflow.core.records import Batch, Request, RolloutGroup, Sampling, ScoredGroup, Trajectory, WeightsVersion
from grpoflow.planning.footprint import Footprint
from grpoflow.planning.model_shape import ModelShape
from grpoflow.system.process import set_up_process

ROWS = 4
CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "LoRA": ({}, {}),
    "LoRA, checkpointing": ({}, {"gradient_checkpointing": True}),
    "LoRA, top_p": ({}, {"top_p": 0.9}),
    "full, KL": ({"kind": "full"}, {"beta": 0.02}),
    "full, checkpointing": ({"kind": "full"}, {"gradient_checkpointing": True}),
}


class LiveTensors(TorchDispatchMode):
    """Counts the storages that operations return, until each is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.now = self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        for storage in (tensor.untyped_storage() for tensor in tensors if not tensor.is_mkldnn):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key: int) -> None:
        self.now -= self.sizes.pop(key)


def added_by(work: Callable[[], object], live: LiveTensors) -> int:
    """The bytes by which `work` raises memory at its peak."""
    if torch.cuda.is_available():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    with live:
        before = live.peak = live.now
        work()
    return live.peak - before


def compare(label: str, folder: Path, model: str, tokens: int) -> None:
    from grpoflow.cohort import Cohort
    from grpoflow.train.collector import LocalCollector
    from grpoflow.train.run import TrainingRun

    adapter, train = CASES[label]
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    sizes = {"prompts_per_step": 1, "group_size": ROWS, "max_tokens": tokens, "dtype": dtype, "steps": 2}
    arm = prepared(folder, model, adapter=adapter, train=sizes | train, engine={"kind": "torch"})
    short = arm.config.model_copy(update={"task": arm.config.task.model_copy(update={"max_prompt_tokens": tokens})})
    estimate, live = Footprint(ModelShape.read(Path(model, "config.json")), short), LiveTensors()
    mask = (False,) * tokens + (True,) * tokens
    rows = [Trajectory(tuple(range(row, row + 2 * tokens)), mask, (-9.0,) * tokens, 0) for row in range(ROWS)]
    batch = Batch(1, (ScoredGroup(RolloutGroup(None, rows), None, np.arange(ROWS) - 1.5),), 1)
    with Cohort(arm.store, [(arm.name, 42)]) as cohort:
        run = TrainingRun(cohort.members[0], None, cohort.shared, LocalCollector())
        learner, engine = run.learner, run.requester.sampler.engine
        for _ in range(2):  # the first update makes the optimiser's state
            update = added_by(lambda: learner.update(learner.prepare(batch), 1), live)
        requests = [Request(rows[0].token_ids[:tokens], row) for row in range(ROWS)]
        sampling = Sampling(tokens, 1.0, frozenset(range(49152)))  # the cache is allocated before the first token
        sampler = added_by(lambda: list(engine.generate(requests, WeightsVersion(0), sampling)), live)
        pairs = {"update": (estimate.update, update)}
        if torch.cuda.is_available():  # on a CPU the sampler merges a copy of the weights, which a GPU's does not
            pairs["sampler"] = estimate.torch_sampler, sampler
            pairs["resident"] = estimate.resident, torch.cuda.memory_allocated()
    cells = (
        f"{name} {ours / 2**30:.2f} / {real / 2**30:.2f} = {ours / real:.2f}" for name, (ours, real) in pairs.items()
    )
    print(f"{label}: {'; '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="default: 1.5B parameters on a GPU, and 0.2B on a CPU")
    parser.add_argument("--tokens", type=int, help="of each prompt and each completion; default: 512, or 64 on a CPU")
    args, on_gpu = parser.parse_args(), torch.cuda.is_available()
    set_up_process()
    print("GB, as estimated / measured:")
    with tempfile.TemporaryDirectory() as folder:
        like = "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = args.model or random_model(Path(folder, "model"), like, 1.5 if on_gpu else 0.2)
        for index, label in enumerate(CASES):
            compare(label, Path(folder, str(index)), model, args.tokens or (512 if on_gpu else 64))
            gc.collect()


if __name__ == "__main__":
    main()
