"""A Redis server, a role, and real worker and sweeper processes, for one test."""

import asyncio
import json
import os
import signal
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, CompletedProcess

import redis.asyncio
import yaml

from dispatcher import Dispatcher
from dispatcher.config import FleetConfig, load_role
from tests.support.forkserver import Forked
from tests.support.invariants import check_invariants, leftovers

ROOT = Path(__file__).parents[2]
PATIENCE = 60
YEARS_MS = 10**11
SWEEP_FINDINGS = ("repaired", "a Redis function met an error and went on")

STOCK = [
    {"name": name, "handler": f"tests.support.handlers:{name}"} for name in ("echo", "hold", "hold_in_thread", "fail")
]


async def eventually(look, *, seconds=PATIENCE):
    """Returns the first true answer of `look`, plain or async. For what has no signal, such as a counter in Redis."""
    async with asyncio.timeout(seconds):
        while True:
            answer = look()
            if answer := await answer if asyncio.iscoroutine(answer) else answer:
                return answer
            await asyncio.sleep(0.01)


class Process:
    """A running `dispatcher` command. `logs` has each line of its stderr, parsed where it is JSON.

    For a worker, `id` and `pid` are those of its first worker process. Signals go to the supervisor, so `kill` and
    `freeze` are the loss of a whole machine.
    """

    def __init__(self, process):
        self.process = process
        self.pid = process.pid
        self.logs = []
        self._more = asyncio.Event()
        self._reading = asyncio.create_task(self._read())

    async def _read(self):
        async for line in self.process.stderr:
            text = line.decode(errors="replace").rstrip()
            if '"task ended"' not in text:
                print(f"[{self.pid}] {text}")
            try:
                self.logs.append({**json.loads(text)})
            except (ValueError, TypeError):
                self.logs.append({"event": text})
            self._more.set()
        self._more.set()

    async def logged(self, event, count=1):
        """Waits until `count` log lines have `event` in theirs, and returns the last."""
        async with asyncio.timeout(PATIENCE):
            while len(found := [line for line in self.logs if event in line.get("event", "")]) < count:
                assert not self._reading.done(), f"it exited without logging {event!r}: {self.logs[-5:]}"
                self._more.clear()
                await self._more.wait()
        return found[count - 1]

    def signal(self, number):
        with suppress(ProcessLookupError):
            self.process.send_signal(number)

    async def exited(self):
        await self._reading
        return await self.process.wait()

    async def stop(self):
        self.signal(signal.SIGTERM)
        return await self.exited()

    async def kill(self):
        self.signal(signal.SIGKILL)
        await self.exited()

    def freeze(self):
        self.signal(signal.SIGSTOP)
        os.kill(self.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)
        self.signal(signal.SIGCONT)


