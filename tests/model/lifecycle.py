"""The rules of a task's life, written the slow and obvious way, for test_lifecycle.py to compare the store with.

It covers dependencies, delays, sessions, keys, teams, mail, approvals, steps, sleeps, both kinds of retry, onEnd,
retention and erasure. Slots never run short here: who gets one is the subject of reference.py.

`observed` has the store's tasks after the same action. The model reads it only for the ids that the store makes up, and
to learn which way the store went where the rules allow several.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

STEP_MS = 10**8  # so that the time that really passes is noise
READ_RETENTION_MS, UNREAD_RETENTION_MS, ASK_TIMEOUT_MS = STEP_MS * 3 // 2, STEP_MS * 7 // 2, STEP_MS * 3 // 2
SESSION_RETENTION_MS = STEP_MS * 5 // 2
TENANT_OF = {"p": None, "x1": "x", "x2": "x", "y": "y"}  # by request
HANDLER, AGENT, BATCH = "a", "b", "@batch"


class RefusedError(Exception):
    """The store must refuse the action, with this error code."""


@dataclass(eq=False)
class Session:
    id: str
    subagent: str
    team: Team | None = None  # while it is a member
    member: str | None = None
    turn: Task | None = None
    last: Task | None = None
    turn_at: int = 0  # when its latest turn ended
    has_talked: bool = False  # a task has saved a conversation in it


@dataclass(eq=False)
class Team:
    request: str
    members: list[Session] = field(default_factory=list)


@dataclass
class Ask:
    """A tool call that needs approval, or else a question."""

    number: int
    is_call: bool
    expires_at: int
    state: str = "open"
    text: str | None = None  # the answer to a question
    is_used: bool = False


@dataclass
class Message:
    text: str
    fate: str = "waiting"
    task_id: str | None = None  # the task that it was passed on to


@dataclass(eq=False)
class Task:
    id: str
    subagent: str | None
    request: str
    parent: Task | None = None
    after: list[Task] = field(default_factory=list)
    not_before: int = 0
    session: Session | None = None
    team: Team | None = None
    member: str | None = None
    is_message: bool = False  # a message to an idle session made it
    tenant: str | None = None
    key: str | None = None
    reports_end: bool = False  # it is a task of onEnd
    keep_ms: int | None = None
    is_erased: bool = False

    state: str = "pending"
    code: str | None = None
    ended_at: int | None = None
    read_at: int | None = None
    claimed: bool = False
    started: bool = False
    in_line: bool = False  # it waits for its session's turn
    has_key: bool = False
    in_key_line: bool = False
    on_end: Task | None = None  # the latest task that reports its end, or on such a task the one before it
    retries: int = 0
    next_attempt_at: int = 0
    wakes_at: int = 0

    has_children: bool = False
    above: list[Task] = field(default_factory=list)  # every task that it is or was below, stored or not
    origin: Task | None = None  # the first task in its chain of retries
    retry_of: Task | None = None
    retried_as: Task | None = None
    runs: int = 1  # of a batch
    is_seen: bool = False  # its parent waits for it, or saw it fail
    is_handled: bool = False

    mail: list[Message] = field(default_factory=list)
    reports: list[Task] = field(default_factory=list)  # for an agent: the tasks below it that left a message unread
    asks: dict[str, Ask] = field(default_factory=dict)
    approvals: int = 0
    has_asked: bool = False
    journal: dict[str, object] = field(default_factory=dict)  # its messages, answers, steps, sleeps and position

    def __repr__(self):
        return self.id

    @property
    def live(self):
        return self.ended_at is None

    @property
    def unfinished(self):
        """Whether it ended without completing."""
        return self.code is not None

    @property
    def cancelled_on_purpose(self):
        return self.state == "cancelled" and self.code != "dependency_failed"

    @property
    def has_failed(self):
        return self.unfinished and not self.cancelled_on_purpose and not self.is_handled

    @property
    def is_listed_as_failed(self):
        return self.has_failed and not self.retried_as


class Lifecycle:
    def __init__(self, *, has_on_end=False):
        self.now = 0
        self.has_on_end = has_on_end
        self.tenants = dict(TENANT_OF)  # each task of onEnd adds a request
        self.tasks = []  # those that are stored, oldest first
        self.team = None  # every team has the same name, so there is at most one
        self.inbox = defaultdict(list)  # request -> (kind, task)
        self.active_at = {}  # request -> its last activity
        self.observed = {}

    # === Looking things up ===

    def where(self, **wanted):
        return [task for task in self.tasks if all(getattr(task, name) == value for name, value in wanted.items())]

    def stored(self, task):
        return task if task in self.tasks else None

    def ancestors(self, task):
        parent = self.stored(task.parent)
        return [parent, *self.ancestors(parent)] if parent else []

    def waiting_on(self, task):
        if task.state != "pending":
            return None
        if task.not_before > self.now:
            return "delay"
        if task.next_attempt_at > self.now:
            return "retry"
        if task.wakes_at > self.now:
            return "sleep"
        if any(dependency.state != "completed" for dependency in task.after):
            return "dependency"
        if not task.subagent:
            return "member"
        if task.session and task.session.turn is not task:
            return "session"
        return "key" if task.key and not task.has_key else "worker"

    def matching(self, **filters):
        """Lists the tasks that match every filter, oldest first."""

        def matches(task, name, value):
            if name == "state":
                return {"live": task.live, "failed": task.is_listed_as_failed}.get(value, task.state == value)
            facts = {
                "parent": None if task.parent else task.request,
                "child_of": task.parent and task.parent.id,
                "retried": task.retried_as is not None,
                "waiting_on": self.waiting_on(task),
                "model": f"m/{task.subagent}",
            }
            return (facts[name] if name in facts else getattr(task, name)) == value

        return [task for task in self.tasks if all(matches(task, *each) for each in filters.items())]

    # === Submitting ===

    def submit(self, subagent, request, parent=None, *, after=(), continues=None, on_conflict=None, **fields):
        """Adds a task. `continues` is the session that it joins, if it does not start one."""
        tenant, key = self.tenants[request], fields.get("key")
        rivals = self.where(live=True, tenant=tenant, key=key) if key else []
        if parent and any(rival in [parent, *self.ancestors(parent)] for rival in rivals):
            raise RefusedError("invalid")
        if rivals and on_conflict == "join":
            holders, top_level = [task for task in rivals if task.has_key], [task for task in rivals if not task.parent]
            return (holders or top_level or rivals[::-1])[0]
        for dependency in after:
            if dependency.tenant != self.tenants[request]:
                raise RefusedError("not_found")
            if parent and dependency.live and dependency in [parent, *self.ancestors(parent)]:
                raise RefusedError("invalid")
        task = Task(self.new_id(), subagent, request, parent, [*after], tenant=tenant, **fields)
        if subagent in (HANDLER, AGENT):
            # The task that starts a session has its turn at once, even if it waits for a time or a dependency.
            self.join(task, continues or Session(task.id, subagent, turn=task))
        self.add(task)
        for rival in rivals if on_conflict == "replace" else ():
            self.end(rival, "cancelled", "replaced")
        return task

    def new_id(self, about=None):
        """Returns the id that the store gave to its next task, or to the one that reports the end of `about`."""
        known = {task.id for task in self.tasks}
        for task in self.observed.values():
            is_report = task.id.startswith("end-")
            if task.id not in known and (
                is_report and task.prompt.endswith(f" {about.id}") if about else not is_report
            ):
                return task.id
        return "missing"

    def report_end(self, ended):
        task_id = self.new_id(ended)
        report = Task(task_id, HANDLER, f"task-{task_id}", tenant=ended.tenant, reports_end=True, on_end=ended.on_end)
        self.join(report, Session(task_id, HANDLER, turn=report))
        self.tenants[report.request], ended.on_end = ended.tenant, report
        self.add(report)

    def add(self, task):
        self.tasks.append(task)
        self.active_at[task.request] = self.now
        if task.parent:
            task.parent.has_children = True
            task.above += [*task.parent.above, task.parent]

    def join(self, task, session):
        task.session, task.subagent, task.team, task.member = session, session.subagent, session.team, session.member
        session.last = task

    def continue_session(self, source, request, key):
        if source.tenant != self.tenants[request]:
            raise RefusedError("not_found")
        if source.session.team and source.session.team.request != request:
            raise RefusedError("invalid")
        return self.submit(source.subagent, request, continues=source.session, key=key)

    def parent_for_sibling(self, task):
        """Returns the parent of a task that is made beside `task`. Nothing is added below a task that has ended."""
        return task.parent if task.parent and task.parent.live else None

    # === Attempts, and their ends ===

    def claim(self, task):
        task.state, task.claimed, task.started = "running", True, True

    def report(self, task, state, retry_ms=None):
        """Takes a worker's outcome. With no state, the task is handed back. "asleep" blocks it until its sleep ends."""
        task.claimed = False
        if not task.live:
            self.release(task)
        elif state == "asleep":
            self.requeue(task, None)
            task.wakes_at = task.journal["sleep"]
        elif state and not retry_ms:
            self.end(task, state, None if state == "completed" else "failed")
        else:
            self.requeue(task, retry_ms)

    def step(self, task, name, result):
        """Returns a step's result: the first that this task, or one that it redoes, has saved."""
        return task.journal.setdefault(name, result)

    def begin_sleep(self, task, ms):
        """Returns whether the task's one sleep is still to end. It ends `ms` after it first began."""
        return task.journal.setdefault("sleep", self.now + ms) > self.now

    def requeue(self, task, retry_ms):
        task.state = "pending"
        for ask in task.asks.values():
            if ask.is_used:  # an approval allows one start of its call
                ask.state = "used_up"
        if retry_ms:
            task.retries, task.next_attempt_at = task.retries + 1, self.now + retry_ms
            self.withdraw_ask(task)

    def end(self, task, state, code):
        task.state, task.code, task.ended_at, task.in_line = state, code, self.now, False
        self.active_at[task.request] = self.now
        self.withdraw_ask(task)
        parent = self.stored(task.parent)
        if not parent or parent.state == "completed":
            self.inbox[task.request].append(("ended", task))
        task.is_seen = bool(parent and parent.live and (task.is_seen or parent.subagent == AGENT))
        if not task.claimed:
            self.release(task)
        if task.reports_end and not task.parent:
            self.read(task)
        elif self.has_on_end and not (task.parent or task.is_erased):
            self.report_end(task)

    def release(self, task):
        """Passes on what an ended task still has, once no worker runs it: its unread mail, its turn and its key."""
        for about in task.reports:
            self.report_undelivered(about, task)
        task.reports, task.has_key = [], False
        if task.state == "completed":
            task.journal = {}
        if task.is_message and not task.started:
            self.report_undelivered(task, task)
        for message in task.mail:
            if message.fate != "waiting":
                continue
            if task.member and task.session.team and task.state != "cancelled":
                message.fate, message.task_id = "passed_on", self.send_to_session(task, message.text).id
            else:
                message.fate = "undelivered"
                self.report_undelivered(task, task)
        if task.session and task.session.turn is task:
            task.session.turn, task.session.turn_at = None, self.now

    def cancel(self, task, code):
        """Stops a task. If it has ended, stops what is live below it."""
        if task.live:
            self.end(task, "cancelled", code)
        else:
            for below in [each for each in self.where(live=True) if task in self.ancestors(each)]:
                self.end(below, "cancelled", "parent_ended")

    # === What follows from any change ===

    def settle(self):
        self.cancel_the_doomed()
        for task in self.where(unfinished=True):  # oldest first, so a parent comes before its children
            parent = self.stored(task.parent)
            if parent and not parent.live and (parent.is_handled or (task.is_seen and parent.state == "completed")):
                task.is_handled = True
        self.give_turns()
        for task in self.where(live=True, subagent=None):
            if idle := [session for session in task.team.members if not session.turn]:
                self.join(task, idle[0])
                idle[0].turn = task
        self.give_keys()
        if self.has_on_end:  # of several ends in one call, any may be reported first
            self.tasks.sort(key=lambda task: self.observed[task.id].sequence if task.id in self.observed else 0)

    def reasons_to_cancel(self, task):
        reasons = {"parent_ended" for ancestor in self.ancestors(task) if ancestor.unfinished}
        return reasons | {"dependency_failed" for dependency in task.after if dependency.unfinished}

    def cancel_the_doomed(self):
        cancelled = []
        while doomed := [task for task in self.where(live=True) if self.reasons_to_cancel(task)]:
            cancelled.append(doomed[0])
            self.end(doomed[0], "cancelled", min(self.reasons_to_cancel(doomed[0])))
        for task in cancelled:  # of two reasons, either may reach it first
            if (error := self.observed[task.id].error) and error.code in self.reasons_to_cancel(task):
                task.code = error.code

    def give_turns(self):
        """A free turn goes to the oldest task in the line, or to one that has come to the line in the same call."""
        waiting = [task for task in self.tasks if self.waiting_on(task) == "session"]
        for session in {task.session for task in waiting if not task.session.turn}:
            line = [task for task in waiting if task.session is session]
            allowed = [task for task in line if task.in_line][:1] + [task for task in line if not task.in_line]
            went = [
                task for task in allowed if task.id in self.observed and self.observed[task.id].waiting_on != "session"
            ]
            session.turn = (went or allowed)[0]
        for task in waiting:
            task.in_line = task.session.turn is not task

    def give_keys(self):
        """A free key goes as a free turn does."""
        waiting = [task for task in self.tasks if self.waiting_on(task) == "key"]
        for tenant, key in {(task.tenant, task.key) for task in waiting}:
            line = [task for task in waiting if (task.tenant, task.key) == (tenant, key)]
            allowed = [task for task in line if task.in_key_line][:1] + [task for task in line if not task.in_key_line]
            went = [task for task in allowed if task.id in self.observed and self.observed[task.id].waiting_on != "key"]
            if not self.where(tenant=tenant, key=key, has_key=True):
                (went or allowed)[0].has_key = True
        for task in waiting:
            task.in_key_line = True

    # === Teams ===

    def create_team(self, request, members):
        """`members` has the session id, subagent and name of each."""
        if self.team and self.team.request != request:
            raise RefusedError("conflict")
        if not self.team:
            self.team = team = Team(request)
            team.members = [Session(session_id, subagent, team, name) for session_id, subagent, name in members]
        self.active_at[request] = self.now

    def assign(self, session, key):
        """Gives a task to a member, or with None puts it on the board."""
        return self.submit(session and session.subagent, self.team.request, continues=session, team=self.team, key=key)

    def disband(self):
        for task in self.where(live=True, team=self.team):
            self.end(task, "cancelled", "cancelled")
        for session in self.team.members:
            session.team = session.member = None
        self.team = None

    # === Mail ===

    def send(self, task, text):
        """Returns the task that gets the message."""
        if task.subagent == BATCH or not (task.subagent or task.live):
            raise RefusedError("invalid")
        if (ask := self.open_ask(task)) and not ask.is_call:
            self.decide(task, None, "answered", text)  # it names no number, so it can answer only the first
        elif task.live:
            task.mail.append(Message(text))
        elif task.has_asked and task.subagent == HANDLER:  # a late answer must not run the handler again
            raise RefusedError("conflict")
        else:
            return self.send_to_session(task, text)
        return task

    def send_once(self, sender, task, text):
        """Sends a running task's message to a live task, unless it or a task that it redoes has sent that one."""
        if text not in sender.journal:
            task.mail.append(Message(text))
        return sender.journal.setdefault(text, task)

    def send_to_session(self, ended, text):
        session, parent = ended.session, self.parent_for_sibling(ended)
        last = self.stored(session.last) or ended
        candidates = [session.turn, *self.where(session=session, in_line=True), last if last.retry_of else None]
        receiver = next((task for task in candidates if task and task.live), None)
        if not receiver:
            if last.code != "interrupted" or last.started or last.retried_as or last.is_message:
                fields = {"is_message": True, "key": None if session.member else last.key, "keep_ms": last.keep_ms}
                woken = self.submit(session.subagent, ended.request, parent, continues=session, **fields)
                woken.in_line = session.turn is not None
                return woken
            receiver = self.copy(last, ended.request, parent)  # its prompt never reached the conversation
        receiver.mail.append(Message(text))
        return receiver

    def report_undelivered(self, about, sender):
        """Tells the nearest agent above `sender` that a message to `about` was not read, or else the producer."""
        parent = self.parent_for_sibling(sender)
        if not parent:
            self.inbox[about.request].append(("undelivered", about))
            self.active_at[about.request] = self.now
        elif parent.subagent == AGENT:
            parent.reports.append(about)
        else:
            self.report_undelivered(about, parent)

    # === Approvals and questions ===

    def open_ask(self, task):
        return next((ask for ask in task.asks.values() if ask.state == "open" and ask.expires_at > self.now), None)

    def withdraw_ask(self, task):
        for ask in task.asks.values():
            if ask.state == "open":
                ask.state = "withdrawn"

    def ask(self, task, key, is_call):
        """Asks a person, or looks at what became of the same ask. Returns its state."""
        task.has_asked = True
        if key in task.journal:
            return "answered"
        ask = task.asks.get(key)
        if not ask or ask.state in ("withdrawn", "used_up"):
            self.withdraw_ask(task)
            task.approvals += 1
            ask = task.asks[key] = Ask(task.approvals, is_call, self.now + ASK_TIMEOUT_MS)
            self.inbox[task.request].append(("approval" if is_call else "question", task))
        elif ask.state == "open" and ask.expires_at <= self.now:
            ask.state = "timed_out"
        ask.is_used = ask.state == "approved"
        return ask.state

    def decide(self, task, number, state, text):
        """A decision applies to the open request with that number, or with none to the first. A repeat does nothing."""
        ask, open_ask = (
            next((ask for ask in task.asks.values() if ask.number == (number or 1)), None),
            self.open_ask(task),
        )
        is_repeat = ask and (state, text) == ("approved" if ask.is_used else ask.state, ask.text)
        if ask and ask is open_ask and state in ("denied", "approved" if ask.is_call else "answered"):
            ask.state, ask.text = state, text
            if state == "answered":
                task.journal["question"] = text
        elif not is_repeat or (open_ask and not number):
            raise RefusedError("conflict")
        return task

    # === Manual retry ===

    def latest_retry(self, task):
        """Returns the end of the task's chain of retries, or None if a link of it has been purged."""
        task = self.stored(task)
        return self.latest_retry(task.retried_as) if task and task.retried_as else task

    def was_abandoned(self, task):
        latest = self.latest_retry(task)
        return latest is not None and latest.cancelled_on_purpose and not latest.is_handled

    def retry(self, task):
        """Returns the task that redoes the work."""
        if task.retried_as and not self.stored(task.retried_as):
            raise RefusedError("not_found")
        if task.retried_as and (task.retried_as.retry_of is task or not self.was_abandoned(task)):
            return task.retried_as
        if task.live and task.runs > 1:
            return task
        if task.live or task.claimed:
            raise RefusedError("still_running")
        if task.state == "completed":
            raise RefusedError("invalid")
        if task.subagent != BATCH:
            return self.copy(task, task.request, self.parent_for_sibling(task))
        if any(ancestor.unfinished for ancestor in self.ancestors(task)):
            raise RefusedError("invalid")
        return self.reopen(task, self.parent_for_sibling(task))

    def copy(self, task, request, parent):
        team = None if task.subagent else self.team
        if not task.subagent and not team:
            raise RefusedError("not_found")
        for dependency in task.after:
            if task.code == "dependency_failed" and dependency is self.cause_of(task) and not self.stored(dependency):
                raise RefusedError("not_found")
            if (latest := self.latest_retry(dependency)) and latest.unfinished:
                raise RefusedError("invalid")
        after = [*dict.fromkeys(filter(None, map(self.latest_retry, task.after)))]
        if team and team.request != request:
            raise RefusedError("not_found")
        resumes = not task.session or task.session.last is task
        again = self.submit(
            task.subagent, request, parent, after=after, continues=task.session, team=team, key=task.key
        )
        if task.reports_end:
            again.reports_end, again.on_end, task.on_end = True, task.on_end, again
        again.not_before, again.keep_ms = task.not_before, task.keep_ms
        self.link(task, again, resumes)
        return again

    def cause_of(self, task):
        """Returns the dependency whose failure cancelled the task. Of several that failed, it may be any."""
        return next(each for each in task.after if f'"{each.id}"' in self.observed[task.id].error.message)

    def link(self, task, again, resumes_conversation=False):
        """Makes `again` the task that redoes `task`. An agent's journal is of use only in its own conversation."""
        task.retried_as, again.retry_of = again, task
        again.origin = task.origin or task
        if resumes_conversation or task.subagent != AGENT:
            again.journal, task.journal = task.journal, {}

    def reopen(self, batch, parent):
        """Runs a batch again, as the newest task."""
        if batch.claimed:
            raise RefusedError("still_running")
        batch.state, batch.parent, batch.runs, batch.after = "pending", parent, batch.runs + 1, []
        batch.code = batch.ended_at = batch.retried_as = None
        batch.is_seen = batch.is_handled = False
        batch.next_attempt_at = 0
        self.tasks.remove(batch)
        self.add(batch)
        return batch

    def left_undone(self, retry):
        """Lists the unfinished children of the tasks that `retry` redoes, unless they have a retry of their own."""
        return [
            task
            for task in self.where(unfinished=True)
            if retry.origin and self.stored(task.parent) not in (None, retry)
            if (task.parent.origin or task.parent) is retry.origin and task.parent.unfinished
            if not (task.retried_as and task.retried_as.retry_of is task)
        ]

    def redo(self, child, retry):
        """Has a manual retry dispatch again what the task that it retries left undone."""
        if child.subagent == BATCH:
            return self.reopen(child, retry)
        self.link(child, self.submit(child.subagent, retry.request, retry))
        return child.retried_as

    def retry_in_bulk(self, task):
        """Returns the task that redoes one task of a list, or None if there is nothing to redo."""
        if task.retried_as or not task.unfinished:
            return self.retry(task)
        top = task
        for ancestor in self.ancestors(task):
            if not ancestor.unfinished:
                break
            if not (task.has_failed and ancestor.has_failed and self.was_abandoned(ancestor)):
                top = ancestor
        top = self.latest_retry(top)
        if task.is_handled or (top and top.is_handled):
            return None
        if not top or top.state == "completed":
            task.is_handled = True
            return None
        if top.unfinished and top.is_seen and top.parent.live:
            raise RefusedError("still_running")
        if task.has_failed and top.cancelled_on_purpose:
            raise RefusedError("invalid")
        again = top if top.live else self.retry(top)
        if again is not task:
            task.retried_as = task.retried_as or again
        return again

    # === Retention ===

    def read(self, task):
        if task.state == "completed" and task.read_at is None:
            task.read_at = self.now

    def forget_idle_requests(self):
        for request, time in [*self.active_at.items()]:
            if time + UNREAD_RETENTION_MS <= self.now and not self.where(request=request, live=True):
                if self.team and self.team.request == request:
                    self.disband()
                self.inbox[request].clear()

    def may_be_retried(self, task):
        """Returns whether the task, a retry of it or a task above it can still run, and so needs its children."""
        if not self.stored(task) or task.live:
            return self.stored(task) is not None
        if self.stored(task.retried_as):
            return self.may_be_retried(task.retried_as)
        in_time = task.ended_at + (task.keep_ms or UNREAD_RETENTION_MS) > self.now
        return task.unfinished and (in_time or self.may_be_retried(task.parent))

    def kept_until(self, task):
        if task.keep_ms:
            return task.ended_at + task.keep_ms
        until = task.ended_at + UNREAD_RETENTION_MS if task.read_at is None else task.read_at + READ_RETENTION_MS
        if not (task.session and task.session.has_talked):
            return until
        last_turn_at = self.now if task.session.turn else max(task.session.turn_at, task.ended_at)
        return max(until, last_turn_at + SESSION_RETENTION_MS)

    def is_of_report(self, task, ended):
        return bool(ended.on_end) and task.request == f"task-{ended.on_end.id}"

    def must_keep(self, task):
        if task.live or task.claimed:
            return True
        return bool(
            self.kept_until(task) > self.now
            or any(task in other.after or task in self.ancestors(other) for other in self.where(live=True))
            or self.may_be_retried(task.parent)
            or (task.retried_as and (task.origin or task.has_children) and self.may_be_retried(task))
            or (task.team and task.team is self.team)
            or self.stored(task.on_end)
            or any(self.is_of_report(other, task) for other in self.tasks)
        )

    # === Erasure ===

    def has_data_of(self, task, other):
        """Returns whether `task` must be erased together with `other`."""
        return (
            other in (*task.above, task.retry_of)
            or task is other.retry_of
            or self.is_of_report(task, other)
            or (task.session is not None and task.session is other.session)
        )

    def erase(self, *, task=None, request=None, tenant=None):
        """Stops the tasks, and returns them. They stay until `forget_erased`."""
        found = [task] if task else self.where(request=request) if request else self.where(tenant=tenant)
        for each in found:
            found += [other for other in self.tasks if other not in found and self.has_data_of(other, each)]
        for each in found:
            each.is_erased = True
        for each in found:
            if each.live:
                self.end(each, "cancelled", "cancelled")
            if each.session and each.session.team:
                each.session.team.members.remove(each.session)
                each.session.team = each.session.member = None
        if (
            self.team
            and not task
            and (request == self.team.request or tenant == (self.tenants[self.team.request] or ""))
        ):
            self.disband()
        return found

    def forget_erased(self):
        """Deletes the erased tasks, once their worker has let go."""
        for task in self.where(is_erased=True, claimed=True):
            self.report(task, "cancelled")
        self.settle()
        self.tasks = self.where(is_erased=False)
