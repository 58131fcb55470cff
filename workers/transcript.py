"""Writes a task's transcript: what it does, as marks that go to Redis and as OpenTelemetry spans.

dispatcher/results/transcript.py defines the marks, and turns them into a stream or a list of entries.
"""

from __future__ import annotations

import asyncio
import itertools
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import Context
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Literal

import structlog

from dispatcher.errors import ClaimLostError, DispatchError
from dispatcher.results.transcript import OUTPUT, EntryKind, Mark, SentPart
from dispatcher.store import Store
from dispatcher.store.attempts import MarkBatch
from dispatcher.store.workers import Job
from dispatcher.support import traces
from dispatcher.support.text import encodable
from dispatcher.types import NANOS_PER_DOLLAR

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

log = structlog.get_logger()

MAX_TRANSCRIPT_CHARS = 2_000_000  # of text in one attempt. Later steps keep their times and usage, but no text
DETAIL_CHARS = 4000  # of a message, a tool's arguments or its result
SYSTEM_CHARS = 16_000
STEP_SYSTEM_CHARS = 200  # the steps of a batch all have the same system prompt, and can be very many
_PARTS_PER_CALL = 100
URGENT_SECONDS = 0.04  # how long marks are collected before they are sent
UNHURRIED_SECONDS = 1.0  # the same, for text that nobody is reading, and for all marks of a batch's step
_REQUEST_ID_HEADERS = ("request-id", "x-request-id")  # Anthropic's, and OpenAI's
_NAME_CHARS = 200
_CHARS_PER_BATCH = 16_000
_BATCHES_PER_CALL = 100
_CHARS_PER_CALL = 1_000_000


