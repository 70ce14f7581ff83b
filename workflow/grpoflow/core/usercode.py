"""Loads a function or class from a user's file, and says where it went wrong."""

import functools
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from grpoflow.config.hashing import digest
from grpoflow.errors import UserError


def load_named(target: str, sources: Mapping[str, str]) -> Any:
    """What `file.py:name` names, from the file's source as the study read it."""
    file, _, name = target.rpartition(":")
    found = getattr(_module(file, sources[file]), name, None)
    if not callable(found):
        raise UserError(f"{target}: the file has no function or class of this name")
    return found


def describe_failure(error: BaseException, target: str) -> str:
    """An exception from a user's code, with the last line of their file that it passed."""
    file = target.rpartition(":")[0] or target
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error!s:.300}" + (f" ({file}:{lines[-1]})" if lines else "")


@functools.cache
def _module(file: str, source: str) -> ModuleType:
    module = ModuleType(f"grpoflow_user_{digest(file, source)}")
    module.__file__ = str(Path(file).absolute())
    sys.modules[module.__name__] = module
    sys.path.append(str(Path(module.__file__).parent))  # for the file's neighbours
    try:
        exec(compile(source, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise UserError(f"{file} does not load: {describe_failure(error, file)}") from error
    return module
