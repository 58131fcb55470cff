"""`map` with a deadline, on a provider that has batches. Money is judged by the provider's own bill."""

import asyncio
import json
import os
import shutil
import signal
import sys
from collections import Counter
from datetime import timedelta
from functools import partial

import pytest

from dispatcher import App, ConflictError, Dispatcher, InvalidInputError, NotFoundError
from dispatcher.config import load_role
from dispatcher.in_process import running_worker
from tests.support.agents import NO_TOOLS, ROOMY, agent_role
from tests.support.fleet import eventually
from tests.support.provider import Reply
from tests.support.provider_batches import BatchProvider
from tests.support.remains import keys_with
from tests.support.trees import kill_tree

CHAT, RESPONSES, ANTHROPIC = "openai/gpt-5-mini", "openai/gpt-5.6-luna", "anthropic/claude-sonnet-4-6"
BOTH = pytest.mark.parametrize("key", [CHAT, ANTHROPIC])
RATES = 3, 15
MODEL = {"batch": True, "price": {"input": 3, "output": 15, "cacheRead": 0.3, "cacheWrite": 3.75}}
SHARED = "Label the row. " * 800  # 3,000 tokens
SECOND, MINUTE, HOUR = 1000, 60_000, 3_600_000
# A lease outlasts the jumps of the clock, and a worker notices each jump at once.
SETTINGS = {**ROOMY, "leaseMs": 100 * HOUR, "watchdogIntervalMs": 50}


def row_of(call):
    return call.prompt.split()[-1]


@pytest.fixture
def provider():
    with BatchProvider(lambda call: f"label of {row_of(call)}") as provider:
        yield provider


@pytest.fixture
def start(fleet, serve):
    """Starts a worker in this process, and `map` on some rows. Gives the task that runs `map`."""
    runs = []

    async def start(key, count, *, agent=None, model=None, settings=None, **options):
        if not runs:
            await serve(key, agent=agent, model=MODEL | (model or {}), **SETTINGS | (settings or {}))
        options = {"by": "6h", "out": fleet.folder / "out.jsonl"} | options
        runs.append(asyncio.create_task(fleet.client.map("agent", rows(count), **options)))
        return runs[-1]

    return start


def rows(count):
    return [f"r{n}" for n in range(count)]


async def finished(fleet, provider, run, count):
    """Checks that every row has its answer, was billed once, and was charged as billed, and that nothing is left."""
    report = await asyncio.wait_for(run, 60)
    assert report.results == [f"label of {row}" for row in rows(count)], (report.errors, report.stopped)
    assert Counter(map(row_of, provider.billed())) == Counter(rows(count))
    assert report.cost == pytest.approx(float(provider.cost(*RATES)), rel=1e-4)
    assert (report.usage.reserved.cost, report.usage.unconfirmed.cost) == (0, 0)
    await tidied(fleet, provider)
    return report


async def tidied(fleet, provider):
    await eventually(lambda: not fleet.redis.exists("dispatch:provider-batches"))
    assert provider.kept == []


async def in_status(fleet, state):
    async def look():
        return [each for each in (await fleet.client.status()).provider_batches if each.state == state]

    return await eventually(look)


@pytest.mark.parametrize("key", [CHAT, RESPONSES, ANTHROPIC])
async def test_rows_go_through_the_providers_batch_with_their_shared_prompt_cached(fleet, provider, start, key):
    await finished(fleet, provider, await start(key, 30, agent={"prompt": SHARED}), 30)
    assert len(provider.billed("batch")) == 30
    assert [len(batch.lines) for batch in provider.batches] == [1, 29]
    assert [call.reply.cached_tokens > 2800 for call in provider.calls] == [False] + [True] * 29
    assert provider.calls[0].cache_use.in_hour // 1000 == (3 if key == ANTHROPIC else 0)


