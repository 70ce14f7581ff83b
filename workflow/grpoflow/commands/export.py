"""`grpoflow export`."""

from pathlib import Path

from grpoflow.config.adapters import AdapterConfig, LoraAdapterConfig, ReftAdapterConfig
from grpoflow.errors import UserError
from grpoflow.study.starts import read_manifest
from grpoflow.system.files import staged


def export(result: Path, folder: Path, trust_remote_code: bool, base: str | None = None) -> None:
    """Merge a result's adapter into its base model, and write that with the tokenizer."""
    result = result / "final" if (result / "final").is_dir() else result
    manifest = read_manifest(result)
    if obstacle := _obstacle(manifest.adapter):
        raise UserError(f"{result} cannot be merged: {obstacle}; grpoflow.load loads it as it is")
    if manifest.loading.get("load_in_4bit"):
        cause = "its 4-bit base would round the update away, and on the unquantised base it is another policy"
        raise UserError(f"{result} cannot be merged: {cause}; grpoflow.load loads it as it is")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is there already; choose another folder")

    from grpoflow.adapters.base import save_whole
    from grpoflow.adapters.saved import load

    # In bfloat16, adding a small update to a weight would round most of it away.
    model, tokenizer = load(result, trust_remote_code, dtype="float32", base=base)
    with staged(folder.absolute()) as draft:
        save_whole(model.merge_and_unload() if isinstance(manifest.adapter, LoraAdapterConfig) else model, draft)
        tokenizer.save_pretrained(draft)
    print(f"{folder} holds the merged model in float32, with its tokenizer.")


def _obstacle(adapter: AdapterConfig) -> str | None:
    """Why no weights of the base architecture give this adapter's policy."""
    if adapter.vllm_form and not adapter.positions:
        return None
    if isinstance(adapter, LoraAdapterConfig):
        return (
            f"with position: {adapter.position} its LoRA acts on some tokens only, and merged weights would act on all"
        )
    if isinstance(adapter, ReftAdapterConfig):
        return f"{adapter.kind} edits the output of whole blocks, which no change to the model's weights can do"
    return f"{adapter.kind} is an adapter of your own, and grpoflow does not know how it changes the model"
