"""Loads a causal language model in the precision that suits the device."""

import copy
import gc
from typing import Any

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from grpoflow.config.training import LOADING, TrainConfig
from grpoflow.models.fetch import Pretrained
from grpoflow.planning.shared import Shared


def device() -> torch.device:
    """The GPU if there is one, else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def free_memory() -> None:
    """Give back to the GPU what torch still holds of models that are gone, since vLLM takes most of the card."""
    gc.collect()
    torch.cuda.empty_cache()


def dtype(asked: str = "auto") -> torch.dtype:
    """`auto` is bfloat16 on a GPU that has it, and else float32, since bfloat16 is slower on most CPUs."""
    native = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if asked == "bfloat16" or (asked == "auto" and native) else torch.float32


def load_causal_lm(source: Pretrained, settings: TrainConfig, on_cpu: bool = False) -> Any:
    """Load a model under its public name, so that what is saved from it names its base properly."""
    place = torch.device("cpu") if on_cpu else device()
    options: dict[str, Any] = {"dtype": dtype(settings.dtype), "trust_remote_code": settings.trust_remote_code}
    if settings.attention != "auto":
        options["attn_implementation"] = settings.attention
    if settings.load_in_4bit:
        options["device_map"] = {"": torch.cuda.current_device() if place.type == "cuda" else "cpu"}
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=options["dtype"]
        )
    try:
        model = AutoModelForCausalLM.from_pretrained(source.folder, **options)
    except (OSError, ValueError, ImportError) as error:
        raise source.load_error(error) from None
    model.name_or_path = model.config.name_or_path = source.name
    if settings.load_in_4bit:
        for module in model.modules():
            # On some CPUs bitsandbytes would repack the weights when sampling, into a form that cannot be trained.
            if hasattr(module, "support_avx512bf16_for_cpu"):
                module.support_avx512bf16_for_cpu = False
        return model.eval()
    return model.to(place).eval()


def load_base(
    source: Pretrained, settings: TrainConfig, shared: Shared, on_cpu: bool = False, float32_head: bool = False
) -> Any:
    """A model to put an adapter on. The runs that share a job each get their own modules, around the same tensors."""
    if not shared.arms:
        return load_causal_lm(source, settings, on_cpu)
    key = ("base", source, settings.model_dump_json(include=LOADING), float32_head)
    base = shared.once(key, lambda: load_causal_lm(source, settings, on_cpu))
    if float32_head:
        use_float32_head(base)
    return copy.deepcopy(base, {id(tensor): tensor for tensor in (*base.parameters(), *base.buffers())})


def mixed_precision(settings: TrainConfig) -> torch.autocast:
    """A context, or decorator, under which float32 weights compute in bfloat16 if the arm's precision is that."""
    return torch.autocast(device().type, torch.bfloat16, enabled=dtype(settings.dtype) == torch.bfloat16)


class _Float32Head(torch.nn.Linear):
    float32_weight: torch.Tensor | None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight if self.float32_weight is None else self.float32_weight
        with torch.autocast(x.device.type, enabled=False):
            return torch.nn.functional.linear(x.float(), weight, None if self.bias is None else self.bias.float())


def use_float32_head(model: Any) -> None:
    """Compute the logits in float32. A bfloat16 weight is copied, since the input embeddings may share it."""
    head = model.get_output_embeddings()
    if not isinstance(head, _Float32Head):
        widened = None if head.weight.dtype == torch.float32 else head.weight.detach().float()
        head.register_buffer("float32_weight", widened, persistent=False)
        head.__class__ = _Float32Head


def is_plain_decoder(model: Any) -> bool:
    """Whether a model is a Llama or Qwen with full attention and fixed rotary positions."""
    config = model.config
    return (
        config.model_type in ("llama", "qwen2", "qwen3")
        and config.hidden_act == "silu"
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
        and config.rope_parameters["rope_type"] not in ("dynamic", "longrope")
    )
