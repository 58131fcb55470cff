"""The routes that submit, read and steer tasks. Each calls one verb of the client."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from fastapi import Header, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import ConfigDict, Field, field_validator
from pydantic_core import to_json

from dispatcher.batches.batch import Batch, BatchOptions
from dispatcher.batches.job import MapChoices, MapReport
from dispatcher.client.lists import RequestOrder
from dispatcher.client.specs import TaskOptions
from dispatcher.errors import DispatchError, InvalidInputError, NotFoundError
from dispatcher.inputs import Confined
from dispatcher.limits import MAX_ITEMS
from dispatcher.results.transcript import StreamEvent, TranscriptEntry, parse_event_id
from dispatcher.support import paths
from dispatcher.support.waits import cancel_and_wait, first_of
from dispatcher.types import (
    Approval,
    Decision,
    FailureCause,
    Input,
    Page,
    RequestPage,
    RequestUsage,
    SentMessage,
    Task,
    TaskCounts,
    TaskFilter,
    WaitingOn,
)
from dispatcher.web.feed import KEEP_ALIVE_SECONDS, Tail
from dispatcher.web.forms import Action
from dispatcher.web.site import Body, CurrentSite, EventStream, Id, make_router, site_of, with_options

MAX_WAIT_SECONDS = 300
_OUTPUTS = (".jsonl", ".csv", ".tsv")  # so that `map` cannot be made to write a file that something would run
_REASONS_GIVEN = 10  # how many refusals a bulk retry explains

Wait = Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the end before answering.")]
Count = Annotated[int, Query(ge=1, le=1000)]

_BYTES: dict[str, Any] = {"requestBody": {"required": True, "content": {"application/octet-stream": {}}}}

router = make_router("tasks", prefix="/api")


# Submitting tasks


class _Work(Body):
    cwd: str | None = None
    """A folder in the workspace."""

    def options(self, workspace: Path) -> dict[str, Any]:
        """Returns the fields that were given, under the client's names. Refuses a `cwd` outside the workspace."""
        if self.cwd:
            paths.resolve(workspace, self.cwd)  # only the worker, on its own machine, can tell whether it exists
        fields = type(self).model_fields
        return {fields[name].alias or name: value for name, value in vars(self).items() if value is not None}


class _WorkOfParent(_Work):
    parent: str | None = None
    """An id of your choice. Its tasks share a budget, a cap and an inbox. By default, a new one."""


class _Tasks(_WorkOfParent):
    subagent: str
    session: str | None = None
    """An earlier task, whose conversation this one continues."""
    after: list[str] | None = Field(default=None, fail_fast=True)
    """Tasks that must complete first."""
    inputs: list[Any] | dict[str, Any] | None = None
    """A list of paths in the workspace, replies of POST /api/inputs and JSON values; or contents by file name."""
    result_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    """A JSON Schema that the result must fit."""

    @field_validator("result_schema", mode="before")
    @classmethod
    def _parse_text(cls, schema: Any) -> Any:
        """Takes a schema as JSON text too, as the tool `dispatch_submit` does."""
        try:
            return json.loads(schema) if isinstance(schema, str) else schema
        except RecursionError:
            raise ValueError("it is nested too deeply") from None


@with_options(TaskOptions)
class NewTask(_Tasks):
    prompt: str | dict[str, Any] | list[Any]
    """Text, or the JSON that a handler takes its arguments from."""


@with_options(TaskOptions)
class NewTasks(_Tasks):
    prompts: list[Any] = Field(max_length=10_000)
    """One for each task. The tasks' ids are `task_id` and "-0", "-1" and so on."""


@router.post("/tasks", status_code=201)
async def submit_task(request: Request, body: NewTask) -> Task:
    """Submits a background task. A full queue is a 429 at once, with Retry-After."""
    site = await site_of(request)  # as a dependency, this would add a tenth to the busiest route's cost
    return await site.client.dispatch(**await _task_options(site, body), wait_for_room=False)


