"""Makes one model call for a client: bounds it, sends it to its provider, relays the reply, and charges it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from weakref import WeakSet

import aiohttp
from aiohttp import web

from dispatcher.metered import INTENDED_ORIGIN, STEP_HEADER
from dispatcher.store.reservations import Spend
from dispatcher.support.text import encodable
from workers.gateway.caller import GatewayCaller
from workers.gateway.inputs import RequestInput
from workers.gateway.protocols import (
    AnswerListener,
    AnswerReader,
    Endpoint,
    EventSplitter,
    Json,
    MeteredEndpoint,
    UsageReader,
    as_object,
    data_of,
    ends_stream,
    error_body,
    may_think_past_cap,
    read_object,
    write_event,
    write_object,
)
from workers.gateway.replay import CallEntry, KeptAnswer, Recording
from workers.gateway.sent import newly_sent
from workers.programs.environment import SHORTEST_KEY
from workers.providers import tokens
from workers.providers.calls import (
    DEFAULT_OUTPUT_CAP,
    CallEstimate,
    CallReservation,
    CallUsage,
    TrialCapError,
    read_usage,
)
from workers.providers.errors import CallFailedError, CallFailure, from_connection, from_http, refuses_stream_options
from workers.providers.provider import Provider, Vendor
from workers.transcript import Receipt

Headers = Iterable[tuple[str, str]]

_PING_SECONDS = 15.0
_SHORTEST_PING_SECONDS = 0.05
# Codex hangs up after five minutes with no event, whatever comments it gets. OpenAI's SDKs refuse an event this early.
_CODEX_PING = write_event("keepalive", {"type": "keepalive"})
_TIMEOUT_HEADERS = ("x-stainless-read-timeout", "x-stainless-timeout")  # where both vendors' SDKs state their time-out
_OWN_ERROR = (("content-type", "application/json"), ("x-should-retry", "false"))
_QUOTED_BYTES = 500
_LINGER_SECONDS = 1.0  # how long a provider may keep a stream open after its last event

KEY_HEADERS = ("x-api-key", "authorization", "api-key")
# These headers describe one connection, or how a body is encoded on it, so they are not passed on.
_PER_HOP = frozenset(
    ("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "proxy-authorization", "expect")
) | {"host", "content-length", "content-encoding", "accept-encoding"}
_NOT_FOR_PROVIDERS = _PER_HOP | {*KEY_HEADERS, INTENDED_ORIGIN, STEP_HEADER}
_REPLAYED_HEADERS = ("content-type", "request-id", "x-request-id")  # the others, such as rate limits, go out of date

_PATHS_WITH_TIERS = ("/chat/completions", "/responses")
_TOOL_NAME_CHARS = 100
_PROGRAM_OUTPUT_CAP = 32_000  # for a coding agent that sends no cap. It is the cap that the other programs send
_refusing_stream_options = WeakSet[Provider]()


class MeteredCall:
    """Implements the Meter's `Call` for a client's request: bounds it, sends it with a cap, and reports its usage."""

    def __init__(
        self,
        caller: GatewayCaller,
        relay: Relay,
        endpoint: MeteredEndpoint,
        raw: bytes,
        body: Json,
        entry: CallEntry | None,
    ) -> None:
        """With an `entry`, the answer is kept for later attempts. Raises BadRequestError."""
        self._caller = caller
        self._relay = relay
        self._endpoint = endpoint
        self._raw = raw
        self._body = body
        self._billables = endpoint.billables(body, relay.provider.config.allow)
        self._input = RequestInput(endpoint, body, caller.counts, relay.betas)
        self._may_think_past_cap = may_think_past_cap(body, relay.betas)
        self._first_try = True
        self._entry = entry

    async def estimate(self, model: str) -> CallEstimate:
        provider, billables = self._relay.provider, self._billables
        bound, guess = await self._input.measure(model, billables, len(self._raw))
        unbounded = billables.unbounded
        if billables.unseen_input and provider.context_window:
            bound = max(bound, provider.context_window)
        elif billables.unseen_input:
            unbounded = f"the size of {billables.unseen_input}, as {model} has no contextWindow under models:"
        # No trial cap for these: a cut answer would stay in a stored conversation, rerun server tools, or go unseen.
        has_one_try = billables.unseen_input or billables.has_server_tools or self._body.get("background")
        is_uncapped_program = self._caller.attempt.subagent.kind == "program" and not billables.max_output
        return CallEstimate(
            provider,
            bound,
            guess,
            max_output=billables.max_output,
            min_output=billables.min_output,
            default_output=_PROGRAM_OUTPUT_CAP if is_uncapped_program else DEFAULT_OUTPUT_CAP,
            answers=billables.answers,
            streams=self._body.get("stream") is True and not self._body.get("background"),
            unbounded=unbounded,
            terms=billables.terms,
            context_window=provider.context_window,
            subagent=None if has_one_try else self._caller.attempt.subagent.id,
            thinking_budget=0 if self._may_think_past_cap else billables.thinking_budget,
            count_input=self._count_input if self._endpoint.count_path else None,
        )

    async def send(self, reservation: CallReservation) -> None:
        endpoint, reply, cap = self._endpoint, self._relay.reply, reservation.max_output
        is_flex = self._wants_flex and reservation.use("flex")  # its answer can begin after the client's time-out
        if self._first_try and not is_flex and not (reservation.is_trial and self._body.get("stream")):
            reply.leave_to_provider()
        self._first_try = False
        changes = endpoint.cap_fields(self._body, cap, self._relay.provider.cap_field) if cap else {}
        if reservation.is_trial and self._may_think_past_cap:
            changes.pop("thinking", None)  # another budget would miss the provider's cache
        changes |= reservation.price_fields(self._body) | ({"service_tier": "flex"} if is_flex else {})
        if self._billables.answers:  # the texts to embed would only be a second copy of some documents
            reservation.show_sent(newly_sent(self._body, self._caller.openings))
        stores, self._relay.receipt = endpoint.stores(self._body), reservation.receipt
        listener = _ActivityListener(self._caller, reservation.write, is_stored=stores, is_trial=reservation.is_trial)
        answer = endpoint.reader(listener)

        def check_length(usage: CallUsage | None = None) -> None:
            written = (usage or answer.used()).output_tokens or tokens.estimate(answer.written_bytes)
            reservation.check_length(written, cut_off=answer.cut_off)
            listener.show_tool_calls()

        self._relay.recording = recording = Recording() if self._entry else None
        self._relay.check_whole_reply = check_length if reservation.is_trial else None
        try:
            await self._send_with(changes, answer)
        except (CallFailedError, TrialCapError):
            reply.keep_alive()
            raise
        finally:
            usage, head = answer.used(), answer.head or {}
            reservation.receipt.read_reply(head.get("id"), head.get("model"))
            if answer.ended and (usage.output_tokens or not answer.written_bytes):
                reservation.report(usage)
            elif answer.ended:
                reservation.report_estimate(usage, answer.written_bytes, cut_off=answer.cut_off)
            else:
                reservation.report_partial(usage, answer.written_bytes)
            cached = usage.cached_tokens + usage.cache_write_tokens
            if answer.usage or answer.written_bytes:
                self._caller.attempt.progress.activity.steps += 1
            if answer.ended and not (reservation.is_trial and answer.cut_off):  # the client has seen its usage
                self._caller.charged.append((reservation.used, cached))
            if answer.ended and reservation.limited:
                self._input.remember(usage)
            if answer.ended and not reservation.is_trial:
                check_length(usage)
            if answer.cut_off and reservation.shrunk_by:
                self._caller.mark_budget_spent(f"the budget cut an answer off; before it, {reservation.shrunk_by}")
        if self._entry and recording:  # the client gets the answer's end only once Redis has the answer
            status, headers, unsent = self._relay.end
            if answer.is_complete and not (answer.cut_off and reservation.shrunk_by):
                recording.add(unsent)
                replayed = [(name, value) for name, value in headers if name.lower() in _REPLAYED_HEADERS]
                charged = [*reservation.used, cached]
                await self._entry.keep(KeptAnswer(recording.finish(), replayed, charged, self._entry.after))
            await reply.finish(status, headers, unsent)

    @property
    def _wants_flex(self) -> bool:
        """Whether the role asks for the flex tier. A request that names a tier of its own keeps that."""
        provider, is_open = self._relay.provider, self._body.get("service_tier") in (None, "auto")
        is_offered = provider.has_flex and self._endpoint.path in _PATHS_WITH_TIERS
        return provider.config.tier == "flex" and is_offered and is_open

    async def send_trivial(self, reservation: CallReservation) -> None:
        endpoint, cap = self._endpoint, reservation.max_output
        body = {"model": self._body["model"], **endpoint.trivial_request}
        body |= endpoint.cap_fields(body, cap, self._relay.provider.cap_field) if cap else {}
        body |= reservation.price_fields(body)
        body = {name: value for name, value in body.items() if value is not None}
        said = await self._relay.fetch(endpoint.path, body)
        reservation.report(read_usage(as_object(said.get("usage"))))

    async def _send_with(self, fields: Json, answer: AnswerReader) -> None:
        """Sends the request with these fields. It also asks for the usage, unless the server refuses to be asked."""
        relay, path = self._relay, self._endpoint.path
        for_usage = {} if relay.provider in _refusing_stream_options else self._endpoint.usage_fields(self._body)
        try:
            await relay.send(path, self._body_with(for_usage | fields), answer, hide_usage=bool(for_usage))
        except CallFailedError as error:
            if not for_usage or answer.error or not refuses_stream_options(error.failure):
                raise
            # The error may only have quoted a prompt, so other calls go on asking until this try has worked.
            await relay.send(path, self._body_with(fields), answer)
            _refusing_stream_options.add(relay.provider)

    def _body_with(self, fields: Json) -> bytes:
        """Returns the body with these fields set, or removed where None. New fields go after its own bytes."""
        changed = {name: value for name, value in fields.items() if self._body.get(name) != value}
        if not changed:
            return self._raw
        if not any(name in self._body for name, value in fields.items() if name in changed or value is None):
            return b",".join((memoryview(self._raw)[: self._raw.rindex(b"}")], write_object(changed)[1:]))
        merged = self._body | fields
        return write_object({name: value for name, value in merged.items() if value is not None or name not in fields})

    async def _count_input(self) -> int | None:
        endpoint = self._endpoint
        counted = {name: self._body[name] for name in endpoint.count_fields if name in self._body}
        count = (await self._relay.fetch(str(endpoint.count_path), counted)).get("input_tokens")
        return count if type(count) is int and count > 0 else None


async def send_kept(
    caller: GatewayCaller, relay: Relay, endpoint: MeteredEndpoint, body: Json, kept: KeptAnswer
) -> None:
    """Answers a request with what an earlier attempt got. It is shown like a live answer, and charged nothing."""
    step = caller.attempt.transcript.replayed_call(relay.provider.key)
    answer = endpoint.reader(_ActivityListener(caller, step.write, is_stored=endpoint.stores(body), is_trial=False))
    if not isinstance(answer, UsageReader):
        step.sent(newly_sent(body, caller.openings))
    if whole := read_object(content := kept.body):
        answer.read(whole, is_event=False)
    else:
        for data in filter(None, map(data_of, EventSplitter().split(content))):
            answer.read(data, is_event=True)
    receipt, head = Receipt(), answer.head or {}
    receipt.read_headers({name.lower(): value for name, value in kept.headers})
    receipt.read_reply(head.get("id"), head.get("model"))
    step.end(Spend(), receipt=receipt)
    caller.attempt.progress.note()
    caller.charged.append((Spend(*kept.charged[:3]), kept.charged[3]))  # a program will report this call once more
    await relay.reply.finish(200, kept.headers, content)


class _ActivityListener(AnswerListener):
    """Shows an answer in the task's activity and transcript. Tools run in the client, so results are unknown."""

    def __init__(self, caller: GatewayCaller, write: Callable[[str], None], *, is_stored: bool, is_trial: bool) -> None:
        self._attempt = caller.attempt
        self._stored = caller.stored
        self._write = write
        self._is_trial = is_trial
        self._is_stored = is_stored
        self._tool_calls: list[tuple[str, str]] = []  # not yet shown

    def made(self, reply: Json) -> None:
        self._stored.note(reply, is_stored=self._is_stored)

    def text(self, text: str) -> None:
        self._attempt.progress.wrote(text)
        self._write(text)

    def tool_call(self, name: str, arguments: str) -> None:
        self._tool_calls.append((name, arguments))
        if not self._is_trial:  # else the client may never get this call
            self.show_tool_calls()

    def show_tool_calls(self) -> None:
        activity = self._attempt.progress.activity
        for name, arguments in self._tool_calls:
            activity.tool_calls += 1
            activity.last_tool = encodable(name[:_TOOL_NAME_CHARS])
            with self._attempt.transcript.tool_call(name, arguments):
                pass
        self._tool_calls.clear()