@BOTH
async def test_a_line_holds_a_reservation_and_nothing_else_and_can_be_seen(fleet, provider, start, http, key):
    provider.runs_batches, progress = False, []
    run = await start(key, 4, budget=5, on_progress=progress.append)
    (seen,) = await in_status(fleet, "sent")
    status = await fleet.client.status()
    assert (seen.model, seen.lines, seen.provider_id) == (key, 4, provider.batches[0].id)
    assert 5 * HOUR < seen.cancel_at - status.now < 6 * HOUR - 10 * MINUTE
    assert [(pool.active, pool.open_calls) for pool in status.pools] == [(0, 0)]
    assert [worker.tasks for worker in status.workers] == [1]  # the batch's own task
    steps = await fleet.client.tasks(child_of=seen.task_id)
    assert {(step.state, step.waiting_on, step.attempts) for step in steps} == {("pending", "provider_batch", 0)}
    assert (await fleet.client.usage(steps[0].request)).reserved.cost > 0
    assert (await http.get("/api/status")).json()["provider_batches"][0]["lines"] == 4
    assert seen.provider_id in (await fleet.cli("status")).stdout
    await eventually(lambda: progress and (progress[-1].waiting_on, progress[-1].batched) == ("provider_batch", 4))
    provider.end(provider.batches[0])
    await finished(fleet, provider, run, 4)


@BOTH
@pytest.mark.parametrize("fault", ["lost", "unsent", 500, 429])
async def test_a_create_that_got_no_good_answer_makes_one_batch(fleet, provider, start, key, fault):
    provider.faults["create"] = [fault]
    run = await start(key, 3)
    if fault in ("unsent", 500):  # it could still arrive, so nothing is sent again for some minutes
        await provider.reached("list", provider.steps.count("list") + 3)
        assert provider.steps.count("create") == 1
        fleet.advance(6 * MINUTE)
    await finished(fleet, provider, run, 3)
    assert len(provider.batches) == 1


async def test_an_upload_whose_reply_was_lost_is_deleted_too(fleet, provider, start):
    provider.faults["upload"] = ["lost"]
    await finished(fleet, provider, await start(CHAT, 3), 3)
    assert provider.steps.count("upload") == 2


@pytest.mark.parametrize("fault", ["lost", "unsent"])
async def test_a_batch_that_is_not_proven_to_be_ours_is_never_cancelled(fleet, provider, start, fault):
    """If the create was never sent, the other program's batch is the only one that looks like ours."""
    provider.runs_batches, provider.faults["create"], notices = False, [fault], []
    run = await start(ANTHROPIC, 3, on_notice=notices.append)
    await provider.reached("create")
    theirs = provider.add_foreign(3, "")
    await provider.reached("list", provider.steps.count("list") + 2)
    fleet.advance(5 * HOUR + 50 * MINUTE)
    await eventually(lambda: any("cannot be cancelled" in each for each in notices))
    for batch in provider.batches:
        provider.end(batch, "expired" if batch is theirs else None)
    await eventually(lambda: fleet.advance(SECOND) or run.done())
    assert ((await run).ok, "cancel" in provider.steps, theirs.is_deleted) == (True, False, False)
    assert Counter(map(row_of, provider.billed())) == Counter(rows(3))
    await eventually(lambda: not fleet.redis.exists("dispatch:provider-batches"))


@BOTH
async def test_only_the_lines_that_failed_are_redone(fleet, provider, start, key):
    failures = {"r1": [500], "r2": [500, 500], "r3": [400]}

    def script(call):
        return Reply(status=left.pop()) if (left := failures.get(row_of(call))) else f"label of {row_of(call)}"

    provider.script = script
    await finished(fleet, provider, await start(key, 5), 5)
    assert [len(batch.lines) for batch in provider.batches] == [5, 2]
    assert sorted(map(row_of, provider.billed("batch"))) == ["r0", "r1", "r4"]


