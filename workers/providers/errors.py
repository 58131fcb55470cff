"""Decides what a failed model call means, and whether and when it is sent again.

The built-in agent and the gateway both come to `from_http`, which judges by the status, the headers and the error's own
fields. It never asks which provider answered, so an error is understood behind any `baseUrl`.
"""

from __future__ import annotations

import json
import math
import random
import re
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any, Literal

from dispatcher.errors import ErrorCode
from dispatcher.results.notices import MODEL_NOT_FOUND
from dispatcher.store.reservations import FailureReport, ProviderState
from dispatcher.support.text import encodable, one_line

if TYPE_CHECKING:
    from pydantic_ai.exceptions import ModelAPIError


@dataclass(frozen=True)
class CallFailure:
    kind: Literal["rate_limit", "capacity", "transient", "fatal"]
    code: ErrorCode  # the task's error code, if the failure ends the task
    what: str  # completes the sentence "the model NAME ..."
    detail: str = ""  # the provider's own words. They may quote an API key, which the Meter hides
    retry_after: float | None = None  # seconds
    reached_model: bool = False  # whether the provider may have worked on the call, and so billed it

    @property
    def short_detail(self) -> str:
        return one_line(encodable(self.detail[:_DETAIL_CHARS]))


class CallFailedError(Exception):
    """One try has failed. `final` forbids another, as when a part of the answer has already been passed on."""

    def __init__(self, failure: CallFailure, *, final: bool = False) -> None:
        super().__init__(f"the provider {failure.what}")
        self.failure = failure
        self.final = final


_QUOTA = CallFailure("fatal", "provider_quota", "has no quota or credit left")
_AUTH = CallFailure("fatal", "provider_auth", "refused the API key")
OVERFLOW = CallFailure("fatal", "context_length", "cannot take a conversation this long")
_NOT_FOUND = CallFailure("fatal", "provider_rejected", MODEL_NOT_FOUND)
_NEVER_FITS = CallFailure("fatal", "provider_rejected", "allows fewer tokens a minute than this one call needs")
_REJECTED = CallFailure("fatal", "provider_rejected", "refused the request")
_NO_FILES = CallFailure("fatal", "unsupported_input", "cannot take this image or PDF")
_FILTERED = CallFailure("fatal", "provider_rejected", "refused the request under its content policy")
_RATE_LIMIT = CallFailure("rate_limit", "rate_limited", "is over its rate limit")
_UNAVAILABLE = CallFailure("transient", "provider_unavailable", "failed")
BROKEN = CallFailure("transient", "provider_unavailable", "could not be reached, or broke off")

