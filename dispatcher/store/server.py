"""Finds the Redis server behind a URL (standalone, Sentinel or Cluster), and opens connections to it.

It also names the keys, whose prefix is a hash tag if the server shards them.
"""

from __future__ import annotations

import asyncio
import random
import re
from binascii import crc_hqx
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import cache
from ipaddress import ip_address
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from redis.asyncio.connection import AbstractConnection, Connection, SSLConnection, parse_url
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import RedisError, ResponseError
from redis.exceptions import TimeoutError as RedisTimeoutError

from dispatcher.errors import ConfigError

Address = tuple[str, int]

CONNECT_SECONDS = 3.0
# A cluster's errors while it moves a hash slot. ASK is waited out and never followed, because until the move is over
# each of the two nodes lacks some of the keys.
SLOT_IS_MOVING = ("ASK ", "TRYAGAIN ")

_REDIS_PORT = 6379
_SENTINEL_PORT = 26379
_URL_FORMS = "redis://HOST:PORT/DB, rediss://…, unix://PATH or redis+sentinel://HOST:PORT,HOST:PORT/SERVICE"
_SENTINEL_REPLY_SECONDS = 1.0
_SENTINEL_POLL_SECONDS = 0.5
_NODE_REPLY_SECONDS = 3.0
_NODE_POLL_SECONDS = 1.0
_HASH_SLOTS = 16_384


