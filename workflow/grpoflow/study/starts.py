"""Saved policies: what a folder says that it holds, and whether an arm can start from it."""

import json
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from grpoflow.config.adapters import AnyAdapterConfig, FullAdapterConfig, LoraAdapterConfig
from grpoflow.config.settings import Arm
from grpoflow.config.training import LOADING
from grpoflow.errors import UserError, suggest
from grpoflow.study.document import Document
from grpoflow.study.models import content_id, has_content, listing, pinned_ids, possible_ids
from grpoflow.study.resolved import SavedPolicy
from grpoflow.system.hashing import digest, file_digests

MANIFEST = "grpoflow.json"
#: The copy of a user's adapter that is kept with its results.
ADAPTER_CODE = "adapter.py"
#: The folder beside it that holds the local modules which it imports.
ADAPTER_HELPERS = "adapter_helpers"
PEFT_CONFIG = "adapter_config.json"
_FIXED_BY_STEM = (
    *("model", "adapter", "init_from", "resources.shard", "train.optimizer"),
    *("train.iterations", "train.max_lag", "train.save_every", "train.keep"),
)
PEFT_VARIANTS = ("use_dora", "use_rslora", "modules_to_save", "rank_pattern", "alpha_pattern", "lora_bias")


class Manifest(BaseModel):
    """What it takes to load a result."""

    format: Literal[1] = 1
    model: str
    revision: str | None = None
    adapter: AnyAdapterConfig
    loading: dict[str, Any] = {}
    #: For a base model in a folder: a hash of its content, and one of its files' place, sizes and times.
    model_content: str | None = None
    model_listing: str | None = None

    @classmethod
    def of(cls, arm: Arm, model: str, revision: str | None = None) -> "Manifest":
        """The manifest of an arm's results."""
        loading = arm.train.model_dump(include=LOADING, exclude_defaults=True)
        return cls(model=model, revision=revision, adapter=arm.adapter, loading=loading)


