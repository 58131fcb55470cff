"""For tests in which Redis itself goes away: a fleet whose gates outlast it, and a master under a real Sentinel."""

import socket
import subprocess
from contextlib import ExitStack

import redis

from tests.support.fleet import Fleet, eventually
from tests.support.servers import RedisServer, free_port, server_program

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")
HOURS_MS = 6 * 3600 * 1000
# With these, nothing but a signal or a lease can be what moved a task on.
NO_TIMERS = {"watchdogIntervalMs": HOURS_MS, "globalSweepIntervalMs": HOURS_MS, "waiterSweepIntervalMs": HOURS_MS}


def fleet_on(server, gates, **options):
    """A fleet on `server`, whose handlers' gates are those of the fleet `gates`."""
    fleet = Fleet(server, gates.folder, **options)
    fleet.env["TEST_GATES_URL"] = gates.env["TEST_GATES_URL"]
    fleet.told, fleet.untold, fleet.open = gates.told, gates.untold, gates.open
    return fleet


async def notices(fleet, parent="req"):
    return [(notice.task_id, notice.state) async for notice in fleet.client.notifications(parent, follow=False)]


class Failover:
    """A master, a replica and a sentinel, with passwords. The URL names a dead sentinel first."""

    async def __aenter__(self):
        with ExitStack() as exits:
            options = ["--repl-diskless-sync-delay", 0, "--user", "app", "on", ">s3cret", "~*", "&*", "+@all"]
            self.master = exits.enter_context(RedisServer(*options, tcp=True))
            self.replica = exits.enter_context(
                RedisServer(*options, "--replicaof", "127.0.0.1", self.master.port, tcp=True)
            )
            await eventually(lambda: self.replica.redis.info("replication")["master_link_status"] == "up")
            port, folder = free_port(), self.master.folder
            (folder / "sentinel.conf").write_text(
                f"bind 127.0.0.1\nport {port}\ndir {folder}\nrequirepass watchw0rd\n"
                f"sentinel monitor main 127.0.0.1 {self.master.port} 1\n"
                "sentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 5000\n"
            )
            process = subprocess.Popen([server_program(), folder / "sentinel.conf", "--sentinel"])
            exits.callback(process.wait)
            exits.callback(process.kill)
            self.sentinel = exits.enter_context(redis.Redis("127.0.0.1", port, password="watchw0rd"))
            await eventually(self._knows_replica)
            sentinels = f"127.0.0.1:{self._dead_port(exits)},127.0.0.1:{port}"
            self.url = f"redis+sentinel://app:s3cret@{sentinels}/main?sentinel_password=watchw0rd"
            self._exits = exits.pop_all()
        return self

    async def __aexit__(self, *_):
        self._exits.close()

    async def replicated(self):
        written = self.master.redis.info("replication")["master_repl_offset"]
        await eventually(lambda: self.replica.redis.info("replication")["slave_repl_offset"] >= written)

    def _knows_replica(self):
        try:
            return any(each["master-link-status"] == "ok" for each in self.sentinel.sentinel_slaves("main"))
        except redis.ConnectionError:
            return False

    @staticmethod
    def _dead_port(exits):
        """Bound, so that no other program has it, but not listening."""
        taken = exits.enter_context(socket.socket())
        taken.bind(("127.0.0.1", 0))
        return taken.getsockname()[1]
