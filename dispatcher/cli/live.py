"""Draws the views that a terminal redraws: a task's text, the planner's tree and `status --watch`.

It imports rich, which is slow, so a command imports this module only when it draws.
"""

from __future__ import annotations

import asyncio
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Self

from rich.cells import cell_len, set_cell_size
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from dispatcher import Dispatcher
from dispatcher.cli.printing import (
    branch,
    cost_of_limit,
    cost_text,
    duration,
    note,
    outcome,
    run_time,
    shorten,
    table,
    title,
)
from dispatcher.config.values import NO_LIMIT
from dispatcher.errors import UnavailableError
from dispatcher.monitoring.overview import Overview, TreeRow, read_overview
from dispatcher.results.transcript import StreamEvent
from dispatcher.support.text import one_line, printable
from dispatcher.support.waits import first_of
from dispatcher.types import RequestUsage, Task, TeamStatus

_FRAME_SECONDS = 0.05
_KEPT_CHARS = 20_000  # more than a screen
REFRESH_SECONDS = 0.5
_CHILDREN_READ = 100
_CHILD_ROWS = 10
_COLOURS = {"running": "cyan", "completed": "green", "error": "red", "timeout": "red", "cancelled": "yellow"}
_CLEAR_SCREEN = "\x1b[H\x1b[J"
_COUNTS = {"input_tokens": "tokens in", "output_tokens": "tokens out", "sessions": "sessions"}
_MIN_REQUEST_LINES = 4  # a few requests with their tasks are of more use than many bare headings

Block = list[str]  # the lines of one table, or of one request with its tasks


class Screen(Console):
    """A console that redraws one picture, and can erase it without a trace."""

    is_paused = False
    _picture: Live | None = None

    def draw(self, picture: RenderableType) -> None:
        if self.is_paused:
            return
        if not self._picture:
            self._picture = Live(console=self, auto_refresh=False, transient=True, redirect_stdout=False)
            self._picture.start()
        self._picture.update(picture, refresh=True)

    def erase(self) -> None:
        if self._picture:
            self._picture.stop()
            self._picture = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Erases the picture and stops drawing, while the terminal is used to ask a question."""
        self.erase()
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False


class LiveText:
    """Follows a task's stream, and keeps the end of its text and the tool that it is using."""

    def __init__(self, client: Dispatcher, task: Task | str) -> None:
        self._client, self._task = client, task
        self._text = self._tool = ""
        self._ended = False
        self._changed = asyncio.Event()

    async def follow(self, redraw: Callable[[], None]) -> None:
        """Calls `redraw` after each change, at most once a frame, until the task ends."""

        async def draw() -> None:
            while await self._changed.wait() and not self._ended:
                self._changed.clear()
                redraw()
                await asyncio.sleep(_FRAME_SECONDS)

        await first_of(self._read(), draw(), seconds=None)

    def lines(self, console: Console, height: int) -> list[Text]:
        lines = list(Text(printable(self._text[-console.width * height :])).wrap(console, console.width))
        tool = [Text(one_line(shorten(self._tool, console.width)), "dim")] if self._tool else []
        return [*(lines if self._text else ()), *tool][-height:]

    async def _read(self) -> None:
        last = None
        while True:
            with suppress(UnavailableError):  # the task goes on through an outage of Redis, so keep trying
                async for event in self._client.stream(self._task, after=last):
                    last = event.id
                    self._take(event)
                return

    def _take(self, event: StreamEvent) -> None:
        if event.kind == "text":
            self._text, self._tool = (self._text + event.text)[-_KEPT_CHARS:], ""
        elif event.kind == "reset":
            self._text = ""
        elif event.kind == "tool_call":
            self._tool = f"{event.name} {event.text}"
        if event.kind == "end":  # the result is about to be printed, so the last text needs no frame
            self._ended = True
        self._changed.set()


async def show_text(client: Dispatcher, task: Task, screen: Screen) -> None:
    """Shows the task's text until it ends, and then erases it. A terminal that cannot redraw is shown nothing."""
    text = LiveText(client, task)

    def redraw() -> None:
        if screen.is_interactive:
            screen.draw(Text("\n").join(text.lines(screen, max(screen.height - 2, 1))))

    try:
        await text.follow(redraw)
    finally:
        screen.erase()