def read_manifest(folder: Path) -> Manifest:
    """The manifest of a result. An ordinary PEFT LoRA or transformers model implies one."""
    path = next((folder / name for name in (MANIFEST, PEFT_CONFIG) if (folder / name).is_file()), None)
    if path is None:
        if (folder / "config.json").is_file():
            return Manifest(model=str(folder), adapter=FullAdapterConfig(kind="full"))
        raise UserError(f"{folder} holds no {MANIFEST}, adapter_config.json or config.json")
    try:
        if path.name == MANIFEST:
            return Manifest.model_validate_json(path.read_bytes())
        peft = json.loads(path.read_bytes())
        if peft["peft_type"] != "LORA" or any(map(peft.get, PEFT_VARIANTS)):
            raise UserError(f"{path}: only a plain LoRA can be loaded, with none of {', '.join(PEFT_VARIANTS)}")
        adapter = LoraAdapterConfig(rank=peft["r"], alpha=peft["lora_alpha"], target_modules=peft["target_modules"])
        return Manifest(model=peft["base_model_name_or_path"], revision=peft.get("revision"), adapter=adapter)
    except (ValueError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{path}: is damaged, or from a later release: {cause:.200}") from None


def is_base_of(result: Path, manifest: Manifest, model: Path, results: Path | None = None) -> bool | None:
    """Whether the folder `model` holds a result's base model, or None if that cannot be told."""
    if manifest.model_listing == listing(model):
        return True
    if manifest.model_content:
        return has_content(model, {manifest.model_content}, results)
    ids, named = _ids_pinned_above(result, manifest), Path(manifest.model)
    if named.is_dir() and named.samefile(model):
        # Those pins counted documents, so an edited README is enough for their hash to differ.
        return True if not ids or has_content(model, ids, results) else None
    if not ids and named.is_dir():
        ids = {content_id(file_digests(named))}
    return has_content(model, ids, results) if ids else None


def _ids_pinned_above(result: Path, manifest: Manifest) -> set[str]:
    """Commit 9ec5183 put no hash in a manifest, but the results folder that holds one has its models' hashes."""
    if not (result / MANIFEST).is_file() or manifest.revision:
        return set()
    pins = (pin for folder in result.resolve().parents[1:3] for pin in folder.glob("store/models/*.json"))
    named = (pin for pin in pins if f'{Path(manifest.model).name}"' in pin.read_text(errors="replace"))
    return {value for pin in named for value in pinned_ids(pin)}


@dataclass
class Starts:
    """The folders that a study's `init_from` and `teacher` name."""

    #: A hash of all of each folder's files.
    digests: dict[str, str] = field(default_factory=dict)
    policies: dict[str, SavedPolicy] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add(self, name: str, manifest: Manifest) -> None:
        """The manifest and PEFT's config hold the base model's path, so only their adapter settings count."""
        if name not in self.digests:
            files = file_digests(Path(name))
            weights = content_id({file: value for file, value in files.items() if file not in (MANIFEST, PEFT_CONFIG)})
            settings = manifest.adapter.model_dump(mode="json", exclude_defaults=True)
            settings["kind"] = manifest.adapter.kind.rpartition(":")[2]
            self.digests[name] = digest(files)
            self.policies[name] = SavedPolicy(id=digest(weights, settings), former_ids=sorted(possible_ids(files)))


def read_starts(arms: dict[str, Arm], families: dict[str, str], document: Document, results: Path) -> Starts:
    """Hash each saved policy, and refuse an `init_from`, `fork_from` or `teacher` that does not fit its arm."""
    starts, checked = Starts(), set()
    for name, arm in arms.items():
        for key, start in arm.starts.items():
            try:
                if key == "fork_from":
                    _check_fork(start, arms, arm)
                if start in arms and arms[start].is_external and key == "init_from":
                    raise UserError(f"{start} is made by another trainer; name one of its folders")
                if start in arms:
                    saved = Manifest.of(arms[start], arms[start].model)
                elif Path(start).is_dir():
                    saved = read_manifest(Path(start))
                    starts.add(start, saved)
                else:
                    is_model = key == "teacher" and "/" in start
                    hint = f"a pretrained model is {{model: {start}}}" if is_model else suggest(start, arms)
                    raise UserError(f"{start} is neither an arm nor a folder; {hint}")
                if (start, arm.model) not in checked:
                    checked.add((start, arm.model))
                    starts.warnings += _check_base(start, saved, arm, results)
                if key == "init_from":
                    _check_shape(start, saved, arm)
            except UserError as error:
                raise document.arm_error(families[name], (key,), str(error)) from None
    try:
        TopologicalSorter({name: arms.keys() & arm.starts.values() for name, arm in arms.items()}).prepare()
    except CycleError as error:
        circle = error.args[1]
        raise document.error(("arms", families[circle[0]]), f"arms start from each other: {circle}") from None
    return starts


def _check_fork(start: str, arms: dict[str, Arm], arm: Arm) -> None:
    """Refuse a stem whose steps and saved state this arm could not go on from."""
    if start not in arms:
        raise UserError(f"no arm {start!r}; {suggest(start, arms)}")
    stem = arms[start]
    if stem.is_external or stem.train.epochs or arm.train.epochs or not 0 < stem.train.steps < arm.train.steps:
        raise UserError(f"give {start} the shared steps as train.steps, and this arm more, as its steps in all")
    if {stem.train.schedule, arm.train.schedule} != {"constant"}:
        raise UserError("both arms need train.schedule: constant, since any other depends on a run's length")
    for key in _FIXED_BY_STEM:
        theirs, ours = map(attrgetter(key), (stem, arm))
        if theirs != ours:
            raise UserError(f"{key} differs from that of {start}, and cannot change within a run")


def _check_base(start: str, saved: Manifest, arm: Arm, results: Path) -> list[str]:
    """Refuse a policy with another base model. Returns a warning if only the folders' names could be compared."""
    if saved.model == str(Path(start)):  # a whole model, which names no base
        return []
    theirs, ours = (Path(name.partition("@")[0]) for name in (saved.model, arm.model))
    same_name = theirs.resolve() == ours.resolve()
    by_content = Path(arm.model).is_dir() and not saved.revision
    same = is_base_of(Path(start), saved, Path(arm.model), results) if by_content else same_name
    if same is None and (same_name or (theirs.is_absolute() and theirs.name == ours.resolve().name)):
        return [
            f"{start} was trained from {saved.model}; {arm.model} has that name, but no hash shows it to be the same"
        ]
    if not same:
        changed = "whose files have changed since" if same_name else f"and this arm's model is {arm.model}"
        raise UserError(f"{start} was trained from {saved.model}, {changed}")
    return []


def _check_shape(start: str, saved: Manifest, arm: Arm) -> None:
    """Which layers it covers is checked once the model is loaded."""
    theirs, ours = saved.adapter.model_dump(), arm.adapter.model_dump()
    for key in ("kind", "rank", "alpha", "position", "layers", "options"):
        if str(theirs.get(key)).rpartition(".py:")[2] != str(ours.get(key)).rpartition(".py:")[2]:
            advice = "; to train on top of a whole model, name it as model" if theirs[key] == "full" else ""
            raise UserError(f"{start} has adapter.{key} {theirs[key]}, and this arm has {ours[key]}{advice}")
