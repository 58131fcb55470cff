"""The operator's routes: settings, limits, tenants, the status, the feed and the metrics."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BeforeValidator, Field

from dispatcher.client.fleet import DEFAULT_DAYS, TenantSettings
from dispatcher.config.fleet import with_typed_values
from dispatcher.config.settings import METRICS_VARIABLE
from dispatcher.config.values import MAX_COST, OptionalCount, decimal_number, optional
from dispatcher.monitoring.metrics import exposition, read_metrics
from dispatcher.support.text import spend_csv
from dispatcher.types import DailySpend, Erasure, RequestUsage, ScheduleStatus, Status, Tenant, TenantOrder, Usage
from dispatcher.web.access import ADMIN_ONLY, is_admin
from dispatcher.web.feed import TOPICS, Topic, settings_view
from dispatcher.web.forms import Action, SettingEdits, check_cost_limit
from dispatcher.web.site import Body, CurrentSite, EventStream, Id, make_router, with_options

router = make_router("fleet")


# Watching the fleet


@router.get("/api/status")
async def get_status(site: CurrentSite) -> Status:
    """The pools and the workers. It costs the same however many tasks wait."""
    return await site.client.status()


@router.get("/api/schedules")
async def list_schedules(site: CurrentSite) -> list[ScheduleStatus]:
    """The role's schedules, with the next time and the latest run of each."""
    return await site.client.schedules()


@router.get("/api/events", response_class=EventStream)
async def stream_events(site: CurrentSite, topic: Annotated[list[Topic] | None, Query()] = None) -> Response:
    """Server-sent events, of every topic or of those asked for. A slow reader skips to the latest of each."""
    return EventStream(site.feed.stream(topic or TOPICS))


@router.get("/api/updates")
async def get_updates(
    site: CurrentSite,
    after: Annotated[int, Query(description="The `version` of the last answer. What it had is left out.")] = 0,
) -> Response:
    """The latest `fleet` or `problem`, `settings` and `history` of /api/events, for a reader that polls."""
    return Response(await site.feed.poll(after), media_type="application/json")


@router.get("/metrics", response_class=PlainTextResponse)
async def get_metrics(site: CurrentSite) -> Response:
    """The whole fleet's metrics, for Prometheus."""
    if not site.metrics:
        raise HTTPException(404, f"metrics are off: start the server with {METRICS_VARIABLE}=1")
    metrics = await read_metrics(site.client)
    return Response(exposition(metrics), media_type=CONTENT_TYPE_PLAIN_0_0_4)


# Settings


@router.get("/api/access")
async def get_access(request: Request) -> dict[str, bool]:
    """Whether this caller may change limits."""
    return {"admin": is_admin(request)}


@router.get("/api/settings")
async def get_settings(site: CurrentSite, request: Request) -> dict[str, Any]:
    """Each setting's value and source, the subagents, the planner's tools, and whether this caller may change any."""
    config, status = await site.client.config(), await site.client.status()
    return settings_view(config, status) | {"writable": is_admin(request)}


@router.patch("/api/settings", dependencies=ADMIN_ONLY)
async def change_settings(site: CurrentSite, request: Request, changes: dict[str, Any]) -> dict[str, Any]:
    """Sets live values by key, all or none, and answers as GET does. null or "" unsets one; "none" is no limit."""
    await site.client.update_config(lambda config: with_typed_values(config, changes))
    return await get_settings(site, request)


@router.post("/api/settings/edits", dependencies=ADMIN_ONLY)
async def save_edits(site: CurrentSite, edits: SettingEdits) -> dict[str, Any]:
    """As PATCH, for a form: it refuses a conflict with someone else's change, and values that cannot work."""
    status = await site.client.status()
    return settings_view(await site.client.update_config(lambda config: edits.applied_to(config, status)), status)


@router.post("/api/settings/preview")
async def preview_edits(site: CurrentSite, edits: SettingEdits) -> dict[str, Any]:
    """The settings as they would be after these edits. It changes nothing."""
    status = await site.client.status()
    return settings_view(edits.applied_to(await site.client.config(), status), status)


# A request's budget, and the pause


class RequestLimits(Action):
    """Each limit is a total, spent or not, as a number or as text. One that is left out stays as it is."""

    cost: Annotated[float | None, BeforeValidator(optional(decimal_number("0", MAX_COST)))] = None
    input_tokens: OptionalCount = None
    output_tokens: OptionalCount = None
    sessions: OptionalCount = None
    closed: bool | None = None
    """Whether it refuses all new work."""


@router.put("/api/usage/{id}/limits", dependencies=ADMIN_ONLY)
async def set_budget(site: CurrentSite, parent: Id, limits: RequestLimits) -> RequestUsage:
    """Gives one request limits of its own. To top it up, give a higher one."""
    wanted = limits.model_dump(exclude={"seen"}, exclude_none=True)
    config = await site.client.config()

    def check(usage: RequestUsage) -> None:
        limits.require_unchanged(asdict(usage.limits) | {"closed": usage.closed}, wanted)
        if usage.limits.cost is None and limits.cost:
            check_cost_limit(config, "cost")

    amounts = limits.model_dump(exclude={"seen", "closed"})
    return await site.client._set_budget(parent, amounts, check if limits.seen else None, closed=limits.closed)


