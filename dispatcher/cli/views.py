"""The commands that look inside a fleet, and `budget`, which prints the same tables as `usage`."""

from __future__ import annotations

import asyncio
import textwrap
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

import typer

from dispatcher import Dispatcher
from dispatcher.cli.connect import client_command, connect
from dispatcher.cli.options import FilterFlags, Id, Options
from dispatcher.cli.printing import (
    approval_text,
    branch,
    changed_files,
    charged_text,
    cost_of_limit,
    cost_text,
    duration,
    outcome,
    print_json,
    print_list,
    run_time,
    savings_text,
    shorten,
    spending,
    table,
    title,
)
from dispatcher.errors import InvalidInputError, NotFoundError
from dispatcher.monitoring.overview import Waiters, count_waiters
from dispatcher.results.notices import describe_outage
from dispatcher.results.transcript import TranscriptEntry
from dispatcher.support.text import dollars, one_line, printable
from dispatcher.types import RequestUsage, State, Status, Task, TaskCounts, Usage

_INDENT = " " * 9  # the width of the time that begins each line of `log`
_SHORT_CHARS = 100
_TOP = 10
_AMOUNTS = ("input_tokens", "output_tokens", "cost", "sessions")

Parent = Annotated[str, typer.Argument(metavar="PARENT", help="The request: the --parent of its tasks.")]


@client_command
async def status(
    options: Options,
    client: Dispatcher,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C, with requests and tasks.")] = False,
    interval: Annotated[float, typer.Option(min=0.1, metavar="SECONDS", help="With --watch: how often.")] = 1.0,
) -> None:
    """Show each model's slots and queue, and the live workers."""
    while True:
        now = await client.status()
        waiters = [] if options.json else count_waiters(now, await client.count(state="live"))
        if options.json:
            print_json(now)
        elif watch:
            from dispatcher.cli.live import draw_status

            await draw_status(client, _status_sections(now, waiters), now.now)
        else:
            print("\n\n".join(_status_sections(now, waiters)), flush=True)
        if not watch:
            return
        await asyncio.sleep(interval)


def _status_sections(now: Status, waiters: list[Waiters]) -> list[str]:
    """Words the status as a summary, and then each table that has rows."""
    summary = [
        ("namespace", now.namespace),
        ("tasks kept", f"{now.tasks:,}"),
        ("workers", len(now.workers) or "none: start `dispatcher worker`"),
        ("sweeper", "alive" if now.sweeper else "none: a worker does the sweeps" if now.workers else "none"),
    ]
    for name, period in (("today", now.day), ("this month", now.month)):
        if period.cost or period.unconfirmed or period.limit is not None:
            summary.append((name, cost_of_limit(period, period.limit) + (", spent" if period.exhausted else "")))
    summary += [
        ("no worker for", f"{each.subagent} ({each.waiting:,} waiting): {each.reason}") for each in now.unserved
    ]
    summary += [(pool.model, saved) for pool in now.pools if (saved := savings_text(pool.saved))]
    if now.unclaimed:
        summary.append(("unclaimed", f"{now.unclaimed:,} with a slot and no worker yet"))
    pools = [
        (
            pool.model,
            f"{pool.active}/{pool.max_concurrent}" + (" auto" if pool.auto else ""),
            pool.sync_reserved,
            f"{pool.waiting}/{pool.max_queue_depth}",
            f"{pool.max_active_per_parent} if others wait" if pool.soft_parent_cap else pool.max_active_per_parent,
            "until `resume`" if pool.paused else duration(pool.paused_ms) if pool.paused_ms else None,
        )
        for pool in now.pools
    ]
    workers = [(worker.id, worker.host, worker.pid, f"{worker.tasks}/{worker.max_jobs}") for worker in now.workers]
    batches = [
        (
            each.provider_id or each.name,
            each.model,
            each.state + (f": {each.trouble}" if each.trouble else ""),
            f"{each.lines:,}" if each.done is None else f"{each.done:,}/{each.lines:,}",
            duration(now.now - each.since),
            duration(each.cancel_at - now.now),
        )
        for each in now.provider_batches
    ]
    parts = [
        table(summary),
        pools and table(pools, ("MODEL", "SLOTS", "SYNC RESERVE", "QUEUE", "PER PARENT", "PAUSED")),
        "\n".join(describe_outage(pool.model, pool.outage, now.now) for pool in now.pools if pool.outage),
        waiters and table(map(astuple, waiters), ("WAITING ON", "MODEL", "TASKS")),
        batches and table(batches, ("PROVIDER'S BATCH", "MODEL", "STATE", "LINES", "AGE", "TIME LEFT")),
        workers and table(workers, ("WORKER", "HOST", "PID", "TASKS")),
    ]
    return [part for part in parts if part]


