"""Erasing a task's tree, a request or a tenant, with the test playing the workers."""

import asyncio
import itertools
import json

import pytest

from dispatcher import InvalidInputError, NotFoundError
from dispatcher.store.workers import Outcome
from tests.support.invariants import check_invariants
from tests.support.metering import add_line, start_batch
from tests.support.remains import keys_with
from tests.support.stage import stage_on_both_servers  # noqa: F401

HOUR = 3_600_000


async def stored(stage):
    check_invariants(stage.redis)
    return {task.id for task in await stage.client.tasks(limit=1000)}


async def erase(stage, *task, **scope):
    """Erases, while the test's worker lets go of each task that is stopped."""
    first = await stage.client.erase(*task, **scope, timeout=0)
    while not (await stage.client.erase(*task, **scope, timeout=0)).done:
        for claim, is_live in (await stage.store.workers.held("w")).items():
            if not is_live:
                await stage.finish(claim.task_id, "cancelled", "secret, written late")
    stage.advance(2000)
    await stage.store.maintenance.run_due()
    return first


async def test_a_tree_goes_whole_also_where_a_task_in_it_has_expired(stage):
    for name, parent in [("top", "p"), ("beside", "p"), ("secret-middle", "top"), ("secret-leaf", "secret-middle")]:
        await stage.add(name, parent, keep_ms=1 if name in ("top", "secret-middle") else 9 * HOUR)
        await stage.claim()
    for name in ("secret-leaf", "secret-middle", "top", "beside"):
        await stage.finish(name, text=name)
    await stage.store.maintenance.move_clock(HOUR)
    assert await stored(stage) == {"beside", "secret-leaf"}
    assert (await stage.client.erase("top")).tasks == 1
    assert (await stored(stage), keys_with(stage, "secret-leaf")) == ({"beside"}, set())
    assert (await stage.client.erase("top")).tasks == 0


@pytest.mark.parametrize("expired", [["c"], ["b", "c"], ["a", "b", "c", "d"]])
async def test_a_task_in_the_middle_of_a_deep_tree_takes_all_below_it_across_those_that_have_expired(stage, expired):
    await stage.set(maxDepth=5, maxConcurrent=10)
    chain = ["a", "b", "c", "d", "secret-leaf"]
    for parent, name in itertools.pairwise(["p", *chain]):
        await stage.add(name, parent, keep_ms=1 if name in expired else 9 * HOUR)
        await stage.claim()
    await stage.add("beside", "a", keep_ms=9 * HOUR)
    await stage.claim()
    for name in ["beside", *reversed(chain)]:
        await stage.finish(name, text=name)
    await stage.store.maintenance.move_clock(HOUR)
    assert await stored(stage) == {*chain, "beside"} - {*expired}
    await stage.client.erase("b")
    assert (await stored(stage), keys_with(stage, "secret")) == ({"a", "beside"} - {*expired}, set())


async def test_a_batch_that_runs_again_without_its_parent_is_still_erased_with_that_parent(stage):
    await stage.add("parent")
    await stage.claim()
    await start_batch(stage, "batch", "parent", prompt="secret")
    await stage.finish("batch", "error")
    await stage.finish("parent")
    assert (await stage.client.retry("batch")).parent == "p"
    await erase(stage, "parent")
    assert (await stored(stage), keys_with(stage, "secret")) == (set(), set())


async def test_it_waits_for_a_providers_batch_however_many_others_there_are(stage):
    await stage.set(maxConcurrent=300, maxActivePerParent=300)
    for batch, subagent, count in [("others", "a", 201), ("mine", "b", 1)]:
        await start_batch(stage, batch, batch + "-request", has_deadline=True)
        names = [f"{batch}{item}" for item in range(count)]
        steps = [{"item": item, "stage": 0} for item in range(count)]
        await asyncio.gather(*(stage.add(name, batch, subagent, steps=steps) for name in names))
        while claimed := await stage.claim():
            assert {await add_line(stage, name, endpoint=name) for name in claimed} == {"hand_back"}
            await stage.exchange([Outcome(stage.claims[name]) for name in claimed])
        stage.advance(1000)
    assert not (await stage.client.erase("mine", timeout=0)).done
    await stage.finish("mine", "cancelled")

    async def look():  # as a worker that has no key for the others' model
        stage.advance(1000)
        return await stage.store.call_with("begin_look", {"worker": "w", "skip": {"m/a": True}})

    due = await look() | await look()
    about = {"worker": "w", "name": due["name"], "serial": due["serial"]}
    while await stage.store.call_with("settle_rest", about):
        pass
    await stage.store.maintenance.move_clock(2000)
    assert "mine" in await stored(stage), "the provider still has its files"
    await stage.store.call_with("end_look", about | {"is_over": True})
    await stage.store.maintenance.move_clock(2000)
    assert "mine" not in await stored(stage)
    stage.check_for_leaks = False  # no worker will collect the others


