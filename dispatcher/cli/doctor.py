"""The commands that check a set-up: `doctor` for a person, and `health` for a container runtime."""

from __future__ import annotations

import asyncio
import socket
import sys
from contextlib import closing, redirect_stdout
from enum import StrEnum
from functools import partial
from http.client import HTTPConnection, HTTPException
from typing import Annotated

import typer

from dispatcher.cli.connect import connect, find_url, read_role
from dispatcher.cli.options import DEFAULT_ROLE, Options, command
from dispatcher.cli.printing import print_answer, print_json, table
from dispatcher.errors import DispatchError, UnavailableError
from dispatcher.local import import_own_workers
from dispatcher.web import DEFAULT_PORT


@command
async def doctor(
    options: Options,
    online: Annotated[
        bool, typer.Option("--online", help="Also try the keys of public providers. It spends no tokens.")
    ] = False,
) -> None:
    """Check the role, its providers, Redis and the fleet, and say what to do about each finding."""
    import_own_workers()
    from dispatcher.monitoring.doctor import examine

    url = find_url(options)
    # An operator's machine may have only the URL.
    has_role = not url or options.role != DEFAULT_ROLE or options.role_file.exists()
    with redirect_stdout(sys.stderr):  # handlers may print as they are imported
        findings = await examine(partial(read_role, options) if has_role else None, url, options.namespace, online)

    problems = [finding for finding in findings if finding.level == "problem"]
    if options.json:
        print_json({"ok": not problems, "findings": findings})
    else:
        rows: list[tuple[str, str, str]] = []
        for finding in findings:
            rows.append((finding.level, finding.area, finding.text))
            if finding.advice:
                rows.append(("", "", f"-> {finding.advice}"))
        print(table(rows))
    if problems:
        raise typer.Exit(1 if all(problem.area == "fleet" for problem in problems) else 2)


class Service(StrEnum):
    WORKER = "worker"
    SWEEPER = "sweeper"
    WEB = "web"


@command
async def health(
    options: Options,
    part: Annotated[
        Service | None, typer.Argument(help="The process that should run on this host. Default: a worker on any host.")
    ] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="For web: where `serve` listens.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="N", help="For web: its port.")] = DEFAULT_PORT,
    timeout: Annotated[float, typer.Option(min=0.1, max=600, metavar="SECONDS", help="How long to wait.")] = 5,
) -> None:
    """Exit 0 if Redis answers and the process is alive and can work, and 1 if not. It reads no role file."""
    try:
        async with asyncio.timeout(timeout):
            healthy, detail = True, await _check_alive(options, part, host, port, timeout)
    except TimeoutError:
        healthy, detail = False, f"no answer in {timeout:g} s"
    except DispatchError as error:  # never exit 2, which Docker reserves
        healthy, detail = False, str(error)
    print_answer(options, {"ok": healthy, "detail": detail}, f"{'healthy' if healthy else 'unhealthy'}: {detail}")
    if not healthy:
        raise typer.Exit(1)


async def _check_alive(options: Options, part: Service | None, host: str, port: int, timeout: float) -> str:
    """Returns a line that says what is alive, or raises a DispatchError that says what is not."""
    async with connect(options) as client:
        if part == Service.WEB:  # the page is served even before any settings are published
            return await asyncio.to_thread(_check_web, host, port, timeout)
        status = await client.status()
    hosts = status.sweepers if part == Service.SWEEPER else [worker.host for worker in status.workers]
    here = socket.gethostname()
    alive, what = (here in hosts, f"{part} on {here}") if part else (bool(hosts), "worker")
    if not alive:
        raise UnavailableError(f"Redis answers, but namespace {status.namespace} has no live {what}")
    troubles = [worker.trouble for worker in status.workers if not part or worker.host == here]
    if part != Service.SWEEPER and (any if part else all)(troubles):
        raise UnavailableError(f"a {what} is alive, but {next(filter(None, troubles))}")
    return f"Redis answers, and a {what} is alive"


def _check_web(host: str, port: int, timeout: float) -> str:
    try:
        with closing(HTTPConnection(host.strip("[]"), port, timeout=timeout)) as connection:
            connection.request("GET", "/")
            code = connection.getresponse().status
    except (OSError, HTTPException, UnicodeError) as error:
        raise UnavailableError(f"nothing answers HTTP on port {port}: {error}") from None
    if code not in (200, 401):  # a demand for the token also shows that the server is up
        raise UnavailableError(f"the web page on port {port} answers {code}")
    return f"Redis answers, and so does the web page on port {port}"