class Relay:
    """Sends a client's request to its provider, and passes the provider's reply back as it comes."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        request: web.Request,
        provider: Provider,
        reply: GatewayReply,
        on_progress: Callable[[], None],
    ) -> None:
        self.provider = provider
        self.reply = reply
        self.betas = request.headers.get("anthropic-beta", "")
        # If set, a reply is kept back until it has ended. This is then called, and may raise to discard the reply.
        self.check_whole_reply: Callable[[], None] | None = None
        # If set, `send` records what it passes on, and keeps back an answer's end: its status, headers and last bytes.
        self.recording: Recording | None = None
        self.end: tuple[int, Headers, bytes] = 200, (), b""
        self.receipt: Receipt | None = None  # if set, `send` gives it the reply's headers
        self._on_progress = on_progress
        self._http = http
        self._request = request
        self._last_error: tuple[int, list[tuple[str, str]], bytes] | None = None  # the failed reply, not yet passed on
        self._streaming = False  # the client has a part of the answer, so there can be no other try

    async def send(
        self, path: str, body: bytes, answer: AnswerReader | None = None, *, hide_usage: bool = False
    ) -> None:
        """Makes one try. After a CallFailedError, make another or call `give_up`."""
        self._last_error = None
        try:
            async with self._open(path, body) as response:
                headers = _without(response.headers, _PER_HOP)
                self.provider.quota.note(path, response.headers)
                if self.receipt:
                    self.receipt.read_headers(response.headers)
                if response.status == 200 and response.content_type == "text/event-stream":
                    await self._pass_stream(response, headers, answer, hide_usage)
                else:
                    await self._pass_whole(response, headers, answer)
        except aiohttp.ClientError as error:
            raise self._broken(error) from None

    async def fetch(self, path: str, body: Json) -> Json:
        """Sends a request of the gateway's own, whose reply the client does not see. Raises CallFailedError."""
        try:
            async with self._open(path, write_object(body)) as response:
                said = read_object(await response.read())
        except aiohttp.ClientError as error:
            raise self._broken(error) from None
        if response.status == 200 and said and not said.get("error"):
            return said
        status = None if response.status == 200 else response.status
        raise self._failed(from_http(status, response.headers, said, in_stream=status is None))

    async def give_up(self, message: str) -> None:
        """Lets the client see the last failure, as it would have without the gateway."""
        if self._last_error:
            await self.reply.finish(*self._last_error)
        elif self._streaming:
            self.reply.break_off()
        else:
            await self.reply.refuse(RefusalError(502, "provider_unavailable", message))

    def _open(self, path: str, body: bytes) -> aiohttp.client._RequestContextManager:
        request, provider = self._request, self.provider
        return self._http.request(
            request.method,
            provider.url(path, request.rel_url.raw_query_string),
            headers=[*_without(request.headers, _NOT_FOR_PROVIDERS), *provider.auth_headers.items()],
            data=body or None,
            proxy=provider.proxy,
            allow_redirects=False,  # a redirect would take the API key to another server
        )

    async def _pass_whole(
        self, response: aiohttp.ClientResponse, headers: list[tuple[str, str]], answer: AnswerReader | None
    ) -> None:
        body = await response.read()
        if response.status >= 300:
            headers = [(name, self.provider.redact(value, SHORTEST_KEY)) for name, value in headers]  # as in a redirect
            self._last_error = response.status, headers, self._redact(body)
            said = read_object(body) or body.decode(errors="replace")
            raise self._failed(from_http(response.status, response.headers, said))
        self._on_progress()
        if answer:
            answer.read(read_object(body), is_event=False)
            if answer.error:
                raise self._failed_within(response, headers, body, answer, is_first=True)
        await self._finish(response.status, headers, body)

    async def _pass_stream(
        self,
        response: aiohttp.ClientResponse,
        headers: list[tuple[str, str]],
        answer: AnswerReader | None,
        hide_usage: bool,
    ) -> None:
        splitter, unsent, is_first = EventSplitter(), bytearray(), True
        is_ending = has_last_event = False
        while chunk := await self._next_chunk(response, headers, unsent if is_ending else None, has_last_event):
            self._on_progress()
            for event in splitter.split(chunk):
                data = data_of(event) if answer else {}
                if answer and data:
                    answer.read(data, is_event=True)
                    if hide_usage and answer.is_usage_only(data):
                        continue
                    is_first &= bool(answer.error)
                    if not (answer.error or self.check_whole_reply):
                        self._streaming = True
                        self.reply.stop_keeping_alive()
                unsent += event
                is_ending = bool(self.recording and answer and answer.is_complete and not answer.error)
                has_last_event |= ends_stream(event, data)
            # Keep back the stream from an error on: there may be another try, or a key to hide.
            if unsent and not (answer and answer.error) and not self.check_whole_reply and not is_ending:
                if self.recording:
                    self.recording.add(bytes(unsent))
                await self.reply.write(headers, bytes(unsent))
                unsent.clear()
        if answer and answer.error:
            raise self._failed_within(response, headers, bytes(unsent + splitter.rest), answer, is_first=is_first)
        has_last_event |= ends_stream(rest := bytes(splitter.rest), data_of(rest))
        if answer and not (isinstance(answer, UsageReader) or answer.is_complete or has_last_event):
            # If this ended in an orderly way for the client too, most SDKs would take half an answer for a whole one.
            raise self._failed(from_connection("the stream ended before the answer"))
        await self._finish(200, headers, bytes(unsent + splitter.rest))

    async def _next_chunk(
        self, response: aiohttp.ClientResponse, headers: Headers, ending: bytearray | None, has_last_event: bool
    ) -> bytes:
        """Returns more of a stream, or nothing at its end. `ending` is the end of the answer, if it is being kept back.

        After the last event, it does not matter how or whether the provider closes the stream.
        """
        if has_last_event and ending is not None:
            with suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    return await response.content.read()
            return b""
        try:
            return await response.content.readany()
        except aiohttp.ClientError:
            if ending and not self.check_whole_reply:
                await self.reply.write(headers, bytes(ending))
            raise

    async def _finish(self, status: int, headers: Headers, unsent: bytes) -> None:
        if self.check_whole_reply:
            self.check_whole_reply()
        if self.recording:
            self.end = status, headers, unsent
        else:
            await self.reply.finish(status, headers, unsent)

    def _failed_within(
        self,
        response: aiohttp.ClientResponse,
        headers: list[tuple[str, str]],
        unsent: bytes,
        answer: AnswerReader,
        *,
        is_first: bool,
    ) -> CallFailedError:
        """Classifies an error that came inside a reply whose status is 200."""
        self._last_error = response.status, headers, self._redact(unsent)
        began = bool(answer.usage or answer.written_bytes)
        failure = from_http(None, response.headers, answer.error, in_stream=True, began=began, is_first=is_first)
        return self._failed(failure)

    def _broken(self, error: aiohttp.ClientError) -> CallFailedError:
        unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
        # The text of these errors can contain the provider's URL, and with it a key.
        return self._failed(from_connection(type(error).__name__, sent=not unsent))

    def _failed(self, failure: CallFailure) -> CallFailedError:
        return CallFailedError(failure, final=self._streaming)

    def _redact(self, body: bytes) -> bytes:
        """Hides the provider's secrets in a reply. Replacing a very short one could break the reply's JSON."""
        return self.provider.redact(body.decode(errors="surrogateescape"), SHORTEST_KEY).encode(
            errors="surrogateescape"
        )


