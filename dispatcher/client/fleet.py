"""The verbs for what is larger than a task: a request, a tenant, and the fleet with its settings."""

from __future__ import annotations

import asyncio
import json
import math
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypedDict, TypeVar, Unpack, get_args

from dispatcher.client.specs import check_limit, id_of
from dispatcher.client.tasks import TaskVerbs
from dispatcher.errors import InvalidInputError, UnpublishedError, refuse_unknown
from dispatcher.names import SubagentRoute
from dispatcher.results.notices import Notice, read_notice
from dispatcher.store import decode
from dispatcher.store.functions import StoredConfig as StoredConfig  # front ends may not import the store
from dispatcher.store.signals import Watch
from dispatcher.support.text import nanos
from dispatcher.types import (
    DailySpend,
    Erasure,
    Event,
    PeriodUsage,
    RequestUsage,
    ScheduleStatus,
    Status,
    Task,
    Tenant,
    TenantOrder,
    Usage,
)

if TYPE_CHECKING:
    from dispatcher.config import FleetConfig, Role

T = TypeVar("T")
Check = Callable[[T], None] | None  # gets the target of a change, and raises an error to refuse the change

DEFAULT_DAYS = 31
_TENANTS_PER_CALL = 100
_PAUSE_POLL_SECONDS = 0.2
_FIRST_ERASE_POLL_SECONDS, _LAST_ERASE_POLL_SECONDS = 0.01, 0.5


class TenantSettings(TypedDict, total=False):
    weight: Annotated[float | None, "Its share of slot time, against the other tenants'. The default is 1."]
    max_concurrent: Annotated[int | None, "The most slots that it may hold on each model."]
    cost_per_day: Annotated[float | None, "USD in a UTC day, in place of maxCostPerTenantPerDay."]
    cost_per_month: Annotated[float | None, "USD in a UTC month, in place of maxCostPerTenantPerMonth."]


class Glance(NamedTuple):
    """A bounded sample of the tasks that run, wait or have just ended, with their ancestors and their requests."""

    tasks: list[Task]
    requests: list[RequestUsage]
    live_requests: int  # in the whole fleet
    approvals: int  # waiting in the whole fleet


class Counter(NamedTuple):
    """One metric. For the histograms `wait_ms` and `run_ms`, `label` is "sum" or one bucket's bound, not cumulative."""

    name: str
    model: str
    label: str
    value: int