@router.post("/tasks/many", status_code=201)
async def submit_tasks(site: CurrentSite, body: NewTasks) -> list[Task]:
    """Submits a task for each prompt, in order. After a refusal, send the same again: give a `task_id` for that."""
    return await site.client.dispatch_many(**await _task_options(site, body), wait_for_room=False)


async def _task_options(site: CurrentSite, body: NewTask | NewTasks) -> dict[str, Any]:
    """Returns the body's options, with each path in `inputs` confined to the workspace and read."""
    options = body.options(site.workspace)
    if body.inputs is not None:
        options["inputs"] = await asyncio.to_thread(Confined(site.workspace).inputs, body.inputs)
    return options


@router.post("/inputs", status_code=201, openapi_extra=_BYTES)
async def stage_input(
    site: CurrentSite,
    request: Request,
    name: Annotated[str, Query(min_length=1)],
    tenant: Annotated[str | None, Query(description="Whose file it is, so that it is erased with them.")] = None,
) -> Input:
    """Stores the body as a file. Any number of tasks can take the answer as one of their `inputs`."""
    return (await site.client.stage({name: await request.body()}, tenant=tenant))[0]


# Reading a task


@router.get("/tasks/{id}")
async def get_task(site: CurrentSite, task_id: Id, wait: Wait = 0) -> Task:
    """The task. It has ended once it has an `ended_at`."""
    await _await_end(site, task_id, wait)
    return await site.client.get(task_id)


@router.get("/tasks/{id}/output")
async def get_output(
    site: CurrentSite,
    task_id: Id,
    offset: int = 0,
    limit: int | None = None,
    max_chars: int | None = None,
    tail: Annotated[int | bool, Query(description="true for the last page, or N for the last N characters.")] = False,
    raw: Annotated[bool, Query(description="The whole output, and not only its result fence.")] = False,
    peek: Annotated[bool, Query(description="Read without starting the result's retention.")] = False,
    wait: Wait = 0,
) -> Page:
    """A page of an ended task's result. For a live task it is a 409."""
    await _await_end(site, task_id, wait)
    return await site.client.output(
        task_id, offset=offset, limit=limit, max_chars=max_chars, tail=tail, raw=raw, peek=peek
    )


@router.get("/tasks/{id}/prompt", response_class=PlainTextResponse)
async def get_prompt(site: CurrentSite, task_id: Id) -> str:
    """The whole prompt. A task carries only its start."""
    return (await site.client._payload(task_id))["prompt"]


@router.get("/tasks/{id}/children")
async def list_children(site: CurrentSite, task_id: Id, limit: Count = 100) -> list[Task]:
    """The newest tasks that this one dispatched, oldest first."""
    return await site.client.children(task_id, limit=limit)


@router.get("/tasks/{id}/stream", response_class=EventStream)
async def stream_task(
    site: CurrentSite,
    task_id: Id,
    after: Annotated[str | None, Query(description="The id of the last event that you have.")] = None,
    last_event_id: Annotated[str | None, Header(description="The same, as a browser sends it to reconnect.")] = None,
) -> Response:
    """Server-sent events: the task's text and tool calls as they happen, from its start to its `end`."""
    if after := last_event_id or after or None:
        parse_event_id(after)
    task = await site.client.get(task_id)  # an unknown id must fail before the response has sent its status
    events = site.client.stream(task, after=after)
    return EventStream(_encode_events(events, site.feed.closed))


@router.get("/tasks/{id}/tail")
async def get_tail(site: CurrentSite, task_id: Id) -> Tail:
    """The end of the stream's text, for a reader that polls. The first answer may still be empty."""
    return await site.feed.tail(task_id)


@router.get("/tasks/{id}/patch", response_class=PlainTextResponse)
async def get_patch(site: CurrentSite, task_id: Id) -> PlainTextResponse:
    """What an ended task changed in its checkout, for `git apply`. It is empty if the task changed nothing."""
    return PlainTextResponse(await site.client.patch(task_id))


