"""Locks that end with their holder, on any file system.

Where there is `flock`, the kernel releases a dead process's lock. Elsewhere, as on Lustre without its `flock` mount
option, the holder keeps renewing a marker file, and others take over a marker that is no longer renewed.
"""

import errno
import logging
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, LeaseCompromise, SoftFileLease, Timeout

log = logging.getLogger(__name__)

#: Seconds without renewal after which a marker's holder counts as dead.
MARKER_LIFETIME = 60.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquire(file: Path, wait: bool) -> BaseFileLock:
    """Take the lock in `file`. Unless told to wait, raise `Timeout` if a live process holds it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        return _flock(file, wait)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    marker = SoftFileLease(_marker(file), lease_duration=MARKER_LIFETIME, on_compromise=_stop, thread_local=False)
    # filelock watches a marker for a whole lifetime before it takes over one from another machine.
    marker.acquire(timeout=-1 if wait else 0 if _is_renewed(file) else 2 * MARKER_LIFETIME, poll_interval=0.5)
    return marker


@contextmanager
def lease(path: Path) -> Iterator[None]:
    """Be the only one at work on `path`."""
    with ExitStack() as stack:
        claim(path, stack, wait=True)
        yield


def claim(path: Path, stack: ExitStack, wait: bool) -> bool:
    """Hold the lease on `path` until `stack` ends, if it is free. To `wait` while holding another could deadlock."""
    try:
        lock = acquire(_lock_file(path), wait=False)
    except Timeout:
        if not wait:
            return False
        log.info("waiting for the job that is working on %s", path)
        lock = acquire(_lock_file(path), wait=True)
    stack.callback(lock.release)
    return True


def is_leased(path: Path) -> bool:
    """Whether a live process holds the lease on `path`."""
    try:
        _flock(_lock_file(path), wait=False).release()
    except Timeout:
        return True
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return _is_renewed(_lock_file(path))
    return False


def has_flock(folder: Path) -> bool:
    """Whether this folder's file system has `flock`. It leaves a lock file there."""
    lock = acquire(folder / ".probe.lock", wait=True)
    lock.release()
    return not isinstance(lock, SoftFileLease)


def _flock(file: Path, wait: bool) -> BaseFileLock:
    # filelock's own fallback is a marker that no other machine ever clears.
    lock = FileLock(file, thread_local=False, fallback_to_soft=False)
    lock.acquire(timeout=-1 if wait else 0)
    return lock


def _lock_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


def _marker(file: Path) -> Path:
    return file.with_suffix(".lease")


def _is_renewed(file: Path) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - _marker(file).stat().st_mtime < MARKER_LIFETIME
    return False


def _stop(loss: LeaseCompromise) -> None:
    """Another process may now write the same files, so this one ends at once. The store survives a kill."""
    log.error("the lock %s was lost (%s); the same command carries on", loss.lock_file, loss.reason)
    os.kill(os.getpid(), signal.SIGKILL)
