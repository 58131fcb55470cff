"""Which subagents an agent can start, and which tools a batch's step gets, on default settings."""

import json
import sys
from pathlib import Path

import pytest

from dispatcher import ConfigError, Item
from dispatcher.config import load_role
from dispatcher.mcp import Connection
from dispatcher.names import PLANNER
from dispatcher.tools.tasks import send_message
from tests.support.agents import NO_TOOLS, outcome
from tests.support.folders import write_files
from tests.support.scripts import together, use

READING = {"Read", "Grep", "Glob"}
DISPATCHING = {"dispatch", "dispatch_output", "dispatch_wait", "dispatch_cancel"}
REPORT = {"name": "report", "handler": "tests.support.handlers:echo", "model": "plain"}
HANDLERS = """
def lookup() -> str:
    "Look it up."

async def fan_out(ctx):
    await ctx.orchestrate(["row"], [{"name": "s", "subagent": "agent"}], cwd=ctx.prompt or None)
"""


def agent(name, *nested, **keys):
    return {"name": name, "subagents": list(nested), **keys}


def calls_in_prompt(call):
    """Makes the tool calls that the prompt lists, and answers with their replies."""
    if not call.prompt.startswith("["):
        return "done"
    if call.tool_results:
        return json.dumps(call.tool_results)
    return together(*(use(tool, **arguments) for tool, arguments in json.loads(call.prompt)))


async def replies(fleet, subagent, *calls, **options):
    return json.loads((await outcome(fleet, json.dumps(calls), subagent, **options))[1])


def start(subagent):
    return "dispatch", {"subagent": subagent, "prompt": "globex"}


async def test_an_agent_starts_only_what_is_nested_under_it_or_named_for_it(fleet, provider, serve):
    provider.script = calls_in_prompt
    web, api = agent("web", agent("tester", agent("linter"))), agent("api", agent("tester"), canStart="Report")
    await serve(others=[REPORT, web, api, agent("all", canStart=["*"])])
    names = ["report", "web", "tester", "web--tester", "api--tester", "linter", "@delegate"]

    async def started_by(subagent):
        told = await replies(fleet, subagent, *map(start, names), parent=subagent, tenant="acme")
        children = await fleet.client.tasks(request=subagent)
        assert sum("completed" in reply for reply in told) == len(children) - 1
        return {task.subagent for task in children if task.nested}, provider.calls[-1].tools

    started, tools = await started_by("agent")
    assert (started, tools.keys()) == (set(), READING)
    started, tools = await started_by("web")
    assert (started, tools.keys()) == ({"web--tester", "linter"}, READING | DISPATCHING)
    assert tools["dispatch"]["description"].endswith("Subagents:\n- web--tester\n- linter")
    assert (await started_by("api"))[0] == {"report", "api--tester"}
    for subagent in ("all", PLANNER):
        assert (await started_by(subagent))[0] == {"report", "web", "web--tester", "api--tester", "linter"}


async def test_no_other_tool_starts_a_subagent_that_dispatch_would_not(fleet, provider, serve):
    provider.script = calls_in_prompt
    tools = {"permission": {"allow": ["*"], "deny": ["delegate"]}, "subagents": [agent("own")]}
    await serve(agent=tools, others=[REPORT], workerModel="local/m")
    ended, _ = await outcome(fleet, "earlier", "report")
    await fleet.client.create_team("theirs", parent="req", members={"ada": "report"})

    def ways(subagent, task_id, team):
        return [
            ("orchestrate", {"items": ["x"], "stages": [{"name": "s", "subagent": subagent}]}),
            ("team_create", {"team": "new", "members": [{"name": "bo", "subagent": subagent}]}),
            ("team_add_member", {"team": team, "name": "cy", "subagent": subagent}),
            ("team_assign", {"team": team, "prompt": "x"}),
            ("team_assign", {"team": team, "prompt": "x", "member": "ada"}),
            ("team_send", {"team": team, "to": "ada", "message": "x"}),
            ("send_message", {"task_id": task_id, "message": "x"}),
        ]

    unnamed = "orchestrate", {"items": ["x"], "stages": [{"name": "s"}]}
    *told, last = await replies(fleet, "agent", *ways("report", ended.id, "theirs"), unnamed)
    assert [reply for reply in told if "can start" not in reply and "cannot start" not in reply] == []
    assert "Name a subagent" in last
    assert [task.subagent for task in await fleet.client.tasks()] == ["agent", "report"]

    own, _ = await outcome(fleet, "earlier", "own")
    await fleet.client.create_team("mine", parent="req", members={"ada": "own"})
    told = await replies(fleet, "agent", *ways("own", own.id, "mine"))
    assert [reply for reply in told if "can start" in reply or "cannot start" in reply] == []
    assert (await fleet.client.count(subagent="own")).total >= 5


