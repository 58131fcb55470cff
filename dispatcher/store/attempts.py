"""The calls that a worker makes for a task that it has claimed. Redis checks the claim on each."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic_core import to_json

from dispatcher.limits import PAGE_CHARS
from dispatcher.results.notices import News, read_notice
from dispatcher.results.transcript import Mark
from dispatcher.store import decode
from dispatcher.store.functions import Part, as_bytes, as_claim, encode
from dispatcher.store.link import Argument
from dispatcher.types import Changes, Claim, Task

_CHUNKS_AN_UPLOAD = 16


@dataclass(frozen=True, slots=True)
class Mail:
    messages: list[str]
    notices: list[News]
    live_children: int


@dataclass(frozen=True, slots=True)
class CheckpointReply:
    saves: int  # how many checkpoints the task has made
    is_idle: bool  # it has nothing to read, and no child to wait for


@dataclass(frozen=True, slots=True)
class Answer:
    """The state of an approval or a question that a task has put to a person."""

    state: Literal["open", "approved", "denied", "answered", "timed_out", "unattended", "has_mail"]
    is_new: bool  # this call opened the request
    wait_ms: int  # until the request times out
    text: str = ""  # the answer to a question, or the reason for a denial


class MarkBatch(NamedTuple):
    claim: Claim
    number: int  # counts up within an attempt, so that a batch that is sent again is stored once
    marks: list[Mark]


class PackedPatch(NamedTuple):
    """A patch as Redis stores it."""

    changes: Changes
    compressed: bytes

    @classmethod
    def of(cls, commit: str, patch: bytes) -> PackedPatch:
        files = len(set(re.findall(rb"^diff --git .*", patch, re.MULTILINE)))
        return cls(Changes(commit, files, len(patch)), zlib.compress(patch, 1))

    def as_arguments(self) -> tuple[Argument, ...]:
        return "changes", to_json(self.changes), "patch[]", self.compressed  # a list is not held to a prompt's limit


class Attempts(Part):
    async def store_output(self, claim: Claim, result: str, raw: str | None) -> dict[str, Any]:
        """Returns the fields for `Outcome.output`: a short output itself, or the size of a long one, which it uploads.

        `raw` is the whole output, if the result is only a part of that.
        """
        lists = {"result": result} if raw is None else {"result": result, "raw": raw}
        sizes = {"chars": len(result)} if raw is None else {"chars": len(result), "raw_chars": len(raw)}
        if max(sizes.values()) <= PAGE_CHARS:
            return {**lists, **sizes}
        for name, text in lists.items():
            for start in range(0, len(text), _CHUNKS_AN_UPLOAD * PAGE_CHARS):
                end = min(start + _CHUNKS_AN_UPLOAD * PAGE_CHARS, len(text))
                chunks = (text[at : at + PAGE_CHARS] for at in range(start, end, PAGE_CHARS))
                await self._redis.call("upload", *claim, name, start // PAGE_CHARS, *chunks)
        return {"uploaded": True, **sizes}

    async def append_marks(self, batches: Sequence[MarkBatch]) -> set[str]:
        """Appends marks to the tasks' transcripts. Returns the ids of the tasks that someone is watching."""
        arguments: list[Argument] = []
        for claim, number, marks in batches:
            arguments += claim.task_id, claim.token, number, to_json(marks)
        return set(await self._redis.call("record", *arguments))

    async def time_out(self, claim: Claim, code: str, message: str) -> None:
        await self._call("time_out", claim, code=code, message=message)

    async def reach(self, claim: Claim, task_id: str) -> Task:
        """Returns another task, if the claimed one may read or stop it. Otherwise raises NotFoundError."""
        return decode.task(await self._call("reach", claim, target=task_id))

    async def begin_wait(self, claim: Claim, task_id: str) -> Task:
        """Notes a wait for another task, and returns that task. Raises InvalidInputError if it would deadlock."""
        return decode.task(await self._call("begin_wait", claim, target=task_id))

    async def give_up_wait(self, claim: Claim, task_id: str) -> None:
        await self._call("give_up_wait", claim, target=task_id)

    async def park(self, claim: Claim) -> None:
        await self._call("park", claim)

    async def set_aside(self, claim: Claim) -> None:
        """Notes what a parked task waits for before it is handed back, so that it stays blocked until then."""
        await self._call("set_aside", claim)

    async def resume(self, claim: Claim) -> bool:
        """Asks for a slot again, and says whether the task has one."""
        return bool(await self._call("resume", claim))

    async def checkpoint(
        self, claim: Claim, fields: Mapping[str, Any], patch: PackedPatch | None = None
    ) -> CheckpointReply:
        """Saves progress in one step: any of the fields that the Redis function `checkpoint` takes."""
        entries = [part for entry in fields.get("entries", ()) for part in ("entries[]", as_bytes(entry))]
        more = patch.as_arguments() if patch else ()
        short = {**as_claim(claim), **fields, "entries": None}
        return CheckpointReply(**await self._redis.call_with("checkpoint", short, *entries, *more))

    async def open_checkout(self, claim: Claim, repo: str, head: str | None = None) -> tuple[str, bytes]:
        """Returns the commit and the patch that a checkout starts from. With no `head` to offer, there may be none."""
        arguments = [encode({**as_claim(claim), "repo": repo, "head": head})]
        reply, found = await self._redis.send("open_checkout", arguments, binary=True)
        return dict(json.loads(reply)).get("commit", ""), zlib.decompress(found[0]) if found else b""

    async def position(self, claim: Claim) -> list[str]:
        """Returns the parts of the position in the journal that the task's checkpoint saved."""
        parts: list[str] = []
        while True:
            reply = await self._call("position", claim, skipped=len(parts))
            parts += reply["texts"]
            if not reply["more"]:
                return parts

    async def read_step(self, claim: Claim, step_id: str) -> str | None:
        """Returns the saved result of a step, or None if it has not finished."""
        return next(iter((await self._call("read_step", claim, step=step_id))["texts"]), None)

    async def save_step(self, claim: Claim, step_id: str, text: str, reads: Mapping[str, int]) -> bool:
        """Saves a step's result, and returns whether the journal had room for it."""
        return bool(await self._call("save_step", claim, step=step_id, text=text, reads=reads))

    async def begin_sleep(self, claim: Claim, ids: Sequence[str], ms: int, reads: Mapping[str, int]) -> tuple[int, int]:
        """Returns when a sleep ends and how many ms are left of it. An earlier attempt may have begun it."""
        reply = await self._call("begin_sleep", claim, ids=ids, ms=ms, reads=reads)
        return reply["wake_at"], reply["left_ms"]

    async def history(self, session: str) -> list[str]:
        """Returns the entries of a session's conversation."""
        return list(await self._redis.link.send("LRANGE", self._redis.keys.history(session), 0, -1, extra_seconds=30))

    async def keep_answer(self, claim: Claim, answer_id: str, answer: bytes) -> bool:
        """Keeps a model's answer for replay, and returns whether the journal had room for it."""
        return bool(await self._redis.call("keep_answer", *claim, answer_id, answer))

    async def read_answer(self, claim: Claim, answer_id: str) -> bytes | None:
        _, found = await self._redis.send("read_answer", (*claim, answer_id), binary=True)
        return next(iter(found), None)

    async def mail(self, claim: Claim, mail_read: int, inbox_read: int, heard: Container[str] = ()) -> Mail:
        """Returns the messages after the first `mail_read`, and the notices after the first `inbox_read`.

        A supervision notice leaves out the children in `heard`, which have ended since, unless it has no others.
        """
        messages: list[str] = []
        reply: decode.Fields = {"cursor": mail_read}
        while "cursor" in reply:
            reply = await self._call("mail", claim, mail_read=reply["cursor"], inbox_read=inbox_read)
            messages += reply["texts"]
        notices = []
        for fields in map(json.loads, reply["notices"]):
            if live := [each for each in json.loads(fields.get("children", "[]")) if each["task_id"] not in heard]:
                fields |= {"task_id": live[0]["task_id"], "children": json.dumps(live)}
            notices.append(News(**read_notice(fields)))
        return Mail(messages, notices, reply["children"])

    async def ask_person(self, claim: Claim, key: str, request: Mapping[str, object], *, use: bool = False) -> Answer:
        """Opens a request to a person, unless one exists under `key`, and returns its state.

        `request` has `timeout_ms`, and `tool`, `arguments` and `digest`, or else `question`. `use` uses up an approval.
        """
        return Answer(**await self._call("ask_person", claim, key=key, use=use, **request))

    async def withdraw_request(self, claim: Claim, key: str) -> None:
        await self._call("withdraw_request", claim, key=key)

    async def _call(self, function: str, claim: Claim, **fields: object) -> Any:
        return await self._redis.call_with(function, {**as_claim(claim), **fields})
