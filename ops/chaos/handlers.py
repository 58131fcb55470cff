"""The Python code of a chaos run's tasks. It writes down when it worked and what it saw. Prompts are orders."""

from __future__ import annotations

import asyncio
import json
import os
import random
import secrets
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp

from dispatcher import Task
from ops.chaos.orders import options_of, result_of
from ops.chaos.record import Record, today

CALL_COST = 0.01
_BLOCKED_SECONDS = 6  # by then the supervisor has killed a process whose event loop is blocked

record = Record(Path.cwd())


class OrderedError(Exception):
    """The only exception that may show in a log."""


class Execution:
    """One start of a task on one worker."""

    def __init__(self, ctx: Any) -> None:
        self.id = secrets.token_hex(8)
        self.order = json.loads(ctx.prompt)
        self.record = record.about(request=self.order["request"], task=ctx.task_id)
        self._ctx = ctx
        self.record.add("started", execution=self.id, attempt=ctx.attempt, pid=os.getpid())

    @contextmanager
    def working(self) -> Iterator[float]:
        span, limits = secrets.token_hex(8), [name.format(parent=self._ctx.parent) for name in self.order["limits"]]
        task = self._ctx.task_id
        record.add("busy", span=span, task=task, pid=os.getpid(), limits=[f"task {task}", *limits])
        try:
            yield self.order["seconds"]
        finally:
            record.add("idle", span=span)

    async def work(self) -> None:
        with self.working() as seconds:
            await asyncio.sleep(seconds)

    def result(self) -> str:
        if self._ctx.attempt <= self.order.get("failures", 0):
            raise OrderedError(self.id)
        return result_of(self.id, self.order.get("padding", 0))


async def work(ctx: Any) -> str:
    execution = Execution(ctx)
    await execution.work()
    return execution.result()


def thread(ctx: Any) -> str:
    execution = Execution(ctx)
    with execution.working() as seconds:
        time.sleep(seconds)
    return execution.result()


async def crash(ctx: Any) -> None:
    execution = Execution(ctx)
    await execution.work()
    record.add("crashed", pid=os.getpid(), task=ctx.task_id)
    if execution.order["crash"] == "exit":
        os._exit(1)
    if execution.order["crash"] == "signal":
        signal.raise_signal(signal.SIGKILL)
    for who in (os.getpid(), os.environ["CHAOS_KEY"]):  # to the tasks beside it, this is a freeze
        record.add("thawed", pid=who, since=time.monotonic(), at=time.monotonic() + _BLOCKED_SECONDS)
    time.sleep(3600)


async def paid(ctx: Any) -> str:
    execution = Execution(ctx)
    async with ctx.spend(cost=CALL_COST):
        execution.record.add("billed", tenant=execution.order["tenant"], cost=CALL_COST, day=today())
        await execution.work()
    return execution.result()


async def ask(ctx: Any) -> str:
    execution = Execution(ctx)
    await execution.work()
    execution.record.add("heard", origin=ctx.origin_id, answer=await ctx.ask("Who are you?"))
    await execution.work()
    return execution.result()


async def durable(ctx: Any) -> str:
    """Takes four steps, and sleeps before the third. Each run of a step has a result of its own."""
    execution, origin = Execution(ctx), ctx.origin_id

    async def step(number: int) -> str:
        execution.record.add("step_began", origin=origin, number=number, pid=os.getpid())
        await execution.work()
        return secrets.token_hex(8)

    for number in range(4):
        if number == 2:
            execution.record.add("fell_asleep", origin=origin, until=time.monotonic() + execution.order["sleep"])
            await ctx.sleep(execution.order["sleep"])
            execution.record.add("woke", origin=origin)
        result = await ctx.step("work", step, number)
        execution.record.add("step_finished", origin=origin, number=number, result=result)
    return execution.result()


async def replayed(ctx: Any) -> str:
    """Makes three calls through the gateway, and sleeps before the last. It makes no more once one has failed."""
    execution = Execution(ctx)
    body = {"model": "messages", "max_tokens": 2000, "messages": [{"role": "user", "content": ctx.prompt}]}
    async with aiohttp.ClientSession(ctx.gateway.url, headers={"x-api-key": ctx.gateway.key}) as http:
        for number in range(3):
            if number == 2:
                await ctx.sleep(execution.order["sleep"])
            async with http.post("/v1/messages", json=body | {"system": f"Call {number}"}) as reply:
                if not reply.ok:
                    break
                text = (await reply.json())["content"][0]["text"]
            execution.record.add("answer", number=number, text=text)
    return execution.result()


async def tree(ctx: Any) -> str:
    execution, since = Execution(ctx), time.monotonic()
    await execution.work()
    children = []
    for place, (subagent, order) in enumerate(execution.order["children"]):
        child = await ctx.dispatch(subagent, order, **options_of(subagent, order))
        execution.record.add("accepted", task=child.id, subagent=subagent, parent=ctx.task_id, place=place, order=order)
        children.append(child)
    for child in children:
        asked = time.monotonic()  # it may see the end long before it has a slot again
        ended = await ctx.wait(child)
        execution.record.add("ended", task=ended.id, state=ended.state, ended_at=ended.ended_at, since=asked)
    # Only agents are shown their children's notices, so this goes round `ctx`.
    notices = [[notice.task_id, notice.state] for notice in (await ctx._attempt.mailbox.peek()).notices]
    execution.record.add("inbox", parent=ctx.task_id, notices=notices, since=since)
    await execution.work()
    return execution.result()


async def told(ctx: Any, task: Task) -> None:
    end = {"task": task.id, "state": task.state, "ended_at": task.ended_at}
    record.add("told", request=task.request, report=ctx.task_id, tenant=ctx.tenant, **end)


async def tick(ctx: Any) -> None:
    """Some runs outlast their schedule's next time."""
    await asyncio.sleep(random.Random(ctx.task_id).choice([0, 0, 0, 2.5]))


async def look_up(ctx: Any, step: int) -> str:
    """Looks an order up."""
    await asyncio.sleep(0.02)
    return f"found at step {step}"


async def refund(ctx: Any, step: int) -> str:
    """Pays an order back."""
    record.add("refunded", request=json.loads(ctx.prompt)["request"], task=ctx.task_id, step=step)
    await asyncio.sleep(0.1)
    return f"refunded at step {step}"
