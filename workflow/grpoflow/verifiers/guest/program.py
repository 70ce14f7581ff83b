"""Runs the model's code as a script, on one test's input. It never sees the expected output."""

import builtins
import io
import os
import sys
from types import ModuleType
from typing import Any

from .confine import compiled, enter

#: The exit status for code that does not compile.
SYNTAX_ERROR = 65


def main() -> None:
    """The link is the file that holds the input."""
    job, parent = enter()
    os.close(parent)
    os.dup2(job["link"], 0)
    os.dup2(job["stdout"], 1)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115  # the first one has read the job to its end
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # `site` would add these, and is not loaded
    _name_streams()
    try:
        parts = list(map(compiled, job["sources"]))
    except (SyntaxError, ValueError):
        sys.exit(SYNTAX_ERROR)
    if any("threading" in source for source in job["sources"]):
        _run_threads_in_place()
    module = sys.modules["__main__"] = ModuleType("__main__")
    for code in parts:
        exec(code, vars(module))


def _name_streams() -> None:
    """The sandbox has no /dev or /proc, so a program that opens its input or output by name gets the descriptor."""
    streams = {f"{folder}{number}": number for folder in ("/dev/fd/", "/proc/self/fd/") for number in (0, 1)}
    streams |= {"/dev/stdin": 0, "/dev/stdout": 1}
    open_file, open_descriptor = builtins.open, os.open

    def file(name: Any, *args: Any, **options: Any) -> Any:
        return open_file(os.dup(streams[str(name)]) if str(name) in streams else name, *args, **options)

    def descriptor(name: Any, *args: Any, **options: Any) -> int:
        return os.dup(streams[str(name)]) if str(name) in streams else open_descriptor(name, *args, **options)

    vars(builtins)["open"] = vars(io)["open"] = file
    vars(os)["open"] = descriptor


def _run_threads_in_place() -> None:
    """Contest programs start one thread to get a deeper stack, and the sandbox allows no threads."""
    import threading

    threading.Thread.start = lambda thread: thread.run()  # type: ignore[method-assign,assignment]
    threading.Thread.join = lambda *_, **__: None  # type: ignore[method-assign]
