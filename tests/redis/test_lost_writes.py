"""Redis loses writes that it has acknowledged, as in a failover. Here it restarts from an earlier snapshot."""

import asyncio
import json
from dataclasses import replace

import pytest
from pydantic import BaseModel, SecretStr

from dispatcher.client import tasks as client_tasks
from dispatcher.config import load_role
from dispatcher.in_process import running_worker
from dispatcher.store import Store
from dispatcher.store.functions import Functions
from dispatcher.store.workers import Workers
from tests.support.agents import agent_role
from tests.support.fleet import eventually
from tests.support.outages import NO_TIMERS, fleet_on
from tests.support.provider_batches import BatchProvider
from tests.support.servers import RedisServer
from workers.process.worker import run_worker

HANDLERS = """
    from tests.support.gates import gate, tell

    async def parent(ctx):
        child = await ctx.dispatch("child", "end")
        tell("dispatched", ctx.attempt)
        await gate("wait")
        await ctx.wait(child)
        tell("resumed", ctx.attempt)
        await gate("return")

    ended = set()

    async def child(ctx):
        await gate("a again" if "a" in ended and ctx.prompt == "a" else ctx.prompt)
        ended.add(ctx.prompt)
        return ctx.prompt

    async def saver(ctx):
        tell("began", ctx.attempt)
        await gate("save")
        await ctx.checkpoint("first")
        tell("saved", 1)
        await gate("go on")
        if ctx.prompt == "twice":
            await ctx.checkpoint("second")

    async def asker(ctx):
        return await ctx.ask("May I?")

    async def spender(ctx):
        async with ctx.spend(cost=0.6) as spend:
            tell("spending", ctx.attempt)
            await gate("settle")
            spend.settle(cost=0.1)
        tell("settled", ctx.attempt)
        await gate("again")
        async with ctx.spend(cost=0.6):
            pass
"""


@pytest.fixture
async def forgetful(fleet):
    with RedisServer() as server:
        async with fleet_on(server, fleet) as fleet:
            names = ("parent", "child", "spender", "asker", "saver")
            subagents = [{"name": name, "handler": f"handlers.py:{name}", "model": "local/m"} for name in names]
            limits = {"maxConcurrent": 1, "syncReservedSlots": 0, "leaseMs": 60_000}
            fleet.role(subagents, handlers=HANDLERS, **limits | NO_TIMERS)
            await fleet.worker()
            yield fleet


def go_back(fleet):
    fleet.server.kill()
    fleet.server.start()


async def test_a_parent_whose_parking_is_lost_does_not_keep_the_slot_that_its_child_needs(forgetful):
    fleet = forgetful
    task = await fleet.client.dispatch("parent", "", parent="req")
    await fleet.told("dispatched")
    fleet.redis.save()
    fleet.open("wait")
    await eventually(lambda: fleet.client.tasks(subagent="child", state="running"))
    go_back(fleet)
    fleet.open("end"), fleet.open("return")
    task = await fleet.client.wait(task, 30)
    assert (task.state, task.attempts) == ("completed", 1)


async def test_a_parent_whose_resuming_is_lost_does_not_work_on_without_a_slot(forgetful):
    fleet = forgetful
    fleet.open("wait")
    task = await fleet.client.dispatch("parent", "", parent="req")
    await fleet.told("dispatched")
    await eventually(lambda: fleet.client.tasks(subagent="child", state="running"))
    fleet.redis.save()
    fleet.open("end")
    await fleet.told("resumed")
    go_back(fleet)
    await fleet.told("dispatched")  # it has started again
    fleet.open("return")
    assert (await fleet.client.wait(task, 30)).state == "completed"


async def test_a_task_whose_settlement_is_lost_does_not_wait_for_its_own_reservation(forgetful):
    fleet = forgetful
    await fleet.client.set_budget("req", cost=1)
    task = await fleet.client.dispatch("spender", "", parent="req")
    await fleet.told("spending")
    fleet.redis.save()
    fleet.open("settle")
    await fleet.told("settled")
    go_back(fleet)
    fleet.open("again")
    task, usage = await fleet.client.wait(task, 30), await fleet.client.usage("req")
    assert (task.error.code, usage.reserved.cost, usage.cost + usage.unconfirmed.cost) == ("budget_exceeded", 0, 0.6)


