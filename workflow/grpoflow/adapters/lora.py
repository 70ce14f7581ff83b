"""An ordinary PEFT LoRA, which PEFT loads as it is."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from grpoflow.adapters.base import BaseAdapter, product_norm, read_weights, save_whole
from grpoflow.config.adapters import LoraAdapterConfig
from grpoflow.errors import UserError, suggest
from grpoflow.models.loading import is_multimodal

_NAME = "default"
_WEIGHTS = "adapter_model.safetensors"
_ROUTED = re.compile(r"\.(experts|router|gate|shared_expert_gate)(\.|$)")
_TEXT, _NESTED = "base_model.model.model.layers.", "base_model.model.model.language_model.layers."


def _is_nested_on_disk(model: Any) -> bool:
    """Qwen3.5 is loaded without its vision tower, and so under other names than its checkpoint and vLLM have."""
    return bool(model.config.model_type.startswith("qwen3_5") and not is_multimodal(model))


def in_memory_names(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A saved adapter's weights, under the names that they have in this model."""
    return (
        {name.replace(_NESTED, _TEXT): own for name, own in weights.items()} if _is_nested_on_disk(model) else weights
    )


def lora_layers(model: Any) -> dict[str, Any]:
    """The adapted layers, by name."""
    return {name: layer for name, layer in model.get_base_model().named_modules() if hasattr(layer, "lora_A")}


