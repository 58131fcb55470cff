"""The estimate of `map`: the sample's figures projected onto the rest, and the time that the fleet's limits give."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dispatcher.batches.estimate import Estimate, Range, predict
from dispatcher.client import admin
from dispatcher.client.base import Client
from dispatcher.client.map_job import MapJob
from dispatcher.client.specs import DEFAULT_CONCURRENCY


async def estimate_rest(
    client: Client, job: MapJob, sample: Sequence[tuple[float, Mapping[str, float]]], rest: list[float], seconds: float
) -> Estimate:
    """`sample` has each drawn item's weight and what it used, `rest` the other weights, `seconds` the sample's time."""
    cost, inputs, outputs, work, steps = (
        predict([(weight, used[amount]) for weight, used in sample], rest)
        for amount in ("cost", "input_tokens", "output_tokens", "seconds", "steps")
    )
    config, status = await admin.config(client), await admin.status(client)
    pools = [config.pool(model) for model in {(await client._store.tasks.route(s)).model for s in job.subagents}]
    at_once = min(
        job.options.get("max_concurrency") or DEFAULT_CONCURRENCY,
        sum(min(pool.max_active_per_parent, pool.max_concurrent - pool.sync_reserved_slots) for pool in pools),
        sum(worker.max_jobs for worker in status.workers) or 1,
    )
    # At best the steps run back to back in every slot. At worst they keep the sample's pace, warm-up and all.
    sample_work, sample_steps = (sum(used[amount] for _, used in sample) for amount in ("seconds", "steps"))
    between_steps = max(seconds * min(at_once, len(sample)) - sample_work, 0) / sample_steps
    idle = between_steps * steps.expected
    times = [work.low / at_once, (work.expected + idle / 2) / at_once, (work.high + 2 * idle) / at_once]
    if len(pools) == 1:  # with several, the sample does not say how the tokens divide among them
        rates = pools[0].tokens_per_minute, pools[0].requests_per_minute
        for place, bound in enumerate(("low", "expected", "high")):
            needs = getattr(inputs, bound) + getattr(outputs, bound), getattr(steps, bound)
            # The first minute's allowance is there from the start.
            waits = [60 * (need / rate - 1) for need, rate in zip(needs, rates, strict=True) if rate]
            times[place] = max([times[place], *waits])
    return Estimate(len(rest), len(sample), cost, inputs, outputs, Range(*times))
