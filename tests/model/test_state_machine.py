"""Random histories of every transition, compared with reference.py and checked for the invariants after each step.

For a longer search, set HISTORIES to how many to try.
"""

import asyncio
import itertools
import math
import os

import pytest
import yaml
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from dispatcher import BudgetExceededError, QueueFullError
from dispatcher.errors import ClaimLostError
from dispatcher.store.reservations import CallBounds, Delay, Grant, Spend
from dispatcher.store.workers import Outcome
from tests.model.fair_share import Tenant
from tests.model.reference import MAX_ATTEMPTS, MODELS, Entry, Reference
from tests.support.invariants import check_invariants
from tests.support.metering import add_line, start_batch
from tests.support.stage import SUBAGENTS, Stage

STEP_MS = 10**7  # so that the time that really passes is noise
MEMBERS = {"ada": "a", "bo": "a", "cy": "b"}
LIMITS = st.integers(1, 4).flatmap(
    lambda slots: st.fixed_dictionaries(
        {
            "maxConcurrent": st.just(slots),
            "syncReservedSlots": st.integers(0, slots - 1),
            "maxActivePerParent": st.integers(1, 3),
            "maxQueueDepth": st.sampled_from([6, 3, 0]),
            "maxConcurrentMembers": st.integers(0, 2),
        }
    )
)
AUTO_LIMITS = {"maxConcurrent": 4, "syncReservedSlots": 0, "maxActivePerParent": 3, "maxQueueDepth": 10}
AUTO_LIMITS |= {"maxConcurrentMembers": 0}
PICK = st.integers(0, 20)
END = st.sampled_from(["completed", "error"])


class Machine(RuleBasedStateMachine):
    """Each call that claims is made by a new worker, so that a task can crash alone."""

    ttl_ms = STEP_MS * 3 // 2

    def __init__(self, server, folder):
        super().__init__()
        server.redis.flushall()
        self.runner = asyncio.Runner()
        self.do = self.runner.run
        self.stage = Stage(server, folder)
        self.store, self.client = self.do(self.connect()), self.stage.client
        self.numbers = itertools.count(1)
        self.serves = None

    async def connect(self):
        return self.stage.store

    def start(self, limits):
        waits = {"waiterTtlMs": self.ttl_ms, "syncAcquireTimeoutMs": self.ttl_ms}
        self.do(self.stage.set(maxAttempts=MAX_ATTEMPTS, maxDepth=100, **waits, **limits))

    def exchange(self, ends, room):
        """Reports each task id's state, and claims up to `room` tasks in the same call. Returns their ids."""
        worker = f"w{next(self.numbers)}"
        if room:
            self.do(self.store.workers.heartbeat(worker, serves=self.serves))
        for other in self.workers() if room > 1 else ():  # idle workers would each be left a share of the jobs
            if other != worker and not self.do(self.store.workers.held(other)):
                self.do(self.store.workers.retire(other))
        codes = {"error": "failed"}
        outcomes = [Outcome(self.stage.claims[name], state, codes.get(state)) for name, state in ends.items()]
        jobs = self.do(self.stage.exchange(outcomes, room, worker))
        self.stage.claims |= {job.task.id: job.claim for job in jobs}
        return [job.task.id for job in jobs]

    def workers(self):
        return self.stage.redis.zrange("dispatch:workers", 0, -1)

    def crash_worker_of(self, task_id):
        self.do(self.stage.lose(self.do(self.client.get(task_id)).worker))

    def teardown(self):
        with self.runner:
            self.do(self.stage.__aexit__(None))


def pick(tasks, number):
    return tasks[number % len(tasks)]


def when(**wanted):
    return precondition(lambda self: self.model.where(**wanted))


def submissions(tenants):
    lane = st.integers(0, 5).map(lambda number: number == 5)
    spec = st.tuples(st.sampled_from("aab"), st.sampled_from("pqr"), st.integers(-1, 1), lane, st.sampled_from(tenants))
    return st.lists(spec, min_size=1, max_size=4)