class Release(Action):
    """It takes what matches all the filters given, which with none is everything.

    `seen` may have `unconfirmed`: that of the request, or else of the tenant's month, or else of the fleet's.
    """

    tenant: str | None = None
    parent: str | None = None
    model: str | None = None
    billed: Annotated[float, BeforeValidator(decimal_number("0", MAX_COST))] = 0
    """What the provider did bill for those calls, in USD. It is charged in their place."""


@router.post("/api/release", dependencies=ADMIN_ONLY)
async def release_unconfirmed(site: CurrentSite, body: Release = Release()) -> Usage:
    """Frees unconfirmed spend in every account that it counts in, and answers with how much it freed."""

    def check(held: Usage) -> None:
        body.require_unchanged({"unconfirmed": held.cost}, {"unconfirmed": 0})
        if not held.cost and any(body.seen.values()):
            raise _AlreadyReleasedError

    try:
        filters = body.model_dump(exclude={"seen", "billed"})
        return await site.client._release(filters, body.billed, check if body.seen else None)
    except _AlreadyReleasedError:
        return Usage()


class _AlreadyReleasedError(Exception):
    """Ends a release that repeats an earlier one, so that `billed` is not charged again."""


class Erase(Body):
    """Give exactly one of `task`, `parent` and `tenant`."""

    task: str | None = None
    parent: str | None = None
    tenant: str | None = None
    timeout: float = Field(default=20, ge=0, le=3600)
    """How many seconds to wait. After that the answer is a 202, and the fleet goes on with the erasure."""


@router.post("/api/erase", dependencies=ADMIN_ONLY)
async def erase(site: CurrentSite, body: Erase, response: Response) -> Erasure:
    """Stops and deletes everything of a task's tree, a request or a tenant. Only the amounts spent are kept."""
    erasure = await site.client.erase(**body.model_dump())
    response.status_code = 200 if erasure.done else 202
    return erasure


class Pause(Body):
    model: str | None = None
    """Without it, every model."""


@router.post("/api/pause", dependencies=ADMIN_ONLY)
async def pause(site: CurrentSite, body: Pause = Pause()) -> Status:
    """Starts no task and no model call. Open calls finish, new tasks are accepted, and nothing expires."""
    await site.client.pause(body.model)
    return await site.client.status()


@router.post("/api/resume", dependencies=ADMIN_ONLY)
async def resume(site: CurrentSite, body: Pause = Pause()) -> Status:
    """Ends a pause."""
    await site.client.resume(body.model)
    return await site.client.status()


# Tenants and their spend

Days = Annotated[int, Query(description="How many UTC days, today included. At most 400.")]
OfTenant = Annotated[str | None, Query(description="Without it, every tenant.")]


@with_options(TenantSettings)
class TenantChanges(Action):
    """A setting that is left out stays as it is, and null puts one back to its default."""


class _Csv(Response):
    media_type = "text/csv"


@router.get("/api/tenants")
async def list_tenants(
    site: CurrentSite,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str | None, Query(description="The last name of the previous page.")] = None,
    order: Annotated[TenantOrder, Query(description="By name, or by spend in the present day or month.")] = "name",
    search: Annotated[str | None, Query(description="Only those whose names begin with this.")] = None,
) -> list[Tenant]:
    """The tenants that have settings, spend or a stored task."""
    return await site.client.tenants(limit=limit, after=after, order=order, search=search)


@router.get("/api/tenants/{id}")
async def get_tenant(site: CurrentSite, name: Id) -> Tenant:
    """The tenant's settings, its tasks, and its present day and month. A name that is new has the defaults."""
    return await site.client.tenant(name)


@router.patch("/api/tenants/{id}", dependencies=ADMIN_ONLY)
async def set_tenant(site: CurrentSite, name: Id, changes: TenantChanges) -> Tenant:
    """Changes the settings that are given, all or none."""
    wanted = changes.model_dump(exclude={"seen"}, exclude_unset=True)
    config = await site.client.config()

    def check(tenant: Tenant) -> None:
        in_force = wanted | ({"weight": wanted["weight"] or 1} if "weight" in wanted else {})
        changes.require_unchanged(asdict(tenant), in_force)
        for key in ("cost_per_day", "cost_per_month"):
            if wanted.get(key) and not changes.seen.get(key):
                check_cost_limit(config, key)

    return await site.client._set_tenant(name, wanted, check if changes.seen else None)


@router.get("/api/spend")
async def get_spend(site: CurrentSite, tenant: OfTenant = None, days: Days = DEFAULT_DAYS) -> list[DailySpend]:
    """What tenants spent, by day and model."""
    return await site.client.tenant_spend(tenant, days=days)


@router.get("/api/spend.csv", response_class=_Csv)
async def export_spend(site: CurrentSite, tenant: OfTenant = None, days: Days = DEFAULT_DAYS) -> Response:
    """The same, for a spreadsheet."""
    table = spend_csv(await site.client.tenant_spend(tenant, days=days))
    return _Csv(table, headers={"Content-Disposition": 'attachment; filename="spend.csv"'})
