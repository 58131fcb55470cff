"""The client's verbs for teams: named members that keep their conversations, a board of tasks, and mailboxes."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Unpack

from dispatcher.client.base import Client
from dispatcher.client.inputs import with_inputs
from dispatcher.client.specs import Prompt, TaskOptions, TaskSpec
from dispatcher.config import subagent_id
from dispatcher.errors import InvalidInputError, NotFoundError
from dispatcher.results.notices import read_notice
from dispatcher.store import Store
from dispatcher.support.ids import new_id
from dispatcher.support.traces import producing
from dispatcher.support.waits import deadline_in
from dispatcher.types import Claim, Parent, Task, TeamStatus

# Each member's name and its subagent.
Roster = Mapping[str, str] | Iterable[tuple[str, str]]


@dataclass(frozen=True)
class Team:
    """A handle on a team. All of its state is in Redis, so any number of processes can hold one."""

    name: str
    request: str
    _client: Client = field(repr=False, compare=False)
    claim: Claim | None = field(default=None, repr=False)  # of the running task that holds this handle, if one does
    member: str | None = None  # for whom that task speaks, unless it is a captain

    @property
    def _store(self) -> Store:
        return self._client._store

    @property
    def _parent(self) -> Parent:
        return self.claim or self.request

    async def add_member(self, name: str, subagent: str) -> None:
        """Raises LimitError at `maxMembers`. Adding the same member again changes nothing."""
        await self._store.teams.add_members(self.name, self._parent, _pairs([(name, subagent)]))

    async def remove_member(self, name: str, *, call_id: str | None = None) -> None:
        """Cancels the member's tasks too."""
        await self._store.teams.remove_member(self.name, self._parent, name, call_id or new_id())
        await self._store.run_deferred()

    async def assign(self, prompt: Prompt, member: str | None = None, **options: Unpack[TaskOptions]) -> Task:
        """Gives a task to a member, or to the first that is idle. The options are those of `dispatch`, less session."""
        spec = await TaskSpec.of(None, prompt, options)
        with producing(member or self.name, spec.id) as trace:
            assign = partial(self._store.teams.assign, self.name, self._parent, member, spec.fields | {"trace": trace})
            return await with_inputs(self._store, spec.sources, assign)

    async def send(self, member: str, text: str, *, message_id: str | None = None) -> Task | None:
        """Gives a message to a member, which wakes it if it is idle, or to "captain".

        Returns the task that gets it, or None if it went to the request's inbox.
        """
        signed = None
        if self.member and isinstance(text, str):
            signed = read_notice({"kind": "message", "member": self.member, "message": text})["text"]
        return await self._store.teams.send(self.name, self._parent, member, text, signed, message_id or new_id())

    async def status(self, *, tasks: bool = True) -> TeamStatus:
        return await self._store.teams.status(self.name, self._parent, tasks=tasks)

    async def wait(self, timeout: float | None = None) -> TeamStatus:
        """The status once nobody has had work for `idleDebounceMs`. Raises TimeoutError after `timeout` seconds."""
        if self.member:
            raise InvalidInputError(f"member {self.member!r} cannot wait for its own team, which would wait for it")
        async with deadline_in(timeout) as deadline:
            with self._store.signals.watch("team", self.name) as watch:
                while (settles_ms := (await self._store.teams.glance(self.name, self._parent)).settles_ms) != 0:
                    if (left := deadline - time.monotonic()) <= 0:
                        raise TimeoutError(f"team {self.name!r} has not come to rest after {timeout} s")
                    seconds = min(left, math.inf if settles_ms is None else settles_ms / 1000)
                    await watch.changed(None if seconds == math.inf else seconds)
        return await self.status()

    async def disband(self, *, call_id: str | None = None) -> None:
        """Cancels the team's tasks and frees its name. Results stay for as long as any other task's."""
        await self._store.teams.disband(self.name, self._parent, call_id or new_id())
        await self._store.run_deferred()


async def create_team(
    self: Client, name: str, *, parent: Parent, members: Roster = (), tenant: str | None = None
) -> Team:
    """Makes a team with all of `members`, or none. If the request has it already, adds those that it lacks."""
    request = await self._store.teams.create(name, parent, _pairs(members), tenant)
    return Team(name, request, self, parent if isinstance(parent, Claim) else None)


async def team(self: Client, name: str, *, parent: Parent | None = None) -> Team:
    """Reopens a team by its name. With `parent`, only one of that request."""
    glance = await self._store.teams.glance(name, parent)
    return Team(name, glance.request, self, parent if isinstance(parent, Claim) else None, glance.member)


async def teams(self: Client, *, parent: str | None = None) -> list[TeamStatus]:
    """Up to 100 teams, without their `tasks`: the newest of the fleet, or one request's."""
    found = []
    for name in await team_names(self, parent):
        with suppress(NotFoundError):  # disbanded meanwhile
            found.append(await self._store.teams.status(name, parent, tasks=False))
    return found


async def team_names(client: Client, parent: str | None) -> list[str]:
    return await client._store.teams.names(parent)


def _pairs(members: Roster) -> list[tuple[str, str]]:
    pairs = []
    for entry in members.items() if isinstance(members, Mapping) else members:
        match entry:
            case (str(name), str(subagent)):
                pairs.append((name, subagent_id(subagent)))
            case _:
                raise InvalidInputError('members must give each name its subagent, as in {"ada": "reviewer"}')
    return pairs
