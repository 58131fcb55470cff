"""Runs one claimed task: calls its runner, enforces its timeouts, and turns whatever happens into an outcome."""

from __future__ import annotations

import asyncio
import time
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path

import structlog
from arq import Retry

from dispatcher.errors import BudgetExceededError, ClaimLostError, DispatchError, TaskFailedError
from dispatcher.limits import PAGE_CHARS
from dispatcher.metered import current_gateway
from dispatcher.results.output import extract_result
from dispatcher.results.schema import mismatch
from dispatcher.store.workers import Outcome
from dispatcher.support.text import encodable
from dispatcher.support.waits import first_cause
from dispatcher.types import State
from workers.attempt.attempt import Attempt, fetch_inputs, retry_delay_ms, store_output
from workers.attempt.checks import refuse_missing_check
from workers.attempt.repo import checked_out
from workers.programs.scratch import SetupError, make_folder, remove_folder, setting_up
from workers.runners import Runners

log = structlog.get_logger()

Ending = tuple[State, str | None, str | None]  # state, error code, error message
_COMPLETED: Ending = ("completed", None, None)
CHECK_TIMEOUTS_SECONDS = 0.5  # the worker calls `check_timeouts` within this time of a task's start
# A task that cannot be set up is handed back after this long. By then Redis knows that this worker takes no more of its
# kind. If only that task is affected, as by inputs that do not fit the disk, the pause keeps it from spinning.
_SETUP_PAUSE_SECONDS = 1.0
_MESSAGE_CHARS = 4000
_CODE_CHARS = 64
_NO_SPAN = nullcontext()


class Execution:
    """One attempt, from its claim until it has an outcome."""

    def __init__(self, attempt: Attempt, runners: Runners, loop: asyncio.AbstractEventLoop) -> None:
        self.attempt = attempt
        self.timer: asyncio.Handle | None = None
        self._runners = runners
        self._loop = loop
        self._claimed_at = time.monotonic()
        self._has_timeouts = not attempt.is_batch
        self._timeout: Ending | None = None
        self._retry_ms: int | None = None
        self._setup_error: SetupError | None = None
        self._reporting_timeout: asyncio.Task[None] | None = None

    async def outcome(self) -> Outcome:
        transcript = self.attempt.transcript
        with transcript.spans.attempt() if transcript.spans else _NO_SPAN:
            outcome = await self._outcome()
            await transcript.close()
            if transcript.spans:
                transcript.spans.ended(outcome.state, outcome.code)
        return outcome

    async def _outcome(self) -> Outcome:
        attempt, task = self.attempt, self.attempt.task
        structlog.contextvars.bind_contextvars(task=task.id, parent=task.parent, model=task.model)
        log.debug("task started", subagent=task.subagent, attempt=task.attempts)
        if attempt.job.revision != attempt.host.live.revision:  # the signal of a change can arrive after the job
            with suppress(DispatchError):  # `LiveSettings.follow` logs why
                await attempt.host.live.refresh()
        version = attempt.host.versions.of(str(task.subagent), attempt.host.live.config)
        current_gateway.set(attempt.gateway)
        ending = await self._run()
        if caller := attempt.caller:
            caller.cancel_calls()
            with suppress(DispatchError):  # whoever takes the task back charges the calls that are still open
                await caller.calls_settled()
            if caller.spent and not self._timeout:  # even if the task's code caught the budget's refusal
                ending = "cancelled", BudgetExceededError.code, _message(caller.spent)
                self._retry_ms = None
        if attempt.sandbox:
            await attempt.sandbox.remove()
        if attempt.inputs_folder:
            await remove_folder(attempt.inputs_folder)
        if any(attempt.meter.reported):
            await attempt.meter.send_reported()
        if self._setup_error:
            log.error("the worker cannot set a task up, and hands it back", reason=str(self._setup_error))
            attempt.host.trouble[str(task.subagent)] = str(self._setup_error)
            attempt.host.recheck.set()
            await asyncio.sleep(_SETUP_PAUSE_SECONDS)
        if ending is None:
            log.info("task sleeps" if attempt.asleep else "task handed back")
            activity = attempt.progress.activity_text()
            return Outcome(attempt.claim, activity=activity, wake_at=attempt.wake_at, asleep=attempt.asleep)
        if self._retry_ms is not None:
            log.info("task will be retried", code=ending[1], wait_ms=self._retry_ms)
            wait_ms = 0 if attempt.host.in_test else self._retry_ms
            return Outcome(attempt.claim, *ending, attempt.progress.activity_text(), retry_ms=wait_ms)

        text = attempt.output.text()
        attempt.output.clear()  # it can be large, and an Attempt can last until the next garbage collection
        fenced, subagent = None, attempt.host.role.subagents.get(str(task.subagent))
        if not (subagent and subagent.kind == "handler"):  # a handler's text is its result, fences and all
            fenced = await asyncio.to_thread(extract_result, text) if len(text) > PAGE_CHARS else extract_result(text)
        if ending is _COMPLETED and attempt.schema:
            ending = await _check_schema(attempt.schema, text if fenced is None else fenced)
        state, code, message = ending
        output = await store_output(attempt, text, fenced)
        if attempt.misfit:  # Redis decides whether that ends it
            log.info("task's arguments do not fit this worker's handler", code=code)
        elif code:
            log.info("task ended", state=state, code=code)
        else:
            log.info("task ended", state=state)
        activity, mail_read = attempt.progress.activity_text(), attempt.mailbox.messages_taken
        rest = output, attempt.saves, attempt.items
        return Outcome(attempt.claim, state, code, message, activity, mail_read, version, *rest, misfit=attempt.misfit)

    async def _run(self) -> Ending | None:
        """Calls the runner, and returns how the task ended, or None if it is to be handed back."""
        attempt = self.attempt
        try:
            if attempt.task.sync or self._stale_ms() < CHECK_TIMEOUTS_SECONDS * 1000:  # it could time out sooner
                self.check_timeouts()
            attempt.check()
            attempt.runner = asyncio.current_task(self._loop)
            runner = await self._runners.get("batch" if attempt.is_batch else attempt.subagent.kind)
            if "inputs" in attempt.job.payload and not attempt.is_batch:
                with setting_up(), attempt.progress.waiting():
                    attempt.inputs_folder = folder = make_folder("dispatcher-inputs")
                    attempt.inputs = await fetch_inputs(attempt.store, attempt.job.payload["inputs"], folder)
            if "cwd" in attempt.job.payload:
                _ = attempt.cwd  # checks the folder, so that a bad one fails before anything is paid for
            if attempt.is_batch:
                text = await runner.run(attempt)
            else:
                attempt.host.refuse_if_unusable(attempt.subagent)
                if attempt.subagent.sandbox:
                    attempt.open_sandbox(attempt.subagent.sandbox)
                if attempt.subagent.repo:
                    async with checked_out(attempt, attempt.subagent.repo):
                        text = await runner.run(attempt)
                else:
                    refuse_missing_check(attempt)
                    text = await runner.run(attempt)
            if attempt.stopped == "hand_back":
                return None  # a handler may have caught the stop, and taken it for the failure of a call
            attempt.output.clear()
            attempt.output.write(text)
            return self._timeout or _COMPLETED
        except BaseException as error:  # a handler's sys.exit() ends its task, not the worker
            if attempt.stopped == "hand_back":
                return None
            if isinstance(cause := first_cause(error), SetupError) and not attempt.stopped:
                self._setup_error = cause
                return None
            subagent = attempt.host.role.subagents.get(str(attempt.task.subagent))
            if subagent and not attempt.stopped:
                self._retry_ms = retry_delay_ms(cause, subagent.retry, attempt.task.retries)
            return self._timeout or _ending_of(error, attempt.host.role.folder, stopped=attempt.stopped is not None)
        finally:
            attempt.runner, self._has_timeouts = None, False
            if self.timer:
                self.timer.cancel()

    def check_timeouts(self) -> None:
        """Times the task out if that is due, and otherwise sets a timer for when it could be."""
        attempt, task, settings = self.attempt, self.attempt.task, self.attempt.host.live.settings
        if self.timer:
            self.timer.cancel()
        if not self._has_timeouts:
            return
        stale_ms = self._stale_ms()
        seconds = stale_ms / 1000 - attempt.progress.quiet_seconds()
        if seconds <= 0:
            self._time_out("stale", f"it made no progress for {stale_ms} ms", abandon=True)
            seconds = stale_ms / 1000  # to cancel it again, in case it ignores this cancellation
        elif task.sync and not attempt.stopped:
            limit = settings.sync_prompt_timeout_ms
            left = (limit - (attempt.job.now - (task.started_at or 0))) / 1000 - (time.monotonic() - self._claimed_at)
            if left <= 0:
                self._time_out("sync_timeout", f"it did not finish within syncPromptTimeoutMs, {limit} ms")
            else:
                seconds = min(seconds, left)
        self.timer = self._loop.call_later(seconds + 0.001, self.check_timeouts)

    def _stale_ms(self) -> int:
        return self.attempt.task.timeout_ms or self.attempt.host.live.settings.background_stale_timeout_ms

    def _time_out(self, code: str, message: str, *, abandon: bool = False) -> None:
        attempt = self.attempt
        if not attempt.stopped:
            self._timeout = ("timeout", code, message)
            # Redis is told at once, as the runner may be slow to stop.
            self._reporting_timeout = asyncio.create_task(self._report_timeout(code, message))
        attempt.stop("ended", abandon=abandon)

    async def _report_timeout(self, code: str, message: str) -> None:
        with suppress(DispatchError):  # the outcome will report the timeout too
            await self.attempt.store.attempts.time_out(self.attempt.claim, code, message)


