"""The verbs for the fleet as a whole: its status and its settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from dispatcher.client.base import Client
from dispatcher.config import FleetConfig, Role
from dispatcher.errors import UnpublishedError
from dispatcher.types import Status


async def status(self: Client) -> Status:
    return await self._store.views.status()


async def config(self: Client) -> FleetConfig:
    """The settings in force, with their sources, and the subagents."""
    return _published(self, await config_if_any(self))


async def config_if_any(client: Client) -> FleetConfig | None:
    stored = await client._store.settings.load()
    return stored.config if stored else None


async def set_config(
    self: Client, values: Mapping[str, object] | None = None, *, unset: Iterable[str] = ()
) -> FleetConfig:
    """Sets and unsets live values, all or none. They act at once, and last until they are unset."""
    keys = [unset] if isinstance(unset, str) else list(unset)
    return await update_config(self, lambda stored: stored.with_live(values or {}, keys))


async def update_config(self: Client, change: Callable[[FleetConfig], FleetConfig]) -> FleetConfig:
    """Stores `change(the settings in force)`. If someone else changes them meanwhile, it is called again."""
    return await _configure(self, lambda stored: change(_published(self, stored)))


async def publish(self: Client, role: Role) -> FleetConfig:
    """Makes the role's settings and subagents those of the fleet. Live values stay, and no worker replaces them.

    It refuses a cost limit over an agent whose model has no price, as every worker would.
    """

    def checked(stored: FleetConfig | None) -> FleetConfig:
        changed = _with_role(stored, role)
        changed.check_prices()
        return changed

    return await _configure(self, checked)


async def publish_locally(client: Client, role: Role) -> FleetConfig:
    """For a local stack, which may be started for a handler alone. Its workers check the prices if they load agents."""
    return await _configure(client, lambda stored: _with_role(stored, role))


def _with_role(stored: FleetConfig | None, role: Role) -> FleetConfig:
    return FleetConfig(role.published.model_copy(update={"applied": True}), stored.live if stored else {})


async def _configure(client: Client, change: Callable[[FleetConfig | None], FleetConfig]) -> FleetConfig:
    stored, _ = await client._store.settings.configure(change)
    await client._store.run_deferred()
    return stored.config


def _published(client: Client, stored: FleetConfig | None) -> FleetConfig:
    if stored is None:
        advice = "start a worker or run `dispatcher config apply`"
        raise UnpublishedError(f"namespace {client._namespace} has no settings yet: {advice}")
    return stored