@router.get("/tasks/{id}/transcript")
async def get_transcript(site: CurrentSite, task_id: Id) -> list[TranscriptEntry]:
    """What the task has done so far: its prompt, and each model call, tool call, message and approval."""
    return await site.client.transcript(task_id)


async def _encode_events(events: AsyncGenerator[StreamEvent, None], stopping: asyncio.Event) -> AsyncIterator[bytes]:
    """Encodes a task's stream as server-sent events.

    If the server stops or Redis stays away, the response ends with no `end` event, and its reader reconnects.
    """
    stopped, coming = asyncio.ensure_future(stopping.wait()), asyncio.ensure_future(anext(events, None))
    try:
        yield b"retry: 1000\n\n"
        while not stopped.done():
            await asyncio.wait([coming, stopped], timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not coming.done():
                yield b":\n\n"
            elif event := coming.result():
                yield b"id: %b\nevent: %b\ndata: %b\n\n" % (event.id.encode(), event.kind.encode(), to_json(event))
                coming = asyncio.ensure_future(anext(events, None))
            else:
                return
    except DispatchError as error:
        yield b"event: problem\ndata: %b\n\n" % to_json({"code": error.code, "message": str(error)})
    finally:
        await cancel_and_wait([coming, stopped])
        await events.aclose()


async def _await_end(site: CurrentSite, task_id: str, seconds: float) -> None:
    """Waits up to `seconds` for the task to end, or the server to stop. Errors are left to the read that follows."""
    if seconds:
        with suppress(DispatchError):
            await first_of(site.client.wait(task_id), site.feed.closed.wait(), seconds=seconds)


# Steering a task, and answering what it asks


@router.delete("/tasks/{id}")
async def cancel_task(site: CurrentSite, task_id: Id, action: Action = Action()) -> Task:
    """Stops the task, or the batch, and all its descendants. One that has ended stays as it is."""
    await _require_as_seen(site, task_id, action)
    return await site.client.cancel(task_id)


async def _require_as_seen(site: CurrentSite, task_id: str, action: Action) -> None:
    if action.seen:
        action.require_unchanged(asdict(await site.client.get(task_id)))


class Message(Body):
    text: str
    message_id: str | None = None
    """Sending the same id again within ten minutes delivers nothing more."""
    answers: bool = True
    """Whether it is the answer if the task's first question is open."""


@router.post("/tasks/{id}/messages")
async def send_message(site: CurrentSite, task_id: Id, message: Message) -> Task:
    """Gives a message to a live task, or wakes an ended one's session. Answers with the task that gets it."""
    return await site.client.send(task_id, message.text, message_id=message.message_id, answers=message.answers)


@router.get("/tasks/{id}/messages")
async def list_messages(site: CurrentSite, task_id: Id) -> list[SentMessage]:
    """The latest messages that the task was sent, each with what became of it."""
    return await site.client.messages(task_id)


@router.post("/tasks/{id}/retry")
async def retry_task(site: CurrentSite, task_id: Id) -> Task:
    """Runs a task that did not complete again. Answers with the new task, and with the same one when asked again."""
    return await site.client.retry(task_id)


@router.post("/tasks/{id}/interrupt")
async def interrupt_task(site: CurrentSite, task_id: Id, action: Action = Action()) -> Task:
    """Stops the turn and keeps the conversation, which a message wakes."""
    await _require_as_seen(site, task_id, action)
    return await site.client.interrupt(task_id)


@router.get("/approvals")
async def list_approvals(
    site: CurrentSite, parent: str | None = None, limit: Count = 100, offset: int = 0
) -> list[Approval]:
    """The tool calls and questions that wait for a person, oldest first."""
    return await site.client.approvals(parent=parent, limit=limit, offset=offset)


@router.get("/tasks/{id}/decision")
async def get_decision(site: CurrentSite, task_id: Id, number: Annotated[int, Query(ge=1)] = 1) -> Decision:
    """What has become of one of the task's approvals or questions."""
    return await site.client._decision(task_id, number)


class Consent(Action):
    """`seen` may have the fields of GET /api/tasks/ID/decision."""

    number: int | None = None
    """The request's `number`. It may be left out for a task's first."""

    async def require_undecided(self, site: CurrentSite, task_id: str, wanted: Decision) -> None:
        if self.seen:
            now = await site.client._decision(task_id, self.number or 1)
            self.require_unchanged(asdict(now), {"state": wanted.state, "text": wanted.text})


@router.post("/tasks/{id}/approve")
async def approve(site: CurrentSite, task_id: Id, consent: Consent = Consent()) -> Task:
    """Lets one tool call run. Sending it again approves nothing more."""
    await consent.require_undecided(site, task_id, Decision("approved"))
    return await site.client.approve(task_id, number=consent.number)


class AnswerText(Consent):
    text: str


@router.post("/tasks/{id}/answer")
async def answer(site: CurrentSite, task_id: Id, body: AnswerText) -> Task:
    """Answers one question. Sending it again answers nothing more."""
    await body.require_undecided(site, task_id, Decision("answered", body.text))
    return await site.client.answer(task_id, body.text, number=body.number)


class Denial(Consent):
    reason: str = ""
    """What the model is told."""


@router.post("/tasks/{id}/deny")
async def deny(site: CurrentSite, task_id: Id, denial: Denial = Denial()) -> Task:
    """Refuses a tool call, or leaves a question unanswered."""
    wanted = Decision("denied", denial.reason)
    await denial.require_undecided(site, task_id, wanted)
    task = await site.client.deny(task_id, denial.reason, number=denial.number)
    # Redis takes a second denial for a repeat, and keeps the first reason. Its sender must be told that.
    await denial.require_undecided(site, task_id, wanted)
    return task


# Batches and map


@with_options(BatchOptions)
class NewBatch(_WorkOfParent):
    items: list[Any] = Field(max_length=MAX_ITEMS)
    """Any JSON values. They are data: no key is special."""
    stages: list[Any]
    """Objects with `name`, and optionally `subagent`, `prompt` and `schema`."""
    task_id: str | None = None
    """Sending the same id again returns the same batch, which makes a retry safe."""


@router.post("/batches", status_code=201)
async def start_batch(site: CurrentSite, body: NewBatch) -> Task:
    """Takes items through stages. Sending a batch that did not complete again reruns what is missing."""
    return await site.client.start_batch(**body.options(site.workspace), root=site.workspace)


@router.get("/batches/{id}")
async def get_batch(
    site: CurrentSite,
    batch_id: Id,
    results: Annotated[bool, Query(description="false for the progress alone, which is cheap to poll.")] = True,
    wait: Wait = 0,
) -> Batch:
    """The batch's progress, and its results so far in the order of its items."""
    await _await_end(site, batch_id, wait)
    return await site.client.batch(batch_id, results=results)


@with_options(MapChoices)
class NewMap(_Work):
    subagent: str
    out: str
    """A .jsonl, .csv or .tsv file in the workspace. A rerun resumes from it."""
    items: list[Any] | None = Field(default=None, max_length=MAX_ITEMS)
    """Any JSON values. They are data: no key is special."""
    items_file: str | None = None
    """In place of `items`: a file in the workspace."""
    result_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    """A JSON Schema for the answer to `prompt`."""
    stages: list[Any] | None = None
    """In place of `prompt` and `schema`."""


@router.post("/map")
async def map_items(site: CurrentSite, body: NewMap) -> MapReport:
    """Runs a subagent on each item, and answers when the run has ended. The same request again does what is left."""
    root = site.workspace
    if (body.items is None) == (body.items_file is None):
        raise InvalidInputError("give either items or items_file")
    out = paths.resolve(root, body.out)
    if out.suffix.lower() not in _OUTPUTS:
        raise InvalidInputError(f"out must end in {', '.join(_OUTPUTS)}")
    options = body.options(root)
    for name in ("subagent", "items", "items_file", "out"):
        options.pop(name, None)
    items = paths.resolve_file(root, body.items_file or "") if body.items is None else body.items
    report = await site.client.map(body.subagent, items, out=out, root=root, **options)
    return replace(report, out=body.out)


# Lists, counts, and actions on every task that a filter matches


@with_options(TaskFilter)
class _Filter(Body):
    model_config = ConfigDict(strict=False, extra="ignore")  # as a query, whose values are all text

    child_of: str | None = None
    """The children of a task."""

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class _PageOfTasks(_Filter):
    limit: int = Field(default=100, ge=1, le=1000)
    before: int | None = None
    """The `sequence` of the last task of the previous page."""


@router.get("/tasks")
async def list_tasks(site: CurrentSite, page: Annotated[_PageOfTasks, Query()]) -> list[Task]:
    """The newest tasks that match every filter."""
    return await site.client.tasks(**page.given())


@router.get("/waiters")
async def list_waiters(site: CurrentSite, reason: WaitingOn | None = None, model: str | None = None) -> list[Task]:
    """Up to 100 of the tasks that wait for a `reason`. With no reason, the first of the model's queue."""
    return await site.client._waiters(reason, model)


@router.get("/counts")
async def count_tasks(site: CurrentSite, filters: Annotated[_Filter, Query()]) -> TaskCounts:
    """Exactly how many stored tasks match every filter."""
    return await site.client.count(**filters.given())


@router.get("/failures")
async def list_failures(site: CurrentSite, filters: Annotated[_Filter, Query()]) -> list[FailureCause]:
    """The failed tasks that are neither retried nor handled, by cause."""
    return await site.client.failures(**filters.given())


class Selection(_Filter, extra="forbid"):
    as_of: int | None = None
    """From GET /api/counts. Tasks that were submitted or ended later are left alone."""


@dataclass
class Retried:
    """`reasons` has the messages of the first few refusals."""

    retried: int
    refused: int
    reasons: list[str]


@dataclass
class Cancelled:
    cancelled: int


@router.post("/bulk/retry")
async def retry_all(site: CurrentSite, selection: Selection) -> Retried:
    """Retries every failed task that matches."""
    report = await site.client.retry_all(**selection.given())
    reasons = [error.message for error in report.refused.values()]
    return Retried(len(report.retried), len(reasons), reasons[:_REASONS_GIVEN])


@router.post("/bulk/cancel")
async def cancel_all(site: CurrentSite, selection: Selection) -> Cancelled:
    """Cancels every live task that matches. To cancel all of the fleet's, send `{"state": "live"}`."""
    return Cancelled(await site.client.cancel_all(**selection.given()))


class NamedTasks(Body):
    ids: list[str] = Field(max_length=1000)


@router.post("/bulk/cancel-ids", status_code=204)
async def cancel_named(site: CurrentSite, named: NamedTasks) -> None:
    """Cancels these tasks and their descendants. One that has ended or is unknown stays as it is."""
    for task_id in reversed(named.ids):  # a slot that is freed then starts none that is about to be cancelled
        with suppress(NotFoundError):
            await site.client._cancel_nowait(task_id)


# Requests


@router.get("/requests")
async def list_requests(
    site: CurrentSite,
    live: Annotated[bool, Query(description="Those that have a live task, by name.")] = False,
    order: RequestOrder = "activity",
    search: Annotated[str | None, Query(description="The first whose id begins with this, by name.")] = None,
    offset: int = 0,
    limit: int = 100,
) -> RequestPage:
    """Up to 100 requests, the most recently active first, or the costliest."""
    return await site.client.requests(live=live, order=order, search=search, offset=offset, limit=limit)


@router.delete("/requests/{id}")
async def cancel_request(site: CurrentSite, parent: Id) -> Cancelled:
    """Cancels every live task of the request."""
    return Cancelled(await site.client.cancel_request(parent))


@router.get("/usage/{id}")
async def get_usage(site: CurrentSite, parent: Id) -> RequestUsage:
    """What the request with this `parent` has spent, and what it has left."""
    return await site.client.usage(parent)
