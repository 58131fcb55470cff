"""Every release must open what the earlier ones stored. `python -m tests.deploy.record` makes the dumps."""

import hashlib
import json

import pytest

from dispatcher.store import library
from tests.deploy import dumps
from tests.deploy.dumps import VERSIONS, dump_path
from tests.deploy.record import library_digest
from tests.support.agents import outcome, text_of
from tests.support.fleet import STOCK
from tests.support.provider import Provider


@pytest.fixture(params=sorted(dumps.FOLDER.glob("format-*.json")), ids=lambda path: path.stem)
def stored(request, fleet):
    dumps.load(fleet.redis, request.param.read_text("utf-8"))
    return fleet.client


async def test_ended_work_is_read_whole(stored):
    fenced = await stored.output("fenced")
    assert (fenced.text, fenced.had_fence) == ("kept 東京", True)
    assert (await stored.output("fenced", raw=True)).text == "Notes.\n```result\nkept 東京\n```"
    first = await stored.output("long")
    assert first.text + (await stored.output("long", offset=first.next_offset)).text == "é🙂 x" * 4001
    failed = await stored.get("failed")
    assert failed.state == "error" and "no such page" in failed.error.message
    assert (await stored.output("talk")).text == "Hello, Ada."

    notices = [(notice.task_id, notice.state) async for notice in stored.notifications("ended", follow=False)]
    assert notices == [("fenced", "completed"), ("long", "completed"), ("failed", "error"), ("talk", "completed")]
    usage = await stored.usage("ended")
    assert (usage.limits.cost, usage.sessions) == (5, 4)
    assert usage.cost == (usage.input_tokens + 2 * usage.output_tokens) / 1e6 > 0
    assert usage.by_subagent["agent"] == (await stored.get("talk")).usage


async def test_live_work_is_found_as_it_was_left(stored):
    expected = {
        "running": ("running", None),
        "waiting": ("pending", "model_full"),
        "dependant": ("pending", "dependency"),
        "parked": ("parked", "children"),
        "in-line": ("pending", "session"),
    }
    tasks = [await stored.get(task_id) for task_id in expected]
    assert {task.id: (task.state, task.waiting_on) for task in tasks} == expected
    assert [child.state for child in await stored.children("parked")] == ["completed", "running"]
    assert (await stored.usage("live")).reserved.cost == 0.25
    assert (await stored.batch("batch")).results == ["first item", None, None]
    team = await (await stored.team("audit")).status()
    assert [(member.name, member.state) for member in team.members] == [("ada", "idle"), ("bo", "working")]
    settings = (await stored.config()).describe()["settings"]
    assert (settings["maxConcurrent"]["value"], settings["models.narrow.maxConcurrent"]["value"]) == (10, 1)
    # A producer that sends a task again across an upgrade still gets the same one.
    assert (await stored.dispatch("queued", "urgent", parent="live", task_id="urgent")).priority == -1


async def test_every_stored_task_is_listed_by_its_time(stored):
    tasks = await stored.tasks()
    for time in {task.created_at + later for task in tasks for later in (0, 1)}:
        assert [task.id for task in await stored.tasks(since=time)] == [t.id for t in tasks if t.created_at >= time]


async def test_a_worker_finishes_the_live_work_and_repeats_nothing_that_had_ended(stored, fleet):
    fleet.open("go")
    fleet.advance(11_000)  # past the lease of the worker that was recorded
    await stored.resume()
    with Provider(lambda call: "Ada.") as provider:
        dumps.write_role(fleet, provider)
        await fleet.worker()
        task, text = await outcome(fleet, "What is my name?", parent="ended", session="talk")
    assert (task.state, text) == ("completed", "Ada.")
    (asked,) = [call.transcript for call in provider.calls if call.last == "What is my name?"]
    assert "My name is Ada." in asked and "Hello, Ada." in asked

    async def result(task_id):
        return await text_of(fleet, await stored.get(task_id))

    assert json.loads(await result("running")) == {"checkpoint": {"saved by attempt": 1}, "messages": ["change course"]}
    assert await result("waiting") == "read notes.txt=naïve"
    assert await result("dependant") == "afterwards"
    assert await result("parked") == "first child, hold the second child"
    assert await result("in-line") == "third assignment"
    await stored.wait("batch", 60)
    assert (await stored.batch("batch")).results == ["first item", "hold the second item", "third item"]
    usage = await stored.usage("live")
    assert (usage.cost, usage.unconfirmed.cost) == (0.25, 0.25)  # the retry, and the call that was lost
    assert (usage.reserved.cost, usage.remaining.cost) == (0, 1.5)

    ran = fleet.untold("ran")
    assert ran.index("urgent") < ran.index("read") < ran.index("afterwards")
    assert len(ran) == len(set(ran)) and not any(prompt.startswith("first") for prompt in ran)


