"""Teams. Whoever asks gives its `parent`, and reaches only the teams of that request; with None, any team."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dispatcher.store import decode
from dispatcher.store.functions import Part, as_parent
from dispatcher.store.tasks import Submission
from dispatcher.types import Member, Parent, Task, TeamStatus


@dataclass(frozen=True, slots=True)
class TeamGlance:
    request: str
    member: str | None = None  # for whom the asking task speaks
    settles_ms: int | None = None  # what is left of the idle debounce; None while there is work


class Teams(Part):
    async def create(self, team: str, parent: Parent, members: Iterable[tuple[str, str]], tenant: str | None) -> str:
        """`members` are pairs of name and subagent. Returns the team's request."""
        return str(await self._call_team("create", team, parent, members=_roster(members), tenant=tenant))

    async def add_members(self, team: str, parent: Parent, members: Iterable[tuple[str, str]]) -> None:
        await self._call_team("add", team, parent, members=_roster(members))

    async def remove_member(self, team: str, parent: Parent, member: str, call_id: str) -> None:
        await self._call_team("remove", team, parent, member=member, id=call_id)

    async def disband(self, team: str, parent: Parent, call_id: str) -> None:
        await self._call_team("disband", team, parent, id=call_id)

    async def assign(self, team: str, parent: Parent, member: str | None, fields: Submission) -> Task:
        task = {name: value for name, value in fields.items() if value is not None}
        prompt = task.pop("prompt", None)
        return decode.task(await self._call_team("assign", team, parent, member=member, task=task, prompt=prompt))

    async def send(
        self, team: str, parent: Parent, member: str, text: str, signed: str | None, message_id: str
    ) -> Task | None:
        """A task is given `signed`, if there is one, in place of `text`."""
        reply = await self._call_team("send", team, parent, member=member, text=text, signed=signed, id=message_id)
        return decode.task(reply) if reply else None

    async def glance(self, team: str, parent: Parent | None) -> TeamGlance:
        return TeamGlance(**await self._call_team("glance", team, parent))

    async def status(self, team: str, parent: Parent | None, *, tasks: bool) -> TeamStatus:
        reply = await self._call_team("status", team, parent, tasks=tasks)
        members = sorted(reply["members"], key=lambda member: member["joined"])
        return TeamStatus(
            name=reply["name"],
            request=reply["request"],
            captain=reply["captain"],
            members=[*map(_member, members)],
            working=reply["working"],
            live_tasks=reply["live"],
            max_members=int(reply["max_members"]),
            max_concurrent_members=int(reply["max_working"]) or None,
            tasks=[*map(decode.task, reply["tasks"])],
        )

    async def names(self, request: str | None) -> list[str]:
        return list(await self._redis.call("teams", *([] if request is None else [request])))

    async def _call_team(self, verb: str, team: str, parent: Parent | None, **fields: Any) -> Any:
        return await self._redis.call_with(f"team_{verb}", {"team": team, **as_parent(parent), **fields})


def _roster(members: Iterable[tuple[str, str]]) -> list[dict[str, str]]:
    return [{"name": name, "subagent": subagent} for name, subagent in members]


def _member(fields: decode.Reply) -> Member:
    task = decode.task(fields["task"]) if fields.get("task") else None
    return Member(fields["name"], fields["subagent"], fields["session"], fields["state"], task, fields["unread"])
