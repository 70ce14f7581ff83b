"""A time limit on a block of code that runs in the main thread."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_REPEAT_SECONDS = 0.5


class TimedOut(BaseException):
    """Not an `Exception`, so that a retry loop in the limited code does not swallow it."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `TimedOut` in the block once `seconds` have passed, and again until the block ends.

    The signal is SIGPROF, which leaves SIGALRM to the limited code. A thread sends it to a block that waits. The CPU
    timer sends it to one that computes without letting threads run, as a regular expression does.
    """
    thread, end, ended = threading.get_ident(), time.monotonic() + seconds, threading.Event()
    armed = True

    def interrupt(*_: object) -> None:
        if armed and time.monotonic() >= end:
            raise TimedOut

    def watch() -> None:
        while not ended.wait(max(end - time.monotonic(), 0) or _REPEAT_SECONDS):
            signal.pthread_kill(thread, signal.SIGPROF)

    previous, watcher = signal.signal(signal.SIGPROF, interrupt), threading.Thread(target=watch, daemon=True)
    watcher.start()
    signal.setitimer(signal.ITIMER_PROF, seconds, _REPEAT_SECONDS)
    try:
        yield
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        ended.set()
        watcher.join()
        signal.signal(signal.SIGPROF, previous)
