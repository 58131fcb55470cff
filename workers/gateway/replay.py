"""Keeps each whole answer in the task's journal, and gives it again when a later attempt repeats its request.

An answer's id follows from the request's exact bytes, the step that makes it, and how often that request has been made.
So parallel calls may come in any order, equal requests each get their own answer, and a resumed handler skips the
answers that its checkpoint covers. Redis drops the answers when a task completes or fails (model/journal.lua).
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple, Self

import structlog

from dispatcher.errors import ClaimLostError, DispatchError
from dispatcher.journal import ANSWER_PREFIX, entry_id
from dispatcher.limits import MAX_ANSWER_BYTES, MAX_JOURNAL_ENTRIES, MIB
from dispatcher.store import Store
from workers.attempt.attempt import Attempt

log = structlog.get_logger()

_SLICE_BYTES = MIB  # a long body is compressed in slices, so that the work stops once it is too long to keep


class KeptAnswer(NamedTuple):
    compressed: bytes  # the body, as the client got it
    headers: list[tuple[str, str]]
    charged: list[int]  # input tokens, output tokens, nano-dollars and cached tokens
    after: str | None  # the id of the call before it, unless that one ran beside another call

    @property
    def body(self) -> bytes:
        return zlib.decompress(self.compressed)

    def pack(self) -> bytes:
        return json.dumps(self[1:]).encode() + b"\n" + self.compressed

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        head, _, compressed = packed.partition(b"\n")
        return cls(compressed, *json.loads(head))


class Recording:
    """Compresses an answer's body as it passes, so that an open stream takes little memory."""

    def __init__(self) -> None:
        self._compressor = zlib.compressobj(level=1, wbits=12, memLevel=4)  # it takes 30 KB, and the default 260 KB
        self._compressed = bytearray()

    def add(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE_BYTES):
            if len(self._compressed) <= MAX_ANSWER_BYTES:
                self._compressed += self._compressor.compress(data[start : start + _SLICE_BYTES])

    def finish(self) -> bytes:
        """Returns the compressed body. If that is longer than MAX_ANSWER_BYTES, a part may be missing."""
        return bytes(self._compressed) + self._compressor.flush()


class Replay:
    """Finds and stores a task's kept answers, for one attempt. It is used on the gateway's thread."""

    def __init__(self, store: Store, attempt: Attempt) -> None:
        self._store = store.attempts
        self._attempt = attempt
        self._occurrences = Counter[str]()  # by digest
        self._unanswered: dict[str, list[str]] = {}  # by digest: ids to use again, as when an SDK repeats a failed call
        self._replayed: set[str] = set()
        self._has_gone_live = False
        self._changed_conversations: set[str] = set()  # those at the provider that a live call has added to
        self._open = 0  # calls
        self._lone: CallEntry | None = None  # the open call, if no other has been open during it
        self._last_lone: str | None = None  # the id of the call that ended last, if no other was open during it
        self._has_warned = False

    @contextmanager
    def call(
        self, head: Iterable[object], raw: bytes, step: str | None, conversation: str
    ) -> Iterator[CallEntry | None]:
        """Gives a request its entry for the block, or None if its answer is not to be kept.

        `head` is what decides the answer apart from the body. `step` is the id of the step that makes the call, or ""
        outside any. It is None if the client does not say, and the call then belongs to all the steps that are running.
        """
        attempt = self._attempt
        # The built-in agent and a `program` go on from their conversations, so each request is a new one.
        if attempt.subagent.kind in ("agent", "program") or len(self._occurrences) >= MAX_JOURNAL_ENTRIES:
            yield None
            return
        steps = sorted(attempt.running_steps.copy()) if step is None else [step] if step else []

        def digest() -> str:
            hashed = hashlib.sha256(json.dumps([*head, steps]).encode())
            hashed.update(raw)
            return hashed.hexdigest()

        entry = CallEntry(self, digest, None if self._open else self._last_lone, bool(step), conversation)
        # Hash the request while Redis works on the call's reservation, which goes out in the loop's next turn.
        loop = asyncio.get_running_loop()
        loop.call_soon(loop.call_soon, lambda: entry.id)
        self._lone = None if self._open else entry
        self._open += 1
        try:
            yield entry
        finally:
            if not entry.is_answered:
                self._end(entry, entry.after)
                self._unanswered.setdefault(entry.digest, []).append(entry.id)

    def _end(self, entry: CallEntry, last_answer: str | None) -> None:
        self._open -= 1
        self._last_lone = last_answer if self._lone is entry else None
        self._lone = None

    def _take_id(self, digest: str) -> str:
        if unanswered := self._unanswered.get(digest):
            return unanswered.pop(0)
        while True:
            self._occurrences[digest] += 1
            new = ANSWER_PREFIX + entry_id(digest, self._occurrences[digest])
            if new not in self._attempt.covered_answers:
                return new

    async def _find(self, entry: CallEntry) -> KeptAnswer | None:
        if not self._attempt.job.has_journal or entry.conversation in self._changed_conversations:
            return None
        if not (packed := await self._store.read_answer(self._attempt.claim, entry.id)):
            return None
        kept = KeptAnswer.unpack(packed)
        # In a sequence of calls, every call after one that differs is live. Calls that ran side by side have no order.
        if self._has_gone_live and kept.after and kept.after not in self._replayed:
            return None
        self._replayed.add(entry.id)
        self._note_answered(entry, is_kept=True)
        return kept

    async def _keep(self, entry: CallEntry, answer: KeptAnswer) -> None:
        is_kept, fits = False, len(answer.compressed) <= MAX_ANSWER_BYTES
        try:
            is_kept = fits and await self._store.keep_answer(self._attempt.claim, entry.id, answer.pack())
            if not is_kept:
                self._warn("there is no room for it in the journal")
        except ClaimLostError:
            pass
        except DispatchError as error:
            self._warn(str(error))
        self._has_gone_live = True
        if entry.conversation:
            self._changed_conversations.add(entry.conversation)
        self._note_answered(entry, is_kept=is_kept)

    def _note_answered(self, entry: CallEntry, *, is_kept: bool) -> None:
        """Ends a call just before its client gets the end of the answer, and so before the client's next request."""
        entry.is_answered = True
        self._end(entry, entry.id)
        if is_kept and not entry.is_in_step:  # a step is repeated whole or not at all, whatever a checkpoint covers
            self._attempt.answers.append(entry.id)

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            log.warning("an answer was not kept, so a restart would pay for it again", reason=reason)
        self._has_warned = True


class CallEntry:
    """One model call as an entry of the journal. Its request is hashed when its id is first needed."""

    def __init__(
        self, replay: Replay, digest: Callable[[], str], after: str | None, is_in_step: bool, conversation: str
    ) -> None:
        self.after = after
        self.is_in_step = is_in_step
        self.conversation = conversation
        self.is_answered = False
        self._replay = replay
        self._digest = digest

    @cached_property
    def digest(self) -> str:
        return self._digest()

    @cached_property
    def id(self) -> str:
        return self._replay._take_id(self.digest)

    async def find(self) -> KeptAnswer | None:
        """Returns the answer that an earlier attempt got. A task's first attempt does not ask Redis."""
        return await self._replay._find(self)

    async def keep(self, answer: KeptAnswer) -> None:
        """Stores a live answer. If there is no room for it, the task goes on without."""
        await self._replay._keep(self, answer)
