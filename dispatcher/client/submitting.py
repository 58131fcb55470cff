"""The verbs that submit tasks and stage their inputs, and the back-pressure that makes them wait at a full queue."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar, Unpack, cast, overload

from pydantic import BaseModel

from dispatcher.client.specs import Prompt, TaskOptions, TaskSpec, parent_id, parent_or_own, write_prompt
from dispatcher.client.tasks import TaskVerbs
from dispatcher.errors import DispatchError, InvalidInputError, QueueFullError, UnavailableError
from dispatcher.inputs import Inputs, find_sources, upload, with_inputs
from dispatcher.limits import MAX_ID_CHARS, MAX_ITEMS, MAX_PROMPT_BYTES, MIB
from dispatcher.store import Store
from dispatcher.store.functions import as_bytes
from dispatcher.store.submissions import NewTask, encode_options
from dispatcher.support.traces import producing
from dispatcher.support.waits import best_effort
from dispatcher.types import Input, Parent, Task

T = TypeVar("T")

# The bounds on one call of `submit_many`.
_MOST_PROMPTS = 500
_FEWEST_PROMPTS = 8
_MOST_BYTES = MIB


class SubmitVerbs(TaskVerbs):
    async def dispatch(
        self,
        subagent: str,
        prompt: Prompt,
        *,
        parent: Parent | None = None,
        output_type: Any = None,
        wait_for_room: bool = True,
        **options: Unpack[TaskOptions],
    ) -> Task:
        """Submits a background task. At a full queue it waits for room, and in the end raises QueueFullError."""
        spec = await TaskSpec.of(subagent, prompt, options, output_type)
        return await self._submit(spec, parent, wait_for_room=wait_for_room)

    @overload
    async def run(
        self,
        subagent: str,
        prompt: Prompt,
        *,
        parent: str | None = None,
        output_type: type[T],
        **options: Unpack[TaskOptions],
    ) -> T: ...
    @overload
    async def run(
        self,
        subagent: str,
        prompt: Prompt,
        *,
        parent: str | None = None,
        output_type: None = None,
        **options: Unpack[TaskOptions],
    ) -> str: ...
    async def run(
        self,
        subagent: str,
        prompt: Prompt,
        *,
        parent: str | None = None,
        output_type: Any = None,
        **options: Unpack[TaskOptions],
    ) -> Any:
        """Runs a task in the sync lane and returns its whole result. A caller that gives up cancels the task."""
        task = await self._run_to_end(await TaskSpec.of(subagent, prompt, options, output_type), parent)
        return await self.result(task, output_type=output_type)

    async def _run_to_end(
        self, spec: TaskSpec, parent: str | None, meanwhile: Callable[[Task], Awaitable[None]] | None = None
    ) -> Task:
        """Runs a task in the sync lane, and returns it once it has ended. It awaits `meanwhile` after submitting."""
        try:
            task = await self._submit(spec, parent, sync=True)
            if meanwhile:
                await meanwhile(task)
            return await self.wait(task)
        except asyncio.CancelledError:
            async with best_effort():
                await self._cancel_nowait(spec.id)
            raise

    async def _submit(
        self, spec: TaskSpec, parent: Parent | None, *, sync: bool = False, wait_for_room: bool = False
    ) -> Task:
        """Submits a task with its trace and its inputs. Redis gives the `sync` lane only to a top-level task."""
        parent = parent_or_own(parent, spec.id)
        with producing(spec.fields["subagent"], spec.id) as trace:
            fields = spec.fields | {"trace": trace, "sync": sync or None} if trace or sync else spec.fields
            submit: Callable[..., Awaitable[Task]] = partial(self._store.submissions.submit, parent, fields)
            if spec.sources:
                submit = partial(with_inputs, self._store, spec.sources, submit)
            return await (self._when_room(parent_id(parent), submit) if wait_for_room else submit())

    async def dispatch_many(
        self,
        subagent: str,
        prompts: Iterable[Prompt],
        *,
        parent: Parent | None = None,
        output_type: Any = None,
        wait_for_room: bool = True,
        **options: Unpack[TaskOptions],
    ) -> list[Task]:
        """Submits a background task for each prompt, in order. The options are those of `dispatch`, and apply to all.

        Without a `parent`, the tasks are one new request.
        The tasks' ids are `task_id` and "-0", "-1" and so on. The same call again submits only those that are missing.
        If a task is refused, those before it stay accepted, and the error has them in `accepted`.
        """
        texts, exact_forms = _encode_prompts(prompts)
        spec = await TaskSpec.of(subagent, "", options, output_type)
        if texts and len(f"{spec.id}-{len(texts) - 1}") > MAX_ID_CHARS:
            raise InvalidInputError(f"task_id and the last task's number must fit in {MAX_ID_CHARS} characters")
        parent = parent_or_own(parent, spec.id)
        bulk = _BulkSubmission(self._store, parent, spec, texts, exact_forms)
        submit = partial(with_inputs, self._store, spec.sources, bulk.submit_next)
        try:
            with producing(spec.fields["subagent"]) as trace:
                spec.fields["trace"] = trace
                while bulk.count < len(texts):
                    await (self._when_room(parent_id(parent), submit) if wait_for_room else submit())
        except DispatchError as error:
            raise bulk.with_progress(error) from None
        return bulk.accepted()

    # Inputs

    async def stage(self, inputs: Inputs, *, tenant: str | None = None) -> list[Input]:
        """Stores inputs now, and returns pointers that any number of tasks can take as their `inputs`.

        Those of a `tenant` are erased with it, even if no task has taken them.
        """
        return await self._stage(inputs, tenant=tenant)

    async def _stage(self, inputs: Inputs, **owner: str | None) -> list[Input]:
        sources = await asyncio.to_thread(find_sources, inputs)
        await upload(self._store, [source for source in sources if source.content is not None], **owner)
        return [source.pointer for source in sources]

    async def _stage_manifest(self, sources: Inputs, tenant: str | None, request: str, task: str | None) -> str:
        """Stores inputs and a list of them, and returns its digest. Redis keeps the inputs as long as the list."""
        owner = {"tenant": tenant, "request": request, "task": task}
        inputs = await self._stage(sources, **owner)
        listing = json.dumps([[each.name, each.digest] for each in inputs])
        manifest = listing if tenant is None else f"{tenant}\n{listing}"
        return await self._store.stage_blob(manifest.encode(), [each.digest for each in inputs], **owner)

    async def _read_manifest(self, digest: str, tenant: str | None) -> list[Input] | None:
        """Returns the list that `_stage_manifest` stored for this tenant, or None for any other blob."""
        owner, _, listing = (await self._store.read_blob(digest)).rpartition(b"\n")
        # A user's file can look like a manifest, but Redis knows of no inputs that it needs.
        if owner != (tenant or "").encode() or not await self._store.call("staged_needs", digest):
            return None
        try:
            return [Input(*each) for each in json.loads(listing)]
        except ValueError:  # a chunk of a batch's items needs inputs too
            return None

    # Back-pressure

    @cached_property
    def _lines(self) -> dict[tuple[Store, str, str, bool], _Line]:
        """The calls that wait for room, by event loop's store, model, queue, and whether they wait for ever."""
        return {}

    async def _when_room(self, parent: str, submit: Callable[[], Awaitable[T]], *, for_ever: bool = False) -> T:
        """Calls `submit` until its queue has room.

        Unless it waits `for_ever`, it raises QueueFullError once the queue has stood still for too many tries.
        """
        try:
            return await submit()
        except QueueFullError as error:
            refusal = error
        accepted: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        call, queue = _WaitingCall(parent, submit, accepted), _FullQueue(**refusal.queue)
        # Batches wait for ever, and are refused at half the depth. In a shared line they would block the other calls.
        key = self._store, refusal.model, queue.name, for_ever
        if key not in self._lines:
            self._lines[key] = _Line(self._store, refusal.model, queue.name)
        line = self._lines[key]
        line.calls[call] = None
        try:
            tries = stalled_tries = 0
            while for_ever or queue.patient or stalled_tries < queue.max_retries:
                delay = min(refusal.retry_after * 2 ** min(tries, 40), queue.max_delay)
                await asyncio.wait([accepted], timeout=delay / 1000)
                refusal = await call.try_again() or refusal
                if accepted.done():
                    return accepted.result()
                before, queue = queue, _FullQueue(**refusal.queue)
                tries += 1
                stalled_tries = 0 if before.patient or queue.left != before.left else stalled_tries + 1
            raise refusal
        finally:
            accepted.cancel()
            if call.last_try:  # it could be uploading inputs, and would then submit the task after all
                call.last_try.cancel()
            del line.calls[call]
            if not line.calls:
                for listener in self._lines.pop(key).listeners:
                    listener.cancel()


