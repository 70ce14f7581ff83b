"""Loads any result, by its manifest."""

import logging
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from grpoflow.adapters import build_adapter
from grpoflow.config.adapters import CustomAdapterConfig
from grpoflow.config.training import TrainConfig
from grpoflow.errors import UserError
from grpoflow.models.fetch import Pretrained, fetch
from grpoflow.models.loading import load_causal_lm
from grpoflow.store.published import OUTDATED
from grpoflow.study.starts import ADAPTER_CODE, ADAPTER_HELPERS, Manifest, is_base_of, read_manifest

log = logging.getLogger(__name__)


def load_policy(folder: Path, settings: TrainConfig, base: Pretrained | None = None) -> Any:
    """The policy saved in a folder, on `base` or else on the model that its manifest names."""
    manifest, code = read_manifest(folder), {}
    config = manifest.adapter
    if config.kind == "full":
        return load_causal_lm(fetch(str(folder)), settings)
    if isinstance(config, CustomAdapterConfig):
        if not settings.trust_remote_code:
            raise UserError(f"{folder} runs its own {ADAPTER_CODE}; read that, then set trust_remote_code")
        file, _, name = config.kind.rpartition(":")
        if (folder / ADAPTER_HELPERS).is_dir():  # the file runs as if it lay among the copies of its helpers
            file = str(folder / ADAPTER_HELPERS / Path(file).name)
            config = config.model_copy(update={"kind": f"{file}:{name}"})
            code = {str(path): decode_source(path.read_bytes()) for path in Path(file).parent.rglob("*.py")}
        code[file] = decode_source((folder / ADAPTER_CODE).read_bytes())
    base = base or find_base(folder, manifest, None)
    adapter = build_adapter(config, base.revision, code, folder)
    model = adapter.build(load_causal_lm(base, settings))
    adapter.load(model, folder)
    return model.eval()


def find_base(folder: Path, manifest: Manifest, given: str | None) -> Pretrained:
    """A result's base model: the `given` one, or the one that it names."""
    named = Path(manifest.model)
    if given and not Path(given).is_dir():
        return fetch(given)
    if not given and (manifest.revision or not (named.is_absolute() or named.is_dir())):
        return fetch(manifest.model, manifest.revision)
    place = Path(given or named)
    is_there = (place / "config.json").is_file()
    if given and not is_there:
        raise UserError(f"{given} is not a model's folder: it has no config.json")
    if (same := is_there and is_base_of(folder, manifest, place)) is False:
        cause = f"the files in {place} are not those that it was trained from" if is_there else "that folder is gone"
        advice = "name the right folder as base in grpoflow.load, or as --base in grpoflow export"
        raise UserError(f"{folder} was trained from the model in {named}, and {cause}; {advice}")
    if same is None:
        log.warning("%s is taken for the base model of %s, though no hash shows it to be the same", place, folder)
    return fetch(str(place))


def load(folder: Path, trust_remote_code: bool, dtype: str | None = None, base: str | None = None) -> tuple[Any, Any]:
    """A result's model and tokenizer. Whether code runs is the caller's choice, never the folder's."""
    folder = folder / "final" if (folder / "final").is_dir() else folder
    manifest = read_manifest(folder)
    chosen = {"trust_remote_code": trust_remote_code, **({"dtype": dtype} if dtype else {})}
    settings = TrainConfig.model_validate(manifest.loading | chosen)
    if (folder.parent / OUTDATED).is_file():
        log.warning("%s: %s", folder, (folder.parent / OUTDATED).read_text(encoding="utf-8").strip())
    source = None if manifest.adapter.kind == "full" else find_base(folder, manifest, base)
    model = load_policy(folder, settings, source)
    words = source.folder if source and not (folder / "tokenizer_config.json").exists() else folder
    return model, AutoTokenizer.from_pretrained(words, trust_remote_code=trust_remote_code, padding_side="left")
