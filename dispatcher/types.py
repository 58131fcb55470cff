"""What the client returns. Times are milliseconds since the epoch, by the clock of Redis; costs are US dollars."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Annotated, Literal, NamedTuple, TypedDict, get_args

State = Literal["pending", "running", "parked", "completed", "error", "cancelled", "timeout"]
WaitingOn = Literal[
    "model_full",
    "parent_cap",
    "tenant_cap",
    "paused",
    "team_cap",
    "member",  # for any member of its team to be idle
    "dependency",
    "session",  # for its turn in the conversation
    "key",  # for the task that holds its key to end
    "children",
    "approval",  # for a person: to approve a tool call, or to answer a question
    "delay",
    "retry",
    "sleep",
    "budget",
    "tenant_budget",  # for a day or month to turn, of its tenant or of the namespace
    "provider_down",
    "provider_pause",
    "provider_batch",  # for a provider's batch to be sent, or to answer
    "rate_limit",
    "cache",  # for another call to put the prompt that they share in the provider's cache
    "worker",  # it has its slot, and every worker is at --max-jobs
    "no_worker",
]
OnConflict = Literal["queue", "join", "replace"]
TenantOrder = Literal["name", "day", "month"]
STATES: tuple[State, ...] = get_args(State)
# These reasons depend on the model's pool and are not stored with the task. `status` counts them; no list can filter
# by them.
POOL_REASONS: tuple[WaitingOn, ...] = ("model_full", "parent_cap", "tenant_cap", "paused", "provider_down", "worker")

NANOS_PER_DOLLAR = 1_000_000_000


class Claim(NamedTuple):
    """A running task's right to act, which Redis checks on each write. It can stand as a `parent`."""

    task_id: str
    token: str


Parent = str | Claim


@dataclass(frozen=True, slots=True)
class Input:
    """A pointer to content that is stored in Redis."""

    name: str
    digest: str


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    unpriced_tokens: int = 0  # tokens that `cost` leaves out, as their model has no price
    unconfirmed_cost: float = 0.0  # what calls without a full usage report may have been billed beyond `cost`


@dataclass(frozen=True, slots=True)
class Savings:
    """US dollars that calls cost less than at the list price. `cache` is net of what writing to the cache cost."""

    cache: float = 0.0
    tier: float = 0.0  # by flex, or a provider's batches


@dataclass(frozen=True, slots=True)
class TaskError:
    code: str
    message: str


@dataclass(slots=True)
class Activity:
    """What a task has done so far, as its worker last reported it."""

    updates: int = 0  # signs of progress of any kind
    turns: int = 0
    steps: int = 0
    tool_calls: int = 0
    last_tool: str = ""
    last_output: str = ""


@dataclass(frozen=True, slots=True)
class Approval:
    """What a task waits for a person to answer: a call of `tool`, or else a `question`."""

    task_id: str
    request: str
    subagent: str
    asked_at: int
    expires_at: int
    number: int | None = None  # a task numbers its approvals and questions together, from 1
    tool: str | None = None
    arguments: str | None = None  # JSON, as the tool will get them
    question: str | None = None
    may_have_run: bool = False  # the call was approved once, and then its worker was lost


@dataclass(frozen=True, slots=True)
class Decision:
    """What has become of an approval or a question."""

    state: Literal["open", "approved", "denied", "answered", "timed_out", "withdrawn"]
    text: str | None = None  # the answer, or the reason for a denial
    asked_at: int | None = None


