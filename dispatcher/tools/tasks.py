"""Defines the tools with which a model starts, collects, corrects and stops tasks.

The docstrings of a tool and of its arguments are sent to the model.
"""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from html import escape
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import Field

from dispatcher.batches.batch import DEFAULT_CONCURRENCY, Batch, BatchOptions, BatchSpec
from dispatcher.batches.resume import CALL_CHARS
from dispatcher.batches.stages import Item
from dispatcher.client.specs import TaskOptions, TaskSpec
from dispatcher.config import metrics_enabled
from dispatcher.errors import InvalidInputError, NotFoundError, StillRunningError
from dispatcher.inputs import Source, find_sources
from dispatcher.limits import MAX_INPUTS, MAX_STAGES, MAX_TOOL_FILES_BYTES, MIB, PAGE_CHARS
from dispatcher.monitoring.metrics import read_metrics
from dispatcher.names import BATCH, DELEGATE
from dispatcher.results.notices import News, read_notice
from dispatcher.support import paths
from dispatcher.tools.tool import Arguments, ToolCaller, ToolReply, as_json, tool
from dispatcher.types import Input, Page, Task

# The tools that start work.

MAX_ORCHESTRATED_ITEMS = 64
MAX_CONCURRENCY = 16
_REMEMBERED_TASKS = 200  # how many recent tasks `orchestrate` searches for a batch to resume


class DispatchArguments(Arguments):
    subagent: str
    prompt: str
    """Self-contained: the subagent sees none of your conversation."""
    run_in_background: bool = False
    """Return the task's id at once."""
    description: str | None = None
    """A few words."""
    session_id: str | None = None
    """An earlier task's id, to continue its conversation."""
    timeout_ms: int | None = Field(None, ge=1)
    """How long it may go without progress."""
    inputs: list[Any] | None = None
    """File paths, staged pointers or JSON objects. Pass files so; do not paste them."""

    def more_options(self) -> TaskOptions:
        return {}


class DelegateArguments(Arguments):
    prompt: str
    """Self-contained: the subagent sees none of your conversation."""
    description: str
    """A few words."""
    cwd: str | None = None
    """A folder inside yours for it to work in."""


class PipelineStage(Arguments):
    name: str
    subagent: str | None = None
    """By default, an unnamed subagent."""
    prompt: str = ""
    """May use {item}, {item.field}, {previous} and {an earlier stage's name}. Unless placed so, they are appended."""
    result_schema: dict[str, Any] | None = Field(None, alias="schema")
    """A JSON Schema for the stage's result."""


class OrchestrateArguments(Arguments):
    items: list[Any] = Field(min_length=1, max_length=MAX_ORCHESTRATED_ITEMS)
    """Staged pointers, or any JSON values. An object may have `inputs` (paths) and `cwd` ("." is your folder).
    An item that is no pointer and has neither is plain data: its subagents cannot read files."""
    stages: list[PipelineStage] = Field(min_length=1, max_length=MAX_STAGES)
    max_concurrency: int = Field(DEFAULT_CONCURRENCY, ge=1, le=MAX_CONCURRENCY, alias="maxConcurrency")


@tool("dispatch")
async def dispatch(caller: ToolCaller, args: DispatchArguments) -> ToolReply:
    """Give a task to a subagent and return its result, or with run_in_background its id. Tasks run in parallel."""
    if not (task := await caller.started()):
        subagent = caller.startable_id(args.subagent)
        options = TaskOptions(
            description=args.description,
            session=(await caller.reach(args.session_id)).id if args.session_id else None,
            timeout_ms=args.timeout_ms,
            inputs=await input_sources(caller, args.inputs) or None,
            cwd=caller.child_cwd(None),
        )
        options |= args.more_options()
        task = await _start(caller, subagent, args.prompt, options, sync=not args.run_in_background)
    if args.run_in_background:
        return still_live(caller, task)
    try:
        return await _await_result(caller, task)
    except asyncio.CancelledError:
        caller.give_up(task.id)
        raise