class TranscriptWriter:
    """Collects the marks of one attempt.

    Any thread may call any method but `close`. No such call waits for Redis, or can fail the task.
    """

    def __init__(self, sender: TranscriptSender, job: Job, tracer: Tracer | None) -> None:
        self.followed = False  # whether someone reads the stream, so that text is urgent
        self.spans = Spans(tracer, job) if tracer else None
        self._sender = sender
        self._job = job
        self._claimed_at = time.monotonic()
        self._lock = threading.Lock()
        self._marks: list[Mark] = []
        self._texts: dict[int, list[str]] = {}  # the text written since the last mark, by step
        self._steps = itertools.count(OUTPUT + 1)
        self._batches = 0
        self._chars_left = MAX_TRANSCRIPT_CHARS
        self._urgent: bool | None = None  # whether the scheduled send is urgent; None if none is scheduled
        self._has_sent_text = False  # the reply to the first text says whether the task is followed
        self._closed = False
        self._has_sent_prompt = False  # readers copy the prompt for each reference, so a long one gets only one
        self._results: dict[int, int] = {}  # the hash of each tool's result -> its step
        self._preamble: dict[str, str] = {}  # the system prompt and the tools that the transcript last showed

    def output(self, text: str) -> None:
        """Appends text to the task's own output."""
        self._add_text(OUTPUT, text)

    def model_call(self, model: str) -> TranscriptStep:
        """Starts a step for one request to a model. The caller writes the model's text to the step, and ends it."""
        return self._start("model_call", model, "", self.spans.model_call(model) if self.spans else None)

    def replayed_call(self, model: str) -> TranscriptStep:
        """Starts a step for a request that gets an earlier attempt's answer. It has no span, as no model is called."""
        return self._start("model_call", model, "", None, replayed=True)

    @contextmanager
    def tool_call(self, name: str, arguments: str) -> Iterator[TranscriptStep]:
        """Makes the block a step for a tool call. The block sets the step's `result`, and its `error` on failure."""
        name = encodable(name[:_NAME_CHARS])
        span = self.spans.tool_call(name) if self.spans else None
        step = self._start("tool_call", name, arguments, None)
        with traces.current(span) if span else nullcontext():
            try:
                yield step
            except BaseException as error:
                step.end(error=code_of(error))
                raise
            step.end(error=step.error)
            if span and step.error:
                traces.mark_failed(span, step.error)

    @contextmanager
    def handler_step(self, name: str) -> Iterator[None]:
        """Makes the block a step for a `ctx.step`. Its result is left out, since it may hold a secret."""
        step = self._start("step", name[:_NAME_CHARS], "", None)
        try:
            yield
        except BaseException as error:
            step.end(error=code_of(error))
            raise
        step.end()

    def sleep(self, wake_at: int) -> None:
        """Notes that a `ctx.sleep` has begun."""
        until = datetime.fromtimestamp(wake_at // 1000, UTC).isoformat()
        self._add({"op": "note", "kind": "sleep", "at": self._now(), "text": until})

    def message(self, text: str) -> None:
        """Notes a message that the task has read."""
        self._add({"op": "note", "kind": "message", "at": self._now(), "text": self._clip(text)})

    def approval(self, text: str, *, tool: str | None = None, result: str | None = None) -> None:
        """Notes a request to a person, or with `result` its answer. `text` is the question or the tool's arguments."""
        mark: Mark = {"op": "note", "kind": "approval", "at": self._now(), "text": self._clip(text)}
        if tool is not None:
            mark["name"] = encodable(tool[:_NAME_CHARS])
        if result is not None:
            mark["result"] = self._clip(result)
        self._add(mark)

    async def close(self) -> None:
        """Sends the remaining marks. They must reach Redis before the task's outcome does."""
        with self._lock:
            self._closed = True
            self._texts.pop(OUTPUT, None)  # readers take the rest of the output from the result
            has_marks = self._batches or self._marks or self._texts
        if has_marks:
            await self._sender.flush(self)

    def take(self) -> list[MarkBatch]:
        """Removes and returns the unsent marks, for the sender. A batch is small, since a reader loads it whole."""
        batches: list[MarkBatch] = []
        with self._lock:
            self._seal_texts()
            marks, self._marks, self._urgent = self._marks, [], None
            if marks and not self._batches:
                marks.insert(0, {"op": "attempt", "number": self._job.task.attempts})
            room = 0
            batch: list[Mark] = []
            for mark in marks:
                if room <= 0:
                    self._batches, room = self._batches + 1, _CHARS_PER_BATCH
                    batches.append(MarkBatch(self._job.claim, self._batches, batch := []))
                batch.append(mark)
                room -= _chars_of(mark)
        return batches

    def _start(
        self, kind: EntryKind, name: str, text: str, span: Span | None, *, replayed: bool = False
    ) -> TranscriptStep:
        step = TranscriptStep(self, next(self._steps), span)
        mark: Mark = {"op": "start", "step": step.number, "kind": kind, "name": encodable(name), "at": self._now()}
        if text:
            mark["text"] = self._clip(text)
        if replayed:
            mark["replayed"] = True
        self._add(mark)
        return step

    def _add(self, mark: Mark) -> None:
        with self._lock:
            if not self._closed:
                self._seal_texts()
                self._marks.append(mark)
                self._schedule(urgent=self.followed or not self._job.is_step)

    def _add_text(self, step: int, text: str) -> None:
        """Buffers a step's text. It is called for each token, so it must stay cheap."""
        with self._lock:
            if self._closed or not (text := text[: max(self._chars_left, 0)]):
                return
            self._chars_left -= len(text)
            self._texts.setdefault(step, []).append(text)
            self._schedule(urgent=self.followed or not (self._has_sent_text or self._job.is_step))

    def _seal_texts(self) -> None:
        for step, parts in self._texts.items():
            text = encodable("".join(parts))
            for start in range(0, len(text), _CHARS_PER_BATCH):
                self._marks.append({"op": "text", "step": step, "text": text[start : start + _CHARS_PER_BATCH]})
            self._has_sent_text = True
        self._texts.clear()

    def _schedule(self, *, urgent: bool) -> None:
        if self._urgent is None or urgent > self._urgent:
            self._urgent = urgent
            self._sender.schedule(self, urgent=urgent)

    def _add_sent(self, step: int, part: SentPart) -> None:
        """Notes a part of a request. Text that the transcript has already is only pointed to."""
        if part.role in ("system", "tools"):
            if self._preamble.get(part.role, "") == part.text:
                return
            self._preamble[part.role] = part.text
        mark: Mark = {"op": "sent", "step": step, "name": part.role}
        like = OUTPUT if part.text == self._job.payload["prompt"] else self._results.get(hash(part.text))
        system_chars = STEP_SYSTEM_CHARS if self._job.is_step else SYSTEM_CHARS
        if like is None or (like == OUTPUT and len(part.text) > DETAIL_CHARS and self._has_sent_prompt):
            mark["text"] = self._clip(part.text, system_chars if part.role == "system" else DETAIL_CHARS)
        else:
            mark["like"] = like
        self._has_sent_prompt |= like == OUTPUT
        self._add(mark)

    def _clip(self, text: str, most: int = DETAIL_CHARS) -> str:
        kept = max(min(most, self._chars_left), 0)
        self._chars_left -= min(len(text), kept)
        return encodable(text if len(text) <= kept else f"{text[:kept]}… ({len(text):,} characters)")

    def _now(self) -> int:
        """Returns the time in milliseconds by the clock of Redis, like a task's other times."""
        return self._job.now + round((time.monotonic() - self._claimed_at) * 1000)


@dataclass(slots=True)
class Receipt:
    """The details of a call that its provider reports: its id, the model and tier that served it, and cache use."""

    request_id: str | None = None
    served_by: str | None = None
    tier: str | None = None
    cached_tokens: int = 0
    cache_write_tokens: int = 0

    def read_headers(self, headers: Mapping[str, str]) -> None:
        self.request_id = next(filter(None, map(headers.get, _REQUEST_ID_HEADERS)), None)

    def read_reply(self, reply_id: object, model: object) -> None:
        """Notes the id and the model in a reply's body. The id is used if no header had one, as at OpenRouter."""
        self.request_id = self.request_id or (reply_id if isinstance(reply_id, str) else None)
        self.served_by = model if isinstance(model, str) else None

    def add_to(self, mark: Mark) -> None:
        name: Literal["request_id", "served_by", "tier"]
        for name in ("request_id", "served_by", "tier"):
            if text := getattr(self, name):
                mark[name] = encodable(str(text)[:_NAME_CHARS])
        if self.cached_tokens or self.cache_write_tokens:
            mark["cache"] = [self.cached_tokens, self.cache_write_tokens]


class TranscriptStep:
    """A model call or a tool call that is under way."""

    def __init__(self, writer: TranscriptWriter, number: int, span: Span | None) -> None:
        self.number = number
        self.result: str | None = None
        self.error: str | None = None
        self._writer = writer
        self._span = span

    def write(self, text: str) -> None:
        """Appends text from the model. The stream shows it, but it is not the task's output."""
        self._writer._add_text(self.number, text)

    def sent(self, parts: Iterable[SentPart]) -> None:
        """Notes what the request has that is new. A system prompt and tools are noted only when they have changed."""
        given = [part for part in parts if part.text or part.role == "tool"]
        if (left_out := len(given) - _PARTS_PER_CALL) > 0:
            given[2 : 2 + left_out] = [SentPart(given[2].role, f"… ({left_out:,} messages)")]
        for part in given:
            self._writer._add_sent(self.number, part)

    def end(
        self,
        usage: Sequence[int] | None = None,
        *,
        error: str | None = None,
        estimated: bool = False,
        receipt: Receipt | None = None,
    ) -> None:
        """Ends the step. `usage` is input tokens, output tokens and nano-dollars.

        With an `error` code, the stream withdraws the step's text.
        """
        mark: Mark = {"op": "end", "step": self.number, "at": self._writer._now()}
        if receipt:
            receipt.add_to(mark)
        if usage is not None:
            mark["usage"] = list(usage[:3])
        if estimated:
            mark["estimated"] = True
        if self.result is not None:
            mark["result"] = self._writer._clip(self.result)
            self._writer._results[hash(self.result)] = self.number
        if error is not None:
            mark["error"] = encodable(error[:_NAME_CHARS])
        self._writer._add(mark)
        if self._span:
            Spans.end_model_call(self._span, mark)


def code_of(error: BaseException) -> str:
    """Returns a short code for an error. The code quotes none of the task's content."""
    if isinstance(error, asyncio.CancelledError):
        return "cancelled"
    return error.code if isinstance(error, DispatchError) else type(error).__name__


class TranscriptSender:
    """Sends the marks of all a worker's tasks to Redis, many tasks in one call."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[float, tuple[set[TranscriptWriter], asyncio.Task[None]]] = {}  # by delay

    def schedule(self, writer: TranscriptWriter, *, urgent: bool) -> None:
        """Arranges for the writer's marks to be sent soon. Any thread may call it."""
        if not self._loop.is_closed():  # a handler's thread can outlive the worker
            self._loop.call_soon_threadsafe(self._enqueue, writer, URGENT_SECONDS if urgent else UNHURRIED_SECONDS)

    async def flush(self, writer: TranscriptWriter) -> None:
        """Returns once Redis has all of the writer's marks."""
        await asyncio.shield(self._enqueue(writer, 0))

    def _enqueue(self, writer: TranscriptWriter, delay: float) -> asyncio.Task[None]:
        if delay not in self._waiting:
            self._waiting[delay] = set(), self._loop.create_task(self._send_after(delay), context=Context())
        writers, sending = self._waiting[delay]
        writers.add(writer)
        return sending

    async def _send_after(self, delay: float) -> None:
        await asyncio.sleep(delay)
        writers, _ = self._waiting.pop(delay)
        # The calls are queued on one connection in the order that their batches were taken, so marks stay in order.
        await asyncio.gather(*map(self._send, _split_into_calls(writers)))

    async def _send(self, batches: list[tuple[TranscriptWriter, MarkBatch]]) -> None:
        try:
            followed = await self._store.attempts.append_marks([batch for _, batch in batches])
        except ClaimLostError:  # the worker has stopped
            return
        except DispatchError as error:
            log.warning("a part of some tasks' transcripts is lost", reason=str(error))
            return
        for writer, batch in batches:
            writer.followed = batch.claim.task_id in followed


def _split_into_calls(writers: set[TranscriptWriter]) -> Iterator[list[tuple[TranscriptWriter, MarkBatch]]]:
    call: list[tuple[TranscriptWriter, MarkBatch]] = []
    chars = 0
    for writer in writers:
        for batch in writer.take():
            call.append((writer, batch))
            chars += sum(map(_chars_of, batch.marks))
            if len(call) == _BATCHES_PER_CALL or chars > _CHARS_PER_CALL:
                yield call
                call, chars = [], 0
    if call:
        yield call


def _chars_of(mark: Mark) -> int:
    return len(mark.get("text", "")) + len(mark.get("result", ""))


class Spans:
    """The OpenTelemetry spans of one attempt, under the GenAI conventions. None has a prompt, argument or result.

    A task's first attempt also adds a span for the time that the task waited.
    """

    def __init__(self, tracer: Tracer, job: Job) -> None:
        from opentelemetry.trace import SpanKind, set_span_in_context

        task, now = job.task, time.time_ns()
        about: dict[str, str | int] = {
            "dispatcher.task.id": task.id,
            "dispatcher.request": task.request,
            "gen_ai.agent.name": task.subagent or "",
        }
        producer = traces.context_of(job.payload.get("trace"))
        if task.started_at == job.now:
            # The wait's length comes from the clock of Redis, and its end from this machine's clock.
            since = now - (job.now - task.created_at) * 1_000_000
            wait = tracer.start_span(f"wait {task.subagent}", producer, attributes=about, start_time=since)
            wait.end(now)
            if "trace" not in job.payload:
                producer = set_span_in_context(wait)
        about |= {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.conversation.id": task.session,
            "dispatcher.attempt": task.attempts,
            "dispatcher.worker": task.worker or "",
        }
        self._tracer = tracer
        self._attempt = tracer.start_span(f"invoke_agent {task.subagent}", producer, SpanKind.CONSUMER, about)
        self._inside = set_span_in_context(self._attempt)

    def attempt(self) -> AbstractContextManager[None]:
        """Makes the attempt's span current, so that the spans of user code and of child tasks nest under it."""
        return traces.current(self._attempt)

    def ended(self, state: str | None, code: str | None) -> None:
        self._attempt.set_attribute("dispatcher.outcome", state or "handed_back")
        if code:
            traces.mark_failed(self._attempt, code)

    def model_call(self, model: str) -> Span:
        from opentelemetry.trace import SpanKind

        about = {"gen_ai.operation.name": "chat", **traces.about_model(model)}
        return self._tracer.start_span(f"chat {about['gen_ai.request.model']}", self._inside, SpanKind.CLIENT, about)

    def tool_call(self, name: str) -> Span:
        about = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        return self._tracer.start_span(f"execute_tool {name}", self._inside, attributes=about)

    @staticmethod
    def end_model_call(span: Span, end: Mark) -> None:
        if usage := end.get("usage"):
            span.set_attribute("gen_ai.usage.input_tokens", usage[0])
            span.set_attribute("gen_ai.usage.output_tokens", usage[1])
            span.set_attribute("dispatcher.cost", usage[2] / NANOS_PER_DOLLAR)
        if "served_by" in end:
            span.set_attribute("gen_ai.response.model", end["served_by"])
        if "error" in end:
            traces.mark_failed(span, end["error"])
        span.end()
