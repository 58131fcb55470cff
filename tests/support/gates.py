"""Lets a handler in a worker process and its test wait for each other, through lists in the test's Redis.

In a handler:  `tell("started", ctx.task_id)`, then `await gate("go")` or, in a plain def, `wait_at("go")`.
In the test:   `await fleet.told("started")`, then `fleet.open("go")`.
"""

import functools
import os

import redis
import redis.asyncio


@functools.cache
def _client(url):
    return redis.Redis.from_url(url, decode_responses=True)


def _redis():
    return _client(os.environ["TEST_GATES_URL"])


def tell(name, value=""):
    _redis().rpush(f"test-told:{name}", value)


def wait_at(name):
    """An open gate stays open: each who passes puts the token back."""
    _redis().blmove(f"test-gate:{name}", f"test-gate:{name}", 0)


async def gate(name):
    async with redis.asyncio.Redis.from_url(os.environ["TEST_GATES_URL"]) as client:
        await client.blmove(f"test-gate:{name}", f"test-gate:{name}", 0)