@tool("delegate")
async def delegate(caller: ToolCaller, args: DelegateArguments) -> str:
    """Start an unnamed, general subagent on a task, and return at once. Its result comes as a message, which
    dispatch_wait waits for."""
    if not (task := await caller.started()):
        options = TaskOptions(description=args.description, cwd=caller.child_cwd(args.cwd))
        task = await _start(caller, DELEGATE, args.prompt, options, sync=False)
    return as_json({"kind": "activation", "subagentId": task.id})


@tool("orchestrate")
async def orchestrate(caller: ToolCaller, args: OrchestrateArguments) -> ToolReply:
    """Take each item through the stages, many items at once, and return the last stage's results in item order. A
    failed item is null and listed in errors; the same call again redoes only those. Ask for short results."""
    if caller.task:
        parents = dict.fromkeys(filter(None, [caller.task.id, caller.task.retry_of, caller.origin]))
        earlier = [task for each in parents for task in await _newest_children(caller, each)]
    else:
        earlier = await caller.client.tasks(parent=caller.request, limit=_REMEMBERED_TASKS)
    call = caller.new_id()[:CALL_CHARS]
    # A replay is recognised before the items are read, since the steps may have changed their files.
    if replayed := next((task for task in earlier if task.id.endswith(call)), None):
        return await _await_result(caller, replayed)
    newly_ended = await caller.newly_ended()
    unfinished = [task.id for task in earlier if task.state != "completed" or task.id in newly_ended]
    if not (caller.may_delegate or all(stage.subagent for stage in args.stages)):
        raise InvalidInputError("Name a subagent in each stage. The dispatch tool's description lists yours.")
    stages = [
        stage.model_dump(by_alias=True) | {"subagent": stage.subagent and caller.startable_id(stage.subagent)}
        for stage in args.stages
    ]
    files = FileQuota()
    items = [await _item(caller, given, files) for given in args.items]
    cwd = caller.child_cwd(None, for_batch=True)
    options = BatchOptions(tenant=caller.tenant, max_concurrency=args.max_concurrency, keep=True, cwd=cwd)
    spec = await BatchSpec.of(caller.client, items, stages, caller.parent, options, origin=caller.origin)
    task = await spec.start(await spec.choose_id(call, unfinished))
    caller.heard.discard(task.id)  # a batch that is run again ends again
    return await _await_result(caller, task)


async def _newest_children(caller: ToolCaller, parent: str) -> list[Task]:
    found = await caller.client.children(parent, limit=_REMEMBERED_TASKS)
    return [task for task in reversed(found) if task.request == caller.request]


async def _await_result(caller: ToolCaller, task: Task, seconds: float | None = None) -> ToolReply:
    """Waits for the task as long as the caller can, and returns its result or its present state."""
    if not task.ended:
        task = await caller.wait_for_task(task.id, seconds)
    return await outcome(caller, task)


async def _start(caller: ToolCaller, subagent: str, prompt: str, options: TaskOptions, *, sync: bool) -> Task:
    spec = await TaskSpec.of(subagent, prompt, {**options, "task_id": caller.new_id(), "tenant": caller.tenant})
    return await caller.start(spec, sync=sync)


async def _item(caller: ToolCaller, given: Any, files: FileQuota) -> Item:
    if _is_pointer(given):
        sources = await input_sources(caller, [given])
        return Item({"files": [source.pointer.name for source in sources]}, sources)
    if not isinstance(given, dict):
        return Item.of(given)
    # The keys `inputs` and `cwd` name files only in this tool, where the model wrote the item. In `map` they are data.
    value = dict(given)
    inputs, cwd = value.pop("inputs", None), value.pop("cwd", None)
    if not isinstance(cwd, str | None):
        raise InvalidInputError("cwd must be the path of a folder")
    if cwd:
        caller.child_cwd(cwd)  # a bad folder refuses the whole call, before anything is paid for
    listed = inputs if isinstance(inputs, list | None) else [inputs]
    return replace(Item.of(value), inputs=await input_sources(caller, listed, files) or None, cwd=cwd or None)


