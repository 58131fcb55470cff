"""Reserves, calls and settles: the one way in which a task pays, for the agent, `ctx.spend` and the gateway."""

from __future__ import annotations

import asyncio
import random
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

import structlog

from dispatcher.config import FleetConfig, Settings
from dispatcher.errors import BudgetExceededError, ClaimLostError, ConfigError, InvalidInputError, TaskFailedError
from dispatcher.results.transcript import SentPart
from dispatcher.store import Store
from dispatcher.store.reservations import (
    CountFirst,
    Delay,
    Grant,
    ProviderState,
    Reservations,
    ReserveFlags,
    Spend,
    TrivialFirst,
)
from dispatcher.support.waits import best_effort
from dispatcher.types import Claim
from workers.providers.calls import TRIVIAL_PROMPT, Call, CallEstimate, CallReservation, TrialCapError
from workers.providers.errors import TRANSIENT_RETRIES, CallFailedError, CallRetries, on_flex
from workers.providers.tokens import PART_TOKENS
from workers.transcript import TranscriptWriter, code_of

log = structlog.get_logger()

T = TypeVar("T")
# Asks Redis once for a reservation, given its number and whether the task is parked.
TryReserve = Callable[[int, bool], Awaitable[Grant | Delay]]

# A wait asks Redis again this often, because a raised setting or a corrected token count ends it with no signal.
_ASK_AGAIN_MS = 1000
_ASK_AGAIN_FOR_PERIOD_MS = 30_000  # the wait for a new day or month is long, and its end is signalled
_JITTER_MS = 20
_BETWEEN_SWITCHES_SECONDS = 0.1
_COUNT_SECONDS = 30
_HANGING_SECONDS = 60  # a call that is given up after this long counts as lost by its provider
_FLEX_SECONDS = 900  # a call on the flex tier may be silent this long before it counts as making no progress
_USEFUL_OUTPUT = 16  # OpenAI's newest models refuse a lower output cap


class _ReservationNumbers:
    """They are shared, because one claim can have a Meter on each of several threads."""

    def __init__(self) -> None:
        self._last, self._open, self._lock = 0, set[int](), threading.Lock()

    def take(self) -> int:
        with self._lock:
            self._last += 1
            self._open.add(self._last)
            return self._last

    def close(self, number: int) -> None:
        self._open.discard(number)

    def closed_by_now(self) -> Callable[[int], bool]:
        """Returns a test of whether a number had been closed at this moment."""
        with self._lock:
            last, still_open = self._last, self._open.copy()
        return lambda number: number <= last and number not in still_open


reservation_numbers = _ReservationNumbers()


class Slot(Protocol):
    """The paying task's slot. The task holds it from `begin_call` to `end_call`, and may give it up between calls."""

    async def begin_call(self) -> None: ...

    async def end_call(self) -> None: ...

    def parked(self) -> AbstractAsyncContextManager[None]:
        """Gives up the slot while the block runs, unless another call of the task is open."""

    def idle(self) -> AbstractAsyncContextManager[None]:
        """Keeps the slot, and lets the worker run another task while the block runs."""


class _Live(Protocol):
    config: FleetConfig

    @property
    def settings(self) -> Settings: ...


