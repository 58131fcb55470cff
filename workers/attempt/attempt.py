"""Gives a runner what one attempt at a task needs: its inputs, its output, its children and its retry policy."""

from __future__ import annotations

import asyncio
import json
import random
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence, Sized
from concurrent.futures import Future
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal

import structlog
from arq import Retry

from dispatcher.client.specs import TaskSpec
from dispatcher.config import Subagent
from dispatcher.config.role import RetryPolicy, SandboxConfig
from dispatcher.context import in_spend
from dispatcher.errors import ClaimLostError, ConfigError, InvalidInputError, QueueFullError, TaskFailedError
from dispatcher.limits import MAX_MS, MAX_OUTPUT_BYTES, MAX_PROMPT_BYTES, MAX_STEPS_BYTES, MIB, PAGE_CHARS
from dispatcher.names import BATCH, DELEGATE, PLANNER
from dispatcher.results.output import Sidecars, file_stamp
from dispatcher.steps import Pending, Sleep
from dispatcher.store import Store
from dispatcher.store.attempts import PackedPatch
from dispatcher.store.workers import Job
from dispatcher.support import paths
from dispatcher.support.text import json_within
from dispatcher.support.waits import best_effort
from dispatcher.types import Activity, Task
from workers.attempt.host import GatewayCalls, Host
from workers.attempt.parking import Mailbox, Parking, Person, Progress, why_refused
from workers.programs import environment
from workers.programs.checkout import Checkout
from workers.programs.program import run_program
from workers.programs.sandbox import Sandbox
from workers.providers.meter import Meter
from workers.providers.prices import Pricing, SpendBlock, price_of, priced
from workers.transcript import TranscriptWriter

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

log = structlog.get_logger()

_WRITERS = threading.Semaphore(4)  # how many sidecars are written at once
_NAME_BYTES = 200  # of each part of an input's path
_MAX_FOLDERS = 16
_FIRST_LOOK_SECONDS, _LAST_LOOK_SECONDS = 0.05, 1.0  # how often a parked sleep looks whether the attempt can end
_AS_IN_ARQ = RetryPolicy(attempts=5, backoff_ms=0)  # for a handler that raises Retry and has no policy

# Why an attempt was stopped. "ended": Redis has ended the task or given it to another worker. "hand_back": this worker
# gives the task up, to run again elsewhere.
Stop = Literal["ended", "hand_back"]


