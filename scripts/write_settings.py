"""Write `config/schema.json` and the tables of `config/README.md` from the settings' classes."""

import json
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel

from grpoflow.config.adapters import AnyAdapterConfig
from grpoflow.config.comparison import Contrast, SeedRange
from grpoflow.config.evaluation import EvalConfig, SuiteConfig
from grpoflow.config.judges import JudgeConfig
from grpoflow.config.settings import Arm, StudyFile, TeacherConfig
from grpoflow.config.tasks import AnyTaskConfig, FrozenConfig, HubData, SandboxConfig, TaskConfig
from grpoflow.config.training import AdvantageConfig, TrainConfig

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
    arm["properties"]["sweep"] = schema["properties"]["sweep"]
    schema["properties"]["arms"]["additionalProperties"] = {"anyOf": [sparse(arm), {"type": "null"}]}
    required: Schema = {
        "if": {"required": ["extends"]},
        "then": {"required": ["results"]},
        "else": {"required": schema.pop("required")},
    }
    task = schema["properties"]["task"]
    # A study that extends another gives only some of a task's settings.
    schema["properties"]["task"], required["else"]["properties"] = sparse(task), {"task": task}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, **required}


def values_of(field: Schema) -> str:
    kind = field.get("anyOf", [field])[0]
    if choices := kind.get("enum") or ("const" in kind and [kind["const"]]):
        return ", ".join(f"`{choice}`" for choice in choices)
    if "oneOf" in field:
        return "see meaning"
    if "anyOf" in field and len([part for part in field["anyOf"] if part.get("type") != "null"]) > 1:
        return "see meaning"
    name = kind.get("type", "object")
    return ", ".join([TYPES.get(name, name), *(f"{sign} {kind[key]:g}" for key, sign in BOUNDS.items() if key in kind)])


def table(title: str, model: type[BaseModel], parent: type[BaseModel] | None = None) -> str:
    """A block's settings, less its inner blocks and what it takes unchanged from `parent`."""
    block, inherited = model.model_json_schema(), parent.model_fields if parent else {}
    lines = []
    for key, field in block["properties"].items():
        own, theirs = model.model_fields[key], inherited.get(key)
        meaning = own.description or (theirs and theirs.description)
        if meaning and "$ref" not in field and not (theirs and theirs.default == own.default):
            given = "unset" if field.get("default") is None else f"`{json.dumps(field['default'], ensure_ascii=False)}`"
            default = "required" if own.is_required() else given
            lines.append(f"| `{key}` | {values_of(field)} | {default} | {' '.join(meaning.split())} |\n")
    head = "\n| Key | Values | Default | Meaning |\n|---|---|---|---|\n" if lines else ""
    return f"\n## {title}\n\n{block['description']}\n{head}{''.join(lines)}"


def variants(key: str, union: Any, parent: type[BaseModel] | None = None) -> str:
    text = ""
    for variant in get_args(get_args(union)[0]):
        model = get_args(variant)[0] if get_args(variant) else variant
        kinds = get_args(model.model_fields["kind"].annotation) or ["file.py:Class"]
        text += table(f"`{key}` with `kind: {'` or `'.join(kinds)}`", model, parent)
    return text


def reference() -> str:
    unions = {
        "task": table("`task`", TaskConfig)
        + variants("task", AnyTaskConfig, TaskConfig)
        + table("`task.data` and `task.test_data` on the Hub", HubData)
        + table("`task.sandbox`, for `code`, `mixed` and `promptops`", SandboxConfig)
        + table("`task.frozen`, for `promptops`", FrozenConfig),
        "train": table("`train`", TrainConfig) + table("`train.advantage`", AdvantageConfig),
        "teacher": table("`teacher`, as another model", TeacherConfig),
        "adapter": variants("adapter", AnyAdapterConfig),
        "judge": variants("judge", JudgeConfig),
        "seeds": table("`seeds`, as a range", SeedRange),
        "eval": table("`eval`", EvalConfig) + table("`eval.suites`", SuiteConfig),
        "contrasts": table("`contrasts`", Contrast),
    }
    text = table("Top level", StudyFile)
    for key, field in StudyFile.model_fields.items():
        text += (
            table(f"`{key}`", type(field.default))
            if isinstance(field.default, BaseModel) and key not in unions
            else unions.get(key, "")
        )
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
