"""The trainable part of a model: one file per kind."""

from grpoflow.adapters.lora import Lora
from grpoflow.config.settings import LoraAdapterConfig
from grpoflow.core.interfaces import Adapter


def build_adapter(config: LoraAdapterConfig, revision: str | None) -> Adapter:
    """The adapter that `config` describes, for a base model at this Hub revision."""
    return Lora(config, revision)
