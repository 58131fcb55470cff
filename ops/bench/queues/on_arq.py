"""arq, tuned: 100 jobs at once in place of 10, and a poll every 10 ms in place of 500.

arq has no fleet-wide limit. It gets the cheapest semaphore there is, a list of tokens, which a crash would leak.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import arq
import uvloop
from arq.connections import RedisSettings

from ops.bench.job import job
from ops.bench.queues import AT_ONCE, BaseQueue, worker_settings


class Queue(BaseQueue):
    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with await arq.create_pool(RedisSettings.from_dsn(self.url)) as self._pool:
            if self.cap:
                await self._pool.execute_command("RPUSH", "tokens", *range(self.cap))
            yield

    async def submit(self, number: int) -> Any:
        return await self._pool.enqueue_job("job", str(number))

    async def result(self, handle: Any) -> Any:
        info = await handle.result_info()
        return info and info.result


async def plain(_: dict[str, Any], number: str) -> str:
    return await job(number)


async def capped(context: dict[str, Any], number: str) -> str:
    await context["redis"].blpop("tokens")
    try:
        return await job(number)
    finally:
        await context["redis"].rpush("tokens", 0)


if __name__ == "__main__":
    url, cap = worker_settings()
    function: Any = capped if cap else plain
    asyncio.set_event_loop(uvloop.new_event_loop())
    arq.Worker(
        [arq.func(function, name="job")],
        redis_settings=RedisSettings.from_dsn(url),
        max_jobs=cap or AT_ONCE,  # with more, it would poll for jobs that cannot start
        poll_delay=0.01,
        log_results=False,
    ).run()
