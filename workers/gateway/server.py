"""The HTTP server: checks a request's key, finds its provider, and runs it as a metered call."""

from __future__ import annotations

import asyncio
import re
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from urllib.parse import unquote

import aiohttp
import httpx2
import structlog
from aiohttp import web

from dispatcher.config import ModelConfig
from dispatcher.errors import BudgetExceededError, ClaimLostError, ConfigError, DispatchError, TaskFailedError
from dispatcher.limits import MAX_GATEWAY_BODY_BYTES, MIB
from dispatcher.metered import INTENDED_ORIGIN, STEP_HEADER
from workers.gateway.call import KEY_HEADERS, GatewayReply, MeteredCall, RefusalError, Relay, send_kept
from workers.gateway.caller import GatewayCaller
from workers.gateway.protocols import (
    COUNTING_PATHS,
    METERED_ENDPOINTS,
    AnswerListener,
    BadRequestError,
    Endpoint,
    Json,
    MeteredEndpoint,
    UsageReader,
    as_object,
    as_text,
    read_json,
    read_object,
    write_object,
)
from workers.gateway.replay import CallEntry
from workers.gateway.stored import StoredObjects, collection_of, describes_one_object
from workers.programs.environment import SHORTEST_KEY
from workers.providers.calls import CallEstimate, CallReservation
from workers.providers.errors import CallFailedError
from workers.providers.provider import Provider, Providers, Vendor, how_to_allow

log = structlog.get_logger()

_FREE_METHODS = ("GET", "HEAD", "DELETE")  # they start no work that a provider bills
_FREE_COLLECTIONS = ("/files", "/uploads", "/conversations")  # nor does a POST to these
# Stands in for a provider whose price is not known, so that a refusal names the endpoint and not a missing price.
_FREE = Provider("free", ModelConfig.model_validate({"price": {"input": 0, "output": 0}}))
_SDK_DEFAULT_ORIGINS = ("api.anthropic.com", "api.openai.com")
# These headers change what a provider answers. The others, such as an SDK's count of its tries, only describe the call.
_DECIDING_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
_CONNECT_SECONDS = 30
_HEADER_BYTES = 65_536
_KEPT_BYTES = 16 * MIB


@asynccontextmanager
async def serving(
    listener: socket.socket, providers: Providers, callers: Mapping[str, GatewayCaller]
) -> AsyncIterator[None]:
    # glibc keeps freed memory up to twice the largest block that it has freed (mallopt(3)), so free a large one.
    # Otherwise each long request's memory goes back to the kernel, and getting it again is half the cost of the next.
    bytes(_KEPT_BYTES // 2)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=httpx2.create_ssl_context()),  # the Meter bounds the calls
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),  # the task's time-outs bound the rest
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("accept", "content-type", "user-agent"),
    ) as http:
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", _Server(http, providers, callers).handle)
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, max_field_size=_HEADER_BYTES, shutdown_timeout=0.1
        )
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
            yield
        finally:
            await runner.cleanup()