class _FullQueue(NamedTuple):
    """The queue that refused a task, as lua/scheduling/queues.lua describes it."""

    name: str  # a model has one queue for each tenant's top-level tasks, and one for each running task's children
    slot_free: bool
    left: int  # how many waiters have ever left the model's queues. A change shows that they move
    patient: bool  # do not give up: the task belongs to a tree that has started, or the model is paused or down
    max_delay: int
    max_retries: int


@dataclass(eq=False)
class _WaitingCall:
    """A submission that a full queue has refused. `accepted` gets its reply, or any error but QueueFullError."""

    parent: str
    submit: Callable[[], Awaitable[Any]]
    accepted: asyncio.Future[Any]
    last_try: asyncio.Future[Any] | None = None
    trying: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def try_again(self) -> QueueFullError | None:
        """Submits once more, and returns the refusal if the queue is still full."""
        # One try at a time. Otherwise one that a signal began could succeed after the caller was told that it failed.
        async with self.trying:
            if self.accepted.done():
                return None
            self.last_try = asyncio.ensure_future(self.submit())
            try:
                reply = await self.last_try
            except asyncio.CancelledError:
                if cast("asyncio.Task[Any]", asyncio.current_task()).cancelling():
                    raise  # else only the try was cancelled, because its caller gave up
            except QueueFullError as refusal:
                return refusal
            except Exception as error:
                self.fail(error)
            else:
                if not self.accepted.done():
                    self.accepted.set_result(reply)
            return None

    def fail(self, error: Exception) -> None:
        if not self.accepted.done():
            self.accepted.set_exception(error)


