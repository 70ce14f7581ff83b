"""A LoRA that acts on some of the prompt's tokens only."""

from pathlib import Path
from typing import Any

from grpoflow.adapters.base import BaseAdapter
from grpoflow.adapters.lora import Lora, lora_layers
from grpoflow.models.positions import PositionMask


class PositionedLora(Lora):
    """It cannot be merged, and is saved in a form that PEFT does not load: either would be another policy."""

    mergeable = False

    def build(self, base: Any) -> Any:
        """Mask the output of each B."""
        mask, model = PositionMask(base, self.config.position), super().build(base)
        for layer in lora_layers(model).values():
            for up in layer.lora_B.values():
                up.register_forward_hook(lambda _, __, update: mask(update))
        return model

    def save(self, model: Any, folder: Path) -> None:
        """Write A and B."""
        BaseAdapter.save(self, model, folder)

    def load(self, model: Any, folder: Path) -> None:
        """Read them back."""
        BaseAdapter.load(self, model, folder)
