"""What the server refuses of an action, and the lists by which an operator finds its target."""

import asyncio

import pytest

from dispatcher.errors import ConflictError
from dispatcher.store.reservations import Spend
from dispatcher.store.workers import Outcome
from tests.support.fleet import YEARS_MS, eventually
from tests.support.metering import CENT, reserve, settle
from tests.support.stage import SUBAGENTS, Stage
from tests.support.web import refused, serving

EDITS = "/api/settings/edits"
ASKS_TWICE = "async def asks(ctx): return [await ctx.ask('Send the draft?'), await ctx.ask('Drop the database?')]"


@pytest.fixture
async def fleet(server, tmp_path):
    async with Stage(server, tmp_path) as stage:
        await stage.set()
        yield stage


def now(response):
    assert refused(response) == (409, "conflict")
    return response.json()["error"]["now"]


async def live(fleet):
    return (await fleet.client.config()).live


async def spend(fleet, request, cents, **options):
    await fleet.add(f"of {request}", request, **options)
    await fleet.claim()
    await fleet.store.reservations.report_usage(fleet.claims[f"of {request}"], Spend(1, 1, cents * CENT))
    await fleet.finish(f"of {request}")


async def test_a_second_answer_or_reason_is_refused_with_the_first_and_a_repeat_is_not(fleet, http):
    fleet.role([{"name": "asks", "handler": "handlers.py:asks"}], handlers=ASKS_TWICE)
    await fleet.publish()
    await fleet.worker()
    await fleet.client.dispatch("asks", "", parent="req", task_id="t")

    async def decide(verb, request, **body):
        seen = {"state": "open", "text": None, "asked_at": request.asked_at}
        return await http.post(f"/api/tasks/t/{verb}", json={"number": request.number, "seen": seen, **body})

    (first,) = await eventually(fleet.client.approvals)
    assert (await decide("answer", first, text="yes")).status_code == 200
    (second,) = await eventually(fleet.client.approvals)
    assert (await decide("answer", first, text="yes")).status_code == 200
    assert now(await decide("answer", first, text="no")) == {"text": "yes"}
    assert await fleet.client.approvals() == [second]

    await asyncio.gather(*(http.get("/api/status") for _ in range(2)))  # so that two connections are open
    denials = await asyncio.gather(*(decide("deny", second, reason=reason) for reason in ("never", "later")))
    made, late = sorted(denials, key=lambda reply: reply.status_code)
    decision = (await http.get("/api/tasks/t/decision?number=2")).json()
    assert (made.status_code, decision["state"], now(late)) == (200, "denied", {"text": decision["text"]})


async def test_a_repeated_unset_does_not_erase_what_someone_has_set_since(fleet, http):
    await fleet.client.set_config({"maxDepth": 7})
    unset = {"values": {"maxDepth": None}, "seen": {"maxDepth": 7}}
    assert [(await http.post(EDITS, json=unset)).status_code for _ in range(2)] == [200, 200]
    await fleet.client.set_config({"maxDepth": 9})
    assert now(await http.post(EDITS, json=unset)) == {"maxDepth": 9}
    assert await live(fleet) == {"maxDepth": 9}


async def test_limits_a_release_and_a_cancel_are_refused_if_their_target_has_changed(fleet, http):
    await fleet.client.set_tenant("acme", weight=3)
    assert now(await http.patch("/api/tenants/acme", json={"weight": 2, "seen": {"weight": 1}})) == {"weight": 3}
    reset = {"weight": None, "seen": {"weight": 3}}
    assert [(await http.patch("/api/tenants/acme", json=reset)).json()["weight"] for _ in range(2)] == [1, 1]

    await fleet.client.set_budget("req", cost=50)
    assert now(await http.put("/api/usage/req/limits", json={"cost": 9, "seen": {"cost": 5}})) == {"cost": 50}

    task = await fleet.add("t", "req")
    await fleet.claim()
    await reserve(fleet, fleet.claims["t"], wanted=Spend(cost=50 * CENT))
    await settle(fleet, fleet.claims["t"], confirmed=False)
    release = {"parent": "req", "billed": 0.1}
    assert now(await http.post("/api/release", json=release | {"seen": {"unconfirmed": 0.2}})) == {"unconfirmed": 0.5}
    for _ in range(2):
        assert (await http.post("/api/release", json=release | {"seen": {"unconfirmed": 0.5}})).status_code == 200
    assert [each.cost for each in (await fleet.client.requests(order="cost")).requests] == [0.1]

    of_an_earlier_task = {"seen": {"sequence": task.sequence - 1}}
    assert now(await http.request("DELETE", "/api/tasks/t", json=of_an_earlier_task))
    assert now(await http.post("/api/tasks/t/interrupt", json=of_an_earlier_task))
    assert await fleet.states("t") == ["running"]


