"""`App`: a role that is written in Python, whose tasks and agents a type checker can follow.

An App only writes down the document that role.yaml would hold, and turns each call into a call of the client, or of
`ctx` inside a task. Its own work is to find a fleet, or to start a stack when it has none.
"""

from __future__ import annotations

import ast
import asyncio
import atexit
import gc
import inspect
import json
import logging
import os
import re
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from functools import WRAPPER_ASSIGNMENTS, cache, cached_property, partial, update_wrapper
from importlib import import_module
from pathlib import Path
from types import FrameType, NoneType, SimpleNamespace
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    get_type_hints,
    overload,
)

from pydantic import TypeAdapter, ValidationError

from dispatcher.batches.batch import ItemError
from dispatcher.batches.stages import Item, each_item
from dispatcher.client import Dispatcher
from dispatcher.client.blocking import SyncDispatcher
from dispatcher.client.specs import Prompt, TaskOptions
from dispatcher.config import FleetConfig, Settings
from dispatcher.config.role import CALLED_ON_IMPORT, matching_rule
from dispatcher.config.settings import PRESETS
from dispatcher.config.values import unknown_name, validated
from dispatcher.context import Context, SyncContext, current_context
from dispatcher.errors import (
    BudgetExceededError,
    ConfigError,
    DispatchError,
    InvalidInputError,
    TaskFailedError,
    refuse_unknown,
)
from dispatcher.local.stack import find_running_stack
from dispatcher.names import redis_url_from_env, subagent_id
from dispatcher.results.output import schema_of
from dispatcher.support.values import FieldError, read_exact, write, write_to_keep
from dispatcher.support.waits import is_async
from dispatcher.types import Task

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
F = TypeVar("F")
R_co = TypeVar("R_co", covariant=True)

if TYPE_CHECKING:
    from dispatcher.batches.job import MapOptions, MapReport

    class TypedReport(MapReport, Generic[R]):
        results: list[R | None]


log = logging.getLogger("dispatcher.app")

# True while a worker imports the user's code.
is_importing: ContextVar[bool] = ContextVar("is_importing", default=False)

_ANY_JSON = str | int | float | bool | list[Any] | dict[str, Any] | None  # the result type of an untyped function
_UNTYPED = (inspect.Parameter.empty, Any, "Any", object)
_SPENDING_LIMIT = re.compile(r"max(Cost|InputTokens|OutputTokens|TotalSessions)Per\w+")
_NEEDS_DEPLOY = -1  # as a connection's number of `definitions`, which no App has
_POLL_SECONDS = 0.05


class TaskKeys(TypedDict, total=False):
    """The options of `app.task`. Each is a key of a subagent in role.yaml."""

    name: str
    description: str
    model: str
    retry: int | Mapping[str, int]


class AgentKeys(TypedDict, total=False):
    """The further options of `app.agent`. Each is a key of a subagent in role.yaml."""

    description: str
    temperature: float
    top_p: float
    reasoning_effort: str
    permission: Mapping[str, Any]
    can_start: Sequence[str]


class CallOptions(TaskOptions, total=False):
    parent: str | None


