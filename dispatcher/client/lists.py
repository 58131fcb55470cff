"""The verbs that list and count tasks, and that retry or cancel all the tasks of a filter.

A page or a count costs Redis the same however many tasks are stored (lua/model/index.lua).
"""

from __future__ import annotations

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Unpack, get_args

from dispatcher.client.specs import id_of
from dispatcher.client.tasks import TaskVerbs
from dispatcher.errors import BudgetExceededError, ConfigError, InvalidInputError, NotFoundError, StillRunningError
from dispatcher.limits import MAX_LISTED_PER_CALL
from dispatcher.store import decode
from dispatcher.store.functions import pages
from dispatcher.types import (
    POOL_REASONS,
    STATES,
    FailureCause,
    RequestPage,
    RetryReport,
    Task,
    TaskCounts,
    TaskError,
    TaskFilter,
    TaskGroup,
    WaitingOn,
)

RequestOrder = Literal["activity", "cost"]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LEAST_MS = 10**11  # a smaller number must have been meant as seconds, or as a duration
_FILTER_CHOICES = {
    "state": (*STATES, "live", "failed"),
    "waiting_on": tuple(reason for reason in get_args(WaitingOn) if reason not in POOL_REASONS),
}
_RETRY_REFUSALS = (BudgetExceededError, ConfigError, InvalidInputError, NotFoundError, StillRunningError)


class ListVerbs(TaskVerbs):
    async def tasks(
        self, *, limit: int = 100, before: Task | str | int | None = None, **filters: Unpack[TaskFilter]
    ) -> list[Task]:
        """Lists the newest tasks that match every filter. For the next page, give this one's last task as `before`."""
        if isinstance(before, str):
            before = await self.get(before)
        start = before.sequence if isinstance(before, Task) else before
        return [task async for task in self._matching(filters, limit, start)]

    async def children(self, task_id: Task | str, *, limit: int = 100) -> list[Task]:
        """Lists the newest tasks that a task dispatched, oldest first."""
        return (await self.tasks(child_of=task_id, limit=limit))[::-1]

    async def count(self, **filters: Unpack[TaskFilter]) -> TaskCounts:
        """Counts exactly how many stored tasks match every filter."""
        now, groups = await self._groups(_checked(filters))
        by_state: Counter[str] = Counter()
        for group in groups:
            by_state[group.state] += group.count
        failed = sum(group.count for group in groups if group.failed)
        states = {state: by_state[state] for state in STATES if state in by_state}
        return TaskCounts(by_state.total(), failed, states, groups, as_of=now)

    async def failures(self, **filters: Unpack[TaskFilter]) -> list[FailureCause]:
        """Groups the failures that are neither retried nor handled by their cause, commonest first."""
        _, groups = await self._groups(_checked({"state": "failed", **filters}), latest=True)
        alike: defaultdict[tuple[str, str | None, str | None, str | None], list[TaskGroup]] = defaultdict(list)
        for group in groups:
            if group.failed and group.latest:
                alike[group.code or group.state, group.subagent, group.model, group.exception].append(group)
        causes = []
        for (code, subagent, model, exception), same in alike.items():
            latest = max((group.latest for group in same if group.latest), key=lambda task: task.sequence)
            causes.append(FailureCause(code, subagent, model, sum(group.count for group in same), latest, exception))
        return sorted(causes, key=lambda cause: -cause.count)

    async def requests(
        self,
        *,
        live: bool = False,
        order: RequestOrder = "activity",
        search: str | None = None,
        offset: int = 0,
        limit: int = 100,
    ) -> RequestPage:
        """Lists up to 100 requests: the most recently active first, or by `order="cost"` those that have cost most.

        `live` lists those with a live task instead, and `search` those whose id begins with it. Both sort by id.
        """
        if order not in get_args(RequestOrder):
            raise InvalidInputError(f"order must be activity or cost, not {order!r}")
        if live + (order == "cost") + (search is not None) > 1 or (search is not None and offset):
            raise InvalidInputError("give only one of live, order and search, and no offset with search")
        fields = {"live": live, "by_cost": order == "cost", "search": search, "offset": offset, "limit": limit}
        reply = await self._store.call_with("requests", fields)
        return RequestPage([*map(decode.request_usage, reply["requests"])], reply["live"], reply["total"])

    async def _waiters(self, reason: WaitingOn | None, model: str | None) -> list[Task]:
        """Lists up to 100 of the tasks that wait for any reason, or with no reason those in the model's queue."""
        return [*map(decode.task, await self._store.call_with("waiters", {"reason": reason, "model": model}))]

    async def retry_all(self, *, as_of: int | None = None, **filters: Unpack[TaskFilter]) -> RetryReport:
        """Retries every failed task that matches. One whose parent failed too is redone by retrying that parent.

        With the `as_of` of an earlier count, it leaves alone what has failed since.
        """
        filters = {**filters, "state": filters.get("state") or "failed", "retried": False}
        listed_at = (await self.count(**filters)).as_of if as_of is None else as_of
        sequences, report = await self._sequences(filters, as_of), RetryReport({}, {})

        async def retry_one(task_id: str) -> None:
            fields = {"id": task_id, "seq": sequences[task_id], "as_of": listed_at}
            try:
                if again := await self._store.call_with("retry_listed", fields):
                    report.retried[task_id] = again["id"]
            except _RETRY_REFUSALS as error:
                report.refused[task_id] = TaskError(error.code, str(error))

        # Oldest first, so that a task is retried after those that it depends on. One connection keeps that order.
        for ids in pages([*reversed(sequences)]):
            await asyncio.gather(*map(retry_one, ids))
        return report

    async def cancel_all(self, *, as_of: int | None = None, **filters: Unpack[TaskFilter]) -> int:
        """Cancels every live task that matches, with its descendants, and returns how many matched.

        `state="live"` alone cancels them all. With the `as_of` of an earlier count, it leaves alone what came since.
        """
        if all(value is None for value in filters.values()):
            raise InvalidInputError('give a filter, or state="live" to cancel every task')
        sequences = await self._sequences({**filters, "state": filters.get("state") or "live"}, as_of)
        # Newest first, so that a slot that is freed does not start a task that is about to be cancelled.
        for ids in pages([*sequences]):
            await asyncio.gather(*map(self._cancel_nowait, ids))
        return len(sequences)

    async def _sequences(self, filters: TaskFilter, as_of: int | None) -> dict[str, int]:
        """Returns each matching task's sequence number by its id, newest first."""
        latest = math.inf if as_of is None else as_of
        found = self._matching(filters)
        return {task.id: task.sequence async for task in found if (task.ended_at or task.created_at) <= latest}

    async def _matching(
        self, filters: TaskFilter, limit: float = math.inf, before: int | None = None
    ) -> AsyncIterator[Task]:
        """Yields the matching tasks, newest first, reading a page at a time."""
        filters = _checked(filters)
        while limit > 0:
            size = int(min(limit, MAX_LISTED_PER_CALL))
            replies = await self._query_index("list", {**filters, "limit": size, "before": before})
            found = {fields["seq"]: fields for reply in replies for fields in reply["tasks"]}
            page = sorted(found, reverse=True)[:size]
            for sequence in page:
                if "state" in found[sequence]:
                    yield decode.task(found[sequence])
            if len(page) < size:
                return
            limit, before = limit - size, page[-1]

    async def _groups(self, filters: TaskFilter, *, latest: bool = False) -> tuple[int, list[TaskGroup]]:
        """Returns the time of the count, and the matching groups. With `latest`, each has its newest task."""
        replies = await self._query_index("count", {**filters, "latest": latest or None})
        return replies[0]["now"], [decode.task_group(fields) for reply in replies for fields in reply["groups"]]

    async def _query_index(self, function: str, fields: Mapping[str, Any]) -> list[decode.Fields]:
        """Calls the function once, or several times if the tasks fall into more groups than one call looks at."""
        replies = [await self._store.call_with(function, fields)]
        while "cursor" in replies[-1]:
            replies.append(await self._store.call_with(function, {**fields, "cursor": replies[-1]["cursor"]}))
        return replies