# These are the errors that their status would misjudge. The first pattern that is found in `error_text` decides.
# Most match in any field, because a proxy repeats the provider's code in a message of its own.
KNOWN_ERRORS = [
    (re.compile(pattern, re.IGNORECASE | re.MULTILINE), failure)
    for pattern, failure in (
        # OpenRouter's moderation answers 403, although the API key is good.
        (r"^metadata: .*\b(flagged_input|reasons)\b", _REJECTED),
        (r"^code: (\w+_policy(_violation)?|content_filter|ResponsibleAIPolicyViolation)$", _FILTERED),  # OpenAI, Azure
        (r"^(code|type): (1301|data_?inspection_?failed)$", _REJECTED),  # Z.ai's and Alibaba's moderation
        # Alibaba gives its limit of tokens a minute the code insufficient_quota.
        (r"(exceeded your current quota|(?<!free )allocated quota exceeded).*error-code#token-limit", _RATE_LIMIT),
        # OpenAI, and the servers that imitate it.
        (r"insufficient_quota|billing.hard.limit|credit_balance", _QUOTA),
        (r"(spend|usage)_limit_(exceeded|reached)", _QUOTA),  # also Anthropic's enforced_spend_limit_reached
        (r"credit balance is too low|specified (workspace )?API usage limits", _QUOTA),  # Anthropic
        (r"exceeded_current_quota_error", _QUOTA),  # Moonshot
        (r"used all available credits", _QUOTA),  # xAI
        (r"^(code|type): (1113|130[89]|131[013-9]|132[01])$", _QUOTA),  # Z.ai's balance, and its plans' limits
        (r"quotaId\W+\w+PerDay", _QUOTA),  # Gemini words a day's quota like a minute's, apart from this id
        (r"^status: FAILED_PRECONDITION\nmessage: .*billing", _QUOTA),  # Gemini
        (r"ServiceQuotaExceededException", _QUOTA),  # Bedrock
        (r"request too large for", _NEVER_FITS),
        (r"context_length_exceeded|invalid_request_prompt_too_long", OVERFLOW),
        (r"maximum (context|prompt) length|max context length|exceeds? (the )?context (window|limit)", OVERFLOW),
        (r"(prompt|input) is too long|input tokens exceeded|reduce the length of the messages", OVERFLOW),
        (r"exceeds the maximum number of tokens|number of tokens allowed|^message: too many tokens:", OVERFLOW),
        (r"available context size", OVERFLOW),  # llama.cpp
        (r"(longer|greater) than the (model's )?context length", OVERFLOW),  # Together, LM Studio
        (r"`inputs` tokens \+ `max_new_tokens` must be", OVERFLOW),  # Together, and Hugging Face's server
        (r"loaded with context length of only|context size has been exceeded", OVERFLOW),  # LM Studio
        (r"exceeded model token limit", OVERFLOW),  # Moonshot
        (r"^(code|type): 1261$|prompt exceeds max length|more than max tokens allowed", OVERFLOW),  # Z.ai
        (r"range of input length should be", OVERFLOW),  # Alibaba
        (r"context window exceeds limit", OVERFLOW),  # MiniMax
        (r"prompt token count of \d+ exceeds the limit|prompt too long; exceeded", OVERFLOW),  # Copilot, Ollama
        (
            r"(image|pdf|file) input is not supported|(not |no endpoints found that )supports? (image|pdf|file)"
            r"|\.(image|pdf|document)\.source\.|image exceeds? |maximum of \d+ PDF pages"  # Claude's limits
            r"|is not a multimodal model|image_url is only supported|unsupported content\[\]\.type",
            _NO_FILES,
        ),
        (r"API_KEY_INVALID|invalid_api_key|incorrect API key|pass a valid API key", _AUTH),
        (r"^code: (AccessDenied|UnrecognizedClient|InvalidSignature)Exception|^code: ExpiredToken", _AUTH),  # Bedrock
        # OpenAI's Responses report a bad request inside a stream, with one of these codes and no status.
        (r"^code: (\w+_)?image(_\w+)?$|^code: data_residency_mismatch$", _REJECTED),
    )
]
_BY_STATUS = {401: _AUTH, 402: _QUOTA, 403: _AUTH, 404: _NOT_FOUND, 429: _RATE_LIMIT}
_OVERLOADED = 529
# An error inside a stream has no status, so its code or its type stands for one.
_STATUS_BY_NAME = {
    name: status
    for status, names in {
        400: ("invalid_request_error", "invalid_prompt", "exceed_context_size_error"),
        401: ("authentication_error",),
        402: ("billing_error",),
        403: ("permission_error",),
        404: ("not_found_error", "model_not_found"),
        413: ("request_too_large",),
        429: ("rate_limit_error", "rate_limit_exceeded", "too_many_requests"),
        500: ("api_error", "server_error"),
        503: ("service_unavailable", "service_unavailable_error", "overloaded"),
        504: ("timeout_error",),
        _OVERLOADED: ("overloaded_error", "server_is_overloaded"),
    }.items()
    for name in names
}
_NAMES_A_LIMIT = re.compile(r"rate.?limit|per.min|quota|\b[RT]PM\b", re.IGNORECASE)
_TIMEOUTS = (408, 504, 524)  # the server or a proxy gave up, and the model behind it may have gone on
_AZURE_FILTER = re.compile(r"^code: (content_filter|ResponsibleAIPolicyViolation)$", re.MULTILINE)
# Matches what a provider says in its own voice: its codes, and a message up to the first colon or quote. That includes
# a message which a proxy has wrapped in its own.
_OWN_VOICE = re.compile(
    r"""^(?:code|type|status|details): .*|(?:^detail|\bmessage)\\?["']?: ?\\?["']?[^:"'`\n]*""", re.MULTILINE
)
_OWN_FIELDS = ("code", "type", "status", "message", "detail", "details")
_SEARCHED_CHARS = 8000  # of each field
_DETAIL_CHARS = 500
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def from_http(
    status: int | None,
    headers: Mapping[str, str],
    body: object,
    *,
    in_stream: bool = False,
    began: bool = False,
    is_first: bool = False,
) -> CallFailure:
    """Judges an error response, or with `in_stream` an error event, whose `status` may be None.

    `body` is parsed JSON, or text. `began` says that the stream had already brought output or usage, and `is_first`
    that the error was its very first event.
    """
    headers = {name.lower(): value for name, value in headers.items()}
    error, text = _error_object(body), error_text(body)
    if in_stream or not status:
        status = _status_of(error) or status
    failure = _known_failure(text, may_quote_request=status in (None, 400, 422))
    if status and status >= 500 and failure not in (OVERFLOW, _NO_FILES):
        failure = None  # a proxy's 5xx may quote the error of an account that is not ours
    if failure is None and _exceeds_mistrals_minute(error, headers):
        failure = OVERFLOW
    if failure is None:
        retry = status is None or status in (408, 409) or status >= 500
        retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retry)
        failure = _BY_STATUS.get(status or 0, _UNAVAILABLE if retry else _REJECTED)
    message = error.get("message") or error or body
    turned_away = is_first and status == _OVERLOADED
    may_have_begun = in_stream and failure.kind == "transient" and not turned_away  # reasoning can be silent
    # A content filter can stop a model that is at work. Azure also bills a prompt that its filter refuses, and a 408.
    may_be_billed = (failure is _FILTERED and (in_stream or bool(_AZURE_FILTER.search(text)))) or status in _TIMEOUTS
    return replace(
        failure,
        detail=": ".join(str(part) for part in (status and f"HTTP {status}", message) if part),
        retry_after=_retry_after(headers, text, failure),
        reached_model=began or may_be_billed or may_have_begun,
    )


