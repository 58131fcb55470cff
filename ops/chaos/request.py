"""One request's producer. It writes down each task that is acknowledged, and each end and notice that it is given.

Once all is over it writes down what Redis says of the request, which can then be erased to keep Redis small.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from dispatcher import BudgetExceededError, Dispatcher, Task
from dispatcher.errors import ConflictError, InvalidInputError, NotFoundError, StillRunningError, TaskFailedError
from dispatcher.results.notices import Notice
from dispatcher.types import Approval
from ops.chaos.orders import CALLERS, Order, Orders, options_of, result_of
from ops.chaos.record import Entry, Record
from ops.chaos.servers import Servers

Work = list[Awaitable[None]]

_ALL = 100_000  # as the limit of a list


class Request:
    """Its tasks follow from the seed and its name."""

    def __init__(
        self, client: Dispatcher, servers: Servers, record: Record, name: str, tenant: str | None, seed: int
    ) -> None:
        self.client = client
        self.durably = servers.durably
        self.record = record.about(request=name)
        self.name = name
        self.random = random.Random(f"{name} {seed}")
        self.options: dict[str, Any] = {"parent": name, "tenant": tenant}
        self.size = 0  # its tasks that are known to have ended
        self._servers = servers
        self._orders = Orders(self.random, name, tenant)
        self._numbers = itertools.count()
        self.record.add("request", tenant=tenant)

    async def run(self, start: Callable[[Request], Awaitable[Work]]) -> None:
        """Reads the inbox meanwhile, and answers whatever asks for a person."""

        async def listen() -> None:
            async for notice in self.client.notifications(self.name):
                group.create_task(self._read(notice))

        async def answer_again() -> None:
            """A failover can lose an answer, and no new notice tells of that."""
            while True:
                await self._servers.next_loss()
                for approval in await self.client.approvals(parent=self.name):
                    group.create_task(self._answer(approval))

        async def begin() -> None:
            await asyncio.gather(*map(self.unless_lost, await start(self)))

        async with asyncio.TaskGroup() as group:
            helpers = group.create_task(listen()), group.create_task(answer_again())
            await self.unless_lost(begin())
            await self.durably(self._quiet)
            for helper in helpers:
                helper.cancel()

    async def close(self) -> None:
        """Writes down each task's final state, any notice that came late or twice, and what was charged."""
        await self.durably(self._read_the_rest)
        ends, usage = await self.durably(lambda: asyncio.gather(self._ends(), self.client.usage(self.name)))
        for end in ends:
            self.record.add("final", **end)
        self.size += len(ends)
        amounts = {"cost": usage.cost, "unconfirmed": usage.unconfirmed.cost, "reserved": usage.reserved.cost}
        self.record.add("usage", tenant=self.options["tenant"], **amounts)
        self.record.add("closed")

    async def erase(self) -> None:
        await self.durably(partial(self.client.erase, parent=self.name))

    def order(self, subagent: str, **options: Any) -> Order:
        return self._orders.make(subagent, f"{self.name}-{next(self._numbers)}", **options)

    async def contend(self, subagent: str, on_conflict: str) -> None:
        """Submits a task with the request's own key, after a moment."""
        order = self.order(subagent, may_have_key=False) | {"on_conflict": on_conflict}
        self._orders.set_key(order, self.name)
        await asyncio.sleep(order["seconds"])
        options = self.options | options_of(subagent, order)
        with suppress(BudgetExceededError):
            task = await self.client.dispatch(subagent, order, task_id=order["name"], **options)
            if task.id == order["name"]:
                await self.follow(asyncio.sleep(0, task), subagent, order)
            elif (on_conflict, task.key) != ("join", self.name):
                self.record.add("problem", problem=f"{order['name']} was given {task.id}")

    async def set_budget(self, cost: float) -> None:
        self.record.add("budget", cost=cost)
        await self.durably(partial(self.client.set_budget, self.name, cost=cost))

    def background(self, subagent: str, order: Order | None = None, **options: Any) -> Awaitable[None]:
        order = order or self.order(subagent)
        options |= self.options | options_of(subagent, order) | {"task_id": order["name"]}
        options.setdefault("priority", self.random.randint(-1, 1))
        submit = self.client.dispatch(subagent, order, **options)
        return self.follow(submit, subagent, order, not_before=time.monotonic() + options.get("delay_ms", 0) / 1000)

    async def in_sync_lane(self, subagent: str) -> None:
        order = self.order(subagent, sync=True)
        options = self.options | options_of(subagent, order) | {"task_id": order["name"], "attended": True}
        with suppress(TaskFailedError, BudgetExceededError):  # its end is judged like any other
            await self.unless_lost(self.client.run(subagent, order, **options))
        with suppress(NotFoundError):  # it was refused
            task = await self.client.get(order["name"])
            self.accepted(task.id, subagent, order, sync=True)
            await self.wait(task)

    def follow(self, submit: Awaitable[Task], subagent: str, order: Order, **facts: Any) -> Awaitable[None]:
        """Waits for the task's end. Some are cancelled on the way, some streamed, and some retried if they fail."""
        rng = self.random
        cancel_after = rng.uniform(0, 0.6) if rng.random() < 0.08 and "crash" not in order else None
        streams = subagent in CALLERS and subagent != "coder" and rng.random() < 0.3
        retries = rng.random() < 0.3 and "crash" not in order

        async def to_the_end() -> None:
            try:
                task = await submit
            except BudgetExceededError:
                return
            self.accepted(task.id, subagent, order, **facts)
            if cancel_after is not None:
                await asyncio.sleep(cancel_after)
                self.record.add("cancel", task=task.id)
                await self.client.cancel(task)
            if streams:
                await self._stream(task)
            task = await self.wait(task)
            if retries and task.state != "completed" and not (task.team or task.after or task.followed_by):
                await self._retry(task, subagent, order)

        return to_the_end()

    def accepted(self, task_id: str, subagent: str, order: Order, **facts: Any) -> None:
        self.record.add("accepted", task=task_id, subagent=subagent, order=order, **facts)

    async def wait(self, task: Task) -> Task:
        since_ms = time.time() * 1000
        task = await self.client.wait(task)
        late_ms = round(time.time() * 1000 - max(since_ms, task.ended_at or 0))
        self.record.add("ended", task=task.id, state=task.state, ended_at=task.ended_at, late_ms=late_ms)
        return task

    async def unless_lost(self, work: Awaitable[object]) -> None:
        """These errors are right only if a failover has undone what the work builds on."""
        since = time.monotonic()
        try:
            await work
        except (NotFoundError, ConflictError, InvalidInputError, StillRunningError) as error:
            self.record.add("surprise", since=since, what=f"{self.name} met {error!r}")

    async def _retry(self, failed: Task, subagent: str, order: Order) -> None:
        since = time.monotonic()
        with suppress(BudgetExceededError, StillRunningError):
            again = await self.client.retry(failed)
            self.accepted(again.id, subagent, order)
            if (twice := await self.client.retry(failed)).id != again.id:
                self.record.add("surprise", since=since, what=f"{failed.id} was retried as {again.id} and {twice.id}")
                self.accepted(twice.id, subagent, order)
            await self.wait(again)

    async def _stream(self, task: Task) -> None:
        text = ""
        async for event in self.client.stream(task):
            if event.kind == "text":
                text += event.text
            elif event.kind == "reset":
                text = ""
        self.record.add("streamed", task=task.id, text=text)

    async def _read(self, notice: Notice[Any]) -> None:
        read = {"since": round(time.monotonic(), 3), "read_ms": int(time.time() * 1000)}
        if notice.approval:
            await self._answer(notice.approval)
        await notice.ack()
        if not notice.approval:
            self.record.add("notice", task=notice.task_id, state=notice.state, **read)

    async def _read_the_rest(self) -> None:
        await asyncio.gather(*[self._read(each) async for each in self.client.notifications(self.name, follow=False)])

    async def _answer(self, request: Approval) -> None:
        rng = random.Random(f"{request.task_id} {request.number}")
        await asyncio.sleep(rng.uniform(0, 1))
        with suppress(ConflictError, NotFoundError):  # the task has ended or been erased meanwhile
            if request.question:
                await self.client.answer(request, request.task_id)
            elif rng.random() < 0.8:
                step = json.loads(str(request.arguments))["step"]
                self.record.add("approved", task=request.task_id, step=step, number=request.number)
                await self.client.approve(request)
            else:
                await self.client.deny(request, "not this time")

    async def _quiet(self) -> None:
        """Waits until its tasks have ended, and so have those that tell `onEnd` of them."""
        await none_live(self.client, request=self.name)
        await none_live(self.client, subagent="told", until=int(time.time() * 1000) + 1)

    async def tasks_at_the_end(self) -> list[Task]:
        await none_live(self.client, request=self.name)
        return await self.client.tasks(request=self.name, limit=_ALL)

    async def _ends(self) -> list[Entry]:
        tasks = await self.client.tasks(request=self.name, limit=_ALL)
        return await asyncio.gather(*map(self._end_of, tasks))

    async def _end_of(self, task: Task) -> Entry:
        while task.ended and task.worker:  # it was stopped, and may still have a call to settle
            task = await self.client.wait(task)
        has_result = task.state == "completed" and not task.items
        text = await self.client.result(task) if has_result else ""
        execution, padding = text.partition(" ")[0], text.count(" ")
        end = {
            "task": task.id,
            "tenant": task.tenant,
            "model": task.model,
            "state": task.state,
            "code": task.error and task.error.code,
            "message": task.error.message if task.error else task.waiting_on,
            "created_at": task.created_at,
            "started_at": task.started_at,
            "ended_at": task.ended_at,
            "attempts": task.attempts,
            "retries": task.retries,
            "execution": execution,
            "padding": padding if text == result_of(execution, padding) else None,
        }
        return end | ({"patch": (await self.client.patch(task)).decode()} if has_result and task.changes else {})


async def none_live(client: Dispatcher, **filters: Any) -> None:
    while live := await client.tasks(state="live", limit=1, **filters):  # the newest
        with suppress(NotFoundError):
            await client.wait(live[0])
