"""A scripted model provider on loopback, which keeps its own count of what it served.

It runs on a thread of its own and speaks streamed OpenAI chat completions and responses, and Anthropic messages.

    def script(call):                                   # runs on the provider's thread: do not block
        if call.step == 0:
            return Reply(tool_calls=[ToolCall("Read", {"path": "a.txt"})])
        return f"it says {call.tool_results[0]}"        # short for Reply(text)

    with Provider(script) as provider:
        role = {"model": "test/m", "models": {"test/m": {"baseUrl": provider.url}}}
        ...
        calls = await provider.arrived(2)               # or provider.arrived(2).wait() in blocking code

The same `baseUrl` on an `anthropic/...` key gives the Anthropic protocol. `provider.env` does the same for plain
`openai/...` and `anthropic/...` keys through the environment. `provider.script` may be replaced at any time.

A `Call` has `prompt`, `last`, `step`, `system`, `messages`, `transcript`, `tools`, `tool_results`, `max_tokens`,
`model` and more (see `Request`). A `Reply` can report cached tokens, be an HTTP error, stream slowly, break off, or
hold: `Reply("done", hold=True)` stays in flight until `call.release()` or `provider.release()`.

Like a real server it cuts a reply at the request's max tokens, and answers 400 to a tool call without a result. It
bills the input once it accepts a call, and the output as it sends it.

Counts: `calls` (in order of arrival), `in_flight`, `peak`, `peak_by_model`, `input_tokens`, `output_tokens`,
`closed_early`. Waits: `arrived(n)`, `flying(n)`, `closed(n)`, `until(predicate)`.
"""

import asyncio
import concurrent.futures
import json
import threading
import time
from collections import Counter
from dataclasses import dataclass, field, replace

from tests.support.protocols import Anthropic, Message, OpenAI, Reply, Request, ToolCall, count_tokens
from tests.support.responses import Responses

__all__ = ["Call", "Message", "Provider", "Reply", "ToolCall", "count_tokens"]

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


@dataclass(eq=False)
class Call(Request):
    """A request, and what became of it."""

    number: int = 0  # from 0, in order of arrival
    reply: Reply | None = None
    arrived_at: float = field(default_factory=time.monotonic)
    ended_at: float | None = None
    input_tokens: int = 0  # billed so far
    output_tokens: int = 0
    cut: bool = False  # by max tokens
    closed_early: bool = False  # the client hung up first

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __post_init__(self):
        self._loop = asyncio.get_running_loop()
        self._released = asyncio.Event()

    def release(self):
        self._loop.call_soon_threadsafe(self._released.set)


class Wait:
    """Await it, or call `wait()`. It fails the test, with the counts, when its time is up."""

    def __init__(self, provider, future, what, timeout):
        self.provider, self.future, self.what, self.timeout = provider, future, what, timeout

    def wait(self):
        try:
            return self.future.result(self.timeout)
        except TimeoutError:
            raise self._failure() from None

    def __await__(self):
        try:
            return (yield from asyncio.wait_for(asyncio.wrap_future(self.future), self.timeout).__await__())
        except TimeoutError:
            raise self._failure() from None

    def _failure(self):
        return AssertionError(f"waited {self.timeout} s for {self.what}; {self.provider!r}")