@BOTH
async def test_what_expired_batches_leave_is_finished_in_time_by_other_means(fleet, provider, start, key):
    provider.runs_batches = False
    run = await start(key, 5, by="3d")
    for count in (1, 2):
        batch = (await provider.batches_made(count))[-1]
        await in_status(fleet, "sent")
        provider.work(batch, 1)
        provider.end(batch, "expired")
        fleet.advance(24 * HOUR)
    await finished(fleet, provider, run, 5)
    assert [len(batch.lines) for batch in provider.batches] == [5, 4]
    assert len(provider.billed("flex" if key == CHAT else "")) == 3


@BOTH
async def test_before_the_deadline_the_batch_is_cancelled_and_collected_and_only_then_the_rest_sent(
    fleet, provider, start, key
):
    provider.runs_batches = provider.cancels_at_once = False
    run = await start(key, 5)
    (seen,) = await in_status(fleet, "sent")
    provider.work(provider.batches[0], 1)
    fleet.advance(seen.cancel_at - (await fleet.client.status()).now)
    await provider.reached("cancel")
    provider.work(provider.batches[0], 1)  # a cancel takes a while
    await provider.reached("poll", provider.steps.count("poll") + 1)
    assert len(provider.calls) == 2
    provider.end(provider.batches[0])
    fleet.advance(MINUTE)
    await finished(fleet, provider, run, 5)
    assert (len(provider.batches), len(provider.billed("flex" if key == CHAT else ""))) == (1, 3)


async def test_flex_that_has_no_capacity_gives_way_to_ordinary_calls_in_time(fleet, provider, start):
    provider.flex_capacity = 0
    await finished(fleet, provider, await start(CHAT, 3, by="2s"), 3)
    assert (provider.batches, len(provider.billed(""))) == ([], 3)
    assert provider.calls[0].body["service_tier"] == "flex"


@BOTH
async def test_a_repeat_and_a_later_stage_go_into_later_batches(fleet, provider, start, key):
    def script(call):
        is_bad = call.prompt == "r0" and call.step == 0
        return "no JSON" if is_bad else f"second {call.prompt}" if "{" in call.prompt else '{"a": 1}'

    provider.script = script
    stages = [{"name": "one", "schema": {"type": "object"}}, {"name": "two", "prompt": "{previous}"}]
    report = await (await start(key, 3, stages=stages))
    assert report.results == ['second {"a": 1}'] * 3
    assert len(provider.billed("batch")) == len(provider.calls) == 7
    await tidied(fleet, provider)


async def test_answers_that_never_fit_the_schema_are_repeated_no_more_often_than_usual(fleet, provider, start):
    report = await (await start(ANTHROPIC, 1, schema={"type": "object"}))
    assert ([error.code for error in report.errors], len(provider.billed("batch"))) == (["schema"], 3)
    await tidied(fleet, provider)


@BOTH
@pytest.mark.parametrize("budget", [0.12, 0.03])
async def test_waves_fit_the_budget(fleet, provider, start, key, budget):
    """The first budget is twice what the rows cost, and a fraction of their bounds. The second is too small."""
    provider.script = lambda call: Reply(f"label of {row_of(call)}", output_tokens=200)
    run = await start(key, 40, budget=budget, model={"maxOutputTokens": 1000})
    if budget > 0.1:
        await finished(fleet, provider, run, 40)
        assert len(provider.billed("batch")) == 40
    else:
        report = await run
        assert 0 < report.done < 40
        assert (report.failed, report.over_budget) == (0, len(report.errors))
        assert report.cost == pytest.approx(float(provider.cost(*RATES)))
        await tidied(fleet, provider)
    assert len(provider.batches) > 2
    assert budget * 0.4 < provider.cost(*RATES) <= budget


async def test_under_a_tight_budget_later_waves_get_a_trial_cap_and_a_long_answer_is_still_whole(
    fleet, provider, start
):
    provider.script = lambda call: Reply(f"label of {row_of(call)}", output_tokens=3000 if call.prompt == "r59" else 5)
    report = await (await start(ANTHROPIC, 60, budget=0.9))
    assert report.results == [f"label of {row}" for row in rows(60)]
    assert len(provider.billed("batch")) == len(provider.calls)
    assert len(provider.batches[0].lines) < 15 < len(provider.batches[1].lines)
    assert report.cost == pytest.approx(float(provider.cost(*RATES)))
    await tidied(fleet, provider)


