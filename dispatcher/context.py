"""The `ctx` that a handler or a Python tool is given: `Context` for an `async def`, `SyncContext` for a plain `def`."""

from __future__ import annotations

import asyncio
import inspect
import itertools
import json
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any, Concatenate, NoReturn, ParamSpec, Protocol, TypeVar, Unpack, cast, overload

from dispatcher.batches.batch import Batch, BatchOptions, BatchSpec
from dispatcher.batches.stages import Stages
from dispatcher.client import Dispatcher
from dispatcher.client.specs import Prompt, TaskOptions, TaskSpec, id_of
from dispatcher.errors import (
    BudgetExceededError,
    ClaimLostError,
    DispatchError,
    InvalidInputError,
    QueueFullError,
    StoreFullError,
)
from dispatcher.inputs import Source
from dispatcher.journal import Entry, Journal, JournalOwner, entry_id
from dispatcher.limits import MAX_ID_CHARS, MAX_MS
from dispatcher.metered import GatewayAccess
from dispatcher.steps import Step, StepCall, StepOwner, Steps
from dispatcher.support.text import to_text
from dispatcher.support.waits import is_async
from dispatcher.types import Claim, Page, Task

P = ParamSpec("P")
T = TypeVar("T")

# True in the code inside a `ctx.spend` block, and in the asyncio tasks that it starts.
in_spend: ContextVar[bool] = ContextVar("in_spend", default=False)
# The `ctx` of the handler or tool that is running, also for a function that does not take one.
current_context: ContextVar[Context | SyncContext | None] = ContextVar("current_context", default=None)


