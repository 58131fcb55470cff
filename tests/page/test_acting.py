"""An action reaches what was on the screen, or is refused, and the page says which."""

import asyncio
import re
from datetime import UTC, datetime

from playwright.async_api import expect

from dispatcher.store.reservations import Spend
from tests.support.browser import (
    DESK,
    FLAWS,
    PHONE,
    ROOMY,
    agree,
    box,
    browsing,
    button,
    field,
    part,
    row,
    shares_the_browser,
    toast,
    tool,
    visit,
)
from tests.support.fleet import eventually
from tests.support.metering import CENT, reserve, settle
from tests.support.servers import free_port
from tests.support.stage import SUBAGENTS
from tests.support.web import ADMIN_TOKEN, TOKEN, serving

pytestmark = shares_the_browser

ASKS = (
    "async def asks(ctx): return [await ctx.ask(each) for each in ('Send the draft?', 'Drop the database?', 'Sure?')]"
)


async def live(fleet):
    return (await fleet.client.config()).live


async def test_a_question_that_another_answers_stays_and_says_how_and_a_late_answer_is_refused(fleet, page):
    fleet.role([{"name": "asks", "handler": "handlers.py:asks"}], handlers=ASKS)
    await fleet.worker()
    await fleet.client.dispatch("asks", "", parent="req", task_id="t")
    await visit(page, "task=t")
    card = part(page, "Question")
    await card.get_by_label("Your answer").fill("yes")
    await fleet.client.answer("t", "not yet")
    await expect(card.locator(".fate")).to_contain_text("answerednot yet")
    await expect(card).to_contain_text("Send the draft?")
    await expect(button(page, "Answer")).to_be_disabled()

    async def another_is_quicker(route):
        await fleet.client.answer("t", "never", number=2)
        await eventually(fleet.client.approvals)
        await route.continue_()

    await button(page, "Show what it asks now").click()
    await expect(card).to_contain_text("Drop the database?")
    await expect(card.get_by_label("Your answer")).to_have_value("")
    await page.route(lambda url: "/answer" in url, another_is_quicker)
    await card.get_by_label("Your answer").fill("yes")
    await button(page, "Answer").click()
    await expect(toast(page)).to_contain_text("Nothing was sent: it was already answered, with “never”.")
    assert [request.question for request in await fleet.client.approvals()] == ["Sure?"]


async def test_a_dialog_names_its_scope_which_takes_in_a_filter_that_is_only_typed(fleet, page):
    await fleet.set(**ROOMY)
    for number in range(5):
        await fleet.add(f"t{number}", "mine" if number < 2 else "theirs")
    await visit(page, "tasks")
    dialog = page.get_by_role("dialog")
    await button(page, "Cancel 5 live").click()
    await expect(dialog).to_contain_text("Every request of the fleet")
    await button(page, "Go back").click()

    # A click takes the focus from the box first, and a tap on some phones does not.
    for press in (button(page, "Cancel 5 live").click, lambda: button(page, "Cancel 5 live").dispatch_event("click")):
        await visit(page, "tasks")
        await expect(row(page)).to_have_count(5)
        await page.get_by_role("textbox", name="Request").press_sequentially("mine")
        await press()
        await expect(dialog).to_contain_text("Cancel 2 live tasks?Requestmine")
    await agree(page, "Cancel 2 live tasks?")
    await expect(toast(page)).to_contain_text("Cancelled 2 tasks.")
    assert {task.request for task in await fleet.client.tasks(state="live")} == {"theirs"}


async def test_a_time_in_the_address_limits_the_cancel_as_it_limits_the_list(fleet, page):
    await fleet.set(**ROOMY, waiterTtlMs=10**9)
    await fleet.add("old")
    fleet.advance(3_600_000)
    new = await fleet.add("new")
    await visit(page, f"tasks&since={datetime.fromtimestamp(new.created_at // 1000, UTC):%Y-%m-%dT%H:%M:%SZ}")
    await button(page, "Cancel 1 live").click()
    await agree(page, "Cancel 1 live task?")
    await expect(toast(page)).to_contain_text("Cancelled")
    assert await fleet.states("old", "new") == ["pending", "cancelled"]


