"""`dispatcher worker` outlives its worker processes, and they outlive whatever ordinary Python does in a handler."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support.agents import ROOMY, ended
from tests.support.fleet import STOCK, eventually
from tests.support.lifeline import Lifeline
from tests.support.outages import HOURS_MS, NO_TIMERS

HANDLERS = """
    import argparse, asyncio, multiprocessing, os, signal, subprocess, sys, threading, time
    from concurrent.futures import ProcessPoolExecutor
    from tests.support.gates import gate, tell, wait_at

    FORK = multiprocessing.get_context("fork")

    async def littering(ctx):
        if ctx.attempt > 1:
            return ctx.inputs[0].read_text()
        subprocess.Popen(["sh", "-c", ctx.prompt])
        await gate("never")

    def main():
        argparse.ArgumentParser().parse_args(["--nonsense"])

    async def leave(error):
        raise error

    async def in_group():
        async with asyncio.TaskGroup() as group:
            group.create_task(leave(SystemExit(3)))

    def pool():
        with FORK.Pool(2) as p:
            return p.map(abs, [-1, -2])

    def executor():
        with ProcessPoolExecutor(1, FORK) as p:
            return p.submit(abs, -1).result()

    def signal_child(number):
        child = FORK.Process(target=time.sleep, args=(600,))
        child.start()
        os.kill(child.pid, number)
        child.join()
        return child.exitcode

    async def soon(callback):
        asyncio.get_running_loop().call_soon(callback)
        await asyncio.sleep(0.01)
        return "went on"

    async def ordinary(ctx):
        result = eval(ctx.prompt)
        return await result if hasattr(result, "__await__") else result

    def ordinary_in_thread(ctx):
        return eval(ctx.prompt)

    def never_returns(ctx):
        threading.Event().wait()

    async def never_returns_in_to_thread(ctx):
        await asyncio.to_thread(threading.Event().wait)

    async def deaf(ctx):
        while True:
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                pass

    async def census(ctx):
        await asyncio.to_thread(int)
        return [os.getpid(), threading.active_count()]

    async def busy(ctx):
        tell("started")
        until = time.monotonic() + float(ctx.prompt)
        while time.monotonic() < until:
            ctx.progress()
            time.sleep(0.02)

    async def patient(ctx):
        tell("started")
        while not os.path.exists("done"):
            ctx.progress()
            await asyncio.sleep(0.05)
