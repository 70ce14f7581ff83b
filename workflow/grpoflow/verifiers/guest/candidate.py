"""Runs the model's code and answers requests about it. It never sees the tests, and nothing trusts it."""

import operator
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .confine import compiled, enter
from .wire import Wire

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (getattr, setattr, len, iter, next)},
    **{function.__name__: function for function in (operator.call, operator.getitem, operator.setitem)},
    "bool": bool,
    "str": str,
}


def main() -> None:
    """Send the values of the names that the tests use, then serve until the link closes."""
    job, parent = enter()
    os.close(parent)
    objects: dict[int, Any] = {}
    numbers: dict[int, int] = {}

    def export(value: Any) -> int:
        number = numbers.setdefault(id(value), len(numbers))
        objects[number] = value
        return number

    wire = Wire(job["link"], export, objects.__getitem__)
    module = sys.modules["solution"] = ModuleType("solution")
    try:
        for source in job["sources"]:
            exec(compiled(source), vars(module))
    except Exception as error:
        wire.send("syntax" if isinstance(error, SyntaxError) else "error")
        return
    wire.send({name: vars(module)[name] for name in job["names"] if name in vars(module)})
    while True:
        operation, target, args, keywords = wire.receive()
        try:
            wire.send((None, _OPERATIONS[operation](target, *args, **keywords), args))
        except Exception as error:
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            wire.send((kind.__name__, str(error)[:1000], args))