@dataclass(slots=True)
class Task:
    id: str
    state: State
    subagent: str | None  # None on a team's board, until a member takes it
    model: str | None  # None for a batch too
    parent: str
    request: str
    session: str
    prompt: str  # its first 256 bytes
    created_at: int
    description: str = ""
    priority: int = 0
    depth: int = 1
    nested: bool = False  # its parent is a task
    sync: bool = False
    waiting_on: WaitingOn | None = None
    attempts: int = 0
    error: TaskError | None = None
    usage: Usage = Usage()
    started_at: int | None = None
    ended_at: int | None = None
    expires_at: int | None = None  # when it times out if it has not started, or in the sync lane not finished
    timeout_ms: int | None = None
    worker: str | None = None  # the worker that holds its claim. It stays set briefly after the task is stopped
    live_children: int = 0
    has_children: bool = False
    has_messages: bool = False
    after: tuple[str, ...] = ()  # the tasks that it depends on
    follows: str | None = None  # the task before it in its session
    followed_by: str | None = None
    retry_of: str | None = None  # the failed task that it is a manual retry of
    retried_as: str | None = None  # its manual retry
    tenant: str | None = None
    activity: Activity | None = None
    team: str | None = None
    member: str | None = None
    items: ItemCounts | None = None  # set if it is a batch
    version: str | None = None  # once it has run: a digest of its subagent's definition on that worker
    answered_by: str | None = None  # the model of its last answer, which may be a fallback
    failed_calls: int = 0  # model calls that have failed since its last answer
    last_failure: str | None = None  # why the latest of those failed
    resets_at: int | None = None  # if a day's or month's limit refused its call: when that period ends
    sequence: int = 0  # its position in the order of submission
    due_at: int | None = None  # when its delay, its sleep, or its wait before a retry, is over
    retries: int = 0  # how many times its retry policy has run it again
    last_error: TaskError | None = None  # the failure that its retry policy last retried
    approval: Approval | None = None
    key: str | None = None
    keep_ms: int | None = None
    changes: Changes | None = None  # if its subagent has a `repo`: a summary of its patch

    @property
    def ended(self) -> bool:
        return self.ended_at is not None


@dataclass(frozen=True, slots=True)
class Changes:
    commit: str  # what the patch applies to
    files: int  # 0 if the task changed nothing
    bytes: int


@dataclass(frozen=True, slots=True)
class Erasure:
    tasks: int  # how many it has found
    done: bool  # false if the caller stopped waiting. The fleet then finishes the erasure


@dataclass(frozen=True, slots=True)
class ItemCounts:
    total: int
    done: int
    failed: int
    run: int  # 1, and one more each time that the batch is run again


@dataclass(frozen=True, slots=True)
class Page:
    text: str
    total_chars: int
    next_offset: int | None
    had_fence: bool
    file: str | None  # a copy of the whole result, if it is long and this machine can see it