async def test_of_the_same_change_on_two_servers_at_once_only_one_is_made(fleet, http):
    await fleet.add("t", "req", tenant="acme")
    await fleet.claim()
    async with serving(fleet) as other:

        async def race(method, path, seen, *bodies):
            calls = zip((http, other), bodies, strict=True)
            return await asyncio.gather(*(h.request(method, path, json=body | {"seen": seen}) for h, body in calls))

        for _ in range(10):
            weight = (await fleet.client.tenant("acme")).weight
            replies = await race(
                "PATCH", "/api/tenants/acme", {"weight": weight}, *({"weight": weight + n} for n in (1, 2))
            )
            assert sorted(reply.status_code for reply in replies) == [200, 409]

            most = (await fleet.client.usage("new")).limits.sessions
            bodies = ({"sessions": (most or 0) + n} for n in (1, 2))
            replies = await race("PUT", "/api/usage/new/limits", {"sessions": most}, *bodies)
            assert sorted(reply.status_code for reply in replies) == [200, 409]

            await reserve(fleet, fleet.claims["t"], wanted=Spend(cost=50 * CENT))
            await settle(fleet, fleet.claims["t"], confirmed=False)
            replies = await race("POST", "/api/release", {"unconfirmed": 0.5}, *[{"tenant": "acme", "billed": 0.1}] * 2)
            assert sorted(reply.json().get("cost", -1) for reply in replies) == [0, 0.5]
    assert (await fleet.client.usage("req")).cost == 1


async def test_the_command_line_closes_a_request_and_opens_it(fleet):
    assert "closed to new work" in (await fleet.cli("budget", "loop", "--close")).stdout
    with pytest.raises(ConflictError):
        await fleet.add("new", "loop")
    assert "closed" not in (await fleet.cli("budget", "loop", "--open")).stdout
    await fleet.add("new", "loop")


async def test_the_role_files_own_model_can_be_gone_back_to_although_no_list_has_it(fleet, http):
    fleet.role(SUBAGENTS, top={"model": "home/made"}, workerProvider="home", workerModel="brewed")
    await fleet.publish()
    values = {"plannerModel": "m/a", "workerProvider": "m", "workerModel": "b"}
    await fleet.client.set_config(values)
    assert (await http.post(EDITS, json={"values": dict.fromkeys(values), "seen": values})).status_code == 200
    assert await live(fleet) == {}


async def test_values_under_which_tasks_would_fail_are_refused_with_their_key(fleet, http, provider):
    model = "local/m"
    top = {"model": "openai/gpt-5.1", "temperature": 0.2, "models": {model: {"baseUrl": provider.url}}}
    fleet.role([{"name": "agent", "prompt": "Be brief.", "model": model}], top=top)
    await fleet.publish()
    await fleet.worker(env={"OPENAI_API_KEY": "unused", "OPENAI_BASE_URL": provider.url})

    async def has_tools():
        return (await fleet.client.status()).workers[0].tools

    async def fault(method, path, body):
        error = (await http.request(method, path, json=body)).json()["error"]
        return f"{error['key']}: {error['message']}"

    await eventually(has_tools)
    effort = await fault("POST", EDITS, {"values": {"plannerReasoningEffort": "high"}})
    assert effort.startswith("plannerReasoningEffort: openai/gpt-5.1 cannot") and effort.endswith("can take: off")
    tool = await fault("POST", EDITS, {"values": {"deniedTools": "todo_wirte"}})
    assert tool == "deniedTools: no tool is named todo_wirte; did you mean todo_write?"
    cap = await fault("PATCH", "/api/tenants/acme", {"cost_per_day": 5, "seen": {"cost_per_day": None}})
    assert cap.startswith(f"cost_per_day: {model} has no known price")
    assert (await fault("PUT", "/api/usage/r/limits", {"cost": 5, "seen": {"cost": None}})).startswith("cost: ")
    assert (await live(fleet), await fleet.client.tenants()) == ({}, [])

    good = {"plannerReasoningEffort": "off", "deniedTools": "todo_*"}
    assert (await http.post(EDITS, json={"values": good})).status_code == 200


