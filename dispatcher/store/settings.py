"""The settings in force."""

from __future__ import annotations

import json
import secrets
from collections.abc import Callable
from typing import NamedTuple

from pydantic import ValidationError

from dispatcher.config import FleetConfig, Published
from dispatcher.errors import ConfigError
from dispatcher.store.functions import Part, encode


class StoredConfig(NamedTuple):
    revision: str
    config: FleetConfig


class SettingsStore(Part):
    async def load(self, *, unless: str = "") -> StoredConfig | None:
        """None if there are none, or if they are still at the revision `unless`."""
        reply = await self._redis.call("settings", unless)
        if not reply:
            return None
        try:
            published = Published.model_validate_json(reply["published"])
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise ConfigError(f"this release cannot read the fleet's {key}: upgrade it to that of the fleet") from None
        return StoredConfig(reply["revision"], FleetConfig(published, json.loads(reply["live"])))

    async def configure(
        self, change: Callable[[FleetConfig | None], FleetConfig], *, worker: str | None = None
    ) -> tuple[StoredConfig, bool]:
        """Atomically stores `change(what is stored)`. Returns what is stored then, and whether that is the change.

        A starting `worker` takes its lease in the same step, and changes nothing while another worker is alive.
        """
        while True:
            stored = await self.load()
            config = change(stored.config if stored else None)
            revision = secrets.token_hex(8)
            fields = None if stored and config is stored.config else _fields(config)
            call = {"over": stored and stored.revision, "revision": revision, "fields": fields, "worker": worker}
            verdict = await self._redis.call_with("configure", call)
            if stored and verdict != "stale" and (verdict == "not_alone" or not fields):
                return stored, verdict == "done"
            if verdict == "done":
                return StoredConfig(revision, config), True

    async def migrate(self) -> None:
        """Brings a namespace of an older stored format up to date. Any number of processes may do so at once."""
        if stored := await self.load():
            arguments = encode({"revision": secrets.token_hex(8), "fields": _fields(stored.config)})
            await self._redis.repeat("migrate", arguments)

    async def set_paused(self, model: str | None, paused: bool) -> None:
        """Stops or starts handing out the slots of one model, or of all."""
        await self._redis.call_with("set_paused", {"model": model, "paused": paused})
        await self._redis.run_deferred()


def _fields(config: FleetConfig) -> dict[str, str]:
    values = {**config.stored(), "live": config.live}
    return {name: json.dumps(value) for name, value in values.items()} | {
        "published": config.published.model_dump_json()
    }
