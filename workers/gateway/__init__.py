"""The gateway: a proxy on loopback that meters the model calls of users' own agents (docs/your-own-agents.md).

    caller.py      one attempt's gateway key and environment, and what its calls do to the attempt
    server.py      checks an HTTP request, and finds its provider
    call.py        one call under the Meter: its bound, the exchange with the provider, and the reply
    inputs.py      bounds a request's input, from the provider's counts of earlier ones
    sent.py        picks out what is new in a request, for the transcript
    replay.py      keeps answers, and gives them again to a task that restarts
    protocols.py   what each protocol's requests and replies say
    fields.py      the request fields that pass under a limit
    stored.py      keeps a task to its own files and stored responses at the provider

The gateway has a thread, an event loop and Redis connections of its own. On the worker's loop, a blocking SDK call in
an `async def` handler would wait for ever for the very loop that it blocks. The thread starts when a task first
needs its address, and loads the server at the first connection, since many commands never call a model.
"""

from __future__ import annotations

import asyncio
import socket
import threading
from weakref import WeakValueDictionary

import structlog
import uvloop

from dispatcher.config import Role
from dispatcher.store import Store
from dispatcher.support.waits import first_of, until_readable
from workers.attempt.attempt import Attempt
from workers.gateway.caller import GatewayCaller
from workers.providers.provider import Providers

log = structlog.get_logger()

_STOP_SECONDS = 1.0


class Gateway:
    def __init__(self, role: Role, redis_url: str, namespace: str) -> None:
        self._providers = Providers(role.models)
        self._store = Store(redis_url, namespace)  # connects on first use, from the gateway's loop
        self._store.link.reached = True  # the worker has reached this URL, so a failure to connect is an outage
        self._worker_loop = asyncio.get_running_loop()
        self._callers = WeakValueDictionary[str, GatewayCaller]()  # by gateway key; each lives as long as its attempt
        self._lock = threading.Lock()
        self._stop = asyncio.Event()
        self._thread: threading.Thread | None = None

    def admit(self, attempt: Attempt) -> GatewayCaller:
        """Gives an attempt its gateway key. Any thread may call this."""
        with self._lock:
            if not self._thread:
                self._start()
            if not isinstance(caller := attempt.caller, GatewayCaller):
                caller = GatewayCaller(attempt, self._url, self._store, self._worker_loop, self._loop)
                attempt.caller = self._callers[caller.key] = caller
            return caller

    async def close(self) -> None:
        if self._thread:
            self._loop.call_soon_threadsafe(self._stop.set)
            await asyncio.to_thread(self._thread.join, _STOP_SECONDS)

    def _start(self) -> None:
        """Starts the thread, and does not wait for it: connections queue on the socket until the server is up."""
        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self._url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._loop = uvloop.new_event_loop()
        serve = self._serve(listener)
        thread = threading.Thread(target=self._loop.run_until_complete, args=(serve,), name="gateway", daemon=True)
        thread.start()
        self._thread = thread

    async def _serve(self, listener: socket.socket) -> None:
        try:
            with listener:
                await first_of(until_readable(listener.fileno()), self._stop.wait(), seconds=None)
                if self._stop.is_set():
                    return
                try:
                    await self._run_server(listener)
                except SystemError:  # before Python 3.11.8, an import can race with another thread (gh-106905)
                    await self._run_server(listener)
        except Exception:
            log.exception("the gateway has failed, and refuses all connections")
            await self._stop.wait()  # attempts still use this loop as they end
        finally:
            await self._store.close()

    async def _run_server(self, listener: socket.socket) -> None:
        from workers.gateway.server import serving  # aiohttp takes a fifth of a second to load

        async with serving(listener, self._providers, self._callers):
            await self._stop.wait()
