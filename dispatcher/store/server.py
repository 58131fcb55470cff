"""Where Redis is, and how to open a connection to it."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from redis.asyncio.connection import AbstractConnection, Connection, SSLConnection, parse_url
from redis.exceptions import RedisError

from dispatcher.errors import ConfigError
from dispatcher.store.sentinels import Address, Sentinels

CONNECT_SECONDS = 3.0
_SENTINEL_PORT = 26379
_URL_FORMS = "redis://HOST:PORT/DB, rediss://…, unix://PATH or redis+sentinel://HOST:PORT,HOST:PORT/SERVICE"


class Server:
    """`str()` of it is fit for a log: it has no password."""

    def __init__(self, url: str) -> None:
        self._sentinels: Sentinels | None = None
        self._name: str
        self._sentinel_login: dict[str, str | None] = {}
        try:
            self._options = self._read_url(url.strip())
            _make(self._options)
        except (ValueError, TypeError, RedisError):
            # The reason could quote the password.
            advice = f"write it as {_URL_FORMS}, and percent-encode any of / ? # in a password"
            raise ConfigError(f"the Redis URL is not valid: {advice}") from None
        if self._sentinels:
            self._name = f"{self._sentinels.service} (through Sentinel)"
        elif address := self._options.get("path") or self._options.get("host"):
            self._name = address if "path" in self._options else f"{address}:{self._options.get('port', 6379)}"
        else:
            raise ConfigError(f"the Redis URL names no host: write it as {_URL_FORMS}")

    def __str__(self) -> str:
        return self._name

    @property
    def can_move(self) -> bool:
        return self._sentinels is not None

    async def connect(self) -> AbstractConnection:
        options = self._options | _at(await self._sentinels.master()) if self._sentinels else self._options
        connection = _make(options)
        try:
            await connection.connect()
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        return connection

    async def until_moved(self, connection: AbstractConnection) -> None:
        """A master that has been replaced goes on taking writes for about ten seconds, and then drops them all."""
        assert self._sentinels and isinstance(connection, Connection)
        await self._sentinels.until_replaced((connection.host, connection.port))

    def explain(self, error: Exception) -> str:
        """Why it cannot be reached. A server that does not know AUTH quotes the command's arguments back."""
        reason = str(error).partition(", with args beginning")[0].rstrip(".") or "no reply in time"
        return f"cannot reach Redis at {self}: {reason}"

    def _read_url(self, url: str) -> dict[str, Any]:
        if urlsplit(url).scheme.endswith("+sentinel"):
            url = self._read_sentinel_url(url)
        parts = urlsplit(url)
        # Else a bare / ? or # in a password makes a host of what is before it, and a mistyped database is 0.
        parse_qsl(parts.query, strict_parsing=True)
        if parts.fragment or not (parts.scheme == "unix" or re.fullmatch(r"/?\d*/?", parts.path)):
            raise ValueError
        options: dict[str, Any] = dict(parse_url(url))
        if options.get("connection_class") is SSLConnection:
            # redis-py would take a certificate for any name.
            options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
        return options

    def _read_sentinel_url(self, url: str) -> str:
        """Notes the sentinels, and returns the master's URL with a stand-in for its address."""
        parts = urlsplit(url)
        login, at, hosts = parts.netloc.rpartition("@")
        found = [urlsplit(f"//{host}") for host in hosts.split(",")]
        addresses = [(each.hostname or "", each.port or _SENTINEL_PORT) for each in found]
        service, _, database = parts.path.strip("/").partition("/")
        if not service or "@" in service or parts.fragment or not all(host for host, _ in addresses):
            raise ValueError
        self._sentinels = Sentinels(addresses, unquote(service), self._make_for_sentinel)
        query = dict(parse_qsl(parts.query, strict_parsing=True))
        self._sentinel_login = {name: query.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        return f"{parts.scheme.removesuffix('+sentinel')}://{login}{at}master/{database}?{urlencode(query)}"

    def _make_for_sentinel(self, address: Address) -> AbstractConnection:
        return _make(self._options | _at(address) | self._sentinel_login | {"db": 0})


def _at(address: Address) -> dict[str, Any]:
    return {"host": address[0], "port": address[1]}


def _make(given: dict[str, Any]) -> AbstractConnection:
    options = {"socket_connect_timeout": CONNECT_SECONDS, **given}
    # Deadlines are set by the callers, and replies are read as RESP2.
    options |= {"socket_timeout": None, "protocol": 2, "lib_name": None, "lib_version": None}
    options |= {"decode_responses": True, "encoding_errors": "replace"}
    connection: AbstractConnection = options.pop("connection_class", Connection)(**options)
    return connection


async def ask(connection: AbstractConnection, *command: str | int) -> Any:
    await connection.send_command(*command)
    return await connection.read_response()
