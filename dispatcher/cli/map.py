"""`dispatcher map`: one batch over files or items, with its results in a file that a rerun resumes from."""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from dispatcher import Dispatcher
from dispatcher.cli.connect import connect
from dispatcher.cli.frame import Options, command
from dispatcher.cli.map_output import OutputFile, own_files
from dispatcher.cli.map_progress import Display
from dispatcher.cli.map_sources import Format, find_files, read_data, read_items
from dispatcher.cli.printing import note, print_json
from dispatcher.cli.wording import shorten
from dispatcher.client.batch_feed import Feed
from dispatcher.client.batches import DEFAULT_CONCURRENCY
from dispatcher.client.inputs import find_sources
from dispatcher.client.tasks import new_id
from dispatcher.config import subagent_id
from dispatcher.errors import BudgetExceededError, DispatchError, InvalidInputError, NotFoundError, UnavailableError
from dispatcher.limits import MAX_INPUTS
from dispatcher.pipeline import Item, Stage, parse_stages
from dispatcher.types import TaskError

_LOOK_SECONDS = 0.25
_GATHER_SECONDS = 0.02  # steps that end close together are read in one call
_STOP_SECONDS = 5
_SHOWN_ERRORS = 5


def _option(metavar: str, text: str, *names: str, **checks: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, **checks)


@command
async def map_items(
    options: Options,
    subagent: Annotated[str, typer.Argument(help="Who works on each item.")],
    files: Annotated[list[str] | None, typer.Argument(metavar="[FILE]...", help="Files, folders or globs.")] = None,
    *,
    out: Annotated[Path, _option("FILE", "The results, as JSON Lines in input order.")],
    items: Annotated[Path | None, _option("FILE", "Items as .jsonl, .json, .csv or plain lines; - is stdin.")] = None,
    form: Annotated[Format | None, typer.Option("--format", help="Of --items, if its extension does not say.")] = None,
    prompt: Annotated[str, _option("TEXT", "What to do; it may use {item} and {item.FIELD}.", "--prompt", "-p")] = "",
    schema: Annotated[Path | None, _option("FILE", "A JSON Schema for the answer to --prompt.")] = None,
    then: Annotated[list[str] | None, _option("SUBAGENT[:PROMPT]", "A further stage. Repeat it for more.")] = None,
    stages: Annotated[Path | None, _option("FILE", "A YAML list of stages: name, subagent, prompt, schema.")] = None,
    batch_size: Annotated[int, _option("N", "Files for each task.", min=1, max=MAX_INPUTS)] = 1,
    concurrency: Annotated[int, _option("N", "Items under way at once.", min=1)] = DEFAULT_CONCURRENCY,
    budget: Annotated[float | None, _option("USD", "The most that this run may spend.", min=0)] = None,
    parent: Annotated[str | None, _option("ID", "The request to charge. Default: a new one.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do everything again.")] = False,
) -> None:
    """Run a subagent on many files or items. A rerun does only what is missing, failed or changed."""
    if bool(files) == bool(items):
        raise InvalidInputError("give either files or --items FILE")
    if items and batch_size > 1:
        raise InvalidInputError("--batch-size groups files, and does not apply to --items")
    if stages and (prompt or schema):
        raise InvalidInputError("with --stages, the prompts and schemas belong in that file")
    pipeline = _stages(subagent, prompt, schema, stages, then or [])
    given = read_items(items, form) if items else _file_items(find_files(files or [], own_files(out)), batch_size)

    with OutputFile(out, _with_sources(given), pipeline, fresh=fresh) as output, Display(output) as display:
        job = _Job(output, display, concurrency, budget, parent)
        try:
            if output.batch or output.unfinished():
                async with connect(options, start=True, needs=[str(stage.subagent) for stage in pipeline]) as client:
                    await job.run(client, fresh=fresh)
        except asyncio.CancelledError:
            display.finish(f"interrupted; the same command does the rest of {out}")
            raise
        _report(job, out, as_json=options.json)
    if output.done < len(output.items):
        raise typer.Exit(1)


def _stages(subagent: str, prompt: str, schema: Path | None, file: Path | None, then: list[str]) -> list[Stage]:
    if file:
        listed = read_data(file)
        try:
            stages = parse_stages(listed)
        except InvalidInputError as error:
            raise InvalidInputError(f"{file}: {error}") from None
    else:
        stages, then = [], [f"{subagent}:{prompt}", *then]
    for text in then:
        name, _, asked = text.partition(":")
        name = subagent_id(name)
        taken = any(stage.name == name for stage in stages)
        stages.append(Stage(f"{name}-{len(stages) + 1}" if taken else name, name, asked.strip()))
    if schema:
        stages[0] = replace(stages[0], schema=read_data(schema))
    return [replace(stage, subagent=subagent_id(stage.subagent or subagent)) for stage in parse_stages(stages)]


