"""The calls of a worker as a process: its lease, its claims and their outcomes, and the sweeps."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic_core import from_json

from dispatcher.store import decode
from dispatcher.store.functions import IDS_A_CALL, Functions, Part, as_claim, pages
from dispatcher.store.link import Link
from dispatcher.store.server import Key
from dispatcher.types import Claim, State, Task


class Job:
    """A claimed task."""

    def __init__(self, task_id: str, text: str, payload: list[str], now: int, revision: str) -> None:
        record = from_json(text)
        record["id"] = task_id
        self.claim = Claim(task_id, record["token"])
        self.payload = {"prompt": record["prompt"]}  # and if there are any: schema, inputs, cwd, checkpoint
        if payload:
            self.payload |= decode.payload(payload)
        self.mail_read: int = record.get("mail_read", 0)  # how many messages earlier attempts have read
        self.inbox_read: int = record.get("inbox_read", 0)  # and how many notices
        self.has_mail = "has_mail" in record
        self.has_journal = "journal" in record
        self.is_step = "item" in record  # of a batch
        self.now = now  # the time of the claim, by the clock of Redis
        self.revision = revision  # of the settings at that time
        self._record = record
        self._task: Task | None = None

    @property
    def owner(self) -> str | None:
        """For a batch's step, the batch's parent."""
        return read_spec(self._record["spec"]).get("owner")

    @property
    def has_deadline(self) -> bool:
        """Whether it is a step of `map --by`."""
        return self.is_step and "has_deadline" in read_spec(self._record["spec"])

    @property
    def task(self) -> Task:
        """Decodes the task on first use. By then a busy worker has sent its next call, so Redis is not kept waiting."""
        self._task = self._task or decode.task(read_spec(self._record["spec"]) | self._record)
        return self._task


@dataclass(slots=True)
class Outcome:
    """How an attempt ended. With no state, the task is handed back and uses up no attempt."""

    claim: Claim
    state: State | None = None
    code: str | None = None
    message: str | None = None
    activity: str | None = None
    mail_read: int | None = None
    version: str | None = None  # of the subagent
    output: dict[str, Any] = field(default_factory=dict)  # what `store_output` returned
    saves: int | None = None  # how many checkpoints Redis has said that the task has made
    items: tuple[int, int] | None = None  # how many of a batch's items its worker saw done, and failed
    retry_ms: int | None = None  # if set, the retry policy gives the task another attempt after this long
    wake_at: int | None = None  # of a task that is handed back: when the first of its handler's open sleeps ends
    asleep: bool = False  # the task has nothing to do until `wake_at`
    misfit: str | None = None  # the handler's signature, if the task's arguments did not fit it


@dataclass(frozen=True, slots=True)
class HeartbeatReply:
    known: bool  # false if the worker had been given up for dead
    lease_ms: int
    next_check_ms: int
    sweeps: bool = False  # whether this worker is to do the sweeps


class Held(NamedTuple):
    state: str  # running or parked
    calls: list[int]  # the numbers of its reservations, granted or awaited


class Workers(Part):
    async def heartbeat(
        self,
        worker: str | None,
        about: str | None = None,
        progress: Sequence[tuple[Claim, str | None]] = (),
        serves: Sequence[str] | None = None,
        *,
        can_sweep: bool = False,
    ) -> HeartbeatReply:
        """Renews the lease, notes progress and activity, and recovers dead workers' tasks. A sweeper gives no id.

        `serves` lists the subagents that the worker can run, if it cannot run all.
        """
        entries = [as_claim(claim) | ({"activity": activity} if activity else {}) for claim, activity in progress]
        fields = {"worker": worker, "about": about, "serves": serves, "can_sweep": can_sweep, "progress": entries}
        return HeartbeatReply(**await self._redis.call_with("heartbeat", fields))

    async def exchange(
        self, worker: str, call: int, nonce: str, outcomes: Sequence[Outcome], most: int, *, suspects: bool = False
    ) -> list[Job]:
        """Reports outcomes and claims up to `most` tasks.

        `call` counts up, so that a resend gets the same claims. Their tokens are made from the random `nonce`.
        """
        fields = {"worker": worker, "call": call, "nonce": nonce, "capacity": most, "suspects": suspects or None}
        return _jobs(await self._redis.call_with("exchange", fields | {"outcomes": [*map(_report, outcomes)]}))

    async def held(self, worker: str) -> dict[Claim, Held | None]:
        """Returns the worker's claims, each with what Redis has of it, or None if its task has ended."""
        return {
            Claim(task_id, token): Held(state, [*map(int, calls.split())]) if state else None
            for task_id, (token, state, calls) in dict(await self._redis.call("held", worker)).items()
        }

    async def retire(self, worker: str) -> None:
        """Hands back the worker's tasks, and removes it from the fleet."""
        while not await self._redis.call("retire", worker):
            pass

    async def report_crash(self, worker: str, how: str, cause: str | None = None) -> None:
        """Starts a dead worker's tasks again. `how` is how its process ended, and `cause` the task at fault."""
        while not await self._redis.call_with("crashed", {"worker": worker, "how": how, "cause": cause}):
            pass

    async def suspects(self, worker: str, *, asks: bool = False) -> tuple[int, bool]:
        """Counts the waiting groups of suspects that the worker could run. Suspects are tasks that a crash caught.

        If it `asks`, it also learns whether it is this supervisor's turn to start processes for them.
        """
        reply = await self._redis.call_with("suspects", {"worker": worker, "asks": asks})
        return reply["groups"], reply["turn"]

    async def wait_for_jobs(
        self, link: Link, worker: str, nonce: str, subagents: Sequence[str], seconds: int
    ) -> Job | bool:
        """Blocks `link` until there may be a job of one of these subagents to claim, and says whether there is.

        A worker that holds no task by then is given the job itself, which saves it a round trip.
        """
        popped = link.send("BLPOP", *map(self._redis.keys.wake, subagents), seconds, extra_seconds=seconds)
        try:
            jobs = _jobs(await Functions(link, self._redis.keys).call("claim_if_idle", worker, nonce))
            return jobs[0] if jobs else await popped is not None
        finally:
            popped.cancel()


