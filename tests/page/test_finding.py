"""What an operator looks for can be found, and what the page says of it is true."""

import asyncio
import json
import re
from datetime import UTC, datetime

from playwright.async_api import expect

from dispatcher.store.reservations import Spend
from tests.support.agents import NO_TOOLS, agent_role
from tests.support.browser import (
    ROOMY,
    agree,
    browsing,
    button,
    end_all,
    part,
    row,
    shares_the_browser,
    toast,
    visit,
)
from tests.support.fleet import STOCK
from tests.support.metering import CENT
from tests.support.provider import Reply

pytestmark = shares_the_browser


async def find(page, text):
    await page.get_by_role("searchbox").fill(text)
    await page.keyboard.press("Enter")


async def test_tenants_and_requests_are_found_by_spend_and_by_name_and_nothing_is_invented(fleet, page):
    await fleet.set(**ROOMY)
    await asyncio.gather(*(fleet.add(f"t{n}", f"order {n:02}", tenant=f"shop {n:02}") for n in range(70)))
    while await fleet.claim():
        pass
    for number, cents in [(3, 5), (68, 90), (40, 20)]:
        await fleet.store.reservations.report_usage(fleet.claims[f"t{number}"], Spend(1, 1, cents * CENT))
    requests, tenants = page.locator(".request-row strong.clip"), page.locator(".tenant strong bdi")

    await part(page, "Spent").get_by_role("link").click()
    await expect(requests).to_have_text(["order 68", "order 40", "order 03"])
    await page.get_by_label("Id begins with").fill("order 6")
    await page.keyboard.press("Enter")
    await expect(requests).to_have_text([f"order {n}" for n in range(60, 70)])
    await visit(page, "tenants")
    await page.get_by_role("link", name="costliest today").click()
    await expect(tenants).to_contain_text(["shop 68", "shop 40", "shop 03"])

    await find(page, "shop 6")
    await expect(tenants).to_have_count(10)
    await find(page, "shop 69")
    await expect(tenants).to_have_text(["shop 69"])
    await find(page, "order 99")
    await expect(toast(page)).to_contain_text("Not found")
    await visit(page, "request=order 99")
    await expect(page.locator("main")).to_contain_text("Not found")
    await expect(button(page, "Top up")).to_have_count(0)


async def test_a_count_of_waiters_opens_those_tasks_and_its_advice_the_right_tenant(fleet, page):
    await fleet.set(maxConcurrent=3, maxActivePerParent=1, maxQueueDepth=1000)
    await fleet.client.set_tenant("small", max_concurrent=1)
    await fleet.client.set_tenant("smaller", weight=2)
    for parent, tenant, count in [("big", None, 23), ("s", "small", 3), ("x", None, 1), ("y", None, 9)]:
        for number in range(count):
            await fleet.add(f"{parent}{number}", parent, tenant=tenant)
    await fleet.claim()
    waits = part(page, "Why tasks wait").get_by_role("listitem")
    await waits.filter(has_text="tenant at its cap").get_by_role("link", name="small").click()
    await expect(page.locator(".tenant strong bdi")).to_have_text(["small"])

    await page.go_back()
    await waits.filter(has_text="parent at its cap").get_by_role("link", name="22").click()
    await expect(row(page).locator(".why")).to_have_text(["parent at its cap"] * 22)
    await button(page, "Cancel these 22").click()
    await agree(page, "Cancel the 22 tasks listed?")
    await expect(toast(page)).to_contain_text("They are cancelled.")
    assert {task.id for task in await fleet.client.tasks(state="cancelled")} == {f"big{n}" for n in range(1, 23)}


async def test_each_type_of_exception_is_listed_and_retried_apart(fleet, page):
    await fleet.set(**ROOMY)
    messages = {f"t{n}": ("KeyError: 1", "ValueError: 2", "OSError: 3")[(n > 6) + (n > 10)] for n in range(13)}
    for name in messages:
        await fleet.add(name)
    await end_all(fleet, lambda name: ("exception", messages[name]))
    await visit(page, "failures")
    await expect(page.locator(".cause")).to_contain_text(["7KeyError", "4ValueError", "2OSError"])
    await button(page, "Retry 4").click()
    await expect(page.get_by_role("dialog")).to_contain_text("ExceptionValueError")
    await agree(page, "Retry 4 failed tasks?")
    await expect(page.locator(".cause")).to_contain_text(["7KeyError", "2OSError"])
    await expect(page.locator(".cause")).to_have_count(2)


