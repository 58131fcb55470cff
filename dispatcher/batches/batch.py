"""A batch in Redis: starting it or running it again, following its steps as they end, and reading its results."""

from __future__ import annotations

import asyncio
import hashlib
import json
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sized
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic_core import from_json

from dispatcher.batches import BatchClient, resume, routes_of
from dispatcher.batches.items import attach
from dispatcher.batches.stages import Item, Stage, Stages, each_item, parse_stages
from dispatcher.errors import InvalidInputError, StillRunningError, refuse_unknown
from dispatcher.inputs import Source, with_inputs
from dispatcher.limits import (
    MAX_INPUT_BYTES,
    MAX_INPUTS,
    MAX_ITEMS,
    MAX_MS,
    MAX_OUTPUT_BYTES,
    MAX_PRIORITY,
    MAX_PROMPT_BYTES,
    MIB,
    PAGE_CHARS,
)
from dispatcher.names import BATCH, DELEGATE, subagent_id
from dispatcher.results.schema import schema_text
from dispatcher.store import Store, decode
from dispatcher.store.functions import as_parent
from dispatcher.support.text import read_json, to_text
from dispatcher.support.traces import producing
from dispatcher.types import (
    Changes,
    Claim,
    Input,
    Parent,
    PoolStatus,
    State,
    Status,
    Task,
    TaskError,
    Usage,
    WaitingOn,
    WorkOptions,
)

DEFAULT_CONCURRENCY = 4
_MOST_CONCURRENCY = 10_000  # when it follows the slots; `max_concurrency` may be higher
_PACE_RANGES = {"max_concurrency": (1, 10**13), "priority": (-MAX_PRIORITY, MAX_PRIORITY), "timeout_ms": (1, MAX_MS)}
_TOO_MANY = f"a batch takes at most {MAX_ITEMS:,} items; map takes any number"
_STOPPING_SECONDS = 0.1
_CHUNK_ITEMS = 1000
_CHUNK_BYTES = MIB
_PAST_THE_END = 2**40  # a cursor that lies beyond all of a batch's ended steps
_MOST_CHILDREN = 1000  # a step's cost includes at most this many children of each task below it
_SAMPLED_STEPS = 50  # the newest steps, which are asked what they wait on

Limit = WaitingOn | Literal["max_concurrency", "queue_full", "auto"]


class ItemOptions(WorkOptions, total=False):
    """The options that a batch and `map` share."""

    max_concurrency: Annotated[int | None, "How many items are under way at once. By default it follows the slots."]
    input_field: Annotated[str | list[str] | None, "The items' fields that name files to attach, as `inputs` does."]
    cwd_field: Annotated[str | None, "The items' field that names the folder to work in."]
    keep: Annotated[bool, "Go on from earlier results although their subagent has changed."]
    fresh: Annotated[bool, "Do everything again."]


class BatchOptions(ItemOptions, total=False):
    task_id: str | None
    key: Annotated[str | None, "The whole batch holds this key, as one task would."]
    on_conflict: Literal["queue", "replace"] | None
    rerun: Annotated[bool, "With false, a batch that ended without completing is returned as it is."]


@dataclass(frozen=True, slots=True)
class ItemError:
    index: int
    stage: str | None  # None if the batch ended before the item's next step was submitted
    code: str
    message: str
    task_id: str | None
    answer: str | None = None  # what the step had written, such as JSON that did not fit the schema


@dataclass(slots=True)
class Batch:
    """`results` has each item's last output, in input order, or None. Once it has ended, each None has an error."""

    id: str
    state: State  # "completed" only if every item did
    total: int
    done: int
    failed: int
    error: TaskError | None = None
    waiting_on: Limit | None = None  # the limit that keeps it from going faster
    agents_started: int = 0  # the ended steps of its present run that had started
    results: list[Any] = field(default_factory=list, repr=False)
    errors: list[ItemError] = field(default_factory=list, repr=False)
    costs: list[float] = field(default_factory=list, repr=False)  # of each item's steps, with the tasks below them
    task_ids: list[str | None] = field(default_factory=list, repr=False)  # of each item's last step that has ended

    @property
    def ok(self) -> bool:
        return self.state == "completed"


# Starting a batch


