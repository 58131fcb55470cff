"""The verbs for tenants: the customers that requests belong to."""

from __future__ import annotations

from decimal import Decimal
from typing import Annotated, Any, TypedDict, Unpack

from dispatcher.client import listing
from dispatcher.client.base import Client
from dispatcher.client.specs import refuse_unknown
from dispatcher.errors import ConflictError, InvalidInputError
from dispatcher.store.tenants import WEIGHT_UNIT
from dispatcher.support.money import nanos
from dispatcher.types import DailySpend, Tenant

DEFAULT_DAYS = 31


class TenantSettings(TypedDict, total=False):
    weight: Annotated[float | None, "Its share of slot time, against the other tenants'. The default is 1."]
    max_concurrent: Annotated[int | None, "The most slots that it may hold on each model."]
    cost_per_day: Annotated[float | None, "USD in a UTC day, in place of maxCostPerTenantPerDay."]
    cost_per_month: Annotated[float | None, "USD in a UTC month, in place of maxCostPerTenantPerMonth."]


async def set_tenant(self: Client, name: str, **settings: Unpack[TenantSettings]) -> Tenant:
    """Changes the settings that are given, at once and for good. None puts one back to its default."""
    refuse_unknown(settings, TenantSettings.__optional_keys__)
    await self._store.tenants.change(name, {setting: _stored(setting, value) for setting, value in settings.items()})
    return await tenant(self, name)


async def tenant(self: Client, name: str) -> Tenant:
    """The tenant's settings, its tasks, and its present day and month. A name that is new has the defaults."""
    return (await self._store.tenants.describe([name]))[0]


async def tenants(self: Client, *, limit: int | None = None, after: Tenant | str | None = None) -> list[Tenant]:
    """Every tenant that has settings, spend or a stored task, by name. With `limit`, a page: then pass its last."""
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise InvalidInputError(f"limit must be a whole number from 1, not {limit!r}")
    found: list[Tenant] = []
    async for names in self._store.tenants.pages_of_names(after.name if isinstance(after, Tenant) else after):
        found += await self._store.tenants.describe(names[: limit and limit - len(found)])
        if len(found) == limit:
            break
    return found


async def tenant_spend(self: Client, name: str | None = None, *, days: int = DEFAULT_DAYS) -> list[DailySpend]:
    """What a tenant, or every tenant, spent by day and model in the last `days` UTC days, today included."""
    store = self._store.tenants
    names = [name] if name is not None else [each async for page in store.pages_of_names() for each in page]
    return [row for each in names for row in await store.daily_spend(each, days)]


async def check_owner(client: Client, request: str, name: str) -> None:
    """Raises ConflictError if the request has tasks that are not this tenant's."""
    await tenant(client, name)  # which checks the name
    if any(task.tenant != name for task in await listing.tasks(client, request=request, limit=1)):
        raise ConflictError(f"request {request!r} does not belong to tenant {name!r}: give another parent")


def _stored(setting: str, value: Any) -> Any:
    """The value in the store's unit. The store checks `max_concurrent`, but would take False for None."""
    if value is None:
        return None
    if setting == "max_concurrent":
        return 0 if value is False else value
    if setting != "weight":
        return nanos(value)
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal) or not 0.001 <= float(value) <= 1000:
        raise InvalidInputError(f"weight must be a number from 0.001 to 1,000, not {value!r}")
    return round(value * WEIGHT_UNIT)
