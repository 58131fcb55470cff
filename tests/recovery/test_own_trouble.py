"""A worker's own trouble fails no task: a log that cannot be written, or a task that cannot be set up."""

import asyncio
import os
import resource
import shlex
import shutil
import signal
import sys
from contextlib import ExitStack
from subprocess import DEVNULL

import pytest

from tests.support.agents import ended, start
from tests.support.fleet import STOCK

TEXT = "more than ten bytes"
BOTH = {"cat": None, "read": {"note.txt": TEXT}}  # subagent -> inputs

LOUD = """
    import logging, sys

    async def loud(ctx):
        print("x" * 20_000, flush=True)
        print("y" * 20_000, file=sys.stderr)
        logging.getLogger("mine").warning("about to answer")
        return ctx.prompt
"""


@pytest.mark.parametrize("trouble", ["the disk is full", "the reader has exited", "the reader has stalled"])
async def test_a_log_that_cannot_be_written_fails_no_task(fleet, trouble):
    if trouble == "the disk is full" and not os.path.exists("/dev/full"):
        pytest.skip("this system has no /dev/full")
    fleet.role([{"name": "loud", "handler": "handlers.py:loud"}], handlers=LOUD)
    await fleet.publish()
    with ExitStack() as exits:
        reading, writing = map(exits.enter_context, map(open, os.pipe(), ("rb", "wb")))
        log = exits.enter_context(open("/dev/full", "wb")) if trouble == "the disk is full" else writing
        if trouble == "the reader has exited":
            reading.close()
        streams = {"stdin": DEVNULL, "stdout": log, "stderr": log}
        command = [sys.executable, "-P", "-m", "dispatcher", "worker"]
        worker = await asyncio.create_subprocess_exec(*command, cwd=fleet.folder, env=fleet.env, **streams)
        try:
            async with asyncio.timeout(40):
                tasks = await ended(fleet, await start(fleet, 6, "loud"))
                worker.terminate()
                assert await worker.wait() == 0
        finally:
            if worker.returncode is None:
                worker.kill()
                await worker.wait()
    assert [(task.state, task.attempts) for task in tasks] == [("completed", 1)] * 6


async def start_worker(fleet):
    """Starts a worker with a command and a handler, and returns it with its temporary folder."""
    subagents = [{"name": "cat", "command": ["cat"]}, {"name": "read", "handler": "handlers.py:read"}, *STOCK]
    fleet.role(subagents, handlers="def read(ctx): return ctx.inputs[0].read_text()", maxAttempts=1)
    (fleet.folder / "tmp").mkdir()
    worker = await fleet.worker(env={"TMPDIR": str(fleet.folder / "tmp")})
    await assert_completed(fleet, await dispatch_both(fleet))
    return worker, next((fleet.folder / "tmp").glob("dispatcher-worker-*"))


async def dispatch_both(fleet):
    return [await fleet.client.dispatch(name, TEXT, parent="req", inputs=inputs) for name, inputs in BOTH.items()]


async def assert_completed(fleet, tasks):
    assert [(await fleet.client.result(task), task.attempts) for task in await ended(fleet, tasks)] == [(TEXT, 1)] * 2


async def test_a_temporary_folder_that_was_deleted_is_made_again(fleet):
    worker, folder = await start_worker(fleet)
    shutil.rmtree(folder.parent)
    await assert_completed(fleet, await dispatch_both(fleet))
    assert not any(line.get("level") == "error" for line in worker.logs)
    assert folder.stat().st_mode & 0o777 == 0o700

    shutil.rmtree(folder.parent)
    os.kill(worker.pid, signal.SIGKILL)  # its supervisor has to start another
    await worker.logged("worker ready", 2)
    await assert_completed(fleet, await dispatch_both(fleet))


async def test_a_command_completes_although_the_temporary_folder_is_deleted_while_it_runs(fleet):
    script = f"rm -r {shlex.quote(str(fleet.folder / 'tmp'))} && echo done"
    fleet.role([{"name": "clean", "command": ["sh", "-c", script]}])
    (fleet.folder / "tmp").mkdir()
    await fleet.worker(env={"TMPDIR": str(fleet.folder / "tmp")})
    assert await fleet.client.run("clean", "", parent="req") == "done\n"


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs prlimit")
@pytest.mark.parametrize("trouble", ["no room for a file", "a file in the folder's way"])
async def test_a_worker_that_cannot_set_tasks_up_hands_them_back_and_says_so_until_it_can(fleet, trouble):
    worker, folder = await start_worker(fleet)
    limits = resource.prlimit(worker.pid, resource.RLIMIT_FSIZE)
    if trouble == "no room for a file":
        resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (10, limits[1]))
    else:
        folder.rmdir()
        folder.touch()
    tasks = await dispatch_both(fleet)
    for task in tasks:
        await fleet.until(task, waiting_on="no_worker")
    assert await fleet.client.run("echo", "others go on", parent="req") == "others go on"
    for arguments in (["health"], ["health", "worker"]):
        health = await fleet.cli(*arguments)
        assert health.returncode == 1 and "cannot set a task up" in health.stdout

    resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, limits) if folder.is_dir() else folder.unlink()
    await assert_completed(fleet, tasks)
    assert (await fleet.cli("health", "worker")).returncode == 0


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc and prlimit")
async def test_a_command_that_finds_no_free_descriptor_waits_for_one(fleet):
    worker, _ = await start_worker(fleet)
    limits = resource.prlimit(worker.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, (len(os.listdir(f"/proc/{worker.pid}/fd")) + 2, limits[1]))
    task = await fleet.client.dispatch("cat", TEXT, parent="req")
    await fleet.until(task, waiting_on="no_worker")
    resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, limits)
    assert await fleet.client.result(await fleet.client.wait(task)) == TEXT


NO_THREADS = """
    import pathlib, threading

    def refuse_threads(start):
        def unless_full(thread):
            if pathlib.Path("full").exists():
                raise RuntimeError("can't start new thread")
            start(thread)
        return unless_full

    threading.Thread.start = refuse_threads(threading.Thread.start)

    def plain(ctx):
        return ctx.prompt
"""


async def test_a_plain_handler_that_finds_no_free_thread_waits_for_one(fleet):
    fleet.role([{"name": "plain", "handler": "handlers.py:plain"}], handlers=NO_THREADS, maxAttempts=1)
    worker = await fleet.worker()
    (fleet.folder / "full").touch()
    task = await fleet.client.dispatch("plain", TEXT, parent="req")
    await worker.logged("the worker cannot set a task up")
    (fleet.folder / "full").unlink()
    assert await fleet.client.result(await fleet.client.wait(task)) == TEXT