async def test_tasks_are_listed_and_cancelled_by_the_local_time_of_their_submission(fleet, browser, url):
    await fleet.set(**ROOMY, waiterTtlMs=10**9)
    fleet.advance(int(datetime(2040, 1, 5, 8, 30, tzinfo=UTC).timestamp() * 1000) - (await fleet.client.status()).now)
    for name in ("morning", "noon", "evening"):
        await fleet.add(name)
        fleet.advance(4 * 3_600_000)
    async with browsing(browser, f"{url}#tasks", timezone_id="Europe/Paris") as page:
        await page.get_by_label("Submitted since").fill("2040-01-05T13:00")
        await expect(row(page).locator(".what bdi")).to_have_text(["evening", "noon"])
        await page.get_by_label("Submitted before").fill("2040-01-05T14:00")
        await button(page, "Cancel 1 live").click()
        await expect(page.get_by_role("dialog")).to_contain_text("Submitted since")
        await agree(page, "Cancel 1 live task?")
        await expect(row(page, "noon")).to_contain_text("cancelled")
    assert await fleet.states("morning", "evening") == ["pending"] * 2


async def test_held_items_failing_calls_and_unpriced_spend_are_not_shown_as_all_being_well(fleet, page, provider):
    agent_role(fleet, provider, agent=NO_TOOLS, others=STOCK, **ROOMY)
    await fleet.worker()
    await fleet.client.wait(await fleet.client.dispatch("agent", "hello", parent="req", tenant="acme"))
    await fleet.client.start_batch(range(30), [{"name": "s", "subagent": "hold"}], parent="map", max_concurrency=2)
    await expect(part(page, "Why tasks wait")).to_contain_text("items held by their batch28")
    await expect(part(page, "Waiting")).to_contain_text("28 items")
    await expect(part(page, "Spent")).to_contain_text("leave out unpriced tokens: local/m")
    await expect(row(page, "hello").locator(".cost")).to_have_text("unpriced")
    await expect(part(page, "req").locator(".budget")).to_have_text("unpriced")
    await visit(page, "tenants")
    await expect(page.locator(".tenant")).to_contain_text("Todayunpriced")

    provider.script = lambda call: Reply(status=503)
    await fleet.client.dispatch_many("agent", ["a", "b"], parent="req")
    await visit(page, "models")
    await expect(part(page, "local/m").locator(".pill")).to_have_text("calls failing")
    await expect(part(page, "local/m")).to_contain_text(re.compile("from 2 tasks, got no answer. It failed: .*503"))


async def test_a_paused_task_counts_down_only_to_a_deadline_of_its_own(fleet, page):
    await fleet.set()
    await fleet.client.pause()
    await fleet.add("patient")
    await fleet.add("hurried", waiter_ttl_ms=3_600_000)
    await visit(page, "task=hurried")
    await expect(part(page, "Facts")).to_contain_text("Expiresin 59 min")
    await visit(page, "task=patient")
    await expect(part(page, "Facts")).to_contain_text("Idpatient")
    await expect(page.locator(".situation")).to_contain_text("Waiting: paused")
    await expect(part(page, "Facts")).not_to_contain_text("Expires")


async def test_an_approval_is_laid_out_with_its_context_and_the_last_of_many_is_reached(fleet, page):
    await fleet.set(**ROOMY)
    await asyncio.gather(*(fleet.add(f"t{n}", "req", tenant="acme", prompt=f"refund order {n}") for n in range(55)))
    while await fleet.claim():
        pass
    arguments = {"to": "ann\u202e@shop", "id": 2**63 + 1, "body": 'Dear "Ann",\nhello', "cc": [], "log": "x\n" * 50}
    for number in range(55):
        claim = fleet.claims[f"t{number}"]
        request = {"key": "k", "timeout_ms": 10**8, "tool": "mail", "arguments": json.dumps(arguments)}
        await fleet.store.call_with("ask_person", {"id": claim.task_id, "token": claim.token, **request})
    await visit(page, "approvals")
    await page.get_by_role("link", name="Next").click()
    cards = page.locator(".approval")
    await expect(cards).to_have_count(5)
    await expect(cards.last.locator(".context")).to_have_text("TenantacmeRequestreqPromptrefund order 54")
    values = await cards.last.locator(".arguments dd").all_text_contents()
    assert values[:4] == ["annU+202E@shop", str(2**63 + 1), 'Dear "Ann",\nhello', "[]"] and "51 lines" in values[4]

    await cards.last.get_by_label("Reason").fill("wrong address")
    await cards.last.get_by_role("button", name="Deny").click()
    await expect(cards.last.locator(".fate")).to_have_text("deniedwrong address")
    assert "t54" not in [each.task_id for each in await fleet.client.approvals()]
