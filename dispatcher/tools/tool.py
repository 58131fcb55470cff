"""Defines a tool for agents and MCP hosts alike: its arguments, its reply, and the caller that it acts for."""

from __future__ import annotations

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from dispatcher.client import Dispatcher
from dispatcher.client.specs import TaskSpec
from dispatcher.errors import ClaimLostError, DispatchError, InvalidInputError, NotFoundError, QueueFullError
from dispatcher.limits import PAGE_CHARS
from dispatcher.names import DELEGATE, subagent_id
from dispatcher.support import paths
from dispatcher.types import Claim, Parent, Task

if TYPE_CHECKING:
    from pydantic_ai.messages import BinaryContent

    from dispatcher.config.fleet import PublishedSubagent


MAX_REPLY_CHARS = PAGE_CHARS + 2000  # a page, and the lines around it

C = TypeVar("C")
A = TypeVar("A", bound="Arguments")


# The base of each tool's arguments. An unknown argument is an error, so a misspelt one is not ignored.
# It has no docstring, since that would go into the schema of a tool with no arguments.
class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_by_name=True, use_attribute_docstrings=True)


@dataclass(frozen=True)
class ToolReply:
    """A tool call's result, as the model gets it."""

    text: str
    is_error: bool = False
    summary: str | None = None  # set by `compress`, to replace the conversation so far
    files: tuple[BinaryContent, ...] = ()  # images and PDFs

    def capped(self, rest: str = "Ask for a smaller part.") -> ToolReply:
        """Cuts a reply that is over MAX_REPLY_CHARS. `rest` tells the model how to get what was cut."""
        if len(self.text) <= MAX_REPLY_CHARS:
            return self
        note = f"\n[Cut after {PAGE_CHARS} of {len(self.text)} characters. {rest}]"
        return replace(self, text=self.text[:PAGE_CHARS] + note)


@dataclass(frozen=True)
class Tool(Generic[C]):
    """A tool. Its subject `C` is what it acts for or on, such as a ToolCaller or a task's folders."""

    name: str
    description: str
    get_schema: Callable[[], dict[str, Any]]
    run: Callable[[C, Any], Awaitable[str | ToolReply]]
    validate: Callable[[dict[str, Any]], Any] = dict  # turns what the model wrote into what `run` gets

    @property
    def schema(self) -> dict[str, Any]:
        return self.get_schema()

    async def call(
        self,
        subject: C,
        arguments: Mapping[str, Any] | str | None,
        request_approval: Callable[[Any], Awaitable[str | None]] | None = None,
    ) -> ToolReply:
        """Runs the tool. An error that the model can correct becomes a reply. The reply is not capped yet.

        `request_approval` gets the validated arguments. It returns None to let the tool run, or else the refusal.
        """
        try:
            validated = self.validate(_as_object(arguments))
            if request_approval and (why := await request_approval(validated)):
                return ToolReply(why, is_error=True)
            reply = await self.run(subject, validated)
        except ClaimLostError:
            raise
        except QueueFullError as error:
            advice = "Wait for a task to end and try again, or use orchestrate, which feeds items as room appears."
            return ToolReply(f"{error} {advice}", is_error=True)
        except DispatchError as error:
            return ToolReply(str(error), is_error=True)
        return ToolReply(reply) if isinstance(reply, str) else reply


def tool(name: str) -> Callable[[Callable[[C, A], Awaitable[str | ToolReply]]], Tool[C]]:
    """Makes a tool of `async def f(subject, args: SomeArguments)`. Its docstring is what the model reads."""

    def define(function: Callable[[C, A], Awaitable[str | ToolReply]]) -> Tool[C]:
        signature = Signature(function, name, has_subject=True, schema_generator=_PlainSchema)
        description = " ".join((inspect.getdoc(function) or "").split())
        return Tool(name, description, signature.schema, function, lambda given: signature.validate(given)["args"])

    return define