class Scheduling(Machine):
    """The transitions that are tried both with tenants and without."""

    @initialize(limits=LIMITS)
    def set_up(self, limits):
        self.start(limits)
        self.model = Reference(limits, self.ttl_ms)
        self.model.store_granted = lambda task: task.id in self.stage.slots(task.model)
        self.team = self.do(self.client.create_team("team", parent="p", members=MEMBERS))

    def follow_limits(self, limits, soft_cap):
        self.model.limits, self.model.soft_cap = limits, soft_cap
        for model in MODELS:
            self.model.review(model)
        self.model.settle()

    def add(self, subagent, parent, **fields):
        number = next(self.numbers)
        task = Entry(f"t{number}", number, subagent, parent, **fields)
        tenant = None if task.child else task.tenant
        adding = self.stage.add(task.id, parent, subagent, priority=task.priority, sync=task.sync, tenant=tenant)
        if self.model.accepts(task):
            self.do(adding)
            self.model.submit(task)
        else:
            with pytest.raises(QueueFullError):
                self.do(adding)

    def add_many(self, subagent, parent, count, **fields):
        """Submits in one call what `add` would one by one, up to the first task that a full queue refuses."""
        prefix, accepted = f"t{next(self.numbers)}", []
        options = {"task_id": prefix, "priority": fields["priority"], "tenant": fields.get("tenant")}
        under = self.stage.claims.get(parent, parent)
        try:
            tasks = self.do(
                self.client.dispatch_many(subagent, ["work"] * count, parent=under, wait_for_room=False, **options)
            )
        except QueueFullError as error:
            tasks = error.accepted
        for number in range(count):
            task = Entry(f"{prefix}-{number}", next(self.numbers), subagent, parent, **fields)
            if not self.model.accepts(task):
                break
            self.model.submit(task)
            accepted.append(task.id)
        assert [task.id for task in tasks] == accepted

    @precondition(lambda self: self.model.offered)
    @rule(count=st.integers(1, 3))
    def claim(self, count):
        for _ in self.model.offered[:count]:
            assert self.exchange({}, 1) == [self.model.claim().id]

    @when(claimed=True)
    @rule(number=PICK, state=END)
    def finish(self, number, state):
        self.finish_and_claim([(number, state)], 0)

    @when(at="slot")
    @rule(ends=st.lists(st.tuples(PICK, END), min_size=2, max_size=5), room=st.sampled_from([0, 2, 8]))
    def work_in_lists(self, ends, room):
        """A busy worker claims several tasks in one call, and reports several and claims more in the next."""
        self.finish_and_claim([], 8)
        self.finish_and_claim(ends if self.model.where(claimed=True) else [], room)

    def finish_and_claim(self, ends, room):
        """One call frees the slots of all its outcomes, then hands them out, and then claims."""
        model = self.model
        ends = {pick(model.where(claimed=True), number).id: state for number, state in ends}
        claimed = self.exchange(ends, room)
        model.finish([(model.tasks[name], state) for name, state in ends.items()])
        if room:
            model.working_since = model.now
            fair_part = math.ceil(len(model.offered) / len(self.workers()))
            assert min(room, fair_part) <= len(claimed) <= room
        assert claimed == [model.claim().id for _ in claimed]

    @when(claimed=True)
    @rule(number=PICK, crash=st.booleans())
    def lose_or_hand_back(self, number, crash):
        task = pick(self.model.where(claimed=True), number)
        worker = self.do(self.client.get(task.id)).worker
        crash = crash and len(self.do(self.store.workers.held(worker))) == 1  # several would become suspects
        self.crash_worker_of(task.id) if crash else self.do(self.stage.finish(task.id, None))
        if crash:
            self.model.working_since = self.model.now if self.workers() else None
        self.model.take_back(task, uses_attempt=crash)

    @when(claimed=True, live=True)
    @rule(number=PICK)
    def park_or_resume(self, number):
        task = pick(self.model.where(claimed=True, live=True), number)
        if task.at:
            self.do(self.store.attempts.park(self.stage.claims[task.id]))
            self.model.park(task)
        else:
            resumed = self.do(self.store.attempts.resume(self.stage.claims[task.id]))
            self.model.admit(task)
            self.model.settle()
            assert resumed == (task.state == "running")

    @when(live=True)
    @rule(number=PICK)
    def cancel(self, number):
        task = pick(self.model.where(live=True), number)
        self.do(self.client._cancel_nowait(task.id))
        self.model.end(task, "cancelled")
        self.model.settle()

    @when(live=True)
    @rule(steps=st.integers(1, 2), progressing=st.none() | PICK)
    def time_passes(self, steps, progressing):
        """One step is less than the TTL, and two are more. After each, a running task may make progress."""
        running = self.model.where(claimed=True, live=True)
        task = pick(running, progressing) if running and progressing is not None else None
        for _ in range(steps):
            for worker in self.workers()[:1]:
                self.do(self.store.workers.heartbeat(worker, serves=self.serves))
            self.stage.advance(STEP_MS)
            self.model.advance(STEP_MS)
            if task:
                progress = [(self.stage.claims[task.id], None)]
                self.do(self.store.workers.heartbeat(self.workers()[0], progress=progress, serves=self.serves))
                self.model.progress(task)

    @invariant()
    def agrees_with_the_reference_after_a_sweep(self):
        self.do(self.store.maintenance.expire_waiters())
        self.model.expire()
        keys, model = check_invariants(self.stage.redis), self.model
        stored = {task.id: (task.state, task.attempts) for task in self.do(self.client.tasks(limit=1000))}
        assert stored == {task.id: (task.state, task.attempts) for task in model.tasks.values()}
        for name in MODELS:
            assert keys["slots"].get(name, set()) == {task.id for task in model.where(model=name, at="slot")}
            assert list(keys["waiters"].get(name, ())) == [task.id for task in model.where(model=name, at="queue")]
        assert list(keys["blocked"].get("no_worker\tb", ())) == [task.id for task in model.where(at="hold")]
        assert keys["seats"].get("team", set()) == {task.id for task in model.where(seated=True)}
        inboxes = [self.stage.redis.xrange(f"dispatch:inbox:{request}") for request in keys["inbox"]]
        told = [entry["task_id"] for inbox in inboxes for _, entry in inbox if not model.tasks[entry["task_id"]].child]
        assert sorted(told) == sorted(task.id for task in model.where(live=False, child=False))