class App:
    """Tasks and agents under one set of limits. Its `settings` are the keys of role.yaml's `dispatch:` block."""

    def __init__(
        self,
        *,
        models: Mapping[str, Mapping[str, Any]] | None = None,
        schedules: Mapping[str, Mapping[str, Any]] | None = None,
        onEnd: str | None = None,
        **settings: Any,
    ) -> None:
        known = ["preset", *Settings.keys_in_files()]
        if unknown := [key for key in settings if key not in known]:
            raise unknown_name("App: ", unknown[0], known, "setting")
        self.code = SimpleNamespace()  # the role names each function and type by its attribute here
        self._blocks = {"dispatch": settings, "models": dict(models or {}), "schedules": schedules, "onEnd": onEnd}
        self._entries: dict[str, Callable[[str], dict[str, Any]]] = {}  # given the reference to `code`, a subagent
        self._modules: dict[str, str | None] = {}  # where each subagent's function was defined
        self._home = sys._getframe(1).f_globals
        self._lines: list[int | None] = []  # the line of that module at which each subagent was defined
        self._is_in_worker = is_importing.get()
        self._connection: _Connection | None = None
        self._lock = threading.Lock()

    def _task(self, function: Callable[..., Any] | None = None, /, **keys: Unpack[TaskKeys]) -> Any:
        """Makes a function a task. Write `@app.task`, or `@app.task(retry=3)`. A first parameter `ctx` is optional."""
        refuse_unknown(keys, TaskKeys.__optional_keys__)
        if function is None:
            return partial(self._task, **keys)
        if not callable(function):
            raise TypeError("app.task takes a function; give a name as name=")
        task: TaskFunction[..., Any, Any] = TaskFunction(self, keys.get("name") or _name_of(function), function)
        entry = {**keys, "name": task.name}
        self._define(task.name, function.__module__, task.handler, lambda code: entry | {"handler": code})
        return task

    if TYPE_CHECKING:
        task: _Decorator
    else:
        task = _task

    @overload
    def agent(
        self,
        name: str,
        *,
        model: str,
        prompt: str = "",
        output_type: type[R],
        tools: Iterable[Any] = (),
        **keys: Unpack[AgentKeys],
    ) -> Runnable[[Prompt], R]: ...
    @overload
    def agent(
        self, name: str, *, model: str, prompt: str = "", tools: Iterable[Any] = (), **keys: Unpack[AgentKeys]
    ) -> Runnable[[Prompt], str]: ...
    @overload
    def agent(  # for a type that is no class, such as a Literal or a union
        self,
        name: str,
        *,
        model: str,
        prompt: str = "",
        output_type: object,
        tools: Iterable[Any] = (),
        **keys: Unpack[AgentKeys],
    ) -> Runnable[[Prompt], Any]: ...
    def agent(
        self,
        name: str,
        *,
        model: str,
        prompt: str = "",
        output_type: Any = str,
        tools: Iterable[Any] = (),
        **keys: Unpack[AgentKeys],
    ) -> Runnable[[Prompt], Any]:
        """Defines an LLM agent. `prompt` is its system prompt, and `tools` are the functions that it may call.

        It reads no file unless `permission` allows that, since its input is often a stranger's text.
        """
        refuse_unknown(keys, AgentKeys.__optional_keys__)
        functions = [each.function if isinstance(each, TaskFunction) else each for each in tools]
        names = [*map(_name_of, functions)]
        named = SimpleNamespace(**dict(zip(names, functions, strict=True)))

        def entry(code: str) -> dict[str, Any]:
            typed = {} if output_type is str else {"outputType": f"{code}.output_type"}
            python_tools = [f"{code}.tools.{each}" for each in names]
            tools = {"pythonTools": python_tools, "tools": _unwanted_tools(name, keys.get("permission"))}
            return {**keys, "name": name, "model": model, "prompt": prompt, **tools, **typed}

        self._define(name, None, SimpleNamespace(output_type=output_type, tools=named), entry)
        return Runnable(self, name, output_type)

    async def client(self) -> Dispatcher:
        """Returns the client that the App's calls use, for other verbs such as `cancel`, `retry` and `usage`.

        It is a producer's client even inside a task: it reaches every tenant, and what it submits is no child.
        """
        if (ctx := current_context.get()) is None:
            return await self._client_for(None)
        return _shared_client(ctx._attempt.client._url, ctx._attempt.client._namespace)

    # The role

    def _define(self, name: str, module: str | None, code: object, entry: Callable[[str], dict[str, Any]]) -> None:
        """Adds a subagent. The same name again replaces it if its code has run again, as a notebook's cell does."""
        key, line = re.sub(r"\W", "_", subagent_id(name)), _line_in(self._home)
        is_in_one_file = line is not None and not self._is_in_notebook
        if key in self._entries and (is_in_one_file or self._modules[key] != module):
            raise ConfigError(f"the App has two tasks or agents named {name!r}: give one another name")
        setattr(self.code, key, code)
        self._entries[key], self._modules[key] = entry, module
        self._lines.append(line)

    def _document(self, reference: str) -> dict[str, Any]:
        """Returns what role.yaml would hold. `reference` is how a worker finds this App, such as app.py:app."""
        subagents = [entry(f"{reference}.code.{key}") for key, entry in self._entries.items()]
        document = {"name": "App", "subagents": subagents, **self._blocks}
        return cast("dict[str, Any]", json.loads(json.dumps(document, default=str)))

    @property
    def _is_in_notebook(self) -> bool:
        return _file_of(self._home) is None

    @property
    def _folder(self) -> Path:
        file = _file_of(self._home)
        return file.parent if file and not self._home.get("__package__") else Path.cwd()

    def _role_path(self) -> Path | None:
        """Returns what `--role` would take, or None if importing the App's module would not define all of the App."""
        file = _file_of(self._home)
        variable = next((name for name, value in self._home.copy().items() if value is self), None)
        if not (file and variable and all(self._lines)):
            return None
        guards = filter(is_main_guard, ast.parse(file.read_bytes()).body)
        if any(line in range(each.lineno, (each.end_lineno or 0) + 1) for each in guards for line in self._lines):
            return None
        module = self._home["__spec__"].name if self._home.get("__package__") else file.name
        return self._folder / f"{module}:{variable}"

    # The fleet

    async def _client_for(self, needs: str | None) -> Dispatcher:
        return (self._ready_connection(needs) or await asyncio.to_thread(self._connect, needs)).client

    def _ready_connection(self, needs: str | None) -> _Connection | None:
        """Returns the connection if it is fit to run the App as it is defined now. Raises if no call may be made."""
        if is_importing.get():
            raise ConfigError(CALLED_ON_IMPORT)
        connection = self._connection
        in_thread_of_task = connection and connection.worker and connection.worker.is_thread_of_task()
        if (self._is_in_worker and not connection) or (in_thread_of_task and current_context.get() is None):
            raise ConfigError(
                "a worker called a task from outside any task, where no budget or tenant would cover it. "
                "Start threads with asyncio.to_thread, or in contextvars.copy_context().run"
            )
        if not connection or (needs and connection.has_unchecked_limits):
            return None
        return connection if connection.definitions in (None, len(self._lines)) else None

    def _notice_changed_cells(self) -> None:
        """Restarts a notebook's worker at the next call if a cell has changed its code, so that `map` sees that."""
        if (connection := self._connection) and connection.worker and connection.worker.is_outdated():
            connection.definitions = _NEEDS_DEPLOY

    def _connect(self, needs: str | None) -> _Connection:
        """Connects to the fleet, or starts a stack that can run the subagent `needs`. It blocks."""
        with self._lock:
            if ready := self._ready_connection(needs):
                return ready
            old, definitions = self._connection, len(self._lines)
            url = None if old else redis_url_from_env()
            if not (old or url) and (path := self._role_path()) and not (url := _url_of_up(path)):
                stack = SyncDispatcher.local(path, document=self._document(path.name), needs=[needs] if needs else ())
                return self._keep(_Connection(stack, definitions))
            if url:
                old = self._keep(_Connection(SyncDispatcher(url)))
                old.has_unchecked_limits = True
            if old and old.definitions is None:
                if needs:  # `client` is let through, since it may be wanted to set the limits
                    self._check_limits(old.blocking.config())
                    old.has_unchecked_limits = False
                return old
            # The worker has to run in this process. It is imported by name, since it stands in a higher layer.
            in_process = import_module("dispatcher.in_process")
            if not (old and old.worker):
                if old:
                    old.close()
                gc.collect()  # stops the stack of an App that a notebook's cell has replaced
                worker = in_process.ReplaceableWorker()
                old = self._keep(_Connection(SyncDispatcher._with_stack(worker.stack), _NEEDS_DEPLOY, worker=worker))
            old.blocking._call(partial(old.worker.deploy, self))
            old.definitions = definitions
            return old

    def _check_limits(self, fleet: FleetConfig) -> None:
        """Refuses a fleet whose role lets more be spent than the App does. An operator's own values stand."""
        settings = dict(cast("dict[str, Any]", self._blocks["dispatch"]))
        preset = PRESETS.get(settings.pop("preset", ""), {})
        limits = {key: value for key, value in (preset | settings).items() if _SPENDING_LIMIT.fullmatch(key)}
        ours, theirs = validated(Settings, limits, "App: ").model_dump(), fleet.settings.model_dump()
        for key in limits:
            is_looser = ours[key] is not None and (theirs[key] is None or theirs[key] > ours[key])
            if is_looser and fleet.sources[key] not in ("live", "environment"):
                raise ConfigError(
                    f"the App has {key}={ours[key]:g}, but the fleet that would run its tasks has "
                    f"{'no such limit' if theirs[key] is None else f'{theirs[key]:g}'}: publish the App's limits with "
                    f"`dispatcher config apply --role FILE:APP`, or take {key} out of the App"
                )

    def _keep(self, connection: _Connection) -> _Connection:
        """Uses the connection until the process exits, or the App is dropped."""
        self._connection = connection
        atexit.register(connection.close_at_exit)
        # A finalizer can run on the connection's own thread, which cannot wait for itself.
        weakref.finalize(self, threading.Thread(target=connection.close).start).atexit = False
        return connection

    @contextmanager
    def _under_test(self, client: Dispatcher) -> Iterator[None]:
        """Sends the App's calls to the client's queue, whose worker runs on the caller's event loop."""
        before, self._is_in_worker = self._connection, False
        with SyncDispatcher(client._url, client._namespace) as blocking:
            self._connection = _Connection(blocking, loop=asyncio.get_running_loop())
            try:
                yield
            finally:
                self._connection = before