async def test_a_slow_count_does_not_put_its_question_in_place_of_an_open_one(fleet, page):
    await fleet.set()
    await fleet.add("failed", "req")
    await fleet.claim()
    await fleet.finish("failed", "error")
    await visit(page, "request=req")
    held = asyncio.Queue()
    await page.route(lambda url: "counts" in url and "retried" in url, held.put)
    await button(page, "Retry 1 failed").click()
    await button(page, "Stop request").click()
    await (await held.get()).continue_()
    await expect(button(page, "Retry 1 failed")).to_have_attribute("aria-busy", "false")
    await agree(page, "Stop the request and its 0 live tasks?")
    await expect(toast(page)).to_contain_text("The request is stopped")


async def test_waiters_are_cancelled_as_they_are_shown_while_the_list_holds_still(fleet, page):
    await fleet.set()
    await fleet.client.pause()
    await fleet.add("shown")
    await visit(page, "waiting&model=m/a")
    await row(page, "shown").hover()
    await fleet.add("unseen")
    await expect(page.locator("[data-behind]")).to_have_count(1)
    await page.get_by_role("button", name="Cancel these").dispatch_event("click")  # a finger leaves the list held
    await agree(page, "Cancel the 1 task listed?")
    await expect(toast(page)).to_contain_text("They are cancelled.")
    assert await fleet.states("shown", "unseen") == ["cancelled", "pending"]


async def test_a_click_that_was_aimed_at_pause_does_not_end_someone_elses_pause(fleet, page):
    await fleet.set()
    await visit(page, "models")
    toggle = part(page, "m/a").get_by_role("button")
    await toggle.evaluate(
        """(button) => new MutationObserver((_, watcher) => {
            watcher.disconnect();
            button.click();
        }).observe(button, { characterData: true, childList: true, subtree: true })"""
    )
    await fleet.client.pause("m/a")
    await expect(toggle).to_have_text("Resume")
    await expect(toggle).to_be_enabled()
    await expect(toggle).to_have_attribute("aria-busy", "false")
    assert [pool.model for pool in (await fleet.client.status()).pools if pool.paused] == ["m/a"]


async def test_a_dialog_and_an_unanswered_save_end_with_their_page(fleet, page):
    await fleet.set()
    await fleet.add("t", "req", tenant="acme")
    await visit(page, "request=req")
    await button(page, "Stop request").click()
    await expect(page.get_by_role("dialog")).to_contain_text("Requestreq")
    await page.go_back()
    await expect(page.get_by_role("dialog")).to_have_count(0)

    saves = []

    async def offline(route):
        saves.append(route)
        await route.abort()

    await page.route("**/api/tenants/acme*", offline)
    await page.clock.install()
    for leave in (button(page, "Go back").click, page.go_back):
        await visit(page, "tenants")
        await button(page, "Limits of acme").click()
        await page.get_by_label("Weight").fill("7")
        await button(page, "Save").click()
        await expect(page.get_by_role("dialog")).to_contain_text("The outcome is unknown. Asking again")
        await leave()
        await expect(toast(page)).to_contain_text("it is not sent again")
        await button(page, "Dismiss").click()
    sent = len(saves)
    await page.clock.fast_forward(5000)
    await fleet.add("later", "req")
    await expect(row(page, "later")).to_be_visible()
    assert (len(saves), (await fleet.client.tenant("acme")).weight, await fleet.states("t")) == (sent, 1, ["pending"])


