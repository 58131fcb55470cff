"""Gives each call that must happen only once, such as starting a child, an id that every later attempt derives again.

Such a call is an entry of the task's journal. Its id is a digest of the task's origin, the call's content, and how
often the task has made a call with that content. Redis knows the id, so a repeated call gets the first one's outcome:
the same child, the same answer, a message that is not sent again. A new kind of entry needs only content of its own.

A handler that resumes from a checkpoint does not repeat its earlier calls. So a checkpoint saves a position, the ids of
the entries that it covers, and reading the checkpoint makes later calls skip those ids.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import threading
from collections import Counter
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any, Protocol, Self

from dispatcher.errors import LimitError
from dispatcher.limits import MAX_JOURNAL_ENTRIES
from dispatcher.support.text import derived_id
from dispatcher.support.waits import running_task

# The id of the step that the caller runs in. Entries inside a step are counted apart, as a later attempt skips them.
enclosing_step: ContextVar[str] = ContextVar("enclosing_step", default="")

ANSWER_PREFIX = "m"  # only the id of a model's answer starts so. Answers do not count towards MAX_JOURNAL_ENTRIES


class JournalOwner(Protocol):
    """The part of the worker's `Attempt` that a journal uses."""

    checkpoint: str | None
    answers: list[str]  # the gateway appends the id of each model's answer that it gives and keeps
    covered_answers: Collection[str]

    @property
    def origin(self) -> tuple[str, int]: ...
    @property
    def runner(self) -> object: ...
    async def save(self, checkpoint: str, *, parts: int, new_part: str | None) -> object: ...
    async def read_position(self) -> list[str]: ...


class Journal:
    """One attempt's view of the journal. `scope` keeps apart the entries of different tool calls in one task."""

    def __init__(self, attempt: JournalOwner, scope: str | None) -> None:
        self._attempt = attempt
        self._scope = [] if scope is None else [scope]
        self.open_entries: set[Entry] = set()  # the calls that are under way
        self._occurrences: Counter[str] = Counter()  # by digest
        self._taken: set[str] = set()  # the ids that this attempt has used, or that its checkpoint covers
        self._refused: dict[str, list[str]] = {}  # by digest: ids to use again, since Redis stored nothing for them
        self._under_way: dict[asyncio.Task[Any], list[str]] = {}  # ids that are not covered yet: see `_finish`
        self._covered: list[str] = []  # the position: the ids that the next checkpoint covers
        self._saved = 0  # how many of those Redis has
        self._parts = 0  # Redis stores the position in parts, so that a save sends only what is new
        self._knows_position = attempt.checkpoint is None
        self._lock = asyncio.Lock()
        self._numbering = threading.Lock()  # steps take their ids in any thread

    def entry(self) -> Entry:
        return Entry(self)

    def digest(self, content: object) -> str:
        """Returns the digest of a call's content. Its exact form is part of the stored format."""
        enclosing = filter(None, [enclosing_step.get()])
        text = json.dumps([*self._attempt.origin, content, *self._scope, *enclosing], default=str)
        return hashlib.sha256(text.encode()).hexdigest()

    async def resume(self) -> None:
        """Moves to the position of the last checkpoint, unless this attempt has read or saved one already."""
        async with self._lock:
            if self._knows_position:
                return
            parts = await self._attempt.read_position()
            stored = " ".join(parts).split()
            self._attempt.covered_answers = answers = {each for each in stored if each.startswith(ANSWER_PREFIX)}
            self._taken.update(set(stored) - answers)
            self._covered = list(dict.fromkeys(stored + self._covered))
            self._saved, self._parts, self._knows_position = len(set(stored)), len(parts), True

    async def save(self, checkpoint: str) -> None:
        """Saves a checkpoint together with the position that the caller has reached."""
        for coroutine in [each for each in list(self._under_way) if each.done() or each is asyncio.current_task()]:
            self._cover(coroutine)
        answers = self._attempt.answers[:]  # the gateway's thread may append meanwhile
        del self._attempt.answers[: len(answers)]
        self._covered += answers
        end = len(self._covered)
        async with self._lock:
            new_part = " ".join(self._covered[self._saved : end]) or None
            parts = self._parts + bool(new_part)
            await self._attempt.save(checkpoint, parts=parts, new_part=new_part)
            self._saved, self._parts, self._knows_position = max(end, self._saved), parts, True

    def _take_id(self, digest: str) -> str:
        if refused := self._refused.get(digest):
            return refused.pop(0)
        while True:
            self._occurrences[digest] += 1
            if (new := entry_id(digest, self._occurrences[digest])) not in self._taken:
                break
        if len(self._taken) >= MAX_JOURNAL_ENTRIES:
            raise LimitError(
                f"a task has at most {MAX_JOURNAL_ENTRIES:,} children, messages and questions, counting its steps and "
                "sleeps too: give many items to a batch, or split the work among children"
            )
        self._taken.add(new)
        return new

    def _finish(self, entry: Entry) -> None:
        """Notes that a call has returned.

        A coroutine beside the handler's own may be halfway through an item, which a resumed handler starts again. Its
        calls are therefore covered only once it saves a checkpoint itself, ends, or repeats a call, as a loop does.
        """
        if not entry.ids:
            return
        if (coroutine := running_task()) is None:
            self._covered += entry.ids
            return
        if coroutine is self._attempt.runner or self._occurrences[entry.digest] > 1:
            self._cover(coroutine)
            self._covered += entry.ids
            return
        if coroutine not in self._under_way:
            coroutine.add_done_callback(self._cover)  # or the journal would keep the coroutine and its result alive
        self._under_way.setdefault(coroutine, []).extend(entry.ids)

    def _cover(self, coroutine: asyncio.Task[Any]) -> None:
        self._covered += self._under_way.pop(coroutine, ())


class Entry:
    """The ids of one call on `ctx`. A call takes a further id if the work under its last one has to be done anew.

    Make the call inside a `with` block. Only a checkpoint after the block covers it, so an open call is found again.
    """

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.digest = ""
        self.ids: list[str] = []

    def __enter__(self) -> Self:
        self.journal.open_entries.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.journal.open_entries.discard(self)
        self.journal._finish(self)

    def next_id(self, content: object) -> str:
        """Returns the id of the next call with this content. Raises LimitError if the journal is full."""
        self.digest = self.journal.digest(content)
        with self.journal._numbering:
            self.ids.append(self.journal._take_id(self.digest))
        return self.ids[-1]

    def give_back_id(self) -> None:
        """Leaves the last id to the next call with this content, since Redis has refused this call.

        A later attempt that is not refused then finds the outcome of that next call.
        """
        if self.ids:
            self.journal._refused.setdefault(self.digest, []).append(self.ids.pop())


def entry_id(digest: str, occurrence: int) -> str:
    return derived_id(f"{digest}:{occurrence}")
