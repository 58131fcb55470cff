"""Makes steps and sleeps entries of the journal, so that a later attempt gets a step's result and skips a past sleep.

The handler's own code makes its calls in a fixed order, so there a step is known by its name and number. Other
coroutines and threads have no fixed order, so their steps are also known by what they work on. A step can be called
from any thread or event loop, even one that blocks the worker's loop.
"""

from __future__ import annotations

import asyncio
import hashlib
import inspect
import json
import linecache
import math
import threading
import typing
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import is_dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import Path, PurePath
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeVar
from uuid import UUID

from pydantic import BaseModel

from dispatcher.errors import InvalidInputError, TaskFailedError
from dispatcher.journal import Entry, Journal, enclosing_step, entry_id
from dispatcher.limits import MAX_ID_CHARS, MAX_MS, MAX_STEP_BYTES, MIB
from dispatcher.support.values import FieldError, as_received, read_back, write_to_keep
from dispatcher.support.waits import is_async, running_task

T = TypeVar("T")
Pending = Future[T] | asyncio.Future[T]  # a call to Redis that is under way

# Identifies the last step, sleep or child of a coroutine beside the handler's own. It tells such coroutines apart.
_last_step: ContextVar[str] = ContextVar("last_step", default="")
_SCALARS = (str, bytes, int, float)
# A step's sketch is a short digest of a sample of its arguments. It is saved with the result, so that a later attempt
# can notice that results have gone to the wrong calls.
_SKETCH_CHARS = 16


class StepOwner(Protocol):
    """The part of the worker's `Attempt` that steps use."""

    inputs_folder: Path | None
    running_steps: set[str]

    def check(self) -> None: ...
    def read_step(self, step_id: str, *, blocking: bool) -> Pending[str | None]: ...
    def save_step(self, step_id: str, text: str, reads: dict[str, int], *, blocking: bool) -> Pending[None]: ...
    def noting_step(self, name: str) -> AbstractContextManager[None]: ...
    async def sleep(self, sleep: Sleep, reads: dict[str, int], open_entries: Sized) -> int: ...
    async def take_messages(self, most: int | None = None) -> list[str]: ...