class Attempt:
    """One run of a task under one claim: all that its runner, its tools and its `ctx` work with."""

    checkout: Checkout | None = None  # if its subagent has a `repo`
    unsaved_patch: PackedPatch | None = None  # the latest snapshot, until it is saved
    saves: int | None = None  # as in the reply to its latest checkpoint
    _patch: bytes | None = None

    def __init__(self, host: Host, job: Job, tracer: Tracer | None) -> None:
        self.host = host
        self.store = host.store
        self.client = host.client
        self.job = job
        self.task = task = job.task  # as it was when it was claimed
        self.claim = job.claim
        self.is_batch = task.subagent == BATCH
        self.claimed_at = job.now  # in ms, by the clock of Redis
        self.prompt = job.payload["prompt"]
        self.schema = job.payload.get("schema")  # as JSON
        self.checkpoint: str | None = job.payload.get("checkpoint")  # the last one saved, by any attempt
        # For the gateway's replay: the ids of the kept answers since this attempt's last checkpoint, of those that
        # the checkpoint it resumed from covers, and of the steps that are under way.
        self.answers: list[str] = []
        self.covered_answers: Collection[str] = ()
        self.running_steps: set[str] = set()
        self.inputs: list[Path] = []
        self.inputs_folder: Path | None = None
        self.sandbox: Sandbox | None = None
        self.arq_context: dict[str, Any] = {}  # what `ctx[...]` reads
        self.output = Output()
        self.progress = Progress(task.activity or Activity())
        self.parking = Parking(self.store, self.claim, host.capacity, host.live, self.progress)
        self.transcript = TranscriptWriter(host.transcripts, job, tracer)
        self.meter = Meter(self.store, self.claim, self.parking, self.progress, host.live, self.transcript)
        self.mailbox = Mailbox(self.store, job, self.parking, host.live)
        self.caller: GatewayCalls | None = None  # set when the task first uses the gateway
        self.stopped: Stop | None = None
        self.abandoned = False
        self.misfit: str | None = None  # the handler's signature, if the arguments did not fit it
        self.items: tuple[int, int] | None = None  # done and failed, once all of a batch's items are over
        self.asleep = False  # it was stopped because its handler sleeps
        self.wake_at: int | None = None  # when the first sleep ends that was open as it was stopped
        self._sleeps: list[int] = []  # when each open sleep ends, by the clock of Redis
        self._parked_sleeps = 0
        self.runner: asyncio.Task[object] | None = None
        self._subagent: Subagent | None = None

    @property
    def subagent(self) -> Subagent:
        """The task's subagent as this worker's role defines it, but on the model whose slot the task holds."""
        if self._subagent:  # `cached_property` is slow on first use, which every task would pay for
            return self._subagent
        role, config, name = self.host.role, self.host.live.config, self.task.subagent
        if name == PLANNER:
            found = replace(role.planner, reasoning_effort=config.planner_effort)
        elif name == DELEGATE:
            effort = config.settings.worker_reasoning_effort
            found = replace(role.planner, id=DELEGATE, name="Delegate", prompt="", reasoning_effort=effort)
        elif name in role.subagents:
            found = role.subagents[name]
        else:
            raise ConfigError(f"this worker's role has no subagent {name!r}: restart it with the published role")
        self._subagent = found if found.model == self.task.model else replace(found, model=str(self.task.model))
        return self._subagent

    @cached_property
    def origin(self) -> tuple[str, int]:
        """The task id and sequence number that the journal's ids derive from. A manual retry keeps the first task's."""
        stored = self.job.payload.get("origin")
        return tuple(json.loads(stored)) if stored else (self.task.id, self.task.sequence)

    @cached_property
    def person(self) -> Person:
        return Person(self.store, self.claim, self.parking, self.host.live, self.transcript)

    def gateway(self) -> GatewayCalls:
        return self.caller or self.host.admit_to_gateway(self)

    @property
    def price(self) -> Pricing | None:
        """The price of the task's own model."""
        return price_of(self.subagent.model, self.host.role.models.get(self.subagent.model))

    @cached_property
    def cwd(self) -> Path:
        """The workspace, or the folder in it that the task was given."""
        workspace, given = self.host.workspace, self.job.payload.get("cwd")
        return paths.resolve_cwd(workspace, given) if given else workspace

    @cached_property
    def workdir(self) -> Path:
        """The folder in which programs and tools work: `cwd`, unless the task is given one of its own."""
        return self.cwd

    def open_sandbox(self, config: SandboxConfig) -> None:
        """Makes the task's sandbox. It works in an empty folder, unless it was given a `cwd` to read."""
        self.sandbox = sandbox = Sandbox(config, self.host.role.folder, self.host.workspace)
        sandbox.inputs = self.inputs_folder
        if "cwd" in self.job.payload and not self.subagent.repo:
            sandbox.root, sandbox.is_read_only = self.cwd, True
        self.workdir = sandbox.root

    def as_seen(self, path: Path) -> str:
        """Returns the name by which the task's programs know a path."""
        return self.sandbox.inside(path) if self.sandbox else str(path)

    async def run_program(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        gateway: bool = False,
        network: bool = False,
        **streams: Any,
    ) -> int:
        """Calls `run_program` in the task's folder, inside its sandbox if it has one. `env` adds variables.

        With `gateway` the program can call a model, and otherwise it gets no secret. `network` lets it out of the
        sandbox's own network.
        """
        streams.setdefault("idle_seconds", self.host.live.settings.idle_debounce_ms / 1000)
        env = {"PWD": self.as_seen(self.workdir), **(env or {})}
        caller = self.gateway() if gateway and self.subagent.gateway else None
        if self.sandbox:
            address = (caller.url, caller.key) if caller else None
            return await self.sandbox.run(argv, cwd=self.workdir, env=env, gateway=address, network=network, **streams)
        if caller:
            given = caller.env
        else:
            given = environment.with_real_keys() if gateway else environment.for_bash(self.host.role)
        return await run_program(argv, cwd=self.workdir, env={**given, **env}, **streams)

    def child_cwd(self, given: object, *, for_batch: bool = False) -> str | None:
        """Returns a child's folder, relative to the workspace: this task's own, or the given one inside it."""
        folder = paths.as_cwd(self.host.workspace, paths.resolve_cwd(self.cwd, str(given)) if given else self.cwd)
        # A tenant's task or a batch's step that has no folder gets fewer tools, so for them the workspace is ".".
        needs_name = self.task.tenant or self.is_batch or for_batch
        return folder or ("." if needs_name and (given or self.job.payload.get("cwd")) else None)

    def reads_only_inputs(self, tool: str) -> bool:
        """Returns whether a tool must stay out of the workspace, which may have other tenants' files."""
        is_shared = self.workdir == self.cwd and not self.job.payload.get("cwd")
        return bool(self.task.tenant) and is_shared and not self.subagent.names(tool)

    def write(self, text: str) -> None:
        """Adds to the output that is kept if the runner does not return. It counts as progress."""
        self.output.write(text)
        self.progress.wrote(text)

    def stream(self, text: str) -> None:
        """Calls `write`, and also sends the text to the task's stream."""
        self.write(text)
        self.transcript.output(text)

    async def history(self) -> list[str]:
        """Reads the session's conversation: the entries that this task and earlier ones have saved."""
        return await self.store.attempts.history(self.task.session)

    async def snapshot(self) -> None:
        """Notes the checkout's files as they are now, for the next `save`."""
        if checkout := self.checkout:
            async with checkout.lock:
                if (patch := await checkout.patch()) != self._patch:
                    self.unsaved_patch = await asyncio.to_thread(PackedPatch.of, checkout.commit, patch)
                    self._patch = patch

    async def save(self, checkpoint: str, **more: Any) -> bool:
        """Atomically saves the checkpoint, how much mail was taken, the latest snapshot, and `more`.

        That is an agent's conversation (`entries`, from `start`), or a handler's position (`parts` and `new_part`).
        Returns whether the task has nothing to read and no child to wait for.
        """
        if (fitted := json_within(checkpoint, MAX_PROMPT_BYTES)) is None:
            raise InvalidInputError(f"a checkpoint is at most {MAX_PROMPT_BYTES // MIB} MiB")
        activity = self.progress.activity_text()
        fields = {"checkpoint": fitted, "activity": activity, **more}
        cursors = {"mail_read": self.mailbox.messages_taken, "inbox_read": self.mailbox.notices_taken}
        is_idle = await self.save_with_patch(fields | cursors)
        self.checkpoint = checkpoint
        self.progress.reset_clock()
        return is_idle

    async def save_with_patch(self, fields: Mapping[str, Any]) -> bool:
        """Stores the latest snapshot and these fields of a checkpoint. Returns as `save` does."""
        patch = self.unsaved_patch
        reply = await self.store.attempts.checkpoint(self.claim, {**fields, "saves": self.saves}, patch)
        self.saves = max(self.saves or 0, reply.saves)
        if self.unsaved_patch is patch:
            self.unsaved_patch = None
        return reply.is_idle

    async def read_position(self) -> list[str]:
        return await self.store.attempts.position(self.claim)

    def read_step(self, step_id: str, *, blocking: bool) -> Pending[str | None]:
        if self.job.has_journal:
            return self.host.call_redis(lambda store: store.attempts.read_step(self.claim, step_id), blocking=blocking)
        nothing = Future[str | None]()  # no earlier attempt has saved anything
        nothing.set_result(None)
        return nothing

    def save_step(self, step_id: str, text: str, reads: dict[str, int], *, blocking: bool) -> Pending[None]:
        async def save(store: Store) -> None:
            if not await store.attempts.save_step(self.claim, step_id, text, reads):
                message = f"the results of a task's steps take at most {MAX_STEPS_BYTES // MIB} MiB in all"
                raise TaskFailedError.built_in(message, "limit")

        self.progress.note()
        return self.host.call_redis(save, blocking=blocking)

    def noting_step(self, name: str) -> AbstractContextManager[None]:
        return self.transcript.handler_step(name)

    async def sleep(self, sleep: Sleep, reads: dict[str, int], open_entries: Sized) -> int:
        """Returns a sleep's end time once that has come, or ends the attempt until then.

        The attempt ends only when its handler has nothing else under way, so that no paid work is cut short. Until
        then the task is parked.
        """
        self.refuse_inside_spend("sleep")
        ms = min(sleep.ms, 1) if self.host.in_test else sleep.ms
        wake_at, left_ms = await self.store.attempts.begin_sleep(self.claim, sleep.ids, ms, reads)
        if left_ms <= 0:
            return wake_at
        if left_ms == ms:  # or else an earlier attempt began it
            self.transcript.sleep(wake_at)
        over_at = time.monotonic() + left_ms / 1000

        def is_idle() -> bool:
            is_calling = self.caller and self.caller.is_calling
            is_busy = len(open_entries) > len(self._sleeps) or self.parking.is_busy(self._parked_sleeps) or is_calling
            return sleep.may_end_attempt and not is_busy

        self._sleeps.append(wake_at)
        try:
            if (sleep.is_alone and is_idle()) or await self._park_until_idle(is_idle, over_at):
                self.asleep = self.asleep or not self.stopped
                self.stop("hand_back")
                await asyncio.sleep(0)  # lets the cancellation reach the handler
            self.check()
            return wake_at
        finally:
            self._sleeps.remove(wake_at)

    async def _park_until_idle(self, is_idle: Callable[[], bool], over_at: float) -> bool:
        """Returns True once the task has been idle at two looks in a row, or False at the monotonic time `over_at`."""
        self._parked_sleeps += 1
        try:
            async with self.parking.parked():
                pause, was_idle = _FIRST_LOOK_SECONDS, False
                while (left := over_at - time.monotonic()) > 0:
                    # Give a user's agent longer: the gateway sees nothing of it while it prepares its next call.
                    grace = _LAST_LOOK_SECONDS if self.caller else _FIRST_LOOK_SECONDS
                    await asyncio.sleep(min(left, grace if was_idle else pause))
                    if self.parking.is_frozen:  # the attempt is over, and its handler left this sleep behind
                        raise asyncio.CancelledError
                    if (idle := is_idle()) and was_idle:
                        self.parking.freeze()  # it needs no slot again
                        return True
                    pause, was_idle = min(pause * 2, _LAST_LOOK_SECONDS), idle
                return False
        finally:
            self._parked_sleeps -= 1

    async def take_messages(self, most: int | None = None) -> list[str]:
        messages = await self.mailbox.take_messages(most)
        for text in messages:
            self.transcript.message(text)
        return messages

    async def ask(self, key: str, question: str, timeout_ms: int | None) -> str:
        """Returns a person's answer. Raises TaskFailedError if none comes."""
        answer = await self.person.ask(key, question, **({"timeout_ms": timeout_ms} if timeout_ms else {}))
        if answer.state != "answered":
            is_late = timeout_ms and answer.state == "timed_out"
            why = f"nobody answered within {timeout_ms} ms" if is_late else why_refused(answer)
            raise TaskFailedError.built_in(f"its question got no answer: {why}", "unanswered")
        return answer.text

    def spend(self, **amounts: Any) -> Spending:
        return Spending(self, SpendBlock(self.price, **amounts))

    def report_usage(self, **amounts: Any) -> Awaitable[None]:
        return self.meter.report(priced(self.price, **amounts))

    def refuse_inside_spend(self, action: str) -> None:
        self.parking.refuse_inside_spend(action)

    async def submit_child(self, spec: TaskSpec, wait_for_room: bool = True) -> Task:
        """Submits a child. While the queue is full this task parks, as it may hold the slot that the queue needs."""
        try:
            return await self.client._submit(spec, self.claim)
        except QueueFullError:
            if not wait_for_room:
                raise
        async with self.parking.parked():
            return await self.client._submit(spec, self.claim, wait_for_room=True)

    async def wait_for(self, task_id: str, timeout: float | None = None) -> Task:
        """Parks this task until the other has ended, and returns that one."""
        self.check()
        self.refuse_inside_spend("wait for a task")
        async with self.waiting_for(task_id) as found:
            if not found.ended:
                async with self.parking.parked():
                    found = await self.client.wait(found.id, timeout)
        self.skip_notice(found)
        return found

    def skip_notice(self, task: Task) -> None:
        """Keeps the notice of a child's end from the agent's model: the tool that waited decides what to tell it."""
        if task.parent == self.task.id:
            self.mailbox.heard.add(task.id)

    @asynccontextmanager
    async def waiting_for(self, task_id: str) -> AsyncIterator[Task]:
        """Tells Redis that the block waits for a task, so that Redis can refuse a wait that would deadlock."""
        try:
            yield await self.store.attempts.begin_wait(self.claim, task_id)
        except (TimeoutError, asyncio.CancelledError):
            async with best_effort():
                await self.store.attempts.give_up_wait(self.claim, task_id)
            raise

    async def reach(self, task_id: str) -> Task:
        """Reads a task on behalf of this one. Raises NotFoundError for another tenant's."""
        self.check()
        return await self.store.attempts.reach(self.claim, task_id)

    def stop(self, why: Stop, *, abandon: bool = False) -> None:
        """Cancels the runner. A thread cannot be cancelled, and is waited for until a call with `abandon`."""
        first = self.stopped is None
        self.stopped = self.stopped or why
        self.wake_at = self.wake_at or min(self._sleeps, default=None)
        self.parking.freeze()
        if self.caller:
            self.caller.cancel_calls()
        if self.runner and (first or abandon):
            self.runner.cancel()
        self.abandoned |= abandon

    def check(self) -> None:
        if self.asleep:  # this is no Exception, so that the handler's own error handling lets it pass
            raise asyncio.CancelledError
        if self.stopped:
            raise ClaimLostError(f"task {self.task.id!r} was stopped")


