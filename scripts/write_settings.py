"""Write `config/schema.json` and the tables of `config/README.md` from the settings' classes."""

import json
from pathlib import Path
from typing import Any

from grpoflow.config.settings import Arm, StudyFile

FOLDER = Path(__file__).parents[1] / "config"
MARKER = "<!-- `make settings` writes everything below this line. -->\n"
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}
TYPES = {"string": "text", "boolean": "true or false", "array": "list", "object": "mapping"}

Schema = dict[str, Any]


def sparse(schema: Any) -> Any:
    """The same settings as an overlay gives them: nothing is required."""
    if isinstance(schema, list):
        return [sparse(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {"anyOf" if key == "oneOf" else key: sparse(value) for key, value in schema.items()}
    if "$ref" in kept:
        kept["$ref"] += "Overlay"
    return {key: value for key, value in kept.items() if key not in ("required", "discriminator", "default")}


def editor_schema() -> Schema:
    schema, arm = StudyFile.model_json_schema(), Arm.model_json_schema()
    schema["$defs"] |= {f"{name}Overlay": sparse(block) for name, block in arm.pop("$defs").items()}
    schema["properties"]["arms"]["additionalProperties"] = {"anyOf": [sparse(arm), {"type": "null"}]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def values_of(field: Schema) -> str:
    kind = field.get("anyOf", [field])[0]
    if choices := kind.get("enum") or ("const" in kind and [kind["const"]]):
        return ", ".join(f"`{choice}`" for choice in choices)
    name = kind.get("type", "object")
    return ", ".join([TYPES.get(name, name), *(f"{sign} {kind[key]:g}" for key, sign in BOUNDS.items() if key in kind)])


def table(title: str, block: Schema) -> str:
    lines = [f"\n## {title}\n\n{block['description']}\n", "| Key | Values | Default | Meaning |", "|---|---|---|---|"]
    for key, field in block["properties"].items():
        if "$ref" not in field and "oneOf" not in field:
            given = "unset" if field.get("default") is None else f"`{json.dumps(field['default'])}`"
            default = "required" if key in block.get("required", []) else given
            lines.append(f"| `{key}` | {values_of(field)} | {default} | {' '.join(field['description'].split())} |")
    return "\n".join(lines) + "\n"


def reference() -> str:
    schema = StudyFile.model_json_schema()
    text = table("Top level", schema)
    for key, field in schema["properties"].items():
        variants = [part for part in field.get("oneOf", [field.get("items", field)]) if "$ref" in part]
        for variant in variants:
            block = schema["$defs"][variant["$ref"].rpartition("/")[2]]
            kind = f" with `kind: {block['properties']['kind']['const']}`" if len(variants) > 1 else ""
            text += table(f"`{key}`{kind}", block)
    return text


def generated() -> dict[Path, str]:
    introduction = (FOLDER / "README.md").read_text(encoding="utf-8").partition(MARKER)[0]
    return {
        FOLDER / "README.md": introduction + MARKER + reference(),
        FOLDER / "schema.json": json.dumps(editor_schema(), indent=1) + "\n",
    }


if __name__ == "__main__":
    for path, content in generated().items():
        path.write_text(content, encoding="utf-8")
