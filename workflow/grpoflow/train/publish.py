"""Copies a run's result from the store to where users look for it."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from grpoflow.config.adapters import CustomAdapterConfig
from grpoflow.config.settings import Arm
from grpoflow.store.cards import mark_cards
from grpoflow.store.formats import read_record
from grpoflow.store.layout import ArmStore
from grpoflow.store.published import OUTDATED
from grpoflow.store.seals import Check, Stored
from grpoflow.store.spec import SPEC
from grpoflow.study.resolved import Study
from grpoflow.study.starts import ADAPTER_CODE, ADAPTER_HELPERS, MANIFEST, PEFT_CONFIG, Manifest
from grpoflow.system.files import remove
from grpoflow.system.imports import absolute
from grpoflow.system.locks import lease

log = logging.getLogger(__name__)

_CARD = """\
---
{front_matter}tags: [grpo, trl, grpoflow]
---

# Arm {arm}, seed {seed}

`{base_model}` {origin}.

- Adapter: {adapter}
- Run key: `{key}`

`model, tokenizer = grpoflow.load(path)` loads it.
The run's `run.json` has every setting, the library versions and the hardware.
"""


def publish(arm: ArmStore, seed: int) -> None:
    """Copy a run's result, and say how the run ended."""
    outcome = copy_result(arm, seed)
    log.log(
        logging.WARNING if outcome["reason"] else logging.INFO,
        "%s seed %d %s; the weights of step %d are in %s",
        *(arm.name, seed, _ending(outcome), outcome["final_step"], arm.store.published(arm.name, seed) / "final"),
    )


def _ending(outcome: dict[str, Any]) -> str:
    return f"stopped early ({outcome['reason']})" if outcome["reason"] else "finished"


def _origin(config: Arm, outcome: dict[str, Any]) -> str:
    if config.is_external:
        return "as another trainer left it"
    steps = f"{outcome['final_step']} steps of {config.train.objective.upper()} on the `{config.task.kind}` task"
    return f"after {steps}, trained by grpoflow with the rewards {config.reward_weights}. The run {_ending(outcome)}"


def copy_result(arm: ArmStore, seed: int) -> dict[str, Any]:
    """Write the run's `final/`, `spec.json` and `run.json`, and return its outcome."""
    with lease(arm.store.published(arm.name, seed)):
        return _copy_result(arm, seed)


def _copy_result(arm: ArmStore, seed: int) -> dict[str, Any]:
    run, folder, config = arm.run(seed), arm.store.published(arm.name, seed), arm.config_of(seed)
    outcome = {"arm": arm.name, "seed": seed, **read_record(run.outcome), "key": run.spec.key}
    manifest = _manifest(arm, config, outcome["base_model"], outcome["base_revision"])
    outcome["base_model"] = manifest.model
    with Stored(folder / "final").writing() as draft:
        shutil.copytree(run.stored_weights(outcome["final_step"]).require(Check.BYTES), draft)
        shutil.copytree(run.tokenizer.path, draft, dirs_exist_ok=True)
        _name_base(draft / PEFT_CONFIG, manifest.model)
        (draft / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
        if isinstance(config.adapter, CustomAdapterConfig):
            _copy_code(arm.store.study, config.adapter.kind.rpartition(":")[0], draft)
        card = _CARD.format(
            front_matter=f"base_model: {outcome['base_model']}\n" if outcome["base_revision"] else "",
            origin=_origin(config, outcome),
            **outcome | {"adapter": config.adapter.model_dump_json()},
        )
        (draft / "README.md").write_text(card, encoding="utf-8")
    run.note()
    shutil.copyfile(run.folder / SPEC, folder / SPEC)
    Stored(folder / "run.json").write_record({**outcome, "config": config.model_dump(mode="json")}, indent=2)
    remove(folder / OUTDATED)
    mark_cards(arm.store, arm.name, seed)
    return outcome


def _manifest(arm: ArmStore, config: Arm, base_model: str, revision: str | None) -> Manifest:
    """A local base model is named by where it is now, which need not be where it was in training."""
    if revision:
        return Manifest.of(config, base_model, revision)
    name = arm.config.model
    pin = read_record(arm.store.pin(name))
    identity = {"model_content": pin.get("content", pin["id"]), "model_listing": arm.store.study.model_listings[name]}
    return Manifest.of(config, str(Path(name).resolve())).model_copy(update=identity)


def _name_base(peft_config: Path, model: str) -> None:
    if peft_config.exists():
        settings = json.loads(peft_config.read_bytes())
        if settings.get("base_model_name_or_path", model) != model:
            peft_config.write_text(json.dumps(settings | {"base_model_name_or_path": model}, indent=2))


def _copy_code(study: Study, file: str, folder: Path) -> None:
    """Keep a user's adapter with its result, and the modules that it imports from its own folder."""
    (folder / ADAPTER_CODE).write_text(study.code[file], encoding="utf-8")
    for name in study.helpers.get(file, {}):
        source = study.code.get(absolute(Path(file).parent / name))
        if source is not None and ".." not in Path(name).parts:
            (folder / ADAPTER_HELPERS / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / ADAPTER_HELPERS / name).write_text(source, encoding="utf-8")
