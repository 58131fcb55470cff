"""Starts Python programs, such as `dispatcher` commands, by forking a process that has imported the libraries already.

Each is a real process that runs the program's real code. Importing the model SDKs anew in each would be most of the
time that the tests take. The tests of local mode itself, the deployment tests and the wheel check start theirs the
ordinary way.
"""

import asyncio
import fcntl
import json
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from subprocess import PIPE
from types import SimpleNamespace

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.preloaded"])


def _become_program(module, arguments, cwd, env, ends, may_start_stack):
    for number, end in enumerate(ends):
        os.dup2(end.fileno() if end else os.open(os.devnull, os.O_RDWR), number)
        if end:
            end.close()
    sys.stdin, sys.stdout, sys.stderr = (
        open(number, mode, buffering, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for number, mode, buffering in [(0, "r", -1), (1, "w", -1), (2, "w", 1)]
    )
    os.chdir(cwd)
    if may_start_stack:
        _SpareSupervisor()
    _run(module, arguments, env)


def _run(module, arguments, env):
    """Does what `python -m` does, and exits."""
    set_on_import = {name: value for name, value in os.environ.items() if name.startswith("PYDANTIC_AI_")}
    os.environ.clear()
    os.environ.update(set_on_import | env)
    tempfile.tempdir = None
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
    sys.exit()


class _SpareSupervisor:
    """A fork that waits to become the supervisor of the program's first local stack, and stands in for its Popen.

    It is made before the program runs, so that it inherits no thread, event loop or user's code.
    """

    def __init__(self):
        from dispatcher.local import stack

        self._channel, theirs = socket.socketpair()
        self.returncode = None
        self.pid = os.fork()
        if not self.pid:
            self._channel.close()
            self._become_supervisor(theirs)
        theirs.close()
        stack.subprocess = self._patched = SimpleNamespace(**vars(subprocess) | {"Popen": self._start})

    def _start(self, command, *, stdin, stdout, bufsize, env, pass_fds, start_new_session):
        assert (command[1:3], stdin, start_new_session) == (["-P", "-m"], PIPE, True)
        self._patched.Popen = subprocess.Popen
        reading, writing = os.pipe()
        self.stdin = open(writing, "wb", bufsize)  # noqa: SIM115
        with self._channel:
            socket.send_fds(self._channel, [b"."], [reading, stdout, *pass_fds])
            self._channel.sendall(json.dumps([command[3], command[4:], env, [0, 1, *pass_fds]]).encode())
        os.close(reading)
        return self

    @staticmethod
    def _become_supervisor(channel):
        os.setsid()
        with channel, channel.makefile() as text:
            _, received, *_ = socket.recv_fds(channel, 1, maxfds=16)
            if not received:  # the program has ended with no stack
                os._exit(0)
            module, arguments, env, numbers = json.load(text)
        # Each descriptor gets the number that it has in the program, which another of them may have here.
        moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in received]
        for each in received:
            os.close(each)
        for each, number in zip(moved, numbers, strict=True):
            os.dup2(each, number)
            os.close(each)
        _run(module, arguments, env)

    def poll(self, flags=os.WNOHANG):
        if self.returncode is None and (found := os.waitpid(self.pid, flags))[0]:
            self.returncode = os.waitstatus_to_exitcode(found[1])
        return self.returncode

    def wait(self):
        return self.poll(0)

    def terminate(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGTERM)


class Forked:
    """As much of asyncio's Process as the tests use. Its stdin is empty."""

    @classmethod
    async def start(cls, module, arguments, *, cwd, env, stdout, may_start_stack):
        self = cls()
        out = _FORKS.Pipe(duplex=False) if stdout == PIPE else (None, None)
        err = _FORKS.Pipe(duplex=False)
        self._process = _FORKS.Process(
            target=_become_program, args=(module, arguments, cwd, env, [None, out[1], err[1]], may_start_stack)
        )
        self._process.start()
        self.pid = self._process.pid
        self.stdout, self.stderr = [await _reader(*pipe) if pipe[0] else None for pipe in (out, err)]
        self._exited = asyncio.Event()
        asyncio.get_running_loop().add_reader(self._process.sentinel, self._on_exit)
        self.returncode = None
        return self

    def _on_exit(self):
        asyncio.get_running_loop().remove_reader(self._process.sentinel)
        self._process.join()
        self.returncode = self._process.exitcode
        self._process.close()
        self._exited.set()

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    async def wait(self):
        await self._exited.wait()
        return self.returncode

    async def communicate(self, _nothing):
        out, err, _ = await asyncio.gather(self.stdout.read(), self.stderr.read(), self.wait())
        return out, err


async def _reader(our_end, their_end):
    their_end.close()
    reader = asyncio.StreamReader(limit=2**24)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), our_end)
    return reader