def _unwanted_tools(agent: str, permission: object) -> dict[str, bool]:
    """Turns off each tool that a role's agent has by default, unless `permission` asks for it."""
    from dispatcher.config.loader import read_permission  # slow to import, and a producer builds no role

    rules = read_permission(permission or {}, f"App: {agent}: permission: ")
    return {tool: False for tool in ("read", "grep", "glob") if not matching_rule(tool, (*rules.allow, *rules.ask))}


class Runnable(Generic[P, R]):
    """A task or an agent of an App. Inside a task, each of its calls makes a child of that task."""

    def __init__(self, app: App, name: str, output_type: Any = str) -> None:
        self.name = name
        self._app = app
        self._output_type = output_type
        self._options: dict[str, Any] = {}

    def using(self, **options: Unpack[CallOptions]) -> Self:
        """Returns a copy whose calls have these options of a task, such as `tenant` or `parent`."""
        refuse_unknown(options, CallOptions.__optional_keys__)
        other = copy(self)
        other._options = {**self._options, **options}
        return other

    async def run(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs it on a worker, and returns its result or raises TaskFailedError. Cancelling the call cancels it."""
        return await self._call(partial(self._run, self._prompt(*args, **kwargs)))

    def run_sync(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Does as `run`, and blocks."""
        action = partial(self._run, self._prompt(*args, **kwargs))
        if (ctx := current_context.get()) is not None:
            return _call_from_thread(ctx, action)
        connection = self._app._ready_connection(self.name) or self._app._connect(self.name)
        _refuse_to_block(connection.loop)
        return connection.blocking._call(action)

    async def dispatch(self, /, *args: P.args, **kwargs: P.kwargs) -> Task:
        """Submits it as a background task, and returns that without waiting for it."""
        prompt = self._prompt(*args, **kwargs)
        return await self._call(lambda to: to.dispatch(self.name, prompt, output_type=self._sent_type, **self._options))

    async def result(self, task: Task | str) -> R:
        """Waits for a task that `dispatch` returned, and returns its result or raises TaskFailedError."""

        async def read(source: Context | Dispatcher) -> R:
            client = source._attempt.client if isinstance(source, Context) else source
            return self._typed(await client.result(await source.wait(task), output_type=self._sent_type))

        return await self._call(read)

    async def map(
        self,
        items: Iterable[Any] | os.PathLike[str],
        *,
        out: str | os.PathLike[str] | None = None,
        **options: Unpack[MapOptions],
    ) -> TypedReport[R]:
        """Runs it on each item, all in one request. With `out`, the same call again does only what that file lacks.

        The options are those of `Dispatcher.map`. Inside a task the items are children, under that task's budget.
        """
        given: dict[str, Any] = {**self._options, **options}
        if self._sent_type and not given.get("stages"):
            given.setdefault("schema", schema_of(self._sent_type))
        if isinstance(self, TaskFunction) and '"writeOnly": true' in json.dumps(given.get("schema")):
            raise InvalidInputError(f"{self.name} returns a secret, of which map would keep only the mask: use run")
        if not isinstance(items, os.PathLike):
            items = each_item(items, _as_json if given.get("prompt") else self._item)
        if out is not None:
            self._app._notice_changed_cells()
        elif given.get("by") is not None and current_context.get() is None:
            raise InvalidInputError(
                "by= needs out=: without that file, a rerun after a kill cannot find the provider's batches, and would "
                "pay for them again"
            )
        report = self._with_typed_results(await self._call(partial(_map, self.name, items, out, given)))
        if not report.ok and (cause := report.stopped or next(iter(report.errors), None)):
            log.warning("%s: %d of %d items are done: %s", self.name, report.done, report.total, cause.message)
        return cast("TypedReport[R]", report)

    def _with_typed_results(self, report: MapReport) -> MapReport:
        """Parses each result. One that does not fit the type counts as failed, and the others are still returned."""
        adapter, results, refused = TypeAdapter[Any](self._sent_type or Any), list[Any](), list[ItemError]()
        for index, text in enumerate(map(json.dumps, report.results)):
            try:
                results.append(None if text == "null" else self._typed(adapter.validate_json(text)))
            except ValidationError as error:
                fault = error.errors()[0]
                problem = f"its result does not fit its type: {FieldError(fault['loc'], fault['msg'])}"
                results.append(None)
                refused.append(ItemError(index, None, "schema", problem, None, text))
        done, failed = report.done - len(refused), report.failed + len(refused)
        return replace(report, results=results, done=done, failed=failed, errors=report.errors + refused)

    async def _call(self, action: Callable[[Context | Dispatcher], Awaitable[T]]) -> T:
        """Awaits `action` with the running task's `ctx`, or outside a task with the App's client."""
        if (ctx := current_context.get()) is None:
            return await action(await self._app._client_for(self.name))
        if isinstance(ctx, Context) and _loop_of(ctx) is asyncio.get_running_loop():
            return await action(ctx)
        return await asyncio.to_thread(_call_from_thread, ctx, action)

    async def _run(self, prompt: Prompt, target: Context | Dispatcher) -> R:
        return self._typed(await target.run(self.name, prompt, output_type=self._sent_type, **self._options))

    def _prompt(self, /, *args: Any, **kwargs: Any) -> Prompt:
        if kwargs or len(args) != 1:
            raise TypeError(f"the agent {self.name} takes one argument, its prompt; give options with .using()")
        return cast("Prompt", args[0])

    def _item(self, item: Any) -> Any:
        with suppress(InvalidInputError):
            return Item.of(item)  # this attaches the files in it
        return _as_json(item)

    @property
    def _result_type(self) -> Any:
        return self._output_type

    @property
    def _sent_type(self) -> Any:
        return None if self._result_type in (str, NoneType) else self._result_type

    def _typed(self, result: Any) -> R:
        return cast("R", None if self._result_type is NoneType else result)


class TaskFunction(Runnable[P, R], Generic[P, R, F]):
    """A function under `@app.task`. Called plainly, it is just the function."""

    if TYPE_CHECKING:
        __call__: F
    else:

        def __call__(self, /, *args, **kwargs):
            return self.function(*args, **kwargs)

    def __init__(self, app: App, name: str, function: Callable[..., Any]) -> None:
        super().__init__(app, name)
        # With `__code__` and the defaults, `inspect.iscoroutinefunction` answers as it does for the function.
        assigned = (*WRAPPER_ASSIGNMENTS, "__code__", "__defaults__", "__kwdefaults__")
        update_wrapper(cast("Any", self), function, assigned, updated=())
        self.function = function
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())
        takes_ctx = bool(parameters) and parameters[0].name == "ctx"
        self._signature = signature.replace(parameters=parameters[takes_ctx:])
        for each in parameters[takes_ctx:]:
            if each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL):
                raise ConfigError(f"the task {name} must take its arguments by name, and cannot take `{each}`")
            if each.name == "ctx":
                raise ConfigError(f"the task {name} must take `ctx` as its first parameter")
        self.handler = _as_handler(function, self._signature, takes_ctx)  # what a worker calls

    def _prompt(self, /, *args: Any, **kwargs: Any) -> Prompt:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None
        # No arguments are sent as no text, since a lone parameter of a structured type would take {} for its value.
        return self._checked(dict(zip(self._signature.parameters, args, strict=False), **kwargs)) or ""

    def _checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Refuses an argument that would arrive changed, since its parameter has no type to rebuild it from."""
        for name, value in arguments.items():
            parameter = self._signature.parameters.get(name)
            if parameter and parameter.annotation in _UNTYPED and (problem := _why_not_plain(value)):
                raise InvalidInputError(f"the argument {name} {problem}; annotate that parameter")
        return arguments

    def _item(self, item: Any) -> Any:
        """Names the item as the first argument, unless it is a row whose columns are the parameters or their fields."""
        parameters = list(self._signature.parameters.values())
        if isinstance(item, Item) or not parameters:
            return _as_json(item)
        if isinstance(item, Mapping):
            is_typed = len(parameters) == 1 and parameters[0].annotation not in _UNTYPED
            if is_typed or not {_folded(each.name) for each in parameters}.isdisjoint(map(_folded, item)):
                return _as_json(item)
        return _as_json(self._checked({parameters[0].name: item}))

    @cached_property
    def _result_type(self) -> Any:
        """The return annotation. It is evaluated on first use, since it may name a class that is defined later."""
        annotation = self._signature.return_annotation
        if annotation in _UNTYPED:
            return _ANY_JSON
        names = getattr(inspect.unwrap(self.function), "__globals__", {})
        holder = SimpleNamespace(__annotations__={"it": annotation})
        try:
            return get_type_hints(holder, names, include_extras=True)["it"]
        except NameError as error:
            raise ConfigError(f"the task {self.name} cannot return `{annotation}`: {error}") from None


# How a type checker sees `app.task`


class _TakesCtx(Protocol[P, R_co]):
    def __call__(self, ctx: Any, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


_Async = Coroutine[Any, Any, R]


class _Decorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: _TakesCtx[P, _Async[R]], /
    ) -> TaskFunction[P, R, Callable[Concatenate[Any, P], _Async[R]]]: ...
    @overload
    def __call__(self, function: Callable[P, _Async[R]], /) -> TaskFunction[P, R, Callable[P, _Async[R]]]: ...
    @overload
    def __call__(self, function: _TakesCtx[P, R], /) -> TaskFunction[P, R, Callable[Concatenate[Any, P], R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> TaskFunction[P, R, Callable[P, R]]: ...
    @overload
    def __call__(self, /, **keys: Unpack[TaskKeys]) -> _Decorator: ...


# Calls


class _SharedClient(Dispatcher):
    """The client that `App.client` gives to all of a worker's tasks."""

    async def close(self) -> None:
        """Leaves it open for the other tasks. Its connections close with their event loop."""