class Server:
    """The server of one namespace. Its `str()` has no password, so it can be logged."""

    def __init__(self, url: str, keys: Keys) -> None:
        self._keys = keys
        self._seeds: list[Address] = []  # the addresses of a redis:// or rediss:// URL
        self._is_cluster: bool | None = None  # None until the server has said
        self._hash_tag: bool | None = None  # as the URL's option hash_tag says, for a proxy that hides its shards
        self._sentinels: Sentinels | None = None
        self._name: str
        self._sentinel_login: dict[str, str | None] = {}
        try:
            self._options = self._read_url(self._read_hash_tag(url.strip()))
            _new_connection(self._options)
        except (ValueError, TypeError, RedisError):
            # The original error is left out, because it could quote the password.
            advice = f"write it as {_URL_FORMS}, and percent-encode any of / ? # in a password"
            raise ConfigError(f"the Redis URL is not valid: {advice}") from None
        if self._sentinels:
            self._name, self._is_cluster = f"{self._sentinels.service} (through Sentinel)", False
        elif name := self._options.get("path") or ",".join(map(_show, self._seeds)):
            self._name = name
        else:
            raise ConfigError(f"the Redis URL names no host: write it as {_URL_FORMS}")
        if self._hash_tag:
            keys.use_hash_tag()
        self.cluster = Cluster(self._seeds, keys.slot, self._make_for_node)

    def __str__(self) -> str:
        if owner := self.cluster.owner:
            return f"{_show(owner)} (slot {self.cluster.slot} of a cluster)"
        return self._name

    @property
    def is_cluster(self) -> bool:
        return bool(self._is_cluster or self.cluster.nodes or len(self._seeds) > 1)

    @property
    def has_sentinels(self) -> bool:
        return self._sentinels is not None

    async def connect(self) -> AbstractConnection:
        """Opens a new connection. Once this has returned, `keys` has the right prefix for the server."""
        if not self.is_cluster:
            connection = await self._connect_directly()
            if not self.is_cluster:
                return connection
            await connection.disconnect(nowait=True)
        if not self._seeds:
            raise ConnectionError("it is a node of a cluster, so give its URL as redis://HOST:PORT")
        self._keys.use_hash_tag()
        return await self.cluster.connect()

    async def _connect_directly(self) -> AbstractConnection:
        options = self._options | _at(await self._sentinels.master()) if self._sentinels else self._options
        connection = _new_connection(options)
        try:
            await connection.connect()
            if self._is_cluster is None:
                is_cluster = await _says_cluster(connection)
                if not is_cluster and self._seeds and self._hash_tag is None:
                    await self._refuse_hidden_shards(connection)
                self._is_cluster = is_cluster
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        return connection

    async def _refuse_hidden_shards(self, connection: AbstractConnection) -> None:
        """Raises ConfigError behind a proxy that shards keys, where a function would see only a part of them."""
        try:
            in_two_hash_slots = (f"{self._keys.prefix}absent:{n}" for n in (1, 2))
            await round_trip(connection, "SINTER", *in_two_hash_slots)
        except ResponseError as error:
            if "CROSSSLOT" in str(error):
                raise ConfigError(
                    f"Redis at {self} shards its keys behind a proxy: add ?hash_tag=true to the URL of every process"
                ) from None

    async def until_moved(self, connection: AbstractConnection) -> None:
        """Returns once Sentinel or the cluster has replaced the master that the connection leads to."""
        assert isinstance(connection, Connection)
        await (self._sentinels or self.cluster).until_replaced((connection.host, connection.port))

    def explain(self, error: Exception) -> str:
        """Says why the server cannot be reached."""
        # A server that does not know AUTH quotes the command's arguments back, and they include the password.
        reason = str(error).partition(", with args beginning")[0].rstrip(".") or "no reply in time"
        if isinstance(error, SlotMovingError) or reason.startswith(SLOT_IS_MOVING):
            reason = f"namespace {self._keys.namespace} is being moved to another node"
        return f"cannot reach Redis at {self}: {reason}"

    def _read_hash_tag(self, url: str) -> str:
        """Notes the option hash_tag, and returns the URL without it."""
        address, _, query = url.partition("?")
        options = query.split("&")
        if not (given := [option for option in options if option.startswith("hash_tag=")]):
            return url
        self._hash_tag = bool(("hash_tag=false", "hash_tag=true").index(given[-1].lower()))
        return f"{address}?{'&'.join(option for option in options if option not in given)}"

    def _read_url(self, url: str) -> dict[str, Any]:
        if urlsplit(url).scheme.endswith("+sentinel"):
            url = self._read_sentinel_url(url)
        elif urlsplit(url).scheme != "unix":
            url = self._read_seeds(url)
        parts = urlsplit(url)
        # Be stricter than redis-py. It takes what precedes a bare / ? or # for the host, and a mistyped database for 0.
        parse_qsl(parts.query, strict_parsing=True)
        if parts.fragment or not (parts.scheme == "unix" or re.fullmatch(r"/?\d*/?", parts.path)):
            raise ValueError
        options: dict[str, Any] = dict(parse_url(url))
        if options.get("connection_class") is SSLConnection:
            # By default redis-py accepts a certificate that was issued for any host.
            options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
        return options

    def _read_seeds(self, url: str) -> str:
        """Notes the addresses, of which only a cluster can have several, and returns the URL with just the first."""
        parts = urlsplit(url)
        login, at, hosts = parts.netloc.rpartition("@")
        self._seeds = _addresses(hosts, _REDIS_PORT) if hosts else []
        return parts._replace(netloc=login + at + hosts.partition(",")[0]).geturl()

    def _read_sentinel_url(self, url: str) -> str:
        """Notes the sentinels, and returns the master's URL with a stand-in for its address."""
        parts = urlsplit(url)
        login, at, hosts = parts.netloc.rpartition("@")
        service, _, database = parts.path.strip("/").partition("/")
        if not service or "@" in service or parts.fragment:
            raise ValueError
        self._sentinels = Sentinels(_addresses(hosts, _SENTINEL_PORT), unquote(service), self._make_for_sentinel)
        query = dict(parse_qsl(parts.query, strict_parsing=True))
        self._sentinel_login = {name: query.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        return f"{parts.scheme.removesuffix('+sentinel')}://{login}{at}master/{database}?{urlencode(query)}"

    def _make_for_sentinel(self, address: Address) -> AbstractConnection:
        return _new_connection(self._options | _at(address) | self._sentinel_login | {"db": 0})

    def _make_for_node(self, address: Address) -> AbstractConnection:
        options = self._options | _at(address)
        # Nodes announce IP addresses unless they are told otherwise, while their certificate has the name in the URL.
        if options.get("connection_class") is SSLConnection and address not in self._seeds and _is_ip(address[0]):
            options |= {"connection_class": _NamedSSLConnection, "certified_name": self._seeds[0][0]}
        return _new_connection(options)


class Key:
    """A key whose name, `str(key)`, is worked out when a command is sent. Only then is its prefix known."""

    __slots__ = ("_keys", "_rest")

    def __init__(self, keys: Keys, rest: str) -> None:
        self._keys = keys
        self._rest = rest

    def __str__(self) -> str:
        return self._keys.prefix + self._rest


class Keys:
    """Names the few keys that Python uses. Every other key is known only to the Redis functions."""

    def __init__(self, namespace: str) -> None:
        # With a colon, one namespace's keys could be another's.
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", namespace):
            raise ConfigError(f"a namespace is 1 to 64 letters, digits, dots, dashes or underscores, not {namespace!r}")
        self.namespace = namespace
        self.prefix = f"{namespace}:"
        self.slot = crc_hqx(namespace.encode(), 0) % _HASH_SLOTS
        self.events = Key(self, "events")
        self.workers = Key(self, "workers")

    @property
    def has_hash_tag(self) -> bool:
        return self.prefix.startswith("{")

    def use_hash_tag(self) -> None:
        """Puts every key and channel in one hash slot, since a cluster hashes only what is in braces."""
        self.prefix = f"{{{self.namespace}}}:"

    def call(self, stored_format: int) -> Key:
        """Returns the one key of an FCALL, which tells the library the namespace and the caller's stored format.

        Nothing is stored under it. So a cluster that is moving the hash slot refuses the call with ASK before it runs.
        """
        return Key(self, str(stored_format))

    def blob(self, digest: str) -> Key:
        return Key(self, f"blob:{digest}")

    def wake(self, subagent: str) -> Key:
        return Key(self, f"wake:{subagent}")

    def held(self, worker: str) -> Key:
        return Key(self, f"held:{worker}")

    def history(self, session: str) -> Key:
        return Key(self, f"history:{session}")


class Sentinels:
    """Asks Sentinel which server is the master."""

    def __init__(self, addresses: list[Address], service: str, make: Callable[[Address], AbstractConnection]) -> None:
        self.service = service
        self._addresses = addresses
        self._make = make

    async def master(self) -> Address:
        async with aclosing(self._answers()) as answers:
            return await anext(answers)

    async def until_replaced(self, master: Address) -> None:
        while True:
            with suppress(ConnectionError):  # with no sentinel there is no failover either
                async with aclosing(self._answers()) as answers:
                    while await anext(answers) == master:
                        await asyncio.sleep(_SENTINEL_POLL_SECONDS)
                    return
            await asyncio.sleep(_SENTINEL_POLL_SECONDS)

    async def _answers(self) -> AsyncGenerator[Address, None]:
        """Yields the master's address each time it is asked. It uses one sentinel until that fails, then the next."""
        for address in self._addresses.copy():
            connection = self._make(address)
            try:
                while master := await self._ask(connection):
                    yield master[0], int(master[1])
                reason = "it watches no service of that name"
            except (RedisError, OSError) as error:
                reason = str(error) or "no reply in time"
            finally:
                await connection.disconnect(nowait=True)
            self._addresses.remove(address)
            self._addresses.append(address)
        raise ConnectionError(f"no sentinel names a master; {address[0]}:{address[1]}: {reason}")

    async def _ask(self, connection: AbstractConnection) -> list[str] | None:
        async with asyncio.timeout(_SENTINEL_REPLY_SECONDS):
            await connection.send_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.service)
            reply: list[str] | None = await connection.read_response()
            return reply