async def test_a_map_reads_the_steps_that_take_the_place_of_lost_ones(forgetful):
    fleet, done = forgetful, []
    await fleet.client.set_config({"maxConcurrent": 3})
    options = {"prompt": "{item}", "out": fleet.folder / "out.jsonl", "on_progress": lambda p: done.append(p.done)}
    run = asyncio.create_task(fleet.client.map("child", ["a", "b"], **options))

    async def both_run():
        return len(await fleet.client.tasks(subagent="child", state="running")) == 2

    await eventually(both_run)
    fleet.redis.save()
    fleet.open("a")
    await eventually(lambda: 1 in done)
    go_back(fleet)
    fleet.open("b")  # it ends first now, so it has the place that "a" had in the list of ended steps
    await eventually(lambda: fleet.client.tasks(subagent="child", state="completed"))
    fleet.open("a again")
    assert (await asyncio.wait_for(run, 30)).results == ["a", "b"]


async def test_an_input_whose_upload_is_lost_is_sent_again(stage, monkeypatch):
    store, uploads = stage.client._store, []
    upload = store.stage_blob

    async def lose_the_first(*arguments, **owner):
        uploads.append(digest := await upload(*arguments, **owner))
        if len(uploads) == 1:
            stage.redis.delete(f"dispatch:blob:{digest}", "dispatch:blobs")
        return digest

    monkeypatch.setattr(store, "stage_blob", lose_the_first)
    await stage.client.dispatch("a", "", parent="req", inputs={"notes": "text"})
    assert len(uploads) == 2


@pytest.mark.parametrize("subagent", ["echo", "fail"])
async def test_a_batch_does_not_end_on_steps_that_are_lost_just_before_its_outcome(fleet, monkeypatch, subagent):
    with RedisServer() as server:
        async with fleet_on(server, fleet) as fleet:
            fleet.role(leaseMs=60_000)
            await fleet.publish()
            await fleet.client.pause()
            exchange, outcomes = Workers.exchange, []

            async def go_back_before_the_first_end(self, worker, call, nonce, reports, *more, **named):
                if ends := [each for each in reports if each.claim.task_id == "batch" and each.state]:
                    outcomes.extend(ends)
                    if len(outcomes) == 1:
                        go_back(fleet)
                return await exchange(self, worker, call, nonce, reports, *more, **named)

            monkeypatch.setattr(Workers, "exchange", go_back_before_the_first_end)
            stop, role = asyncio.Event(), load_role(fleet.folder, env=fleet.env)
            worker = asyncio.create_task(run_worker(role, fleet.url, fleet.namespace, stop=stop, grace=0))
            await fleet.client.start_batch(["x"], [{"name": "s", "subagent": subagent}], task_id="batch")
            await eventually(lambda: fleet.client.tasks(child_of="batch"))
            fleet.redis.save()
            await fleet.client.resume()
            await eventually(lambda: outcomes)
            await fleet.client.resume()
            batch = await fleet.client.wait("batch", 30)
            [step] = await fleet.client.tasks(child_of="batch")
            stop.set()
            await worker
            assert step.state == ("completed" if subagent == "echo" else "error")
            assert (len(outcomes), batch.items.done + batch.items.failed) == (2, 1)


@pytest.mark.parametrize("key", ["openai/gpt-5-mini", "anthropic/claude-sonnet-4-6"])
@pytest.mark.parametrize(("lost_before", "bills"), [("settle_rest", 1), ("end_look", 2)])
async def test_a_providers_batch_does_not_end_on_settlements_that_are_lost(fleet, monkeypatch, key, lost_before, bills):
    """The answers are read again. By `end_look` the provider has deleted them, so the calls are made again."""
    call_with, done = Store.call_with, []

    async def lose_the_settlements(self, function, *arguments):
        if function == ("settle_lines", lost_before, None)[len(done)]:
            go_back(fleet) if done else fleet.redis.save()
            done.append(function)
        return await call_with(self, function, *arguments)

    monkeypatch.setattr(Store, "call_with", lose_the_settlements)
    with RedisServer() as server, BatchProvider(lambda call: call.prompt.split()[-1]) as provider:
        async with fleet_on(server, fleet) as fleet:
            model = {"batch": True, "price": {"input": 3, "output": 15}}
            agent_role(fleet, provider, key, model=model, leaseMs=3_600_000, watchdogIntervalMs=50)
            async with running_worker(load_role(fleet.folder, env=fleet.env), fleet.url, fleet.namespace):
                out = fleet.folder / "out.jsonl"
                run = asyncio.create_task(fleet.client.map("agent", ["a", "b"], out=out, by="6h", budget=1))
                await eventually(lambda: len(done) == 2)
                await eventually(lambda: fleet.advance(1000) or run.done())
            report = await run
    assert (report.results, len(provider.billed())) == (["a", "b"], 2 * bills)
    assert (report.usage.reserved.cost, report.usage.unconfirmed.cost > 0) == (0, bills == 2)


