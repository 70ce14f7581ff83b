"""Stores a policy that another trainer has saved as a run of one step, so that it is evaluated like our own.

A plain LoRA stays an adapter. Any other PEFT adapter is merged into its base, and stored as a whole model.
"""

import pickle
import re
import tempfile
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from grpoflow import __version__
from grpoflow.adapters import build_adapter
from grpoflow.adapters.base import trainable
from grpoflow.adapters.lora import in_memory_names
from grpoflow.cohort import Member
from grpoflow.config.adapters import AdapterConfig, CustomAdapterConfig, FullAdapterConfig, LoraAdapterConfig
from grpoflow.config.training import TrainConfig
from grpoflow.core.records import Example
from grpoflow.errors import UserError
from grpoflow.models.fetch import Pretrained, locate
from grpoflow.models.loading import from_pretrained, load_causal_lm
from grpoflow.models.renderer import Renderer
from grpoflow.store.identity import VERIFIER_VERSION
from grpoflow.study.checkpoints import adapter_weights, check_base, check_vocabulary, read_json
from grpoflow.study.starts import MANIFEST, PEFT_CONFIG, PEFT_VARIANTS, read_manifest

_PREFIX = "base_model.model."
_LORA_KEY = re.compile(rf"{re.escape(_PREFIX)}(.+)\.lora_[AB]\.weight")
#: A fine-tuned model's weights point almost the way that its base's do, and those of an unrelated one do not.
_LEAST_COSINE = 0.5
_LOGIT_TOLERANCE = 1e-2


def import_policy(member: Member, folder: Path, seconds: float) -> None:
    """Check a saved policy against the arm's base model, and end the run with it. `seconds` is its command's time."""
    arm, run, config = member.arm, member.arm.run(member.seed), member.arm.config
    source = locate(arm.store, config.model)
    check_base(folder, config.model, source.folder / "config.json")
    renderer = Renderer(source, config.task, config.train.trust_remote_code)
    prompt_ids = _check_tokenizer(folder, source, renderer, member)
    # It is read in float32 on the CPU, so that nothing is rounded and any GPU can evaluate it later.
    loading = TrainConfig(dtype="float32", trust_remote_code=config.train.trust_remote_code)
    with tempfile.TemporaryDirectory(dir=run.family, suffix=".draft", prefix=".") as scratch:
        settings, weights, logits = _converted(folder, source, loading, Path(scratch), prompt_ids)
        if settings.vllm_form == "whole" and config.eval_engine.url:
            raise UserError(f"{folder} is a whole model, which needs an engine that grpoflow starts, and no engine.url")
        adapter = build_adapter(settings, source.revision, {}, weights)
        torch.manual_seed(0)
        model = adapter.build(load_causal_lm(source, loading, on_cpu=True)).eval()
        run.save(0, lambda target, _: adapter.save(model, target), 1)
        adapter.load(model, weights)
    found = _logits(model, prompt_ids)
    if not found.isfinite().all():
        raise UserError(f"{folder} has weights that are not finite")
    if logits is not None and not torch.allclose(found, logits, atol=_LOGIT_TOLERANCE):
        raise UserError(
            f"{folder} computes something else than its weights do in {config.model}, so it has another base"
        )
    member.vouch_for(run, arm.store.study.training_models(arm.name))
    run.save(1, lambda target, _: adapter.save(model, target), 1)
    with run.tokenizer.writing() as draft:
        renderer.tokenizer.pad_token = renderer.tokenizer.pad_token or renderer.tokenizer.eos_token
        renderer.tokenizer.save_pretrained(draft)
    run.write_step(1, {"step": 1, "seconds": seconds}, [], {}, ())
    began = {"engine": run.spec.settings["engine.kind"], "hardware": {}, "verifier": VERIFIER_VERSION}
    run.beginning.write_record(began)
    run.finish(
        began
        | {"status": "finished", "reason": None, "steps": 1, "final_step": 1, "key": run.spec.key}
        | {"base_model": source.name, "base_revision": source.revision, "adapter": settings.model_dump(mode="json")}
        | {"trainable_parameters": sum(each.numel() for each in trainable(model).values())}
        | {"versions": {"grpoflow": __version__, **{name: version(name) for name in ("torch", "transformers", "peft")}}}
    )


def _check_tokenizer(folder: Path, source: Pretrained, renderer: Renderer, member: Member) -> tuple[int, ...]:
    """The base model's tokenizer does the evaluation, so a saved one must agree with it. Returns a prompt's ids."""
    config, example = member.arm.config, Example("", "What comes next?")
    [ours] = renderer.render([example])
    for place in (folder, folder.parent / "huggingface", *[folder.parent] * folder.name.startswith("lora_adapter")):
        if (place / "tokenizer_config.json").is_file():
            theirs = Renderer(source, config.task, config.train.trust_remote_code, tokenizer=place)
            check_vocabulary(str(folder), theirs.tokenizer.get_vocab(), config.model, renderer.tokenizer.get_vocab())
            if theirs.has_template and theirs.render([example]) != [ours]:
                advice = "give the arm a `model` folder with that template"
                raise UserError(f"{folder} has another chat template than {config.model}; {advice}")
            break
    return ours


