"""What a producer does: submit, read, steer and stop."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dispatcher.errors import InvalidInputError, NotFoundError
from dispatcher.limits import MAX_INPUT_BYTES, MIB, PAGE_CHARS
from dispatcher.store import decode
from dispatcher.store.base import Functions, Parent, as_parent
from dispatcher.types import Claim, RequestUsage, Task

_CHARS_A_READ = 16 * PAGE_CHARS
_BLOB_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Excerpt:
    text: str
    offset: int
    total_chars: int
    had_fence: bool
    file: str | None
    file_stamp: str | None


class Producing(Functions):
    async def submit(self, parent: Parent, fields: Mapping[str, Any]) -> Task:
        """`fields` are those of lua/submit.lua, and must have a `task_id` so that the call can be repeated."""
        return decode.task(await self._call_with("submit", {**fields, **as_parent(parent)}))

    async def get(self, task_id: str) -> Task:
        return decode.task(await self._call("get", task_id))

    async def payload(self, task_id: str) -> dict[str, str]:
        """The whole `prompt`, and if the task has them its `cwd`, and its `schema` and `inputs` as JSON."""
        return dict(await self._call("payload", task_id))

    async def route(self, subagent: str) -> dict[str, str]:
        """The subagent's `id`, `model` and `kind`."""
        return dict(await self._call("route", subagent))

    async def cancel(self, task_id: str) -> None:
        await self._call("cancel", task_id)
        await self.tend()

    async def interrupt(self, task_id: str) -> None:
        await self._call("interrupt", task_id)
        await self.tend()

    async def cancel_request(self, parent: str) -> int:
        live = int(await self._call("cancel_request", parent))
        await self.tend()
        return live

    async def tend(self) -> None:
        """Finishes the follow-up work that was too much for the calls that caused it."""
        await self._repeat("tend")

    async def expire_waiters(self, *awaited: str) -> None:
        await self._repeat("expire", *awaited)

    async def send(self, task_id: str, text: str, message_id: str, sender: Claim | None = None) -> Task:
        fields = {"to": task_id, "text": text, "id": message_id, **as_parent(sender)}
        return decode.task(await self._call_with("send", fields))

    async def read(self, task_id: str, offset: int, count: int, *, raw: bool = False, peek: bool = False) -> Excerpt:
        """Up to `count` characters from `offset`, which counts from the end if it is negative."""
        ask = {"id": task_id, "raw": raw, "peek": peek}
        parts, head = [], None
        while head is None or count > 0:
            wanted = min(count, _CHARS_A_READ)
            page = await self._call_with("read", {**ask, "offset": offset, "count": wanted})
            head = head or page
            parts.append("".join(page["chunks"])[page["skip"] : page["skip"] + wanted])
            offset = page["offset"] + wanted
            count = min(count - wanted, page["total"] - offset)
        text = "".join(parts)
        return Excerpt(text, head["offset"], head["total"], head["had_fence"], head.get("file"), head.get("stamp"))

    async def inbox(self, parent: str, after: str | None) -> list[tuple[str, dict[str, str]]]:
        entries = await self._call("inbox", parent, *([after] if after else []))
        return [(entry, decode.pairs(fields)) for entry, fields in entries]

    async def ack(self, parent: str, entry: str) -> None:
        await self._call("ack", parent, entry)

    async def set_budget(self, parent: str, limits: Mapping[str, int]) -> None:
        await self._call_with("set_budget", {"parent": parent, "limits": limits})

    async def usage(self, parent: str) -> RequestUsage:
        return decode.request_usage(await self._call("usage", parent))

    async def stage(self, content: bytes, needs: Sequence[str] = ()) -> str:
        """Stores the content unless it is there already, and returns its digest. It keeps the blobs that it `needs`."""
        if len(content) > MAX_INPUT_BYTES:
            raise InvalidInputError(f"an input has {len(content)} bytes, and the limit is {MAX_INPUT_BYTES // MIB} MiB")
        digest = hashlib.sha256(content).hexdigest()
        if not await self._call_with("stage", {"digest": digest, "needs": needs}):
            await self.link.send("SET", self.keys.blob(digest), content)
        return digest

    async def blob(self, digest: str) -> bytes:
        content = await self.link.send("GET", self.keys.blob(digest), binary=True, extra_seconds=_BLOB_SECONDS)
        if content is None:
            raise NotFoundError(f"input {digest[:64]!r} is unknown or expired: stage it again")
        return bytes(content)
