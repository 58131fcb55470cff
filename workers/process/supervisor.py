"""The supervisor: one plain loop that forks child processes, reads their events, and restarts those that die.

`dispatcher worker` gives it a pool of worker processes, and local mode adds a Redis server. A fork starts in
milliseconds, with the libraries already loaded. Forking is safe because a supervisor has no thread, no event loop and
no connection, and imports none of the user's code.
"""

from __future__ import annotations

import atexit
import math
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from subprocess import Popen
from typing import Any, Literal, NoReturn, Self

import structlog

from dispatcher.errors import ConfigError, DispatchError
from workers.programs import scratch

log = structlog.get_logger()

# What a child process sends to its supervisor. Each event comes with a value.
ProcessEvent = Literal[
    "ready",  # it has started; the value is a worker's id
    "failed",  # it is about to exit with this error
    "finished",  # it is about to exit, and has no task left
    "blocked",  # its event loop is blocked for good, by the task with this id if that is known
    "replace",  # it should be replaced once its tasks have ended, for this reason
    "suspects",  # this many groups of suspects (see pool.py) wait for a process
    "nodes",  # it has found these nodes of the Redis Cluster
]
# What a supervisor sends to a child process.
Order = Literal[
    "start",  # its guard is running, so it may begin
    "stop",  # let the tasks run for the grace period, and exit
    "hurry",  # hand every task back, and exit
    "retire",  # let the tasks finish, however long that takes, and exit
    "isolate",  # run the waiting suspects instead of other work
]

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# The guard is a shell that kills a child process's group and removes its temporary folder once its input closes. The
# kernel closes that when the supervisor dies. The guard needs no help from the process, which may be frozen.
# It tries again if a task has made a folder read-only, or a program that is being stopped still writes there.
_GUARD = (
    'read _; kill -s KILL -- "-$1" 2>/dev/null; '
    'rm -rf -- "$2" 2>/dev/null || { sleep 1.5; chmod -R u+rwx "$2"; rm -rf -- "$2"; }'
)

_FAILED_START_SECONDS = 2.0  # before the next try, after a process failed to start
_RESTART_SECONDS = 0.5  # from one start to the next, so that a process which always dies cannot take a whole core
_TICK_SECONDS = 0.25
_PAUSE_SECONDS = 1.0  # a longer gap between two waits means that the supervisor itself was paused
_CATCH_UP_SECONDS = 5.0  # after such a pause, no process counts as hung for this long


