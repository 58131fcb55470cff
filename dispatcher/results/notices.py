"""Turns stored notices into text for a parent, and describes a model's outage for an operator."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Any, Generic, Literal, TypeVar

from dispatcher.support.text import one_line
from dispatcher.types import Activity, Approval, Outage, State

Kind = Literal["ended", "supervision", "message", "question", "approval", "undelivered"]
Acked = TypeVar("Acked")


@dataclass(frozen=True, slots=True)
class News:
    """Something that a parent is told about a child or a team.

    `text` is a <system-reminder> block for a model. `message` is the raw error, message or question that it quotes.
    """

    kind: Kind
    task_id: str | None
    text: str
    state: State | None = None
    message: str | None = None
    member: str | None = None
    approval: Approval | None = None  # the tool call or question that waits for a person


@dataclass(frozen=True)
class Notice(News, Generic[Acked]):
    """News in a producer's inbox, where it stays until `ack()`."""

    ack: Callable[[], Acked] = field(kw_only=True, repr=False, compare=False)


def read_notice(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Turns a stored notice into the arguments of `News`."""
    lines = "\n".join(_WORDING[fields["kind"]](fields))
    return {
        "kind": fields["kind"],
        "text": f"<system-reminder>\n{escape(lines, quote=False)}\n</system-reminder>",
        **{name: fields.get(name) for name in ("task_id", "state", "message", "member")},
        "approval": Approval(**json.loads(fields["approval"])) if "approval" in fields else None,
    }


def _named(task: Mapping[str, Any]) -> str:
    description = task.get("description")
    return f"{task['task_id']} ({_quoted(description)})" if description else str(task["task_id"])


def _quoted(text: str) -> str:
    """Quotes text on one line, so that it cannot forge a line of the notice."""
    return json.dumps(text, ensure_ascii=False)


def _seconds(ms: int | str) -> str:
    return f"{int(ms) / 1000:.1f} s"


def _ended(fields: Mapping[str, Any]) -> list[str]:
    lines = [f"Task {_named(fields)} ended: {fields['state']}, after {_seconds(fields['duration_ms'])}."]
    if "member" in fields:
        lines.append(f"Member: {_quoted(fields['member'])}")
    if "code" in fields:
        lines.append(f"Reason ({fields['code']}): {_quoted(fields.get('message', ''))}")
    return [*lines, f"Tasks remaining: {fields['remaining']}."]


def _supervision(fields: Mapping[str, Any]) -> list[str]:
    lines = ["These tasks are still running. Let each be, correct it with a message, or stop it."]
    for child in json.loads(fields["children"]):
        now, before = (Activity(**json.loads(child.get(name, "{}"))) for name in ("activity", "before"))
        lines.append(
            f"- {_named(child)}, report {child['report']}: running {_seconds(child['running_ms'])}; "
            f"turns {now.turns}; steps {now.steps}; "
            f"tool calls since the last report {max(now.tool_calls - before.tool_calls, 0)}; "
            f"last tool {_quoted(now.last_tool)}; last output {_quoted(now.last_output)}"
        )
    return lines


def _question(fields: Mapping[str, Any]) -> list[str]:
    number = json.loads(fields.get("approval", "{}")).get("number")  # a notice of an earlier release has none
    return [f"Task {_named(fields)} asks: {_quoted(fields['message'])}" + (f" (question {number})" if number else "")]


def _approval(fields: Mapping[str, Any]) -> list[str]:
    call = json.loads(fields["approval"])
    return [
        f"Task {_named(fields)} waits for a person to approve {_quoted(call['tool'])}: {_quoted(call['arguments'])}"
    ]


_WORDING: dict[str, Callable[[Mapping[str, Any]], list[str]]] = {
    "ended": _ended,
    "supervision": _supervision,
    "message": lambda f: [f"Message from {_quoted(f.get('member', 'the team'))}: {_quoted(f['message'])}"],
    "question": _question,
    "approval": _approval,
    "undelivered": lambda f: [f"Undelivered: task {_named(f)} ended before it read {_quoted(f['message'])}"],
}


# Completes "the model NAME ...". `map` knows this failure by its words, since other refusals have the same code.
MODEL_NOT_FOUND = "was not found: check its name, and its baseUrl if it has one"

# What `status`, `doctor` and `map` advise for the outages that only an operator can end.
_ADVICE = {
    "provider_auth": "set a key that works, and restart any worker that is running",
    "provider_quota": "add credit, or raise the quota at the provider",
}


def needs_operator(outage: Outage) -> bool:
    """Returns whether the outage will last until someone acts."""
    return outage.code in _ADVICE


def describe_outage(model: str, outage: Outage, now: int) -> str:
    return one_line(f"{model} is down, for {max(now - outage.since, 0) // 1000} s so far. It {outage.reason}")


def advice_on(outage: Outage) -> str:
    return _ADVICE.get(outage.code, "its tasks wait and one call at a time tests it; `fallback` would keep them going")
