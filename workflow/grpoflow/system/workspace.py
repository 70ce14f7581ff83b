"""What would be global if a run had the process to itself: its code's modules, and what that code has read."""

import logging
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from typing import Any, ClassVar, TextIO, cast

import numpy as np

from grpoflow.system.hashing import derive_seed


@dataclass
class Workspace:
    """The user's code runs in the main thread alone, so one workspace is current at a time."""

    current: ClassVar["Workspace"]

    name: str = ""
    #: The modules of each folder of code (`system/imports.py`), and the watches on files (`system/reads.py`).
    scopes: dict[str, Any] = field(default_factory=dict)
    watches: list[Any] = field(default_factory=list)
    #: Called when the code reads the length of its run.
    on_reading_length: Callable[[], None] = lambda: None

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Be the current workspace until the block ends."""
        outer, Workspace.current = Workspace.current, self
        try:
            yield
        finally:
            Workspace.current = outer


Workspace.current = Workspace()


class _Labelled:
    """Stands in for stdout, and passes on each whole line with the name of the run that printed it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._begun = stream, dict[str, str]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        run = Workspace.current.name
        *lines, self._begun[run] = (self._begun.get(run, "") + text).split("\n")
        for line in lines:
            self._show(run, line)
        return len(text)

    def end(self) -> None:
        for run, line in self._begun.items():
            if line:
                self._show(run, line)

    def _show(self, run: str, line: str) -> None:
        line = f"{run}: {line}" if run else line
        print(line, file=self._stream, flush=True)
        logging.getLogger(__name__).debug("%s", line)


@contextmanager
def labelled_prints() -> Iterator[None]:
    """In this block, what the user's code prints names its run, and goes to the logs as well as to the terminal."""
    stream = _Labelled(sys.stdout)
    try:
        with redirect_stdout(cast("TextIO", stream)):
            yield
    finally:
        stream.end()


def seed_global_generators(*occasion: object) -> None:
    """So that what the user's code draws depends on nothing that ran before it. torch's counts once it is imported."""
    seed = derive_seed("global generators", *occasion)
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