class Queue(Scheduling):
    """With no tenants, the order is fully determined."""

    @rule(specs=submissions([None]))
    def submit(self, specs):
        for subagent, parent, priority, sync, _ in specs:
            self.add(subagent, parent, priority=priority, sync=sync)

    @rule(specs=submissions([None]), count=st.integers(2, 8), under_a_task=st.none() | PICK)
    def submit_many(self, specs, count, under_a_task):
        running = self.model.where(claimed=True, live=True)
        child = bool(running) and under_a_task is not None
        for subagent, parent, priority, *_ in specs[:2]:
            parent = pick(running, under_a_task).id if child else parent
            self.add_many(subagent, parent, count, priority=priority, child=child)

    @when(at="slot", live=True)
    @rule(number=PICK, specs=submissions([None]))
    def dispatch_children(self, number, specs):
        """Enough of them to fill a small queue."""
        self.claim(1)
        parent = pick(self.model.where(claimed=True, live=True), number)
        for subagent, _, priority, *_ in specs * 2:
            self.add(subagent, parent.id, priority=priority, child=True)

    @when(child=True, live=True)
    @rule(number=PICK)
    def wait_for_a_child(self, number):
        child = pick(self.model.where(child=True, live=True), number)
        if (parent := self.model.tasks[child.parent]).claimed and parent.live:
            self.do(self.store.attempts.begin_wait(self.stage.claims[parent.id], child.id))
            self.model.begin_wait(child)

    @when(at="queue", started=False)
    @rule(number=PICK)
    def a_long_task_runs_ahead_of_a_waiter(self, number):
        self.claim(1)
        self.time_passes(2, number)

    @rule(member=st.sampled_from(sorted(MEMBERS)))
    def assign(self, member):
        task = self.do(self.team.assign("work", member=member))
        self.model.submit(Entry(task.id, next(self.numbers), MEMBERS[member], "p", member=member))

    @when(live=True)
    @rule(model=st.sampled_from([*MODELS, None]))
    def pause_or_resume(self, model):
        pausing = not self.model.paused
        model = model if model in self.model.routes.values() else None  # `pause` refuses a model that it does not know
        self.do(self.client.pause(model) if pausing else self.client.resume(model))
        self.model.set_paused(model, pausing)

    @when(live=True)
    @rule()
    def deploy_without_or_with_b(self):
        self.serves = None if self.serves else ["a"]
        for worker in [*self.workers(), f"w{next(self.numbers)}"]:
            self.do(self.store.workers.heartbeat(worker, serves=self.serves))
        self.model.working_since = self.model.now
        self.model.set_unserved(["b"] if self.serves else [])

    @when(started=False, live=True)
    @rule(subagent=st.sampled_from("ab"))
    def move_a_subagent(self, subagent):
        (model,) = set(MODELS) - {self.model.routes[subagent]}
        routes = self.model.routes | {subagent: model}
        subagents = [each | {"model": routes[each["name"]]} for each in SUBAGENTS]
        self.stage.role(subagents, **yaml.safe_load((self.stage.folder / "role.yaml").read_text())["dispatch"])
        self.do(self.stage.publish())
        self.model.move_subagent(subagent, model)

    @rule(limits=LIMITS)
    def change_limits(self, limits):
        self.do(self.client.set_config(limits))
        self.follow_limits(limits, soft_cap=False)