class Fleet:
    """Use it as the fixture `fleet`, or as `async with Fleet(server, folder)` on a server with other options."""

    forks = False  # tests switch it on: see forkserver.py. Measurements need processes that start the ordinary way.

    def __init__(self, server, folder, *, url=None, namespace="dispatch"):
        self.server = server
        self.redis = server.redis  # blocking
        self.folder = folder
        self.url = url or server.url
        self.namespace = namespace
        self.client = Dispatcher(self.url, namespace)
        self.check_for_leaks = True
        self.processes = []
        unrelated = ("ROLEBOX_", "OPENAI_", "ANTHROPIC_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(unrelated)}
        self.env |= {"PYTHONPATH": str(ROOT), "TEST_GATES_URL": f"unix://{server.socket}"}
        self.env |= {"ROLEBOX_DISPATCH_REDIS_URL": self.url, "ROLEBOX_DISPATCH_NAMESPACE": namespace}
        self.role()

    def role(self, subagents=STOCK, *, handlers=None, top=None, **settings):
        """Writes role.yaml: `settings` are its dispatch block, `top` its other keys, `handlers` is handlers.py."""
        document = {"name": "Test", "subagents": list(subagents), "dispatch": settings, **(top or {})}
        (self.folder / "role.yaml").write_text(yaml.safe_dump(document), "utf-8")
        if handlers:
            (self.folder / "handlers.py").write_text(textwrap.dedent(handlers), "utf-8")

    async def publish(self):
        """For a test with no worker."""
        return await self.client.publish(load_role(self.folder, env=self.env))

    async def spawn(self, *arguments, env=None):
        process = Process(await self._start(arguments, env, stdin=DEVNULL, stdout=DEVNULL))
        self.processes.append(process)
        return process

    async def worker(self, *arguments, env=None):
        worker = await self.spawn("worker", *arguments, env=env)
        ready = await worker.logged("worker ready")
        worker.id, worker.pid = ready["worker"], ready["pid"]
        return worker

    async def workers(self, count, *arguments, env=None):
        return await asyncio.gather(*(self.worker(*arguments, env=env) for _ in range(count)))

    async def sweeper(self, *arguments, env=None):
        sweeper = await self.spawn("sweeper", *arguments, env=env)
        await sweeper.logged("sweeper ready")
        return sweeper

    async def cli(self, *arguments, env=None, stdin="", module="dispatcher"):
        process = await self._start(arguments, env, stdin=PIPE if stdin else DEVNULL, stdout=PIPE, module=module)
        out, err = await process.communicate(stdin.encode() or None)
        return CompletedProcess(arguments, process.returncode, out.decode(), err.decode())

    async def _start(self, arguments, env, *, stdin, stdout, module="dispatcher"):
        sets_up_python = any(name.startswith("PYTHON") for name in env or ())
        arguments, env = [*map(str, arguments)], self.env | (env or {})
        place = {"cwd": self.folder, "env": env, "stdout": stdout}
        if self.forks and stdin == DEVNULL and not sets_up_python:
            uses_fleet = module == "dispatcher" and env.get("ROLEBOX_DISPATCH_REDIS_URL")
            return await Forked.start(module, arguments, **place, may_start_stack=not uses_fleet)
        command = [sys.executable, "-P", "-m", module, *arguments]
        return await asyncio.create_subprocess_exec(*command, stdin=stdin, stderr=PIPE, limit=2**24, **place)

    async def told(self, name):
        """The next value that a handler gave to `tell(name, value)`."""
        async with redis.asyncio.Redis(unix_socket_path=self.server.socket, decode_responses=True) as client:
            entry = await client.blpop([f"test-told:{name}"], PATIENCE)
        assert entry, f"no handler told {name!r}"
        return entry[1]

    def untold(self, name):
        """What handlers have told that the test has not waited for."""
        return self.redis.lrange(f"test-told:{name}", 0, -1)

    def open(self, *gates):
        for name in gates:
            self.redis.rpush(f"test-gate:{name}", 1)

    async def until(self, task, **wanted):
        """Waits until the task has these attributes, such as state="parked", and returns it."""

        async def look():
            found = await self.client.get(getattr(task, "id", task))
            matches = all(getattr(found, name) == value for name, value in wanted.items())
            assert matches or not found.ended or found.worker, f"it ended instead: {found}"
            return found if matches else None

        return await eventually(look)

    def advance(self, ms):
        """Moves the store's clock on. Leases go by it too, so a live worker's may have run out afterwards."""
        self.redis.hincrby(f"{self.namespace}:config", "clockOffsetMs", ms)

    async def __aenter__(self):
        return self

    async def __aexit__(self, failure, *_):
        try:
            for process in self.processes:
                process.signal(signal.SIGKILL)
            await asyncio.gather(*(process.exited() for process in self.processes))
            if self.check_for_leaks and not failure and self.redis.hexists(f"{self.namespace}:config", "revision"):
                await self._check_for_leaks()
        finally:
            await self.client.close()

    @property
    def store(self):
        return self.client._store

    async def _check_for_leaks(self):
        """Whatever the test left: the store is sound, and cancelling it all and waiting out retention empties it."""
        store = self.store
        # A worker's sweep would repair a fault, or take it out of Redis, before the checks below could find it.
        logs = [line for process in self.processes for line in process.logs]
        if not any(line.get("event") == "sweeper ready" for line in logs):
            assert [line for line in logs if line.get("event") in SWEEP_FINDINGS] == []
        await store.run_deferred()
        check_invariants(self.redis, self.namespace)
        if any(
            text not in (None, "null") for text in self.redis.hmget(f"{self.namespace}:config", "onEnd", "schedules")
        ):
            quiet = (await self.client.config()).published.model_copy(update={"on_end": None, "schedules": {}})
            await self.client.update_config(lambda config: FleetConfig(quiet, config.live))
        for request in self.redis.zrange(f"{self.namespace}:requests", 0, -1):
            await self.client.cancel_request(request)
        for worker in self.redis.zrange(f"{self.namespace}:workers", 0, -1):
            await store.workers.retire(worker)
        await store.run_deferred()
        for _ in range(6):  # what one task kept goes a round after it
            self.advance(YEARS_MS)
            await store.maintenance.run_due()
            await store.maintenance.forget()
            await store.run_deferred()
            if not (left := leftovers(self.redis, self.namespace)):
                return
        raise AssertionError(f"left in Redis: {left[:20]}")
