"""Calls through the gateway keep to the budget, the model's slots and its pauses, and wait without timing out."""

import asyncio
import base64

import anthropic
import httpx2
import openai
import pytest

from tests.support.agents import ended, outcome
from tests.support.gateway import (
    CHAT,
    CLAUDE,
    EMBEDDINGS,
    GPT,
    LEND,
    MESSAGES,
    PATHS,
    RESPONSES,
    assert_charged_as_billed,
    body_for,
    gateway_role,
    program,
)
from tests.support.provider import Reply

ONE_SLOT = {"maxConcurrent": 1, "syncReservedSlots": 0}
SHARING = {"allow": ["previous_response_id", "file_id"]}  # requests may name objects that their task did not make


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


UNBOUNDED = [
    (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
    (MESSAGES, {"mcp_servers": [{"type": "url", "name": "wiki"}]}, "mcp_servers"),
    (MESSAGES, {"speed": "fast"}, "speed"),
    (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact"),
    (MESSAGES, {"system": [{"type": "text", "text": "a", "cache_control": {"ttl": "1d"}}]}, "1d"),
    (CHAT, {"service_tier": "priority"}, "priority"),
    (CHAT, {"n_predict": 100_000}, "n_predict"),
    (CHAT, {"web_search_options": {}}, "web_search_options"),
    (CHAT, {"messages": user({"type": "input_audio"})}, "input_audio"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search"),
    (RESPONSES, {"input": [{"type": "additional_tools", "tools": [{"type": "file_search"}]}]}, "file_search"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"model": "windowless", "previous_response_id": "resp_1"}, "contextWindow"),
    (RESPONSES, {"model": "windowless", "input": user({"type": "input_file", "file_id": "f"})}, "contextWindow"),
]


async def test_what_cannot_be_bounded_is_refused_under_a_limit_and_passes_without_one(fleet, provider):
    gateway_role(fleet, provider, models={"local/windowless": {"baseUrl": provider.url, **SHARING}})
    await fleet.worker()
    await fleet.client.set_budget("limited", cost=5)
    limited, free = await program(fleet, parent="limited"), await program(fleet)

    for path, fields, cause in UNBOUNDED:
        refused = await limited.call(path, **fields)
        assert (refused.status_code, provider.calls) == (400, []), fields
        assert cause in refused.json()["error"]["message"]
    unpriced = await limited.call(model="unheard-of")
    assert "price" in unpriced.json()["error"]["message"]
    for path, fields, _ in UNBOUNDED:
        await free.call(path, **fields)

    assert len(provider.calls) == len(UNBOUNDED)
    assert (await limited.finish()).state == "completed"


async def test_input_that_a_request_does_not_show_and_several_answers_are_reserved(fleet, provider):
    provider.script = lambda call: Reply("ok", hold=True)
    gateway_role(
        fleet, provider, models={GPT: {"contextWindow": 300_000, **SHARING}, CLAUDE: SHARING}, maxCostPerRequest=5
    )
    await fleet.worker()
    agent = await program(fleet)

    async def reserved(path, **fields):
        call = asyncio.ensure_future(agent.call(path, **fields))
        (arrived,) = await provider.flying(1)
        held = (await fleet.client.usage("req")).reserved
        arrived.release()
        assert (await call).status_code == 200
        return held

    assert (await reserved(CHAT, n=3, max_tokens=100)).output_tokens == 300
    assert (await reserved(RESPONSES, previous_response_id="resp_1")).input_tokens == 300_000
    linked = {"type": "image", "source": {"type": "file", "file_id": "f"}}
    assert (await reserved(MESSAGES, messages=user(linked))).input_tokens > 50_000
    data = base64.b64encode(b"GIF89a\x10\x00\x10\x00" + bytes(300_000)).decode()
    small = {"type": "image_url", "image_url": {"url": f"data:image/gif;base64,{data}"}}
    assert 4000 < (await reserved(CHAT, messages=user(small))).input_tokens < 5000


async def test_the_providers_count_admits_a_call_whose_bytes_do_not_fit(fleet, provider):
    gateway_role(fleet, provider, models={CLAUDE: {"countsInput": True}}, maxCostPerRequest=0.02)
    await fleet.worker()
    agent = await program(fleet)

    assert (await agent.call(MESSAGES, "word " * 8000, metadata={"user_id": "u"})).status_code == 200
    assert [request.body.keys() for request in provider.counted] == [{"model", "messages"}]


async def test_a_spent_budget_is_a_402_and_ends_the_task_whatever_the_program_does(fleet, provider):
    provider.script = lambda call: Reply("word " * 1000)
    gateway_role(fleet, provider, maxCostPerRequest=0.005)
    await fleet.worker()
    returns, stays, cut = [await program(fleet, parent=parent) for parent in ("a", "b", "c")]

    too_long = "word " * 10_000
    with pytest.raises(openai.APIStatusError) as refusal:
        await openai.AsyncOpenAI(base_url=f"{returns.url}/v1", api_key=returns.key).chat.completions.create(
            **body_for(CHAT, too_long)
        )
    assert (refusal.value.status_code, refusal.value.code) == (402, "budget_exceeded")
    assert (await returns.call()).status_code == 402  # though this one would fit
    refused = await stays.call(MESSAGES, too_long)
    assert (refused.status_code, refused.json()["type"], refused.json()["error"]["type"]) == (
        402,
        "error",
        "billing_error",
    )
    assert provider.calls == []
    assert (await cut.call()).json()["choices"][0]["finish_reason"] == "length"

    tasks = [await returns.finish(), await cut.finish(), *await ended(fleet, [stays.task])]
    assert [(task.state, task.error.code) for task in tasks] == [("cancelled", "budget_exceeded")] * 3
    assert "maxCostPerRequest" in tasks[0].error.message
    assert (await fleet.client.output(returns.task)).text == "done"
    assert provider.bill(1, 10) <= 0.005


async def test_parallel_calls_on_two_models_keep_to_the_slots_of_each(fleet, provider):
    provider.script = lambda call: Reply("ok", hold=True, delay=0.01)
    slots = {GPT: {"maxConcurrent": 2}, CLAUDE: {"maxConcurrent": 3}}
    gateway_role(fleet, provider, [LEND | {"model": GPT}], models=slots)
    await fleet.workers(2, "--max-jobs", 1)
    agents = [await program(fleet), await program(fleet)]

    calls = asyncio.gather(*(agent.call(path) for agent in agents for path in (CHAT, MESSAGES) for _ in range(6)))
    await provider.flying(5)
    provider.release()

    assert {reply.status_code for reply in await calls} == {200}
    assert provider.peak_by_model == {"gpt-5.4": 2, "claude-sonnet-4-6": 3}


async def test_a_call_that_hangs_makes_its_task_stale_although_another_waits_behind_it(fleet, provider):
    provider.script = lambda call: Reply("ok", hold=call.number > 0)
    gateway_role(fleet, provider, models={GPT: ONE_SLOT})
    await fleet.worker()
    await (await program(fleet)).call()  # the gateway is up
    agent = await program(fleet, timeout_ms=2000)

    replies = await asyncio.gather(agent.call(), agent.call())
    assert [reply.status_code for reply in replies] == [401, 401]
    assert (await ended(fleet, [agent.task]))[0].error.code == "stale"


async def test_two_tasks_that_call_each_others_models_on_one_slot_each_both_finish(fleet, provider):
    subagents = [LEND | {"name": "a", "model": GPT}, LEND | {"name": "b", "model": CLAUDE}]
    gateway_role(fleet, provider, subagents, models={GPT: ONE_SLOT, CLAUDE: ONE_SLOT})
    await fleet.worker()
    a, b = await program(fleet, "a"), await program(fleet, "b")

    replies = await asyncio.gather(a.call(MESSAGES), b.call(CHAT), a.call(CHAT), b.call(MESSAGES))

    assert {reply.status_code for reply in replies} == {200}
    assert [(await agent.finish()).state for agent in (a, b)] == ["completed"] * 2
    assert set(provider.peak_by_model.values()) == {1}


async def test_a_429_pauses_the_whole_fleet_and_clients_see_only_a_slow_answer(fleet, provider):
    pause = 6
    provider.script = lambda call: Reply(status=429, retry_after=pause) if call.number == 2 else Reply("ok")
    gateway_role(fleet, provider)
    await fleet.workers(2, "--max-jobs", 1)
    warming, second = await program(fleet), await program(fleet)
    await asyncio.gather(warming.call(), second.call())  # both gateways are up
    await warming.finish()
    impatient = {"timeout": pause * 2 / 3, "max_retries": 0}

    # The SDK loads its parts on first use. That must not count against the task's stale clock.
    sdk = openai.AsyncOpenAI(base_url=f"{second.url}/v1", api_key=second.key, **impatient)
    assert sdk.chat.completions and sdk.responses

    async def whole(agent):
        client = sdk.copy(base_url=f"{agent.url}/v1", api_key=agent.key)
        reply = await client.chat.completions.create(**body_for(CHAT))
        assert (await agent.finish()).state == "completed"  # it did not go stale
        return reply.choices[0].message.content

    async def streamed():
        async with sdk.responses.stream(**body_for(RESPONSES)) as stream:
            return (await stream.get_final_response()).output_text

    first = await program(fleet, timeout_ms=5000)
    meets_it = asyncio.ensure_future(whole(first))
    await fleet.until(first.task, waiting_on="provider_pause")

    assert await asyncio.gather(meets_it, streamed()) == ["ok", "ok"]
    refused, *later = provider.calls[2:]
    assert min(call.arrived_at for call in later) >= refused.arrived_at + pause - 0.01


async def test_an_outage_is_waited_out(fleet, provider):
    provider.outage = Reply(status=503)
    gateway_role(fleet, provider, [LEND | {"model": GPT}], retryAfterMs=50)
    await fleet.worker()
    agents = [await program(fleet) for _ in range(4)]

    calls = asyncio.gather(*(agent.call(stream=True) for agent in agents))
    await fleet.until(agents[-1].task, waiting_on="provider_down")
    await provider.arrived(30)  # more tries than four calls have
    assert not calls.done()
    provider.outage = None

    assert all('"content": "ok"' in reply.text for reply in await calls)
    assert [(await agent.finish()).state for agent in agents] == ["completed"] * 4
    await assert_charged_as_billed(fleet, provider)


@pytest.mark.parametrize("path", [*PATHS, EMBEDDINGS])
async def test_requests_that_always_fail_are_not_taken_for_an_outage_for_ever(fleet, provider, path):
    provider.script = lambda call: Reply(status=500) if "odd" in str(call.body) else Reply("ok")
    gateway_role(fleet, provider, retryAfterMs=20, maxCostPerRequest=1)
    await fleet.worker()
    agents = [await program(fleet) for _ in range(3)]

    replies = await asyncio.gather(*(agent.call(path, "odd") for agent in agents))
    assert ([reply.status_code for reply in replies], provider.invalid) == ([500] * 3, [])
    await asyncio.gather(*(agent.finish() for agent in agents))
    assert (await assert_charged_as_billed(fleet, provider)).unconfirmed.cost == 0


async def test_a_task_whose_own_prompt_keeps_failing_lets_another_have_its_slot(fleet, provider):
    provider.script = lambda call: Reply(status=500) if call.last == "odd" else Reply("ok")
    gateway_role(fleet, provider, [LEND | {"model": GPT}], models={GPT: ONE_SLOT})
    await fleet.worker()
    failing = await program(fleet)

    call = asyncio.ensure_future(failing.call(prompt="odd"))
    other = await program(fleet)  # it could not start if the first kept the one slot
    provider.script = lambda call: "ok"
    assert (await other.call()).status_code == 200
    await other.finish()

    assert (await call).status_code == 200
    assert (await failing.finish()).state == "completed"


async def test_failures_are_tried_again_until_a_part_of_the_answer_has_been_passed_on(fleet, provider):
    gateway_role(fleet, provider, retryAfterMs=20)
    await fleet.worker()
    agent = await program(fleet)

    def fails_once(failure):
        failing = len(provider.calls)
        provider.script = lambda call: failure if call.number == failing else Reply("ok")

    for path in PATHS:
        for failure in (Reply(status=503), Reply(stream_error="rate_limit_error", billed=False)):
            fails_once(failure)
            answered = await agent.call(path, stream=True)
            assert (answered.status_code, "error" in answered.text.replace('"error": null', "")) == (200, False)
    await agent.finish()
    await assert_charged_as_billed(fleet, provider)

    agent, calls = await program(fleet, parent="other"), len(provider.calls)
    fails_once(Reply("half and half", chunks=2, after_chunks=1, stream_error="overloaded_error"))
    assert (await agent.call(MESSAGES, stream=True)).text.endswith('"message": "overloaded_error"}}\n\n')
    for path, how in ((CHAT, "drop"), (CHAT, "end_early"), (MESSAGES, "end_early"), (RESPONSES, "end_early")):
        fails_once(Reply("half and half", chunks=2, after_chunks=1, **{how: True}))
        with pytest.raises(httpx2.RemoteProtocolError):
            await agent.call(path, stream=True)
        assert (await agent.call(path)).status_code == 200
    fails_once(Reply("no such parameter", status=400))
    rejected = await agent.call()
    assert (rejected.status_code, rejected.json()["error"]["message"]) == (400, "no such parameter")
    assert len(provider.calls) == calls + 10


async def test_an_error_after_the_pings_cannot_pass_for_an_answer(fleet, provider):
    provider.script = lambda call: Reply("ok", hold=True) if call.last == "hold" else Reply("too odd", status=400)
    gateway_role(fleet, provider, models={GPT: ONE_SLOT, CLAUDE: ONE_SLOT})
    await fleet.worker()
    agent = await program(fleet)
    holding = asyncio.gather(agent.call(CHAT, "hold"), agent.call(MESSAGES, "hold"))
    await provider.flying(2)

    soon = {"extra_headers": {"x-stainless-read-timeout": "0.2"}}
    gpt = openai.AsyncOpenAI(base_url=f"{agent.url}/v1", api_key=agent.key, max_retries=0)
    claude = anthropic.AsyncAnthropic(base_url=agent.url, api_key=agent.key, max_retries=0)
    streams = [
        await gpt.chat.completions.create(**body_for(CHAT), stream=True, **soon),
        await gpt.responses.create(**body_for(RESPONSES), stream=True, **soon),
        await claude.messages.create(**body_for(MESSAGES), stream=True, **soon),
    ]
    async with agent.http.stream("POST", CHAT, json=body_for(CHAT), headers=soon["extra_headers"]) as plain:
        provider.release()
        with pytest.raises(httpx2.RemoteProtocolError):
            await plain.aread()
    for stream in streams:
        with pytest.raises((openai.APIError, anthropic.APIError), match="too odd"):
            await anext(stream)
    await holding


async def test_a_call_inside_the_handlers_own_spend_cannot_wait_for_it_for_ever(fleet, provider):
    handlers = """
        import httpx2

        async def inside(ctx):
            async with ctx.spend(cost=0.95), httpx2.AsyncClient(timeout=60) as http:
                body = {"model": "gpt-5.4", "messages": [{"role": "user", "content": "hi"}]}
                headers = {"x-api-key": ctx.gateway.key}
                return (await http.post(ctx.gateway.url + "/v1/chat/completions", json=body, headers=headers)).text
    """
    subagents = [{"name": "inside", "handler": "handlers.py:inside"}]
    models = {GPT: {"maxOutputTokens": 8192}}  # with a trial cap, the call would fit
    gateway_role(fleet, provider, subagents, models=models, handlers=handlers, maxCostPerRequest=1)
    await fleet.worker()

    _, said = await outcome(fleet, subagent="inside")

    assert "inside an open `spend`" in said
    assert provider.calls == []


async def test_a_call_waits_with_no_slot_while_its_tenants_day_is_spent(fleet, provider):
    provider.script = lambda call: Reply("ok", output_tokens=100)
    gateway_role(fleet, provider)
    await fleet.worker()
    await fleet.client.set_tenant("acme", cost_per_day=0.002)
    agent = await program(fleet, tenant="acme")
    assert (await agent.call(MESSAGES)).status_code == 200

    second = asyncio.ensure_future(agent.call(MESSAGES, stream=True))
    await fleet.until(agent.task, state="parked", waiting_on="tenant_budget")
    assert len(provider.calls) == 1
    await fleet.client.set_tenant("acme", cost_per_day=1)
    assert "message_stop" in (await second).text
    assert (await agent.finish()).state == "completed"
    assert (await fleet.client.tenant("acme")).day.cost == float(provider.bill(1, 10))