_shared_client = cache(_SharedClient)


def _call_from_thread(ctx: Context | SyncContext, action: Callable[[Context], Awaitable[T]]) -> T:
    """Runs `action` on the worker's event loop, from a thread of the task, and waits for it."""
    if isinstance(ctx, SyncContext):
        return ctx._call(lambda: action(ctx._context))

    async def call() -> T:
        return await action(ctx)

    _refuse_to_block(loop := _loop_of(ctx))
    return asyncio.run_coroutine_threadsafe(call(), loop).result()


def _loop_of(ctx: Context) -> asyncio.AbstractEventLoop:
    ctx._attempt.check()
    return cast("asyncio.Task[Any]", ctx._attempt.runner).get_loop()


def _refuse_to_block(worker_loop: asyncio.AbstractEventLoop | None) -> None:
    with suppress(RuntimeError):  # this thread runs no loop
        if asyncio.get_running_loop() is worker_loop:
            raise InvalidInputError("run_sync would block the event loop that has to run the task: await run instead")


async def _map(
    name: str, items: Any, out: str | os.PathLike[str] | None, options: dict[str, Any], target: Context | Dispatcher
) -> MapReport:
    from dispatcher.batches.job import MapReport, stages_of

    if isinstance(target, Dispatcher):
        if out is not None:
            return await target.map(name, items, out=out, **options)
        with tempfile.TemporaryDirectory(prefix="dispatcher-map-") as folder:
            return replace(await target.map(name, items, out=Path(folder, "results.jsonl"), **options), out="")
    if any(each is not None for each in (out, options.pop("budget", None), options.pop("by", None))):
        raise InvalidInputError("inside a task, map takes no out, budget or by: its items are children of that task")
    stages = stages_of(name, {key: options.pop(key, None) for key in ("prompt", "schema", "stages")})
    batch = await target.orchestrate(items, stages, **options)
    stopped = batch.error if batch.error and batch.error.code != "items_failed" else None
    over_budget = sum(each.code == BudgetExceededError.code for each in batch.errors)
    counts, cost = (batch.total, batch.done, batch.failed - over_budget), round(sum(batch.costs), 9)
    return MapReport("", *counts, cost, None, stopped, None, [], batch.results, batch.errors, over_budget=over_budget)


