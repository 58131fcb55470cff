"""The load: requests of the kinds below, for several tenants.

Most kinds come at a rate of their own, whatever the size of the run. Tasks in bulk make up the number that was asked
for, and keep pace with the faults.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import random
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from dispatcher import BudgetExceededError, Dispatcher
from dispatcher.batches.job import MapReport
from dispatcher.errors import NotFoundError, StillRunningError
from ops.chaos.handlers import CALL_COST
from ops.chaos.orders import MAPPERS, RIVALS, SETTINGS, options_of, with_secret
from ops.chaos.record import Record
from ops.chaos.request import Request, Work
from ops.chaos.servers import Servers

TENANTS: dict[str, dict[str, Any]] = {
    **{name: {"weight": weight} for name, weight in RIVALS.items()},
    "capped": {"max_concurrent": 4},
    "thrifty": {},  # its daily limit is raised a little whenever it has run out
}
_RAISE = 20 * CALL_COST
# These keep one small pool overfull, so that its limit binds all the time, even on a machine too slow to fill the rest.
_CROWDING_PRODUCERS = 3
_RIVAL_TASKS, _RIVAL_SECONDS = 28, 20  # each of the RIVALS has so many at any time, and a new request so often
_BULK, _MOST_IN_BULK = 200, 16  # tasks in one such request; such requests that are open at once
_BACKLOG_SECONDS = 12  # a kind has no more requests open than come in this time, so a slow machine is not swamped
# A request is stuck if it takes this long. Retention would soon take its first tasks.
_REQUEST_SECONDS = SETTINGS["dispatch"]["unreadRetentionMs"] / 1000 - 20
_MAP_SECONDS = (
    480  # if a worker is lost just before it creates a provider's batch, the next looks for that five minutes
)

Kind = Callable[[Request], Awaitable[Work]]


class Load:
    def __init__(self, client: Dispatcher, servers: Servers, record: Record, seed: int, tasks: int) -> None:
        self.tasks = tasks
        self.ended = 0  # the tasks of the requests that are closed
        self.open = 0  # requests
        self.due = 0.0  # the share of the tasks that should have been submitted by now, which the faults move on
        self._client = client
        self._servers = servers
        self._record = record
        self._seed = seed
        self._crashes = itertools.count()
        self._is_over = asyncio.Event()

    async def prepare(self) -> None:
        for tenant, settings in TENANTS.items():
            await self._client.set_tenant(tenant, **settings)
        await self._set_daily_limit(_RAISE)

    async def run(self, faults: Awaitable[None]) -> None:
        """Goes on until the faults are over, and there have been enough tasks."""
        async with asyncio.TaskGroup() as outer:
            raising = outer.create_task(self._raise_daily_limit())
            async with asyncio.TaskGroup() as self._group:
                producers = [
                    self._in_bulk(),
                    *map(self._compete, RIVALS),
                    *map(self._crowd, range(_CROWDING_PRODUCERS)),
                ]
                for producer in [*producers, *itertools.starmap(self._now_and_then, _GAPS.items())]:
                    self._group.create_task(producer)
                await faults
                while self.ended < self.tasks:
                    await asyncio.sleep(0.1)
                self._is_over.set()
            raising.cancel()

    async def crash(self, how: str) -> None:
        """Runs a task that kills the process that runs it, each time, and returns once it has ended."""
        await self._serve(f"crash{next(self._crashes)}", None, partial(_crash, how))

    async def _now_and_then(self, kind: Kind, gap: float) -> None:
        """The first comes at once, so that a short run has every kind."""
        rng, live = random.Random(f"{kind.__name__} {self._seed}"), set[asyncio.Task[None]]()
        for number in itertools.count():
            # `map` is refused while its tenant's day is spent.
            tenant = rng.choice([None, *(name for name in TENANTS if kind not in _MAPS or name != "thrifty")])
            if len(live := {each for each in live if not each.done()}) < max(_BACKLOG_SECONDS / gap, 2):
                live.add(self._group.create_task(self._serve(f"{kind.__name__[1:]}{number}", tenant, kind)))
            if await self._ends_within(rng.expovariate(1 / gap)):
                return

    async def _in_bulk(self) -> None:
        rng, live = random.Random(f"bulk {self._seed}"), set[asyncio.Task[None]]()
        for number in itertools.count():
            kind = _steps if number % 4 else _many
            tenant = rng.choice([None, *RIVALS])  # under a cap or a daily limit, these would pile up
            live.add(self._group.create_task(self._serve(f"{kind.__name__[1:]}{number}", tenant, kind)))
            while number:
                if await self._ends_within(0.1):
                    return
                live = {each for each in live if not each.done()}
                if len(live) < _MOST_IN_BULK and self.ended + _BULK * len(live) < self.due * self.tasks:
                    break

    async def _crowd(self, producer: int) -> None:
        async def crowd(request: Request) -> Work:
            try:
                for _ in itertools.takewhile(lambda _: not self._is_over.is_set(), range(5)):
                    work = [request.in_sync_lane("slow"), *(request.background("slow") for _ in range(4))]
                    await asyncio.gather(*map(request.unless_lost, work))
            finally:
                is_free.set()
            return []

        rng, is_free = random.Random(f"crowd {producer} {self._seed}"), asyncio.Event()
        for number in itertools.takewhile(lambda _: not self._is_over.is_set(), itertools.count()):
            is_free.clear()
            self._group.create_task(self._serve(f"crowd{producer}.{number}", rng.choice([None, *TENANTS]), crowd))
            await is_free.wait()

    async def _compete(self, tenant: str) -> None:
        turns = asyncio.Semaphore(_RIVAL_TASKS)  # the last request's tasks make room for the next one's

        async def one_after_another(request: Request, until: float) -> None:
            while True:
                async with turns:
                    # Checked only now, or old requests would keep the newer ones waiting for ever longer.
                    if time.monotonic() >= until or self._is_over.is_set():
                        return
                    await request.unless_lost(request.background("rival", priority=0))

        async def compete(request: Request) -> Work:
            return [one_after_another(request, time.monotonic() + _RIVAL_SECONDS) for _ in range(_RIVAL_TASKS)]

        for number in itertools.count():
            self._group.create_task(self._serve(f"rival-{tenant}{number}", tenant, compete))
            if await self._ends_within(_RIVAL_SECONDS):
                return

    async def _ends_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_over.wait(), seconds)
        return self._is_over.is_set()

    async def _serve(self, name: str, tenant: str | None, kind: Kind) -> None:
        """A request that goes wrong is a violation. It is left in Redis, and the run goes on."""
        request = Request(self._client, self._servers, self._record, name, tenant, self._seed)
        self.open += 1
        steps = [partial(request.run, kind), request.close]
        is_sound = all(
            [await self._finishes(step, name, _MAP_SECONDS if kind in _MAPS else _REQUEST_SECONDS) for step in steps]
        )
        self.open -= 1
        self.ended += request.size
        if is_sound and (kind in _MAPS or not self._is_over.is_set()):  # retention takes the last, but for `keep_ms`
            self._group.create_task(self._finishes(request.erase, name, _MAP_SECONDS))

    async def _finishes(self, step: Callable[[], Awaitable[None]], name: str, seconds: float) -> bool:
        work = asyncio.ensure_future(step())
        try:
            await asyncio.wait_for(asyncio.shield(work), seconds)
        except Exception as error:
            self._record.add("problem", problem=f"{name} broke off: {error!r}", trace=traceback.format_exc())
            return False
        finally:
            if work.cancel():  # `map` goes on after one cancel, for as long as its steps take
                asyncio.get_running_loop().call_later(1, work.cancel)
        return True

    async def _raise_daily_limit(self) -> None:
        while True:
            await asyncio.sleep(1.5)
            day = (await self._client.tenant("thrifty")).day
            if day.limit and day.remaining is not None and day.remaining < 2 * CALL_COST:
                await self._set_daily_limit(round(day.limit + _RAISE, 2))

    async def _set_daily_limit(self, cost: float) -> None:
        self._record.add("daily_limit", tenant="thrifty", cost=cost)
        await self._client.set_tenant("thrifty", cost_per_day=cost)


async def _plain(request: Request) -> Work:
    return [request.background(request.random.choice(["work", "work", "work", "thread"])) for _ in range(12)]


async def _many(request: Request) -> Work:
    orders = [request.order("quick", may_have_key=False) for _ in range(_BULK)]
    try:
        tasks = await request.client.dispatch_many("quick", orders, task_id=request.name, **request.options)
    except BudgetExceededError as refusal:
        tasks = refusal.accepted
    for task, order in zip(tasks, orders, strict=False):
        request.accepted(task.id, "quick", order)
    return []


async def _steps(request: Request) -> Work:
    return await _batch(request, "quick", _BULK)


async def _trees(request: Request) -> Work:
    return [request.background("tree") for _ in range(3)]


async def _later(request: Request) -> Work:
    delayed = [request.background("work", delay_ms=request.random.randint(1, 2000)) for _ in range(6)]
    return [*delayed, *map(request.background, ["flaky"] * 4 + ["durable"] * 4 + ["replayed"] * 2 + ["ask"])]


async def _spend(request: Request) -> Work:
    await request.set_budget(request.random.randint(2, 12) * CALL_COST)
    return [request.background("paid") for _ in range(10)]


async def _agents(request: Request) -> Work:
    if request.random.random() < 0.7:
        await request.set_budget(request.random.randint(2, 14) * CALL_COST)
    callers = [request.background(subagent) for subagent in ("agent", "program", "agent", "program", "agent")]
    return [*callers, request.in_sync_lane("agent")]


async def _sync(request: Request) -> Work:
    return [request.in_sync_lane(request.random.choice(["work", "thread", "flaky", "quick"])) for _ in range(6)]


async def _one_key(request: Request) -> Work:
    rng, modes = request.random, ["queue"] * 4 + ["join", "replace"]
    return [request.contend(rng.choice(["work", "thread", "flaky"]), rng.choice(modes)) for _ in range(8)]


async def _erased(request: Request) -> Work:
    """Its tasks are erased in whatever state they have got to."""
    request.record.add("erased")
    for subagent in ("work", "thread", "flaky", "durable", "replayed", "paid", "ask", "tree", "agent", "program"):
        order = with_secret(request.order(subagent))
        with suppress(BudgetExceededError):
            task = await request.client.dispatch(subagent, order, **request.options, **options_of(subagent, order))
            request.accepted(task.id, subagent, order)
    await asyncio.sleep(request.random.uniform(0, 4))
    await request.erase()
    return []


async def _auto(request: Request) -> Work:
    return [request.background("asker", request.order("asker", may_have_key=False)) for _ in range(30)]


async def _coding(request: Request) -> Work:
    return [request.background("coder", request.order("coder", may_have_key=False))]


async def _map(request: Request, subagent: str) -> Work:
    """Runs `map --by` until every row is done. The first run may be interrupted, or have too small a budget."""
    rng, out = request.random, request.record.folder / "maps" / f"{request.name}.jsonl"
    orders = [request.order(subagent, may_have_key=False) for _ in range(12)]
    options = request.options | {"prompt": "{item}", "by": "6h", "keep_ms": 2000 * _MAP_SECONDS, "out": out}

    async def run(seconds: float | None) -> MapReport | None:
        since = time.monotonic()
        try:
            with suppress(TimeoutError, BudgetExceededError):
                async with asyncio.timeout(seconds):
                    return await request.client.map(subagent, orders, on_notice=lambda _: None, **options)
        except (NotFoundError, StillRunningError) as error:
            request.record.add("surprise", since=since, what=f"{request.name} met {error!r}")
        return None

    await request.set_budget(rng.randint(2, 8) * CALL_COST)
    report = await run(rng.uniform(0.5, 4) if rng.random() < 0.25 else None)
    if not (report and report.ok):
        await request.set_budget(100 * CALL_COST)
        report = await request.durably(partial(run, None))
    for order, result in zip(orders, report.results if report else [None] * len(orders), strict=True):
        request.record.add("row", order=order, result=result, errors=report and repr((report.errors, report.stopped)))
    for task in await request.durably(request.tasks_at_the_end):
        facts = {"parent": task.parent, "place": task.id} if task.nested else {}
        request.accepted(task.id, subagent if task.nested else "page", {}, **facts)
    return []


async def _map_chat(request: Request) -> Work:
    return await _map(request, MAPPERS[0])


async def _map_messages(request: Request) -> Work:
    return await _map(request, MAPPERS[1])


async def _crash(how: str, request: Request) -> Work:
    return [request.background("crash", request.order("crash") | {"crash": how}, timeout_ms=2000)]


async def _batch(request: Request, subagent: str = "work", size: int = 10) -> Work:
    orders = [request.order(subagent, may_have_key=False) for _ in range(size)]
    for order in orders:
        order["limits"] = [name for name in order["limits"] if not name.startswith("parent ")]
    stages = [{"name": "only", "subagent": subagent, "prompt": "{item}"}]
    with suppress(BudgetExceededError):
        task = await request.client.start_batch(orders, stages, task_id=f"{request.name}-batch", **request.options)
        request.accepted(task.id, "batch", {})
        await request.durably(partial(request.wait, task))
        steps = (await request.client.batch(task)).task_ids
        for place, (step, order) in enumerate(zip(steps, orders, strict=True)):
            request.accepted(str(step), subagent, order, parent=task.id, place=place)
    return []


async def _team(request: Request) -> Work:
    members = {"ada": "work", "bo": "work", "cy": "thread", "di": "thread"}
    team = await request.client.create_team(request.name, members=members, **request.options)
    work: Work = []
    for _ in range(10):
        member = request.random.choice([None, *members])
        order = request.order(subagent := members[member or "cy"])
        # Whoever takes a task from the board may have either model.
        limits = [name for name in order["limits"] if member or name.startswith("key ")]
        order["limits"] = [*limits, f"team {request.name}"]
        submit = team.assign(json.dumps(order), member, task_id=order["name"], key=order.get("key"))
        work.append(request.follow(submit, subagent, order))
    return work


_MAPS = _map_chat, _map_messages
# The mean seconds between two requests of each kind.
_GAPS: dict[Kind, float] = {_plain: 2, _trees: 4, _later: 4, _spend: 4, _agents: 3, _sync: 4, _batch: 6, _team: 6}
_GAPS |= {_one_key: 4, _erased: 7, _auto: 10, _coding: 7, _map_chat: 14, _map_messages: 14}