class Tenants(Scheduling):
    """With tenants, each slot must go to one that is due it."""

    ttl_ms = 1000 * STEP_MS

    @rule(specs=submissions([None, "x", "y"]), count=st.integers(1, 3))
    def submit(self, specs, count):
        for _, parent, priority, sync, tenant in specs * count:
            self.add("a", parent + (tenant or ""), priority=min(priority, 0), sync=sync, tenant=tenant)

    @rule(specs=submissions([None, "x", "y"]), count=st.integers(2, 6))
    def submit_many(self, specs, count):
        for _, parent, priority, _, tenant in specs[:3]:
            self.add_many("a", parent + (tenant or ""), count, priority=min(priority, 0), tenant=tenant)

    @precondition(lambda self: self.model.where(at="queue"))
    @rule(numbers=st.lists(PICK, min_size=2, max_size=6))
    def work_through_the_queue(self, numbers):
        for number in numbers:
            self.claim(4)
            self.time_passes(1, None)
            if self.model.where(claimed=True):
                self.finish(number, "completed")

    @rule(name=st.sampled_from("xy"), weight=st.sampled_from([0.5, 1, 3]), most=st.sampled_from([None, None, 1, 2]))
    def set_tenant(self, name, weight, most):
        self.do(self.client.set_tenant(name, weight=weight, max_concurrent=most))
        self.model.tenants[name] = Tenant(weight, most)
        self.model.review("m/a")
        self.model.settle()


class Auto(Scheduling):
    """Under `auto`, with no call to learn from: the first slots, and a soft cap on each parent."""

    ttl_ms = 1000 * STEP_MS
    submit, submit_many, work_through_the_queue = Tenants.submit, Tenants.submit_many, Tenants.work_through_the_queue

    @initialize()
    def set_up(self):
        Scheduling.set_up(self, AUTO_LIMITS)
        self.start({"maxConcurrent": "auto"})
        self.model.soft_cap = True

    @rule(cap=st.none() | st.integers(1, 3))
    def set_the_cap(self, cap):
        key = "maxActivePerParent"
        self.do(self.client.set_config({key: cap}) if cap else self.client.set_config(unset=[key]))
        self.follow_limits(AUTO_LIMITS | {key: cap or 3}, soft_cap=not cap)


