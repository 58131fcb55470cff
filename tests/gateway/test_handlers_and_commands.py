"""The ways in which users' code reaches the gateway."""

import subprocess
import sys
import textwrap
from decimal import Decimal

from tests.support.agents import ended, outcome
from tests.support.fleet import eventually
from tests.support.gateway import GPT, assert_charged_as_billed, gateway_role, program
from tests.support.provider import Reply, ToolCall

CALL = """
    import json, os, urllib.request

    def call():
        body = json.dumps({"model": "gpt-5.4", "messages": [{"role": "user", "content": "hi"}]}).encode()
        headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
        request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
        return json.load(urllib.request.urlopen(request))
"""
HANDLERS = """
    import asyncio, subprocess, sys
    from concurrent.futures import ThreadPoolExecutor

    from openai import AsyncOpenAI, OpenAI
    from dispatcher import metered_http_client, metered_sync_http_client

    shared = AsyncOpenAI(http_client=metered_http_client(), base_url="https://api.openai.com/v1", api_key="unused")
    blocking = OpenAI(http_client=metered_sync_http_client())
    private = OpenAI(http_client=metered_sync_http_client(), base_url="http://private.invalid/v1")

    def ask(client, ctx):
        return client.chat.completions.create(model="gpt-5.4", messages=[{"role": "user", "content": ctx.parent}])

    async def on_the_loop(ctx):
        await asyncio.gather(ask(shared, ctx), asyncio.to_thread(ask, blocking, ctx))

    def on_a_loop_of_its_own(ctx):
        asyncio.run(ask(shared, ctx))
        asyncio.run(ask(shared, ctx))

    async def blocking_the_loop(ctx):
        ask(blocking, ctx)
        subprocess.run([sys.executable, "-c", "from program import call; call()"], env=ctx.gateway.env, check=True)

    def in_a_thread_of_no_task(ctx):
        ThreadPoolExecutor().submit(ask, blocking, ctx).result()

    def meant_for_another_server(ctx):
        ask(private, ctx)
"""
METERED = ("on_the_loop", "on_a_loop_of_its_own", "blocking_the_loop")
REFUSED = {"in_a_thread_of_no_task": "outside a task", "meant_for_another_server": "private.invalid"}


async def test_a_client_made_at_import_charges_the_task_that_calls(fleet, provider):
    subagents = [{"name": name, "handler": f"handlers.py:{name}"} for name in (*METERED, *REFUSED)]
    gateway_role(fleet, provider, subagents, handlers=HANDLERS)
    (fleet.folder / "program.py").write_text(textwrap.dedent(CALL))
    await fleet.worker()

    tasks = await ended(fleet, [await fleet.client.dispatch(name, "go", parent=name) for name in METERED])

    assert [task.error for task in tasks] == [None] * 3
    for name in METERED:
        calls = [call for call in provider.calls if call.last in (name, "hi" if name == "blocking_the_loop" else "")]
        assert len(calls) == 2
        await assert_charged_as_billed(fleet, provider, name, calls)
    for name, cause in REFUSED.items():
        assert cause in (await outcome(fleet, subagent=name))[0].error.message
    assert len(provider.calls) == 6


async def test_a_call_that_the_usage_file_reports_too_is_charged_once(fleet, provider):
    provider.script = lambda call: Reply("ok", input_tokens=100, cached_tokens=40, output_tokens=10)  # $0.0002
    report = """
    with open(os.environ["DISPATCH_USAGE_FILE"], "a") as file:
        call(), call(), call()
        print(input().replace(";", "\\n"), file=file)
    """
    (fleet.folder / "program.py").write_text(textwrap.dedent(CALL + report))
    gateway_role(fleet, provider, [{"name": "program", "model": GPT, "command": [sys.executable, "program.py"]}])
    await fleet.worker()
    one = '{"input_tokens": 100, "output_tokens": 10, "cost": 0.00021}'
    costs = {
        ";".join([one] * 3): "0.0006",
        '{"input_tokens": 300, "output_tokens": 30}': "0.0006",
        '{"cost": 0.0006}': "0.0006",
        '{"cost": 0.0002};{"cost": 0.0002}': "0.0006",
        '{"cost": 0.0005}': "0.0011",  # something else, such as a search
        ";".join([one] * 4): "0.00081",
        '{"input_tokens": 200, "output_tokens": 20};{"input_tokens": 60, "output_tokens": 10}': "0.0006",
        '{"input_tokens": 70, "output_tokens": 10}': "0.00077",
        '{"input_tokens": 400, "output_tokens": 30}': "0.0013",  # these are another provider's calls
        '{"input_tokens": 50, "output_tokens": 5, "cost": 0.5};' + one: "0.5006",
    }

    for parent, (lines, cost) in enumerate(costs.items()):
        task, _ = await outcome(fleet, lines, "program", parent=f"r{parent}")
        assert task.error is None
        assert Decimal(str((await fleet.client.usage(f"r{parent}")).cost)) == Decimal(cost), lines


async def test_the_gateway_starts_only_when_a_task_needs_it(fleet, provider):
    handlers = """
        import threading

        async def threads(ctx):
            if ctx.prompt == "needs it":
                ctx.gateway
            return [thread.name for thread in threading.enumerate()].count("gateway")
    """
    gateway_role(fleet, provider, [{"name": "threads", "handler": "handlers.py:threads"}], handlers=handlers)
    await fleet.worker()

    counts = [await fleet.client.run("threads", prompt, parent="r") for prompt in ("not", "needs it", "needs it")]

    assert counts == ["0", "1", "1"]


def test_importing_the_package_loads_no_http_library():
    code = "import sys, dispatcher; dispatcher.metered_http_client; print({'httpx2', 'aiohttp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


async def test_a_parent_is_told_of_its_childs_calls_as_of_the_built_in_agents(fleet, provider):
    provider.script = lambda call: Reply("Looking it up.", [ToolCall("order_status", {"order": 7})])
    gateway_role(fleet, provider, superviseIntervalSeconds=10)
    await fleet.worker()
    agent = await program(fleet)
    for _ in range(2):
        assert (await agent.call()).status_code == 200

    async def has_reported():
        activity = (await fleet.client.get(agent.task)).activity
        return activity and activity.steps == 2

    await eventually(has_reported)
    fleet.advance(10_000)
    await fleet.store.maintenance.supervise()
    (text,) = [notice.text async for notice in fleet.client.notifications("req", follow=False)]
    assert 'steps 2; tool calls since the last report 2; last tool "order_status"' in text and "Looking it up." in text


RACE = """
    import httpx2

    from tests.support.gateway import lend

    create = httpx2.create_ssl_context

    def fail_once():
        httpx2.create_ssl_context = create
        raise SystemError("AST constructor recursion depth mismatch")

    async def racing(ctx):
        httpx2.create_ssl_context = fail_once
        return await lend(ctx)
"""


async def test_the_gateway_starts_although_the_interpreter_fails_one_of_its_imports(fleet, provider):
    gateway_role(fleet, provider, [{"name": "lend", "handler": "handlers.py:racing"}], handlers=RACE)
    await fleet.worker()
    assert (await (await program(fleet)).call()).status_code == 200
