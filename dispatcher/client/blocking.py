"""The blocking client: the asyncio client, on an event loop in a thread of its own."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, cast, overload

from dispatcher.client import Dispatcher
from dispatcher.client.specs import Prompt, TaskOptions
from dispatcher.client.teams import Roster, Team
from dispatcher.errors import DispatchError
from dispatcher.results.notices import Notice
from dispatcher.results.transcript import StreamEvent
from dispatcher.types import Task

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(method: Callable[Concatenate[Any, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    """Makes a blocking method with the signature of an async one, for a class whose `_call` runs it."""

    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return cast("T", self._call(lambda target: method(target, *args, **kwargs)))

    return call


class SyncDispatcher:
    """`Dispatcher` with blocking methods. Threads can share one, and a forked process connects anew."""

    def __init__(self, url: str | None = None, namespace: str | None = None, *, patience: float | None = 60) -> None:
        self._begin(partial(Dispatcher, url, namespace, patience=patience))
        self._open()  # a bad URL or namespace is reported here

    @classmethod
    def local(cls, role: str | os.PathLike[str] = "role.yaml", **options: Any) -> Self:
        """Starts a stack as `Dispatcher.local` does. Use it in a `with` block, which stops the stack."""
        return cls._with_stack(partial(Dispatcher.local, role, **options))

    @classmethod
    def _with_stack(cls, start: Callable[[], AbstractAsyncContextManager[Dispatcher]]) -> Self:
        self = cls.__new__(cls)
        self._begin(start)
        client = self._thread().client
        self._open = partial(Dispatcher, client._url, client._namespace)  # a forked process joins this stack
        return self

    def _begin(self, open_client: Callable[[], AbstractAsyncContextManager[Dispatcher]]) -> None:
        self._open = open_client
        # By process id. A forked process keeps what it inherits unused: closing it would disturb its parent's sockets.
        self._threads: dict[int, _LoopThread] = {}
        self._locks: dict[int, threading.Lock] = {}

    def _thread(self) -> _LoopThread:
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            if pid not in self._threads:
                self._threads[pid] = _LoopThread(self._open())
            return self._threads[pid]

    def _call(self, action: Callable[[Dispatcher], Awaitable[T]]) -> T:
        thread = self._thread()
        return thread.run(lambda: action(thread.client))

    def __enter__(self) -> Self:
        self._thread()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if thread := self._threads.pop(os.getpid(), None):
            thread.close()

    def notifications(self, parent: str, *, follow: bool = True) -> Iterator[Notice[None]]:
        """Yields the parent's unacknowledged notices, oldest first; then, unless `follow` is false, each new one."""
        thread = self._thread()
        notices = thread.client.notifications(parent, follow=follow)
        while notice := thread.run(lambda: anext(notices, None)):
            yield replace(cast("Notice[None]", notice), ack=partial(thread.run, notice.ack))

    def stream(self, task_id: Task | str, *, after: str | None = None) -> Iterator[StreamEvent]:
        """Yields the task's text and tool calls as they happen, from its start or from `after` an event's id."""
        thread = self._thread()
        events = thread.client.stream(task_id, after=after)
        while event := thread.run(lambda: anext(events, None)):
            yield event

    def create_team(
        self, name: str, *, parent: str | None = None, members: Roster = (), tenant: str | None = None
    ) -> SyncTeam:
        """Makes a team with all of `members`, or none. If the request has it already, adds those that it lacks."""
        team = self._call(lambda client: client.create_team(name, parent=parent, members=members, tenant=tenant))
        return SyncTeam(self, team)

    def team(self, name: str, *, parent: str | None = None) -> SyncTeam:
        """Reopens a team by its name. With `parent`, only one of that request."""
        return SyncTeam(self, self._call(lambda client: client.team(name, parent=parent)))

    # `_blocking` carries a signature over, but not overloads, so these two verbs repeat theirs.
    @overload
    def run(
        self,
        subagent: str,
        prompt: Prompt,
        *,
        parent: str | None = None,
        output_type: type[T],
        **options: Unpack[TaskOptions],
    ) -> T: ...
    @overload
    def run(
        self,
        subagent: str,
        prompt: Prompt,
        *,
        parent: str | None = None,
        output_type: None = None,
        **options: Unpack[TaskOptions],
    ) -> str: ...
    @wraps(Dispatcher.run)
    def run(self, *args: Any, **options: Any) -> Any:
        return self._call(lambda client: client.run(*args, **options))

    @overload
    def result(self, task: Task | str, *, output_type: type[T]) -> T: ...
    @overload
    def result(self, task: Task | str, *, output_type: None = None) -> str: ...
    @wraps(Dispatcher.result)
    def result(self, *args: Any, **options: Any) -> Any:
        return self._call(lambda client: client.result(*args, **options))

    dispatch = _blocking(Dispatcher.dispatch)
    dispatch_many = _blocking(Dispatcher.dispatch_many)
    stage = _blocking(Dispatcher.stage)
    get = _blocking(Dispatcher.get)
    wait = _blocking(Dispatcher.wait)
    output = _blocking(Dispatcher.output)
    cancel = _blocking(Dispatcher.cancel)
    interrupt = _blocking(Dispatcher.interrupt)
    send = _blocking(Dispatcher.send)
    approvals = _blocking(Dispatcher.approvals)
    approve = _blocking(Dispatcher.approve)
    answer = _blocking(Dispatcher.answer)
    deny = _blocking(Dispatcher.deny)
    messages = _blocking(Dispatcher.messages)
    retry = _blocking(Dispatcher.retry)
    retry_all = _blocking(Dispatcher.retry_all)
    cancel_all = _blocking(Dispatcher.cancel_all)
    patch = _blocking(Dispatcher.patch)
    transcript = _blocking(Dispatcher.transcript)
    cancel_request = _blocking(Dispatcher.cancel_request)
    erase = _blocking(Dispatcher.erase)
    set_budget = _blocking(Dispatcher.set_budget)
    release_unconfirmed = _blocking(Dispatcher.release_unconfirmed)
    usage = _blocking(Dispatcher.usage)
    orchestrate = _blocking(Dispatcher.orchestrate)
    start_batch = _blocking(Dispatcher.start_batch)
    batch = _blocking(Dispatcher.batch)
    map = _blocking(Dispatcher.map)
    teams = _blocking(Dispatcher.teams)
    set_tenant = _blocking(Dispatcher.set_tenant)
    tenant = _blocking(Dispatcher.tenant)
    tenants = _blocking(Dispatcher.tenants)
    tenant_spend = _blocking(Dispatcher.tenant_spend)
    tasks = _blocking(Dispatcher.tasks)
    children = _blocking(Dispatcher.children)
    count = _blocking(Dispatcher.count)
    failures = _blocking(Dispatcher.failures)
    requests = _blocking(Dispatcher.requests)
    status = _blocking(Dispatcher.status)
    schedules = _blocking(Dispatcher.schedules)
    config = _blocking(Dispatcher.config)
    set_config = _blocking(Dispatcher.set_config)
    update_config = _blocking(Dispatcher.update_config)
    publish = _blocking(Dispatcher.publish)
    pause = _blocking(Dispatcher.pause)
    resume = _blocking(Dispatcher.resume)


