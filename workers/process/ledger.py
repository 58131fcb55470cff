"""Holds the local stacks of one workspace to the same daily and monthly limits, although each has its own Redis.

The ledger is an SQLite file with a row for each stack and period. A row's `claim` is the most that its stack can have
spent, and the claims of a period never pass its limit. Redis lets a call start only within the stack's allowance
(lua/metering/allowances.lua), which is raised after the claim and lowered before it. So a stack that is killed at any
moment has spent no more than its claim. Once its row is stale, the rest of that claim counts as unconfirmed.
"""

from __future__ import annotations

import asyncio
import fcntl
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import structlog

from dispatcher.errors import ConfigError, DispatchError
from dispatcher.store import Store
from dispatcher.support.text import new_id
from dispatcher.support.waits import best_effort
from workers.attempt.host import LiveSettings

log = structlog.get_logger()

_ROUND_SECONDS = 0.25  # between two rounds, unless a call asks for more sooner
_IDLE_SECONDS = 5.0  # the same, while there is no limit
_LOCK_POLL_SECONDS = 0.002
_KEPT_SECONDS = 32 * 86_400
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS claims (
        namespace, holder, unit, period, stack, used, unconfirmed, claim, wanted, wanted_since, stale_at,
        PRIMARY KEY (namespace, holder, unit, period, stack)
    )
"""
_PERIOD = "namespace = :namespace AND holder = :holder AND unit = :unit AND period = :period"
_OTHERS = f"""
    SELECT total(used), total(iif(stale_at < :now, claim - used, unconfirmed)), total(claim),
        total(wanted) FILTER (WHERE stale_at >= :now),
        total(wanted) FILTER (WHERE stale_at >= :now AND (wanted_since, stack) < (:wanted_since, :stack))
    FROM claims WHERE {_PERIOD} AND stack != :stack
"""
_OWN = f"SELECT used, unconfirmed, claim, wanted FROM claims WHERE {_PERIOD} AND stack = :stack"
_WRITE = """
    REPLACE INTO claims VALUES
    (:namespace, :holder, :unit, :period, :stack, :used, :unconfirmed, :claim, :wanted, :wanted_since, :stale_at)
"""


class _Period(NamedTuple):
    """This stack's part of a day or a month, in nano-dollars."""

    holder: str
    unit: str
    period: int
    used: int
    unconfirmed: int
    reserved: int
    allowance: int
    wanted: int  # the amount that the first waiting call needs
    wanted_since: int
    waiting: int  # how many calls wait
    limit: int | None = None


class _Others(NamedTuple):
    """The other stacks' sums for a day or a month."""

    used: int
    unconfirmed: int
    claim: int
    wanted: int
    wanted_earlier: int


