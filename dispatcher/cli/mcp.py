"""`dispatcher mcp`."""

from __future__ import annotations

from contextlib import aclosing
from typing import Annotated

import typer

from dispatcher.cli.connect import connect
from dispatcher.cli.frame import Options, command
from dispatcher.cli.printing import note
from dispatcher.support.ids import new_id


@command
async def mcp(
    options: Options,
    parent: Annotated[
        str | None, typer.Option(metavar="ID", help="Act as this parent, and see its tasks. Default: a new one.")
    ] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="The customer that its tasks belong to.")] = None,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="The longest that a call waits before it returns an id.")
    ] = 45,
) -> None:
    """Serve the dispatch tools to an MCP host, over stdio."""
    from dispatcher.mcp import Connection, serve_stdio

    request, folder = parent or f"mcp-{new_id()}", options.folder
    async with connect(options, start=True) as client:
        # A bad id, or a fleet with no settings, is refused now.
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
