"""What the runs of one job have in common, such as the base model, a judge's connection or a vLLM."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar, cast

from grpoflow.config.settings import Arm

T = TypeVar("T")


class Shared(ExitStack):
    """Builds each thing for the first run that asks. What it has opened ends with its block."""

    def __init__(self, arms: Sequence[Arm] = ()) -> None:
        super().__init__()
        #: The arm of each of the job's runs. There are none if a run has the job to itself.
        self.arms = arms if len(arms) > 1 else ()
        self._built: dict[Hashable, Any] = {}

    def once(self, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` returned for the first caller with this key."""
        if key not in self._built:
            self._built[key] = build()
        return cast("T", self._built[key])

    def opened(self, key: Hashable, build: Callable[[], AbstractContextManager[T]]) -> T:
        """Like `once`, for something that must be closed."""
        return self.once(key, lambda: self.enter_context(build()))
