"""The verbs for batches and `map`. The work is done in dispatcher/batches, which is imported on first use."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from dispatcher.client.fleet import FleetVerbs, TenantSettings
from dispatcher.client.lists import ListVerbs
from dispatcher.client.specs import id_of, parent_or_own
from dispatcher.errors import InvalidInputError
from dispatcher.types import Parent, Task

if TYPE_CHECKING:
    from dispatcher.batches.batch import Batch, BatchOptions
    from dispatcher.batches.job import MapJob, MapOptions, MapReport
    from dispatcher.batches.stages import Stages


class BatchVerbs(ListVerbs, FleetVerbs):
    # Set if the client has a stack of its own, which a kill would lose. It starts a second such stack, which keeps its
    # queue in the given folder and can run the given subagents.
    _start_map_stack: Callable[[Path, list[str]], AbstractAsyncContextManager[BatchVerbs]] | None = None

    async def orchestrate(
        self,
        items: Iterable[Any],
        stages: Stages,
        *,
        parent: Parent | None = None,
        root: Path = Path(),
        **options: Unpack[BatchOptions],
    ) -> Batch:
        """Takes each item through the stages, and returns when all have completed or failed.

        The batch goes on if this call is given up. The same call again, with the same `parent` or `task_id`, joins it
        or does what it left undone.
        The paths in `input_field` and `cwd_field` are relative to `root`, and must lie inside it.
        """
        task = await self.start_batch(items, stages, parent=parent, root=root, **options)
        return await self.batch(await self.wait(task))

    async def start_batch(
        self,
        items: Iterable[Any],
        stages: Stages,
        *,
        parent: Parent | None = None,
        root: Path = Path(),
        **options: Unpack[BatchOptions],
    ) -> Task:
        """Does as `orchestrate`, but returns the batch's task without waiting for it."""
        from dispatcher.batches.batch import BatchSpec

        parent = parent_or_own(parent, options.get("task_id"))
        spec = await BatchSpec.of(self, items, stages, parent, options, Path(root))
        return await spec.start(await spec.choose_id())

    async def batch(self, batch_id: Task | str, *, results: bool = True) -> Batch:
        """Returns the progress and the results so far. With `results=False` it is as quick for any size of batch."""
        from dispatcher.batches.batch import read_batch

        return await read_batch(self, id_of(batch_id), results=results)

    async def map(
        self,
        subagent: str,
        items: Iterable[Any] | os.PathLike[str],
        *,
        out: str | os.PathLike[str],
        root: Path = Path(),
        **options: Unpack[MapOptions],
    ) -> MapReport:
        """Runs a subagent on each item, and writes the results to `out`. The same call again does only what is left.

        `items` may be the `Path` of an items file. Cancelling the call starts nothing more, and waits for the steps
        that are under way. Cancelling it again abandons those.
        """
        from dispatcher.batches.map import run_map

        return await run_map(self._client_for_map, subagent, items, Path(out), options, Path(root))

    @asynccontextmanager
    async def _client_for_map(self, job: MapJob) -> AsyncIterator[BatchVerbs]:
        """Yields the client that runs a job. A provider's batch is found through Redis, which must outlast a kill."""
        with job.own_queue(is_used=bool(self._start_map_stack and job.needs_lasting_queue)) as data:
            if not (data and self._start_map_stack):
                if job.by_ms is not None and (await self.config()).published.own_slots:
                    raise InvalidInputError(
                        "--by needs a fleet, or the client that started this stack: here, a kill would lose the "
                        "provider's batches, and a rerun would pay for them again"
                    )
                yield self
                return
            if option := next(filter(job.options.get, ("parent", "attended")), None):
                raise InvalidInputError(
                    f"with no fleet, this job runs on a stack of its own, in {data.name}, so that a kill loses no "
                    f"provider's batch. No other call can reach that stack: leave out {option}=, or run `dispatcher up`"
                )
            async with self._start_map_stack(data, job.subagents) as other:
                await self._copy_limits(other, job.options.get("tenant"))
                yield other

    async def _copy_limits(self, other: BatchVerbs, tenant: str | None) -> None:
        live = (await self.config()).live
        await other.update_config(lambda config: config.with_live(live, config.live))
        if tenant is not None:
            own = await self.tenant(tenant)
            await other.set_tenant(tenant, **{name: getattr(own, name) for name in TenantSettings.__optional_keys__})
