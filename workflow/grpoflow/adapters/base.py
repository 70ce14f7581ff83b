"""What adapters have in common, users' own included."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from grpoflow.errors import UserError

# Under this name, neither PEFT nor vLLM mistakes the weights for an ordinary LoRA.
_WEIGHTS = "trainable.safetensors"


def trainable(model: Any) -> dict[str, Tensor]:
    """The parameters that training moves."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def product_norm(left: Tensor, right: Tensor) -> float:
    """The Frobenius norm of a low-rank product, without forming it."""
    left, right = left.double(), right.double()
    return float(((left.T @ left) * (right @ right.T)).sum().clamp(min=0).sqrt())


def save_whole(model: Any, folder: Path, **options: Any) -> None:
    """transformers writes only in the first process, but each one with a vLLM of its own needs the files."""
    with patch.object(model, "should_save_on_this_rank", return_value=True):
        model.save_pretrained(folder, **options)
    for file in getattr(model, "processor_files", ()):  # vLLM does not load a multimodal model without them
        shutil.copyfile(file, folder / file.name)


def read_weights(
    path: Path, wanted: Mapping[str, Tensor], renamed: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict
) -> dict[str, Tensor]:
    """A file's tensors, which must have exactly the names and shapes that are wanted."""
    try:
        saved = renamed(load_file(path))
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} does not load: {error}") from None
    for name in sorted(saved.keys() | wanted.keys()):
        theirs, ours = (list(side[name].shape) if name in side else "absent" for side in (saved, wanted))
        if theirs != ours:
            raise UserError(f"{path.parent} does not fit this adapter: {name} is {theirs} there and {ours} here")
    return saved


class BaseAdapter(ABC):
    """An `Adapter` for which only `build` need be written. It saves whatever that leaves trainable."""

    mergeable = False

    @abstractmethod
    def build(self, base: Any) -> Any:
        """Make `base` trainable, starting as the identity, and return it."""

    def save(self, model: Any, folder: Path) -> None:
        """Write the trainable parameters."""
        folder.mkdir(parents=True, exist_ok=True)
        save_file({name: value.detach().contiguous() for name, value in trainable(model).items()}, folder / _WEIGHTS)

    @torch.no_grad()
    def load(self, model: Any, folder: Path) -> None:
        """Read them back."""
        parameters = trainable(model)
        for name, value in read_weights(folder / _WEIGHTS, parameters).items():
            parameters[name].copy_(value)

    def update_norms(self, model: Any) -> dict[str, float] | None:
        """The update is how far the trainable parameters have moved."""
        return None
