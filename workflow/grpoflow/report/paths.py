"""Keeps the user's folders out of the report, which is made to be sent. A path is shown by its last part."""

import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

#: A path begins where no word, address, tag or quotient goes on, or after `file://`, a flag or JSON's line break.
_START = r"(?:(?<![\w/.~<)\]}*-])|(?<=//)|(?<=\s-\w)|(?<=\\[nt]))"
#: The folders of a path that leaves the study's folder. "/no_think" and the like have none.
_FOLDERS = _START + r"(?:(?:~|\.\.)/|/(?=[\w.][^/\s]*/))(?:[^/\\\s'\"<>:,;()]+/)*"


class PathHider:
    """`settings` and `folders` name the paths to look for first, since one with a space cannot be told from prose."""

    def __init__(self, settings: Any, folders: Iterable[str]) -> None:
        self._short: dict[str, str] = {}
        for text in _texts(settings):
            is_whole = re.fullmatch(r"(?:(?:~|\.\.)/|/[^/\n]+/)[^\n]+", text)
            for path in [text] if is_whole else re.findall(_FOLDERS + r"[\w.-]*\w", text):
                name, copy = PurePath(path).name, 1
                while (short := name if copy == 1 else f"{name} ({copy})") in self._short.values():
                    copy += 1
                self._short.setdefault(path, short)
        for folder in {*folders, *(str(PurePath(path).parent) for path in self._short)} - {"/", "", "..", "~"}:
            self._short = {folder: ".", f"{folder}/": ""} | self._short
        known = (re.escape(path) + r"(?![\w-]|\.\w)" * (path[-1] != "/") for path in sorted(self._short, key=len)[::-1])
        self._known = re.compile(f"{_START}(?:{'|'.join(known) or '(?!)'})")

    def __call__(self, value: Any) -> Any:
        """A text, or anything that holds texts, with each path shortened."""
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self, value))
        if not isinstance(value, str) or "/" not in value:
            return value
        return re.sub(_FOLDERS, "", self._known.sub(lambda found: self._short[found[0]], value))


def _texts(value: Any) -> list[str]:
    parts = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] if isinstance(value, str) else [text for part in parts for text in _texts(part)]
