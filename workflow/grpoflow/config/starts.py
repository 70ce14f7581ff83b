"""Saved policies: what a folder says that it holds, and whether an arm can start from it."""

import json
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from grpoflow.config.adapters import AnyAdapterConfig, FullAdapterConfig, LoraAdapterConfig
from grpoflow.config.document import Document
from grpoflow.config.hashing import folder_digest
from grpoflow.config.settings import Arm
from grpoflow.config.training import LOADING
from grpoflow.errors import UserError, suggest

MANIFEST = "grpoflow.json"
#: The copy of a user's adapter that is kept with its results.
ADAPTER_CODE = "adapter.py"
_PEFT_VARIANTS = ("use_dora", "use_rslora", "modules_to_save", "rank_pattern", "alpha_pattern", "lora_bias")


class Manifest(BaseModel):
    """What it takes to load a result."""

    format: Literal[1] = 1
    model: str
    revision: str | None = None
    adapter: AnyAdapterConfig
    loading: dict[str, Any] = {}

    @classmethod
    def of(cls, arm: Arm, model: str, revision: str | None = None) -> "Manifest":
        """The manifest of an arm's results."""
        loading = arm.train.model_dump(include=LOADING, exclude_defaults=True)
        return cls(model=model, revision=revision, adapter=arm.adapter, loading=loading)


def read_manifest(folder: Path) -> Manifest:
    """The manifest of a result. An ordinary PEFT LoRA or transformers model implies one."""
    path = next((folder / name for name in (MANIFEST, "adapter_config.json") if (folder / name).is_file()), None)
    if path is None:
        if (folder / "config.json").is_file():
            return Manifest(model=str(folder), adapter=FullAdapterConfig(kind="full"))
        raise UserError(f"{folder} holds no {MANIFEST}, adapter_config.json or config.json")
    try:
        if path.name == MANIFEST:
            return Manifest.model_validate_json(path.read_bytes())
        peft = json.loads(path.read_bytes())
        if peft["peft_type"] != "LORA" or any(map(peft.get, _PEFT_VARIANTS)):
            raise UserError(f"{path}: only a plain LoRA can be loaded, with none of {', '.join(_PEFT_VARIANTS)}")
        adapter = LoraAdapterConfig(rank=peft["r"], alpha=peft["lora_alpha"], target_modules=peft["target_modules"])
        return Manifest(model=peft["base_model_name_or_path"], revision=peft.get("revision"), adapter=adapter)
    except (ValueError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path}: is damaged, or from a later release: {cause:.200}") from None


def check_starts(arms: dict[str, Arm], families: dict[str, str], document: Document) -> dict[str, str]:
    """Refuse an `init_from` or `teacher` that does not fit its arm. Returns a hash of each folder named."""
    digests: dict[str, str] = {}
    for name, arm in arms.items():
        for key in ("init_from", "teacher"):
            if not (start := getattr(arm, key)):
                continue
            try:
                if start in arms:
                    saved = Manifest.of(arms[start], arms[start].model)
                elif Path(start).is_dir():
                    saved = read_manifest(Path(start))
                    digests[start] = digests.get(start) or folder_digest(Path(start))
                else:
                    raise UserError(f"{start} is neither an arm nor a folder; {suggest(start, arms)}")
                _check_fit(start, saved, arm, same_shape=key == "init_from")
            except UserError as error:
                raise document.arm_error(families[name], (key,), str(error)) from None
    try:
        TopologicalSorter({name: {arm.init_from, arm.teacher} & arms.keys() for name, arm in arms.items()}).prepare()
    except CycleError as error:
        circle = error.args[1]
        raise document.error(("arms", families[circle[0]]), f"arms start from each other: {circle}") from None
    return digests


def _check_fit(start: str, saved: Manifest, arm: Arm, same_shape: bool) -> None:
    """Which layers it covers is checked once the model is loaded."""
    bases = {str(Path(name.partition("@")[0]).resolve()) for name in (saved.model, arm.model)}
    if len(bases) > 1 and saved.model != str(Path(start)):
        raise UserError(f"{start} was trained from {saved.model}, and this arm's model is {arm.model}")
    theirs, ours = saved.adapter.model_dump(), arm.adapter.model_dump()
    for key in ("kind", "rank", "alpha", "position", "layers", "options") if same_shape else ():
        if str(theirs.get(key)).rpartition(".py:")[2] != str(ours.get(key)).rpartition(".py:")[2]:
            advice = "; to train on top of a whole model, name it as model" if theirs[key] == "full" else ""
            raise UserError(f"{start} has adapter.{key} {theirs[key]}, and this arm has {ours[key]}{advice}")