class SyncTeam:
    """`Team` with blocking methods."""

    def __init__(self, client: SyncDispatcher, team: Team) -> None:
        self._client = client
        self.name, self.request = team.name, team.request

    def _call(self, action: Callable[[Team], Awaitable[T]]) -> T:
        return self._client._call(lambda client: action(Team(self.name, self.request, client)))

    add_member = _blocking(Team.add_member)
    remove_member = _blocking(Team.remove_member)
    assign = _blocking(Team.assign)
    send = _blocking(Team.send)
    status = _blocking(Team.status)
    wait = _blocking(Team.wait)
    disband = _blocking(Team.disband)


class _LoopThread:
    """A thread that runs an event loop, with an open client on it. A forked process cannot use either."""

    def __init__(self, client: AbstractAsyncContextManager[Dispatcher]) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="dispatcher", daemon=True)
        self._thread.start()
        self._exits = AsyncExitStack()
        self._calls: set[asyncio.Task[Any]] = set()
        try:
            self.client = self.run(lambda: self._exits.enter_async_context(client))
        except BaseException as error:
            self.close()
            if isinstance(error, DispatchError):  # its message names the cause, which the thread's frames would bury
                error.__traceback__ = None
            raise

    def run(self, action: Callable[[], Awaitable[T]]) -> T:
        async def call() -> T:
            task = cast("asyncio.Task[T]", asyncio.current_task())
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)
            return await action()

        future = asyncio.run_coroutine_threadsafe(call(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # if Ctrl-C ended the wait, stop the call too

    def close(self) -> None:
        try:
            asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _close(self) -> None:
        # End the calls before the client closes: a cancelled `run` needs the connection to cancel its task.
        for call in self._calls:
            if not call.cancelling():
                call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        await self._exits.aclose()
        await self._loop.shutdown_asyncgens()
        await self._loop.shutdown_default_executor()
