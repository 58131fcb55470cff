"""Confines a task's programs with bubblewrap: its own folders, the system's programs, and a way to the gateway.

Every task sees the same paths, so a program that puts its folder in its prompt shares the provider's cache.
"""

from __future__ import annotations

import asyncio
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dispatcher.config.role import SandboxConfig
from dispatcher.support import paths
from dispatcher.support.waits import cancel_and_wait, until_readable
from workers.programs import environment, scratch
from workers.programs.program import CHUNK_BYTES, run_program

WORK, HOME, TMP, INPUTS, USAGE = (Path("/task", name) for name in ("work", "home", "tmp", "inputs", "usage.jsonl"))
_USER = "1000"  # never root, which some programs refuse to work as
_MAX_CONNECTIONS = 64  # of one program to the gateway; each takes two of the worker's descriptors

_SYSTEM = [Path(each) for each in ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")]
_PACKAGED = [Path(each) for each in ("/usr/bin", "/usr/sbin", "/bin", "/sbin")]  # too large to search for links
# The rest of /etc is left out, since services keep their passwords there.
_ETC = (
    *("alternatives", "ld.so.*", "localtime", "timezone", "os-release", "mime.types", "fonts", "terminfo"),
    *("nsswitch.conf", "resolv.conf", "services", "protocols", "java*", "python3*"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "pki/ca-trust", "pki/tls/certs", "ca-certificates"),
)
_FILES = {
    "passwd": f"task:x:{_USER}:{_USER}::{HOME}:/bin/sh\n",
    "group": f"task:x:{_USER}:\n",
    "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
}
_BESIDE_BIN = ("lib", "lib64", "libexec", "include", "pyvenv.cfg")  # what the programs of a `bin` folder load
_VARIABLES = ("PATH", "LANG", "LC_ALL", "TZ", "PYENV_ROOT")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "PIP_CERT")

# This runs first inside, where the network is only a loopback of its own. It listens on the gateway's port there,
# sends that socket out to the worker, and becomes the program. Python ignores two signals, which a program must not.
_LISTEN = """
import _signal as signal, _socket as socket, os, sys
channel, port, *argv = sys.argv[1:]
out, listener = socket.socket(fileno=int(channel)), socket.socket()
listener.bind(("127.0.0.1", int(port)))
listener.listen(128)
out.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, listener.fileno().to_bytes(4, sys.byteorder))])
out.close()
for number in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)
try:
    os.execvp(argv[0], argv)
except OSError as error:
    sys.exit(f"cannot start {argv[0]!r}: {error.strerror}")
"""
_PYTHON = os.path.realpath(sys.executable)


