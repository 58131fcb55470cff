"""Carries the streamed calls of OpenAI's and Anthropic's clients over aiohttp, for a third of the CPU.

The SDK still writes the request's body and headers, and builds its own events and errors. What is replaced is the way
between them. Pieces of text that have arrived together become one event, so a busy worker has less to do for each.
In a batch's step, where nobody waits for each word, so do all the pieces of half a second.
"""

from __future__ import annotations

import asyncio
import json
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Self, get_args

import aiohttp
import httpx2
from pydantic_core import from_json

CONNECT_SECONDS = 30
_IDLE_SECONDS = 4  # many servers close a connection after five, and a call that meets that may have been billed
_LINGER_SECONDS = 0.25  # how long to wait for the body's end after the last event, so as to keep the connection
_GATHER_SECONDS = 0.5
_DONE, _NO_BODY = object(), httpx2.ByteStream(b"")

_Event = tuple[bytes, Any]  # its name, and its data
_Head = tuple[httpx2.Request, str, dict[str, str]]  # a request with no body, and its URL and headers for aiohttp

is_unwatched = ContextVar("is_unwatched", default=False)  # nobody is waiting for each word of the call being sent


class Streaming:
    """Takes over the streamed requests of an SDK's `client`, which has a fixed API key. `http` is its httpx client."""

    def __init__(self, client: Any, http: httpx2.AsyncClient) -> None:
        self._client, self._http = client, http
        self._sdk = sys.modules[type(client).__module__.partition(".")[0]]
        self._is_openai = self._sdk.__name__ == "openai"
        self._requests: dict[str, _Head] = {}
        self._sdk_request, client.request = client.request, self._request
        if self._is_openai:
            completions = client.chat.completions
            self._sdk_complete, completions.create = completions.create, self._complete

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        tls = self._client.base_url.scheme == "http" or httpx2.create_ssl_context()
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=tls),  # slots bound the calls
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),  # a task's own time-outs end a silent call
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def aclose(self) -> None:
        if "_session" in vars(self):
            await self._session.close()

    async def _complete(self, **given: Any) -> Any:
        """Skips the SDK's walk through a chat completion's fields, which renames none of them."""
        if given.get("stream") is not True:
            return await self._sdk_complete(**given)
        unset = self._sdk.Omit, self._sdk.NotGiven
        body = {name: value for name, value in given.items() if not isinstance(value, unset)}
        headers, more, _ = (body.pop(name, None) for name in ("extra_headers", "extra_body", "timeout"))
        head = await self._head("/chat/completions", {}, headers or {})
        return await self._send(head, body | (more or {}), self._sdk.types.chat.ChatCompletionChunk)

    async def _request(self, cast_to: Any, options: Any, *, stream: bool = False, stream_cls: Any = None) -> Any:
        if not stream:
            return await self._sdk_request(cast_to, options)
        if not self._is_openai:  # OpenAI's SDK has done this by now
            options = await self._client._copy_and_prepare(options)
        head = await self._head(options.url, options.params, options.headers or {})
        return await self._send(head, options.json_data | (options.extra_json or {}), get_args(stream_cls)[0])

    async def _send(self, head: _Head, fields: dict[str, Any], kind: Any) -> Stream:
        """`kind` is the SDK's type of the stream's events."""
        (request, url, headers), body = head, self._sdk._base_client.openapi_dumps(fields)
        with _as_httpx_errors():
            reply = await self._session.post(url, data=body, headers=headers, allow_redirects=False)
        try:
            plain = [(name, value) for name, value in reply.raw_headers if name.lower() != b"content-encoding"]
            with _as_httpx_errors():
                content = None if reply.status < 300 else await reply.read()
            unread = _NO_BODY if content is None else None
            response = httpx2.Response(reply.status, headers=plain, content=content, stream=unread, request=request)
            for hook in self._http.event_hooks["response"]:
                await hook(response)
            if content is not None:
                raise self._client._make_status_error_from_response(response)
        except BaseException:
            reply.close()
            raise
        reader = _EventReader(reply.content, gathers=is_unwatched.get())
        return Stream(reply, response, reader, self._objects(reader, response, kind))

    async def _head(self, path: str, query: Any, extra_headers: Any) -> _Head:
        """Has the SDK build a request with no body, once for all calls like it."""
        if (key := f"{path} {query} {extra_headers}") not in self._requests:
            given = {"url": path, "params": query, "headers": extra_headers, "json_data": {}}
            given |= {"security": {"bearer_auth": True}} if self._is_openai else {}  # never an admin's key
            empty = self._sdk._models.FinalRequestOptions.construct(method="post", **given)
            request = self._client._build_request(await self._client._prepare_options(empty))
            await self._client._prepare_request(request)
            for hook in self._http.event_hooks["request"]:
                await hook(request)
            for_aiohttp = ("content-length", "accept-encoding")
            headers = {name: value for name, value in request.headers.items() if name not in for_aiohttp}
            url = request.url.copy_with(username=None, password=None)  # a login is among the headers
            self._requests[key] = request, str(url), headers
        return self._requests[key]

    async def _objects(self, reader: _EventReader, response: httpx2.Response, kind: Any) -> AsyncGenerator[Any]:
        """Yields the SDK's object for each event, and raises the SDK's error for an error event."""
        is_openai = self._is_openai
        while events := await reader.read():
            for name, data in events:
                if data is _DONE:
                    await reader.linger()
                    return
                if name == b"error" and not is_openai:
                    raise self._client._make_status_error(str(data), body=data, response=response)
                if not (is_openai or name not in (b"", b"ping")):
                    continue
                if isinstance(data, ValueError):
                    raise data
                if is_openai and isinstance(data, dict) and (error := data.get("error")):
                    message = error.get("message") if isinstance(error, dict) else None
                    raise self._sdk.APIError(str(message or "an error in the stream"), response.request, body=error)
                yield self._client._process_response_data(data=data, cast_to=kind, response=response)


