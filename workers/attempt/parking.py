"""Lets a running task wait without a slot, for other tasks, for messages or for a person, and tracks its progress."""

from __future__ import annotations

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic_core import to_json

from dispatcher.context import in_spend
from dispatcher.errors import InvalidInputError
from dispatcher.limits import KIB, MAX_MESSAGE_BYTES
from dispatcher.store import Store
from dispatcher.store.attempts import Answer, Mail
from dispatcher.store.signals import Watch
from dispatcher.store.workers import Job
from dispatcher.support.text import encodable
from dispatcher.support.values import as_received
from dispatcher.support.waits import best_effort
from dispatcher.types import Activity, Claim
from workers.attempt.host import Capacity, LiveSettings, Resource
from workers.transcript import TranscriptWriter

_LAST_OUTPUT_CHARS = 300
MAX_ARGUMENT_BYTES = 256 * KIB  # of a call to approve: every list and notice shows the arguments whole

_REFUSALS = {
    "denied": "a person denied it",
    "timed_out": "nobody answered within approvalTimeoutMs",
    "unattended": "nobody is there to answer",
}


class Parking:
    """Gives up a waiting task's slot and its share of the worker's capacity, so that a tree of tasks cannot deadlock.

    The task is parked while any of its coroutines waits, unless another is making a paid call.
    """

    def __init__(self, store: Store, claim: Claim, capacity: Capacity, live: LiveSettings, progress: Progress) -> None:
        self._store = store
        self._claim = claim
        self._capacity = capacity
        self._live = live
        self._progress = progress
        self._waits = 0
        self._calls = 0
        self._state: Literal["running", "parked", "moving"] = "running"
        self._moves = 0
        self._has_capacity = True
        self.is_frozen = False
        self._mover: asyncio.Task[None] | None = None
        self._watch: Watch | None = None
        self._resources: list[Resource] = []

    @property
    def is_waiting(self) -> bool:
        """Whether the task is parked, or only waits for a model that is down."""
        return not self._has_capacity and not self.is_frozen

    @property
    def position(self) -> tuple[str, int]:
        return self._state, self._moves

    def is_at_odds(self, state: str, before: tuple[str, int] | None) -> bool:
        """Returns whether Redis has the task in another `state`, though it has not moved since it was at `before`."""
        return self.position == before and self._state not in ("moving", state) and not self.is_frozen

    def is_busy(self, sleeps: int) -> bool:
        """Returns whether the task has an open paid call, or waits for anything but that many parked sleeps."""
        return bool(self._calls) or self._waits > sleeps

    @contextmanager
    def keeping(self, resource: Resource) -> Iterator[None]:
        """Counts the task towards the worker's bound on parked programs or threads, if it parks inside the block."""
        self._resources.append(resource)
        try:
            yield
        finally:
            self._resources.remove(resource)

    @asynccontextmanager
    async def parked(self) -> AsyncIterator[None]:
        self.refuse_inside_spend("wait for a task")
        self._waits += 1
        try:
            await self._move()
            with self._progress.waiting():
                yield
        finally:
            self._waits -= 1
            try:
                await self._move()
            except asyncio.CancelledError:
                await self._move()  # get the slot back first: a handler may catch its own timeout and go on
                raise

    @asynccontextmanager
    async def idle(self) -> AsyncIterator[None]:
        """Gives up the worker's capacity but not the slot, so that one model's outage cannot starve other models."""
        had_capacity = self._has_capacity
        self._give_capacity()
        yield
        if had_capacity:
            await self._capacity.take()
            self._has_capacity = True

    def refuse_inside_spend(self, action: str) -> None:
        if self._calls and in_spend.get():
            raise InvalidInputError(f"cannot {action} inside an open `spend`: it could wait for that very reservation")

    async def begin_call(self) -> None:
        """Returns once the task has its slot, which it keeps until every call has ended. Pair with `end_call`."""
        self._calls += 1
        await self._move()

    async def end_call(self) -> None:
        self._calls -= 1
        await self._move()

    def freeze(self) -> None:
        """Keeps a stopped task from parking, and from asking for a slot again."""
        self.is_frozen = True

    def leave_worker(self) -> None:
        """Gives the worker's capacity back for good. A wait that the handler left running does not take it again."""
        self.freeze()
        if self._mover:
            self._mover.cancel()
        self._capacity.parked.remove(self._claim)
        self._give_capacity()

    def _give_capacity(self) -> None:
        if self._has_capacity:
            self._has_capacity = False
            self._capacity.give()

    def _wanted(self) -> str:
        return "parked" if self._waits and not self._calls else "running"

    async def _move(self) -> None:
        """Parks or resumes the task, whichever its open waits and calls require."""
        if self._state == self._wanted() or self.is_frozen:
            return
        # Move in a separate asyncio task, so that a caller's timeout cannot leave the move half done.
        if self._mover is None or self._mover.done():
            self._mover = asyncio.create_task(self._converge())
            self._mover.add_done_callback(lambda mover: mover.cancelled() or mover.exception())
        elif self._watch:
            self._watch.wake()
        await asyncio.shield(self._mover)

    async def _converge(self) -> None:
        with self._progress.waiting(), self._store.signals.watch("task", self._claim.task_id) as self._watch:
            while self._state != (wanted := self._wanted()):
                self._state, self._moves = "moving", self._moves + 1
                if wanted == "parked":
                    self._give_capacity()
                    await self._store.attempts.park(self._claim)
                    self._state = "parked"
                    resource: Resource = "program" if "program" in self._resources else "thread"
                    await self._capacity.parked.add(self._claim, resource if self._resources else "memory")
                elif await self._store.attempts.resume(self._claim):
                    self._capacity.parked.remove(self._claim)
                    await self._capacity.take()
                    self._has_capacity, self._state = True, "running"
                else:
                    await self._watch.changed(self._live.settings.watchdog_interval_ms / 1000)


