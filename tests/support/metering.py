"""Reserving and settling on a Stage, where the test plays the workers; and counting the calls that a budget allows."""

from dispatcher.store.functions import as_claim, as_parent
from dispatcher.store.reservations import CallBounds, FailureReport, Spend
from tests.support.fleet import eventually

CENT = 10**7


def ask(bound=100, estimate=None, max_output=None, rate=1000, **more):
    """A model call. Every token costs `rate` billionths of a dollar."""
    estimate = estimate or bound
    return CallBounds(bound, estimate, max_output, bound * rate, estimate * rate, rate, **more)


async def running(stage, *names, **settings):
    """The claims of new tasks on the model m/a."""
    await stage.set(**{"maxConcurrent": 10, "maxActivePerParent": 10} | settings)
    for name in names:
        await stage.add(name)
    await stage.claim()
    return [stage.claims[name] for name in names]


async def reserve(stage, claim, call=1, wanted=None, model=None, **options):
    return await stage.store.reservations.reserve(claim, call, wanted or ask(), model, **options)


async def settle(stage, claim, call=1, *, confirmed=True, pause_ms=None, **used):
    failure = FailureReport("m/a", pause_ms=pause_ms) if pause_ms else None
    reservations = stage.store.reservations
    await reservations.settle(claim, call, Spend(**used), confirmed=confirmed, answered=not failure, failure=failure)


async def start_batch(stage, name, parent="p", *, prompt="[]", has_deadline=False):
    """Starts a batch whose steps the test submits itself, and claims it."""
    fields = {"task_id": name, "prompt": prompt, "total": 1000, "pace": "{}"}
    if has_deadline:
        now = (await stage.client.status()).now
        fields["deadline"] = {"by": now + 10**9, "since": now, "stages": 1, "other_items": 0}
    await stage.store.call_with("start_batch", fields | as_parent(stage.claims.get(parent, parent)))
    await stage.claim()


async def add_line(stage, step, cost=10, endpoint="/"):
    """Offers a claimed step's call, of at most this cost, to a provider's batch. Returns the way it is told to take."""
    bounds = {name: value for name, value in CallBounds(1, 1, cost, 0, 0, 1)._asdict().items() if value is not None}
    fields = as_claim(stage.claims[step]) | {"name": "call", "bounds": bounds}
    plan = await stage.store.call_with("plan_line", fields | {"ways": "batch"})
    if plan["way"] == "batch":
        fields |= {"grant": plan["grant"], "endpoint": endpoint, "body": "{}"}
        plan = await stage.store.call_with("add_line", fields)
    return plan["way"]


async def in_rounds(fleet, provider, slots, unfinished):
    """Yields the open calls of each round, and then releases them. The script must hold every call.

    A round begins once each task that has a slot has a call open or waits for the budget. So the rounds show what the
    budget allows if all calls take equally long. `unfinished` gives the number of tasks that still need a call.
    """

    async def is_steady():
        waiting = [task for task in await fleet.client.tasks(state="running") if task.waiting_on == "budget"]
        open_calls = len(provider.in_flight)
        return open_calls and open_calls + len(waiting) >= min(slots, unfinished())

    while unfinished():
        await eventually(is_steady, seconds=30)
        yield (calls := provider.in_flight)
        for call in calls:
            call.release()
        await provider.until(lambda calls=calls: all(call.ended_at for call in calls))
