"""Asks the person at the terminal for approvals and answers, while a command waits for its tasks."""

from __future__ import annotations

import asyncio
import os
import shlex
import sys
import termios
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from dispatcher import Dispatcher
from dispatcher.cli.printing import approval_text, note
from dispatcher.errors import ConflictError, UnavailableError
from dispatcher.limits import MAX_MESSAGE_BYTES
from dispatcher.names import PLANNER
from dispatcher.support.text import one_line, printable
from dispatcher.types import Approval, Task

_POLL_SECONDS = 0.5  # how often a prompt checks that the task still waits for its answer
_NOBODY_THERE = "Nobody is here to answer."


def has_terminal() -> bool:
    """Returns whether a person can type an answer."""
    return bool(sys.stdin and sys.stdin.isatty())


def how_to_answer(waiting: Approval) -> str:
    task_id = shlex.quote(waiting.task_id)
    verb = f"approve {task_id}" if waiting.tool else f"answer {task_id} TEXT"
    command = f"dispatcher {verb} --number {waiting.number}"
    return f"Task {waiting.task_id} asks: {approval_text(waiting)}. Answer with `{command}`"


async def attend(
    client: Dispatcher, top: Task, paused: Callable[[], AbstractContextManager[None]], *, reachable: bool = True
) -> None:
    """Puts each approval and question of `top`'s tree to the person, until cancelled. `paused` clears the screen.

    With no terminal, it prints the command that gives the answer. It declines instead if no other command can reach
    the fleet, or if the question is the planner's, which can go on without an answer.
    """
    async for notice in client.notifications(top.request):
        if (waiting := notice.approval) and await _is_open(client, waiting) and await _is_below(client, waiting, top):
            with paused(), suppress(ConflictError):  # somebody else answered first
                if has_terminal():
                    await _prompt(client, waiting)
                elif reachable and (waiting.tool or waiting.subagent != PLANNER):
                    note(how_to_answer(waiting))
                else:
                    _show(waiting)
                    note(f"({_NOBODY_THERE})")
                    await client.deny(waiting, _NOBODY_THERE)
            await notice.ack()


async def _prompt(client: Dispatcher, waiting: Approval) -> None:
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # drop a late answer to the previous prompt
    _show(waiting)
    if waiting.tool:
        print("Type y to approve, or why not.", file=sys.stderr)
    typed = await _read_while_open(client, waiting)
    if typed is None or not await _is_open(client, waiting):
        note("(It no longer waits for this answer.)")
    elif waiting.tool and typed.lower() in ("y", "yes"):
        await client.approve(waiting)
    elif waiting.tool or not typed:
        await client.deny(waiting, "" if typed.lower() in ("n", "no") else typed)
    else:
        await client.answer(waiting, typed)


def _show(waiting: Approval) -> None:
    text = f"wants to call {one_line(approval_text(waiting))}" if waiting.tool else f"asks: {waiting.question}"
    print(printable(f"\n{waiting.subagent} {text}"), file=sys.stderr)


async def _read_while_open(client: Dispatcher, waiting: Approval) -> str | None:
    """Returns the line that the person types, or None if the task stops waiting first."""
    typing = asyncio.create_task(_read_line())
    try:
        while not (await asyncio.wait([typing], timeout=_POLL_SECONDS))[0]:
            with suppress(UnavailableError):
                if not await _is_open(client, waiting) and not typing.done():
                    return None
    finally:
        typing.cancel()
        await asyncio.wait([typing])
    return typing.result()


async def _read_line() -> str:
    """Reads a line from the terminal. Unlike `input`, it can be cancelled."""
    loop, typed, terminal = asyncio.get_running_loop(), asyncio.Event(), sys.stdin.fileno()
    print("> ", end="", file=sys.stderr, flush=True)
    loop.add_reader(terminal, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(terminal)
        os.set_blocking(terminal, True)  # the loop made the terminal non-blocking, also for stdout and the user's shell
    return os.read(terminal, MAX_MESSAGE_BYTES // 4).decode(errors="replace").strip()


async def _is_open(client: Dispatcher, waiting: Approval) -> bool:
    with suppress(LookupError):  # a notice can outlive its task
        return (await client.get(waiting.task_id)).approval == waiting
    return False


async def _is_below(client: Dispatcher, waiting: Approval, top: Task) -> bool:
    task = await client.get(waiting.task_id)
    while task.nested and task.id != top.id:
        task = await client.get(task.parent)
    return task.id == top.id
