"""`map` over more items than Redis holds at once. The pages are made small, so that a few items fill several."""

import asyncio
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from dispatcher.batches import map as running
from tests.batches.handlers import SUBAGENTS
from tests.support.fleet import eventually

JOB = {"subagent": "work", "out": "out.jsonl", "prompt": "a {item}"}
ROOMY = {"maxConcurrent": 20, "maxActivePerParent": 20}


@pytest.fixture(autouse=True)
def small_pages(fleet, monkeypatch):
    monkeypatch.chdir(fleet.folder)
    monkeypatch.setattr(running, "PAGE_ITEMS", 4)
    monkeypatch.setattr(running, "KEPT_ITEMS", 4)


def numbers(count):
    return [str(number) for number in range(count)]


def column(name):
    return [json.loads(line)[name] for line in Path("out.jsonl").read_text().splitlines()]


def stored(fleet, kind):
    return len(fleet.redis.keys(f"*:{kind}:*"))


async def test_redis_keeps_only_the_latest_steps_and_the_file_has_them_all_in_order(fleet, start):
    await start()
    items, most = [*numbers(30), "bad", *numbers(29)], []
    watch = {"on_progress": lambda _: most.append(stored(fleet, "task"))}
    report = await fleet.client.map(items=iter(items), **JOB, max_concurrency=2, **watch)
    assert report.results == [None if item == "bad" else f"(a {item})" for item in items] == column("result")
    assert ([error.index for error in report.errors], report.stopped, len(fleet.untold("call"))) == ([30], None, 60)
    assert (max(most) <= 20, stored(fleet, "task"), stored(fleet, "blob")) == (True, 5, 1)
    assert (await fleet.client.get(column("task_id")[-1])).state == "completed"


async def test_slow_items_hold_up_no_later_page_and_count_towards_the_concurrency(fleet, start):
    await start(**ROOMY)
    items = ["hold0", *numbers(12), "hold1", *numbers(5), "hold2", "hold3", *numbers(8)]
    run = asyncio.create_task(fleet.client.map(items=items, **JOB, max_concurrency=3))
    assert [await fleet.told("held") for _ in range(3)] == ["a hold0", "a hold1", "a hold2"]

    async def last_page_is_started():
        return len(await fleet.client.tasks(subagent="@batch", state="running")) == 4

    await eventually(last_page_is_started)
    assert len(await fleet.client.tasks(subagent="work", state="live")) == 3
    fleet.open("a hold0")
    assert await fleet.told("held") == "a hold3"
    fleet.open("a hold1", "a hold2", "a hold3")
    assert (await run).results == [f"(a {item})" for item in items]


async def test_ctrl_c_stops_every_page(fleet, start):
    await start(**ROOMY)
    items, notices = ["hold0", *numbers(6), "hold1", *numbers(20)], asyncio.Queue()
    progress = asyncio.Event()
    watch = {"on_notice": notices.put_nowait, "on_progress": lambda _: progress.set()}
    run = asyncio.create_task(fleet.client.map(items=items, **JOB, max_concurrency=2, **watch))
    await fleet.told("held"), await fleet.told("held")

    async def third_page_is_sent():
        return len(await fleet.client.tasks(subagent="@batch", state="live")) == 3

    # A page that is still being sent is stopped a moment after the others, and could use the room that they leave.
    await eventually(third_page_is_sent)
    progress.clear()
    await asyncio.wait_for(progress.wait(), 30)
    run.cancel()
    assert "waiting for 2 steps" in await notices.get()
    fleet.open("a hold0", "a hold1")
    await asyncio.wait([run])
    assert (column("item"), await fleet.client.tasks(state="live")) == (items[:8], [])
    assert (await fleet.client.map(items=items, **JOB)).ok
    assert Counter(fleet.untold("call")) == Counter(f"a {item}" for item in items)


async def test_on_end_is_not_told_of_pages_and_so_keeps_none_in_redis(fleet):
    fleet.role(SUBAGENTS, top={"onEnd": "work"})
    await fleet.worker()
    await fleet.client.map(items=numbers(40), **JOB, max_concurrency=2)
    assert (stored(fleet, "task"), len(fleet.untold("call"))) == (5, 40)


async def test_after_a_kill_every_live_page_is_picked_up(fleet, start):
    await start(**ROOMY)
    items = ["hold0", *numbers(9), "hold1", *numbers(20)]
    script = f"""
from dispatcher import SyncDispatcher
from dispatcher.batches import map
from tests.batches.handlers import SUBAGENTS
map.PAGE_ITEMS = map.KEPT_ITEMS = 4
SyncDispatcher().map(items={items}, max_concurrency=2, **{JOB})
"""
    with subprocess.Popen([sys.executable, "-c", script], env=fleet.env) as process:
        try:
            await fleet.told("held"), await fleet.told("held")
        finally:
            process.kill()
    fleet.open("a hold0", "a hold1")
    assert (await fleet.client.map(items=items, **JOB)).results == [f"(a {item})" for item in items]
    assert Counter(fleet.untold("call")) == Counter(f"a {item}" for item in items)


async def test_a_budget_covers_all_the_pages_and_outlasts_the_request_in_redis(fleet, start):
    await start(leaseMs=10**12)
    job = JOB | {"subagent": "paid", "items": numbers(30), "tenant": "acme"}
    first = await fleet.client.map(**job, budget=1)
    assert (first.done, first.cost, first.stopped.code) == (10, 1, "budget_exceeded")
    fleet.advance(30 * 86_400_000)
    await fleet.store.maintenance.forget()
    assert (await fleet.client.usage(first.usage.parent)).cost == 0
    second = await fleet.client.map(**job, budget=1.5)
    assert (second.done, second.cost, second.usage.cost) == (15, 0.5, 1.5)
    assert (await fleet.client.map(**job)).ok
    assert (await fleet.client.map(**job | {"items": numbers(31)}, budget=0.1)).ok  # a finished job starts anew


async def test_later_pages_wait_for_a_spent_day(fleet, start, monkeypatch):
    monkeypatch.setattr(running, "_WAITING_SECONDS", 0.01)
    await start(maxCostPerDay=0.4)
    seen = asyncio.Queue()
    job = JOB | {"subagent": "paid", "items": numbers(12), "max_concurrency": 1, "on_progress": seen.put_nowait}
    run = asyncio.create_task(fleet.client.map(**job))
    while (progress := await seen.get()).waiting_on != "tenant_budget" or progress.done < 4:
        pass
    assert (progress.done, progress.left) == (4, 8)
    await fleet.client.set_config({"maxCostPerDay": 5})
    assert (await run).ok


async def test_cancelling_a_page_stops_the_run(fleet, start):
    await start()
    run = asyncio.create_task(fleet.client.map(items=["hold", *numbers(30)], **JOB, max_concurrency=1))
    await fleet.told("held")
    (step,) = await fleet.client.tasks(subagent="work")
    await fleet.client.cancel(step.parent)
    assert ((await run).stopped.code, (await run).done < 8) == ("cancelled", True)