def _file_items(files: list[str], size: int) -> list[Item]:
    if size == 1:
        return [Item(file, [file]) for file in files]
    files = sorted(files, key=lambda file: Path(file).parent)  # the files of one folder belong together
    return [Item(group, group) for group in (files[start : start + size] for start in range(0, len(files), size))]


def _with_sources(given: list[Any]) -> list[Item]:
    """Hashes each input once, for the output file and the batch alike."""
    items = []
    for index, each in enumerate(given):
        try:
            item = Item.of(each)
            items.append(replace(item, inputs=find_sources(item.inputs)) if item.inputs else replace(item, inputs=None))
        except InvalidInputError as error:
            raise InvalidInputError(f"item {index}: {error} (`inputs` and `cwd` name an item's files)") from None
    return items


class _Job:
    def __init__(
        self, output: OutputFile, display: Display, concurrency: int, budget: float | None, parent: str | None
    ) -> None:
        self.output, self.display = output, display
        self.ending: TaskError | None = None
        self._concurrency, self._budget = concurrency, budget
        self._parent = parent or (output.batch["parent"] if output.batch else f"map-{new_id()[:10]}")

    async def run(self, client: Dispatcher, *, fresh: bool) -> None:
        output = self.output
        if self._budget is not None:
            await client.set_budget(self._parent, cost=self._budget)
        # A run that was killed left its batch running, and that has been paid for.
        if left := output.batch:
            with suppress(NotFoundError):
                if left["job"] == output.job and not fresh:
                    await self._follow(client, left["id"], left["indexes"])
                else:
                    await client.cancel(left["id"])
            output.note_batch(None)
        if todo := output.unfinished():
            output.errors.clear()
            batch_id, indexes = new_id(), list(todo)
            output.note_batch({"id": batch_id, "parent": self._parent, "job": output.job, "indexes": indexes})
            try:
                await client.start_batch(
                    todo.values(),
                    output.stages,
                    parent=self._parent,
                    task_id=batch_id,
                    max_concurrency=self._concurrency,
                    description=f"map to {shorten(output.path.name)}",
                )
            except DispatchError as error:
                if not isinstance(error, UnavailableError):
                    output.note_batch(None)
                raise
            await self._follow(client, batch_id, indexes)

    async def _follow(self, client: Dispatcher, batch_id: str, indexes: list[int]) -> None:
        feed = await Feed.open(client.store, batch_id)
        try:
            with client.store.signals.watch("steps", batch_id) as watch:
                while await self._record(feed, indexes):
                    self.output.save_if_due()
                    await self.display.update(client, feed.batch)
                    await asyncio.sleep(_GATHER_SECONDS)
                    await watch.changed(_LOOK_SECONDS)
        except asyncio.CancelledError:
            with suppress(DispatchError, TimeoutError):
                async with asyncio.timeout(_STOP_SECONDS):
                    await client.cancel(batch_id)
                    await self._record(await Feed.open(client.store, batch_id), indexes)
                    self.output.note_batch(None)
                    self.display.usage = await client.usage(feed.batch.request)
            raise
        self.output.note_batch(None)
        self.ending, self.display.usage = feed.batch.error, await client.usage(feed.batch.request)

    async def _record(self, feed: Feed, indexes: list[int]) -> bool:
        """Writes down the steps that have ended, and says whether the batch goes on."""
        async for step in feed.read(mark_read=True):
            if step.state == "completed":
                self.output.add_output(indexes[step.item], step.stage, await feed.output(step))
            elif step.code != "parent_ended":
                self.output.add_error(indexes[step.item], step.stage, step.code, step.message)
        return not feed.batch.ended


def _report(job: _Job, out: Path, *, as_json: bool) -> None:
    output, total = job.output, len(job.output.items)
    job.display.finish(f"results are in {out}")
    first: dict[str, int] = {}
    counts = Counter(error["message"] for error in output.errors.values())
    for index, error in sorted(output.errors.items()):
        first.setdefault(error["message"], index)
    for message, count in counts.most_common(_SHOWN_ERRORS):
        value = output.items[first[message]].value
        label = shorten(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        others = f" and {count - 1:,} more" if count > 1 else ""
        note(f"{label}{others} failed at {output.errors[first[message]]['stage']}: {shorten(message or '', 300)}")
    if job.ending and job.ending.code != "items_failed":
        note(f"stopped: {job.ending.message}")
    if output.done < total:
        spent = job.ending and job.ending.code == BudgetExceededError.code
        note(f"run it again{' with a higher budget' if spent else ''} to do the other {total - output.done:,}")
    elif not job.display.usage:
        note("everything was done already; --fresh does it again")
    if as_json:
        cost = job.display.usage.cost if job.display.usage else 0
        print_json({"out": str(out), "total": total, "done": output.done, "failed": len(output.errors), "cost": cost})
