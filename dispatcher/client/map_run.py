"""One run of `map`: starts a batch for what the output file lacks, and writes down its steps."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

from dispatcher.batches.estimate import Estimate, draw_sample, weights_of
from dispatcher.batches.forecast import Forecast
from dispatcher.batches.lines import Failure, Output
from dispatcher.batches.output_file import OTHER_FILES
from dispatcher.batches.report import ItemError, MapProgress, MapReport
from dispatcher.batches.stages import Item
from dispatcher.client import admin, batches, requests
from dispatcher.client.base import Client
from dispatcher.client.batch_feed import StepFeed
from dispatcher.client.map_estimate import estimate_rest
from dispatcher.client.map_job import CHANGED, MapJob
from dispatcher.client.map_outages import OutageWatch
from dispatcher.errors import ConflictError, DispatchError, NotFoundError, UnavailableError
from dispatcher.store.batches import Step
from dispatcher.support.ids import new_id
from dispatcher.support.waits import best_effort
from dispatcher.types import PeriodUsage, RequestUsage, Task, TaskError

log = logging.getLogger("dispatcher.map")

_LOOK_SECONDS = 0.25
_GATHER_SECONDS = 0.02  # steps that end close together are read in one call


class MapRun:
    """The job's output file must be open."""

    def __init__(self, client: Client, job: MapJob) -> None:
        self._client, self._store, self._job = client, client._store, job
        self._output, self._options = job.output, job.options
        left = job.output.batch
        self._parent = job.options.get("parent") or (left["parent"] if left else f"map-{new_id()[:10]}")
        self._notices: list[str] = []
        self._used = defaultdict[int, dict[str, float]](lambda: defaultdict(float))  # by item: see `_record_step`
        self._forecast: Forecast | None = None
        self._usage: RequestUsage | None = None
        self._stopped: TaskError | None = None
        self._estimate: Estimate | None = None
        self._outages = OutageWatch(self._store, self._say)
        self._looked_at = 0.0

    async def run(self) -> MapReport:
        output = self._output
        for note in self._job.notes:
            self._say(note, logging.INFO)
        await self._check_versions()
        if output.batch:
            await self._set_limits()
            await self._pick_up()
            await self._check_versions()  # of the steps that it brought
        if CHANGED in self._job.retry:
            output.discard(output.outdated(await batches.live_versions(self._store, output.stages)))
        if output.done:
            self._say(f"{output.done:,} of {len(output.items):,} items are done already", logging.INFO)
        if todo := self._chosen():
            await self._set_limits()
            await self._do(todo)
        await asyncio.to_thread(output.save)
        if output.is_mixed and not self._options.get("keep"):
            self._say(f"the subagent changed during the run; --retry {CHANGED} redoes the results from before that")
        if output.discarded or output.edited:
            why = f"{output.discarded:,} earlier outputs no longer apply" if output.discarded else "it had been edited"
            self._say(f"{output.disk.backup.name} keeps {output.disk.shown} as it was: {why}")
        return self._report()

    def _say(self, notice: str, level: int = logging.WARNING) -> None:
        self._notices.append(notice := self._job.reword(notice))
        if on_notice := self._options.get("on_notice"):
            on_notice(notice)
        else:
            log.log(level, "%s", notice)

    async def _say_what_workers_lack(self) -> None:
        if unserved := (await self._store.views.status()).unserved:
            ours = {(await self._store.tasks.route(name)).id for name in self._job.subagents}
            notices = [f"{each}. The items wait until one can" for each in unserved if each.subagent in ours]
            self._say_all(notice for notice in notices if self._job.reword(notice) not in self._notices)

    async def _set_limits(self) -> None:
        if limits := self._job.limits:
            await requests.set_budget(self._client, self._parent, **limits, temporary=not self._options.get("parent"))

    async def _check_versions(self) -> None:
        """Refuses to mix the results of two versions of a subagent, unless the caller has chosen how."""
        output = self._output
        if not any(output.outputs):
            return
        versions = await self._versions()
        if not (outdated := output.outdated(versions)) or self._options.get("keep") or CHANGED in self._job.retry:
            return
        stages = sorted(set(outdated.values()))
        cause = batches.change_in(output.stages, stages, versions)
        if any(output.outputs[index][stage].version == OTHER_FILES for index, stage in outdated.items()):
            cause = "an item's `inputs` and `cwd` no longer name files, unless --input-field and --cwd-field say so"
        raise ConflictError(
            f"{len(outdated):,} of the results in {output.disk.shown} are out of date: {cause}. Pass --keep to keep "
            f"them, --retry {CHANGED} to redo those, or --fresh to redo everything"
        )

    async def _versions(self) -> dict[int, set[str]]:
        """Those of the live workers, by stage. If there is work to do, it waits until each stage has a worker."""
        output = self._output
        if "command" in [(await self._store.tasks.route(name)).kind for name in self._job.subagents]:
            # An edit to a command's script counts at once, but a worker tells of it only when it renews its lease.
            await asyncio.sleep(min((await admin.config(self._client)).settings.lease_ms / 4000, 3))
        versions = await batches.live_versions(self._store, output.stages)
        if not all(versions.values()):
            self._say("no live worker has the subagent, so it is not known whether it has changed since these results")
            await self._say_what_workers_lack()
        while output.done < len(output.items) and not all(versions.values()):
            await asyncio.sleep(_LOOK_SECONDS)
            versions = await batches.live_versions(self._store, output.stages)
        return versions

    async def _pick_up(self) -> None:
        """A run that was killed left its batch running, and that has been paid for."""
        output, left = self._output, self._output.batch
        assert left is not None
        with suppress(NotFoundError):
            if left["job"] == output.job and not output.fresh:
                await self._follow(left["id"], left["indexes"])
            else:
                await self._store.tasks.cancel(left["id"])
        output.note_batch(None)

    def _chosen(self) -> dict[int, Item]:
        todo, codes, failures = self._output.unfinished(), self._job.retry, self._output.failures
        if not codes:
            return todo
        found = {failure.code for failure in failures.values()}
        if absent := codes - found - {CHANGED}:
            there_are = ", ".join(sorted(map(str, found))) or "none"
            self._say(f"no failure has the code {min(absent)!r}; there are: {there_are}")
        wanted = {index for index, failure in failures.items() if failure.code in codes} | self._output.redone
        return {index: item for index, item in todo.items() if index in wanted}

    async def _do(self, todo: dict[int, Item]) -> None:
        weights = await asyncio.to_thread(weights_of, todo)
        steps = sum(len(self._output.stages) - len(item.outputs) for item in todo.values())
        usage = await requests.usage(self._client, self._parent)
        forecast = Forecast(usage, await self._periods(), weights, steps)
        self._say_all(forecast.new_warnings(usage))
        self._used.clear()
        if not self._options.get("estimate"):
            self._forecast = forecast
            return await self._run_batch(todo)
        sample = draw_sample(weights, self._job.sample_size, self._options.get("seed"))
        started = time.monotonic()
        await self._run_batch({index: todo[index] for index in sample})
        seconds, left = time.monotonic() - started, self._output.unfinished()
        # A sample that was cut short, or in which nothing worked, says nothing of the rest.
        if self._stopped or all(index in left for index in sample):
            return None
        drawn = [(weights[index], self._used[index]) for index in sample]
        rest = [weight for index, weight in weights.items() if index in left]
        self._estimate = await estimate_rest(self._client, self._job, drawn, rest, seconds)
        for amount in ("cost", "input_tokens", "output_tokens"):
            needed = getattr(self._estimate, amount).expected
            self._say_all(forecast.warning(usage, amount, needed, needed))
        if self._estimate.input_tokens.expected and not self._estimate.cost.expected:
            self._say("the sample used tokens and was charged nothing: its model is free, or its price is not known")
        return None

    async def _periods(self) -> dict[str, PeriodUsage]:
        """The days and months that cover the run, by the name of the limit on each."""
        periods = dict(zip(("maxCostPerDay", "maxCostPerMonth"), await self._store.budgets.periods(), strict=True))
        if tenant := self._options.get("tenant"):
            names = "the tenant's daily limit", "the tenant's monthly limit"
            periods.update(zip(names, await self._store.budgets.periods(tenant), strict=True))
        return periods

    def _say_all(self, notices: Iterable[str]) -> None:
        for notice in notices:
            self._say(notice)

    async def _run_batch(self, todo: Mapping[int, Item]) -> None:
        output, batch_id, indexes = self._output, new_id(), list(todo)
        output.note_batch({"id": batch_id, "parent": self._parent, "job": output.job, "indexes": indexes, "format": 2})
        options = self._job.batch_options
        options["task_id"] = batch_id
        options["description"] = options.get("description") or f"map to {output.disk.shown[-60:]}"
        try:
            await batches.start_batch(self._client, todo.values(), output.stages, parent=self._parent, **options)
        except asyncio.CancelledError:
            async with best_effort():  # it may have been accepted just now
                await self._store.tasks.cancel(batch_id)
            raise
        except DispatchError as error:
            if not isinstance(error, UnavailableError):
                output.note_batch(None)
            raise
        await self._follow(batch_id, indexes)

    async def _follow(self, batch_id: str, indexes: list[int]) -> None:
        # Ctrl-C cancels the batch, not the recording, which so gets every step that ended first.
        recording = asyncio.create_task(self._record(batch_id, indexes))
        try:
            await asyncio.shield(recording)
        except asyncio.CancelledError:
            async with best_effort():
                await self._store.tasks.cancel(batch_id)
                await recording
            raise
        finally:
            recording.cancel()

    async def _record(self, batch_id: str, indexes: list[int]) -> None:
        output, feed = self._output, await StepFeed.open(self._store, batch_id)
        self._stopped = None
        with self._store.signals.watch("steps", batch_id) as watch:
            while True:
                async for step in feed.read(mark_read=True):
                    if step.code != "parent_ended":
                        await self._record_step(feed, step, indexes[step.item])
                if feed.batch.ended:
                    break
                if output.save_is_due:
                    await asyncio.to_thread(output.save)
                if time.monotonic() - self._looked_at >= _LOOK_SECONDS:
                    await self._look(feed)
                await asyncio.sleep(_GATHER_SECONDS)
                # After the last step only the batch's own end is to come, which this signal does not tell of.
                await watch.changed(_LOOK_SECONDS if feed.done + len(feed.failed) < feed.total else 0)
        output.note_batch(None)
        self._usage = await requests.usage(self._client, feed.batch.request)
        self._stopped = self._stopped or _early_end(feed.batch)

    async def _record_step(self, feed: StepFeed, step: Step, index: int) -> None:
        output, used = self._output, await feed.usage(step)
        if step.state == "completed":
            output.add_output(index, step.stage, Output(await feed.output(step), step.version, step.id, used.cost))
        else:
            name, answer = output.stages[step.stage].name, await feed.answer(step)
            output.add_failure(index, step.stage, Failure(name, step.code, step.message, answer, step.id, used.cost))
        for amount in ("cost", "input_tokens", "output_tokens"):
            self._used[index][amount] += getattr(used, amount)
        self._used[index]["seconds"] += step.duration_ms / 1000
        self._used[index]["steps"] += 1
        if self._forecast and feed.is_over(step.item):
            self._forecast.add(index, self._used.pop(index))

    async def _look(self, feed: StepFeed) -> None:
        """What is checked a few times a second while the batch runs."""
        self._looked_at = time.monotonic()
        if not self._stopped and (reason := await self._outages.reason_to_stop(feed.batch)):
            self._stopped = reason
            await self._store.tasks.cancel(feed.batch.id)
        await self._say_what_workers_lack()
        usage = await requests.usage(self._client, feed.batch.request)
        if self._forecast:
            self._say_all(self._forecast.new_warnings(usage))
        if on_progress := self._options.get("on_progress"):
            output, failed = self._output, len(feed.failed)
            limit = await batches.binding_limit(self._store, feed)
            left = feed.total - feed.done - failed
            on_progress(MapProgress(len(output.items), output.done, failed, left, usage, limit))

    def _report(self) -> MapReport:
        output = self._output
        return MapReport(
            out=output.disk.shown,
            total=len(output.items),
            done=output.done,
            failed=len(output.failures),
            cost=self._usage.cost if self._usage else 0,
            usage=self._usage,
            stopped=self._stopped,
            estimate=self._estimate,
            notices=self._notices,
            results=[each[-1].value if len(each) == len(output.stages) else None for each in output.outputs],
            errors=[
                ItemError(index, each.stage, each.code or "error", each.message or "", each.task_id, each.answer)
                for index, each in sorted(output.failures.items())
            ],
        )


def _early_end(batch: Task) -> TaskError | None:
    return batch.error if batch.error and batch.error.code != "items_failed" else None