@dataclass(frozen=True, slots=True)
class Amounts:
    """One figure for each limit of a request. None means that there is no limit."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    sessions: int | None = None


@dataclass(frozen=True, slots=True)
class RequestUsage:
    parent: str
    input_tokens: int
    output_tokens: int
    cost: float
    sessions: int
    reserved: Usage
    unconfirmed: Usage  # what calls without a full usage report may have been billed beyond their charge
    limits: Amounts
    remaining: Amounts  # limits less what is spent or unconfirmed
    exhausted: str | None  # if it takes no new task, the reason
    live_tasks: int
    failed_tasks: int = 0  # failed tasks that are neither retried nor handled
    unpriced_tokens: int = 0  # tokens that `cost` leaves out, as their model has no price
    closed: bool = False  # it refuses all new work
    by_subagent: dict[str, Usage] = field(default_factory=dict)
    by_model: dict[str, Usage] = field(default_factory=dict)
    by_session: dict[str, Usage] = field(default_factory=dict)  # the 100 costliest that are still kept
    saved: Savings = Savings()


@dataclass(frozen=True, slots=True)
class PeriodUsage:
    """The present UTC day or month of a tenant, or of the namespace."""

    cost: float
    reserved: float
    unconfirmed: float
    limit: float | None
    remaining: float | None  # the limit less the cost and what is unconfirmed
    resets_at: int
    exhausted: str | None  # if it takes no new task, the reason
    unpriced: bool = False  # for a tenant: `cost` leaves out tokens whose model has no price


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    weight: float
    max_concurrent: int | None
    cost_per_day: float | None  # its own limit. `day.limit` is the one in force, which may be the settings'
    cost_per_month: float | None
    day: PeriodUsage
    month: PeriodUsage
    live_tasks: int
    active: int  # live tasks that hold a slot
    waiting: int  # live tasks that wait for a slot


@dataclass(frozen=True, slots=True)
class DailySpend:
    """What a tenant spent on one model in one UTC day."""

    tenant: str
    day: date
    model: str
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    unconfirmed: float = 0.0


@dataclass(frozen=True, slots=True)
class Member:
    name: str
    subagent: str
    session: str
    state: Literal["idle", "waiting", "working", "parked"]  # only "working" counts towards maxConcurrentMembers
    task: Task | None  # the task that it works on, or will next
    unread: int  # messages in that task's mailbox


@dataclass(frozen=True, slots=True)
class TeamStatus:
    name: str
    request: str
    captain: str  # the running task that made the team, or else the request
    members: list[Member]  # in the order that they joined
    working: int
    live_tasks: int
    max_members: int
    max_concurrent_members: int | None
    tasks: list[Task]  # the latest, oldest first


@dataclass(frozen=True, slots=True)
class Outage:
    """Why a model is down."""

    code: str  # provider_unavailable, provider_auth or provider_quota
    reason: str  # the rest of a sentence that starts with the model's name
    since: int
    failed_at: int  # when a call last failed
    next_probe_ms: int  # until a call tests the model again


@dataclass(frozen=True, slots=True)
class PoolStatus:
    model: str
    active: int
    background: int
    waiting: int
    max_concurrent: int
    sync_reserved: int
    max_queue_depth: int
    max_active_per_parent: int
    paused_ms: int  # what is left of the pause after a 429
    paused: bool = False  # whether the verb `pause` has stopped it
    outage: Outage | None = None  # while its provider is down
    waiting_on: dict[str, int] = field(default_factory=dict)  # how many of the waiters wait for each reason
    failing: int = 0  # tasks whose calls have failed since the model last answered, if too few for an outage
    open_calls: int = 0  # model calls and `spend` blocks, from tasks of any model
    overrun: str | None = None  # set while calls reserve extra, because one used more than it had reserved
    saved: Savings = Savings()  # since the namespace began
    auto: bool = False  # `max_concurrent` is what `maxConcurrent: auto` has found so far
    soft_parent_cap: bool = False  # `max_active_per_parent` holds a parent back only while another waits

    @property
    def parent_slots(self) -> int:
        """How many slots one parent can have while no other waits."""
        background = self.max_concurrent - self.sync_reserved
        return background if self.soft_parent_cap else min(background, self.max_active_per_parent)


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    id: str
    tasks: int
    host: str = ""
    pid: int = 0
    max_jobs: int = 0
    tools: tuple[str, ...] = ()
    barred_tools: tuple[str, ...] = ()  # the tools that the role keeps from its planner
    versions: dict[str, str] = field(default_factory=dict)  # by subagent, as in `Task.version`
    lacks: dict[str, str] = field(default_factory=dict)  # the subagents of its role that it cannot run, and why
    refused_efforts: dict[str, list[str]] = field(default_factory=dict)  # by model: efforts that the planner cannot use
    trouble: str | None = None  # why it cannot start some tasks for now, such as a full disk


@dataclass(frozen=True, slots=True)
class Unserved:
    """A subagent that none of the live workers can run."""

    subagent: str
    waiting: int  # how many tasks wait for it
    reason: str

    def __str__(self) -> str:
        return f"no live worker can run {self.subagent}: {self.reason}"


@dataclass(frozen=True, slots=True)
class ProviderBatch:
    """A batch at a provider, which has calls of a `map` with a deadline."""

    name: str
    task_id: str  # of the batch whose steps made the calls
    model: str
    state: Literal["gathering", "creating", "sent", "cancelling", "collected"]  # listed until it is deleted there
    lines: int  # calls
    since: int  # when it was begun or sent
    cancel_at: int  # when what is still open will be cancelled, to be done in time in another way
    provider_id: str | None = None
    done: int | None = None  # lines, if the provider tells
    trouble: str | None = None  # why the latest request about it failed


@dataclass(frozen=True, slots=True)
class Status:
    namespace: str
    now: int
    pools: list[PoolStatus]
    workers: list[WorkerStatus]
    sweeper: bool
    unclaimed: int  # tasks that have a slot and no worker yet
    tasks: int  # live and retained
    day: PeriodUsage
    month: PeriodUsage
    sweepers: list[str] = field(default_factory=list)  # the hosts of the live sweepers
    unserved: list[Unserved] = field(default_factory=list)
    provider_batches: list[ProviderBatch] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class ScheduleStatus:
    name: str
    subagent: str
    cron: str | None
    timezone: str
    every_ms: int | None
    next_at: int  # in the past while no worker is there to fire it
    last_at: int | None = None  # the time that its latest run was for
    last_task: str | None = None
    skipped: int = 0  # how many runs were skipped because the previous one was still live
    problem: str | None = None  # why its latest run was refused, if it was


@dataclass(frozen=True, slots=True)
class Event:
    """An entry of the capped log of transitions."""

    id: str
    kind: str  # submitted, started, parked, resumed, requeued, or the state that the task ended in
    task_id: str
    parent: str


class WorkOptions(TypedDict, total=False):
    """The options of both tasks and batches. A batch gives `priority` and `timeout_ms` to each of its steps."""

    tenant: Annotated[str | None, "The customer that the request belongs to. Its first task decides."]
    description: Annotated[str | None, "A few words for lists and notices."]
    priority: Annotated[int, "Lowest first."]
    timeout_ms: Annotated[int | None, "How long a task may go without progress."]
    delay_ms: Annotated[int | None, "How long it waits before it joins the queue."]
    keep_ms: Annotated[int | None, "How long it is kept after its end, read or not, in place of the settings."]
    attended: Annotated[bool | None, "Whether anybody answers its approvals. By default yes, except for `run`."]
    cwd: str | os.PathLike[str] | None


class TaskFilter(TypedDict, total=False):
    state: Annotated[State | Literal["live", "failed"] | None, "`failed` leaves out what is retried or handled."]
    code: Annotated[str | None, "The error code."]
    exception: Annotated[str | None, "The type of the exception, such as KeyError."]
    waiting_on: Annotated[WaitingOn | None, "Any reason but those of a model's queue."]
    subagent: str | None
    model: str | None
    tenant: str | None
    request: Annotated[str | None, "Every task of the request."]
    parent: Annotated[str | None, "Only the request's top-level tasks."]
    child_of: Annotated[str | Task | None, "The children of a task."]
    retried: bool | None
    since: Annotated[int | datetime | None, "Submitted at or after this time: ISO 8601, or ms since the epoch."]
    until: Annotated[int | datetime | None, "Submitted before this time."]


@dataclass(frozen=True, slots=True)
class TaskGroup:
    """The stored tasks that have the same value in each field but `count` and `latest`."""

    count: int
    state: State
    nested: bool
    failed: bool  # they failed, and are neither retried nor handled
    retried: bool
    code: str | None = None
    waiting_on: WaitingOn | None = None  # None in a model's queue
    subagent: str | None = None
    model: str | None = None
    latest: Task | None = None
    exception: str | None = None  # its type, if the code is `exception`


@dataclass(frozen=True, slots=True)
class TaskCounts:
    total: int
    failed: int  # failed tasks that are neither retried nor handled
    by_state: dict[State, int]
    groups: list[TaskGroup]
    as_of: int


@dataclass(frozen=True, slots=True)
class FailureCause:
    code: str
    subagent: str | None
    model: str | None
    count: int
    latest: Task
    exception: str | None = None  # its type, if the code is `exception`


@dataclass(frozen=True, slots=True)
class RetryReport:
    """What `retry_all` did. The keys of both fields are the ids of the failed tasks."""

    retried: dict[str, str]  # the id of the task that redoes it
    refused: dict[str, TaskError]


@dataclass(frozen=True, slots=True)
class RequestPage:
    requests: list[RequestUsage]
    live: int  # how many requests have a live task
    total: int


@dataclass(frozen=True, slots=True)
class SentMessage:
    text: str
    fate: Literal["waiting", "read", "passed_on", "undelivered"]
    task_id: str | None = None  # the task that it was passed on to
