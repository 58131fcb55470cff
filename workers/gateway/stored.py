"""Keeps a task to its own objects in the provider's account: stored responses, files, containers and the like.

Every task's calls go out with the same API key, so the provider would show any of them what the others have stored.
The gateway therefore notes the ids in each reply, and forwards a request that names an id, in its path or its body,
only if the task's own session made that object. This holds with or without a limit.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from dispatcher.errors import ClaimLostError
from dispatcher.limits import MAX_STORED_IDS
from dispatcher.store import Store
from dispatcher.store.functions import as_claim
from dispatcher.types import Claim
from workers.gateway.protocols import BadRequestError, Json, as_object, objects_in
from workers.providers.provider import how_to_allow

# A path is a collection, then the id of one of its objects, then anything that is a part of that object.
_PATH = re.compile(
    r"(?P<collection>(/(audio|images|chat|messages|fine_tuning|v\d\w*)(?=/.))?/[^/]+)(/(?P<id>[^/]+)(?P<part>/.*)?)?"
)
_ID_FIELDS = frozenset(
    {"previous_response_id", "previous_message_id", "conversation", "container", "container_id", "vector_store_ids"}
    | {"file_id", "file_ids", "input_file_id", "training_file", "validation_file", "assistant_id"}
)
# These hold the user's own data, where a field such as `file_id` means something else.
_USERS_FIELDS = frozenset(
    {"metadata", "client_metadata", "diagnostics", "arguments"}
    | {"parameters", "input_schema", "schema", "input_examples"}
)
_FORM_FIELD = re.compile(rb'name="(\w+)(?:\[\])?"\r\n\r\n([^\r]*)')

# Where a reply has the ids of what the provider made. Its other fields can repeat what a client or a model wrote.
_MADE_IDS = ("id", "file_id", "container_id", "output_file_id", "error_file_id")
_MADE_WITHIN = (
    *("response", "output", "item", "annotations"),
    *("message", "content", "content_block", "container", "delta"),
)
_LONGEST_ID = 200
_IDS_A_CALL = 200


class StoredObjects:
    """Tracks the ids of the objects that one session has made. Redis keeps them for its later attempts and tasks."""

    def __init__(self, store: Store, claim: Claim) -> None:
        self._store = store
        self._claim = claim
        self._own: dict[str, None] = {}  # used as an ordered set
        self.unsaved: list[str] = []

    def note(self, reply: Json, *, is_stored: bool) -> None:
        """Notes the ids in a reply or an event. If the provider keeps nothing of it, neither does Redis."""
        for made in _made_ids(reply):
            if made not in self._own and len(made) <= _LONGEST_ID and made.isascii():
                self._remember(made)
                if is_stored:
                    self.unsaved.append(made)

    async def save(self) -> None:
        with suppress(ClaimLostError):
            while ids := self.unsaved[:_IDS_A_CALL]:
                del self.unsaved[:_IDS_A_CALL]
                await self._store.call_with("note_stored", {**as_claim(self._claim), "ids": ids})

    async def check_path(self, method: str, path: str, allowed: Collection[str]) -> None:
        """Raises BadRequestError unless the request lists models, makes an object, or is about the session's own."""
        parts, collection = _PATH.fullmatch(path.removesuffix("/")), collection_of(path)
        if collection in allowed or (collection == "/models" and method in ("GET", "HEAD")):
            return
        if parts and (not await self._foreign([parts["id"]]) if parts["id"] else method == "POST"):
            return
        problem = f"{method} {path} would reach what this task did not make, in an account that all tasks share"
        raise BadRequestError(f"{problem}. {how_to_allow(collection)}")

    async def check_body(self, body: Json, raw: bytes, allowed: Collection[str]) -> None:
        """Raises BadRequestError if the body, as JSON or as a form, names an object that the session did not make."""
        pairs = () if body else _FORM_FIELD.findall(raw)
        form = [{name.decode(): value.decode(errors="replace")} for name, value in pairs]
        fields = {named: field for field, named in _named_ids([body, *form]) if field not in allowed}
        if foreign := await self._foreign(fields):
            field = fields[foreign]
            problem = f"`{field}` names {foreign[:_LONGEST_ID]!r}, which this task did not make"
            raise BadRequestError(f"{problem}. {how_to_allow(field)}")

    async def _foreign(self, ids: Collection[str]) -> str | None:
        """Returns one of the ids that the session did not make, if there is any."""
        unknown = [each for each in ids if each not in self._own]
        if odd := next((each for each in unknown if len(each) > _LONGEST_ID or not each.isascii()), None):
            return odd
        for start in range(0, len(unknown), _IDS_A_CALL):
            some = unknown[start : start + _IDS_A_CALL]
            if foreign := await self._store.call_with("find_foreign", {**as_claim(self._claim), "ids": some}):
                return str(foreign)
            for each in some:
                self._remember(each)
        return None

    def _remember(self, made: str) -> None:
        self._own[made] = None
        if len(self._own) > MAX_STORED_IDS:
            del self._own[next(iter(self._own))]


def describes_one_object(path: str) -> bool:
    """Whether a GET of the path gives the provider's record of one object, and not a list or a file's content."""
    parts = _PATH.fullmatch(path)
    return bool(parts and parts["id"] and not parts["part"] and parts["collection"] != "/models")


def collection_of(path: str) -> str:
    parts = _PATH.fullmatch(path.removesuffix("/"))
    return parts["collection"] if parts else path


def _named_ids(values: list[Any]) -> Iterator[tuple[str, str]]:
    """Yields each id that a request names, with its field. It uses no recursion, since a body can be very deep."""
    while values:
        value = values.pop()
        if type(value) is list:
            values += [each for each in value if type(each) in (dict, list)]
            continue
        for name, inner in value.items():
            if name in _ID_FIELDS:
                for each in inner if type(inner) is list else [inner]:
                    named = each.get("id") if type(each) is dict else each
                    if named and type(named) is str and named != "auto":
                        yield name, named
            if type(inner) is list and name not in _USERS_FIELDS:
                values.append(inner)
                if name in ("input", "items"):
                    yield from (("item_reference", item["id"]) for item in objects_in(inner) if _is_reference(item))
            elif type(inner) is dict and name not in _USERS_FIELDS and name != "input":  # a tool call's arguments
                values.append(inner)


def _is_reference(item: Json) -> bool:
    """Whether the provider takes an item's content from its store, by the item's id."""
    if not item.get("id") or type(item["id"]) is not str:
        return False
    if item.get("type") == "reasoning":
        return not (item.get("encrypted_content") or item.get("content"))
    return item.get("type") in ("item_reference", None) and "role" not in item


def _made_ids(reply: Json) -> Iterator[str]:
    for name in _MADE_IDS:
        if isinstance(made := reply.get(name), str):
            yield made
    if reply.get("object") == "upload":  # once it is complete, it has become a file
        yield from _made_ids(as_object(reply.get("file")))
    for name in _MADE_WITHIN:
        if inner := reply.get(name):
            for each in objects_in(inner if isinstance(inner, list) else [inner]):
                yield from _made_ids(each)
