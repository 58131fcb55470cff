"""Defines and checks the stages and items of a batch, and builds the prompt that a stage sends for an item."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any, TypeVar

from dispatcher.batches import frames
from dispatcher.errors import InvalidInputError
from dispatcher.limits import MAX_PROMPT_BYTES, MAX_STAGES
from dispatcher.support.text import read_json, text_or_json, whole_characters, write_json
from dispatcher.types import Input

T = TypeVar("T")

_STAGE_NAME = re.compile(r"\w(?:[\w -]{0,62}\w)?")
_PLACEHOLDER = re.compile(r"\{([^{}.\n]++)((?:\.[^{}.\n]++)*+)\}")  # {root} or {root.field.field}
_SHORT_LINE = 80  # characters
_NAMED_DEPTH = 8  # of the field that a refusal names
_TOO_LONG = f"the prompt is over {MAX_PROMPT_BYTES:,} bytes; pass large text as inputs"


@dataclass(frozen=True, slots=True)
class Stage:
    """One piece of work that is done to every item. With no `subagent`, an unnamed agent does it on `workerModel`."""

    name: str
    subagent: str | None = None
    prompt: str = ""
    schema: dict[str, Any] | None = None


Stages = Sequence[Stage | Mapping[str, Any]]


@dataclass(frozen=True, slots=True)
class Item:
    """`value` is what prompts see. `inputs` and `cwd` go to every step. `outputs` are those of stages already run."""

    value: Any
    inputs: Any = None
    cwd: str | None = None
    outputs: Sequence[Any] = ()
    resumes: str | None = None  # the stopped step of an earlier run, from which its next step goes on

    @classmethod
    def of(cls, given: Any) -> Item:
        """Makes an item from any JSON value. No key is special, and text is never taken for a path.

        A `Path` or a staged `Input`, anywhere in the value, is attached, and is replaced by its path or name.
        """
        if isinstance(given, Item):
            return given
        attached: list[os.PathLike[str] | Input] = []

        def attach(value: Any) -> str:
            attached.append(value)
            return _name_of_file(value)

        try:
            text = write_json(given, ensure_ascii=False, allow_nan=False, default=attach)
        except (TypeError, ValueError, RecursionError) as error:
            field = ".".join(_field_with_no_json(given))[:200]
            raise InvalidInputError(f"it is not JSON: {error}" + (f" (in {field})" if field else "")) from None
        whole = whole_characters(text)
        return cls(read_json(whole) if attached or whole != text else given, attached or None)


def _name_of_file(value: Any) -> str:
    if not isinstance(value, os.PathLike | Input):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.name if isinstance(value, Input) else str(os.fspath(value))


def _field_with_no_json(value: Any, depth: int = 0) -> list[str]:
    """Returns the keys that lead to the first part of an item that is not JSON."""
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    for key, part in parts if depth < _NAMED_DEPTH else ():
        try:
            write_json(part, allow_nan=False, default=_name_of_file)
        except (TypeError, ValueError, RecursionError):
            return [str(key), *_field_with_no_json(part, depth + 1)]
    return []


def each_item(items: Iterable[Any], read: Callable[[Any], T]) -> Iterator[T]:
    """Yields `read(item)` for each item, or each row of a data frame. An error gains the index of its item."""
    if isinstance(items, str | bytes | Mapping) or not (isinstance(items, Iterable) or frames.is_frame(items)):
        raise InvalidInputError(f"items must be a list, not {type(items).__name__}")
    for index, given in enumerate(frames.records(items)):
        try:
            yield read(given)
        except InvalidInputError as error:
            raise InvalidInputError(f"item {index}: {error}") from None


def parse_stages(given: Any) -> list[Stage]:
    """Checks a list of stages, each a `Stage` or an object with its fields."""
    if not isinstance(given, list | tuple):
        raise InvalidInputError('stages must be a list, such as [{"name": "review", "subagent": "reviewer"}]')
    if not 1 <= len(given) <= MAX_STAGES:
        raise InvalidInputError(f"a batch takes 1 to {MAX_STAGES} stages, not {len(given)}")
    stages: list[Stage] = []
    for number, entry in enumerate(given, 1):
        try:
            stage = _parse_stage(entry)
            if any(stage.name == earlier.name for earlier in stages):
                raise InvalidInputError(f"the name {stage.name!r} is taken by an earlier stage")
        except InvalidInputError as error:
            raise InvalidInputError(f"stage {number}: {error}") from None
        stages.append(stage)
    for index, stage in enumerate(stages):
        unknown_yet = {later.name for later in stages[index + 1 :]} | (set() if index else {"previous"})
        if early := _placeholder_names(stage.prompt) & unknown_yet:
            raise InvalidInputError(f"stage {index + 1}: {{{min(early)}}} has no value yet when {stage.name!r} runs")
    return stages


def _parse_stage(entry: Any) -> Stage:
    known = [field.name for field in fields(Stage)]
    if isinstance(entry, Stage):
        entry = {key: getattr(entry, key) for key in known}
    if not isinstance(entry, Mapping):
        raise InvalidInputError(f"expected an object with {', '.join(known)}")
    for key, value in entry.items():
        if key not in known:
            raise InvalidInputError(f"unknown key {key!r}; {suggest(str(key), known)}")
        if key != "schema" and not isinstance(value, str | None):
            raise InvalidInputError(f"{key} must be text; in YAML, put quotes around it")
    name, prompt, schema = entry.get("name") or "", entry.get("prompt") or "", entry.get("schema")
    if not _STAGE_NAME.fullmatch(name):
        raise InvalidInputError("it needs a name of up to 64 letters, digits, dashes and spaces")
    if name in ("item", "previous"):
        raise InvalidInputError(f"the name {name!r} is reserved for the placeholder {{{name}}}")
    if len(prompt.encode(errors="replace")) > MAX_PROMPT_BYTES:
        raise InvalidInputError(_TOO_LONG)
    if not isinstance(schema, dict | None):
        raise InvalidInputError("schema must be a JSON Schema object")
    return Stage(name, entry.get("subagent") or None, prompt, schema)


def render_prompt(stages: Sequence[Stage], item: Any, outputs: Sequence[Any]) -> str:
    """Builds the prompt for an item's next stage, given the `outputs` of its earlier stages.

    Placeholders are replaced in one pass, so braces in an item or an output stay as they are. The item is appended
    unless the prompt has a placeholder for it, and so are the earlier outputs. A prompt that is one placeholder gets
    nothing more.
    """
    template = stages[len(outputs)].prompt or ("" if outputs else "{item}")
    earlier = {stage.name: output for stage, output in zip(stages, outputs, strict=False)}
    values = {"item": item} | earlier | ({"previous": outputs[-1]} if outputs else {})
    names = _placeholder_names(template)
    used = names & values.keys()
    size = 0
    if "item" not in used and isinstance(item, Mapping) and (bare := (names - used) & item.keys()):
        raise InvalidInputError(f"{{{min(bare)}}} is no placeholder; did you mean {{item.{min(bare)}}}?")

    def replace(match: re.Match[str]) -> str:
        nonlocal size
        if match[1] not in values:
            return match[0]
        text = text_or_json(_look_up(values[match[1]], match[2], match[0]))
        size += len(text)
        if size > MAX_PROMPT_BYTES:  # checked as it grows: a placeholder can be repeated without end
            raise InvalidInputError(_TOO_LONG)
        return text

    parts = [_PLACEHOLDER.sub(replace, template)]
    if used and _PLACEHOLDER.fullmatch(template.strip()):
        return parts[0]
    if "item" not in used and item != {}:
        parts.append(f"<item>\n{text_or_json(item)}\n</item>")
    if used <= {"item"}:
        parts += [f'<output stage="{name}">\n{text_or_json(output)}\n</output>' for name, output in earlier.items()]
    return "\n\n".join(filter(None, parts))


def shared_chars(stages: Sequence[Stage], number: int) -> int:
    """Returns the length of the text that every prompt of the stage `number` begins with.

    A provider may put a line break where that text ends, so a short start of a line is left with the rest of its line.
    """
    template, names = stages[number].prompt, {"item", "previous", *(stage.name for stage in stages[:number])}
    end = next((match.start() for match in _PLACEHOLDER.finditer(template) if match[1] in names), None)
    return len(template) if end is None else template.rfind("\n", max(end - _SHORT_LINE, 0), end) + 1 or end


def stage_passed_whole(stages: Sequence[Stage], number: int) -> int | None:
    """Returns the earlier stage whose output is the whole prompt of the stage `number`, if there is one."""
    earlier = {f"{{{stage.name}}}": index for index, stage in enumerate(stages[:number])} | {"{previous}": number - 1}
    return earlier.get(stages[number].prompt.strip())


def _placeholder_names(template: str) -> set[str]:
    return {match[1] for match in _PLACEHOLDER.finditer(template)}


def _look_up(value: Any, path: str, placeholder: str) -> Any:
    if path and isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = read_json(value)  # a handler's JSON arrives as text unless its stage has a schema
    if isinstance(value, Mapping) and path and path[1:] in value:
        return value[path[1:]]  # a column may have a dot in its name
    for key in path.split(".")[1:]:
        if isinstance(value, Mapping):
            if key not in value:
                raise InvalidInputError(f"{placeholder}: there is no field {key!r}; {suggest(key, list(value))}")
            value = value[key]
        elif isinstance(value, list | tuple) and key.isdecimal() and len(key) < 10 and int(key) < len(value):
            value = value[int(key)]
        else:
            raise InvalidInputError(f"{placeholder}: {text_or_json(value)[:40]!r} has no field {key!r}")
    return value


def suggest(name: str, known: list[Any]) -> str:
    """Returns the end of a message about an unknown name: the closest known name, or a list of them."""
    names = [str(key) for key in known[:100]]
    close = get_close_matches(name, names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"there are: {', '.join(names[:10]) or 'none'}"
