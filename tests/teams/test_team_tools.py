"""The team tools: for a host at the top, for the planner, and for members."""

import json

import pytest

from dispatcher.mcp import Connection
from dispatcher.names import PLANNER
from dispatcher.tools.team import CAPTAIN_TOOLS, limits_line
from tests.support.scripts import by_model, calls_to, last_json, together, use
from tests.support.stage import Stage

TOOLS = {tool.name: tool for tool in CAPTAIN_TOOLS}
PAIR = [{"name": "ada", "subagent": "first"}, {"name": "bob", "subagent": "second"}]


@pytest.fixture
async def stage(server, tmp_path):
    async with Stage(server, tmp_path) as stage:
        await stage.set(idleDebounceMs=1)
        yield stage


def host(stage, request):
    """Calls tools as an MCP host does, and gives each reply's text; a refusal's starts with "refused: "."""
    folders = {"workspace": stage.folder, "cwd": stage.folder}
    caller = Connection(client=stage.client, parent=request, request=request, patience=30, **folders)

    async def call(tool, **arguments):
        reply = await TOOLS[tool].call(caller, arguments)
        return "refused: " * reply.is_error + reply.text

    return call


async def plan(fleet):
    task = await fleet.client.dispatch(PLANNER, "the goal", parent="req")
    return await fleet.client.result(await fleet.client.wait(task.id, 120))


async def test_a_host_runs_a_team_with_the_tools(stage):
    call = host(stage, "p")
    (stage.folder / "notes.txt").write_text("noted")
    await call("team_create", team="audit", members=[{"name": "ada", "subagent": "a"}])
    await call("team_add_member", team="audit", name="bob", subagent="b")
    first = json.loads(await call("team_assign", team="audit", prompt="read", inputs=["notes.txt"]))["task_id"]
    await call("team_assign", team="audit", prompt="check", member="bob", after=[first])
    assert "notes.txt" in (await stage.client._payload(first))["inputs"]
    assert await call("team_send", team="audit", to="ada", message="hurry") == "Sent."
    assert 'wakes "bob"' in await call("team_send", team="audit", to="bob", message="get ready")

    busy = json.loads(await call("team_wait", team="audit", timeout_ms=0))
    assert (busy["live_tasks"], busy["latest_tasks"][1]["waiting_on"]) == (3, "dependency")
    await stage.drain()
    await call("team_remove_member", team="audit", name="bob")
    done = json.loads(await call("team_wait", team="audit"))
    assert done["members"] == [{"name": "ada", "subagent": "a", "state": "idle"}]
    assert [task["state"] for task in done["latest_tasks"]] == ["completed"] * 4
    assert json.loads(await call("team_status")) == {"teams": ["audit"]}
    await call("team_disband", team="audit")
    assert json.loads(await call("team_status")) == {"teams": []}


async def test_a_tool_reaches_nothing_of_another_request(stage):
    theirs = await stage.client.create_team("theirs", parent="q", members={"ada": "a"})
    task = await theirs.assign("work")
    before, call = await theirs.status(), host(stage, "p")
    for tool, arguments in {
        "team_add_member": {"name": "bob", "subagent": "a"},
        "team_remove_member": {"name": "ada"},
        "team_assign": {"prompt": "work"},
        "team_send": {"to": "ada", "message": "hello"},
        "team_status": {},
        "team_wait": {},
        "team_disband": {},
    }.items():
        assert await call(tool, team="theirs", **arguments) == 'refused: team "theirs" is unknown or disbanded'
    assert "is taken: choose another" in await call("team_create", team="theirs")
    assert await theirs.status() == before

    await call("team_create", team="mine")
    assert "unknown or expired" in await call("team_assign", team="mine", prompt="work", after=[task.id])
    assert (await call("team_assign", team="mine", prompt="work", inputs=["../x"])).startswith("refused: ")
    assert json.loads(await call("team_status")) == {"teams": ["mine"]}
    assert json.loads(await call("team_status", team="mine"))["live_tasks"] == 0


@pytest.mark.parametrize(
    ("settings", "limits"),
    [
        ({}, None),
        ({"preset": "conservative", "maxConcurrentMembers": 0}, None),
        ({"maxMembers": 8}, "at most 8 members (maxMembers)"),
        ({"maxConcurrentMembers": 2}, "at most 2 working at once (maxConcurrentMembers)"),
    ],
)
async def test_the_line_states_the_limits_that_were_set_and_no_others(stage, settings, limits):
    await stage.set(**settings)
    assert limits_line(await stage.client.config()) == (f"Each team is limited to {limits}." if limits else "")


