"""Loads a function or class from a user's file, and says where it went wrong."""

import ast
import asyncio
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from grpoflow.errors import UserError, suggest
from grpoflow.system.hashing import digest
from grpoflow.system.imports import Scope, absolute, compile_source, scope_of, user_files
from grpoflow.system.opened import notice_named_files
from grpoflow.system.reads import refuse_changed_files
from grpoflow.system.workspace import Workspace, seed_global_generators

# The folders of the code through which a user's function is called.
_CALLERS = (f"{Path(__file__).parents[1]}/", f"{Path(asyncio.__file__).parent}/")
# The scope of each function and class that has been loaded, by its id. The scope's modules keep it alive.
_scopes: dict[int, Scope] = {}


def load_named(target: str, sources: Mapping[str, str]) -> Any:
    """What `file.py:name` names, from the file's source as the study read it."""
    file, _, name = target.rpartition(":")
    scope = scope_of(file, sources)
    scope.activate()
    if file not in scope.loaded:
        scope.loaded[file] = _run_file(file, sources[file], scope)
    refuse_changed_files()
    found = getattr(scope.loaded[file], name, None)
    if not callable(found):
        raise UserError(f"{target}: the file has no function or class of this name")
    _scopes[id(found)] = scope
    return found


def definition_of(target: str, sources: Mapping[str, str]) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    """The `def` at the top level of its file that `file.py:name` names, found without running the file."""
    file, _, name = target.rpartition(":")
    nodes = (node for node in ast.parse(sources[file]).body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    return {node.name: node for node in nodes}.get(name)


def check_options(target: str, function: Callable[..., Any], options: Collection[str], taken: Collection[str]) -> None:
    """Refuse an option that a function would never get, or that would hide one of the `taken` keywords."""
    parameters, takes_any = _parameters(function)
    for name in options:
        if name in taken:
            raise UserError(f"{target} already gets a keyword {name!r}; give the option another name")
        if not (takes_any or name in parameters):
            raise UserError(f"{target} takes no option {name!r}; {suggest(name, parameters.keys() - taken)}")


def _parameters(function: Callable[..., Any]) -> tuple[Mapping[str, inspect.Parameter], bool]:
    """A function's parameters, and whether it takes any keyword."""
    parameters = inspect.signature(function).parameters
    return parameters, any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def call_with_keywords(function: Callable[..., Any], keywords: Mapping[str, Any]) -> Any:
    """Call a user's function with those of `keywords` that it can take, so that adding one breaks no function."""
    parameters, takes_any = _parameters(function)
    if scope := _scopes.get(id(function)):
        scope.activate()  # for the modules that it imports only when it is called
    returned = function(**{name: value for name, value in keywords.items() if takes_any or name in parameters})
    refuse_changed_files()
    return returned


def call_named(target: str, sources: Mapping[str, str], keywords: Mapping[str, Any]) -> Any:
    """Call the function that `file.py:name` names. An exception becomes a message with the user's own traceback."""
    function = load_named(target, sources)
    try:
        return call_with_keywords(function, keywords)
    except (Exception, SystemExit) as error:
        unbound = isinstance(error, TypeError) and "required positional argument" in str(error)
        given = f"; it is called with the keywords {', '.join(keywords)}" if unbound else ""
        raise UserError(f"{target} raised {describe_failure(error, target)}{given}\n{user_traceback(error)}") from error


def describe_failure(error: BaseException, target: str) -> str:
    """An exception from a user's code, with the last line of their file that it passed."""
    file = target.rpartition(".py:")[0] + ".py" if ".py:" in target else target
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error!s:.300}" + (f" ({file}:{lines[-1]})" if lines else "")


def user_traceback(error: BaseException, with_message: bool = True) -> str:
    """The traceback of an exception from a user's code, without the frames of ours that called it."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = list(itertools.dropwhile(lambda frame: frame.filename.startswith(_CALLERS), frames))
    message = traceback.format_exception_only(error) if with_message else []
    return "".join(["Traceback (most recent call last):\n", *traceback.format_list(theirs), *message]).rstrip()


def _run_file(file: str, source: str, scope: Scope) -> ModuleType:
    module = ModuleType(f"grpoflow_user_{digest(file, source, Workspace.current.name)}")
    module.__file__ = absolute(file)
    sys.modules[module.__name__] = module
    seed_global_generators("loading")  # a choice that the file makes as it loads is then the same in every job
    try:
        with scope.loading():
            exec(compile_source(source, file), vars(module))
        helpers = (getattr(sys.modules.get(name), "__file__", None) for name in sorted(scope.names))
        for each in (file, *filter(user_files.__contains__, helpers)):
            notice_named_files(str(each), user_files[str(each)])
    except (Exception, SystemExit) as error:
        raise UserError(f"{file} does not load: {describe_failure(error, file)}\n{user_traceback(error)}") from error
    return module
