"""The fleet that a run works on: one Redis, one provider, and processes that are started again whenever they exit."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import signal
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ops.chaos.models import Models
from ops.chaos.orders import CALLERS, MAPPERS, ROLE, SUBAGENTS
from ops.chaos.proxy import Proxy
from ops.chaos.record import Entry, Record
from ops.chaos.servers import Servers
from tests.support.programs import install_stand_ins
from tests.support.repos import commit

START_SECONDS = 120
_ROOT = Path(__file__).parents[2]


class Service:
    """A `dispatcher` command behind a proxy of its own, and what a container runtime would do for it."""

    def __init__(
        self, name: str, arguments: list[str], proxy: Proxy, folder: Path, disk: Path, provider_url: str
    ) -> None:
        self.name = name
        self.proxy = proxy
        self.ready = asyncio.Event()
        self._arguments = arguments
        self._folder = folder
        self._record = Record(folder)
        self._signalled = False
        self._children: list[int] = []  # a supervisor's worker processes, oldest first
        self._env = {
            "PYTHONPATH": str(_ROOT),
            "ROLEBOX_DISPATCH_REDIS_URL": proxy.url,
            "CHAOS_PROVIDER": provider_url,
            "CHAOS_KEY": name,  # so the provider knows which worker calls
            "CHAOS_PYTHON": sys.executable,
            "CHAOS_PROGRAM": str(ROLE.with_name("program.py")),
            "CHAOS_SHARED_KEY": "shared",
            "PATH": f"{folder / 'programs'}{os.pathsep}{os.defpath}",
            "TMPDIR": str(disk),
        }

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def pids(self) -> list[int]:
        self._children = [pid for pid in self._children if _parent_of(pid) == self.pid]
        return [self.pid, *self._children]

    def crash(self) -> None:
        """Kills a worker process, and leaves its supervisor to repair that."""
        for pid in self.pids[1:2]:
            self._record.add("crashed", pid=pid, task=None)
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def signal(self, number: signal.Signals) -> None:
        if number in (signal.SIGKILL, signal.SIGTERM):
            self._signalled = True
            self.ready.clear()
        with suppress(ProcessLookupError):
            self._process.send_signal(number)

    async def keep_running(self) -> None:
        command = [sys.executable, "-P", "-m", "dispatcher", *self._arguments]
        while True:
            self._signalled = False
            self._process = await asyncio.create_subprocess_exec(
                *command, cwd=self._folder, env=self._env, stderr=asyncio.subprocess.PIPE, limit=1 << 24
            )
            try:
                await self._follow_log()
            except BaseException:
                self.signal(signal.SIGKILL)
                raise
            finally:
                status = await self._process.wait()
                # One that is started during an outage exits too, and says why.
                for pid in (self.pid, *self._children):
                    self._record.add("exited", pid=pid, status=status, by_itself=self.ready.is_set())
                self._children.clear()
                self.ready.clear()

    async def _follow_log(self) -> None:
        assert self._process.stderr
        with (self._folder / "processes.log").open("a", buffering=1) as log:
            async for raw in self._process.stderr:
                line = raw.decode(errors="replace")
                if '"task ended"' in line or "OrderedError" in line:
                    continue
                log.write(f"[{self.name} {self.pid} {time.monotonic():.3f}] {line}")
                self._read(json.loads(line) if line.startswith("{") else {"event": line, "level": "error"})

    def _read(self, line: Entry) -> None:
        event = line["event"]
        if event == "worker ready":
            self._children.append(line["pid"])
        if event == f"{self._arguments[0]} ready" and not self._signalled:
            self.ready.set()
        if " died" in event:  # the judge looks for the cause
            self._record.add("died", pid=line["pid"], reason=line["reason"])
            self._record.add("exited", pid=line["pid"], status=None, by_itself=False)
        elif (line["level"] == "error" or event == "repaired" or "exception" in line) and not _is_due_to_a_fault(line):
            self._record.add("complaint", pid=self.pid, line=json.dumps(line))


def _is_due_to_a_fault(line: Entry) -> bool:
    if "blocked past the stale timeout" in line["event"]:
        return str(line["task"]).startswith("crash")
    is_at_start = "cannot start" in line["event"] or line["event"].startswith("error: ")
    return is_at_start and "cannot reach Redis" in str(line)


def _parent_of(pid: int) -> int | None:
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])
    return None


@dataclass
class Stage:
    servers: Servers
    models: Models
    workers: list[Service]
    sweeper: Service
    producers: Proxy

    @property
    def proxies(self) -> list[Proxy]:
        return [self.producers, *(each.proxy for each in (self.sweeper, *self.workers))]


@asynccontextmanager
async def set_stage(folder: Path, workers: int, seed: int) -> AsyncIterator[Stage]:
    """Every second worker runs only the handlers. With an even seed, Redis is under Sentinel."""
    shutil.copy(ROLE, folder)
    commit(folder / "repo", {"log": ""})
    install_stand_ins(folder / "programs")
    (folder / "maps").mkdir()
    async with AsyncExitStack() as exits:
        disk = Path(exits.enter_context(TemporaryDirectory(prefix="chaos-disk-", ignore_cleanup_errors=True)))
        servers = Servers(exits.enter_context(ExitStack()), has_sentinel=seed % 2 == 0)
        if servers.has_sentinel:
            await servers.ready_for_failover()
        models = exits.enter_context(Models(Record(folder), seed))
        proxies = [await exits.enter_async_context(servers.new_proxy()) for _ in range(workers + 2)]
        only = ["--only", *(name for name in SUBAGENTS if name not in CALLERS + MAPPERS)]
        commands = {f"worker-{n}": ["worker", "--grace", "0.1", *(only if n % 2 else ())] for n in range(workers)}
        services = [
            Service(name, command, proxies.pop(), folder, disk, models.url)
            for name, command in ({"sweeper": ["sweeper"]} | commands).items()
        ]
        stage = Stage(servers, models, services[1:], services[0], proxies.pop())
        running = [asyncio.create_task(service.keep_running()) for service in services]
        try:
            async with asyncio.timeout(START_SECONDS):
                for service in services:
                    await service.ready.wait()
            yield stage
        finally:
            for task in running:
                task.cancel()
            await asyncio.wait(running)