class Mailbox:
    """Reads a running task's messages, and the notices about its children.

    What is taken is stored as read only by the next `Attempt.save` or the task's end, so after a crash it comes again.
    """

    def __init__(self, store: Store, job: Job, parking: Parking, live: LiveSettings) -> None:
        self._store = store
        self._claim = job.claim
        self._parking = parking
        self._live = live
        self.messages_taken = job.mail_read
        self.notices_taken = job.inbox_read
        self.heard: set[str] = set()  # the tasks whose end a tool has already reported to the agent

    @cached_property
    def _taking(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def peek(self) -> Mail:
        return await self._store.attempts.mail(self._claim, self.messages_taken, self.notices_taken, self.heard)

    async def take_messages(self, most: int | None = None) -> list[str]:
        async with self._taking:
            messages = (await self.peek()).messages[:most]
            self.messages_taken += len(messages)
            return messages

    async def until(self, ready: Callable[[Mail], object]) -> Mail:
        """Parks the task until `ready` is true of its unread mail, and returns that mail without taking it."""
        with self._store.signals.watch("task", self._claim.task_id) as watch:
            if not ready(mail := await self.peek()):
                async with self._parking.parked():
                    while not ready(mail):
                        await watch.changed(self._live.settings.watchdog_interval_ms / 1000)
                        mail = await self.peek()
        return mail


class Person:
    """Asks a person to approve a tool call or to answer a question, and parks the task meanwhile.

    Redis stores each request under a key that a later attempt derives again, so the request outlives its worker.
    """

    def __init__(
        self, store: Store, claim: Claim, parking: Parking, live: LiveSettings, transcript: TranscriptWriter
    ) -> None:
        self._store = store
        self._claim = claim
        self._parking = parking
        self._live = live
        self._transcript = transcript
        self._turn = asyncio.Lock()  # a task has one request open at a time

    async def request_approval(
        self, call_id: str, tool: str, written: str, validated: object, inputs_folder: Path | None
    ) -> str | None:
        """Returns why the call must not run, or None if it was approved. The approval is then used up.

        `written` are the arguments as the model wrote them, and `validated` as the tool will get them.
        """

        def digest(text: str) -> str:
            """Leaves out the folder of the inputs, which differs in each attempt."""
            text = text.replace(str(inputs_folder), "") if inputs_folder else text
            return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]

        public = json.dumps(json.loads(written or "{}"))  # a secret that the model did not write is the tool's own
        shown = encodable(json.dumps(as_received(validated, public=public), ensure_ascii=False, separators=(",", ":")))
        if len(shown.encode()) > MAX_ARGUMENT_BYTES:
            return f"its arguments are over {MAX_ARGUMENT_BYTES // KIB} KiB, which is too long to approve"
        fields = {"tool": tool, "arguments": shown, "digest": digest(shown)}
        answer = await self._request(digest(f"{call_id}\n{tool}\n{written}"), fields, shown, tool)
        return None if answer.state == "approved" else why_refused(answer)

    async def ask(self, key: str, question: str, **options: object) -> Answer:
        """Returns what came of a question. `options` are those of `ask_person`: `timeout_ms` and `unless_mail`."""
        text = encodable(question) if isinstance(question, str) else ""
        if not text.strip() or len(text.encode()) > MAX_MESSAGE_BYTES:
            raise InvalidInputError(f"a question must be text of 1 to {MAX_MESSAGE_BYTES:,} bytes")
        return await self._request(key, {"question": text, **options}, text, None)

    async def _request(self, key: str, fields: Mapping[str, object], text: str, tool: str | None) -> Answer:
        """Opens the request or finds it again, waits until it is closed, and notes both in the transcript."""
        self._parking.refuse_inside_spend("wait for a person")
        request = {"timeout_ms": self._live.settings.approval_timeout_ms, **fields}
        async with self._turn:
            answer = first = await self._store.attempts.ask_person(self._claim, key, request, use=True)
            if first.is_new:
                self._transcript.approval(text, tool=tool)
            while answer.state == "open":  # a second time, if a failover has lost the decision
                async with self._parking.parked():
                    await self._until_closed(key, request)
                # Use the approval only once the task has a slot again, or a task lost in the queue would waste it.
                answer = await self._store.attempts.ask_person(self._claim, key, request, use=True)
        if first.is_new or first.state == "open" or tool:
            result = answer.text if answer.state == "answered" else ": ".join(filter(None, [answer.state, answer.text]))
            self._transcript.approval(text, tool=tool, result=result)
        return answer

    async def _until_closed(self, key: str, request: Mapping[str, object]) -> None:
        try:
            with self._store.signals.watch("task", self._claim.task_id) as watch:
                while (answer := await self._store.attempts.ask_person(self._claim, key, request)).state == "open":
                    await watch.changed(min(answer.wait_ms, self._live.settings.watchdog_interval_ms) / 1000)
        except asyncio.CancelledError:
            if not self._parking.is_frozen:  # the task's code gave up. If the task was handed back, the request stays
                async with best_effort():
                    await self._store.attempts.withdraw_request(self._claim, key)
            raise


