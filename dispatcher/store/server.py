"""Where Redis is, and how to open a connection to it."""

from __future__ import annotations

from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from redis.asyncio.connection import AbstractConnection, Connection, parse_url
from redis.asyncio.sentinel import Sentinel

from dispatcher.errors import ConfigError

CONNECT_SECONDS = 3.0
_SENTINEL_SECONDS = 1.0
_URL_FORMS = "redis://, rediss://, unix:// or redis+sentinel://HOST:PORT,HOST:PORT/SERVICE"


class Server:
    """`str()` of it is fit for a log: it has no password."""

    def __init__(self, url: str) -> None:
        self._sentinels: list[tuple[str, int]] = []
        try:
            parts = urlsplit(url)
            if parts.scheme.endswith("+sentinel"):
                url = self._read_sentinel_url(url)
            self._options: dict[str, Any] = dict(parse_url(url))
            self._make()
        except (ValueError, TypeError, IndexError):
            # The reason could quote the password.
            raise ConfigError(f"the Redis URL is not valid: write it as {_URL_FORMS}") from None
        if self._sentinels:
            self._name = f"{self._service} (through Sentinel)"
        elif address := self._options.get("path") or self._options.get("host"):
            self._name = address if "path" in self._options else f"{address}:{self._options.get('port', 6379)}"
        else:
            raise ConfigError(f"the Redis URL names no host: write it as {_URL_FORMS}")

    def __str__(self) -> str:
        return self._name

    async def connect(self) -> AbstractConnection:
        connection = self._make(**await self._find_master()) if self._sentinels else self._make()
        try:
            await connection.connect()
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        return connection

    def _make(self, **address: Any) -> AbstractConnection:
        options = {"socket_connect_timeout": CONNECT_SECONDS, **self._options, **address}
        # Deadlines are set by the callers, and replies are read as RESP2.
        options |= {"socket_timeout": None, "protocol": 2, "lib_name": None, "lib_version": None}
        options |= {"decode_responses": True, "encoding_errors": "replace"}
        connection: AbstractConnection = options.pop("connection_class", Connection)(**options)
        return connection

    def _read_sentinel_url(self, url: str) -> str:
        """Notes the sentinels, and returns the master's URL with a stand-in for its address."""
        parts = urlsplit(url)
        login, at, hosts = parts.netloc.rpartition("@")
        for host in hosts.split(","):
            address = urlsplit(f"//{host}")
            self._sentinels.append((address.hostname or "", address.port or 26379))
        service, _, database = parts.path.strip("/").partition("/")
        if not service or not all(host for host, _ in self._sentinels):
            raise ValueError
        self._service = unquote(service)
        query = dict(parse_qsl(parts.query))
        self._sentinel_login = {name: query.pop(f"sentinel_{name}", None) for name in ("username", "password")}
        return f"{parts.scheme.removesuffix('+sentinel')}://{login}{at}master/{database}?{urlencode(query)}"

    async def _find_master(self) -> dict[str, Any]:
        options = {name: value for name, value in self._options.items() if name.startswith("ssl_")}
        options |= {"ssl": "connection_class" in self._options, "socket_timeout": _SENTINEL_SECONDS}
        sentinel = Sentinel(self._sentinels, sentinel_kwargs=options | self._sentinel_login)
        try:
            host, port = await sentinel.discover_master(self._service)
        finally:
            for client in sentinel.sentinels:
                await client.aclose()
        return {"host": host, "port": port}


async def ask(connection: AbstractConnection, *command: str | int) -> Any:
    await connection.send_command(*command)
    return await connection.read_response()