class Login(BaseModel):
    password: SecretStr


async def login(ctx):
    return Login(password="sesame")


async def test_a_task_does_not_end_on_a_result_whose_exact_form_is_lost(fleet, monkeypatch):
    call_with, lost = Functions.call_with, []

    async def lose_the_first(self, function, fields, *more):
        if lost or not any("sesame" in str(value) for value in fields.values()):
            return await call_with(self, function, fields, *more)
        fleet.redis.save()
        lost.append(await call_with(self, function, fields, *more))
        go_back(fleet)
        return lost[0]

    monkeypatch.setattr(Functions, "call_with", lose_the_first)
    with RedisServer() as server:
        async with fleet_on(server, fleet) as fleet:
            fleet.role([{"name": "login", "handler": f"{__name__}:login"}], leaseMs=60_000)
            async with running_worker(load_role(fleet.folder, env=fleet.env), fleet.url, fleet.namespace):
                task = await fleet.client.wait(await fleet.client.dispatch("login", "", parent="req"), 30)
                result = await fleet.client.result(task, output_type=Login)
    assert (result.password.get_secret_value(), task.attempts, len(lost)) == ("sesame", 1, 1)


async def test_a_wait_goes_on_if_the_end_that_it_has_seen_is_lost(stage, monkeypatch):
    await stage.add("t")
    await stage.claim()
    running, get, reads = await stage.client.get("t"), stage.client.get, []

    async def cancelled_at_first(task_id):
        reads.append(task_id)
        if len(reads) == 1:  # its worker has yet to let go
            return replace(running, state="cancelled", ended_at=running.started_at)
        if len(reads) == 8:  # after it would have given up on that worker
            await stage.finish("t")
        return await get(task_id)

    monkeypatch.setattr(stage.client, "get", cancelled_at_first)
    monkeypatch.setattr(client_tasks, "_POLL_SECONDS", 0.15)
    assert (await stage.client.wait("t")).state == "completed"


async def test_a_question_whose_answer_is_lost_as_its_task_resumes_is_open_again(forgetful):
    fleet = forgetful
    task = await fleet.client.dispatch("asker", "", parent="req")
    [question] = await eventually(fleet.client.approvals)
    await fleet.client.dispatch("child", "end", parent="other")  # it takes the only slot, so the asker must wait
    await eventually(lambda: fleet.client.tasks(subagent="child", state="running"))
    await fleet.client.answer(question, "yes")
    await eventually(lambda: json.loads(fleet.redis.get(f"dispatch:task:{task.id}")).get("at") == "queue")
    fleet.redis.delete(f"dispatch:asked:{task.id}", *fleet.redis.keys("dispatch:journal:*"))
    fleet.open("end")
    [again] = await eventually(fleet.client.approvals)
    await fleet.client.answer(again, "still yes")
    assert await fleet.client.result(await fleet.client.wait(task, 30)) == "still yes"


@pytest.mark.parametrize("saves", ["once", "twice"])
async def test_a_task_neither_ends_nor_saves_on_top_of_a_checkpoint_that_is_lost(forgetful, saves):
    fleet = forgetful
    task = await fleet.client.dispatch("saver", saves, parent="req")
    await fleet.told("began")
    fleet.redis.save()
    fleet.open("save")
    await fleet.told("saved")
    go_back(fleet)
    fleet.open("go on", "save", "go on")
    task = await fleet.client.wait(task, 30)
    assert (task.state, task.attempts, fleet.untold("began")) == ("completed", 1, ["1"])
