"""Runs a worker inside the caller's process, for code that no other process can import: a test's, or a notebook's."""

from __future__ import annotations

import asyncio
import itertools
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import cache, partial, wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import structlog

from dispatcher.app import App
from dispatcher.client import Dispatcher
from dispatcher.client.blocking import SyncDispatcher
from dispatcher.config import Role
from dispatcher.config.loader import role_from
from dispatcher.context import current_context
from dispatcher.local import import_own_workers
from dispatcher.local.stack import redis_alone, take_over
from dispatcher.names import DEFAULT_NAMESPACE

import_own_workers()

from workers.attempt.user_code import describe_cells, load_object  # noqa: E402
from workers.process.worker import run_worker  # noqa: E402

_numbers = itertools.count(1)
_threads_of_tasks = weakref.WeakSet[threading.Thread]()
objects = SimpleNamespace()  # a role refers to code by name, so `named` stores it here


class ReplaceableWorker:
    """The worker of an App's own stack. It is replaced when the App changes, and the queue and the spend stay."""

    def __init__(self, data: Path | None = None) -> None:
        self._data = data  # as in `local_stack`
        self._running = AsyncExitStack()
        self._functions: list[Callable[..., Any]] = []  # the handlers and tools of a notebook's App
        self._cells: list[object] = []  # what those used when the worker started
        _mark_threads_of_tasks()

    def is_outdated(self) -> bool:
        """Returns whether a cell has changed a helper or a constant since the worker worked out its versions."""
        return self._cells != [*map(describe_cells, self._functions)]

    def is_thread_of_task(self) -> bool:
        return threading.current_thread() in _threads_of_tasks

    @asynccontextmanager
    async def stack(self) -> AsyncIterator[Dispatcher]:
        """Starts a private Redis, and yields a client of it. There is no worker until `deploy`."""
        async with redis_alone(data=self._data) as url, Dispatcher(url, DEFAULT_NAMESPACE) as client, self._running:
            yield client

    async def deploy(self, app: App, client: Dispatcher) -> None:
        """Starts a worker for the App as it is now. The last one hands its tasks back first."""
        await self._running.aclose()
        # Only the App's code is kept, so that dropping the App stops its stack.
        path = app._folder / self._running.enter_context(named(SimpleNamespace(code=app.code)))
        document = app._document(path.name) | ({"schedules": None} if self._data else {})
        role = role_from(document, path, model=None, env=os.environ)
        if app._is_in_notebook:
            named_code = [(each.handler, *each.python_tools) for each in role.subagents.values()]
            self._functions = [load_object(each, role.folder, "code") for own in named_code for each in own if each]
            self._cells = [*map(describe_cells, self._functions)]
        await client._store.publish(role, check_prices=True, own_slots="auto")
        if self._data:
            await take_over(client._store)
        client._start_map_stack = partial(_map_stack, weakref.ref(app))
        worker = running_worker(
            role, client._url, client._namespace, is_private=True, is_local=True, publishes_tools=False
        )
        await self._running.enter_async_context(worker)


@asynccontextmanager
async def _map_stack(app: Callable[[], Any], data: Path, _needs: list[str]) -> AsyncIterator[Dispatcher]:
    """Runs a second stack for one `map`. Like the App's first, it has a thread, so a task cannot block the caller."""
    worker = ReplaceableWorker(data)
    blocking = SyncDispatcher._with_stack(worker.stack)  # not in a thread, where a cancel would leave it running
    try:
        await asyncio.to_thread(blocking._call, partial(worker.deploy, app()))
        yield blocking._thread().client
    finally:
        await asyncio.to_thread(blocking.close)


@asynccontextmanager
async def running_worker(role: Role, url: str, namespace: str, **options: Any) -> AsyncIterator[None]:
    """Runs a worker on this event loop for the length of the block. The options are those of `run_worker`."""
    _log_through_logging()
    stop, ready = asyncio.Event(), asyncio.get_running_loop().create_future()
    working = asyncio.create_task(
        run_worker(role, url, namespace, stop=stop, grace=0, on_ready=lambda: ready.set_result(None), **options)
    )
    try:
        await asyncio.wait([working, ready], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            yield
    finally:
        stop.set()
        await working


@contextmanager
def named(value: object) -> Iterator[str]:
    """Yields the reference by which a role can name the value."""
    name = f"{getattr(value, '__name__', 'app').strip('<>')}_{next(_numbers)}"
    setattr(objects, name, value)
    try:
        yield f"{__name__}:objects.{name}"
    finally:
        delattr(objects, name)


@cache
def _mark_threads_of_tasks() -> None:
    """Notes from here on which threads a task starts. Python keeps no record of who started a thread."""
    start = threading.Thread.start

    @wraps(start)
    def mark_and_start(self: threading.Thread) -> None:
        if current_context.get() is not None or threading.current_thread() in _threads_of_tasks:
            _threads_of_tasks.add(self)
        start(self)

    threading.Thread.start = mark_and_start  # type: ignore[method-assign]


def _log_through_logging() -> None:
    """Sends the worker's log to `logging`. By default structlog prints every line, and tracebacks' local variables."""
    if not structlog.is_configured():
        render = structlog.processors.KeyValueRenderer(key_order=["event"], repr_native_str=False)
        structlog.configure(
            processors=[structlog.contextvars.merge_contextvars, structlog.processors.format_exc_info, render],
            logger_factory=structlog.stdlib.LoggerFactory(),
        )
