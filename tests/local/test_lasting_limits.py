"""Daily and monthly limits hold across the local stacks of a workspace. Money is judged by the provider's own bill."""

import asyncio
import subprocess
import sys
from contextlib import AsyncExitStack, suppress

import pytest

from dispatcher import BudgetExceededError, Dispatcher
from tests.support.agents import NO_TOOLS, agent_role
from tests.support.fleet import eventually
from tests.support.provider import Provider, Reply
from tests.support.trees import kill_tree

RATES = 0, 1000  # so a call reserves 10 cents, and costs 4
MODEL = {"price": {"input": 0, "output": 1000}, "maxOutputTokens": 100}
ANSWER = {"output_tokens": 40}


@pytest.fixture
def provider():
    with Provider(lambda call: Reply("ok", **ANSWER, hold=call.prompt == "hold")) as provider:
        yield provider


@pytest.fixture
def role(solo, provider, monkeypatch):
    solo.forks = True  # these tests are about the ledger
    for name, value in solo.env.items():
        if name.endswith("_API_KEY"):
            monkeypatch.setenv(name, value)
    return lambda **settings: agent_role(solo, provider, agent=NO_TOOLS, model=MODEL, **settings)


def stack(solo, **options):
    return Dispatcher.local(solo.folder / "role.yaml", **options)


async def spend_all(client, **options):
    """Runs tasks, a few at a time, until the limit refuses them."""

    async def one_after_another():
        with suppress(BudgetExceededError):
            while True:
                await client.run("agent", "go", **options)

    await asyncio.wait_for(asyncio.gather(*(one_after_another() for _ in range(3))), 60)


async def test_commands_in_turn_share_a_month(solo, provider, role):
    role(maxCostPerMonth=0.15)
    ended = [await solo.cli("run", "agent", "go") for _ in range(3)]
    assert [each.returncode == 0 for each in ended] == [True, True, False]
    assert "has used $0.08 this month" in ended[2].stderr and float(provider.bill(*RATES)) == 0.08


@pytest.mark.parametrize(
    ("limits", "tenant"),
    [({"maxCostPerDay": 1}, None), ({"maxCostPerTenantPerDay": 1, "maxCostPerMonth": 2}, "acme")],
)
async def test_stacks_at_once_use_one_limit_up_and_stay_within_it(solo, provider, role, limits, tenant):
    role(**limits)
    async with AsyncExitStack() as exits:
        clients = [await exits.enter_async_context(stack(solo, workers=workers)) for workers in (1, 2)]
        await asyncio.gather(*(spend_all(client, tenant=tenant) for client in clients))
    assert 0.9 < provider.bill(*RATES) <= 1


async def test_a_killed_commands_open_call_counts_as_unconfirmed(solo, provider, role):
    role(maxCostPerDay=0.5, leaseMs=1000)
    command = await solo.spawn("run", "agent", "hold", env={"TMPDIR": str(solo.folder)})
    await provider.flying(1)
    kill_tree(command.pid)
    await command.exited()
    async with stack(solo) as client:
        await spend_all(client)

        async def held():
            return (await client.status()).day.unconfirmed

        assert 0.1 <= await eventually(held) <= 0.2
        assert 6 <= len(provider.calls) - 1 <= 8  # the last needs its 10 cents

        await client._store.maintenance.move_clock(86_400_000)
        await client.run("agent", "go")
        day = (await client.status()).day
        assert (day.cost, day.unconfirmed) == (0.04, 0)


async def test_with_no_such_limit_no_ledger_is_made_and_a_damaged_one_is_named(solo, provider, role):
    role()
    ledger = solo.folder / ".rolebox/state/spend.sqlite"
    assert (await solo.cli("run", "agent", "go")).returncode == 0 and not ledger.exists()
    role(maxCostPerDay=1)
    ledger.parent.mkdir(parents=True, exist_ok=True)
    ledger.write_text("not a database")
    refused = await solo.cli("run", "agent", "go")
    assert refused.returncode and str(ledger) in refused.stderr and len(provider.calls) == 1


def test_a_notebooks_app_gives_back_at_exit_what_it_did_not_spend(solo):
    cell = """
from dispatcher import App
app = App(maxCostPerDay=0.25)
@app.task
async def pay(ctx) -> None:
    async with ctx.spend(cost=0.1):
        pass
pay.run_sync()
"""
    command = [sys.executable, "-c", cell]
    ended = [subprocess.run(command, cwd=solo.folder, env=solo.env, capture_output=True, text=True) for _ in range(3)]
    assert [each.returncode for each in ended] == [0, 0, 1]
    assert "has used $0.20 today;" in ended[2].stderr