class SlotMovingError(ConnectionError):
    """A move of the hash slot has begun and not ended, so two nodes may each have some of its keys."""


# What this process knows of each cluster, by the addresses in its URL. All the process's clients share it, so one that
# first connects after those addresses have died still finds the other nodes.
_known_nodes: dict[tuple[Address, ...], dict[str, Address]] = {}
_checked_owners: dict[tuple[tuple[Address, ...], int], str | None] = {}  # None while a move is under way


class Cluster:
    """Finds the node of a Redis Cluster that owns a hash slot.

    A node that has lost the hash slot refuses the next call, and one that has gone silent is given up like any server.
    Either way the caller connects again.
    """

    def __init__(self, seeds: Sequence[Address], slot: int, make: Callable[[Address], AbstractConnection]) -> None:
        self.slot = slot
        self.owner: Address | None = None  # as last heard
        self._seeds = tuple(seeds)
        self._make = make

    @property
    def nodes(self) -> dict[str, Address]:
        """The nodes' addresses by id. Empty until this process has heard from the cluster."""
        return _known_nodes.get(self._seeds, {})

    @nodes.setter
    def nodes(self, nodes: dict[str, Address]) -> None:
        _known_nodes[self._seeds] = nodes

    async def connect(self) -> AbstractConnection:
        """Connects to the owner of the hash slot. If that node has lost the hash slot since, it refuses calls."""
        owner_id, owner = await self._find_owner()
        self.owner = owner
        await self._refuse_unfinished_move(owner_id, owner)
        connection, _ = await self._open(owner, "PING")
        return connection

    async def until_replaced(self, node: Address) -> None:
        """Returns once the node is no master. As a replica it keeps its subscribers, even if it leaves the shard."""
        connection = self._make(node)
        try:
            while True:
                await asyncio.sleep(_NODE_POLL_SECONDS)
                await connection.send_command("HELLO")
                if "master" not in await connection.read_response():
                    return
        finally:
            await connection.disconnect(nowait=True)

    async def _find_owner(self) -> tuple[str, Address]:
        # Ask in random order, so that a silent or outdated node cannot spoil every try. Ask the old owner last, since
        # it may be what has failed.
        nodes = sorted({*self._seeds, *self.nodes.values()}, key=lambda node: (node == self.owner, random.random()))
        for node in nodes[:-1]:
            with suppress(RedisError, OSError):
                return await self._owner_according_to(node)
        return await self._owner_according_to(nodes[-1])

    async def _owner_according_to(self, node: Address) -> tuple[str, Address]:
        ranges = await self._ask(node, "CLUSTER", "SLOTS")
        # A node that announces no host is to be reached at the host that was asked, such as a load balancer.
        nodes = {node_id: (host or node[0], port) for _, _, *shard in ranges for host, port, node_id, *_ in shard}
        for first, last, (_, _, owner_id, *_), *_ in ranges:
            if first <= self.slot <= last:
                self.nodes = nodes
                return owner_id, nodes[owner_id]
        raise ConnectionError(f"no node of the cluster has slot {self.slot}")

    async def _refuse_unfinished_move(self, owner_id: str, owner: Address) -> None:
        """Raises SlotMovingError if another master has some of the hash slot's keys. Checks once for each owner.

        A replica that takes over during a move may not know of the move, and then the keys that have left read as
        absent. Only the node that they went to can tell.
        """
        key = self._seeds, self.slot
        if _checked_owners.get(key) == owner_id:
            return
        # Counting keys is the surer test, but Valkey also counts the copies that an atomic migration is making. A new
        # process would wait for all of that, so it first goes by the mark that only a key-by-key move leaves.
        test = self._has_keys if key in _checked_owners else self._is_importing
        if any(await asyncio.gather(*map(test, await self._other_masters(owner)))):
            _checked_owners[key] = None
            raise SlotMovingError
        _checked_owners[key] = owner_id

    async def _other_masters(self, owner: Address) -> list[Address]:
        """Lists them with CLUSTER NODES, since CLUSTER SLOTS omits a move's target that has no hash slot yet."""
        others = []
        for node_id, endpoint, flags, *_ in map(str.split, (await self._ask(owner, "CLUSTER", "NODES")).splitlines()):
            if flags == "master":  # so neither the owner itself nor one that has failed
                host, _, port = endpoint.partition("@")[0].rpartition(":")
                others.append(self.nodes.get(node_id) or (host, int(port)))
        return others

    async def _is_importing(self, node: Address) -> bool:
        return f"[{self.slot}-<-" in (await self._ask_if_up(node, "CLUSTER", "NODES") or "")

    async def _has_keys(self, node: Address) -> bool:
        return bool(await self._ask_if_up(node, "CLUSTER", "COUNTKEYSINSLOT", str(self.slot)))

    async def _ask_if_up(self, node: Address, *command: str) -> Any:
        """Returns None if the node is down: the loss of another shard must not stop this one."""
        with suppress(RedisConnectionError, RedisTimeoutError, OSError):
            return await self._ask(node, *command)

    async def _ask(self, node: Address, *command: str) -> Any:
        connection, reply = await self._open(node, *command)
        await connection.disconnect(nowait=True)
        return reply

    async def _open(self, node: Address, *command: str) -> tuple[AbstractConnection, Any]:
        """Returns a new connection, and the reply to its first command."""
        connection = self._make(node)
        try:
            async with asyncio.timeout(_NODE_REPLY_SECONDS):
                await connection.send_command(*command)
                return connection, await connection.read_response()
        except BaseException:
            await connection.disconnect(nowait=True)
            raise


