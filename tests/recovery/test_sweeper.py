"""Each of the sweeps, and the process that repeats them. The test plays the workers."""

import socket

import pytest

from dispatcher.store.reservations import Spend
from tests.support.fleet import eventually
from tests.support.invariants import check_invariants
from tests.support.stage import FOR_EVER_MS, Stage
from workers.attempt.host import LiveSettings
from workers.process.sweeper import Sweeps

QUICK = {"waiterSweepIntervalMs": 20, "globalSweepIntervalMs": 20, "budgetSampleIntervalMs": 20}


@pytest.fixture
async def stage(server, tmp_path):
    async with Stage(server, tmp_path) as stage:
        await stage.set(maxConcurrent=1)
        yield stage


async def sweeps(stage):
    return Sweeps(stage.store, LiveSettings(stage.store, await stage.store.load_config()), stage.folder)


async def test_it_recovers_all_of_a_dead_workers_tasks_when_no_worker_is_left_to(stage):
    await stage.set(maxConcurrent=300, maxActivePerParent=300, leaseMs=100_000)
    for number in range(300):
        await stage.add(f"t{number}", waiter_ttl_ms=300_000)
    while await stage.claim():
        pass
    sweeper = await sweeps(stage)
    for _ in range(4):
        stage.advance(20_000)
        await sweeper.recover_leases()
    assert len(await stage.store.maintenance.claimed_ids()) == 300

    stage.advance(20_000)
    await sweeper.recover_leases()
    assert {task.state for task in await stage.client.tasks(limit=300)} == {"pending"}


async def test_after_a_silence_it_waits_a_moment_for_workers_and_no_longer_for_a_newcomer(stage):
    await stage.set(leaseMs=100_000)
    await stage.add("task")
    await stage.claim()
    stage.advance(200_000)
    for _ in range(2):
        await stage.store.workers.heartbeat("newcomer")
    assert await stage.states("task") == ["running"]
    stage.advance(3000)
    await (await sweeps(stage)).recover_leases()
    assert await stage.states("task") == ["pending"]


async def test_once_a_worker_is_back_from_an_outage_the_others_get_a_whole_lease(stage):
    await stage.set(leaseMs=100_000)
    for worker in ("quick", "slow", "dead"):
        await stage.add(worker)
        await stage.claim(worker=worker)
    sweeper = await sweeps(stage)

    stage.advance(200_000)
    await sweeper.recover_leases()
    for back in (["quick"], ["quick"], ["quick", "slow"]):
        for worker in back:
            await stage.store.workers.heartbeat(worker)
        assert await stage.states("quick", "slow", "dead") == ["running"] * 3
        stage.advance(35_000)
    await sweeper.recover_leases()
    assert await stage.states("quick", "slow", "dead") == ["running", "running", "pending"]


DAMAGE = {
    "holds a slot that it has no right to": lambda redis: redis.sadd("dispatch:slots:m/a", "ghost"),
    "is counted 3 times": lambda redis: redis.hset("dispatch:parents:m/a", "p", 3),
    "has a slot but no job": lambda redis: redis.delete("dispatch:jobs:a"),
    "belongs to a worker that is gone": lambda redis: redis.zrem("dispatch:workers", "w"),
}


@pytest.mark.parametrize("finding", DAMAGE)
async def test_it_mends_orphans_and_drifted_counters(stage, finding):
    await stage.set(maxConcurrent=2, maxActivePerParent=2)
    for task_id in ("first", "second", "third"):
        await stage.add(task_id)
    if "job" not in finding:
        await stage.claim(1)
    assert await stage.store.maintenance.audit(repair=False) == []
    DAMAGE[finding](stage.redis)
    assert finding in (await stage.store.maintenance.audit(repair=False))[0]

    await (await sweeps(stage)).audit_slots()
    assert await stage.store.maintenance.audit(repair=False) == []
    check_invariants(stage.redis)
    assert stage.slots() == {"first", "second"}
    assert set(await stage.drain()) >= {"second", "third"}


