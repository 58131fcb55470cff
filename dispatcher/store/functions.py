"""Calls the Redis functions of one namespace, encodes their arguments, and stores the settings that they run under."""

from __future__ import annotations

import asyncio
import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import Context
from itertools import repeat
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from pydantic_core import PydanticSerializationError, ValidationError, from_json, to_json

from dispatcher.errors import ConfigError, InvalidInputError
from dispatcher.limits import MAX_SUBMISSION_BYTES, MIB
from dispatcher.store.decode import OutdatedError
from dispatcher.store.library import FORMAT
from dispatcher.store.link import Argument, Link
from dispatcher.store.server import Keys
from dispatcher.types import Claim, Parent

if TYPE_CHECKING:  # the settings' models are slow to import, and a producer seldom reads the settings
    from dispatcher.config import FleetConfig, Role

T = TypeVar("T")

IDS_A_CALL = 200
_LONG_TEXT_CHARS = 1000


class StoredConfig(NamedTuple):
    revision: str
    config: FleetConfig


class Functions:
    """Calls the Redis functions of one namespace over one link."""

    def __init__(self, link: Link, keys: Keys) -> None:
        self.link = link
        self.keys = keys
        self._key = keys.call(FORMAT)
        self.send_submissions: Callable[[], None] = lambda: None  # `Submissions` replaces it with its flush

    async def call(self, name: str, *arguments: Argument) -> Any:
        """Calls `dispatch_NAME`, and returns its JSON reply. Long text that came beside the JSON is under "texts"."""
        refuse_huge("an id", arguments)
        self.send_submissions()  # this call may be about a task that was submitted earlier in this turn
        while True:
            try:
                reply = await self.send(name, arguments)
            except OutdatedError:
                await self.migrate()
            else:
                return from_json(reply) if isinstance(reply, str) else {**from_json(reply[0]), "texts": reply[1]}

    def send(self, name: str, arguments: Iterable[Argument], *, binary: bool = False) -> asyncio.Future[Any]:
        """Sends a call of `dispatch_NAME`, and returns its future reply, undecoded."""
        return self.link.send("FCALL", f"dispatch_{name}", 1, self._key, *arguments, binary=binary)

    async def call_with(self, name: str, fields: Mapping[str, Any], *more: Argument) -> Any:
        """Calls a function that takes its arguments as one JSON object.

        Each long text is sent after the JSON, as its field's name and then itself (lua/lib/entry.lua). `more` adds
        such pairs.
        """
        short = dict(fields)
        for field, value in fields.items():
            if isinstance(value, list):
                refuse_huge(field, value)
            elif isinstance(value, str) and len(value) > _LONG_TEXT_CHARS:
                refuse_huge(field, (value,))
                more += field, as_bytes(short.pop(field))
        return await self.call(name, encode(short), *more)

    async def repeat(self, name: str, *arguments: Argument) -> None:
        """Calls a function that does a bounded share of a job, until it replies that nothing is left."""
        while await self.call(name, *arguments):
            pass

    async def run_deferred(self) -> None:
        """Finishes the follow-up work that was too much for the calls that caused it."""
        await self.repeat("run_deferred")

    async def load_config(self, *, unless: str = "") -> StoredConfig | None:
        """Reads the settings. Returns None if there are none, or if they are still at the revision `unless`."""
        from dispatcher.config import FleetConfig, Published

        reply = await self.call("settings", unless)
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
            stored = await self.load_config()
            config = change(stored.config if stored else None)
            revision = secrets.token_hex(8)
            fields = None if stored and config is stored.config else _config_fields(config)
            call = {"over": stored and stored.revision, "revision": revision, "fields": fields, "worker": worker}
            reply = await self.call_with("configure", call)
            if stored and reply != "stale" and (reply == "not_alone" or not fields):
                return stored, reply == "done"
            if reply == "done":
                return StoredConfig(revision, config), True

    async def publish(self, role: Role, *, check_prices: bool, own_slots: int | str | None = None) -> FleetConfig:
        """Stores the role's settings and subagents as applied, so that no worker replaces them. Live values stay."""
        from dispatcher.config import FleetConfig

        def with_role(stored: FleetConfig | None) -> FleetConfig:
            published = role.published.model_copy(update={"applied": True, "own_slots": own_slots})
            config = FleetConfig(published, stored.live if stored else {})
            if check_prices:
                config.check_prices()
            return config

        stored, _ = await self.configure(with_role)
        await self.run_deferred()
        return stored.config

    async def migrate(self) -> None:
        """Brings a namespace of an older stored format up to date. Any number of processes may do so at once."""
        if stored := await self.load_config():
            fields = {"revision": secrets.token_hex(8), "fields": _config_fields(stored.config)}
            await self.repeat("migrate", encode(fields))


