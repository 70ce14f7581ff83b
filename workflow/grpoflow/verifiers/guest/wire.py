"""How values cross between the tests and the candidate: as plain data in JSON, or as numbered handles."""

import json
import sys
from collections import deque
from collections.abc import Callable
from importlib import import_module
from typing import Any

MAX_MESSAGE = 32 << 20

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, bytes, bytearray)}
_TYPES = _COLLECTIONS | {kind.__name__: kind for kind in (bool, int, float, complex, str, dict)}
# Types that their text describes in full, and their modules.
_BY_TEXT = {"complex": "builtins", "Decimal": "decimal", "Fraction": "fractions"}


class Wire:
    """One end of the link. `export` numbers an object that is not plain data, and `resolve` looks a number up."""

    def __init__(self, descriptor: int, export: Callable[[Any], int], resolve: Callable[[int], Any]) -> None:
        self._reader = open(descriptor, "rb")  # noqa: SIM115
        self._writer = open(descriptor, "wb", closefd=False)  # noqa: SIM115
        self._export, self._resolve = export, resolve

    def send(self, value: Any) -> None:
        """Write one message."""
        self._writer.write(json.dumps(self._encode(value)).encode() + b"\n")
        self._writer.flush()

    def receive(self) -> Any:
        """Read one message."""
        if not (line := self._reader.readline(MAX_MESSAGE)).endswith(b"\n"):
            raise EOFError
        return self._decode(json.loads(line))

    def _encode(self, value: Any) -> Any:
        """A subclass crosses as its base, and leaves its own idea of equality behind."""
        if value is None or isinstance(value, bool | float | str):
            return value
        if isinstance(value, int):
            return value if value.bit_length() < 64 else ["int", hex(value)]
        if isinstance(value, dict):
            return ["dict", [[self._encode(key), self._encode(item)] for key, item in value.items()]]
        if isinstance(value, range):
            return ["range", [value.start, value.stop, value.step]]
        for name, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return [name, [self._encode(item) for item in value]]
        for name, module in _BY_TEXT.items():
            if isinstance(value, getattr(sys.modules.get(module), name, ())):
                return [name, str(value)]
        if isinstance(value, type) and value in _TYPES.values():
            return ["type", value.__name__]
        return ["handle", self._export(value)]

    def _decode(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        name, content = data
        match name:
            case "handle":
                return self._resolve(int(content))
            case "type":
                return _TYPES[content]
            case "int":
                return int(content, 16)
            case "dict":
                return {self._decode(key): self._decode(item) for key, item in content}
            case "range":
                return range(*content)
        if name in _BY_TEXT:
            return getattr(import_module(_BY_TEXT[name]), name)(str(content))
        return _COLLECTIONS[name](map(self._decode, content))