# The tools that collect, correct and stop work that was started.

# Limits a wait for a task that is not the caller's child. That task may be waiting for the caller, say for a message,
# and Redis cannot see such a deadlock.
OTHERS_WAIT_SECONDS = 600


class TaskArguments(Arguments):
    task_id: str


class OutputArguments(TaskArguments):
    max_chars: int | None = Field(None, ge=1)
    offset: int = Field(0, ge=0)
    limit: int | None = Field(None, ge=1)
    tail: bool = False
    """The end, in place of the start."""


class WaitArguments(Arguments):
    task_id: str | None = None
    """Wait for this task's result. By default, for any news."""
    timeout_ms: int | None = Field(None, ge=0, le=86_400_000)


class MessageArguments(TaskArguments):
    message: str = Field(min_length=1)


@tool("dispatch_output")
async def dispatch_output(caller: ToolCaller, args: OutputArguments) -> str:
    """Read a page of an ended task's result. Do not poll with this: you are told when a task ends."""
    task = await caller.reach(args.task_id)
    if not task.ended:
        raise StillRunningError("Task still running. Do not poll: call dispatch_wait, or go on with other work.")
    caller.heard.add(task.id)
    count = min(args.limit or PAGE_CHARS, args.max_chars or PAGE_CHARS, PAGE_CHARS)
    if task.subagent == BATCH:
        text = as_json(_orchestration(await caller.client.batch(task.id)))
        start = max(len(text) - count, 0) if args.tail else args.offset
        end = start + count
        return _page_text(Page(text[start:end], len(text), end if end < len(text) else None, False, None))
    page = await caller.client.output(task.id, offset=args.offset, limit=count, tail=args.tail)
    return ("" if args.offset else _failure_line(task)) + _page_text(page)


@tool("dispatch_wait")
async def dispatch_wait(caller: ToolCaller, args: WaitArguments) -> str | ToolReply:
    """Wait until one of your tasks ends or needs attention. If it returns with tasks still running, call it again."""
    seconds = None if args.timeout_ms is None else args.timeout_ms / 1000
    if not args.task_id:
        return await caller.news(seconds)
    task = await _below_or_beside(caller, args.task_id)
    if seconds is None and caller.task and task.parent != caller.task.id:
        seconds = OTHERS_WAIT_SECONDS
    return await _await_result(caller, task, seconds)


@tool("dispatch_cancel")
async def dispatch_cancel(caller: ToolCaller, args: TaskArguments) -> str:
    """Stop a task and everything that it started."""
    task = await _below_or_beside(caller, args.task_id)
    after = await caller.client.cancel(task.id)
    if task.ended or after.state != "cancelled":
        return f"Task {task.id} had already ended as {after.state}."
    caller.heard.add(task.id)
    return f"Task {task.id} is cancelled."


@tool("interrupt_agent")
async def interrupt_agent(caller: ToolCaller, args: TaskArguments) -> str:
    """Stop what a subagent is doing now, and keep its conversation. send_message then sets it going again."""
    task = await _below_or_beside(caller, args.task_id)
    after = await caller.client.interrupt(task.id)
    if task.ended or after.state != "cancelled":
        return f"Task {task.id} had already ended as {after.state}. send_message wakes it."
    caller.heard.add(task.id)
    return f"Task {task.id} is interrupted. send_message wakes it, as a new task."


@tool("send_message")
async def send_message(caller: ToolCaller, args: MessageArguments) -> str:
    """Correct or inform a subagent. A running one reads the message at its next step; one that has ended or was
    interrupted goes on from its conversation, as a new task."""
    task = await caller.reach(args.task_id)
    message_id, text = caller.new_id(), args.message
    wakes = caller.may_start(task.subagent)  # to an ended task, the message is the prompt of a new one
    if caller.task and task.depth <= caller.task.depth:  # quote it, or the receiver would take it for its parent's
        text = read_notice({"kind": "message", "member": f"task {caller.task.id}", "message": text})["text"]
    receiver = await caller.client.send(
        task.id, text, sender=caller.claim, message_id=message_id, answers=False, wakes=wakes
    )
    if receiver.id == message_id:
        return f"Its conversation goes on as task {receiver.id}. You will be told when that ends."
    return f"Task {receiver.id} reads it at its next step. You will be told if it ends before that."