class StepCall(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Sleep(NamedTuple):
    ids: list[str]
    ms: int
    may_end_attempt: bool  # false in a tool: the agent's next attempt would think that the call had been lost
    is_alone: bool  # the handler's own code waits for it directly


def current_flow() -> object:
    """Returns the asyncio task that runs the caller, or else its thread."""
    return running_task() or threading.current_thread()


class Steps:
    """The steps of one handler or tool call. `own_flow` is the asyncio task or the thread that runs its function."""

    def __init__(self, attempt: StepOwner, journal: Journal, own_flow: object, *, in_tool: bool) -> None:
        self._attempt = attempt
        self._journal = journal
        self._own_flow = own_flow
        self._failed: dict[str, dict[str, str]] = {}  # an entry's digest -> what the call worked on -> its id
        self._unreturned: dict[str, str] = {}  # by id: results that are being saved, or whose caller was cancelled then
        # Hashes of results, by a call's digest and sketch. `_is_reordered` compares the two.
        self._given: dict[tuple[str, str], int] = {}  # the result that the call got
        self._given_away: dict[tuple[str, str], int] = {}  # the result that was saved for it, and that another call got
        self._in_tool = in_tool
        self._checkpoint: str | None = None  # the latest one, once the handler has resumed from checkpoints
        self._last_id = ""  # of the step or sleep that the handler's own code began last, since that checkpoint
        self._reads: dict[str, int] = {}  # a read's id -> how many messages it took. The next step or sleep saves these
        self._last_read, self._read_count = "", 0

    def begin(self, call: StepCall, *, by_arguments: bool = False) -> Step:
        """Gives a call its id. It does not wait, so steps are numbered in the order that they were called."""
        self._attempt.check()
        if not isinstance(call.name, str) or not 0 < len(call.name) <= MAX_ID_CHARS:
            raise InvalidInputError(f"a step's name must be text of 1 to {MAX_ID_CHARS} characters")
        if not callable(call.function):
            if inspect.iscoroutine(call.function):
                call.function.close()
            raise InvalidInputError(f"step {call.name!r} needs a function and its arguments, not the result of a call")
        while isinstance(bound := call.function, partial):
            call = StepCall(call.name, bound.func, (*bound.args, *call.args), {**bound.keywords, **call.kwargs})
        in_order = current_flow() is self._own_flow
        content: list[object] = ["step", call.name]
        if by_arguments or (not in_order and (call.args or call.kwargs)):
            content.append(self._fingerprint(call.args, call.kwargs))
        elif not in_order:  # a captured list or dict is left out, since other coroutines may be filling it
            scalars = [each for each in _captured(call.function) if isinstance(each, _SCALARS)]
            content += _last_step.get(), self._fingerprint(scalars, {})
        digest, entry = self._journal.digest(content), self._journal.entry()

        def works_on() -> str:
            return "" if by_arguments else self._fingerprint([*call.args, *_captured(call.function)], call.kwargs)

        # A step that is tried again after an exception keeps its id, so that a later attempt finds its result at once.
        if digest in self._failed and (failed := self._failed[digest].pop(works_on(), None)):
            entry.ids.append(failed)
        else:
            entry.next_id(content)

        def note_failure() -> None:
            self._failed.setdefault(digest, {})[works_on()] = entry.ids[0]

        if in_order:
            self._last_id = entry.ids[0]
        parts = [*map(_sketch, [*call.args, *call.kwargs.values(), *_captured(call.function)])]
        sketch = self._fingerprint(parts, {})[:_SKETCH_CHARS] if any(each is not None for each in parts) else ""
        return Step(self, call, entry, note_failure, digest, sketch)

    def note_child(self, entry: Entry) -> None:
        if current_flow() is not self._own_flow:
            _last_step.set(self._journal.digest((_last_step.get(), entry.digest)))

    def _is_reordered(self, digest: str, sketch: str, saved_sketch: str, text: str | None) -> bool:
        """Returns whether two calls that are known only by their order have swapped, and so got wrong results.

        A changed sketch alone is no fault, since an argument may be the time. But a result that was saved for one
        sketch must not go to another call, while the call with that sketch gets a different result or runs again.
        """
        if sketch == saved_sketch or (text is None and not self._given_away):
            return False
        result = self._given[digest, sketch] = hash(text)
        if text is not None:
            self._given_away[digest, saved_sketch] = result
        others = self._given_away.get((digest, sketch), result), self._given.get((digest, saved_sketch), result)
        return others != (result, result)

    def sleep(self, seconds: float, caller: FrameType) -> Callable[[], Coroutine[Any, Any, None]]:
        """Gives a sleep its ids, and returns the function that sleeps, for the worker's loop to call.

        A sleep has no name. It is known both by its length and by the text of the line that calls it, and either finds
        it again: the length may be random, and a deploy may edit the line. Its number alone would not do, since a loop
        that polls can sleep fewer times in a later attempt.
        """
        self._attempt.check()
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds * 1000 <= MAX_MS:
            raise InvalidInputError(
                f"ctx.sleep takes a number of seconds, up to {MAX_MS // 1000:,}, not {seconds!r:.50}"
            )
        ms, flow = math.ceil(max(seconds, 0) * 1000), current_flow()
        line = linecache.getline(caller.f_code.co_filename, caller.f_lineno).strip() or caller.f_lineno
        # After a new checkpoint a sleep is new: a handler that resumes there has left the earlier sleeps behind.
        after = self._checkpoint if flow is self._own_flow else _last_step.get()
        entry = self._journal.entry()
        ids = [entry.next_id(("sleep", after, mark)) for mark in (ms, [caller.f_code.co_name, line])]
        if flow is self._own_flow:
            self._last_id = ids[0]

        async def sleep() -> None:
            is_alone = self._own_flow is (flow if isinstance(flow, threading.Thread) else current_flow())
            with entry:
                wanted = Sleep(ids, ms, not self._in_tool, is_alone)
                wake_at = await self._attempt.sleep(wanted, self._take_reads(), self._journal.open_entries)
            if current_flow() is not self._own_flow:  # of a sleep's facts, only its end is the same in every attempt
                _last_step.set(self._journal.digest((_last_step.get(), wake_at)))

        return sleep

    def note_checkpoint(self, value: Any, *, is_read: bool) -> None:
        if is_read or self._checkpoint is not None:
            self._checkpoint, self._last_id = json.dumps(value), ""

    async def take_messages(self) -> list[str]:
        """Takes the unread messages. If an earlier attempt read here and then saved a step or slept, takes the same.

        Otherwise a newer message would go to a step that has finished, and be lost.
        """
        if enclosing_step.get():
            raise InvalidInputError("read ctx.messages() before a step, not inside it: a later attempt skips the step")
        read_id, saved = entry_id(self._journal.digest(("messages", self._checkpoint, self._last_id)), 1), None
        if read_id != self._last_read:
            self._last_read, self._read_count = read_id, 0
            saved = await asyncio.wrap_future(self._attempt.read_step(read_id, blocking=False))
        messages = await self._attempt.take_messages(None if saved is None else int(saved))
        self._read_count += len(messages)
        self._reads[read_id] = self._read_count
        return messages

    def _take_reads(self) -> dict[str, int]:
        reads, self._reads = self._reads, {}
        return reads

    def _fingerprint(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """Returns a digest of arguments that is the same in every attempt."""
        text = json.dumps(
            [[*map(_as_data, args)], {name: _as_data(each) for name, each in kwargs.items()}], sort_keys=True
        )
        if folder := self._attempt.inputs_folder:  # it differs in each attempt
            text = text.replace(json.dumps(str(folder))[1:-1], "")
        return hashlib.sha256(text.encode()).hexdigest()


class Step:
    """One call of a step, which has its id."""

    def __init__(
        self, steps: Steps, call: StepCall, entry: Entry, on_failure: Callable[[], None], digest: str, sketch: str
    ) -> None:
        self._digest = digest
        self._sketch = sketch
        self._steps = steps
        self._attempt = steps._attempt
        self._call = call
        self._entry = entry
        self._id = entry.ids[0]
        self._on_failure = on_failure
        self._invoke = partial(call.function, *call.args, **call.kwargs)

    async def run(self) -> Any:
        """Returns the saved result, or else runs the function and saves its result. A plain `def` gets a thread."""
        unreturned = self._steps._unreturned
        with self._open():
            text = self._checked(await asyncio.wrap_future(self._attempt.read_step(self._id, blocking=False)))
            if text is None:
                if (text := unreturned.get(self._id)) is None:
                    with self._attempt.noting_step(self._call.name):
                        in_loop = is_async(self._call.function)
                        value = self._invoke() if in_loop else await asyncio.to_thread(self._invoke)
                        text = unreturned[self._id] = self._encode(await value if inspect.isawaitable(value) else value)
                saving = asyncio.wrap_future(self._save(text, blocking=False))
                saving.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio logs it
                await asyncio.shield(saving)  # the work is done, so its result is saved even if the caller is cancelled
            unreturned.pop(self._id, None)
            return self._decode(text)

    def run_blocking(self, wait: Callable[[Awaitable[Any]], Any] | None = None) -> Any:
        """Does the same as `run` in the calling thread. `wait` gets the result of a function that is async."""
        with self._open():
            text = self._checked(self._attempt.read_step(self._id, blocking=True).result())
            if text is None:
                with self._attempt.noting_step(self._call.name):
                    value = self._invoke()
                    text = self._encode(wait(value) if wait and inspect.isawaitable(value) else value)
                self._save(text, blocking=True).result()
            return self._decode(text)

    def _save(self, text: str, *, blocking: bool) -> Pending[None]:
        stored = f"#{self._sketch}{text}" if self._sketch else text
        return self._attempt.save_step(self._id, stored, self._steps._take_reads(), blocking=blocking)

    def _checked(self, stored: str | None) -> str | None:
        """Returns the result in what `_save` stored. Raises TaskFailedError if results have gone to the wrong calls."""
        saved_sketch, text, name = "", stored, self._call.name
        if stored and stored.startswith("#"):
            saved_sketch, text = stored[1 : 1 + _SKETCH_CHARS], stored[1 + _SKETCH_CHARS :]
        if self._sketch and self._steps._is_reordered(self._digest, self._sketch, saved_sketch, text):
            raise TaskFailedError.built_in(
                f"step {name!r} is called in another order than in an earlier attempt, so calls got each other's "
                "results: give each item's step a name of its own",
                "bad_result",
            )
        return text

    @contextmanager
    def _open(self) -> Iterator[None]:
        outer, last = enclosing_step.get(), _last_step.get()
        with self._entry:
            enclosing_step.set(self._id)
            self._attempt.running_steps.add(self._id)
            try:
                yield
            except BaseException:
                self._on_failure()
                _last_step.set(last)  # so that the step has the same id if it is called again
                raise
            finally:
                self._attempt.running_steps.discard(self._id)
                enclosing_step.set(outer)
        if current_flow() is not self._steps._own_flow:
            _last_step.set(self._id)

    def _encode(self, value: Any) -> str:
        """Raises TaskFailedError for a value that cannot be kept. No retry policy then runs the function again."""
        name = self._call.name
        try:
            text = write_to_keep(value, _result_type(self._call.function))
        except FieldError as error:
            raise TaskFailedError.built_in(
                f"the result of step {name!r} cannot be kept: {error}", "bad_result"
            ) from None
        if len(text.encode(errors="replace")) > MAX_STEP_BYTES:
            message = f"the result of step {name!r} is over {MAX_STEP_BYTES // MIB} MiB: return where it is stored"
            raise TaskFailedError.built_in(message, "bad_result")
        return text

    def _decode(self, text: str) -> Any:
        try:
            return read_back(text, _result_type(self._call.function))
        except FieldError as error:
            message = f"the saved result of step {self._call.name!r} does not fit its function's return type: {error}"
            raise TaskFailedError.built_in(message, "bad_result") from None


def _result_type(function: Callable[..., Any]) -> Any:
    """Returns a function's return annotation, or Any if it has none that can be evaluated."""
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    with suppress(Exception):
        holder = type("Holder", (), {"__annotations__": {"it": function.__annotations__["return"]}})
        names = function.__globals__
        return typing.get_type_hints(holder, names, names, include_extras=True)["it"]
    return Any


def _captured(function: Callable[..., Any]) -> list[Any]:
    """Returns the values that a lambda or an inner function has from the code around it."""
    values = [getattr(function, "__self__", None), *(getattr(function, "__defaults__", None) or ())]
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # the variable has no value yet
            values.append(cell.cell_contents)
    return values


def _sketch(value: Any, depth: int = 2) -> Any:
    """Returns enough of a value to tell most items apart, in bounded time. Returns None for what is not data."""
    if isinstance(value, str | bytes):
        return repr((value[:500], value[-500:]))
    if isinstance(value, float | PurePath | UUID | date | Decimal | Enum):
        return str(value)
    if isinstance(value, int):
        return hash(value)
    if is_dataclass(type(value)) or isinstance(value, BaseModel):
        value = getattr(value, "__dict__", None)
    if depth and type(value) in (dict, list, tuple):
        parts = [*islice(value.values() if isinstance(value, dict) else value, 20)]
        return [_sketch(each, depth - 1) for each in parts]
    return None


def _as_data(value: Any) -> Any:
    """Returns an argument as JSON data. One that is not all data, such as a connection, counts only by its type."""
    try:
        return as_received(value, only_data=True)
    except Exception:
        return [type(value).__name__]