async def test_a_box_an_unset_and_a_tenants_limit_do_not_undo_someone_elses_change(fleet, page):
    await fleet.worker()
    await fleet.client.set_config({"maxDepth": 7})
    await visit(page, "settings")
    await tool(page, "compress").check()
    await tool(page, "compress").uncheck()
    await fleet.client.set_config({"deniedTools": ["compress"]})
    await box(page, "maxQueueDepth").fill("30")
    await button(page, "Save").click()
    await expect(toast(page)).to_contain_text("Nothing was saved.")
    await expect(part(page, "Tools denied to the planner")).to_contain_text("Someone else has changed this to denied")
    await button(page, "Use theirs").click()
    await button(page, "Save").click()
    await expect(toast(page)).to_contain_text("Saved.")

    await button(page, "Restore defaults").click()
    await fleet.client.set_config({"maxDepth": 9})
    await agree(page, "Unset 3 live values?")
    await expect(page.get_by_role("dialog")).to_contain_text("maxDepth is now 9")
    assert await live(fleet) == {"maxDepth": 9, "deniedTools": ["compress"], "maxQueueDepth": 30}
    await button(page, "Unset anyway").click()
    await expect(toast(page)).to_contain_text("Unset 3 values.")

    await fleet.client.set_tenant("acme", weight=2)
    await visit(page, "tenants")
    await button(page, "Limits of acme").click()
    await page.get_by_label("Weight").fill("3")
    await fleet.client.set_tenant("acme", weight=5)
    await button(page, "Save").click()
    await expect(page.get_by_role("dialog")).to_contain_text("weight is now 5")
    assert (await fleet.client.tenant("acme")).weight == 5


async def test_the_worker_route_is_unset_whole_and_a_cap_without_a_price_is_refused_at_its_field(fleet, page):
    fleet.role([*SUBAGENTS, {"name": "agent", "prompt": "Be brief.", "model": "home/made"}])
    await fleet.publish()
    await fleet.client.set_config({"workerProvider": "m", "workerModel": "b"})
    await visit(page, "settings")
    await button(page, "Unset workerModel").click()
    await expect(toast(page)).to_contain_text("Unset workerProvider and workerModel.")
    assert await live(fleet) == {}

    await fleet.client.set_tenant("acme", weight=2)
    await visit(page, "tenants")
    await button(page, "Limits of acme").click()
    await page.get_by_label("USD a day").fill("5")
    await button(page, "Save").click()
    await expect(page.locator("label:has([aria-invalid=true]) + p")).to_contain_text("home/made has no known price")


async def test_a_request_that_a_loop_feeds_is_closed_as_it_is_stopped_and_opened_again(fleet, page):
    await fleet.set()
    await fleet.add("t", "loop")
    await visit(page, "request=loop")
    await button(page, "Stop request").click()
    await page.get_by_label("Close it to new work").uncheck()
    await agree(page, "Stop the request and its 1 live task?")
    await expect(toast(page)).to_contain_text("It still takes new ones")
    await fleet.add("next", "loop")

    await expect(row(page, "next")).to_be_visible()
    await button(page, "Stop request").click()
    await button(page, "Stop it").click()
    await expect(toast(page)).to_contain_text("takes no new work")
    (refusal,) = await asyncio.gather(fleet.add("refused", "loop"), return_exceptions=True)
    assert "closed" in str(refusal) and await fleet.states("next") == ["cancelled"]
    await button(page, "Open it again").click()
    await expect(toast(page)).to_contain_text("takes new work again")
    await fleet.add("taken", "loop")


async def test_an_action_is_sent_with_seven_windows_on_running_tasks(fleet, browser, url):
    await fleet.set(**ROOMY)
    for number in range(7):
        await fleet.add(f"t{number}")
    await fleet.claim()
    async with await browser.new_context(**DESK) as windows:  # they share the browser's six connections
        for number in range(7):
            page = await windows.new_page()
            await page.goto(f"{url}#task=t{number}")
            await expect(part(page, "Live output")).to_be_visible()
        await button(page, "Interrupt").click()
        await agree(page, "Interrupt this task?")
        await eventually(lambda: fleet.client.tasks(code="interrupted"))
        await fleet.finish("t6", "cancelled")