@tool("dispatch_metrics")
async def dispatch_metrics(caller: ToolCaller, args: Arguments) -> str:
    """See what your request has spent and has left, and how full each model's slots and queue are."""
    usage = asdict(await caller.client.usage(caller.request))
    own = {key: usage[key] for key in ("input_tokens", "output_tokens", "cost", "sessions", "live_tasks", "remaining")}
    if unconfirmed_cost := usage["unconfirmed"]["cost"]:
        own["unconfirmed_cost"] = unconfirmed_cost
    if caller.tenant:  # the fleet's figures would show other tenants' load and spend
        return as_json({"request": own})
    if metrics_enabled():
        return as_json({"request": own, "fleet": (await read_metrics(caller.client)).summary()})
    pools = [asdict(pool) for pool in (await caller.client.status()).pools]
    return as_json({"request": own, "pools": pools, "note": "Fleet-wide counters are off: ROLEBOX_METRICS is not set."})


async def _below_or_beside(caller: ToolCaller, task_id: str) -> Task:
    """Reads a task that the caller may stop or wait for: any in its request but itself and its ancestors."""
    task = await caller.reach(task_id)
    if caller.task and task.id in {each.id for each in (caller.task, *await caller.ancestors())}:
        raise InvalidInputError(f"Task {task.id} is you, or one that you work for. To stop, give your final answer.")
    return task


# Staging inputs: a model names files and lists, and passes on pointers instead of their content.

MAX_POINTERS = 200  # the most pointers that fit in one reply
_PREFIX = "staged:"


class FileQuota:
    """Adds up the size of the files that one tool call stores, so that a wide glob cannot fill Redis."""

    def __init__(self) -> None:
        self._seen: set[Path] = set()
        self._bytes = 0

    def admit(self, root: Path, path: str) -> Path:
        """Counts a file without reading it, and returns its real path. Raises InvalidInputError past the limit."""
        file = paths.resolve_file(root, path)
        if file not in self._seen:
            self._seen.add(file)
            self._bytes += file.stat().st_size
        if self._bytes > MAX_TOOL_FILES_BYTES:
            raise InvalidInputError(
                f"With {path!r} the files pass {MAX_TOOL_FILES_BYTES // MIB} MiB, the most that one call stores. "
                "Nothing was stored. Name fewer files."
            )
        return file


class StageArguments(Arguments):
    glob: str | None = None
    """Files, such as src/**/*.py"""
    json_file: str | None = None
    """A file that holds a JSON list."""
    items: list[Any] | None = None
    """A JSON list, given here."""
    batch_size: int = Field(25, ge=1)
    """The most files or list entries in one batch."""


@tool("stage_inputs")
async def stage_inputs(caller: ToolCaller, args: StageArguments) -> str:
    """Cut files or a JSON list into batches and store them, without reading them yourself. Give one of glob, json_file
    and items. Returns a pointer for each batch: pass them as orchestrate's items, or in dispatch's inputs."""
    batches, count = await asyncio.to_thread(_split_into_batches, caller, args)
    pointers = []
    # Build the whole list first, so that nothing is stored if a later batch is refused.
    for batch in [await asyncio.to_thread(find_sources, batch) for batch in batches]:
        task_id = caller.task.id if caller.task else None
        pointers.append(_PREFIX + await caller.client._stage_manifest(batch, caller.tenant, caller.request, task_id))
    return as_json({"files" if args.glob else "entries": count, "batches": len(pointers), "items": pointers})


def _is_pointer(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_PREFIX)


