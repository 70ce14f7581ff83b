"""The base of every block of settings."""

import difflib
from typing import Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator
from pydantic_core import PydanticCustomError

from grpoflow.config.foreign_names import pointer
from grpoflow.config.stages import Affects
from grpoflow.errors import suggest

ENVIRONMENT_NAME = r"^[A-Za-z_][A-Za-z0-9_]*$"
#: How a study names a function or class of the user's own.
CODE_NAME = r"^.+\.py:[A-Za-z_]\w*$"


def invalid(key: str, reason: str) -> PydanticCustomError:
    """An error about `key`, a dotted path below the block that raises it."""
    return PydanticCustomError("setting", "{reason}", {"key": key, "reason": reason})


def default_kind(kind: str) -> BeforeValidator:
    """Lets a block with several kinds leave this one out."""
    return BeforeValidator(lambda block: {"kind": kind, **block} if isinstance(block, dict) else block)


def check_address(key: str, address: str) -> None:
    """Refuse what is no web address, or would carry a secret into results."""
    url = urlsplit(address)
    if url.scheme not in ("http", "https") or not url.hostname:
        raise invalid(key, "must be an address that starts with http:// or https://")
    if url.username or url.password or url.query:
        raise invalid(key, "must hold no password or query; give the key through api_key_env")


class Block(BaseModel):
    """Strictly typed settings that refuse unknown keys."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    #: What each setting affects that does not declare its own stages.
    AFFECTS: ClassVar[Affects | None] = None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and cls.model_config["extra"] == "forbid":
            for key, value in zip(map(str, data), data.values(), strict=True):
                if key in cls.model_fields:
                    continue
                if key.partition(":")[0] in cls.model_fields:
                    raise invalid(key, "YAML needs a space after the colon")
                kind = f" for kind {data['kind']}" if "kind" in data and "kind" in cls.model_fields else ""
                # A slip in the name of one of our blocks is likelier than a block of verl's, `trainer` aside.
                slip = key != "trainer" and difflib.get_close_matches(key, cls.model_fields, cutoff=0.8)
                hint = pointer(key, None if slip else value) or suggest(key, cls.model_fields)
                raise invalid(key, f"unknown key{kind}; {hint}")
        return data


class WithOptions(Block):
    """A block whose further keys reach a function of the user's as keywords."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    @model_validator(mode="after")
    def _options_are_names(self) -> Self:
        for name in (name for name in self.options if not name.isidentifier()):
            is_slip = ":" in name
            raise invalid(name, "YAML needs a space after the colon" if is_slip else "is no name for a keyword")
        return self

    @property
    def options(self) -> dict[str, JsonValue]:
        """Those keys."""
        return dict(self.__pydantic_extra__)
