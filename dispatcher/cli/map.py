"""The command `dispatcher map`: reads its options, shows its progress and prints its summary."""

from __future__ import annotations

import asyncio
import glob
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dispatcher.batches.batch import Limit
from dispatcher.batches.estimate import DEFAULT_SAMPLE_SIZE, Estimate, Range, option_for
from dispatcher.batches.items import Format, file_items, find_files, format_of, read_data
from dispatcher.batches.job import MapJob, MapOptions, MapProgress, MapReport
from dispatcher.batches.map import MapRun
from dispatcher.batches.output import OutputFile, own_files
from dispatcher.batches.stages import Stage, parse_stages
from dispatcher.cli.connect import connect, find_url
from dispatcher.cli.options import DEFAULT_ROLE, Options, command
from dispatcher.cli.printing import REASONS, cost_of_limit, duration, note, print_json, savings_text, shorten, table
from dispatcher.errors import BudgetExceededError, ConfigError, InvalidInputError
from dispatcher.limits import MAX_INPUTS
from dispatcher.names import subagent_id
from dispatcher.support.text import dollars, text_or_json
from dispatcher.types import RequestUsage

if TYPE_CHECKING:
    from dispatcher.cli.live import Screen

_ROWS_A_WORKER, _CALLS_A_WORKER = 2000, 50
_MOST_WORKERS = 8  # with more, Redis would be the limit

_ITEMS, _LIMITS, _RERUNS = "Items", "Cost and pace", "Reruns"
_DIRECT = "direct"  # the subagent that stands for --model alone


def _option(metavar: str | None, text: str, *names: str, panel: str | None = None, **checks: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel, **checks)


def _limit(metavar: str, text: str) -> Any:
    return _option(metavar, text, panel=_LIMITS, min=0)


