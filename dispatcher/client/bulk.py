"""Submitting many tasks at once."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from functools import partial
from itertools import islice
from typing import Any, Unpack

from pydantic import BaseModel

from dispatcher.client.base import Client
from dispatcher.client.inputs import with_inputs
from dispatcher.client.specs import Prompt, TaskOptions, TaskSpec, parent_id, prompt_text
from dispatcher.errors import DispatchError, InvalidInputError, QueueFullError, UnavailableError
from dispatcher.limits import MAX_ID_CHARS, MAX_ITEMS, MAX_PROMPT_BYTES, MIB
from dispatcher.store import Store
from dispatcher.support.traces import producing
from dispatcher.types import Parent, Task

_PROMPTS_A_CALL = 500
_BYTES_A_CALL = MIB
_FEWEST_OFFERED = 8


async def dispatch_many(
    self: Client,
    subagent: str,
    prompts: Iterable[Prompt],
    *,
    parent: Parent,
    output_type: Any = None,
    wait_for_room: bool = True,
    **options: Unpack[TaskOptions],
) -> list[Task]:
    """Submits a background task for each prompt, in order. The options are those of `dispatch`, and apply to all.

    The tasks' ids are `task_id` and "-0", "-1" and so on. The same call again submits only those that are missing.
    If a task is refused, those before it stay accepted, and the error has them in `accepted`.
    """
    texts = _encoded(prompts)
    spec = await TaskSpec.of(subagent, "", options, output_type)
    if texts and len(f"{spec.id}-{len(texts) - 1}") > MAX_ID_CHARS:
        raise InvalidInputError(f"task_id and the last task's number must fit in {MAX_ID_CHARS} characters")
    submission = _Submission(self._store, parent, spec, texts)
    once = partial(with_inputs, self._store, spec.sources, submission.offer_next)
    try:
        with producing(spec.fields["subagent"]) as trace:
            spec.fields["trace"] = trace
            while submission.count < len(texts):
                await (self._backpressure.submit(parent_id(parent), once) if wait_for_room else once())
    except DispatchError as error:
        raise submission.interrupted_by(error) from None
    return submission.accepted()


class _Submission:
    def __init__(self, store: Store, parent: Parent, spec: TaskSpec, prompts: list[bytes]) -> None:
        self.count = 0  # of the accepted tasks
        self._tasks: list[Task] = []
        self._unbuilt: Iterator[Task] = iter(())
        self._store, self._parent, self._spec, self._prompts = store, parent, spec, prompts
        self._offered = _PROMPTS_A_CALL

    async def offer_next(self) -> None:
        """Offers twice as many as the last call took, so that a queue with little room is not sent hundreds."""
        first, prompts, size = self.count, list[bytes](), 0
        for prompt in self._prompts[first : first + self._offered]:
            if (size := size + len(prompt)) > _BYTES_A_CALL and prompts:
                break
            prompts.append(prompt)
        # The last reply is turned into tasks once this call is on its way, while Redis works on it.
        building = asyncio.get_running_loop().call_later(0.001, self.accepted)
        try:
            count, tasks = await self._store.tasks.submit_many(self._parent, self._spec.fields, first, prompts)
        except QueueFullError:
            self._offered = _FEWEST_OFFERED
            raise
        finally:
            building.cancel()
        self.accepted()
        self.count, self._unbuilt = self.count + count, tasks
        self._offered = min(max(2 * count, _FEWEST_OFFERED), _PROMPTS_A_CALL)

    def accepted(self) -> list[Task]:
        self._tasks += self._unbuilt
        return self._tasks

    def interrupted_by(self, error: DispatchError) -> DispatchError:
        """A copy, since a broken connection gives all of a client's calls the same error."""
        error = copy(error)
        error.accepted = self.accepted()
        if self.count or isinstance(error, UnavailableError):
            progress = f"{self.count:,} of {len(self._prompts):,} were accepted"
            error.args = (f"{error}; {progress}, and the same call with task_id={self._spec.id!r} submits the rest",)
        return error


def _encoded(prompts: Iterable[Prompt]) -> list[bytes]:
    """Checks every prompt, so that a bad one is found before the first task is stored."""
    if isinstance(prompts, str | bytes | Mapping | BaseModel) or not isinstance(prompts, Iterable):
        raise InvalidInputError(f"prompts must be a list, not {type(prompts).__name__}")
    encoded: list[bytes] = []
    for prompt in islice(prompts, MAX_ITEMS + 1):
        try:
            text = prompt if type(prompt) is str else prompt_text(prompt)
            if not isinstance(text, str):
                raise InvalidInputError(f"it must be text, a mapping, a list or a model, not {type(prompt).__name__}")
            if len(data := text.encode()) > MAX_PROMPT_BYTES:
                raise InvalidInputError(f"it is over the limit of {MAX_PROMPT_BYTES // MIB} MiB; send it as inputs")
        except (InvalidInputError, UnicodeEncodeError) as error:
            raise InvalidInputError(f"prompt {len(encoded)}: {error}") from None
        encoded.append(data)
    if len(encoded) > MAX_ITEMS:
        raise InvalidInputError(f"one call takes at most {MAX_ITEMS:,} prompts")
    return encoded
