"""How far `dispatcher map` is: a bar on a terminal, and elsewhere a plain line now and then."""

from __future__ import annotations

import sys
import time
from collections import deque
from typing import TYPE_CHECKING, Self

from dispatcher import Dispatcher
from dispatcher.cli.map_output import OutputFile
from dispatcher.cli.printing import note
from dispatcher.cli.wording import REASONS, dollars, duration
from dispatcher.client.batches import Limit
from dispatcher.types import RequestUsage, Task

if TYPE_CHECKING:
    from rich.live import Live

_LOOK_SECONDS = 0.25
_LINE_SECONDS = 5
_RATE_LOOKS = 240  # the rate is that of the last minute or so
_LIMITS: dict[Limit, str] = {
    "max_concurrency": "limited by --concurrency",
    "parent_cap": "limited by maxActivePerParent",
    "model_full": "limited by maxConcurrent",
    "queue_full": "limited by maxQueueDepth",
    "worker": "limited by the workers' --max-jobs",
}


class Display:
    def __init__(self, output: OutputFile) -> None:
        self.usage: RequestUsage | None = None
        self._output = output
        self._limit: Limit | None = None
        self._looks: deque[tuple[float, int]] = deque(maxlen=_RATE_LOOKS)  # when, and how many items were over
        self._started = self._printed = time.monotonic()
        self._live: Live | None = None

    def __enter__(self) -> Self:
        output = self._output
        if output.done:
            note(f"{output.done:,} of {len(output.items):,} items are done already")
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()
            self._live = None

    async def update(self, client: Dispatcher, batch: Task) -> None:
        now = time.monotonic()
        if self._looks and now - self._looks[-1][0] < _LOOK_SECONDS:
            return
        self._looks.append((now, self._over()))
        on_terminal = sys.stderr.isatty()
        if on_terminal or now - self._printed >= _LINE_SECONDS:
            self._printed = now
            self.usage = await client.usage(batch.request)
            self._limit = (await client.batch(batch.id, results=False)).waiting_on
            if on_terminal:
                self._draw()
            else:
                note(", ".join([*self._counts(), *self._pace(), *self._spend(), *self._binding()]))

    def finish(self, message: str) -> None:
        self.__exit__()
        output = self._output
        if output.discarded:
            note(f"{output.discarded:,} earlier outputs no longer apply; {output.backup.name} keeps the file as it was")
        elapsed = duration(int((time.monotonic() - self._started) * 1000))
        note(f"{', '.join([*self._counts(), *self._spend()])} in {elapsed}; {message}")

    def _draw(self) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        bar = ProgressBar(total=len(self._output.items), completed=self._over(), width=60)
        lines = (
            "\n" + ", ".join([*self._counts(), *self._pace()]) + "\n" + ", ".join([*self._spend(), *self._binding()])
        )
        if not self._live:
            self._live = Live(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False)
            self._live.start()
        self._live.update(Group(bar, Text(lines)), refresh=True)

    def _over(self) -> int:
        return self._output.done + len(self._output.errors)

    def _counts(self) -> list[str]:
        failed = len(self._output.errors)
        return [f"{self._output.done:,}/{len(self._output.items):,} done", *([f"{failed:,} failed"] if failed else [])]

    def _pace(self) -> list[str]:
        (then, before), (now, over) = self._looks[0], self._looks[-1]
        if over <= before:
            return []
        rate = (over - before) / (now - then)
        left = duration(int((len(self._output.items) - over) / rate * 1000))
        return [f"{rate:,.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min", f"{left} left"]

    def _spend(self) -> list[str]:
        if not (usage := self.usage):
            return []
        limits = usage.limits
        parts = [dollars(usage.cost) + ("" if limits.cost is None else f" of {dollars(limits.cost)}") + " spent"]
        for name in ("input_tokens", "output_tokens", "sessions"):
            if (limit := getattr(limits, name)) is not None:
                parts.append(f"{getattr(usage, name):,} of {limit:,} {name.replace('_', ' ')}")
        return parts

    def _binding(self) -> list[str]:
        waits: dict[Limit, str] = {limit: f"waiting on {reason}" for limit, reason in REASONS.items()}
        return [(waits | _LIMITS)[self._limit]] if self._limit else []
