"""Python that passes tests. The candidate and the tests run in two sandboxes, and only data passes between."""

import ast
import builtins
import re
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from grpoflow.verifiers.fences import fenced_blocks
from grpoflow.verifiers.interface import Reference, Verdict, verdict
from grpoflow.verifiers.pipes import read_line, wall_seconds
from grpoflow.verifiers.sandbox import Sandbox

REASONS = ("no_answer", "syntax", "undefined", "wrong", "error", "exited", "timeout", "unsupported")

_LANGUAGES = ("", "python", "python3", "py")
# bubblewrap reports a signal as 128 more than its number.
_OUT_OF_TIME = {code for sent in (signal.SIGPROF, signal.SIGXCPU, signal.SIGKILL) for code in (-sent, 128 + sent)}
_PARSING = threading.Lock()  # the warning filters belong to the whole process


def reference(tests: Sequence[str], setup: str = "", entry_point: str | None = None, prefix: str = "") -> Reference:
    """A task. With `entry_point`, a test may define `check(candidate)`. `prefix` is the code to be continued."""
    if isinstance(tests, str) or len(tests) == 0 or not all(isinstance(test, str) and test.strip() for test in tests):
        raise ValueError("the tests must be a list of Python statements, with at least one")
    if not isinstance(setup, str) or not isinstance(prefix, str):
        raise ValueError("the tests' setup and the code to be continued must be text")
    if entry_point is not None and not (isinstance(entry_point, str) and entry_point.isidentifier()):
        raise ValueError(f"the entry point {entry_point!r} is not a Python name")
    return {"verifier": "code", "tests": list(tests), "setup": setup, "entry_point": entry_point, "prefix": prefix}


def flaw(reference: Reference) -> str | None:
    """Why the tests cannot judge anything, as far as reading them shows."""
    try:
        return None if _exam(reference)["names"] else "the tests use nothing that the solution defines"
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return "the tests are not valid Python"


def check(reference: Reference, text: str, sandbox: Sandbox) -> Verdict:
    """Judge the last block that defines what the tests use, or else the first block, or else the whole text."""
    exam = _exam(reference)
    blocks = [block for block in fenced_blocks(text) if block.language in _LANGUAGES]
    formatted = any(block.closed for block in blocks)
    defining = [block.body for block in blocks if _defines(block.body, exam["names"])]
    # A lone bare fence may close a block that the prompt opened.
    others = [block.body for block in blocks if block.closed or block.language] or [text.partition("\n```")[0]]
    source = textwrap.dedent(defining[-1]) if defining else others[0]
    if not source.strip():
        return verdict("no_answer", formatted)
    if reference["prefix"] and source.lstrip("\r\n")[0] in " \t":
        sources = [reference["prefix"].rstrip() + "\n" + source]
    else:
        sources = [exam["prefix"], textwrap.dedent(source)]
    reason, passed = _run(exam, sources, sandbox)
    return verdict(reason, formatted, passed / len(exam["tests"]))


def reveals(reference: Reference, text: str) -> bool:
    """Whether the text defines a function that the tests use. A signature with no body does not."""
    names = "|".join(_exam(reference)["names"])
    body = r"\([^\n]{0,500}?:(?:[ \t]*+(?:#[^\n]*+)?\r?\n\s*[ \t](?=[^\s.])| *+return\b)"
    return bool(re.search(rf"\bdef (?:{names}) ?{body}|\b(?:{names}) ?= ?lambda\b", text))


def _defines(source: str, names: list[str]) -> bool:
    return any(re.search(rf"\b(?:def|class) ++{name}\b|^{name} *+=(?!=)", source, re.MULTILINE) for name in names)


def _run(exam: dict[str, Any], sources: list[str], sandbox: Sandbox) -> tuple[str, int]:
    one, other = socket.socketpair()
    with (
        other,
        sandbox.start("examiner", exam, one) as examiner,
        sandbox.start("candidate", {"sources": sources, "names": exam["names"]}, other) as candidate,
    ):
        report = read_line(examiner, wall_seconds(sandbox.timeout))
        if report is None:
            return "timeout", 0
        if not report:
            return "timeout" if examiner.wait() in _OUT_OF_TIME else "error", 0
        reason, passed = report.split()
        with suppress(subprocess.TimeoutExpired):
            if reason == "exited" and candidate.wait(2) in _OUT_OF_TIME:
                reason = "timeout"
        return reason, int(passed)


def _exam(reference: Reference) -> dict[str, Any]:
    """The examiner's job. `names` come from the candidate, which cannot replace a built-in or a module."""
    entry_point, prefix, setup = reference["entry_point"], reference["prefix"], reference["setup"]
    if prefix.rstrip().endswith(":"):
        prefix = prefix.rstrip() + " pass\n"
    tests = [
        f"{test}\ncheck({entry_point})" if entry_point and re.search(r"(?m)^def check\(", test) else test
        for test in reference["tests"]
    ]
    with _PARSING, warnings.catch_warnings(action="ignore"):
        ast.parse(prefix)
        nodes = [node for source in (setup, *tests) for node in ast.walk(ast.parse(source))]
    free = {node.id for node in nodes if isinstance(node, ast.Name)} - _bound(nodes)
    dotted = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    modules = free & dotted & sys.stdlib_module_names
    names = {entry_point} if entry_point else free - modules - set(vars(builtins))
    if not names:  # the tested function has a built-in's name, such as `sum`
        compared = [node.left for node in nodes if isinstance(node, ast.Compare)]
        names = free & {
            call.func.id for call in compared if isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
        }
    return {"names": sorted(names), "modules": sorted(modules), "prefix": prefix, "setup": setup, "tests": tests}


def _bound(nodes: list[ast.AST]) -> set[str]:
    names = set()
    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
                names.add(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
    return names