class _Server:
    def __init__(self, http: aiohttp.ClientSession, providers: Providers, callers: Mapping[str, GatewayCaller]) -> None:
        self._http = http
        self._providers = providers
        self._callers = callers

    async def handle(self, request: web.Request) -> web.StreamResponse:
        # Strip every leading /v1. Depending on the SDK and its base URL, a path has none, one or two.
        path = re.sub(r"^(/v1)+(?=/)", "", request.rel_url.raw_path)
        endpoint = (METERED_ENDPOINTS.get(path) if request.method == "POST" else None) or Endpoint(
            _vendor(request, path), path
        )
        try:
            caller = self._caller(request)
            if ".." in unquote(path):
                raise RefusalError(404, "not_found", "a path cannot leave the provider's API")
            raw = await _read(request)
            body = _parse(raw) if isinstance(endpoint, MeteredEndpoint) else read_object(raw)
            if not caller.is_live:
                raise _no_such_key()
        except RefusalError as refusal:
            return refusal.response(endpoint.vendor)

        # Buffer whole replies, so that a call can end and settle although its client is still reading another.
        if request.transport:
            request.transport.set_write_buffer_limits(MAX_GATEWAY_BODY_BYTES)
        reply = GatewayReply(request, endpoint, streams=bool(body.get("stream")))
        task = caller.attempt.task
        with structlog.contextvars.bound_contextvars(task=task.id, parent=task.parent):
            call = asyncio.create_task(self._answer(caller, request, endpoint, raw, body, reply))
        caller.track(call)
        try:
            await call
        except asyncio.CancelledError:
            if request.transport is None:  # the client has hung up
                raise
            await reply.refuse(_no_such_key())
        finally:
            reply.stop_keeping_alive()
        return reply.response

    def _caller(self, request: web.Request) -> GatewayCaller:
        for name in KEY_HEADERS:
            caller = self._callers.get(request.headers.get(name, "").rpartition(" ")[2])
            if caller and caller.is_live:
                return caller
        raise _no_such_key()

    async def _answer(
        self,
        caller: GatewayCaller,
        request: web.Request,
        endpoint: Endpoint,
        raw: bytes,
        body: Json,
        reply: GatewayReply,
    ) -> None:
        try:
            provider = self._providers.for_request(endpoint.vendor, body.get("model"), caller.attempt.subagent.model)
            if not caller.attempt.host.in_test:  # there, the scripted model stands in for every server
                _check_origin(provider, request.headers.get(INTENDED_ORIGIN))
            relay = Relay(self._http, request, provider, reply, caller.attempt.progress.note)
            if not isinstance(endpoint, MeteredEndpoint):
                return await self._call(caller, request.method, relay, endpoint, raw, body, None)
            reply.keep_alive()
            await caller.run_before_call(body)
            if caller.cache_key and "prompt_cache_key" in body:
                raw = write_object(body := body | {"prompt_cache_key": caller.cache_key})
            head = provider.key, endpoint.path, request.query_string, *map(request.headers.get, _DECIDING_HEADERS)
            conversation = as_text(as_object(body.get("conversation")).get("id") or body.get("conversation"))
            with caller.replay.call(head, raw, request.headers.get(STEP_HEADER), conversation) as entry:
                if entry and (kept := await entry.find()):
                    await send_kept(caller, relay, endpoint, body, kept)
                else:
                    await self._call(caller, request.method, relay, endpoint, raw, body, entry)
        except BudgetExceededError as error:
            caller.mark_budget_spent(str(error))
            await reply.refuse(RefusalError(402, error.code, str(error)))
        except ClaimLostError:
            await reply.refuse(_no_such_key())
        except (BadRequestError, DispatchError) as error:
            log.warning("gateway refused a call", reason=str(error))
            caller.note_failure(request.method, f"the gateway refused a call: {error}")
            await reply.refuse(RefusalError(400, "gateway_refused", str(error)))
        finally:
            if caller.stored.unsaved:  # in a task of its own, since a client that hangs up cancels this one
                caller.track(asyncio.create_task(caller.stored.save()))

    async def _call(
        self,
        caller: GatewayCaller,
        method: str,
        relay: Relay,
        endpoint: Endpoint,
        raw: bytes,
        body: Json,
        entry: CallEntry | None,
    ) -> None:
        """Sends a request to its provider, if the budget and the task's own objects allow it."""
        if caller.spent:
            raise BudgetExceededError(caller.spent)
        meter, model, allowed = caller.meter, relay.provider.key, relay.provider.config.allow
        if method != "POST" or not (endpoint.path in METERED_ENDPOINTS or endpoint.path in COUNTING_PATHS):
            await caller.stored.check_path(method, endpoint.path, allowed)
        await caller.stored.check_body(body, raw, allowed)
        try:
            if isinstance(endpoint, MeteredEndpoint):
                await meter.call(MeteredCall(caller, relay, endpoint, raw, body, entry), model)
            elif method in _FREE_METHODS or endpoint.path in COUNTING_PATHS:
                answer = _OtherReader(caller.stored) if describes_one_object(endpoint.path) else None
                await relay.send(endpoint.path, raw, answer)
            elif failed := await meter.call(_OtherCall(caller, relay, endpoint.path, raw, body), model):
                raise failed
        except BudgetExceededError:  # a kind of TaskFailedError, which `_answer` turns into a 402
            raise
        except (TaskFailedError, CallFailedError) as error:
            caller.note_failure(method, f"a call failed: {relay.provider.redact(str(error), SHORTEST_KEY)}")
            await relay.give_up(str(error))