class Provider:
    def __init__(self, script=lambda call: "ok"):
        self.script = script
        self.calls = []
        self.peak = 0
        self.peak_by_model = Counter()
        self.closed_early = 0
        self._flying = {}  # used as an ordered set
        self._flying_by_model = Counter()
        self._holding = True
        self._waits = []
        self._connections = set()
        self._script_errors = []
        self._loop = asyncio.new_event_loop()
        listen = self._loop.create_server(lambda: _Connection(self), "127.0.0.1", 0, backlog=2048)
        self._thread = threading.Thread(target=self._loop.run_forever, name="provider", daemon=True)
        self._thread.start()
        self._server = asyncio.run_coroutine_threadsafe(listen, self._loop).result()
        root = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.url = f"{root}/v1"
        self.env = {
            "OPENAI_BASE_URL": self.url,
            "OPENAI_API_KEY": "test-openai-key",
            "ANTHROPIC_BASE_URL": root,
            "ANTHROPIC_API_KEY": "test-anthropic-key",
        }

    def __enter__(self):
        return self

    def __exit__(self, *exc):
        self.close()

    def __repr__(self):
        counts = f"{len(self.calls)} calls, {len(self._flying)} in flight, {self.closed_early} closed early"
        return f"Provider({counts}, script errors: {self._script_errors})"

    def close(self):
        """Stop serving, and raise what the script raised, if anything."""
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._script_errors:
            raise self._script_errors[0]

    @property
    def in_flight(self):
        """The calls being served now, oldest first."""
        return list(self._flying)

    @property
    def input_tokens(self):
        return sum(call.input_tokens for call in self.calls)

    @property
    def output_tokens(self):
        return sum(call.output_tokens for call in self.calls)

    def release(self):
        """Let every held call go on, and hold no later one."""
        self._holding = False
        for call in self.in_flight:
            call.release()

    def arrived(self, n, timeout=60):
        """Wait until n calls have arrived in all; gives all calls so far."""
        return self.until(lambda: len(self.calls) >= n, timeout, f"{n} calls", lambda: list(self.calls))

    def flying(self, n, timeout=60):
        """Wait until exactly n calls are in flight; gives them."""
        return self.until(lambda: len(self._flying) == n, timeout, f"{n} in flight", lambda: self.in_flight)

    def closed(self, n, timeout=60):
        """Wait until clients have hung up on n calls."""
        return self.until(lambda: self.closed_early >= n, timeout, f"{n} closed early")

    def until(self, predicate, timeout=60, what="a condition", result=lambda: None):
        """Wait for `predicate()`, which is tried whenever a call arrives, is held or ends."""
        future = concurrent.futures.Future()

        def watch():
            self._waits.append((predicate, result, future))
            self._changed()

        self._loop.call_soon_threadsafe(watch)
        return Wait(self, future, what, timeout)

    def _changed(self):
        for wait in [wait for wait in self._waits if wait[0]()]:
            self._waits.remove(wait)
            _, result, future = wait
            if future.set_running_or_notify_cancel():
                future.set_result(result())

    async def _shut_down(self):
        self._server.close()
        for connection in list(self._connections):
            connection.transport.abort()
        await asyncio.sleep(0)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    def _begin(self, request):
        call = Call(**vars(request), number=len(self.calls))
        self.calls.append(call)
        self._flying[call] = None
        self._flying_by_model[call.model] += 1
        self.peak = max(self.peak, len(self._flying))
        self.peak_by_model[call.model] = max(self.peak_by_model[call.model], self._flying_by_model[call.model])
        try:
            reply = Reply(fault, status=400) if (fault := call.fault()) else self.script(call)
            call.reply = _measured(call, Reply(reply) if isinstance(reply, str) else reply)
        except Exception as error:
            self._script_errors.append(error)
            call.reply = Reply(f"the script raised {error!r}", status=400)
        if call.reply.status == 200:
            call.input_tokens = call.reply.input_tokens
        self._changed()
        return call

    def _end(self, call, closed_early=False):
        if call.ended_at is None:
            call.ended_at, call.closed_early = time.monotonic(), closed_early
            self.closed_early += closed_early
            del self._flying[call]
            self._flying_by_model[call.model] -= 1
            self._changed()