@dataclass(frozen=True, slots=True)
class BatchSpec:
    """A checked batch, of which nothing is stored yet. Call `choose_id`, and then `start` with that id."""

    client: BatchClient
    parent: Parent
    options: BatchOptions
    digest: str  # of its parent and its content
    fields: dict[str, Any]  # as the Redis function `start_batch` takes them
    chunks: list[Source]  # its items

    @classmethod
    async def of(
        cls,
        client: BatchClient,
        items: Iterable[Any],
        stages: Stages,
        parent: Parent,
        options: BatchOptions,
        root: Path = Path(),
        origin: str | None = None,
        *,
        decimal_commas: bool = False,
    ) -> Self:
        """Checks the stages, the items and the options. The paths in `input_field` and `cwd_field` must lie in `root`.

        If the parent is a manual retry, `origin` is the task that first failed, so that both get the same digest.
        `decimal_commas` says that the items are the rows of a table which writes 1,5 for 1.5.
        """
        refuse_unknown(options, BatchOptions.__optional_keys__)
        checked = [await _with_route(client, stage) for stage in parse_stages(stages)]
        stages_text = json.dumps([asdict(stage) for stage in checked], ensure_ascii=False)
        if len(stages_text.encode(errors="replace")) > MAX_PROMPT_BYTES:
            raise InvalidInputError(f"the stages are over {MAX_PROMPT_BYTES // MIB} MiB in all; send text as inputs")
        if isinstance(items, Sized) and len(items) > MAX_ITEMS:
            raise InvalidInputError(_TOO_MANY)
        attached = attach(items, root, options.get("input_field"), options.get("cwd_field"))
        chunks, total = await asyncio.to_thread(_pack, attached, len(checked))
        pointers = [chunk.pointer for chunk in chunks]
        content = {"prompt": stages_text, "inputs": pointers, "total": total, "cwd": options.get("cwd")}
        fields = {name: options.get(name) for name in WorkOptions.__optional_keys__ - _PACE_RANGES.keys()}
        fields |= {name: options.get(name) for name in ("key", "on_conflict")}
        fields["description"] = fields["description"] or f"{total} items: {', '.join(each.name for each in checked)}"
        fields |= (
            content | as_parent(parent) | {"pace": _pace(options), "decimal_commas": "1" if decimal_commas else None}
        )
        return cls(
            client, parent, options, resume.batch_digest(origin or str(fields["parent"]), content), fields, chunks
        )

    async def choose_id(self, call: str | None = None, unfinished: Iterable[str] = ()) -> str:
        """Returns the option `task_id` if it is given, and otherwise what `resume.batch_id` chooses."""
        given, fresh = self.options.get("task_id"), self.options.get("fresh", False)
        if fresh and (call or given is not None):
            raise InvalidInputError("fresh starts a new batch, so it cannot go with a task_id: give a new one instead")
        if given is not None:
            return given
        return await resume.batch_id(self.client, self.digest, call, unfinished, fresh=fresh)

    async def start(self, batch_id: str) -> Task:
        """Starts the batch, joins it if it is live, or runs it again if it had ended without completing."""
        store = self.client._store
        # Asked first: if a reply is lost, the resend's reply can show the failure of the very batch that it started.
        reruns = self.options.get("rerun", True) and any(each.error for each in await self.client._existing([batch_id]))
        with producing(BATCH, batch_id) as trace:
            submit = partial(store.call_with, "start_batch", self.fields | {"task_id": batch_id, "trace": trace})
            batch = decode.task(await with_inputs(store, self.chunks, submit))
        if not (batch.error and reruns):
            return batch
        # A task's batch is not checked: when that task is retried it gets the same children, whatever has changed.
        if not (self.options.get("keep") or isinstance(self.parent, Claim)):
            feed = await StepFeed.open(self.client, batch_id)
            made = [(each.item, each.stage, each.version) async for each in feed.read() if each.state == "completed"]
            if made:
                versions = await resume.LiveVersions.read(self.client, feed.stages)
                choices = "keep=True to keep them and do the rest, or fresh=True to do everything again"
                versions.refuse_outdated(sorted(made), f"of batch {batch_id!r}", choices)
        return await self.run_again(batch)

    async def run_again(self, ended: Task) -> Task:
        """Has an ended batch redo the steps that it did not complete."""
        assert ended.items is not None
        fields = {"id": ended.id, "run": ended.items.run, **as_parent(self.parent)}
        while True:
            try:
                return decode.task(await self.client._store.call_with("reopen", fields))
            except StillRunningError:  # it was cancelled a moment ago, and its worker has yet to let go
                await asyncio.sleep(_STOPPING_SECONDS)


