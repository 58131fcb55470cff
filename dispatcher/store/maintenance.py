"""The work of the sweeper: expiry, audits, supervision notices and clean-up."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from typing import Any

from dispatcher.store.functions import IDS_A_CALL, Part, pages


class Maintenance(Part):
    async def expire_waiters(self, *awaited: str) -> None:
        await self._redis.repeat("expire", *awaited)

    async def run_due(self) -> float | None:
        """Does all that is due. Returns the seconds until more is, or None if nothing waits for a time."""
        while (reply := await self._redis.call("run_due")) is not False:
            if reply:
                return float(reply) / 1000
        return None

    async def audit(self, *, repair: bool) -> list[str]:
        """Checks every slot holder and counter, and returns a line for each fault."""
        return [finding async for finding in self._sweep_holders("audit", repair=repair)]

    async def take_faults(self) -> list[str]:
        """The errors that Redis functions have met and survived since the last call, oldest first."""
        return list(await self._redis.call("take_faults"))

    async def sample_budgets(self) -> list[str]:
        """Cancels the running tasks whose budget has been passed, and returns their ids."""
        return [task_id async for task_id in self._sweep_holders("sample")]

    async def _sweep_holders(self, function: str, **options: Any) -> AsyncIterator[str]:
        for model in await self._redis.call("models"):
            cursor = None
            while cursor != "0":
                reply = await self._redis.call_with(function, {"model": model, "cursor": cursor or "0", **options})
                cursor = reply["cursor"]
                for finding in reply["findings"]:
                    yield finding

    async def supervise(self) -> int:
        """Tells each parent that is due about its long-running children. Returns how many were told."""
        groups: dict[str, list[str]] = {}
        for page in pages(await self.claimed_ids()):
            for supervisor, ids in dict(await self._redis.call_with("supervision_due", {"ids": page})).items():
                groups.setdefault(supervisor, []).extend(ids)
        return sum([await self._redis.call_with("supervise", {"ids": ids[:IDS_A_CALL]}) for ids in groups.values()])

    async def claimed_ids(self) -> list[str]:
        """Every task that a worker holds: running, parked or stopping."""
        workers = await self._redis.link.send("ZRANGE", self._redis.keys.workers, 0, -1)
        return [
            each
            for worker in workers
            for each in await self._redis.link.send("SMEMBERS", self._redis.keys.held(worker))
        ]

    async def forget(self) -> None:
        """Deletes all that is past its retention."""
        await self._redis.repeat("forget")

    async def orphans(self, sidecar_names: Sequence[str]) -> list[str]:
        found = [await self._redis.call_with("orphans", {"names": page}) for page in pages(sidecar_names)]
        return [name for names in found for name in names]
