"""taskiq on Redis streams, with orjson, prefetching and no parameter parsing. It has no fleet-wide limit."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvloop
from taskiq.receiver import Receiver
from taskiq.serializers import ORJSONSerializer
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from ops.bench.job import job
from ops.bench.queues import AT_ONCE, BaseQueue, worker_settings


def make_broker(url: str) -> tuple[RedisStreamBroker, Any]:
    broker = RedisStreamBroker(url).with_serializer(ORJSONSerializer())
    broker.with_result_backend(RedisAsyncResultBackend(url))
    return broker, broker.register_task(job, "job")


class Queue(BaseQueue):
    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        broker, self._task = make_broker(self.url)
        await broker.startup()
        yield
        await broker.shutdown()

    async def submit(self, number: int) -> Any:
        return await self._task.kiq(str(number))

    async def result(self, handle: Any) -> Any:
        return (await handle.get_result()).return_value if await handle.is_ready() else None


async def work() -> None:
    """What `taskiq worker --workers 1` runs in its one child process."""
    broker, _ = make_broker(worker_settings()[0])
    broker.is_worker_process = True
    await Receiver(broker, validate_params=False, max_async_tasks=AT_ONCE, max_prefetch=AT_ONCE).listen(asyncio.Event())


if __name__ == "__main__":
    uvloop.run(work())
