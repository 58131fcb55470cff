"""Reserves money and tokens for a model call, and settles afterwards. Costs are in billionths of a dollar."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

from redis.exceptions import ResponseError

from dispatcher.store import decode
from dispatcher.store.functions import Combiner, Entry, as_claim, encode
from dispatcher.types import Claim, WaitingOn

_Step = dict[str, Any]


class Spend(NamedTuple):
    input_tokens: int = 0
    output_tokens: int = 0
    cost: int = 0  # billionths of a dollar


class Saved(NamedTuple):
    """What the provider's cache and a cheaper tier took off a call's cost. A write to the cache makes it negative."""

    cache: int = 0
    tier: int = 0


class CallBounds(NamedTuple):
    """The most that a model call can use. The workers' `CallEstimate` explains the fields. No price means no costs."""

    input_bound: int
    input_estimate: int
    max_output: int | None = None
    bound_cost: int | None = None  # of the call before any output, at the input's upper bound
    estimate_cost: int | None = None
    output_price: float | None = None  # of one token
    default_output: int = 8192
    min_output: int = 1
    answers: int = 1
    uncapped_output: int = 0
    unbounded: str | None = None
    rate_counts_cap: bool = False
    can_count: bool = False
    stops_on_hang_up: bool = False
    trial_output: int | None = None  # a lower cap to try first, if the whole cap would tie up too much
    least_trial: int | None = None  # a day or a month that has too little left may lower the trial cap to this
    trial_if_alone: bool = False
    was_cut: bool = False  # an earlier trial cap cut the answer off
    prefix: str | None = None


class ReserveFlags(TypedDict, total=False):
    is_fallback: bool
    has_fallback: bool
    has_failed: bool  # an earlier try of this call has failed
    is_trivial: bool  # it is the trivial request that a TrivialFirst asked for
    parked: bool  # nothing is reserved then: the reply only says whether the task must go on waiting


class FailureReport(NamedTuple):
    """What a failed call tells the fleet."""

    model: str
    code: str = ""
    reason: str = ""
    blames_provider: bool = False  # enough such failures mark the model as down
    is_refusal: bool = False  # the provider works, and has turned this request away for good
    pause_ms: int | None = None  # how long the provider asked all callers to wait
    retried: str | None = None  # a short fixed word for the metrics, when the call will be made again
    names_a_time: bool = False  # `pause_ms` is from a Retry-After, so the limit that was met is on a rate


@dataclass(frozen=True, slots=True)
class Grant:
    """The call is reserved for, and may be made with this output cap."""

    max_output: int | None = None
    shrunk_by: str | None = None  # the limit and the amounts, when a budget made the cap smaller
    probe: int | None = None  # which probe of an outage the call is, from 1
    is_trial: bool = False  # the cap is a trial cap: if it cuts the answer off, ask again
    cache: Literal["lead", "follow"] | None = None  # whether it writes or reads a prefix that calls share
    limited: bool = field(default=False, compare=False)  # a cost or token limit applies to the model call


@dataclass(frozen=True, slots=True)
class Delay:
    """The call must wait, and then reserve again."""

    waiting: WaitingOn
    retry_ms: int | None = None
    unavailable: bool = False  # the model is down or paused for long, so a fallback should be tried
    park: bool = False  # the task should wait without its slot
    does_not_fit: bool = False  # the budget has no room for the call on this fallback model


@dataclass(frozen=True, slots=True)
class CountFirst:
    """The input's upper bound takes too much of a limit. Reserve again with the provider's own count."""

    is_needed: bool  # without the count, the call would be refused or cut short; else it would only wait
    is_down: bool = False


@dataclass(frozen=True, slots=True)
class TrivialFirst:
    """The model has been failing. Reserve for a trivial request to test it, and send that before the call itself."""

    gives_up: bool = False  # no test is due yet, and the task does not wait for one


@dataclass(frozen=True, slots=True)
class ProviderState:
    """The health of a model's provider, after a failed call. Times are by the clock of Redis."""

    was_down: bool = False
    is_down: bool = False
    sync: bool = False  # a caller is waiting for the task, so it fails fast
    step_aside: bool = False  # while the task waits, it should give its slot to a task from the queue
    served_at: int = 0  # when the latest call that succeeded began
    now: int = 0


_NO_STATE, _NO_CONDITIONS = ProviderState(), Grant()


