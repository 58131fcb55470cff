"""What the front ends look at, beyond the public verbs. Nothing here changes anything."""

from __future__ import annotations

from dispatcher.client.base import Client
from dispatcher.store.library import DURATION_BUCKETS_MS
from dispatcher.store.settings import StoredConfig
from dispatcher.store.tasks import Route
from dispatcher.store.views import Counter, Glance
from dispatcher.types import Event

__all__ = ["DURATION_BUCKETS_MS", "Counter", "StoredConfig"]


async def route(client: Client, subagent: str) -> Route:
    return await client._store.tasks.route(subagent)


async def whole_prompt(client: Client, task_id: str) -> str:
    return (await client._store.tasks.payload(task_id))["prompt"]


async def glance(client: Client) -> Glance:
    return await client._store.views.glance()


async def counters(client: Client) -> list[Counter]:
    return await client._store.views.counters()


async def transitions(client: Client, after: str | None) -> list[Event]:
    return await client._store.views.events(after)


async def refreshed_config(client: Client, known: StoredConfig | None) -> StoredConfig | None:
    """`known` itself unless the settings have changed since, which saves reading them."""
    return await client._store.settings.load(unless=known.revision if known else "") or known


async def server(client: Client) -> tuple[str, dict[str, str]]:
    """The server's address, fit to show, and the fields of INFO."""
    return str(client._store.server), await client._store.views.server_info()


async def audit(client: Client) -> list[str]:
    """A line for each slot or counter that is wrong."""
    return await client._store.maintenance.audit(repair=False)
