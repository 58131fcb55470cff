"""Checks what a model wrote: whether it is whole, where its JSON is, and whether it fits the `outputType`."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart, ToolCallPart

from dispatcher.errors import BudgetExceededError, InvalidInputError, TaskFailedError
from dispatcher.results.output import extract_result, schema_of
from dispatcher.results.schema import schema_text
from dispatcher.support.text import whole_characters
from workers.attempt.user_code import UnusableError, load_object
from workers.providers.errors import CallFailure, from_connection

OUTDATED = "outdated"  # a key in a usage's details: the model wrote more after the server's last report
_PROBLEMS_SHOWN = 5
_UNFINISHED = ("length", "content_filter")
# Some chat templates open the model's reasoning in the prompt, so the reply has only the closing tag. A tag that
# follows a space or a quote is being written about.
_REASONING_END = re.compile(r"""(?<![ `'"(])</think>(?![`'")])\s*""")


def broken_end(response: ModelResponse) -> CallFailure | None:
    """Returns a failure, for a call retry, if the response did not come to a known and proper end."""
    reason = (response.provider_details or {}).get("finish_reason")
    garbled = partial(CallFailure, "transient", "provider_rejected", detail=str(reason), reached_model=True)
    if response.finish_reason == "error":  # such as a tool call that the provider could not parse
        return garbled("ended its answer with an error")
    if response.finish_reason == "tool_call" and not response.tool_calls:  # the server has lost the call
        return garbled("announced a tool call and sent none")
    if response.finish_reason is None or response.state != "complete":
        return from_connection(f"the answer ended with {reason!r}" if reason else "the stream ended before the answer")
    return None


def tidy(response: ModelResponse, shrunk_by: str | None) -> bool:
    """Cleans a response in place, so that it can be saved. Returns whether reasoning was removed from its text.

    `shrunk_by` names the budget that lowered the call's output cap, if one did.
    """
    had_reasoning = _drop_leading_reasoning(response)
    if response.finish_reason in _UNFINISHED:
        response.parts = [part for part in response.parts if isinstance(part, TextPart)]  # half a call must not run
        response.metadata = {**(response.metadata or {}), "shrunk_by": shrunk_by}
    ids: set[str] = set()
    for position, part in enumerate(response.parts):
        if isinstance(part, TextPart | ThinkingPart):
            part.content = whole_characters(part.content)  # a stream can split a surrogate pair
        elif isinstance(part, ToolCallPart):
            part.tool_name = whole_characters(part.tool_name)
            part.args = whole_characters(part.args) if isinstance(part.args, str) else part.args
            if part.tool_call_id in ids:  # some servers give all calls one id
                part.tool_call_id += f"_{position}"
            ids.add(part.tool_call_id)
    return had_reasoning


def _drop_leading_reasoning(response: ModelResponse) -> bool:
    if not (response.parts and isinstance(first := response.parts[0], TextPart)):
        return False
    end = _REASONING_END.search(first.content)
    before = first.content[: end.start()] if end else ""
    if not end or "<think>" in before or before.count("```") % 2 or _is_json(first.content):
        return False
    first.content = first.content[end.end() :]
    return True


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def is_empty(response: ModelResponse) -> bool:
    return not (response.tool_calls or (response.text or "").strip())


def is_unusable(response: ModelResponse) -> bool:
    return response.finish_reason in (*_UNFINISHED, "error") or is_empty(response)


def for_history(response: ModelResponse) -> ModelResponse:
    """Returns the response as providers accept it back: with no blank text, and no id that refers to lost reasoning."""
    parts = [part for part in response.parts if not isinstance(part, TextPart) or part.content.strip()]
    if not any(isinstance(part, ThinkingPart) for part in parts):
        parts = [
            replace(part, id=None) if isinstance(part, TextPart | ToolCallPart) and part.id else part for part in parts
        ]
    return replace(response, parts=parts)


def raise_if_unfinished(response: ModelResponse, key: str) -> None:
    if response.finish_reason == "length":
        cut = f"the answer was cut off after {response.usage.output_tokens} tokens"
        if budget := (response.metadata or {}).get("shrunk_by"):
            raise BudgetExceededError(f"{cut}, which was all that the budget had left; before it, {budget}")
        advice = f"raise maxOutputTokens of {key!r} under models:, or if its context is full, set its contextWindow"
        raise TaskFailedError.built_in(f"{cut}: {advice}", "cut_off")
    if response.finish_reason == "content_filter":
        raise TaskFailedError.built_in(
            f"the model {key!r} declined to answer, or its content filter stopped it", "refused"
        )


@lru_cache(maxsize=32)
def schema_instructions(*schemas: str) -> str:
    readable = "\nand also this one:\n".join(json.dumps(json.loads(each), ensure_ascii=False) for each in schemas)
    readable = readable.encode(errors="backslashreplace").decode()
    return f"Your final answer must be JSON that fits this JSON Schema, and nothing else:\n{readable}"


def find_json(text: str) -> tuple[str, str]:
    """Returns the task's output, and the JSON in it. Models put JSON in a code block, asked to or not."""
    if (result := extract_result(text)) is not None:
        return text, result
    blocks = f"\n{text}".split("\n```")
    bare = blocks[-2].partition("\n")[2] if len(blocks) > 2 else text
    return bare.strip(), bare


class OutputType:
    """A subagent's `outputType`: a Python type that its answers must fit, validators included.

    Raises ConfigError if the type cannot be loaded, or has no JSON Schema.
    """

    def __init__(self, reference: str, folder: Path) -> None:
        loaded = load_object(reference, folder, "outputType")
        try:
            self.schema = schema_text(schema_of(loaded) or {"type": "string"})
        except InvalidInputError as error:
            raise UnusableError(f"cannot use the outputType {reference}: {error}") from None
        self._adapter: TypeAdapter[Any] = TypeAdapter(loaded)

    def mismatch(self, result: str) -> str | None:
        """Validates the JSON, and returns its problems in words for the model, or None if it fits."""
        try:
            self._adapter.validate_json(result)
        except ValidationError as error:
            problems = error.errors(include_input=False)[:_PROBLEMS_SHOWN]
            return "; ".join(f"at {'.'.join(map(str, ('$', *each['loc'])))}: {each['msg'][:500]}" for each in problems)
        return None
