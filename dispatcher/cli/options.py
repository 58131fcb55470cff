"""Declares the options that commands share, and makes a typer command of a plain or async function."""

import asyncio
import functools
import inspect
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from dataclasses import asdict, dataclass, fields, is_dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, cast

import typer
import uvloop

from dispatcher.client.specs import TaskOptions
from dispatcher.errors import InvalidInputError
from dispatcher.limits import MAX_PROMPT_BYTES
from dispatcher.names import DEFAULT_NAMESPACE, NAMESPACE_VARIABLE, REDIS_URL_VARIABLE
from dispatcher.support.logs import configure_logging, log_level
from dispatcher.support.text import read_duration
from dispatcher.types import TaskFilter

DEFAULT_ROLE = Path("role.yaml")


def _shared(name: str, metavar: str | None, text: str, envvar: str | None = None) -> Any:
    return typer.Option(name, metavar=metavar, help=text, envvar=envvar, rich_help_panel="Shared options")


@dataclass(frozen=True)
class Options:
    """The options that every command takes."""

    role: Annotated[Path, _shared("--role", "PATH", "The role file, its folder, or app.py:app.")] = DEFAULT_ROLE
    redis_url: Annotated[
        str | None,
        _shared("--redis-url", "URL", "The fleet's Redis. Default: local mode.", REDIS_URL_VARIABLE),
    ] = None
    namespace: Annotated[str, _shared("--namespace", "NAME", "The prefix of the fleet's keys.", NAMESPACE_VARIABLE)] = (
        DEFAULT_NAMESPACE
    )
    model: Annotated[str | None, _shared("--model", "PROVIDER/MODEL", "Use this in place of the role's model.")] = None
    workspace: Annotated[
        Path | None, _shared("--workspace", "PATH", "Where tasks work and state is kept. Default: the role's folder.")
    ] = None
    json: Annotated[bool, _shared("--json", None, "Print JSON.")] = False

    @property
    def role_file(self) -> Path:
        """The path of the role file, also when `--role` names its folder."""
        return self.role / "role.yaml" if self.role.is_dir() else self.role

    @property
    def folder(self) -> Path:
        """The workspace: `--workspace`, or else the role file's folder."""
        return (self.workspace or self.role_file.parent).resolve()

    def chosen_model(self, given: str | None = None) -> str | None:
        """Returns the model that a command is limited to. To ignore `--model` there would act on every model."""
        return self.model if given is None else given


# Arguments and options that several commands take.
Id = Annotated[str, typer.Argument(metavar="ID", help="A task's id.")]
Ids = Annotated[list[str] | None, typer.Argument(metavar="ID...", help="The tasks' ids.")]
Subagent = Annotated[str, typer.Argument(metavar="SUBAGENT", help="A subagent of the role.")]
Prompt = Annotated[str, typer.Argument(metavar="PROMPT", help="What to do; - reads it from stdin.")]
Parent = Annotated[
    str | None, typer.Option(metavar="ID", help="The request whose budget it shares. Default: a new one.")
]
Tenant = Annotated[str | None, typer.Option(metavar="NAME", help="The customer that the request belongs to.")]
OfRequest = Annotated[str | None, typer.Option("--parent", metavar="ID", help="Only those of this request.")]
OfTenant = Annotated[str | None, typer.Option(metavar="NAME", help="Only those of this tenant.")]
Inputs = Annotated[list[Path] | None, typer.Option("--input", metavar="FILE", help="Send a file along; repeatable.")]
Session = Annotated[str | None, typer.Option(metavar="ID", help="Continue this earlier task's conversation.")]
Cwd = Annotated[str | None, typer.Option(metavar="FOLDER", help="Where it works, inside the workspace.")]
Timeout = Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="Give up after this long.")]
Message = Annotated[str, typer.Argument(metavar="MESSAGE", help="The text; - reads it from stdin.")]