async def test_lines_leave_half_of_a_day_to_other_requests(fleet, provider, start):
    provider.runs_batches = False
    run = await start(CHAT, 10, model={"maxOutputTokens": 1000}, settings={"maxCostPerDay": 0.08}, tenant="acme")
    await in_status(fleet, "sent")
    assert len(provider.batches[0].lines) < 6
    assert await fleet.client.run("agent", "other", parent="else") == "label of other"
    provider.calls.clear()
    provider.runs_batches = True
    provider.end(provider.batches[0])
    await finished(fleet, provider, run, 10)


async def test_fewer_lines_are_sent_once_the_providers_queue_has_refused_them(fleet, provider, start):
    provider.queued_tokens = 30
    await finished(fleet, provider, await start(CHAT, 9), 9)
    assert (provider.batches[0].status, len(provider.billed("batch"))) == ("failed", 9)


@BOTH
async def test_a_provider_that_refuses_batches_gets_other_calls(fleet, provider, start, key):
    provider.faults["create"] = [404]
    await finished(fleet, provider, await start(key, 3), 3)
    assert provider.batches == []


@BOTH
async def test_a_batch_that_cannot_be_read_for_a_day_is_held_as_unconfirmed(fleet, provider, start, key):
    provider.runs_batches, provider.faults["poll"] = False, [500] * 1000
    run = await start(key, 2, by="3d", budget=1)

    async def trouble():
        return [each.trouble for each in await in_status(fleet, "sent") if each.trouble]

    assert "500" in (await eventually(trouble))[0]
    fleet.advance(27 * HOUR)
    report = await run
    assert report.ok
    assert report.usage.unconfirmed.cost > 0 == report.usage.reserved.cost
    await eventually(lambda: not fleet.redis.exists("dispatch:provider-batches"))


@BOTH
async def test_a_batch_that_is_gone_for_the_key_that_made_it_is_given_up_in_a_minute(fleet, provider, start, key):
    """So it is when Redis has lost the writes with which the batch was collected, and it has been deleted since."""
    provider.runs_batches, provider.faults["poll"] = False, [404] * 1000
    run = await start(key, 2, budget=1)
    await provider.reached("poll", 2)
    fleet.advance(MINUTE)
    report = await asyncio.wait_for(run, 30)
    assert report.ok
    assert report.usage.unconfirmed.cost > 0 == report.usage.reserved.cost


async def test_a_batch_that_is_hidden_from_another_key_is_waited_for(fleet, provider, start, monkeypatch):
    monkeypatch.setitem(fleet.env, "BATCH_KEY", "first")
    monkeypatch.setenv("BATCH_KEY", "first")
    provider.runs_batches = False
    run = await start(CHAT, 2, model={"apiKeyEnv": "BATCH_KEY"})
    await in_status(fleet, "sent")
    monkeypatch.setenv("BATCH_KEY", "second")
    await provider.reached("poll", provider.steps.count("poll") + 3)
    for _ in range(2):
        fleet.advance(HOUR)
        await provider.reached("poll", provider.steps.count("poll") + 1)
    monkeypatch.setenv("BATCH_KEY", "first")
    provider.end(provider.batches[0])
    fleet.advance(MINUTE)
    await finished(fleet, provider, run, 2)


@BOTH
async def test_a_stop_cancels_the_batch_and_saves_what_it_had_finished(fleet, provider, start, key):
    provider.runs_batches = False
    run = await start(key, 5)
    await in_status(fleet, "sent")
    provider.work(provider.batches[0], 2)
    run.cancel()
    await asyncio.wait([run])
    assert (provider.batches[0].status, len(provider.calls)) == ("cancelled", 2)
    provider.runs_batches = True
    report = await (await start(key, 5))
    assert report.ok
    assert Counter(map(row_of, provider.billed("batch"))) == Counter(rows(5))
    await tidied(fleet, provider)