async def test_a_replaced_token_is_asked_for_again_and_a_refusal_on_a_phone_leaves_save_free(fleet, browser):
    await fleet.set()
    port, login = free_port(), {"http_credentials": {"username": "", "password": TOKEN}}

    async def unlock(label, token):
        await page.get_by_label(label, exact=True).fill(token)
        await button(page, "Unlock").tap()

    async def save(text):
        await box(page, "maxQueueDepth").fill(text)
        await button(page, "Save").tap()

    async with browsing(browser, "about:blank", **PHONE, **login) as page:
        async with serving(fleet, token=TOKEN, admin_token=ADMIN_TOKEN, port=port):
            await page.goto(f"http://fleet.test:{port}/#settings")
            await save("many")
            await unlock("Admin token", ADMIN_TOKEN)
            await expect(field(page, "maxQueueDepth").get_by_role("alert")).to_be_in_viewport()
            await expect(toast(page)).to_contain_text("Nothing was saved")
            save_button, message = await button(page, "Save").bounding_box(), await toast(page).bounding_box()
            assert 0 < save_button["y"] + save_button["height"] <= message["y"]
        async with serving(fleet, token=TOKEN, admin_token=f"new-{ADMIN_TOKEN}", port=port):
            await expect(page.locator("#link")).to_have_text("Live")
            await save("30")
            await unlock("Admin token", f"new-{ADMIN_TOKEN}")
            await expect(toast(page)).to_contain_text("Saved.")
        async with serving(fleet, token=f"new-{TOKEN}", port=port):
            await unlock("Token", f"new-{TOKEN}")
            await expect(page.locator("#link")).to_have_text("Live")
    assert await live(fleet) == {"maxQueueDepth": 30}


async def test_held_money_is_shown_beside_each_cost_and_released_as_it_was_shown(fleet, page):
    await fleet.set(maxCostPerRequest=4)
    await fleet.add("lost", "req", tenant="acme")
    await fleet.claim()

    async def lose_a_call(number):
        await reserve(fleet, fleet.claims["lost"], number, wanted=Spend(cost=50 * CENT))
        await settle(fleet, fleet.claims["lost"], number, cost=20 * CENT, confirmed=False)

    await lose_a_call(1)
    await expect(part(page, "Spent")).to_contain_text("$0.30 more unconfirmed today Release")
    await expect(page.locator("abbr[title='$0.20 + $0.30 unconfirmed']")).to_have_count(1)
    await visit(page, "request=req")
    await expect(page.locator("main")).to_contain_text("may have cost $0.30 more. Release")
    assert await page.evaluate(FLAWS) == []
    await visit(page, "tenants")
    await expect(page.locator(".tenant")).to_contain_text(re.compile(r"\$0.30 unconfirmed this month.*Today\$0.20"))
    assert await page.evaluate(FLAWS) == []

    await button(page, "Release what is held for acme").click()
    await page.get_by_label("did bill").fill("0.1")
    await lose_a_call(2)
    await agree(page, "Release $0.30 of unconfirmed spend?")
    await expect(page.get_by_role("dialog")).to_contain_text(re.compile("Tenantacme.*unconfirmed is now 0.6"))
    await button(page, "Release anyway").click()
    await expect(toast(page)).to_contain_text("Released $0.60, and charged $0.10.")
    await expect(page.locator(".tenant")).to_contain_text("Today$0.50, no limit")


async def test_a_task_a_request_and_a_tenant_are_erased_once_the_word_is_typed(fleet, page):
    await fleet.set(**ROOMY)
    for name, request, tenant in [("t", "r1", None), ("kept", "r1", None), ("u", "r2", None), ("v", "r3", "acme")]:
        await fleet.add(name, request, tenant=tenant)
    for view, kind, name in [
        ("task=t", "task", "t"),
        ("request=r2", "request", "r2"),
        ("tenants&name=acme", "tenant", "acme"),
    ]:
        await visit(page, view)
        await button(page, f"Erase {name}").click()
        await agree(page, f"Erase this {kind} for good?")
        await expect(page.locator("dialog input:user-invalid")).to_be_focused()
        await page.keyboard.type("erase\n")
        await expect(toast(page)).to_contain_text("Erased 1 task.")
        await button(page, "Dismiss").click()
    assert [task.id for task in await fleet.client.tasks()] == ["kept"]