class TreeView:
    """Shows the planner's tree of tasks while it runs: redrawn on a terminal, and a line for each change in a log."""

    def __init__(self, client: Dispatcher, task_id: str) -> None:
        self._client = client
        self._task_id = task_id
        self._screen = Screen(stderr=True)
        self.paused = self._screen.paused
        self._text = LiveText(client, task_id)
        self._tree: list[Text] = []
        self._logged: dict[str, bool] = {}  # whether each child had ended when it was last reported

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        self._screen.erase()
        if not failure:
            await self._draw(last=True)

    async def follow(self) -> None:
        text = [self._text.follow(self._redraw)] if self._screen.is_interactive else []
        await first_of(self._follow_tree(), *text, seconds=None)

    async def _follow_tree(self) -> None:
        while True:
            with suppress(UnavailableError):  # the planner goes on through an outage of Redis, so keep trying
                await self._draw()
            await asyncio.sleep(REFRESH_SECONDS)

    async def _draw(self, *, last: bool = False) -> None:
        if not self._screen.is_interactive:
            await self._log_changes()
            return
        planner = await self._client.get(self._task_id)
        lines = await self._branch(planner, "", "", max(self._screen.height - 3, 1))
        used = await self._client.usage(planner.request)
        spent = Text(f"{used.input_tokens + used.output_tokens:,} tokens, {cost_text(used)}", "dim")
        if last:
            self._screen.print(Text("\n").join(lines), no_wrap=True, overflow="ellipsis")
        else:
            self._tree = [*lines, spent]
            self._redraw()

    def _redraw(self) -> None:
        """Draws the tree, and below it as much of the planner's own text as fits."""
        text = self._text.lines(self._screen, max(self._screen.height - len(self._tree) - 1, 1))
        self._screen.draw(Text("\n", no_wrap=True, overflow="ellipsis").join([*self._tree, *text]))

    async def _branch(self, task: Task, own: str, below: str, room: int) -> list[Text]:
        """Returns at most `room` lines for a task and its descendants. `own` and `below` are `branch`'s prefixes.

        Live children are chosen before ended ones, and an ended child's own children are left out.
        """
        lines = [Text.assemble((own, "dim"), _tree_line(task))]
        if room < 2 or (task.ended and own):
            return lines
        children = await self._client.children(task.id, limit=_CHILDREN_READ)
        wanted = sorted(children, key=lambda child: (child.ended, child.state == "pending", -child.sequence))
        rows = min(_CHILD_ROWS, room - 1)
        shown = sorted(wanted if len(wanted) <= rows else wanted[: rows - 1], key=lambda child: child.sequence)
        if len(children) > len(shown):
            lines.append(Text(f"{below}├─ …", "dim"))
        for number, child in enumerate(shown, 1):
            joint, rail = branch(last=number == len(shown))
            lines += await self._branch(child, below + joint, below + rail, room - len(lines) - (len(shown) - number))
        return lines

    async def _log_changes(self) -> None:
        for child in await self._client.children(self._task_id, limit=_CHILDREN_READ):
            if self._logged.get(child.id) != child.ended and not self._screen.is_paused:
                self._logged[child.id] = child.ended
                note(_tree_line(child).plain)


def _tree_line(task: Task) -> Text:
    doing = task.activity and not task.ended and (task.activity.last_output or task.activity.last_tool)
    parts = [
        ((task.subagent or task.member or "task").removeprefix("@"), "bold"),
        (title(task), ""),
        (shorten(outcome(task)) + _items_done(task), _COLOURS.get(task.state, "")),
        (run_time(task), "dim"),
        (doing and shorten(doing[-60:]), "dim"),
    ]
    return Text("  ").join(Text(one_line(text), style) for text, style in parts if text)


def _items_done(task: Task) -> str:
    """Words a batch's progress, to follow its state. Any other task has none."""
    if not (items := task.items):
        return ""
    return f", {items.done:,}/{items.total:,} done" + (f", {items.failed:,} failed" if items.failed else "")


