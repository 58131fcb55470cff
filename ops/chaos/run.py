"""One run: load and faults until there has been enough of both, and then a last look at everything."""

from __future__ import annotations

import asyncio
import itertools
import logging
import shutil
import signal
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from redis import RedisError

from dispatcher import Dispatcher
from dispatcher.config import FleetConfig
from ops.chaos.faults import Faults
from ops.chaos.load import TENANTS, Load
from ops.chaos.models import TROUBLED
from ops.chaos.orders import SECRET, SETTINGS, SUBAGENTS
from ops.chaos.record import Record
from ops.chaos.request import none_live
from ops.chaos.servers import Servers
from ops.chaos.stage import START_SECONDS, Stage, set_stage
from tests.support.invariants import check_invariants, leftovers
from tests.support.remains import keys_with

_STALL_SECONDS = 45  # for each thing that has to happen once the load is over
_LASTING_TIMERS = ("merge_unconfirmed", "period_turned", "forget_outage", "forget_erasure")
_FEW_KEYS = 500  # reading more than these takes too long to repeat


async def run(folder: Path, *, seed: int, tasks: int, faults: int, workers: int) -> None:
    """Leaves its record, and the processes' logs, in `folder`."""
    main = asyncio.current_task()
    assert main
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, main.cancel)  # so that no process is left behind
    record = Record(folder)
    _note_settings(record)
    async with set_stage(folder, workers, seed) as stage, Dispatcher(stage.producers.url, "dispatch") as client:
        load = Load(client, stage.servers, record, seed, tasks)
        injector, schedule = Faults(stage, client, load, record, seed), _Schedule(record)
        await load.prepare()

        async def watch() -> None:
            for minute in itertools.count(1):
                await asyncio.sleep(60)
                await schedule.erase_noted(client)
                await schedule.note_runs(client, stage.servers)
                stage.models.note_quota()
                line = f"{minute} min: {load.ended} tasks, {injector.struck} faults, {load.open} requests open"
                record.add("progress", line=line + _size_of(stage.servers.master.redis))

        with _noting_errors(record):
            async with asyncio.TaskGroup() as group:
                watching = group.create_task(watch())
                await load.run(injector.inject(faults))
                watching.cancel()
        async with Dispatcher(stage.servers.master.url, "dispatch") as auditor:
            await schedule.end(stage, auditor)
            await _note_what_is_held(stage.servers.master.redis, record)
            stage.models.note_quota()
            stage.models.note_what_is_left()
            await _note_the_tenants(auditor, record)
            await _note_what_is_left(stage.servers.master.redis, auditor, record)
    record.add("finished")


def _size_of(redis: Any) -> str:
    with suppress(RedisError):
        info = redis.info()
        return f", Redis has {info['used_memory'] >> 20} MiB and a file of {info['aof_current_size'] >> 20} MiB"
    return ""


def _note_settings(record: Record) -> None:
    """Goes by the role file itself, so as not to take the product's word for the limits."""
    general = SETTINGS["dispatch"]
    limits = {"task": 1, "key": 1, "team": general["maxConcurrentMembers"]}
    for model in {each["model"] for each in SUBAGENTS.values()}:
        own = general | SETTINGS["models"].get(model, {})
        if model.partition("/")[2] in TROUBLED:
            limits[f"calls {model}"] = own["maxConcurrent"]
        elif "baseUrl" not in own:
            limits[f"slots {model}"] = own["maxConcurrent"]
            limits[f"background {model}"] = own["maxConcurrent"] - own["syncReservedSlots"]
            limits[f"parent {model}"] = own["maxActivePerParent"]
    limits |= {f"tenant {name}": own["max_concurrent"] for name, own in TENANTS.items() if "max_concurrent" in own}
    tries = {name: each["retry"]["attempts"] for name, each in SUBAGENTS.items() if "retry" in each}
    record.add("settings", limits=limits, max_attempts=general["maxAttempts"], tries=tries)


@contextmanager
def _noting_errors(record: Record) -> Iterator[None]:
    """The producers' own log, asyncio's included. Their warnings are of the outages."""

    class Handler(logging.Handler):
        def emit(self, entry: logging.LogRecord) -> None:
            record.add("complaint", pid="of the producers", line=self.format(entry))

    logging.root.addHandler(handler := Handler(logging.ERROR))
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