def _ending_of(error: BaseException, folder: Path, *, stopped: bool) -> Ending:
    error = first_cause(error)
    if stopped or isinstance(error, ClaimLostError):
        return "cancelled", "cancelled", "it was stopped"
    if isinstance(error, BudgetExceededError):
        return "cancelled", BudgetExceededError.code, _message(str(error))
    if isinstance(error, DispatchError):
        # The code of a child's failure would read as this task's own.
        of_child = isinstance(error, TaskFailedError) and error.task is not None
        return "error", "child_failed" if of_child else _message(str(error.code), _CODE_CHARS), _message(str(error))
    if isinstance(error, Retry):
        return "error", "retry", "it raised Retry" + _user_line(error, folder)
    log.warning("task raised an exception", exc_info=error)
    return (
        "error",
        "exception",
        _message(f"{type(error).__name__}: {error}".removesuffix(": ") + _user_line(error, folder)),
    )


def _user_line(error: BaseException, folder: Path) -> str:
    """Names the last line of the user's own code that the exception passed through."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = Path(frame.f_code.co_filename)
        if file.is_relative_to(folder) and "site-packages" not in file.parts:
            return f" (at {file.relative_to(folder)}:{line})"
    return ""


def _message(text: str, chars: int = _MESSAGE_CHARS) -> str:
    """Clips text and makes it encodable. Outcomes are sent together, so one bad string would block them all."""
    return encodable(text[:chars])


async def _check_schema(schema: str, result: str) -> Ending:
    try:
        problem = await asyncio.to_thread(mismatch, schema, result)
    except (DispatchError, RecursionError) as error:
        problem = str(error)
    return ("error", "schema", _message(f"the result does not fit the schema: {problem}")) if problem else _COMPLETED