async def test_a_closed_request_takes_no_work_of_any_kind_until_it_is_opened(fleet):
    client = fleet.client
    for name in ("failed", "running"):
        await fleet.add(name, "loop")
    await fleet.claim()
    await fleet.finish("failed", "error")
    assert (await client.set_budget("loop", closed=True)).closed
    for attempt in (fleet.add("new", "loop"), fleet.add("child", "running"), client.retry("failed")):
        with pytest.raises(ConflictError, match="closed to new work"):
            await attempt
    await fleet.add("other")
    await fleet.finish("running")

    fleet.advance((await client.config()).settings.unread_retention_ms + 1)
    await fleet.store.maintenance.forget()
    (kept,) = (await client.requests(search="loop")).requests
    assert kept.closed and (await client.set_budget("loop", cost=1)).closed
    await client.set_budget("loop", closed=False)
    await fleet.add("new", "loop")


async def test_requests_are_listed_by_cost_and_found_by_the_start_of_their_id(fleet, http):
    for request, cents in {"order 1": 5, "order 10": 70, "order 2": 0, "order": 30, "other": 9}.items():
        await spend(fleet, request, cents)

    async def listed(**params):
        return [each["parent"] for each in (await http.get("/api/requests", params=params)).json()["requests"]]

    assert await listed(order="cost") == ["order 10", "order", "other", "order 1"]
    assert await listed(order="cost", offset=1, limit=2) == ["order", "other"]
    assert await listed(search="order") == ["order", "order 1", "order 10", "order 2"]
    assert (await listed(search="order 1", limit=1), await listed(search="x")) == (["order 1"], [])
    assert refused(await http.get("/api/requests?search=o&live=true")) == (400, "invalid")
    fleet.advance(YEARS_MS)
    await fleet.store.maintenance.forget()
    assert await listed(order="cost") == []


async def test_each_count_of_waiters_lists_exactly_its_tasks(fleet, http):
    await fleet.set(maxConcurrent=4, maxActivePerParent=2, maxQueueDepth=100)
    await fleet.client.set_tenant("small", max_concurrent=1)
    for parent, tenant, count in [("big", None, 5), ("s1", "small", 2), ("s2", "small", 1), ("late", "acme", 3)]:
        for number in range(count):
            await fleet.add(f"{parent}-{number}", parent, tenant=tenant)
    await fleet.add("after", "big", after=["big-0"])
    await fleet.claim(3)

    async def listed(**params):
        return {task["id"] for task in (await http.get("/api/waiters", params=params)).json()}

    waiting = [task for task in await fleet.client.tasks() if task.waiting_on]
    reasons = {task.waiting_on for task in waiting}
    assert reasons == {"parent_cap", "tenant_cap", "model_full", "dependency", "worker"}
    for reason in reasons:
        scope = {} if reason == "worker" else {"model": "m/a"}
        assert await listed(reason=reason, **scope) == {task.id for task in waiting if task.waiting_on == reason}
    await fleet.client.pause("m/a")
    assert await listed(reason="paused", model="m/a") == await listed(model="m/a")
    assert await listed(model="m/a") == {task.id for task in await fleet.client.tasks() if task.waiting_on == "paused"}
    assert await listed(reason="model_full", model="m/a") == set()


async def test_exceptions_of_different_types_are_different_causes(fleet, http):
    messages = ["KeyError: 'a'", "KeyError: 'b' (at h.py:3)", "ValueError: bad", "TimeoutError"]
    for number in range(4):
        await fleet.add(f"t{number}", f"r{number}")
    ids = await fleet.claim()
    await fleet.exchange(
        [Outcome(fleet.claims[t], "error", "exception", m) for t, m in zip(ids, messages, strict=True)]
    )
    causes = {cause.exception: cause.count for cause in await fleet.client.failures()}
    assert causes == {"KeyError": 2, "ValueError": 1, "TimeoutError": 1}
    assert (await fleet.client.count(code="exception")).total == 4
    assert (await http.post("/api/bulk/retry", json={"exception": "KeyError"})).json()["retried"] == 2
    assert {task.retry_of for task in await fleet.client.tasks(state="live")} == {"t0", "t1"}