async def test_a_model_call_that_was_open_in_format_1_is_unconfirmed_once_its_worker_is_gone(fleet):
    dumps.load(fleet.redis, dumps.dump_path(1).read_text("utf-8"))
    # The recorded `spend` becomes a model call, as that release stored one: its bound is above its estimate.
    estimate = {"input_tokens": 100, "output_tokens": 50, "cost": 100_000_000}
    hold = {"ticket": "84364616a9fa9b36-0:1", "estimate": estimate, "max_output": 50}
    fleet.redis.hset("dispatch:task:running", "hold", json.dumps(hold))
    for key in ("task:running", "budget:request:live", "budget:session:running"):
        fleet.redis.hset(f"dispatch:{key}", mapping={"reserved_input_tokens": 300, "reserved_output_tokens": 50})

    usage = await fleet.client.usage("live")
    assert (usage.reserved.input_tokens, usage.reserved.cost, usage.cost) == (300, 0.25, 0)
    await fleet.store.workers.retire("worker-1")
    usage = await fleet.client.usage("live")
    assert (usage.input_tokens, usage.output_tokens, usage.cost, usage.reserved.cost) == (0, 0, 0, 0)
    assert (usage.unconfirmed.input_tokens, usage.unconfirmed.cost, usage.remaining.cost) == (300, 0.25, 1.75)


@pytest.mark.parametrize("stored", [dumps.dump_path(2)], ids=["format-2"], indirect=True)
async def test_tenants_delays_pauses_and_transcripts_are_found_as_they_were_left(stored):
    acme, paid = await stored.tenant("acme"), await stored.get("paid")
    assert (acme.weight, acme.day.limit) == (2, 3)
    assert acme.day.cost == paid.usage.cost > 0
    assert [entry.kind for entry in await stored.transcript(paid)] == ["prompt", "model_call"]
    waiting = await stored.tasks(tenant="acme", state="pending")
    assert {task.id: task.waiting_on for task in waiting} == {"delayed": "delay", "held": "paused"}


CHILDREN = """
    async def parent(ctx):
        first = await ctx.dispatch("echo", "1", task_id="first")
        await ctx.dispatch("echo", "2", schema={"type": "integer"}, after="first", inputs={"a.txt": "a"})
        await ctx.dispatch("echo", "3", output_type=int, after=[first], session=first)
"""


async def test_children_get_the_ids_under_which_an_earlier_release_stored_them(fleet):
    """Otherwise a parent that was unfinished at an upgrade would run its children again."""
    fleet.role([*STOCK, {"name": "parent", "handler": "handlers.py:parent"}], handlers=CHILDREN)
    await fleet.worker()
    parent = await fleet.client.wait(await fleet.client.dispatch("parent", "", parent="p", task_id="top"))

    def sha256(text):
        return hashlib.sha256(text.encode()).hexdigest()

    def child_id(*content):
        return sha256(sha256(json.dumps(["top", parent.sequence, content])) + ":1")[:20]

    assert {child.id for child in await fleet.client.children(parent)} == {
        "first",
        child_id("echo", "2", [["a.txt", sha256("a")]], [None, {"type": "integer"}, "first", None]),
        child_id("echo", "3", None, ["first", '{"type": "integer"}', ["first"], None]),
    }


def test_the_lua_does_not_change_without_a_new_version():
    recorded = json.loads(VERSIONS.read_text())
    assert recorded.get(str(library.VERSION)) == library_digest(), (
        "A server keeps its library until a higher version comes. "
        "Raise VERSION in dispatcher/store/library.py, then run `python -m tests.deploy.record`."
    )
    assert max(map(int, recorded)) == library.VERSION


def test_every_stored_format_has_a_dump():
    assert all(dump_path(number).exists() for number in range(1, library.FORMAT + 1))
