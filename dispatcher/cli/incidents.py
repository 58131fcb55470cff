"""The commands for an incident: `failures`, `retry`, `pause`, `resume`, `release` and `erase`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

import typer

from dispatcher import Dispatcher
from dispatcher.cli.connect import client_command, connect
from dispatcher.cli.options import FilterFlags, Ids, OfRequest, OfTenant, Options, Timeout
from dispatcher.cli.printing import note, print_answer, print_json, print_list, print_task, shorten
from dispatcher.errors import InvalidInputError
from dispatcher.support.text import dollars
from dispatcher.types import Usage

Model = Annotated[str | None, typer.Argument(metavar="[MODEL]", help="A model key. Default: every model.")]


@client_command
async def failures(options: Options, client: Dispatcher, request: OfRequest = None, tenant: OfTenant = None) -> None:
    """Count the failed tasks that are neither retried nor handled, by cause."""
    causes = await client.failures(request=request, tenant=tenant, model=options.chosen_model())
    rows = (
        (f"{each.count:,}", each.code, each.subagent, each.model, each.latest.id, shorten(error.message, 80))
        for each in causes
        if (error := each.latest.error)
    )
    print_list(options, causes, ("TASKS", "CODE", "SUBAGENT", "MODEL", "NEWEST", "ITS MESSAGE"), rows, "No failures.")


@client_command
async def retry(options: Options, flags: FilterFlags, task_ids: Ids = None, request: OfRequest = None) -> None:
    """Run failed tasks again: those named, or all that match the options. Prints the new tasks' ids."""
    filters = flags.read(options) | {"request": request}
    if bool(task_ids) == any(value is not None for value in filters.values()):
        raise InvalidInputError("give either task ids, or filters such as --parent, --code, --tenant and --since")
    async with connect(options) as client:
        if task_ids:
            for task_id in task_ids:
                again = await client.retry(task_id)
                print_task(options, again, again.id)
            return
        report = await client.retry_all(**filters)
    if options.json:
        print_json(asdict(report))
    else:
        for new_id in dict.fromkeys(report.retried.values()):
            print(new_id)
        for task_id, error in report.refused.items():
            note(f"{task_id} was not retried: {error.message}")
        note(f"Retried {len(report.retried):,} of {len(report.retried) + len(report.refused):,} failed tasks.")
    if report.refused:
        raise typer.Exit(1)


@client_command
async def pause(
    options: Options,
    client: Dispatcher,
    model_key: Model = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return once no task or call is running.")] = False,
) -> None:
    """Start no task and no model call. Open calls finish, new tasks are accepted, and nothing expires."""
    model_key = options.chosen_model(model_key)
    await client.pause(model_key, wait=wait)
    print_answer(options, {"model": model_key, "paused": True}, f"paused {model_key or 'every model'}")


@client_command
async def resume(options: Options, client: Dispatcher, model_key: Model = None) -> None:
    """End a pause."""
    model_key = options.chosen_model(model_key)
    await client.resume(model_key)
    print_answer(options, {"model": model_key, "paused": False}, f"resumed {model_key or 'every model'}")


@client_command
async def release(
    options: Options,
    client: Dispatcher,
    parent: OfRequest = None,
    tenant: OfTenant = None,
    on_model: Annotated[str | None, typer.Option(metavar="MODEL", help="Only those on this model.")] = None,
    billed: Annotated[float, typer.Option(min=0, metavar="USD", help="What those calls did cost. It is charged.")] = 0,
) -> None:
    """Free the unconfirmed spend of calls that had no usage report: all of it, or what matches the options."""
    model = options.chosen_model(on_model)
    freed = await client.release_unconfirmed(tenant=tenant, parent=parent, model=model, billed=billed)
    tokens = f"{freed.input_tokens:,} tokens in and {freed.output_tokens:,} out"
    text = f"released {dollars(freed.cost)}, with {tokens}; charged {dollars(billed)}"
    print_answer(options, asdict(freed), "nothing is unconfirmed there" if freed == Usage() else text)


@client_command
async def erase(
    options: Options,
    client: Dispatcher,
    task_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="A task, with its tree.")] = None,
    parent: Annotated[str | None, typer.Option(metavar="ID", help="Everything of this request.")] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Everything of this tenant.")] = None,
    timeout: Timeout = None,
) -> None:
    """Stop and delete everything of a task, a request or a tenant, for good. Only the amounts spent are kept."""
    erasure = await client.erase(task_id, parent=parent, tenant=tenant, timeout=timeout)
    count = f"{erasure.tasks:,} task{'' if erasure.tasks == 1 else 's'}"
    text = f"erased {count}" if erasure.done else f"found {count} so far; the fleet goes on with the erasure"
    print_answer(options, asdict(erasure), text)
    if not erasure.done:
        raise typer.Exit(1)