class Sandbox:
    """Makes one attempt's folders, and runs each of its programs under bubblewrap. Call `remove` at the end."""

    def __init__(self, config: SandboxConfig, role_folder: Path, workspace: Path) -> None:
        self._folder = scratch.make_folder("sandbox")
        with scratch.as_setup_error():
            self.root, self.home, self.tmp = (self._folder / each.name for each in (WORK, HOME, TMP))
            for folder in (self.root, self.home, self.tmp):
                folder.mkdir()
            for name, text in _FILES.items():
                (self._folder / name).write_text(text)
        self.inputs: Path | None = None
        self.usage_file: Path | None = None  # it is mounted alone, so that the task cannot put a link in its place
        self.readable = [Path(os.path.abspath(role_folder / os.path.expanduser(each))) for each in config.read]
        self.is_read_only = False  # `root` is a folder of the user's
        self._config = config
        # These folders are hidden, apart from the installed programs in them and the paths that the role names.
        private = (os.path.expanduser("~"), role_folder, workspace, tempfile.gettempdir())
        self._private = tuple(Path(os.path.realpath(each)) for each in private)

    def inside(self, path: Path) -> str:
        """Returns the name that a path of the worker's has in the sandbox."""
        mounts = (self.inputs, INPUTS), (self.usage_file, USAGE), (self.home, HOME), (self.tmp, TMP), (self.root, WORK)
        for outer, inner in mounts:
            if outer and path.is_relative_to(outer):
                return str(inner / path.relative_to(outer))
        return str(path)

    async def run(
        self,
        argv: Sequence[str],
        *,
        cwd: Path,
        env: Mapping[str, str],
        gateway: tuple[str, str] | None = None,
        network: bool = False,
        **streams: Any,
    ) -> int:
        """Calls `run_program` in the sandbox, with `env` added to the few variables that every program gets.

        `gateway` is the URL and the key of the gateway, if the program may call it.
        """
        network = network or self._config.network == "all"
        command = await asyncio.to_thread(self._bwrap, argv, network, "--chdir", self.inside(cwd))
        given = environment.through_gateway(self._variables(network), *gateway) if gateway else self._variables(network)
        options: dict[str, Any] = {"cwd": Path("/"), "env": {**given, **env}, **streams}
        if network or not gateway:
            return await run_program([*command, *argv], **options)
        port = urlsplit(gateway[0]).port or 80
        async with _forwarding(port) as channel:
            listen = [_PYTHON, "-I", "-S", "-c", _LISTEN, str(channel), str(port)]
            return await run_program([*command, *listen, *argv], pass_fds=[channel], **options)

    def git_prefix(self, folder: Path) -> list[str]:
        """Returns the start of a git command that sees only what the task sees, and a `folder` of the worker's.

        The worker reads the task's files this way, so that no link can lead it out.
        """
        return self._bwrap(["git"], False, "--bind", folder, folder)

    async def remove(self) -> None:
        await scratch.remove_folder(self._folder)

    def _variables(self, network: bool) -> dict[str, str]:
        names = [*_VARIABLES, *self._config.env]
        if network:
            names += [*_PROXIES, *map(str.upper, _PROXIES), *_CERTIFICATES]
        given = {name: os.environ[name] for name in names if name in os.environ}
        return given | {"HOME": str(HOME), "TMPDIR": str(TMP), "USER": "task"}

    def _bwrap(self, argv: Sequence[str], network: bool, *more: object) -> list[str]:
        """Returns the bubblewrap command to put before `argv`, with `more` among its options.

        Nothing is mounted within the task's own folders, where a link that an earlier program left could redirect
        the mount. For that reason /tmp is new for each program.
        """
        options: list[object] = ["--unshare-all", "--unshare-user", "--uid", _USER, "--gid", _USER]
        options += ["--cap-drop", "ALL", "--die-with-parent", "--hostname", "sandbox"]
        options += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", *["--share-net"] * network]
        options += _read_only([*_SYSTEM, *(path for pattern in _ETC for path in Path("/etc").glob(pattern))])
        for name in _FILES:
            source = "/etc/hosts" if network and name == "hosts" else self._folder / name
            options += ["--ro-bind-try", source, f"/etc/{name}"]
        for folder in sorted(set(self._private)):
            if _is_system(folder) and folder not in _SYSTEM:  # such as /usr/src/app
                options += ["--tmpfs", folder]

        shown = {*_installed(os.environ.get("PATH", os.defpath), self._private), *self.readable}
        if os.path.isabs(program := shutil.which(argv[0]) or ""):
            shown.update(_needs(Path(program), self._private))
        shown.update(Path(each) for each in argv[1:2] if os.path.isabs(each) and os.path.isfile(each))  # its script
        if network:
            shown.update(Path(os.environ[name]) for name in _CERTIFICATES if os.path.isabs(os.environ.get(name, "")))
        options += _read_only(path for path in sorted(shown) if shown.isdisjoint(path.parents))

        options += ["--bind", self.home, HOME, "--bind", self.tmp, TMP, *more]
        options += ["--bind", self.usage_file, USAGE] if self.usage_file else []
        options += ["--ro-bind", self.inputs, INPUTS] if self.inputs else []
        options += ["--ro-bind" if self.is_read_only else "--bind", self.root, WORK]
        if self.is_read_only:
            for path in paths.secrets_in(self.root):
                inner = self.inside(path)
                options += ["--tmpfs", inner] if path.is_dir() else ["--ro-bind", os.devnull, inner]
        return [shutil.which("bwrap") or "bwrap", *map(str, options), "--remount-ro", "/", "--"]


def _read_only(shown: Iterable[Path]) -> list[object]:
    return [each for path in shown for each in ("--ro-bind-try", path, path)]


def _is_system(path: Path) -> bool:
    return any(map(path.is_relative_to, _SYSTEM))


@cache
def _installed(search_path: str, private: tuple[Path, ...]) -> frozenset[Path]:
    """Returns the paths that the programs on PATH need. A virtual environment's, say, can be in the home folder."""
    found = set(_needs(Path(_PYTHON), private))
    for folder in map(Path, filter(os.path.isabs, search_path.split(os.pathsep))):
        if folder not in _PACKAGED and not _holds_private(folder, private):
            found.update(_installation(folder, private))
            with suppress(OSError), os.scandir(folder) as entries:
                found.update(path for each in entries if each.is_symlink() for path in _needs(Path(each), private))
    return frozenset(found)