@command
def map_items(
    options: Options,
    subagent: Annotated[
        str | None, typer.Argument(help="Who works on each item. With --model, it is optional.")
    ] = None,
    files: Annotated[list[str] | None, typer.Argument(metavar="[FILE]...", help="Files, folders or globs.")] = None,
    *,
    out: Annotated[Path, _option("FILE", "The results in input order: JSON Lines, or a table if it ends in .csv.")],
    prompt: Annotated[str, _option("TEXT", "What to do; it may use {item} and {item.FIELD}.", "--prompt", "-p")] = "",
    schema: Annotated[Path | None, _option("FILE", "A JSON Schema for the answer to --prompt.")] = None,
    patches: Annotated[Path | None, _option("DIR", "For a subagent with a repo: write each patch here.")] = None,
    branches: Annotated[str | None, _option("PREFIX", "Make a branch of each patch, in this repository.")] = None,
    then: Annotated[list[str] | None, _option("SUBAGENT[:PROMPT]", "A further stage. Repeat it for more.")] = None,
    stages: Annotated[Path | None, _option("FILE", "A YAML list of stages: name, subagent, prompt, schema.")] = None,
    items: Annotated[
        Path | None, _option("FILE", "JSON, CSV, TSV, .xlsx, Parquet or lines; .gz too; - is stdin.", panel=_ITEMS)
    ] = None,
    form: Annotated[
        Format | None, _option(None, "Of --items, if its extension does not say.", "--format", panel=_ITEMS)
    ] = None,
    header: Annotated[
        bool | None, _option(None, "Whether a table's first row names its columns.", panel=_ITEMS)
    ] = None,
    quotes: Annotated[
        bool | None, _option(None, "Whether double quotes enclose a table's cells.", panel=_ITEMS)
    ] = None,
    sheet: Annotated[str | None, _option("NAME", "The sheet of a spreadsheet.", panel=_ITEMS)] = None,
    input_field: Annotated[
        list[str] | None, _option("FIELD", "The items' field that names files to attach.", panel=_ITEMS)
    ] = None,
    cwd_field: Annotated[str | None, _option("FIELD", "The items' field that names a folder.", panel=_ITEMS)] = None,
    batch_size: Annotated[int, _option("N", "Files for each task.", panel=_ITEMS, min=1, max=MAX_INPUTS)] = 1,
    by: Annotated[
        str | None, _option("DURATION", "Be done within this time, such as 6h, in the cheapest way.", panel=_LIMITS)
    ] = None,
    estimate: Annotated[
        bool, _option(None, "Run a small sample, and print what the rest will take.", "--estimate", panel=_LIMITS)
    ] = False,
    sample_size: Annotated[int, _option("N", "Items in that sample.", panel=_LIMITS, min=1)] = DEFAULT_SAMPLE_SIZE,
    seed: Annotated[int | None, _option("N", "Makes that sample the same each time.", panel=_LIMITS)] = None,
    concurrency: Annotated[
        int | None, _option("N", "Items under way at once. Default: it follows the slots.", panel=_LIMITS, min=1)
    ] = None,
    workers: Annotated[
        int | None, _option("N", "Processes of a stack of its own. Default: up to one a core.", panel=_LIMITS, min=1)
    ] = None,
    budget: Annotated[float | None, _limit("USD", "The most that the job may spend, reruns included.")] = None,
    max_input_tokens: Annotated[int | None, _limit("N", "The most input tokens that it may use.")] = None,
    max_output_tokens: Annotated[int | None, _limit("N", "The most output tokens that it may use.")] = None,
    max_sessions: Annotated[int | None, _limit("N", "The most sessions that it may start: one a step.")] = None,
    parent: Annotated[str | None, _option("ID", "The request to charge. Default: a new one.", panel=_LIMITS)] = None,
    keep_ms: Annotated[int | None, _limit("MS", "Keep the steps in Redis for this long after their end.")] = None,
    delay_ms: Annotated[int | None, _limit("MS", "Hold the run for this long before it starts.")] = None,
    tenant: Annotated[str | None, _option("NAME", "The customer to charge.", panel=_LIMITS)] = None,
    fresh: Annotated[bool, _option(None, "Do everything again.", "--fresh", panel=_RERUNS)] = False,
    keep: Annotated[
        bool, _option(None, "Keep results although the prompt or the subagent changed.", "--keep", panel=_RERUNS)
    ] = False,
    retry: Annotated[
        list[str] | None, _option("CODE", "Redo only the failures with this code, or `changed` results.", panel=_RERUNS)
    ] = None,
) -> Coroutine[Any, Any, None]:
    """Run a subagent on many files or items. A rerun does only what is missing, failed or changed."""
    document = None
    if subagent is None or (options.model and not items and _names_files(options, subagent)):
        document = _role_for_model(options)
        subagent, files = _DIRECT, [subagent, *(files or [])] if subagent else None
    if bool(files) == bool(items):
        raise InvalidInputError("give either files or --items FILE")
    if items and batch_size > 1:
        raise InvalidInputError("--batch-size groups files, and does not apply to --items")
    if stages and (prompt or schema):
        raise InvalidInputError("with --stages, the prompts and schemas belong in that file")
    display = _ProgressDisplay()
    chosen = MapOptions(
        stages=_stages(subagent, prompt, schema, stages, then or []),
        format=form,
        header=header,
        quotes=quotes,
        sheet=sheet,
        input_field=input_field,
        cwd_field=cwd_field,
        cwd="." if options.workspace and not tenant else None,  # the whole workspace may hold other tenants' files
        by=by,
        estimate=estimate,
        sample_size=sample_size,
        seed=seed,
        max_concurrency=concurrency,
        budget=budget,
        max_input_tokens=max_input_tokens,
        max_output_tokens=max_output_tokens,
        max_sessions=max_sessions,
        parent=parent,
        tenant=tenant,
        delay_ms=delay_ms,
        keep_ms=keep_ms,
        attended=bool(find_url(options)),  # `dispatcher approve` cannot reach a stack of its own
        fresh=fresh,
        keep=keep,
        retry=retry,
        patches=patches,
        branches=branches,
        results=False,
        on_progress=display.update,
        on_notice=display.notice,
    )
    # The items are read before the event loop starts, so that Ctrl-C ends even a read of standard input at once.
    found = find_files(files, own_files(out)) if files else []
    if len(found) == 1 and format_of(Path(found[0])):
        note(f"all of {found[0]} is one item; for an item from each row, give it as --items {found[0]}")
    given = items or file_items(found, batch_size)
    return _run(options, MapJob(subagent, given, out, chosen, Path()), display, document, workers)