def step(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function a step of whichever task calls it: a later attempt gets the saved result of the same call.

    A call is known by the function's name and its arguments. Outside a task, it is just the function.
    """
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function) or not callable(function):
        raise TypeError(f"@step takes a function that returns its result, and {function!r} is not one")
    name = getattr(function, "__qualname__", type(function).__qualname__)[-MAX_ID_CHARS:]

    def begin(args: Any, kwargs: Any) -> Step | None:
        ctx = current_context.get()
        return None if ctx is None else ctx._steps.begin(StepCall(name, function, args, kwargs), by_arguments=True)

    @wraps(function)
    async def call_async(*args: P.args, **kwargs: P.kwargs) -> Any:
        begun = begin(args, kwargs)
        return await (begun.run() if begun else cast("Awaitable[Any]", function(*args, **kwargs)))

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        begun = begin(args, kwargs)
        return begun.run_blocking() if begun else function(*args, **kwargs)

    return cast("Callable[P, T]", call_async if is_async(function) else call)


class Reservation(Protocol):
    def settle(
        self, *, input_tokens: int | None = None, output_tokens: int | None = None, cost: float | None = None
    ) -> None:
        """Reports what was really used. What is left out stays as reserved, but a cost follows from priced tokens."""


class _Progress(Protocol):
    def note(self, text: str | None) -> None: ...
    def wrote(self, text: str) -> None: ...


class RunningAttempt(JournalOwner, StepOwner, Protocol):
    """The part of the worker's `Attempt` that a `ctx` uses. A producer must not import `workers`, even for a type."""

    client: Dispatcher
    task: Task
    claim: Claim
    claimed_at: int
    prompt: str
    inputs: list[Path]
    arq_context: dict[str, Any]

    @property
    def cwd(self) -> Path: ...
    @property
    def progress(self) -> _Progress: ...
    @property
    def stopped(self) -> object: ...
    def refuse_inside_spend(self, action: str) -> None: ...
    def gateway(self) -> GatewayAccess: ...
    def stream(self, text: str) -> None: ...
    async def ask(self, key: str, question: str, timeout_ms: int | None) -> str: ...
    def spend(self, **amounts: Any) -> AbstractAsyncContextManager[Reservation]: ...
    def report_usage(self, **amounts: Any) -> Awaitable[None]: ...
    def child_cwd(self, given: object, *, for_batch: bool = False) -> str | None: ...
    async def submit_child(self, spec: TaskSpec, wait_for_room: bool = True) -> Task: ...
    async def wait_for(self, task_id: str, timeout: float | None = None) -> Task: ...
    def skip_notice(self, task: Task) -> None: ...
    async def reach(self, task_id: str) -> Task: ...


class _Common(dict[str, Any]):
    """The part of `ctx` that needs no `await`, and so is the same in both classes. Any thread may use it.

    As in arq, `ctx` is also a dict: of what `onStartup` stored, and `job_id`, `job_try`, `enqueue_time` and `score`.
    """

    _own_flow: object = None  # the asyncio task or the thread that runs the handler or the tool

    def __init__(self, attempt: RunningAttempt, call_id: str | None = None) -> None:
        super().__init__(attempt.arq_context)
        self._attempt = attempt
        self._call_id = call_id  # of the tool call, or None in a handler
        self._made: dict[str, object] = {}
        self.prompt = attempt.prompt
        self.inputs = attempt.inputs
        self.task_id = attempt.task.id
        self.parent = attempt.task.parent
        self.tenant = attempt.task.tenant
        self.session = attempt.task.session
        self.attempt = attempt.task.attempts  # 1, and one more each time that the task starts again
        self.team = attempt.task.team
        self.member = attempt.task.member

    def __missing__(self, name: str) -> NoReturn:
        advice = "start tasks with ctx.dispatch" if name == "redis" else "store it in the role's onStartup"
        raise KeyError(f"ctx has no {name!r}: {advice}")

    @property
    def origin_id(self) -> str:
        """An id that stays the same across attempts and manual retries. Key side effects on it."""
        return self._attempt.origin[0]

    @property
    def _journal(self) -> Journal:
        return self._once("journal", lambda: Journal(self._attempt, self._call_id))

    @property
    def _steps(self) -> Steps:
        in_tool = self._call_id is not None
        return self._once("steps", lambda: Steps(self._attempt, self._journal, self._own_flow, in_tool=in_tool))

    def _enter(self, flow: object) -> None:
        """Notes the asyncio task or the thread that runs the function. The worker calls this from there."""
        self._own_flow = flow

    def _once(self, name: str, make: Callable[[], T]) -> T:
        """Makes an object on first use, so that a task with no journal pays nothing. Threads may race to do so."""
        return cast("T", self._made.get(name) or self._made.setdefault(name, make()))

    @cached_property
    def cwd(self) -> Path:
        return self._attempt.cwd

    @property
    def gateway(self) -> GatewayAccess:
        """The `url`, `key` and `env` that put an SDK's or a subprocess's model calls under the task's budget."""
        return self._attempt.gateway()

    def progress(self, note: object = None) -> None:
        """Says that the task is not stuck. The note shows in `dispatcher show` and in supervision notices."""
        self._attempt.check()
        self._attempt.progress.note(None if note is None else str(note))

    def write(self, text: str) -> None:
        """Streams text to the task's readers. What was written is the output, unless the handler returns a value."""
        self._attempt.check()
        if not isinstance(text, str):
            raise InvalidInputError(f"ctx.write takes text, not {type(text).__name__}")
        if self._call_id is None:
            self._attempt.stream(text)
        else:  # an agent's output comes from its model, so a tool's text counts only as progress
            self._attempt.progress.wrote(text)


class Context(_Common):
    """The `ctx` of an `async def` function."""

    @overload
    def step(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]: ...
    @overload
    def step(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]: ...
    def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        """Calls the function once, and returns its saved result to every later attempt. A plain `def` gets a thread."""
        return self._steps.begin(StepCall(name, function, args, kwargs)).run()

    def sleep(self, seconds: float) -> Coroutine[Any, Any, None]:
        """Ends the attempt, and frees the worker. At its time the handler runs again, and this call then returns."""
        return self._steps.sleep(seconds, sys._getframe(1))()

    async def checkpoint(self, value: Any = ...) -> Any:
        """Saves a JSON value for the task's next attempt. With no argument, returns the last one saved, or None.

        Reading it resumes from there: a later call is new work, even if the checkpoint covers one just like it.
        """
        self._attempt.check()
        self._refuse_in_tool("checkpoint")
        await (self._journal.resume() if value is ... else self._journal.save(to_text("the checkpoint", value)))
        saved = json.loads(self._attempt.checkpoint or "null")
        self._steps.note_checkpoint(saved, is_read=value is ...)
        return saved

    async def messages(self) -> list[str]:
        """Returns the messages that were sent to this task since the last call."""
        self._refuse_in_tool("messages")
        return await self._steps.take_messages()

    async def ask(self, question: str, *, timeout_ms: int | None = None) -> str:
        """Parks the task until a person answers. Raises TaskFailedError if nobody does within `timeout_ms`.

        The default is the setting `approvalTimeoutMs`. The time counts from the attempt that first asked.
        """
        self._attempt.check()
        if timeout_ms is not None and (type(timeout_ms) is not int or not 1 <= timeout_ms <= MAX_MS):
            raise InvalidInputError(f"timeout_ms must be a whole number from 1 to {MAX_MS}")
        with self._journal.entry() as entry:
            return await self._attempt.ask(entry.next_id(("ask", question)), question, timeout_ms)

    def spend(
        self, *, input_tokens: int = 0, output_tokens: int = 0, cost: float | None = None
    ) -> AbstractAsyncContextManager[Reservation]:
        """Reserves the most that the block can use. Without a `settle` inside it, all of that is charged."""
        return self._attempt.spend(input_tokens=input_tokens, output_tokens=output_tokens, cost=cost)

    def report_usage(
        self, *, input_tokens: int = 0, output_tokens: int = 0, cost: float | None = None
    ) -> Awaitable[None]:
        """Charges usage that is known only afterwards. Await the result to know that Redis has it."""
        return self._attempt.report_usage(input_tokens=input_tokens, output_tokens=output_tokens, cost=cost)

    async def dispatch(
        self,
        subagent: str,
        prompt: Prompt,
        *,
        output_type: Any = None,
        wait_for_room: bool = True,
        **options: Unpack[TaskOptions],
    ) -> Task:
        """Starts a child. A later attempt of this task that makes the same call gets the same child."""
        with self._child() as child:
            return await child.dispatch(subagent, prompt, options, output_type, wait_for_room)

    @overload
    async def run(
        self, subagent: str, prompt: Prompt, *, output_type: type[T], **options: Unpack[TaskOptions]
    ) -> T: ...
    @overload
    async def run(self, subagent: str, prompt: Prompt, **options: Unpack[TaskOptions]) -> str: ...
    async def run(self, subagent: str, prompt: Prompt, *, output_type: Any = None, **options: Any) -> Any:
        """Dispatches a child and returns its whole result. Raises TaskFailedError if it does not complete.

        If this call is cancelled, so is the child.
        """
        wait_for_room = options.pop("wait_for_room", True)
        reusable: Any = {name: _reusable(value) for name, value in options.items()}
        with self._child() as child:
            start = partial(child.dispatch, subagent, prompt, reusable, output_type, wait_for_room)
            return await self._attempt.client.result(await child.start_and_wait(start), output_type=output_type)

    async def wait(self, task: Task | str, timeout: float | None = None) -> Task:
        """Returns the task once it has ended. Meanwhile this task is parked, and holds no slot."""
        return await self._attempt.wait_for(id_of(task), timeout)

    async def output(self, /, task_id: Task | str, **page: Any) -> Page:
        """Reads a page of an ended task's result, as `Dispatcher.output` does."""
        return await self._attempt.client.output(await self._attempt.reach(id_of(task_id)), **page)

    async def start_batch(self, items: Iterable[Any], stages: Stages, **options: Unpack[BatchOptions]) -> Task:
        """Starts a batch as a child. A later attempt of this task that makes the same call gets the same batch."""
        with self._child() as child:
            return await child.start_batch(items, stages, options)

    async def orchestrate(self, items: Iterable[Any], stages: Stages, **options: Unpack[BatchOptions]) -> Batch:
        """Takes each item through the stages. Meanwhile this task is parked."""
        with self._child() as child:
            start = partial(child.start_batch, _reusable(items), _reusable(stages), options)
            return await self._attempt.client.batch(await child.start_and_wait(start))

    async def cancel(self, task_id: Task | str) -> Task:
        """Stops a task and its descendants."""
        return await self._attempt.client.cancel(await self._attempt.reach(id_of(task_id)))

    async def send(self, task_id: Task | str, text: str) -> Task:
        """Sends a message to a task. Neither a later attempt of this task nor its manual retry sends it again."""
        send = partial(self._attempt.client.send, task_id, text, sender=self._attempt.claim)
        return await self._send_once((id_of(task_id), text), send)

    async def tell(self, member: str, text: str) -> None:
        """Sends a message to another member of this task's team, or to "captain"."""
        if self.team is None:
            raise InvalidInputError("this task belongs to no team")
        team = await self._attempt.client.team(self.team, parent=self._attempt.claim)
        await self._send_once((self.team, member, text), partial(team.send, member, text))

    async def _send_once(self, content: object, send: Callable[..., Awaitable[T]]) -> T:
        """Sends a message under its id in the journal. A task that the message woke is redone as a child would be."""
        with self._journal.entry() as entry:
            while True:
                message_id = entry.next_id(content)
                try:
                    receiver = await send(message_id=message_id)
                except DispatchError:
                    entry.give_back_id()
                    raise
                woken = receiver if isinstance(receiver, Task) and receiver.id == message_id else None
                if not (woken and _was_left_undone(woken, self._attempt)):
                    return receiver

    @contextmanager
    def _child(self) -> Iterator[_Child]:
        with self._journal.entry() as entry:
            yield _Child(self._attempt, entry)
        self._steps.note_child(entry)

    def _refuse_in_tool(self, name: str) -> None:
        if self._call_id is not None:
            raise InvalidInputError(f"a tool cannot use ctx.{name}: the task's checkpoint and messages are its agent's")


def _blocking(method: Callable[Concatenate[Context, P], Awaitable[T]]) -> Callable[Concatenate[SyncContext, P], T]:
    """Turns a method of `Context` into a method of `SyncContext` with the same parameters and docstring."""

    @wraps(method, updated=())
    def call(self: SyncContext, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._call(lambda: method(self._context, *args, **kwargs))

    return call


class SyncContext(_Common):
    """The `ctx` of a plain `def` function. Each method runs on the worker's event loop while the thread waits."""

    def __init__(self, attempt: RunningAttempt, call_id: str | None = None) -> None:
        super().__init__(attempt, call_id)
        self._context = Context(attempt, call_id)
        self._context._made = self._made
        self._loop = asyncio.get_running_loop()
        self._calls: set[Future[Any]] = set()

    checkpoint = _blocking(Context.checkpoint)
    messages = _blocking(Context.messages)
    ask = _blocking(Context.ask)
    dispatch = _blocking(Context.dispatch)
    wait = _blocking(Context.wait)
    output = _blocking(Context.output)
    start_batch = _blocking(Context.start_batch)
    orchestrate = _blocking(Context.orchestrate)
    cancel = _blocking(Context.cancel)
    send = _blocking(Context.send)
    tell = _blocking(Context.tell)

    @overload
    def step(self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function once, and returns its saved result to every later attempt."""
        begun = self._steps.begin(StepCall(name, function, args, kwargs))
        return begun.run_blocking(lambda awaitable: self._call(lambda: awaitable))

    def sleep(self, seconds: float) -> None:
        """Ends the attempt, and frees the thread. At its time the handler runs again, and this call then returns."""
        self._call(self._steps.sleep(seconds, sys._getframe(1)))

    @overload
    def run(self, subagent: str, prompt: Prompt, *, output_type: type[T], **options: Unpack[TaskOptions]) -> T: ...
    @overload
    def run(self, subagent: str, prompt: Prompt, **options: Unpack[TaskOptions]) -> str: ...
    def run(self, subagent: str, prompt: Prompt, **options: Any) -> Any:
        """Dispatches a child and returns its whole result. Raises TaskFailedError if it does not complete."""
        return self._call(lambda: self._context.run(subagent, prompt, **options))

    @contextmanager
    def spend(
        self, *, input_tokens: int = 0, output_tokens: int = 0, cost: float | None = None
    ) -> Iterator[Reservation]:
        """Reserves the most that the block can use. Without a `settle` inside it, all of that is charged."""
        manager = self._attempt.spend(input_tokens=input_tokens, output_tokens=output_tokens, cost=cost)
        reserved = self._call(manager.__aenter__)
        token = in_spend.set(True)  # `__aenter__` has set it only in a context of the event loop
        try:
            yield reserved
        finally:
            in_spend.reset(token)
            self._call(lambda: manager.__aexit__(None, None, None), even_stopped=True)

    def report_usage(self, *, input_tokens: int = 0, output_tokens: int = 0, cost: float | None = None) -> None:
        """Charges usage that is known only afterwards, even if the task was stopped."""
        report = partial(self._attempt.report_usage, input_tokens=input_tokens, output_tokens=output_tokens, cost=cost)
        self._call(report, even_stopped=True)
        self._attempt.check()

    def _call(self, action: Callable[[], Awaitable[T]], *, even_stopped: bool = False) -> T:
        async def call() -> T:
            if not even_stopped:
                self._attempt.check()
            return await action()

        future = asyncio.run_coroutine_threadsafe(call(), self._loop)
        self._calls.add(future)
        try:
            if self._attempt.stopped and not even_stopped:
                future.cancel()  # `_interrupt` may have run before this call was in `_calls`
            return future.result()
        except CancelledError:
            self._attempt.check()  # it raises something else if the handler sleeps
            raise ClaimLostError(f"task {self.task_id!r} was stopped") from None
        finally:
            self._calls.discard(future)

    def _enter(self, flow: object) -> None:
        self._own_flow = self._context._own_flow = flow

    def _interrupt(self) -> None:
        """Makes the calls that are under way raise ClaimLostError. The worker calls this when it stops the task."""
        for call in self._calls.copy():
            call.cancel()


def _reusable(value: Any) -> Any:
    """Turns an iterator into a list, since a child may have to be submitted more than once."""
    return list(value) if isinstance(value, Iterator) else value


_cancelling: set[asyncio.Task[None]] = set()  # keeps them alive: the event loop has only weak references to its tasks


def _was_left_undone(child: Task, attempt: RunningAttempt) -> bool:
    """Returns whether this is a manual retry, and the task that it retries left this child failed or cancelled."""
    return child.error is not None and child.sequence < attempt.task.sequence


class _Child:
    """Starts the child of one call on `ctx`, or finds the one that an earlier attempt started."""

    def __init__(self, attempt: RunningAttempt, entry: Entry) -> None:
        self._attempt = attempt
        self._entry = entry
        self._ids: list[str] = []  # each id is added before its submission is sent, so that a cancel can use it

    async def dispatch(
        self, subagent: str, prompt: Prompt, options: TaskOptions, output_type: Any, wait_for_room: bool
    ) -> Task:
        self._attempt.check()
        if cwd := self._attempt.child_cwd(options.get("cwd")):
            options = options | {"cwd": cwd}
        spec = await TaskSpec.of(subagent, prompt, options, output_type)
        self._refuse_pointers(spec.sources)
        given, content = options.get("task_id"), _identity(subagent, spec, options)
        if given is None:
            ids: Iterator[str] = iter(partial(self._entry.next_id, content), None)
        else:  # the caller chose the id. Derived ones are needed only to redo that child after a manual retry
            digest = partial(self._entry.journal.digest, (given, content))
            ids = itertools.chain([given], (entry_id(digest(), number) for number in itertools.count(1)))
        while True:
            spec.fields["task_id"] = next(ids)
            self._ids.append(spec.id)
            try:
                child = await self._attempt.submit_child(spec, wait_for_room)
            except (QueueFullError, BudgetExceededError, StoreFullError):
                self._entry.give_back_id()
                raise
            # A task that the call has joined can be older than this one, and still have failed only since.
            has_joined = options.get("on_conflict") == "join" and (child.ended_at or 0) > self._attempt.task.created_at
            if has_joined or not _was_left_undone(child, self._attempt):
                return child
            spec.fields["redoes"] = child.id

    async def start_batch(self, items: Iterable[Any], stages: Stages, options: BatchOptions) -> Task:
        attempt, has_id = self._attempt, options.get("task_id") is not None
        attempt.check()
        options = options | {"cwd": attempt.child_cwd(options.get("cwd"), for_batch=True)}
        if not has_id:
            options["rerun"] = False
        client, origin = attempt.client, attempt.origin
        spec = await BatchSpec.of(client, items, stages, attempt.claim, options, attempt.cwd, origin[0])
        self._refuse_pointers(source for chunk in spec.chunks for source in chunk.needs)
        batch_id = await spec.choose_id(None if has_id else self._entry.next_id([spec.digest]))
        self._ids.append(batch_id)
        batch = await spec.start(batch_id)
        return await spec.run_again(batch) if _was_left_undone(batch, attempt) else batch

    def _refuse_pointers(self, sources: Iterable[Source]) -> None:
        """Refuses a tenant's pointers to stored inputs: all tenants share that store, so one could be another's."""
        if self._attempt.task.tenant is not None and any(source.content is None for source in sources):
            raise InvalidInputError("a tenant's task passes files or values, such as its ctx.inputs, and no pointers")

    async def start_and_wait(self, start: Callable[[], Awaitable[Task]]) -> Task:
        """Starts a child and returns it once it has ended. Cancelling this call, at any moment, cancels the child."""
        self._attempt.refuse_inside_spend("wait for a task")

        async def work() -> Task:
            child = await start()
            while self._was_given_up(child) and self._ids.count(child.id) == 1:  # a `task_id` option gives no new id
                child = await start()
            return await self._attempt.wait_for(child.id)

        # Wait in a separate asyncio task, so that the child can be cancelled first. Leaving the wait needs a slot, and
        # the child may hold the last one.
        working = asyncio.create_task(work())
        try:
            return await asyncio.shield(working)
        except asyncio.CancelledError:
            working.cancel()
            cancelling = asyncio.create_task(self._give_up(working))
            _cancelling.add(cancelling)
            cancelling.add_done_callback(_cancelling.discard)
            await asyncio.wait([cancelling])
            raise

    def _was_given_up(self, child: Task) -> bool:
        """Returns whether an earlier attempt cancelled the child, as when a sibling failed. It is then started anew."""
        was_cancelled = child.error is not None and child.error.code == "cancelled"
        return was_cancelled and child.created_at <= self._attempt.claimed_at

    async def _give_up(self, working: asyncio.Task[Task]) -> None:
        found = await self._cancel_last()
        await asyncio.gather(working, return_exceptions=True)
        if not found:  # the submission may have reached Redis since
            await self._cancel_last()

    async def _cancel_last(self) -> bool:
        """Cancels the child that was submitted last, and returns whether Redis had it."""
        attempt, ids = self._attempt, self._ids
        with suppress(DispatchError):
            # Leave a stopped task's children alone: Redis cancels them with it, or its next attempt needs them.
            if ids and not attempt.stopped and (child := await attempt.client.get(ids[-1])).parent == attempt.task.id:
                attempt.skip_notice(child)
                await attempt.client._cancel_nowait(child.id)
                return True
        return False


def _identity(subagent: str, spec: TaskSpec, options: TaskOptions) -> tuple[object, ...]:
    """Returns what makes two calls ask for the same child.

    Its exact shape is part of the stored format. If it changed, a parent that was unfinished at an upgrade would miss
    its children, and run and pay for them again.
    """
    fields = spec.fields
    given = fields.get("inputs")
    inputs = None if given is None else [(each.name, each.digest) for each in given]
    schema = fields.get("schema") if options.get("schema") is None else options["schema"]
    after = options["after"] if isinstance(options.get("after"), str) else fields.get("after")
    key = [] if fields.get("key") is None else [fields["key"]]
    return subagent, fields["prompt"], inputs, [fields.get("session"), schema, after, fields.get("cwd"), *key]
