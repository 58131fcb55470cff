"""The planner's `ask_user_question`, which waits for a person as an approval and `ctx.ask` do."""

from dataclasses import replace

import pytest

from dispatcher.limits import MAX_MESSAGE_BYTES
from dispatcher.names import PLANNER
from tests.support.provider import Provider
from tests.support.scripts import by_model, use, write_role

QUESTION = use("ask_user_question", question="Which one?", options=["red", "blue"])
ASKED = "Which one?\n1. red\n2. blue"


@pytest.fixture
def provider(fleet):
    """The planner asks once, and then reports the last thing that it was told."""
    with Provider(by_model(boss=[QUESTION, lambda call: call.last])) as provider:
        write_role(fleet, provider, syncPromptTimeoutMs=10_000)
        yield provider


async def asking(fleet, **options):
    task = await fleet.client.dispatch(PLANNER, "go", parent="p", **options)
    return await fleet.until(task, waiting_on="approval")


async def report(fleet, task):
    return await fleet.client.result(await fleet.client.wait(task))


async def notice_kinds(fleet):
    return [notice.kind async for notice in fleet.client.notifications("p", follow=False)]


async def test_under_run_nobody_is_there_and_the_planner_goes_on_at_once(fleet, provider):
    await fleet.worker()
    assert "best judgement" in await fleet.client.run(PLANNER, "go", parent="p")
    assert await notice_kinds(fleet) == []


async def test_it_is_a_notice_of_kind_question_and_send_answers_it_at_any_length(fleet, provider):
    await fleet.worker()
    task = await fleet.client.dispatch(PLANNER, "go", parent="p")
    notice = await anext(fleet.client.notifications("p"))
    assert (notice.kind, notice.task_id, notice.message) == ("question", task.id, ASKED)
    answer = "b" * MAX_MESSAGE_BYTES
    await fleet.client.send(notice.task_id, answer)
    assert await report(fleet, task) == answer


async def test_a_tenants_question_is_listed_for_ten_minutes_and_can_be_declined(fleet, provider):
    await fleet.worker()
    task = await asking(fleet, tenant="acme")
    (listed,) = await fleet.client.approvals(parent="p")
    assert (listed, listed.question, listed.expires_at - listed.asked_at) == (task.approval, ASKED, 600_000)
    assert (await fleet.client.count(tenant="acme", waiting_on="approval")).total == 1
    await fleet.client.deny(listed, "Ask me tomorrow.")
    told = await report(fleet, task)
    assert "best judgement" in told and "Ask me tomorrow." in told


@pytest.mark.parametrize("answered_meanwhile", [False, True])
async def test_it_outlives_its_worker_and_is_asked_once(fleet, provider, answered_meanwhile):
    write_role(fleet, provider, leaseMs=2000)
    worker = await fleet.worker()
    task = await asking(fleet)
    await worker.kill()
    if answered_meanwhile:
        await fleet.client.send(task, "blue")
        await fleet.client.send(task, "And be brief.")  # an unread message must not hide the answer
    worker = await fleet.worker()
    if not answered_meanwhile:
        assert (await fleet.until(task, worker=worker.id, waiting_on="approval")).approval == task.approval
        await fleet.client.send(task, "blue")
    ended = await fleet.client.wait(task)
    assert (ended.state, provider.calls[1].tool_results) == ("completed", ["blue"])
    assert ended.attempts == 1 + answered_meanwhile  # a loss is free only while the question is open
    assert await notice_kinds(fleet) == ["question", "ended"]


async def test_a_cancel_withdraws_it_and_a_retry_asks_again(fleet, provider):
    await fleet.worker()
    task = await fleet.client.cancel(await asking(fleet))
    assert (task.state, task.approval, await fleet.client.approvals()) == ("cancelled", None, [])
    again = await fleet.until(await fleet.client.retry(task), waiting_on="approval")
    await fleet.client.send(again, "red")
    assert await report(fleet, again) == "red"


async def test_a_message_that_is_unread_is_read_before_anybody_is_asked(fleet, provider):
    provider.script = by_model(boss=[replace(QUESTION, hold=True), lambda call: call.last])
    await fleet.worker()
    task = await fleet.client.dispatch(PLANNER, "go", parent="p")
    await provider.arrived(1)
    await fleet.client.send(task, "Take the red one.")
    provider.release()
    assert await report(fleet, task) == "Take the red one."
    assert await notice_kinds(fleet) == ["ended"]


async def test_ask_with_no_terminal_declines_it_on_a_fleet_too(fleet, provider):
    await fleet.worker()
    done = await fleet.cli("ask", "go")
    assert (done.returncode, ASKED in done.stderr, "best judgement" in done.stdout) == (0, True, True)


async def test_a_question_notice_of_an_earlier_release_is_read(fleet):
    await fleet.publish()
    fleet.redis.xadd("dispatch:inbox:p", {"kind": "question", "task_id": "t", "message": "Which one?", "at": 1})
    notice = await anext(fleet.client.notifications("p"))
    assert (notice.kind, notice.message, notice.approval) == ("question", "Which one?", None)
    assert 'Task t asks: "Which one?"' in notice.text
    await notice.ack()
    fleet.redis.delete("dispatch:inbox:p")
