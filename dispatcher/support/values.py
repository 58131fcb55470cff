"""Writes a prompt or a result that is a Python value as JSON, so that a typed reader gets the same value back.

A value has up to two forms. Its *text* is what pydantic writes: secrets are masked, excluded fields are left out, and
serializers have run. People, agents and programs see that. If a model in the value cannot be rebuilt from the text, the
value also has an *exact form*. That is stored beside the text, and only a handler's parameters and `output_type` read
it. If no JSON can rebuild the model, the exact form is a refusal that names the field.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import pydantic
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from dispatcher.errors import InvalidInputError
from dispatcher.support.text import LongNumber, write_json

Location = tuple[Any, ...]  # the keys and indexes that lead to a part of a value

REFUSAL = "!"  # starts an exact form that is a refusal; no JSON starts so
MASK = "**********"
_TYPED, _PLAIN = "t", "j"  # the first character of a saved step result says how it is read
# `ctx`, and what agent frameworks pass to a tool. They describe a run, and differ in each.
_RUN_CONTEXTS = {"Context", "SyncContext", "RunContext", "RunContextWrapper", "ToolContext", "ToolRuntime", "Runtime"}
_LISTS = (list, tuple, set, frozenset, deque)


class Written(NamedTuple):
    text: str
    exact: str | None = None
    masked: str | None = None  # the exact form with a mask for each secret and excluded field


class FieldError(ValueError):
    """Says what is wrong with one part of a value."""

    def __init__(self, location: Location, problem: str) -> None:
        super().__init__(f"{'.'.join(map(str, location))[:200]}: {problem}" if location else problem)
        self.location, self.problem = location, problem


def write(value: Any) -> Written:
    """Returns the forms of a value. Raises FieldError if it has no text."""
    try:
        data = to_jsonable_python(value, by_alias=True)
        text = json.dumps(data, ensure_ascii=False, allow_nan=False)
        text.encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise _why_not_json(value, error) from None
    if _equal(data, value):  # it is plain JSON
        return Written(text)
    if any(isinstance(leaf, LongNumber) for _, leaf in _leaves(value, ())):  # plain JSON too, as an HTTP body had it
        return Written(write_json(value, ensure_ascii=False))
    try:
        exact = _exact(value, ())
    except FieldError as error:
        return Written(text, f"{REFUSAL}{error}")
    revealed = _reveal(exact)
    if revealed == text:
        return Written(text)
    # Writing the text has used up any iterator. The text then serves alone, unless a model or a secret may need more.
    if spent := [location for location, leaf in _leaves(value, ()) if isinstance(leaf, Iterator)]:
        if not _has_model_or_secret(value):
            return Written(text)
        return Written(text, f"{REFUSAL}{FieldError(spent[0], 'an iterator can be read only once; send a list')}")
    return Written(text, revealed, json.dumps(exact, ensure_ascii=False, default=lambda _: MASK))


def read_exact(exact: str) -> str:
    """Returns the JSON of an exact form, or raises FieldError if it is a refusal."""
    if exact.startswith(REFUSAL):
        raise FieldError((), exact.removeprefix(REFUSAL))
    return exact


def write_to_keep(value: Any, kind: Any) -> str:
    """Returns text from which `read_back` rebuilds the value, as a `kind` or else as plain JSON. Raises FieldError."""
    if isinstance(value, Iterator):
        raise FieldError((), "an iterator can be read only once; return a list")
    written, problems = write(value), []
    data = read_exact(written.exact) if written.exact else written.text
    for mark in (_PLAIN,) if kind is Any else (_TYPED, _PLAIN):
        try:
            problem = _difference(value, read_back(mark + data, kind), ())
        except FieldError as error:
            problem = error
        if not problem:
            return mark + data
        problems.append(problem)
    if kind is Any:
        found = reduce(lambda whole, key: (_parts(whole) or {})[key], problems[0].location, value)
        advice = "annotate the function's return type, or return JSON values"
        raise FieldError(problems[0].location, f"JSON does not rebuild this {type(found).__name__}; {advice}")
    raise problems[0]


def read_back(text: str, kind: Any) -> Any:
    """Rebuilds a value from what `write_to_keep` returned. Raises FieldError if it does not fit `kind`."""
    if text[0] == _PLAIN:
        return json.loads(text[1:])
    if not (adapter := _adapter(kind) if isinstance(kind, Hashable) else None):
        raise FieldError((), f"pydantic cannot validate {kind}")
    try:
        return adapter.validate_json(text[1:])
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        raise FieldError(fault["loc"], fault["msg"]) from None


def as_received(value: Any, *, only_data: bool = False, public: str | None = None) -> Any:
    """Returns arguments as JSON values, field by field. A model's own serializers could hide or change one.

    An object that has no JSON is shown by its `repr`. With `only_data` it raises instead, as does a run's context.
    With `public`, which is JSON, a secret is masked unless that has it already.
    """
    part = partial(as_received, only_data=only_data, public=public)
    if only_data and type(value).__name__ in _RUN_CONTEXTS:
        raise FieldError((), "a run's context is not data")
    if hasattr(value, "get_secret_value"):
        secret = part(value.get_secret_value())
        return secret if public is None or json.dumps(secret).strip('"') in public else MASK
    if isinstance(value, pydantic.RootModel):
        return part(value.root)
    if isinstance(value, BaseModel):
        return part(dict(value))
    if dataclasses.is_dataclass(value):
        return {field.name: part(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(part(key)): part(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):  # sorted, so that another worker gets the same text
        return sorted(map(part, value), key=str)
    if isinstance(value, Iterator):  # reading it would leave nothing for the function
        raise InvalidInputError("An Iterable inside an argument cannot be shown for approval: it must be a list.")
    if isinstance(value, list | tuple | deque):
        return [part(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return to_jsonable_python(value, fallback=(lambda array: array.tolist()) if only_data else repr)


def _why_not_json(value: Any, error: Exception) -> FieldError:
    """Names the part of a value that kept it from being written as JSON."""
    with suppress(RecursionError):  # as in a value that contains itself
        for location, leaf in _leaves(value, ()):
            if isinstance(leaf, float) and not math.isfinite(leaf):
                return FieldError(location, f"{leaf} is not a JSON number; send None, or text")
            try:
                json.dumps(to_jsonable_python(leaf), ensure_ascii=False).encode()
            except (ValueError, TypeError) as cause:
                if isinstance(leaf, bytes | bytearray):
                    return FieldError(location, "these bytes are not UTF-8; use pydantic's Base64Bytes, or inputs")
                return FieldError(location, str(cause))
    return FieldError((), str(error))


# The parts of a value


def fields_of(kind: type) -> Mapping[str, Any]:
    """Returns the fields of a model or a dataclass by name, or nothing for any other class."""
    if fields := getattr(kind, "__pydantic_fields__", None):
        return fields  # type: ignore[no-any-return]
    return {field.name: field for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}


def input_path(kind: type, name: str) -> Location:
    """Returns where a model or a dataclass looks for the field `name` in its input: under its alias, if it has one."""
    config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
    alias = config.get("validate_by_alias", True) and getattr(fields_of(kind)[name], "validation_alias", None)
    alias = getattr(alias, "choices", [alias])[0] or name
    return tuple(getattr(alias, "path", [alias]))


def _is_model(value: Any) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))


def is_secret(value: Any) -> bool:
    return isinstance(value, pydantic.Secret | pydantic.SecretStr | pydantic.SecretBytes)


def _has_model_or_secret(value: Any) -> bool:
    return _is_model(value) or is_secret(value) or any(map(_has_model_or_secret, (_parts(value) or {}).values()))


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """Returns what a model, a mapping or a list contains, by name, key or index. Returns None for any other value."""
    if _is_model(value):
        fields = {name: getattr(value, name) for name in fields_of(type(value)) if hasattr(value, name)}
        return fields | (getattr(value, "__pydantic_extra__", None) or {})
    return value if isinstance(value, Mapping) else dict(enumerate(value)) if isinstance(value, _LISTS) else None


def _leaves(value: Any, location: Location) -> Iterator[tuple[Location, Any]]:
    """Yields each part of a value that has no parts of its own, with its location."""
    if (parts := _parts(value)) is None:
        yield location, value
    for key, part in (parts or {}).items():
        yield from _leaves(part, (*location, key))


def _equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except Exception:  # an array has no truth value
        return False


def _difference(sent: Any, got: Any, location: Location) -> FieldError | None:
    """Finds the first part of `sent` that `got` has changed. The message quotes no value, which may be a secret."""
    if _equal(sent, got) or isinstance(sent, Iterator):
        return None
    if type(sent) is not type(got):
        problem = f"this {type(sent).__name__} would arrive as a {type(got).__name__}; give the field that type alone"
        return FieldError(location, problem)
    ours, theirs = _parts(sent), _parts(got)
    if ours is not None and theirs is not None and ours.keys() == theirs.keys():
        return next(filter(None, (_difference(ours[key], theirs[key], (*location, key)) for key in ours)), None)
    if isinstance(sent, datetime) and sent.isoformat() == got.isoformat():
        return None  # in the hour that a time zone repeats, `==` is false for any other zone
    if sent.__class__.__eq__ is object.__eq__ or (hasattr(sent, "tolist") and sent.tolist() == got.tolist()):
        return None  # it cannot be compared with `==`
    return FieldError(location, "it would arrive changed, by its validator or because JSON cannot hold it")


# The exact form


@dataclasses.dataclass(frozen=True)
class _Hidden:
    """The JSON of a secret or of an excluded field."""

    data: Any


def _reveal(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False, default=lambda hidden: hidden.data)


def _exact(value: Any, location: Location) -> Any:
    """Returns JSON data from which each model in `value` is rebuilt. Raises FieldError if there is none."""
    if is_secret(value):
        return _Hidden(_exact(value.get_secret_value(), location))
    if _is_model(value):
        return _exact_model(value, location)
    if isinstance(value, _LISTS):
        return [_exact(each, (*location, index)) for index, each in enumerate(value)]
    try:
        if not isinstance(value, Mapping):
            return to_jsonable_python(value)
        keys = to_jsonable_python(dict.fromkeys(value))
    except ValueError as error:
        raise FieldError(location, str(_why_not_json(value, error))) from None
    if len(keys) < len(value) or any(map(is_secret, value)):
        raise FieldError(location, "its keys would not all arrive, since JSON has only text for a key")
    return {key: _exact(each, (*location, key)) for key, each in zip(keys, value.values(), strict=True)}


def _exact_model(model: Any, location: Location) -> Any:
    """Returns the model's text if that rebuilds it. Otherwise it tries each field's forms until the whole does."""
    parts = _parts(model) or {}
    if not _adapter(model.__class__):  # a dataclass that pydantic cannot validate, so no reader has this class
        return {name: _exact(part, (*location, name)) for name, part in parts.items()}
    with suppress(ValueError):
        if not _check(model, own := to_jsonable_python(model, by_alias=True), location):
            return own
    problems: dict[str, FieldError] = {}  # the first of each field
    forms = {name: _field_forms(model, name, location, problems) for name in parts}
    chosen = {name: next(each) for name, each in forms.items()}
    while problem := _check(model, data := _assemble(model, chosen), location):
        name = problem.location[len(location)] if len(problem.location) > len(location) else ""
        name = "root" if isinstance(model, pydantic.RootModel) else name
        if name not in forms:
            raise next(iter(problems.values()), problem)
        problems.setdefault(name, problem)
        if chosen[name] is dataclasses.MISSING:
            raise problems[name]
        chosen[name] = next(forms[name])
    return data


def _field_forms(model: Any, name: str, location: Location, problems: dict[str, FieldError]) -> Iterator[Any]:
    """Yields a field as it stands, then as its serializer writes it, and last MISSING, to leave it out."""
    field = fields_of(type(model)).get(name)
    try:
        data = _exact(getattr(model, name), (*location, name))
        yield _Hidden(data) if getattr(field, "exclude", None) or getattr(field, "exclude_if", None) else data
    except FieldError as problem:
        problems[name] = problem
    with suppress(ValueError, LookupError, TypeError):
        options = {"mode": "json", "round_trip": True, "warnings": False}
        if isinstance(model, pydantic.RootModel):
            yield model.model_dump(**options)  # type: ignore[arg-type]
        else:
            (data,) = _adapter(model.__class__).dump_python(model, include={name}, by_alias=True, **options).values()
            yield data
    yield dataclasses.MISSING


def _assemble(model: Any, fields: Mapping[str, Any]) -> Any:
    """Puts each field's data where the model looks for it."""
    present = {name: data for name, data in fields.items() if data is not dataclasses.MISSING}
    if isinstance(model, pydantic.RootModel):
        return present.get("root")
    whole: dict[Any, Any] = {}
    for name, data in present.items():
        *above, last = input_path(type(model), name) if name in fields_of(type(model)) else [name]
        inner = whole
        for key in above:
            inner = inner.setdefault(key, {})
        inner[last] = data
    return whole


def _check(model: Any, data: Any, location: Location) -> FieldError | None:
    """Rebuilds a model from `data` as a reader would, and returns what goes wrong."""
    kind = model.__class__
    try:
        return _difference(model, _adapter(kind).validate_json(_reveal(data)), location)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        at = fault["loc"]
        paths = {name: input_path(kind, name) for name in fields_of(kind)}
        at = next(((name, *at[len(path) :]) for name, path in paths.items() if at[: len(path)] == path), at)
        return FieldError((*location, *at), fault["msg"])
    except Exception as error:  # pydantic lets a validator's other exceptions through
        return FieldError(location, f"a validator of {kind.__name__} raised {type(error).__name__}")


@lru_cache(maxsize=256)
def _adapter(kind: type) -> Any:
    """Returns the class's TypeAdapter, or None if pydantic cannot validate it."""
    with suppress(pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation):
        adapter: TypeAdapter[Any] = TypeAdapter(kind)
        adapter.rebuild()
        return adapter
    return None