class Spending:
    """Reserves a `ctx.spend` block's amounts on entry, and on exit charges what the block says that it used."""

    def __init__(self, attempt: Attempt, block: SpendBlock) -> None:
        self._attempt = attempt
        self._block = block

    async def __aenter__(self) -> SpendBlock:
        self._attempt.refuse_inside_spend("spend again")
        self._number = await self._attempt.meter.begin_spend(self._block.used)
        self._was_in_spend = in_spend.get()
        in_spend.set(True)
        return self._block

    async def __aexit__(self, *_: object) -> None:
        in_spend.set(self._was_in_spend)
        await self._attempt.meter.settle(self._number, self._block.used)


class Output:
    """What a task has written so far, up to the size limit."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def write(self, text: str) -> None:
        room = MAX_OUTPUT_BYTES - len(self._bytes)
        encoded = text[: room + 1].encode(errors="replace")
        self._bytes += encoded[:room]
        if len(encoded) > room:
            size = f"{MAX_OUTPUT_BYTES // MIB} MiB"
            raise TaskFailedError.built_in(f"the output passed {size}; the first {size} are kept", "output_too_large")

    def clear(self) -> None:
        self._bytes.clear()

    def text(self) -> str:
        return self._bytes.decode(errors="ignore")  # the limit can cut a character in two


async def store_output(attempt: Attempt, text: str, fenced: str | None) -> dict[str, Any]:
    """Uploads a long result and writes its sidecar. Returns the fields to send with the task's outcome."""
    result, raw = (text, None) if fenced is None else (fenced, text)
    with attempt.progress.waiting():
        try:
            # Upload first: Redis checks the claim, so a worker that has lost the task writes no file.
            stored = await attempt.store.attempts.store_output(attempt.claim, result, raw)
        except ClaimLostError:
            return {}
        # A tenant's result gets no file: the workspace is where other tenants' commands work.
        if len(result) > PAGE_CHARS and not attempt.task.tenant:
            try:
                stored |= await _write_sidecar(attempt.host, attempt.task.id, result)
            except OSError as error:
                reason = str(error) or "materializeTimeoutMs passed"
                log.warning("the result is in Redis, but has no file", reason=reason)
    return stored


