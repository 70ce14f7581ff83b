"""Loads a causal language model in the precision that suits the device."""

import copy
import gc
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
)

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


def from_pretrained(folder: Path, attention: str, trust_remote_code: bool, **options: Any) -> Any:
    """What transformers loads from a folder, by the class and the attention that give its true logits for text."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        if attention == "sdpa":
            raise ValueError("it caps its attention logits, which train.attention: sdpa cannot do")
        attention = "eager" if attention == "auto" else attention
    options |= {} if attention == "auto" else {"attn_implementation": attention}
    is_only_multimodal = (
        type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    kind = AutoModelForImageTextToText if is_only_multimodal else AutoModelForCausalLM
    return kind.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)


def is_multimodal(model: Any) -> bool:
    """Whether a model has towers for images or sound, which text never reaches."""
    return model.config.get_text_config() is not model.config


def load_causal_lm(source: Pretrained, settings: TrainConfig, on_cpu: bool = False) -> Any:
    """Load a model under its public name, so that what is saved from it names its base properly."""
    place = torch.device("cpu") if on_cpu else device()
    options: dict[str, Any] = {"dtype": dtype(settings.dtype), "trust_remote_code": settings.trust_remote_code}
    # cuDNN builds a plan for each new shape, and decoding has a new shape at every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if settings.load_in_4bit:
        options["device_map"] = {"": torch.cuda.current_device() if place.type == "cuda" else "cpu"}
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=options["dtype"]
        )
    try:
        model = from_pretrained(source.folder, settings.attention, **options)
    except (OSError, ValueError, ImportError) as error:
        raise source.load_error(error) from None
    model.name_or_path = model.config.name_or_path = source.name
    model.processor_files = sorted(source.folder.glob("*processor_config.json")) if is_multimodal(model) else []
    for module in model.modules():  # a model's own code may compute no gradient outside training mode
        module.keeps_eval_mode = type(module).__module__.startswith(("transformers.", "torch."))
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


def start_training(model: Any) -> None:
    """Put only the adapter into training mode. The sampler has no dropout or router jitter, so the learner has none."""
    for module in model.modules():
        recomputes = getattr(module, "gradient_checkpointing", False)  # which it does only in training mode
        module.training = recomputes or not getattr(module, "keeps_eval_mode", False)
        for name, value in vars(module).items() if module.training and hasattr(module, "keeps_eval_mode") else ():
            if type(value) is float and "drop" in name:
                setattr(module, name, 0.0)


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
