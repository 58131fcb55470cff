"""Redis servers of a test's own. Set TEST_REDIS_SERVER to a program's path to try another version, or Valkey."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import redis


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def server_program():
    program = shutil.which(os.environ.get("TEST_REDIS_SERVER") or "redis-server") or shutil.which("valkey-server")
    assert program, "the tests need redis-server 7 or later, or valkey-server, on PATH: `ops/dev test` installs one"
    return program


class RedisServer:
    """On a Unix socket, and with `tcp` on a loopback port too. `options` are the server's, such as "--maxmemory"."""

    def __init__(self, *options, tcp=False, fake=False):
        self.folder = Path(tempfile.mkdtemp(prefix="redis-"))  # short, as a socket's path must be
        self.socket = str(self.folder / "socket")
        self.port = free_port() if tcp else 0
        self.url = f"redis://127.0.0.1:{self.port}" if tcp else f"unix://{self.socket}"
        self.fake = fake
        self.options = options
        self.process = None
        self.redis = redis.Redis(unix_socket_path=self.socket, decode_responses=True, encoding_errors="replace")

    def start(self):
        if self.fake:
            command = [sys.executable, "-m", "dispatcher.local.fake_redis", self.socket, *self.options]
        else:
            command = [server_program(), "--bind", "127.0.0.1", "--port", str(self.port), "--unixsocket", self.socket]
            command += ["--dir", str(self.folder), "--save", "", *map(str, self.options)]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        while True:
            assert self.process.poll() is None, (self.folder / "log").read_text()
            try:
                self.redis.ping()
                return self
            except redis.AuthenticationError:
                return self
            except redis.ConnectionError:
                time.sleep(0.005)

    def functions(self):
        """Returns the names of the loaded Redis Functions, without their "dispatch_"."""
        ((*_, functions),) = self.redis.function_list()
        return {name.removeprefix("dispatch_") for _, name, *_ in functions}

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.redis.close()
        self.kill()
        shutil.rmtree(self.folder)
