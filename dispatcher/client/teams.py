"""The verbs for teams: named members that keep their conversations, a board of tasks, and mailboxes."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Unpack

from dispatcher.client.base import Client
from dispatcher.client.specs import Prompt, TaskOptions, TaskSpec
from dispatcher.errors import InvalidInputError, NotFoundError
from dispatcher.inputs import with_inputs
from dispatcher.limits import MAX_ID_CHARS
from dispatcher.names import subagent_id
from dispatcher.results.notices import read_notice
from dispatcher.store import decode
from dispatcher.store.functions import as_parent
from dispatcher.support.text import new_id
from dispatcher.support.traces import producing
from dispatcher.support.waits import deadline_in
from dispatcher.types import Claim, Parent, Task, TeamStatus

# Each member's name and its subagent.
Roster = Mapping[str, str] | Iterable[tuple[str, str]]


class TeamVerbs(Client):
    async def create_team(
        self, name: str, *, parent: Parent | None = None, members: Roster = (), tenant: str | None = None
    ) -> Team:
        """Makes a team with all of `members`, or none. If the request has it already, adds those that it lacks."""
        parent = f"team-{name}"[:MAX_ID_CHARS] if parent is None else parent
        request = await self._call_team("team_create", name, parent, members=_encode_roster(members), tenant=tenant)
        return Team(name, str(request), self, parent if isinstance(parent, Claim) else None)

    async def team(self, name: str, *, parent: Parent | None = None) -> Team:
        """Reopens a team by its name. With `parent`, only one of that request."""
        reply = await self._call_team("team_glance", name, parent)
        return Team(name, reply["request"], self, parent if isinstance(parent, Claim) else None, reply.get("member"))

    async def teams(self, *, parent: str | None = None) -> list[TeamStatus]:
        """Lists up to 100 teams, without their `tasks`: the newest of the fleet, or one request's."""
        found = []
        for name in await self._team_names(parent):
            with suppress(NotFoundError):  # disbanded meanwhile
                found.append(decode.team_status(await self._call_team("team_status", name, parent, tasks=False)))
        return found

    async def _team_names(self, parent: str | None) -> list[str]:
        return list(await self._store.call("teams", *([] if parent is None else [parent])))

    async def _call_team(self, function: str, team: str, parent: Parent | None, **fields: Any) -> Any:
        """Calls a team's Redis function. It finds only the teams of the request of `parent`; with None, any team."""
        return await self._store.call_with(function, {"team": team, **as_parent(parent), **fields})


@dataclass(frozen=True)
class Team:
    """A handle on a team. All of the team's state is in Redis, so any number of processes can have one."""

    name: str
    request: str
    _client: TeamVerbs = field(repr=False, compare=False)
    claim: Claim | None = field(default=None, repr=False)  # set if a running task uses this handle
    member: str | None = None  # the member that this task works for; None if it is the captain

    async def add_member(self, name: str, subagent: str) -> None:
        """Raises LimitError at `maxMembers`. Adding the same member again changes nothing."""
        await self._call("team_add", members=_encode_roster([(name, subagent)]))

    async def remove_member(self, name: str, *, call_id: str | None = None) -> None:
        """Removes the member, and cancels its tasks."""
        await self._call("team_remove", member=name, id=call_id or new_id())
        await self._client._store.run_deferred()

    async def assign(self, prompt: Prompt, member: str | None = None, **options: Unpack[TaskOptions]) -> Task:
        """Gives a task to a member, or to the first that is idle. The options are those of `dispatch`, less session."""
        spec = await TaskSpec.of(None, prompt, options)
        with producing(member or self.name, spec.id) as trace:
            task = {name: value for name, value in (spec.fields | {"trace": trace}).items() if value is not None}
            text = task.pop("prompt", None)  # at the top level, a long prompt travels beside the JSON
            assign = partial(self._call, "team_assign", member=member, task=task, prompt=text)
            return decode.task(await with_inputs(self._client._store, spec.sources, assign))

    async def send(self, member: str, text: str, *, message_id: str | None = None) -> Task | None:
        """Gives a message to a member, which wakes it if it is idle, or to "captain".

        Returns the task that gets it, or None if it went to the request's inbox.
        """
        signed = None  # the text with its sender's name, which a receiving task gets instead of the bare text
        if self.member and isinstance(text, str):
            signed = read_notice({"kind": "message", "member": self.member, "message": text})["text"]
        reply = await self._call("team_send", member=member, text=text, signed=signed, id=message_id or new_id())
        return decode.task(reply) if reply else None

    async def status(self, *, tasks: bool = True) -> TeamStatus:
        return decode.team_status(await self._call("team_status", tasks=tasks))

    async def wait(self, timeout: float | None = None) -> TeamStatus:
        """Returns the status once nobody has had work for `idleDebounceMs`. Raises TimeoutError after `timeout` s."""
        if self.member:
            raise InvalidInputError(f"member {self.member!r} cannot wait for its own team, which would wait for it")
        async with deadline_in(timeout) as deadline:
            with self._client._store.signals.watch("team", self.name) as watch:
                # `settles_ms` is what is left of the debounce. It is absent while the team has work.
                while settles_ms := (await self._call("team_glance")).get("settles_ms", math.inf):
                    if (left := deadline - time.monotonic()) <= 0:
                        raise TimeoutError(f"team {self.name!r} still has work after {timeout} s")
                    seconds = min(left, settles_ms / 1000)
                    await watch.changed(None if seconds == math.inf else seconds)
        return await self.status()

    async def disband(self, *, call_id: str | None = None) -> None:
        """Cancels the team's tasks and frees its name. Results stay for as long as any other task's."""
        await self._call("team_disband", id=call_id or new_id())
        await self._client._store.run_deferred()

    async def _call(self, function: str, **fields: Any) -> Any:
        return await self._client._call_team(function, self.name, self.claim or self.request, **fields)


def _encode_roster(members: Roster) -> list[dict[str, str]]:
    roster = []
    for entry in members.items() if isinstance(members, Mapping) else members:
        match entry:
            case (str(name), str(subagent)):
                roster.append({"name": name, "subagent": subagent_id(subagent)})
            case _:
                raise InvalidInputError('members must give each name its subagent, as in {"ada": "reviewer"}')
    return roster