class Maintenance(Part):
    """The sweeps: expiry, audits, supervision notices and clean-up."""

    async def expire_waiters(self, *awaited: str) -> None:
        """Times out the waiters that are past their TTL, and an `awaited` sync task that is past its deadline."""
        await self._redis.repeat("expire", *awaited)
        await self._redis.run_deferred()

    async def run_due(self) -> float | None:
        """Does all that is due. Returns the seconds until more is, or None if nothing waits for a time."""
        while (reply := await self._redis.call("run_due")) is not False:
            if isinstance(reply, dict):
                for schedule in reply["schedules"]:
                    await self._fire(schedule, int(reply["now"]))
            elif reply:
                return float(reply) / 1000
        return None

    async def _fire(self, schedule: decode.Fields, now: int) -> None:
        """Tells Redis the latest time of a schedule that has come, if any has, and the next."""
        from dispatcher.config.schedules import Timing, run_id

        timing, after = Timing.model_validate_json(schedule["timing"]), int(schedule["after"])
        time, next_at = timing.latest_time(after, now), timing.next_time(max(after, now))
        times = {"time": time, "task_id": time and run_id(schedule["name"], time), "next_at": next_at}
        await self._redis.call_with("fire_schedule", {**schedule, **times})

    async def audit(self, *, repair: bool) -> list[str]:
        """Checks every slot holder and counter, and returns a line for each fault."""
        return [finding async for finding in self._sweep_holders("audit", repair=repair)]

    async def take_faults(self) -> list[str]:
        """Returns the errors that Redis functions have met and survived since the last call, oldest first."""
        return list(await self._redis.call("take_faults"))

    async def sample_budgets(self) -> list[str]:
        """Cancels the running tasks whose budget has been passed, and returns their ids."""
        return [task_id async for task_id in self._sweep_holders("sample")]

    async def _sweep_holders(self, function: str, **options: Any) -> AsyncIterator[str]:
        """Calls a function that scans a model's slot holders, for every model, and yields what it finds."""
        for model in await self._redis.call("models"):
            cursor = None
            while cursor != "0":
                reply = await self._redis.call_with(function, {"model": model, "cursor": cursor or "0", **options})
                cursor = reply["cursor"]
                for finding in reply["findings"]:
                    yield finding

    async def supervise(self) -> int:
        """Tells each parent that is due about its long-running children. Returns how many were told."""
        groups: dict[str, list[str]] = {}
        for page in pages(await self.claimed_ids()):
            for supervisor, ids in dict(await self._redis.call_with("supervision_due", {"ids": page})).items():
                groups.setdefault(supervisor, []).extend(ids)
        return sum([await self._redis.call_with("supervise", {"ids": ids[:IDS_A_CALL]}) for ids in groups.values()])

    async def claimed_ids(self) -> list[str]:
        """Lists every task that a worker has claimed: running, parked or stopping."""
        workers = await self._redis.link.send("ZRANGE", self._redis.keys.workers, 0, -1)
        return [
            each
            for worker in workers
            for each in await self._redis.link.send("SMEMBERS", self._redis.keys.held(worker))
        ]

    async def forget(self) -> None:
        """Deletes all that is past its retention."""
        await self._redis.repeat("forget")

    async def move_clock(self, ms: int) -> None:
        """Moves the namespace's clock on, for a test, and does all that is then due or past its retention."""
        await self._redis.link.send("HINCRBY", Key(self._redis.keys, "config"), "clockOffsetMs", ms)
        await self.run_due()
        await self.forget()
        await self._redis.run_deferred()

    async def erasures(self, worker: str | None = None, cleaned: int = 0) -> tuple[int, float]:
        """Returns how many erasures there have been, and the seconds since the last that may have left a sidecar.

        `cleaned` is the last erasure for which `worker` cleaned its disk.
        """
        reply = await self._redis.call_with("erasures", {"worker": worker, "cleaned": cleaned})
        return reply["erasures"], reply.get("ago_ms", math.inf) / 1000

    async def orphans(self, sidecar_names: Sequence[str]) -> list[str]:
        """Returns the names of the sidecar files that belong to no stored task."""
        found = [await self._redis.call_with("orphans", {"names": page}) for page in pages(sidecar_names)]
        return [name for names in found for name in names]


def _report(outcome: Outcome) -> dict[str, Any]:
    fields = {"id": outcome.claim.task_id, "token": outcome.claim.token, **outcome.output}
    for name in (
        "state",
        "code",
        "message",
        "activity",
        "mail_read",
        "version",
        "retry_ms",
        "misfit",
        "items",
        "saves",
    ):
        if (value := getattr(outcome, name)) is not None:
            fields[name] = value
    if outcome.wake_at:
        fields |= {"wake_at": outcome.wake_at, "asleep": outcome.asleep}
    return fields


@lru_cache(maxsize=1024)
def read_spec(text: str) -> dict[str, Any]:
    """Decodes the fields that tasks which were submitted alike share. lua/model/tasks.lua describes the format."""
    subagent, model, parent, tenant, *others = from_json(text)
    fields = {"subagent": subagent, "model": model, "parent": parent, "tenant": tenant, "request": parent, "depth": 1}
    return {name: value for name, value in fields.items() if value} | (others[0] if others else {})


def _jobs(reply: decode.Fields) -> list[Job]:
    now, revision = reply["now"], reply["revision"]
    return [Job(task_id, text, payload, now, revision) for task_id, text, payload in zip(*reply["texts"], strict=True)]
