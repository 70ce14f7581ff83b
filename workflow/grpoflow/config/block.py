"""The base of every block of settings."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from grpoflow.errors import suggest


def invalid(key: str, reason: str) -> PydanticCustomError:
    """An error about `key`, a dotted path below the block that raises it."""
    return PydanticCustomError("setting", "{reason}", {"key": key, "reason": reason})


class Block(BaseModel):
    """Strictly typed settings that refuse unknown keys."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for key in data:
                if key not in cls.model_fields:
                    raise invalid(str(key), f"unknown key; {suggest(str(key), cls.model_fields)}")
        return data
