import asyncio
import json

import pytest

from dispatcher import BudgetExceededError, ConflictError, NotFoundError
from dispatcher.store.reservations import Spend
from tests.support.invariants import leftovers
from tests.support.stage import stage_on_both_servers  # noqa: F401

HOUR = 3_600_000
WEEK = 7 * 24 * HOUR


async def kept_after(stage, ms):
    stage.advance(ms)
    await stage.store.maintenance.forget()
    return {task.id for task in await stage.client.tasks()}


async def test_a_result_goes_an_hour_after_it_is_read_or_a_week_after_it_ends(stage):
    for name in ("read", "peeked", "unread"):
        await stage.add(name)
    await stage.drain()
    stage.advance(2 * HOUR)
    await stage.client.output("read")
    stage.redis.fcall_ro("dispatch_output", 1, "dispatch", "peeked")
    assert await kept_after(stage, HOUR // 2) == {"read", "peeked", "unread"}
    await stage.client.output("read")
    assert await kept_after(stage, HOUR // 2) == {"peeked", "unread"}
    with pytest.raises(NotFoundError, match="unknown or expired"):
        await stage.client.output("read")
    assert [notice.task_id for notice in await stage.notices()] == ["peeked", "unread"]
    assert await kept_after(stage, WEEK) == set()
    assert leftovers(stage.redis) == []


async def test_a_shorter_retention_acts_on_what_has_ended_already(stage):
    await stage.add("t")
    await stage.drain()
    await stage.client.set_config({"unreadRetentionMs": 1000})
    assert await kept_after(stage, 1000) == set()


async def test_a_result_stays_while_a_live_parent_or_dependant_needs_it(stage):
    await stage.add("parent")
    await stage.add("dependency")
    await stage.claim()
    await stage.add("child", parent="parent")
    await stage.add("dependant", after=["dependency", "parent"])
    await stage.drain()
    await stage.finish("dependency")
    assert await kept_after(stage, 2 * WEEK) == {"parent", "dependency", "child", "dependant"}
    await stage.finish("parent")
    await stage.drain()
    assert await kept_after(stage, HOUR) == {"parent", "dependant"}


async def test_a_budget_outlasts_retention_while_its_request_has_live_tasks(stage):
    await stage.client.set_budget("p", cost=3)
    await stage.add("t")
    await stage.claim()
    await kept_after(stage, 2 * WEEK)
    assert (await stage.client.usage("p")).limits.cost == 3


async def test_an_id_that_is_used_again_does_not_inherit_the_old_conversation(stage):
    await stage.add("t", keep_ms=HOUR)
    await stage.claim()
    await stage.store.attempts.checkpoint(stage.claims["t"], {"start": 0, "entries": ["private"]})
    await stage.finish("t")
    await stage.add("continued", session="t")
    await stage.client.output("t")
    await stage.drain()
    assert await kept_after(stage, HOUR) == {"continued"}
    again = await stage.add("t", parent="q")
    assert await stage.store.attempts.history(again.session) == []
    assert await stage.store.attempts.history((await stage.client.get("continued")).session) == ["private"]


async def test_an_id_that_is_used_again_does_not_adopt_the_old_children(stage):
    await stage.add("t")
    await stage.claim()
    await stage.add("child", parent="t")
    await stage.drain()
    await stage.finish("t")
    await stage.client.output("t")
    assert await kept_after(stage, HOUR) == {"child"}
    await stage.add("t", parent="q")
    assert (await stage.client.send("child", "go on")).parent == "p"


async def test_an_input_is_stored_once_and_goes_with_the_last_task_that_has_it(stage):
    for name in ("read", "unread"):
        await stage.client.dispatch("a", "", parent="p", task_id=name, inputs={name: b"\xff\x00same"})
    (key,) = stage.redis.keys("dispatch:blob:*")
    await stage.drain()
    await stage.client.output("read")
    await kept_after(stage, WEEK // 2)
    assert await stage.store.read_blob(key.rpartition(":")[2]) == b"\xff\x00same"
    await kept_after(stage, WEEK)
    assert leftovers(stage.redis) == []


async def test_the_log_of_transitions_is_capped(stage):
    with stage.redis.pipeline(transaction=False) as earlier:
        for _ in range(1300):
            earlier.xadd("dispatch:events", {"event": "submitted", "task": "old", "parent": "p"})
        earlier.execute()
    await stage.add("t")
    assert 1000 <= stage.redis.xlen("dispatch:events") <= 1100
    assert (await stage.client._events())[-1].task_id == "t"


async def test_a_requests_notices_last_as_long_as_their_tasks_and_its_budget_400_days(stage):
    await stage.client.set_budget("p", cost=3)
    for name in ("first", "second"):
        await stage.add(name)
        await stage.drain()
        await kept_after(stage, WEEK - HOUR)
    assert ((await stage.client.usage("p")).limits.cost, len(await stage.notices())) == (3, 1)
    await kept_after(stage, HOUR)
    assert ((await stage.client.usage("p")).limits.cost, await stage.notices()) == (3, [])
    await kept_after(stage, 393 * 24 * HOUR)
    assert (await stage.client.usage("p")).limits.cost is None


async def test_a_live_batch_keeps_the_results_of_its_steps(stage):
    await stage.store.call_with(
        "start_batch", {"parent": "p", "task_id": "batch", "prompt": "[]", "total": 2, "pace": "{}"}
    )
    await stage.claim()
    await stage.add("step", parent="batch", steps=[{"item": 0, "stage": 0}])
    await stage.claim()
    await stage.finish("step", text="paid for")
    for _ in range(2):
        assert await kept_after(stage, 2 * WEEK) == {"batch", "step"}
        assert (await stage.client.output("step")).text == "paid for"


async def test_retention_ends_when_live_requests_fall_due_faster_than_it_passes_over_them(stage):
    await stage.set(unreadRetentionMs=1, maxQueueDepth=1000)
    await stage.add("ended")
    await stage.drain()
    await asyncio.gather(*(stage.add(f"t{number}", parent=f"p{number}") for number in range(400)))
    await asyncio.wait_for(stage.store.maintenance.forget(), 60)
    with pytest.raises(NotFoundError):
        await stage.client.get("ended")
    assert (await stage.client.usage("p0")).live_tasks == 1


async def talk(stage, name, parent="p", **options):
    """Runs a task that saves a conversation, and reads its result."""
    await stage.add(name, parent, **options)
    await stage.claim()
    await stage.store.attempts.checkpoint(stage.claims[name], {"start": 0, "entries": [name]})
    await stage.finish(name)
    await stage.client.output(name)


async def test_a_conversation_that_was_read_is_kept_for_a_week_after_its_last_turn(stage):
    await talk(stage, "first")
    await talk(stage, "alone")
    assert await kept_after(stage, WEEK - HOUR) == {"first", "alone"}
    await talk(stage, "second", session="first")
    assert await kept_after(stage, WEEK - HOUR) == {"first", "second"}
    assert await stage.store.attempts.history("first") == ["second"]
    await stage.client.set_config({"sessionRetentionMs": HOUR})
    assert await kept_after(stage, 0) == set()


async def test_keep_ms_replaces_every_setting_and_passes_to_a_retry_and_a_message(stage):
    await talk(stage, "brief", keep_ms=60_000)
    await talk(stage, "long", keep_ms=3 * WEEK)
    await stage.add("failed", keep_ms=2 * WEEK)
    await stage.client.cancel("failed")
    assert await kept_after(stage, 60_000) == {"long", "failed"}
    assert await kept_after(stage, WEEK + HOUR) == {"long", "failed"}
    again, woken = await stage.client.retry("failed"), await stage.client.send("long", "more")
    assert (again.keep_ms, woken.keep_ms) == (2 * WEEK, 3 * WEEK)
    await stage.drain()
    assert await kept_after(stage, 2 * WEEK) == {woken.id}


async def test_a_request_keeps_its_tenant_and_its_spend_while_it_has_a_task(stage):
    await talk(stage, "long", tenant="acme", keep_ms=3 * WEEK)
    assert await kept_after(stage, 2 * WEEK) == {"long"}
    with pytest.raises(ConflictError, match="another tenant"):
        await stage.add("intruder", tenant="other")
    assert (await stage.client.usage("p")).sessions == 1
    assert await kept_after(stage, WEEK) == set()
    assert leftovers(stage.redis) == []


@pytest.mark.parametrize("stays", [{"delay_ms": 5 * WEEK}, {"keep_ms": 5 * WEEK}], ids=["live", "ended"])
async def test_the_fleets_limit_on_a_request_counts_its_spend_for_as_long_as_it_has_a_task(stage, stays):
    await stage.set(maxOutputTokensPerRequest=100)
    await stage.add("stays", **stays)
    await stage.add("pays")
    for name in await stage.claim():
        await stage.store.reservations.report_usage(stage.claims[name], Spend(output_tokens=70 * (name == "pays")))
        await stage.finish(name)
    for _ in range(2):
        assert await kept_after(stage, 2 * WEEK) == {"stays"}
    await stage.add("more")
    await stage.claim()
    with pytest.raises(BudgetExceededError, match="has used 70"):
        await stage.store.reservations.reserve(stage.claims["more"], 1, Spend(output_tokens=31))


async def test_a_batch_a_map_a_team_and_another_client_take_keep_ms(fleet):
    await fleet.worker()
    client, keep = fleet.client, {"keep_ms": 3 * WEEK}
    await client.orchestrate(["x"], [{"name": "s", "subagent": "echo"}], parent="p", **keep)
    await client.map("echo", ["x"], out=fleet.folder / "out.jsonl", **keep)
    team = await client.create_team("crew", parent="p", members={"ann": "echo"})
    await client.wait(await team.assign("x", "ann", **keep))
    fields = {"subagent": "echo", "prompt": "x", "task_id": "outside", **keep}
    fleet.redis.fcall("dispatch_submit", 1, "dispatch", json.dumps(fields))
    await client.wait("outside")
    await fleet.store.maintenance.move_clock(2 * WEEK)
    assert (await client.count()).total == 6  # the batch and the map have a step each
    await fleet.store.maintenance.move_clock(WEEK)
    assert (await client.count()).total == 0