class _Schedule:
    """Notes the runs of the role's schedule, before retention takes them."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._since_ms = time.time() * 1000
        self._noted = set[str]()
        self._stored: list[str] = []

    async def note_runs(self, client: Dispatcher, servers: Servers) -> None:
        for run in await servers.durably(partial(client.tasks, subagent="tick", limit=1000)):
            if run.ended and run.id not in self._noted:
                self._noted.add(run.id)
                self._stored.append(run.id)
                times = {"created_at": run.created_at, "ended_at": run.ended_at}
                self._record.add("run", task=run.id, state=run.state, tenant=None, **times)

    async def erase_noted(self, client: Dispatcher) -> None:
        """Retention puts off a run whose report is still stored, and the end of the chaos run would wait for that."""
        stored, self._stored = self._stored, []
        await asyncio.gather(*map(client.erase, stored))

    async def end(self, stage: Stage, client: Dispatcher) -> None:
        """Removes the schedule, and waits for the fleet's own tasks to end."""
        async with asyncio.timeout(START_SECONDS):
            for worker in stage.workers:  # one that started later would not agree with the settings
                await worker.ready.wait()
        every_ms = SETTINGS["schedules"]["tick"]["everyMs"]
        self._record.add("schedule", every_ms=every_ms, since_ms=self._since_ms, until_ms=time.time() * 1000)
        without = (await client.config()).published.model_copy(update={"schedules": {}})
        await client.update_config(lambda config: FleetConfig(without, config.live))
        try:
            await asyncio.wait_for(none_live(client), _STALL_SECONDS)
        except TimeoutError:
            self._record.add("problem", problem=f"still live: {await client.tasks(state='live', limit=3)}")
        await self.note_runs(client, stage.servers)


async def _note_the_tenants(client: Dispatcher, record: Record) -> None:
    for name in TENANTS:
        days = await client.tenant_spend(name)
        cost, unconfirmed = sum(day.cost for day in days), sum(day.unconfirmed for day in days)
        reserved = (await client.tenant(name)).day.reserved
        record.add("tenant_usage", tenant=name, cost=cost, unconfirmed=unconfirmed, reserved=reserved)


async def _note_what_is_held(redis: Any, record: Record) -> None:
    """Goes by the raw keys. The last workers that were killed may hold stopped tasks until their leases run out."""
    deadline = time.monotonic() + _STALL_SECONDS
    while (held := redis.keys("dispatch:held:*")) and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
    for kind in ("slots", "sync-slots", "parents", "seats", "reservations"):
        held += redis.keys(f"dispatch:{kind}:*")
    if held:
        record.add("problem", problem=f"still held: {held[:10]}")
    for fault in redis.lrange("dispatch:faults", 0, -1):  # the sweeper has logged the others
        record.add("problem", problem=f"a Redis function met an error: {fault}")


async def _note_what_is_left(redis: Any, client: Dispatcher, record: Record) -> None:
    problems, retentions = [], [f"{kind}RetentionMs" for kind in ("result", "unread", "session", "budget")]
    await client.set_config(dict.fromkeys(retentions, 3_600_000))  # so that no key goes while they are read
    try:
        await asyncio.to_thread(check_invariants, redis)
    except AssertionError as error:
        problems.append(f"the store is not sound: {traceback.format_exception(error)[-2:]}")
    if remains := await asyncio.to_thread(keys_with, SimpleNamespace(url=client._url, namespace="dispatch"), SECRET):
        problems.append(f"erasure left its secret in {sorted(remains)[:10]}")
    for problem in problems:
        record.add("problem", problem=problem)
    redis.save()  # for study, should there be a violation
    shutil.copy(Path(redis.config_get("dir")["dir"], "dump.rdb"), record.folder)
    await client.set_config(dict.fromkeys(retentions, 1))
    few = _FEW_KEYS + len(redis.keys("dispatch:erasure:*"))
    keys, deadline = redis.dbsize(), time.monotonic() + _STALL_SECONDS
    while time.monotonic() < deadline and (keys > few or _left(redis)):
        await asyncio.sleep(0.2)
        if (now := redis.dbsize()) < keys:
            keys, deadline = now, time.monotonic() + _STALL_SECONDS
    if left := _left(redis):
        record.add("problem", problem=f"retention left {len(left)} keys: {left[:10]}")


def _left(redis: Any) -> list[str]:
    """Lists what retention has left, apart from what goes later: spend, a refused batch's items, and timers."""
    staged = (f"blob:{digest}" for digest in redis.zrange("dispatch:blobs", 0, -1))
    kept = ("spend", "unconfirmed:", "budget:tenant:", "due:", "timer:", "blobs:", "erasure:", *staged)
    steps = (step for key in redis.scan_iter("dispatch:timer:*") for step in redis.zrange(key, 0, -1))
    timers = [step for step in steps if not step.startswith(_LASTING_TIMERS)]
    return timers + [key for key in leftovers(redis) if not key.startswith(kept)]