class Part:
    """The base of the classes that group the workers' typed calls."""

    def __init__(self, functions: Functions) -> None:
        self._redis = functions


Entry = tuple[T, asyncio.Future[Any]]  # an item for a Combiner, and its future answer


class Combiner(Part, ABC, Generic[T]):
    """Makes one call of a Redis function for all the items that are added in one turn of the event loop.

    A full call is sent at once, so that Redis works on it while the next is filled.
    """

    _function: str
    _most: int  # items in one call

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self._unsent: list[Entry[T]] = []
        self._unsent_bytes = 0
        self._calls: dict[asyncio.Future[Any], list[Entry[T]]] = {}  # those that have no reply yet

    @abstractmethod
    def _prepare(self, entries: list[Entry[T]]) -> tuple[list[Entry[T]], Sequence[Argument]]:
        """Returns the entries to send, in the order of their answers, and the call's arguments."""

    @abstractmethod
    def _answers(self, reply: Any, items: Iterator[T]) -> Iterable[Any]:
        """Yields a value or an exception for each of the first items. The rest are sent again."""

    def _add(self, item: T, size: int = 0) -> asyncio.Future[Any]:
        if self._unsent_bytes + size > MIB:
            self._flush()
        loop = asyncio.get_running_loop()
        if not self._unsent:
            loop.call_soon(self._flush)
        answer = loop.create_future()
        self._unsent.append((item, answer))
        self._unsent_bytes += size
        if len(self._unsent) == self._most:
            self._flush()
        return answer

    def _flush(self) -> None:
        entries, self._unsent, self._unsent_bytes = self._unsent, [], 0
        if entries:
            self._send(entries)

    def _send(self, entries: list[Entry[T]]) -> None:
        try:
            entries, arguments = self._prepare(entries)
            if entries:
                self._expect(self._redis.send(self._function, arguments), entries)
                self._redis.link.flush()
        except Exception as error:
            _hand_out(entries, repeat(error))

    def _expect(self, call: asyncio.Future[Any], entries: list[Entry[T]]) -> None:
        self._calls[call] = entries
        call.add_done_callback(self._on_reply)

    def _on_reply(self, call: asyncio.Future[Any]) -> None:
        entries = self._calls.pop(call)
        if call.cancelled():
            return
        try:
            reply = call.result()  # None after a migration
            answers = [] if reply is None else [*self._answers(from_json(reply), (item for item, _ in entries))]
        except OutdatedError:
            # With a context of its own, its log lines belong to no task.
            self._expect(asyncio.create_task(self._redis.migrate(), context=Context()), entries)
        except Exception as error:
            _hand_out(entries, repeat(error))
        else:
            _hand_out(entries, answers)
            if rest := entries[len(answers) :]:
                self._send(rest)


def _hand_out(entries: list[Entry[Any]], answers: Iterable[Any]) -> None:
    for (_, future), answer in zip(entries, answers, strict=False):
        if future.done():  # its caller has given up
            continue
        if isinstance(answer, Exception):
            future.set_exception(answer)
        else:
            future.set_result(answer)


def pages(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    """Splits ids into lists that one call can take."""
    return (ids[start : start + IDS_A_CALL] for start in range(0, len(ids), IDS_A_CALL))


def refuse_huge(name: str, values: Iterable[object]) -> None:
    """Refuses text that is over every limit, before it is copied and sent. The Lua checks the exact limits."""
    for value in values:
        if isinstance(value, str) and len(value) > MAX_SUBMISSION_BYTES:
            raise InvalidInputError(f"{name} has {len(value)} characters, which is far over its limit")


def encode(fields: Mapping[str, Any]) -> bytes:
    """Returns JSON without the fields that are None, so that Lua need not tell null from absent."""
    try:
        return to_json({name: value for name, value in fields.items() if value is not None}, inf_nan_mode="strings")
    except PydanticSerializationError as error:
        raise InvalidInputError(f"an argument is not valid text or JSON: {error}") from None


def as_bytes(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInputError(f"an argument is not valid text: {error}") from None


def as_parent(parent: Parent | None) -> dict[str, Any]:
    return {"parent": parent.task_id, "token": parent.token} if isinstance(parent, Claim) else {"parent": parent}


def as_claim(claim: Claim) -> dict[str, Any]:
    return {"id": claim.task_id, "token": claim.token}


def _config_fields(config: FleetConfig) -> dict[str, str]:
    values = {**config.stored(), "live": config.live}
    return {name: json.dumps(value) for name, value in values.items()} | {
        "published": config.published.model_dump_json()
    }
