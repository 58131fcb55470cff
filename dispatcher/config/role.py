"""Defines a loaded role: all that a worker needs, prompts, code and endpoints included."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dispatcher.config.fleet import DEFAULT_MODEL, Published, PublishedSubagent
from dispatcher.config.settings import ModelLimits, Settings
from dispatcher.config.values import (
    MAX_COST,
    ConfigBlock,
    Count,
    EffortName,
    Limit,
    Positive,
    decimal_number,
    model_key,
    optional,
)
from dispatcher.names import Kind

REFERENCE = r"(.+\.py|\w+(\.\w+)*):\w+(\.\w+)*"  # names something in the user's code
CALLED_ON_IMPORT = (
    'it runs tasks as it is imported, and every worker imports it: put that code under `if __name__ == "__main__":`'
)


def names_app(path: Path) -> bool:
    """Says whether a role's path names an `App`, as app.py:app and package.module:app do."""
    return bool(re.fullmatch(REFERENCE, path.name)) and not path.exists()


# These checks do not quote the value in their message: it may be an API key under the wrong name.
def _http_url(text: str) -> str:
    try:
        parts = urlsplit(text.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("must be a URL that starts with http:// or https://")
    return text.strip()


def _variable_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        raise ValueError("must be the name of a variable, such as LOCAL_KEY, and not the key itself")
    return text


def _header_name(text: str) -> str:
    if not re.fullmatch(r"[\w-]+", text, re.ASCII):
        raise ValueError("must be the name of an HTTP header, such as Authorization")
    return text


def _header_value(text: str) -> str:
    if not re.fullmatch(r"[ -~]*", text.strip()):
        raise ValueError("holds a line break or a character that an HTTP header cannot")
    return text.strip()


HeaderValue = Annotated[str, AfterValidator(_header_value)]
Url = Annotated[str, AfterValidator(_http_url)]
Command = Annotated[tuple[str, ...], Field(min_length=1)]
Program = Literal["claude-code", "codex", "opencode"]
_rate = decimal_number("0", MAX_COST)


class Price(ConfigBlock):
    """A model's prices, in USD for a million tokens."""

    input: Annotated[Decimal, BeforeValidator(_rate)]
    output: Annotated[Decimal, BeforeValidator(_rate)]
    cache_read: Annotated[Decimal | None, BeforeValidator(optional(_rate))] = None
    cache_write: Annotated[Decimal | None, BeforeValidator(optional(_rate))] = None


class ModelConfig(ModelLimits):
    """One entry of `models:`."""

    base_url: Url | None = Field(default=None, repr=False)
    api_key_env: Annotated[str, AfterValidator(_variable_name)] | None = None
    price: Price | None = None
    max_output_tokens: Limit = None
    api: Literal["chat", "responses"] | None = None  # OpenAI's protocol; None picks the one that the model needs
    context_window: Limit = None
    counts_input: bool | None = None  # whether its token counts match its bill. None: only at a provider's own host
    stops_on_hang_up: bool | None = None  # whether closing a stream stops its bill. None: as known of the provider
    batch: bool | None = None  # whether it has the batch API of its protocol; None goes by what is known of its host
    tier: Literal["flex"] | None = None  # half the price, where the provider has it, for calls that can wait
    fallback: tuple[Annotated[str, BeforeValidator(model_key)], ...] = ()
    allow: tuple[str, ...] = ()  # what the gateway lets through despite a limit. A refusal gives the name to put here


class McpServer(ConfigBlock):
    """One entry of `mcp:`."""

    command: Command | None = Field(default=None, repr=False)
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    url: Url | None = Field(default=None, repr=False)
    headers: dict[Annotated[str, AfterValidator(_header_name)], HeaderValue] = Field(default_factory=dict, repr=False)

    @model_validator(mode="after")
    def _check_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("needs either a command or a url")
        if self.url and self.env:
            raise ValueError("env goes with a command, not with a url")
        if self.command and self.headers:
            raise ValueError("headers go with a url, not with a command")
        return self


class RetryPolicy(ConfigBlock):
    """A subagent's `retry`: how many attempts its task gets, and the delay between them."""

    attempts: Positive = 5  # counts the first attempt too
    backoff_ms: Count = 1000
    max_backoff_ms: Count = 600_000


class Check(ConfigBlock):
    """A subagent's `check`: the command that judges its work, and how often the work is tried."""

    run: Command
    attempts: Positive = 3  # counts the first try too


class SandboxConfig(ConfigBlock):
    """A subagent's `sandbox`: what its programs get beyond their own folders and the gateway."""

    read: tuple[str, ...] = ()  # paths, from the role's folder
    env: tuple[Annotated[str, AfterValidator(_variable_name)], ...] = ()
    network: Literal["gateway", "all"] = "gateway"


@dataclass(frozen=True)
class Subagent:
    id: str
    name: str
    description: str = ""
    kind: Kind = "agent"
    model: str = DEFAULT_MODEL
    prompt: str = field(default="", repr=False)
    handler: str | None = None  # FILE.py:function, relative to the role's folder, or package.module:function
    command: tuple[str, ...] | None = field(default=None, repr=False)
    program: Program | None = None
    args: tuple[str, ...] = field(default=(), repr=False)  # more arguments for the program
    repo: str | None = field(default=None, repr=False)  # a git URL, or a path from the role's folder
    setup: tuple[str, ...] | None = field(default=None, repr=False)
    check: Check | None = field(default=None, repr=False)
    sandbox: SandboxConfig | None = None  # None is off
    python_tools: tuple[str, ...] = ()  # these and `output_type` are references in the form of `handler`
    output_type: str | None = None
    gateway: bool = True  # whether the command's model calls are metered
    retry: RetryPolicy | None = None
    temperature: float | None = None
    top_p: float | None = None
    reasoning_effort: EffortName | None = None
    allowed: frozenset[str] = frozenset()  # tool names and patterns, in lower case
    denied: frozenset[str] = frozenset()
    asked: frozenset[str] = frozenset()

    @property
    def program_tools(self) -> list[str]:
        """The tools that a program gets, by the names of the built-in agent's. Outside a sandbox, `Bash` is opt-in."""
        tools = ("Read", "Glob", "Grep", "Edit", "Write", "Bash")
        return [tool for tool in tools if self.allows(tool, default=tool != "Bash" or self.sandbox is not None)]

    def allows(self, tool: str, *, default: bool) -> bool:
        """Returns whether the role lets this agent use `tool`, or `default` if the role does not say.

        A deny wins. An allow or ask list adds tools and takes none away; a lone `*` stands for every tool that is not
        named, so `deny: ["*"]` makes the allow list the only tools.
        """
        if not (self.denied or self.allowed or self.asked):
            return default
        for rules, answer in ((self.denied, False), (self.allowed | self.asked, True)):
            if _matches(rules, tool):
                return answer
        return "*" not in self.denied and ("*" in self.allowed or default)

    def names(self, tool: str) -> bool:
        """Returns whether the allow or ask list has `tool` by its name or by a pattern other than a lone `*`."""
        return _matches(self.allowed | self.asked, tool)

    def asks(self, tool: str) -> bool:
        """Returns whether a call of `tool` needs a person's approval."""
        return _matches(self.asked, tool) or ("*" in self.asked and not _matches(self.allowed, tool))


def matching_rule(tool: str, rules: Iterable[str]) -> str | None:
    """Returns the first rule that names the tool. A rule is a name or a glob, in upper or lower case."""
    return next((rule for rule in rules if fnmatchcase(tool.lower(), rule.lower())), None)


@lru_cache(maxsize=4096)  # each task asks about every tool
def _matches(rules: frozenset[str], tool: str) -> bool:
    return bool(matching_rule(tool, rules - {"*"}))


@dataclass(frozen=True)
class Role:
    name: str
    description: str
    path: Path  # of its file, or for an `App` such as /srv/app.py:app
    planner: Subagent
    subagents: dict[str, Subagent]
    models: dict[str, ModelConfig]
    mcp: dict[str, McpServer]
    settings: Settings
    ignored_keys: tuple[str, ...]
    published: Published
    on_startup: str | None = None  # a reference in the form of a subagent's `handler`
    on_shutdown: str | None = None
    on_job_start: str | None = None
    on_job_end: str | None = None
    # For each subagent's id, the ids that its tools may start: those nested under it, and those in its `canStart`.
    startable: dict[str, frozenset[str]] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return self.path.parent

    def startable_by(self, agent: str) -> list[PublishedSubagent]:
        """Returns the subagents that the tools of the subagent `agent` may start."""
        ids = self.startable.get(agent)
        return [each for each in self.published.subagents if each.id in ids] if ids else []