async def test_a_conversation_goes_with_all_its_turns_and_their_retries(stage):
    await stage.add("first", prompt="secret")
    await stage.claim()
    await stage.store.attempts.checkpoint(stage.claims["first"], {"start": 0, "entries": ["secret"]})
    await stage.finish("first")
    await stage.add("second", "q", session="first", keep_ms=1)
    await stage.add("third", "q", session="first")
    await stage.add("other", "q")
    await stage.claim()
    await stage.finish("second")
    await stage.store.maintenance.move_clock(2)
    await stage.claim()
    await stage.finish("third", "error")
    await stage.client.retry("third")
    assert (await stage.client.erase("first")).tasks == 3
    assert (await stored(stage), keys_with(stage, "secret")) == ({"other"}, set())
    with pytest.raises(NotFoundError):
        await stage.add("fourth", "q", session="first")


async def test_a_running_task_is_hidden_at_once_and_keeps_its_slot_until_its_worker_lets_go(stage):
    await stage.set(maxConcurrent=1)
    await stage.add("running", tenant="acme", prompt="secret", key="secret")
    await stage.add("keyed", tenant="acme", key="secret")
    await stage.add("next", "q")
    await stage.claim()
    assert not (await stage.client.erase(tenant="acme", timeout=0.05)).done
    for verb in (stage.client.get, stage.client.retry, stage.client.transcript):
        with pytest.raises(NotFoundError):
            await verb("running")
    with pytest.raises(NotFoundError):
        await stage.add("turn", tenant="acme", session="running")
    assert await stage.claim() == []
    await stage.finish("running", "cancelled", "secret")
    await stage.store.maintenance.move_clock(2000)  # nobody calls `erase` again
    assert (await stored(stage), keys_with(stage, "secret")) == ({"next"}, set())
    assert await stage.claim() == ["next"]


async def test_the_task_of_a_dead_worker_goes_with_no_other_process_alive(stage):
    await stage.add("t", prompt="secret")
    await stage.claim()
    stage.redis.zadd("dispatch:workers", {"w": 1})
    assert (await stage.client.erase("t")).done
    assert (await stored(stage), keys_with(stage, "secret"), stage.slots()) == (set(), set(), set())


async def test_no_task_starts_while_a_long_erasure_has_yet_to_reach_it_and_later_work_is_spared(stage):
    await stage.set(top={"onEnd": "b"}, maxQueueDepth=1000)
    await stage.client.dispatch_many("a", ["secret"] * 300, parent="p", tenant="acme")
    assert not json.loads(stage.fcall("erase", json.dumps({"id": "e", "tenant": "acme"})))["done"]
    await stage.add("later", tenant="acme")
    assert set(await stage.claim()) <= {"later"}
    while not (reply := json.loads(stage.fcall("erase", json.dumps({"id": "e", "tenant": "acme"}))))["done"]:
        pass
    assert (reply["tasks"], await stored(stage), keys_with(stage, "secret")) == (300, {"later"}, set())
    assert json.loads(stage.fcall("erase", json.dumps({"id": "e", "tenant": "acme"}))) == reply
    assert await stored(stage) == {"later"}


async def test_the_reports_of_an_end_go_too_and_an_erased_task_gets_none(stage):
    await stage.set(top={"onEnd": "b"})
    await stage.add("ended", prompt="secret")
    await stage.add("live", prompt="secret")
    await stage.claim()
    await stage.finish("ended")
    (report,) = await stage.claim()
    await stage.finish(report, "error")
    await stage.client.retry(report)
    await erase(stage, parent="p")
    assert (await stored(stage), keys_with(stage, "secret"), await stage.notices()) == (set(), set(), [])


