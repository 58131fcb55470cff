"""Finds the fleet that a command talks to, or starts one, and connects the command to it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any

from dispatcher import Dispatcher
from dispatcher.cli.options import DEFAULT_ROLE, Options, command
from dispatcher.cli.printing import warn_of_no_worker
from dispatcher.errors import ConfigError
from dispatcher.local.stack import find_running_stack, has_stored_queue, redis_alone
from dispatcher.names import PLANNER, REDIS_URL_VARIABLE

if TYPE_CHECKING:
    from dispatcher.config import Role


def client_command(function: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Makes a command that only talks to a fleet. It starts sooner than others, since it sets up no logging.

    If `function` has a parameter `client`, it is given a connected one. A command that must check its arguments first
    leaves that out, and calls `connect` itself.
    """

    @functools.wraps(function)
    async def connected(options: Options, **values: Any) -> None:
        async with connect(options) as client:
            await function(options, client, **values)

    return command(connected if "client" in inspect.signature(function).parameters else function, logs=None)


@asynccontextmanager
async def connect(
    options: Options, *, start: bool = False, needs: Sequence[str] = (), **stack: Any
) -> AsyncIterator[Dispatcher]:
    """Connects to the fleet. With `start` and no fleet, starts a local stack that can run the subagents in `needs`.

    `stack` has further options of `local_stack`.
    """
    if start and not find_url(options):
        async with Dispatcher.local(
            options.role,
            namespace=options.namespace,
            model=options.model,
            workspace=options.workspace,
            needs=needs,
            **stack,
        ) as client:
            yield client
        return
    async with Dispatcher(require_url(options), options.namespace) as client:
        if start:
            await _check_fleet(client, options, needs)
        yield client


async def check_model(client: Dispatcher, options: Options, subagents: Iterable[str]) -> None:
    """Refuses an unknown subagent, and one that the running fleet has on another model than --model names."""
    for name in subagents:
        route = await client._route(name)
        if options.model and route.kind in ("agent", "program") and route.model != options.model:
            raise ConfigError(
                f"the running fleet has {route.id} on {route.model}, and --model cannot change that: "
                "give it to `dispatcher up` or to the workers"
            )


async def _check_fleet(client: Dispatcher, options: Options, needs: Sequence[str]) -> None:
    """Refuses a running fleet that cannot honour --model, or cannot run the planner. Warns if it has no worker."""
    await check_model(client, options, needs)
    workers = (await client.status()).workers
    if not workers:
        warn_of_no_worker()
    elif PLANNER in needs and all(PLANNER in worker.lacks for worker in workers):
        raise ConfigError(f"no live worker can run the planner: {workers[0].lacks[PLANNER]}")


@asynccontextmanager
async def connect_to_settings(options: Options) -> AsyncIterator[Dispatcher]:
    """Connects to the fleet, or to the data of a stopped `up`: a live value may be why `up` does not start."""
    async with AsyncExitStack() as exits:
        url = find_url(options)
        if not url and has_stored_queue(options.folder):
            url = await exits.enter_async_context(redis_alone(options.folder))
        yield await exits.enter_async_context(Dispatcher(url or require_url(options), options.namespace))


def has_settings(options: Options) -> bool:
    return bool(find_url(options)) or has_stored_queue(options.folder)


def find_url(options: Options) -> str | None:
    """Returns the URL that was given, or else that of a `dispatcher up` in the workspace."""
    if options.redis_url:
        return options.redis_url
    stack = find_running_stack(options.folder)
    if stack and options.role != DEFAULT_ROLE and str(options.role_file.resolve()) != stack.role:
        raise ConfigError(
            f"`dispatcher up` in {options.folder} runs {stack.role}, not {options.role_file}: "
            "stop it, or give another --workspace"
        )
    return stack.url if stack else None


def require_url(options: Options) -> str:
    if url := find_url(options):
        return url
    raise ConfigError(
        f"there is no fleet to talk to: run `dispatcher up` in {options.folder}, "
        f"or give --redis-url or {REDIS_URL_VARIABLE}"
    )


def read_role(options: Options) -> Role:
    from dispatcher.config import load_role  # not at the top: a producer's command reads no role

    return load_role(options.role, model=options.model)
