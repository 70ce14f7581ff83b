"""A script that compares answers by math-verify, one JSON line at a time, until its input closes."""

import ast
import json
import logging
import os
import re
import resource
import signal
import sys
from functools import lru_cache
from typing import Any, NoReturn

MEMORY_BYTES = 2 << 30


def arithmetic(text: str, *_: Any, **__: Any) -> Any:
    """Stands in for SymPy's `parse_expr`, which hands its text to `eval`. Knows numbers, names and operators."""
    import sympy  # type: ignore[import-untyped]

    def build(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                return sympy.Number(number)
            case ast.Name(id=name):
                return sympy.Symbol(name)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
                return build(node.operand) * (-1 if isinstance(node.op, ast.USub) else 1)
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                return build(node.left) + build(node.right) * (-1 if isinstance(node.op, ast.Sub) else 1)
            case ast.BinOp(op=ast.Mult() | ast.Div()):
                return build(node.left) * build(node.right) ** (-1 if isinstance(node.op, ast.Div) else 1)
            case ast.BinOp(op=ast.Pow()):
                return sympy.Pow(build(node.left), build(node.right), evaluate=False)
        raise SyntaxError("not arithmetic")

    return build(ast.parse(text.strip(), mode="eval").body)


def forbid_eval() -> None:
    """Close SymPy's way from text to `eval`. Its `sympify` takes that way with any string that it is given."""
    from sympy.parsing import sympy_parser  # type: ignore[import-untyped]

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise SyntaxError("text is never evaluated")

    sympy_parser.eval_expr = refuse
    sympy_parser.parse_expr = sys.modules["sympy.parsing"].parse_expr = arithmetic  # type: ignore[attr-defined]


@lru_cache(maxsize=256)
def read(text: str, marked: bool) -> list[Any]:
    """What math-verify makes of an answer, or finds in a text."""
    from math_verify import LatexExtractionConfig, parse  # type: ignore[import-untyped]

    if not marked:
        return list(parse(text, parsing_timeout=0))
    latex = re.sub(r"\\\$|(?<!\\)\\[()\[\]]|\$", "", " ".join(text.split())).strip("*").replace("**", "^")
    # math-verify cannot read a full stop after a unit, and takes the "c" of "a + c" for a unit.
    latex = re.sub(r"(?<=[-+*/=]) |(?<!\\right)[.,]$", "", latex)
    boxed = [LatexExtractionConfig(boxed_match_priority=0)]
    return list(parse(rf"\boxed{{{latex} }}", boxed, extraction_mode="first_match", parsing_timeout=0))


def compare(gold: str, text: str, marked: bool) -> str:
    """The reason of the verdict."""
    from math_verify import verify

    if not (answer := read(text, marked)):
        return "no_answer"
    return "pass" if verify(read(gold, True), answer, timeout_seconds=0) else "wrong"


def main() -> None:
    """Serve. The timer counts CPU time, and its signal ends the process wherever it is stuck."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    logging.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux" and not 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] < MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    forbid_eval()
    # math-verify hides its own failures, so a broken installation would call every answer wrong.
    if compare(r"\frac{\sqrt{4}}{4}", "It is 1/2.", False) != "pass":
        sys.exit("math-verify fails on a known answer; reinstall it")
    print("ready", file=replies)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
        reason = compare(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(reason, file=replies)


if __name__ == "__main__":
    main()
