"""A task's side of the budget: reserve, call, settle."""

from __future__ import annotations

import asyncio
import random
from contextlib import suppress
from typing import TYPE_CHECKING

from dispatcher.errors import ClaimLostError
from dispatcher.store.working import Ask, Delay, Grant, Spend

if TYPE_CHECKING:
    from workers.run import Run

# A raised setting or a corrected token count can end a wait with no signal.
_ASK_AGAIN_MS = 1000
_JITTER_MS = 20


class Spending:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._call = 0
        self.reported = Spend()

    async def reserve(self, wanted: Ask | Spend) -> Grant:
        """Waits for other calls' reservations and the provider's limits. Follow every grant with `settle`.

        Raises BudgetExceededError if the call can never fit.
        """
        run = self._run
        run.parking.refuse_inside_call("spend again")
        self._call += 1
        try:
            await run.parking.begin_call()
            with run.waiting(), run.store.signals.watch("task", run.task.id) as watch:
                while isinstance(answer := await run.store.reserve(run.claim, self._call, wanted), Delay):
                    wait_ms = min(answer.retry_ms or _ASK_AGAIN_MS, _ASK_AGAIN_MS) + random.uniform(0, _JITTER_MS)
                    await watch.changed(wait_ms / 1000)
        except BaseException:
            await self.settle(Spend())  # it may have been granted just now, and no call was made
            raise
        return answer

    async def settle(self, used: Spend, *, pause_ms: int | None = None, retried: str | None = None) -> None:
        """Charges the call, even while the task is being cancelled. `pause_ms` pauses its model for the whole fleet.

        `retried` is a short fixed word for the metrics, when the call failed and will be made again.
        """
        try:
            await asyncio.shield(self._settle(self._call, used, pause_ms, retried))
        finally:
            await self._run.parking.end_call()

    async def _settle(self, call: int, used: Spend, pause_ms: int | None, retried: str | None) -> None:
        with suppress(ClaimLostError):  # whoever took the claim has charged the estimate
            await self._run.store.settle(self._run.claim, call, used, pause_ms, retried)

    def report(self, used: Spend) -> asyncio.Task[None]:
        """Charges usage that was not reserved. It is sent whether or not the returned task is awaited."""
        self.reported = Spend(*(total + more for total, more in zip(self.reported, used, strict=True)))
        return asyncio.create_task(self.send_reported())

    async def send_reported(self) -> None:
        with suppress(ClaimLostError):
            await self._run.store.report_usage(self._run.claim, self.reported)
