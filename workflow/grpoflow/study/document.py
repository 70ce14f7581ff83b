"""A YAML file as plain data, with the line of each key."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import YAMLError

from grpoflow.errors import UserError, suggest

MAX_BYTES = 1_000_000
MAX_DEPTH = 30
#: In one list or block.
MAX_ENTRIES = 5_000
#: These two count a value again for each alias that repeats it.
MAX_VALUES, MAX_CHARACTERS = 100_000, 10_000_000

KeyPath = tuple[str, ...]


@dataclass(frozen=True)
class Document:
    """A study file's content, and where each part of it stands."""

    path: Path
    data: dict[str, Any]
    lines: dict[KeyPath, int]
    #: The file that this one `extends`. Its settings are in `data` too.
    base: "Document | None" = None

    def error(self, key: KeyPath, reason: str) -> UserError:
        """An error that names this file, the line of `key` or of its nearest parent, and the key."""
        known = (place for n in range(len(key), 0, -1) if (place := self._place(key[:n])))
        return UserError(f"{next(known, self.path)}: {'.'.join(key)}: {reason}")

    def _place(self, key: KeyPath) -> str | None:
        if key in self.lines:
            return f"{self.path}:{self.lines[key]}"
        return self.base._place(key) if self.base else None

    def arm_error(self, arm: str, key: KeyPath, reason: str) -> UserError:
        """An error about one of an arm's settings, placed in its overlay if that is where it is set."""
        own = ("arms", arm, *key)
        return self.error(own if self._place(own) else key, reason)


def parse_yaml(text: str | bytes) -> Any:
    """Read YAML 1.2, in which `1e-5` is a number and `12:00:00` and `no` are text."""
    return _yaml().load(text)


def missing_file(path: Path) -> str:
    """Say that `path` is not a file, and name its nearest neighbour."""
    if not path.parent.is_dir():
        return f"no such file (there is no folder {path.parent.absolute()})"
    files = [entry.name for entry in path.parent.iterdir() if entry.is_file()]
    return f"no such file in {path.parent.absolute()}" + (f"; {suggest(path.name, files)}" if files else "")


def read_document(path: Path) -> Document:
    """Read a study file, refusing duplicate keys and files past the limits above."""
    if not path.is_file():
        raise UserError(f"{path}: {missing_file(path)}")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path}: a study file may hold at most {MAX_BYTES:,} bytes")
    yaml = _yaml()
    yaml.Composer = _BoundedComposer
    try:
        root = yaml.compose(path.read_bytes())
        if not isinstance(root, MappingNode):
            raise UserError(f"{path}: expected settings such as `model:`, `task:` and `arms:`")
        lines = _key_lines(path, root)
        return Document(path, yaml.constructor.construct_document(root), lines)
    except _TooLong as error:
        raise UserError(f"{path}:{error}: a list or block may hold at most {MAX_ENTRIES:,} entries") from None
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UserError(f"{path}{f':{mark.line + 1}' if mark else ''}: not valid YAML: {cause}") from None


class _TooLong(Exception):
    """A list or block that begins on this line has too many entries."""


class _BoundedComposer(Composer):
    """Gives up on an overlong list or block as soon as it passes the limit, since parsing it whole takes minutes."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if parent is not None and len(parent.value) >= MAX_ENTRIES:
            raise _TooLong(parent.start_mark.line + 1)
        return super().compose_node(parent, index)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = 2 * MAX_DEPTH  # spares the parser's stack; `_key_lines` holds the limit itself
    return yaml


def _key_lines(path: Path, root: Node) -> dict[KeyPath, int]:
    lines: dict[KeyPath, int] = {}
    pending: list[tuple[KeyPath, Node]] = [((), root)]
    characters = 0
    while pending:
        parent, node = pending.pop()
        characters += len(parent[-1] if parent else "") + len(node.value if isinstance(node, ScalarNode) else "")
        if characters > MAX_CHARACTERS:
            raise UserError(f"{path}: more than {MAX_CHARACTERS:,} characters, with aliases")
        if len(parent) > MAX_DEPTH or len(lines) > MAX_VALUES:
            raise UserError(f"{path}: more than {MAX_DEPTH} levels or {MAX_VALUES:,} values, with aliases")
        children = []
        if isinstance(node, MappingNode):
            children = [(key.value, key, value) for key, value in node.value]
        elif isinstance(node, SequenceNode):
            children = [(str(index), item, item) for index, item in enumerate(node.value)]
        for name, start, child in children:
            key, line = (*parent, name), start.start_mark.line + 1
            if not isinstance(name, str):
                raise UserError(f"{path}:{line}: a key must be text; put text with braces in quotes")
            if key in lines:
                raise UserError(f"{path}:{line}: {'.'.join(key)}: duplicate key, first set on line {lines[key]}")
            lines[key] = line
            pending.append((key, child))
    return lines
