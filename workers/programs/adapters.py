"""Describes each coding agent that `program:` can name: how to start it, read its events, and find its conversation.

Each gets only the tools that read, edit and run. Its own subagents are off, since a crash would lose all their calls,
and so are its tools for the web. environment.py has the variables that keep it to the gateway.
"""

from __future__ import annotations

import json
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

Event = dict[str, Any]
Invocation = tuple[list[str], dict[str, str]]  # the arguments, and variables to add

INSTRUCTIONS = ".codex/AGENTS.md"  # the subagent's `prompt`. Codex looks for it here, and the others are told where


@dataclass(frozen=True)
class Launch:
    """The settings for one run of a program. The paths are as the program sees them."""

    model: str  # the model key
    effort: str | None
    gateway_url: str
    gateway_key: str
    home: str  # the task's own folder for the program's settings and conversation
    folder: str  # where it works
    inputs: str | None
    tools: list[str]  # as `Subagent.program_tools` names them
    args: tuple[str, ...]
    conversation_id: str | None  # of the conversation to go on with

    @property
    def model_name(self) -> str:
        return self.model.partition("/")[2] or self.model


@dataclass
class Report:
    """What a program's events have said so far."""

    conversation_id: str | None = None
    answer: str | None = None  # its final message
    error: str | None = None


class Adapter(NamedTuple):
    executable: str
    package: str  # on npm
    invoke: Callable[[Launch], Invocation]  # the program reads its prompt on stdin
    read: Callable[[Event, Report], None]  # takes each line of its stdout
    files: tuple[str, ...]  # globs in its home, for the files that have the conversation
    # A pattern that the files match once they have the result of the tool call with the id %b. None for a program that
    # always writes them before it calls the model.
    result_pattern: bytes | None
    # Moves the conversation in a home to a new working folder. Some programs would otherwise go on in the old one.
    move: Callable[[Path, str], None] | None = None

    def why_missing(self) -> str | None:
        """Says how to install the program, if this machine lacks it."""
        if shutil.which(self.executable):
            return None
        return f"`{self.executable}` is not on the PATH: run `npm install -g {self.package}`"


# === Claude Code ===


