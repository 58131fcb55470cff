"""Many tasks in one call: in order, safe to repeat, and under the same rules as one task."""

import asyncio
import json
import re

import pytest
import redis

from dispatcher import BudgetExceededError, ConflictError, InvalidInputError, QueueFullError
from tests.support.fleet import eventually
from tests.support.web import refused, serving

DEEP = {"maxConcurrent": 3, "maxQueueDepth": 10_000}


async def test_they_start_in_order_and_a_repeat_adds_only_what_is_missing(stage):
    await stage.set(**DEEP)
    prompts = [f"é{number}" for number in range(700)]
    first = await stage.client.dispatch_many("a", iter(prompts[:600]), parent="p", task_id="t")
    tasks = await stage.client.dispatch_many("a", prompts, parent="p", task_id="t")
    assert [task.sequence for task in tasks[:600]] == [task.sequence for task in first]
    assert [(task.id, task.prompt) for task in tasks] == [(f"t-{number}", prompts[number]) for number in range(700)]
    assert tasks == await stage.client._existing([task.id for task in tasks])
    assert await stage.drain() == [task.id for task in tasks]

    with pytest.raises(ConflictError, match="5 of 6 were accepted") as refusal:
        await stage.client.dispatch_many("a", [*prompts[:5], "other"], parent="p", task_id="t")
    assert len(refusal.value.accepted) == 5


async def test_a_full_queue_holds_the_call_back_or_says_how_far_it_got(stage):
    await stage.set(maxConcurrent=1, maxQueueDepth=9)
    prompts = [{"n": number} for number in range(40)]
    with pytest.raises(QueueFullError, match="10 of 40 were accepted, and the same call with task_id='t'") as refusal:
        await stage.client.dispatch_many("a", prompts, parent="p", task_id="t", wait_for_room=False)
    assert (len(refusal.value.accepted), refusal.value.limit) == (10, 9)

    held = asyncio.create_task(stage.client.dispatch_many("a", prompts, parent="p", task_id="t"))
    order = []
    while len(order) < 40:
        order += await eventually(lambda: stage.claim(1))
        assert (await stage.client.status()).pools[0].waiting <= 9
        await stage.finish(order[-1])
    assert order == [task.id for task in await held] == [f"t-{number}" for number in range(40)]


async def test_a_limit_on_sessions_holds_exactly(stage):
    await stage.set(**DEEP, maxTotalSessionsPerRequest=37)
    with pytest.raises(BudgetExceededError) as refusal:
        await stage.client.dispatch_many("a", map(str, range(100)), parent="p")
    assert len(refusal.value.accepted) == (await stage.client.usage("p")).sessions == 37


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("text", {}, "prompts must be a list"),
        (["fine", 7], {}, "prompt 1: it must be text"),
        (["fine", "half \ud83d"], {}, "prompt 1: .*surrogates"),
        (["fine", "é" * 600_000], {}, "prompt 1: it is over the limit"),
        (["fine"], {"priority": 10**6}, "priority"),
        (["fine"] * 1001, {"task_id": "x" * 196}, "task_id"),
        (iter(str, 0), {}, "at most 100,000"),
    ],
)
async def test_bad_input_is_refused_before_anything_is_stored(stage, prompts, options, message):
    await stage.set(**DEEP)
    with pytest.raises(InvalidInputError, match=message):
        await stage.client.dispatch_many("a", prompts, parent="p", **options)
    assert await stage.client.tasks() == []


async def test_over_http_with_inputs(fleet):
    fleet.role(maxConcurrent=2, syncReservedSlots=0, maxQueueDepth=2)
    await fleet.publish()
    body = {
        "subagent": "echo",
        "parent": "p",
        "task_id": "t",
        "inputs": {"a.txt": "x"},
        "prompts": [*"abcde", {"f": 1}],
    }
    async with serving(fleet) as http:
        response = await http.post("/api/tasks/many", json=body)
        assert (refused(response), response.json()["error"]["accepted"]) == ((429, "queue_full"), 4)
        await fleet.worker()
        await fleet.client.wait("t-3")
        response = await http.post("/api/tasks/many", json=body)
    assert (response.status_code, [task["id"] for task in response.json()]) == (201, [f"t-{n}" for n in range(6)])
    assert await fleet.client.result(await fleet.client.wait("t-5")) == '{"f": 1}'
    assert await fleet.client.dispatch_many("echo", [], parent="p") == []


def contents(server):
    """Every key but the log of transitions, which has no entry for each copy."""
    read = {"hash": server.hgetall, "set": server.smembers, "string": server.get}
    read |= {
        "zset": lambda key: server.zrange(key, 0, -1, withscores=True),
        "list": lambda key: server.lrange(key, 0, -1),
    }
    found = {key: read[server.type(key)](key) for key in server.scan_iter() if key != "dispatch:events"}
    return {key: json.loads(value) if key.startswith("dispatch:task:") else value for key, value in found.items()}


def without_times(value):
    """Times, and the slot time that follows from them, differ between two runs."""
    if isinstance(value, dict):
        return {key: without_times(each) for key, each in value.items() if key not in ("used", "clock", "position")}
    if isinstance(value, list | tuple):
        return sorted(map(without_times, value))
    times = r"^\d{13}(\.0)?$|^(\d{6})\d{20}|^m\t\d{13}"  # the last is a time mark of the index
    return re.sub(times, r"\2 a time", str(value)) if not isinstance(value, set) else value


@pytest.mark.parametrize(
    "options",
    [{}, {"priority": -7, "waiter_ttl_ms": 10**6, "schema": {}, "description": "d", "cwd": "sub"}],
)
@pytest.mark.parametrize("cap", [2, 100])
async def test_it_stores_exactly_what_single_submissions_store(stage, options, cap):
    prompts = [f"{number}" + "é" * 200 * (number % 3 == 0) for number in range(30)]
    await stage.set(**DEEP, maxActivePerParent=cap)
    await stage.add("earlier", parent="other")
    if options:
        await stage.add("first", tenant="acme")  # its request's later tasks have that tenant too
    with redis.Redis(unix_socket_path=stage.server.socket) as raw:
        before = {key: raw.dump(key) for key in raw.scan_iter()}
        for number, prompt in enumerate(prompts):
            await stage.client.dispatch("a", prompt, parent="p", task_id=f"t-{number}", **options)
        one_by_one = contents(stage.redis)
        raw.flushdb()
        for key, value in before.items():
            raw.restore(key, 0, value)

    stage.redis.config_resetstat()
    tasks = await stage.client.dispatch_many("a", prompts, parent="p", task_id="t", **options)
    assert stage.redis.info("commandstats")["cmdstat_zadd"]["calls"] < 2 * len(prompts)  # most were copies
    assert without_times(contents(stage.redis)) == without_times(one_by_one)
    assert tasks == await stage.client._existing([task.id for task in tasks])
