"""The verbs for one task: waiting for it, reading it, steering it, and answering what it asks of a person."""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, suppress
from typing import Any, TypeVar, overload

from pydantic_core import from_json

from dispatcher.client.base import Client
from dispatcher.client.specs import check_limit, id_of
from dispatcher.errors import (
    BudgetExceededError,
    ConflictError,
    InvalidInputError,
    LimitError,
    StillRunningError,
    StoreFullError,
    TaskFailedError,
    UnavailableError,
    WaiterTimeoutError,
)
from dispatcher.limits import MAX_OUTPUT_BYTES, PAGE_CHARS
from dispatcher.results.output import file_stamp, parse_result
from dispatcher.results.transcript import DivergedError, Mark, Stream, StreamEvent, Transcript, TranscriptEntry
from dispatcher.store import Store, decode
from dispatcher.store.functions import as_parent, pages
from dispatcher.support.text import new_id
from dispatcher.support.waits import deadline_in
from dispatcher.types import Approval, Claim, Decision, Page, SentMessage, Task

T = TypeVar("T")

# How long `wait` and `cancel` give a worker to release a stopped task, and so to store its usage and partial output.
_LET_GO_SECONDS = 0.5
_LAST_PATCH_SECONDS = 15
_POLL_SECONDS = 60  # a task's deadline can change with no signal
_CHARS_PER_READ = 16 * PAGE_CHARS
_CHARS_PER_EVENT = 4 * PAGE_CHARS


