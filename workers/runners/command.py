"""Runs an external agent program: the prompt on its stdin, the output on its stdout, and no shell."""

from __future__ import annotations

import asyncio
import json
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from dispatcher.errors import InvalidInputError, TaskFailedError
from dispatcher.limits import MIB
from dispatcher.results.output import extract_result
from dispatcher.store.reservations import Spend
from workers.attempt.attempt import Attempt, ExitStatusError
from workers.attempt.checks import run_check
from workers.attempt.host import Host
from workers.attempt.user_code import locate_program
from workers.programs import environment, scratch
from workers.programs.program import Sink, describe_exit
from workers.providers.prices import priced

_MAX_SAMPLE_BYTES = 8 * MIB
_USAGE_KEYS = ("input_tokens", "output_tokens", "cost")
_COST_TOLERANCE = 0.01  # a program rounds, and has its own list of prices
STDERR_CHARS = 1000  # a failed task's error quotes this much of the end of stderr
GATEWAY_URL = "{gateway}"  # in an argument, this stands for the gateway's URL


class Runner:
    def __init__(self, host: Host) -> None:
        self._folder = host.role.folder.resolve()

    async def run(self, attempt: Attempt) -> str:
        """Runs the command, and again after each failed check. The check's output then follows the prompt."""
        feedback, failed = "", 0
        while True:
            with scratch.setting_up():
                await self._run_once(attempt, feedback)
            text = attempt.output.text()
            if not attempt.subagent.check:
                return text
            result = await asyncio.to_thread(extract_result, text)
            if not (feedback := await run_check(attempt, text if result is None else result, failed) or ""):
                return text
            failed += 1
            attempt.output.clear()

    async def _run_once(self, attempt: Attempt, feedback: str) -> None:
        stdin = "\n\n".join(filter(None, [attempt.subagent.prompt, attempt.prompt, feedback]))
        argv = locate_program(attempt.subagent.command or (), self._folder)
        if attempt.subagent.gateway:
            argv = [each.replace(GATEWAY_URL, attempt.gateway().url) for each in argv]
        with tempfile.TemporaryDirectory(prefix="usage-", dir=scratch.folder, ignore_cleanup_errors=True) as folder:
            usage = UsageFile(attempt, Path(folder, "usage.jsonl"))
            if attempt.sandbox:
                attempt.sandbox.usage_file = usage.path
            env = {"DISPATCH_USAGE_FILE": attempt.as_seen(usage.path)}
            sampling = asyncio.create_task(usage.follow())
            try:
                await run_command(attempt, argv, stdin, attempt.stream, env=env)
            finally:
                sampling.cancel()
                if attempt.sandbox:
                    attempt.sandbox.usage_file = None
                await usage.sample(last=True)
        if usage.fault:
            raise TaskFailedError.built_in(usage.fault, "usage_file")


async def run_command(
    attempt: Attempt,
    argv: Sequence[str],
    stdin: str,
    on_stdout: Sink,
    *,
    env: Mapping[str, str],
    own_failure: Callable[[], str | None] = lambda: None,
) -> None:
    """Runs an agent's program to its end. Raises ExitStatusError, with secrets hidden in it, if the program fails.

    `own_failure` returns what the program has said of a failure on stdout, which counts even if it exits with 0.
    """
    stderr, keys = "", environment.keys(attempt.host.role) + ([attempt.caller.key] if attempt.caller else [])

    def hidden(text: str) -> str:
        for key in keys:
            text = text.replace(key, "[hidden]")
        return text

    def on_stderr(text: str) -> None:
        nonlocal stderr
        stderr = hidden(stderr + text)[-STDERR_CHARS:]
        attempt.progress.note(stderr)

    env = {
        "DISPATCH_TASK_ID": attempt.task.id,
        "DISPATCH_SESSION": attempt.task.session,
        "DISPATCH_ATTEMPT": str(attempt.task.attempts),
        "DISPATCH_INPUTS": attempt.as_seen(attempt.inputs_folder) if attempt.inputs_folder else "",
        "DISPATCH_SCHEMA": attempt.schema or "",
        **env,
    }
    status = await attempt.run_program(
        argv, env=env, gateway=True, stdin=stdin.encode(errors="replace"), on_stdout=on_stdout, on_stderr=on_stderr
    )
    failure = own_failure()
    if status or failure is not None:
        said = hidden(failure or "")[:STDERR_CHARS].strip() or stderr.strip()
        cause = (attempt.caller and attempt.caller.last_failure) or ""
        kind, _, detail = cause.partition(": ")
        if detail in said:  # the program has quoted the gateway's error
            cause = kind
        how, after = describe_exit(status) if status else "failed", f" after {cause}" if cause else ""
        raise ExitStatusError(f"{Path(argv[0]).name} {how}{after}{f': {said}' if said else ''}")