def _has_role(options: Options) -> bool:
    return options.role != DEFAULT_ROLE or options.role.exists()


def _names_files(options: Options, argument: str) -> bool:
    """Says whether the first argument names files, and so the subagent was left out."""
    is_path = os.path.isfile(argument) or glob.has_magic(argument) or os.sep in argument or argument == "."
    return is_path or not (_has_role(options) or find_url(options))


def _role_for_model(options: Options) -> dict[str, Any]:
    """Returns the role with one more agent, which has no prompt and no tools. Its limits and models still hold."""
    from dispatcher.config import loader

    if not options.model:
        raise InvalidInputError("name a subagent, or give --model PROVIDER/MODEL")
    if find_url(options):
        raise ConfigError("a running fleet has only its role's subagents, so name one of those")
    role = loader.read_role_file(loader.role_file(options.role)) if _has_role(options) else {}
    if isinstance(others := role.get("subagents") or [], list):  # otherwise the loader says what is wrong
        role["subagents"] = [*others, {"name": _DIRECT, "permission": {"deny": ["*"]}}]
    return role


async def _run(
    options: Options, job: MapJob, display: _ProgressDisplay, document: dict[str, Any] | None, workers: int | None
) -> None:
    with job.output as output, closing(display), job.own_queue(is_used=not find_url(options)) as data:
        try:
            stack = {"slots": job.options.get("max_concurrency"), "data": data, "document": document}
            size = {"workers": workers} if workers else {"agent_workers": _workers_for(job)}
            async with connect(options, start=True, needs=job.subagents, **stack, **size) as client:
                report = await MapRun(client, job).run()
        except asyncio.CancelledError:
            display.close()
            rest = "the same command without --fresh" if output.fresh else "the same command"
            failed = f", {output.failed:,} failed" if output.failed else ""
            note(f"{output.done:,}/{len(output.rows):,} done{failed}; interrupted; {rest} does the rest")
            raise
    _print_report(report, job, display.elapsed_ms, as_json=options.json)
    if not (report.ok or report.estimate):
        raise typer.Exit(1)


