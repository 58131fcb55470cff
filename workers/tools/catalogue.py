"""Every tool that exists, and which of them one agent may use."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any

from dispatcher.config import Role
from dispatcher.tools.listing import DISPATCH_TOOLS
from dispatcher.tools.tool import Tool
from workers.mcp_servers.servers import Servers
from workers.tools.bash import bash
from workers.tools.caller import TaskCaller
from workers.tools.files import edit, read, write
from workers.tools.planning import ask_user_question, compress, session_read, todo_write
from workers.tools.search import glob, grep
from workers.tools.workspace import ToolWorkspace

READING_TOOLS: list[Tool[ToolWorkspace]] = [read, grep, glob]
CHANGING_TOOLS: list[Tool[ToolWorkspace]] = [write, edit, bash]
PLANNER_TOOLS: list[Tool[TaskCaller]] = [todo_write, ask_user_question, compress, session_read]
COORDINATING_TOOLS: list[Tool[Any]] = [*DISPATCH_TOOLS, *PLANNER_TOOLS]


async def catalogue(role: Role, servers: Servers) -> list[str]:
    """The names that a worker publishes. It starts the role's MCP servers, and leaves out one that fails."""
    served = await asyncio.gather(*map(servers.tools, role.mcp), return_exceptions=True)
    groups = [READING_TOOLS, CHANGING_TOOLS, *served, COORDINATING_TOOLS]
    return list(dict.fromkeys(tool.name for group in groups if isinstance(group, list) for tool in group))


def barred_by_role(role: Role, names: Iterable[str]) -> list[str]:
    """Those of `names` that the role's own permissions keep from its planner, whatever the settings say."""
    opt_in = {tool.name for tool in CHANGING_TOOLS}
    return [name for name in names if not role.planner.allows(name, default=name not in opt_in)]
