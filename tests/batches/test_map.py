import asyncio
import json
import os
import pty
import re
import signal
import sys
from collections import Counter
from contextlib import suppress

import pytest

from tests.batches.handlers import SUBAGENTS
from tests.support.fleet import eventually

TWO_STAGES = ["map", "work", "--items", "items.txt", "-p", "a {item}", "--then", "work:b {item} {previous}"]
OUT = ["--out", "out.jsonl"]
LOCAL = {"ROLEBOX_DISPATCH_REDIS_URL": ""}


def write(fleet, name, *lines):
    path = fleet.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines))


def column(fleet, name):
    path = fleet.folder / "out.jsonl"
    return [json.loads(line)[name] for line in path.read_text().splitlines()] if path.exists() else []


def both_stages(*items):
    return [f"(b {item} (a {item}))" for item in items]


async def test_a_rerun_does_only_the_stages_that_failed(fleet, start):
    await start()
    write(fleet, "items.txt", "x", "bad-b", "y")
    done = await fleet.cli(*TWO_STAGES, *OUT, "--json")
    assert (done.returncode, json.loads(done.stdout)["failed"]) == (1, 1)
    assert "bad-b failed at work-2: ValueError: it is bad" in done.stderr
    assert column(fleet, "state") == ["completed", "error", "completed"]

    write(fleet, "mended")
    assert (await fleet.cli(*TWO_STAGES, *OUT)).returncode == 0
    assert column(fleet, "result") == both_stages("x", "bad-b", "y")
    assert "done already" in (await fleet.cli(*TWO_STAGES, *OUT)).stderr
    assert fleet.untold("call")[6:] == ["b bad-b (a bad-b)"]

    assert (await fleet.cli(*TWO_STAGES, "--then", "wrok", "--fresh", *OUT)).returncode == 2
    assert column(fleet, "result") == both_stages("x", "bad-b", "y")
    assert [path.name for path in fleet.folder.glob("*out.jsonl*")] == ["out.jsonl"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
async def test_in_local_mode_an_interrupted_run_keeps_every_finished_stage(fleet, number):
    fleet.role(SUBAGENTS)
    write(fleet, "items.txt", "x", "hold", "y")
    fleet.open("a hold")
    process = await fleet.spawn(*TWO_STAGES, *OUT, env=LOCAL)
    await eventually(lambda: column(fleet, "state") == ["completed", "unfinished", "completed"])
    await eventually(lambda: "b hold" in fleet.untold("held"))
    process.signal(number)
    if number == signal.SIGINT:
        await process.logged("Ctrl-C again")
        process.signal(number)
    assert await process.exited() == (130 if number == signal.SIGINT else -number)

    fleet.open("b hold")
    assert (await fleet.cli(*TWO_STAGES, *OUT, env=LOCAL)).returncode == 0
    assert column(fleet, "result") == both_stages("x", "hold", "y")
    assert fleet.untold("call")[6:] == ["b hold (a hold)"]


async def test_a_second_ctrl_c_stops_the_fleets_work(fleet, start):
    await start()
    write(fleet, "items.txt", "x", "hold", "y")
    process = await fleet.spawn(*TWO_STAGES, *OUT, "--concurrency", 1, "--parent", "req")
    await fleet.told("held")
    process.signal(signal.SIGINT)
    await process.logged("Ctrl-C again")
    process.signal(signal.SIGINT)
    assert await process.exited() == 130
    assert (await fleet.client.usage("req")).live_tasks == 0
    assert column(fleet, "result") == both_stages("x")


async def test_after_sigkill_the_fleet_goes_on_and_a_rerun_picks_up_its_batch(fleet, start):
    await start()
    write(fleet, "items.txt", "x", "hold", "y")
    process = await fleet.spawn(*TWO_STAGES, *OUT, "--concurrency", 1)
    await fleet.told("held")
    await process.kill()
    fleet.open("a hold")
    await fleet.told("held")
    process = await fleet.spawn(*TWO_STAGES, *OUT)
    await eventually(lambda: "unfinished" in column(fleet, "state"))
    fleet.open("b hold")
    assert await process.exited() == 0
    assert column(fleet, "result") == both_stages("x", "hold", "y")
    assert Counter(Counter(fleet.untold("call")).values()) == {1: 6}


async def test_a_wrong_column_is_named_and_the_same_command_is_not_offered_as_the_cure(fleet, start):
    await start()
    write(fleet, "rows.csv", "id,text", "1,x", "2,y")
    done = await fleet.cli("map", "work", "--items", "rows.csv", "-p", "a {item.txt}", *OUT)
    assert done.returncode == 1
    assert "and 1 more failed: {item.txt}: there is no field 'txt'; did you mean 'text'?" in done.stderr
    assert done.stderr.endswith("once the cause is fixed, run it again to retry the 2 that failed\n")


async def test_a_budget_stops_a_run_and_is_the_total_of_its_reruns(fleet, start):
    await start()
    arguments = ["map", "paid", "--items", "-", *OUT, "--budget", 0.3]
    done = await fleet.cli(*arguments, stdin="1\n2\n3\n4\n5\n")
    assert done.returncode == 1
    assert re.search(r"3/5 done.*\$0.30 of \$0.30 spent", done.stderr) and "to do the other 2" in done.stderr
    assert "stopped by the budget" in done.stderr and "failed" not in done.stderr
    again = await fleet.cli(*arguments, stdin="1\n2\n3\n4\n5\n")
    assert (again.returncode, "with a higher --budget" in again.stderr, len(fleet.untold("call"))) == (1, True, 3)
    done = await fleet.cli(*arguments[:-1], 0.5, stdin="1\n2\n3\n4\n5\n")
    assert (done.returncode, "$0.50 of $0.50 spent" in done.stderr) == (0, True)
    assert sorted(fleet.untold("call")) == list("12345")


async def test_a_run_that_is_abandoned_before_its_first_result_still_counts_against_the_budget(fleet, start):
    await start()
    write(fleet, "items.txt", "a hold")
    arguments = ["map", "paid", "--items", "items.txt", "--out", "out.csv", "--budget", 0.15]
    process = await fleet.spawn(*arguments)
    await fleet.told("held")
    process.signal(signal.SIGINT)
    await process.logged("Ctrl-C again")
    process.signal(signal.SIGINT)
    assert await process.exited() == 130
    fleet.open("a hold")
    again = await fleet.cli(*arguments)
    assert (again.returncode, len(fleet.untold("call"))) == (1, 1)
    assert "stopped: maxCostPerRequest" in again.stderr


async def test_files_travel_in_groups_and_only_a_changed_group_is_done_again(fleet, start):
    await start()
    for name in ["my docs/a.md", "my docs/b/c.md", "my docs/z.md"]:
        write(fleet, name, name)
    write(fleet, "stages.yaml", "\ufeff- name: list\r", "  schema: {type: object, minProperties: 1}\r")
    arguments = ["map", "files", "my docs/**/*.md", "--stages", "stages.yaml", "--batch-size", 2, *OUT]
    assert (await fleet.cli(*arguments)).returncode == 0
    assert [list(result["files"]) for result in column(fleet, "result")] == [["a.md", "z.md"], ["c.md"]]

    write(fleet, "my docs/b/c.md", "changed")
    assert (await fleet.cli(*arguments)).returncode == 0
    assert fleet.untold("call")[2:] == ['["my docs/b/c.md"]']


async def test_a_terminal_shows_the_rate_the_time_left_the_spend_and_the_limit(fleet, start):
    await start()
    write(fleet, "items.txt", "hold0", *["hold"] * 7)
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    command = [sys.executable, "-m", "dispatcher", "map", "paid", "--items", "items.txt", "-p", "a {item}", *OUT]
    env = fleet.env | {"TERM": "xterm", "COLUMNS": "100"}
    process = await asyncio.create_subprocess_exec(*command, "--budget=2", cwd=fleet.folder, env=env, stderr=theirs)
    screen = bytearray()

    def shows(pattern):
        with suppress(BlockingIOError):
            screen.extend(os.read(ours, 65536))
        return re.search(pattern, screen.decode(errors="replace"))

    try:
        await eventually(lambda: shows("0/8 done"))
        fleet.open("a hold0")
        await eventually(
            lambda: shows(r"1/8 done, [\d.]+/\w+, \S+ left\s+\$0.10 of \$2.00 spent, .* maxActivePerParent")
        )
        fleet.open("a hold")
        await eventually(lambda: shows("8/8 done.*results are in out.jsonl"))
        assert await process.wait() == 0
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        os.close(ours)
        os.close(theirs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["work", *OUT], "either files or --items"),
        (["work", "role.yaml", "--out", "notes.txt"], "did not write this"),
        (["work", "--items", "notes.txt", "--out", "notes.txt"], "did not write this"),
        (["work", "role.yaml", "--stages", "stages.yaml", *OUT], "stages.yaml: stage 1: prompt must be text"),
        (["work", "--items", "items.jsonl", "--input-field=inputs", *OUT], "item 0: Cannot read 'What is 2+2?'"),
        (["work", "--items", "items.jsonl", "--input-field=input", *OUT], "did you mean 'inputs'?"),
    ],
)
async def test_a_mistake_is_one_line_and_changes_no_file(fleet, arguments, message):
    write(fleet, "notes.txt", "mine")
    write(fleet, "stages.yaml", "- name: a", "  prompt: {item}")
    write(fleet, "items.jsonl", '{"inputs": "What is 2+2?"}')
    before = {path: path.read_bytes() for path in fleet.folder.iterdir() if path.is_file()}
    done = await fleet.cli("map", *arguments)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr
    assert {path: path.read_bytes() for path in fleet.folder.iterdir() if path.is_file()} == before
