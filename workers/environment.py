"""What a child program may see of the worker's environment."""

from __future__ import annotations

import os
import re

from dispatcher.config import Role

_REDIS_NAME = re.compile(r"(REDIS|VALKEY).*(URL|PASS|AUTH)", re.IGNORECASE)
_REDIS_VALUE = re.compile(r"\b(redis|valkey)s?(\+\w+)?://", re.IGNORECASE)
_SECRET_NAME = re.compile(r"(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?)(_|$)", re.IGNORECASE)


def for_command() -> dict[str, str]:
    """No way to Redis or to the web API. An agent program calls its provider itself, so it keeps the keys."""
    return {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith("ROLEBOX_") and _SECRET_NAME.search(name))
        and not (_REDIS_NAME.search(name) or _REDIS_VALUE.search(value))
    }


def for_bash(role: Role) -> dict[str, str]:
    """No way to Redis, and no key: neither those that the role names nor any that is named like one."""
    keys = {model.api_key_env for model in role.models.values()}
    return {
        name: value
        for name, value in for_command().items()
        if name not in keys and not _SECRET_NAME.search(name) and not name.upper().endswith("_BASE_URL")
    }