def refuses_stream_options(failure: CallFailure) -> bool:
    """Returns whether the server may have refused the field that asks a chat stream for its usage."""
    named = "stream_options" in failure.detail or "include_usage" in failure.detail
    return named and failure.code == "provider_rejected" and not failure.reached_model


def on_flex(failure: CallFailure) -> CallFailure:
    """Judges again the failure of a call on the flex tier, where a 503, or a 429 that names no limit, is routine."""
    is_busy = failure.kind == "transient" and failure.detail.startswith(("HTTP 503", f"HTTP {_OVERLOADED}"))
    is_busy |= failure.kind == "rate_limit" and not _NAMES_A_LIMIT.search(failure.detail)
    if not is_busy or failure.reached_model:
        return failure
    return replace(failure, kind="capacity", code="provider_unavailable", what="has no capacity on the flex tier")


def from_connection(detail: str, *, sent: bool = True) -> CallFailure:
    """Describes a connection that failed, or an answer that broke off. `sent` is False if the request never left."""
    return replace(BROKEN, detail=detail, reached_model=sent)


def from_sdk(error: ModelAPIError, *, began: bool = False, is_first: bool = False) -> CallFailure:
    """Judges what pydantic-ai raised, by the provider's reply in it and not by pydantic-ai's own category."""
    from pydantic_ai import exceptions as ai

    # Of an error in OpenRouter's stream, pydantic-ai keeps only the message. The SDK's own exception has the rest.
    original = getattr(error.__cause__, "body", None)
    body = original if isinstance(original, dict) and not isinstance(error.body, dict) else error.body
    if isinstance(error, ai.ModelHTTPError):
        status, headers, in_stream = error.status_code, error.headers or {}, error.in_stream
        return from_http(status, headers, body, in_stream=in_stream, began=began, is_first=is_first)
    if isinstance(error, ai.ModelConnectionError):
        return from_connection(error.message, sent=began or error.phase not in ("pool", "connect", "write"))
    if isinstance(error, ai.ModelRequestRejectedError) and not (body or error.in_stream):  # it was never sent
        failure = _AUTH if isinstance(error, ai.ModelAuthenticationError) else _REJECTED
        return replace(failure, detail=error.message, reached_model=began)
    body = body or {"code": error.provider_error_code, "message": error.message}
    return from_http(None, {}, body, in_stream=True, began=began, is_first=is_first)