async def draw_status(client: Dispatcher, status: list[str], now: int) -> None:
    """Draws one frame of `status --watch` below the sections of plain `status`, cut to fit if this is a terminal."""
    overview = await read_overview(client)
    summary, *tables = (part.split("\n") for part in status)
    if overview.teams:
        tables.append(table(map(_team_row, overview.teams), ("TEAM", "WORKING", "OPEN TASKS", "MEMBERS")).split("\n"))
    requests = _request_blocks(overview, now) or [["No tasks yet."]]
    if not sys.stdout.isatty():
        print("\n".join(_fit(summary, tables, requests, sys.maxsize)), end="\n\n", flush=True)
        return
    width, height = shutil.get_terminal_size()
    lines = _fit(summary, tables, requests, height - 1)  # the last row is left for the cursor
    cropped = (set_cell_size(line, width - 1) + "…" if cell_len(line) > width else line for line in lines)
    print(_CLEAR_SCREEN + "\n".join(cropped), flush=True)


def _fit(summary: Block, tables: list[Block], requests: list[Block], height: int) -> list[str]:
    """Fits the blocks into `height` lines. The tables are cut first, until the requests have half of the room."""
    room = height - len(summary) - len(tables) - 1
    most = max(_lines_each(tables, room - min(sum(map(len, requests)), room // 2)), 2)
    lines = [*summary, *(line for block in tables for line in ("", *_cut(block, most))), ""]
    room = height - len(lines)
    most = max(_lines_each(requests, room), _MIN_REQUEST_LINES)
    for index, block in enumerate(requests):
        left = height - len(lines) - (index < len(requests) - 1)  # keep a line to say how many are left out
        if left < min(len(block), 2):
            lines.append(f"… {len(requests) - index} more of the requests")
            break
        lines += _cut(block, min(most, left))
    return lines[:height]


def _lines_each(blocks: list[Block], room: int) -> int:
    """Finds the most lines that each block may have, for all of them to fit in `room`."""
    most = max(map(len, blocks), default=0)
    while most > 0 and sum(min(len(block), most) for block in blocks) > room:
        most -= 1
    return most


def _cut(block: Block, most: int) -> Block:
    return block if len(block) <= most else [*block[: most - 1], f"  … {len(block) - most + 1} more lines"]


def _request_blocks(overview: Overview, now: int) -> list[Block]:
    # One table for all, so that the columns line up.
    rows = iter(table(_task_row(row, now) for tree in overview.trees for row in tree).split("\n"))
    blocks = []
    for request, tree in zip(overview.requests, overview.trees, strict=True):
        block = [one_line(_request_heading(request))]
        if request.exhausted:
            block.append(f"  Budget spent: {one_line(request.exhausted)}")
        block += islice(rows, len(tree))
        if (unseen := request.live_tasks - sum(not row.task.ended for row in tree)) > 0:
            block.append(f"  and {unseen:,} more live")
        blocks.append(block)
    return blocks


def _request_heading(request: RequestUsage) -> str:
    limits = request.limits
    spent = [cost_of_limit(request, limits.cost)]
    for name, unit in _COUNTS.items():
        if (limit := getattr(limits, name)) is not None and limit < NO_LIMIT:
            spent.append(f"{getattr(request, name):,} of {limit:,} {unit}")
    live = f"{request.live_tasks:,} live" if request.live_tasks else "idle"
    return f"{shorten(request.parent, 40)}  {live}  {', '.join(spent)}"


def _task_row(row: TreeRow, now: int) -> tuple[str, ...]:
    """Returns a task's cells, the most important first, since a narrow terminal cuts off the end."""
    task = row.task
    who = (task.member or task.subagent or "board").removeprefix("@")
    return (
        "  " * (row.depth + 1) + shorten(who, 16),
        shorten(outcome(task) + _items_done(task)),
        duration((task.ended_at or now) - (task.started_at or task.created_at)),
        cost_text(task.usage) if task.usage.cost or task.usage.unconfirmed_cost or task.usage.unpriced_tokens else "",
        title(task, 30),
        task.id,
    )


def _team_row(team: TeamStatus) -> tuple[object, ...]:
    cap = f"/{team.max_concurrent_members}" if team.max_concurrent_members else ""
    members = ", ".join(f"{member.name} ({member.state})" for member in team.members)
    return team.name, f"{team.working}{cap}", team.live_tasks, members
