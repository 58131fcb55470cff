"""Defines the fixed names: the variables that locate a fleet, the built-in subagents, and a subagent's id.

This is all that a producer needs of the configuration. It stands outside `config`, whose models are slow to import.
"""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Mapping
from typing import Literal, NamedTuple

DEFAULT_NAMESPACE = "dispatch"

VARIABLE_PREFIX = "ROLEBOX_DISPATCH_"
REDIS_URL_VARIABLE = VARIABLE_PREFIX + "REDIS_URL"
NAMESPACE_VARIABLE = VARIABLE_PREFIX + "NAMESPACE"

PLANNER = "@planner"
DELEGATE = "@delegate"
BATCH = "@batch"

SCRIPTED_MODEL = "scripted/model"  # what `dispatcher.testing` gives every agent. A program keeps its own model

Kind = Literal["agent", "handler", "command", "program"]


class SubagentRoute(NamedTuple):
    """The subagent that a name stands for, and how its tasks run."""

    id: str
    model: str
    kind: Kind


def subagent_id(name: str) -> str:
    """Turns a subagent's name into its id: lower case, with dashes for spaces."""
    return "-".join(unicodedata.normalize("NFC", name).lower().split())


def redis_url_from_env(env: Mapping[str, str] = os.environ) -> str | None:
    return env.get(REDIS_URL_VARIABLE, "").strip() or None


def namespace_from_env(env: Mapping[str, str] = os.environ) -> str | None:
    return env.get(NAMESPACE_VARIABLE, "").strip() or None
