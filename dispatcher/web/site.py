"""Gives the routes what they share: the site, the id in a URL, and request bodies within their size limit."""

from __future__ import annotations

import codecs
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints
from urllib.parse import unquote

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders

from dispatcher import Dispatcher
from dispatcher.limits import MAX_INPUT_BYTES, MAX_SUBMISSION_BYTES, MIB
from dispatcher.support.text import read_json
from dispatcher.web.access import Refusal
from dispatcher.web.feed import Feed

# The largest body that a route takes, by its path. Any other route takes 1 MiB.
_MAX_BODY_BYTES = {
    "/api/tasks": MAX_SUBMISSION_BYTES,
    "/api/tasks/many": MAX_INPUT_BYTES,
    "/api/batches": MAX_INPUT_BYTES,
    "/api/map": MAX_INPUT_BYTES,
    "/api/inputs": MAX_INPUT_BYTES,
}
_USERS_DATA = {"prompt", "prompts", "items", "inputs"}  # the fields of a body that are passed on as they are
_MANY_DIGITS = re.compile(rb"\d[\d.]{16}")


@dataclass(frozen=True)
class Site:
    """What one server works with. `metrics` says whether /metrics is on."""

    client: Dispatcher
    feed: Feed
    workspace: Path
    metrics: bool


async def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


async def _id(
    id: str,
    exact: Annotated[str | None, Query(description="The id, if it is `.` or `..`: no path can hold those.")] = None,
) -> str:
    return exact or unquote(id)


CurrentSite = Annotated[Site, Depends(site_of)]
Id = Annotated[str, Depends(_id)]


def make_router(tag: str, prefix: str = "") -> APIRouter:
    """Returns a router for a group of routes, which the OpenAPI document lists under `tag`."""
    return APIRouter(
        prefix=prefix,
        tags=[tag],
        route_class=_JsonRoute,
        responses={"4XX": {"model": Refusal, "description": "Refused"}},
        generate_unique_id_function=lambda route: route.name,
    )


class _JsonRoute(APIRoute):
    """A route whose body has a size limit, and is JSON whatever its Content-Type says: `curl -d` calls it a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            MutableHeaders(scope=request.scope)["content-type"] = "application/json"
            return await handle(_BoundedRequest(request.scope, request.receive))

        return handle_as_json


class _BoundedRequest(Request):
    async def stream(self) -> AsyncGenerator[bytes, None]:
        """Refuses a body that is too large by its stated length, or else at the first chunk over the limit.

        FastAPI's own `max_body_size` answers in plain text, and every refusal here is JSON.
        """
        limit, size = _MAX_BODY_BYTES.get(self.scope["path"], MIB), 0
        too_large = HTTPException(413, f"the body is over this route's limit of {limit // MIB} MiB")
        if int(self.headers.get("content-length", 0)) > limit:
            raise too_large
        async for chunk in super().stream():
            if (size := size + len(chunk)) > limit:
                raise too_large
            yield chunk

    async def json(self) -> Any:
        """Parses with pydantic, which unlike `json` refuses lone surrogates, UTF-16 and very deep nesting."""
        try:
            body = from_json(text := (await self.body()).removeprefix(codecs.BOM_UTF8))
            if isinstance(body, dict) and _MANY_DIGITS.search(text):  # pydantic has rounded such a number
                whole = read_json(text.decode())
                body |= {name: whole[name] for name in _USERS_DATA & body.keys()}
            return body
        except ValueError as error:
            raise HTTPException(400, f"the body: Invalid JSON: {error}") from None


class Body(BaseModel):
    """The base of the routes' bodies. It checks names and types, and leaves the values to the client and the store."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", use_attribute_docstrings=True)


B = TypeVar("B", bound=Body)


def with_options(options: type) -> Callable[[type[B]], type[B]]:
    """Adds each of the client's `options` to a body as a field, unless the body has declared its JSON form."""

    def extend(body: type[B]) -> type[B]:
        declared = {each.alias or name for name, each in body.model_fields.items()}
        added: dict[str, Any] = {}
        for name, hint in get_type_hints(options, include_extras=True).items():
            if name not in declared:
                kind, description = get_args(hint) if get_origin(hint) is Annotated else (hint, None)
                added[name] = kind | None, Field(default=None, description=description)
        return create_model(body.__name__, __base__=body, __doc__=body.__doc__, **added)

    return extend


class EventStream(StreamingResponse):
    """Server-sent events, which a proxy is asked not to buffer."""

    media_type = "text/event-stream"

    def __init__(self, content: AsyncIterator[bytes], status_code: int = 200) -> None:
        super().__init__(content, status_code, {"X-Accel-Buffering": "no"})
