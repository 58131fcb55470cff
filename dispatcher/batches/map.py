"""Runs `map`: does what the output file lacks, and writes each step to that file as it ends.

The items go through Redis as a chain of batches, called pages. The next page starts before the last has ended, and
they share one concurrency. A page is deleted once its steps are on disk, so a job of any size needs the same memory.
"""

from __future__ import annotations

import asyncio
import logging
import os
import re
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any, cast

from dispatcher.batches import BatchClient, routes_of
from dispatcher.batches.batch import BatchOptions, BatchSpec, ItemError, ItemOptions, Step, StepFeed, stop_steps
from dispatcher.batches.estimate import AMOUNTS, Estimate, LimitWarnings, Predictor, Sizes
from dispatcher.batches.job import MapJob, MapOptions, MapProgress, MapReport
from dispatcher.batches.output import Failure, Row, StageOutput
from dispatcher.batches.patches import Patches
from dispatcher.batches.resume import LiveVersions
from dispatcher.errors import (
    BudgetExceededError,
    ConfigError,
    ConflictError,
    DispatchError,
    InvalidInputError,
    NotFoundError,
    UnavailableError,
)
from dispatcher.limits import MAX_INPUTS, MAX_ITEMS, MIB
from dispatcher.results.notices import MODEL_NOT_FOUND, advice_on, describe_outage, needs_operator
from dispatcher.support.text import nanos, new_id, text_or_json
from dispatcher.support.waits import best_effort
from dispatcher.types import NANOS_PER_DOLLAR, PeriodUsage, RequestUsage, Savings, Status, Task, TaskError, Usage

log = logging.getLogger("dispatcher.map")

# As a code for `retry`, this selects the outputs of another prompt, or of another version of the subagent.
CHANGED = "changed"
_CHOICES = f"--keep to keep them, --retry {CHANGED} to redo those, or --fresh to redo everything"
_CHECK_SECONDS = 0.25
_GATHER_SECONDS = 0.02  # steps that end this close together are read in one call
_WAITING_SECONDS = 2  # between two tries to start a page while a day or month is spent
PAGE_ITEMS = 2500  # a page has this many items, or as many as the concurrency if that is more
KEPT_ITEMS = 10_000  # the steps of the latest saved pages stay in Redis, for `show` and `retry`
_PAGE_BYTES, _KEPT_BYTES = 32 * MIB, 128 * MIB  # the same two bounds on the items' size
_BATCHED_PAGE_ITEMS = 25_000  # with a deadline, since each round at a provider's batch API can take hours
_MOST_SETUP_FAILURES = 10  # steps that fail for a wrong setting or model, at a stage where none has completed
_MOST_LIVE_PAGES = 16  # one slow item keeps its page live


async def run_map(
    connect: Callable[[MapJob], AbstractAsyncContextManager[BatchClient]],
    subagent: str,
    items: Iterable[Any] | os.PathLike[str],
    out: Path,
    options: MapOptions,
    root: Path,
) -> MapReport:
    """Runs `map` for a Python caller. The command line makes its `MapJob` before it connects, and then a `MapRun`."""
    try:
        job = await asyncio.to_thread(MapJob, subagent, items, out, options, root)
        with ExitStack() as exits:
            await asyncio.to_thread(exits.enter_context, job.output)
            async with connect(job) as client:
                return await MapRun(client, job, _as_keywords).run()
    except InvalidInputError as error:
        error.args = (_as_keywords(str(error)),)
        raise


def _as_keywords(message: str) -> str:
    """Rewrites the command line's options in a message as keyword arguments: --keep becomes keep=True."""
    message = re.sub(r"--(no-)?(fresh|keep|header|quotes)\b", lambda match: f"{match[2]}={not match[1]}", message)
    message = re.sub(r"--(retry|format) (changed|csv)\b", r"\1='\2'", message)
    names = r"by|out|branches|sheet|format|budget|retry|input-field|cwd-field|max-(?:input-|output-)tokens|max-sessions"
    return re.sub(rf"--({names})\b( (?=\d))?", lambda match: match[1].replace("-", "_") + "=" * bool(match[2]), message)