def _as_json(item: Any) -> Any:
    """Returns the JSON that rebuilds an item. It refuses one with a secret, since `map` stores its items openly."""
    if isinstance(item, Item):
        return item
    try:
        written = write(item)
        text = read_exact(written.exact or written.text)
    except FieldError as error:
        raise InvalidInputError(str(error)) from None
    if written.exact and written.masked != text:
        raise InvalidInputError("it has a secret or an excluded field, which map would store: send it with run")
    return json.loads(text)


def _folded(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).casefold()


def _name_of(function: object) -> str:
    name = getattr(function, "__name__", "")
    if not (callable(function) and name.isidentifier()):
        raise ConfigError(f"{function!r} is no function with a name: write it with `def`")
    return name


def _as_handler(function: Callable[..., Any], signature: inspect.Signature, takes_ctx: bool) -> Callable[..., Any]:
    """Wraps a task's function for a worker, which always passes `ctx`. `signature` is the function's without that."""

    def invoke(ctx: Any, arguments: dict[str, Any]) -> Any:
        return function(ctx, **arguments) if takes_ctx else function(**arguments)

    def checked(ctx: Any, value: Any) -> Any:
        if signature.return_annotation not in _UNTYPED or inspect.iscoroutine(value):
            return value
        if problem := _why_not_plain(value):
            raise TaskFailedError.built_in(f"the result {problem}; annotate the return type", "bad_result")
        return (ctx._attempt.output.text() or None) if value is None else value  # what `ctx.write` wrote is text

    def call(ctx: Any, /, **arguments: Any) -> Any:
        return checked(ctx, invoke(ctx, arguments))

    async def call_async(ctx: Any, /, **arguments: Any) -> Any:
        return checked(ctx, await invoke(ctx, arguments))

    # A worker looks through a plain wrapper to the function's own parameters, but uses a partial's `__signature__`.
    handler: Any = partial(call_async if is_async(function) else call)
    first = inspect.Parameter("ctx", inspect.Parameter.POSITIONAL_ONLY)
    handler.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])
    handler.__wrapped__ = function
    return cast("Callable[..., Any]", handler)


