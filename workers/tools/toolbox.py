"""One run's tools, as the agent runner sees them: what is offered at this step, a call by name, and the news."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import structlog

from dispatcher.config import PLANNER, FleetConfig
from dispatcher.errors import ClaimLostError, TaskFailedError
from dispatcher.tools import reports
from dispatcher.tools.listing import BASIC_TOOLS, described
from dispatcher.tools.planner_access import denied_to_planner
from dispatcher.tools.team import MEMBER_TOOLS
from dispatcher.tools.tool import MAX_REPLY_CHARS, Reply, Tool
from workers.attempt.attempt import Attempt
from workers.programs import environment
from workers.tools import asking
from workers.tools.caller import TaskCaller
from workers.tools.catalogue import CHANGING_TOOLS, COORDINATING_TOOLS, READING_TOOLS
from workers.tools.instructions import instructions
from workers.tools.workspace import ToolWorkspace

log = structlog.get_logger()

MAX_WORKING_CALLS = 8  # of one task at once: each can be a process


@asynccontextmanager
async def open_toolbox(attempt: Attempt, python_tools: list[Tool[TaskCaller]]) -> AsyncIterator[Toolbox]:
    host, task = attempt.host, attempt.task
    tool_workspace = ToolWorkspace(
        attempt.cwd,
        attempt.inputs_folder,
        env=environment.for_bash(host.role) if attempt.subagent.allows("Bash", default=False) else {},
        idle_seconds=host.live.settings.idle_debounce_ms / 1000,
        progress=attempt.progress.note,
    )
    caller = TaskCaller(
        client=host.client,
        parent=attempt.claim,
        request=task.request,
        tenant=task.tenant,
        workspace=host.workspace,
        cwd=attempt.cwd,
        task=task,
        origin=attempt.origin[0],
        heard=attempt.mailbox.heard,
        attempt=attempt,
        tool_workspace=tool_workspace,
    )
    try:
        toolbox = Toolbox(caller, await _served_tools(attempt), python_tools)
        toolbox.instructions = await instructions(caller, {tool.name for tool in await toolbox.offered()})
        yield toolbox
    finally:
        tool_workspace.close()


class Toolbox:
    def __init__(self, caller: TaskCaller, served: list[Tool[object]], python_tools: list[Tool[TaskCaller]]) -> None:
        self.instructions = ""  # to follow the role's prompt
        self._caller = caller
        self._attempt = caller.attempt
        self._working = asyncio.Semaphore(MAX_WORKING_CALLS)
        own: list[Tool[Any]] = [*READING_TOOLS, *CHANGING_TOOLS, *COORDINATING_TOOLS, *python_tools]
        self._python_tools = python_tools
        self._served = [tool for tool in served if all(tool.name != each.name for each in own)]
        self._tools = {tool.name: tool for tool in own + self._served}
        added = [tool.name for tool in python_tools] + [tool.name for tool in self._served]
        asking.refuse_slips(self._attempt.host.role, self._attempt.subagent, self._tools, added)

    async def offered(self) -> list[Tool[Any]]:
        config = await self._config()
        return [described(tool, config) for tool in self._permitted(config)]

    async def call(self, name: str, arguments: str, call_id: str) -> Reply:
        """Runs a tool if the agent may use it now. `call_id` is unique in the task, and the same in a replay."""
        tools = self._permitted(await self._config())
        tool = next((tool for tool in tools if tool.name == name), None)
        tool = tool or next((tool for tool in tools if tool.name.lower() == name.lower()), None)
        if tool is None:
            instead = "Hand that work to a subagent." if self._is_planner else "Use the tools that you were offered."
            return Reply(f"The tool {name[:80]!r} is not available to you, and did not run. {instead}", is_error=True)
        if self._attempt.subagent.asks(tool.name) and (
            denial := await asking.denial(self._attempt.person, tool.name, arguments, call_id)
        ):
            return denial
        try:
            if tool in COORDINATING_TOOLS or tool in self._python_tools:  # one may wait for a child, and for long
                reply = await tool.call(replace(self._caller, call_id=call_id), arguments)
            else:
                place = self._caller.workspace_for(tool.name) if tool in READING_TOOLS else self._caller.tool_workspace
                async with self._working:
                    reply = await tool.call(place, arguments)
        except ClaimLostError:
            raise
        except Exception as error:  # one tool's fault need not lose all that the task has paid for
            log.warning("tool raised an exception", tool=tool.name, exc_info=error)
            reply = Reply(f"{tool.name} failed: {type(error).__name__}: {error}", is_error=True)
        if len(reply.text) > MAX_REPLY_CHARS and self._tools["Read"] in tools:
            file = await asyncio.to_thread(self._caller.tool_workspace.keep, reply.text)
            return reply.capped(f"Read or Grep {file} for the rest.")
        return reply.capped()

    async def notices(self) -> list[str]:
        """What the model has not heard of its children. They count as read with the run's next save."""
        caller, notices = self._caller, await self._attempt.mailbox.take_notices()
        texts = [await reports.notice_text(caller, notice) for notice in notices if reports.is_news(caller, notice)]
        caller.heard -= {notice.task_id for notice in notices if notice.kind == "ended"}  # it is in every save
        return texts

    async def wait_for_children(self) -> bool:
        """After a final answer: parks while children run. True if there is news, so that the turn is not the last."""
        return self._caller.has_news(await self._attempt.mailbox.until(self._caller.settles))

    @property
    def _is_planner(self) -> bool:
        return self._attempt.task.subagent == PLANNER

    async def _config(self) -> FleetConfig:
        """The gate must not lag behind a change. Other agents save the round trip."""
        live = self._attempt.host.live
        return await live.refresh() if self._is_planner else live.config

    def _permitted(self, config: FleetConfig) -> list[Tool[Any]]:
        attempt, settings = self._attempt, config.settings
        unasked: list[Tool[Any]] = [*READING_TOOLS, *self._served, *self._python_tools]
        if self._is_planner:
            unasked += COORDINATING_TOOLS
        elif attempt.task.depth < settings.max_depth and attempt.host.role.subagents.keys() - {attempt.subagent.id}:
            unasked += BASIC_TOOLS  # every schema is paid for in every call, so only the few that it is likely to use
        if attempt.task.member is not None:
            unasked += MEMBER_TOOLS
        defaults = {tool.name for tool in unasked}
        return [
            tool
            for name, tool in self._tools.items()
            if attempt.subagent.allows(name, default=name in defaults)
            and not (self._is_planner and denied_to_planner(name, settings))
        ]


async def _served_tools(attempt: Attempt) -> list[Tool[object]]:
    """The tools of the role's MCP servers. One that does not start fails the tasks that could have used it."""
    tools: list[Tool[object]] = []
    for server in attempt.host.role.mcp:
        try:
            with attempt.progress.waiting():
                tools += await attempt.host.servers.tools(server)
        except TaskFailedError:
            named = any(rule.startswith(f"{server.lower()}_") for rule in attempt.subagent.allowed)
            if attempt.task.subagent != PLANNER and (named or attempt.subagent.allows(f"{server}_", default=True)):
                raise
    return tools
