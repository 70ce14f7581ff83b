"""What would be global if a run had the process to itself: its code's modules, and what that code has read."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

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


def seed_global_generators(*occasion: object) -> None:
    """So that what the user's code draws depends on nothing that ran before it. torch's counts once it is imported."""
    seed = derive_seed("global generators", *occasion)
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