@client_command
async def tasks(
    options: Options,
    client: Dispatcher,
    flags: FilterFlags,
    parent: Annotated[str | None, typer.Option(metavar="ID", help="Only the top-level tasks of this request.")] = None,
    request: Annotated[str | None, typer.Option(metavar="ID", help="Only tasks of this request, at any depth.")] = None,
    state: Annotated[Literal[State, "live", "failed"] | None, typer.Option(help="Only those in this state.")] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many.")] = 50,
    before: Annotated[str | None, typer.Option(metavar="ID", help="For the next page: the last task shown.")] = None,
    count: Annotated[bool, typer.Option("--count", help="Print how many match, by state, instead.")] = False,
) -> None:
    """List or count the newest tasks."""
    filters = flags.read(options) | {"parent": parent, "request": request, "state": state}
    if count:
        _print_counts(options, await client.count(**filters))
        return
    found = await client.tasks(limit=limit, before=await client.get(before) if before else None, **filters)
    rows = (
        (task.id, task.state, task.waiting_on, task.subagent, task.parent, run_time(task), title(task))
        for task in found
    )
    print_list(options, found, ("ID", "STATE", "WAITING ON", "SUBAGENT", "PARENT", "TIME", "WHAT"), rows, "No tasks.")


@client_command
async def schedules(options: Options, client: Dispatcher) -> None:
    """List the role's schedules, with their next times."""
    found = await client.schedules()
    rows = (
        (
            each.name,
            f"every {duration(each.every_ms)}" if each.every_ms else f"{each.cron} ({each.timezone})",
            each.subagent,
            f"{datetime.fromtimestamp(each.next_at / 1000, ZoneInfo(each.timezone)):%Y-%m-%d %H:%M:%S %Z}",
            each.skipped,
            each.problem or each.last_task,
        )
        for each in found
    )
    print_list(options, found, ("NAME", "WHEN", "SUBAGENT", "NEXT", "SKIPPED", "LAST RUN"), rows, "No schedules.")


def _print_counts(options: Options, counts: TaskCounts) -> None:
    if options.json:
        print_json(counts)
    else:
        print(table((name, f"{tasks:,}") for name, tasks in (*counts.by_state.items(), ("total", counts.total))))


@client_command
async def show(
    options: Options,
    client: Dispatcher,
    task_id: Id,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many descendants to draw.")] = 100,
) -> None:
    """Show one task, and draw its tree."""
    task = await client.get(task_id)
    node = await _read_descendants(client, task, limit)
    if options.json:
        print_json(node.as_json())
        return
    root = await _add_ancestors(client, node)
    print(table((name, value) for name, value in _facts(task) if value))
    if root.children:
        print("\n" + table(_tree_rows(root, task.id)))


@dataclass
class _TaskTree:
    task: Task
    children: list[_TaskTree] = field(default_factory=list)
    more: bool = False  # whether the task has older children that are left out

    def as_json(self) -> dict[str, Any]:
        children = [child.as_json() for child in self.children]
        return asdict(self.task) | {"children": children, "more_children": self.more}


async def _read_descendants(client: Dispatcher, task: Task, room: int) -> _TaskTree:
    """Reads at most `room` descendants level by level, so that the limit cuts the deepest ones first."""
    root = _TaskTree(task)
    unvisited = deque([root])
    while unvisited:
        node = unvisited.popleft()
        children = await client.children(node.task.id, limit=room + 1)
        node.more = len(children) > room
        node.children = [_TaskTree(child) for child in children[node.more :]]
        room -= len(node.children)
        unvisited += node.children
    return root