@dataclass(frozen=True)
class TaskFlags:
    """The options of every command that makes one task. Each field is named as in `TaskOptions`."""

    inputs: Inputs = None
    schema: Annotated[Path | None, typer.Option(metavar="FILE", help="A JSON Schema that the result must fit.")] = None
    cwd: Cwd = None
    timeout_ms: Annotated[
        int | None, typer.Option(min=1, metavar="MS", help="End it after this long with no progress.")
    ] = None
    delay_ms: Annotated[int | None, typer.Option(min=0, metavar="MS", help="Queue it only after this long.")] = None
    keep_ms: Annotated[int | None, typer.Option(min=1, metavar="MS", help="Keep it this long after its end.")] = None
    key: Annotated[str | None, typer.Option("--key", metavar="KEY", help="Tasks with one key run one at a time.")] = (
        None
    )
    on_conflict: Annotated[
        str | None, typer.Option(metavar="MODE", help="If the key has a live task: queue (default), join or replace.")
    ] = None

    def read(self) -> TaskOptions:
        """Returns the client's options, with the schema read from its file."""
        options = asdict(self)
        if self.schema:
            from dispatcher.batches.items import read_data  # it loads all of `batches` and `config`

            options["schema"] = read_data(self.schema)
        return cast("TaskOptions", options)


@dataclass(frozen=True)
class BackgroundFlags(TaskFlags):
    """The options of a command that queues a task and does not wait for it."""

    task_id: Annotated[
        str | None, typer.Option(metavar="ID", help="The task's id. Repeating it adds no second task.")
    ] = None
    description: Annotated[str | None, typer.Option(metavar="TEXT", help="A few words for lists and notices.")] = None
    priority: Annotated[int, typer.Option(metavar="N", help="The lowest starts first.")] = 0
    after: Annotated[list[str] | None, typer.Option(metavar="ID", help="Start after this task; repeatable.")] = None


@dataclass(frozen=True)
class FilterFlags:
    """The options that choose tasks to list or to retry."""

    code: Annotated[str | None, typer.Option("--code", metavar="CODE", help="Only those with this error code.")] = None
    subagent: Annotated[str | None, typer.Option(metavar="NAME", help="Only those of this subagent.")] = None
    on_model: Annotated[str | None, typer.Option(metavar="MODEL", help="Only those on this model.")] = None
    tenant: OfTenant = None
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only those submitted since, as in 2h or 2030-01-31T09:30.")
    ] = None
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Only those submitted before then.")] = None

    def read(self, options: Options) -> TaskFilter:
        since, until = _read_time("--since", self.since), _read_time("--until", self.until)
        model = options.chosen_model(self.on_model)
        return TaskFilter(
            code=self.code, subagent=self.subagent, model=model, tenant=self.tenant, since=since, until=until
        )


def _read_time(option: str, text: str | None) -> datetime | None:
    """Reads a date or a time in ISO 8601, or an age such as 2h."""
    if text is None:
        return None
    try:
        return datetime.fromisoformat(text) if (ago := read_duration(text)) is None else datetime.now(UTC) - ago
    except (ValueError, OverflowError):
        raise InvalidInputError(f"{option} takes a time such as 2030-01-31T09:30, or an age such as 2h") from None


def read_argument(what: str, given: str, max_bytes: int) -> str:
    """Returns an argument's text, or reads stdin for `-`. `what` names the argument in an error."""
    data = sys.stdin.buffer.read(max_bytes + 1) if given == "-" else os.fsencode(given)
    if len(data) > max_bytes:
        advice = "; send large text with --input" if max_bytes == MAX_PROMPT_BYTES else ""
        raise InvalidInputError(f"{what} is over the limit of {max_bytes:,} bytes{advice}")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInputError(f"{what} is not UTF-8 text") from None


def command(function: Callable[..., Any], *, logs: str | None = "warning") -> Callable[..., None]:
    """Makes a typer command of `function`, which may be async. `logs` is the default log level of its async part.

    A parameter whose type is a dataclass, such as `Options`, stands for one option for each of its fields.
    """
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        elif name != "client":  # `client_command` passes that one
            parameters.append(parameter)

    @functools.wraps(function)
    def call(**values: Any) -> None:
        level = logs and log_level(logs)
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        result = function(**values)
        if inspect.iscoroutine(result):
            uvloop.run(_until_signalled(result, level))

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    call.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


async def _until_signalled(work: Coroutine[Any, Any, None], level: str | None) -> None:
    """Runs `work`, and turns a signal into its cancellation, so that the command's `finally` blocks run."""
    task = asyncio.ensure_future(work)
    if level:  # once `work` first waits, so that a local stack is already starting while structlog is imported
        asyncio.get_running_loop().call_soon(configure_logging, level)
    received: list[int] = []

    def stop(number: int) -> None:
        received.append(number)
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
    try:
        await task
    except asyncio.CancelledError:
        if not received:
            raise
        raise typer.Exit(128 + received[0]) from None