def why_refused(answer: Answer) -> str:
    return _REFUSALS[answer.state] + (f", saying: {answer.text}" if answer.text else "")


class Progress:
    """A task's stale clock, and the activity that others see. The heartbeat sends it to Redis.

    Any thread may call `note`.
    """

    def __init__(self, activity: Activity) -> None:
        self.activity = activity
        self._at = time.monotonic()
        self._discounted = 0.0
        self._waits = 0

    def note(self, text: str | None = None) -> None:
        """Resets the stale clock, and shows `text` as the task's last output."""
        self.reset_clock()
        self.activity.updates += 1
        if text is not None:
            self.activity.last_output = encodable(text[-_LAST_OUTPUT_CHARS:])

    def wrote(self, text: str) -> None:
        self.note(self.activity.last_output + text[-_LAST_OUTPUT_CHARS:])

    def reset_clock(self) -> None:
        self._at, self._discounted = time.monotonic(), 0

    def discount(self, seconds: float) -> None:
        """Takes time off the stale clock, such as time in which the event loop was blocked."""
        self._discounted = min(self._discounted + seconds, self.seconds_since_last())

    def seconds_since_last(self) -> float:
        return time.monotonic() - self._at

    def waiting(self) -> Self:
        """Stops the stale clock for a `with` block, in which the task waits for the dispatcher."""
        return self

    def __enter__(self) -> None:
        self._waits += 1

    def __exit__(self, *_: object) -> None:
        self._waits -= 1
        self.reset_clock()

    def quiet_seconds(self) -> float:
        return 0 if self._waits else self.seconds_since_last() - self._discounted

    def activity_text(self) -> str | None:
        return to_json(self.activity).decode() if self.activity.updates else None