class _OtherCall:
    """A request to an endpoint whose cost has no known bound, as a `Call` for the Meter. A limit refuses it.

    It is sent only once, since it may make something. Its failure is returned, so that it does not count as an outage.
    """

    def __init__(self, caller: GatewayCaller, relay: Relay, path: str, raw: bytes, body: Json) -> None:
        self._caller = caller
        self._relay = relay
        self._path = path
        self._raw = raw
        self._has_price = isinstance(body.get("model"), str) and relay.provider.price is not None

    async def estimate(self, model: str) -> CallEstimate:
        provider, collection = self._relay.provider, collection_of(self._path)
        is_allowed = collection in provider.config.allow
        unbounded = None if is_allowed else f"the endpoint {self._path}. {how_to_allow(collection)}"
        return CallEstimate(provider if self._has_price else _FREE, 0, 0, answers=0, unbounded=unbounded)

    async def send(self, reservation: CallReservation) -> CallFailedError | None:
        """Charges the tokens that the reply reports. Only plain completions are known to cost nothing else."""
        answer, may_be_billed = _OtherReader(self._caller.stored), collection_of(self._path) not in _FREE_COLLECTIONS
        try:
            await self._relay.send(self._path, self._raw, answer)
        except CallFailedError as error:
            may_be_billed &= error.failure.reached_model
            return error
        finally:
            used = answer.used()
            is_priced = self._has_price and self._path == "/completions" and used.input_tokens > 0
            extras = used.extras._replace(unpriced=not is_priced)
            # What is unpriced is counted in tokens, so a call that reports none counts as one.
            reservation.report(replace(used, input_tokens=used.input_tokens or 1, extras=extras))
            if may_be_billed:
                self._caller.charged.append((reservation.used, 0))
            else:
                reservation.unsent()
        return None

    async def send_trivial(self, reservation: CallReservation) -> None:
        reservation.unsent()


class _OtherReader(UsageReader):
    """Reads a reply of an endpoint that has no reader of its own, for its usage and for the ids of what it made."""

    def __init__(self, stored: StoredObjects) -> None:
        super().__init__(AnswerListener())
        self._stored = stored

    def read_body(self, body: Json) -> None:
        super().read_body(body)
        self._stored.note(body, is_stored=True)


def _check_origin(provider: Provider, intended: str | None) -> None:
    """Refuses a request that its client meant for another server, so that a private prompt reaches no public one."""
    if intended not in (None, provider.origin, *_SDK_DEFAULT_ORIGINS):
        raise ConfigError(
            f"the client's base URL is on {intended}, but its model is taken for {provider.key}, which is elsewhere: "
            "give the model an entry with that baseUrl under models:"
        )


def _no_such_key() -> RefusalError:
    advice = "send $DISPATCH_GATEWAY_KEY, and not a key from the program's own settings"
    return RefusalError(401, "invalid_api_key", f"this is not the gateway key of a running task: {advice}")


def _vendor(request: web.Request, path: str) -> Vendor:
    return "anthropic" if "anthropic-version" in request.headers or path.startswith("/messages") else "openai"


async def _read(request: web.Request) -> bytes:
    """Reads the body with one copy, where aiohttp's `read` makes two."""
    chunks: list[bytes] = []
    size = 0
    request.content.set_read_chunk_size(MAX_GATEWAY_BODY_BYTES)  # else the socket is paused again and again
    try:
        while max(size, request.content_length or 0) <= MAX_GATEWAY_BODY_BYTES:
            if not (chunk := await request.content.readany()):
                return b"".join(chunks)
            chunks.append(chunk)
            size += len(chunk)
    except web.RequestPayloadError:
        raise RefusalError(400, "invalid_body", "the request's body cannot be decoded") from None
    raise RefusalError(413, "request_too_large", f"a request is at most {MAX_GATEWAY_BODY_BYTES // MIB} MiB")


def _parse(raw: bytes) -> Json:
    try:
        body = read_json(raw)
    except (ValueError, RecursionError) as error:
        raise RefusalError(400, "invalid_body", f"the request is not valid JSON: {error}") from None
    if not isinstance(body, dict) or not isinstance(body.get("model"), str):
        raise RefusalError(400, "invalid_body", "the request must be a JSON object that names its `model`")
    return body
