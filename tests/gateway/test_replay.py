"""A task that starts again gets the answers that it has paid for, and never one that is not its own."""

import asyncio
import json
import secrets
import sys

import httpx2
import pytest
from arq import Retry

from dispatcher import metered_http_client
from tests.support.agents import ended
from tests.support.fleet import Fleet, eventually
from tests.support.gates import gate, tell
from tests.support.gateway import (
    CHAT,
    EMBEDDINGS,
    GPT,
    LEND,
    MESSAGES,
    PATHS,
    RESPONSES,
    Program,
    assert_charged_as_billed,
    body_for,
    gateway_role,
    program,
)
from tests.support.provider import Reply, ToolCall
from tests.support.servers import RedisServer

METERED = metered_http_client()


async def ask(ctx, prompt="an idea", *, by_key=False):
    """Calls the model through the metered client, or else with the attempt's key alone."""
    if by_key:
        async with httpx2.AsyncClient(headers={"x-api-key": ctx.gateway.key}, verify=False, trust_env=False) as http:
            reply = await http.post(ctx.gateway.url + CHAT, json=body_for(CHAT, prompt))
    else:
        reply = await METERED.post("https://api.openai.com" + CHAT, json=body_for(CHAT, prompt))
    return text_of(reply)


async def stop_once(ctx):
    """Waits to be cancelled, unless this task is the manual retry."""
    if ctx.origin_id == ctx.task_id:
        tell(f"stopped {ctx.task_id}")
        await gate("never")


async def checkpoints(ctx, by_key: bool):
    ideas = [await ask(ctx, by_key=by_key)]
    ideas += await ctx.checkpoint() or []
    while len(ideas) < 5:
        ideas.append(await ask(ctx, by_key=by_key))
        if len(ideas) == 4:
            await stop_once(ctx)
        await ctx.checkpoint(ideas[1:])
    return ideas


async def steps(ctx, by_key: bool):
    async def think(number):
        idea = await ask(ctx, by_key=by_key)
        if number == 2:
            await stop_once(ctx)
        return idea

    return [*[await ctx.step("think", think, number) for number in range(4)], await ask(ctx, by_key=by_key)]


async def steps_side_by_side(ctx):
    answered = asyncio.Event()

    async def slow():
        idea = await ask(ctx)
        answered.set()
        await asyncio.wait([quick_step])
        await stop_once(ctx)
        return idea

    async def quick():
        await answered.wait()
        return await ask(ctx)

    quick_step = asyncio.ensure_future(ctx.step("quick", quick))
    return [await ctx.step("slow", slow), await quick_step]


async def sleeps(ctx):
    ideas = []
    for _ in range(3):
        ideas.append(await ask(ctx))
        await ctx.sleep(0.01)
    return ideas


async def parent(ctx):
    return await ctx.run("child", "")


async def child(ctx):
    idea = await ask(ctx)
    tell("child asked")
    await gate("child")
    return idea


async def brainstorm(ctx):
    """Asks for an idea."""
    tell("tool asked", await ask(ctx))
    await gate("tool")


async def dislikes(ctx, how: str):
    if (answer := await ask(ctx, how)) == f"{how} 1":
        if how == "stale":
            await gate("never")
        raise Retry if how == "policy" else ValueError
    return answer


HANDLERS = [
    {"name": name, "handler": f"{__name__}:{name}"}
    for name in ("checkpoints", "steps", "steps_side_by_side", "sleeps", "dislikes", "parent", "child")
]

COMMAND = """
import json, os, sys, urllib.request
for line in ("one", "two", "three"):
    body = {"model": "gpt-5.4", "messages": [{"role": "user", "content": line}]}
    key = {"x-api-key": os.environ["DISPATCH_GATEWAY_KEY"]}
    request = urllib.request.Request(sys.argv[1] + "/v1/chat/completions", json.dumps(body).encode(), key)
    reply = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
    print(reply["choices"][0]["message"]["content"])
    used = {"input_tokens": reply["usage"]["prompt_tokens"], "output_tokens": reply["usage"]["completion_tokens"]}
    with open(os.environ["DISPATCH_USAGE_FILE"], "a") as file:
        print(json.dumps(used), file=file)
"""