def _checked(filters: TaskFilter) -> TaskFilter:
    """Refuses a mistyped filter. Ignoring it could cancel tasks that the caller meant to leave out."""
    if unknown := filters.keys() - TaskFilter.__annotations__.keys():
        raise InvalidInputError(f"unknown filter {min(unknown)!r}: use {', '.join(TaskFilter.__annotations__)}")
    for name, choices in _FILTER_CHOICES.items():
        if (value := filters.get(name)) not in (None, *choices):
            raise InvalidInputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    if (parent := filters.get("child_of")) is not None:
        filters = filters | {"child_of": id_of(parent)}
    return filters | {"since": _as_ms("since", filters.get("since")), "until": _as_ms("until", filters.get("until"))}


def _as_ms(name: str, time: object) -> int | None:
    """Returns milliseconds since the epoch. A datetime with no zone is local time, as everywhere in Python."""
    if isinstance(time, datetime):
        # The first and last dates have no local time, and at those the zone makes no difference.
        aware = time if time.tzinfo else time.astimezone() if 1 < time.year < 9999 else time.replace(tzinfo=UTC)
        return max(-((_EPOCH - aware) // timedelta(milliseconds=1)), 0)
    if time is None or (type(time) is int and (time == 0 or time >= _LEAST_MS)):
        return time
    raise InvalidInputError(f"{name} must be a datetime, or whole milliseconds since the epoch, not {time!r}")
