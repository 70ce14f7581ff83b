"""Pydantic's validation errors as a key of the study file and a reason."""

import re

from pydantic_core import ErrorDetails

from grpoflow.errors import suggest
from grpoflow.study.document import KeyPath

_WITH_KINDS = ("task", "adapter", "judge", "seeds")


def describe_error(error: ErrorDetails) -> tuple[KeyPath, str]:
    """The key at fault, below the block that was validated, and what is wrong with it."""
    parts = [str(part) for part in error["loc"] if part != "[key]"]
    # After a block that has kinds, pydantic names the one that it tried, which is no key of the file.
    key = tuple(part for before, part in zip(["", *parts], parts, strict=False) if before not in _WITH_KINDS)
    context, found = error.get("ctx", {}), error["input"]
    match error["type"]:
        case "setting":
            return (*key, *filter(None, context["key"].split("."))), context["reason"]
        case "missing":
            return key, "is required"
        case "literal_error":
            return key, _not_a_choice(found, context["expected"])
        case "union_tag_invalid":
            return (*key, "kind"), _not_a_choice(
                context["tag"], context["expected_tags"].replace("'reft'", "'loreft', 'direft'")
            )
        case "model_type" | "model_attributes_type" | "dict_type" | "union_tag_not_found":
            return key, "should be a block of settings, as in {key: value}"
        case "string_pattern_mismatch" if key[-1] == "api_key_env":
            return key, "should be the name of an environment variable, not the key itself"
    return key, f"{error['msg'].removeprefix('Input ')}; found {found!r:.60}"


def _not_a_choice(found: object, expected: str) -> str:
    choices = re.findall(r"'([^']*)'", expected)
    return f"{found!r:.60} is not known; {suggest(str(found), choices)}"
