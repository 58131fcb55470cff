"""An agent's model call, as a `Call` for the Meter: its upper bound, and one try at it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import ceil

from pydantic_ai.direct import model_request_stream
from pydantic_ai.exceptions import ModelAPIError, UserError
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import CompletedStreamedResponse, ModelRequestParameters, StreamedResponse
from pydantic_ai.settings import ModelSettings

from dispatcher.errors import TaskFailedError
from dispatcher.limits import MAX_OUTPUT_BYTES, MIB
from dispatcher.results.transcript import SentPart
from dispatcher.types import NANOS_PER_DOLLAR
from workers.attempt.attempt import Attempt
from workers.providers.calls import TRIVIAL_PROMPT, CallEstimate, CallReservation, CallUsage
from workers.providers.errors import OVERFLOW, CallFailedError, from_sdk
from workers.providers.prices import Extras, Terms
from workers.providers.provider import Provider
from workers.providers.tokens import PART_TOKENS
from workers.runners.agent import shortening
from workers.runners.agent.answers import OUTDATED, broken_end, tidy
from workers.runners.agent.caching import SharedPrefix
from workers.runners.agent.models import AgentModel, Models, open_receipt
from workers.runners.agent.streaming import is_unwatched

# The fields of a response's parts, and of their deltas, that contain what the model wrote.
_PART_FIELDS = ("content", "signature", "tool_name", "args")
_DELTA_FIELDS = tuple(f"{name}_delta" for name in _PART_FIELDS)


class ModelCall:
    def __init__(
        self, attempt: Attempt, models: Models, messages: list[ModelMessage], parameters: ModelRequestParameters
    ) -> None:
        self._attempt = attempt
        self._models = models
        self._messages = messages
        self._parameters = parameters
        self._stream: StreamedResponse | None = None
        self._prefixes: dict[str, SharedPrefix] = {}  # by model key
        self._written = 0  # the characters that this try has added to the task's output

    async def response(self) -> ModelResponse:
        """Makes the call under the Meter. Raises BudgetExceededError or TaskFailedError, as `Meter.call` does."""
        key = self._attempt.subagent.model
        return await self._attempt.meter.call(self, key, *self._models.get(key).config.fallback)

    async def estimate(self, key: str, /) -> CallEstimate:
        model, subagent = await self._models.load(key), self._attempt.subagent
        count = partial(model.count, self._messages, self._settings(model, None), self._parameters)
        size = await shortening.measure(self._messages, self._parameters, key)
        prefix = self._prefix(model)
        return CallEstimate(
            model.provider,
            size.bound,
            size.estimate,
            default_output=model.default_output(subagent),
            min_output=model.min_output(subagent),
            context_window=model.context_window,
            subagent=subagent.id,
            terms=Terms(marks_cache=model.has_breakpoints and bool(prefix.digest or prefix.goes_on)),
            prefix=None if prefix.goes_on else prefix.digest,
            streams=True,
            trial_if_alone=True,
            thinking_budget=model.thinking_budget(subagent),
            count_input=count if model.can_count else None,
        )

    async def send(self, reservation: CallReservation) -> ModelResponse:
        model = self._models.get(reservation.model)
        self._withdraw_text()
        reservation.show_sent(self._newly_sent())
        window = await self._check_silent_window(model, reservation)
        sending = open_receipt.set(reservation.receipt)
        gathering = is_unwatched.set(self._attempt.job.is_step and not reservation.is_awaited)
        try:
            response = await self._read(model, reservation, reservation.write)
        except BaseException as error:
            if isinstance(error, UserError) and not self._stream:  # pydantic-ai refused to send it
                reservation.unsent()
                raise
            began = self._report_usage(reservation, ended=False)
            if not isinstance(error, ModelAPIError):
                raise
            raise CallFailedError(from_sdk(error, began=began, is_first=not self._stream)) from None
        finally:
            open_receipt.reset(sending)
            is_unwatched.reset(gathering)
        broken = broken_end(response)
        self._report_usage(reservation, ended=not broken)
        if window and response.usage.input_tokens >= window - PART_TOKENS:  # it was cut: the estimate was too low
            self._withdraw_text()
            raise _overflow(window, reached_model=True)
        self._check_length(reservation, response)
        if broken:
            raise CallFailedError(broken)
        if tidy(response, reservation.shrunk_by):
            self._withdraw_text()
            self._start_text(response.text or "")
        if response.usage.input_tokens:
            shortening.mark_counted(response, model.key)
        return response

    async def send_trivial(self, reservation: CallReservation) -> None:
        messages: list[ModelMessage] = [ModelRequest.user_text_prompt(TRIVIAL_PROMPT)]
        await _UnseenCall(self._attempt, self._models, messages, ModelRequestParameters()).send(reservation)

    def _newly_sent(self) -> Iterator[SentPart]:
        """Yields the system prompt, the tools' names, and what follows the model's last response."""
        messages, parameters = self._messages, self._parameters
        yield SentPart("system", "\n\n".join(part.content for part in parameters.instruction_parts or ()))
        yield SentPart("tools", ", ".join(tool.name for tool in parameters.function_tools))
        start = next((at for at in range(len(messages), 0, -1) if isinstance(messages[at - 1], ModelResponse)), 0)
        for part in (part for message in messages[start:] for part in message.parts):
            if isinstance(part, ToolReturnPart):
                yield SentPart("tool", part.model_response_str())
            elif isinstance(part, UserPromptPart):
                for each in [part.content] if isinstance(part.content, str) else part.content:
                    yield SentPart(
                        "user", each if isinstance(each, str) else f"[{getattr(each, 'media_type', 'file')}]"
                    )

    async def _check_silent_window(self, model: AgentModel, reservation: CallReservation) -> int | None:
        """Refuses an input that the server would cut without a word, as other servers do. Returns its window."""
        try:
            window = await model.silent_window()
            if window and (await shortening.measure(self._messages, self._parameters, model.key)).estimate > window:
                raise _overflow(window, reached_model=False)
        except BaseException:
            reservation.unsent()
            raise
        return window

    def _check_length(self, reservation: CallReservation, response: ModelResponse) -> None:
        reservation.check_length(reservation.used.output_tokens, cut_off=response.finish_reason == "length")

    def _settings(self, model: AgentModel, cap: int | None) -> ModelSettings:
        return model.settings(self._attempt.subagent, cap)

    def _wants_flex(self, provider: Provider) -> bool:
        return provider.config.tier == "flex" and provider.has_flex

    def _prefix(self, model: AgentModel) -> SharedPrefix:
        if model.key not in self._prefixes:
            shared_chars = int(self._attempt.job.payload.get("shared_chars", 0))
            self._prefixes[model.key] = SharedPrefix(model, self._messages, self._parameters, shared_chars)
        return self._prefixes[model.key]

    def _request(self, model: AgentModel, reservation: CallReservation) -> tuple[list[ModelMessage], ModelSettings]:
        settings = self._settings(model, reservation.max_output)
        messages, marks = self._prefix(model).request(is_shared=reservation.is_shared)
        if marks and reservation.use("cache"):
            settings |= marks
        else:
            messages = self._messages
        if self._wants_flex(model.provider) and reservation.use("flex"):
            settings["service_tier"] = "flex"
        if price_fields := reservation.price_fields(settings):
            settings["extra_body"] = price_fields
        return messages, settings

    async def _read(
        self, model: AgentModel, reservation: CallReservation, on_text: Callable[[str], None]
    ) -> ModelResponse:
        self._stream, streamed, has_begun = None, 0, False
        messages, settings = self._request(model, reservation)
        async with model_request_stream(
            model.sdk_model, messages, model_settings=settings, model_request_parameters=self._parameters
        ) as stream:
            self._stream = stream
            if isinstance(stream, CompletedStreamedResponse):
                on_text(text := stream.response.text or "")
                self._start_text(text)
                return stream.response
            vars(stream)["_report_inference_geo"] = True  # else Claude's region is given only if the request named one
            async for event in stream:
                if not has_begun:
                    has_begun = True
                    reservation.on_answer()
                if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                    self._write(event.delta.content_delta)
                    on_text(event.delta.content_delta)
                elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    on_text(("\n\n" if self._written else "") + event.part.content)
                    self._start_text(event.part.content)
                else:
                    self._attempt.progress.note()
                streamed += _new_bytes(event)
                if streamed > MAX_OUTPUT_BYTES:
                    most = f"{MAX_OUTPUT_BYTES // MIB} MiB"
                    raise TaskFailedError.built_in(
                        f"one answer's text, thinking and calls passed {most}", "output_too_large"
                    )
        return stream.get()

    def _start_text(self, text: str) -> None:
        self._write(("\n\n" if self._attempt.output.text() else "") + text)

    def _write(self, text: str) -> None:
        self._written += len(text)
        self._attempt.write(text)

    def _withdraw_text(self) -> None:
        """Takes what an earlier try wrote out of the task's output."""
        if self._written:
            output = self._attempt.output
            kept = output.text()[: -self._written]
            output.clear()
            output.write(kept)
            self._written = 0

    def _report_usage(self, reservation: CallReservation, *, ended: bool) -> bool:
        """Reports what the try has used. Returns whether the stream brought any output or usage."""
        response = self._stream.get() if self._stream else ModelResponse([])
        reservation.receipt.read_reply(response.provider_response_id, response.model_name)
        said, details = response.usage, response.provider_details or {}
        cost = None if said.cost is None else ceil(said.cost * NANOS_PER_DOLLAR)
        usage = CallUsage(said.input_tokens, said.output_tokens, said.cache_read_tokens, said.cache_write_tokens, cost)
        extras = Extras(
            hour_cache_tokens=said.cache_write_1h_tokens,
            output_audio_tokens=said.output_audio_tokens,
            output_image_tokens=getattr(said, "output_image_tokens", 0),
        )
        usage = replace(usage, tier=details.get("service_tier"), region=details.get("inference_geo"), extras=extras)
        if ended and usage.output_tokens and OUTDATED not in said.details:
            reservation.report(usage)
            return True
        written_bytes = shortening.content_bytes(response)
        if ended:
            reservation.report_estimate(usage, written_bytes, cut_off=response.finish_reason == "length")
        else:
            reservation.report_partial(usage, written_bytes)
        return bool(usage.input_tokens or usage.output_tokens or written_bytes)


