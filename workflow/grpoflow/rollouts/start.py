"""Samples a policy outside of any run, for a preview or for a judge's scale."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpoflow.config.engines import EngineConfig
from grpoflow.core.interfaces import Adapter
from grpoflow.core.records import Example, Group, WeightsVersion
from grpoflow.engines.build import build_engine
from grpoflow.engines.spec import EngineSpec
from grpoflow.models import loading
from grpoflow.models.fetch import Pretrained
from grpoflow.rollouts.sampler import Draw, Sampler, draw
from grpoflow.study.setups import Setup


def sample_start(
    source: Pretrained,
    setup: Setup,
    sampler: Sampler,
    examples: Sequence[Example],
    occasion: str,
    adapter: Adapter | None = None,
    weights: Path | None = None,
) -> list[Group]:
    """A group for each example. The torch engine draws them, since vLLM takes minutes to start."""

    def load_model() -> Any:
        base = loading.load_causal_lm(source, setup.loading, on_cpu=setup.resources.shard)  # it may fit no one GPU
        return adapter.build(base) if adapter else base

    spec = EngineSpec(source, setup.loading, load_model, setup.rollout_tokens, Path(), adapter)
    with closing(build_engine(EngineConfig(kind="torch"), spec)) as engine:
        [drawn] = draw([Draw(replace(sampler, engine=engine), examples, WeightsVersion(0, weights), (occasion,))])
    del engine
    loading.free_memory()
    return [each.group for each in drawn.groups()]