async def test_it_times_out_a_task_whose_worker_cannot_and_a_heartbeat_is_no_progress(stage):
    await stage.set(leaseMs=400_000)
    for task_id in ("stuck", "steady"):
        await stage.add(task_id)
    await stage.claim()
    sweeper = await sweeps(stage)
    for _ in range(5):  # the stale timeout, and a lease in which the worker could have seen to it
        assert await stage.states("stuck") == ["running"]
        stage.advance(300_000)
        await stage.store.workers.heartbeat("w", progress=[(stage.claims["steady"], None)])
        await sweeper.audit_slots()
    assert (await stage.states("stuck", "steady"), stage.slots()) == (["timeout", "running"], {"steady"})


@pytest.mark.parametrize("has_started_before", [False, True])
async def test_a_tasks_own_time_out_does_not_run_while_its_claim_is_on_its_way(stage, has_started_before):
    await stage.set(leaseMs=100_000)
    await stage.add("task", timeout_ms=2000)
    await stage.claim()
    if has_started_before:
        await stage.store.workers.retire("w")
        stage.advance(3_600_000)
        await stage.claim()
    sweeper = await sweeps(stage)

    async def after_three_silent_beats():
        for _ in range(3):
            stage.advance(40_000)
            await stage.store.workers.heartbeat("w")
        await sweeper.audit_slots()
        return await stage.states("task")

    assert await after_three_silent_beats() == ["running"]
    await stage.store.workers.heartbeat("w", progress=[(stage.claims["task"], None)])
    assert await after_three_silent_beats() == ["timeout"]


async def test_the_process_expires_waiters_samples_budgets_supervises_and_forgets(stage):
    await stage.set(maxConcurrent=2, superviseIntervalSeconds=10, superviseNotifyOnNoProgress=True, **QUICK)
    await stage.client.set_budget("spender", cost=1)
    await stage.add("over budget", "spender")
    await stage.add("long", "boss")
    await stage.claim()
    await stage.store.reservations.report_usage(stage.claims["over budget"], Spend(cost=2 * 10**9))
    await stage.add("waiter", waiter_ttl_ms=5000)
    stage.advance(11_000)

    await stage.sweeper()
    assert (await anext(stage.client.notifications("p"))).state == "timeout"
    assert (await anext(stage.client.notifications("boss"))).kind == "supervision"
    assert (await stage.client.wait("over budget", 60)).error.code == "budget_exceeded"
    assert (await stage.client.status()).sweepers == [socket.gethostname()]

    await stage.client.output("waiter")
    stage.advance(7 * 86_400_000)
    await eventually(lambda: not stage.redis.exists("dispatch:task:waiter"))


async def test_sweeps_that_keep_failing_stop_no_other_and_recover_by_themselves(stage):
    await stage.set(maxConcurrent=1, watchdogIntervalMs=20, **QUICK)
    await stage.add("holder")
    await stage.claim()
    broken = ["dispatch:read", "dispatch:deferred"]
    stage.redis.mset(dict.fromkeys(broken, "not what it should be"))
    sweeper = await stage.sweeper()
    await eventually(lambda: [line.get("sweep") for line in sweeper.logs].count("forget") >= 2)

    await stage.add("waiter", waiter_ttl_ms=1)
    assert (await anext(stage.client.notifications("p"))).task_id == "waiter"
    stage.redis.delete(*broken)
    await stage.client.set_config({"unreadRetentionMs": 1})
    await eventually(lambda: not stage.redis.exists("dispatch:task:waiter"))
    assert await sweeper.stop() == 0


async def test_sweepers_may_start_before_the_fleet_and_together_and_follow_a_shorter_interval(server, tmp_path):
    async with Stage(server, tmp_path) as stage:
        sweepers = [await stage.spawn("sweeper") for _ in range(2)]
        for sweeper in sweepers:
            await sweeper.logged("waiting for a worker")
        await stage.set(maxQueueDepth=100, waiterSweepIntervalMs=FOR_EVER_MS)
        for sweeper in sweepers:
            await sweeper.logged("sweeper ready")
        for number in range(100):
            await stage.add(f"t{number}", waiter_ttl_ms=300_000)
        stage.advance(300_000)

        await stage.client.set_config({"waiterSweepIntervalMs": 1})
        await eventually(lambda: not stage.redis.exists("dispatch:due"))
        assert sorted(notice.task_id for notice in await stage.notices()) == sorted(f"t{n}" for n in range(100))
