"""`map` on a stack of its own: with no role file, and after a kill. Money is judged by the provider's own bill."""

import json
import os
import signal
from collections import Counter
from pathlib import Path

import pytest

from dispatcher.support.text import dollars
from tests.support.agents import agent_role
from tests.support.provider import Provider, Reply
from tests.support.trees import kill_tree

ALONE = {"ROLEBOX_DISPATCH_REDIS_URL": ""}
PRICE = {"price": {"input": 1, "output": 1}}
ROWS = [f"row {number}" for number in range(8)]
MAP = ["map", "agent", "--items", "rows.txt", "--out", "out.jsonl", "--concurrency", 2, "--json"]


def results():
    return [json.loads(line)["result"] for line in Path("out.jsonl").read_text().splitlines()]


@pytest.fixture
def provider(fleet, monkeypatch):
    """Answers the first four rows, and holds the others until `release`."""
    monkeypatch.chdir(fleet.folder)
    Path("rows.txt").write_text("\n".join(ROWS))
    with Provider(lambda call: Reply(call.prompt.upper(), hold=call.prompt in ROWS[4:])) as provider:
        yield provider


async def killed_run(fleet, provider, kill=kill_tree):
    agent_role(fleet, provider, model=PRICE)
    first = await fleet.spawn(*MAP, env=ALONE)
    await provider.until(lambda: len(provider.calls) == 6)
    kill(first.pid)
    await first.exited()
    provider.script = lambda call: call.prompt.upper()


async def test_after_a_power_cut_the_rerun_repeats_only_the_open_calls_and_keeps_the_spend(fleet, provider):
    await killed_run(fleet, provider)
    refused = await fleet.cli(*MAP)  # on a fleet, which lacks the killed run's queue
    assert refused.returncode and "with no fleet" in refused.stderr

    rerun = await fleet.cli(*MAP, env=ALONE)
    assert (rerun.returncode, results()) == (0, [row.upper() for row in ROWS]), rerun.stderr
    assert Counter(call.prompt for call in provider.calls) == Counter(ROWS + ROWS[4:6])
    report = json.loads(rerun.stdout)
    assert report["cost"] == pytest.approx(
        sum(json.loads(line)["cost"] for line in Path("out.jsonl").read_text().splitlines())
    )
    assert report["unconfirmed"] > 0
    assert not list(Path().glob(".out.jsonl*"))


async def test_a_budget_that_abandoned_calls_have_used_up_says_how_to_go_on(fleet, provider):
    await killed_run(fleet, provider)
    stopped = await fleet.cli(*MAP, "--budget", 0.0005, env=ALONE)
    held = json.loads(stopped.stdout)["unconfirmed"]
    assert f"{dollars(held)} of the budget is held" in stopped.stderr and "add the difference" in stopped.stderr
    rerun = await fleet.cli(*MAP, "--budget", 0.0005 + held, env=ALONE)
    assert (rerun.returncode, results()) == (0, [row.upper() for row in ROWS]), rerun.stderr


@pytest.mark.parametrize(("model", "words"), [(PRICE, "was not found"), ({}, "has no known price: check its name")])
async def test_a_misspelt_model_stops_the_run_early_and_the_rerun_does_every_row(fleet, provider, model, words):
    rows = [f"row {number}" for number in range(3000)]  # more than one page
    Path("rows.txt").write_text("\n".join(rows))
    provider.script = lambda call: Reply(status=404)
    agent_role(fleet, provider, model=model)
    ended = await fleet.cli(*MAP, "--budget", 1, env=ALONE)
    report = json.loads(ended.stdout)
    assert words in report["stopped"]["message"] and 10 <= report["failed"] < 2500 and report["unconfirmed"] == 0

    Path("rows.txt").write_text("\n".join(rows[:30]))
    provider.script = lambda call: call.prompt.upper()
    agent_role(fleet, provider, model=PRICE)
    assert (await fleet.cli(*MAP, env=ALONE)).returncode == 0 and results() == [row.upper() for row in rows[:30]]


async def test_a_model_that_has_answered_is_tried_for_every_row(fleet, provider):
    Path("rows.txt").write_text("\n".join(f"row {number}" for number in range(300)))
    provider.script = lambda call: "ok" if call.prompt in ROWS else Reply(status=404)
    agent_role(fleet, provider, model=PRICE)
    report = json.loads((await fleet.cli(*MAP, env=ALONE)).stdout)
    assert (report["done"], report["failed"], report["stopped"]) == (8, 292, None)


@pytest.mark.parametrize("name", ["tickets.csv", "tickets.NDJSON", "tickets.jsonl.gz"])
async def test_a_table_that_is_given_as_a_file_is_pointed_to_the_option_for_rows(fleet, provider, name):
    agent_role(fleet, provider, model=PRICE)
    Path(name).write_text("text\nhello\n")
    ended = await fleet.cli("map", "agent", name, "-p", "{item.text}", "--out", "out.csv", env=ALONE)
    assert f"give it as --items {name}" in ended.stderr and not provider.calls


async def test_a_killed_runs_queue_makes_no_call_for_a_rerun_that_is_refused_or_fresh(fleet, provider):
    await killed_run(fleet, provider, lambda pid: os.kill(pid, signal.SIGKILL))  # its stack stops by itself
    Path("rows.txt").write_text("\n".join([*ROWS[:4], "other"]))
    refused = await fleet.cli(*MAP, env=ALONE)
    assert (refused.returncode, len(provider.calls)) == (2, 6) and "was killed" in refused.stderr

    assert (await fleet.cli(*MAP, "--fresh", env=ALONE)).returncode == 0
    assert sorted(call.prompt for call in provider.calls[6:]) == ["other", *ROWS[:4]]
    assert not Path(".out.jsonl.redis").exists()


@pytest.mark.parametrize("source", [["--items", "one.txt"], ["one.txt"]])
async def test_a_model_and_a_prompt_need_no_role_file(fleet, provider, source):
    Path("one.txt").write_text("hello")
    command = ["map", "--model", "openai/gpt-5-mini", "-p", "Shout {item}", *source, "--out", "out.jsonl"]
    done = await fleet.cli(*command, env=ALONE | {"OPENAI_BASE_URL": provider.url, "OPENAI_API_KEY": "key"})
    (call,) = provider.calls
    assert (done.returncode, results()) == (0, [call.prompt.upper()]), done.stderr
    assert "hello" in call.transcript and not call.tools


async def test_with_no_subagent_the_roles_models_and_limits_still_hold(fleet, provider):
    agent_role(fleet, provider, "openai/own", model=PRICE, maxCostPerRequest=0.000001)
    command = ["map", "--items", "rows.txt", "--out", "out.jsonl"]
    stopped = await fleet.cli(*command, "--model", "openai/own", env=ALONE)
    assert (stopped.returncode, provider.calls) == (1, []) and "maxCostPerRequest" in stopped.stderr
    assert "name a subagent, or give --model" in (await fleet.cli(*command, env=ALONE)).stderr
    assert "name one of those" in (await fleet.cli(*command, "--model", "openai/own")).stderr
