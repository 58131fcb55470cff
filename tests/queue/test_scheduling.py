"""When waiters expire, what children may do, who can claim what, and pauses. The test plays the workers."""

import asyncio
import json

import pytest

from dispatcher import QueueFullError
from dispatcher.store.workers import Outcome
from tests.support.stage import stage_on_both_servers  # noqa: F401

TTL_MS = 300_000


async def one_runs_and_one_waits(stage, **settings):
    await stage.set(maxConcurrent=1, waiterTtlMs=TTL_MS, **settings)
    await stage.add("runs")
    await stage.claim()
    await stage.add("waits", priority=1)


async def expires_after(stage, ms):
    stage.advance(ms)
    await stage.store.maintenance.expire_waiters()
    return await stage.states("waits") == ["timeout"]


async def test_progress_or_a_hand_over_on_the_model_keeps_its_waiters(stage):
    await one_runs_and_one_waits(stage)
    assert not await expires_after(stage, TTL_MS - 10_000)
    await stage.store.workers.heartbeat("w", progress=[(stage.claims["runs"], None)])
    assert not await expires_after(stage, TTL_MS - 10_000)
    await stage.add("next")
    await stage.finish("runs")
    assert not await expires_after(stage, TTL_MS - 10_000)
    assert await stage.claim() == ["next"]
    assert not await expires_after(stage, TTL_MS - 10_000)
    await stage.add("elsewhere", subagent="b")
    await stage.claim()
    assert await expires_after(stage, 10_000)


async def test_a_task_that_waits_for_a_busy_worker_is_kept_by_work_on_any_model(stage):
    await stage.set(waiterTtlMs=TTL_MS)
    await stage.add("waits", priority=1)
    for number in range(3):
        await stage.add(f"b{number}", subagent="b")
        assert await stage.claim(1) == [f"b{number}"]
        assert not await expires_after(stage, TTL_MS - 10_000)
    assert await expires_after(stage, 10_000)


async def test_time_in_which_no_worker_was_heard_does_not_count(stage):
    await one_runs_and_one_waits(stage, leaseMs=TTL_MS * 4)
    assert not await expires_after(stage, TTL_MS * 3)
    await stage.store.workers.heartbeat("w")
    assert not await expires_after(stage, TTL_MS - 10_000)
    assert await expires_after(stage, 10_000)


async def test_a_pause_starts_nothing_and_expires_nothing(stage):
    await one_runs_and_one_waits(stage)
    await stage.client.pause()
    await stage.finish("runs")
    await stage.add("sync", subagent="b", sync=True, waiter_ttl_ms=10 * TTL_MS)
    assert not await expires_after(stage, 2 * TTL_MS)
    assert (await stage.claim(), (await stage.client.get("waits")).waiting_on) == ([], "paused")
    await stage.client.resume("m/b")
    assert await stage.claim() == ["sync"]
    await stage.client.resume()
    assert not await expires_after(stage, TTL_MS - 10_000)
    assert await stage.claim() == ["waits"]


async def test_each_parent_has_a_queue_for_its_children_and_they_go_first_within_a_priority(stage):
    await stage.set(maxConcurrent=1, maxQueueDepth=2)
    await stage.add("parent")
    await stage.claim()
    await stage.add("top")
    await stage.add("urgent", priority=-1)
    await stage.add("child-1", "parent")
    await stage.add("child-2", "parent")
    for task_id, parent in [("top-3", "p"), ("child-3", "parent")]:
        with pytest.raises(QueueFullError):
            await stage.add(task_id, parent)
    await stage.finish("parent")
    assert await stage.drain() == ["urgent", "child-1", "child-2", "top"]


async def claim_as(stage, worker, *serves):
    await stage.store.workers.heartbeat(worker, serves=serves)
    jobs = await stage.exchange([], 100, worker)
    stage.claims |= {job.task.id: job.claim for job in jobs}
    return [job.task.id for job in jobs]


async def test_a_task_that_no_worker_can_run_keeps_no_slot_and_waits_for_one_that_can(stage):
    shared = [{"name": name, "handler": "unused:f", "model": "m"} for name in "ab"]
    stage.role(shared, maxConcurrent=2, syncReservedSlots=0, leaseMs=10**10)
    await stage.publish()
    for number in range(3):
        await stage.add(f"b{number}", subagent="b")
    await stage.add("a0")
    assert await claim_as(stage, "old", "a") == ["a0"]
    await stage.add("b3", subagent="b")
    stage.advance(10 * TTL_MS)
    await stage.store.maintenance.expire_waiters()
    assert {(await stage.client.get(f"b{number}")).waiting_on for number in range(4)} == {"no_worker"}
    assert stage.slots("m") == {"a0"}

    await stage.finish("a0")
    await stage.store.workers.heartbeat("new", serves=["a", "b"])
    assert await claim_as(stage, "old", "a") == []
    assert await claim_as(stage, "new", "a", "b") == ["b0", "b1"]
    await stage.store.workers.retire("new")
    assert stage.slots("m") == set()
    assert await claim_as(stage, "newer", "b") == ["b0", "b1"]


async def test_a_sync_task_that_has_started_waits_for_its_worker_to_come_back(stage):
    await stage.store.workers.heartbeat("other", serves=["b"])
    await stage.store.workers.heartbeat("own", serves=["a"])
    await stage.add("started", sync=True)
    assert await claim_as(stage, "own", "a") == ["started"]
    await stage.store.workers.retire("own")
    assert (await stage.add("new", sync=True)).error.code == "config"
    assert await claim_as(stage, "restarted", "a") == ["started"]


async def test_waiters_are_counted_by_what_they_wait_for(stage):
    async def counts():
        return (await stage.client.status()).pools[0].waiting_on

    await stage.set(maxConcurrent=3, maxActivePerParent=2)
    for name in ("p1", "p2", "p3", "p4", "p5", "q1", "q2", "r1"):
        await stage.add(name, parent=name[0])
    assert await counts() == {"parent_cap": 3, "model_full": 2}
    await stage.client.set_config({"maxActivePerParent": 1})
    assert await counts() == {"parent_cap": 4, "model_full": 1}


async def test_a_dead_worker_is_given_up_within_a_lease_although_the_clock_was_set_back(stage):
    await stage.set(leaseMs=10_000)
    await stage.add("t")
    await stage.claim()
    stage.advance(-400_000)
    for _ in range(6):
        await stage.store.workers.heartbeat("other")
        stage.advance(2100)
    assert await stage.states("t") == ["pending"]


async def test_a_parent_that_empties_while_a_raised_cap_is_applied_goes_on(stage):
    stage.check_for_leaks = not stage.server.fake  # fakeredis takes many seconds to remove 3,000 tasks
    await stage.set(maxConcurrent=4000, maxActivePerParent=1, maxQueueDepth=4000)
    for kind in ("run", "wait"):
        await asyncio.gather(*(stage.add(f"{kind}-{number}", f"p{number}") for number in range(1500)))
    await stage.claim(20)
    pools = json.loads(stage.redis.hget("dispatch:config", "pools"))
    for limits in pools.values():
        limits["maxActivePerParent"] = 2
    over = stage.redis.hget("dispatch:config", "revision")
    stage.fcall("configure", json.dumps({"over": over, "revision": "new", "fields": {"pools": json.dumps(pools)}}))
    await stage.exchange([Outcome(claim, "completed") for claim in stage.claims.values()])
    await stage.store.run_deferred()
    assert stage.redis.zrange("dispatch:waiters:m/a", 0, -1) == []
