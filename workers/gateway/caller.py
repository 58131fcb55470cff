"""Connects one attempt to the gateway: holds its key, tracks its open calls, and stops it once its budget is spent."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import cached_property
from typing import Any

from dispatcher.journal import enclosing_step
from dispatcher.store import Store
from dispatcher.store.reservations import Spend
from workers.attempt.attempt import Attempt
from workers.gateway.inputs import new_counts
from workers.gateway.replay import Replay
from workers.gateway.stored import StoredObjects
from workers.programs.environment import with_gateway
from workers.providers.meter import Meter

# After a 402, a program has this long to save its work and to exit.
_EXIT_SECONDS = 2.0


class GatewayCaller:
    """The calls run on the gateway's thread and the attempt on the worker's, so the methods are grouped by thread."""

    def __init__(
        self,
        attempt: Attempt,
        url: str,
        store: Store,
        worker_loop: asyncio.AbstractEventLoop,
        gateway_loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.attempt = attempt
        self.url = url
        self.key = f"dispatch-{secrets.token_urlsafe(32)}"
        self.spent: str | None = None  # why the budget allows no further call
        self.last_failure: str | None = None  # the cause of the latest failed call, for the task's error
        self.charged: list[tuple[Spend, int]] = []  # so that a usage file does not charge these calls again
        self.before_call: Callable[[dict[str, Any]], Coroutine[Any, Any, None]] | None = None
        self.cache_key: str | None = None
        self.stored = StoredObjects(store, attempt.claim)
        self.counts = new_counts()  # the provider's counts of the latest calls' input
        # The hash of each conversation's first message (sent.py). None if one may have begun before this attempt.
        self.openings: set[int] | None = None if attempt.checkpoint or attempt.task.follows else set()
        self._store = store
        self._worker_loop = worker_loop
        self._gateway_loop = gateway_loop
        self._calls: set[asyncio.Future[None]] = set()
        self._stopping = False

    # From any thread.

    @property
    def env(self) -> dict[str, str]:
        return with_gateway(self.attempt.host.role, self.url, self.key)

    @property
    def step(self) -> str:
        return enclosing_step.get()

    @property
    def is_live(self) -> bool:
        return self.attempt.runner is not None and not self.attempt.stopped

    @property
    def is_calling(self) -> bool:
        return bool(self._calls)

    def cancel_calls(self) -> None:
        def cancel() -> None:
            for call in self._calls:
                call.cancel()

        self._gateway_loop.call_soon_threadsafe(cancel)

    async def calls_settled(self) -> None:
        """Returns once the calls that are open now have been charged."""

        async def wait() -> None:
            if self._calls:
                await asyncio.wait(self._calls)
                # A cancelled call sends its charge without waiting for the reply. Redis answers a connection in
                # order, so after one more round trip the charge has been made.
                await self._store.connect()

        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(wait(), self._gateway_loop))

    # From the gateway's thread.

    @cached_property
    def meter(self) -> Meter:
        attempt, slot = self.attempt, _GatewaySlot(self.attempt, self._worker_loop)
        return Meter(self._store, attempt.claim, slot, attempt.progress, attempt.host.live, attempt.transcript)

    @cached_property
    def replay(self) -> Replay:
        return Replay(self._store, self.attempt)

    async def run_before_call(self, request: dict[str, Any]) -> None:
        """Runs `before_call` on the worker's loop, and waits for it."""
        if before_call := self.before_call:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(before_call(request), self._worker_loop))

    def track(self, call: asyncio.Future[None]) -> None:
        self._calls.add(call)
        call.add_done_callback(self._call_ended)

    def note_failure(self, method: str, why: str) -> None:
        """Keeps the cause for the task's error. A failed GET is left out: programs probe for optional endpoints."""
        if method == "POST":
            self.last_failure = why

    def mark_budget_spent(self, why: str) -> None:
        """Makes the task end as `budget_exceeded`. Open calls have their reservations, so they may finish first."""
        self.spent = self.spent or why

    def _call_ended(self, call: asyncio.Future[None]) -> None:
        self._calls.discard(call)
        if self.spent and not self._calls and not self._stopping:
            self._stopping = True
            self._worker_loop.call_soon_threadsafe(self._worker_loop.call_later, _EXIT_SECONDS, self._stop)

    def _stop(self) -> None:
        if self.is_live:
            self.attempt.stop("ended", abandon=True)


class _GatewaySlot:
    """The task's slot as seen from the gateway's thread. A call does not need it: open calls have their own limit."""

    def __init__(self, attempt: Attempt, worker_loop: asyncio.AbstractEventLoop) -> None:
        self._parking = attempt.parking
        self._worker_loop = worker_loop

    async def begin_call(self) -> None:
        pass

    async def end_call(self) -> None:
        pass

    def idle(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()  # the user's program is still running, and --max-jobs bounds those

    @asynccontextmanager
    async def parked(self) -> AsyncIterator[None]:
        """Asks the worker's loop to park the task, without waiting for that.

        A handler may be blocking the worker's loop until this very call returns. The request is then withdrawn.
        """
        began, over = Future[None](), Future[None]()

        async def park() -> None:
            if began.set_running_or_notify_cancel():
                with self._parking.keeping("program"):
                    async with self._parking.parked():
                        await asyncio.wrap_future(over)

        resumed = asyncio.run_coroutine_threadsafe(park(), self._worker_loop)
        try:
            yield
        finally:
            if over.set_running_or_notify_cancel():
                over.set_result(None)
        if not began.cancel():
            await asyncio.wrap_future(resumed)
