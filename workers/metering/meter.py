"""Reserve, call, settle: the one way in which a task pays, for the agent runner, `ctx.spend` and the gateway."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from functools import cached_property, partial
from typing import TypeVar

import structlog

from dispatcher.config import Settings
from dispatcher.errors import BudgetExceededError, ClaimLostError, TaskFailedError
from dispatcher.store import Store
from dispatcher.store.budgets import Spend
from dispatcher.store.reservations import CountFirst, Delay, Grant
from dispatcher.types import Claim
from workers.metering.calls import Call, CallFailedError, Reservation
from workers.metering.retries import Retries, detail_of
from workers.metering.routes import Route
from workers.metering.spend import SpendBlock
from workers.metering.waiting import Reserver, Slot
from workers.record import Record, code_of

log = structlog.get_logger()

T = TypeVar("T")

_USEFUL_OUTPUT = 16  # OpenAI's newest models refuse a lower cap


class Meter:
    """Pays for one claim, for any number of calls at once. `waiting` stops the task's stale clock."""

    def __init__(
        self,
        store: Store,
        claim: Claim,
        slot: Slot,
        waiting: Callable[[], AbstractContextManager[None]],
        settings: Callable[[], Settings],
        record: Record,
    ) -> None:
        self._store = store.reservations
        self._claim = claim
        self._make_reserver = partial(Reserver, store, claim, slot, waiting)
        self._settings = settings
        self._record = record
        self.reported = Spend()

    @cached_property
    def _reserver(self) -> Reserver:
        """Every attempt has a meter, and many make no call."""
        return self._make_reserver()

    async def call(self, call: Call[T], model: str, *fallback: str) -> T:
        """Sends the call when every limit allows it, charges it, and tries again while the provider's trouble may pass.

        Raises BudgetExceededError if it can never fit, and TaskFailedError once retrying is of no use.
        """
        route, retries = Route(self._store, self._claim, call, (model, *fallback)), Retries()
        while True:
            number, grant = await self._reserver.reserve(model, route.try_reserve)
            step, code, trouble = self._record.model_call(route.model), None, None
            reservation = Reservation(route.model, route.estimate, grant, step.write)
            is_trivial, most_ms = retries.wants_trivial_probe(grant.probe), self._settings().retry_after_ms
            try:
                if not is_trivial:
                    return await call.send(reservation)
                await call.send_trivial(reservation)
            except CallFailedError as error:
                failure, final, code = error.failure, error.final, error.failure.code
                trouble = retries.trouble(route.model, failure, most_ms, final=final, is_probe=bool(grant.probe))
                if not failure.reached_model:
                    reservation.unsent()
            except BaseException as error:
                code = code_of(error)
                raise
            finally:
                used, confirmed = reservation.used, reservation.confirmed
                step.end(used, error=code)
                answered = code is None and reservation.was_sent
                verdict = await self._reserver.settle(
                    number, used, confirmed=confirmed, answered=answered, trouble=trouble
                )

            if not trouble:
                continue
            in_outage = retries.excuse(failure, trouble, verdict)
            if is_trivial:  # its failure is never the task's
                continue
            if grant.shrunk_by and (grant.max_output or 0) < _USEFUL_OUTPUT and failure.code == "provider_rejected":
                too_few = "the budget leaves too few tokens for the model to answer"
                raise BudgetExceededError(f"{too_few}: {grant.shrunk_by}")
            # The sync lane never waits for a model that is down.
            again = (route.has_fallback or not verdict.sync) if in_outage else retries.allow_another(failure)
            if final or not again:
                raise TaskFailedError(retries.explain(route.model, failure), failure.code)

            if in_outage:  # the next reservation waits out an outage or a pause
                log.warning("model is down", down=route.model, reason=detail_of(failure))
                continue
            wait_ms = trouble.pause_ms or retries.backoff_ms(failure, most_ms)
            log.warning("model call will be retried", reason=detail_of(failure), wait_ms=round(wait_ms))
            if not trouble.pause_ms:
                await self._reserver.back_off(wait_ms, parked=verdict.step_aside)

    @asynccontextmanager
    async def spend(self, block: SpendBlock) -> AsyncIterator[SpendBlock]:
        """Holds exact amounts on the task's own model, and charges what the block says that it used."""

        async def try_reserve(number: int, parked: bool) -> Grant | Delay:
            answer = await self._store.reserve(self._claim, number, block.used, parked=parked)
            assert not isinstance(answer, CountFirst)
            return answer

        number, _ = await self._reserver.reserve(None, try_reserve)
        try:
            yield block
        finally:
            await self._reserver.settle(number, block.used)

    def report(self, used: Spend) -> asyncio.Task[None]:
        """Charges usage that was not reserved. It is sent whether or not the returned task is awaited."""
        self.reported = Spend(*(total + more for total, more in zip(self.reported, used, strict=True)))
        return asyncio.create_task(self.send_reported())

    async def send_reported(self) -> None:
        with suppress(ClaimLostError):
            await self._store.report_usage(self._claim, self.reported)
