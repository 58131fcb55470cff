"""`Dispatcher.map`: items as data, what each line says, reruns, limits and tables."""

import asyncio
import csv
import json
import re
import shutil
from pathlib import Path

import pytest

from dispatcher import ConflictError, InvalidInputError, SyncDispatcher
from tests.batches.handlers import SUBAGENTS, stages
from tests.support.agents import NO_TOOLS, agent_role
from tests.support.fleet import ROOT, eventually
from tests.support.provider import Provider, Reply
from tests.support.web import refused, serving

FIXTURES = ROOT / "tests/batches/fixtures"
FILES = [{"name": "s", "subagent": "files", "schema": {}}]


@pytest.fixture(autouse=True)
def in_the_workspace(fleet, monkeypatch):
    monkeypatch.chdir(fleet.folder)


def lines(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


async def test_an_item_is_data_whatever_its_keys(fleet, start):
    await start()
    Path("private").write_text("secret")
    items = [
        {"q": "hi", "inputs": [str(fleet.folder / "private")], "cwd": "/"},
        {"inputs": "Translate: good morning", "targets": "buongiorno"},
        {"problem": "add", "inputs": [[1, 2]], "outputs": [3]},
        {"t": "cut \ud83d"},
    ]
    Path("items.jsonl").write_text("\n".join(map(json.dumps, items)))
    report = await fleet.client.map("files", Path("items.jsonl"), out="out.jsonl", schema={})
    batch = await fleet.client.orchestrate(items, FILES, parent="req")
    async with serving(fleet) as http:
        await http.post("/api/batches", json={"items": items[:3], "stages": FILES, "parent": "req", "task_id": "b"})
        over_http = (await http.get("/api/batches/b?wait=60")).json()["results"]

    items[3] = {"t": "cut \ufffd"}
    assert [(json.loads(each["prompt"]), each["files"]) for each in report.results] == [(item, {}) for item in items]
    assert (batch.results, over_http) == (report.results, report.results[:3])
    assert [line["item"] for line in lines()] == items


async def test_a_path_or_a_named_field_attaches_files_and_the_field_obeys_the_path_rules(
    fleet, start, tmp_path_factory
):
    await start()
    outside = tmp_path_factory.mktemp("outside") / "secret"
    Path("part").mkdir()
    for file in (Path("part/a.txt"), Path(".env"), outside):
        file.write_text("text")
    Path("link").symlink_to(outside)
    (staged,) = await fleet.client.stage({"b.txt": "text"})
    items = [{"scan": "part/a.txt", "in": "part"}, {"scan": ""}, {"scan": outside, "in": Path("part")}, [staged]]
    batch = await fleet.client.orchestrate(items, FILES, parent="req", input_field="scan", cwd_field="in")
    assert [list(each["files"]) for each in batch.results] == [["a.txt"], [], ["secret"], ["b.txt"]]
    assert (batch.results[0]["cwd"], json.loads(batch.results[0]["prompt"])) == ("part", items[0])

    for path in (str(outside), f"../{outside.parent.name}/secret", "link", ".env"):
        for field in ({"input_field": "scan"}, {"cwd_field": "scan"}):
            with pytest.raises(InvalidInputError, match=r"item 0: .* is refused"):
                await fleet.client.map("files", [{"scan": path}], out="out.jsonl", **field)


async def test_a_line_has_its_task_its_cost_and_a_rejected_answer_and_retry_redoes_one_kind_of_failure(fleet, start):
    await start()
    pipeline = [{"name": "a", "subagent": "paid", "prompt": "a {item}"}, {"name": "b", "prompt": "b {item}"}]
    pipeline[1] |= {"subagent": "paid"}
    report = await fleet.client.map("paid", ["x", "bad-b"], out="out.jsonl", stages=pipeline)
    done, failed = lines()
    assert (done["cost"], report.cost) == (0.2, done["cost"] + failed["cost"])
    assert [(await fleet.client.get(line["task_id"])).state for line in lines()] == ["completed", "error"]

    arguments = {"out": "typed.jsonl", "prompt": "a {item}", "schema": {"type": "object"}}
    report = await fleet.client.map("work", ["x", "bad"], **arguments)
    assert [(error.code, error.answer) for error in report.errors] == [("schema", "(a x)"), ("exception", None)]
    assert lines("typed.jsonl")[0]["error"]["answer"] == "(a x)"
    calls = len(fleet.untold("call"))
    Path("mended").touch()
    with SyncDispatcher(fleet.url) as blocking:
        report = blocking.map("work", ["x", "bad", "new"], **arguments, retry=["exception", "stale"])
    assert fleet.untold("call")[calls:] == ["a bad"]
    assert [error.answer for error in report.errors] == ["(a x)", "(a bad)"]
    assert report.notices == ["no failure has the code 'stale'; there are: exception, schema"]

    batch = await fleet.client.orchestrate(["x"], [pipeline[0], pipeline[1] | {"schema": {}}], parent="req")
    assert (batch.costs, batch.task_ids, batch.errors[0].answer[:4]) == ([0.2], [batch.errors[0].task_id], "(b x")


EDITABLE = """
    from tests.support.gates import gate, tell

    async def label(ctx):
        tell("call", ctx.prompt)
        if ctx.prompt == "hold":
            await gate("hold")
        if ctx.prompt == "bad":
            raise ValueError
        return "{}"

    async def through(ctx):
        return await ctx.run("paid", ctx.prompt)
"""


async def deploy(fleet, answer):
    fleet.role([{"name": "label", "handler": "handlers.py:label"}], handlers=EDITABLE.format(answer))
    return await fleet.worker("--grace", 0)


async def test_after_a_handler_is_edited_a_rerun_does_nothing_until_it_is_told_what_to_keep(fleet):
    client, items, pipeline = fleet.client, list("abcde"), [{"name": "s", "subagent": "label"}]
    worker = await deploy(fleet, "old")
    await client.map("label", items[:3], out="out.jsonl")
    await client.orchestrate(["x", "bad"], pipeline, parent="req")
    old_version = (await client.get(lines()[0]["task_id"])).version
    await worker.stop()
    await deploy(fleet, "newer")
    before, calls = Path("out.jsonl").read_bytes(), len(fleet.untold("call"))

    with pytest.raises(ConflictError, match=r"3 of the results .* label has changed.*keep=True.*fresh=True"):
        await client.map("label", items, out="out.jsonl")
    with pytest.raises(ConflictError, match=r"1 of the results .* label has changed.*keep=True.*fresh=True"):
        await client.orchestrate(["x", "bad"], pipeline, parent="req")
    Path("items.txt").write_text("a\nb\nc")
    done = await fleet.cli("map", "label", "--items", "items.txt", "--out", "out.jsonl")
    assert (done.returncode, "--keep" in done.stderr, "--fresh" in done.stderr) == (2, True, True)
    assert (Path("out.jsonl").read_bytes(), len(fleet.untold("call"))) == (before, calls)

    assert (await client.map("label", items, out="out.jsonl", keep=True)).results == ["old"] * 3 + ["newer"] * 2
    assert (await client.get(lines()[4]["task_id"])).version not in (old_version, None)
    assert (await client.map("label", items, out="out.jsonl", retry="changed")).results == ["newer"] * 5
    assert sorted(fleet.untold("call")[calls:]) == items
    assert (await client.orchestrate(["x", "bad"], pipeline, parent="req", keep=True)).results == ["old", None]
    for options in ({"fresh": True}, {}):
        assert (await client.orchestrate(["x", "bad"], pipeline, parent="req", **options)).results == ["newer", None]


async def test_a_rerun_waits_for_a_worker_to_compare_with_and_says_if_two_versions_have_mixed(fleet):
    worker, notices = await deploy(fleet, "old"), asyncio.Queue()
    await fleet.client.map("label", ["a"], out="out.jsonl")
    await worker.stop()
    rerun = asyncio.create_task(fleet.client.map("label", ["a", "b"], out="out.jsonl", on_notice=notices.put_nowait))
    assert "no live worker" in await notices.get()
    worker = await deploy(fleet, "newer")
    with pytest.raises(ConflictError, match="label has changed"):
        await rerun

    run = asyncio.create_task(fleet.client.map("label", ["a", "hold"], out="mixed.jsonl", max_concurrency=1))
    await eventually(lambda: "hold" in fleet.untold("call"))
    await worker.stop()
    fleet.open("hold")
    await deploy(fleet, "the newest")
    assert ((await run).results, "changed during the run" in (await run).notices[0]) == (["newer", "the newest"], True)


async def test_the_files_of_version_0_1_are_picked_up_and_nothing_in_them_is_done_again(fleet, start):
    await start()
    shutil.copytree(FIXTURES, fleet.folder, dirs_exist_ok=True)
    Path("mended").touch()
    Path("docs").mkdir()
    for name in "ab":
        Path(f"docs/{name}.txt").write_text(f"{name.upper()}\n")
    Path("rows.csv").write_text('id,text\n1,plain\n2,"    indented "\n3,bad\n4,plain \n')
    Path("rows-0.1.jsonl").rename("out.csv")  # that version wrote JSON Lines under any name
    arguments = ["--items", "rows.csv", "-p", "a {item.text}", "--then", "work:b {item.text} {previous}"]
    assert (await fleet.cli("map", "work", *arguments, "--out", "out.csv")).returncode == 0
    assert (await fleet.cli("map", "work", "docs", "--out", "folder-0.1.jsonl")).returncode == 0

    items = [{"text": "one", "inputs": ["docs/a.txt"]}, {"text": "two", "inputs": ["docs/b.txt"], "cwd": "docs"}]
    arguments = {"items": [*items, {"text": "three"}], "out": "files-0.1.jsonl", "prompt": "a {item.text}"}
    with pytest.raises(ConflictError, match=r"2 of the results .* unless input_field and cwd_field"):
        await fleet.client.map("work", **arguments)
    for _ in range(2):
        report = await fleet.client.map("work", **arguments, input_field="inputs", cwd_field="cwd")
        assert report.results == ["(a one)", "(a two)", "(a three)"]
    assert fleet.untold("call") == ["b bad (a bad)"]
    version = (await fleet.client.status()).workers[0].versions["work"]
    assert all(line["fingerprint"].endswith(version) for line in lines("files-0.1.jsonl"))  # so an edit is noticed


async def test_a_batch_with_a_failure_is_still_there_two_hours_after_it_was_read(fleet, start):
    await start(leaseMs=10**9)
    items = [*map(str, range(49)), "bad"]
    assert (await fleet.client.orchestrate(items, stages("a"), parent="req")).failed == 1
    lone = await fleet.client.wait(await fleet.client.dispatch("work", "a bad", parent="req"))
    await fleet.client.output(lone)
    fleet.advance(2 * 3_600_000)
    await fleet.store.maintenance.forget()
    Path("mended").touch()
    assert (await fleet.client.orchestrate(items, stages("a"), parent="req")).ok
    assert fleet.untold("call")[51:] == ["a bad"]
    assert (await fleet.client.get(lone)).state == "error"


async def test_a_limit_that_will_stop_the_run_is_named_early_with_the_option_that_raises_it(fleet):
    items = [f"row {number} " + "word " * 1000 for number in range(60)]
    with Provider(lambda call: Reply("ok", hold=call.number == 2)) as provider:
        limits = {"maxInputTokensPerRequest": 20_000, "maxTotalSessionsPerRequest": 50}
        agent_role(fleet, provider, agent=NO_TOOLS, model={"price": {"input": 1, "output": 1}}, **limits)
        await fleet.worker()
        notices = asyncio.Queue()
        options = {"out": "out.jsonl", "budget": 100, "max_concurrency": 1}
        run = asyncio.create_task(fleet.client.map("agent", items, **options, on_notice=notices.put_nowait))
        sessions, tokens = await notices.get(), await notices.get()  # with no more than two items done
        provider.release()
        assert (await run).stopped.code == "budget_exceeded"
        assert re.search(
            r"50 sessions \(maxTotalSessionsPerRequest\) .* about 50 of 60 items.* max_sessions=", sessions
        )
        raised = {name: int(value) for name, value in re.findall(r"(max_\w+)=(\d+)", f"{sessions} {tokens}")}
        assert list(raised) == ["max_sessions", "max_input_tokens"]
        report = await fleet.client.map("agent", items, **options, **raised)
        assert (report.ok, len(report.notices), len(provider.calls)) == (True, 1, 60)


async def test_a_daily_limit_that_cannot_cover_the_run_is_named_too(fleet, start):
    await start(maxCostPerDay=2)
    report = await fleet.client.map("paid", map(str, range(10, 50)), out="out.jsonl", estimate=True, sample_size=5)
    assert report.notices[0].startswith("maxCostPerDay has $2.00 left, and this run needs about $3.50;")


async def test_a_csv_has_the_items_columns_then_the_results_fields_and_no_formula(fleet):
    fleet.role()
    await fleet.worker()
    items = [{"id": "-5", "text": "=1+1", "json": '{"text": "@SUM(A1)", "tags": ["é"]}'}, {"id": "2", "json": "no"}]
    arguments = {"out": "out.csv", "prompt": "{item.json}", "schema": {"type": "object"}}
    await fleet.client.map("echo", items, **arguments)
    header, first, second = csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert header == ["id", "text", "json", "result.text", "tags", "state", "error", "answer", "cost", "task_id"]
    assert first[:6] == ["-5", "'=1+1", items[0]["json"], "'@SUM(A1)", '["é"]', "completed"]
    assert (second[5], second[6][:7], second[7]) == ("error", "schema:", "no")

    items[1]["json"] = "{}"
    report = await fleet.client.map("echo", items, **arguments)
    assert (report.ok, report.usage.sessions, report.notices) == (True, 1, ["1 of 2 items are done already"])
    edited = Path("out.csv").read_text("utf-8") + "my own note\n"
    Path("out.csv").write_text(edited, "utf-8")
    assert "it had been edited" in (await fleet.client.map("echo", items, **arguments)).notices[-1]
    assert Path(".out.csv.old").read_text("utf-8") == edited


async def test_a_steps_cost_takes_in_its_children_and_an_edited_script_counts_at_once(fleet):
    Path("say.sh").write_text("echo old")
    own = [{"name": "through", "handler": "handlers.py:through"}, {"name": "say", "command": ["sh", "say.sh"]}]
    fleet.role([*SUBAGENTS, *own], handlers=EDITABLE, leaseMs=2000)
    await fleet.worker()
    await fleet.client.map("through", ["x"], out="out.jsonl")
    assert lines()[0]["cost"] == 0.1

    await fleet.client.map("say", ["x"], out="said.jsonl")
    Path("say.sh").write_text("echo newer")
    with pytest.raises(ConflictError, match="say has changed"):
        await fleet.client.map("say", ["x", "y"], out="said.jsonl")


async def test_over_http_the_files_lie_in_the_workspace_and_no_limit_can_be_raised(fleet, start):
    await start()
    Path("rows.csv").write_text("Title,\nid,text\n1,x\n2,y\n3,z\n")
    body = {"subagent": "paid", "items_file": "rows.csv", "prompt": "a {item.text}", "out": "out.jsonl"}
    async with serving(fleet) as http:
        sampled = (await http.post("/api/map", json=body | {"estimate": True, "sample_size": 1})).json()
        assert (sampled["done"], sampled["estimate"]["cost"]["expected"]) == (1, pytest.approx(0.2))
        report = (await http.post("/api/map", json=body)).json()
        assert (report["results"], report["cost"], len(lines())) == (["(a x)", "(a y)", "(a z)"], 0.2, 3)
        for change in ({"out": "../out.jsonl"}, {"out": "new.py"}, {"items_file": ".env"}, {"budget": 9}):
            assert refused(await http.post("/api/map", json=body | change)) == (400, "invalid")


@pytest.mark.parametrize("name", ["parent", "tenant"])
async def test_an_empty_name_does_not_let_a_job_escape_its_budget(fleet, name):
    with pytest.raises(InvalidInputError, match=f"the {name} is empty"):
        await fleet.client.map("echo", ["a"], out=fleet.folder / "out.jsonl", **{name: ""})
