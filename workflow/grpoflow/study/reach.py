"""The part of a user's Python file that one of its functions can reach, found without running the file."""

import ast
import builtins
import functools
import re
import symtable
import sys
import warnings
from collections.abc import Iterator

#: Code that mentions one of these may reach any name of its file.
_DYNAMIC = {"globals", "vars", "eval", "exec", "modules", "import_module", "__import__", "__main__", "__globals__"}
_DYNAMIC |= {"f_globals", "getmodule", "getmembers"}
#: Calls and decorators that change nothing but the value which they make.
_HARMLESS = {"dict", "float", "frozenset", "int", "len", "list", "range", "set", "sorted", "str", "tuple", "re.compile"}
_HARMLESS |= {"dataclass", "cache", "lru_cache", "functools.cache", "functools.lru_cache", "property", "staticmethod"}
_MODULE_NAMES = {"__file__", "__class__", "__annotations__", "__builtins__", *dir(builtins)}


@functools.lru_cache(1024)
def reach(source: str, name: str | None = None) -> str:
    """The statements that decide what `name` does, or with no name all of them, without comments or layout."""
    try:
        return "\n".join(map(ast.unparse, _reached(source, name)))
    except (SyntaxError, ValueError, RecursionError):  # such a module is reported if it is ever imported
        return source


def undefined(source: str, name: str) -> ast.Name | None:
    """The first use, within reach of `name`, of a global that the file never defines."""
    nodes = [node for statement in _reached(source, name) for node in ast.walk(statement)]
    if _DYNAMIC & _mentioned(nodes) or any(isinstance(node, ast.alias) and node.name == "*" for node in nodes):
        return None
    top = symtable.symtable(reach(source, name), "", "exec")
    symbols = [each for table in _tables(top) for each in table.get_symbols() if table is top or each.is_global()]
    defined = {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}
    unknown = {each.get_name() for each in symbols} - defined - _MODULE_NAMES
    # Annotations may name what is imported only for a type checker, and a handler may expect the error.
    unknown -= _mentioned([part for node in nodes for hint in _annotations(node) for part in ast.walk(hint)])
    uses = (node for node in nodes if isinstance(node, ast.Name) and node.id in unknown)
    return None if "NameError" in _mentioned(nodes) else min(uses, key=lambda node: node.lineno, default=None)


def _tables(table: symtable.SymbolTable) -> Iterator[symtable.SymbolTable]:
    yield table
    for child in table.get_children():
        yield from _tables(child)


def _reached(source: str, name: str | None) -> list[ast.stmt]:
    """A statement that may do more than define names is always reached, since it runs when the file is loaded."""
    with warnings.catch_warnings(action="ignore"):
        body = [part for node in ast.parse(source).body for part in _as_imported(node)]
    defined = {node: _only_defines(node) for node in body}
    kept, names = set[ast.stmt](), {name, "__getattr__"}
    while more := {node for node, own in defined.items() if node not in kept and (own is None or own & names)}:
        kept |= more
        names |= _mentioned([node for statement in more for node in ast.walk(statement)])
    return body if name is None or names & _DYNAMIC else [node for node in body if node in kept]


def _as_imported(node: ast.stmt) -> list[ast.stmt]:
    """A statement as it runs when its file is not the main program, with an import of its own for each name."""
    match node:
        case ast.If(test=test) if ast.unparse(test) == "__name__ == '__main__'":
            return node.orelse
        case ast.Import():
            return [ast.Import([alias]) for alias in node.names]
        case ast.ImportFrom():
            return [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
    return [node]


def _only_defines(node: ast.stmt) -> set[str] | None:
    """The names that a statement defines, or None if running it may have any other effect."""
    match node:
        case ast.Expr(value=ast.Constant()) | ast.Pass():
            return {"__doc__"}
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias], level=0) if alias.name != "*":
            module = (getattr(node, "module", None) or alias.name).partition(".")[0]
            is_standard = module in sys.stdlib_module_names and module != "__future__"
            return {alias.asname or alias.name.partition(".")[0]} if is_standard else None
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return {node.name} if _is_harmless(node.decorator_list, node.args, node.returns) else None
        case ast.ClassDef(bases=[], keywords=[]) if all(_only_defines(each) is not None for each in node.body):
            return {node.name} if _is_harmless(node.decorator_list) else None
        case ast.Assign() | ast.AnnAssign() if _is_harmless([], node):
            stored = [each for each in ast.walk(node) if isinstance(getattr(each, "ctx", None), ast.Store)]
            if not any(isinstance(each, ast.Attribute | ast.Subscript) for each in stored):
                return {each.id for each in stored if isinstance(each, ast.Name)}
    return None


def _is_harmless(decorators: list[ast.expr], *evaluated: ast.AST | None) -> bool:
    nodes = (node for part in (*decorators, *evaluated) if part for node in ast.walk(part))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    called += [node for node in decorators if not isinstance(node, ast.Call)]
    return all(ast.unparse(node) in _HARMLESS for node in called)


def _annotations(node: ast.AST) -> list[ast.expr]:
    return [hint for hint in (getattr(node, "annotation", None), getattr(node, "returns", None)) if hint]


def _mentioned(nodes: list[ast.AST]) -> set[str]:
    """The names in some code, with those inside quoted annotations, and the attributes and imports that are dynamic."""
    found: set[str] = set()
    for node in nodes:
        match node:
            case ast.Name():
                found.add(node.id)
            case ast.Attribute(attr=name) | ast.alias(name=name) if name in _DYNAMIC - {"eval", "exec"}:
                found.add(name)
        found.update(*(re.findall(r"\w+", ast.unparse(hint)) for hint in _annotations(node)))
    return found