@BOTH
async def test_a_cancel_still_charges_what_was_billed_even_past_retention(fleet, provider, start, key):
    provider.runs_batches = provider.cancels_at_once = False
    run = await start(key, 5, parent="job", budget=5, settings={"unreadRetentionMs": 1, "resultRetentionMs": 1})
    await in_status(fleet, "sent")
    provider.work(provider.batches[0], 2)
    await fleet.client.cancel_request("job")
    await provider.reached("cancel")
    await fleet.store.maintenance.forget()
    provider.end(provider.batches[0])
    report = await run
    assert (report.done, report.cost) == (0, pytest.approx(float(provider.cost(*RATES))))
    await tidied(fleet, provider)
    usage = await fleet.client.usage("job")
    assert (usage.cost, usage.reserved.cost) == (pytest.approx(float(provider.cost(*RATES))), 0)
    assert len(provider.calls) == 2


async def test_erasing_a_tenant_cancels_and_deletes_its_batch_and_keeps_the_charge(fleet, provider, start):
    provider.runs_batches = False
    run = await start(CHAT, 4, tenant="acme")
    await in_status(fleet, "sent")
    provider.work(provider.batches[0], 2)
    await fleet.client.erase(tenant="acme")
    await asyncio.gather(run, return_exceptions=True)
    await tidied(fleet, provider)
    assert (provider.batches[0].status, await fleet.client.tasks()) == ("cancelled", [])
    assert (await fleet.client.tenant("acme")).day.cost == pytest.approx(float(provider.cost(*RATES)))


async def test_concurrency_binds_the_ordinary_calls_and_not_the_lines(fleet, provider, start):
    provider.runs_batches = False
    run = await start(ANTHROPIC, 12, max_concurrency=2)
    (seen,) = await in_status(fleet, "sent")
    provider.script = lambda call: Reply(f"label of {row_of(call)}", hold=True)
    fleet.advance(5 * HOUR + 50 * MINUTE)
    await provider.until(lambda: len(provider.calls) >= 2)
    assert (seen.lines, len(await fleet.client.tasks(waiting_on="provider_batch"))) == (12, 10)
    provider.script = lambda call: f"label of {row_of(call)}"
    provider.release()
    await finished(fleet, provider, run, 12)


async def test_steps_that_come_back_from_a_batch_leave_room_in_the_queue_for_other_work(fleet, provider, start):
    provider.runs_batches = False
    limits = {"maxConcurrent": 1, "maxQueueDepth": 4}
    run = await start(ANTHROPIC, 12, settings=limits)
    await in_status(fleet, "sent")
    provider.script = lambda call: Reply(f"label of {row_of(call)}", hold=True)
    fleet.advance(5 * HOUR + 50 * MINUTE)
    await provider.until(lambda: provider.calls)
    other = await fleet.client.dispatch("agent", "urgent", parent="else", priority=-1)
    assert (await fleet.client.status()).pools[0].waiting == 3
    provider.script = lambda call: f"label of {row_of(call)}"
    provider.release()
    assert ((await run).ok, provider.calls[1].prompt) == (True, other.prompt)
    await tidied(fleet, provider)


async def test_the_pages_of_a_long_job_share_its_budget_and_its_waves(fleet, provider, start, monkeypatch):
    monkeypatch.setattr("dispatcher.batches.map.PAGE_ITEMS", 6)
    monkeypatch.setattr("dispatcher.batches.map._BATCHED_PAGE_ITEMS", 6)
    await finished(fleet, provider, await start(CHAT, 20, budget=0.06, model={"maxOutputTokens": 1000}), 20)
    assert len(provider.billed("batch")) == 20
    assert max(len(batch.lines) for batch in provider.batches) <= 6