class Supervisor:
    """Starts and polls child processes. It is a context manager, and kills the remaining ones on exit."""

    def __init__(self) -> None:
        self.stops = 0  # requests to stop so far: the first starts the grace period, and the second ends it
        self._processes: list[ChildProcess] = []
        self._guards: list[Popen[bytes]] = []
        self._awake_at = time.monotonic()
        self._lenient_until = 0.0

    def __enter__(self) -> Self:
        self._wake_up = os.pipe()
        for end in self._wake_up:
            os.set_blocking(end, False)
        signal.set_wakeup_fd(self._wake_up[1], warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in STOP_SIGNALS:
            signal.signal(number, self.ask_to_stop)
        scratch.remove_unused_folders()
        return self

    def __exit__(self, *_: object) -> None:
        self.end(self._processes, 0)
        for guard in self._guards:
            guard.wait()

    def ask_to_stop(self, *_: object) -> None:
        self.stops += 1

    def start(self, main: Callable[[Channel], None]) -> ChildProcess:
        process = ChildProcess(main, self._reset_after_fork)
        self._processes.append(process)
        self._guards.append(process.guard)
        return process

    def wait(self, also: Sequence[Any] = ()) -> list[Any]:
        """Sleeps until an event, a signal or the next tick, and polls every child process.

        Also wakes for the files in `also`, and returns those that are readable.
        """
        pipes = [process.channel.connection for process in self._processes if not process.channel.connection.closed]
        readable = wait([self._wake_up[0], *pipes, *also], _TICK_SECONDS)
        with suppress(BlockingIOError):
            os.read(self._wake_up[0], 4096)
        # Whatever paused this process, such as a laptop's sleep, has probably paused the others too.
        if time.monotonic() - self._awake_at > _PAUSE_SECONDS:
            self._lenient_until = time.monotonic() + _CATCH_UP_SECONDS
        self._awake_at = time.monotonic()
        for process in self._processes:
            process.poll()
        self._processes = [process for process in self._processes if process.status is None]
        self._guards = [guard for guard in self._guards if guard.poll() is None]
        if os.getpid() == 1:
            self._reap_orphans()
        return [each for each in also if each in readable]

    def hangs(self, process: ChildProcess) -> bool:
        return self._awake_at > max(process.channel.deadline, self._lenient_until)

    def end(self, processes: Sequence[ChildProcess], seconds: float) -> None:
        """Waits for the processes to exit, and kills those that are still there after `seconds`."""
        deadline = time.monotonic() + seconds
        while left := [process for process in processes if process.status is None]:
            if time.monotonic() >= deadline:
                for process in left:
                    process.signal(signal.SIGKILL)
            self.wait()

    def _reap_orphans(self) -> None:
        """Collects the exited processes that tasks left behind, which Linux hands to a container's first process.

        A container thus needs no init, whose environment would show the worker's keys to every program.
        """
        own = {each.pid for each in self._processes} | {guard.pid for guard in self._guards}
        with suppress(ChildProcessError):
            while (exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and exited.si_pid not in own:
                os.waitpid(exited.si_pid, 0)

    def _reset_after_fork(self) -> None:
        """Drops the supervisor's signal handlers and pipes in a new process. An open pipe would block a guard."""
        signal.set_wakeup_fd(-1)
        for number in (*STOP_SIGNALS, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        for end in self._wake_up:
            os.close(end)
        for sibling in self._processes:
            sibling.close()


class RestartingProcess:
    """Keeps one process running. If it dies before it has ever been ready, `check` raises a ConfigError."""

    def __init__(self, name: str, start: Callable[[bool], ChildProcess]) -> None:
        """`start` starts the process. Its argument says whether that replaces an earlier one."""
        self.name = name
        self.failing = False  # the last replacement could not start
        self._start = start
        self._has_run = False
        self._start_at = 0.0
        self.process: ChildProcess | None = start(False)

    def check(self) -> None:
        if process := self.process:
            if process.ready:
                self._has_run, self.failing = True, False
            if process.status is not None:
                self._handle_exit(process)
        if not self.process and time.monotonic() >= self._start_at:
            self.process = self._start(True)

    def release(self) -> None:
        """Stops watching the present process, which runs on. The next `check` starts its replacement."""
        self.process, self._has_run = None, True

    def _handle_exit(self, process: ChildProcess) -> None:
        self.process = None
        if process.ready:
            log.error(f"the {self.name} died, and is starting again", pid=process.pid, reason=process.describe_end())
            self._start_at = process.started_at + _RESTART_SECONDS
            return
        reason = process.events.get("failed") or f"the {self.name} {process.describe_end()} as it started"
        if not self._has_run:
            raise ConfigError(reason)
        log.error(f"the {self.name} cannot start, and will be tried again", reason=reason)
        self.failing, self._start_at = True, time.monotonic() + _FAILED_START_SECONDS


class Channel:
    """One end of the pipe between a supervisor and a child process, with the deadline that the two share."""

    def __init__(self, connection: Connection[Any, Any], deadline: memoryview[float]) -> None:
        self.connection = connection
        os.set_blocking(connection.fileno(), False)
        self._deadline = deadline  # in shared memory, so that moving it never waits for the supervisor
        self._sending = threading.Lock()

    @property
    def deadline(self) -> float:
        """The monotonic time after which the supervisor treats the child process as hung."""
        return self._deadline[0]

    @deadline.setter
    def deadline(self, value: float) -> None:
        self._deadline[0] = value

    def send(self, kind: ProcessEvent | Order, value: object = None) -> None:
        """Sends from any thread, without waiting. It drops the message if the other process is gone or frozen."""
        with self._sending, suppress(OSError):
            self.connection.send((kind, value))


class ChildProcess:
    """A forked process that runs `main(channel)` in a new session, with its own temporary folder.

    Its process group is killed and its folder removed when it exits, or when the supervisor dies.
    """

    def __init__(self, main: Callable[[Channel], None], after_fork: Callable[[], None]) -> None:
        self.events: dict[ProcessEvent, Any] = {}  # the latest value of each event
        self.status: int | None = None  # once it has exited; negative for a signal
        self.killed_because: str | None = None
        self.started_at = time.monotonic()
        deadline = memoryview(mmap.mmap(-1, 8)).cast("d")
        ours, theirs = Pipe()
        self.channel = Channel(ours, deadline)
        self.channel.deadline = math.inf
        folder, supervisor = scratch.name_folder(), os.getpid()

        _flush()
        # A signal between the fork and `after_fork` would run the supervisor's handler in the child process.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        if not (pid := os.fork()):
            ours.close()
            scratch.folder = folder
            _run_forked(main, Channel(theirs, deadline), after_fork, supervisor)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        theirs.close()
        self.pid = pid
        self.guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "guard", str(pid), folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"},
            start_new_session=True,
        )
        self.channel.send("start")

    @property
    def ready(self) -> bool:
        return "ready" in self.events

    def poll(self) -> None:
        """Reads the process's events, and its status if it has exited."""
        exited, status = os.waitpid(self.pid, os.WNOHANG)
        connection = self.channel.connection
        try:
            while not connection.closed and connection.poll():
                kind, value = connection.recv()
                self.events[kind] = value
        except (EOFError, OSError):
            connection.close()
        if exited:
            self.status = os.waitstatus_to_exitcode(status)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)  # ends what its tasks left running
            self.close()

    def signal(self, number: int) -> None:
        if self.status is None:
            os.kill(self.pid, number)

    def kill(self, because: str) -> None:
        self.killed_because = self.killed_because or because
        self.signal(signal.SIGKILL)

    def describe_end(self) -> str:
        """Says how the process ended, in words that follow "the process"."""
        assert self.status is not None
        if self.killed_because:
            return f"was killed because {self.killed_because}"
        if self.status < 0:
            return f"was killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exited with status {self.status}" + (f" ({self.events['failed']})" if "failed" in self.events else "")

    def close(self) -> None:
        """Closes this process's descriptors for the child process. In the supervisor, that triggers the guard."""
        assert self.guard.stdin
        self.guard.stdin.close()
        self.channel.connection.close()


def _run_forked(
    main: Callable[[Channel], None], channel: Channel, after_fork: Callable[[], None], supervisor: int
) -> NoReturn:
    """Runs `main` and exits, without returning into the supervisor's code or waiting for any thread."""
    status = 1
    try:
        os.setsid()
        after_fork()
        _wait_for_guard(channel, supervisor)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        main(channel)
        channel.send("finished")
        status = 0
    except (DispatchError, OSError) as error:
        channel.send("failed", str(error))
        status = 2
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            atexit._run_exitfuncs()
            _flush()
        finally:
            os._exit(status)


def _wait_for_guard(channel: Channel, supervisor: int) -> None:
    """Exits if the supervisor died before both the guard and this process's group existed, as nobody would kill it."""
    try:
        channel.connection.poll(None)
        channel.connection.recv()
    except (EOFError, OSError):
        os._exit(1)
    if os.getppid() != supervisor:
        os._exit(1)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # a handler may have closed or replaced it
            stream.flush()
