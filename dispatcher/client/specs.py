"""Declares the options of a task once, and converts them to what Redis is sent.

The keyword arguments of the verbs, the bodies of the HTTP routes and the fields that Redis is sent all follow from
these classes. To add an option whose value is plain JSON, add a line to `TaskOptions` and to `Submission`, and its
check to lua/lifecycle/submitting.lua. The text in `Annotated` is its description in the OpenAPI document.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Annotated, Any, NotRequired, Self, TypedDict, cast

from pydantic import BaseModel

from dispatcher.errors import InvalidInputError, refuse_unknown
from dispatcher.inputs import Inputs, Source, find_sources
from dispatcher.limits import MAX_ID_CHARS, MAX_PROMPT_BYTES, MIB
from dispatcher.names import subagent_id
from dispatcher.results.output import schema_of
from dispatcher.results.schema import schema_text
from dispatcher.support.text import new_id
from dispatcher.support.values import FieldError, Written, write
from dispatcher.types import Claim, Input, OnConflict, Parent, Task, WorkOptions

Prompt = str | Mapping[str, Any] | list[Any] | BaseModel


class TaskOptions(WorkOptions, total=False):
    task_id: Annotated[str | None, "Sending the same id again returns the same task, which makes a retry safe."]
    waiter_ttl_ms: Annotated[int | None, "How long it may wait to start."]
    session: Annotated[str | Task | None, "An earlier task, whose conversation this one continues."]
    key: Annotated[str | None, "Of a tenant's tasks with one key, one runs at a time."]
    on_conflict: Annotated[OnConflict | None, "If the key has a live task: wait (the default), return it or cancel it."]
    after: Iterable[str | Task] | None
    inputs: Inputs | None
    schema: Mapping[str, Any] | None


class StepFields(TypedDict):
    """What differs between the steps of a batch that are submitted together, besides their ids and prompts."""

    item: int
    stage: int
    last: bool
    description: str
    order: NotRequired[int]


class Submission(TypedDict, total=False):
    """What Redis is sent for a new task. lua/lifecycle/submitting.lua checks each field. None counts as absent."""

    task_id: str  # with one, the call is safe to repeat
    subagent: str | None
    prompt: str
    exact: str | None  # the prompt's exact form (dispatcher/support/values.py)
    description: str | None
    tenant: str | None
    session: str | None
    key: str | None
    on_conflict: OnConflict | None
    after: list[str] | None
    inputs: list[Input] | None
    schema: str | None
    cwd: str | os.PathLike[str] | None
    priority: int | None
    timeout_ms: int | None
    waiter_ttl_ms: int | None
    delay_ms: int | None
    keep_ms: int | None
    attended: bool | None
    sync: bool | None
    trace: str | None
    redoes: str
    total: int
    steps: list[StepFields]
    decimal_commas: str | None  # present if a step's table writes 1,5 for 1.5
    shared_chars: str | None  # how much of a step's prompt the other steps of its stage begin with too


@dataclass(frozen=True, slots=True)
class TaskSpec:
    """A task that is ready to submit. Redis checks the values of its fields."""

    fields: Submission
    sources: list[Source]  # of its inputs, for when Redis lacks them

    @classmethod
    async def of(cls, subagent: str | None, prompt: Prompt, options: TaskOptions, output_type: Any = None) -> Self:
        """Converts a verb's arguments. `subagent` is None for a task on a team's board."""
        refuse_unknown(options, TaskOptions.__optional_keys__)
        written = write_prompt(prompt)
        fields = cast("Submission", {**options, "prompt": written.text})  # the rest is converted below
        if written.exact:
            fields["exact"] = written.exact
        # The name is normalised here, because Lua can lower the case of ASCII letters only.
        fields["subagent"] = subagent_id(subagent) if isinstance(subagent, str) else subagent
        if fields.get("task_id") is None:
            fields["task_id"] = new_id()
        if (session := options.get("session")) is not None:
            fields["session"] = id_of(session)
        if (after := options.get("after")) is not None:
            fields["after"] = [id_of(each) for each in ([after] if isinstance(after, str | Task) else after)]
        schema = options.get("schema")
        if output_type is not None:
            if schema is not None:
                raise InvalidInputError("give schema or output_type, not both")
            schema = schema_of(output_type)
        if schema is not None:
            fields["schema"] = schema_text(schema)
        sources = []
        if (inputs := options.get("inputs")) is not None:
            sources = await asyncio.to_thread(find_sources, inputs)
            fields["inputs"] = [source.pointer for source in sources]
        return cls(fields, sources)

    @property
    def id(self) -> str:
        return self.fields["task_id"]


def id_of(task: Task | str) -> str:
    return task.id if isinstance(task, Task) else task


def check_limit(limit: object) -> None:
    if type(limit) is not int or limit < 1:
        raise InvalidInputError(f"limit must be a whole number from 1, not {limit!r}")


def parent_or_own(parent: Parent | None, task_id: str | None) -> Parent:
    """Returns `parent`, or without one a request of the task's own, as `own_request` in trees.lua does.

    That request is named after the task, so the same submission again is no conflict.
    """
    if parent is not None:
        return parent
    name = str(task_id or new_id()).encode(errors="replace")
    return f"task-{name.decode() if len(name) + 5 <= MAX_ID_CHARS else hashlib.sha1(name).hexdigest()}"


def parent_id(parent: Parent) -> str:
    return parent.task_id if isinstance(parent, Claim) else parent


def write_prompt(prompt: Prompt) -> Written:
    """Returns text as it is, and structured data as JSON. Anything else is left for Redis to refuse."""
    written = Written(cast("str", prompt))
    if not isinstance(prompt, str) and (isinstance(prompt, Mapping | list | tuple | BaseModel) or is_dataclass(prompt)):
        try:
            written = write(dict(prompt) if isinstance(prompt, Mapping) else prompt)
        except FieldError as error:
            raise InvalidInputError(f"the prompt cannot be written as JSON: {error}") from None
        if written.text[0] not in "{[":  # as from a RootModel; without an exact form a handler takes that for text
            written = written._replace(exact=written.exact or written.text)
    for text in written.text, written.exact:
        if isinstance(text, str) and len(text) > MAX_PROMPT_BYTES:
            raise InvalidInputError(f"the prompt is over the limit of {MAX_PROMPT_BYTES // MIB} MiB; send it as inputs")
    return written
