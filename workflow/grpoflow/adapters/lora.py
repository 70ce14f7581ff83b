"""An ordinary PEFT LoRA, which PEFT loads as it is."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file

from grpoflow.config.settings import LoraAdapterConfig

_NAME = "default"
_WEIGHTS = "adapter_model.safetensors"


class Lora:
    """Low-rank updates to every linear layer but the output head."""

    mergeable = True

    def __init__(self, config: LoraAdapterConfig, revision: str | None) -> None:
        self._config = config
        self._revision = revision

    def build(self, base: Any) -> Any:
        """Wrap `base`. A is drawn from torch's generator and B is zero."""
        config = LoraConfig(
            r=self._config.rank,
            lora_alpha=self._config.alpha,
            lora_dropout=self._config.dropout,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        )
        model = get_peft_model(base, config, revision=self._revision)
        built = model.peft_config[_NAME]
        built.target_modules = sorted(built.target_modules)  # a set would be saved in a different order each time
        return model

    def save(self, model: Any, folder: Path) -> None:
        """Write `adapter_config.json` and `adapter_model.safetensors`."""
        # Left to decide about embeddings, PEFT asks the Hub for the base model's config.
        model.save_pretrained(folder, selected_adapters=[_NAME], save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)

    def load(self, model: Any, folder: Path) -> None:
        """Read saved weights into the adapter."""
        set_peft_model_state_dict(model, load_file(folder / _WEIGHTS), _NAME)

    @torch.no_grad()
    def save_merged(self, model: Any, folder: Path) -> None:
        """Merges into a copy: PEFT's own merge and unmerge would leave rounding errors in the base weights."""
        base = model.get_base_model()
        weights = {name.replace(".base_layer", ""): w for name, w in base.state_dict().items() if ".lora_" not in name}
        for name, layer in base.named_modules():
            if hasattr(layer, "lora_A"):
                weights[f"{name}.weight"] = (layer.weight + layer.get_delta_weight(_NAME)).to("cpu", layer.weight.dtype)
        base.save_pretrained(folder, state_dict=weights)

    def is_identity(self, folder: Path) -> bool:
        """Whether every B is still zero."""
        return not any(weight.any() for name, weight in load_file(folder / _WEIGHTS).items() if "lora_B" in name)
