"""A loopback TCP proxy that loses what passes through it, on demand."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

# "replies": commands still reach the server. "all": the two sides are cut off from each other.
Loss = Literal["replies", "all"]

SERVICE = "main"  # the name under which a sentinel watches its nodes


@dataclass(eq=False)
class _Connection:
    client: asyncio.StreamWriter
    server: asyncio.StreamWriter
    server_port: int
    damaged: bool = False

    def abort(self) -> None:
        self.client.transport.abort()
        self.server.transport.abort()


class Proxy:
    """A connection that has lost any bytes stays silent for good, since TCP delivers no stream with a hole in it.

    With `nodes`, the server is a sentinel. Those ports get listeners too, and its replies name the listeners instead.
    """

    def __init__(self, server_port: int, nodes: Sequence[int] = ()) -> None:
        self.url = ""
        self.lost = asyncio.Event()
        self.silent_port: int | None = None  # this node's replies are lost, whatever else is
        self._server_port = server_port
        self._nodes = nodes
        self._loss: Loss | None = None
        self._awaited_command = b""
        self._connections: set[_Connection] = set()

    async def __aenter__(self) -> Self:
        ports = (self._server_port, *self._nodes)
        self._listeners = [await asyncio.start_server(partial(self._serve, port), "127.0.0.1", 0) for port in ports]
        own, *others = (listener.sockets[0].getsockname()[1] for listener in self._listeners)
        self._renamed = dict(zip(map(_bulk, self._nodes), map(_bulk, others), strict=True))
        self.url = f"redis+sentinel://127.0.0.1:{own}/{SERVICE}" if self._nodes else f"redis://127.0.0.1:{own}"
        return self

    async def __aexit__(self, *_: object) -> None:
        for listener in self._listeners:
            listener.close()
        for connection in self._connections:
            connection.abort()
        while self._connections:
            await asyncio.sleep(0.01)

    def lose(self, what: Loss) -> None:
        self.lost.clear()
        self._loss = what

    def lose_replies_from(self, command: bytes) -> None:
        """Begins with the reply to the next command that contains these bytes."""
        self._awaited_command = command

    def end_silence(self) -> None:
        """Call it once the silent node is dead. Its last replies may not have been read yet, and are lost too."""
        for connection in self._connections:
            connection.damaged |= connection.server_port == self.silent_port
        self.silent_port = None

    def heal(self, *, reset: bool = True) -> None:
        """Without `reset`, the client has to notice by itself that its damaged connections are dead."""
        self._loss = None
        for connection in self._connections:
            if reset and connection.damaged:
                connection.abort()

    async def _serve(self, port: int, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        try:
            from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        except OSError:
            to_client.transport.abort()
            return
        connection = _Connection(to_client, to_server, port)
        self._connections.add(connection)
        await asyncio.gather(
            self._carry(connection, from_client, to_server), self._carry(connection, from_server, to_client)
        )
        self._connections.remove(connection)

    async def _carry(self, connection: _Connection, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while (data := await source.read(1 << 16)) and not sink.is_closing():
                if self._awaited_command and sink is connection.server and self._awaited_command in data:
                    self._awaited_command = b""
                    self.lose("replies")
                if self._loss == "all" or (self._loss and sink is connection.client):
                    connection.damaged = True
                    self.lost.set()
                if sink is connection.client and connection.server_port == self.silent_port:
                    connection.damaged = True
                if connection.server_port == self._server_port:
                    for node, listener in self._renamed.items():
                        data = data.replace(node, listener)
                if not connection.damaged:
                    sink.write(data)
                    await sink.drain()
        sink.close()


def _bulk(port: int) -> bytes:
    """Returns a port as a sentinel's reply has it."""
    return b"$%d\r\n%d\r\n" % (len(str(port)), port)