async def test_the_captains_prompt_gains_one_line_for_a_limit_and_is_otherwise_the_same(fleet, provider, role):
    provider.release()
    role()
    await fleet.worker()
    await plan(fleet)
    await fleet.client.set_config({"maxMembers": 6, "maxConcurrentMembers": 2})
    await plan(fleet)
    await fleet.client.run("first", "no captain", parent="req")
    await fleet.client.set_config(unset=["maxMembers", "maxConcurrentMembers"])
    await plan(fleet)
    plain, limited, subagent, restored = provider.calls
    line = (
        "Each team is limited to at most 6 members (maxMembers) and at most 2 working at once (maxConcurrentMembers)."
    )
    assert limited.system == f"{plain.system}\n{line}"
    assert restored.body == plain.body
    assert "team" not in (plain.system + subagent.system).lower()
    assert not TOOLS.keys() & subagent.tools.keys()


async def test_the_planner_leads_members_who_write_to_each_other_and_to_it(fleet, provider, role):
    def captain(call):
        if call.step == 0:
            return use("team_create", team="audit", members=PAIR)
        if call.step == 1:
            return use("team_assign", team="audit", member="ada", prompt="look into it")
        if "bob is done" not in call.transcript:
            return use("team_wait", team="audit")
        return "all done" if "disbanded" in call.last else use("team_disband", team="audit")

    provider.script = by_model(
        planner=captain,
        one=[
            together(use("team_send", to="bob", message="see line 7"), use("team_disband", team="audit")),
            "ada is done",
        ],
        two=[together(use("team_send", to="captain", message="line 7 is wrong"), use("team_status")), "bob is done"],
    )
    role(maxConcurrentMembers=1, maxConcurrent=1)
    await fleet.worker()
    assert await plan(fleet) == "all done"

    ada, bob, last = calls_to(provider, "one")[-1], calls_to(provider, "two")[-1], calls_to(provider, "planner")[-1]
    assert 'You are "ada", a member of the team "audit"' in ada.system and 'You are "bob"' in bob.system
    assert ada.tools.keys() & TOOLS.keys() == {"team_send", "team_status"}
    assert "not available to you" in ada.tool_results[1]
    assert 'Message from "ada": "see line 7"' in bob.prompt and bob.arrived_at > ada.ended_at
    assert [member["state"] for member in last_json(bob)["members"]] == ["idle", "working"]
    assert last.transcript.count('Message from "bob": "line 7 is wrong"') == 1
    assert "ada is done" in last.transcript
    assert await fleet.client.teams() == []


HANDLERS = """
from tests.support.gates import gate, tell


async def writer(ctx):
    await ctx.tell("bob", f"{ctx.member} of {ctx.team} was here")
    await ctx.tell("captain", "told bob")
    tell("sent", ctx.attempt)
    await gate("go")


def reader(ctx):
    ctx.tell("captain", ctx.prompt)
"""


async def test_a_handler_that_is_retried_sends_each_message_once(fleet):
    subagents = [{"name": name, "handler": f"handlers.py:{name}"} for name in ("writer", "reader")]
    fleet.role(subagents, handlers=HANDLERS, maxConcurrentMembers=1, leaseMs=2000, idleDebounceMs=50)
    doomed = await fleet.worker()
    team = await fleet.client.create_team("audit", parent="req", members={"ada": "writer", "bob": "reader"})
    await team.assign("work", "ada")
    await fleet.told("sent")
    await doomed.kill()
    await fleet.worker()
    assert await fleet.told("sent") == "2"
    fleet.open("go")
    assert [task.member for task in (await team.wait(60)).tasks] == ["ada", "bob"]
    messages = [n async for n in fleet.client.notifications("req", follow=False) if n.kind == "message"]
    assert [notice.member for notice in messages] == ["ada", "bob"]
    assert 'Message from "ada": "ada of audit was here"' in messages[1].message


async def test_no_tool_leaves_a_task_on_a_board_with_no_member_to_take_it(stage):
    call = host(stage, "p")
    await call("team_create", team="audit")
    assert "has no member" in await call("team_assign", team="audit", prompt="work")
    await call("team_add_member", team="audit", name="ada", subagent="a")
    for prompt in ("taken", "on the board"):
        await call("team_assign", team="audit", prompt=prompt)
    assert "last member" in await call("team_remove_member", team="audit", name="ada")
    assert len(await stage.drain()) == 2
    assert await call("team_remove_member", team="audit", name="ada") == '"ada" is removed.'