class Meter:
    """Pays for one claim's calls, any number at once. A `with` block on `clock` stops the task's stale clock."""

    reported = Spend()  # the total that `report` has been given

    def __init__(
        self,
        store: Store,
        claim: Claim,
        slot: Slot,
        clock: AbstractContextManager[None],
        live: _Live,
        transcript: TranscriptWriter,
    ) -> None:
        self._store = store
        self._claim = claim
        self._slot = slot
        self._clock = _StaleClock(clock)
        self._live = live
        self._transcript = transcript
        # Of a task's waiting calls on one model, only the first asks. Else each signal would send them all to Redis.
        self._first_in_line: dict[str | None, asyncio.Lock] = {}
        self._announcing: asyncio.Task[None] | None = None

    async def call(self, call: Call[T], model: str, *fallback: str) -> T:
        """Sends the call once every limit allows it, charges it, and sends it again after a failure that may pass.

        Raises BudgetExceededError if the call can never fit, and TaskFailedError once call retries are of no use.
        """
        choice = _ModelChoice(self._store.reservations, self._claim, call, (model, *fallback))
        retries, trivial_retries, has_shown = CallRetries(), CallRetries(), False
        while True:
            number, grant = await self._reserve(model, choice.try_reserve)
            code: str | None
            step, code, report, hung_up = self._transcript.model_call(choice.model), None, None, False
            reservation = CallReservation(choice.estimate, grant, step.write)
            is_trivial, most_ms, began_at = choice.is_trivial, self._live.settings.retry_after_ms, time.monotonic()
            queued = ExitStack()
            reservation.on_flex = partial(self._clock.allow_silence, _FLEX_SECONDS, queued)
            if is_trivial:
                step.sent([SentPart("user", TRIVIAL_PROMPT)])
            elif not has_shown:  # every try sends the same
                reservation.show_sent, has_shown = step.sent, True
            if reservation.is_awaited:
                reservation.on_answer = partial(self._announce, choice.estimate.prefix)
            try:
                with queued:
                    if not is_trivial:
                        return await call.send(reservation)
                    await call.send_trivial(reservation)
            except TrialCapError:
                code = "cut_off"
                choice.revise(choice.estimate.after_cut(grant))
            except CallFailedError as error:
                failure = replace(error.failure, detail=choice.estimate.provider.redact(error.failure.detail))
                failure = on_flex(failure) if "flex" in reservation.savers else failure
                final, code = error.final, failure.code
                counter, choice.has_failed = trivial_retries if is_trivial else retries, True
                report = counter.failure_report(choice.model, failure, most_ms, final=final, is_probe=bool(grant.probe))
                if not failure.reached_model:
                    reservation.unsent()
            except BaseException as error:
                code, hung_up = code_of(error), not reservation.ended  # leaving `send` has closed its connection
                raise
            finally:
                used, confirmed = reservation.used, reservation.confirmed
                step.end(
                    used, error=code, estimated=reservation.ended and not confirmed, receipt=reservation.whole_receipt()
                )
                answered = code in (None, "cut_off") and reservation.was_sent
                outcome: dict[str, Any] = {
                    "confirmed": confirmed,
                    "answered": answered,
                    "unpriced": reservation.unpriced,
                }
                is_cancel = hung_up and time.monotonic() - began_at < _HANGING_SECONDS
                outcome |= {"hung_up": hung_up, "lost": not (confirmed or reservation.ended or is_cancel)}
                for saver in reservation.note_savers() if answered else ():
                    log.warning("calls go on without what the server refuses", called=choice.model, refused=saver)
                if answered and self._live.config.is_auto(choice.model):
                    seconds = time.monotonic() - began_at
                    outcome |= {"call_ms": round(1000 * seconds), "quota_gap_ms": reservation.quota_gap_ms(seconds)}
                alarm = partial(_log_overrun, choice.model) if grant.limited else None
                state = await self.settle(
                    number,
                    used,
                    unreserved=reservation.unreserved,
                    saved=reservation.saved,
                    failure=report,
                    on_overrun=alarm,
                    **outcome,
                )

            if not report:  # a trivial request has succeeded, or a trial cap was too low
                continue
            in_outage = counter.is_outage(failure, report, state)
            if is_trivial and failure.kind == "fatal":  # whether the call itself is refused has yet to be seen
                continue
            revised = choice.estimate.after_failure(grant, failure) or reservation.after_refusal(failure)
            if revised and not final:
                choice.revise(revised)
                continue
            if grant.shrunk_by and (grant.max_output or 0) < _USEFUL_OUTPUT and failure.code == "provider_rejected":
                too_few = "the budget leaves too few tokens for the model to answer"
                raise BudgetExceededError(f"{too_few}: {grant.shrunk_by}")
            # A task waits for as long as its model is down or fails trivial requests, but the sync lane never does.
            may_wait = (in_outage or is_trivial) and (choice.has_fallback or not state.sync)
            again = may_wait or (not in_outage and counter.allow_another(failure, is_sync=state.sync))
            if final or not again:
                raise TaskFailedError.built_in(counter.error_message(choice.model, failure), failure.code)

            # After an outage or a 429, the next reservation does the waiting.
            if in_outage:
                log.warning("model is down", down=choice.model, reason=failure.short_detail)
                continue
            wait_ms = report.pause_ms or counter.backoff_ms(failure, most_ms)
            log.warning("model call will be retried", reason=failure.short_detail, wait_ms=round(wait_ms))
            if not report.pause_ms:
                with self._clock:
                    async with self._slot.parked() if state.step_aside else nullcontext():
                        await asyncio.sleep(wait_ms / 1000)

    def _announce(self, prefix: Any) -> None:
        """Lets the calls go that wait for this one's answer to begin. If that is lost, its settlement does it."""

        async def send() -> None:
            async with best_effort():
                await self._store.reservations.prefix_cached(prefix)

        self._announcing = asyncio.create_task(send())

    async def begin_spend(self, amounts: Spend) -> int:
        """Reserves exact amounts on the task's own model. Returns the reservation's number, for `settle`."""

        def try_reserve(number: int, parked: bool) -> Awaitable[Any]:
            return self._store.reservations.reserve(self._claim, number, amounts, parked=parked)

        return (await self._reserve(None, try_reserve))[0]

    def report(self, used: Spend) -> asyncio.Task[None]:
        """Charges usage that was not reserved. It is sent whether or not the returned task is awaited."""
        self.reported = Spend(*(total + more for total, more in zip(self.reported, used, strict=True)))
        return asyncio.create_task(self.send_reported())

    async def send_reported(self) -> None:
        with suppress(ClaimLostError):
            await self._store.reservations.report_usage(self._claim, self.reported)

    async def _reserve(self, model: str | None, try_reserve: TryReserve) -> tuple[int, Grant]:
        """Waits until the limits allow a call. Returns the reservation's number and the grant, for `settle`."""
        number = reservation_numbers.take()
        with self._clock:
            async with self._first_in_line.setdefault(model, asyncio.Lock()):
                try:
                    parked, switches = False, 0
                    while not (grant := await self._wait(number, try_reserve, parked)):
                        parked, switches = not parked, switches + 1
                        if switches > 2:  # do not spin while another open call keeps the task from parking
                            await asyncio.sleep(_BETWEEN_SWITCHES_SECONDS)
                except BaseException:
                    await self._close(number, Spend())  # Redis may have granted it at the last moment
                    raise
            self._clock.open_calls += 1
        return number, grant

    async def settle(self, number: int, used: Spend, **outcome: Any) -> ProviderState:
        """Charges the call, even while the task is being cancelled. `outcome` is as for the store's `settle`."""
        try:
            return await self._close(number, used, **outcome)
        finally:
            self._clock.end_call()
            await self._slot.end_call()

    async def _wait(self, number: int, try_reserve: TryReserve, parked: bool) -> Grant | None:
        """Waits for a grant, `parked` or with the task's slot. Returns None when Redis says to switch to the other."""
        if parked:
            async with self._slot.parked():
                return await self._keep_trying(number, try_reserve, parked)
        grant = None
        try:
            await self._slot.begin_call()
            grant = await self._keep_trying(number, try_reserve, parked)
        finally:
            if not grant:  # else `settle` ends the call
                await self._slot.end_call()
        return grant

    async def _keep_trying(self, number: int, try_reserve: TryReserve, parked: bool) -> Grant | None:
        with self._store.signals.watch("task", self._claim.task_id) as watch:
            while isinstance(answer := await try_reserve(number, parked), Delay):
                if answer.park != parked:
                    return None
                most_ms = _ASK_AGAIN_FOR_PERIOD_MS if answer.waiting == "tenant_budget" else _ASK_AGAIN_MS
                wait_ms = min(answer.retry_ms or most_ms, most_ms) + random.uniform(0, _JITTER_MS)
                async with self._slot.idle() if answer.unavailable else nullcontext():
                    await watch.changed(wait_ms / 1000)
        return answer

    async def _close(self, number: int, used: Spend, **outcome: Any) -> ProviderState:
        try:
            return await self._store.reservations.settle(self._claim, number, used, **outcome)
        except ClaimLostError:  # Redis settled the call, as unconfirmed, when it took the claim away
            return ProviderState()
        finally:
            reservation_numbers.close(number)


