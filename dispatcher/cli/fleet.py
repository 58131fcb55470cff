"""The commands that stay running: up, worker, sweeper, serve and mcp."""

from __future__ import annotations

import asyncio
from contextlib import aclosing
from functools import partial
from typing import Annotated

import typer

from dispatcher import Dispatcher
from dispatcher.cli.connect import connect, read_role, require_url
from dispatcher.cli.options import Options, command
from dispatcher.cli.printing import note, print_json
from dispatcher.config import metrics_enabled
from dispatcher.errors import ConfigError
from dispatcher.local import import_own_workers, until_stopped
from dispatcher.local.stack import local_stack
from dispatcher.names import REDIS_URL_VARIABLE
from dispatcher.support import traces
from dispatcher.support.logs import configure_logging, log_level
from dispatcher.support.text import new_id
from dispatcher.web import DEFAULT_PORT, TOKEN_VARIABLE

_PATIENCE_SECONDS = 3  # how long `serve` waits for Redis: a 503 serves a caller better than a long silence

_service_command = partial(command, logs="info")


@_service_command
async def up(
    options: Options,
    workers: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="How many worker processes.")] = 1,
) -> None:
    """Run a local stack that keeps its queue, until Ctrl-C. Other commands in this folder use it."""
    if options.redis_url:
        raise ConfigError(
            f"`up` runs a Redis of its own, so it takes no --redis-url or {REDIS_URL_VARIABLE}; "
            "on yours, run `dispatcher worker`"
        )

    async def serve(stop: asyncio.Event) -> None:
        async with local_stack(
            options.role,
            namespace=options.namespace,
            model=options.model,
            workspace=options.workspace,
            workers=workers,
            persistent=True,
        ) as url:
            if stop.is_set():
                return
            if options.json:
                print_json({"url": url, "namespace": options.namespace, "workers": workers})
            else:
                print(url, flush=True)
            note(f"Ready. Commands in {options.folder} use this stack; elsewhere, set {REDIS_URL_VARIABLE} to its URL.")
            await stop.wait()
            note("Stopping once running tasks have had time to finish. Ctrl-C again stops at once.")

    await until_stopped(serve)


@command
def worker(
    options: Options,
    processes: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="How many worker processes.")] = 1,
    only: Annotated[
        list[str] | None, typer.Option(metavar="SUBAGENT", help="Take only this subagent's tasks. May be repeated.")
    ] = None,
    more: Annotated[list[str] | None, typer.Argument(metavar="[SUBAGENT]...", help="More names for --only.")] = None,
    max_jobs: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Tasks at once in each process. Default: 100; 1,000 if a model is auto."),
    ] = None,
    grace: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Time for tasks to finish on a stop.")] = 25,
) -> None:
    """Run tasks, until SIGTERM or Ctrl-C. A second signal skips the grace."""
    configure_logging(log_level("info"))
    role, url = read_role(options), require_url(options)
    import_own_workers()
    from workers.process.pool import WorkerSpec, run_pool
    from workers.process.worker import resolve_only

    if more and not only:
        raise ConfigError(f"to take only some subagents' tasks, write --only {' '.join(more)}")
    chosen = resolve_only(role, [*only, *(more or ())]) if only else None
    given = {"workspace": options.workspace, "max_jobs": max_jobs, "only": chosen}
    run_pool(WorkerSpec(role, url, options.namespace, grace, given), processes)


@_service_command
async def sweeper(options: Options) -> None:
    """Do the periodic work, such as deleting old results, in place of a worker. Stops on SIGTERM or Ctrl-C."""
    url = require_url(options)
    import_own_workers()
    from workers.process.sweeper import run_sweeper

    await until_stopped(lambda stop: run_sweeper(url, options.namespace, stop=stop, workspace=options.folder))


@_service_command
async def serve(
    options: Options,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help=f"Any but a loopback address needs {TOKEN_VARIABLE}.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free one.")] = DEFAULT_PORT,
) -> None:
    """Serve the live page, the HTTP API and the metrics."""
    import_own_workers()
    from dispatcher.web import app
    from dispatcher.web.access import Tokens
    from dispatcher.web.feed import Feed
    from dispatcher.web.site import Site

    tokens, metrics = Tokens.from_environment(), metrics_enabled()
    with app.listen(host, port, tokens) as listener, traces.exporting():
        async with Dispatcher(require_url(options), options.namespace, patience=_PATIENCE_SECONDS) as client:
            site = Site(client, Feed(client), options.folder, metrics)
            await until_stopped(partial(app.serve, site, tokens, listener))


@command
async def mcp(
    options: Options,
    parent: Annotated[
        str | None, typer.Option(metavar="ID", help="The request that its tasks belong to. Default: a new one.")
    ] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="The customer that its tasks belong to.")] = None,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="The longest that a call waits before it returns an id.")
    ] = 45,
) -> None:
    """Serve the dispatch tools to an MCP host, over stdio."""
    from dispatcher.mcp import Connection, serve_stdio

    request, folder = f"mcp-{new_id()}" if parent is None else parent, options.folder
    async with connect(options, start=True) as client:
        # Read the inbox once, so that a bad id or a fleet with no settings fails before the host connects.
        async with aclosing(client.notifications(request, follow=False)) as notices:
            await anext(notices, None)
        note(f"serving as parent {request}")
        await serve_stdio(
            Connection(
                client=client,
                parent=request,
                request=request,
                tenant=tenant,
                workspace=folder,
                cwd=folder,
                patience=wait,
            )
        )
