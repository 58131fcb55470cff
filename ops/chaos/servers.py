"""The Redis of a run: one server, or a master and a replica under a real Sentinel."""

from __future__ import annotations

import asyncio
import re
import shutil
import socket
import subprocess
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from typing import TypeVar

from redis import Redis, RedisError

from ops.chaos.proxy import SERVICE, Proxy
from tests.support.servers import RedisServer, free_port, server_program

_OPTIONS: tuple[object, ...] = ("--appendonly", "yes", "--appendfsync", "always", "--repl-diskless-sync-delay", 0)
_OPTIONS += ("--auto-aof-rewrite-min-size", "24mb")  # a restart reads all of that file
_OPTIONS += ("--repl-backlog-size", "32mb")  # it has to hold all that a replica has missed
_PATIENCE_SECONDS = 60

T = TypeVar("T")


class Servers:
    def __init__(self, exits: ExitStack, *, has_sentinel: bool) -> None:
        self.has_sentinel = has_sentinel
        self._cuts = 0  # how often the replica has been cut off
        self._is_replicating = asyncio.Event()
        self._is_replicating.set()
        self._is_cut_off = asyncio.Event()
        self.master = exits.enter_context(RedisServer(*_OPTIONS, tcp=True))
        if not has_sentinel:
            return
        self._replica = exits.enter_context(RedisServer(*self._replica_options(), tcp=True))
        self._port, settings = free_port(), self.master.folder / "sentinel.conf"
        # It starts no failover by itself, so a master that is killed and started again stays the master.
        settings.write_text(
            f"bind 127.0.0.1\nport {self._port}\ndir {settings.parent}\nlogfile sentinel.log\n"
            f"sentinel monitor {SERVICE} 127.0.0.1 {self.master.port} 1\n"
            f"sentinel down-after-milliseconds {SERVICE} 600000\n"
        )
        process = exits.enter_context(subprocess.Popen([server_program(), settings, "--sentinel"]))
        exits.callback(process.kill)
        self._sentinel = exits.enter_context(Redis("127.0.0.1", self._port))

    def new_proxy(self) -> Proxy:
        if self.has_sentinel:
            return Proxy(self._port, nodes=[self.master.port, self._replica.port])
        return Proxy(self.master.port)

    async def ready_for_failover(self) -> None:
        """Waits until the replica has a copy on its disk, and Sentinel knows of that replica."""

        def is_ready() -> bool:
            info, known = self._replica.redis.info(), self._sentinel.sentinel_slaves(SERVICE)
            is_saving = info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"]
            return info["master_link_status"] == "up" and not is_saving and any(not r["is_disconnected"] for r in known)

        await _until(is_ready)

    async def durably(self, work: Callable[[], Awaitable[T]]) -> T:
        """Repeats some work until no failover can have undone what it wrote or read."""
        while True:
            await self._is_replicating.wait()
            cuts, result = self._cuts, await work()
            if cuts == self._cuts:
                return result

    async def next_loss(self) -> None:
        """Returns after the next failover that loses writes."""
        await self._is_cut_off.wait()
        await self._is_replicating.wait()

    async def fail_over(self, proxies: Sequence[Proxy]) -> None:
        """Kills the master, and has the replica promoted. The master's last replies are lost.

        So the replica has every write that was acknowledged, and perhaps some that were not.
        """
        self._silence_master(proxies)
        await self._catch_up()
        await self._promote(proxies)

    async def fail_over_behind(self, proxies: Sequence[Proxy], seconds: float) -> dict[str, list[str]]:
        """The same, with a replica that has been cut off for a while.

        Returns the `names` in the keys whose writes are lost. Those that are `unknown` to the new master are tasks that
        it does not have, and providers' batches that it does not know to have been created. The batches whose
        answers were `collected` meanwhile may be gone from the provider too.
        """
        master, replica = self.master.redis, self._replica.redis
        self._cuts += 1
        self._is_replicating.clear()
        self._is_cut_off.set()
        await self._catch_up()
        replica.config_set("masterauth", "none")  # the master has no password, so the replica cannot connect again
        replica.client_kill_filter(_type="master")
        await asyncio.sleep(seconds)
        self._silence_master(proxies)
        since, until = replica.info("replication")["slave_repl_offset"], master.info("replication")
        written = _replication_stream(self.master.port, until["master_replid"], since, until["master_repl_offset"])
        keys = {key.decode() for key in re.findall(rb"\r\ndispatch:([^\r]+)", written)}
        subjects = [key.partition(":")[::2] for key in keys if not key.startswith("signal:")]
        tasks = [name for kind, name in subjects if kind == "task"]
        stored = replica.mget([f"dispatch:task:{name}" for name in tasks]) if tasks else []
        unknown = [name for name, task in zip(tasks, stored, strict=True) if not task]
        collected = []
        for name in (name for kind, name in subjects if kind == "provider-batch"):
            kept, lost = (node.hget(f"dispatch:provider-batch:{name}", "state") for node in (replica, master))
            is_collected = lost in ("collected", None)
            if kept in (None, "gathering") or (kept == "creating" and is_collected):
                unknown.append(name)
            elif kept == "sent" and is_collected:
                collected.append(name)
        await self._promote(proxies)
        self._is_cut_off.clear()
        self._is_replicating.set()
        return {
            "names": sorted({part for _, name in subjects for part in re.split("[:\t]", name)}),
            "unknown": unknown,
            "collected": collected,
        }

    def _silence_master(self, proxies: Sequence[Proxy]) -> None:
        for proxy in proxies:
            proxy.silent_port = self.master.port

    async def _catch_up(self) -> None:
        written = self.master.redis.info("replication")["master_repl_offset"]
        await _until(lambda: self._replica.redis.info("replication")["slave_repl_offset"] >= written)

    async def _promote(self, proxies: Sequence[Proxy]) -> None:
        old, new = self.master, self._replica
        old.kill()
        new.redis.config_set("masterauth", "", "appendfsync", "always")
        for proxy in proxies:
            proxy.end_silence()
        await _until(lambda: self._sentinel.execute_command("SENTINEL FAILOVER", SERVICE))
        await _until(lambda: self._sentinel.sentinel_master(SERVICE)["port"] == new.port)
        self.master, self._replica = new, old
        new.options, old.options = _OPTIONS, self._replica_options()
        shutil.rmtree(old.folder / "appendonlydir")  # it takes a whole copy from the new master anyway
        await asyncio.to_thread(old.start)

    def _replica_options(self) -> tuple[object, ...]:
        return (*_OPTIONS, "--appendfsync", "no", "--replicaof", "127.0.0.1", self.master.port)


def _replication_stream(port: int, history: str, since: int, until: int) -> bytes:
    """Returns the writes between two offsets, by asking the master for them as a replica does."""
    with socket.create_connection(("127.0.0.1", port), _PATIENCE_SECONDS) as link, link.makefile("rb") as stream:
        link.sendall(f"PSYNC {history} {since + 1}\r\n".encode())
        assert (reply := stream.readline()).startswith(b"+CONTINUE"), reply
        return stream.read(until - since)


async def _until(look: Callable[[], object]) -> None:
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while True:
            with suppress(RedisError):
                if await asyncio.to_thread(look):
                    return
            await asyncio.sleep(0.05)