def text_of(reply):
    return reply.json()["choices"][0]["message"]["content"]


def numbered(provider, **options):
    """Answers "PROMPT N" to the Nth call with that prompt, so that every answer is a different one."""
    return lambda call: Reply(f"{call.last} {sum(each.last == call.last for each in provider.calls)}", **options)


@pytest.fixture
async def worker(fleet, provider):
    provider.script = numbered(provider)
    command = {"name": "command", "model": GPT, "command": [sys.executable, "-c", COMMAND, "{gateway}"]}
    gateway_role(fleet, provider, [LEND, command, *HANDLERS])
    return await fleet.worker("--grace", 0)


async def cancel_and_retry(fleet, task):
    await fleet.client.cancel(task)
    await ended(fleet, [task])
    return await fleet.client.retry(task)


async def restarted(old):
    task = await cancel_and_retry(old.fleet, old.task)
    return Program(old.fleet, task, *json.loads(await old.fleet.told(task.id)))


async def say(client, *prompts, **fields):
    return [text_of(await client.call(CHAT, prompt, **fields)) for prompt in prompts]


def kept_keys(fleet):
    return fleet.redis.keys("dispatch:journal:*")


async def test_every_protocols_answer_is_given_again_byte_for_byte_and_for_nothing(fleet, provider, worker):
    provider.script = lambda call: Reply(f"é {call.number}", [ToolCall("look", {"at": call.number})], chunks=3)
    requests = [(path, {"stream": stream}) for path in PATHS for stream in (False, True)] + [(EMBEDDINGS, {})]

    async def answers(client):
        replies = [await client.call(path, **fields) for path, fields in requests]
        return [(reply.status_code, reply.headers["content-type"], reply.content) for reply in replies]

    first = await program(fleet)
    live = await answers(first)
    again = await restarted(first)
    await fleet.client.set_budget("req", cost=1e-6)
    await fleet.client.pause(GPT)
    assert await answers(again) == live
    assert len(provider.calls) == len(requests)
    await assert_charged_as_billed(fleet, provider)

    await fleet.client.set_budget("req", cost=1)
    assert (await again.finish()).state == "completed"
    entries = await fleet.client.transcript(again.task)
    shown = [(entry.text, entry.replayed, entry.usage.cost) for entry in entries if entry.kind == "model_call"]
    assert shown == [(f"é {number}", True, 0) for number in range(6)] + [("", True, 0)]
    assert "replayed" in (await fleet.cli("log", again.task.id)).stdout
    assert kept_keys(fleet) == []


async def test_a_changed_request_and_another_task_get_no_old_answer(fleet, provider, worker):
    first = await program(fleet)
    assert await say(first, "a", "b", "c", "a") == ["a 1", "b 1", "c 1", "a 2"]
    for other in (await program(fleet), await program(fleet, parent="theirs", tenant="acme")):
        await say(other, "unrelated")
        assert await say(await restarted(other), "c") != ["c 1"]

    again = await restarted(first)
    assert await say(again, "a", "B", "c", "a") == ["a 1", "B 1", "c 4", "a 3"]  # live from the first that differs
    again = await restarted(again)
    assert await say(again, "a", "B", "c", "a", "a") == ["a 1", "B 1", "c 4", "a 3", "a 4"]

    again, before = await restarted(again), len(provider.calls)
    await say(again, "a", temperature=0)
    await again.http.post(CHAT + "?x=1", json=body_for(CHAT, "a"))
    await again.http.post(CHAT, json=body_for(CHAT, "a"), headers={"openai-beta": "x"})
    await again.http.post(CHAT, content=json.dumps(body_for(CHAT, "a"), indent=1))
    assert len(provider.calls) == before + 4
    assert await say(again, "a") == ["a 1"]


async def test_a_stored_conversation_that_has_changed_gets_no_old_answer(fleet, provider):
    provider.script = numbered(provider)
    gateway_role(fleet, provider, models={GPT: {"allow": ["conversation"]}})
    await fleet.worker()
    first = await program(fleet)
    await first.call(RESPONSES, "go on", conversation="conv_1")
    again = await restarted(first)
    await again.call(RESPONSES, "forget all that", conversation="conv_1")
    assert "go on 2" in (await again.call(RESPONSES, "go on", conversation="conv_1")).text