class Budget(Machine):
    """Keeps its own books of what the provider could have billed."""

    @initialize(limit=st.integers(50, 300))
    def set_up(self, limit):
        self.start({"maxConcurrent": 4, "maxActivePerParent": 4})
        self.limit, self.spent, self.unconfirmed, self.reserved = 0, 0, 0, {}
        self.caps = {}  # of the open model calls, by call number
        self.widening = self.overrun = 0  # what each model call reserves beyond its cap, and what calls have overrun
        self.top_up(limit)
        self.start_task()

    def running(self):
        return sorted(task.id for task in self.do(self.client.tasks(state="running")))

    @rule(more=st.integers(1, 100))
    def top_up(self, more):
        self.limit += more
        self.do(self.client.set_budget("p", output_tokens=self.limit))

    @rule()
    def start_task(self):
        try:
            self.do(self.stage.add(f"t{next(self.numbers)}"))
        except BudgetExceededError:
            assert self.spent + self.unconfirmed > 0
        except QueueFullError:
            pass
        while self.exchange({}, 1):
            pass

    @rule(calls=st.lists(st.tuples(PICK, st.integers(1, 90)), min_size=1, max_size=3))
    def reserve(self, calls):
        for number, amount in calls:
            if idle := [task_id for task_id in self.running() if task_id not in self.reserved]:
                self.reserve_for(pick(idle, number), amount)

    def reserve_for(self, task_id, amount):
        call = next(self.numbers)
        reserving = self.store.reservations.reserve(self.stage.claims[task_id], call, Spend(output_tokens=amount))
        if self.spent + self.unconfirmed + amount > self.limit:
            with pytest.raises(BudgetExceededError):
                self.do(reserving)
        elif isinstance(self.do(reserving), Grant):
            self.reserved[task_id] = call, amount
        else:
            assert self.reserved or self.stage.redis.zcard("dispatch:budget-line:request:p") > 1, "it waits for nothing"

    @rule(number=PICK, whole=st.integers(8, 90), trial=st.none() | st.integers(1, 30), even_alone=st.booleans())
    def reserve_a_model_call(self, number, whole, trial, even_alone):
        if not (idle := [task_id for task_id in self.running() if task_id not in self.reserved]):
            return
        task_id, call = pick(idle, number), next(self.numbers)
        bounds = CallBounds(1, 1, whole, trial_output=trial, least_trial=trial, trial_if_alone=even_alone)
        reserving = self.store.reservations.reserve(self.stage.claims[task_id], call, bounds)
        most = min(whole, self.limit - self.spent - self.unconfirmed - self.widening)
        if most < 1:
            with pytest.raises(BudgetExceededError):
                self.do(reserving)
        elif isinstance(grant := self.do(reserving), Grant):
            # Only a cap that the budget has shrunk for good may leave an answer cut off, and a trial must save much.
            expected = (trial, False) if grant.is_trial else (most, most < whole)
            assert (grant.max_output, bool(grant.shrunk_by)) == expected
            assert not grant.is_trial or 2 * trial <= most
            self.reserved[task_id], self.caps[call] = (call, grant.max_output + self.widening), grant.max_output
        else:
            assert self.reserved or self.stage.redis.zcard("dispatch:budget-line:request:p") > 1, "it waits for nothing"

    @precondition(lambda self: any(call in self.caps for call, _ in self.reserved.values()))
    @rule(number=PICK, excess=st.integers(1, 9))
    def pass_the_cap(self, number, excess):
        task_id = pick(sorted(name for name, (call, _) in self.reserved.items() if call in self.caps), number)
        (call, amount), alarms = self.reserved.pop(task_id), []
        used = Spend(output_tokens=self.caps[call] + excess)
        self.do(self.store.reservations.settle(self.stage.claims[task_id], call, used, on_overrun=alarms.append))
        assert len(alarms) == (used.output_tokens > amount)
        self.spent, self.widening = self.spent + used.output_tokens, max(self.widening, excess)
        self.overrun += max(used.output_tokens - amount, 0)

    @precondition(lambda self: self.reserved)
    @rule(number=PICK, share=st.integers(0, 100), cancel_first=st.booleans())
    def settle(self, number, share, cancel_first):
        task_id = pick(sorted(self.reserved), number)
        call, amount = self.reserved.pop(task_id)
        if cancel_first:
            self.do(self.client._cancel_nowait(task_id))
        used = self.caps.get(call, amount) * share // 100
        self.do(self.store.reservations.settle(self.stage.claims[task_id], call, Spend(output_tokens=used)))
        self.spent += used
        if cancel_first:
            self.do(self.stage.finish(task_id))

    @precondition(lambda self: self.unconfirmed)
    @rule()
    def release(self):
        assert self.do(self.client.release_unconfirmed(parent="p")).output_tokens == self.unconfirmed
        self.unconfirmed = 0

    @rule(number=PICK, crash=st.booleans())
    def crash_or_finish(self, number, crash):
        if running := self.running():
            task_id = pick(running, number)
            self.crash_worker_of(task_id) if crash else self.do(self.stage.finish(task_id))
            self.unconfirmed += self.reserved.pop(task_id, (0, 0))[1]

    @invariant()
    def spent_and_reserved_stay_within_the_limit(self):
        check_invariants(self.stage.redis)
        usage = self.do(self.client.usage("p"))
        assert (usage.output_tokens, usage.unconfirmed.output_tokens) == (self.spent, self.unconfirmed)
        assert usage.reserved.output_tokens == sum(amount for _, amount in self.reserved.values())
        assert self.spent + self.unconfirmed + usage.reserved.output_tokens <= self.limit + self.overrun