def as_json(value: object) -> str:
    """Writes compact JSON for a model. Non-ASCII text is not escaped, since escapes cost tokens."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _as_object(arguments: Mapping[str, Any] | str | None) -> dict[str, Any]:
    try:
        value = json.loads(arguments) if arguments and isinstance(arguments, str) else arguments or {}
        as_json(value).encode()  # half a surrogate pair is valid JSON, but can be neither stored nor sent back
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, Mapping):
        raise InvalidInputError("The arguments are not a valid JSON object. Send the call again.")
    return dict(value)


@dataclass(kw_only=True)
class ToolCaller(ABC):
    """Whoever calls the dispatch tools: an agent's running task, or an MCP connection."""

    client: Dispatcher
    parent: Parent  # the parent of the tasks that it starts
    request: str
    tenant: str | None = None
    workspace: Path
    cwd: Path
    task: Task | None = None  # the caller's own task; None for an MCP connection
    origin: str | None = None  # the id of the first task, if the caller's is a manual retry; otherwise its own id
    startable: list[PublishedSubagent] | None = None  # the subagents that it may start; None for all of them
    may_delegate: bool = True  # whether it may start the unnamed subagent, which has the role's own permissions
    heard: set[str] = field(default_factory=set)  # tasks whose end a reply has reported; their notices are skipped

    @abstractmethod
    def new_id(self) -> str:
        """Returns the id for the one task or message that this call makes. A replayed call gets the same id."""

    @abstractmethod
    def give_up(self, task_id: str) -> None:
        """Handles the cancellation of a call that was waiting for this task's result."""

    @abstractmethod
    async def wait(self, until: Callable[[], Awaitable[object]], seconds: float | None = None) -> None:
        """Awaits `until()` for at most `seconds`. It may return earlier, when the caller cannot wait any longer."""

    @abstractmethod
    async def news(self, seconds: float | None) -> str:
        """Waits for notices while any task is live, and returns the reply of `dispatch_wait`."""

    async def start(self, spec: TaskSpec, *, sync: bool) -> Task:
        return await self.client._submit(spec, self.parent, sync=sync)

    async def wait_for_task(self, task_id: str, seconds: float | None) -> Task:
        """Returns the task once it has ended, or as it is when `wait` gives up."""
        await self.wait(partial(self.client.wait, task_id), seconds)
        return await self.client.get(task_id)

    def locate(self, path: str) -> tuple[Path, str]:
        """Splits a path to read into its root folder and the path within that root."""
        return self.cwd, path

    @property
    def claim(self) -> Claim | None:
        return self.parent if isinstance(self.parent, Claim) else None

    def child_cwd(self, given: str | None, *, for_batch: bool = False) -> str | None:
        """Returns a child's folder, relative to the workspace: the caller's own, or the given one inside it."""
        return paths.as_cwd(self.workspace, paths.resolve_folder(self.cwd, given or ""))

    def startable_id(self, name: str) -> str:
        """Returns the id of the subagent that a model named. Raises InvalidInputError if the caller may not start it.

        Built-in ones such as @delegate cannot be named, since that would bypass a denied tool.
        """
        id = subagent_id(name)
        found = [each.id for each in self.startable or () if id in (each.id, *each.aliases)]
        if id.startswith("@") or (self.startable is not None and not found):
            raise InvalidInputError(
                f"There is no subagent {name[:80]!r} that you can start. The dispatch tool's description lists yours."
            )
        return found[0] if len(found) == 1 else id

    def may_start(self, subagent: str | None) -> bool:
        """Returns whether the caller may make a new task of the subagent with this id."""
        if subagent == DELEGATE:
            return self.may_delegate
        return self.startable is None or any(each.id == subagent for each in self.startable)

    async def reach(self, task_id: str) -> Task:
        """Reads a task of the caller's own request. Raises NotFoundError for any other."""
        found = await self.client._find(task_id)
        if not found or found.request != self.request or self.tenant not in (None, found.tenant):
            raise NotFoundError(f"Task {task_id[:80]!r} is unknown or expired. Use an id that a tool gave you.")
        return found

    async def started(self) -> Task | None:
        """Returns the task that this tool call started in an earlier attempt, if any.

        Call it before reading the call's input files, which may have been deleted since.
        """
        return await self.client._find(self.new_id()) if self.task else None

    async def newly_ended(self) -> set[str]:
        """Returns the children that ended after the model made this call, which can be long ago in a replay."""
        return set()

    async def ancestors(self) -> list[Task]:
        """Returns the tasks above the caller's own that are still stored, nearest first."""
        line, task = [], self.task
        while task and task.nested and (task := await self.client._find(task.parent)):
            line.append(task)
        return line


class Signature:
    """Derives a tool's JSON Schema and validator from a function's parameters, with pydantic-ai.

    With `has_subject`, the worker fills the first parameter, and the model does not see it. The work is done at first
    use: pydantic-ai takes a second to load, and many workers run no agent.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        *,
        has_subject: bool,
        schema_generator: type[GenerateJsonSchema] | None = None,
    ) -> None:
        self._function, self._name, self._has_subject = function, name, has_subject
        self._options: dict[str, Any] = {"schema_generator": schema_generator} if schema_generator else {}

    def schema(self) -> dict[str, Any]:
        return dict(self._described.json_schema)

    def description(self) -> str:
        """Returns the docstring without the parameters' descriptions, which are in the schema."""
        return self._described.description or ""

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns the function's arguments by name. Raises InvalidInputError with a message for the model."""
        validator = self._described.validator
        with suppress(ValidationError):
            return dict(validator.validate_json(json.dumps(arguments)))
        try:  # many models send null for what they leave out
            return dict(validator.validate_json(json.dumps({k: v for k, v in arguments.items() if v is not None})))
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, fault['loc']))[:80]}: {fault['msg']}" for fault in error.errors()[:5]]
            known = ", ".join(self.schema().get("properties", ())) or "no arguments"
            raise InvalidInputError(f"{'; '.join(faults)}. {self._name} takes {known}.") from None

    @cached_property
    def _described(self) -> Any:
        """Has pydantic-ai describe a copy of the function's signature, without its subject and its return type.

        The annotations of those two may use names that are imported only for the type checker.
        """
        from pydantic_ai import Tool

        parameters = list(inspect.signature(self._function).parameters.values())[self._has_subject :]
        written = {each.name: each.annotation for each in parameters if each.annotation is not each.empty}
        inner = inspect.unwrap(getattr(self._function, "func", self._function))  # a partial keeps it in `func`
        names = getattr(inner, "__globals__", None) or vars(inspect.getmodule(inner))

        def stand_in() -> None: ...

        stand_in.__name__, stand_in.__doc__ = self._name, inspect.getdoc(inner)
        stand_in.__annotations__ = get_type_hints(SimpleNamespace(__annotations__=written), names, include_extras=True)
        stand_in.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return Tool(stand_in, takes_ctx=False, **self._options).function_schema


class _PlainSchema(GenerateJsonSchema):
    """Leaves titles, nulls and empty defaults out of a schema, since every model call pays for the schemas."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> dict[str, Any]:
        return super().default_schema(schema) if schema.get("default") else self.generate_inner(schema["schema"])

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return {key: value for key, value in super().model_schema(schema).items() if key != "title"}
