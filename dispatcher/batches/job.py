"""What a call of `map` asks for, and what it reports. map.py runs it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from dispatcher.batches.batch import ItemError, ItemOptions, Limit
from dispatcher.batches.estimate import DEFAULT_SAMPLE_SIZE, Estimate
from dispatcher.batches.items import attach, read_items
from dispatcher.batches.output import OutputFile
from dispatcher.batches.stages import Stage, Stages, parse_stages
from dispatcher.batches.tables import has_doubtful_points
from dispatcher.errors import ConflictError, InvalidInputError, refuse_unknown
from dispatcher.names import subagent_id
from dispatcher.support.text import read_duration
from dispatcher.types import RequestUsage, Savings, TaskError

_LONGEST_DEADLINE = timedelta(days=365)


class MapChoices(ItemOptions, total=False):
    """The options of `map` that any caller may give, over HTTP too."""

    prompt: Annotated[str, "What to do; it may use {item} and {item.FIELD}."]
    parent: Annotated[str | None, "The request to charge. By default, a new one."]
    retry: Annotated[str | list[str] | None, "Redo only the failures with these codes."]
    by: Annotated[str | timedelta | None, "Be done within this time, such as 6h, in the cheapest way."]
    estimate: Annotated[bool, "Run only a sample, and estimate the rest."]
    sample_size: Annotated[int, "Items in that sample."]
    seed: Annotated[int | None, "Makes the sample the same each time."]
    format: Annotated[str | None, "Of an items file, if its extension does not say."]
    header: Annotated[bool | None, "Whether a table's first row names its columns."]
    quotes: Annotated[bool | None, "Whether double quotes enclose a table's cells."]
    sheet: Annotated[str | None, "The sheet of a spreadsheet."]
    results: Annotated[bool, "With false, the report lists no results or errors, and so stays small."]


class MapOptions(MapChoices, total=False):
    schema: Mapping[str, Any] | None  # for the answer to `prompt`
    stages: Stages | None  # instead of `prompt` and `schema`; the subagent does the stages that name none
    budget: float | None  # this and the next three are the request's own limits, which override the settings
    max_input_tokens: int | None
    max_output_tokens: int | None
    max_sessions: int | None
    patches: str | os.PathLike[str] | None  # the folder that gets a file for each patch
    branches: str | None  # each patch becomes a branch with this prefix, in the repository that `root` is in
    on_progress: Callable[[MapProgress], object] | None
    on_notice: Callable[[str], object] | None  # by default, notices are logged


@dataclass(frozen=True, slots=True)
class MapProgress:
    total: int
    done: int  # in this run or an earlier one
    failed: int  # in this run
    left: int  # of the items that this run is to do
    usage: RequestUsage
    waiting_on: Limit | None  # the limit that keeps it from going faster
    batched: int = 0  # calls that are in providers' batches
    over_budget: int = 0  # items that a budget has stopped in this run, which do not count as failed


@dataclass(frozen=True, slots=True)
class MapReport:
    """The state of the output file after a run. `results` has each item's last output, in input order, or None."""

    out: str
    total: int
    done: int
    failed: int
    cost: float  # of this run
    usage: RequestUsage | None = field(repr=False)  # of the whole job; None if there was nothing to do
    stopped: TaskError | None  # why the run ended before it had tried every item
    estimate: Estimate | None
    notices: list[str]
    results: list[Any] = field(repr=False)
    errors: list[ItemError] = field(repr=False)
    saved: Savings | None = None  # in this run; None inside a task, whose request's usage has it
    over_budget: int = 0  # items that a budget stopped or refused; `errors` lists them, but they do not count as failed

    @property
    def ok(self) -> bool:
        return self.done == self.total


