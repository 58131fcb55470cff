"""Corrects what servers get wrong in a stream of OpenAI's protocols, whichever of pydantic-ai's classes reads it.

A short answer that is only text needs none of those classes, and costs much less CPU without them.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from copy import copy
from decimal import Decimal
from functools import cache
from typing import Any

from openai import omit
from openai.types.chat.chat_completion_chunk import ChoiceDelta
from openai.types.responses import Response
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models import CompletedStreamedResponse, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel, OpenAIStreamedResponse
from pydantic_ai.profiles import DEFAULT_THINKING_TAGS
from pydantic_ai.usage import RequestUsage

from dispatcher.types import NANOS_PER_DOLLAR
from workers.providers.calls import CallUsage, read_usage
from workers.providers.errors import from_sdk, refuses_stream_options
from workers.runners.agent.answers import OUTDATED
from workers.runners.agent.streaming import Stream

_JOINER = "\u200d"  # pydantic-ai puts it into a prompt's special tokens, and takes it out of those that a model copies
# Other servers' names for OpenAI's finish reasons. Any other reason counts as a broken answer.
_FINISH_REASONS = {
    **dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("max_tokens", "model_length"), "length"),
    "tool_use": "tool_calls",
}


@cache
def corrected(model_class: type[OpenAIChatModel]) -> type[OpenAIChatModel]:
    """Returns a subclass that corrects its streams, on top of what the provider's own class does to them."""

    return type(model_class.__name__, (_CorrectedChatModel, model_class), {})


class _CorrectedChatModel(OpenAIChatModel):
    """Also stops sending `stream_options` to a server that refuses the field."""

    _asks_for_usage = True
    _prepared: tuple[Any, Any, Any] = None, None, None  # the arguments and the result of the last `prepare_request`

    def prepare_request(self, model_settings: Any, model_request_parameters: ModelRequestParameters) -> Any:
        """Prepares only once what all the rows of a bulk job share."""
        settings, parameters, result = self._prepared
        if parameters is not model_request_parameters or settings != model_settings:
            result = super().prepare_request(model_settings, model_request_parameters)
            self._prepared = copy(model_settings), model_request_parameters, result
        return result

    @property
    def streamed_response_cls(self) -> type:
        return _corrected_stream(super().streamed_response_cls)

    async def _completions_create(self, messages: Any, stream: bool, *args: Any) -> Any:
        asks_for_usage = stream and self._asks_for_usage
        try:
            return await super()._completions_create(messages, stream, *args)  # type: ignore[call-overload]
        except ModelHTTPError as error:
            if not (asks_for_usage and refuses_stream_options(from_sdk(error))):
                raise
        # The error may only have quoted a prompt, so other calls go on asking until this try has worked.
        not_asking = copy(self)
        not_asking._asks_for_usage = False
        response = await not_asking._completions_create(messages, stream, *args)
        self._asks_for_usage = False
        return response

    async def _process_streamed_response(self, response: Any, parameters: ModelRequestParameters, *args: Any) -> Any:
        chunk = await response.only_chunk() if isinstance(response, Stream) else None
        if chunk and (answer := self._plain_answer(chunk)):
            return CompletedStreamedResponse(answer, model_request_parameters=parameters)
        return await super()._process_streamed_response(response, parameters, *args)

    def _plain_answer(self, chunk: dict[str, Any]) -> ModelResponse | None:
        """Returns the response for a whole answer in one chunk, unless pydantic-ai might change its text."""
        choice = chunk["choices"][0] if chunk["choices"] else {}
        if choice.get("finish_reason") != "stop" or not isinstance(chunk.get("usage"), dict):
            return None
        text, thinking_tag = choice["delta"].get("content"), self.profile.get("thinking_tags", DEFAULT_THINKING_TAGS)[0]
        if not text or text[0].isspace() or thinking_tag in text or _JOINER in text:
            return None
        named = {name: value for name, value in chunk.items() if isinstance(value, str)}
        return ModelResponse(
            [TextPart(text)],
            usage=_as_request_usage(read_usage(chunk["usage"])),
            model_name=named.get("model") or self.model_name,
            provider_name=self._provider.name,
            provider_response_id=named.get("id"),
            provider_details={"finish_reason": "stop", "service_tier": named.get("service_tier")},
            finish_reason="stop",
        )

    def _get_stream_options(self, model_settings: Any) -> Any:
        return super()._get_stream_options(model_settings) if self._asks_for_usage else omit


@cache
def _corrected_stream(stream_class: type) -> type:
    return type(stream_class.__name__, (_Corrections, stream_class), {})


class _Corrections(OpenAIStreamedResponse):
    _reported: CallUsage | None = None
    _wrote_since_report = False

    async def validate_chunks(self) -> AsyncIterator[Any]:
        indexes: dict[tuple[int | None, str], int] = {}
        latest_ids: dict[int | None, str] = {}
        async for chunk in super().validate_chunks():
            choice: Any
            for choice in chunk.choices or ():
                choice.delta = choice.delta or ChoiceDelta()  # without one, its finish reason would be passed over
                self._wrote_since_report |= bool(choice.delta.content or choice.delta.tool_calls)
                if reason := choice.finish_reason:
                    choice.finish_reason = _FINISH_REASONS.get(reason.lower(), reason.lower())
                for call in choice.delta.tool_calls or ():
                    # Gemini gives every call the index 0. A new id with a name starts a new call.
                    if call.id and call.function and call.function.name:
                        latest_ids[call.index] = call.id
                    call.index = indexes.setdefault((call.index, latest_ids.get(call.index, "")), len(indexes))
            if chunk.usage:
                self._reported = read_usage(chunk.usage.model_dump(warnings=False), self._reported)
                self._wrote_since_report = False
            yield chunk

    def _map_usage(self, response: Any) -> RequestUsage:
        return RequestUsage()  # saves pydantic-ai the work on a figure that `usage` replaces

    @property
    def usage(self) -> RequestUsage:
        """Replaces pydantic-ai's usage, which adds up running totals and misses what only `total_tokens` shows."""
        usage = _as_request_usage(self._reported or CallUsage())
        usage.details = {OUTDATED: 1} if self._wrote_since_report else {}
        return usage


class CorrectedResponsesModel(OpenAIResponsesModel):
    """Reads usage as for chat completions: with the provider's own cost, and what only `total_tokens` shows."""

    @asynccontextmanager
    async def request_stream(self, *args: Any, **kwargs: Any) -> AsyncGenerator[StreamedResponse]:
        stream: Any
        async with super().request_stream(*args, **kwargs) as stream:
            stream._map_usage = _usage_of_response
            yield stream


def _usage_of_response(response: Response) -> RequestUsage:
    return _as_request_usage(read_usage(response.usage.model_dump(warnings=False) if response.usage else {}))


def _as_request_usage(used: CallUsage) -> RequestUsage:
    return RequestUsage(
        input_tokens=used.input_tokens,
        output_tokens=used.output_tokens,
        cache_read_tokens=used.cached_tokens,
        cache_write_tokens=used.cache_write_tokens,
        output_audio_tokens=used.extras.output_audio_tokens,
        output_image_tokens=used.extras.output_image_tokens,
        cost=None if used.cost is None else Decimal(used.cost) / NANOS_PER_DOLLAR,
    )
