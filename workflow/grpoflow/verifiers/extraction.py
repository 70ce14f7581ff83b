"""JSON that fits a schema and has the expected values."""

import json
import re
from contextlib import suppress
from typing import Any, NoReturn

from grpoflow.core.records import PASS
from grpoflow.verifiers.fences import fenced_blocks
from grpoflow.verifiers.interface import Reference, Verdict, verdict

REASONS = ("no_json", "schema", "wrong")


def reference(schema: dict[str, Any] | None, expected: Any) -> Reference:
    """A task. Without a schema any JSON is well formed."""
    try:
        schema, expected = json.loads(json.dumps([schema, expected], allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ValueError(f"the schema and the expected values must be JSON: {error}") from None
    if expected is None or expected == {}:
        raise ValueError("there are no expected values")
    if schema is not None:
        _check_schema(schema)
    return {"verifier": "json", "schema": schema, "expected": expected}


def check(reference: Reference, text: str) -> Verdict:
    """Judge the last fenced JSON block, or else the whole text."""
    blocks = [block.body for block in fenced_blocks(text) if block.language in ("", "json")]
    source = blocks[-1] if blocks else text.strip().removeprefix("```json").strip("`")
    try:
        value = json.loads(source, object_pairs_hook=_without_repeats, parse_constant=_refuse)
        if reference["schema"] is not None and not _fits(value, reference["schema"]):
            return verdict("schema", formatted=False)
    except (ValueError, RecursionError, OverflowError):
        return verdict("no_json", formatted=False)
    return verdict(PASS if _has(value, reference["expected"]) else "wrong", formatted=True)


def reveals(reference: Reference, text: str) -> bool:
    """Whether JSON with the expected values stands anywhere in the text."""
    for opening in re.finditer(r"[{\[]", text):
        with suppress(ValueError, RecursionError):
            if _has(json.JSONDecoder().raw_decode(text, opening.start())[0], reference["expected"]):
                return True
    return False


def _has(value: Any, expected: Any) -> bool:
    """Objects may have further keys. 1.0 is 1, but true is not."""
    if isinstance(expected, dict):
        return isinstance(value, dict) and all(key in value and _has(value[key], expected[key]) for key in expected)
    if isinstance(expected, list):
        return isinstance(value, list) and len(value) == len(expected) and all(map(_has, value, expected))
    return isinstance(value, bool) == isinstance(expected, bool) and bool(value == expected)


def _fits(value: Any, schema: dict[str, Any]) -> bool:
    from jsonschema.validators import validator_for
    from referencing import Registry

    # The default registry would download what it does not hold.
    return bool(validator_for(schema)(schema, registry=Registry()).is_valid(value))


def _check_schema(schema: Any) -> None:
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    def resolve(part: Resource[Any], resolver: Any) -> None:
        for key in ("$ref", "$dynamicRef"):
            if isinstance(part.contents, dict) and key in part.contents:
                try:
                    resolver.lookup(part.contents[key])
                except Unresolvable:
                    raise ValueError(f"the schema refers to {part.contents[key]!r}, which is not inside it") from None
        for child in part.subresources():
            resolve(child, resolver.in_subresource(child))

    if not isinstance(schema, dict):
        raise ValueError("the schema must be a JSON object")
    try:
        validator_for(schema).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"the schema is not valid: {error.message}") from None
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    resolve(root, Registry().resolver_with_root(root))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return unique


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
