"""Find out whether a change to GRPO training really helps, and what it cost to find out."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from grpoflow.api import RunFailed, Study, UserError, compare

__all__ = ["BUNDLE", "RunFailed", "Study", "UserError", "compare", "load"]

__version__ = "0.1.0"

#: The rules, profiles and default study. In a checkout these are links to the top-level folders.
BUNDLE = Path(__file__).parent / "bundle"


def load(path: str | Path, trust_remote_code: bool = False, base: str | Path | None = None) -> tuple[Any, Any]:
    """The model and tokenizer of any result, such as `results/e1/final`, ready to generate.

    A user's own adapter, or a model that comes with code, needs `trust_remote_code`. `base` says where the base model
    is, if not where it was in training. A folder is checked against the content that the result was trained from.
    """
    from grpoflow.adapters import saved

    return saved.load(Path(path), trust_remote_code, base=None if base is None else str(base))


def __getattr__(name: str) -> Any:
    """The names of `api.py` are imported when they are first used, since every job imports this file."""
    if name in __all__:
        from grpoflow import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
