"""Loads a causal language model in the precision that suits the device."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from grpoflow.errors import UserError
from grpoflow.models.fetch import Pretrained


def device() -> torch.device:
    """The GPU if there is one, else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def dtype() -> torch.dtype:
    """bfloat16 on a GPU that has it. Elsewhere float32, since bfloat16 is slower on most CPUs."""
    native = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def load_causal_lm(source: Pretrained, precision: torch.dtype | None = None, on_cpu: bool = False) -> Any:
    """Load a model under its public name, so that what is saved from it names its base properly."""
    try:
        model = AutoModelForCausalLM.from_pretrained(source.folder, dtype=precision or dtype())
    except (OSError, ValueError) as error:
        raise UserError(f"model {source.name!r} does not load: {str(error).splitlines()[0]}") from None
    model.name_or_path = model.config.name_or_path = source.name
    return model.to("cpu" if on_cpu else device()).eval()


def is_plain_decoder(model: Any) -> bool:
    """Whether a model is a float32 Llama or Qwen with full attention and fixed rotary positions."""
    config = model.config
    return (
        config.model_type in ("llama", "qwen2", "qwen3")
        and model.dtype == torch.float32
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
        and config.rope_parameters["rope_type"] not in ("dynamic", "longrope")
    )
