"""Calls a handler or a Python tool: an `async def` on the worker's event loop, a `def` in a thread of its own."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import structlog

from dispatcher.context import Context, SyncContext, current_context
from dispatcher.errors import TaskFailedError
from dispatcher.steps import current_flow
from dispatcher.support.waits import is_async
from workers.attempt.attempt import Attempt
from workers.programs.scratch import as_setup_error

log = structlog.get_logger()

T = TypeVar("T")
Hook = Callable[[dict[str, Any]], object]


class Function:
    """A user's function. `kind` is "handler" or "tool", for error messages and the thread's name."""

    def __init__(self, function: Callable[..., Any], *, kind: str = "handler", takes_ctx: bool = True) -> None:
        self._function = function
        self._kind = kind
        self._takes_ctx = takes_ctx
        self._is_async = is_async(function)

    async def call(
        self, attempt: Attempt, args: Sequence[Any], kwargs: Mapping[str, Any], *, call_id: str | None = None
    ) -> Any:
        """Calls the function with a new `ctx`. A tool passes its `call_id`, which goes into its children's ids."""
        context = Context(attempt, call_id) if self._is_async else SyncContext(attempt, call_id)
        token = current_context.set(context)
        try:
            if isinstance(context, Context):
                return await self._invoke(context, args, kwargs)
            with attempt.parking.keeping("thread"):
                value = await self._in_thread(partial(self._invoke, context, args, kwargs), attempt, context._interrupt)
        finally:
            with suppress(ValueError):  # an abandoned coroutine is closed in another context
                current_context.reset(token)
        if inspect.iscoroutine(value):
            value.close()
            raise TaskFailedError(f"the {self._kind} returned a coroutine: declare it, and any decorator, `async def`")
        return value

    def _invoke(self, context: Context | SyncContext, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        context._enter(current_flow())
        return self._function(context, *args, **kwargs) if self._takes_ctx else self._function(*args, **kwargs)

    async def _in_thread(self, function: Callable[[], Any], attempt: Attempt, interrupt: Callable[[], None]) -> Any:
        """Runs `function` in a new thread. A stopped task keeps its slot until the thread returns or is abandoned."""
        result = Future[Any]()

        def call() -> None:
            try:
                result.set_result(function())
            except BaseException as error:
                # Wrap the exceptions that have a meaning to an event loop, such as SystemExit and StopIteration.
                plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
                result.set_exception(error if plain else RuntimeError(f"the {self._kind} raised {error!r}"))

        with as_setup_error():
            threading.Thread(target=contextvars.copy_context().run, args=(call,), name=self._kind, daemon=True).start()
        returned = asyncio.wrap_future(result)
        returned.add_done_callback(lambda future: future.exception())  # or asyncio logs an abandoned thread's error
        while not returned.done():
            try:
                await asyncio.wait([returned])
            except asyncio.CancelledError:
                interrupt()
                if attempt.abandoned or not attempt.stopped:
                    abandon(result)
                    raise
        return returned.result()


class HookedFunction(Function):
    """A handler between the role's `onJobStart` and `onJobEnd`.

    A hook that is a plain `def` runs on the handler's own thread, where a database driver keeps its connection. An
    `async def` runs on the event loop.
    """

    def __init__(self, function: Callable[..., Any], on_start: Hook | None, on_end: Hook | None) -> None:
        super().__init__(function)
        self._on_start, self._on_end = on_start, on_end
        self._loop = asyncio.get_running_loop()

    def _invoke(self, context: Context | SyncContext, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        handler = partial(super()._invoke, context, args, kwargs)
        return (self._around_async if self._is_async else self._around_plain)(handler, context)

    async def _around_async(self, handler: Callable[[], Any], context: dict[str, Any]) -> Any:
        try:
            await call_hook(self._on_start, context)
            return await handler()
        finally:
            with _logging_failure():
                await call_hook(self._on_end, context)

    def _around_plain(self, handler: Callable[[], Any], context: dict[str, Any]) -> Any:
        def call(hook: Hook | None) -> None:
            if hook and inspect.iscoroutine(result := hook(context)):
                asyncio.run_coroutine_threadsafe(result, self._loop).result()

        try:
            call(self._on_start)
            return handler()
        finally:
            with _logging_failure():
                call(self._on_end)


async def call_hook(hook: Hook | None, arq_context: dict[str, Any]) -> None:
    if hook and inspect.isawaitable(result := hook(arq_context)):
        await result


@contextmanager
def _logging_failure() -> Iterator[None]:
    """Logs an exception of `onJobEnd`, which must not cost the task its result."""
    try:
        yield
    except Exception as error:
        log.warning("onJobEnd raised an exception", exc_info=error)


# Python cannot kill a thread. So abandoned threads are counted, and a process whose threads stay stuck is replaced.
_abandoned_at: dict[Future[Any], float] = {}


def abandon(call: Future[Any]) -> None:
    """Notes that `call` still runs in its thread, although nobody waits for its result."""
    _abandoned_at.setdefault(call, time.monotonic())
    call.add_done_callback(lambda _: _abandoned_at.pop(call, None))


def count_stuck(seconds: float) -> int:
    """Counts the threads that were abandoned more than `seconds` ago and still run."""
    return sum(time.monotonic() - since > seconds for since in _abandoned_at.copy().values())


class Executor(ThreadPoolExecutor):
    """Runs `asyncio.to_thread` with no limit on threads, so that calls which hang cannot starve other tasks' calls."""

    def __init__(self) -> None:
        super().__init__(sys.maxsize, "to_thread")

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        call = _Call[T]()
        # Pass on the caller's context, so that a step or a model call under `run_in_executor` finds its task.
        super().submit(call.run, partial(contextvars.copy_context().run, fn, *args, **kwargs))
        return call


class _Call(Future[T]):
    def run(self, function: Callable[[], T]) -> None:
        if self.set_running_or_notify_cancel():
            try:
                self.set_result(function())
            except BaseException as error:
                self.set_exception(error)

    def cancel(self) -> bool:
        """Abandons a call that has begun, since that cannot be cancelled. asyncio calls this if the caller gives up."""
        if not (cancelled := super().cancel()):
            abandon(self)
        return cancelled