async def test_parallel_calls_replay_in_any_order_even_after_a_live_one(fleet, provider, worker):
    provider.script = numbered(provider, hold=True)
    first, prompts = await program(fleet), ["a", "b", "same", "same"]
    never_answered = asyncio.create_task(first.call(CHAT, "open"))
    await provider.arrived(1)
    calls = [asyncio.create_task(first.call(CHAT, prompt)) for prompt in prompts]
    for call in (await provider.arrived(5))[1:]:
        call.release()
    live = sorted(map(text_of, await asyncio.gather(*calls)))
    again = await restarted(first)
    await never_answered
    provider.release()

    assert await say(again, "open") == ["open 2"]
    assert sorted(await say(again, *reversed(prompts))) == live == ["a 1", "b 1", "same 1", "same 2"]
    assert len(provider.calls) == 6


async def test_only_a_whole_answer_is_kept_and_a_repeat_after_a_failure_takes_its_id(fleet, provider, worker):
    failures = [Reply(status=400), Reply("half", chunks=2, after_chunks=1, end_early=True)]
    provider.script = lambda call: failures.pop(0) if failures else f"whole {call.number}"
    first = await program(fleet)
    assert (await first.call(stream=True)).status_code == 400
    with pytest.raises(httpx2.RemoteProtocolError):
        await first.call(MESSAGES, stream=True)
    assert "whole 2" in (await first.call(stream=True)).text
    assert "whole 3" in (await first.call(MESSAGES, stream=True)).text

    again = await restarted(first)
    assert "whole 2" in (await again.call(stream=True)).text
    assert "whole 3" in (await again.call(MESSAGES, stream=True)).text


@pytest.mark.parametrize(("path", "end"), [(CHAT, '"stop"'), (MESSAGES, "end_turn"), (RESPONSES, "response.completed")])
async def test_a_client_gets_the_end_of_an_answer_only_once_redis_has_it(fleet, provider, worker, path, end):
    provider.script = lambda call: Reply("one two", chunks=2, after_chunks=1, hold=True)
    client, received = await program(fleet), []

    async def read():
        async with client.stream(path) as reply:
            async for text in reply.aiter_text():
                received.append(text)

    reading, plain = asyncio.create_task(read()), asyncio.create_task(client.call(path))
    await provider.flying(2)
    await eventually(lambda: "one" in "".join(received))
    fleet.redis.client_pause(10_000, all=False)
    provider.release()
    await provider.flying(0)
    assert not (await asyncio.wait([reading, plain], timeout=0.2))[0]
    assert end not in "".join(received)
    fleet.redis.client_unpause()
    await asyncio.gather(reading, plain)
    assert end in "".join(received)


async def test_a_resumed_handler_and_a_later_step_get_no_answer_that_was_used_up(fleet, provider, worker):
    """Each handler makes the same request again and again, and every answer must be used exactly once."""
    d = fleet.client
    kinds = [(name, {"by_key": by_key}) for name in ("checkpoints", "steps") for by_key in (False, True)]
    for name, arguments in [*kinds, ("steps_side_by_side", {}), ("sleeps", {})]:
        before = len(provider.calls)
        task = await d.dispatch(name, arguments, parent="req")
        if name != "sleeps":
            await fleet.told(f"stopped {task.id}")
            task = await cancel_and_retry(fleet, task)
        ideas = json.loads(await d.result(await d.wait(task)))
        assert ideas == [call.reply.text for call in provider.calls[before:]], (name, arguments)


async def test_a_child_that_its_parents_retry_redoes_is_replayed(fleet, provider, worker):
    task = await fleet.client.dispatch("parent", "", parent="req", tenant="acme")
    await fleet.told("child asked")
    (first,) = await fleet.client.tasks(subagent="child")
    await fleet.client.cancel(task)
    await ended(fleet, [task, first])
    fleet.open("child")
    assert await fleet.client.result(await fleet.client.wait(await fleet.client.retry(task))) == "an idea 1"
    assert len(provider.calls) == 1