def error_text(body: object) -> str:
    """Returns the error's own fields as lines of `name: value`, or the whole body if it has none of them.

    Other fields are left out because they can echo the prompt or the model's text, which may say anything.
    """
    error = _error_object(body)
    fields = {name: error[name] for name in _OWN_FIELDS if error.get(name)} or {"message": body}
    if isinstance(metadata := error.get("metadata"), dict):  # OpenRouter's; `raw` is the error that it was given
        fields |= {"metadata": list(metadata), "raw": metadata.get("raw", "")}
    return "\n".join(f"{name}: {' '.join(str(value)[:_SEARCHED_CHARS].split())}" for name, value in fields.items())


def _known_failure(text: str, *, may_quote_request: bool) -> CallFailure | None:
    """Looks an error's text up in KNOWN_ERRORS.

    A refusal of a request often quotes the prompt or the model's text. Such a quote must not pass for a spent quota or
    a bad key, which would mark the model down for the whole fleet.
    """
    own = "\n".join(_OWN_VOICE.findall(text)) if may_quote_request else text
    for pattern, failure in KNOWN_ERRORS:
        if pattern.search(own if failure.code in ACCOUNT_CODES else text):
            return failure
    return None


def _error_object(body: object) -> dict[str, Any]:
    """Finds the error in a body of any provider's shape. Returns {} if the body is not a JSON object."""
    if isinstance(body, str):  # Mistral's SDK does not parse it
        with suppress(ValueError, RecursionError):
            body = json.loads(body)
    if isinstance(body, list) and body:  # Gemini's chat completions
        body = body[0]
    if not isinstance(body, dict):
        return {}
    if isinstance(bedrock := body.get("Error"), dict):
        return {"code": bedrock.get("Code"), "message": bedrock.get("Message") or bedrock.get("Code")}
    if isinstance(error := body.get("error"), dict):
        return error
    return body | {"message": error} if error else body


def _status_of(error: dict[str, Any]) -> int | None:
    code = str(error.get("code"))
    if re.fullmatch(r"[45]\d\d", code):
        return int(code)
    return _STATUS_BY_NAME.get(code) or _STATUS_BY_NAME.get(str(error.get("type")))


def _exceeds_mistrals_minute(error: dict[str, Any], headers: Mapping[str, str]) -> bool:
    """Returns whether Mistral throttled a call with none of the minute's tokens used, so that it must be shortened."""
    remaining, limit = (headers.get(f"x-ratelimit-{name}-tokens-minute") for name in ("remaining", "limit"))
    return str(error.get("code")) == "1300" and remaining is not None and remaining == limit


def _retry_after(headers: Mapping[str, str], text: str, failure: CallFailure) -> float | None:
    waits = [headers.get("retry-after-ms", "") + "ms", headers.get("retry-after", "")]
    waits += re.findall(r"retryDelay\W+([\d.]+s)", text)
    if failure is _RATE_LIMIT:  # other replies have these headers too, and do not ask for a wait
        spent = "requests" if headers.get("x-ratelimit-remaining-requests") == "0" else "tokens"
        waits.append(headers.get(f"x-ratelimit-reset-{spent}", ""))
    return next((seconds for seconds in map(_seconds, waits) if 0 <= seconds < math.inf), None)