class FleetVerbs(TaskVerbs):
    # A request: all the tasks below one `parent`, with their inbox and their budget

    async def notifications(self, parent: str, *, follow: bool = True) -> AsyncGenerator[Notice[Awaitable[None]], None]:
        """Yields the parent's unacknowledged notices, oldest first; then, unless `follow` is false, each new one."""

        async def ack(entry_id: str) -> None:
            await self._store.call("ack", parent, entry_id)

        last_id = None
        with self._watch_inbox(parent) as watch:
            while True:
                entries = await self._store.call("inbox", parent, *([last_id] if last_id else []))
                for last_id, fields in entries:
                    yield Notice(**read_notice(decode.pairs(fields)), ack=partial(ack, last_id))
                if not entries:
                    if not follow:
                        return
                    await watch.changed()

    def _watch_inbox(self, parent: str) -> AbstractContextManager[Watch]:
        """Returns a watch whose `changed()` returns when the parent may have a new notice."""
        return self._store.signals.watch("inbox", parent)

    async def cancel_request(self, parent: str) -> int:
        """Cancels every live task of the request, and returns how many there were."""
        live = int(await self._store.call("cancel_request", parent))
        await self._store.run_deferred()
        return live

    async def set_budget(
        self,
        parent: str,
        *,
        cost: float | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        sessions: int | None = None,
        temporary: bool = False,
        closed: bool | None = None,
    ) -> RequestUsage:
        """Gives one request limits of its own. Each includes what is spent already: to top up, give a higher one.

        They are kept for `budgetRetentionMs`. For an id that is used only once, `temporary` ones go with its tasks.
        While it is `closed`, all new work raises ConflictError. Its live tasks go on, unless they are cancelled.
        """
        limits = {"cost": cost, "input_tokens": input_tokens, "output_tokens": output_tokens, "sessions": sessions}
        return await self._set_budget(parent, limits, temporary=temporary, closed=closed)

    async def _set_budget(
        self, parent: str, limits: Mapping[str, Any], check: Check[RequestUsage] = None, **flags: bool | None
    ) -> RequestUsage:
        given = {name: nanos(each) if name == "cost" else each for name, each in limits.items() if each is not None}
        await self._change("set_budget", {"parent": parent, "limits": given, **flags}, check, decode.request_usage)
        return await self.usage(parent)

    async def _change(
        self, function: str, fields: Mapping[str, Any], check: Check[T], read: Callable[[decode.Fields], T]
    ) -> Any:
        """Calls a function that changes a target. With a `check`, Redis changes only the revision that has passed it.

        If someone else changes the target meanwhile, `check` is called again, as `update_config` does for the settings.
        """
        over = "" if check else None  # no revision is empty, so the first call only reads the target
        while True:
            reply = await self._store.call_with(function, {**fields, "over": over})
            if check and isinstance(reply, dict) and "revision" in reply:
                check(read(reply["target"]))
                over = reply["revision"]
            elif reply:  # false says that the function has more to do
                return reply

    async def usage(self, parent: str) -> RequestUsage:
        return decode.request_usage(await self._store.call("usage", parent))

    async def release_unconfirmed(
        self, *, tenant: str | None = None, parent: str | None = None, model: str | None = None, billed: float = 0
    ) -> Usage:
        """Frees unconfirmed spend in every account that it counts in, and returns how much it freed.

        It takes what matches all the filters given, which with none is everything. `billed` is what the provider did
        bill for those calls, in USD. That is charged in their place, shared out in proportion.
        """
        return await self._release({"tenant": tenant, "parent": parent, "model": model}, billed)

    async def _release(self, filters: Mapping[str, str | None], billed: float, check: Check[Usage] = None) -> Usage:
        fields = {"id": uuid.uuid4().hex, **filters, "billed": nanos(billed)}
        released = await self._change("release_unconfirmed", fields, check, decode.usage)
        await self._store.run_deferred()
        return decode.usage(released)

    async def erase(
        self,
        task: Task | str | None = None,
        *,
        parent: str | None = None,
        tenant: str | None = None,
        timeout: float | None = None,
    ) -> Erasure:
        """Stops and deletes everything of a task's tree, a request or a tenant. Only the amounts spent are kept.

        It returns once that is gone from Redis and from the live workers' disks, or after `timeout` seconds. Either
        way the fleet finishes it, and calling it again is safe.
        """
        if timeout is not None and (not isinstance(timeout, int | float) or not timeout >= 0):
            raise InvalidInputError(f"timeout must be a number of seconds from 0, not {timeout!r}")
        fields = {"id": uuid.uuid4().hex, "task": task and id_of(task), "parent": parent, "tenant": tenant}
        deadline, pause = time.monotonic() + (math.inf if timeout is None else timeout), _FIRST_ERASE_POLL_SECONDS
        while not (reply := await self._store.call_with("erase", fields))["done"]:
            if (left := deadline - time.monotonic()) <= 0:
                return Erasure(reply["tasks"], done=False)
            if reply["waits"]:
                await asyncio.sleep(min(pause, left))
                pause = min(2 * pause, _LAST_ERASE_POLL_SECONDS)
        await self._store.run_deferred()
        return Erasure(reply["tasks"], done=True)

    # Tenants: the customers that requests belong to

    async def set_tenant(self, name: str, **settings: Unpack[TenantSettings]) -> Tenant:
        """Changes the settings that are given, at once. None puts one back to its default."""
        refuse_unknown(settings, TenantSettings.__optional_keys__)
        return await self._set_tenant(name, settings)

    async def _set_tenant(self, name: str, settings: Mapping[str, Any], check: Check[Tenant] = None) -> Tenant:
        fields = {setting: _encode_tenant_setting(setting, value) for setting, value in settings.items()}
        await self._change("set_tenant", {"tenant": name, **fields}, check, decode.tenant)
        await self._store.run_deferred()
        return await self.tenant(name)

    async def tenant(self, name: str) -> Tenant:
        """Returns the tenant's settings, its tasks, and its present day and month. A new name has the defaults."""
        return decode.tenant((await self._store.call_with("tenants", {"names": [name]}))[0])

    async def tenants(
        self,
        *,
        limit: int | None = None,
        after: Tenant | str | None = None,
        order: TenantOrder = "name",
        search: str | None = None,
    ) -> list[Tenant]:
        """Lists the tenants that have settings, spend or a stored task, and whose names begin with `search`.

        The `order` "day" or "month" puts those first that have spent most in it. To page, give the last as `after`.
        """
        if limit is not None:
            check_limit(limit)
        if order not in get_args(TenantOrder):
            raise InvalidInputError(f"order must be name, day or month, not {order!r}")
        search, after = search or None, after.name if isinstance(after, Tenant) else after
        if search and after is not None and not str(after).startswith(str(search)):
            raise InvalidInputError("after must be a tenant that the same search has found")
        found: dict[str, Tenant] = {}
        pages = self._tenant_names(search, after) if order == "name" else self._names_by_spend(order, search, after)
        async for names in pages:
            wanted = [name for name in names if name not in found][: limit and limit - len(found)]
            for fields in await self._store.call_with("tenants", {"names": wanted}):
                found[fields["name"]] = decode.tenant(fields)
            if len(found) == limit:
                break
        return [*found.values()]

    async def tenant_spend(self, name: str | None = None, *, days: int = DEFAULT_DAYS) -> list[DailySpend]:
        """Returns what a tenant, or every tenant, spent by day and model in the last `days` UTC days, with today."""
        names = [name] if name is not None else [each async for page in self._tenant_names() for each in page]
        rows = []
        for each in names:
            rows += decode.daily_spend(each, await self._store.call_with("daily_spend", {"tenant": each, "days": days}))
        return rows

    async def _tenant_names(
        self, search: str | None = None, after: str | None = None, unit: str | None = None
    ) -> AsyncIterator[dict[str, int | None]]:
        """Yields pages of the tenants by name, each with its rank if it has spent in the day or month `unit`."""
        while True:
            reply = await self._store.call_with("tenant_names", {"search": search, "after": after, "unit": unit})
            names, ranks = sorted({*reply["listed"], *reply["with_tasks"]})[:_TENANTS_PER_CALL], dict(reply["ranks"])
            yield {name: ranks.get(name) for name in names}
            if len(names) < _TENANTS_PER_CALL:
                return
            after = names[-1]

    async def _names_by_spend(self, unit: str, search: str | None, after: str | None) -> AsyncIterator[Iterable[str]]:
        """Yields the tenants that have spent in the day or month, the highest first, and then the others by name."""
        if search and len(few := await anext(self._tenant_names(search, None, unit))) < _TENANTS_PER_CALL:
            names = sorted(few, key=lambda name: math.inf if (rank := few[name]) is None else rank)
            if after is None or after in few:  # sorting a few matches is cheaper than searching all the spenders
                yield names[names.index(after) + 1 if after else 0 :]
                return
        while reply := await self._store.call_with("spenders", {"unit": unit, "search": search, "after": after}):
            yield reply["names"]
            if (after := reply.get("after")) is None:
                break
        async for page in self._tenant_names(search, after, unit):
            yield [name for name, rank in page.items() if rank is None]

    async def _periods(self, tenant: str | None = None) -> tuple[PeriodUsage, PeriodUsage]:
        """Returns the present day and month of a tenant, or of the namespace."""
        reply = await self._store.call("periods", *([] if tenant is None else [tenant]))
        return decode.period_usage(reply["day"]), decode.period_usage(reply["month"])

    # Settings

    async def config(self) -> FleetConfig:
        """Returns the settings in force, with their sources, and the subagents."""
        stored = await self._store.load_config()
        return self._published(stored.config if stored else None)

    async def _refreshed_config(self, known: StoredConfig | None = None) -> StoredConfig | None:
        """Returns the settings, or None if there are none. It does not read them again if `known` is up to date."""
        return await self._store.load_config(unless=known.revision if known else "") or known

    async def set_config(self, values: Mapping[str, object] | None = None, *, unset: Iterable[str] = ()) -> FleetConfig:
        """Sets and unsets live values, all or none. They act at once, and last until they are unset."""
        keys = [unset] if isinstance(unset, str) else list(unset)
        return await self.update_config(lambda stored: stored.with_live(values or {}, keys))

    async def update_config(self, change: Callable[[FleetConfig], FleetConfig]) -> FleetConfig:
        """Stores `change(the settings in force)`. If someone else changes them meanwhile, it is called again."""
        stored, _ = await self._store.configure(lambda config: change(self._published(config)))
        await self._store.run_deferred()
        return stored.config

    async def publish(self, role: Role) -> FleetConfig:
        """Makes the role's settings and subagents those of the fleet. Live values stay, and no worker replaces them.

        It refuses a cost limit over an agent whose model has no price, as every worker would.
        """
        return await self._store.publish(role, check_prices=True)

    def _published(self, config: FleetConfig | None) -> FleetConfig:
        if config is None:
            advice = "start a worker or run `dispatcher config apply`"
            raise UnpublishedError(f"namespace {self._namespace} has no settings yet: {advice}")
        return config

    async def _route(self, subagent: str) -> SubagentRoute:
        return SubagentRoute(**await self._store.call("route", subagent))

    async def schedules(self) -> list[ScheduleStatus]:
        """Lists the role's schedules, with the next time and the latest run of each."""
        config, reply, found = await self.config(), await self._store.call("schedules"), []
        for name, each in config.published.schedules.items():
            state, now = json.loads(reply["states"].get(name, "{}")), int(reply["now"])
            after = int(state.get("after", now))
            next_at = each.latest_time(after, now) or each.next_time(max(after, now))
            runs = state.get("last_at"), state.get("task"), state.get("skipped", 0), state.get("problem")
            found.append(ScheduleStatus(name, each.subagent, each.cron, each.timezone, each.every_ms, next_at, *runs))
        return found

    # Pausing

    async def pause(self, model: str | None = None, *, wait: bool = False) -> None:
        """Starts no task and no model call on one model, or on any, until `resume`.

        Open calls finish, new tasks are accepted, and nothing expires. With `wait`, returns once nothing is running.
        """
        await self._set_paused(model, True)
        while wait and any(
            pool.active or pool.open_calls for pool in (await self.status()).pools if model in (None, pool.model)
        ):
            await asyncio.sleep(_PAUSE_POLL_SECONDS)

    async def resume(self, model: str | None = None) -> None:
        """Ends the pause of one model, or every pause."""
        await self._set_paused(model, False)

    async def _set_paused(self, model: str | None, paused: bool) -> None:
        """Pauses or resumes. It refuses a mistyped model, or an operator would think that the real one had stopped."""
        known = [*(pool.model for pool in (await self.status()).pools), *(await self.config()).models]
        if model is not None and model not in known:
            from dispatcher.config.values import nearest, plain

            match = nearest(model, known)
            raise InvalidInputError(f"no task runs on {plain(model)}" + (f"; did you mean {match}?" if match else ""))
        await self._store.call_with("set_paused", {"model": model, "paused": paused})
        await self._store.run_deferred()

    # Monitoring

    async def status(self) -> Status:
        return decode.status(await self._store.call("status"))

    async def _glance(self) -> Glance:
        reply = await self._store.call("glance")
        requests = [*map(decode.request_usage, reply["requests"])]
        return Glance([*map(decode.task, reply["tasks"])], requests, reply["live_requests"], reply["approvals"])

    async def _counters(self) -> list[Counter]:
        fields = dict(await self._store.call("counters"))
        return sorted(Counter._make((*field.split("\t"), int(value))) for field, value in fields.items())

    async def _events(self, after: str | None = None, count: int = 200) -> list[Event]:
        """Returns the latest transitions after the entry `after`, oldest first."""
        start = f"({after}" if after else "-"
        entries = await self._store.link.send("XREVRANGE", self._store.keys.events, "+", start, "COUNT", count)
        rows = [(entry_id, decode.pairs(flat)) for entry_id, flat in reversed(entries)]
        return [
            Event(entry_id, fields["event"], task_id, parent)
            for entry_id, fields in rows
            for task_id, parent in zip(fields["task"].split("\t"), fields["parent"].split("\t"), strict=True)
        ][-count:]

    async def _server(self) -> tuple[str, dict[str, str]]:
        """Returns the server's address, with no password, and the fields of INFO."""
        return str(self._store.server), await self._store.server_info()

    async def _audit(self) -> list[str]:
        """Returns a line for each slot or counter that is wrong, and repairs nothing."""
        return await self._store.maintenance.audit(repair=False)


def _encode_tenant_setting(setting: str, value: Any) -> Any:
    """Converts a value to the unit that Redis stores. False tells Redis to put the setting back to its default."""
    if value is None:
        return False
    if setting == "max_concurrent":
        return 0 if value is False else value  # Redis checks the range, and refuses 0
    if setting != "weight":
        return nanos(value)
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal) or not 0.001 <= float(value) <= 1000:
        raise InvalidInputError(f"weight must be a number from 0.001 to 1,000, not {value!r}")
    return round(value * decode.WEIGHT_UNIT)