def _headroom(own: _Period, others: _Others, lately_spent: int) -> int:
    """Returns how much the stack may reserve beyond its open calls.

    The call that has waited longest in any stack goes first. Beyond that, a stack gets what it will soon need, but no
    more than half of what is free. So others can start too, and a kill loses little.
    """
    if own.limit is None:
        return 0
    free = own.limit - others.claim - own.used - own.unconfirmed - own.reserved
    needed = own.wanted if own.wanted <= free - others.wanted_earlier else 0
    expected = max(own.reserved, own.wanted * (own.waiting - 1), 2 * lately_spent)
    return needed + max(min(expected, (free - others.wanted - needed) // 2), 0)


class Ledger:
    """Keeps this stack's rows of the ledger up to date. The file is made only once a daily or monthly limit is set."""

    def __init__(self, store: Store, live: LiveSettings, workspace: Path) -> None:
        self._store, self._live = store, live
        self._path = workspace / ".rolebox" / "state" / "spend.sqlite"
        self._stack = ""

    async def join(self) -> None:
        """Brings in what the other stacks have spent. It must return before the worker takes a task."""
        holders = await asyncio.to_thread(self._read_holders) if self._path.exists() else []
        self._stack = await self._store.call_with("join_ledger", {"stack": new_id(), "holders": holders})
        await self._round()

    async def follow(self) -> None:
        with self._store.signals.watch("ledger") as watch:
            while True:
                try:
                    seconds = _ROUND_SECONDS if await self._round() else _IDLE_SECONDS
                except DispatchError as error:
                    log.error("calls under a daily or monthly limit must wait", reason=str(error))
                    seconds = _IDLE_SECONDS
                await watch.changed(seconds)

    async def leave(self) -> None:
        """Gives back what was not spent: the first round lowers the allowances, and the second the claims."""
        async with best_effort():
            if await self._round(is_leaving=True):
                await self._round(is_leaving=True)

    async def _round(self, *, is_leaving: bool = False) -> bool:
        """Writes this stack's spend to the file, and its allowances to Redis. Returns whether a period has a limit."""
        if not await self._periods():
            return False
        with self._errors():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            lock = self._path.with_suffix(".lock").open("w")
        with lock:  # held until Redis has the answers, since this stack's other workers take turns too
            while not _try_lock(lock.fileno()):
                await asyncio.sleep(_LOCK_POLL_SECONDS)
            settling = asyncio.ensure_future(self._settle(is_leaving=is_leaving))
            try:
                await asyncio.shield(settling)
            except asyncio.CancelledError:  # its thread cannot be stopped, and must not write without the lock
                async with best_effort():
                    await settling
                raise
        return True

    async def _settle(self, *, is_leaving: bool) -> None:
        claim = partial(self._claim, await self._periods(), is_leaving=is_leaving)
        answers = claim() if is_leaving else await asyncio.to_thread(claim)  # an exiting program can start no thread
        await self._store.call_with("set_allowances", {"periods": answers})

    async def _periods(self) -> list[_Period]:
        found = (await self._store.call_with("shared_periods", {}))["periods"]
        return [_Period(each.pop("holder"), each.pop("unit"), **{k: int(each[k]) for k in each}) for each in found]

    def _claim(self, periods: list[_Period], *, is_leaving: bool) -> list[dict[str, Any]]:
        now, answers = time.time(), []
        known = {"namespace": self._store.keys.namespace, "stack": self._stack, "now": now}
        known["stale_at"] = now + self._live.settings.lease_ms / 1000
        with self._database() as database:
            for own in (each._replace(wanted=0) if is_leaving else each for each in periods):
                row, spent = own._asdict() | known, own.used + own.unconfirmed
                others = _Others(*map(int, database.execute(_OTHERS, row).fetchone()))
                before = database.execute(_OWN, row).fetchone() or (0, 0, 0, 0)
                headroom = 0 if is_leaving else _headroom(own, others, own.used - before[0])
                allowance = spent + own.reserved + headroom if own.reserved or headroom else 0
                claim = max(allowance, own.allowance, spent)
                if claim > spent or own.wanted or before != (own.used, own.unconfirmed, claim, 0):
                    database.execute(_WRITE, row | {"claim": claim})
                answer = {"holder": own.holder, "unit": own.unit, "period": own.period, "allowance": allowance}
                answers.append(
                    answer | {"claim": claim, "others_used": others.used, "others_unconfirmed": others.unconfirmed}
                )
        return answers

    def _read_holders(self) -> list[str]:
        """Forgets the periods that are over, and lists the tenants that have spend in the others."""
        with self._database() as database:
            database.execute("DELETE FROM claims WHERE stale_at < ?", (time.time() - _KEPT_SECONDS,))
            query = "SELECT DISTINCT holder FROM claims WHERE namespace = ? AND holder != ''"
            return [holder for (holder,) in database.execute(query, (self._store.keys.namespace,))]

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        with self._errors(), closing(sqlite3.connect(self._path)) as database, database:
            database.execute(_SCHEMA)
            yield database

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"cannot keep the daily and monthly spend in {self._path}: {error}") from None


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
