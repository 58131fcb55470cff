"""asyncio helpers: time limits, racing several waits, and running background services."""

from __future__ import annotations

import asyncio
import inspect
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

from dispatcher.errors import DispatchError

_GIVE_UP_SECONDS = 5


@asynccontextmanager
async def best_effort(seconds: float = _GIVE_UP_SECONDS) -> AsyncIterator[None]:
    """Limits the time of a clean-up block and ignores its DispatchError, so it cannot hang or hide another error."""
    with suppress(DispatchError, TimeoutError):
        async with asyncio.timeout(seconds):
            yield


@asynccontextmanager
async def deadline_in(seconds: float | None) -> AsyncIterator[float]:
    """Yields the monotonic time at which the block should give up. The block is cancelled a second after that."""
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    # The extra second lets a block with a timeout of zero make one call.
    async with asyncio.timeout(None if seconds is None else seconds + 1):
        yield deadline


async def cancel_and_wait(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancels the tasks and waits for them to end, ignoring their errors."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def first_of(*waits: Awaitable[object], seconds: float | None) -> None:
    """Waits until one of `waits` ends or `seconds` pass, and cancels the rest."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    try:
        done, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_and_wait(tasks)
    for task in done:
        task.result()


async def until_readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def running_task() -> asyncio.Task[Any] | None:
    """Returns the current asyncio task, or None in a thread that runs no event loop."""
    return asyncio.current_task() if asyncio._get_running_loop() else None


def first_cause(error: BaseException) -> BaseException:
    """Returns the first real error inside nested exception groups."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


async def with_services(main: Awaitable[object], services: list[Coroutine[Any, Any, None]]) -> None:
    """Runs `main` and the services until any one of them ends, and raises that one's error.

    `main` is cancelled first, so that its clean-up can still use the services.
    """
    first = asyncio.ensure_future(main)
    tasks = [asyncio.create_task(service) for service in services]
    try:
        done, _ = await asyncio.wait([first, *tasks], return_when=asyncio.FIRST_COMPLETED)
    finally:
        try:
            await cancel_and_wait([first])
        finally:
            await cancel_and_wait(tasks)
    if error := done.pop().exception():
        raise first_cause(error)
