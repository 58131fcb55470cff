"""`map` never loses a paid result: not to an estimate, a changed prompt, a shorter list of items, or Ctrl-C."""

import asyncio
import json
import signal
from pathlib import Path

import pytest

from dispatcher import ConflictError
from tests.batches.handlers import stages
from tests.support.agents import agent_role
from tests.support.fleet import eventually
from tests.support.provider import Provider, Reply


@pytest.fixture(autouse=True)
def in_the_workspace(fleet, monkeypatch):
    monkeypatch.chdir(fleet.folder)


def lines(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def files():
    return {path.name: path.read_bytes() for path in Path().glob("*out.*")}


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv"])
async def test_an_estimate_changes_no_finished_line(fleet, start, out):
    await start()
    job = {"items": list("xyz"), "out": out, "stages": stages("a")}
    await fleet.client.map("work", **job)
    before = files()
    for change in (
        {"stages": stages("b")},
        {"stages": stages("c"), "retry": "changed"},
        {"stages": stages("a", "b")},
        {"items": ["x", "new"]},
        {"fresh": True},
    ):
        with pytest.raises(ConflictError, match="an estimate never does; give it another out"):
            await fleet.client.map("work", **job | change, estimate=True)
        assert files() == before
    more = job | {"items": list("xyzuv"), "stages": stages("b"), "keep": True}
    report = await fleet.client.map("work", **more, estimate=True, sample_size=1)
    assert (report.results[:3], report.done, len(fleet.untold("call"))) == (["(a x)", "(a y)", "(a z)"], 4, 4)


async def test_a_changed_prompt_asks_what_to_keep(fleet, start):
    await start()
    for name in ("same.txt", "edited.txt"):
        Path(name).write_text("one")
    job = {"subagent": "work", "items": ["x", Path("same.txt"), Path("edited.txt")], "out": "out.jsonl"}
    await fleet.client.map(**job, prompt="a {item}")
    Path("edited.txt").write_text("two")
    before = files()
    with pytest.raises(ConflictError, match=r"2 of the results .*the prompt.*keep=True.*retry='changed'.*fresh=True"):
        await fleet.client.map(**job, prompt="b {item}")
    assert (files(), len(fleet.untold("call"))) == (before, 3)

    kept = await fleet.client.map(**job, prompt="b {item}", keep=True)
    assert kept.results == ["(a x)", "(a same.txt)", "(b edited.txt)"]
    for prompt, count in ("b {item}", 2), ("a {item}", 1):  # each line still knows its own prompt
        with pytest.raises(ConflictError, match=f"{count} of the results"):
            await fleet.client.map(**job, prompt=prompt)
    redone = await fleet.client.map(**job, prompt="b {item}", retry="changed")
    assert (redone.results, len(fleet.untold("call"))) == (["(b x)", "(b same.txt)", "(b edited.txt)"], 6)


async def test_every_output_that_leaves_the_file_is_kept_beside_it(fleet, start):
    await start()
    for items, options in ("xyz", {}), ("xy", {}), ("x", {}), ("x", {"fresh": True, "prompt": "b {item}"}):
        report = await fleet.client.map("work", list(items), out="out.jsonl", **options)
    assert [(each["item"], each["output"]) for each in lines(".out.jsonl.dropped")] == [(n, f"({n})") for n in "zyx"]
    assert report.notices == [".out.jsonl.dropped keeps 1 earlier outputs that no longer apply"]


async def test_the_batch_of_a_killed_run_is_not_thrown_away_for_other_items(fleet, start):
    await start()
    Path("items.txt").write_text("hold\nx")
    process = await fleet.spawn("map", "work", "--items", "items.txt", "-p", "a {item}", "--out", "out.jsonl")
    await fleet.told("held")
    await process.kill()
    fleet.open("a hold")
    job = {"subagent": "work", "out": "out.jsonl", "prompt": "a {item}"}
    with pytest.raises(ConflictError, match="Repeat that run to collect them"):
        await fleet.client.map(items=["hold", "x", "new"], **job)
    for items in ["hold", "x"], ["hold", "x", "new"]:
        assert (await fleet.client.map(items=items, **job)).ok
    assert sorted(fleet.untold("call")) == ["a hold", "a new", "a x"]


async def test_a_changed_subagent_is_noticed_while_its_only_worker_is_still_joining(fleet, monkeypatch):
    subagents = [{"name": "label", "handler": "handlers.py:label"}]
    fleet.role(subagents, handlers="def label(ctx): return 'old'")
    worker = await fleet.worker()
    await fleet.client.map("label", ["x"], out="out.jsonl")
    await worker.stop()
    await fleet.store.configure(lambda config: config, worker="joining")  # listed, with no versions so far
    looks, status = asyncio.Queue(), fleet.client.status
    monkeypatch.setattr(fleet.client, "status", lambda: looks.put_nowait(None) or status())
    rerun = asyncio.create_task(fleet.client.map("label", ["x"], out="out.jsonl"))
    await looks.get(), await looks.get()
    await fleet.store.workers.heartbeat("joining", json.dumps({"pid": 1, "versions": {"label": "1e"}}))
    with pytest.raises(ConflictError, match="label has changed"):
        await rerun
    await fleet.store.call("retire", "joining")


# Ctrl-C


@pytest.mark.parametrize("own_stack", [True, False])
async def test_after_ctrl_c_the_open_calls_finish_and_each_item_is_billed_once(fleet, own_stack):
    items = [f"row {number}" for number in range(60)]
    Path("items.txt").write_text("\n".join(items))
    env = {"ROLEBOX_DISPATCH_REDIS_URL": ""} if own_stack else None
    command = ["map", "agent", "--items", "items.txt", "--out", "out.jsonl", "--concurrency", 45]
    with Provider(lambda call: Reply("ok", hold=True)) as provider:
        limits = {"maxConcurrent": 37, "maxActivePerParent": 37, "syncReservedSlots": 0}
        agent_role(fleet, provider, model={"price": {"input": 1, "output": 1}}, **limits)
        if not own_stack:
            await fleet.worker()
        process = await fleet.spawn(*command, env=env)
        await provider.flying(37)
        process.signal(signal.SIGINT)
        await process.logged("waiting for 37 steps")
        provider.release()
        assert await process.exited() == 130
        assert ([each["state"] for each in lines()], len(provider.calls)) == (["completed"] * 37, 37)

        assert (await fleet.cli(*command, env=env)).returncode == 0
        assert (sorted(call.prompt for call in provider.calls), provider.closed_early) == (sorted(items), 0)
        assert sum(each["cost"] for each in lines()) == pytest.approx(float(provider.bill(1, 1)))


TWO_CALLS = """
    async def twice(ctx):
        for _ in range(2):
            async with ctx.spend(input_tokens=10, cost=0.6):
                pass
"""


async def test_a_stop_does_not_wait_until_tomorrow_for_a_step_that_has_spent_the_day(fleet):
    fleet.role([{"name": "twice", "handler": "handlers.py:twice"}], handlers=TWO_CALLS, maxCostPerDay=1)
    await fleet.worker()
    Path("items.txt").write_text("x")
    process = await fleet.spawn("map", "twice", "--items", "items.txt", "--out", "out.jsonl")
    await eventually(lambda: fleet.client.tasks(waiting_on="tenant_budget"))

    process.signal(signal.SIGTERM)

    await process.exited()
    assert await fleet.client.tasks(state="live") == []


async def test_a_cancelled_call_waits_for_no_step_that_only_waits_and_starts_no_later_stage(fleet, start):
    await start()
    job = {"subagent": "work", "items": ["hold", "x"], "out": "out.jsonl", "stages": stages("a", "b"), "parent": "req"}
    notices = asyncio.Queue()
    run = asyncio.create_task(fleet.client.map(**job, max_concurrency=1, on_notice=notices.put_nowait))
    await fleet.told("held")
    run.cancel()
    assert "waiting for 1 step" in await notices.get()
    fleet.open("a hold")
    await asyncio.wait([run])
    assert (run.cancelled(), [each["stages"] for each in lines()]) == (True, [{"a": "(a hold)"}])

    await fleet.client.pause()
    run = asyncio.create_task(fleet.client.map(**job))

    async def steps_wait():
        return (await fleet.client.usage("req")).live_tasks

    await eventually(steps_wait)
    run.cancel()
    await asyncio.wait([run])
    assert (fleet.untold("call"), await steps_wait()) == (["a hold"], 0)


async def test_a_stopping_batch_ends_by_itself_if_map_is_then_killed(fleet, start):
    await start()
    Path("items.txt").write_text("hold\nx")
    command = ["map", "work", "--items", "items.txt", "-p", "a {item}", "--out", "out.jsonl", "--concurrency", 1]
    process = await fleet.spawn(*command)
    await fleet.told("held")
    process.signal(signal.SIGTERM)
    await process.logged("waiting for 1 step")
    await process.kill()
    fleet.open("a hold")
    batch = await fleet.client.wait(lines(".out.jsonl.journal")[-1]["batch"]["id"])
    assert (batch.state, fleet.untold("call")) == ("cancelled", ["a hold"])
    assert ((await fleet.cli(*command)).returncode, fleet.untold("call")) == (0, ["a hold", "a x"])


async def test_an_orderly_stop_saves_a_tenants_step_and_counts_none_that_waited_at_its_cap_as_failed(fleet, start):
    await start()
    await fleet.client.set_tenant("acme", max_concurrent=1)
    seen = asyncio.Queue()
    job = {"out": "out.jsonl", "stages": stages("a"), "tenant": "acme", "on_progress": seen.put_nowait}
    run = asyncio.create_task(fleet.client.map("work", ["hold", "x", "y"], **job))
    await fleet.told("held")
    await eventually(lambda: fleet.client.tasks(state="pending"))
    run.cancel()
    while (progress := await seen.get()).left == 3:
        pass
    fleet.open("a hold")
    await asyncio.wait([run])
    assert (progress.failed, [each["result"] for each in lines()]) == (0, ["(a hold)"])