async def _add_ancestors(client: Dispatcher, node: _TaskTree) -> _TaskTree:
    with suppress(NotFoundError):  # an ancestor may have expired
        while node.task.nested:
            node = _TaskTree(await client.get(node.task.parent), [node])
    return node


def _tree_rows(node: _TaskTree, chosen: str, own: str = "", below: str = "") -> Iterator[tuple[object, ...]]:
    task = node.task
    name = own + task.id + (" ◀" if task.id == chosen else "")
    yield name, task.subagent, shorten(outcome(task)), run_time(task), title(task)
    if node.more:
        yield below + branch(last=not node.children)[0] + "… more: raise --limit", "", "", "", ""
    for child in node.children:
        joint, rail = branch(last=child is node.children[-1])
        yield from _tree_rows(child, chosen, below + joint, below + rail)


def _facts(task: Task) -> list[tuple[str, object]]:
    used, activity, items = task.usage, task.activity, task.items
    return [
        ("id", task.id),
        ("state", outcome(task)),
        ("error code", task.error and task.error.code),
        ("subagent", task.subagent),
        ("model", task.model),
        ("parent", task.parent),
        ("request", task.request != task.parent and task.request),
        ("tenant", task.tenant),
        ("session", task.session != task.id and task.session),
        ("retry of", task.retry_of),
        ("retried as", task.retried_as),
        ("team", task.team),
        ("member", task.member),
        ("priority", task.priority),
        ("description", task.description),
        ("prompt", shorten(task.prompt, 100)),
        ("submitted", _local_time(task.created_at)),
        ("waited", task.started_at and duration(task.started_at - task.created_at)),
        ("ran", run_time(task)),
        ("attempts", task.attempts),
        ("last error", task.last_error and task.last_error.message),
        ("due", task.due_at and _local_time(task.due_at)),
        ("asks", task.approval and approval_text(task.approval)),
        ("worker", task.worker),
        ("items", items and f"{items.done:,} done and {items.failed:,} failed of {items.total:,}"),
        ("changed", task.changes and changed_files(task.changes)),
        ("usage", used != Usage() and spending(used)),
        ("steps", activity and activity.steps and f"{activity.steps}, with {activity.tool_calls} tool calls"),
        ("last tool", activity and activity.last_tool),
        ("last output", activity and shorten(activity.last_output, 100)),
    ]