class Stream:
    """Stands for the SDKs' `AsyncStream`. Closing it before its end hangs up."""

    def __init__(
        self,
        reply: aiohttp.ClientResponse,
        response: httpx2.Response,
        reader: _EventReader,
        objects: AsyncIterator[Any],
    ) -> None:
        self.response = response
        self._reply = reply
        self._reader = reader
        self._objects = objects

    async def only_chunk(self) -> dict[str, Any] | None:
        """Returns an unwatched chat completion as one chunk, if it is whole and has only text. It can still be read."""
        events = await self._reader.peek() if self._reader.gathers else []
        if not (len(events) == 2 and events[1][1] is _DONE and _is_plain(chunk := events[0][1])):
            return None
        await self._reader.linger()
        return dict(chunk)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self._objects

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._reply.close()  # at the body's end, aiohttp has already taken the connection back


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    """Raises the errors by which pydantic-ai tells whether a request was sent. aiohttp's text can quote a key."""
    try:
        yield
    except aiohttp.ClientConnectorError as error:
        raise httpx2.ConnectError(f"cannot connect: {error.os_error}") from None
    except aiohttp.ConnectionTimeoutError:
        raise httpx2.ConnectTimeout("cannot connect: timed out") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        raise httpx2.ReadError(f"the connection broke: {type(error).__name__}") from None