class Calls(Machine):
    """Starts with some tasks that run, the oldest first in `tasks`."""

    ttl_ms = 1000 * STEP_MS

    def start_tasks(self, count, sync=()):
        self.start({"maxConcurrent": 20, "maxActivePerParent": 20})
        self.tasks = [f"t{number}" for number in range(count)]
        for name in self.tasks:
            self.do(self.stage.add(name, sync=name in sync))
        self.do(self.stage.claim())
        self.calls = {}  # task -> the number of its call, which is open or waits

    def reserve(self, name, wanted):
        call = self.calls.setdefault(name, next(self.numbers))
        return self.do(self.store.reservations.reserve(self.stage.claims[name], call, wanted))

    def settle(self, name, used, **outcome):
        self.do(self.store.reservations.settle(self.stage.claims[name], self.calls.pop(name), used, **outcome))


class Cache(Calls):
    """Of the calls that share a prefix, one leads, and the others wait until its answer has begun."""

    @initialize(count=st.sampled_from([2, 4, 1, 3]), sync=st.sampled_from([(), ("t1",)]))
    def set_up(self, count, sync):
        self.start_tasks(count, sync)
        self.sync, self.open, self.waiting = sync, set(), {}  # task -> why its call waits
        self.seen, self.cached = set(), set()
        self.leaders, self.led = {}, {}  # prefix -> the task that others wait for; task -> the prefix that it writes

    @precondition(lambda self: len(self.open) < len(self.tasks))
    @rule(is_new=st.booleans(), which=PICK, numbers=st.lists(PICK, min_size=1, max_size=3))
    def calls_come(self, is_new, which, numbers):
        prefix = f"p{next(self.numbers)}" if is_new or not self.seen else pick(sorted(self.seen)[-2:], which)
        for number in numbers:
            if idle := [name for name in self.tasks if name not in self.open]:
                self.call(pick(idle, number), prefix)

    def call(self, name, prefix):
        reply = self.reserve(name, CallBounds(1, 1, prefix=prefix))
        if prefix in self.leaders and name not in self.sync:
            assert reply == Delay("cache")
            self.waiting[name] = "cache"
            return
        peers = [each for each in self.tasks if self.waiting.get(each) in (None, self.waiting.get(name))]
        part = "follow" if prefix in self.cached else "lead" if prefix in self.seen or len(peers) > 1 else None
        assert reply == Grant(cache=part)  # a call that may stay alone does not pay to write the cache
        self.waiting.pop(name, None)
        self.open.add(name)
        self.seen.add(prefix)
        if part == "lead":
            self.leaders[prefix], self.led[name] = name, prefix

    @rule()
    def calls_wait_out_a_pause(self):
        idle = [name for name in self.tasks if name not in self.open]
        prefix = f"p{next(self.numbers)}"
        self.do(self.client.pause())
        for name in idle:
            assert self.reserve(name, CallBounds(1, 1, prefix=prefix)) == Delay("paused", park=True)
            self.waiting[name] = "paused"
        self.do(self.client.resume())
        for name in idle:
            self.call(name, prefix)

    def is_cached(self, prefix):
        self.cached.add(prefix)
        self.leaders.pop(prefix, None)

    @precondition(lambda self: self.led)
    @rule(number=PICK)
    def a_leaders_answer_begins(self, number):
        prefix = pick(sorted(self.led.values()), number)
        self.do(self.store.reservations.prefix_cached(prefix))
        self.is_cached(prefix)

    @precondition(lambda self: self.calls)
    @rule(number=PICK, how=st.sampled_from(["answered", "failed", "failed", "handed back"]))
    def end_a_call(self, number, how):
        name = pick(sorted(self.calls), number)
        if how == "handed back":
            self.do(self.stage.finish(name, None))
            assert self.do(self.stage.claim()) == [name]
            del self.calls[name]
        else:
            self.settle(name, Spend(), answered=how == "answered")
        self.waiting.pop(name, None)
        self.open.discard(name)
        self.leaders = {prefix: leader for prefix, leader in self.leaders.items() if leader != name}
        if (prefix := self.led.pop(name, None)) and how == "answered":
            self.is_cached(prefix)

    @precondition(lambda self: self.leaders)
    @rule()
    def the_leaders_take_too_long(self):
        self.stage.advance(30_000)
        self.leaders = {}

    @invariant()
    def those_who_wait_are_listed(self):
        check_invariants(self.stage.redis)
        assert {task.id for task in self.do(self.client.tasks(waiting_on="cache"))} == self.waiting.keys()