class Reservations(Combiner[_Step]):
    """Sends all the reserve and settle steps of one turn of the event loop in one call to Redis."""

    _function, _most = "meter", 50

    async def reserve(
        self,
        claim: Claim,
        call: int,
        wanted: CallBounds | Spend,
        model: str | None = None,
        **flags: Unpack[ReserveFlags],
    ) -> Grant | Delay | CountFirst | TrivialFirst:
        """Reserves for the task's call number `call`, on `model` or else the task's own model."""
        step: _Step = {"id": claim.task_id, "token": claim.token, "call": call}
        if model or any(flags.values()):
            step |= _given(model=model, **flags)
        if isinstance(wanted, Spend):
            step["amounts"] = _amounts(wanted)
        else:
            step["bounds"] = _given(**wanted._asdict())
        if not (reply := await self._add(step)):
            return _NO_CONDITIONS
        if "waiting" in reply:
            return Delay(**reply)
        if "trivial_first" in reply or "gives_up" in reply:
            return TrivialFirst(gives_up="gives_up" in reply)
        return CountFirst(**reply["count_input"]) if "count_input" in reply else Grant(**reply)

    async def settle(
        self,
        claim: Claim,
        call: int,
        used: Spend,
        *,
        confirmed: bool = True,
        hung_up: bool = False,
        lost: bool = False,
        answered: bool = False,
        unpriced: bool = False,
        unreserved: Spend | None = None,
        saved: Saved | None = None,
        on_overrun: Callable[[str], object] | None = None,
        failure: FailureReport | None = None,
        call_ms: int | None = None,
        quota_gap_ms: float | None = None,
    ) -> ProviderState:
        """Ends a reservation, or the wait for one. It is sent even if the caller stops waiting for the reply."""
        charged = _amounts(used)
        step = {"id": claim.task_id, "token": claim.token, "call": call, "used": charged, "confirmed": confirmed}
        if unpriced:  # the cost leaves out something that has no known price
            charged["unpriced"] = True
        if saved:
            charged |= {"cache_saved": saved.cache, "tier_saved": saved.tier}
        if unreserved:  # output that the worker saw, beyond what was reserved
            step["unreserved"] = _amounts(unreserved)
        if hung_up:  # the worker closed the connection before the answer's end
            step["hung_up"] = True
        if lost:  # the provider began on the call, and failed to finish it
            step["lost"] = True
        if answered:
            step["answered"] = True
        if call_ms is not None:
            step["call_ms"] = call_ms
        if quota_gap_ms:  # the time between such calls that the provider's rate-limit headers allow
            step["quota_gap_ms"] = quota_gap_ms
        if failure:
            step["failure"] = _given(**failure._asdict())
        answer = self._add(step)
        if on_overrun:  # it is called even if the caller is cancelled, as when a client hangs up after its answer
            answer.add_done_callback(partial(_report_overrun, on_overrun))
            answer = asyncio.shield(answer)
        reply = await answer
        return ProviderState(**reply) if failure else _NO_STATE

    async def prefix_cached(self, prefix: str) -> None:
        await self._redis.call("prefix_cached", prefix)

    async def report_usage(self, claim: Claim, totals: Spend) -> None:
        await self._redis.call_with("report", {**as_claim(claim), "totals": _amounts(totals)})

    def _prepare(self, entries: list[Entry[_Step]]) -> tuple[list[Entry[_Step]], list[bytes]]:
        return entries, [encode({"steps": [step for step, _ in entries]})]

    def _answers(self, reply: list[Any], items: Iterator[_Step]) -> Iterator[Any]:
        for answer in reply:
            is_error = isinstance(answer, dict) and "error" in answer
            yield decode.refusal(ResponseError(answer["error"])) if is_error else answer


def _report_overrun(on_overrun: Callable[[str], object], answer: asyncio.Future[Any]) -> None:
    reply = None if answer.cancelled() or answer.exception() else answer.result()
    if isinstance(reply, dict) and "overrun" in reply:
        on_overrun(reply["overrun"])


def _amounts(spend: Spend) -> dict[str, int]:
    return {"input_tokens": spend.input_tokens, "output_tokens": spend.output_tokens, "cost": spend.cost}


def _given(**fields: Any) -> dict[str, Any]:
    """Drops the fields that are None or False. Lua reads an absent field as false, but a JSON null as true."""
    return {name: value for name, value in fields.items() if value is not None and value is not False}