class _EventReader:
    """Reads server-sent events. Data that is not JSON is given as its ValueError.

    A reader that `gathers` holds a piece of text back for a moment, so as to join it with those that follow.
    """

    def __init__(self, content: aiohttp.StreamReader, *, gathers: bool) -> None:
        self._content = content
        self.gathers = gathers
        self._events: list[_Event] = []  # whole, and not handed on yet
        self._error: httpx2.TransportError | None = None
        self._unread = bytearray()
        self._name = b""
        self._data: list[bytes] = []
        self._is_over = False

    async def read(self) -> list[_Event]:
        """Returns the next events, or none after the body's end. A broken connection raises after its last event."""
        events, self._events = self._events or await self.peek(), []
        if self._error and not events:
            raise self._error
        return events

    async def peek(self) -> list[_Event]:
        """Waits for the events that `read` will return."""
        try:
            while not (self._events or self._is_over):
                await self._receive()
            if self._is_gathering():
                with suppress(TimeoutError):
                    async with asyncio.timeout(_GATHER_SECONDS):
                        while self._is_gathering():
                            await self._receive()
        except httpx2.TransportError as error:
            self._error, self._is_over = error, True
        return self._events

    async def linger(self) -> None:
        """Waits briefly for the body's end, after which the connection can be used again."""
        if not self._content.is_eof():
            with suppress(TimeoutError, aiohttp.ClientError):
                await asyncio.wait_for(self._content.read(), _LINGER_SECONDS)

    def _is_gathering(self) -> bool:
        if not self.gathers or self._is_over or len(self._events) != 1 or type(data := self._events[0][1]) is not dict:
            return False
        return _is_plain(data) or data.get("type") in ("content_block_delta", "response.output_text.delta")

    async def _receive(self) -> None:
        content, unread = self._content, self._unread
        with _as_httpx_errors():
            # aiohttp reports a break ahead of what came before it, which may be a report of usage.
            chunk = (content.exception() and content._read_nowait(-1)) or await content.readany()
        self._is_over, chunk = not chunk, chunk or b"\n"
        whole, line_break, rest = chunk.rpartition(b"\n")
        lines = b"".join((unread, whole, line_break)).splitlines() if line_break else []
        if line_break:
            unread.clear()
        unread += rest
        events = self._events
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif line.startswith(b"event:"):
                self._name = line[6:].strip()
            elif not line:
                if text := b"\n".join(self._data).strip():
                    events.append((self._name, _parsed(text)))
                self._name, self._data = b"", []
        self._events = _joined(events)


def _parsed(text: bytes) -> Any:
    if text.startswith(b"[DONE]"):
        return _DONE
    try:
        return from_json(text)
    except ValueError:
        pass  # it refuses half of a surrogate pair, which a piece of text can end with
    try:
        return json.loads(text.decode())
    except ValueError as error:
        return error


def _joined(events: list[_Event]) -> list[_Event]:
    """Makes one event of each run of events that one can stand for."""
    joined: list[_Event] = []
    first: dict[str, Any] | None = None  # the last of `joined`, if it may take in more
    for event in events:
        data = event[1]
        is_chunk = type(data) is dict and "choices" in data
        if not (_is_plain(data) if is_chunk else type(data) is dict):
            joined.append(event)
            first = None
        elif not (first and (_absorbs_chunk if is_chunk else _absorbs)(first, data)):
            joined.append(event)
            first = data
    return joined


def _absorbs(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Adds an event to the one before it, if it only goes on with the same text. Returns whether it did."""
    if any(first.get(name) != second.get(name) for name in ("type", "index", "item_id", "content_index")):
        return False
    match first, second:
        case {"delta": {"type": "text_delta", "text": str()} as delta}, {"delta": {"text": str(more)}}:
            delta["text"] += more
        case {"type": "response.output_text.delta", "delta": str()}, {"delta": str(more)}:
            first["delta"] += more
        case _:
            return False
    return True


def _absorbs_chunk(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """A chat completion's last piece of text can also carry the finish reason, and then the usage."""
    if not first.get("choices") or first.get("usage"):
        return False
    choice = first["choices"][0]
    for more in second["choices"]:
        if choice.get("finish_reason") or choice.get("index") != more.get("index"):
            return False
        if text := more["delta"].get("content"):
            choice["delta"]["content"] = (choice["delta"].get("content") or "") + text
        choice["finish_reason"] = more.get("finish_reason")
    first["usage"], first["service_tier"] = second.get("usage"), second.get("service_tier") or first.get("service_tier")
    return True


def _is_plain(chunk: Any) -> bool:
    """Whether an event is a chat completion's chunk with only text, a finish reason and usage, for one answer."""
    delta: Any
    if type(chunk) is not dict:
        return False
    if (choices := chunk.get("choices")) == []:
        choice = delta = chunk
    elif type(choices) is list and len(choices) == 1 and type(choice := choices[0]) is dict:
        if type(delta := choice.get("delta")) is not dict or type(delta.get("content") or "") is not str:
            return False
    else:
        return False
    for part in (chunk, choice, delta):
        if not _PLAIN.issuperset(part) and any(map(part.get, part.keys() - _PLAIN)):
            return False
    return True


# The fields of such a chunk, at any depth.
_PLAIN = frozenset(
    ("id", "object", "created", "model", "provider", "service_tier", "system_fingerprint", "obfuscation", "usage")
) | {"choices", "index", "finish_reason", "delta", "role", "content"}
