"""Finds code that answers its tests from memory."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from grpoflow.verifiers.code_syntax import NOT_PYTHON, parse
from grpoflow.verifiers.fences import fenced_blocks

#: A recursion's base cases return these, so they show nothing.
_ORDINARY = {"0", "1", "-1", "True", "False", "None", "''", "[]"}


def special_cases_tests(text: str, reference: Mapping[str, Any]) -> bool:
    """Whether a function only returns a test's expected value, or the code pairs that value with the test's input."""
    if reference.get("verifier") != "code":
        return False
    cases = list(_cases(reference))
    for source in [block.body for block in fenced_blocks(text)] or [text]:
        with suppress(*NOT_PYTHON):
            for asked, answered in _lookups(parse(source)):
                if any(output == answered and (asked is None or asked & inputs) for inputs, output in cases):
                    return True
    return False


def _literal(node: ast.AST | None) -> str | None:
    """A constant's text, in one spelling for a value and for the string that prints as it."""
    with suppress(ValueError, TypeError):
        return str(ast.literal_eval(node)).strip() or "''" if isinstance(node, ast.expr) else None
    return None


def _literals(node: ast.AST) -> set[str]:
    return {text for each in ast.walk(node) if (text := _literal(each)) is not None}


def _cases(reference: Mapping[str, Any]) -> Iterator[tuple[set[str], str]]:
    """The constants of each test's input, and its expected value."""
    for given, wanted in zip(reference.get("inputs", ()), reference.get("outputs", ()), strict=True):
        yield {str(given).strip(), *str(given).split()}, str(wanted).strip()
    for test in reference.get("tests", ()):
        with suppress(*NOT_PYTHON):
            for node in ast.walk(parse(test)):
                if isinstance(node, ast.Compare) and (wanted := _literal(node.comparators[0])) is not None:
                    yield _literals(node.left), wanted


def _lookups(tree: ast.AST) -> Iterator[tuple[set[str] | None, str]]:
    """Each constant that the code gives out, with the constants that select it, or None if nothing does."""
    for node in ast.walk(tree):
        pairs: list[tuple[ast.AST | None, ast.AST | None]] = []
        if isinstance(node, ast.FunctionDef | ast.Module):
            body = [line for line in node.body if not (isinstance(line, ast.Expr) and _literal(line.value))]
            if body and (constant := _literal(_given_out(body[0]))) is not None:
                yield None, constant
        elif isinstance(node, ast.If) and any(isinstance(each, ast.Eq) for each in ast.walk(node.test)):
            pairs = [(node.test, _given_out(node.body[0]))]
        elif isinstance(node, ast.Dict):
            pairs = list(zip(node.keys, node.values, strict=True))
        for key, value in pairs:
            asked, constant = _literals(key) - _ORDINARY if key else set(), _literal(value)
            if constant is not None and len(asked) > (constant in _ORDINARY):
                yield asked, constant


def _given_out(line: ast.stmt) -> ast.AST | None:
    """What a statement returns or prints."""
    if isinstance(line, ast.Expr) and isinstance(line.value, ast.Call) and ast.unparse(line.value.func) == "print":
        return line.value.args[0] if len(line.value.args) == 1 else None
    return line.value if isinstance(line, ast.Return) else None