def _log_overrun(model: str, description: str) -> None:
    log.error("a model call used more than was reserved", called=model, reason=description)


class _ModelChoice:
    """Chooses the model for each try of a call: its own, or while that is unavailable the first fallback that is not.

    A fallback that does not fit the budget is skipped. `model` and `estimate` belong to the model that was tried last.
    """

    estimate: CallEstimate

    def __init__(self, store: Reservations, claim: Claim, call: Call[Any], models: Sequence[str]) -> None:
        self._store = store
        self._claim = claim
        self._call = call
        self._models = list(dict.fromkeys(models))
        self._estimates: dict[str, CallEstimate] = {}
        self._failed_counts = 0
        self.model = models[0]
        self.has_fallback = False  # whether another model may take the call after `model`
        self.has_failed = False
        self.is_trivial = False  # whether `estimate` is for a trivial request, to test the model with first

    def revise(self, estimate: CallEstimate) -> None:
        """Replaces the estimate for the model that was tried last."""
        self._estimates[self.model] = estimate

    async def try_reserve(self, number: int, parked: bool) -> Grant | Delay:
        """Starts from the call's own model each time, so that work returns to that model as soon as it can."""
        return await self._try_models(self._models, number, parked)

    async def _try_models(self, models: list[str], number: int, parked: bool) -> Grant | Delay:
        for model in models:
            self.model, self.has_fallback = model, model != models[-1]
            try:
                answer = await self._try_model(number, parked)
            except (ConfigError, InvalidInputError) as error:
                if model == models[0]:
                    raise
                log.warning("cannot use a fallback model", fallback=model, reason=str(error))
                self._models.remove(model)
                return await self.try_reserve(number, parked)
            if isinstance(answer, Grant) or not answer.unavailable:
                break
            if answer.does_not_fit:  # ask again without it, so that the call waits for the last model that fits
                return await self._try_models([each for each in models if each != model], number, parked)
        return answer

    async def _try_model(self, number: int, parked: bool) -> Grant | Delay:
        model = self.model
        if model not in self._estimates:
            self._estimates[model] = await self._call.estimate(model)
        flags = ReserveFlags(is_fallback=model != self._models[0], has_fallback=self.has_fallback, parked=parked)
        self.is_trivial = False
        while True:
            self.estimate = estimate = self._estimates[model].trivial() if self.is_trivial else self._estimates[model]
            flags |= {"is_trivial": self.is_trivial, "has_failed": self.has_failed and not self.is_trivial}
            answer = await self._store.reserve(self._claim, number, estimate.bounds(), model, **flags)
            if isinstance(answer, TrivialFirst) and answer.gives_up:
                why = f"the model {model!r} has been losing calls, and the budget cannot pay for another test of it yet"
                raise TaskFailedError.built_in(why, "provider_unavailable")
            if isinstance(answer, TrivialFirst):
                self.is_trivial = True
                continue
            if not isinstance(answer, CountFirst):
                return answer
            try:
                self._estimates[model] = await counted(estimate)
            except (CallFailedError, TimeoutError):
                # Refusing the call for its bound would be final, so wait for a count if the call needs one.
                self._failed_counts += not answer.is_down
                if answer.is_needed and self._failed_counts <= TRANSIENT_RETRIES:
                    return Delay("provider_down", unavailable=answer.is_down, park=parked)
                self._estimates[model] = replace(estimate, count_input=None)