async def test_a_retry_after_its_last_worker_was_lost_is_replayed(fleet, provider):
    provider.script = numbered(provider)
    gateway_role(fleet, provider, maxAttempts=1)
    worker, first = await fleet.worker(), await program(fleet)
    await say(first, "a")
    await worker.kill()
    fleet.advance(60_000)  # past its lease
    await fleet.worker()
    assert (await fleet.client.wait(first.task)).error.code == "worker_lost"
    assert await say(await restarted(first), "a") == ["a 1"]


async def test_the_calls_of_a_built_in_agents_tool_are_not_kept(fleet, provider):
    """The agent goes on from its conversation, so a later tool call's equal request would get this one's answer."""
    provider.script = lambda call: Reply(tool_calls=[ToolCall("brainstorm", {})]) if call.tools else "an idea"
    gateway_role(fleet, provider, [{"name": "agent", "model": GPT, "pythonTools": [f"{__name__}:brainstorm"]}])
    await fleet.worker()
    await fleet.client.dispatch("agent", "go", parent="req")
    assert await fleet.told("tool asked") == "an idea"
    assert kept_keys(fleet) == []


async def test_a_task_that_failed_on_its_answer_asks_afresh(fleet, worker):
    d = fleet.client
    assert await d.run("dislikes", "policy", parent="req") == "policy 2"
    for how, code in (("error", "exception"), ("stale", "stale")):
        (task,) = await ended(fleet, [await d.dispatch("dislikes", how, parent="req", timeout_ms=1000)])
        assert task.error.code == code
        assert kept_keys(fleet) == []
        assert await d.result(await d.wait(await d.retry(task))) == f"{how} 2"


async def test_a_command_is_replayed_after_a_deploy_and_its_usage_file_charges_nothing_twice(fleet, provider, worker):
    provider.script = lambda call: Reply(call.last, hold=call.number == 2, output_tokens=10 + call.number)
    task = await fleet.client.dispatch("command", "", parent="req")
    await provider.arrived(3)
    await worker.stop()
    await fleet.worker()
    assert (await fleet.client.result(await fleet.client.wait(task))).split() == ["one", "two", "three"]
    assert [call.last for call in provider.calls] == ["one", "two", "three", "three"]
    await assert_charged_as_billed(fleet, provider, calls=[call for call in provider.calls if not call.closed_early])


async def test_an_answer_that_redis_has_no_room_for_is_passed_on_and_not_kept(fleet, provider, worker):
    first = await program(fleet)
    await say(first, "kept")
    (key,) = kept_keys(fleet)
    fleet.redis.config_set("maxmemory", 1)
    assert await say(first, "no memory") == ["no memory 1"]
    fleet.redis.config_set("maxmemory", 0)
    fleet.redis.hset(key, "bytes", 32 * 2**20 - 50)
    assert await say(first, "journal full") == ["journal full 1"]
    fleet.redis.hset(key, "bytes", 0)
    noise = secrets.token_urlsafe(5 * 2**20)
    provider.script = lambda call: Reply(noise, output_tokens=1)
    assert await say(first, "too large") == [noise]
    assert fleet.redis.hlen(key) == 2
    await worker.logged("an answer was not kept")

    provider.script = numbered(provider)
    assert await say(await restarted(first), "kept", "no memory") == ["kept 1", "no memory 2"]


async def test_answers_are_replayed_on_the_stand_in_for_redis_too(tmp_path, provider):
    provider.script = numbered(provider)
    with RedisServer(fake=True) as server:
        async with Fleet(server, tmp_path) as fleet:
            fleet.check_for_leaks = False
            gateway_role(fleet, provider, HANDLERS)
            await fleet.worker()
            assert json.loads(await fleet.client.run("sleeps", "", parent="req")) == [f"an idea {n}" for n in (1, 2, 3)]


async def test_a_first_attempt_sends_redis_one_more_call_for_an_answer_and_reads_none(fleet, worker):
    client = await program(fleet)
    fleet.redis.config_set("slowlog-log-slower-than", 0)
    fleet.redis.config_set("slowlog-max-len", 10_000)
    await say(client, "a", "b")
    commands = [entry["command"] for entry in fleet.redis.slowlog_get(10_000)]
    assert [sum(name in str(each) for each in commands) for name in ("keep_answer", "read_answer")] == [2, 0]
