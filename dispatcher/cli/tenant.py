"""The `tenant` commands, which set each customer's share and limits, and show its spend."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from dispatcher import Dispatcher
from dispatcher.cli.connect import client_command, connect
from dispatcher.cli.options import Options
from dispatcher.cli.printing import cost_of_limit, note, print_json, table
from dispatcher.client.fleet import DEFAULT_DAYS
from dispatcher.config.values import MAX_COST, decimal_number, optional, whole_number
from dispatcher.errors import InvalidInputError
from dispatcher.support.text import one_line, spend_csv
from dispatcher.types import Tenant, TenantOrder

app = typer.Typer(help="Give each customer a share and limits, and see what it has spent.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The tenant's name.")]

_READERS: dict[str, Callable[[object], Any]] = {
    "weight": decimal_number("0.001", 1000),
    "max_concurrent": whole_number(1),
    "cost_per_day": decimal_number("0", MAX_COST),
    "cost_per_month": decimal_number("0", MAX_COST),
}
_HEADER = ("TENANT", "WEIGHT", "SLOTS", "WAITING", "LIVE", "TODAY", "THIS MONTH")


@app.command("set")
@client_command
async def set_tenant(
    options: Options,
    name: Name,
    weight: Annotated[str | None, typer.Option(metavar="N", help="Its share of slot time. Default: 1.")] = None,
    max_concurrent: Annotated[str | None, typer.Option(metavar="N", help="Its slot limit on each model.")] = None,
    cost_per_day: Annotated[str | None, typer.Option(metavar="USD", help="Its limit for a UTC day.")] = None,
    cost_per_month: Annotated[str | None, typer.Option(metavar="USD", help="Its limit for a UTC month.")] = None,
) -> None:
    """Change a tenant's settings. The value `none` puts one back to its default."""
    typed = dict(zip(_READERS, (weight, max_concurrent, cost_per_day, cost_per_month), strict=True))
    settings = {setting: _read_setting(setting, text) for setting, text in typed.items() if text is not None}
    if not settings:
        raise InvalidInputError("give at least one of --weight, --max-concurrent, --cost-per-day and --cost-per-month")
    async with connect(options) as client:
        _print_tenant(options, await client.set_tenant(name, **settings))


@app.command("show")
@client_command
async def show(options: Options, client: Dispatcher, name: Name) -> None:
    """Show a tenant's settings, its tasks, and what it has spent today and this month."""
    _print_tenant(options, await client.tenant(name))


@app.command("list")
@client_command
async def list_tenants(
    options: Options,
    client: Dispatcher,
    order: Annotated[TenantOrder, typer.Option(help="By name, or by spend in this day or month.")] = "name",
    search: Annotated[str | None, typer.Option(metavar="TEXT", help="Only names that begin with this.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="How many. Default: all.")] = None,
) -> None:
    """List the tenants that have settings, spend or a stored task."""
    tenants = await client.tenants(order=order, search=search, limit=limit)
    if options.json:
        for tenant in tenants:
            print_json(tenant)
    elif tenants:
        print(table(map(_row, tenants), _HEADER))
    elif search:
        note("No tenant's name begins with that.")
    else:
        note("There are no tenants. A task that is submitted with --tenant makes one.")


@app.command("spend")
@client_command
async def spend(
    options: Options,
    client: Dispatcher,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Default: every tenant.")] = None,
    days: Annotated[int, typer.Option(metavar="N", help="How many UTC days, today included.")] = DEFAULT_DAYS,
) -> None:
    """Print spend by tenant, day and model, as CSV."""
    rows = await client.tenant_spend(name, days=days)
    if options.json:
        for row in rows:
            print_json(row)
    else:
        sys.stdout.buffer.write(spend_csv(rows))


def _read_setting(setting: str, text: str) -> Any:
    try:
        return optional(_READERS[setting])(text)
    except ValueError as error:
        raise InvalidInputError(f"--{setting.replace('_', '-')} {error}") from None


def _print_tenant(options: Options, tenant: Tenant) -> None:
    if options.json:
        print_json(tenant)
        return
    print(table([_row(tenant)], _HEADER))
    if spent := tenant.month.exhausted or tenant.day.exhausted:
        print(f"\nIt takes no new tasks: {one_line(spent)}")


def _row(tenant: Tenant) -> tuple[object, ...]:
    slots = f"{tenant.active} of {tenant.max_concurrent}" if tenant.max_concurrent else tenant.active
    periods = (cost_of_limit(period, period.limit) for period in (tenant.day, tenant.month))
    return tenant.name, f"{tenant.weight:g}", slots, tenant.waiting, tenant.live_tasks, *periods
