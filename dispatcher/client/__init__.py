"""The asyncio client."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Any, Self

from dispatcher.client.batches import BatchClient
from dispatcher.client.fleet import FleetClient
from dispatcher.client.teams import TeamClient
from dispatcher.config import namespace_from_env, redis_url_from_env
from dispatcher.errors import ConfigError
from dispatcher.store import DEFAULT_NAMESPACE, Store


class Dispatcher(BatchClient, TeamClient, FleetClient):
    """A producer's handle on one namespace. It uses two connections, however many tasks it submits or awaits.

    Once it has reached Redis, a call rides out an outage of up to `patience` seconds (None: any), and then raises
    UnavailableError.
    """

    def __init__(self, url: str | None = None, namespace: str | None = None, *, patience: float | None = 60) -> None:
        url = url or redis_url_from_env()
        if not url:
            raise ConfigError("give a Redis URL or set ROLEBOX_DISPATCH_REDIS_URL; or use Dispatcher.local(role)")
        super().__init__(Store(url, namespace or namespace_from_env() or DEFAULT_NAMESPACE, patience=patience))

    @classmethod
    @asynccontextmanager
    async def local(
        cls, role: str | os.PathLike[str] = "role.yaml", *, namespace: str = DEFAULT_NAMESPACE, **options: Any
    ) -> AsyncIterator[Self]:
        """A client with a server, workers and a sweeper of its own. Options: `model`, `workspace`, `workers`."""
        # The one call against the direction of imports, and made only by those who ask for a stack.
        stack = import_module("dispatcher.local").local_stack(role, namespace=namespace, **options)
        async with stack as url, cls(url, namespace) as client:
            yield client

    async def __aenter__(self) -> Self:
        await self.store.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.store.close()