class TaskVerbs(Client):
    """Each verb takes the task or its id."""

    # Waiting

    async def get(self, task_id: Task | str) -> Task:
        return decode.task(await self._store.call("get", id_of(task_id)))

    async def _existing(self, task_ids: Sequence[str]) -> list[Task]:
        """Reads the tasks, and leaves out those that are unknown or expired."""
        return [decode.task(each) for ids in pages(task_ids) for each in await self._store.call("describe", *ids)]

    async def _find(self, task_id: str) -> Task | None:
        """Reads the task, or returns None if it is unknown or expired."""
        return next(iter(await self._existing([task_id])), None)

    async def wait(self, task_id: Task | str, timeout: float | None = None) -> Task:
        """Returns the task once it has ended, in whatever state. Raises TimeoutError after `timeout` seconds."""
        async with deadline_in(timeout) as deadline:
            async for task in self._changes(id_of(task_id), deadline):  # noqa: B007
                pass
        if not task.ended:
            raise TimeoutError(f"task {task.id!r} is still {task.state} after {timeout} s")
        return task

    async def _changes(self, task_id: str, deadline: float = math.inf) -> AsyncGenerator[Task, None]:
        """Yields the task, and again whenever it or its transcript may have changed, until it ends or time is up."""
        let_go_by = math.inf
        with self._store.signals.watch("task", task_id) as watch:
            while True:
                task, poll_seconds = await self._get_and_expire(task_id)
                # An ended task can be live again: a batch that is retried, or any task whose end a failover has lost.
                let_go_by = min(let_go_by, time.monotonic() + _LET_GO_SECONDS) if task.ended else math.inf
                yield task
                left = min(deadline, let_go_by) - time.monotonic()
                if left <= 0 or (task.ended and not task.worker):
                    return
                await watch.changed(min(left, poll_seconds))

    async def _get_and_expire(self, task_id: str) -> tuple[Task, float]:
        """Returns the task, through any outage, and the seconds until it should be read again.

        If the task is past its deadline, this times it out, so that its caller need not wait for a sweep.
        """
        while True:
            try:
                task = await self.get(task_id)
                seconds = task.expires_at / 1000 - time.time() if task.expires_at else math.inf
                if seconds > 0:
                    return task, min(seconds, _POLL_SECONDS)
                await self._store.maintenance.expire_waiters(task_id)
                return task, min(0.01 - seconds, 1)  # this machine's clock may be ahead of Redis
            except UnavailableError:
                if not self._store.link.reached:
                    raise

    # Reading

    @overload
    async def result(self, task: Task | str, *, output_type: type[T]) -> T: ...
    @overload
    async def result(self, task: Task | str, *, output_type: None = None) -> str: ...
    async def result(self, task: Task | str, *, output_type: Any = None) -> Any:
        """Returns an ended task's whole result. Raises TaskFailedError, or a kind of it, if it did not complete."""
        if not isinstance(task, Task) or not task.ended:
            task = await self.get(task)
        if task.error:
            if task.sync:
                await self.output(task, limit=1)  # reading removes the task's notice from the inbox
            kinds = {error.code: error for error in (WaiterTimeoutError, BudgetExceededError)}
            message = f"task {task.id} ended as {task.state}: {task.error.message}"
            raise kinds.get(task.error.code, TaskFailedError)(message, task.error.code, task)
        page, has_exact = await self._read(task.id, 0, MAX_OUTPUT_BYTES, typed=output_type not in (None, str))
        text = (await self._payload(task.id))["exact_result"] if has_exact else page.text
        return parse_result(task, text, output_type, is_exact=has_exact)

    async def output(
        self,
        task_id: Task | str,
        *,
        offset: int = 0,
        limit: int | None = None,
        max_chars: int | None = None,
        tail: bool | int = False,
        raw: bool = False,
        peek: bool = False,
    ) -> Page:
        """Returns a page of an ended task's result, or with `raw` of its whole output.

        The page has `limit` characters, and no more than `max_chars`; with neither, 16,000. `tail=True` gives the last
        page, and `tail=N` the last N characters.

        Reading starts the result's retention, unless it is a `peek`.
        """
        sizes = [size for size in (limit, max_chars, None if isinstance(tail, bool) else tail) if size is not None]
        if not all(isinstance(number, int) for number in (offset, *sizes)) or offset < 0 or min(sizes, default=1) < 1:
            raise InvalidInputError("offset must be a whole number from 0, and limit, max_chars and tail from 1")
        count = min(*sizes, MAX_OUTPUT_BYTES) if sizes else PAGE_CHARS
        offset = -count if tail else min(offset, MAX_OUTPUT_BYTES)  # Redis counts a negative one from the end
        return (await self._read(id_of(task_id), offset, count, raw=raw, peek=peek))[0]

    async def _read(self, task_id: str, offset: int, count: int, **flags: bool) -> tuple[Page, bool]:
        """Returns a page of an output, and with the flag `typed` whether the result has an exact form."""
        fields = {"id": task_id, **flags}
        parts, first = [], None
        while first is None or count > 0:
            wanted = min(count, _CHARS_PER_READ)
            reply = await self._store.call_with("read", {**fields, "offset": offset, "count": wanted})
            first = first or reply
            parts.append("".join(reply["texts"])[reply["skip"] : reply["skip"] + wanted])
            offset = reply["offset"] + wanted
            count = min(count - wanted, reply["total"] - offset)
        text, total, file = "".join(parts), first["total"], first.get("file")
        end = first["offset"] + len(text)
        file = file if file and file_stamp(file) == first.get("stamp") else None
        return Page(text, total, end if end < total else None, first["had_fence"], file), bool(first.get("has_exact"))

    async def patch(self, task_id: Task | str) -> bytes:
        """Returns what an ended task changed in its checkout, for `git apply`. It is empty if that is nothing."""
        task = await self.get(task_id)
        deadline = time.monotonic() + _LAST_PATCH_SECONDS
        while task.ended and task.worker and time.monotonic() < deadline:  # a stopped task's worker still saves it
            task = await self.wait(task)
        if not task.ended or task.worker:
            raise StillRunningError(f"task {task.id!r} has not stopped yet")
        if task.error and task.error.code == "patch_too_large":
            raise LimitError(f"task {task.id!r} has no patch: {task.error.message}")
        _, found = await self._store.send("read_patch", [task.id], binary=True)
        if not found:
            why = "it ended before it worked in a checkout" if task.error else "only a subagent with a `repo` makes one"
            raise InvalidInputError(f"task {task.id!r} has no patch: {why}")
        return zlib.decompress(found[0])

    async def _payload(self, task_id: str) -> dict[str, str]:
        """Returns the whole `prompt`, and if the task has them its `cwd`, and its `schema` and `inputs` as JSON."""
        return decode.payload((await self._store.call("payload", task_id))["texts"])

    async def stream(self, task_id: Task | str, *, after: str | None = None) -> AsyncGenerator[StreamEvent, None]:
        """Yields the task's text and tool calls as they happen, from its start or from `after` an event's id."""
        for resend_text in (False, True):
            with suppress(DivergedError):
                async with aclosing(self._replay(id_of(task_id), Stream(after, resend_text=resend_text))) as events:
                    async for event in events:
                        yield event
                return
            yield StreamEvent("0-0", "reset")

    async def _replay(self, task_id: str, view: Stream) -> AsyncGenerator[StreamEvent, None]:
        """Passes a task's marks, and then its output, through `view`. It reads on only as its events are taken."""

        async def page_at(offset: int) -> str:
            return (await self.output(task_id, offset=offset, limit=_CHARS_PER_EVENT, raw=True, peek=True)).text

        marks = _MarkReader(self._store, task_id, follow=True)
        async with aclosing(self._changes(task_id)) as changes:
            async for task in changes:
                async for mark in marks.unread():
                    for event in view.read(mark):
                        yield event
                if not task.ended:
                    view.caught_up()
        async for event in view.end(task, page_at):
            yield event

    async def transcript(self, task_id: Task | str) -> list[TranscriptEntry]:
        """Returns what the task has done so far: its prompt, and each model call, tool call, message and approval."""
        task = await self.get(task_id)
        view = Transcript(task, (await self._payload(task.id))["prompt"])
        async for mark in _MarkReader(self._store, task.id, follow=False).unread():
            view.read(mark)
        if not task.worker:
            view.abandon_open_steps()
        return view.entries

    async def _follow_transcript(self, task: Task) -> AsyncGenerator[TranscriptEntry, None]:
        """Yields each entry of the transcript once it is complete, until the task has ended."""
        view = Transcript(task, (await self._payload(task.id))["prompt"])
        marks = _MarkReader(self._store, task.id, follow=True)
        yield view.entries[0]
        async with aclosing(self._changes(task.id)) as changes:
            async for _ in changes:
                async for mark in marks.unread():
                    for entry in view.read(mark):
                        yield entry
        for entry in view.abandon_open_steps():
            yield entry

    # Steering

    async def cancel(self, task_id: Task | str) -> Task:
        """Stops the task and all its descendants. A task that has ended stays as it is."""
        await self._cancel_nowait(id_of(task_id))
        return await self.wait(task_id)

    async def _cancel_nowait(self, task_id: str) -> None:
        """Cancels the task, and does not wait for its worker to let go of it."""
        await self._store.call("cancel", task_id)
        await self._store.run_deferred()

    async def interrupt(self, task_id: Task | str) -> Task:
        """Stops the turn and keeps the conversation, which `send` wakes."""
        await self._store.call("interrupt", id_of(task_id))
        await self._store.run_deferred()
        return await self.wait(task_id)

    async def retry(self, task_id: Task | str) -> Task:
        """Starts a new task with the same prompt, options and inputs, which goes on from where this one had got to.

        Asking again returns the same new task. A batch runs what it is missing again, under its own id.
        """
        return decode.task(await self._store.call("retry", id_of(task_id)))

    async def send(
        self,
        task_id: Task | str,
        text: str,
        *,
        sender: Claim | None = None,
        message_id: str | None = None,
        answers: bool = True,
        wakes: bool = True,
    ) -> Task:
        """Gives a message to a live task, or if it `wakes`, to an ended one's session. Returns the task that gets it.

        If it `answers`, a producer's message also answers an open question, but only one whose number is 1.
        """
        answers = answers and not sender
        fields = {"to": id_of(task_id), "text": text, "id": message_id or new_id(), "answers": answers, "wakes": wakes}
        try:
            return decode.task(await self._store.call_with("send", fields | as_parent(sender)))
        except StoreFullError:
            if answers:  # Redis takes an answer at its maxmemory too, so that the task which asked can finish
                with suppress(ConflictError):
                    return await self.answer(id_of(task_id), text)
            raise

    async def messages(self, task_id: Task | str) -> list[SentMessage]:
        """Returns the latest 100 messages that a task was sent, each with what became of it."""
        replies = [await self._store.call("messages", id_of(task_id))]
        while "cursor" in replies[-1]:
            replies.append(await self._store.call("messages", id_of(task_id), replies[-1]["cursor"]))
        found = (each for reply in replies for each in zip(reply["texts"], reply["fates"], strict=True))
        return [SentMessage(text=text, **fate) for text, fate in found]

    # Approvals and questions

    async def approvals(self, *, parent: str | None = None, limit: int = 100, offset: int = 0) -> list[Approval]:
        """Lists the tool calls and questions that wait for a person, oldest first: all, or those of one request."""
        check_limit(limit)
        if not isinstance(offset, int) or not 0 <= offset < 2**31:
            raise InvalidInputError(f"offset must be a whole number from 0, not {offset!r}")
        found: list[Approval] = []
        after = None
        while len(found) < limit:
            start = {"after": after} if after else {"offset": offset}
            reply = await self._store.call_with("approvals", {"request": parent, **start})
            found += [Approval(**fields) for fields in reply["approvals"]]
            if (after := reply.get("after")) is None:
                break
        return found[:limit]

    async def approve(self, task: Task | Approval | str, *, number: int | None = None) -> Task:
        """Lets one tool call run: the one that the Approval, the Task as it was read, or `number` names.

        A bare id stands for number 1. So repeating an approval never approves a later call unseen.
        """
        return await self._decide(task, number, "approved")

    async def answer(self, task: Task | Approval | str, text: str, *, number: int | None = None) -> Task:
        """Answers one question, which is named as for `approve`. Raises ConflictError if it no longer waits."""
        return await self._decide(task, number, "answered", text)

    async def deny(self, task: Task | Approval | str, reason: str = "", *, number: int | None = None) -> Task:
        """Refuses one tool call or declines one question, which is named as for `approve`. The task gets the reason."""
        return await self._decide(task, number, "denied", reason)

    async def _decision(self, task_id: str, number: int) -> Decision:
        """Returns what has become of one of a task's approvals or questions."""
        return Decision(**await self._store.call("decision", task_id, number))

    async def _decide(
        self, task: Task | Approval | str, number: int | None, state: str, text: str | None = None
    ) -> Task:
        shown = task.approval if isinstance(task, Task) else task
        if number is None and isinstance(shown, Approval):
            number = shown.number
        task_id = task.task_id if isinstance(task, Approval) else id_of(task)
        fields = {"id": task_id, "number": number, "state": state, "text": text}
        return decode.task(await self._store.call_with("decide", fields))


class _MarkReader:
    """Reads the marks of a task's transcript, each once. To `follow` tells its worker that someone is watching."""

    def __init__(self, store: Store, task_id: str, *, follow: bool) -> None:
        self._store, self._task_id, self._flags = store, task_id, ["follow"] if follow else []
        self._cursor = 0

    async def unread(self) -> AsyncIterator[Mark]:
        more = True
        while more:
            reply = await self._store.call("read_record", self._task_id, self._cursor, *self._flags)
            self._cursor, more = self._cursor + len(reply["texts"]), reply["more"]
            for batch in reply["texts"]:
                for mark in from_json(batch):
                    yield mark