def _seconds(wait: str) -> float:
    """Reads a number of seconds, a duration such as 6m0.5s, or a date. Returns NaN for anything else."""
    with suppress(ValueError):
        return float(wait)
    if re.fullmatch(r"(\d+(\.\d+)?(ms|s|m|h))+", wait):
        return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(r"([\d.]+)([a-z]+)", wait))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(wait).timestamp() - time.time())
    return math.nan


# Call retries: whether a failed call is sent again, and after how long.

TRANSIENT_RETRIES = 6
RATE_LIMIT_RETRIES = 20  # a 429 is not the call's fault, and in a fan-out one call can meet many
FIRST_BACKOFF_MS = 500
_MOST_DOUBLINGS = 30
MAX_PAUSE_MS = 3_600_000  # after a longer Retry-After, the provider is tried again at this time
ACCOUNT_CODES = ("provider_auth", "provider_quota")
# Once other calls have succeeded this many times between a call's failures, the call is at fault and not the provider.
_STRIKES = 2
_METRIC_LABELS = {"rate_limit": "rate_limit", "transient": "passing", "capacity": "flex_capacity"}


class CallRetries:
    """Counts the failures of one call, and decides on its next try. `most_ms` is the setting retryAfterMs."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._failed_at: int | None = None
        self._strikes = 0

    def failure_report(
        self, model: str, failure: CallFailure, most_ms: int, *, final: bool, is_probe: bool
    ) -> FailureReport:
        """Counts a failure, and returns the report that Redis needs to pause the model or to mark it down."""
        self._counts[failure.kind] += 1
        pause_ms = None
        if failure.kind == "rate_limit":
            asked_ms = min((failure.retry_after or 0) * 1000, MAX_PAUSE_MS)
            pause_ms = math.ceil(asked_ms or self.backoff_ms(failure, most_ms))
        may_be_outage = failure.code == "provider_unavailable" and (is_probe or self._strikes < _STRIKES)
        may_be_outage &= failure.kind != "capacity"
        return FailureReport(
            model,
            failure.code,
            f"{failure.what}: {failure.short_detail}",
            blames_provider=may_be_outage or failure.code in ACCOUNT_CODES,
            is_refusal=failure.kind == "fatal" and not failure.reached_model,
            pause_ms=pause_ms,
            names_a_time=bool(pause_ms and failure.retry_after),
            retried=_METRIC_LABELS[failure.kind] if self.allow_another(failure) and not final else None,
        )

    def is_outage(self, failure: CallFailure, report: FailureReport, state: ProviderState) -> bool:
        """Returns whether the failure is part of an outage. If so, it is not counted against the call retries."""
        if self._failed_at is not None and state.served_at > self._failed_at:
            self._strikes += 1
        self._failed_at = state.now
        # A refused key or a spent quota fails the tasks that bring the model down. Only the later ones wait.
        down = state.was_down if failure.code in ACCOUNT_CODES else state.is_down
        if down and report.blames_provider:
            self._counts[failure.kind] -= 1
            return True
        return False

    def allow_another(self, failure: CallFailure, *, is_sync: bool = False) -> bool:
        if failure.kind == "capacity" and not is_sync:
            return True
        most = TRANSIENT_RETRIES if failure.kind == "transient" else RATE_LIMIT_RETRIES
        return failure.kind != "fatal" and self._counts[failure.kind] <= most

    def backoff_ms(self, failure: CallFailure, most_ms: int) -> float:
        count = min(self._counts[failure.kind], _MOST_DOUBLINGS)
        wait_ms: float = min(FIRST_BACKOFF_MS * 2 ** (count - 1), most_ms) * random.uniform(0.5, 1)
        return max(wait_ms, min((failure.retry_after or 0) * 1000, most_ms))

    def error_message(self, model: str, failure: CallFailure) -> str:
        count = self._counts[failure.kind]
        tries = f" ({count} tries)" if count > 1 else ""
        return f"the model {model!r} {failure.what}{tries}: {failure.short_detail}"
