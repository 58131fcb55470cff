"""Serves fakeredis on a Unix socket, for a machine with no Redis server.

    python -m dispatcher.local.fake_redis SOCKET [APPEND_ONLY_FILE]

Behind a socket, it lets clients and workers run just as they do on a real server. fakeredis's own network server is not
used: it listens on TCP, which any user can reach, and polls every connection.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hiredis
from fakeredis import FakeAsyncRedis, FakeRedis, FakeServer
from fakeredis._socket import BaseFakeSocket
from redis.asyncio.connection import Connection, DefaultParser
from redis.exceptions import ResponseError

_PREFIXES = {kind: prefix for prefix, kind in DefaultParser.EXCEPTION_CLASSES.items() if isinstance(kind, type)}
_LEAST_REWRITTEN_BYTES = 4 * 2**20


async def serve(socket: str, on_listening: Callable[[], None] = lambda: None, *, file: str | None = None) -> None:
    """With a `file`, the data outlasts a kill. Only a process that has no other fakeredis may give one."""
    data = FakeServer()
    log = _AppendOnlyFile(Path(file), FakeRedis(server=data)) if file else None
    async with await asyncio.start_unix_server(functools.partial(_relay, FakeAsyncRedis(server=data)), socket):
        on_listening()
        while True:
            await asyncio.sleep(1)
            if log and log.has_grown:
                log.rewrite()


class _AppendOnlyFile:
    """Loads the data from a file, and then appends each change to it before the reply is sent, as Redis does.

    A record lists the commands that one call of a function has run, so a kill loses all of them or none.
    """

    def __init__(self, path: Path, redis: Any) -> None:
        self._path, self._redis, self._file = path, redis, path.open("ab")
        records = hiredis.Reader()
        records.feed(path.read_bytes())
        while record := records.gets():
            for command in record:
                redis.execute_command(*command)
        self.rewrite()  # which also drops a record that a kill has torn
        self._record_changes()

    @property
    def has_grown(self) -> bool:
        return self._file.tell() > max(2 * self._rewritten_bytes, _LEAST_REWRITTEN_BYTES)

    def rewrite(self) -> None:
        """Replaces the history with one record for each key."""
        redis, draft = self._redis, self._path.with_suffix(".next")
        with draft.open("wb") as file:
            for key in redis.keys("*"):
                if value := redis.dump(key):  # it may have expired just now
                    file.write(_encode([[b"restore", key, max(redis.pttl(key), 0), value]]))
        self._file.close()
        self._file = draft.replace(self._path).open("ab")
        self._rewritten_bytes = self._file.tell()

    def _record_changes(self) -> None:
        """Wraps the private method through which fakeredis runs every command, those of a Lua function too."""
        run, record, depth = BaseFakeSocket._run_command, list[list[bytes]](), 0
        known = self._redis.command()
        writes = {name for name, about in known.items() if "write" in about["flags"]} - {"blpop"}  # it only wakes

        def run_and_record(self_: Any, function: Any, signature: Any, arguments: list[bytes], in_lua: bool) -> Any:
            nonlocal depth
            depth += 1
            try:
                reply = run(self_, function, signature, arguments, in_lua)
            finally:
                depth -= 1
            if signature.name in writes and not isinstance(reply, Exception):
                record.extend(_repeatable(signature.name.encode(), arguments, reply))
            if record and not depth:
                self._file.write(_encode(record))
                record.clear()
                self._file.flush()
            return reply

        setattr(BaseFakeSocket, run.__name__, run_and_record)


def _repeatable(name: bytes, arguments: list[bytes], reply: Any) -> list[list[bytes]]:
    """Returns commands that have the same effect at any time, without the server's own choice of a member or an id."""
    if name == b"spop":
        return [[b"srem", arguments[0], each] for each in ([reply] if isinstance(reply, bytes) else reply or ())]
    if name == b"xadd" and b"*" in arguments[1:5]:
        at = arguments.index(b"*", 1)
        return [[name, *arguments[:at], reply, *arguments[at + 1 :]]]
    return [[name, *arguments]]


async def _relay(redis: FakeAsyncRedis, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    connection = redis.connection_pool.make_connection()
    await connection.send_command("CLIENT", "ID")
    client_id = await connection.read_response()
    replies = asyncio.create_task(_pass_replies(connection, writer))
    requests = hiredis.Reader()
    try:
        with contextlib.suppress(ConnectionError):
            while received := await reader.read(1 << 20):
                requests.feed(received)
                while request := requests.gets():
                    await connection.send_command(*request)
    finally:
        # Left blocked, the pop of a client that is gone would swallow an element meant for another.
        if await redis.client_unblock(client_id):
            await asyncio.sleep(0.01)
        await connection.send_command("RESET")  # ends its subscriptions
        replies.cancel()
        await connection.disconnect()
        writer.close()


async def _pass_replies(connection: Connection, writer: asyncio.StreamWriter) -> None:
    while not writer.is_closing():
        try:
            reply = await connection.read_response(disable_decoding=True)
        except ResponseError as error:
            reply = error
        writer.write(_encode(reply))


def _encode(reply: Any) -> bytes:
    if reply is None:
        return b"$-1\r\n"
    if isinstance(reply, int):
        return b":%d\r\n" % reply
    if isinstance(reply, list):
        return b"*%d\r\n%b" % (len(reply), b"".join(map(_encode, reply)))
    if isinstance(reply, Exception):
        # redis-py has turned the error's prefix, such as OOM, into an exception class. Put the prefix back.
        return f"-{_PREFIXES.get(type(reply), 'ERR')} {' '.join(str(reply).splitlines())}\r\n".encode()
    return b"$%d\r\n%b\r\n" % (len(reply), reply)


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], file=next(iter(sys.argv[2:]), None)))