def _local_time(ms: int) -> str:
    return datetime.fromtimestamp(ms // 1000).astimezone().isoformat(" ")


@client_command
async def log(
    options: Options,
    client: Dispatcher,
    task_id: Id,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the task ends.")] = False,
    full: Annotated[bool, typer.Option("--full", help="Print whole texts, and what each call was sent.")] = False,
) -> None:
    """Print what a task did: each model call, tool call, message and cost."""
    task, attempt = await client.get(task_id), 1

    def print_entry(entry: TranscriptEntry) -> None:
        nonlocal attempt
        if options.json:
            print_json(entry)
            return
        if entry.attempt > attempt:
            attempt = entry.attempt
            print(f"{_INDENT}-- attempt {attempt} --")
        print(_entry_text(entry, task.created_at, full=full), flush=True)

    if follow:
        async for entry in client._follow_transcript(task):
            print_entry(entry)
    else:
        for entry in await client.transcript(task):
            print_entry(entry)
    task = await client.get(task)
    if not options.json:
        when = duration(task.ended_at - task.created_at) if task.ended_at else "now"
        spent = spending(task.usage) if task.usage != Usage() else ""
        print(one_line(f"{when:>7}  {outcome(task)}  {spent}".rstrip()))


def _entry_text(entry: TranscriptEntry, submitted_at: int, *, full: bool) -> str:
    """Words one entry of a transcript: a heading, and its texts indented, so that none can pass for a heading."""
    used = entry.usage
    under_way = entry.kind in ("model_call", "tool_call", "step") and entry.duration_ms is None and not entry.error
    facts = (
        entry.kind.replace("_", " "),
        entry.name,
        entry.duration_ms is not None and duration(entry.duration_ms),
        # An entry cannot tell a free model from one with no price, so a cost of zero is left out.
        used and (spending(used) if used.cost else f"{used.input_tokens:,} tokens in, {used.output_tokens:,} out"),
        entry.cached_tokens and f"{entry.cached_tokens:,} from the cache",
        entry.cache_write_tokens and f"{entry.cache_write_tokens:,} into the cache",
        entry.estimated and "estimated",
        entry.replayed and "replayed",
        entry.error and f"failed: {entry.error}",
        under_way and "under way",
    )
    lines = [one_line(f"{duration(entry.at - submitted_at):>7}  {'  '.join(fact for fact in facts if fact)}")]
    receipt = {"served by": entry.served_by, "tier": entry.tier, "request": entry.request_id}
    if full and any(receipt.values()):
        lines.append(f"{_INDENT}  {one_line(', '.join(f'{name} {text}' for name, text in receipt.items() if text))}")
    sent = [f"← {part.role}: {part.text}" for part in entry.sent] if full else []
    for text in filter(None, (*sent, entry.text, entry.result and f"→ {entry.result}")):
        lines.append(textwrap.indent(printable(text if full else shorten(text, _SHORT_CHARS)), _INDENT + "  "))
    return "\n".join(lines)


@client_command
async def usage(
    options: Options,
    client: Dispatcher,
    parent: Parent,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Rows in each table, the costliest first.")] = _TOP,
) -> None:
    """Show what a request has spent, on what, and what remains."""
    _print_usage(options, await client.usage(parent), top)


@client_command
async def budget(
    options: Options,
    parent: Parent,
    cost: Annotated[float | None, typer.Option(min=0, metavar="USD", help="Its limit of cost.")] = None,
    input_tokens: Annotated[int | None, typer.Option(min=0, metavar="N", help="Its limit of input tokens.")] = None,
    output_tokens: Annotated[int | None, typer.Option(min=0, metavar="N", help="Its limit of output tokens.")] = None,
    sessions: Annotated[int | None, typer.Option(min=0, metavar="N", help="Its limit of sessions.")] = None,
    closed: Annotated[
        bool | None, typer.Option("--close/--open", help="Refuse all new work, or take it again.")
    ] = None,
) -> None:
    """Give a request limits of its own, or close it. Each limit is a total: to top up, give a higher one."""
    if all(each is None for each in (cost, input_tokens, output_tokens, sessions, closed)):
        raise InvalidInputError("give at least one of --cost, --input-tokens, --output-tokens, --sessions and --close")
    async with connect(options) as client:
        used = await client.set_budget(
            parent, cost=cost, input_tokens=input_tokens, output_tokens=output_tokens, sessions=sessions, closed=closed
        )
    _print_usage(options, used, _TOP)


def _print_usage(options: Options, used: RequestUsage, top: int) -> None:
    if options.json:
        print_json(used)
        return
    totals: dict[str, object] = {"spent": used, "reserved": used.reserved}
    if used.unconfirmed != Usage():
        totals["unconfirmed"] = used.unconfirmed
    totals |= {"limit": used.limits, "remaining": used.remaining}
    print(_usage_table(used.parent, totals, _AMOUNTS))
    for heading, shares in (("SUBAGENT", used.by_subagent), ("MODEL", used.by_model), ("SESSION", used.by_session)):
        costliest = sorted(shares.items(), key=lambda row: (-row[1].cost, -row[1].input_tokens - row[1].output_tokens))
        if costliest:
            print("\n" + _usage_table(heading, dict(costliest[:top]), _AMOUNTS[:-1]))
        if len(costliest) > top:
            print("… more: raise --top")
    if used.closed:
        print("\nIt is closed to new work: `dispatcher budget --open` opens it.")
    if used.exhausted:
        print(f"\nIt takes no new tasks: {one_line(used.exhausted)}")


def _usage_table(heading: str, rows: dict[str, object], columns: tuple[str, ...]) -> str:
    header = (heading, *(column.replace("_", " ").upper() for column in columns))
    return table(((name, *(_amount(row, column) for column in columns)) for name, row in rows.items()), header)


def _amount(row: object, column: str) -> str | None:
    value = getattr(row, column, None)
    if value is None:
        return None
    if column == "cost" and isinstance(row, Usage | RequestUsage):
        return cost_text(row) if isinstance(row, Usage) else charged_text(row)  # the totals have a row for the rest
    return dollars(value) if column == "cost" else f"{value:,}"