def _needs(program: Path, private: tuple[Path, ...]) -> Iterator[Path]:
    """Yields a program's installation, and that of each link on the way to its file."""
    for _ in range(8):  # links can form a loop
        if not program.is_file():
            return
        folder = program.parent
        if _holds_private(folder, private) or not (folder.name == "bin" or "node_modules" in folder.parts):
            yield from _unless_shown([program], private)
        else:
            yield from _installation(folder, private)
            if not program.name.startswith("python") and (folder.parent / "pyvenv.cfg").exists():
                yield from _needs(folder / "python", private)
        if not program.is_symlink():
            return
        program = Path(os.path.normpath(folder.resolve() / program.readlink()))


def _installation(folder: Path, private: tuple[Path, ...]) -> Iterator[Path]:
    """Yields a folder of programs, and the folders from which they load their libraries."""
    if "node_modules" in folder.parts:
        found = [Path(*folder.parts[: folder.parts.index("node_modules") + 1])]
    elif _holds_private(folder.parent, private):
        found = [folder]
    elif folder.name == "shims":  # of a version manager, such as pyenv
        found = [folder.parent]
    else:
        found = [folder, *(folder.parent / name for name in _BESIDE_BIN if folder.name == "bin")]
    return _unless_shown(found, private)


def _unless_shown(found: Iterable[Path], private: tuple[Path, ...]) -> Iterator[Path]:
    """Yields the paths that exist and need a mount of their own, since the system's folders do not show them."""
    for path in filter(os.path.exists, found):
        if not _is_system(path) or any(_is_system(each) and path.is_relative_to(each) for each in private):
            yield path


def _holds_private(folder: Path, private: tuple[Path, ...]) -> bool:
    return any(each.is_relative_to(os.path.realpath(folder)) for each in private)


@asynccontextmanager
async def _forwarding(port: int) -> AsyncIterator[int]:
    """Yields the descriptor on which _LISTEN sends its socket, and joins that socket's connections to the gateway."""
    loop, room = asyncio.get_running_loop(), asyncio.Semaphore(_MAX_CONNECTIONS)

    async def serve() -> None:
        await until_readable(ours.fileno())
        with socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0]) as listener:
            listener.setblocking(False)
            async with asyncio.TaskGroup() as connections:
                while await room.acquire():
                    connections.create_task(join((await loop.sock_accept(listener))[0]))

    async def join(accepted: socket.socket) -> None:
        with suppress(OSError):
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            from_program, to_program = await asyncio.open_connection(sock=accepted)
            with closing(to_program):
                from_gateway, to_gateway = await asyncio.open_connection("127.0.0.1", port)
                with closing(to_gateway):
                    await asyncio.gather(_copy(from_program, to_gateway), _copy(from_gateway, to_program))
        room.release()

    ours, theirs = socket.socketpair()
    with ours, theirs:
        serving = asyncio.create_task(serve())
        try:
            yield theirs.fileno()
        finally:
            await cancel_and_wait([serving])


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    """Copies until either side closes, and passes that on: the gateway stops a call whose client has hung up."""
    with closing(sink), suppress(OSError):
        while chunk := await source.read(CHUNK_BYTES):
            sink.write(chunk)
            await sink.drain()


async def sandbox_problem(role_folder: Path) -> str | None:
    """Tries a sandbox. Returns None if it works, and otherwise why not, with what to install or to set."""
    otherwise = "or set `sandbox: false`"
    if sys.platform != "linux":
        return f"a sandbox needs Linux: run the worker in a Linux machine or container, {otherwise}"
    if not shutil.which("bwrap"):
        return f"a sandbox needs bubblewrap: install it, as with `apt install bubblewrap`, {otherwise}"
    said: list[str] = []
    sandbox = Sandbox(SandboxConfig(), role_folder, role_folder)
    try:
        argv, unused = ["/bin/sh", "-c", ":"], ("http://127.0.0.1:1024", "")  # the port is opened, but never called
        code = await sandbox.run(argv, cwd=sandbox.root, env={}, gateway=unused, on_stdout=said.append, idle_seconds=1)
    finally:
        await sandbox.remove()
    if not code:
        return None
    advice = "allow it to make user namespaces (the manual's Coding agents has the steps for Ubuntu and Docker)"
    return f"bubblewrap cannot make a sandbox here ({' '.join(''.join(said).split())[:200]}): {advice}, {otherwise}"
