"""Lists the dispatch tools, and decides from the settings which tools the planner gets."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dispatcher.config import FleetConfig, SettingError, Settings
from dispatcher.config.role import matching_rule
from dispatcher.tools.tasks import (
    delegate,
    dispatch,
    dispatch_cancel,
    dispatch_metrics,
    dispatch_output,
    dispatch_wait,
    interrupt_agent,
    orchestrate,
    send_message,
    stage_inputs,
)
from dispatcher.tools.team import CAPTAIN_TOOLS
from dispatcher.tools.tool import Tool, ToolCaller
from dispatcher.types import Status

BASIC_TOOLS: list[Tool[ToolCaller]] = [dispatch, dispatch_output, dispatch_wait, dispatch_cancel]
DISPATCH_TOOLS: list[Tool[ToolCaller]] = [
    *BASIC_TOOLS,
    *(delegate, orchestrate, stage_inputs, send_message, interrupt_agent, dispatch_metrics),
    *CAPTAIN_TOOLS,
]

_DESCRIPTION_CHARS = 200


def described(tool: Tool[ToolCaller], config: FleetConfig, caller: ToolCaller) -> Tool[ToolCaller]:
    """Returns the tool as a model is offered it. The description of `dispatch` gains the caller's subagents."""
    if tool.name != dispatch.name:
        return tool
    lines = [
        f"- {each.id}: {' '.join(each.description.split())[:_DESCRIPTION_CHARS]}".removesuffix(": ")
        for each in (config.published.subagents if caller.startable is None else caller.startable)
    ]
    return replace(tool, description="\n".join([f"{tool.description} Subagents:", *(lines or ["none"])]))


# The tools that the planner keeps under `plannerOnly`. Every other tool is a working tool.
COORDINATING = {*(tool.name for tool in DISPATCH_TOOLS), "todo_write", "ask_user_question", "compress", "session_read"}


@dataclass(frozen=True)
class PlannerTool:
    name: str
    denied: bool
    why: str
    fixed: bool = False  # `with_tool` cannot change it


def denied_to_planner(name: str, settings: Settings) -> bool:
    """Applies `plannerOnly`, which denies every working tool, plus `deniedTools`, minus `allowedTools`."""
    listed = name not in COORDINATING or matching_rule(name, settings.denied_tools)
    return settings.planner_only and bool(listed) and not matching_rule(name, settings.allowed_tools)


def planner_tool(name: str, settings: Settings, status: Status) -> PlannerTool:
    """Says whether the planner is denied a tool and why, for the settings page."""
    if any(name in worker.barred_tools for worker in status.workers):
        return PlannerTool(name, True, "the role file does not allow it", fixed=True)
    if not settings.planner_only:
        return PlannerTool(name, False, "plannerOnly is off", fixed=True)
    if pattern := matching_rule(name, [rule for rule in settings.allowed_tools if "*" in rule]):
        return PlannerTool(name, False, f"allowedTools has {pattern}", fixed=True)
    if matching_rule(name, settings.allowed_tools):
        return PlannerTool(name, False, "allowedTools names it")
    if rule := matching_rule(name, settings.denied_tools):
        return PlannerTool(name, True, f"deniedTools has {rule}")
    denied = denied_to_planner(name, settings)
    return PlannerTool(name, denied, "a working tool" if denied else "a coordinating tool")


def with_tool(config: FleetConfig, status: Status, name: str, *, deny: bool) -> FleetConfig:
    """Denies or allows one tool: takes it off the opposite list, and adds it to the other if that is not enough."""
    lists = {"deniedTools": config.settings.denied_tools, "allowedTools": config.settings.allowed_tools}
    into, out_of = ("deniedTools", "allowedTools") if deny else ("allowedTools", "deniedTools")
    others = [rule for rule in lists[out_of] if rule.lower() != name.lower()]
    if len(others) < len(lists[out_of]):
        config = config.with_live({out_of: others})
    if denied_to_planner(name, config.settings) != deny:
        config = config.with_live({into: [*lists[into], name]})
    if (tool := planner_tool(name, config.settings, status)).denied != deny:
        raise SettingError(f"{name} cannot be {'denied to' if deny else 'given to'} the planner: {tool.why}")
    return config
