"""With STORED_TASKS=100000 TENANTS=10000 and -s, this takes the measurement of docs/performance.md."""

import asyncio
import os
from contextlib import aclosing

from dispatcher.store.reservations import Spend
from dispatcher.store.workers import Outcome
from dispatcher.web import feed
from tests.support.stage import Stage
from tests.support.web import serving

# What each view reads, besides the feed.
VIEWS = {
    "overview": ["schedules", "waiters?reason=tenant_cap&model=m/b"],
    "tasks": ["counts", "tasks?limit=51"],
    "tasks by tenant": ["counts?tenant=c00001", "tasks?limit=51&tenant=c00001"],
    "tasks by time": [f"{path}since=1700000000000&until=4000000000000" for path in ("counts?", "tasks?limit=51&")],
    "waiting": ["waiters?reason=parent_cap&model=m/b", "waiters?reason=model_full&model=m/b", "waiters?model=m/b"],
    "failures": ["failures"],
    "approvals": ["approvals?limit=50"],
    "requests": [f"requests?limit=51&{which}" for which in ("live=true", "order=activity", "order=cost", "search=r")],
    "a request": ["requests?search=big&limit=1", "usage/big", "counts?request=big", "tasks?parent=big&limit=26"],
    "a task": ["tasks/big0", "tasks/big0/prompt", "tasks/big0/transcript"],
    "tenants": [f"tenants?limit=51&{which}" for which in ("order=name", "order=day", "order=month", "search=c")],
}


async def test_no_view_costs_redis_more_with_more_tasks_and_tenants(server, tmp_path, monkeypatch):
    monkeypatch.setattr(feed, "POINT_SECONDS", 10**6)  # so that only this test's calls are counted
    most_tasks, most_tenants = int(os.environ.get("STORED_TASKS", 3000)), int(os.environ.get("TENANTS", 600))

    async def grow(tasks, tenants):
        """Each tenant spends, fails and has a waiter. The other tasks wait in one request."""
        for start in range(tenants.start, tenants.stop, 50):
            names = [f"{number:05}" for number in range(start, start + 50)]
            await asyncio.gather(*(fleet.add(name, f"r{name}", tenant=f"c{name}") for name in names))
            claims = [fleet.claims[name] for name in await fleet.claim()]
            await asyncio.gather(*(fleet.store.reservations.report_usage(each, Spend(1, 1, 99)) for each in claims))
            await fleet.exchange([Outcome(each, "error", "exception", "KeyError: 1") for each in claims])
            await asyncio.gather(*(fleet.add(f"w{name}", f"r{name}", "b", tenant=f"c{name}") for name in names))
        await fleet.client.dispatch_many("b", ["x"] * (tasks - 2 * len(tenants)), parent="big")

    async def commands(work):
        fleet.redis.config_resetstat()
        await work
        return sum(each["calls"] for each in fleet.redis.info("commandstats").values()) - 1

    async def read(paths):
        for path in paths:
            assert (await http.get(f"/api/{path}")).status_code == 200, path

    async def costs():
        await read(["counts"])  # the first list after a change brings the index up to date
        found = {view: await commands(read(paths)) for view, paths in VIEWS.items()}
        since, until = [(await fleet.client.get(name)).created_at for name in ("00020", "w00170")]
        span = [f"{path}since={since}&until={until}" for path in ("counts?", "tasks?limit=51&")]
        found["tasks in a past span"] = await commands(read(span))
        async with aclosing((own := feed.Feed(fleet.client)).stream(["fleet"])) as stream:
            await anext(stream)
            await own.refresh()
            found["the feed"] = await commands(own.refresh())
        print((await fleet.client.count()).total, "tasks,", len(await fleet.client.tenants()), "tenants:", found)
        return found

    async with Stage(server, tmp_path) as fleet:
        fleet.check_for_leaks = False
        small_pool = {"models": {"m/b": {"maxConcurrent": 2, "maxActivePerParent": 1}}}
        await fleet.set(top=small_pool, maxConcurrent=100, maxQueueDepth=10**6, waiterTtlMs=10**9)
        for name in ("big", "other"):
            await fleet.add(f"{name}0", name, "b")
        await fleet.claim()
        async with serving(fleet) as http:
            await grow(1000, range(200))
            few = await costs()
            await grow(most_tasks - 1000, range(200, most_tenants))
            many = await costs()
    assert [view for view in few if many[view] > few[view]] == []