class Day(Calls):
    """One daily limit covers ordinary calls, lines in a provider's batch, and what a workspace's other stacks spend."""

    @initialize(limit=st.integers(1000, 3000), is_shared=st.sampled_from([True, False]))
    def set_up(self, limit, is_shared):
        self.start_tasks(3)
        self.do(self.client.set_config({"maxCostPerDay": limit / 1e9}))
        status = self.do(self.client.status())
        self.stage.advance(status.day.resets_at - status.now)  # so that the day does not turn in this history
        self.do(start_batch(self.stage, "batch", has_deadline=True))
        self.steps = [f"s{item}" for item in range(8)]  # those that run, and have no line
        for item, name in enumerate(self.steps):
            self.do(self.stage.add(name, "batch", steps=[{"item": item, "stage": 0}]))
        self.do(self.stage.claim())
        self.limit, self.spent, self.unconfirmed, self.others = limit, 0, 0, 0
        self.open, self.lines = {}, {}  # task -> the cost that it has reserved
        self.lines_full, self.is_shared, self.allowance = False, is_shared, 0 if is_shared else math.inf
        if is_shared:
            self.do(self.store.call_with("join_ledger", {"stack": "own", "holders": []}))
            self.hear_from_the_ledger(0, 10)

    @property
    def left(self):
        return self.limit - self.spent - self.unconfirmed - self.others

    @property
    def reserved(self):
        return sum(self.open.values()) + sum(self.lines.values())

    @property
    def own(self):
        return self.spent + self.unconfirmed + self.reserved

    def shared_day(self):
        return next(each for each in self.do(self.store.call_with("shared_periods", {}))["periods"] if "limit" in each)

    @precondition(lambda self: self.is_shared)
    @rule(more=st.sampled_from([0, 50, 400]), percent=st.sampled_from([0, 10, 50, 100]))
    def hear_from_the_ledger(self, more, percent):
        """The other stacks have spent `more`, and this one may use a part of what is free."""
        self.others += min(more, self.left - self.reserved)
        self.allowance = self.own + (self.left - self.reserved) * percent // 100
        answer = {name: self.shared_day()[name] for name in ("holder", "unit", "period")}
        answer |= {"allowance": self.allowance, "claim": self.allowance}
        answer |= {"others_used": self.others, "others_unconfirmed": 0}
        self.do(self.store.call_with("set_allowances", {"periods": [answer]}))

    @precondition(lambda self: len(self.open) < len(self.tasks))
    @rule(number=PICK, cost=st.sampled_from([10, 300, 500, 900]))
    def call(self, number, cost):
        """A call that must wait gives up. Only that of the newest task stays in the budget's line."""
        name = pick([name for name in self.tasks if name not in self.open], number)
        reply, fits = self.reserve(name, Spend(cost=cost)), cost + self.reserved <= self.left
        if cost > self.left:
            assert reply == Delay("tenant_budget", park=True)
        elif not fits or cost + self.own > self.allowance:
            assert reply == Delay("budget")
        else:
            assert reply == Grant()
            self.open[name] = cost
        if name not in self.open and (fits or cost > self.left or name != self.tasks[-1]):
            self.settle(name, Spend())

    @precondition(lambda self: self.calls)
    @rule(number=PICK, percent=st.integers(0, 50))
    def end_a_call(self, number, percent):
        name = pick(sorted(self.calls), number)
        used = self.open.pop(name, 0) * percent // 100
        self.settle(name, Spend(cost=used))
        self.spent += used

    @precondition(lambda self: self.steps)
    @rule(costs=st.lists(st.sampled_from([10, 125, 250, 600]), min_size=1, max_size=3))
    def offer_lines(self, costs):
        """A line holds its reservation for hours, so it passes no waiting call, and takes only half of what is left."""
        for cost in costs[: len(self.steps)]:
            way = self.do(add_line(self.stage, self.steps[0], cost))
            if self.lines_full or self.calls.keys() - self.open.keys() or cost + self.reserved > self.left / 2:
                assert way == ("hand_back" if self.lines else "direct")
                self.lines_full = bool(self.lines)
            elif cost + self.own > self.allowance:
                assert way == "wait"
            else:
                assert way == "hand_back"
                self.do(self.stage.finish(self.steps[0], None))
                self.lines[self.steps.pop(0)] = cost

    @precondition(lambda self: self.lines)
    @rule(number=PICK)
    def cancel_a_step(self, number):
        """Its line stays reserved, and is charged like any other."""
        self.do(self.client._cancel_nowait(pick(sorted(self.lines), number)))

    @precondition(lambda self: self.lines)
    @rule(answered=st.integers(0, 3), percent=st.integers(0, 100), is_rest_unknown=st.booleans())
    def collect_the_batch(self, answered, percent, is_rest_unknown):
        self.stage.advance(61_000)  # by when it has stopped gathering lines
        look = self.do(self.store.call_with("begin_look", {"worker": "w", "skip": {}}))
        about, costs = {"worker": "w", "name": look["name"], "serial": look["serial"]}, [*self.lines.values()]
        used = [cost * percent // 100 for cost in costs[:answered]]
        lines = [{"number": number, "used": Spend(cost=cost)._asdict()} for number, cost in enumerate(used, 1)]
        with pytest.raises(ClaimLostError):  # as if the call before it had been lost
            self.do(self.store.call_with("end_look", about | {"serial": look["serial"] + 1, "is_over": True}))
        for _ in range(2):  # a resend charges nothing
            self.do(self.store.call_with("settle_lines", about | {"lines": lines}))
        while self.do(self.store.call_with("settle_rest", about | {"unconfirmed": is_rest_unknown})):
            pass
        self.do(self.store.call_with("end_look", about | {"is_over": True}))
        self.spent += sum(used)
        self.unconfirmed += sum(costs[answered:]) if is_rest_unknown else 0
        self.lines, self.lines_full = {}, False

    @invariant()
    def the_books_agree_and_stay_within_the_limit(self):
        check_invariants(self.stage.redis)
        day = self.do(self.client.status()).day
        figures = [round(dollars * 1e9) for dollars in (day.cost, day.unconfirmed, day.reserved)]
        assert figures == [self.spent + self.others, self.unconfirmed, self.reserved]
        assert sum(figures) <= self.limit
        if self.is_shared:
            told = [int(self.shared_day()[name]) for name in ("used", "unconfirmed", "reserved")]
            assert told == [self.spent, self.unconfirmed, self.reserved]
            assert sum(told) <= self.allowance

    def teardown(self):
        if getattr(self, "lines", None):  # else they would count as a leak
            self.collect_the_batch(0, 0, is_rest_unknown=False)
        super().teardown()


@pytest.mark.parametrize("machine", [Queue, Tenants, Auto, Budget, Cache, Day])
def test_random_histories(machine, shared_server, tmp_path):
    histories = (1 if issubclass(machine, Calls) else 3) * (1 if shared_server.fake else 10)
    options = settings(
        max_examples=int(os.environ.get("HISTORIES", histories)),
        stateful_step_count=40,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: machine(shared_server, tmp_path), settings=options)
