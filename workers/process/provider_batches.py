"""Takes providers' batches from their first line to their last: creates, polls, cancels, collects and deletes them.

Every worker runs this, and Redis hands each batch that is due to one that has its model's API key. A worker keeps
nothing between two looks, so any other can take the next. lifecycle/provider_batches.lua has the states.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from ssl import SSLContext
from typing import TYPE_CHECKING, Any

import structlog

from dispatcher.errors import ClaimLostError, ConfigError, DispatchError
from dispatcher.limits import MIB
from dispatcher.store import Store
from dispatcher.store.link import pause_before_retry
from dispatcher.store.reservations import Grant
from workers.attempt.host import Host
from workers.providers.calls import CallEstimate, CallReservation, read_usage
from workers.providers.errors import CallFailedError
from workers.providers.prices import IN_BATCH
from workers.providers.provider import Provider

if TYPE_CHECKING:
    from workers.providers.batches import BatchApi, Result

log = structlog.get_logger()

_HTTP_SECONDS = 120
# A create that got no answer may still be under way at the provider. Only after this long is it taken to have failed.
_UNANSWERED_MS = 5 * 60_000
_GIVE_UP_MS = 26 * 3_600_000  # a batch ends within a day, so one that cannot be read for this long is lost
# A batch is hidden from other keys. If the key that made it finds nothing for this long, it has been deleted: by hand,
# or by a worker whose writes Redis has lost.
_GONE_MS = 60_000
_LINES_A_CALL = 50
_NO_MORE_BATCHES = 2  # a line with this many misses is not batched again: its step makes an ordinary call
_UNPROVEN = (
    "it cannot be cancelled: the reply to its creation was lost, and until a batch has ended, the provider does not "
    "show whether it is ours or another program's"
)


async def tend_provider_batches(host: Host, worker: str) -> None:
    """Looks at each batch that is due, until it is cancelled."""
    store, skip = host.store, dict[str, bool]()
    with store.signals.watch("provider-batches") as watch:
        while True:
            try:
                due = await store.call_with("begin_look", {"worker": worker, "skip": skip})
                if "name" in due:
                    with suppress(ClaimLostError):
                        await _look(host, worker, due, skip)
                    continue
            except DispatchError as error:
                log.warning("cannot look at the providers' batches", reason=str(error))
                await pause_before_retry()
                continue
            most_ms = host.live.settings.watchdog_interval_ms  # so that a jump of Redis's clock is noticed
            await watch.changed(min(due["wait_ms"], most_ms) / 1000 if "wait_ms" in due else None)


async def _look(host: Host, worker: str, due: dict[str, Any], skip: dict[str, bool]) -> None:
    import httpx2  # not at the top: most workers never see a batch

    from workers.providers.batches import GoneError, batch_api

    provider, call = Provider(due["model"], host.role.models.get(due["model"])), _Calls(host.store, worker, due)
    try:
        if not provider.has_batches:
            raise ConfigError("this worker's role gives it no batch API")
        await asyncio.to_thread(lambda: (provider.auth_headers, provider.price))  # these may load an SDK or a list
    except ConfigError as error:
        skip[due["model"]] = True
        await call("end_look", trouble=str(error))
        return
    async with httpx2.AsyncClient(timeout=_HTTP_SECONDS, verify=await asyncio.to_thread(_certificates)) as http:
        look = _Look(provider, batch_api(provider, http, due["name"], due["endpoint"]), call, due)
        try:
            is_over = await look.advance()
        except DispatchError:
            raise
        except Exception as error:  # a server that only imitates the API can answer anything
            said = error.failure.short_detail if isinstance(error, CallFailedError) else repr(error)[:200]
            trouble = provider.redact(said)
            log.warning("a provider's batch has trouble", batch=due["name"], model=due["model"], reason=trouble)
            is_gone = isinstance(error, GoneError) and due["state"] == "sent" and look.has_its_makers_key
            if due["trouble_ms"] < (_GONE_MS if is_gone else _GIVE_UP_MS):
                await call("end_look", trouble=trouble)
                return
            await call.settle_rest(unconfirmed=due["state"] != "gathering", misses=_NO_MORE_BATCHES)
            is_over = True
    await call("end_look", is_over=is_over, done=look.done, trouble=look.trouble)


@cache
def _certificates() -> SSLContext:
    import httpx2

    return httpx2.create_ssl_context()


class _Calls:
    """Calls Redis during one look. Raises ClaimLostError if another worker has taken over, or a write was lost."""

    def __init__(self, store: Store, worker: str, due: dict[str, Any]) -> None:
        self._store, self._about = store, {"worker": worker, "name": due["name"], "serial": due["serial"]}

    async def __call__(self, function: str, *texts: str, **fields: Any) -> Any:
        return await self._store.call_with(function, self._about | fields, *texts)

    async def settle(self, function: str, *texts: str, **fields: Any) -> Any:
        """Makes a call that the rest of the look depends on."""
        reply = await self(function, *texts, **fields)
        self._about["serial"] += 1
        return reply

    async def settle_rest(self, **outcome: Any) -> None:
        while await self.settle("settle_rest", **outcome):
            pass


class _Look:
    """Advances one batch through as many states as it can now."""

    def __init__(self, provider: Provider, api: BatchApi, call: _Calls, due: dict[str, Any]) -> None:
        self._provider, self._api, self._call, self._due = provider, api, call, due
        self._id: str | None = due.get("provider_id")
        self.done: int | None = None
        self.trouble: str | None = None
        login = json.dumps([due["name"], provider.url("", ""), provider.auth_headers])
        self._login = hashlib.sha256(login.encode()).hexdigest()[:4]  # too short to confirm a guess at the key
        self.has_its_makers_key = json.loads(due.get("intent", "{}")).get("login") == self._login

    async def advance(self) -> bool:
        """Returns whether nothing is left of the batch."""
        state = self._due["state"]
        step = {"gathering": self._create, "creating": self._adopt, "sent": self._poll}.get(state)
        if step and not await step():
            return False
        try:
            await self._api.delete(self._id)
        except CallFailedError as error:
            if error.failure.kind != "fatal":
                raise
        return True

    # Each of the next three returns whether all the lines are settled.

    async def _create(self) -> bool:
        lines = {} if self._due["is_cancelling"] else await self._read_lines()
        if not lines:
            await self._call.settle_rest()
            return True
        intent = None
        try:
            intent = await self._api.prepare(lines) | {"login": self._login}
            await self._call("note_creation", intent=json.dumps(intent))
            batch_id = await self._api.create(lines, intent)
        except CallFailedError as error:
            failure = error.failure
            if failure.kind == "fatal" and not failure.reached_model:
                self._report_refusal(failure.short_detail)
                await self._call.settle_rest(misses=_NO_MORE_BATCHES)
                return True
            if intent and failure.kind == "rate_limit":  # any other failure leaves it unknown whether there is a batch
                await self._call("note_creation")
            raise
        # With the intent again, in case Redis has lost it.
        await self._call("note_creation", intent=json.dumps(intent), provider_id=batch_id)
        log.info("a provider's batch was created", batch=self._api.name, id=batch_id, lines=len(lines))
        return False

    async def _adopt(self) -> bool:
        found = await self._api.find(json.loads(self._due["intent"]), set(self._due["others"]))
        if found.id:
            self._id = found.id
            await self._call("note_creation", provider_id=self._id)
            log.info("a provider's batch was found again", batch=self._api.name, id=self._id)
            return await self._poll()
        if found.is_undecided:
            self.trouble = _UNPROVEN if self._due["is_cancelling"] else None
        elif self._due["age_ms"] >= _UNANSWERED_MS:
            await self._call("note_creation")
        return False

    async def _poll(self) -> bool:
        assert self._id
        progress = await self._api.progress(self._id)
        self.done = progress.done
        if not progress.has_ended:
            if self._due["is_cancelling"] and not progress.is_cancelling:
                await self._api.cancel(self._id)
            return False
        await self._collect(self._id)
        if progress.rest == "refused":
            self._report_refusal(progress.reason)
        await self._call.settle_rest(
            unconfirmed=progress.rest == "unknown",
            too_many=progress.rest == "too_many",
            misses=1 if progress.rest == "unrun" else _NO_MORE_BATCHES,
        )
        return True

    def _report_refusal(self, reason: str) -> None:
        log.error("the provider refused a batch", model=self._provider.key, reason=self._provider.redact(reason))

    async def _read_lines(self) -> dict[int, str]:
        lines: dict[int, str] = {}
        page: dict[str, Any] = {"after": 0}
        while "after" in page:
            page = await self._call("read_lines", after=page["after"])
            lines |= zip(map(int, page["texts"][::2]), page["texts"][1::2], strict=True)
        return lines

    async def _collect(self, batch_id: str) -> None:
        lines: list[dict[str, Any]] = []
        answers: list[str] = []
        async for result in self._api.results(batch_id):
            if (number := self._api.number_of(result)) is None:
                continue
            lines.append({"number": number, **self._outcome(result)})
            if result.answer:
                answers += "answers[]", json.dumps(result.answer)
            if len(lines) == _LINES_A_CALL or sum(map(len, answers)) > MIB:
                await self._settle(lines, answers)
                lines, answers = [], []
        await self._settle(lines, answers)

    async def _settle(self, lines: Sequence[dict[str, Any]], answers: Sequence[str]) -> None:
        for overrun in await self._call.settle("settle_lines", *answers, lines=lines) if lines else ():
            log.error("a model call used more than was reserved", called=self._provider.key, reason=overrun)

    def _outcome(self, result: Result) -> dict[str, Any]:
        """Returns what a line is charged, as `settle_lines` takes it."""
        if not result.answer:
            return {"misses": _NO_MORE_BATCHES if result.is_refused else 1}
        reservation = CallReservation(CallEstimate(self._provider, 0, 0, terms=IN_BATCH), Grant(), lambda _: None)
        reservation.report(read_usage(result.answer.get("usage") or {}))
        used = reservation.used._asdict() | {"unpriced": reservation.unpriced}
        if saved := reservation.saved:
            used |= {"cache_saved": saved.cache, "tier_saved": saved.tier}
        return {"answered": True, "used": used, "unconfirmed": not reservation.confirmed}
