"""The policy that the KL penalty pulls towards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from grpoflow.adapters.base import trainable
from grpoflow.planning.shared import Shared


class Reference:
    """A teacher, or else the policy as it is when this is made. Only its trainable weights are copied."""

    def __init__(self, policy: Any, teacher: Any, untrained: bool, start: str, shared: Shared) -> None:
        """`start` names the policy as it is now, for the runs that share a job."""
        self.teacher, self._policy, self.start, self.shared = teacher, policy, start, shared
        self._is_base = untrained and hasattr(policy, "disable_adapter")
        self._start = (
            {}
            if teacher or self._is_base
            else {name: value.detach().clone() for name, value in trainable(policy).items()}
        )

    @contextmanager
    def model(self) -> Iterator[Any]:
        """The reference. Unless that is a teacher, it is the policy itself, changed until the block ends."""
        if self.teacher:
            yield self.teacher
            return
        if self._is_base:
            with self._policy.disable_adapter():
                yield self._policy
            return
        self._exchange()
        try:
            yield self._policy
        finally:
            self._exchange()

    def _exchange(self) -> None:
        for name, parameter in trainable(self._policy).items():
            parameter.data, self._start[name] = self._start[name], parameter.data
