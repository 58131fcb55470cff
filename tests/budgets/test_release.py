"""Unconfirmed spend is shown wherever spend is, and an operator can release it from every account that it counts in."""

import json

import pytest

from dispatcher import BudgetExceededError, InvalidInputError
from dispatcher.monitoring.metrics import exposition, read_metrics
from dispatcher.store.reservations import Delay, Grant, Spend
from dispatcher.types import Usage
from tests.support.agents import NO_TOOLS, ROOMY
from tests.support.metering import CENT, reserve, settle
from tests.support.provider import Reply
from tests.support.stage import stage_on_both_servers  # noqa: F401
from tests.support.web import ADMIN_TOKEN, TOKEN, serving

DAY_MS = 86_400_000


@pytest.fixture(autouse=True)
def _at_noon(stage):
    now_ms = stage.redis.time()[0] * 1000
    stage.advance(2_210_000_000_000 // DAY_MS * DAY_MS + DAY_MS // 2 - now_ms)  # 12 January 2040


async def lose(stage, name, cents, parent="req", tenant="acme", model="m/a", subagent="a"):
    """Starts a task whose first call ends with no report."""
    await stage.add(name, parent=parent, tenant=tenant, subagent=subagent)
    await stage.claim()
    assert await reserve(stage, stage.claims[name], 1, Spend(10, 5, cents * CENT), model) == Grant()
    await settle(stage, stage.claims[name], confirmed=False)
    return stage.claims[name]


async def everywhere(stage, task="t"):
    """Returns the cost and what is unconfirmed, as each view has them."""
    client = stage.client
    usage, (row,), status = await client.usage("req"), await client.tenant_spend("acme"), await client.status()
    periods = [*await client._periods("acme"), status.day, status.month, row]
    shares = [(await client.get(task)).usage, usage.by_model["m/a"], usage.by_subagent["a"], usage.by_session[task]]
    totals = (await read_metrics(client)).totals["m/a"]
    return {
        (usage.cost, usage.unconfirmed.cost),
        (totals.cost, round(totals.unconfirmed_cost - totals.released_cost, 9)),
        *((period.cost, period.unconfirmed) for period in periods),
        *((share.cost, share.unconfirmed_cost) for share in shares),
    }


@pytest.mark.parametrize("which", [{}, {"tenant": "acme"}, {"parent": "req"}, {"model": "m/a"}], ids=str)
async def test_it_is_shown_in_every_view_and_what_was_billed_takes_its_place_in_all(stage, which):
    await lose(stage, "t", 80)
    assert await everywhere(stage) == {(0, 0.8)}
    assert await stage.client.release_unconfirmed(**which, billed=0.05) == Usage(10, 5, 0.8)
    assert await everywhere(stage) == {(0.05, 0)}
    assert await stage.client.release_unconfirmed(**which) == Usage()
    assert (await stage.client.usage("req")).unconfirmed == Usage()


async def test_only_what_matches_every_filter_is_released(stage):
    await stage.set(**ROOMY)
    await lose(stage, "1", 1)
    await lose(stage, "2", 2, model="m/b")
    await lose(stage, "3", 4, parent="other")
    await lose(stage, "4", 8, parent="theirs", tenant="globex")
    await lose(stage, "5", 16, parent="nobody's", tenant=None)
    filters = [{"tenant": "globex", "parent": "req"}, {"parent": "req", "model": "m/b"}, {"tenant": "acme"}, {}]
    assert [(await stage.client.release_unconfirmed(**each)).cost for each in filters] == [0, 0.02, 0.05, 0.24]


@pytest.mark.parametrize("setting", ["maxCostPerTenantPerDay", "maxCostPerMonth"])
async def test_a_release_opens_a_spent_period_and_starts_what_waited(stage, setting):
    await stage.set(**ROOMY | {setting: 1})
    await stage.add("gate", parent="req", tenant="acme")
    await stage.add("waits", parent="req", after=["gate"])
    claim = await lose(stage, "t", 100)
    assert await reserve(stage, claim, 2, Spend(cost=CENT)) == Delay("tenant_budget", park=True)
    await stage.finish("gate")
    assert await stage.claim() == []
    await stage.client.release_unconfirmed(tenant="acme")
    assert await stage.claim() == ["waits"]
    assert await reserve(stage, claim, 2, Spend(cost=CENT)) == Grant()


@pytest.mark.parametrize("setting", ["maxCostPerRequest", "maxCostPerSession"])
async def test_a_release_gives_a_request_and_a_session_their_room_back(stage, setting):
    await stage.set(**{setting: 1})
    claim = await lose(stage, "t", 90)
    with pytest.raises(BudgetExceededError):
        await reserve(stage, claim, 2, Spend(cost=70 * CENT))
    await stage.client.release_unconfirmed(parent="req", billed=0.3)
    with pytest.raises(BudgetExceededError, match=r"has used \$0.30;"):
        await reserve(stage, claim, 3, Spend(cost=71 * CENT))
    assert await reserve(stage, claim, 4, Spend(cost=70 * CENT)) == Grant()


async def test_a_day_that_has_turned_is_mended_in_the_month_and_the_history_and_not_in_today(stage):
    await lose(stage, "t", 50)
    stage.advance(DAY_MS)
    await lose(stage, "u", 20, parent="later")
    await stage.client.release_unconfirmed(parent="req", billed=0.1)
    periods = await stage.client._periods("acme")
    assert [(each.cost, each.unconfirmed) for each in periods] == [(0, 0.2), (0.1, 0.2)]
    assert [(row.cost, row.unconfirmed) for row in await stage.client.tenant_spend("acme")] == [(0.1, 0), (0, 0.2)]


async def test_it_can_be_released_after_its_tasks_and_requests_have_expired_and_takes_one_row_by_then(stage):
    for name in "tuv":
        await lose(stage, name, 10, parent=name * 2)
        await stage.finish(name)
    stage.advance(10 * DAY_MS)
    await stage.store.maintenance.forget()
    await stage.store.maintenance.run_due()
    assert (stage.redis.hlen("dispatch:unconfirmed"), stage.redis.keys("dispatch:budget:request:*")) == (1, [])
    assert (await stage.client.release_unconfirmed(tenant="acme", billed=0.01)).cost == 0.3
    assert [(row.cost, row.unconfirmed) for row in await stage.client.tenant_spend("acme")] == [(0.01, 0)]
    assert stage.redis.keys("dispatch:budget:request:*") == []


async def test_a_large_release_takes_several_calls_that_can_be_resent_and_charges_the_exact_bill(stage):
    await stage.set(**ROOMY)
    for number in range(90):
        await lose(stage, f"{number:040}", 1 + number % 3)  # Redis scans a hash of short fields in one page
    fields = json.dumps({"id": "once", "billed": 100 * CENT + 1})
    replies = [json.loads(stage.fcall("release_unconfirmed", fields)) for _ in range(20)]
    assert not replies[0] and replies[-1] == replies[-2] and int(replies[-1]["cost"]) == 180 * CENT
    usage = await stage.client.usage("req")
    assert (usage.cost, usage.unconfirmed) == (1.000000001, Usage())


@pytest.mark.parametrize(
    "bad", [{"billed": 0.81}, {"billed": -1}, {"billed": "0"}, {"tenant": ""}, {"model": 1}], ids=str
)
async def test_bad_input_releases_nothing(stage, bad):
    await lose(stage, "t", 80)
    with pytest.raises(InvalidInputError):
        await stage.client.release_unconfirmed(**bad)
    assert await everywhere(stage) == {(0, 0.8)}


async def test_the_metrics_have_what_is_unconfirmed_and_what_was_released(stage):
    await lose(stage, "t", 80)
    await lose(stage, "u", 10, parent="other")
    await stage.client.release_unconfirmed(parent="other")
    lines = exposition(await read_metrics(stage.client)).decode().splitlines()
    assert 'dispatcher_budget_unconfirmed_dollars{period="day"} 0.8' in lines
    assert 'dispatcher_released_dollars_total{model="m/a"} 0.1' in lines


@pytest.mark.parametrize("shared_server", ["real"], indirect=True)
async def test_the_commands_show_it_and_release_it(stage):
    await stage.set(maxCostPerDay=3)
    await lose(stage, "t", 80)
    await lose(stage, "u", 10, parent="other", tenant="globex", model="m/b")
    commands = [("status",), ("tenant", "show", "acme"), ("show", "t"), ("usage", "req")]
    status, *others = [(await stage.cli(*command)).stdout for command in commands]
    assert "$0.00 + $0.90 unconfirmed of $3.00" in status
    assert all("$0.00 + $0.80 unconfirmed" in text for text in others)
    assert not (await stage.cli("release", "--on-model", "")).stdout.startswith("released")
    assert (await stage.cli("release", "--model", "m/a", "--billed", "0.05")).stdout.startswith("released $0.80")
    assert (await stage.cli("release", "--tenant", "acme")).stdout == "nothing is unconfirmed there\n"


async def test_only_an_admin_releases_over_http(stage):
    await lose(stage, "t", 80)
    async with serving(stage, token=TOKEN, admin_token=ADMIN_TOKEN) as http:
        for token, status, unconfirmed in ((TOKEN, 403, 0.8), (ADMIN_TOKEN, 200, 0)):
            headers = {"authorization": f"Bearer {token}", "x-forwarded-for": "192.0.2.7"}
            response = await http.post("/api/release", json={"tenant": "acme", "billed": 0.05}, headers=headers)
            assert (response.status_code, (await stage.client.usage("req")).unconfirmed.cost) == (status, unconfirmed)
    assert response.json()["cost"] == 0.8 and (await stage.client.usage("req")).cost == 0.05


async def test_a_line_of_a_map_shows_what_is_unconfirmed_and_keeps_it_in_a_rerun(fleet, provider, serve):
    await serve(agent=NO_TOOLS, model={"price": {"input": 1, "output": 10}}, maxCostPerRequest=1)
    provider.script = lambda call: Reply("ok", report_usage="silent" not in call.prompt)
    out = fleet.folder / "out.jsonl"

    first = await fleet.client.map("agent", ["silent", "plain"], out=out)
    await fleet.client.map("agent", ["silent", "plain", "new"], out=out)

    lines = [json.loads(line) for line in out.read_text().splitlines()]
    assert [line.get("unconfirmed") for line in lines] == [first.usage.unconfirmed.cost, None, None]
