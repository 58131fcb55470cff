"""Words and prints what commands show, the same way in each.

Results go to stdout, and everything else to stderr. No text of a user or a model can drive the terminal.
"""

from __future__ import annotations

import json
import sys
import time
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from pydantic_core import to_jsonable_python

from dispatcher import Dispatcher
from dispatcher.cli.options import Options
from dispatcher.support.text import dollars, one_line, printable
from dispatcher.types import Approval, Changes, PeriodUsage, RequestUsage, Savings, Task, Usage, WaitingOn

REASONS: dict[WaitingOn, str] = {
    "model_full": "a slot of its model",
    "parent_cap": "its parent's cap",
    "tenant_cap": "its tenant's cap",
    "paused": "the end of the pause",
    "team_cap": "its team's cap",
    "member": "an idle member",
    "dependency": "a dependency",
    "session": "its turn in the session",
    "key": "its key",
    "children": "its children",
    "approval": "a person",
    "delay": "its delay",
    "retry": "its next try",
    "sleep": "the end of its sleep",
    "budget": "the budget",
    "tenant_budget": "the next day or month, or a higher limit",
    "provider_down": "its provider, which is down",
    "provider_pause": "the provider's pause",
    "provider_batch": "the provider's batch",
    "rate_limit": "the rate limit",
    "cache": "another call to put their shared prompt in the cache",
    "worker": "a free worker",
    "no_worker": "a live worker",
}


def outcome(task: Task) -> str:
    """Words the task's state, with its error or with what it waits on."""
    if task.error:
        return f"{task.state}: {task.error.message}"
    return f"{task.state}, waiting on {REASONS[task.waiting_on]}" if task.waiting_on else task.state


def changed_files(changes: Changes) -> str:
    return {0: "nothing", 1: "1 file"}.get(changes.files) or f"{changes.files:,} files"


def approval_text(waiting: Approval) -> str:
    """Words what a person is asked: a tool call to approve, or a question."""
    again = " (it may have run once already, on a worker that was lost)" if waiting.may_have_run else ""
    return f"{waiting.tool} {waiting.arguments}{again}" if waiting.tool else str(waiting.question)


def title(task: Task, width: int = 40) -> str:
    return shorten(task.description or task.prompt, width)


def run_time(task: Task) -> str | None:
    """Says how long the task ran, or has run so far. Returns None if it has not started."""
    return duration((task.ended_at or int(time.time() * 1000)) - task.started_at) if task.started_at else None


def branch(*, last: bool) -> tuple[str, str]:
    """Returns the two prefixes of a tree: one for a child's line, and one for the lines below that child."""
    return ("└─ ", "   ") if last else ("├─ ", "│  ")


def duration(ms: int) -> str:
    seconds = max(ms, 0) // 1000
    if seconds < 60:
        return f"{max(ms, 0) // 100 / 10}s"
    for unit, size, smaller, smaller_size in (("d", 86400, "h", 3600), ("h", 3600, "m", 60)):
        if seconds >= size:
            return f"{seconds // size}{unit}{seconds % size // smaller_size:02}{smaller}"
    return f"{seconds // 60}m{seconds % 60:02}s"


def charged_text(used: Usage | RequestUsage | PeriodUsage) -> str:
    """Words what was charged. Tokens of a model with no price are not free, so they never read as $0.00."""
    if isinstance(used, PeriodUsage) or not used.unpriced_tokens:
        return dollars(used.cost)
    return f"{dollars(used.cost)} + unpriced tokens" if used.cost else "unpriced"


def savings_text(saved: Savings) -> str:
    parts = {"the cache": saved.cache, "the cheaper tier": saved.tier}
    return ", and ".join(f"{what} saved {dollars(amount)}" for what, amount in parts.items() if amount > 0)


def cost_text(used: Usage | RequestUsage | PeriodUsage) -> str:
    """Words what was charged, and what is unconfirmed beside it."""
    if isinstance(used, Usage):
        unconfirmed = used.unconfirmed_cost
    else:
        unconfirmed = used.unconfirmed.cost if isinstance(used, RequestUsage) else used.unconfirmed
    return charged_text(used) + (f" + {dollars(unconfirmed)} unconfirmed" if unconfirmed else "")


def spending(used: Usage | RequestUsage) -> str:
    return f"{used.input_tokens:,} tokens in, {used.output_tokens:,} out, {cost_text(used)}"


def cost_of_limit(used: RequestUsage | PeriodUsage, limit: float | None) -> str:
    return cost_text(used) + ("" if limit is None else f" of {dollars(limit)}")


def shorten(text: str, width: int = 60) -> str:
    line = " ".join(text.split())
    return line if len(line) <= width else line[: width - 1] + "…"


def print_result(text: str, end: str = "\n") -> None:
    """Prints a task's text: unchanged to a pipe or a file, escaped to a terminal. Adds `end` if it is missing."""
    print(printable(text) if sys.stdout.isatty() else text, end="" if text.endswith(end) else end, flush=True)


def print_json(value: object) -> None:
    """Prints one line of JSON. `value` may hold dataclasses, pydantic models, enums and paths."""
    print(json.dumps(value, default=to_jsonable_python), flush=True)


def note(message: str) -> None:
    """Prints one line to stderr, for the person at the terminal."""
    print(one_line(message), file=sys.stderr, flush=True)


def warn_of_no_worker() -> None:
    note("No worker is alive: tasks wait until `dispatcher worker` is started.")


def print_answer(options: Options, value: object, line: str) -> None:
    """Prints `value` with --json, and otherwise `line`."""
    if options.json:
        print_json(value)
    else:
        print(one_line(line), flush=True)


def print_task(options: Options, task: Task, line: str | None = None) -> None:
    print_answer(options, task, line or f"{task.id} {outcome(task)}")


async def print_outcome(options: Options, client: Dispatcher, task: Task, **more: object) -> None:
    """Prints an ended task's result, or with --json the task, its result and `more`. Raises if it did not complete."""
    if options.json and task.error:
        print_json(asdict(task) | {"result": None, **more})
    result = await client.result(task)
    if options.json:
        print_json(asdict(task) | {"result": result, **more})
    else:
        print_result(result)


def print_list(
    options: Options, values: Sequence[object], header: Sequence[str], rows: Iterable[Sequence[object]], if_empty: str
) -> None:
    """Prints `values` with --json, and otherwise their `rows` as a table."""
    if options.json:
        print_json(values)
    elif values:
        print(table(rows, header))
    else:
        note(if_empty)


async def warn_if_stranded(client: Dispatcher, *tasks: Task) -> None:
    """Says why no worker can run these tasks, if any of them waits for that reason."""
    if stranded := {task.subagent for task in tasks if task.waiting_on == "no_worker"}:
        status = await client.status()
        if not status.workers:
            warn_of_no_worker()
        for unserved in status.unserved:
            if unserved.subagent in stranded:
                note(f"It waits, because {unserved}")


def table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> str:
    """Aligns columns. A row is one line and is never cut, so that an id can be copied and `grep` works."""
    lines = [["-" if cell is None else one_line(str(cell)) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)).rstrip()
        for line in lines
    )


def _width(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)
