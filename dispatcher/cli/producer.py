"""The commands that start, follow and steer tasks."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from dispatcher import Dispatcher
from dispatcher.cli.approvals import attend, has_terminal, how_to_answer
from dispatcher.cli.connect import check_model, client_command, connect, find_url
from dispatcher.cli.options import (
    BackgroundFlags,
    Id,
    Ids,
    Message,
    OfRequest,
    Options,
    Parent,
    Prompt,
    Session,
    Subagent,
    TaskFlags,
    Tenant,
    Timeout,
    command,
    read_argument,
)
from dispatcher.cli.printing import (
    approval_text,
    changed_files,
    duration,
    note,
    outcome,
    print_answer,
    print_json,
    print_list,
    print_outcome,
    print_result,
    print_task,
    warn_if_stranded,
)
from dispatcher.client.specs import TaskSpec
from dispatcher.errors import ConflictError, InvalidInputError, LimitError, StillRunningError, TaskFailedError
from dispatcher.limits import MAX_ID_CHARS, MAX_MESSAGE_BYTES, MAX_OUTPUT_BYTES, MAX_PROMPT_BYTES
from dispatcher.support.text import new_id
from dispatcher.support.waits import first_of
from dispatcher.types import Changes, Task

Number = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Its NUMBER in `dispatcher approvals`. Default: 1.")
]


@command
async def run(
    options: Options,
    subagent: Subagent,
    prompt: Prompt,
    flags: TaskFlags,
    parent: Parent = None,
    tenant: Tenant = None,
    session: Session = None,
) -> None:
    """Run one task and print its result."""
    prompt, task_id = read_argument("the prompt", prompt, MAX_PROMPT_BYTES), new_id()
    given = flags.read() | {"task_id": task_id, "tenant": tenant, "session": session, "attended": has_terminal()}
    async with connect(options, start=True, needs=[subagent]) as client:
        spec = await TaskSpec.of(subagent, prompt, given)
        watch = partial(_watch, client, live=sys.stdout.isatty() and not options.json)
        task = await client._run_to_end(spec, f"run-{task_id}" if parent is None else parent, watch)
        if task.changes:
            await _say_what_changed(options, client, task, task.changes)
        await print_outcome(options, client, task)


async def _say_what_changed(options: Options, client: Dispatcher, task: Task, changes: Changes) -> None:
    """Says where the task's patch is. A stack of its own ends with the command, so its patch goes in a file."""
    from dispatcher.batches.patches import write_patch

    where = f"; `dispatcher patch {task.id}` prints its patch" if changes.files else ""
    if changes.files and not find_url(options):
        try:
            where = f"; its patch is {write_patch(options.folder, task.id, await client.patch(task))}"
        except LimitError:  # the task's error says so
            return
    note(f"it changed {changed_files(changes)}{where}")


async def _watch(client: Dispatcher, task: Task, *, live: bool) -> None:
    """Until the task ends, shows its text if `live`, and asks the person at the terminal for its approvals."""
    waits: list[Awaitable[object]] = []
    paused: Callable[[], AbstractContextManager[None]] = nullcontext
    if live:
        from dispatcher.cli.live import Screen, show_text  # rich is slow to import

        screen = Screen()
        waits, paused = [show_text(client, task, screen)], screen.paused
    if has_terminal():
        waits.append(attend(client, task, paused))
    if waits:
        await first_of(client.wait(task), *waits, seconds=None)


@client_command
async def submit(
    options: Options,
    subagent: Subagent,
    prompt: Prompt,
    flags: BackgroundFlags,
    parent: Parent = None,
    tenant: Tenant = None,
    session: Session = None,
    waiter_ttl_ms: Annotated[
        int | None, typer.Option(min=1, metavar="MS", help="How long it may wait to start.")
    ] = None,
    wait_for_room: Annotated[bool, typer.Option(help="With a full queue, wait or fail at once.")] = True,
) -> None:
    """Queue a background task and print its id."""
    prompt = read_argument("the prompt", prompt, MAX_PROMPT_BYTES)
    task_id = new_id() if flags.task_id is None else flags.task_id
    given = flags.read() | {"task_id": task_id, "tenant": tenant, "session": session, "waiter_ttl_ms": waiter_ttl_ms}
    # The default parent is named after the task, so that repeating the command repeats the same submission.
    parent = f"submit-{task_id}"[:MAX_ID_CHARS] if parent is None else parent
    async with connect(options) as client:
        await check_model(client, options, [subagent] if options.model else [])
        task = await client.dispatch(subagent, prompt, parent=parent, wait_for_room=wait_for_room, **given)
        print_task(options, task, task.id)
        await warn_if_stranded(client, task)


@client_command
async def wait(
    options: Options,
    client: Dispatcher,
    task_ids: Annotated[list[str], typer.Argument(metavar="ID...", help="The tasks' ids.")],
    timeout: Timeout = None,
) -> None:
    """Wait for tasks to end, and print the state that each ended in."""
    clock, completed = asyncio.get_running_loop().time, True
    tasks = [await client.get(task_id) for task_id in task_ids]  # a mistyped id fails before any wait
    await warn_if_stranded(client, *tasks)
    started = clock()
    for task_id in task_ids:
        try:
            task = await client.wait(task_id, None if timeout is None else max(0, started + timeout - clock()))
        except TimeoutError:
            task = await client.get(task_id)
        print_task(options, task)
        completed &= task.state == "completed"
    if not completed:
        raise typer.Exit(1)


