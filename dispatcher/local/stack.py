"""Starts a local stack, waits until it is ready, finds it again, and stops it.

The process that calls `local_stack` is the stack's owner. It starts supervisor.py, which starts everything else.
"""

from __future__ import annotations

import asyncio
import fcntl
import hashlib
import json
import os
import re
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from dispatcher.errors import ConfigError, InvalidInputError
from dispatcher.names import DEFAULT_NAMESPACE, NAMESPACE_VARIABLE, REDIS_URL_VARIABLE
from dispatcher.store import Store, decode
from dispatcher.support.logs import log_level
from dispatcher.support.waits import first_of

if TYPE_CHECKING:
    from dispatcher.config import Role

SOCKET_NAME = "redis.sock"
MAX_FAILURE_BYTES = 4096
_LOG_NAME = "redis.log"
_FAKE_DATA_NAME = "fakeredis.data"
_ROLE_VARIABLE = "ROLEBOX_LOCAL_ROLE"
_MAX_TEMP_PATH_BYTES = 50  # a socket's whole path may have about 100
_PERSISTENT_GRACE_SECONDS = 25.0
_LOCK_SECONDS = 60  # how long to wait for a stack that is still stopping
_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class ServerPlan:
    """The supervisor's argument: how to start the Redis server, and what to clean up."""

    owner: int  # its process id
    folder: str
    argv: list[str]  # of the Redis server
    log_level: str
    failures: int  # a pipe to the owner, for the reason why the stack cannot start
    locks: list[int]  # descriptors that the supervisor keeps open, so that they stay locked until it exits
    up_file: str | None  # of a `dispatcher up`, which the supervisor removes when it stops


@dataclass(frozen=True)
class WorkPlan:
    """How to start the workers. The owner sends it to the supervisor once the settings are published."""

    namespace: str
    role: str
    document: dict[str, Any] | None  # of an App, which the supervisor then need not have imported again
    model: str | None
    workspace: str
    workers: int
    grace: float
    is_private: bool
    needed_models: list[str] | None  # None if the owner has not said what it will run
    import_path: list[str]  # the owner's, so that a handler which it can import is found


@asynccontextmanager
async def local_stack(
    role_path: str | os.PathLike[str],
    *,
    namespace: str = DEFAULT_NAMESPACE,
    model: str | None = None,
    workspace: str | os.PathLike[str] | None = None,
    workers: int = 1,
    agent_workers: int = 1,
    needs: Sequence[str] = (),
    slots: int | None = None,
    persistent: bool = False,
    document: dict[str, Any] | None = None,
    data: Path | None = None,
) -> AsyncIterator[str]:
    """Yields the Redis URL of a stack that is ready for tasks.

    It does not start unless the subagents in `needs` exist and have their API keys. A `persistent` stack keeps its
    queue in the workspace, and is found there by other commands. A `document` stands for the role file's data.
    With `data`, it is the stack of one `map`: it keeps its queue in that folder, starts paused, and runs no schedule.
    Where nobody has set a limit, a stack that is not persistent has this many `slots`, or else `maxConcurrent: auto`.
    If `needs` has only agents, which share no state in a worker, it has at least `agent_workers`.
    """
    given = Path(os.path.abspath(Path(role_path, "role.yaml") if os.path.isdir(role_path) else role_path))
    home, role_file = Path(workspace or given.parent).resolve(), str(given.resolve())

    def read_role() -> Role:
        from dispatcher.config import loader  # not at the top: every command comes here to look for a stack
        from dispatcher.config.role import names_app

        nonlocal document
        file = Path(role_path) if document and not os.path.isdir(role_path) else loader.role_file(role_path)
        read = document or loader.read_role_file(file)
        document = {**read, "schedules": None} if data else read if names_app(file) else document
        role = loader.role_from(document or read, file, model=model, env=os.environ)
        if not home.is_dir():
            raise ConfigError(f"the workspace {home} is not a folder")
        return role

    if persistent:
        read_role()  # a bad role must leave no data in the workspace
    if os.environ.get(_ROLE_VARIABLE) == role_file:  # else each worker would start another, without end
        raise ConfigError(
            'a worker cannot start a stack of its own role: put the code that does under `if __name__ == "__main__":`'
        )
    if workers < 1:
        raise InvalidInputError("a local stack needs at least one worker")
    env = {NAMESPACE_VARIABLE: namespace, _ROLE_VARIABLE: role_file}
    level = log_level("info" if persistent else "error")

    async with _running_server(home if persistent else None, level, env, data) as supervisor:
        role = read_role()  # while the supervisor starts
        await supervisor.until_serving()
        store = Store(supervisor.url, namespace, patience=60)
        try:
            # The stack may be started for a handler alone. Its workers check the prices if they load agents.
            await store.publish(role, check_prices=False, own_slots=None if persistent else slots or "auto")
            routes = [await store.call("route", name) for name in needs]
            models = [route["model"] for route in routes if route["kind"] == "agent"] if needs else None
            if models and len(models) == len(needs):
                workers = max(workers, agent_workers)
            if data:
                await take_over(store)
            dead = await _worker_ids(store)  # the leases of an earlier run's workers may not have run out yet
            path = [os.path.abspath(entry) for entry in sys.path]
            grace = _PERSISTENT_GRACE_SECONDS if persistent else 0
            supervisor.start_work(
                WorkPlan(
                    namespace, str(given), document, model, str(home), workers, grace, not persistent, models, path
                )
            )

            async def is_ready() -> bool:
                return len(await _worker_ids(store) - dead) >= workers

            await supervisor.until(is_ready)
        finally:
            await store.close()
        if persistent:
            running = RunningStack(str(supervisor.socket), role_file)
            _up_file(home).write_text(json.dumps(asdict(running)), encoding="utf-8")
        yield supervisor.url


