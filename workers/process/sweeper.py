"""The sweeper: small sweeps on timers. Any number of sweepers may run, and limits hold with none.

It is no arq cron, because that stops on a full or lost Redis, which is when these sweeps are needed most.
"""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import structlog

from dispatcher.config import Settings
from dispatcher.errors import DispatchError
from dispatcher.store import Store
from dispatcher.support.waits import with_services
from workers.attempt.live_settings import LiveSettings
from workers.process.due import run_when_due
from workers.process.lease import BEATS_A_LEASE
from workers.process.sidecars import delete_orphans

log = structlog.get_logger()


@dataclass
class Sweeps:
    store: Store
    live: LiveSettings
    workspace: Path | None

    async def recover_leases(self) -> None:
        while (await self.store.workers.heartbeat(None, socket.gethostname())).next_check_ms == 0:
            pass

    async def audit_slots(self) -> None:
        for finding in await self.store.maintenance.audit(repair=True):
            log.warning("repaired", finding=finding)
        for fault in await self.store.maintenance.take_faults():
            log.error("a Redis function met an error and went on", error=fault)

    async def sample_budgets(self) -> None:
        for task_id in await self.store.maintenance.sample_budgets():
            log.info("task is over its budget", task=task_id)

    async def supervise(self) -> None:
        if self.live.settings.supervise_enabled:
            await self.store.maintenance.supervise()

    async def delete_sidecars(self) -> None:
        if self.workspace:
            await delete_orphans(self.store, self.live, self.workspace)

    def schedule(self) -> dict[Callable[[], Awaitable[None]], Callable[[Settings], float]]:
        """Each sweep, and its interval in milliseconds."""
        return {
            self.recover_leases: lambda settings: settings.lease_ms / BEATS_A_LEASE,
            self.store.maintenance.expire_waiters: lambda settings: settings.waiter_sweep_interval_ms,
            self.audit_slots: lambda settings: settings.global_sweep_interval_ms,
            self.sample_budgets: lambda settings: settings.budget_sample_interval_ms,
            # Redis keeps each parent to the interval; looking more often keeps its notice from being late.
            self.supervise: lambda settings: min(settings.supervise_interval_seconds * 1000 / 20, 30_000),
            self.store.maintenance.forget: lambda settings: settings.global_sweep_interval_ms,
            self.delete_sidecars: lambda settings: settings.global_sweep_interval_ms,
        }


async def run_sweeper(url: str, namespace: str, *, stop: asyncio.Event, workspace: Path | None = None) -> None:
    """Sweeps until `stop` is set. It needs no role; with a `workspace` it also deletes old result files there."""
    store = Store(url, namespace)
    try:
        await store.connect()
        await with_services(stop.wait(), [_sweep(store, workspace)])
    finally:
        await store.close()


async def _sweep(store: Store, workspace: Path | None) -> None:
    if not await store.settings.load():
        log.info("waiting for a worker, or `dispatcher config apply`, to publish the settings")
    with store.signals.watch("fleet") as watch:
        while not (stored := await store.settings.load()):
            await watch.changed()
    live = LiveSettings(store, stored)
    schedule = Sweeps(store, live, workspace).schedule()
    changes = {sweep: asyncio.Event() for sweep in schedule}

    def settings_changed() -> None:
        for changed in changes.values():
            changed.set()

    live.on_change = settings_changed
    log.info("sweeper ready", redis=str(store.server), namespace=store.keys.namespace)
    sweeps = [_repeat(sweep, schedule[sweep], live, changes[sweep]) for sweep in schedule]
    await with_services(live.follow(), [*sweeps, run_when_due(store, live)])


async def _repeat(
    sweep: Callable[[], Awaitable[None]],
    interval: Callable[[Settings], float],
    live: LiveSettings,
    changed: asyncio.Event,
) -> None:
    while True:
        started = time.monotonic()
        try:
            await sweep()
        except Exception as error:  # one failing sweep never stops another
            log.error(
                "sweep failed", sweep=sweep.__name__, reason=str(error), exc_info=not isinstance(error, DispatchError)
            )
        while (left := started + interval(live.settings) / 1000 - time.monotonic()) > 0:
            changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await changed.wait()