@pytest.mark.parametrize(("task", "parent"), [("ended", None), (None, "p")])
async def test_what_a_report_has_started_goes_too_although_it_outlasts_the_report(stage, task, parent):
    await stage.set(top={"onEnd": "b"})
    await stage.add("ended", keep_ms=1)
    await stage.claim()
    await stage.finish("ended")
    (report,) = await stage.claim()
    await stage.add("summary", report, prompt="secret", keep_ms=9 * HOUR)
    await stage.claim()
    await stage.finish("summary")
    await stage.finish(report)
    for _ in range(2):
        await stage.store.maintenance.move_clock(2 * HOUR)
    assert report not in await stored(stage)
    await erase(stage, task, parent=parent)
    assert (await stored(stage), keys_with(stage, "secret")) == (set(), set())


async def test_a_tenants_upload_goes_with_the_last_erased_task_that_took_it(stage):
    upload = await stage.client.stage({"taken": "secret", "other": "unused"}, tenant="acme")
    for name in ("first", "second"):
        await stage.client.dispatch("a", "", task_id=name, parent=name, tenant="acme", inputs=upload[:1])
    await erase(stage, "first")
    assert keys_with(stage, "secret")
    await erase(stage, parent="second")
    assert (await stored(stage), keys_with(stage, "secret")) == (set(), set())
    await stage.client.dispatch("a", "", tenant="acme", inputs=upload[1:])


async def test_a_dependant_is_cancelled_and_cannot_be_retried_without_its_dependency(stage):
    await stage.add("first")
    await stage.add("second", after=["first"])
    await stage.client.erase("first")
    assert (await stage.client.get("second")).error.code == "dependency_failed"
    with pytest.raises(NotFoundError, match="no longer kept"):
        await stage.client.retry("second")


async def test_a_team_goes_with_what_its_members_said(stage):
    team = await stage.client.create_team("crew", parent="p", tenant="acme", members={"ann": "a", "bob": "a"})
    await stage.client.create_team("others", parent="q", tenant="other", members={"ann": "a"})
    task = await team.assign("secret", member="ann")
    await stage.claim()
    await stage.store.attempts.checkpoint(stage.claims[task.id], {"start": 0, "entries": ["secret"]})
    await team.send("captain", "secret")
    await team.send("ann", "secret")
    await erase(stage, tenant="acme")
    assert (await stored(stage), keys_with(stage, "secret"), keys_with(stage, "crew")) == (set(), set(), set())
    assert [team.name for team in await stage.client.teams()] == ["others"]


async def test_an_input_stays_only_while_someone_else_has_it(stage):
    client = stage.client
    await client.stage({"upload": "secret upload", "both": "uploaded twice"}, tenant="acme")
    kept = await client.stage({"both": "uploaded twice"}, tenant="other")
    await client.dispatch(
        "a", "", parent="p", tenant="acme", inputs={"own": "secret input", "shared": "attached twice"}
    )
    await client.dispatch("a", "", parent="q", tenant="other", inputs={"shared": "attached twice"})
    await client._stage_manifest({"own": "secret of a tool"}, "acme", "p", None)
    assert len(keys_with(stage, "secret")) == 3
    await client.erase(parent="p")
    assert keys_with(stage, "secret") == keys_with(stage, "secret upload") != set()
    await client.erase(tenant="acme")
    assert (keys_with(stage, "secret"), len(keys_with(stage, "twice"))) == (set(), 2)
    await client.dispatch("a", "", parent="q", inputs=kept)


async def test_a_notice_about_several_running_tasks_goes_with_any_of_them(stage):
    await stage.set(superviseEnabled=True, superviseIntervalSeconds=60, superviseNotifyOnNoProgress=True)
    for name in ("one", "two", "three"):
        await stage.add(name, description=f"secret {name}")
    await stage.claim()
    stage.advance(61_000)
    assert await stage.store.call_with("supervise", {"ids": ["one", "two", "three"]})
    await erase(stage, "two")
    assert keys_with(stage, "secret two") == set()


async def test_the_report_of_a_childs_unread_message_goes_with_that_child(stage):
    await stage.add("parent")
    await stage.claim()
    await stage.add("child", "parent")
    await stage.client.send("child", "secret")
    await stage.client.cancel("child")
    assert [notice.kind for notice in await stage.notices()] == ["undelivered"]
    await stage.client.erase("child")
    assert keys_with(stage, "secret") == set()


@pytest.mark.parametrize("scope", [{}, {"parent": "p", "tenant": "acme"}, {"tenant": ""}, {"task": ""}, {"parent": 7}])
async def test_a_bad_scope_erases_nothing(stage, scope):
    await stage.add("t", tenant="acme")
    with pytest.raises(InvalidInputError):
        await stage.client.erase(**scope)
    assert await stored(stage) == {"t"}