def _converted(
    folder: Path, source: Pretrained, loading: TrainConfig, scratch: Path, prompt_ids: tuple[int, ...]
) -> tuple[AdapterConfig, Path, Tensor | None]:
    """The policy's settings, a folder that our adapter of that kind reads, and for a whole model its logits."""
    if (folder / MANIFEST).is_file():
        if isinstance(settings := read_manifest(folder).adapter, CustomAdapterConfig):
            raise UserError(
                f"{folder} has an adapter of your own; give the arm that `adapter`, `init_from` and 0 steps"
            )
        return settings, folder, None
    base = load_causal_lm(source, loading, on_cpu=True)
    if not (file := adapter_weights(folder)):
        whole = _whole_model(folder, base, source, loading)
        return FullAdapterConfig(kind="full"), folder, _logits(whole, prompt_ids)
    peft, weights = read_json(folder / PEFT_CONFIG), in_memory_names(base, _read_weights(file))
    save_file(weights, scratch / "adapter_model.safetensors")
    if plain := _plain_lora(peft, weights, base, folder):
        return plain, scratch, None
    (scratch / PEFT_CONFIG).write_bytes((folder / PEFT_CONFIG).read_bytes())
    try:
        adapted = PeftModel.from_pretrained(base, scratch)
        _refuse_strays(folder, get_peft_model_state_dict(adapted, save_embedding_layers=False).keys() - weights.keys())
        logits = _logits(adapted, prompt_ids)
        adapted.merge_and_unload().save_pretrained(scratch / "merged")
    except (ValueError, RuntimeError, AttributeError, TypeError, KeyError) as error:
        raise UserError(f"{folder} cannot be merged into {source.name}: {' '.join(str(error).split()):.300}") from None
    return FullAdapterConfig(kind="full"), scratch / "merged", logits


def _read_weights(file: Path) -> dict[str, Tensor]:
    """Under the names that PEFT saves. Some trainers leave out its prefix, or leave in the adapter's name."""
    try:
        saved = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except (SafetensorError, RuntimeError, pickle.UnpicklingError, EOFError) as error:
        raise UserError(f"{file} does not load: {error!s:.200}") from None
    names = (_PREFIX + name.removeprefix(_PREFIX).replace(".default.", ".") for name in saved)
    return {name: value.float().contiguous().clone() for name, value in zip(names, saved.values(), strict=True)}


def _plain_lora(peft: dict[str, Any], weights: dict[str, Tensor], base: Any, folder: Path) -> LoraAdapterConfig | None:
    """Its layers are read off the weights, since a config may give them as a pattern."""
    keys, alpha = [_LORA_KEY.fullmatch(name) for name in weights], peft.get("lora_alpha", 0)
    layers, modules = {key[1] for key in keys if key}, dict(base.named_modules())
    _refuse_strays(folder, layers - modules.keys())
    is_plain = peft.get("peft_type") == "LORA" and all(keys) and not any(map(peft.get, PEFT_VARIANTS))
    if not (is_plain and alpha == int(alpha)) or base.get_output_embeddings() in map(modules.get, layers):
        return None
    kinds = {name.rpartition(".")[2] for name in layers}
    is_everywhere = layers == {name for name in modules if name.rpartition(".")[2] in kinds}
    return LoraAdapterConfig(rank=peft["r"], alpha=int(alpha), target_modules=list(kinds if is_everywhere else layers))


def _whole_model(folder: Path, base: Any, source: Pretrained, loading: TrainConfig) -> Any:
    """transformers fills in any weight that a folder lacks at random, which would be evaluated in silence."""
    try:
        options: dict[str, Any] = {
            "dtype": torch.float32,
            "trust_remote_code": loading.trust_remote_code,
            "output_loading_info": True,
        }
        model, loaded = from_pretrained(folder, "auto", **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"{folder} does not load: {' '.join(str(error).split()):.300}") from None
    _refuse_strays(folder, loaded["missing_keys"])
    ours, theirs = (each.get_input_embeddings().weight.flatten() for each in (base, model))
    if ours.shape != theirs.shape or torch.cosine_similarity(ours, theirs, dim=0) < _LEAST_COSINE:
        raise UserError(f"{folder} is not made from {source.name}: their embeddings are unrelated")
    return model.eval()


def _refuse_strays(folder: Path, names: Iterable[str]) -> None:
    if names := sorted(names):
        raise UserError(
            f"{folder} does not fit the base model: only one of them has {names[0]} and {len(names) - 1} more"
        )


@torch.no_grad()
def _logits(model: Any, prompt_ids: tuple[int, ...]) -> Tensor:
    logits: Tensor = model(torch.tensor([prompt_ids])).logits
    return logits
