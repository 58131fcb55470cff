"""Runs a program in its own process group, which is killed when the task stops or the worker dies."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import functools
import os
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, cast

from dispatcher.errors import TaskFailedError
from dispatcher.limits import MAX_PROMPT_BYTES
from dispatcher.support.waits import cancel_and_wait, until_readable
from workers.programs import scratch

TERM_GRACE_SECONDS = 0.5  # for the program to stop its own subprocesses; a cancel must take under a second
CHUNK_BYTES = 64 * 1024

# The guard is a shell that kills the program if the worker dies.
# It reads a process group's id, and then waits for its input to close. The kernel closes it when the worker
# dies, however it dies. On an orderly end the guard is killed first, so it never signals an id that was used again.
_GUARD = 'read group || exit; read _; kill -s TERM -- "-$group" && sleep 1 && kill -s KILL -- "-$group"'

Sink = Callable[[str], object]


async def run_program(
    argv: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    stdin: bytes = b"",
    on_stdout: Sink,
    on_stderr: Sink | None = None,
    idle_seconds: float,
    pass_fds: Sequence[int] = (),
) -> int:
    """Runs a program to its end and returns its exit status, which is negative for a signal.

    Without `on_stderr`, both streams go to `on_stdout`. When the program exits while one of its subprocesses
    keeps a pipe open, this returns after `idle_seconds` without output. If the program cannot start, it raises
    SetupError for a shortage on the worker's machine, and otherwise TaskFailedError.
    """
    loop = asyncio.get_running_loop()
    last_output_at = loop.time()

    async def pump(pipe: IO[bytes], sink: Sink) -> None:
        nonlocal last_output_at
        decoder, is_open = codecs.getincrementaldecoder("utf-8")("replace"), True
        while is_open:
            await until_readable(pipe.fileno())
            is_open = bool(chunk := os.read(pipe.fileno(), CHUNK_BYTES))
            if text := decoder.decode(chunk, final=not is_open):
                sink(text)
            last_output_at = loop.time()

    async with _process_group(argv, cwd, env, stdin, pass_fds, merge=on_stderr is None) as (process, exited):
        pipes = [(process.stdout, on_stdout), (process.stderr, on_stderr)]
        pumps = {asyncio.create_task(pump(pipe, sink)) for pipe, sink in pipes if pipe and sink}
        waiting: set[asyncio.Future[Any]] = {exited, *pumps}
        try:
            while waiting:
                timeout = None if exited in waiting else max(last_output_at + idle_seconds - loop.time(), 0.01)
                done, waiting = await asyncio.wait(waiting, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                for future in done:
                    future.result()
                if done:
                    last_output_at = loop.time()
                elif loop.time() >= last_output_at + idle_seconds:
                    break
        finally:
            await cancel_and_wait(pumps)
    return process.returncode


async def can_set_up() -> bool:
    """Returns whether the worker can write a temporary file and start a program, by trying both."""
    try:
        argv, stdin = ["/bin/sh", "-c", ":"], bytes(MAX_PROMPT_BYTES)
        await run_program(argv, cwd=Path("/"), env={}, stdin=stdin, on_stdout=lambda _: None, idle_seconds=0)
    except (scratch.SetupError, TaskFailedError):
        return False
    return True


def describe_exit(status: int) -> str:
    """Puts an exit status into words."""
    return f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"


@contextlib.asynccontextmanager
async def _process_group(
    argv: Sequence[str], cwd: Path, env: Mapping[str, str], stdin: bytes, pass_fds: Sequence[int], merge: bool
) -> AsyncIterator[tuple[subprocess.Popen[bytes], asyncio.Future[Any]]]:
    # Uses Popen and not asyncio's subprocesses, so that no await comes between starting the program and telling the
    # guard its id.
    start = functools.partial(subprocess.Popen, bufsize=0, start_new_session=True)
    pipe, null = subprocess.PIPE, subprocess.DEVNULL
    with contextlib.ExitStack() as exits:
        # The input is a file, since a pipe would block if the program never read it.
        with _starting(argv[0]), tempfile.TemporaryFile(dir=scratch.folder) as given:
            given.write(stdin)
            given.seek(0)
            guard = start(["/bin/sh", "-c", _GUARD], stdin=pipe, stdout=null, stderr=null, env={"PATH": os.defpath})
            exits.enter_context(guard)
            errors = subprocess.STDOUT if merge else pipe
            process: subprocess.Popen[Any] = start(
                argv, stdin=given, stdout=pipe, stderr=errors, cwd=cwd, env=env, pass_fds=pass_fds
            )
            cast(IO[bytes], guard.stdin).write(b"%d\n" % process.pid)
            exited = _exit_of(process)
        try:
            yield process, exited
        finally:
            try:
                _signal_group(process.pid, signal.SIGTERM)
                await asyncio.wait([exited], timeout=TERM_GRACE_SECONDS)
            finally:
                _signal_group(process.pid, signal.SIGKILL)
                guard.kill()
                for stream in filter(None, (process.stdout, process.stderr)):
                    stream.close()
            await asyncio.wait([exited])


@contextlib.contextmanager
def _starting(program: str) -> Iterator[None]:
    try:
        with scratch.setting_up():
            yield
    except OSError as error:
        raise TaskFailedError.built_in(f"cannot start {program!r}: {error.strerror}", "command") from None


def _exit_of(process: subprocess.Popen[bytes]) -> asyncio.Future[Any]:
    """Waits for the process on a new thread, so that long-running programs do not fill the loop's shared pool."""
    pool = ThreadPoolExecutor(1, "program")
    exited = asyncio.get_running_loop().run_in_executor(pool, process.wait)
    pool.shutdown(wait=False)
    return exited


def _signal_group(group: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
