"""`ops/dev hosted`, against the scripted provider: one that keeps every proviso, and one that breaks them."""

import re

import pytest

from tests.support.provider import Provider, Reply, ToolCall

CHECKS = ["streaming", "tools", "cache", "counting", "input bound", "output cap", "gateway", "hang up"]
HAIKU, MINI = "anthropic/claude-haiku-4-5", "openai/gpt-4.1-mini"


def honest(call):
    if "password tool" in call.prompt:
        return call.tool_results[0] if call.step else Reply(tool_calls=[ToolCall("password", {})])
    if "1 to 300" in call.prompt:
        return Reply(", ".join(map(str, range(300))), chunks=20, chunk_delay=0.05 * (call.max_tokens > 16))
    return "OK"


def careless(call):
    if "1 to 20" in call.prompt:
        return Reply("OK", report_usage=False)
    return Reply("OK", input_tokens=2000 if call.prompt.startswith("Say OK. ") else None, hidden_tokens=20)


async def hosted(fleet, model, env):
    done = await fleet.cli(model, env=env, module="ops.hosted")
    lines = (re.split(r" {2,}", line) for line in done.stdout.splitlines())
    return done.returncode, {row[0]: row[1] for row in lines if row[0] in CHECKS}, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("model", "prices"), [(HAIKU, (1, 5)), (MINI, (0.4, 1.6))])
async def test_a_provider_that_keeps_the_provisos_passes_for_a_few_cents(fleet, model, prices):
    with Provider(honest) as provider:
        provider.caches = True
        status, rows, said = await hosted(fleet, model, provider.env)

    assert (status, rows) == (0, dict.fromkeys(CHECKS, "ok")), said
    assert (provider.closed_early, provider.calls[-1].closed_early) == (1, True)
    assert provider.cost(*prices) < 0.03
    assert not fleet.redis.keys("dispatch:task:*")  # the fleet in its environment was left alone


@pytest.mark.slow
async def test_each_broken_proviso_is_named(fleet):
    with Provider(careless) as provider:
        provider.cap_binds_reasoning = False
        status, rows, said = await hosted(fleet, MINI, provider.env)

    del rows["hang up"]  # its verdict depends on the clock
    assert (status, rows) == (1, dict.fromkeys(CHECKS[:6], "DIFFERS") | {"gateway": "ok"}), said


@pytest.mark.slow
async def test_a_dear_model_is_stopped_at_ten_cents(fleet):
    with Provider(honest) as provider:
        status, rows, said = await hosted(fleet, "anthropic/claude-opus-4-1", provider.env)

    assert (status, rows["streaming"]) == (1, "ok") and "maxCostPerRequest" in said
    assert 0 < provider.bill(15, 75) <= 0.10


async def test_with_no_key_it_says_which_to_set(fleet):
    status, _, said = await hosted(fleet, HAIKU, {})

    assert status == 2 and "ANTHROPIC_API_KEY" in said
