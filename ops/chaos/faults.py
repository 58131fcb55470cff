"""The faults. They overlap, but each process, each model and Redis suffer one at a time."""

from __future__ import annotations

import asyncio
import itertools
import os
import random
import signal
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from dispatcher import Dispatcher
from ops.chaos.load import Load
from ops.chaos.models import TROUBLED
from ops.chaos.orders import SETTINGS
from ops.chaos.proxy import Loss, Proxy
from ops.chaos.record import Record
from ops.chaos.servers import Servers
from ops.chaos.stage import START_SECONDS, Service, Stage

_MEAN_GAP_SECONDS = 1.0
_MOST_AHEAD = 40  # the faults wait for a load that has fallen so many of them behind


class Fault(NamedTuple):
    name: str
    victim: object
    strike: Callable[[Any], Awaitable[None]]


class Faults:
    def __init__(self, stage: Stage, client: Dispatcher, load: Load, record: Record, seed: int) -> None:
        self.struck = 0
        self._client = client
        self._load = load
        self._stage = stage
        self._record = record
        self._random = random.Random(f"faults {seed}")
        self._lease = SETTINGS["dispatch"]["leaseMs"] / 1000
        self._turns: dict[object, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def inject(self, count: int) -> None:
        """The seed fixes each fault, its victim and its length, though not what the victim is doing just then."""
        async with asyncio.TaskGroup() as group:
            for number, fault in enumerate(itertools.islice(self._plan(), count), 1):
                self._load.due = min((number + _MOST_AHEAD / 8) / count, 1)
                await asyncio.sleep(self._random.uniform(0, 2 * _MEAN_GAP_SECONDS))
                while self._load.ended / self._load.tasks < (number - _MOST_AHEAD) / count:
                    await asyncio.sleep(0.1)
                group.create_task(self._suffer(fault))

    async def _suffer(self, fault: Fault) -> None:
        async with self._turns[fault.victim]:
            if isinstance(fault.victim, Service):
                async with asyncio.timeout(START_SECONDS):
                    await fault.victim.ready.wait()
            self._record.add("fault", name=fault.name, victim=getattr(fault.victim, "name", None))
            self.struck += 1
            await fault.strike(fault.victim)

    def _plan(self) -> Iterator[Fault]:
        """Dealt from a shuffled deck of twenty, so that a short run has every kind too."""
        stage, rng = self._stage, self._random

        def worker() -> Service:
            return rng.choice(stage.workers)

        def leases(least: float, most: float) -> float:
            return self._lease * rng.uniform(least, most)

        def losing(what: Loss, seconds: float) -> Callable[[Service | Proxy], Awaitable[None]]:
            return partial(_lose, what, seconds, rng.random() < 0.75)

        def provider(name: str, trouble: str, least: float, most: float) -> Fault:
            return Fault(name, rng.choice(TROUBLED), partial(self._trouble, trouble, rng.uniform(least, most)))

        def failover(loses_writes: bool) -> Fault:
            if not stage.servers.has_sentinel:
                return provider("take a model down", "outage", 0.2, 2)
            if loses_writes:
                return Fault(
                    "fail Redis over and lose writes", stage.servers, partial(self._lose_writes, leases(0.05, 0.5))
                )
            return Fault("fail Redis over", stage.servers, self._fail_over)

        for number, crash in enumerate(itertools.cycle(["exit", "signal", "block"])):
            deck = [
                Fault("kill a worker", worker(), partial(_signal, signal.SIGKILL)),
                Fault("kill a worker process", worker(), _crash),
                Fault("kill a worker process", worker(), _crash),
                Fault("run a task that crashes", object(), partial(self._run_crashing_task, crash)),
                Fault("stop a worker", worker(), partial(_signal, signal.SIGTERM)),
                Fault("freeze a worker", worker(), partial(self._freeze, leases(1.05, 1.5))),
                Fault("freeze a worker", worker(), partial(self._freeze, leases(0.2, 1.2))),
                Fault("drop a worker's replies", worker(), losing("replies", leases(0.1, 0.8))),
                Fault("cut a worker off", worker(), losing("all", leases(0.3, 1.5))),
                Fault("drop the producers' replies", stage.producers, losing("replies", leases(0.1, 0.4))),
                Fault("kill the sweeper", stage.sweeper, partial(_signal, signal.SIGKILL)),
                Fault("kill Redis", stage.servers, partial(self._kill_redis, leases(0, 1.3))),
                provider("take a model down", "outage", 1, 4),
                failover(number % 2 == 0),
                provider("answer 429", "429", 0.3, 1.5),
                provider("break streams", "broken", 0.5, 2),
                provider("brown a model out", "brown-out", 2, 6),
                provider("let streams fall silent", "silent", 0.2, 0.6),
                Fault(
                    "pause a model", "pause", partial(self._pause, rng.choice([*SETTINGS["models"]]), leases(0.2, 1))
                ),
                Fault("pause everything", "pause", partial(self._pause, None, leases(0.1, 0.4))),
            ]
            rng.shuffle(deck)
            yield from deck

    async def _freeze(self, seconds: float, service: Service) -> None:
        since, pids = time.monotonic(), service.pids
        _signal_all(pids, signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            _signal_all(pids[::-1], signal.SIGCONT)
            for pid in (*pids, service.name):
                self._record.add("thawed", pid=pid, since=since)

    async def _kill_redis(self, seconds: float, servers: Servers) -> None:
        since, redis = time.time(), servers.master
        redis.kill()
        try:
            await asyncio.sleep(seconds)
        finally:
            await asyncio.to_thread(redis.start)
            self._record.add("redis_down", since_ms=since * 1000, until_ms=time.time() * 1000)

    async def _fail_over(self, servers: Servers) -> None:
        await servers.ready_for_failover()
        since = time.time()
        await servers.fail_over(self._stage.proxies)
        self._record.add("redis_down", since_ms=since * 1000, until_ms=time.time() * 1000)

    async def _lose_writes(self, seconds: float, servers: Servers) -> None:
        await servers.ready_for_failover()
        async with self._turns["pause"]:  # if a resume were lost, the pause would last for ever
            since, since_ms = time.monotonic(), time.time() * 1000
            self._record.add("lost", since=since, **await servers.fail_over_behind(self._stage.proxies, seconds))
            self._record.add("redis_down", since_ms=since_ms, until_ms=time.time() * 1000)

    async def _run_crashing_task(self, how: str, _: object) -> None:
        await self._load.crash(how)

    async def _trouble(self, trouble: str, seconds: float, model: str) -> None:
        self._stage.models.trouble[model] = trouble
        self._record.add("trouble", model=model, trouble=trouble)
        await asyncio.sleep(seconds)
        del self._stage.models.trouble[model]

    async def _pause(self, model: str | None, seconds: float, _: object) -> None:
        await self._client.pause(model)
        since = time.time()
        await asyncio.sleep(seconds)
        self._record.add("paused", model=model, since_ms=since * 1000, until_ms=time.time() * 1000)
        await self._client.resume(model)


def _signal_all(pids: list[int], number: signal.Signals) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


async def _crash(service: Service) -> None:
    service.crash()


async def _signal(number: signal.Signals, service: Service) -> None:
    service.signal(number)


async def _lose(what: Loss, seconds: float, reset: bool, victim: Service | Proxy) -> None:
    proxy = victim.proxy if isinstance(victim, Service) else victim
    proxy.lose(what)
    try:
        await asyncio.sleep(seconds)
    finally:
        proxy.heal(reset=reset)
