"""Asking Sentinel which server is the master."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import RedisError

Address = tuple[str, int]

_REPLY_SECONDS = 1.0
_ASK_AGAIN_SECONDS = 0.5


class Sentinels:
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
                        await asyncio.sleep(_ASK_AGAIN_SECONDS)
                    return
            await asyncio.sleep(_ASK_AGAIN_SECONDS)

    async def _answers(self) -> AsyncGenerator[Address, None]:
        """The master as often as it is asked for, from one sentinel until that fails, and then from the next."""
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
        async with asyncio.timeout(_REPLY_SECONDS):
            await connection.send_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.service)
            reply: list[str] | None = await connection.read_response()
            return reply
