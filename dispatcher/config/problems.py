"""Validation that ends in one line: where, which key, what is wrong, and the nearest valid name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from dispatcher.errors import ConfigError

_WORDING = {
    "missing": "is required",
    "string_type": "must be text",
    "dict_type": "must be a mapping of keys to values",
    "model_type": "must be a mapping of keys to values",
    "list_type": "must be a list",
    "tuple_type": "must be a list, such as [program, argument]",
    "too_short": "must not be empty",
}


class SettingError(ConfigError):
    """A ConfigError about one key, which `key` names so that a form can mark the field."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class Model(BaseModel):
    """Frozen, camelCase outside and snake_case inside. Built at first use, so that importing stays cheap."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        hide_input_in_errors=True,
    )

    @classmethod
    def keys_in_files(cls) -> list[str]:
        return [field.alias or to_camel(name) for name, field in cls.model_fields.items()]


M = TypeVar("M", bound=Model)


def shown(value: object) -> str:
    """A user's value as it may stand in a message: short, and with no control characters."""
    if isinstance(value, Mapping | list | tuple):
        return "a mapping" if isinstance(value, Mapping) else "a list"
    if value is None or value == "":
        return "null" if value is None else "an empty value"
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def plain(name: object) -> str:
    """A key or a path as it may stand in a message: quoted only where it would not read as itself."""
    text = str(name)
    return text if text.isprintable() and 0 < len(text) <= 300 else shown(text)


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.0) -> str | None:
    def fold(text: str) -> str:
        return text[:300].lower().replace("_", "").replace("-", "")

    folded = {fold(candidate): candidate for candidate in valid}
    matches = difflib.get_close_matches(fold(name), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def unknown(where: str, name: str, valid: Iterable[str], what: str = "key") -> SettingError:
    match = nearest(name, valid)
    hint = f"; did you mean {match}?" if match else ""
    return SettingError(f"{where}unknown {what} {plain(name)}{hint}", name)


def validated(model: type[M], data: Any, where: str = "") -> M:
    """Read `data`, whose keys are spelled as in files. `where` begins the message, as in "role.yaml: dispatch: "."""
    if isinstance(data, Mapping):
        valid = model.keys_in_files()
        for key in data:
            if key not in valid:
                raise unknown(where, key, valid)
    try:
        return model.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
    key = ".".join(plain(part) for part in first["loc"])
    problem = _WORDING.get(first["type"], first["msg"].removeprefix("Value error, "))
    raise SettingError(f"{where}{key} {problem}" if key else f"{where}{problem}", key)