class MapJob:
    """What a call of `map` asks for, read and checked before anything is paid for. Making one blocks on the disk."""

    def __init__(
        self, subagent: str, items: Iterable[Any] | os.PathLike[str], out: Path, options: MapOptions, root: Path
    ) -> None:
        refuse_unknown(options, MapOptions.__optional_keys__)
        self.options, self.root = options, root
        for name in ("parent", "tenant"):
            if options.get(name) == "":  # as from an unset shell variable, and the job would escape that budget
                raise InvalidInputError(f"the {name} is empty: give its name, or leave it out")
        retry = options.get("retry") or ()
        self.retry = {retry} if isinstance(retry, str) else set(retry)
        self.sample_size = options.get("sample_size", DEFAULT_SAMPLE_SIZE)
        if not isinstance(self.sample_size, int) or self.sample_size < 1:
            raise InvalidInputError("sample_size must be a whole number from 1")
        if options.get("fresh") and (options.get("keep") or retry):
            raise InvalidInputError("--fresh does everything again, so it goes with neither --keep nor --retry")
        self.by_ms = None if (by := options.get("by")) is None else _milliseconds(by)
        stages = stages_of(subagent, options)
        if isinstance(items, str):
            raise InvalidInputError(f"items must be a list, or the Path of an items file, as in Path({items[:40]!r})")
        self.notes: list[str] = []  # on how a table was understood
        is_file = isinstance(items, os.PathLike)
        if isinstance(items, os.PathLike):
            table = {"header": options.get("header"), "quotes": options.get("quotes")}
            items = read_items(items, options.get("format"), **table, sheet=options.get("sheet"), notes=self.notes)
        attached = attach(items, root, options.get("input_field"), options.get("cwd_field"))
        self.output = OutputFile(out, attached, stages, fresh=options.get("fresh", False))
        self.decimal_commas = is_file and has_doubtful_points(row.item.value for row in self.output.rows)
        self.subagents = [str(stage.subagent) for stage in stages]
        self.has_own_stack = False

    @property
    def needs_lasting_queue(self) -> bool:
        """Says whether it may send providers' batches, or has to go on with the queue of an earlier run's stack."""
        return self.by_ms is not None or (self.output.needs_queue and self.output.disk.queue.exists())

    @contextmanager
    def own_queue(self, *, is_used: bool) -> Iterator[Path | None]:
        """Yields the folder for the queue of the job's own stack, or None. It stays for as long as a rerun needs it."""
        output, folder, self.has_own_stack = self.output, self.output.disk.queue, is_used
        if is_used:
            if not output.needs_queue:
                shutil.rmtree(folder, ignore_errors=True)
        elif output.batches and folder.exists() and not (output.fresh or self.options.get("keep")):
            raise ConflictError(
                f"a run on a stack of its own was killed, and {folder.name} may have results that {output.disk.shown} "
                "lacks. Repeat that run with no fleet to collect them, or pass --keep to do without"
            )
        try:
            yield folder if is_used else None
        finally:
            if not output.needs_queue:
                shutil.rmtree(folder, ignore_errors=True)


def _milliseconds(by: object) -> int:
    """Reads a deadline such as 6h, 1.5d or 1h30m."""
    length = read_duration(by) if isinstance(by, str) else by
    if not (isinstance(length, timedelta) and timedelta() < length <= _LONGEST_DEADLINE):
        raise InvalidInputError(f"--by takes a time of up to a year, such as 6h, 90m or 2d, and not {by!r:.40}")
    return round(length.total_seconds() * 1000)


def stages_of(subagent: str, options: Mapping[str, Any]) -> list[Stage]:
    """Returns the option `stages`, or else one stage with the options `prompt` and `schema`."""
    prompt, schema = options.get("prompt") or "", options.get("schema")
    stages: Sequence[Any] | None = options.get("stages")
    if stages is None:
        stages = [{"name": subagent_id(subagent), "prompt": prompt.strip(), "schema": schema}]
    elif prompt or schema is not None:
        raise InvalidInputError("with stages, the prompts and schemas belong in those")
    return [replace(stage, subagent=subagent_id(stage.subagent or subagent)) for stage in parse_stages(stages)]