class Lora(BaseAdapter):
    """Low-rank updates to linear layers."""

    mergeable = True

    def __init__(self, config: LoraAdapterConfig, revision: str | None, saved: Path | None = None) -> None:
        self.config = config
        self._revision, self._saved = revision, saved

    def build(self, base: Any) -> Any:
        """Wrap `base`. A is drawn from torch's generator and B is zero."""
        _check_targets(base, self.config.target_modules or [])
        dense = self._beside_experts(base)
        config = LoraConfig(
            r=self.config.rank,
            lora_alpha=self.config.alpha,
            lora_dropout=self.config.dropout,
            target_modules=dense or self.config.target_modules or "all-linear",
            exclude_modules=self._other_modalities(base) or None,
            task_type="CAUSAL_LM",
        )
        model = get_peft_model(base, config, revision=self._revision)
        built = model.peft_config[_NAME]
        # A set would be saved in a different order each time, and PEFT would take a shortened name for the experts'.
        built.target_modules = sorted(dense or built.target_modules)
        if _is_nested_on_disk(base):
            built.target_modules = [name.removeprefix("model.") for name in built.target_modules]
        built.exclude_modules = built.exclude_modules and sorted(built.exclude_modules)
        return model

    def _beside_experts(self, base: Any) -> list[str]:
        """In a mixture of experts, the targets apart from experts and routers, unless the saved adapter has those.

        PEFT would adapt every expert, which takes fifty times the parameters, and which vLLM does not serve.
        """
        if not hasattr(base.config.get_text_config(), "num_experts_per_tok"):
            return []
        if any(_ROUTED.search(name) for name in _saved_names(self._saved)):
            return []
        ends, others = tuple(f".{name}" for name in self.config.target_modules or ()), self._other_modalities(base)
        layers = (name for name in _linear_layers(base) if not ends or f".{name}".endswith(ends))
        return [name for name in layers if name not in others and not _ROUTED.search(name)]

    def _other_modalities(self, base: Any) -> list[str]:
        """The linear layers of vision and audio towers, which text never reaches, unless the saved adapter has them."""
        if not is_multimodal(base):
            return []
        text = {*base.get_decoder().modules(), base.get_output_embeddings()}
        others = [name for name, module in _linear_layers(base).items() if module not in text]
        saved = {key.partition(".lora_")[0].removeprefix("base_model.model.") for key in _saved_names(self._saved)}
        return others if saved.isdisjoint(others) else []

    def save(self, model: Any, folder: Path) -> None:
        """Write `adapter_config.json` and `adapter_model.safetensors`."""
        # Left to decide about embeddings, PEFT asks the Hub for the base model's config.
        model.save_pretrained(folder, selected_adapters=[_NAME], save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)
        if _is_nested_on_disk(model):  # PEFT and vLLM each skip the names that they do not know, so both are saved
            weights = load_file(folder / _WEIGHTS)
            both = {key: own.clone() for name, own in weights.items() for key in (name, name.replace(_TEXT, _NESTED))}
            save_file(both, folder / _WEIGHTS, {"format": "pt"})

    def load(self, model: Any, folder: Path) -> None:
        """Read saved weights into the adapter."""
        wanted = get_peft_model_state_dict(model, adapter_name=_NAME, save_embedding_layers=False)
        saved = read_weights(folder / _WEIGHTS, wanted, lambda weights: in_memory_names(model, weights))
        set_peft_model_state_dict(model, saved, _NAME)

    @torch.no_grad()
    def update_norms(self, model: Any) -> dict[str, float]:
        """The norm of each (alpha / rank) BA."""
        return {
            name: layer.scaling[_NAME] * product_norm(layer.lora_B[_NAME].weight, layer.lora_A[_NAME].weight)
            for name, layer in lora_layers(model).items()
        }

    @torch.no_grad()
    def save_merged(self, model: Any, folder: Path) -> None:
        """Merges into a copy: PEFT's own merge and unmerge would leave rounding errors in the base weights."""
        base = model.get_base_model()
        weights = {name.replace(".base_layer", ""): w for name, w in base.state_dict().items() if ".lora_" not in name}
        for name, layer in lora_layers(model).items():
            weights[f"{name}.weight"] = (layer.weight + layer.get_delta_weight(_NAME)).to("cpu", layer.weight.dtype)
        save_whole(base, folder, state_dict=weights)

    def merged_weights(self, model: Any) -> Iterator[tuple[str, Tensor]]:
        """Each adapted weight is merged into a copy when its turn comes."""
        adapted = {f"{name}.base_layer.weight": layer for name, layer in lora_layers(model).items()}
        for name, weight in model.get_base_model().named_parameters():
            if ".lora_" not in name:
                merged = weight + adapted[name].get_delta_weight(_NAME) if name in adapted else weight
                yield name.replace(".base_layer", ""), merged.detach()

    def is_identity(self, folder: Path) -> bool:
        """Whether every B is still zero."""
        return not any(weight.any() for name, weight in self._read(folder).items() if "lora_B" in name)

    def copy_for_vllm(self, folder: Path, target: Path, amplified: bool) -> None:
        """Amplifying scales each B until its largest entry is 1, and each A to the size with which it starts."""
        weights = self._read(folder)
        if amplified:
            weights |= {name: w / w.abs().max() for name, w in weights.items() if ".lora_" in name and w.any()}
            weights |= {name: w / w.shape[-1] ** 0.5 for name, w in weights.items() if "lora_A" in name}
        layers = sorted({name.partition(".lora_")[0].rpartition(".")[2] for name in weights})
        LoraConfig(r=self.config.rank, lora_alpha=self.config.alpha, target_modules=layers).save_pretrained(target)
        save_file(weights, target / _WEIGHTS)

    def _read(self, folder: Path) -> dict[str, Tensor]:
        """What `save` wrote, under PEFT's names."""
        [file] = folder.glob("*.safetensors")
        return {name.replace(f".{_NAME}.", "."): weight for name, weight in load_file(file).items()}


def _saved_names(folder: Path | None) -> list[str]:
    """A file that cannot be read has none here, since `load` will say what is wrong with it."""
    with suppress(OSError, SafetensorError):
        for file in folder.glob("*.safetensors") if folder else ():
            with safe_open(file, "pt") as tensors:
                return list(tensors.keys())
    return []


def _linear_layers(base: Any) -> dict[str, Any]:
    head = base.get_output_embeddings()
    return {
        name: module
        for name, module in base.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head
    }


def _check_targets(base: Any, targets: list[str]) -> None:
    """PEFT ignores an unknown name as long as one other matches."""
    linear = _linear_layers(base)
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            hint = suggest(target, {name.rpartition(".")[2] for name in linear})
            raise UserError(f"adapter.target_modules: the model's blocks have no linear layer {target!r}; {hint}")
