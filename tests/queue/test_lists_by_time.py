"""Lists of tasks by time, and of tenants by spend."""

import json
import random
from datetime import UTC, datetime

import pytest

from dispatcher import InvalidInputError
from tests.support.metering import CENT, reserve, settle

HOUR, DAY = 3_600_000, 86_400_000


def commands(stage):
    return sum(each["calls"] for name, each in stage.redis.info("commandstats").items() if name != "cmdstat_info")


async def cost_of(stage, call):
    before = commands(stage)
    await call
    return commands(stage) - before


async def test_any_span_of_time_gives_exactly_its_tasks_with_every_filter_and_in_pages(stage):
    client, chance = stage.client, random.Random(1)
    await stage.set(maxQueueDepth=1000, maxConcurrent=20, maxActivePerParent=20)
    for number in range(60):
        tenant = chance.choice("xy")
        await stage.add(f"t{number}", tenant, chance.choice("ab"), tenant=tenant)
        stage.advance(chance.choice([0, 0, 1000]))
    for task_id in await stage.claim(25):
        await stage.finish(task_id, chance.choice(["completed", "error"]))
    tasks = await client.tasks()
    for _ in range(40):
        since, until = (chance.choice(tasks).created_at + chance.choice([0, 0, 1]) for _ in range(2))
        filters = chance.choice([{}, {"tenant": "x"}, {"state": "error"}, {"subagent": "b"}])
        expected = [task.id for task in await client.tasks(**filters) if since <= task.created_at < until]
        page = await client.tasks(since=since, until=until, limit=3, **filters)
        rest = await client.tasks(since=since, until=until, before=page[-1], **filters) if page else []
        assert [task.id for task in page + rest] == expected
        assert (await client.count(since=since, until=until, **filters)).total == len(expected)


async def test_a_list_by_time_costs_the_same_for_a_hundred_times_the_tasks(stage):
    await stage.set(maxQueueDepth=10_000)
    costs = []
    for count in (30, 3000):
        await stage.client.dispatch_many("a", [""] * count, parent="p")
        stage.advance(HOUR)
        time = (await stage.add(f"after-{count}")).created_at
        costs.append(await cost_of(stage, stage.client.tasks(until=time, since=time - 2 * HOUR, limit=10)))
    assert costs[1] == costs[0]


async def test_a_time_is_found_when_retention_has_left_only_tasks_without_a_time_mark(stage):
    await stage.set(maxQueueDepth=1000)
    for number in range(140):
        await stage.add(f"t{number}", "p", keep_ms=1)
        stage.advance(1)
    marks = {int(mark[-13:]) for mark in stage.redis.zrangebylex("dispatch:index", "[m\t", "(m\n")}
    assert 5 < len(marks) < 14
    for task in await stage.client.tasks(limit=200):
        if task.sequence in marks:
            await stage.client.cancel(task)
    stage.advance(1000)
    await stage.store.maintenance.forget()
    assert not stage.redis.zlexcount("dispatch:index", "[m\t", "(m\n")
    tasks = await stage.client.tasks(limit=200)
    for newer in (0, 49, 50, 100, len(tasks) - 1):
        assert (await stage.client.count(since=tasks[newer].created_at)).total == newer + 1


@pytest.mark.parametrize("time", [1_700_000_000, 1.7e12, "yesterday", True, -1])
async def test_a_time_in_another_form_is_refused(stage, time):
    with pytest.raises(InvalidInputError, match="milliseconds"):
        await stage.client.cancel_all(until=time)


async def spend(stage, tenant, cents):
    task = await stage.add(f"{tenant}-{random.random()}", tenant, tenant=tenant)
    await stage.claim()
    await reserve(stage, stage.claims[task.id])
    await settle(stage, stage.claims[task.id], cost=cents * CENT)
    await stage.finish(task.id)


async def names(stage, **options):
    """Lists tenants whole and one at a time, which must agree."""
    whole, paged = [tenant.name for tenant in await stage.client.tenants(**options)], []
    while page := await stage.client.tenants(limit=1, after=paged[-1] if paged else None, **options):
        paged.append(page[0].name)
    assert paged == whole
    return whole


async def test_tenants_come_by_their_spend_in_the_day_or_the_month_and_then_by_name(stage):
    now = (await stage.client.count()).as_of
    stage.advance(int(datetime(2100, 3, 10, tzinfo=UTC).timestamp() * 1000) - now)
    await spend(stage, "acme", 9)
    stage.advance(DAY)
    assert await names(stage, order="day") == ["acme"]
    for tenant, cents in [("zeta", 2), ("ace", 1), ("beta", 2), ("ace", 2)]:
        await spend(stage, tenant, cents)
    await stage.client.set_tenant("aaa", weight=2)
    await stage.add("waits", "q", tenant="ac", delay_ms=100 * DAY)
    assert await names(stage, order="day") == ["ace", "beta", "zeta", "aaa", "ac", "acme"]
    assert await names(stage, order="month") == ["acme", "ace", "beta", "zeta", "aaa", "ac"]
    assert await names(stage, search="ac") == ["ac", "ace", "acme"]
    assert await names(stage, search="ac", order="month") == ["acme", "ace", "ac"]
    stage.advance(30 * DAY)
    assert await names(stage, order="month") == await names(stage)


async def test_the_top_spenders_and_a_search_cost_the_same_among_more_tenants(stage):
    costs, client = [], stage.client
    for numbers in (range(120), range(120, 330)):
        for number in numbers:
            await spend(stage, f"t{number:03}", number + 1)
        queries = [{"order": "day"}, {"order": "day", "search": "t"}, {"order": "month", "search": "t00"}]
        costs.append([await cost_of(stage, client.tenants(limit=5, **query)) for query in queries])
    assert costs[0] == costs[1]
    found = await client.tenants(order="day", search="t1")
    assert [tenant.name for tenant in found] == [f"t{number}" for number in range(199, 99, -1)]


async def test_the_command_line_and_http_take_times_orders_and_keep_ms(fleet, http):
    await fleet.publish()
    fleet.advance(-3 * HOUR)
    await fleet.cli("submit", "echo", "hi", "--task-id", "old", "--tenant", "acme", "--keep-ms", 5000)
    fleet.advance(3 * HOUR)
    body = {"subagent": "echo", "prompt": "hi", "task_id": "new", "tenant": "beta", "keep_ms": 7000}
    new = (await http.post("/api/tasks", json=body)).json()
    assert [task.keep_ms for task in await fleet.client.tasks()] == [7000, 5000]

    async def printed(field, *arguments):
        found = json.loads((await fleet.cli(*arguments, "--json")).stdout)
        return [each[field] for each in (found if isinstance(found, list) else [found])]

    async def got(field, path, **query):
        return [each[field] for each in (await http.get(path, params=query)).json()]

    at = datetime.fromtimestamp(new["created_at"] // 1000, UTC).isoformat()
    assert await printed("id", "tasks", "--since", "2h") == await got("id", "/api/tasks", since=at) == ["new"]
    assert (
        await printed("id", "tasks", "--until", at) == await got("id", "/api/tasks", until=new["created_at"]) == ["old"]
    )
    assert len(await fleet.client.tasks(since=datetime.min, until=datetime.max)) == 2
    assert (await fleet.cli("tasks", "--since", "soon")).returncode == 2
    assert (await http.post("/api/bulk/cancel", json={"until": at})).json() == {"cancelled": 1}
    assert await printed("name", "tenant", "list", "--order", "day", "--search", "b") == ["beta"]
    assert await got("name", "/api/tenants", order="month", search="a") == ["acme"]
