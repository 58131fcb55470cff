"""A worker's claim loop: it sleeps until there is a job, then reports outcomes and claims more jobs in one call.

That call is the "exchange". The "sleep" is a blocking pop on a second connection, which can also bring one job. To
"reconcile" is to compare the tasks that the worker runs with its claims in Redis.
"""

from __future__ import annotations

import asyncio
import itertools
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import structlog

from dispatcher.errors import DispatchError
from dispatcher.limits import MIB
from dispatcher.store.link import Link, pause_before_retry
from dispatcher.store.workers import Job, Outcome
from dispatcher.support import traces
from dispatcher.support.waits import first_of
from dispatcher.types import Claim
from workers.attempt.attempt import Attempt
from workers.attempt.host import Host
from workers.process.arq_bridge import ArqWorker
from workers.process.execution import CHECK_TIMEOUTS_SECONDS, Execution
from workers.process.parked import ParkedTasks
from workers.providers.meter import reservation_numbers
from workers.runners import Runners

log = structlog.get_logger()

OUTCOMES_A_CALL = 50
_RESUME_SECONDS = 0.5  # on a stop, a parked task gets this long to resume after the last running task has ended
_SLEEP_SECONDS = 2  # short, because a pop that does not return is the only sign of a dead connection


class TaskWorker(ArqWorker):
    def __init__(self, worker_id: str, host: Host, runners: Runners, *, only_suspects: bool = False) -> None:
        super().__init__(self._run_task, host.store.keys.namespace)
        self.id = worker_id
        self.out_of_suspects = asyncio.Event()  # set when a worker that runs only suspects has none left
        self.executions: dict[str, Execution] = {}  # by task id and token, until they end
        self.on_end: Callable[[], None] = lambda: None
        self._reported = asyncio.Event()
        self._host = host
        self._store = host.store
        self._runners = runners
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None  # for `_start_timers`
        self._outcomes: deque[Outcome] = deque()  # those that are yet to be sent
        self._exchanges: dict[int, list[Outcome]] = {}  # those under way, by number, with the outcomes that they carry
        self._list_is_full = asyncio.Event()  # wakes `_exchange_ahead`
        self._ahead = asyncio.Lock()  # held during its exchange
        self._calls = itertools.count(1)
        self._group = asyncio.TaskGroup()
        self._nudged = asyncio.Event()  # wakes the main loop
        self._may_sleep = asyncio.Event()
        self._sleep_nonce = secrets.token_hex(8)  # starts the token of a job that the present sleep claims
        self._woken = True  # whether there may be jobs to claim
        self._must_reconcile = False
        self._leased = True
        self.draining = False
        self._only_suspects = only_suspects
        self._suspects_wait = only_suspects
        host.capacity.on_free = self._nudged.set
        host.capacity.parked = ParkedTasks(host, lambda claim: self.executions[":".join(claim)].attempt)

    def attempts(self) -> list[Attempt]:
        """Lists the attempts under way. Any thread may call it."""
        return [execution.attempt for execution in self.executions.copy().values()]

    def unreported(self) -> list[Claim]:
        """Lists the claims of the attempts that have ended, whose outcomes Redis lacks. Any thread may call it."""
        return [outcome.claim for outcome in itertools.chain(self._outcomes.copy(), *self._exchanges.copy().values())]

    async def main(self) -> None:
        async with self._group:
            self._group.create_task(self._sleep_until_jobs())
            self._group.create_task(self._watch_for_stops())
            self._group.create_task(self._exchange_ahead())
            while True:
                self._nudged.clear()
                try:
                    await self._step()
                except DispatchError as error:
                    log.warning("a call to Redis failed, and will be made again", reason=str(error))
                    await pause_before_retry()
                else:
                    await self._nudged.wait()

    def lease_lost(self) -> None:
        log.warning("the lease could not be renewed; stopping all tasks", tasks=len(self.executions))
        self._leased = False
        for attempt in self.attempts():
            attempt.stop("hand_back")

    def lease_renewed(self) -> None:
        log.info("the lease is renewed")
        self._leased = self._woken = True
        self.request_reconcile()

    def isolate(self) -> None:
        """Runs the waiting suspects, one group at a time and with nothing else running beside them."""
        self._suspects_wait = True
        self._nudged.set()

    def settings_changed(self) -> None:
        for execution in self.executions.values():
            execution.check_timeouts()

    async def drain(self, grace: float | None) -> None:
        """Stops claiming, and waits up to `grace` seconds for the tasks to end, apart from abandoned ones.

        With a `grace`, it also returns once all that are left are parked, since those could wait for days.
        """
        self.draining = True
        for attempt in self.attempts():
            if attempt.is_batch:  # another worker can take over at no cost
                attempt.stop("hand_back")
        ran_at = self._loop.time()

        def is_busy() -> bool:
            nonlocal ran_at
            left = [attempt for attempt in self.attempts() if not attempt.abandoned]
            if grace is None or not all(attempt.parking.is_waiting for attempt in left) or self._reported.is_set():
                ran_at = self._loop.time()
            return bool(left) and self._loop.time() - ran_at < _RESUME_SECONDS

        await self._wait_while(is_busy, grace)

    async def hand_back(self, seconds: float) -> None:
        """Stops every task, and gives them `seconds` to clean up and be reported."""
        self.draining = True
        for attempt in self.attempts():
            attempt.stop("hand_back", abandon=True)
        await self._wait_while(lambda: bool(self.executions), seconds)

    async def _wait_while(self, busy: Callable[[], bool], seconds: float | None) -> None:
        """Waits until `busy` is false and Redis has every outcome, for at most `seconds`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while busy() or self._outcomes or self._exchanges:
                    self._reported.clear()
                    await first_of(self._reported.wait(), seconds=_RESUME_SECONDS)  # parking sets no event

    async def _step(self) -> None:
        while self._outcomes or self._woken or self._takes_suspects():
            jobs = await self._exchange()
            if self._outcomes and not self._must_reconcile:  # reconciling would hand back jobs that are not yet started
                self._group.create_task(self._start_behind_next_call(jobs))
            else:
                self._start(jobs)
            await self._reconcile_if_requested()
        await self._reconcile_if_requested()
        if self._takes_jobs() and self._host.capacity.free:
            self._may_sleep.set()
        elif self._only_suspects and not self._suspects_wait and not self.executions:
            self.out_of_suspects.set()

    def _claiming(self) -> bool:
        return self._leased and not self.draining

    def _takes_jobs(self) -> bool:
        return self._claiming() and not (self._suspects_wait or self._only_suspects)

    def _takes_suspects(self) -> bool:
        """Returns whether suspects wait and nothing runs. Parked tasks do not count: they may wait for the suspects."""
        return self._suspects_wait and self._claiming() and self._host.capacity.free == self._host.capacity.limit

    async def _exchange_ahead(self) -> None:
        """Sends a full list of outcomes without waiting for the main loop's exchange, so that Redis is never idle."""
        while True:
            await self._list_is_full.wait()
            self._list_is_full.clear()
            if self._exchanges and self._outcomes and self._takes_jobs():
                with suppress(DispatchError):  # the main loop sends the outcomes again
                    async with self._ahead:
                        self._start(await self._exchange())
                self._nudged.set()

    async def _exchange(self) -> list[Job]:
        call, size = next(self._calls), 0
        outcomes = self._exchanges[call] = []
        while self._outcomes and len(outcomes) < OUTCOMES_A_CALL and size <= MIB // 4:
            outcomes.append(outcome := self._outcomes.popleft())
            size += len(outcome.output.get("result", "")) + len(outcome.output.get("raw", ""))
        capacity, jobs = self._host.capacity, []
        suspects = self._takes_suspects()
        wanted = capacity.take_all() if suspects or self._takes_jobs() else 0
        self._woken = False
        try:
            jobs = await self._store.workers.exchange(
                self.id, call, secrets.token_hex(8), outcomes, wanted, suspects=suspects
            )
        except BaseException:
            self._outcomes.extendleft(reversed(outcomes))
            raise
        finally:
            del self._exchanges[call]
            capacity.give(wanted - len(jobs))
        if suspects and not jobs:
            self._suspects_wait, self._woken = False, True
        if outcomes:
            self._reported.set()
            self.on_end()
        return jobs

    async def _start_behind_next_call(self, jobs: list[Job]) -> None:
        """Starts jobs after the next exchange is sent, so that Redis and the worker work at the same time."""
        self._store.link.flush()
        self._start(jobs)

    def _start(self, jobs: list[Job], *, hand_back: bool = False) -> None:
        tracer, hand_back = traces.active_tracer() if jobs else None, hand_back or not self._claiming()
        for job in jobs:
            # A Redis that has lost its last writes offers a job again, perhaps to the worker that still runs it.
            job_id, attempt = ":".join(job.claim), Attempt(self._host, job, tracer)
            self.executions[job_id] = Execution(attempt, self._runners, self._loop)
            if attempt.is_batch:
                attempt.parking.leave_worker()
            if hand_back:
                attempt.stop("hand_back")
            self.tasks[job_id] = self._loop.create_task(self._run_job(job_id, job))
            self._timer = self._timer or self._loop.call_later(CHECK_TIMEOUTS_SECONDS, self._start_timers)

    def _start_timers(self) -> None:
        """Gives each task that is still running a timer for its timeouts. A task that ends sooner never needs one."""
        self._timer = None
        for execution in self.executions.values():
            if not execution.timer:
                execution.check_timeouts()

    async def _run_job(self, job_id: str, job: Job) -> None:
        try:
            await self.run_claimed(job_id, job.task.created_at, job.now)
        finally:
            del self.tasks[job_id]
            if job_id in self.executions:  # arq has logged why
                outcome = Outcome(job.claim, "error", "internal", "the worker could not run it: see its log")
                self._report(job_id, outcome)

    async def _run_task(self, arq_context: dict[str, Any]) -> None:
        job_id = arq_context["job_id"]
        execution = self.executions[job_id]
        task = execution.attempt.task
        # To a function written for arq, a job keeps its id from one try to the next.
        arq_context["job_id"], arq_context["job_try"] = task.id, task.attempts
        execution.attempt.arq_context = arq_context
        self._report(job_id, await execution.outcome())

    def _report(self, job_id: str, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        self.executions.pop(job_id).attempt.parking.leave_worker()
        self._nudged.set()
        if self._exchanges and len(self._outcomes) >= OUTCOMES_A_CALL:
            self._list_is_full.set()

    async def _sleep_until_jobs(self) -> None:
        """Waits for jobs, but only while the worker has free capacity, so that it takes no wake token from others."""
        link = Link(self._store.server, patience=None)
        try:
            while True:
                await self._may_sleep.wait()
                try:
                    woken = await self._store.workers.wait_for_jobs(
                        link, self.id, self._sleep_nonce, self._host.serves, _SLEEP_SECONDS
                    )
                except DispatchError:
                    woken = True
                    await pause_before_retry()
                if isinstance(woken, Job):
                    await self._start_on_waking(woken)
                elif woken:
                    self._woken = True
                if woken:
                    self._sleep_nonce = secrets.token_hex(8)
                    self._may_sleep.clear()
                    self._nudged.set()
        finally:
            await link.close()

    async def _start_on_waking(self, job: Job) -> None:
        await self._host.capacity.take()  # an exchange that is under way has taken all the free capacity
        self._start([job], hand_back=not self._takes_jobs())
        await asyncio.sleep(0)  # lets the job start before anything more is sent

    async def _watch_for_stops(self) -> None:
        """Reconciles when Redis signals that a task of this worker was stopped, and on a timer for missed signals."""
        with self._store.signals.watch("worker", self.id) as watch:
            while True:
                await watch.changed(self._host.live.settings.watchdog_interval_ms / 1000)
                self.request_reconcile()

    def request_reconcile(self) -> None:
        self._must_reconcile = True
        self._nudged.set()

    async def _reconcile_if_requested(self) -> None:
        """Stops the tasks that Redis has ended or taken away, and hands back claims that this worker is not running.

        It never overlaps an exchange, so only the sleep can bring a new claim meanwhile.
        """
        if not self._must_reconcile:
            return
        async with self._ahead:
            self._must_reconcile, was_closed = False, reservation_numbers.closed_by_now()
            earlier = {attempt: attempt.parking.position for attempt in self.attempts()}
            try:
                claims = await self._store.workers.held(self.id)
            except DispatchError:
                self._must_reconcile = True
                raise
        for attempt in self.attempts():
            if attempt not in earlier and attempt.claim not in claims:
                continue
            if not (held := claims.pop(attempt.claim, None)):
                attempt.stop("ended")
            elif attempt.parking.is_at_odds(held.state, earlier.get(attempt)) or any(map(was_closed, held.calls)):
                # It would keep a slot or a reservation that it has given up, or work without a slot.
                log.warning("Redis has lost some writes of a task, which starts again", task=attempt.task.id)
                attempt.stop("hand_back")
        for claim in self.unreported():
            claims.pop(claim, None)
        # A failover can bring back a claim whose outcome it lost.
        unknown = [claim for claim in claims if not claim.token.startswith(self._sleep_nonce)]
        self._outcomes += map(Outcome, unknown)
        self._must_reconcile |= len(unknown) < len(claims)  # again, once the sleep's job has arrived
        if unknown:
            self._nudged.set()
