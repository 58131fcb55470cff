"""The fleet's periodic work: the sweeps, the timer for delayed tasks, and the deletion of old or erased files.

Every `dispatcher sweeper` runs the sweeps. While none is alive, Redis gives them to one worker, in the reply to its
heartbeat. They are safe to run twice at once, so a hand-over needs no fencing, and no limit depends on them.

They are not arq cron jobs, because those stop when Redis is full or has lost its data, which is when the sweeps are
needed most.
"""

from __future__ import annotations

import asyncio
import math
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import structlog

from dispatcher.config import Settings
from dispatcher.errors import DispatchError
from dispatcher.results.output import Sidecars
from dispatcher.store import Store
from dispatcher.store.link import pause_before_retry
from dispatcher.support.waits import with_services
from workers.attempt.host import LiveSettings
from workers.programs import scratch

log = structlog.get_logger()

BEATS_PER_LEASE = 5  # heartbeats, of a worker or a sweeper
_MIN_SLEEP_SECONDS = 0.02  # so that tasks that are due close together share a call
# A worker that gets the sweeps runs each after its interval, or after this time if that is shorter. The wait keeps them
# out of its start-up, and lets a sweeper that is starting or reconnecting take them back first.
_WORKER_DELAY_SECONDS = 30.0
_CLEAN_AGAIN_SECONDS = 5.0

Interval = Callable[[Settings], float]  # in milliseconds


async def run_sweeper(url: str, namespace: str, *, stop: asyncio.Event, workspace: Path | None = None) -> None:
    """Sweeps until `stop` is set. It needs no role; with a `workspace` it also deletes old result files there."""
    store = Store(url, namespace)
    try:
        await store.connect()
        await with_services(stop.wait(), [_sweep(store, workspace)])
    finally:
        await store.close()


async def _sweep(store: Store, workspace: Path | None) -> None:
    if not await store.load_config():
        log.info("waiting for a worker, or `dispatcher config apply`, to publish the settings")
    with store.signals.watch("fleet") as watch:
        while not (stored := await store.load_config()):
            await watch.changed()
    live = LiveSettings(store, stored)
    sweeps = Sweeps(store, live, workspace)
    live.on_change = sweeps.reschedule
    log.info("sweeper ready", redis=str(store.server), namespace=store.keys.namespace)
    await with_services(live.follow(), [sweeps.run(in_worker=False), run_when_due(store, live)])


class Sweeps:
    """The sweeps, each on a timer of its own."""

    def __init__(self, store: Store, live: LiveSettings, workspace: Path | None) -> None:
        self._store = store
        self._live = live
        self._workspace = workspace
        self._turn_since: float | None = None  # the monotonic time since when this process has had the sweeps
        self._rescheduled = asyncio.Event()

    async def run(self, *, in_worker: bool) -> None:
        """Runs the timers for ever. In a worker they run only while `set_turn` says so."""
        schedule: dict[Callable[[], Awaitable[None]], Interval] = {
            self._store.maintenance.expire_waiters: lambda settings: settings.waiter_sweep_interval_ms,
            self.audit_slots: lambda settings: settings.global_sweep_interval_ms,
            self.sample_budgets: lambda settings: settings.budget_sample_interval_ms,
            # Redis sends a parent one notice per interval. Asking more often keeps that notice from being late.
            self.supervise: lambda settings: min(settings.supervise_interval_seconds * 1000 / 20, 30_000),
            self._store.maintenance.forget: lambda settings: settings.global_sweep_interval_ms,
            self.delete_sidecars: lambda settings: settings.global_sweep_interval_ms,
        }
        if not in_worker:
            self._turn_since = -math.inf
            schedule = {self.recover_leases: lambda settings: settings.lease_ms / BEATS_PER_LEASE, **schedule}
        await asyncio.gather(*(self._repeat(sweep, interval) for sweep, interval in schedule.items()))

    def set_turn(self, has_turn: bool) -> None:
        """Starts or stops a worker's sweeps, as each heartbeat's reply says. A sweep that is under way finishes."""
        if has_turn != (self._turn_since is not None):
            log.info(
                "this worker does the sweeps, as no sweeper is alive" if has_turn else "this worker stops sweeping"
            )
            self._turn_since = time.monotonic() if has_turn else None
        self.reschedule()  # a change of the settings causes a heartbeat

    def reschedule(self) -> None:
        """Makes the sleeping timers read their intervals again."""
        self._rescheduled.set()
        self._rescheduled.clear()

    async def _repeat(self, sweep: Callable[[], Awaitable[None]], interval: Interval) -> None:
        started = -math.inf
        while True:
            while (left := self._seconds_until(started, interval)) is None or left > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await self._rescheduled.wait()
            started = time.monotonic()
            try:
                await sweep()
            except Exception as error:  # one failing sweep never stops another
                is_bug = not isinstance(error, DispatchError)
                log.error("sweep failed", sweep=sweep.__name__, reason=str(error), exc_info=is_bug)

    def _seconds_until(self, last_started: float, interval: Interval) -> float | None:
        """Returns the time until a sweep's next run, or None while this process does not have the sweeps."""
        if self._turn_since is None:
            return None
        seconds = interval(self._live.settings) / 1000
        return max(last_started + seconds, self._turn_since + min(seconds, _WORKER_DELAY_SECONDS)) - time.monotonic()

    async def recover_leases(self) -> None:
        """Sends a sweeper's heartbeat, which says that it is alive and recovers the tasks of dead workers."""
        while (await self._store.workers.heartbeat(None, socket.gethostname())).next_check_ms == 0:
            pass

    async def audit_slots(self) -> None:
        for finding in await self._store.maintenance.audit(repair=True):
            log.warning("repaired", finding=finding)
        for fault in await self._store.maintenance.take_faults():
            log.error("a Redis function met an error and went on", error=fault)

    async def sample_budgets(self) -> None:
        for task_id in await self._store.maintenance.sample_budgets():
            log.info("task is over its budget", task=task_id)

    async def supervise(self) -> None:
        if self._live.settings.supervise_enabled:
            await self._store.maintenance.supervise()

    async def delete_sidecars(self) -> None:
        if self._workspace:
            await _delete_orphans(self._store, self._live, self._workspace)


