"""Finds models, in folders or on the Hub, and pins what was found. Imports no torch."""

import difflib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, snapshot_download
from huggingface_hub.constants import HF_HUB_CACHE

from grpoflow.errors import UserError
from grpoflow.store.formats import Damaged, read_record
from grpoflow.store.layout import Store
from grpoflow.store.seals import Stored
from grpoflow.study.models import content_id, listing, possible_ids
from grpoflow.system.hashing import file_digests, folder_files
from grpoflow.system.reads import changed_error

_WANTED = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model", "*.py"]
_HUB_ERRORS = (OSError, errors.HfHubHTTPError, errors.EntryNotFoundError, errors.HFValidationError)


@dataclass(frozen=True)
class Pretrained:
    """A model's files. `name` and `revision` are what another program would load it by."""

    folder: Path
    name: str
    revision: str | None

    def load_error(self, error: Exception) -> UserError:
        """One line about why transformers would not load it."""
        cause = str(error).strip().splitlines()[0]
        if "trust_remote_code" in str(error):
            cause = "it comes with code of its own, which runs only with train.trust_remote_code: true"
        return UserError(f"model {self.name!r} does not load: {cause}")


def check_exists(name: str, source: Path) -> None:
    """Refuse a name that is neither a folder nor a model that the Hub serves. Downloads no weights."""
    if not Path(name).is_dir():
        repository, _, revision = name.partition("@")
        try:
            hf_hub_download(repository, "config.json", revision=revision or None)
        except _HUB_ERRORS as error:
            raise UserError(f"{source}: {_not_found(name, error)}") from None


def config_file(store: Store, name: str, file: str = "config.json") -> Path:
    """A model's `config.json`, or another small file, without its weights."""
    if Path(name).is_dir() or store.pin(name).exists():
        return locate(store, name).folder / file
    repository, _, revision = name.partition("@")
    return Path(hf_hub_download(repository, file, revision=revision or None))


def fetch(name: str, revision: str | None = None) -> Pretrained:
    """Download a model if need be. A `revision` wins over the one in its name."""
    if Path(name).is_dir():
        return Pretrained(Path(name), str(Path(name).resolve()), None)
    if Path(name).is_absolute():
        raise UserError(f"model {name!r}: there is no such folder")
    repository, _, named = name.partition("@")
    try:
        folder = Path(snapshot_download(repository, revision=revision or named or None, allow_patterns=_WANTED))
    except _HUB_ERRORS as error:
        raise UserError(_not_found(name, error)) from None
    if not any(folder.rglob("*.safetensors")):
        raise UserError(f"model {name!r} has no safetensors weights; convert it and name the folder")
    return Pretrained(folder, repository, folder.name)


def pin(store: Store, name: str) -> None:
    """Fetch a model and record its identity, which the study keeps to from then on."""
    stored = Stored(store.pin(name), copied=True)
    found = fetch(name, read_record(stored.path)["revision"] if stored.restore() else None)
    record = {
        "name": name,
        **({"id": found.revision} if found.revision else _local_identity(store, name)),
        "revision": found.revision,
        "folder": str(found.folder),
        "bytes": sum(path.stat().st_size for path in folder_files(found.folder).values()),
    }
    if not found.revision and listing(found.folder) != store.study.model_listings[name]:
        raise changed_error(name)
    stored.write_record(record, indent=2)


def _local_identity(store: Store, name: str) -> dict[str, str]:
    """A model that the store has known by some id keeps it, so that moving it or adding a README reruns nothing."""
    files = file_digests(Path(name))
    content, possible = content_id(files), possible_ids(files)
    for path in (store.pin(name), *sorted(store.root.glob("models/*.json"))):
        with suppress(Damaged):
            if (known := read_record(path)).get("content") == content or known["id"] in possible:
                return {"id": known["id"], "content": content}
    return {"id": content, "content": content}


def locate(store: Store, name: str) -> Pretrained:
    """The model as the study pinned it, with no network if its files are still there."""
    if not store.pin(name).exists():
        return fetch(name)
    store.refuse_changed_model(name)
    record = read_record(store.pin(name))
    if record["revision"] and Path(record["folder"]).is_dir():
        return Pretrained(Path(record["folder"]), name.partition("@")[0], record["revision"])
    return fetch(name, record["revision"])


def _not_found(name: str, error: Exception) -> str:
    cached = (path.name.removeprefix("models--").replace("--", "/") for path in Path(HF_HUB_CACHE).glob("models--*"))
    beside = (str(path.parent) for path in Path(name).parent.glob("*/config.json"))
    near = difflib.get_close_matches(name, {*cached, *beside} - {name}, n=1, cutoff=0.8)
    advice = f"did you mean {near[0]!r}?" if near else "check its spelling, the network and HF_TOKEN"
    return f"model {name!r} is not a folder here, and the Hub did not serve it ({type(error).__name__}); {advice}"