@BOTH
async def test_an_erasure_cancels_the_batch_pays_for_it_and_has_the_provider_delete_it(fleet, provider, start, key):
    provider.runs_batches = provider.cancels_at_once = False
    run = await start(key, 5, parent="job", prompt="SECRET")
    await in_status(fleet, "sent")
    provider.work(provider.batches[0], 2)
    erasing = asyncio.create_task(fleet.client.erase(parent="job"))
    await provider.reached("cancel")
    assert not erasing.done() and keys_with(fleet, "SECRET")
    provider.end(provider.batches[0])
    await eventually(lambda: fleet.advance(MINUTE) or erasing.done())  # until the next poll
    assert (await erasing).done
    assert (keys_with(fleet, "SECRET", "label of"), provider.kept, len(provider.calls)) == (set(), [], 2)
    usage = await fleet.client.usage("job")
    assert (usage.cost, usage.reserved.cost) == (pytest.approx(float(provider.cost(*RATES))), 0)
    with pytest.raises(NotFoundError):
        await run


async def test_a_pause_holds_the_next_batch(fleet, provider, start):
    provider.runs_batches = False
    run = await start(CHAT, 2)
    await in_status(fleet, "sent")
    await fleet.client.pause(CHAT)
    provider.runs_batches = True
    provider.end(provider.batches[0], "expired")
    await tidied(fleet, provider)
    await eventually(lambda: fleet.redis.zcard(f"dispatch:waiters:{CHAT}") == 2)
    await fleet.client.resume(CHAT)
    await finished(fleet, provider, run, 2)
    assert len(provider.billed("batch")) == 2


@pytest.mark.parametrize("role", [{"model": {"batch": False}}, {"agent": {"permission": {"allow": ["Read"]}}}])
async def test_it_says_when_steps_cannot_go_into_a_batch(fleet, provider, start, role):
    report = await finished(fleet, provider, await start(ANTHROPIC, 2, **role), 2)
    assert provider.batches == []
    assert sum("cannot go into" in notice for notice in report.notices) == 1


@BOTH
async def test_an_estimate_gives_the_cost_of_each_way(fleet, provider, start, key):
    estimate = (await (await start(key, 12, estimate=True, sample_size=4))).estimate
    assert len(provider.billed("")) == 4
    assert list(estimate.ways) == ["batch", *(["flex"] if key == CHAT else []), "ordinary"]
    before = provider.cost(*RATES)
    await (await start(key, 12))
    assert estimate.ways["batch"].low <= provider.cost(*RATES) - before <= estimate.ways["batch"].high
    assert estimate.ways["ordinary"].expected == pytest.approx(2 * estimate.ways["batch"].expected, rel=0.01)
    await tidied(fleet, provider)


@pytest.mark.parametrize("by", ["6", "soon", "0h", "-1h", "1h and a bit", 6, "99999999d", timedelta(0)])
async def test_a_deadline_needs_a_length_and_a_unit(fleet, by):
    with pytest.raises(InvalidInputError, match="such as 6h"):
        await fleet.client.map("echo", ["a"], out=fleet.folder / "out.jsonl", by=by)


@pytest.mark.slow
@BOTH
async def test_a_worker_that_is_killed_at_each_step_bills_no_row_twice(fleet, provider, key):
    agent_role(fleet, provider, key, agent=NO_TOOLS, model=MODEL, **ROOMY)
    steps = [*(["upload"] if key == CHAT else []), "create", "poll", "results", "delete"]
    provider.faults |= {step: ["hang"] for step in steps}
    worker = await fleet.worker()
    run = asyncio.create_task(fleet.client.map("agent", rows(5), out=fleet.folder / "out.jsonl", by="6h"))
    for count in range(1, len(steps) + 1):
        await provider.until(lambda count=count: len(set(steps) & set(provider.steps)) == count, 60)
        os.kill((await worker.logged("worker ready", count))["pid"], signal.SIGKILL)
    await finished(fleet, provider, run, 5)
    assert len(provider.batches) == 1


