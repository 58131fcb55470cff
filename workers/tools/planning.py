"""The planner's own tools: write a plan, ask the user, summarise the conversation, and look at a child's steps."""

from __future__ import annotations

import json
import time
from dataclasses import asdict
from typing import Any, Literal

from pydantic import Field

from dispatcher.support.text import one_line
from dispatcher.tools.tasks import TaskArguments
from dispatcher.tools.tool import Arguments, ToolReply, as_json, tool
from workers.tools.caller import TaskCaller

ANSWER_MS = 600_000
RECENT_LINES = 12
_LINE_CHARS = 300
NO_ANSWER = "Nobody answered. Go on with your best judgement, and say what you assumed."


class Todo(Arguments):
    content: str = Field(max_length=500)
    status: Literal["pending", "in_progress", "completed"] = "pending"


class TodoArguments(Arguments):
    todos: list[Todo] = Field(max_length=100)


class QuestionArguments(Arguments):
    question: str = Field(min_length=1, max_length=4000)
    options: list[str] = Field([], max_length=10)
    """Answers to choose from, if there are obvious ones."""


class CompressArguments(Arguments):
    summary: str = Field(min_length=1, max_length=50_000)


@tool("todo_write")
async def todo_write(caller: TaskCaller, args: TodoArguments) -> str:
    """Write down your plan, replacing the last one. The user sees which step you are at."""
    done = sum(todo.status == "completed" for todo in args.todos)
    current = [todo.content for status in ("in_progress", "pending") for todo in args.todos if todo.status == status]
    line = f"{done} of {len(args.todos)} done" + (f"; now: {current[0][:200]}" if current else "")
    caller.attempt.progress.note(line)
    return line


@tool("ask_user_question")
async def ask_user_question(caller: TaskCaller, args: QuestionArguments) -> str:
    """Ask the user one question and wait for the answer. Only for what you cannot find out or decide yourself."""
    text = "\n".join([args.question, *(f"{number}. {option}" for number, option in enumerate(args.options, 1))])
    answer = await caller.attempt.person.ask(caller.new_id(), text, timeout_ms=ANSWER_MS, unless_mail=True)
    if answer.state == "answered":
        return answer.text
    if answer.state == "has_mail":
        return "The user was not asked, as a message follows. If it does not answer the question, ask again."
    return f"{NO_ANSWER} The reason given: {answer.text}" if answer.text else NO_ANSWER


@tool("compress")
async def compress(caller: TaskCaller, args: CompressArguments) -> ToolReply:
    """Replace your conversation so far with a summary, when it has grown long. Only the first goal and the current
    one are kept besides, so include your plan, what you have learnt, and the ids and pointers that you still need."""
    return ToolReply("Your history is now the summary.", summary=args.summary)


@tool("session_read")
async def session_read(caller: TaskCaller, args: TaskArguments) -> str:
    """See what a task has been doing lately, without disturbing it. Do not poll with this."""
    task = await caller.reach(args.task_id)
    fields = {"task_id": task.id, "subagent": task.subagent, "state": task.state, "waiting_on": task.waiting_on}
    seen: dict[str, object] = {key: value for key, value in fields.items() if value}
    if task.started_at:
        seen["seconds"] = max(round((task.ended_at or time.time() * 1000) - task.started_at) // 1000, 0)
    for part in (task.activity, task.items, task.error):
        seen |= asdict(part) if part else {}
    published = caller.attempt.host.live.config.published.subagents
    is_program = any(each.id == task.subagent and each.kind == "program" for each in published)
    entries = [] if is_program else await caller.attempt.store.attempts.history(task.session)  # a program saves files
    return as_json(seen | {"recent": recent(entries, RECENT_LINES)})


def recent(entries: list[str], count: int) -> list[str]:
    """Returns a line for each of a conversation's last `count` messages, tool calls and tool results, oldest first.

    It reads the saved entries as plain JSON, so it needs no model library.
    """
    lines: list[str] = []
    for entry in reversed(entries):
        if len(lines) >= count:
            break
        (message,) = json.loads(entry)
        lines += filter(None, map(_line, reversed(message["parts"])))
    return lines[:count][::-1]


def _content(part: dict[str, Any]) -> str:
    items = part["content"] if isinstance(part["content"], list) else [part["content"]]
    return " ".join(item if isinstance(item, str) else f"[{item['media_type']}]" for item in items)


def _line(part: dict[str, Any]) -> str | None:
    match part["part_kind"]:
        case "user-prompt":
            text = f"was told: {_content(part)}"
        case "text":
            text = f"said: {part['content']}"
        case "tool-call":
            text = f"called {part['tool_name']}: {part['args']}"
        case "tool-return":
            text = f"{part['tool_name']} {'failed' if part['outcome'] == 'failed' else 'returned'}: {_content(part)}"
        case _:
            return None
    return one_line(text[:_LINE_CHARS]) + ("…" if len(text) > _LINE_CHARS else "")
