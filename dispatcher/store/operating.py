"""What an operator and the sweeper do: settings, looking inside, and clean-up."""

from __future__ import annotations

import json
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dispatcher.config import FleetConfig, Published
from dispatcher.errors import DispatchError, UnavailableError
from dispatcher.store import decode
from dispatcher.store.base import Functions
from dispatcher.types import Event, RequestUsage, State, Status, Task

_IDS_A_CALL = 200


class StoredConfig(NamedTuple):
    revision: str
    config: FleetConfig


class Counter(NamedTuple):
    """For the histograms `wait_ms` and `run_ms`, `label` is "sum" or the bound of one bucket, not cumulative."""

    name: str
    model: str
    label: str
    value: int


class Operating(Functions):
    async def settings(self, *, unless: str = "") -> StoredConfig | None:
        """None if there are none, or if they are still at the revision `unless`."""
        reply = await self._call("settings", unless)
        if not reply:
            return None
        published = Published.model_validate_json(reply["published"])
        return StoredConfig(reply["revision"], FleetConfig(published, json.loads(reply["live"])))

    async def configure(
        self, change: Callable[[FleetConfig | None], FleetConfig], *, worker: str | None = None
    ) -> tuple[StoredConfig, bool]:
        """Atomically stores `change(what is stored)`. Returns what is stored then, and whether that is the change.

        A starting `worker` takes its lease in the same step, and changes nothing while another worker is alive.
        """
        while True:
            stored = await self.settings()
            config = change(stored.config if stored else None)
            revision = secrets.token_hex(8)
            fields = None if stored and config is stored.config else _fields(config)
            call = {"over": stored and stored.revision, "revision": revision, "fields": fields, "worker": worker}
            verdict = await self._call_with("configure", call)
            if stored and verdict != "stale" and (verdict == "not_alone" or not fields):
                return stored, verdict == "done"
            if verdict == "done":
                return StoredConfig(revision, config), True

    async def status(self) -> Status:
        return decode.status(await self._call("status"))

    async def list_tasks(
        self,
        *,
        limit: int,
        parent: str | None = None,
        nested: bool = False,
        state: State | None = None,
    ) -> list[Task]:
        """Newest first."""
        found: list[Task] = []
        ask = {"parent": parent, "nested": nested, "state": state}
        while len(found) < limit:
            reply = await self._call_with("list", {**ask, "limit": limit - len(found)})
            found += map(decode.task, reply["tasks"])
            if "before" not in reply:
                break
            ask["before"] = reply["before"]
        return found[:limit]

    async def describe(self, task_ids: Sequence[str]) -> list[Task]:
        """Those of the tasks that exist."""
        return [decode.task(each) for ids in _pages(task_ids) for each in await self._call("describe", *ids)]

    async def glance(self) -> tuple[list[Task], list[RequestUsage]]:
        """A bounded sample of what runs, waits and has just ended, with its ancestors and its requests."""
        reply = await self._call("glance")
        return [*map(decode.task, reply["tasks"])], [*map(decode.request_usage, reply["requests"])]

    async def claimed_ids(self) -> list[str]:
        """Every task that a worker holds: running, parked or stopping."""
        workers = await self.link.send("ZRANGE", self.keys.workers, 0, -1)
        return [each for worker in workers for each in await self.link.send("SMEMBERS", self.keys.held(worker))]

    async def queue_head(self, model: str, count: int) -> list[str]:
        return list(await self._call("queue", model, count))

    async def counters(self) -> list[Counter]:
        fields = dict(await self._call("counters"))
        return sorted(Counter._make((*field.split("\t"), int(value))) for field, value in fields.items())

    async def events(self, after: str | None = None, count: int = 200) -> list[Event]:
        """The latest transitions after the entry `after`, oldest first."""
        entries = await self.link.send(
            "XREVRANGE", self.keys.events, "+", f"({after}" if after else "-", "COUNT", count
        )
        rows = [(entry, decode.pairs(flat)) for entry, flat in reversed(entries)]
        return [Event(entry, fields["event"], fields["task"], fields["parent"]) for entry, fields in rows]

    async def server_info(self) -> dict[str, str]:
        """The fields of INFO. Empty if this user may not ask."""
        try:
            text = await self.link.send("INFO")
        except UnavailableError:
            raise
        except DispatchError:
            return {}
        return dict(line.split(":", 1) for line in text.splitlines() if ":" in line)

    async def audit(self, *, mend: bool) -> list[str]:
        """Checks every slot holder and counter, and returns a line for each fault."""
        return [finding async for finding in self._sweep_holders("audit", mend=mend)]

    async def sample_budgets(self) -> list[str]:
        """Cancels the running tasks whose budget has been passed, and returns their ids."""
        return [task_id async for task_id in self._sweep_holders("sample")]

    async def _sweep_holders(self, function: str, **options: Any) -> AsyncIterator[str]:
        for model in await self._call("models"):
            cursor = None
            while cursor != "0":
                reply = await self._call_with(function, {"model": model, "cursor": cursor or "0", **options})
                cursor = reply["cursor"]
                for finding in reply["findings"]:
                    yield finding

    async def supervise(self) -> int:
        """Tells each parent that is due about its long-running children. Returns how many were told."""
        groups: dict[str, list[str]] = {}
        for page in _pages(await self.claimed_ids()):
            for supervisor, ids in dict(await self._call_with("supervision_due", {"ids": page})).items():
                groups.setdefault(supervisor, []).extend(ids)
        return sum([await self._call_with("supervise", {"ids": ids[:_IDS_A_CALL]}) for ids in groups.values()])

    async def forget(self) -> None:
        """Deletes all that is past its retention."""
        await self._repeat("forget")

    async def orphans(self, sidecar_names: Sequence[str]) -> list[str]:
        pages = _pages(sidecar_names)
        return [name for page in pages for name in await self._call_with("orphans", {"names": page})]


def _pages(items: Sequence[str]) -> Iterator[Sequence[str]]:
    return (items[start : start + _IDS_A_CALL] for start in range(0, len(items), _IDS_A_CALL))


def _fields(config: FleetConfig) -> dict[str, str]:
    values = {**config.stored(), "live": config.live}
    return {name: json.dumps(value) for name, value in values.items()} | {
        "published": config.published.model_dump_json()
    }