class _NamedSSLConnection(SSLConnection):
    """Checks the certificate against another name than the address that it connects to."""

    def __init__(self, certified_name: str, **options: Any) -> None:
        super().__init__(**options)
        self._certified_name = certified_name

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {**super()._connection_arguments(), "server_hostname": self._certified_name}


async def _says_cluster(connection: AbstractConnection) -> bool:
    """Asks whether the server is a cluster. It uses HELLO, because an ACL can deny INFO."""
    try:
        fields = await round_trip(connection, "HELLO")
    except ResponseError:  # it is older than Redis 6, which loading the library will report
        return False
    return ("mode", "cluster") in zip(fields[::2], fields[1::2], strict=True)


def _addresses(hosts: str, default_port: int) -> list[Address]:
    found = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not all(each.hostname for each in found):
        raise ValueError
    return [(unquote(each.hostname or ""), each.port or default_port) for each in found]


def _is_ip(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def _show(address: Address) -> str:
    return f"{address[0]}:{address[1]}"


def _at(address: Address) -> dict[str, Any]:
    return {"host": address[0], "port": address[1]}


def _new_connection(given: dict[str, Any]) -> AbstractConnection:
    options = {"socket_connect_timeout": CONNECT_SECONDS, **given}
    # Deadlines are set by the callers, and replies are read as RESP2.
    options |= {"socket_timeout": None, "protocol": 2, "lib_name": None, "lib_version": None}
    options |= {"decode_responses": True, "encoding_errors": "replace"}
    connection: AbstractConnection = _with_reset_errors(options.pop("connection_class", Connection))(**options)
    return connection


@cache
def _with_reset_errors(kind: type[AbstractConnection]) -> Any:
    """Returns a subclass that raises ConnectionError for a write after a reset, where uvloop raises RuntimeError."""

    class WithResetErrors(kind):  # type: ignore[misc,valid-type]
        async def send_packed_command(self, command: Any, check_health: bool = True) -> None:
            try:
                await super().send_packed_command(command, check_health)
            except RuntimeError as error:
                raise ConnectionError("Connection reset by server") from error

    return WithResetErrors


async def round_trip(connection: AbstractConnection, *command: str | int) -> Any:
    await connection.send_command(*command)
    return await connection.read_response()