async def take_over(store: Store) -> None:
    """Retires the workers of a killed `map`, and pauses its queue until the rerun has decided what to go on with."""
    await store.call_with("set_paused", {"paused": True})
    for worker in await _worker_ids(store):
        await store.workers.retire(worker)


async def _worker_ids(store: Store) -> set[str]:
    return {worker.id for worker in decode.status(await store.call("status")).workers}


@asynccontextmanager
async def redis_alone(workspace: Path | None = None, data: Path | None = None) -> AsyncIterator[str]:
    """Yields the URL of a Redis with no worker. It has the queue in `data`, or that of an `up` in `workspace`."""
    async with _running_server(workspace, log_level("error"), {}, data) as supervisor:
        await supervisor.until_serving()
        yield supervisor.url


@asynccontextmanager
async def _running_server(
    workspace: Path | None, level: str, env: dict[str, str], data: Path | None
) -> AsyncIterator[_SupervisorProcess]:
    """Starts a supervisor, and yields it at once. Data is kept in the `workspace` of an `up`, or in `data`."""
    data = data_folder(workspace) if workspace else data and data.absolute()
    program = _choose_server(data, is_up=bool(workspace))
    async with AsyncExitStack() as exits:
        locks = [await exits.enter_async_context(_lock_data_folder(data, workspace))] if data else []
        folder = _socket_folder(workspace)
        command = _server_command(program, folder, data or folder, syncs=bool(workspace))
        supervisor = _SupervisorProcess(folder, command, level, env, locks, workspace)
        exits.push_async_callback(supervisor.stop)
        yield supervisor


class _SupervisorProcess:
    """The owner's handle on a running supervisor.py."""

    def __init__(
        self, folder: Path, server: list[str], level: str, env: dict[str, str], locks: list[int], workspace: Path | None
    ) -> None:
        self.socket = folder / SOCKET_NAME
        self.url = url_of(self.socket)
        self._failures, theirs = os.pipe()
        os.set_blocking(self._failures, False)
        up_file = str(_up_file(workspace)) if workspace else None
        plan = ServerPlan(os.getpid(), str(folder), server, level, theirs, locks, up_file)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "dispatcher.local.supervisor", json.dumps(asdict(plan))],
            stdin=subprocess.PIPE,
            stdout=2,  # what handlers print goes to stderr: stdout is for results, or for MCP
            bufsize=0,
            env=os.environ | env | {REDIS_URL_VARIABLE: self.url},
            pass_fds=[theirs, *locks],
            start_new_session=True,
        )
        os.close(theirs)

    def start_work(self, plan: WorkPlan) -> None:
        self._send(json.dumps(asdict(plan)))

    async def until_serving(self) -> None:
        await self.until(lambda: asyncio.to_thread(_is_serving, self.socket))

    async def until(self, check: Callable[[], Awaitable[bool]]) -> None:
        """Waits until `check` is true, or raises with the reason why the stack did not start."""

        async def passes() -> None:
            while not await check():
                await asyncio.sleep(_POLL_SECONDS)

        async def fails() -> None:
            while True:
                with suppress(BlockingIOError):
                    reason = os.read(self._failures, MAX_FAILURE_BYTES).decode(errors="replace")
                    raise ConfigError(reason or "the local stack was stopped as it started")
                await asyncio.sleep(_POLL_SECONDS)

        await first_of(passes(), fails(), seconds=None)

    async def stop(self) -> None:
        assert self._process.stdin
        with self._process.stdin:
            self._send("")
        try:
            while self._process.poll() is None:
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._process.terminate()  # if this wait was cancelled, the signal ends the workers' grace
            self._process.wait()
            os.close(self._failures)
            shutil.rmtree(self.socket.parent, ignore_errors=True)  # in case the supervisor itself was killed

    def _send(self, line: str) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{line}\n".encode())


# The Redis server and its socket


def find_server() -> str | None:
    """Returns the path of a server on PATH that is new enough to have Redis Functions."""
    for name in ("redis-server", "valkey-server"):
        if program := shutil.which(name):
            version = re.search(rb"v=(\d+)", subprocess.run([program, "--version"], capture_output=True).stdout)
            if version and int(version[1]) >= 7:
                return program
    return None