def _without(headers: Mapping[str, str], names: frozenset[str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in names]


class RefusalError(Exception):
    """The gateway answers the request itself, with this error."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def body(self, vendor: Vendor) -> bytes:
        return write_object(error_body(vendor, self.status, self.code, str(self)))

    def response(self, vendor: Vendor) -> web.Response:
        return web.Response(status=self.status, headers=_OWN_ERROR, body=self.body(vendor))


class GatewayReply:
    """The reply to a client. While its call waits, the client gets the status 200 and pings, so as not to time out.

    An error that comes after a ping ends a stream as an event. A plain reply is broken off instead, so that the client
    does not take it for an answer. An SDK then asks again, and gets the true status.
    """

    def __init__(self, request: web.Request, endpoint: Endpoint, *, streams: bool) -> None:
        self.response = web.StreamResponse()
        self._request = request
        self._endpoint = endpoint
        self._streams = streams
        self._loop = asyncio.get_running_loop()
        self._interval = _ping_interval(request)
        self._ping_at = self._loop.time() + self._interval
        self._timer: asyncio.TimerHandle | None = None
        self._pinging: asyncio.Task[None] | None = None

    def keep_alive(self) -> None:
        if not self._timer:
            self._timer = self._loop.call_at(self._ping_at, self._ping)

    def leave_to_provider(self) -> None:
        """Sends no first ping, so that the client gets the provider's own status and headers, however late."""
        if not self.response.prepared:
            self.stop_keeping_alive()

    def stop_keeping_alive(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    async def write(self, headers: Headers, data: bytes) -> None:
        """Passes on a part of a stream."""
        with suppress(ConnectionError):  # the client has hung up, and that cancels its call
            if not self.response.prepared:
                self.response = web.StreamResponse(headers=list(headers))
                await self.response.prepare(self._request)
            await self.response.write(data)

    async def finish(self, status: int, headers: Headers, body: bytes) -> None:
        """Sends a whole reply, or the last part of one."""
        self.stop_keeping_alive()
        with suppress(ConnectionError):
            if not self.response.prepared:
                self.response = web.Response(status=status, headers=list(headers), body=body)
                await self.response.prepare(self._request)
                await self.response.write_eof()
            elif status < 300:
                await self.response.write_eof(body)
            elif self._streams:
                await self.response.write_eof(self._as_event(status, body))
            else:
                self.break_off()

    async def refuse(self, refusal: RefusalError) -> None:
        await self.finish(refusal.status, _OWN_ERROR, refusal.body(self._endpoint.vendor))

    def break_off(self) -> None:
        self.stop_keeping_alive()
        if transport := self._request.transport:
            transport.close()

    def _as_event(self, status: int, body: bytes) -> bytes:
        if not (error := read_object(body)).get("error"):
            text = f"HTTP {status}: {body[:_QUOTED_BYTES].decode(errors='replace')}"
            error = error_body(self._endpoint.vendor, status, "provider_rejected", text)
        return write_event(*self._endpoint.error_event(error))

    def _ping(self) -> None:
        self._ping_at = self._loop.time() + self._interval
        self._timer = self._loop.call_at(self._ping_at, self._ping)
        self._pinging = asyncio.create_task(self._send_ping())

    async def _send_ping(self) -> None:
        kind, ping = ("text/event-stream", self._endpoint.ping) if self._streams else ("application/json", b"\n")
        if self._streams and self._request.headers.get("originator", "").startswith("codex"):
            ping = _CODEX_PING
        if self._timer:  # None if the real reply has begun meanwhile
            await self.write([("content-type", kind)], ping)


def _ping_interval(request: web.Request) -> float:
    for name in _TIMEOUT_HEADERS:
        with suppress(KeyError, ValueError):
            return min(_PING_SECONDS, max(_SHORTEST_PING_SECONDS, float(request.headers[name]) / 4))
    return _PING_SECONDS