async def input_sources(
    caller: ToolCaller, given: Sequence[Any] | None, files: FileQuota | None = None
) -> list[Source]:
    """Resolves a model's `inputs`: text is a pointer or a path, and any other JSON value is the content itself.

    A tool call with several lists of inputs passes the same `files` for each, so that they share one size limit.
    """
    files = files or FileQuota()
    if len(given or ()) > MAX_INPUTS:
        raise InvalidInputError(f"A task takes at most {MAX_INPUTS} inputs. Use stage_inputs and orchestrate.")
    found: list[Source] = []
    for number, value in enumerate(given or (), 1):
        if _is_pointer(value):
            found += [Source(each, None) for each in await _staged(caller, value)]
        elif isinstance(value, str):
            root, path = caller.locate(value)
            found += await asyncio.to_thread(find_sources, {str(PurePosixPath(path)): files.admit(root, path)})
        else:
            found += find_sources({f"input-{number}.json": value})
    return found


async def _staged(caller: ToolCaller, pointer: str) -> list[Input]:
    digest = pointer.removeprefix(_PREFIX)
    if re.fullmatch(r"[0-9a-f]{64}", digest) and (inputs := await caller.client._read_manifest(digest, caller.tenant)):
        return inputs
    raise InvalidInputError(f"{pointer[:80]!r} is not a pointer from stage_inputs. Copy it exactly.")


def _split_into_batches(caller: ToolCaller, args: StageArguments) -> tuple[list[dict[str, Any]], int]:
    """Returns each batch as inputs by name, and the total number of files or entries."""
    if sum(map(bool, (args.glob, args.json_file, args.items))) != 1:
        raise InvalidInputError("Give exactly one of glob, json_file and items.")
    if args.glob:
        root, pattern = caller.locate(args.glob)
        names = paths.glob(root, pattern)
        if not names:
            raise InvalidInputError(f"No file matches {args.glob!r}.")
        groups = _by_folder(names, min(args.batch_size, MAX_INPUTS))
        _refuse_too_many(len(groups))
        files = FileQuota()
        return [{name: files.admit(root, name) for name in group} for group in groups], len(names)
    entries, size = args.items or _read_list(caller, args.json_file or ""), args.batch_size
    starts = range(0, len(entries), size)
    _refuse_too_many(len(starts))
    return [{f"batch-{start // size + 1}.json": entries[start : start + size]} for start in starts], len(entries)


def _refuse_too_many(batches: int) -> None:
    if batches > MAX_POINTERS:
        raise InvalidInputError(
            f"That makes {batches} batches, and one call returns {MAX_POINTERS}. Raise batch_size, or stage a part."
        )


def _by_folder(names: list[str], size: int) -> list[list[str]]:
    """Groups file names into batches, and splits a folder only if it is larger than a batch."""
    batches: list[list[str]] = []
    for _, group in groupby(names, key=lambda name: name.rpartition("/")[0]):
        folder = list(group)
        for start in range(0, len(folder), size):
            part = folder[start : start + size]
            if batches and len(batches[-1]) + len(part) <= size:
                batches[-1] += part
            else:
                batches.append(part)
    return batches


def _read_list(caller: ToolCaller, path: str) -> list[Any]:
    content = paths.read_file(*caller.locate(path))
    try:
        entries = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path!r} is not JSON: {error}.") from None
    if not isinstance(entries, list) or not entries:
        raise InvalidInputError(f"{path!r} holds JSON, but not a list with entries.")
    return entries


# Wording tasks, results and notices for a model. Each text is short, and says how to get the rest.

NOTICE_CHARS = 1000  # how much of a result comes with the notice of its task's end


def _page_text(page: Page) -> str:
    following = "none" if page.next_offset is None else page.next_offset
    return f"{page.text}\n[total_chars={page.total_chars} next_offset={following} file={page.file or 'none'}]"


def _failure_line(task: Task) -> str:
    """Returns a line that says why the task did not complete, or "" if it did."""
    return (
        f"Task {task.id} ended as {task.state} ({task.error.code}): {task.error.message[:1200]}\n" if task.error else ""
    )