def _why_not_plain(value: Any) -> str | None:
    """Says why a value cannot travel without a type to rebuild it from, or returns None if it is plain JSON."""
    try:
        write_to_keep(value, Any)
    except FieldError as error:
        where = "".join(f"[{each!r}]" for each in error.location)
        return f"is not plain JSON{where and ' at '}{where}: {error.problem.partition(';')[0]}"
    return None


# The App's module, and its stack


def is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)


def _file_of(module: dict[str, Any]) -> Path | None:
    """Returns the file of the module that has these globals, or None for a notebook or a prompt."""
    name = module.get("__file__") or ""
    return Path(name).absolute() if name.endswith(".py") and os.path.isfile(name) else None


def _line_in(module: dict[str, Any]) -> int | None:
    """Returns the line that the top level of the module with these globals is running, or None if it has finished."""
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_globals is module and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    return frame.f_lineno if frame else None


def _url_of_up(role: Path) -> str | None:
    """Returns the URL of a `dispatcher up` that runs the role."""
    running = find_running_stack(role.parent) or find_running_stack(Path.cwd())
    return running.url if running and running.role == str(role.resolve()) else None


class _Connection:
    """An App's clients. Closing it stops the App's own stack, if it has one."""

    def __init__(
        self,
        blocking: SyncDispatcher,
        definitions: int | None = None,
        *,
        worker: Any = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.blocking = blocking
        self.client = blocking._thread().client
        self.definitions = definitions  # how many of the App's definitions its own stack has; None for a fleet
        self.worker = worker  # the stack's ReplaceableWorker, if that runs in this process
        self.loop = loop  # of a test's worker
        self.has_unchecked_limits = False  # true for a fleet, until its limits have been compared with the App's
        self._pid = os.getpid()

    def close_at_exit(self) -> None:
        """Lets the stack's tasks end first, unless the program has failed. A worker in this process cannot go on."""
        try:
            has_failed = hasattr(sys, "last_value")
            if not (self.worker or has_failed) and (live := self._count_live()):
                log.warning("waiting for the dispatched tasks (%d) before the stack stops; Ctrl-C abandons them", live)
                while self._count_live():
                    time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            pass
        finally:
            self.close()

    def close(self) -> None:
        atexit.unregister(self.close_at_exit)
        if live := self._count_live():
            log.warning("the App's own stack stops, and abandons its live tasks (%d)", live)
        with suppress(RuntimeError):  # from Python 3.12, a loop cannot start its last thread at exit
            self.blocking.close()

    def _count_live(self) -> int:
        """Counts the live tasks of the App's own stack. A forked process leaves them to its parent."""
        if self.definitions is None or self._pid != os.getpid():
            return 0
        with suppress(DispatchError):
            return self.blocking.count(state="live").total
        return 0