@client_command
async def output(
    options: Options,
    client: Dispatcher,
    task_id: Id,
    offset: Annotated[int, typer.Option(min=0, metavar="N", help="Skip this many characters.")] = 0,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Print at most this many.")] = None,
    tail: Annotated[int | None, typer.Option(min=1, metavar="N", help="Print the last N characters.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="The whole output, not only its result fence.")] = False,
) -> None:
    """Print an ended task's result."""
    try:
        page = await client.output(task_id, offset=offset, limit=limit or MAX_OUTPUT_BYTES, tail=tail or False, raw=raw)
    except StillRunningError as error:
        raise StillRunningError(f"{error}; `dispatcher wait` waits for its end") from None
    task = await client.get(task_id)
    if options.json:
        print_json(page)
    elif page.text:
        # Add no line break between pages in a pipe, so that they join exactly.
        print_result(page.text, end="" if page.next_offset and not sys.stdout.isatty() else "\n")
    if task.error:
        raise TaskFailedError(f"task {task.id} ended as {outcome(task)}")


@client_command
async def patch(options: Options, client: Dispatcher, task_id: Id) -> None:
    """Print what an ended task changed in its checkout, for `git apply`."""
    diff, task = await client.patch(task_id), await client.get(task_id)
    if options.json:
        print_json({"changes": task.changes and asdict(task.changes), "patch": diff.decode(errors="replace")})
    elif not diff:
        note(f"task {task.id} changed nothing")
    elif sys.stdout.isatty():
        print_result(diff.decode(errors="replace"), end="")
    else:
        sys.stdout.buffer.write(diff)
        sys.stdout.buffer.flush()
    if task.error:
        raise TaskFailedError(f"task {task.id} ended as {outcome(task)}")


@client_command
async def cancel(
    options: Options,
    task_ids: Ids = None,
    parent: Annotated[str | None, typer.Option(metavar="ID", help="Cancel this whole request instead.")] = None,
) -> None:
    """Stop tasks and all their descendants."""
    if bool(task_ids) == (parent is not None):
        raise InvalidInputError("give either task ids or --parent")
    async with connect(options) as client:
        for task_id in task_ids or ():
            print_task(options, await client.cancel(task_id))
        if parent is not None:
            count = await client.cancel_request(parent)
            print_answer(options, {"cancelled": count}, f"cancelled {count}")


@client_command
async def interrupt(options: Options, client: Dispatcher, task_id: Id) -> None:
    """Stop a task's turn and keep its conversation, which `send` wakes."""
    print_task(options, await client.interrupt(task_id))


@client_command
async def send(options: Options, task_id: Id, message: Message) -> None:
    """Give a message to a task, or wake an ended one; print the id of the task that gets it."""
    message = read_argument("the message", message, MAX_MESSAGE_BYTES)
    async with connect(options) as client:
        task = await client.send(task_id, message)
    print_task(options, task, task.id)


@client_command
async def approvals(
    options: Options,
    client: Dispatcher,
    parent: OfRequest = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="At most this many, oldest first.")] = 100,
) -> None:
    """List the tool calls and questions that wait for a person."""
    waiting = await client.approvals(parent=parent, limit=limit)
    now = int(time.time() * 1000)
    rows = ((a.task_id, a.number, a.subagent, duration(now - a.asked_at), approval_text(a)) for a in waiting)
    print_list(options, waiting, ("ID", "NUMBER", "SUBAGENT", "WAITED", "ASKS"), rows, "Nothing waits for a person.")


@client_command
async def approve(options: Options, client: Dispatcher, task_id: Id, number: Number = None) -> None:
    """Let a task make the tool call that it waits for. Give --number unless that is 1."""
    await _decide(options, client, task_id, "approved", client.approve(task_id, number=number))


@client_command
async def answer(
    options: Options,
    task_id: Id,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The answer; - reads it from stdin.")],
    number: Number = None,
) -> None:
    """Answer the question that a task waits for. Give --number unless that is 1."""
    text = read_argument("the answer", text, MAX_MESSAGE_BYTES)
    async with connect(options) as client:
        await _decide(options, client, task_id, "answered", client.answer(task_id, text, number=number))


@client_command
async def deny(
    options: Options,
    client: Dispatcher,
    task_id: Id,
    reason: Annotated[str, typer.Argument(metavar="REASON", help="What the model is told.")] = "",
    number: Number = None,
) -> None:
    """Refuse the tool call or the question that a task waits for. Give --number unless that is 1."""
    await _decide(options, client, task_id, "denied", client.deny(task_id, reason, number=number))


async def _decide(options: Options, client: Dispatcher, task_id: str, done: str, decision: Awaitable[Task]) -> None:
    """Makes a decision and prints it. If the task waits for a different decision, the error shows which."""
    try:
        task = await decision
    except ConflictError:
        if not (waiting := (await client.get(task_id)).approval):
            raise
        raise ConflictError(f"nothing was {done}. {how_to_answer(waiting)}") from None
    print_task(options, task, f"{task.id} {done}")
