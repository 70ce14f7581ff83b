"""The sample stage: completions of held-out prompts from each of a run's evaluated checkpoints."""

import functools
import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from grpoflow.core.files import lease, read_record, write_record
from grpoflow.core.records import Policy
from grpoflow.core.store import ArmStore
from grpoflow.data.prepare import load_split

if TYPE_CHECKING:
    from grpoflow.engines.groups import GroupSampler

log = logging.getLogger(__name__)


def sample(arm: ArmStore, seed: int, files: Mapping[int, Path]) -> None:
    """Write each step's file, unless another job has: the first to reach the untrained model does it for all."""
    with ExitStack() as stack:
        start_engine = functools.cache(lambda: _sampler(arm, seed, stack))
        for step, path in files.items():
            with lease(path):
                if path.exists():
                    continue
                (engine, sampler), started = start_engine(), time.monotonic()
                examples = load_split(arm.store, arm.name, "validation")[: arm.config.eval.prompts]
                policy = Policy(step, arm.run(seed).weights(step))
                groups = [
                    {
                        "prompt_id": drawn.group.example.id,
                        "prompt": drawn.group.example.prompt,
                        "completions": [
                            {"text": written.text, "truncated": written.truncated, "tokens": len(tokens.token_ids)}
                            for written, tokens in zip(drawn.group.completions, drawn.samples, strict=True)
                        ],
                    }
                    for drawn in sampler.draw(examples, policy, "eval", seed if step else None, step)
                ]
                write_record(path, {"engine": engine, "seconds": time.monotonic() - started, "groups": groups})
                log.info("%s seed %d: sampled step %d on %d prompts", arm.name, seed, step, len(examples))


def _sampler(arm: ArmStore, seed: int, stack: ExitStack) -> tuple[str, "GroupSampler"]:
    """One engine for all of a run's checkpoints, and its kind. It ends with `stack`."""
    from grpoflow.adapters import build_adapter
    from grpoflow.engines.choice import Choice, Setting, build_engine, choose
    from grpoflow.engines.groups import GroupSampler
    from grpoflow.models import loading
    from grpoflow.models.fetch import locate
    from grpoflow.models.renderer import Renderer

    config = arm.config
    if config.eval.engine:
        choice = choose(config.eval.engine, config, loading.device().type == "cuda")
    else:
        choice = Choice(read_record(arm.run(seed).beginning)["engine"], "the run trained with it")
    source = locate(arm.store, config.model)
    adapter, renderer = build_adapter(config.adapter, source.revision), Renderer(source, config.task)
    log_file = arm.store.study.results / "logs" / "vllm" / f"sample.{arm.name}-seed-{seed}.log"
    setting = Setting(
        config, source, adapter, lambda: adapter.build(loading.load_causal_lm(source)), renderer.context, log_file
    )
    engine = stack.enter_context(closing(build_engine(config.eval_engine, choice, setting)))
    sizes = (config.eval.samples, config.train.max_tokens, config.eval_temperature)
    return choice.kind, GroupSampler(engine, renderer, *sizes)
