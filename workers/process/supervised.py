"""The worker process's side of supervision: it obeys the supervisor, and keeps handlers from stopping the worker."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import structlog
import uvloop

from dispatcher.support.logs import lossy
from workers.attempt import functions
from workers.process.supervisor import STOP_SIGNALS, Channel, ProcessEvent
from workers.programs.scratch import SetupError, setting_up

log = structlog.get_logger()

_CRASH_STATUS = 70  # EX_SOFTWARE


@dataclass
class Supervision:
    """A worker's link to its supervisor. A worker with no supervisor uses the defaults."""

    channel: Channel | None = None
    is_replacement: bool = False  # an earlier process has published the role, so this one does not
    only_suspects: bool = False
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    retire: asyncio.Event = field(default_factory=asyncio.Event)
    on_isolate: Callable[[], None] = lambda: None

    def tell(self, kind: ProcessEvent, value: object = None) -> None:
        """Sends an event to the supervisor, from any thread. With no supervisor, the worker runs suspects itself."""
        if self.channel:
            self.channel.send(kind, value)
        elif kind == "suspects":
            self.on_isolate()

    def set_kill_deadline(self, deadline: float) -> None:
        """Has the supervisor kill this process at that monotonic time, unless a later call moves the deadline."""
        if self.channel:
            self.channel.deadline = deadline


def run_supervised(supervision: Supervision, work: Callable[[Supervision], Coroutine[Any, Any, None]]) -> None:
    """Runs `work` to its end on a new event loop. The order "hurry" cancels it."""
    sys.stdout, sys.stderr = lossy(sys.stdout), lossy(sys.stderr)  # so that a handler's `print` cannot fail its task
    with suppress(SetupError), setting_up():  # creates the process's temporary folder, if it can
        pass
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    loop.set_default_executor(functions.Executor())
    main = loop.create_task(work(supervision))
    main.add_done_callback(lambda _: loop.stop())
    canary = loop.create_task(_crash_if_cancelled())  # noqa: F841 - the loop keeps only a weak reference
    _take_orders(loop, supervision, main)
    _shield_from_signals(loop, supervision)
    while not main.done():
        # asyncio lets these two escape the loop from any task. It also stores them in that task, so whoever
        # awaits the task fails in the ordinary way once the loop runs again. This also undoes a `loop.stop()`.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
    with suppress(asyncio.CancelledError):
        main.result()


async def _crash_if_cancelled() -> None:
    """Crashes the process if a handler cancels `asyncio.all_tasks()`.

    An orderly stop would hand that task back at no cost, again and again. A crash uses up one of its attempts.
    """
    try:
        await asyncio.Future()
    except asyncio.CancelledError:
        log.error("a handler has cancelled the worker's own asyncio tasks")
        os._exit(_CRASH_STATUS)


def _take_orders(loop: asyncio.AbstractEventLoop, supervision: Supervision, main: asyncio.Task[None]) -> None:
    assert supervision.channel
    connection = supervision.channel.connection
    actions: dict[str, Callable[[], object]] = {
        "stop": supervision.stop.set,
        "hurry": main.cancel,
        "retire": supervision.retire.set,
        "isolate": lambda: supervision.on_isolate(),
    }

    def obey() -> None:
        try:
            order, _ = connection.recv()
        except (EOFError, OSError):
            os._exit(1)  # the supervisor is dead
        actions[order]()

    loop.add_reader(connection.fileno(), obey)


def _shield_from_signals(loop: asyncio.AbstractEventLoop, supervision: Supervision) -> None:
    """Turns SIGINT and SIGTERM into a request to be replaced, since only the supervisor may stop a worker."""

    def replace(number: int, _: object) -> None:
        loop.call_soon_threadsafe(supervision.tell, "replace", f"it was sent {signal.Signals(number).name}")

    def reset_in_fork() -> None:
        """Restores the signals in a handler's fork, which would otherwise ignore them and relay them to the worker."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        unblock()

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    for number in STOP_SIGNALS:
        signal.signal(number, replace)
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS),
        after_in_parent=unblock,
        after_in_child=reset_in_fork,
    )