class UsageFile:
    """Charges each JSON line that the program appends to its usage file, less what the gateway has charged for it."""

    def __init__(self, attempt: Attempt, path: Path) -> None:
        self.path = path
        self.fault: str | None = None
        self._attempt = attempt
        self._offset = 0
        self._lines = 0
        self._uncharged: list[Spend] = []
        self._gateway_charges = _GatewayCharges(attempt.caller.charged if attempt.caller else [])
        path.touch()

    async def follow(self) -> None:
        while True:
            # Sample at least once a second, so that a worker's death loses little and a changed setting applies soon.
            await asyncio.sleep(min(self._attempt.host.live.settings.budget_sample_interval_ms / 1000, 1))
            await self.sample()

    async def sample(self, *, last: bool = False) -> None:
        self._read(last)
        if self._uncharged and (caller := self._attempt.caller):
            if last:
                caller.cancel_calls()
            await caller.calls_settled()  # a program can report a call before the gateway has seen its end
        lines, self._uncharged = self._uncharged, []
        if any(spent := _sum([*map(self._gateway_charges.uncharged_part, lines)])):
            self._attempt.meter.report(spent)

    def _read(self, last: bool) -> None:
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                fresh = file.read(_MAX_SAMPLE_BYTES)
        except OSError as error:
            if self.path.parent.exists():  # or else the worker's temporary folder was deleted under the program
                self.fault = f"cannot read $DISPATCH_USAGE_FILE: {error.strerror}"
            return
        if not last:
            fresh = fresh[: fresh.rfind(b"\n") + 1]  # the rest is still being written
        self._offset += len(fresh)
        self._uncharged += filter(None, map(self._parse, fresh.splitlines()))

    def _parse(self, line: bytes) -> Spend | None:
        self._lines += 1
        if not line.strip():
            return None
        try:
            used = json.loads(line)
            if not isinstance(used, dict) or not used.keys() & _USAGE_KEYS:
                raise InvalidInputError(f"expected an object with any of {', '.join(_USAGE_KEYS)}")
            tokens = used.get("input_tokens", 0), used.get("output_tokens", 0)
            return priced(self._attempt.price, *tokens, used.get("cost"))
        except (ValueError, RecursionError) as error:
            # Spending that cannot be counted must not pass unnoticed. The other lines are charged all the same.
            self.fault = self.fault or f"line {self._lines} of $DISPATCH_USAGE_FILE was not charged: {error}"
            return None


class _GatewayCharges:
    """Matches the usage file's lines to the gateway's charges, so that a call which both report is charged once."""

    def __init__(self, charged: list[tuple[Spend, int]]) -> None:
        self._charged = charged  # the gateway appends each call's charge
        self._seen = len(charged)  # the earlier ones belong to an earlier run of the command
        self._calls: list[tuple[Spend, int]] = []

    def uncharged_part(self, line: Spend) -> Spend:
        """Returns nothing for a line that reports one of the gateway's calls, or the oldest several, and else the line.

        A line may be for another provider, so its amounts must agree with the gateway's.
        """
        self._calls += self._charged[self._seen :]
        self._seen = len(self._charged)
        total, total_cached = Spend(), 0
        for index, (call, cached) in enumerate(self._calls):
            total, total_cached = _sum([total, call]), total_cached + cached
            if (is_sum := _reports(line, total, total_cached)) or _reports(line, call, cached):
                del self._calls[0 if is_sum else index : index + 1]
                return Spend()
        return line


def _reports(line: Spend, charge: Spend, cached_tokens: int) -> bool:
    if not (line.input_tokens or line.output_tokens):
        return math.isclose(line.cost, charge.cost, rel_tol=_COST_TOLERANCE)
    # A program may leave cached tokens out of its input, as Anthropic's own figure does.
    same_input = line.input_tokens in (charge.input_tokens, charge.input_tokens - cached_tokens)
    return same_input and line.output_tokens == charge.output_tokens


def _sum(spends: list[Spend]) -> Spend:
    return Spend(*map(sum, zip(*spends, strict=True)))
