"""What samples completions, for training and evaluation alike: one file per kind."""

import logging

from torch.nn import Module

from grpoflow.config.settings import EngineConfig
from grpoflow.core.interfaces import Adapter, Engine
from grpoflow.engines.torch_engine import TorchEngine

log = logging.getLogger(__name__)


def build_engine(config: EngineConfig, model: Module, adapter: Adapter) -> Engine:
    """The engine that `config` asks for, over a model that `adapter` built."""
    engine = TorchEngine(model, adapter, config.batch_size)
    log.info(
        "engine: torch, on %s, by the %s path", next(model.parameters()).device, "fused" if engine.fused else "general"
    )
    return engine