async def test_a_deploy_keeps_a_batchs_answers_as_those_of_the_old_version(fleet, provider):
    provider.runs_batches = False
    agent_role(fleet, provider, CHAT, agent={"prompt": "The old prompt."}, model=MODEL, **SETTINGS)
    async with running_worker(load_role(fleet.folder, env=fleet.env), fleet.url, fleet.namespace):
        run = asyncio.create_task(fleet.client.map("agent", rows(3), out=fleet.folder / "out.jsonl", by="6h"))
        await in_status(fleet, "sent")
    agent_role(fleet, provider, CHAT, agent={"prompt": "The new prompt."}, model=MODEL, **SETTINGS)
    async with running_worker(load_role(fleet.folder, env=fleet.env), fleet.url, fleet.namespace):
        provider.runs_batches = True
        provider.end(provider.batches[0])
        await finished(fleet, provider, run, 3)
        with pytest.raises(ConflictError, match="3 of"):
            await fleet.client.map("agent", rows(3), out=fleet.folder / "out.jsonl")


MAP = ["map", "agent", "--items", "rows.txt", "--out", "out.jsonl", "--by", "6h", "--json"]
ALONE = {"ROLEBOX_DISPATCH_REDIS_URL": ""}


def results(fleet):
    return [json.loads(line)["result"] for line in (fleet.folder / "out.jsonl").read_text().splitlines()]


async def test_the_rerun_of_a_killed_command_collects_its_batch_by_the_new_deadline(fleet, provider, serve):
    await serve(CHAT, model=MODEL, **SETTINGS)
    (fleet.folder / "rows.txt").write_text("\n".join(rows(5)))
    provider.runs_batches = False
    first = await fleet.spawn(*MAP)
    await in_status(fleet, "sent")
    await first.kill()
    provider.work(provider.batches[0], 2)
    run = fleet.client.map("agent", fleet.folder / "rows.txt", out=fleet.folder / "out.jsonl", by="1s")
    await finished(fleet, provider, run, 5)
    assert (len(provider.batches), len(provider.billed("batch"))) == (1, 2)


@pytest.mark.slow
async def test_a_rerun_adopts_the_batch_of_a_killed_stack_of_its_own(fleet, provider):
    agent_role(fleet, provider, ANTHROPIC, model=MODEL, maxCostPerDay=10)
    (fleet.folder / "rows.txt").write_text("\n".join(rows(5)))
    provider.faults["create"] = ["hang"]
    first = await fleet.spawn(*MAP, env=ALONE)
    await provider.reached("create")
    kill_tree(first.pid)
    await first.exited()
    rerun = await fleet.cli(*MAP, env=ALONE)
    assert (rerun.returncode, results(fleet)) == (0, [f"label of {row}" for row in rows(5)]), rerun.stderr
    assert (len(provider.batches), Counter(map(row_of, provider.billed("batch")))) == (1, Counter(rows(5)))
    report = json.loads(rerun.stdout)
    assert report["cost"] == report["saved"]["tier"] == pytest.approx(float(provider.cost(*RATES)))
    assert provider.kept == []


@pytest.mark.slow
async def test_a_batch_that_is_lost_with_its_redis_still_counts_against_the_budget(fleet, provider, serve):
    agent_role(fleet, provider, CHAT, model=MODEL | {"maxOutputTokens": 1000})
    (fleet.folder / "rows.txt").write_text("\n".join(rows(2)))
    provider.runs_batches = False
    first = await fleet.spawn(*MAP, "--budget", 1, env=ALONE)
    await provider.reached("poll", 2)
    kill_tree(first.pid)
    await first.exited()
    shutil.rmtree(fleet.folder / ".out.jsonl.redis")
    await serve(CHAT, model=MODEL, **SETTINGS)
    report = await fleet.client.map("agent", fleet.folder / "rows.txt", out=fleet.folder / "out.jsonl", budget=1)
    assert report.ok
    assert report.usage.unconfirmed.cost > 2 * 1000 * RATES[1] / 2 / 1e6