class _UnseenCall(ModelCall):
    """A trivial request, whose text reaches neither the task's output nor its readers."""

    def _settings(self, model: AgentModel, cap: int | None) -> ModelSettings:
        plain = replace(self._attempt.subagent, reasoning_effort=None, temperature=None, top_p=None)
        return model.settings(plain, cap)  # its cap has no room for thinking

    def _wants_flex(self, provider: Provider) -> bool:
        return False

    async def _read(
        self, model: AgentModel, reservation: CallReservation, on_text: Callable[[str], None]
    ) -> ModelResponse:
        return await super()._read(model, reservation, lambda _: None)

    def _write(self, text: str) -> None:
        pass

    def _check_length(self, reservation: CallReservation, response: ModelResponse) -> None:
        pass


def _overflow(window: int, *, reached_model: bool) -> CallFailedError:
    detail = f"Ollama gives it a window of {window:,} tokens; raise OLLAMA_CONTEXT_LENGTH on that server"
    return CallFailedError(replace(OVERFLOW, detail=detail, reached_model=reached_model))


def _new_bytes(event: ModelResponseStreamEvent) -> int:
    values: list[object] = []
    if isinstance(event, PartStartEvent):
        values = [getattr(event.part, name, None) for name in _PART_FIELDS]
    elif isinstance(event, PartDeltaEvent):
        values = [getattr(event.delta, name, None) for name in _DELTA_FIELDS]
    return sum(len(str(value).encode(errors="replace")) for value in values if value)