@dataclass(frozen=True, slots=True)
class _Page:
    feed: StepFeed
    indexes: list[int]  # the index that each of its items has in the job
    size: int  # of its items, in bytes


class MapRun:
    """One run of a job, whose output file must be open. Each notice passes through `reword`."""

    def __init__(self, client: BatchClient, job: MapJob, reword: Callable[[str], str] = str) -> None:
        self._client, self._job, self._reword = client, job, reword
        self._output, self._options = job.output, job.options
        folder, out = job.options.get("patches"), Path(job.output.disk.shown)
        spare, prefix = out.with_name(f"{out.stem}-patches"), job.options.get("branches")
        self._patches = Patches(client, Path(folder) if folder else None, spare, prefix, job.root)
        request, self._earlier = job.output.request, None  # `_earlier` is what the job's request has spent
        if request and not job.output.fresh and request["tenant"] == job.options.get("tenant"):
            own, self._earlier = request["parent"], request["spent"]
        else:
            left = next(iter(job.output.batches.values()), None)
            own = left["parent"] if left and not (request or job.output.fresh) else f"map-{new_id()[:10]}"
        self._parent: str = job.options.get("parent") or own
        self._cost_before, self._saved_before = 0.0, Savings()
        self._pages: list[_Page] = []  # the live ones
        self._saved_pages = deque[_Page]()  # the pages that are on disk, and not yet deleted from Redis
        self._todo: Iterator[Row] = iter(())
        self._next_page: list[Row] = []  # taken from `_todo`, and not started yet
        self._left = self._failed = self._over_budget = 0  # items of this run
        self._starts_at: float | None = None  # when the option `delay_ms` is over; None until a page has started
        self._began_at = 0  # by the clock of Redis, if there is a deadline
        self._is_ending = False  # whether no further page may start
        self._notices: list[str] = []
        self._predictor: Predictor | None = None  # None while the batch of a killed run is followed
        self._warnings: LimitWarnings | None = None
        self._down_models: set[str] = set()  # those whose outage a notice has reported
        self._noted_reserved = 0.0
        self._troubled: set[tuple[str, str]] = set()  # the name and state of each provider's batch that had a notice
        self._working_stages: set[int] = set()  # those of which a step has completed in this run
        self._setup_failures = Counter[int]()  # by stage
        self._wrong_setup: TaskError | None = None  # set once they show that every item would fail
        self._usage: RequestUsage | None = None
        self._stopped: TaskError | None = None

    async def run(self) -> MapReport:
        output = self._output
        self._notify(*self._job.notes, level=logging.INFO)
        if self._job.by_ms is not None:
            self._began_at = (await self._client.status()).now
        replaces = output.discarded or output.edited or output.reopened
        changed = await asyncio.to_thread(output.count_first_stages, lambda _, each: each.old_key)
        if replaces or (changed and not self._options.get("keep")):
            self._refuse_if_estimate()
        if changed and not self._was_told_what_to_keep:
            stage = f" of the stage {output.stages[min(changed)].name}" if len(output.stages) > 1 else ""
            raise ConflictError(
                f"{changed.total():,} of the results in {output.disk.shown} are out of date: the prompt, schema or "
                f"subagent{stage} has changed since. Pass {_CHOICES}"
            )
        await self._patches.prepare()
        versions = await self._check_versions()
        await self._pick_up()
        if self._job.has_own_stack:  # it starts paused, so that no page of a killed run goes on unless it is wanted
            await self._client.resume()
        if self._pages:
            await self._follow()
            versions = await self._check_versions()  # again, for the outputs which those pages have added
        is_wanted = self._choose_items(versions)
        if output.done:
            self._notify(f"{output.done:,} of {len(output.rows):,} items are done already", level=logging.INFO)
        estimate = await self._run_items(lambda: filter(is_wanted, output.unfinished()))
        await asyncio.to_thread(output.save)
        self._notify(*self._patches.summary(), level=logging.INFO)
        if output.is_mixed and not self._options.get("keep"):
            self._notify(f"the subagent changed during the run; --retry {CHANGED} redoes the results from before that")
        if output.discarded:
            self._notify(f"{output.disk.dropped.name} keeps {output.discarded:,} earlier outputs that no longer apply")
        if output.edited:
            self._notify(f"{output.disk.backup.name} keeps {output.disk.shown} as it was: it had been edited")
        results, errors = await asyncio.to_thread(self._results) if self._options.get("results", True) else ([], [])
        return MapReport(
            out=output.disk.shown,
            total=len(output.rows),
            done=output.done,
            failed=output.failed,
            over_budget=output.over_budget,
            cost=round(self._usage.cost - self._cost_before, 9) if self._usage else 0,
            saved=self._saved(),
            usage=self._usage,
            stopped=self._stopped,
            estimate=estimate,
            notices=self._notices,
            results=results,
            errors=errors,
        )

    def _saved(self) -> Savings:
        now, before = self._usage.saved if self._usage else self._saved_before, self._saved_before
        return Savings(round(now.cache - before.cache, 9), round(now.tier - before.tier, 9))

    def _results(self) -> tuple[list[Any], list[ItemError]]:
        results, errors = [], []
        for row in self._output.rows:
            results.append(row.outputs[-1].value if len(row.outputs) == len(self._output.stages) else None)
            if each := row.failure:
                code, message = each.code or "error", each.message or ""
                errors.append(ItemError(row.index, each.stage, code, message, each.task_id, each.answer))
        return results, errors

    def _notify(self, *notices: str, level: int = logging.WARNING) -> None:
        """Passes on each notice that has not been given before."""
        for notice in map(self._reword, notices):
            if notice in self._notices:
                continue
            self._notices.append(notice)
            if on_notice := self._options.get("on_notice"):
                on_notice(notice)
            else:
                log.log(level, "%s", notice)

    # Before the pages

    def _refuse_if_estimate(self) -> None:
        """Call this before a finished line is changed."""
        if self._options.get("estimate"):
            raise ConflictError(
                f"this would change finished lines of {self._output.disk.shown}, which an estimate never does; "
                "give it another --out"
            )

    @property
    def _was_told_what_to_keep(self) -> bool:
        return bool(self._options.get("keep") or self._output.fresh or CHANGED in self._job.retry)

    async def _check_versions(self) -> LiveVersions | None:
        """Raises if outputs are of another version, unless the caller has said what to do. None if there are none."""
        output = self._output
        if not +output.versions:
            return None
        versions = await LiveVersions.read(self._client, output.stages)
        if not all(versions.by_stage):
            self._notify(
                "no live worker has the subagent, so it is not known whether it has changed since these results"
            )
            await self._report_unserved(await self._client.status())
        while output.done < len(output.rows) and not all(versions.by_stage):  # the work left needs a worker anyway
            await asyncio.sleep(_CHECK_SECONDS)
            versions = await LiveVersions.read(self._client, output.stages)
        output.adopt_versions(versions.by_stage)
        if not self._was_told_what_to_keep and any(starmap(versions.is_outdated, +output.versions)):
            versions.refuse_outdated(output.all_versions(), f"in {output.disk.shown}", _CHOICES)
        return versions

    async def _pick_up(self) -> None:
        """Takes over the pages that a killed run left, since they are paid for. Cancels them only if told to."""
        output = self._output
        for batch_id, left in list(output.batches.items()):
            with suppress(NotFoundError):
                if left["job"] == output.job and not output.fresh:
                    feed = await StepFeed.open(self._client, batch_id)
                    self._pages.append(_Page(feed, left["indexes"], left.get("size", 0)))
                    self._left += feed.total
                    continue
                if self._was_told_what_to_keep:
                    await self._client._cancel_nowait(batch_id)
                elif await self._client._existing([batch_id]):
                    raise ConflictError(
                        f"a run with other items or stages was killed, and its batch {batch_id} may have results that "
                        f"{output.disk.shown} lacks. Repeat that run to collect them, or pass --keep to do without"
                    )
            await self._forget_page(batch_id)
        if self._pages:
            await self._open_request()
            for page in self._pages if self._job.by_ms is not None and not self._options.get("estimate") else ():
                deadline = self._deadline(len(output.rows) - output.done - page.feed.total)
                await self._client._store.call_with("set_deadline", {"id": page.feed.batch.id, "deadline": deadline})

    def _deadline(self, other_items: int) -> dict[str, int] | None:
        """Returns a page's deadline. For an estimate it has passed, so that the sample makes ordinary calls."""
        if self._job.by_ms is None:
            return None
        by = self._began_at + (0 if self._options.get("estimate") else self._job.by_ms)
        stages = len(self._output.stages)
        return {"by": by, "since": self._began_at, "stages": stages, "other_items": max(other_items, 0)}

    async def _open_request(self) -> None:
        """Gives the request its limits. The job's own request has only these, and what the job has spent so far."""
        names = {"budget": "cost"} | {f"max_{each}": each for each in ("input_tokens", "output_tokens", "sessions")}
        given: dict[str, Any] = {name: self._options.get(option) for option, name in names.items()}
        limits = {name: nanos(each) if name == "cost" else each for name, each in given.items() if each is not None}
        fields: dict[str, Any] = {"parent": self._parent, "limits": limits}
        if not self._options.get("parent"):
            fields |= {"limits": dict.fromkeys(given, False) | limits, "temporary": True, "earlier": self._earlier}
            self._cost_before = self._earlier["used"]["cost"] / NANOS_PER_DOLLAR if self._earlier else 0
        if fields["limits"]:
            await self._client._store.call_with("set_budget", fields)
        self._saved_before = (await self._client.usage(self._parent)).saved

    async def _note_spend(self) -> RequestUsage:
        """Writes the job's spend beside the file: a rerun may come after Redis has forgotten the request."""
        usage = await self._client.usage(self._parent)

        def sums(*parts: Usage | RequestUsage) -> dict[str, int]:
            total = {amount: sum(getattr(part, amount) for part in parts) for amount in AMOUNTS}
            return total | {"cost": nanos(total["cost"])}

        spent = {"used": sums(usage), "unconfirmed": sums(usage.unconfirmed, usage.reserved)}
        if not self._options.get("parent"):
            self._output.note_request({"parent": self._parent, "tenant": self._options.get("tenant"), "spent": spent})
        return usage

    def _choose_items(self, versions: LiveVersions | None) -> Callable[[Row], bool]:
        """Returns a test for the unfinished items to do. With `retry`, it first discards the outputs to redo."""
        output, codes = self._output, self._job.retry
        if not codes:
            return lambda _: True
        found, wanted = set[str | None](), bytearray(len(output.rows))
        for row in output.rows:
            if CHANGED in codes and versions:
                first = row.first_stage(lambda stage, each: each.old_key or versions.is_outdated(stage, each.version))
                if first is not None:
                    self._refuse_if_estimate()
                    output.discard(row, first)
                    wanted[row.index] = True
            if row.failure:
                found.add(row.failure.code)
                wanted[row.index] = row.failure.code in codes
        if absent := codes - found - {CHANGED}:
            there_are = ", ".join(sorted(map(str, found))) or "none"
            self._notify(f"no failure has the code {min(absent)!r}; there are: {there_are}")
        return lambda row: bool(wanted[row.index])

    async def _run_items(self, todo: Callable[[], Iterator[Row]]) -> Estimate | None:
        """Runs all the items. With the option `estimate` it runs a sample, and returns the estimate for the rest."""
        output, steps = self._output, 0

        def size(row: Row) -> int:
            nonlocal steps
            steps += len(output.stages) - len(row.outputs)
            return row.size

        self._predictor = predictor = await asyncio.to_thread(Predictor, map(size, todo()))
        if not predictor.rest.count:
            return None
        await self._open_request()
        usage = await self._client.usage(self._parent)
        warnings = LimitWarnings(predictor.rest.count, usage, await self._periods())
        self._notify(*warnings.check(usage, [("sessions", steps, steps)]))
        if not self._options.get("estimate"):
            self._warnings = warnings
            await self._run_rows(todo(), predictor.rest.count)
            return None
        sizes = ((row.index, row.size) for row in todo())
        sample = await asyncio.to_thread(predictor.draw, sizes, self._job.sample_size, self._options.get("seed"))
        started, done = time.monotonic(), output.done
        await self._run_rows(map(output.rows.__getitem__, sample), len(sample))
        seconds = time.monotonic() - started
        if self._stopped or output.done == done:
            return None  # a sample that was cut short, or in which nothing worked, says nothing of the rest
        config, status = await self._client.config(), await self._client.status()
        models = {each.model for each in await routes_of(self._client, self._output.stages)}
        at_once = min(
            self._options.get("max_concurrency") or sys.maxsize,
            sum(pool.parent_slots for pool in status.pools if pool.model in models) or 1,
            sum(worker.max_jobs for worker in status.workers) or 1,
        )
        rest = await asyncio.to_thread(Sizes.of, (row.size for row in todo()))
        estimate = predictor.estimate(rest, seconds, at_once, [config.pool(model) for model in models])
        needs = {amount: getattr(estimate, amount).expected for amount in AMOUNTS}
        self._notify(*warnings.check(usage, [(amount, need, need) for amount, need in needs.items()]))
        if needs["input_tokens"] and not needs["cost"]:
            self._notify("the sample used tokens and was charged nothing: its model is free, or its price is not known")
        return estimate

    async def _periods(self) -> dict[str, PeriodUsage]:
        """Returns the days and months that cover the run, by the name of the limit on each."""
        periods = dict(zip(("maxCostPerDay", "maxCostPerMonth"), await self._client._periods(), strict=True))
        if tenant := self._options.get("tenant"):
            names = "the tenant's daily limit", "the tenant's monthly limit"
            periods.update(zip(names, await self._client._periods(tenant), strict=True))
        return periods

    # The pages

    async def _run_rows(self, rows: Iterator[Row], count: int) -> None:
        self._todo, self._left, self._is_ending = rows, count, False
        self._failed = self._over_budget = 0
        self._setup_failures, self._wrong_setup = Counter(), None  # a killed run's pages may have had another set-up
        await self._follow()

    async def _follow(self) -> None:
        """Runs the pages until all have ended."""
        # Ctrl-C stops the pages but not the saving, so every step that ends reaches the file.
        saving = asyncio.create_task(self._save_pages())
        try:
            await asyncio.shield(saving)
        except asyncio.CancelledError:
            self._is_ending = True
            try:
                await self._let_steps_end(saving)
            finally:  # a second Ctrl-C comes here at once
                async with best_effort():
                    await self._cancel_pages()
                    await saving
                self._notify(*self._patches.summary(), level=logging.INFO)
            raise
        finally:
            saving.cancel()

    async def _stop_pages(self) -> int:
        """Lets no more steps start, and returns how many are under way."""
        self._is_ending = True
        return sum([await stop_steps(self._client, page.feed.batch.id) for page in self._pages[::-1]])

    async def _cancel_pages(self) -> None:
        self._is_ending = True
        for page in self._pages[::-1]:  # the latest first, or it would use the room that the others leave
            await self._client._cancel_nowait(page.feed.batch.id)

    async def _let_steps_end(self, saving: asyncio.Task[None]) -> None:
        """Starts no more steps, and waits for those under way, which a rerun would otherwise pay for again."""
        has_said = False  # the count changes, so `_notify` would not see a repeat
        while not saving.done():
            under_way = 0
            async with best_effort():
                under_way = await self._stop_pages()
            if not under_way:
                return
            if not has_said:
                has_said = True
                steps = "1 step that is" if under_way == 1 else f"{under_way:,} steps that are"
                self._notify(f"stopping: waiting for {steps} under way and paid for; Ctrl-C again abandons that work")
            await asyncio.wait([saving], timeout=_CHECK_SECONDS)

    async def _save_pages(self) -> None:
        output, self._stopped, next_check = self._output, None, 0.0
        with self._client._store.signals.watch("steps", self._parent) as watch:
            while True:
                for page in self._pages.copy():
                    await self._save_page(page)
                if not await self._start_page() and not self._pages:
                    break
                if output.save_is_due:
                    await asyncio.to_thread(output.save)
                if time.monotonic() >= next_check:
                    next_check = time.monotonic() + _CHECK_SECONDS
                    await self._check_progress()
                await asyncio.sleep(_GATHER_SECONDS)
                await watch.changed(_CHECK_SECONDS if all(map(_sends_signals, self._pages)) else 0)

    async def _start_page(self) -> bool:
        """Starts the next page, if those in Redis are running low. Returns whether there may be more to start."""
        if self._is_ending:
            return False
        at_once = self._options.get("max_concurrency") or PAGE_ITEMS
        if self._job.by_ms is not None:
            at_once = max(at_once, _BATCHED_PAGE_ITEMS)
        enough = at_once + self._pages[-1].feed.total // 2 if self._pages else 1
        if len(self._pages) == _MOST_LIVE_PAGES or sum(page.feed.left for page in self._pages) >= enough:
            return True
        rows = self._next_page = self._next_page or _take_page(self._todo, min(max(at_once, PAGE_ITEMS), MAX_ITEMS))
        if not rows:
            return False
        try:
            page = await self._submit_page(rows)
        except BudgetExceededError as error:
            if self._starts_at is None and (error.resets_at or not (self._earlier or self._usage)):
                raise
            if not error.resets_at:  # after a spent day or month, the rest waits, as the steps in Redis do
                self._stopped, self._is_ending = self._stopped or TaskError(error.code, str(error)), True
                self._usage = await self._note_spend()
                return False
            await asyncio.sleep(_WAITING_SECONDS)
            return True
        self._next_page = []
        self._pages.append(page)
        if self._is_ending:  # Ctrl-C came while it was sent
            await self._stop_pages()
        return True

    async def _submit_page(self, rows: list[Row]) -> _Page:
        output, indexes, size = self._output, [row.index for row in rows], sum(row.size for row in rows)
        passed_on = ItemOptions.__optional_keys__ - {"input_field", "cwd_field", "fresh", "keep"}
        options = cast("BatchOptions", {name: value for name, value in self._options.items() if name in passed_on})
        options["description"] = options.get("description") or f"map to {output.disk.shown[-60:]}"
        if self._starts_at is not None:
            options["delay_ms"] = max(int(1000 * (self._starts_at - time.monotonic())), 0)
        items, commas = [row.item for row in rows], self._job.decimal_commas
        spec = await BatchSpec.of(self._client, items, output.stages, self._parent, options, decimal_commas=commas)
        spec.fields["behind"] = " ".join(page.feed.batch.id for page in self._pages)
        spec.fields["deadline"] = self._deadline(self._left - len(rows))
        batch_id = await spec.choose_id(call=new_id())  # the file has said what is missing, so this is a new batch
        note = {"id": batch_id, "parent": self._parent, "job": output.job, "indexes": indexes, "size": size}
        output.note_batch(note | {"format": 2})
        try:
            await spec.start(batch_id)
        except asyncio.CancelledError:
            async with best_effort():  # Redis may have accepted it just now
                await self._client._cancel_nowait(batch_id)
            raise
        except DispatchError as error:
            if not isinstance(error, UnavailableError):  # after a refusal, there is no batch to pick up
                output.forget_batch(batch_id)
            raise
        if self._starts_at is None:
            self._starts_at = time.monotonic() + (options.get("delay_ms") or 0) / 1000
        return _Page(await StepFeed.open(self._client, batch_id), indexes, size)

    async def _save_page(self, page: _Page) -> None:
        """Saves the page's steps that have ended. If the page has ended too, makes room for another."""
        feed = page.feed
        async for step in feed.read(results=True):
            self._left -= feed.is_over(step.item)
            if step.code != "parent_ended":
                if step.code == BudgetExceededError.code:
                    self._over_budget += 1
                elif step.state != "completed":
                    self._failed += 1
                await self._save_step(feed, step, page.indexes[step.item])
        if not feed.batch.ended:
            return
        if (error := feed.batch.error) and error.code != "items_failed":
            if error.code == BudgetExceededError.code and feed.failed and not feed.left:
                # The page's own message counts and numbers its items, which are not those of the job.
                error = TaskError(error.code, feed.failed[min(feed.failed)].message or error.message)
            self._stopped = self._stopped or error
            if error.code != BudgetExceededError.code:
                await self._stop_pages()
            self._is_ending |= bool(feed.left)  # otherwise only some items were too costly
        if feed.has_deadline and await self._is_at_provider(page):
            return
        self._pages.remove(page)
        self._usage = await self._note_spend()
        await self._forget_page(feed.batch.id)
        saved = self._saved_pages
        saved.append(page)
        while sum(each.feed.total for each in saved) > KEPT_ITEMS or sum(each.size for each in saved) > _KEPT_BYTES:
            await self._client._store.repeat("drop_page", saved.popleft().feed.batch.id)

    async def _is_at_provider(self, page: _Page) -> bool:
        """Says whether a batch has yet to be charged and deleted. A stack of its own must not stop before that."""
        batches = (await self._client.status()).provider_batches
        return any(each.task_id == page.feed.batch.id and not each.trouble for each in batches)

    async def _forget_page(self, batch_id: str) -> None:
        self._output.disk.sync()
        self._output.forget_batch(batch_id)

    async def _save_step(self, feed: StepFeed, step: Step, index: int) -> None:
        output, used = self._output, await feed.usage(step)
        row, changes = output.rows[index], {}
        cost, unconfirmed = used.cost, used.unconfirmed_cost
        if stopped := row.resumes:
            if stopped.task_id == step.id and step.state != "completed":  # a killed run has saved it
                return
            cost, unconfirmed = round(cost + (stopped.cost or 0), 9), round(unconfirmed + (stopped.unconfirmed or 0), 9)
        if step.changes and step.stage == len(row.outputs):  # otherwise a killed run has saved it
            changes = await self._patches.keep(step, index + 1, _title(row.item.value))
        made = step.id, cost, unconfirmed, changes
        if self._predictor:
            seconds, is_over = step.duration_ms / 1000, feed.is_over(step.item)
            self._predictor.add_step(index, row.size, used, seconds, ends_item=is_over, ways=step.ways)
        self._watch_setup(step, row)
        if step.state == "completed":
            if self._job.by_ms is not None and "batch" not in step.ways:
                self._report_unbatched(step)
            output.add(row, step.stage, StageOutput(await feed.output(step), step.version, *made))
        else:
            name, answer = output.stages[step.stage].name, await feed.answer(step)
            is_over_budget = step.code == BudgetExceededError.code
            goes_on = is_over_budget and (await routes_of(self._client, output.stages))[step.stage].kind == "program"
            resumable = row.key(step.stage) if goes_on else None
            output.add(row, step.stage, Failure(name, step.code, step.message, answer, *made, resumable))

    # Checks while the pages run

    def _watch_setup(self, step: Step, row: Row) -> None:
        """Notes when a stage keeps failing for a cause that is in no item, so that the rest need not be tried.

        An item that has failed before does not count, so that a rerun always gets further.
        """
        if step.state == "completed":
            self._working_stages.add(step.stage)
        elif not row.failure and (step.code == ConfigError.code or MODEL_NOT_FOUND in (step.message or "")):
            self._setup_failures[step.stage] += 1
            if self._setup_failures[step.stage] == _MOST_SETUP_FAILURES and step.stage not in self._working_stages:
                self._wrong_setup = TaskError(step.code or "error", step.message or "")

    def _report_unbatched(self, step: Step) -> None:
        stages = self._output.stages
        what = f"the stage {stages[step.stage].name}" if len(stages) > 1 else "this job"
        self._notify(
            f"{what} cannot go into a provider's batch, so it takes "
            f"{'the flex tier' if step.ways else 'no cheaper way'}: a batch needs an agent with no tools, and a "
            "model at OpenAI's or Anthropic's own address, or one with `batch: true`"
        )

    async def _check_progress(self) -> None:
        """Reports progress, outages, missing workers and limits that are too low. Runs a few times a second."""
        status, feeds = await self._client.status(), [page.feed for page in self._pages]
        for feed in feeds:
            if not self._is_ending and (reason := await self._check_outages(feed.batch, status)):
                self._stopped = reason
                await self._cancel_pages()
        if self._wrong_setup and self._left:
            self._stopped = self._wrong_setup
            if not await self._stop_pages():  # the steps under way end first: a call that is cut off costs its bound
                await self._cancel_pages()
        await self._report_unserved(status)
        self._report_batch_trouble(status)
        usage = await self._client.usage(self._parent)
        if self._job.by_ms is not None and usage.reserved.cost > self._noted_reserved:
            await self._note_spend()  # a batch goes on at its provider even if this Redis is lost
        self._noted_reserved = usage.reserved.cost
        if self._warnings and self._predictor:
            self._notify(*self._warnings.check(usage, self._predictor.new_needs()))
        if on_progress := self._options.get("on_progress"):
            busiest = max(feeds, key=lambda feed: feed.batch.live_children, default=None)
            limit = await busiest.binding_limit() if busiest else "tenant_budget"
            ids = {feed.batch.id for feed in feeds}
            batched = sum(each.lines for each in status.provider_batches if each.task_id in ids)
            if limit == "provider_batch" and not batched:
                limit = None  # the steps only take their turns to read their answers
            counts = len(self._output.rows), self._output.done, self._failed, self._left
            on_progress(MapProgress(*counts, usage, limit, batched, self._over_budget))

    async def _check_outages(self, batch: Task, status: Status) -> TaskError | None:
        """Returns a reason to stop if a refused key or a spent quota blocks steps. Reports any other outage once."""
        # An outage from before the batch counts once a call has confirmed it: the key may have been replaced since.
        down = {pool.model: pool.outage for pool in status.pools if pool.outage}
        down = {model: outage for model, outage in down.items() if outage.failed_at >= batch.created_at}
        if not any(needs_operator(outage) or model not in self._down_models for model, outage in down.items()):
            return None
        # Only a step that has started knows whether it can fall back to another model.
        _, blocked = await self._client._groups(
            {"child_of": batch.id, "state": "running", "waiting_on": "provider_down"}
        )
        for model in down.keys() & {group.model or "" for group in blocked}:
            outage = down[model]
            if needs_operator(outage):
                return TaskError(outage.code, f"the model {model!r} {outage.reason}; {advice_on(outage)}")
            if model not in self._down_models:
                self._down_models.add(model)
                self._notify(f"{describe_outage(model, outage, status.now)}. The items wait until it is back")
        return None

    def _report_batch_trouble(self, status: Status) -> None:
        """Says why a provider's batch is held up, once in each of its states."""
        ids = {page.feed.batch.id for page in self._pages}
        for each in status.provider_batches:
            if each.trouble and each.task_id in ids and (each.name, each.state) not in self._troubled:
                self._troubled.add((each.name, each.state))
                self._notify(f"a batch on {each.model} is held up, and will be looked at again: {each.trouble}")

    async def _report_unserved(self, status: Status) -> None:
        """Says, once for each cause, that no live worker can run one of the job's subagents."""
        if status.unserved:
            ours = {route.id for route in await routes_of(self._client, self._output.stages)}
            unserved = (each for each in status.unserved if each.subagent in ours)
            self._notify(*(f"{each}. The items wait until one can" for each in unserved))


def _title(item: Any) -> str:
    """Returns the words that name an item's patch."""
    if isinstance(item, Mapping):
        return str(item.get("title") or " ".join(map(text_or_json, item.values())))
    return text_or_json(item)


def _sends_signals(page: _Page) -> bool:
    """Says whether a signal will tell of the page's next change. Its own end, after its last step, sends none."""
    return bool(page.feed.left or page.feed.batch.ended)


def _take_page(rows: Iterator[Row], most: int) -> list[Row]:
    """Takes rows until a page is full. A batch can hold only so many files, so each file counts as some bytes."""
    page, size = [], 0
    for row in rows:
        page.append(row)
        size += row.size + len(row.inputs or ()) * _PAGE_BYTES // (100 * MAX_INPUTS)
        if len(page) == most or size >= _PAGE_BYTES:
            break
    return page
