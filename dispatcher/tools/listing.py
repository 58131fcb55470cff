"""Which dispatch tools there are, and the subagents that they can name."""

from __future__ import annotations

from dataclasses import replace

from dispatcher.config import FleetConfig
from dispatcher.tools.caller import Caller
from dispatcher.tools.staging import stage_inputs
from dispatcher.tools.starting import delegate, dispatch, orchestrate
from dispatcher.tools.steering import (
    dispatch_cancel,
    dispatch_metrics,
    dispatch_output,
    dispatch_wait,
    interrupt_agent,
    send_message,
)
from dispatcher.tools.team import CAPTAIN_TOOLS
from dispatcher.tools.tool import Tool

BASIC_TOOLS: list[Tool[Caller]] = [dispatch, dispatch_output, dispatch_wait, dispatch_cancel]
DISPATCH_TOOLS: list[Tool[Caller]] = [
    *BASIC_TOOLS,
    *(delegate, orchestrate, stage_inputs, send_message, interrupt_agent, dispatch_metrics),
    *CAPTAIN_TOOLS,
]

_DESCRIPTION_CHARS = 200


def described(tool: Tool[Caller], config: FleetConfig) -> Tool[Caller]:
    """The tool as it is offered now: `dispatch` lists the subagents that are published."""
    if tool is not dispatch:
        return tool
    lines = [
        f"- {each.id}: {' '.join(each.description.split())[:_DESCRIPTION_CHARS]}".removesuffix(": ")
        for each in config.published.subagents
    ]
    return replace(tool, description="\n".join([f"{tool.description} Subagents:", *(lines or ["none"])]))
