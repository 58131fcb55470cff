import asyncio
import os
import sys
from pathlib import Path

import pytest
import uvloop

from dispatcher.errors import TaskFailedError
from tests.support.lifeline import Lifeline
from workers.programs.program import run_program


async def shell(script, *, stdin=b"", idle_seconds=60):
    out, err = [], []

    status = await run_program(
        ["sh", "-c", script],
        cwd=Path("/"),
        env=os.environ,
        stdin=stdin,
        on_stdout=out.append,
        on_stderr=err.append,
        idle_seconds=idle_seconds,
    )
    return status, "".join(out), "".join(err)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_text_passes_through_whole_whatever_the_chunks_cut(run):
    text = "字😀a" * 100_000
    assert run(shell("cat; echo oops >&2; exit 3", stdin=text.encode())) == (3, text, "oops\n")


async def test_a_program_that_ignores_a_large_input_ends_normally():
    assert await shell("echo done", stdin=b"x" * 1_000_000) == (0, "done\n", "")


async def test_running_programs_leaves_no_descriptor_open():
    before = len(os.listdir("/dev/fd"))
    await asyncio.gather(*(shell("true") for _ in range(10)))
    with pytest.raises(TaskFailedError, match="cannot start '/no/such/program'"):
        await run_program(["/no/such/program"], cwd=Path("/"), env={}, on_stdout=None, idle_seconds=1)
    assert len(os.listdir("/dev/fd")) <= before


async def test_a_cancel_kills_the_program_and_its_children_even_if_they_ignore_sigterm(tmp_path):
    line = Lifeline(tmp_path)
    running = asyncio.create_task(shell(f"{line.hold}; trap '' TERM; (sleep 600 & {line.ready}; wait) & wait"))
    await line.started()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    await line.all_gone()


async def test_a_sigkill_of_the_worker_kills_the_program_and_its_children(tmp_path):
    line = Lifeline(tmp_path)
    # More than a pipe holds: it gets past that only once the worker is reading, and so has told the guard.
    script = f"{line.hold}; trap '' TERM; seq 50000; (sleep 600 & {line.ready}; wait) & wait"
    code = (
        "import asyncio, os, sys; from workers.programs.program import run_program;"
        "asyncio.run(run_program(['sh', '-c', sys.argv[1]], cwd='/', env=os.environ, on_stdout=len, idle_seconds=1))"
    )
    worker = await asyncio.create_subprocess_exec(sys.executable, "-c", code, script)
    await line.started()
    worker.kill()
    await worker.wait()
    await line.all_gone()


@pytest.mark.slow
async def test_a_child_that_holds_the_pipe_is_heard_until_it_falls_silent_and_is_then_killed(tmp_path):
    line = Lifeline(tmp_path)
    script = f"{line.hold}; (for n in 1 2 3 4 5 6 7; do sleep 0.2; echo $n; done; sleep 600) & {line.ready}"
    running = asyncio.create_task(shell(script, idle_seconds=1))
    await line.started()
    assert await running == (0, "1\n2\n3\n4\n5\n6\n7\n", "")
    await line.all_gone()


async def test_silence_does_not_end_a_program_that_still_runs():
    assert await shell("sleep 0.3; echo late", idle_seconds=0.1) == (0, "late\n", "")