async def _with_route(client: BatchClient, stage: Stage) -> Stage:
    """Resolves the stage's subagent, so that a stage that cannot run is refused before an earlier one is paid for."""
    try:
        if stage.schema is not None:
            schema_text(stage.schema)
        return replace(stage, subagent=(await client._route(subagent_id(stage.subagent or DELEGATE))).id)
    except InvalidInputError as error:
        raise InvalidInputError(f"stage {stage.name!r}: {error}") from None


def _pace(options: BatchOptions) -> str:
    """Returns, as JSON, the options that tell the batch's worker how to submit steps. A rerun may change them."""
    pace = {}
    for name, (least, most) in _PACE_RANGES.items():
        if (value := options.get(name)) is not None:
            if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
                raise InvalidInputError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}")
            pace[name] = value
    return json.dumps(pace)


# A batch's items are stored as its inputs, in chunks, so that its worker has only one chunk in memory at a time.


def _pack(items: Iterable[Item], stages: int) -> tuple[list[Source], int]:
    """Writes the items, one a line, into chunks. Returns the chunks and the number of items."""
    chunks: list[tuple[bytearray, dict[str, Source]]] = []  # the lines, and the inputs that they point to by digest
    total = in_chunk = 0
    for line, sources in each_item(items, partial(_encode, stages=stages)):
        if total == MAX_ITEMS:
            raise InvalidInputError(_TOO_MANY)
        if (
            not chunks
            or in_chunk == _CHUNK_ITEMS
            or len(chunks[-1][0]) + len(line) > _CHUNK_BYTES
            or len(chunks[-1][1]) + len(sources) > MAX_INPUTS
        ):
            if len(chunks) == MAX_INPUTS:
                raise InvalidInputError(f"from item {total} on, the items or their inputs are too many for one batch")
            chunks.append((bytearray(), {}))
            in_chunk = 0
        lines, needs = chunks[-1]
        lines += line
        needs |= {source.pointer.digest: source for source in sources}
        total, in_chunk = total + 1, in_chunk + 1
    return [
        Source(Input("items", hashlib.sha256(lines).hexdigest()), bytes(lines), [*needs.values()])
        for lines, needs in chunks
    ], total


def _encode(item: Item, stages: int) -> tuple[bytes, list[Source]]:
    if len(item.outputs) >= stages:
        raise InvalidInputError("it has an output for every stage already")
    pointers = [(each.name, each.digest) for each in resume.pointers(item)]
    fields = [item.value, pointers, item.cwd, item.outputs, *filter(None, [item.resumes])]
    line = to_text("it", fields).encode() + b"\n"
    if len(line) > MAX_INPUT_BYTES:
        raise InvalidInputError(f"it is over {MAX_INPUT_BYTES // MIB} MiB; pass large text as its inputs")
    return line, item.inputs or []


async def unpack(store: Store, pointers: str) -> AsyncIterator[Item]:
    """Yields the items of a stored batch, whose `inputs` are `pointers`."""
    for pointer in json.loads(pointers):
        for line in (await store.read_blob(pointer["digest"])).splitlines():
            value, inputs, *rest = read_json(line.decode())
            yield Item(value, [Input(*each) for each in inputs], *rest)


# Following a batch


class Step(NamedTuple):
    """An ended step of a batch."""

    id: str
    item: int
    stage: int
    state: State
    run: int  # of its batch, which counts up each time that the batch is run again
    seq: int
    started: bool
    text: str | None  # its result, if that is short and was asked for
    chars: int  # of its result
    code: str | None
    message: str | None
    version: str | None  # of its subagent
    usage: Usage  # without the tasks below it
    duration_ms: int
    has_children: bool
    has_exact: bool  # whether its result has an exact form (dispatcher/support/values.py)
    changes: Changes | None
    ways: list[str]  # with a deadline: the cheaper ways that were open to its calls, of "batch" and "flex"

    @classmethod
    def parse(cls, step_id: str, record: str, text: str | None) -> Self:
        """Converts an entry in the reply of the Redis function `steps`."""
        fields = from_json(record)
        get = fields.get
        return cls(
            step_id,
            fields["item"],
            fields["stage"],
            fields["state"],
            fields["run"],
            fields["seq"],
            "started_at" in fields,
            text,
            get("chars", 0),
            get("error_code"),
            get("error_message"),
            get("version"),
            decode.usage(fields),
            fields["ended_at"] - get("started_at", fields["ended_at"]),
            "has_children" in fields,
            "has_exact" in fields,
            Changes(**from_json(fields["changes"])) if "changes" in fields else None,
            get("ways", "").split(),
        )