def _choose_server(data: Path | None, *, is_up: bool) -> str | None:
    """Returns the path of the server for the queue in `data`, or None for fakeredis."""
    # Neither server reads the other's files, so a rerun takes the one that the killed run had.
    if not (data and (data / _FAKE_DATA_NAME).exists()) and (program := find_server()):
        return program
    if is_up or (data and _has_queue(data)):
        raise ConfigError(
            f"{'`dispatcher up`' if is_up else f'the queue in {data}'} needs redis-server 7+ or valkey-server on PATH: "
            "install one with `apt install redis-server`, `dnf install valkey` or `brew install redis`"
        )
    return None


def _server_command(program: str | None, folder: Path, data: Path, *, syncs: bool) -> list[str]:
    if not program:
        paths = folder / SOCKET_NAME, data / _FAKE_DATA_NAME
        return [sys.executable, "-P", "-m", "dispatcher.local.fake_redis", *map(str, paths)]
    settings = {
        "port": "0",
        "unixsocket": folder / SOCKET_NAME,
        "unixsocketperm": "600",
        "dir": data,
        "save": "",
        "appendonly": "yes",  # so that a server that is started again has lost nothing
        "appendfsync": "everysec" if syncs else "no",  # "no" still writes before it replies, so a kill loses nothing
        "logfile": folder / _LOG_NAME,
        "loglevel": "warning",
    }
    return [program, *(word for name, value in settings.items() for word in (f"--{name}", str(value)))]


def last_logged(folder: Path) -> str:
    """Returns the last line of the server's log, which says why it exited."""
    log = folder / _LOG_NAME
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines() if log.exists() else []
    return lines[-1].partition(" # ")[2] if lines else "it logged nothing"


def url_of(socket: Path) -> str:
    return f"unix://{quote(str(socket))}"


def _is_serving(path: Path) -> bool:
    """Says whether a server of this user's listens on the socket, and has loaded its data."""
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            if path.stat().st_uid != os.getuid():
                return False
            probe.settimeout(5)
            probe.connect(str(path))
            probe.sendall(b"*1\r\n$4\r\nPING\r\n")
            return b"PONG" in probe.recv(64)
    except OSError:
        return False


def _socket_folder(workspace: Path | None) -> Path:
    """Makes an empty folder that only this user can enter, with a short path however deep the workspace lies.

    The persistent stack of a `workspace` gets the same path each time, so that its clients outlive a restart.
    """
    base = tempfile.gettempdir()
    if len(os.fsencode(base)) > _MAX_TEMP_PATH_BYTES:
        base = "/tmp"
    if workspace is None:
        return Path(tempfile.mkdtemp(prefix="dispatcher-", dir=base))
    folder = Path(base, f"dispatcher-{os.getuid()}-{hashlib.sha256(bytes(workspace)).hexdigest()[:12]}")
    shutil.rmtree(folder, ignore_errors=True)  # left by a power cut
    try:
        folder.mkdir(stat.S_IRWXU)
    except FileExistsError:
        raise ConfigError(f"{folder} is not yours to remove: set TMPDIR to a folder of your own") from None
    return folder


# What `dispatcher up` keeps in its workspace: its data, a lock, and up.json, by which other commands find it


@dataclass(frozen=True)
class RunningStack:
    """A running `dispatcher up`."""

    socket: str
    role: str

    @property
    def url(self) -> str:
        return url_of(Path(self.socket))


def data_folder(workspace: Path) -> Path:
    return workspace / ".rolebox" / "state" / "redis"


def has_stored_queue(workspace: Path) -> bool:
    return _has_queue(data_folder(workspace))


def _has_queue(data: Path) -> bool:
    return any(data.rglob("*.aof"))


def _up_file(workspace: Path) -> Path:
    return data_folder(workspace) / "up.json"


def find_running_stack(workspace: Path) -> RunningStack | None:
    try:
        stack = RunningStack(**json.loads(_up_file(workspace).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return stack if _is_serving(Path(stack.socket)) else None


@asynccontextmanager
async def _lock_data_folder(folder: Path, workspace: Path | None) -> AsyncIterator[int]:
    """Locks the data folder. The lock lasts for as long as any process holds the descriptor that this yields."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / ".gitignore").write_text("*\n")  # it holds prompts and conversations, and may lie in a repository
    deadline, told = asyncio.get_running_loop().time() + _LOCK_SECONDS, False
    with (folder / "up.lock").open("w") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if workspace and find_running_stack(workspace):
                    raise ConfigError(f"`dispatcher up` is already running in {workspace}") from None
                if asyncio.get_running_loop().time() > deadline:
                    raise ConfigError(f"another stack is still using {folder}") from None
            await asyncio.sleep(0.05)
            if not told:
                import structlog  # not at the top: every command comes here to look for a stack

                structlog.get_logger().info("waiting for another stack in this workspace to start or stop")
                told = True
        yield lock.fileno()