def still_live(caller: ToolCaller, task: Task) -> ToolReply:
    fields: dict[str, Any] = {"task_id": task.id, "state": task.state}
    if task.waiting_on:
        fields["waiting_on"] = task.waiting_on
    if task.items:
        fields |= {"items": task.items.total, "done": task.items.done, "failed": task.items.failed}
    way = "Its result will come as a message: go on, or call dispatch_wait." if caller.task else "Call dispatch_wait."
    return ToolReply(as_json(fields | {"next": f"{way} Do not poll."}))


async def outcome(caller: ToolCaller, task: Task) -> ToolReply:
    """Returns the first page of an ended task's result, or tells the model how to wait for a live task."""
    if not task.ended:
        return still_live(caller, task)
    caller.heard.add(task.id)
    if task.subagent == BATCH:
        return ToolReply(_brief_orchestration(await caller.client.batch(task.id), PAGE_CHARS))
    page = await caller.client.output(task.id)
    head = _failure_line(task) or f"Task {task.id} completed.\n"
    return ToolReply(head + _page_text(page), is_error=task.error is not None)


async def notice_text(caller: ToolCaller, notice: News) -> str:
    """Words a notice. For a task's end it adds the start of the result, which saves the model a call."""
    if notice.kind != "ended" or not notice.task_id:
        return notice.text
    with suppress(NotFoundError, StillRunningError):  # the task has expired, or is a batch that runs again
        task = await caller.client.get(notice.task_id)
        if task.subagent == BATCH:
            text = _brief_orchestration(await caller.client.batch(task.id), PAGE_CHARS * 3 // 4)
            return _with_result(notice, text.replace("<", "\\u003c"))
        # Peek first. A result that is read is kept for less time, so only one that is shown whole counts as read.
        start = await caller.client.output(task, limit=NOTICE_CHARS, peek=True)
        if start.total_chars > NOTICE_CHARS:
            more = f"[{start.total_chars} characters in all. For the rest, dispatch_output with offset={NOTICE_CHARS}.]"
            return _with_result(notice, f"{escape(start.text, quote=False)}\n{more}")
        if start.text:
            return _with_result(notice, escape((await caller.client.output(task.id)).text, quote=False))
    return notice.text


def is_news(caller: ToolCaller, notice: News) -> bool:
    """Returns False for a notice of the end or the progress of a task whose end a tool has already dealt with."""
    return notice.kind not in ("ended", "supervision") or notice.task_id not in caller.heard


def _with_result(notice: News, escaped: str) -> str:
    return f"{notice.text}\n<result>\n{escaped}\n</result>"


def _orchestration(batch: Batch) -> dict[str, Any]:
    errors = [
        {"index": error.index, "stage": error.stage, "code": error.code, "message": error.message}
        for error in batch.errors
    ]
    fields = {"kind": "orchestration", "task_id": batch.id, "state": batch.state, "agentsStarted": batch.agents_started}
    if batch.error:
        fields["reason"] = batch.error.message
    return fields | {"results": batch.results, "errors": errors}


def _brief_orchestration(batch: Batch, room: int) -> str:
    """Returns a batch's results as valid JSON within `room` characters. Long values are all cut to one length."""
    whole = _orchestration(batch)
    text, share = as_json(whole), room
    while len(text) > room:
        share = share * 3 // 4
        short = {"rest": "Cut to fit. dispatch_output(task_id) pages through the whole.", "results": [], "errors": []}
        if share:
            errors = [error | {"message": _cut(error["message"], share)} for error in whole["errors"]]
            short |= {"results": [_cut(result, share) for result in whole["results"]], "errors": errors}
        text = as_json(whole | short)
        if not share:
            break
    return text


def _cut(value: Any, chars: int) -> Any:
    text = value if isinstance(value, str) else as_json(value)
    return value if len(text) <= max(chars, 8) else f"{text[:chars]}… [{len(text)} characters]"
