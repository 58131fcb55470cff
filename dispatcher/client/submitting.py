"""The verbs that start tasks."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, Unpack, overload

from dispatcher.client import tasks
from dispatcher.client.base import Client
from dispatcher.client.inputs import with_inputs
from dispatcher.client.specs import Prompt, TaskOptions, TaskSpec, parent_id
from dispatcher.support.traces import producing
from dispatcher.support.waits import best_effort
from dispatcher.types import Parent, Task

T = TypeVar("T")


async def dispatch(
    self: Client,
    subagent: str,
    prompt: Prompt,
    *,
    parent: Parent,
    output_type: Any = None,
    wait_for_room: bool = True,
    **options: Unpack[TaskOptions],
) -> Task:
    """Submits a background task. When the queue is full it waits for room, and in the end raises QueueFullError."""
    spec = await TaskSpec.of(subagent, prompt, options, output_type)
    return await submit(self, spec, parent, wait_for_room=wait_for_room)


@overload
async def run(
    self: Client, subagent: str, prompt: Prompt, *, parent: str, output_type: type[T], **options: Unpack[TaskOptions]
) -> T: ...
@overload
async def run(
    self: Client,
    subagent: str,
    prompt: Prompt,
    *,
    parent: str,
    output_type: None = None,
    **options: Unpack[TaskOptions],
) -> str: ...
async def run(
    self: Client, subagent: str, prompt: Prompt, *, parent: str, output_type: Any = None, **options: Unpack[TaskOptions]
) -> Any:
    """Runs a task in the sync lane and returns its whole result. A caller that gives up cancels the task."""
    task = await run_to_end(self, await TaskSpec.of(subagent, prompt, options, output_type), parent)
    return await tasks.result(self, task, output_type=output_type)


async def run_to_end(
    client: Client, spec: TaskSpec, parent: str, meanwhile: Callable[[Task], Awaitable[None]] | None = None
) -> Task:
    """As `run`, but gives the ended task. `meanwhile` is awaited once the task has been accepted."""
    try:
        task = await submit(client, spec, parent, sync=True)
        if meanwhile:
            await meanwhile(task)
        return await tasks.wait(client, task)
    except asyncio.CancelledError:
        async with best_effort():
            await tasks.stop(client, spec.id)
        raise


async def submit(
    client: Client, spec: TaskSpec, parent: Parent, *, sync: bool = False, wait_for_room: bool = False
) -> Task:
    """The store gives the sync lane to top-level callers alone."""
    store = client._store
    with producing(spec.fields["subagent"], spec.id) as trace:
        once = partial(store.tasks.submit, parent, spec.fields | {"trace": trace, "sync": sync or None})
        if spec.sources:
            once = partial(with_inputs, store, spec.sources, once)
        if not wait_for_room:
            return await once()
        return await client._backpressure.submit(parent_id(parent), once)
