"""An ordinary PEFT LoRA, which PEFT loads as it is."""

from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file

from grpoflow.config.settings import LoraAdapterConfig

_NAME = "default"


class Lora:
    """Low-rank updates to every linear layer but the output head."""

    mergeable = True

    def __init__(self, config: LoraAdapterConfig, revision: str | None) -> None:
        self._config = config
        self._revision = revision

    def build(self, base: Any) -> Any:
        """Wrap `base`. A is drawn from torch's generator and B is zero."""
        config = LoraConfig(
            r=self._config.rank, lora_alpha=self._config.alpha, target_modules="all-linear", task_type="CAUSAL_LM"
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
        set_peft_model_state_dict(model, load_file(folder / "adapter_model.safetensors"), _NAME)