class _Line:
    """The calls that wait for room in one queue.

    When room appears, they try in the order that they came, and only until the queue is full again. Letting them all
    try would cost a thousand waiting calls a million refusals.
    """

    def __init__(self, store: Store, model: str, queue: str) -> None:
        self.calls: dict[_WaitingCall, None] = {}  # an ordered set
        self._trying = asyncio.Lock()
        # The first signal says that a slot is free, and the second that a waiter has left this queue.
        self.listeners = [asyncio.create_task(self._listen(store, each)) for each in (model, f"{model}\t{queue}")]

    async def _listen(self, store: Store, subject: str) -> None:
        try:
            with store.signals.watch("room", subject) as watch:
                while True:
                    await watch.changed()
                    async with self._trying:
                        await self._try_in_order()
        except Exception as error:
            for call in self.calls:
                call.fail(error)

    async def _try_in_order(self) -> None:
        parents_at_cap: set[str] = set()
        for call in list(self.calls):
            if call.parent not in parents_at_cap and (refusal := await call.try_again()):
                # With a slot free, it is this parent's cap that stops the task, and another parent's task may start.
                if not _FullQueue(**refusal.queue).slot_free:
                    return
                parents_at_cap.add(call.parent)


class _BulkSubmission:
    """The progress of one `dispatch_many`."""

    def __init__(
        self, store: Store, parent: Parent, spec: TaskSpec, prompts: list[bytes], exact: dict[int, str]
    ) -> None:
        self.count = 0  # of the accepted tasks
        self._tasks: list[Task] = []
        self._undecoded: Iterator[Task] = iter(())
        self._store, self._parent, self._spec, self._prompts = store, parent, spec, prompts
        self._exact_forms = exact  # by the prompt's number
        self._next_size = _MOST_PROMPTS

    async def submit_next(self) -> None:
        """Sends the next prompts: twice as many as were last accepted, so a nearly full queue is not sent hundreds."""
        prefix, tasks, size = as_bytes(self._spec.id), list[NewTask](), 0
        exact = self._exact_forms.get(self.count)  # it travels among the options, which a call's tasks share
        for number, prompt in enumerate(self._prompts[self.count : self.count + self._next_size], self.count):
            if ((size := size + len(prompt)) > _MOST_BYTES and tasks) or self._exact_forms.get(number) != exact:
                break
            tasks.append((b"%b-%d" % (prefix, number), prompt))
        # Decode the previous reply once this call is on its way, while Redis works on it.
        decoding = asyncio.get_running_loop().call_soon(self.accepted)
        try:
            options = encode_options(self._parent, self._spec.fields | {"exact": exact})
            reply = await self._store.submissions.submit_list(options, tasks)
        finally:
            decoding.cancel()
        self.accepted()
        self.count, self._undecoded = self.count + reply.size, reply.tasks
        self._next_size = min(max(2 * reply.size, _FEWEST_PROMPTS), _MOST_PROMPTS)
        if reply.refusal and not reply.size:  # after some progress, the next call meets the refusal again
            raise reply.refusal

    def accepted(self) -> list[Task]:
        self._tasks += self._undecoded
        return self._tasks

    def with_progress(self, error: DispatchError) -> DispatchError:
        """Returns a copy of the error that says what was accepted. A broken connection gives all calls one error."""
        error = copy(error)
        error.accepted = self.accepted()
        if self.count or isinstance(error, UnavailableError):
            progress = f"{self.count:,} of {len(self._prompts):,} were accepted"
            error.args = (f"{error}; {progress}, and the same call with task_id={self._spec.id!r} submits the rest",)
        return error


def _encode_prompts(prompts: Iterable[Prompt]) -> tuple[list[bytes], dict[int, str]]:
    """Returns the prompts' texts, and their exact forms by number. A bad one is found before any task is stored."""
    if isinstance(prompts, str | bytes | Mapping | BaseModel) or not isinstance(prompts, Iterable):
        raise InvalidInputError(f"prompts must be a list, not {type(prompts).__name__}")
    encoded, exact_forms = list[bytes](), dict[int, str]()
    for prompt in islice(prompts, MAX_ITEMS + 1):
        try:
            text, exact, _ = (prompt, None, None) if type(prompt) is str else write_prompt(prompt)
            if exact:
                exact_forms[len(encoded)] = exact
            if not isinstance(text, str):
                raise InvalidInputError(f"it must be text, a mapping, a list or a model, not {type(prompt).__name__}")
            if len(data := text.encode()) > MAX_PROMPT_BYTES:
                raise InvalidInputError(f"it is over the limit of {MAX_PROMPT_BYTES // MIB} MiB; send it as inputs")
        except (InvalidInputError, UnicodeEncodeError) as error:
            raise InvalidInputError(f"prompt {len(encoded)}: {error}") from None
        encoded.append(data)
    if len(encoded) > MAX_ITEMS:
        raise InvalidInputError(f"one call takes at most {MAX_ITEMS:,} prompts")
    return encoded, exact_forms