"""
NAMES = "littering ordinary ordinary_in_thread never_returns never_returns_in_to_thread deaf census busy patient"
OWN = [{"name": name, "handler": f"handlers.py:{name}"} for name in NAMES.split()]


def role(fleet, **settings):
    """No lease runs out unless a test shortens it, so whatever recovers a task is the supervisor."""
    fleet.role([*STOCK, *OWN], handlers=HANDLERS, **NO_TIMERS | ROOMY | {"leaseMs": HOURS_MS} | settings)


async def pids(fleet):
    return {worker.pid for worker in (await fleet.client.status()).workers}


async def held(fleet, gate="go"):
    task = await fleet.client.dispatch("hold", gate, parent="req", timeout_ms=HOURS_MS)
    await fleet.told("started")
    return task


async def test_processes_share_the_work_and_stop_together(fleet):
    role(fleet)
    supervisor = await fleet.worker("--processes", 3, "--max-jobs", 1)
    await supervisor.logged("worker ready", 3)
    tasks = [await held(fleet) for _ in range(3)]
    assert len({(await fleet.client.get(task)).worker for task in tasks}) == len(await pids(fleet)) == 3

    supervisor.signal(signal.SIGTERM)
    await supervisor.logged("worker stopping", 3)
    fleet.open("go")
    assert await supervisor.exited() == 0
    assert [(task.state, task.attempts) for task in await ended(fleet, tasks)] == [("completed", 1)] * 3
    assert await pids(fleet) == set()


@pytest.mark.parametrize("victim", ["the worker process", "the supervisor", "the supervisor of a frozen process"])
async def test_a_kill_leaves_no_process_and_no_file_and_the_task_starts_again(fleet, tmp_path_factory, victim):
    role(fleet)
    temporary, line = tmp_path_factory.mktemp("temporary"), Lifeline(fleet.folder)
    (given := fleet.folder / "given.txt").write_text("the input")
    worker = await fleet.worker(env={"TMPDIR": str(temporary)})
    script = f"{line.hold}; {line.ready}; exec sleep 600"
    task = await fleet.client.dispatch("littering", script, parent="req", inputs=[given])
    await line.started()
    (left,) = temporary.rglob("given.txt")

    if victim == "the worker process":
        os.kill(worker.pid, signal.SIGKILL)
        died = await worker.logged("died")
        assert (died["pid"], died["reason"].startswith("was killed by signal 9")) == (worker.pid, True)
        await eventually(lambda: not left.exists())
    else:
        if "frozen" in victim:
            os.kill(worker.pid, signal.SIGSTOP)
        await worker.kill()  # returns once every process has closed its stderr
        assert list(temporary.iterdir()) == []
        fleet.advance(HOURS_MS + 1)
        await fleet.client.set_config({"leaseMs": 1000})
        await fleet.worker()
    await line.all_gone()
    task = await fleet.client.wait(task, 60)
    assert (await fleet.client.result(task), task.attempts) == ("the input", 2)


async def test_what_a_killed_machine_left_is_removed_and_a_live_workers_folder_is_not(fleet, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("temporary")
    await fleet.worker(env={"TMPDIR": str(temporary)})
    (in_use,) = temporary.iterdir()
    (left := temporary / "dispatcher-worker-left" / "inputs").mkdir(parents=True)
    for folder in (in_use, left.parent):
        os.utime(folder, (time.time() - 3600,) * 2)
    await fleet.worker(env={"TMPDIR": str(temporary)})
    assert (in_use.exists(), left.parent.exists()) == (True, False)


async def test_a_process_that_stops_renewing_its_lease_is_killed_and_replaced(fleet):
    role(fleet, leaseMs=2000)
    worker = await fleet.worker()
    task = await held(fleet)
    os.kill(worker.pid, signal.SIGSTOP)
    assert "stopped renewing its lease" in (await worker.logged("died"))["reason"]
    fleet.open("go")
    assert (await fleet.client.wait(task, 60)).state == "completed"


async def test_a_replacement_joins_under_new_settings_and_is_tried_until_it_can_start(fleet):
    role(fleet)
    worker = await fleet.worker()
    role(fleet, maxConcurrent=7)
    await fleet.publish()
    (fleet.folder / "handlers.py").write_text("import no_such_module")
    os.kill(worker.pid, signal.SIGKILL)
    assert "no_such_module" in (await worker.logged("cannot start"))["reason"]

    role(fleet)
    await worker.logged("worker ready", 2)
    assert await fleet.client.run("echo", "again", parent="req") == "again"
    assert (await fleet.client.config()).settings.max_concurrent == 7


@pytest.mark.parametrize(("code", "reason"), [("import os; os._exit(7)", "status 7"), ("import nothing", "nothing")])
async def test_a_first_process_that_cannot_start_is_one_error(fleet, code, reason):
    fleet.role(OWN, handlers=code)
    done = await fleet.cli("worker", "--processes", 2)
    assert (done.returncode, done.stderr.count("\n"), reason in done.stderr) == (2, 1, True)


async def test_nothing_that_ordinary_python_does_stops_the_worker(fleet):
    role(fleet)
    worker = await fleet.worker()
    bystander = await held(fleet)
    fails = {
        "asyncio.wait_for(asyncio.to_thread(main), 60)": "SystemExit: 2",
        "asyncio.gather(leave(SystemExit(3)))": "SystemExit: 3",
        "asyncio.create_task(leave(KeyboardInterrupt()))": "KeyboardInterrupt",
        "in_group()": "SystemExit: 3",
    }
    for code, message in fails.items():
        task = await fleet.client.wait(await fleet.client.dispatch("ordinary", code, parent="req"), 60)
        assert (task.state, task.attempts, task.error.message.startswith(message)) == ("error", 1, True), code

    forks = {"pool()": "[1, 2]", "executor()": "1", "signal_child(signal.SIGTERM)": "-15"}
    for subagent in ("ordinary", "ordinary_in_thread"):
        for code, result in forks.items():
            assert await fleet.client.run(subagent, code, parent="req") == result
    for code in ("soon(sys.exit)", "soon(asyncio.get_running_loop().stop)"):
        assert await fleet.client.run("ordinary", code, parent="req") == "went on"

    fleet.open("go")
    assert (await fleet.client.wait(bystander, 60)).attempts == 1
    assert await pids(fleet) == {worker.pid}


async def test_a_signal_to_its_own_process_group_costs_no_task_anything(fleet):
    role(fleet)
    worker = await fleet.worker("--grace", 0)
    bystander = await held(fleet)
    assert await fleet.client.run("ordinary", "os.killpg(0, signal.SIGTERM) or 'sent'", parent="req") == "sent"
    replacement = await worker.logged("worker ready", 2)
    assert (await fleet.client.get(bystander)).worker == worker.id

    fleet.open("go")
    await worker.logged("worker stopped")
    assert ((await fleet.client.get(bystander)).state, fleet.untold("started")) == ("completed", [])
    assert await pids(fleet) == {replacement["pid"]}


@pytest.mark.parametrize("subagent", ["never_returns", "never_returns_in_to_thread", "deaf"])
async def test_code_that_never_returns_is_reclaimed_with_its_process_at_no_cost_to_the_rest(fleet, subagent):
    role(fleet, leaseMs=2000)
    worker = await fleet.worker("--grace", 0)
    bystander = await held(fleet)
    stuck = [await fleet.client.dispatch(subagent, "", parent="req", timeout_ms=50) for _ in range(30)]
    assert {(await fleet.client.wait(task, 60)).error.code for task in stuck} == {"stale"}
    await worker.logged("worker ready", 2)

    fleet.open("go")
    await worker.logged("worker stopped")
    assert ((await fleet.client.get(bystander)).state, fleet.untold("started")) == ("completed", [])
    pid, threads = json.loads(await fleet.client.run("census", "", parent="req"))
    assert pid != worker.pid and threads < 10
    assert (await fleet.client.status()).pools[0].active == 0


async def test_code_that_blocks_the_loop_but_makes_progress_finishes_and_makes_no_other_task_stale(fleet):
    role(fleet, leaseMs=2000, backgroundStaleTimeoutMs=1500, globalSweepIntervalMs=100)
    await asyncio.gather(fleet.worker(), fleet.sweeper())
    patient = await fleet.client.dispatch("patient", "", parent="req")
    await fleet.told("started")
    busy = await fleet.client.wait(await fleet.client.dispatch("busy", "4", parent="req"), 60)
    (fleet.folder / "done").touch()
    assert [(task.state, task.attempts) for task in await ended(fleet, [patient, busy])] == [("completed", 1)] * 2


def test_a_process_does_not_outlive_a_supervisor_that_dies_as_it_forks():
    program = """
import os, signal, subprocess
from workers.process.supervisor import Supervisor

subprocess.Popen = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)  # in place of starting the guard
with Supervisor() as supervisor:
    supervisor.start(lambda _: print("it ran unguarded"))
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout, ended.stderr) == (-signal.SIGKILL, "", "")
