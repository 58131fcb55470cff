"""Checks results against JSON Schemas, and limits the time that a schema's patterns may take.

jsonschema and regex are slow to import, so they are loaded only when a task has a schema.
"""

from __future__ import annotations

import json
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from dispatcher.errors import InvalidInputError
from dispatcher.limits import KIB, MAX_SCHEMA_BYTES, MIB
from dispatcher.support.text import json_within

if TYPE_CHECKING:
    import regex
    from jsonschema import FormatChecker
    from jsonschema.protocols import Validator

FORMATS = (
    *("date-time", "date", "time", "duration", "email", "hostname"),
    *("ipv4", "ipv6", "uuid", "uri", "uri-reference", "regex"),
)
PATTERN_SECONDS = 1.0  # of CPU time for all of a result's patterns, and as much again for each MiB of it


def schema_text(schema: Mapping[str, Any]) -> str:
    """Validates a schema and returns it as JSON, so that a bad one fails before a model is paid."""
    try:
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"the schema is not JSON: {error}") from None
    text = json_within(text, MAX_SCHEMA_BYTES) or text
    validator(text)
    return text


@lru_cache(maxsize=64)
def validator(text: str) -> Validator:
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    if len(text.encode(errors="replace")) > MAX_SCHEMA_BYTES:
        raise InvalidInputError(f"the schema is over the limit of {MAX_SCHEMA_BYTES // KIB} KiB")
    try:
        schema = json.loads(text)
        if not isinstance(schema, dict):
            raise ValueError("it must be a JSON object")
        kind = validators.validator_for(schema, default=Draft202012Validator)
        kind.check_schema(schema, format_checker=_formats("regex"))  # type: ignore[call-arg]
    except SchemaError as error:
        why = f": {error.cause}" if error.cause else ""
        raise InvalidInputError(f"the schema is not valid: {error.message}{why}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidInputError(f"the schema is not valid: {error}") from None
    # An empty registry keeps a $ref from being fetched over the network.
    return kind(schema, registry=Registry(), format_checker=_formats(*FORMATS))


def _formats(*names: str) -> FormatChecker:
    """Returns a checker of these formats alone, so that the outcome does not depend on what a worker has installed."""
    from jsonschema import Draft202012Validator, FormatChecker

    checker = FormatChecker(())
    checker.checkers |= {name: Draft202012Validator.FORMAT_CHECKER.checkers[name] for name in names}
    checker.checks("regex", ValueError)(lambda value: not isinstance(value, str) or bool(compile_pattern(value)))
    return checker


def mismatch(schema: str, result: str) -> str | None:
    """Returns why `result` is not JSON that fits the schema, or None if it fits."""
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    try:
        value = json.loads(result, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as not_json:
        return f"it is not JSON: {not_json}"
    try:
        with _matching_within(PATTERN_SECONDS * (1 + len(result) / MIB)):
            error = best_match(validator(schema).iter_errors(value))
    except TimeoutError as too_slow:
        return str(too_slow)
    except RecursionError:
        return "it is nested too deeply to check, or a $ref of the schema leads back to itself"
    except OverflowError:
        return "it has a number that is too large to check"
    except Unresolvable as unresolvable:
        raise InvalidInputError(f"the schema has a $ref that leads nowhere: {unresolvable.ref}") from None
    return f"at {error.json_path}: {error.message[:500]}" if error else None


def _refuse_constant(name: str) -> None:
    """Rejects NaN and Infinity. Python's parser accepts them, and NaN would pass every bound."""
    raise ValueError(f"{name} is no JSON value")


# JSON Schema's patterns are JavaScript's, with Unicode. They are translated for the `regex` package, which can stop
# a match after a given time. jsonschema-rs cannot replace this: it limits only backtracking, so a lookahead over a long
# text runs for minutes, and under `not` a match that it gives up counts as a pass.

# `regex` compiles a repeat by copying its body the minimum number of times, so
# `(a{9999}){9999}` would fill the memory.
_MAX_EXPANDED_SIZE = 100_000

_SETS = {
    "d": "0-9",
    "D": r"\x00-/:-\U0010ffff",
    "w": "0-9_A-Za-z",
    "W": r"\x00-/:-@\[-\^`{-\U0010ffff",
    "s": r"\t-\r\p{Zs}\u2028\u2029\ufeff",
    "S": r"\x00-\x08\x0e-\x1f!-\x9f\xa1-\u167f\u1681-\u1fff\u200b-\u2027\u202a-\u202e\u2030-\u205e\u2060-\u2fff"
    r"\u3001-\ufefe\uff00-\U0010ffff",
}
_ATOMS = {
    "$": r"\Z",
    ".": r"[^\n\r\u2028\u2029]",
    "[]": "(?!)",
    "[^]": "(?s:.)",
    "{": r"\{",
    r"\b": r"(?a:\b)",
    r"\B": r"(?a:\B)",
    **{f"\\{name}": f"[{members}]" for name, members in _SETS.items()},
}
_ESCAPE = r"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|[upP]\{[^}]*\}|c[A-Za-z]|k<\w+>|.)"
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*\]|\{{(?P<least>\d+)(?:,\d*)?\}}|\{{,\d+\}}|.", re.DOTALL)
_IN_SET = re.compile(rf"{_ESCAPE}|\[|-(?=\\[dDwWsS])", re.DOTALL)

_seconds_left: ContextVar[float | None] = ContextVar("seconds_left", default=None)


@lru_cache(maxsize=256)
def compile_pattern(pattern: str) -> regex.Pattern[str]:
    """Compiles a JavaScript pattern. Raises ValueError if it is invalid."""
    import regex

    try:
        return regex.compile("".join(_translate(pattern)), regex.VERSION0)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(getattr(error, "msg", str(error))) from None


def _translate(pattern: str) -> Iterator[str]:
    # Sizes count atoms, with repeats expanded: one size for each open group, and `last` for the latest atom or group.
    sizes, last = [0], 0
    for match in _TOKEN.finditer(pattern):
        token = match[0]
        if token == "(":
            sizes.append(last := 0)
        elif match["least"]:
            sizes[-1] += (last := last * max(int(match["least"]), 1))
        elif token == "+":
            sizes[-1] += last
            last *= 2
        else:
            last = sizes.pop() if token == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
        if sizes[-1] > _MAX_EXPANDED_SIZE:
            raise ValueError("its repeats are too large")

        if token in _ATOMS:
            yield _ATOMS[token]
        elif token[0] == "[" and len(token) > 1:
            yield f"[{_IN_SET.sub(_in_set, token[1:])}"
        else:
            yield _escape(token)


def _in_set(match: re.Match[str]) -> str:
    token = match[0]
    return f"\\{token}" if len(token) == 1 else _SETS.get(token[1:]) or _escape(token)


def _escape(token: str) -> str:
    if token.startswith(r"\u{"):
        return f"\\U{int(token[3:-1], 16):08x}"
    if token.startswith(r"\u") and len(token) > 2:  # a surrogate pair
        return bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be")
    if token.startswith(r"\c") and len(token) > 2:
        return f"\\x{ord(token[2]) % 32:02x}"
    return f"(?P={token[3:-1]})" if token.startswith(r"\k<") else token


@contextmanager
def _matching_within(seconds: float) -> Iterator[None]:
    """Makes jsonschema use `compile_pattern` in the block, and raise TimeoutError once matching has taken `seconds`."""
    _patch_jsonschema()
    token = _seconds_left.set(seconds)
    try:
        yield
    finally:
        _seconds_left.reset(token)


class _TimedRe:
    """Replaces `re` inside jsonschema. Outside `_matching_within` it acts as `re`, so a user's code sees no change."""

    def __getattr__(self, name: str) -> Any:
        return getattr(re, name)

    def search(self, pattern: str, text: str) -> object:
        if (left := _seconds_left.get()) is None:
            return re.search(pattern, text)
        started = time.thread_time()
        try:
            return compile_pattern(pattern).search(text, timeout=max(left, 0), concurrent=True)
        except (TimeoutError, MemoryError):
            raise TimeoutError(f"matching it against the pattern {pattern[:500]!r} takes too long") from None
        except ValueError as error:  # the older drafts do not check the keys of `patternProperties` beforehand
            raise InvalidInputError(f"the pattern {pattern!r} is not valid: {error}") from None
        finally:
            _seconds_left.set(left - (time.thread_time() - started))


@cache
def _patch_jsonschema() -> None:
    """Patches jsonschema, which has no setting for its engine. Its `re.search` has no time limit, and keeps the GIL."""
    import jsonschema

    for name, module in list(sys.modules.items()):
        if name.startswith(f"{jsonschema.__name__}.") and getattr(module, "re", None) is re:
            vars(module)["re"] = _TimedRe()
