"""Builds an engine of the kind that its settings name, importing only that one."""

import functools
from contextlib import closing
from dataclasses import replace

from grpoflow.config.engines import EngineConfig
from grpoflow.core.interfaces import Engine
from grpoflow.engines.orders import Batcher, one_by_one
from grpoflow.engines.spec import EngineSpec
from grpoflow.planning.shared import Shared
from grpoflow.planning.sharing import shared_batch_size, widest


def build_engine(config: EngineConfig, spec: EngineSpec) -> Engine:
    """An engine that serves one caller, who closes it. `config` is resolved."""
    return build_for_run(config, spec, Shared())[0]


def build_for_run(config: EngineConfig, spec: EngineSpec, shared: Shared) -> tuple[Engine, Batcher]:
    """A run's own engine, and what samples its orders in one batch with those of the job's other runs."""
    arms = shared.arms
    size = max(config.batch_size, shared_batch_size(arms) if arms else 0)
    engine: Engine
    if config.in_process:
        from grpoflow.engines.torch.engine import TorchEngine
        from grpoflow.engines.torch.grouped import sample_together
        from grpoflow.models.loading import dtype

        options = (config.batch_size, config.cuda_graphs, dtype(spec.loading.dtype))
        engine = TorchEngine(spec.model(), spec.adapter, *options, shared.once("decoder", dict))
    else:
        from grpoflow.engines.vllm.engine import VllmEngine
        from grpoflow.engines.vllm.server import VllmServer
        from grpoflow.engines.vllm.together import sample_together

        def open_server() -> closing[VllmServer]:
            longest = max(EngineSpec.longest_of(arm, spec.context, spec.scratch is not None) for arm in arms)
            for_all = replace(spec, longest=longest, adapter_config=widest(arms).adapter, adapters=len(arms))
            return closing(VllmServer(config.model_copy(update={"batch_size": size}), for_all))

        engine = VllmEngine(config, spec, shared.opened("vllm", open_server) if arms and not config.url else None)
    together = functools.partial(sample_together, batch_size=size)
    return engine, shared.once(sample_together, lambda: together) if arms else one_by_one