APP = """
import asyncio
from dispatcher import App

app = App(models={models})
label = app.agent("label", model="{key}", prompt="Label it.")

if __name__ == "__main__":
    assert asyncio.run(label.map({rows}, out="out.jsonl", by="6h", budget=5)).ok
"""
LOCAL = """
from dispatcher import SyncDispatcher

with SyncDispatcher.local() as d:
    assert d.map("agent", {rows}, out="out.jsonl", by="6h", budget=5).ok
"""


def program(fleet, provider, kind):
    """Gives a function that starts a program which runs `map` with no fleet."""
    agent_role(fleet, provider, CHAT, model=MODEL)
    (fleet.folder / "rows.txt").write_text("\n".join(rows(5)))
    app = APP.format(models={CHAT: MODEL | {"baseUrl": provider.url}}, key=CHAT, rows=rows(5))
    (fleet.folder / "app.py").write_text(app)
    arguments = {
        "file": ["app.py"],
        "notebook": ["-c", app],
        "local": ["-c", LOCAL.format(rows=rows(5))],
        "no server": ["-m", "dispatcher", *MAP],
    }[kind]
    env = fleet.env | ALONE | ({"PATH": ""} if kind == "no server" else {})
    return partial(asyncio.create_subprocess_exec, sys.executable, *arguments, cwd=fleet.folder, env=env)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "step"), [("file", "create"), ("notebook", "create"), ("local", "results"), ("no server", "delete")]
)
async def test_no_row_is_billed_twice_after_a_kill_on_any_stack_of_its_own(fleet, provider, kind, step):
    run, provider.faults[step] = program(fleet, provider, kind), ["hang"]
    first = await run()
    try:
        await provider.reached(step)
    finally:
        kill_tree(first.pid)
        await first.wait()
    assert (await (await run()).wait(), results(fleet)) == (0, [f"label of {row}" for row in rows(5)])
    assert (len(provider.batches), Counter(map(row_of, provider.billed()))) == (1, Counter(rows(5)))
    assert (provider.kept, list(fleet.folder.glob(".out.jsonl*"))) == ([], [])


@pytest.mark.slow
async def test_the_stack_of_a_job_has_the_limits_that_were_set_on_the_first_and_runs_no_schedule(tmp_path):
    (tmp_path / "jobs.py").write_text(JOBS)
    subagents = [{"name": name, "handler": f"jobs.py:{name}"} for name in ("pay", "look")]
    role = {"name": "r", "subagents": subagents, "schedules": {"tick": {"subagent": "pay", "everyMs": HOUR}}}
    (tmp_path / "role.yaml").write_text(json.dumps(role))
    async with Dispatcher.local(tmp_path) as d:
        job = partial(d.map, "look", ["a"], out=tmp_path / "out.jsonl", by="6h")
        await d.set_config({"maxCostPerRequest": 3})
        await d.set_tenant("acme", cost_per_day=2)
        assert (await job(tenant="acme")).results == ["3.0 2.0 0"]
        assert len(await d.schedules()) == 1
        for option in ({"parent": "mine"}, {"attended": True}):
            with pytest.raises(InvalidInputError, match="No other call can reach that stack"):
                await job(**option)
        async with Dispatcher(d._url) as other:
            with pytest.raises(InvalidInputError, match="a rerun would pay"):
                await other.map("look", ["a"], out=tmp_path / "other.jsonl", by="6h")


JOBS = """
from dispatcher import Dispatcher

def pay(ctx): ...

async def look(ctx):
    async with Dispatcher() as d:
        limit, tenant = (await d.config()).settings.max_cost_per_request, await d.tenant("acme")
        return f"{limit} {tenant.cost_per_day} {len(await d.schedules())}"
"""


async def test_a_deadline_needs_an_output_file():
    label = App().agent("label", model=CHAT)
    with pytest.raises(InvalidInputError, match=r"by= needs out=.*pay for them again"):
        await label.map(["a"], by="6h")