async def _write_sidecar(host: Host, task_id: str, result: str) -> dict[str, str]:
    """Writes the file in a daemon thread, so that a hung disk blocks neither the thread pool nor the worker's exit."""
    seconds, written = host.live.settings.materialize_timeout_ms / 1000, Future[dict[str, str]]()

    def write() -> None:
        if not _WRITERS.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            return
        try:
            if written.set_running_or_notify_cancel():
                file = Sidecars(host.workspace).write(task_id, result)
                stamp = file_stamp(file)
                written.set_result({"file": str(file), "stamp": stamp} if stamp else {})
        except OSError as error:
            written.set_exception(error)
        finally:
            _WRITERS.release()

    threading.Thread(target=write, name="sidecar", daemon=True).start()
    async with asyncio.timeout(seconds):
        return await asyncio.wrap_future(written)


async def fetch_inputs(store: Store, pointers: str, folder: Path) -> list[Path]:
    """Writes a task's inputs into `folder`. `pointers` is the JSON list of their names and digests."""
    return [
        await asyncio.to_thread(_write_input, folder, pointer["name"], number, await store.read_blob(pointer["digest"]))
        for number, pointer in enumerate(json.loads(pointers), 1)
    ]


def _write_input(folder: Path, name: str, number: int, content: bytes) -> Path:
    """Writes one input. Its name comes from the producer, so parts that could leave the folder are dropped."""
    parts = [part for part in PurePosixPath(name.replace("\0", "")).parts if part.strip("/.")]
    parts = [part.encode()[-_NAME_BYTES:].decode(errors="ignore") for part in parts[-_MAX_FOLDERS:]]
    path = folder.joinpath(*parts or [f"input-{number}"])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
    except (FileExistsError, NotADirectoryError):  # two inputs have one name
        return _write_input(folder, f"{number}/{path.relative_to(folder)}", number + 1, content)
    return path


class ExitStatusError(TaskFailedError):
    """A command exited with a non-zero status. It is the only TaskFailedError that a retry policy applies to."""

    code = "command"


def retry_delay_ms(error: BaseException, policy: RetryPolicy | None, retries: int) -> int | None:
    """Applies the retry policy after `retries` earlier retries. Returns the delay, or None if the task is to end."""
    if isinstance(error, Retry):
        policy = policy or _AS_IN_ARQ
    elif isinstance(error, TaskFailedError | ClaimLostError) and not isinstance(error, ExitStatusError):
        return None
    if policy is None or retries + 1 >= policy.attempts:
        return None
    if isinstance(error, Retry) and error.defer_score is not None:
        return min(max(error.defer_score, 0), MAX_MS)
    return round(min(policy.backoff_ms << min(retries, 64), policy.max_backoff_ms) * random.uniform(0.5, 1))