def _measured(call, reply):
    """The reply with its ids and token counts filled in, and cut to the request's max tokens."""
    tools = [replace(t, id=t.id or f"call_{call.number}_{i}") for i, t in enumerate(reply.tool_calls)]
    reply = replace(reply, tool_calls=tools)
    if reply.input_tokens is None:
        reply.input_tokens = call.count_input()
    if reply.output_tokens is None:
        written = reply.thinking + reply.text + "".join(t.name + json.dumps(t.args) for t in tools)
        reply.output_tokens = max(1, count_tokens(written))
    if reply.status == 200 and call.max_tokens is not None and reply.output_tokens > call.max_tokens:
        call.cut = True
        reply.text = reply.text[: len(reply.text) * call.max_tokens // reply.output_tokens]
        reply.tool_calls = [replace(t, args=json.dumps(t.args)[:-1]) for t in tools[:1]]
        reply.output_tokens = call.max_tokens
    return reply


class _Connection(asyncio.Protocol):
    """Just enough HTTP/1.1: requests with a content length, one at a time, kept alive."""

    def __init__(self, provider):
        self.provider = provider
        self.buffer = bytearray()
        self.call = self.task = None

    def connection_made(self, transport):
        self.transport = transport
        self.provider._connections.add(self)

    def connection_lost(self, error):
        self.provider._connections.discard(self)
        if self.call:
            self.task.cancel()
            self.provider._end(self.call, closed_early=True)

    def data_received(self, data):
        self.buffer += data
        if (end := self.buffer.find(b"\r\n\r\n")) < 0:
            return
        first, *lines = self.buffer[:end].decode().split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        if len(self.buffer) < end + 4 + int(headers.get("content-length", 0)):
            return
        body, self.buffer = self.buffer[end + 4 :], bytearray()
        path = first.split()[1].partition("?")[0]
        protocol = {"/v1/chat/completions": OpenAI, "/v1/responses": Responses, "/v1/messages": Anthropic}.get(path)
        if protocol is None:
            self._send_error(OpenAI, Reply(f"no such path: {path}", status=404))
            return
        self.call = self.provider._begin(protocol.read(json.loads(body), headers))
        self.task = asyncio.create_task(self._answer(protocol, self.call))

    async def _answer(self, protocol, call):
        reply = call.reply
        if reply.delay:
            await asyncio.sleep(reply.delay)
        if reply.status != 200:
            await self._hold(call)
            self.provider._end(call)
            self._send_error(protocol, reply)
            return
        wire, text = protocol(call), reply.text
        self.transport.write(STREAM_HEAD)
        self._send(wire.start(reply))
        for sent in range(reply.chunks + 1):
            if sent == reply.after_chunks:
                await self._hold(call)
                if reply.drop:
                    self.provider._end(call)
                    self.transport.close()
                    return
                if reply.end_early or reply.stream_error:
                    self._finish(call, wire.fail(reply.stream_error) if reply.stream_error else ": end\n\n")
                    return
            if piece := text[len(text) * sent // reply.chunks : len(text) * (sent + 1) // reply.chunks]:
                self._send(wire.text(piece))
                call.output_tokens = reply.output_tokens * (sent + 1) // reply.chunks
                if reply.chunk_delay:
                    await asyncio.sleep(reply.chunk_delay)
        call.output_tokens = reply.output_tokens
        self._finish(call, wire.end(reply, call.cut))

    async def _hold(self, call):
        if call.reply.hold and self.provider._holding:
            self.provider._changed()
            await call._released.wait()

    def _send(self, events, then=b""):
        data = events.encode()
        self.transport.write(b"%x\r\n%s\r\n%s" % (len(data), data, then))

    def _finish(self, call, events):
        self.provider._end(call)  # before the last byte, or the client's next call could seem to overlap this one
        self._send(events, then=b"0\r\n\r\n")

    def _send_error(self, protocol, reply):
        kind = reply.error_code or ERROR_TYPES.get(reply.status, "api_error")
        body = json.dumps(protocol.error(kind, reply.text or kind))
        head = f"HTTP/1.1 {reply.status} Error\r\ncontent-type: application/json\r\ncontent-length: {len(body)}\r\n"
        if reply.retry_after is not None:
            head += f"retry-after: {reply.retry_after:g}\r\n"
        self.transport.write(f"{head}\r\n{body}".encode())
