"""The parent of a local stack's processes: keeper.py FOLDER GRACE_SECONDS [FILE_TO_REMOVE]

It leads a process group of its own, so it is still there to clean up when its owner is killed. It starts each program
that arrives on stdin as a line of JSON, the server first, and starts again one that dies after it was ready. On an
empty line, or once its owner is gone, it stops them all and removes FOLDER. SIGTERM does the same with no grace.

It is run by its path and imports only the standard library, so that it starts at once.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

TICK_SECONDS = 0.25
RESTART_SECONDS = 2.0  # between two starts of one program
EXIT_SECONDS = 4.0  # after the grace, to hand tasks back
SERVER_STOP_SECONDS = 30.0


@dataclass
class Program:
    name: str
    argv: list[str]
    env: dict[str, str]

    def start(self) -> None:
        self.started = time.monotonic()
        self.process = subprocess.Popen(self.argv, stdin=subprocess.DEVNULL, env=os.environ | self.env)


def ready_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.ready"


def failure_file(folder: Path, name: str) -> Path:
    """It says why a program ended before it was ready."""
    return folder / f"{name}.failed"


def supervise(folder: Path, programs: list[Program], stopping: Callable[[], bool]) -> None:
    owner, unread = os.getppid(), b""
    # The parent is watched as well as stdin, which a fork of the owner could hold open.
    while not stopping() and os.getppid() == owner:
        if select.select([sys.stdin], [], [], TICK_SECONDS)[0]:
            if not (received := os.read(sys.stdin.fileno(), 65536)):
                return
            *lines, unread = (unread + received).split(b"\n")
            for line in lines:
                if not line:
                    return
                program = Program(**json.loads(line))
                program.start()
                programs.append(program)
        for program in programs:
            if (status := program.process.poll()) is None:
                continue
            if not ready_file(folder, program.name).exists():
                with contextlib.suppress(FileExistsError), failure_file(folder, program.name).open("x") as file:
                    file.write(f"the local {program.name} exited with status {status} as it started")
            elif time.monotonic() > program.started + RESTART_SECONDS:
                program.start()


def stop(programs: list[Program], seconds: float, hurry: Callable[[], bool] = lambda: False) -> None:
    """A worker takes a first SIGTERM as "finish your tasks", and a second as "hand them back"."""
    terminate(programs, seconds, hurry)
    if hurry():
        terminate(programs, EXIT_SECONDS, lambda: False)
    for program in programs:
        program.process.kill()
        program.process.wait()


def terminate(programs: list[Program], seconds: float, hurry: Callable[[], bool]) -> None:
    for program in programs:
        program.process.terminate()
    deadline = time.monotonic() + seconds
    while any(program.process.poll() is None for program in programs) and time.monotonic() < deadline:
        time.sleep(0.01)
        if hurry():
            return


def main() -> None:
    folder, grace, extra_files = Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    programs: list[Program] = []
    try:
        supervise(folder, programs, terminated.is_set)
    finally:
        try:
            for name in extra_files:
                Path(name).unlink(missing_ok=True)
            stop(programs[1:], grace + EXIT_SECONDS, terminated.is_set)
            stop(programs[:1], SERVER_STOP_SECONDS)  # last: workers hand their tasks back to it
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            os.killpg(os.getpid(), signal.SIGKILL)  # what handlers left running, and this process


if __name__ == "__main__":
    main()