def _invoke_claude(launch: Launch) -> Invocation:
    tools = ",".join(launch.tools)
    args = ["--print", "--output-format=stream-json", "--verbose", f"--model={launch.model_name}", f"--tools={tools}"]
    # Without permission, Claude Code changes nothing and still exits with 0. `acceptEdits` lets it edit its own folder.
    args += ["--permission-mode=acceptEdits"]
    args += [f"--allowedTools={tools}"] if "Bash" in launch.tools else ["--restricted", "--strict-mcp-config"]
    args += ["--exclude-dynamic-system-prompt-sections", f"--append-system-prompt-file={launch.home}/{INSTRUCTIONS}"]
    if launch.inputs:
        args.append(f"--add-dir={launch.inputs}")
    if launch.effort:
        args.append(f"--effort={'low' if launch.effort in ('off', 'minimal') else launch.effort}")
    if launch.conversation_id:
        args.append(f"--resume={launch.conversation_id}")
    return [*args, *launch.args], {
        "CLAUDE_CONFIG_DIR": f"{launch.home}/.claude",
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # a line before the system prompt, which differs with the task's prompt
        "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
        "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


def _read_claude(event: Event, report: Report) -> None:
    report.conversation_id = event.get("session_id", report.conversation_id)
    if event["type"] == "result" and event["is_error"]:
        report.error = str(event.get("result") or event.get("errors") or event["subtype"])
    elif event["type"] == "result":
        report.answer = str(event["result"])


# === Codex ===


def _invoke_codex(launch: Launch) -> Invocation:
    settings = {
        "model_provider": '"gateway"',
        "model_providers.gateway": (
            f'{{name="gateway",base_url="{launch.gateway_url}/v1",env_key="DISPATCH_GATEWAY_KEY"}}'
        ),
        "approval_policy": '"never"',
        "web_search": '"disabled"',
        "analytics.enabled": "false",
        **{f"features.{name}": "false" for name in ("multi_agent", "goals", "plugins", "apps")},
    }
    if launch.effort:
        settings["model_reasoning_effort"] = json.dumps({"off": "none"}.get(launch.effort, launch.effort))
    # Codex's own sandbox is bubblewrap too. That starts neither inside ours, nor on a machine where ours cannot.
    args = ["exec", "--json", "--skip-git-repo-check", f"--model={launch.model_name}", "--sandbox=danger-full-access"]
    args.append(f"--cd={launch.folder}")  # or a resumed conversation goes on in its old folder
    args += [*(f"--config={name}={value}" for name, value in settings.items()), *launch.args]
    args += ["resume", launch.conversation_id] if launch.conversation_id else []
    return [*args, "-"], {"CODEX_HOME": f"{launch.home}/.codex"}


def _read_codex(event: Event, report: Report) -> None:
    match event:
        case {"type": "thread.started"}:
            report.conversation_id = event["thread_id"]
        case {"type": "item.completed", "item": {"type": "agent_message", "text": str(text)}}:
            report.answer = text
        case {"type": "turn.completed"}:
            report.answer = report.answer or ""
        case {"type": "turn.failed"}:
            report.error = str(event["error"]["message"])


# === opencode ===


def _invoke_opencode(launch: Launch) -> Invocation:
    provider: dict[str, object] = {
        "options": {"baseURL": f"{launch.gateway_url}/v1", "apiKey": launch.gateway_key},
        "models": {launch.model_name: {}},
    }
    if (vendor := launch.model.partition("/")[0]) not in ("anthropic", "openai"):
        vendor, provider["npm"] = "gateway", "@ai-sdk/openai-compatible"
    denied = {tool.lower() for tool in ("Read", "Glob", "Grep", "Edit", "Bash") if tool not in launch.tools}
    denied |= {"task", "webfetch", "websearch"} | (set() if "Write" in launch.tools else {"edit"})  # `edit` is both
    permission: dict[str, object] = dict.fromkeys(sorted(denied), "deny")
    config = {
        "enabled_providers": [vendor],
        "provider": {vendor: provider},
        "permission": permission,
        "instructions": [f"{launch.home}/{INSTRUCTIONS}"],
        "snapshot": False,
        "share": "disabled",
    }
    env = dict.fromkeys((f"OPENCODE_DISABLE_{each}" for each in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD")), "1")
    if "Bash" not in launch.tools:  # a folder's settings, formatters and language servers all name commands
        readable = {f"{launch.inputs}/*": "allow"} if launch.inputs else {}
        permission["external_directory"] = {"*": "deny", **readable}
        instructions = [f"{launch.home}/{INSTRUCTIONS}", f"{launch.folder}/AGENTS.md"]
        config |= {"formatter": False, "lsp": False, "instructions": instructions}
        env["OPENCODE_DISABLE_PROJECT_CONFIG"] = "1"
    # Without a title, opencode would pay a second model to write one.
    args = ["run", "--format=json", "--pure", "--auto", "--title=task", f"--model={vendor}/{launch.model_name}"]
    if launch.effort:
        args.append(f"--variant={'none' if launch.effort == 'off' else launch.effort}")
    if launch.conversation_id:
        args.append(f"--session={launch.conversation_id}")
    env |= {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "OPENCODE_DB": f"{launch.home}/opencode.db"}
    return [*args, *launch.args], env


def _read_opencode(event: Event, report: Report) -> None:
    report.conversation_id = event.get("sessionID", report.conversation_id)
    match event:
        case {"type": "step_start"}:
            report.answer, report.error = "", None  # it goes on after some errors, such as a full context window
        case {"type": "text"}:
            report.answer = (report.answer or "") + event["part"]["text"]
        case {"type": "step_finish", "part": {"reason": "length" | "content-filter" as reason}}:
            report.error = f"the model's answer ended early: {reason}"
        case {"type": "error", "error": error}:
            report.error = str(error.get("data", {}).get("message") or error["name"])


def _move_opencode(home: Path, folder: str) -> None:
    with closing(sqlite3.connect(home / "opencode.db")) as database, database:
        database.execute("update session set directory = ?", [folder])


ADAPTERS = {
    "claude-code": Adapter(
        "claude",
        "@anthropic-ai/claude-code",
        _invoke_claude,
        _read_claude,
        files=(".claude/projects/*/*.jsonl",),
        result_pattern=rb'"tool_use_id":"%b"',
    ),
    "codex": Adapter(
        "codex",
        "@openai/codex",
        _invoke_codex,
        _read_codex,
        files=(".codex/sessions/*/*/*/*.jsonl",),
        result_pattern=rb'_call_output",[^\n]*?"call_id":"%b"',
    ),
    "opencode": Adapter(
        "opencode",
        "opencode-ai",
        _invoke_opencode,
        _read_opencode,
        files=("opencode.db", "opencode.db-wal"),
        result_pattern=None,
        move=_move_opencode,
    ),
}