class StepFeed:
    """Reads a batch's steps as they end. The batch's worker, `Dispatcher.batch` and `map` all follow it this way."""

    def __init__(self, client: BatchClient, batch: Task, payload: dict[str, str]) -> None:
        self.batch = batch  # as of the last read
        self.payload = payload
        self.stages = [Stage(**stage) for stage in json.loads(payload["prompt"])]
        self.total = batch.items.total if batch.items else 0
        self.done = 0  # items
        self.failed: dict[int, Step] = {}  # by item, in the batch's present run
        self.stopping = False  # whether `stop_steps` was called in the batch's present run
        # For a page of `map`: the unfinished items of earlier pages, minus all items that are in a provider's batch.
        self.ahead = 0
        self.has_deadline = False
        self.models: list[str] = []  # if set, each read also finds how many slots the batch can have on them
        self._slots = 0
        self._client = client
        self._cursor, self._mark = 0, ""
        self._reached = bytearray(self.total)  # the stage after each item's last completed step

    @classmethod
    async def open(cls, client: BatchClient, batch_id: str) -> Self:
        # This reads no step, but returns the batch and refuses any other kind of task.
        head = await client._store.call_with("steps", {"id": batch_id, "cursor": _PAST_THE_END})
        return cls(client, decode.task(head["batch"]), await client._payload(batch_id))

    @property
    def run(self) -> int:
        return self.batch.items.run if self.batch.items else 0

    @property
    def left(self) -> int:
        """How many items are not over."""
        return self.total - self.done - len(self.failed)

    @property
    def enough_for_slots(self) -> int:
        """How many items must be under way so that a step is always ready for the next free slot."""
        return min(max(self._slots * 3 // 2, DEFAULT_CONCURRENCY), _MOST_CONCURRENCY)

    def is_over(self, item: int) -> bool:
        """Says whether an item has completed its last stage, or has failed in the present run."""
        return self._reached[item] == len(self.stages) or item in self.failed

    async def read(self, *, results: bool = False) -> AsyncIterator[Step]:
        """Yields the steps that have ended since the last read, each once, without the failures of earlier runs.

        With `results`, items' last steps come with their text too, and a batch that has ended then counts as read.
        """
        more = True
        while more:
            run, fields = self.run, {"id": self.batch.id, "cursor": self._cursor, "results": results}
            page = await self._client._store.call_with("steps", fields | {"mark": self._mark, "models": self.models})
            self.batch, self._cursor, more = decode.task(page["batch"]), page["cursor"], page["more"]
            self.stopping, self.ahead, self._slots = page["stopping"], page["ahead"], page["slots"]
            self.has_deadline, self._mark = "by" in page["batch"], page["mark"]
            if self.run != run:
                self.failed.clear()
            for step in starmap(Step.parse, page["texts"]):
                if self.is_over(step.item) or step.stage < self._reached[step.item]:
                    continue  # Redis lists a step once for each run in which it ended
                if step.state == "completed":
                    self._reached[step.item] = step.stage + 1
                    self.done += step.stage + 1 == len(self.stages)
                    yield step
                elif step.run == self.run:
                    self.failed[step.item] = step
                    yield step

    async def output(self, step: Step) -> Any:
        """Returns a completed step's result: its text, or the JSON value if its stage has a schema."""
        text = step.text
        if text is None:
            text = (await self._client.output(step.id, limit=MAX_OUTPUT_BYTES)).text
        return text if self.stages[step.stage].schema is None else json.loads(text)

    async def exact_output(self, step: Step) -> str | None:
        """Returns the exact form of a completed step's result, if it has one."""
        return (await self._client._payload(step.id))["exact_result"] if step.has_exact else None

    async def answer(self, step: Step) -> str | None:
        """Returns the first page of what a failed step had written."""
        return (await self._client.output(step.id, limit=PAGE_CHARS)).text if step.chars else None

    async def usage(self, step: Step) -> Usage:
        """Adds up what a step and the tasks below it have used."""
        if not step.has_children:
            return step.usage
        found, parents = [step.usage], [step.id]
        while parents:
            children = await self._client.tasks(child_of=parents.pop(), limit=_MOST_CHILDREN)
            found += [child.usage for child in children]
            parents += [child.id for child in children]
        return Usage(
            sum(each.input_tokens for each in found),
            sum(each.output_tokens for each in found),
            round(sum(each.cost for each in found), 9),
            unconfirmed_cost=round(sum(each.unconfirmed_cost for each in found), 9),
        )

    async def binding_limit(self) -> Limit | None:
        """Names the limit that keeps the batch from going faster."""
        batch, counts = self.batch, self.batch.items
        if batch.state != "running" or counts is None:
            return batch.waiting_on
        steps = await self._client.tasks(child_of=batch.id, limit=_SAMPLED_STEPS)
        reasons = Counter(step.waiting_on for step in steps if step.waiting_on not in (None, "children"))
        status = await self._client.status()
        if any(worker.tasks < worker.max_jobs for worker in status.workers):
            del reasons["worker"]  # a worker has capacity, so those steps are about to be claimed
        models = {route.model for route in await routes_of(self._client, self.stages)}
        pools = [pool for pool in status.pools if pool.model in models]
        if reasons:
            # A step that holds a slot and cannot use it makes others wait for that slot, so its reason is the cause.
            reason = max(reasons, key=lambda reason: (reason not in ("model_full", "parent_cap"), reasons[reason]))
            return await self._limit_behind(reason, pools, status)
        if counts.total - counts.done - counts.failed <= batch.live_children:
            return None
        given = json.loads(self.payload["pace"]).get("max_concurrency")
        if batch.live_children < (given or math.inf) and any(2 * p.waiting >= p.max_queue_depth for p in pools):
            return "queue_full"
        return "max_concurrency" if given else None

    async def _limit_behind(self, reason: WaitingOn, pools: list[PoolStatus], status: Status) -> Limit:
        """Tells whether steps wait for a setting, or because `auto` has met the provider's limit or the workers'."""
        if reason not in ("model_full", "rate_limit") or not all(pool.auto for pool in pools):
            return reason
        if reason == "rate_limit":
            own = map((await self._client.config()).pool, (pool.model for pool in pools))
            return reason if any(pool.requests_per_minute or pool.tokens_per_minute for pool in own) else "auto"
        has_room = sum(pool.parent_slots for pool in pools) < sum(worker.max_jobs for worker in status.workers)
        return "auto" if has_room else "worker"


async def stop_steps(client: BatchClient, batch_id: str) -> int:
    """Lets a batch start no more steps, and cancels those that only wait. Returns how many are still under way."""
    cursor, under_way = "0", 0
    while True:
        reply = await client._store.call_with("stop_batch", {"id": batch_id, "cursor": cursor})
        cursor, under_way = reply["cursor"], under_way + int(reply["under_way"])
        if cursor == "0":
            return under_way


async def read_batch(client: BatchClient, batch_id: str, *, results: bool) -> Batch:
    feed = await StepFeed.open(client, batch_id)
    found = Batch(feed.batch.id, feed.batch.state, feed.total, 0, 0)
    if results:
        found.results, found.costs, found.task_ids = [None] * feed.total, [0.0] * feed.total, [None] * feed.total
        async for step in feed.read(results=True):
            found.agents_started += step.started and step.run == feed.run
            found.costs[step.item] = round(found.costs[step.item] + (await feed.usage(step)).cost, 9)
            found.task_ids[step.item] = step.id
            if step.state == "completed" and feed.is_over(step.item):
                found.results[step.item] = await feed.output(step)
        found.errors = [error async for error in _item_errors(feed)]
    batch, counts = feed.batch, feed.batch.items
    assert counts is not None
    found.state, found.error, found.done = batch.state, batch.error, counts.done
    found.failed = counts.total - counts.done if batch.ended else counts.failed
    found.waiting_on = await feed.binding_limit()
    return found


async def _item_errors(feed: StepFeed) -> AsyncIterator[ItemError]:
    """Yields each failed item's error. An item that the batch's end cut off gets the batch's own error."""
    ending = feed.batch.error
    for index in range(feed.total):
        if step := feed.failed.get(index):
            error = TaskError(step.code or step.state, step.message or "")
            error = ending if ending and error.code == "parent_ended" else error
            stage = feed.stages[step.stage].name
            yield ItemError(index, stage, error.code, error.message, step.id, await feed.answer(step))
        elif ending and not feed.is_over(index):
            yield ItemError(index, None, ending.code, ending.message, None)