async def run_when_due(store: Store, live: LiveSettings) -> None:
    """Starts delayed tasks when their time comes. Every worker and sweeper runs this, so none of them is essential."""
    with store.signals.watch("due") as watch:
        while True:
            try:
                seconds = await store.maintenance.run_due()
            except DispatchError as error:
                log.warning("cannot run what is due", reason=str(error))
                await pause_before_retry()
                continue
            await asyncio.sleep(_MIN_SLEEP_SECONDS)
            # Waking at least once per interval catches a jump of Redis's clock.
            seconds = min(math.inf if seconds is None else seconds, live.settings.watchdog_interval_ms / 1000)
            await watch.changed(seconds - _MIN_SLEEP_SECONDS)


async def tidy_as_tasks_end(store: Store, live: LiveSettings, workspace: Path, ended: asyncio.Event) -> None:
    """Deletes old sidecars after tasks end. Every worker runs this, since whoever sweeps may not see its disk."""
    while True:
        await ended.wait()
        ended.clear()
        try:
            await _delete_orphans(store, live, workspace)
        except (OSError, DispatchError) as error:
            log.warning("cannot delete old result files", reason=str(error))
        await asyncio.sleep(min(live.settings.global_sweep_interval_ms, live.settings.orphan_retention_ms + 50) / 1000)


async def clean_after_erasures(store: Store, live: LiveSettings, workspace: Path, worker_id: str) -> None:
    """Deletes the files that erased tasks may have left: after each erasure, and at the start for those it missed.

    A running task removes its own files before its worker lets go. So these are sidecars, and dead workers' folders.
    """
    cleaned = 0
    with store.signals.watch("erased") as watch:
        while True:
            try:
                erasures, _ = await store.maintenance.erasures(worker_id, cleaned)
                if erasures == cleaned:
                    await watch.changed()
                    continue
                await asyncio.to_thread(scratch.remove_unused_folders)
                await _delete_orphans(store, live, workspace)
                cleaned = erasures
            except (OSError, DispatchError) as error:  # the erasure waits until this works, or the worker stops
                log.warning("cannot delete the files of erased tasks", reason=str(error))
                await asyncio.sleep(_CLEAN_AGAIN_SECONDS)


async def _delete_orphans(store: Store, live: LiveSettings, workspace: Path) -> None:
    """Deletes the sidecars whose task is gone, if they are older than `orphanRetentionMs` or than the last erasure."""
    sidecars, (_, since_erasure) = Sidecars(workspace), await store.maintenance.erasures()
    old = await asyncio.to_thread(sidecars.older_than, min(live.settings.orphan_retention_ms / 1000, since_erasure))
    if names := await store.maintenance.orphans([path.name for path in old]):
        await asyncio.to_thread(_delete, sidecars.folder, names)


def _delete(folder: Path, names: list[str]) -> None:
    """Deletes every file that it can, and then raises the last failure."""
    failure = None
    for name in names:
        try:
            (folder / name).unlink(missing_ok=True)
        except OSError as error:
            failure = error
    if failure:
        raise failure
