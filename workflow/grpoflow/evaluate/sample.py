"""The sample stage: completions of held-out prompts from each of a run's evaluated checkpoints."""

import functools
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from grpoflow.core.files import lease, write_record
from grpoflow.core.records import Policy
from grpoflow.core.store import ArmStore
from grpoflow.data.prepare import load_split

if TYPE_CHECKING:
    from grpoflow.engines.groups import GroupSampler

log = logging.getLogger(__name__)


def sample(arm: ArmStore, seed: int, files: Mapping[int, Path]) -> None:
    """Write each step's file, unless another job has: the first to reach the untrained model does it for all."""
    sampler = functools.cache(lambda: _sampler(arm))
    for step, path in files.items():
        with lease(path):
            if path.exists():
                continue
            started = time.monotonic()
            examples = load_split(arm.store, arm.name, "validation")[: arm.config.eval.prompts]
            policy = Policy(step, arm.run(seed).weights(step))
            groups = [
                {
                    "prompt_id": drawn.group.example.id,
                    "prompt": drawn.group.example.prompt,
                    "completions": [
                        {"text": completion.text, "truncated": completion.truncated, "tokens": len(tokens.token_ids)}
                        for completion, tokens in zip(drawn.group.completions, drawn.samples, strict=True)
                    ],
                }
                for drawn in sampler().draw(examples, policy, "eval", seed if step else None, step)
            ]
            write_record(
                path, {"engine": sampler().engine.name, "seconds": time.monotonic() - started, "groups": groups}
            )
            log.info("%s seed %d: sampled step %d on %d prompts", arm.name, seed, step, len(examples))


def _sampler(arm: ArmStore) -> "GroupSampler":
    from grpoflow.adapters import build_adapter
    from grpoflow.engines import build_engine
    from grpoflow.engines.groups import GroupSampler
    from grpoflow.models.fetch import locate
    from grpoflow.models.loading import load_causal_lm
    from grpoflow.models.renderer import Renderer

    config = arm.config
    source = locate(arm.store, config.model)
    adapter = build_adapter(config.adapter, source.revision)
    engine = build_engine(config.engine, adapter.build(load_causal_lm(source)), adapter)
    renderer = Renderer(source, config.task)
    return GroupSampler(engine, renderer, config.eval.samples, config.train.max_tokens, config.eval_temperature)