def _workers_for(job: MapJob) -> int:
    """Returns how many workers the job's model calls could keep busy. Each takes time to start, and memory."""
    left = job.sample_size if job.options.get("estimate") else len(job.output.rows) - job.output.done
    at_once = job.options.get("max_concurrency") or left
    return max(min(os.cpu_count() or 1, left // _ROWS_A_WORKER, at_once // _CALLS_A_WORKER, _MOST_WORKERS), 1)


def _stages(subagent: str, prompt: str, schema: Path | None, file: Path | None, then: list[str]) -> list[Stage]:
    if file:
        listed = read_data(file)
        try:
            stages = parse_stages(listed)
        except InvalidInputError as error:
            raise InvalidInputError(f"{file}: {error}") from None
    else:
        stages = [Stage(subagent_id(subagent), subagent, prompt.strip(), read_data(schema) if schema else None)]
    for text in then:
        name, _, asked = text.partition(":")
        name = subagent_id(name)
        taken = any(stage.name == name for stage in stages)
        stages.append(Stage(f"{name}-{len(stages) + 1}" if taken else name, name, asked.strip()))
    return stages


# Progress

_LINE_SECONDS = 5
_RATE_UPDATES = 240  # the rate is measured over this many updates, which is about a minute
_LIMIT_WORDS: dict[Limit, str] = {
    "max_concurrency": "limited by --concurrency",
    "parent_cap": "limited by maxActivePerParent",
    "model_full": "limited by maxConcurrent",
    "auto": "limited by maxConcurrent: auto, which seeks the provider's quota",
    "queue_full": "limited by maxQueueDepth",
    "worker": "limited by the workers' --max-jobs",
}


class _ProgressDisplay:
    """Shows how far the run is: as a bar on a terminal, and elsewhere as a plain line now and then."""

    def __init__(self) -> None:
        self._updates: deque[tuple[float, int]] = deque(maxlen=_RATE_UPDATES)  # (time, items left)
        self._started = self._printed = time.monotonic()
        self._screen: Screen | None = None

    def close(self) -> None:
        if self._screen:
            self._screen.erase()

    @property
    def elapsed_ms(self) -> int:
        return int((time.monotonic() - self._started) * 1000)

    def notice(self, text: str) -> None:
        self.close()  # the next update draws the bar again, below it
        note(text)

    def update(self, progress: MapProgress) -> None:
        now = time.monotonic()
        self._updates.append((now, progress.left))
        batched = [f"{progress.batched:,} in the provider's batches"] if progress.batched else []
        first, second = (
            [*_counts(progress), *batched, *self._rate()],
            [*_spend(progress.usage), *_limit_text(progress.waiting_on)],
        )
        if sys.stderr.isatty():
            self._draw(progress, f"\n{', '.join(first)}\n{', '.join(second)}")
        elif now - self._printed >= _LINE_SECONDS:
            self._printed = now
            note(", ".join([*first, *second]))

    def _draw(self, progress: MapProgress, lines: str) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        from dispatcher.cli.live import Screen

        over = progress.done + progress.failed + progress.over_budget
        bar = ProgressBar(total=over + progress.left, completed=over, width=60)
        self._screen = self._screen or Screen(stderr=True)
        self._screen.draw(Group(bar, Text(lines)))

    def _rate(self) -> list[str]:
        (then, before), (now, left) = self._updates[0], self._updates[-1]
        if left >= before:
            return []
        rate = (before - left) / (now - then)
        return [f"{rate:,.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min", f"{duration(int(left / rate * 1000))} left"]


def _counts(state: MapProgress | MapReport) -> list[str]:
    others = {"failed": state.failed, "stopped by the budget": state.over_budget}
    return [f"{state.done:,}/{state.total:,} done", *(f"{count:,} {what}" for what, count in others.items() if count)]


def _spend(usage: RequestUsage | None) -> list[str]:
    if not usage:
        return []
    limits = usage.limits
    cost = cost_of_limit(usage, limits.cost)
    parts = [f"cost {cost}" if usage.unpriced_tokens or usage.unconfirmed.cost else f"{cost} spent"]
    for name in ("input_tokens", "output_tokens", "sessions"):
        if (limit := getattr(limits, name)) is not None:
            parts.append(f"{getattr(usage, name):,} of {limit:,} {name.replace('_', ' ')}")
    return parts


def _limit_text(limit: Limit | None) -> list[str]:
    waits: dict[Limit, str] = {each: f"waiting on {reason}" for each, reason in REASONS.items()}
    return [(waits | _LIMIT_WORDS)[limit]] if limit else []


# The summary

_SHOWN_ERRORS, _COUNTED_ERRORS = 5, 1000  # kinds of error
_WAY_WORDS = {"batch": "in the provider's batches", "flex": "on the flex tier", "ordinary": "by ordinary calls"}


def _print_report(report: MapReport, job: MapJob, elapsed_ms: int, *, as_json: bool) -> None:
    note(
        f"{', '.join([*_counts(report), *_spend(report.usage)])} in {duration(elapsed_ms)}; results are in {report.out}"
    )
    if saved := report.saved and savings_text(report.saved):
        note(saved)
    if report.failed or report.over_budget:
        _print_errors(job.output, with_budget=not report.stopped)
    left = report.total - report.done
    if report.stopped:
        note(f"stopped: {report.stopped.message}")
    if job.options.get("estimate") and left:
        if not report.estimate:
            note("there is no estimate, as the sample was stopped or all of it failed")
        note(f"run it without --estimate{' or --fresh' if job.output.fresh else ''} to do the other {left:,}")
    elif left:
        option = option_for(report.stopped.message) if report.stopped else ""
        without = " without --fresh" if job.output.fresh else " without --retry" if job.retry else ""
        if left == report.failed and not report.stopped:
            note(f"once the cause is fixed, run it again{without} to retry the {left:,} that failed")
        else:
            note(f"{f'with a higher {option}, ' if option else ''}run it again{without} to do the other {left:,}")
        if option == "--budget" and report.usage and (held := report.usage.unconfirmed.cost):
            note(
                f"{dollars(held)} of the budget is held for calls whose cost the provider did not report; "
                "if its bill has less for them, add the difference to --budget"
            )
    elif not report.usage:
        note("there was nothing to do; --fresh does it all again")
    if as_json:
        names = ("out", "total", "done", "failed", "over_budget", "cost", "saved", "stopped", "estimate", "notices")
        unconfirmed = report.usage.unconfirmed.cost if report.usage else 0.0
        print_json({name: getattr(report, name) for name in names} | {"unconfirmed": unconfirmed})
    elif report.estimate and left:
        print(_estimate_table(report.estimate, unpriced=bool(report.usage and report.usage.unpriced_tokens)))


def _print_errors(output: OutputFile, *, with_budget: bool) -> None:
    counts, first = Counter[tuple[str, str, str]](), dict[object, int]()
    for row in output.unfinished():
        if (failure := row.failure) and (with_budget or not failure.is_over_budget):
            kind = failure.stage, failure.code or "error", failure.message or ""
            if kind in counts or len(counts) < _COUNTED_ERRORS:
                counts[kind] += 1
                first.setdefault(kind, row.index)
    for (stage, code, message), count in counts.most_common(_SHOWN_ERRORS):
        label = shorten(text_or_json(output.rows[first[stage, code, message]].item.value))
        others = f" and {count - 1:,} more" if count > 1 else ""
        verb = "stopped" if code == BudgetExceededError.code else "failed"
        where = f" at {stage}" if len(output.stages) > 1 else ""
        note(f"{label}{others} {verb}{where}: {shorten(message, 300)} [{code}]")


def _estimate_table(estimate: Estimate, *, unpriced: bool) -> str:
    ways = {} if unpriced else estimate.ways
    costs = {f"cost {_WAY_WORDS[way]}": cost for way, cost in ways.items()} or {"cost": estimate.cost}
    rows: list[tuple[str, Range, Callable[[float], str]]] = [
        *((name, cost, lambda each: dollars(_three_digits(each))) for name, cost in costs.items()),
        ("input tokens", estimate.input_tokens, _count),
        ("output tokens", estimate.output_tokens, _count),
        ("time by ordinary calls" if ways else "time", estimate.seconds, lambda seconds: duration(int(seconds * 1000))),
    ]
    cells = [(name, show(each.expected), f"{show(each.low)} to {show(each.high)}") for name, each, show in rows]
    if unpriced:
        cells[0] = ("cost, without unpriced tokens", *cells[0][1:]) if estimate.cost.high else ("cost", "unpriced", "")
    return table(cells, (f"THE OTHER {estimate.items:,} ITEMS", "EXPECTED", "RANGE"))


def _count(value: float) -> str:
    return f"{_three_digits(value):,.0f}"


def _three_digits(value: float) -> float:
    return float(f"{value:.3g}")
