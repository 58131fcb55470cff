"""Drives a batch: submits each item's next step as the one before it ends, with alike steps in one call.

The driver saves nothing. Step ids follow from the batch, the item and the stage, and Redis lists each step that
ends. So the driver of a later attempt reads that list from its start, and carries on.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, TypeVar

import structlog

from dispatcher.batches import routes_of
from dispatcher.batches.batch import Step, StepFeed, unpack
from dispatcher.batches.stages import Item, render_prompt, shared_chars, stage_passed_whole
from dispatcher.client.specs import StepFields, Submission
from dispatcher.errors import (
    BudgetExceededError,
    ClaimLostError,
    ConfigError,
    DispatchError,
    InvalidInputError,
    NotFoundError,
    StillRunningError,
    StoreFullError,
    TaskFailedError,
)
from dispatcher.limits import MIB
from dispatcher.store.functions import as_bytes, as_parent, refuse_huge
from dispatcher.store.signals import Watch
from dispatcher.store.submissions import encode_options
from dispatcher.support.text import encodable, one_line
from workers.attempt.attempt import Attempt
from workers.attempt.host import Host

log = structlog.get_logger()

_RESUBMIT_SECONDS = 0.25
_MOST_STEPS_A_SECOND = 10_000
_DESCRIPTION_CHARS = 80
_MOST_STEPS, _FEWEST_STEPS = 250, 4  # bounds on how many steps one call may carry
_STEP_ERRORS = InvalidInputError, NotFoundError, ConfigError  # these fail one item, and the batch goes on

T = TypeVar("T")
_Key = tuple[int, int]  # a step to submit, as (-stage, item), so that later stages go first
_Queue = asyncio.PriorityQueue[_Key]


class Runner:
    def __init__(self, host: Host) -> None:
        pass

    async def run(self, attempt: Attempt) -> str:
        open_feed = partial(StepFeed.open, attempt.host.client, attempt.task.id)
        feed = await open_feed()
        channel = feed.batch.request if "behind" in feed.payload else feed.batch.id  # the pages of a `map` share one
        with attempt.store.signals.watch("steps", channel) as watch:
            await attempt.host.capacity.parked.add(attempt.claim, "memory")  # it only waits, as a parked task does
            while not await Driver(attempt, feed, watch).drive():
                log.warning("Redis has lost steps of the batch; reading it again")
                feed = await open_feed()
        attempt.items = feed.done, len(feed.failed)
        summary = f"{feed.done} of {feed.total} items completed"
        if not feed.failed:
            return summary
        first = feed.failed[min(feed.failed)]
        message = f"{summary} and {len(feed.failed)} failed; item {first.item}: {first.message}"
        if all(step.code == BudgetExceededError.code for step in feed.failed.values()):
            raise BudgetExceededError(message)
        raise TaskFailedError.built_in(message, "items_failed")


class Driver:
    def __init__(self, attempt: Attempt, feed: StepFeed, watch: Watch) -> None:
        self._attempt, self._feed, self._watch = attempt, feed, watch
        self._pace = json.loads(feed.payload["pace"])
        self._max_concurrency: int | None = self._pace.pop("max_concurrency", None)
        self._schemas = [None if stage.schema is None else json.dumps(stage.schema) for stage in feed.stages]
        self._prefix = hashlib.sha256(f"{attempt.task.created_at}:{attempt.task.id}".encode()).hexdigest()[:16]
        self._unread = unpack(attempt.store, feed.payload.get("inputs", "[]"))
        self._next_index = 0  # of the first item that has not been taken up
        self._under_way: dict[int, Item] = {}
        self._completed: defaultdict[int, list[Step]] = defaultdict(list)  # of the items that are not over
        self._queues: list[_Queue] = []  # by stage
        self._shared_chars: list[int] = []  # by stage, for the provider's cache
        self._unaccepted: dict[_Key, _NewStep] = {}  # steps that are back in a queue, with their prompts built
        self._enqueued = self._submitted = 0  # steps
        self._stop: DispatchError | None = None  # why no more steps can be submitted

    @property
    def _concurrency(self) -> int:
        return self._max_concurrency or self._feed.enough_for_slots

    async def drive(self) -> bool:
        """Returns True when every item is over, or False if a Redis failover has lost steps that this driver saw.

        If no more steps can be submitted, it waits for the running ones to end, and raises the cause.
        """
        # Each model has one local queue, in which later stages go first. So a full model delays no other.
        stages = self._feed.stages
        routes = await routes_of(self._attempt.host.client, stages)
        self._shared_chars = [route.kind == "agent" and shared_chars(stages, at) for at, route in enumerate(routes)]
        models = [route.model for route in routes]
        queues = {model: _Queue() for model in models}
        self._queues, self._feed.models = [queues[model] for model in models], list(queues)
        async with asyncio.TaskGroup() as group:
            feeders = [group.create_task(self._submit_from(queue)) for queue in queues.values()]
            while not self._stop and await self._advance():
                await self._changed()
            for feeder in feeders:
                feeder.cancel()
        if self._stop:
            while await self._advance() and self._feed.batch.live_children:
                await self._changed()
            if self._feed.stopping:
                await self._attempt.host.client._cancel_nowait(self._attempt.task.id)
            raise self._stop
        counts = self._feed.batch.items
        return not self._under_way and counts is not None and counts.done >= self._feed.done

    async def _changed(self) -> None:
        if (not_taken_up := self._feed.ahead - self._concurrency) > 0:  # earlier pages will leave no room for a while
            await asyncio.sleep(min(not_taken_up / _MOST_STEPS_A_SECOND, _RESUBMIT_SECONDS))
        await self._watch.changed(self._attempt.host.live.settings.watchdog_interval_ms / 1000)

    async def _advance(self) -> bool:
        """Queues each item's next step as its last one ends, and starts new items. Returns whether steps remain."""
        feed, submitted = self._feed, self._submitted
        async for step in feed.read():
            if feed.is_over(step.item):
                self._completed.pop(step.item, None)
                self._under_way.pop(step.item, None)
            else:
                self._completed[step.item].append(step)
                if step.item in self._under_way:
                    self._enqueue(step.item)
        if feed.stopping and not self._stop:
            self._stop = ClaimLostError("the batch was stopped")
            self._watch.wake()
        # In input order, so the items that an earlier attempt had under way are taken up first.
        while len(self._under_way) + feed.ahead < self._concurrency and self._next_index < feed.total:
            index, item = self._next_index, await anext(self._unread)
            self._next_index += 1
            if not feed.is_over(index):
                self._under_way[index] = item
                self._enqueue(index)
        if not self._under_way:
            return self._next_index < feed.total
        # If every step was submitted before the feed was read, and none is live, those still awaited were lost.
        return bool(submitted < self._enqueued or feed.batch.live_children)

    def _next_stage(self, index: int) -> int:
        return len(self._under_way[index].outputs) + len(self._completed.get(index, ()))

    def _enqueue(self, index: int) -> None:
        stage = self._next_stage(index)
        self._enqueued += 1
        self._queues[stage].put_nowait((-stage, index))

    async def _submit_from(self, queue: _Queue) -> None:
        """Submits one model's steps until it is cancelled. Those that a call does not accept go back to the queue."""
        most = _MOST_STEPS
        try:
            while True:
                steps = await self._take_alike(queue, most)
                count = await self._retry_while_full(partial(self._submit, steps))
                self._submitted += count
                for step in steps[count:]:
                    self._unaccepted[step.key] = step
                    queue.put_nowait(step.key)
                # A queue that is nearly full is sent only a few more steps than it last took.
                most = max(2 * count, _FEWEST_STEPS) if count < len(steps) else min(2 * most, _MOST_STEPS)
        except (BudgetExceededError, StoreFullError) as error:
            self._stop = error
            self._watch.wake()

    async def _take_alike(self, queue: _Queue, most: int) -> list[_NewStep]:
        """Waits for a step to submit, and takes those behind it that have the same stage, inputs and folder."""
        steps: list[_NewStep] = []
        size = 0
        while not steps or (len(steps) < most and size < MIB and not queue.empty()):
            key = await queue.get()
            step = self._unaccepted.pop(key, None)
            stage, index = -key[0], key[1]
            # An earlier attempt may have submitted this step, and it may have ended since it was enqueued.
            if index not in self._under_way or self._next_stage(index) != stage:
                self._submitted += 1
            elif steps and not steps[0].is_like(stage, self._under_way[index]):
                queue.put_nowait(key)
                break
            elif step := step or await self._prepare(index, stage):
                if steps and (step.exact or steps[0].exact):  # an exact form is among the options, which a call shares
                    self._unaccepted[key] = step
                    queue.put_nowait(key)
                    break
                steps.append(step)
                size += len(step.prompt)
        return steps

    async def _prepare(self, index: int, number: int) -> _NewStep | None:
        """Builds an item's step for the stage `number`. If its prompt cannot be built, stores the step as failed."""
        stages, item, completed = self._feed.stages, self._under_way[index], [*self._completed.get(index, ())]
        label = item.value if isinstance(item.value, str) else f"item {index}"
        description = encodable(one_line(f"{stages[number].name}: {label[:_DESCRIPTION_CHARS]}"))
        fields = StepFields(item=index, stage=number, last=number + 1 == len(stages), description=description)
        if completed:  # a later step takes the queue position of its item's first step, and goes ahead of newer items
            fields["order"] = completed[0].seq
        try:
            outputs = [*item.outputs, *[await self._feed.output(each) for each in completed]]
            prompt = render_prompt(stages, item.value, outputs)
            refuse_huge("prompt", (prompt,))
            source = next((each for each in completed if each.stage == stage_passed_whole(stages, number)), None)
            exact = await self._feed.exact_output(source) if source else None
            return _NewStep(self._id_of(fields).encode(), as_bytes(prompt), fields, item, exact)
        except _STEP_ERRORS as error:
            await self._retry_while_full(partial(self._refuse, fields, error))
            self._submitted += 1
            return None

    def _id_of(self, step: StepFields) -> str:
        return f"{self._prefix}-{step['item']}-{step['stage']}"

    async def _retry_while_full(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeats a call while Redis is full, but for at most `waiterTtlMs`, since this batch may be what fills it."""
        deadline = None
        while True:
            try:
                return await call()
            except StoreFullError:
                deadline = deadline or time.monotonic() + self._attempt.host.live.settings.waiter_ttl_ms / 1000
                if time.monotonic() > deadline:
                    raise
            except StillRunningError:
                pass  # a worker has yet to let go of this step from the batch's last run, or the batch is stopping
            await asyncio.sleep(_RESUBMIT_SECONDS)

    async def _submit(self, steps: list[_NewStep]) -> int:
        """Submits the first of the steps, and as many more as fit. Returns how many it has dealt with."""
        attempt, first, number = self._attempt, steps[0], steps[0].fields["stage"]

        async def send(options: bytes) -> int:
            accepted = await attempt.store.submissions.submit_list(options, [(step.id, step.prompt) for step in steps])
            if accepted.refusal and not accepted.size:  # after some progress, the next call meets the refusal again
                raise accepted.refusal
            return accepted.size

        try:
            shared: Submission = {
                "subagent": self._feed.stages[number].subagent,
                "schema": self._schemas[number],
                "exact": first.exact,
                "shared_chars": str(self._shared_chars[number] or "") or None,
                "inputs": first.item.inputs or None,
                "cwd": attempt.child_cwd(first.item.cwd),
                "steps": [step.fields for step in steps],
            }
            if first.item.resumes and number == len(first.item.outputs):
                shared["redoes"] = first.item.resumes
            if number == 0 or self._feed.stages[number].prompt.startswith("{item"):  # its prompt is from the table
                shared["decimal_commas"] = self._feed.payload.get("decimal_commas")
            options = encode_options(attempt.claim, shared | self._pace)
            return await attempt.host.client._when_room(attempt.task.parent, partial(send, options), for_ever=True)
        except _STEP_ERRORS as error:
            await self._refuse(first.fields, error)
            return 1

    async def _refuse(self, step: StepFields, error: DispatchError) -> None:
        """Stores a step as failed."""
        fields = {"task_id": self._id_of(step), "subagent": self._feed.stages[step["stage"]].subagent, "step": step}
        refusal = {"code": error.code, "message": encodable(str(error))}
        await self._attempt.store.call_with("refuse_step", {**fields, **as_parent(self._attempt.claim), **refusal})


class _NewStep(NamedTuple):
    """A step that is ready to submit."""

    id: bytes
    prompt: bytes
    fields: StepFields
    item: Item
    exact: str | None  # the prompt's exact form

    @property
    def key(self) -> _Key:
        return -self.fields["stage"], self.fields["item"]

    def is_like(self, stage: int, item: Item) -> bool:
        own = self.fields["stage"], self.item.inputs, self.item.cwd, self.item.resumes
        return (stage, item.inputs, item.cwd, item.resumes) == own
