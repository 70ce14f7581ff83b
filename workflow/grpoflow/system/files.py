"""Writing that survives a kill."""

import errno
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from grpoflow.errors import UserError
from grpoflow.system.process import describe

log = logging.getLogger(__name__)

_LEAST_FREE_BYTES = 2**16


@contextmanager
def staged(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a hidden path to write a file or folder at, then flush that if `durable`, and rename it to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        yield draft
        for written in [*draft.rglob("*"), draft] if durable else ():
            descriptor = os.open(written, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        if path.is_dir():
            remove(path)
        draft.replace(path)
    except UserError:
        raise
    except Exception as error:
        log.debug("writing %s failed", path, exc_info=True)
        raise _write_error(path, error) from error
    finally:
        with suppress(OSError):  # whatever stopped the write can stop this too, and must not hide that error
            remove(draft)


def _write_error(path: Path, error: Exception) -> UserError:
    """Torch, safetensors and DuckDB give no errno for a failed write, so the free space is looked at too."""
    number = error.errno if isinstance(error, OSError) else None
    if number in (errno.ENOSPC, errno.EDQUOT) or shutil.disk_usage(path.parent).free < _LEAST_FREE_BYTES:
        return UserError(f"{path}: the disk is full; what was saved before is intact; make room and repeat the command")
    reason = (
        describe(error)
        if isinstance(error, OSError)
        else f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    )
    return UserError(f"{path} could not be written: {reason}; what was saved before is intact")


def remove(path: Path) -> None:
    """Delete a file or folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def share(source: Path | str, target: Path | str) -> None:
    """Give a file or folder a second name, through hard links where the file system has them, and else as a copy."""
    if Path(source).is_dir():
        shutil.copytree(source, target, copy_function=share)
        return
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