async def counted(estimate: CallEstimate) -> CallEstimate:
    """Returns the estimate with the provider's own count of the input, if the provider gives one.

    Raises CallFailedError or TimeoutError if asking again later may succeed.
    """
    try:
        async with asyncio.timeout(_COUNT_SECONDS):
            count = await estimate.count_input() if estimate.count_input else None
    except CallFailedError as error:
        if error.failure.kind != "fatal":
            raise
        count = None
    if count is None:
        return replace(estimate, count_input=None)
    bound = count + PART_TOKENS + count // 100  # Anthropic says that a bill can differ a little from its count
    return replace(estimate, input_bound=bound, input_estimate=count, count_input=None)


class _StaleClock:
    """Stops the task's stale clock in a `with` block, while a call waits for the limits. That is not the task's fault.

    The clock still runs while any call is open, so that a call that hangs times out even with others waiting.
    """

    def __init__(self, stop: AbstractContextManager[None]) -> None:
        self.open_calls = 0
        self._waits = 0
        self._stop = stop
        self._is_stopped = False

    def __enter__(self) -> None:
        self._waits += 1
        self._restart()

    def __exit__(self, *_: object) -> None:
        self._waits -= 1
        self._restart()

    def allow_silence(self, seconds: float, until: ExitStack) -> None:
        """Counts an open call as one that waits, for this long or `until` that is closed."""
        self.open_calls -= 1
        until.enter_context(self)
        until.callback(lambda: setattr(self, "open_calls", self.open_calls + 1))
        until.callback(asyncio.get_running_loop().call_later(seconds, until.close).cancel)

    def end_call(self) -> None:
        self.open_calls -= 1
        if self._waits:
            self._restart()

    def _restart(self) -> None:
        """Resets the clock, and leaves it stopped if calls wait and none is open."""
        if not self._is_stopped:
            self._stop.__enter__()
        self._is_stopped = self._waits > 0 and not self.open_calls
        if not self._is_stopped:
            self._stop.__exit__(None, None, None)
