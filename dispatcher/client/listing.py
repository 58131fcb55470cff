"""The verbs that list and count. A page or a count costs Redis the same however many tasks are stored."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Unpack, get_args

from dispatcher.client.base import Client
from dispatcher.client.specs import id_of
from dispatcher.errors import InvalidInputError
from dispatcher.types import (
    POOL_REASONS,
    STATES,
    FailureCause,
    RequestPage,
    SentMessage,
    Task,
    TaskCounts,
    TaskFilter,
    TaskGroup,
    WaitingOn,
)

_CHOICES = {
    "state": (*STATES, "live", "failed"),
    "waiting_on": tuple(reason for reason in get_args(WaitingOn) if reason not in POOL_REASONS),
}


async def tasks(
    self: Client, *, limit: int = 100, before: Task | str | int | None = None, **filters: Unpack[TaskFilter]
) -> list[Task]:
    """The newest tasks that match every filter. For the next page, give the last task of this one as `before`."""
    if isinstance(before, str):
        before = await self._store.tasks.get(before)
    start = before.sequence if isinstance(before, Task) else before
    return [task async for task in self._store.lists.matching(checked(filters), limit, start)]


async def children(self: Client, task_id: Task | str, *, limit: int = 100) -> list[Task]:
    """The newest tasks that a task dispatched, oldest first."""
    return (await self._store.lists.children(id_of(task_id), limit))[::-1]


async def count(self: Client, **filters: Unpack[TaskFilter]) -> TaskCounts:
    """Exactly how many stored tasks match every filter."""
    now, groups = await self._store.lists.groups(checked(filters))
    by_state: Counter[str] = Counter()
    for group in groups:
        by_state[group.state] += group.count
    failed = sum(group.count for group in groups if group.failed)
    states = {state: by_state[state] for state in STATES if state in by_state}
    return TaskCounts(by_state.total(), failed, states, groups, as_of=now)


async def failures(self: Client, **filters: Unpack[TaskFilter]) -> list[FailureCause]:
    """The failed tasks that have not been retried, by error code, subagent and model. The commonest is first."""
    _, groups = await self._store.lists.groups(checked({"state": "failed", **filters}), latest=True)
    alike: defaultdict[tuple[str, str | None, str | None], list[TaskGroup]] = defaultdict(list)
    for group in groups:
        if group.failed and group.latest:
            alike[group.code or group.state, group.subagent, group.model].append(group)
    causes = []
    for cause, same in alike.items():
        latest = max((group.latest for group in same if group.latest), key=lambda task: task.sequence)
        causes.append(FailureCause(*cause, sum(group.count for group in same), latest))
    return sorted(causes, key=lambda cause: -cause.count)


async def requests(self: Client, *, live: bool = False, offset: int = 0, limit: int = 100) -> RequestPage:
    """Up to 100 requests, the most recently active first. With `live`, those that have a live task, by name."""
    return await self._store.lists.requests(live=live, offset=offset, limit=limit)


async def messages(self: Client, task_id: Task | str) -> list[SentMessage]:
    """The latest 100 messages that a task was sent, each with what became of it."""
    return await self._store.tasks.messages(id_of(task_id))


async def find(client: Client, task_id: str) -> Task | None:
    """As `get`, but None for a task that is unknown or expired."""
    found = await client._store.views.describe([task_id])
    return found[0] if found else None


def checked(filters: TaskFilter) -> TaskFilter:
    """A mistyped filter must not be passed over, since a filter can choose what is cancelled."""
    if unknown := filters.keys() - TaskFilter.__annotations__.keys():
        raise InvalidInputError(f"unknown filter {min(unknown)!r}: use {', '.join(TaskFilter.__annotations__)}")
    for name, choices in _CHOICES.items():
        if (value := filters.get(name)) not in (None, *choices):
            raise InvalidInputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    parent = filters.get("child_of")
    return filters if parent is None else filters | {"child_of": id_of(parent)}