async def test_a_message_does_not_wake_a_task_that_ends_while_it_is_on_its_way(stage, monkeypatch, tmp_path):
    await stage.add("theirs")
    await stage.claim()
    folders = {"workspace": tmp_path, "cwd": tmp_path}
    caller = Connection(client=stage.client, parent="p", request="p", patience=1, startable=[], **folders)

    async def reach_and_end(task_id):
        live = await stage.client.get(task_id)
        await stage.finish(task_id)
        return live

    monkeypatch.setattr(caller, "reach", reach_and_end)
    reply = await send_message.call(caller, {"task_id": "theirs", "message": "globex"})
    assert (reply.is_error, (await stage.client.count()).total) == (True, 1)
    assert "you cannot start its subagent" in reply.text


@pytest.mark.parametrize(
    ("subagents", "top", "message"),
    [
        ([agent("a", canStart=["reprot"]), REPORT], {}, "subagent a: canStart: .*report"),
        ([agent("a", agent("x"), canStart="x"), agent("b", agent("x"))], {}, "any of a--x, b--x"),
        ([REPORT | {"canStart": "report"}], {}, "canStart is for an agent"),
        ([REPORT], {"canStart": "report"}, "canStart belongs to a subagent"),
    ],
)
def test_a_can_start_that_cannot_be_meant_is_refused(tmp_path, subagents, top, message):
    (tmp_path / "role.yaml").write_text(json.dumps({"subagents": subagents, **top}))
    with pytest.raises(ConfigError, match=message):
        load_role(tmp_path, env={})


async def test_a_row_gets_only_the_tools_that_the_role_names(fleet, provider, serve, monkeypatch):
    write_files(fleet.folder, {"sub/note.txt": "noted", "rows.jsonl": '"row"\n'})
    docs = {"docs": {"command": [sys.executable, str(Path(__file__).parents[1] / "support/docs_server.py")]}}
    role = fleet.role
    monkeypatch.setattr(fleet, "role", lambda *a, top, **k: role(*a, top=top | {"mcp": docs}, **k))
    others = [
        agent("named", permission={"allow": ["Grep", "docs_lookup"]}, pythonTools="handlers.py:lookup"),
        {"name": "fan-out", "handler": "handlers.py:fan_out"},
    ]
    await serve(agent={"subagents": [agent("nested", **NO_TOOLS)]}, others=others, handlers=HANDLERS)

    async def tools_after(work):
        before = len(provider.calls)
        await work
        (call,) = (call for call in provider.calls[before:] if "You are the planner" not in call.system)
        return call.tools.keys()

    def step(item, subagent="agent", **options):
        stages = [{"name": "s", "subagent": subagent}]
        return tools_after(fleet.client.orchestrate([item], stages, parent=str(len(provider.calls)), **options))

    provider.script = calls_in_prompt
    usual = await tools_after(outcome(fleet))
    assert usual >= READING | DISPATCHING | {"docs_lookup"}
    assert await step({"text": "Read sub/note.txt", "cwd": "sub", "inputs": ["sub/note.txt"]}) == set()
    assert await step("row", "named") == {"Grep", "docs_lookup", "lookup"}
    for item in (fleet.folder / "sub/note.txt", Item("row", cwd="sub"), Item("row", cwd=".")):
        assert await step(item) == usual
    assert await step("row", cwd=".") == usual

    for cwd, expected in (("", set()), (".", usual)):
        assert await tools_after(outcome(fleet, cwd, "fan-out")) == expected
        orchestrate = "orchestrate", {"items": [{"cwd": cwd}], "stages": [{"name": "s", "subagent": "agent"}]}
        orchestrate[1]["stages"][0]["prompt"] = "row"
        assert await tools_after(replies(fleet, PLANNER, orchestrate)) == expected
        command = ["map", "agent", "--items", "rows.jsonl", "--out", f"{len(cwd)}.jsonl"]
        assert await tools_after(fleet.cli(*command, *(["--workspace", cwd] if cwd else []))) == expected
