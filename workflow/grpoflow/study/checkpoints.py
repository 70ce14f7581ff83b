"""What other trainers save: where in a folder the policy lies, and whether it belongs to an arm's base model."""

import json
import re
from pathlib import Path
from typing import Any

from grpoflow.errors import UserError
from grpoflow.study.models import content_id
from grpoflow.study.starts import MANIFEST, PEFT_CONFIG
from grpoflow.system.hashing import file_digests

#: Where the policy lies below a step's folder. verl writes `actor`, prime-rl `lora_adapters` and grpoflow `final`.
_PLACES = ("", "final", "actor/lora_adapter", "lora_adapter", "lora_adapters", "actor/huggingface", "huggingface")
_STEP = re.compile(r"(?:checkpoint-|global_step_|step_)(\d+)")
_WHOLE = ("model*.safetensors", "pytorch_model*.bin")
#: Unsloth trains on its own quantised copy of a model, under such a name.
_COPY = re.compile(r"(-unsloth)?-bnb-4bit$")
_SIZES = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")


def adapter_weights(folder: Path) -> Path | None:
    """The file with a PEFT adapter's weights."""
    return next(filter(Path.is_file, (folder / f"adapter_model.{kind}" for kind in ("safetensors", "bin"))), None)


def saved_policy(folder: Path, latest: bool = False) -> Path:
    """The folder with the policy's own files. If `latest`, a run's folder stands for its last step."""
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder")
    for place in (folder / name for name in _PLACES):
        is_whole = (place / "config.json").is_file() and any(any(place.glob(name)) for name in _WHOLE)
        if is_whole or (place / MANIFEST).is_file() or ((place / PEFT_CONFIG).is_file() and adapter_weights(place)):
            return place
    inner = (path for pattern in ("*", "weights/*") for path in folder.glob(pattern) if path.is_dir())
    if steps := {int(found[1]): path for path in inner if (found := _STEP.fullmatch(path.name))}:
        if latest:
            return saved_policy(steps[max(steps)])
        raise UserError(f"{folder} holds a run's steps; name one, such as {steps[max(steps)]}")
    if shard := next(folder.glob("**/model_world_size_*.pt"), None):
        merge = f"python -m verl.model_merger merge --backend fsdp --local_dir {shard.parent} --target_dir FOLDER"
        raise UserError(f"{folder} holds only verl's shards; make one model of them with `{merge}`")
    raise UserError(f"{folder} holds no {PEFT_CONFIG} or config.json with its weights")


def read_json(path: Path) -> dict[str, Any]:
    """One of a saved model's files of settings."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path}: is damaged: {error!s:.100}") from None


def check_base(folder: Path, model: str, config: Path) -> None:
    """Refuse a policy whose files name another base model, or give other sizes than the base model's `config`."""
    if not (folder / PEFT_CONFIG).is_file():
        if (folder / "config.json").is_file():
            theirs, ours = (
                each | each.get("text_config", {}) for each in map(read_json, (folder / "config.json", config))
            )
            for key in (key for key in _SIZES if key in theirs and key in ours and theirs[key] != ours[key]):
                raise UserError(f"{folder} is not made from {model}: its {key} is {theirs[key]}, and not {ours[key]}")
        return
    peft = read_json(folder / PEFT_CONFIG)
    if peft.get("lora_alpha") == 0:
        raise UserError(
            f"{folder / PEFT_CONFIG}: lora_alpha is 0, so the adapter does nothing; write in its true value"
        )
    if (named := peft.get("base_model_name_or_path")) and not _is_same_model(named, model):
        advice = f"if they are the same, correct base_model_name_or_path in its {PEFT_CONFIG}"
        raise UserError(f"{folder} was trained from {named}, and the arm's model is {model}; {advice}")


def _is_same_model(one: str, other: str) -> bool:
    """Two folders are compared by content. Otherwise only their names can be, since one is on another machine."""
    folders = Path(one), Path(other)
    if all((folder / "config.json").is_file() for folder in folders):
        return folders[0].samefile(folders[1]) or len({content_id(file_digests(folder)) for folder in folders}) == 1

    def short(name: str) -> str:
        cached = re.search(r"models--(?:[^/]+?--)?([^/]+)/snapshots/", name)
        return _COPY.sub("", cached[1] if cached else Path(name.partition("@")[0]).name).casefold()

    return short(one) == short(other)


def check_vocabulary(what: str, theirs: dict[str, int], model: str, ours: dict[str, int]) -> None:
    """Refuse a tokenizer in which one of the model's tokens has another id. It may have further tokens."""
    if unlike := [token for token, number in ours.items() if theirs.get(token) != number]:
        cause = f"{len(unlike):,} of its {len(ours):,} tokens, such as {min(unlike)!r}, have another id there"
        raise UserError(f"{what} has another tokenizer than {model}: {cause}")
