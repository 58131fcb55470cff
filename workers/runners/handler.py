"""Runs a handler: reads its arguments from the task's prompt, and writes its return value as the task's output."""

from __future__ import annotations

import asyncio
import inspect
import json
import re
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import from_json

from dispatcher.errors import TaskFailedError
from dispatcher.limits import MAX_SUBMISSION_BYTES, MIB
from dispatcher.results.schema import mismatch
from dispatcher.support.text import encodable, read_json, write_json
from dispatcher.support.values import REFUSAL, FieldError, Written, read_exact, write
from workers.attempt.attempt import Attempt
from workers.attempt.functions import Function, HookedFunction
from workers.attempt.host import Host
from workers.attempt.user_code import UnusableError, load_handler
from workers.runners import cells

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_PROBLEMS_SHOWN = 5
_MAX_EXACT_RESULT_BYTES = MAX_SUBMISSION_BYTES - MIB  # it goes to Redis in one call
_DATES = re.compile(r'"format": "(date|time)')  # in a JSON Schema
_TAKES_ANY = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_ARGS_AND_KWARGS = [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
_NEVER_CTX = (str, int, float, bool, "str", "int", "float", "bool")


class Runner:
    def __init__(self, host: Host) -> None:
        self._handlers: dict[str, tuple[Function, Parameters]] = {}
        role = host.role
        hooks = [
            load_handler(each, role.folder, "hook") if each else None for each in (role.on_job_start, role.on_job_end)
        ]
        for subagent in host.subagents:
            if subagent.handler:
                handler = load_handler(subagent.handler, role.folder)
                with host.preparing(subagent):
                    parameters = Parameters(handler, subagent.handler)
                    function = HookedFunction(handler, *hooks) if any(hooks) else Function(handler)
                    self._handlers[subagent.id] = function, parameters
                    host.signatures[subagent.id] = host.versions.signature(subagent.id, parameters.schemas)

    async def run(self, attempt: Attempt) -> str:
        subagent = attempt.subagent
        function, parameters = self._handlers[subagent.id]
        payload = attempt.job.payload
        exact = payload.get("exact")
        if exact and not parameters.are_parsed and not exact.startswith(REFUSAL):
            attempt.prompt = exact  # this handler has only `ctx.prompt` to get the value from
        try:
            arguments = parameters.read(attempt.prompt, exact, decimal_commas="decimal_commas" in payload)
        except TaskFailedError:
            attempt.misfit = attempt.host.signatures.get(subagent.id)  # another version of the handler may take them
            raise
        value = await function.call(attempt, *arguments)
        if value is None and (written := attempt.output.text()):
            result = Written(written)
        else:
            result = as_output(value, attempt.schema)
        if result.exact or payload.get("exact_result"):  # an earlier attempt's must not outlive its result
            await attempt.save_with_patch({"exact_result": result.exact or ""})
        if result.masked and attempt.schema and await asyncio.to_thread(mismatch, attempt.schema, result.text):
            # The schema of an `output_type` describes what the type reads, not what it writes.
            if not await asyncio.to_thread(mismatch, attempt.schema, str(result.exact)):
                attempt.schema = None  # it is met. A mask need not have its secret's type or length
            return result.masked
        return result.text


class Parameters:
    """A handler's parameters after `ctx`. Raises UnusableError if JSON cannot fill them."""

    def __init__(self, handler: Callable[..., Any], name: str) -> None:
        self._name = name
        parameters = _parameters_of(handler)
        if not parameters or parameters[0].kind in (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD):
            raise UnusableError(f"the handler {name} must take `ctx` as its first parameter")
        if parameters[0].annotation in _NEVER_CTX:
            raise UnusableError(
                f"the handler {name} must take `ctx` as its first parameter, before `{parameters[0].name}`"
            )
        self._first = parameters[0].name
        parameters = [self._resolved(each, handler) for each in parameters[1:]]
        self._named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._validator = _validator(parameters) if parameters else None
        # A lone parameter of a structured type takes the whole prompt: an Order for `order: Order`.
        choices = _choices(_schema(parameters[0])) if len(parameters) == len(self._named) == 1 else []
        self._whole = {each.get("type") for each in choices}
        self._fields = {name for each in choices for name in each.get("properties", ())}  # of that lone parameter
        self.schemas = json.dumps({each.name: _schema(each) for each in parameters}, default=str)
        self._has_dates = bool(_DATES.search(self.schemas))

    @property
    def are_parsed(self) -> bool:
        return self._validator is not None

    def _resolved(self, parameter: inspect.Parameter, handler: Callable[..., Any]) -> inspect.Parameter:
        """Evaluates one annotation alone: those of `ctx` and the result may use names only a type checker sees."""
        if parameter.annotation is parameter.empty:
            return parameter.replace(annotation=Any)
        function = inspect.unwrap(handler)
        function = inspect.unwrap(getattr(function, "func", function))  # a partial keeps its function in `func`
        names = getattr(function, "__globals__", None) or vars(inspect.getmodule(function))
        holder = type("Holder", (), {"__annotations__": {"it": parameter.annotation}})
        try:
            annotation = typing.get_type_hints(holder, names, names, include_extras=True)["it"]
            TypeAdapter(annotation).json_schema()
        except (NameError, PydanticUserError, PydanticUndefinedAnnotation) as error:
            why = str(error) if isinstance(error, NameError) else "it has no JSON Schema"
            shown = inspect.formatannotation(parameter.annotation)
            raise UnusableError(
                f"the handler {self._name} cannot take `{parameter.name}: {shown}` from JSON: {why}"
            ) from None
        return parameter.replace(annotation=annotation)

    def read(self, prompt: str, exact: str | None = None, *, decimal_commas: bool = False) -> Arguments:
        """Parses a JSON object as arguments by name, a JSON list by position, and other text as the first argument.

        `exact` is the prompt's exact form, if it has one. `decimal_commas` says that its table writes 1,5 for 1.5.
        """
        if self._validator is None:
            return (), {}
        try:
            text = self._as_json(read_exact(exact) if exact else prompt.removeprefix("\ufeff"), is_json=bool(exact))
            (args, kwargs), text = cells.validate(self._validator, text)
            if self._has_dates or cells.MAY_BE_MISREAD.search(text):
                given = read_json(text)
                got = args if isinstance(given, list) else kwargs
                if (whole := cells.check_reading(given, got, (), decimal_commas=decimal_commas)) != given:
                    args, kwargs = self._validator.validate_json(write_json(whole))
        except ValidationError as error:
            faults = error.errors()[:_PROBLEMS_SHOWN]
            problems = [self._describe(each["loc"], cells.describe(each)) for each in faults]
            raise self._refusal("; ".join(problems)) from None
        except FieldError as error:
            raise self._refusal(self._describe(error.location, error.problem)) from None
        return args, kwargs

    def _as_json(self, prompt: str, *, is_json: bool) -> str:
        """Returns the arguments as a JSON object or list."""
        start, value = prompt.lstrip()[:1], None
        if start in ("{", "["):
            try:
                value = from_json(prompt)
            except ValueError as error:
                if start == "{" and (len(self._named) > 1 or "object" in self._whole):
                    raise self._refusal(f"the prompt is not valid JSON: {error}") from None
        if value is None:
            if not self._named or (not prompt and self._named[0].default is not inspect.Parameter.empty):
                return "{}"
            return self._as_first(prompt if is_json else json.dumps(encodable(prompt)))
        if isinstance(value, list):
            return self._as_first(prompt) if "array" in self._whole else prompt
        is_whole = "object" in self._whole and not self._names_lone_parameter(value)
        names = self._fields if is_whole else {each.name for each in self._named}
        if value.keys() - names and cells.match_columns(value, names).keys() != value.keys():
            prompt = write_json(cells.match_columns(read_json(prompt), names), ensure_ascii=False)
        return self._as_first(prompt) if is_whole else prompt

    def _names_lone_parameter(self, value: dict[str, Any]) -> bool:
        """Says whether the object is {"order": ...} for `order: Order`, and not an Order whose one field is `order`."""
        name = self._named[0].name
        if value.keys() != {name}:
            return False
        inner = value[name]
        return name not in self._fields or (isinstance(inner, dict) and not self._fields.isdisjoint(inner))

    def _as_first(self, value: str) -> str:
        first = self._named[0]
        return f"[{value}]" if first.kind is first.POSITIONAL_ONLY else f"{{{json.dumps(first.name)}: {value}}}"

    def _describe(self, location: tuple[int | str, ...], message: str) -> str:
        head, *rest = location or ("the prompt",)
        if isinstance(head, int):
            head = self._named[head].name if head < len(self._named) else f"argument {head + 1}"
        return f"{'.'.join(map(str, [head, *rest]))[:200]}: {message}"

    def _refusal(self, problem: str) -> TaskFailedError:
        hint = "" if self._first.strip("_") in ("", "ctx") else f" (its first parameter, {self._first}, is given ctx)"
        return TaskFailedError.built_in(f"the arguments do not fit {self._name}: {problem}{hint}", "bad_arguments")


def _parameters_of(handler: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns the parameters that the caller must fill, without those that a decorator or a `partial` supplies."""
    while inspect.isfunction(handler) and hasattr(handler, "__wrapped__") and handler.__code__.co_flags & _TAKES_ANY:
        handler = handler.__wrapped__
    signature = inspect.signature(handler, follow_wrapped=not inspect.isfunction(handler))
    bound = handler.keywords if isinstance(handler, partial) else {}
    parameters = [each for each in signature.parameters.values() if each.name not in bound]
    # A decorator without `functools.wraps` hides the function's parameters. Such a handler gets only `ctx`.
    is_opaque = [each.kind for each in parameters[-2:]] == _ARGS_AND_KWARGS and len(parameters) <= 3
    return parameters[:1] if is_opaque else parameters


def _validator(parameters: list[inspect.Parameter]) -> TypeAdapter[Arguments]:
    """Builds a validator of arguments. pydantic calls the function that it validates, so it is given a stand-in."""

    def collect(*args: Any, **kwargs: Any) -> Arguments:
        return args, kwargs

    collect.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    collect.__annotations__ = {each.name: each.annotation for each in parameters}
    return TypeAdapter(typing.cast("Any", collect))


def _schema(parameter: inspect.Parameter) -> dict[str, Any]:
    return TypeAdapter(parameter.annotation).json_schema()


def _choices(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the schema of each alternative that a JSON Schema accepts, such as an object or null."""
    choices = schema.get("anyOf") or schema.get("oneOf") or [schema]
    definitions = schema.get("$defs", {})
    return [definitions.get(each.get("$ref", "").rpartition("/")[2], each) for each in choices if type(each) is dict]


def as_output(value: Any, schema: str | None) -> Written:
    """Returns text as it is and any other value as JSON. Text is quoted too if the schema takes a JSON string."""
    if isinstance(value, str) and not (schema and _needs_quotes(value, schema)):
        return Written(value)
    if value is None and not schema:
        return Written("")
    try:
        written = write(value)
    except FieldError as error:
        raise TaskFailedError.built_in(f"the handler must return text or a JSON value: {error}", "bad_result") from None
    if written.exact and len(written.exact.encode()) > _MAX_EXACT_RESULT_BYTES:
        limit = f"{_MAX_EXACT_RESULT_BYTES // MIB} MiB"
        return written._replace(exact=f"{REFUSAL}its JSON does not rebuild it, and its exact form is over {limit}")
    return written


def _needs_quotes(text: str, schema: str) -> bool:
    """Says whether text must be quoted to be read back as text. Under a plain string schema it may be JSON already."""
    if not isinstance(wanted := json.loads(schema), dict):
        return False
    if wanted.get("type") == "string":
        with suppress(ValueError):
            return not isinstance(from_json(text), str)
    kinds = [each.get("type") for each in _choices(wanted)]
    return any(kind == "string" or (isinstance(kind, list) and "string" in kind) for kind in kinds)
