"""Runs a coding agent such as Claude Code: a command that has a conversation, which is saved as it works.

The moment to save is when a model call with new tool results reaches the gateway. The tools have then finished, so the
conversation and the checkout agree, and the call waits until Redis has both. A crash thus loses one call at most.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import re
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import structlog

from dispatcher.errors import BudgetExceededError, TaskFailedError
from dispatcher.limits import MAX_OUTPUT_BYTES, MAX_SCHEMA_REPAIRS
from dispatcher.results.output import extract_result
from dispatcher.results.schema import mismatch
from dispatcher.support.waits import first_of
from workers.attempt.attempt import Attempt
from workers.attempt.checks import run_check
from workers.attempt.host import Host
from workers.programs import scratch
from workers.programs.adapters import ADAPTERS, INSTRUCTIONS, Launch, Report
from workers.programs.saved_files import Files, SavedFiles
from workers.providers.provider import Providers
from workers.runners.command import run_command

log = structlog.get_logger()

_GO_ON = "You were interrupted, and any commands that were still running have ended. Go on from where you were."
_IN_JSON = "End your final message with a ```result fence that holds only JSON, which must fit this JSON Schema:\n{}"
_WRITE_SECONDS = 3.0  # how long a call waits for the program to write its tool results. Claude Code takes about 0.1 s
_POLL_SECONDS = 0.02


class Runner:
    def __init__(self, host: Host) -> None:
        self._providers = Providers(host.role.models)
        for subagent in host.subagents:
            if subagent.program and (why := ADAPTERS[subagent.program].why_missing()):
                host.unusable[subagent.id] = why

    async def run(self, attempt: Attempt) -> str:
        await self.check_model(attempt.subagent.model)
        with scratch.setting_up():
            async with nullcontext(attempt.sandbox.home) if attempt.sandbox else scratch.new_folder("home") as home:
                return await Conversation(attempt, home).answer()

    async def check_model(self, key: str) -> None:
        """Raises ConfigError if the gateway would refuse every call on the model, as for want of its API key."""
        await asyncio.to_thread(self._providers.reachable, key)  # it may load an SDK


class Conversation:
    """Conducts one task's part of a program's conversation. Each turn is one run of the program."""

    def __init__(self, attempt: Attempt, home: Path) -> None:
        self._attempt = attempt
        self._home = home
        self._adapter = ADAPTERS[str(attempt.subagent.program)]
        self._files = SavedFiles(home, self._adapter.files)
        self._report = Report()
        self._answer: str | None = None  # the final message; None while a turn is under way
        self._failed_checks = 0

    async def answer(self) -> str:
        """Takes turns until the program has answered, no message is unread, and the answer has passed its checks."""
        attempt, repairs = self._attempt, 0
        to_say = await self._restore()
        while True:
            messages = (await attempt.mailbox.peek()).messages
            if self._answer is not None and not messages:
                attempt.output.clear()
                attempt.output.write(self._answer)  # what a task that fails its check keeps
                result = await asyncio.to_thread(extract_result, self._answer) or self._answer
                if attempt.schema and (problem := await asyncio.to_thread(mismatch, attempt.schema, result)):
                    if (repairs := repairs + 1) > MAX_SCHEMA_REPAIRS:
                        raise TaskFailedError.built_in(f"the result does not fit the schema: {problem}", "schema")
                    to_say.append(f"That answer cannot be used: {problem}\n{_IN_JSON.format(attempt.schema)}")
                elif feedback := await run_check(attempt, result, self._failed_checks):
                    to_say.append(feedback)
                    self._failed_checks += 1
                elif not (messages := (await attempt.mailbox.peek()).messages):  # one may have come during the check
                    return self._answer
            for text in messages:
                attempt.transcript.message(text)
            attempt.mailbox.messages_taken += len(messages)
            await self._take_turn("\n\n".join(filter(None, [*to_say, *messages])))
            to_say = []

    async def _restore(self) -> list[str]:
        """Puts the saved conversation in the program's home, and returns what to tell the program first."""
        attempt, task = self._attempt, self._attempt.task
        entries = await attempt.history() if attempt.checkpoint or task.session != task.id else []
        note = await asyncio.to_thread(self._files.restore, entries)
        if note and note["program"] != attempt.subagent.program:
            raise TaskFailedError.built_in(f"only {note['program']} can continue this conversation", "command")
        self._report.conversation_id = note.get("id")
        (instructions := self._home / INSTRUCTIONS).parent.mkdir(exist_ok=True)
        instructions.write_text(attempt.subagent.prompt, "utf-8")

        if attempt.checkpoint and note:
            saved = json.loads(attempt.checkpoint)
            self._answer = saved["answer"]
            if saved["task"] == [task.id, task.sequence]:
                self._failed_checks = saved["failed_checks"]
            elif self._answer is not None:  # a manual retry has all its tries left after the old answer's check
                self._failed_checks = -1
            parts = [note["prompt"] or (_GO_ON if self._answer is None else "")]
        else:
            parts = [note.get("prompt", ""), attempt.prompt if attempt.prompt.strip() else "[An empty message.]"]
            parts.append(_IN_JSON.format(attempt.schema) if attempt.schema else "")
        if note.get("id") and note["folder"] != (folder := attempt.as_seen(attempt.workdir)):
            if self._adapter.move:
                await asyncio.to_thread(self._adapter.move, self._home, folder)
            parts.append(f"Your working folder has moved from {note['folder']} to {folder}.")
        if attempt.inputs_folder:
            parts.append(f"The attached files are in {attempt.as_seen(attempt.inputs_folder)}.")
        return parts

    async def _take_turn(self, prompt: str) -> None:
        """Runs the program until it has answered, or until a message comes, which the next turn then gives it."""
        attempt, caller = self._attempt, self._attempt.gateway()
        calls = asyncio.Queue[tuple[dict[str, Any], asyncio.Event]]()

        async def hold_call(request: dict[str, Any]) -> None:
            calls.put_nowait((request, may_go := asyncio.Event()))
            await may_go.wait()

        self._answer, self._report = None, Report(self._report.conversation_id)
        attempt.progress.activity.turns += 1
        await self._save(await asyncio.to_thread(self._files.read), prompt)
        caller.before_call = hold_call
        # OpenAI looks in the cache under this key, for which the programs would send the id of their conversation.
        sharers = json.dumps([attempt.host.role.name, attempt.subagent.id, attempt.task.tenant])
        caller.cache_key = hashlib.sha256(sharers.encode()).hexdigest()[:32]
        try:
            await first_of(self._run_program(prompt), self._save_steps(calls), seconds=None)
        finally:
            caller.before_call = None
            caller.cancel_calls()
        if self._answer is not None:
            await self._save(await asyncio.to_thread(self._files.read))

    async def _run_program(self, prompt: str) -> None:
        attempt, subagent, caller, report = self._attempt, self._attempt.subagent, self._attempt.gateway(), self._report
        args, env = self._adapter.invoke(
            Launch(
                model=subagent.model,
                effort=subagent.reasoning_effort,
                gateway_url=caller.url,
                gateway_key=caller.key,
                home=attempt.as_seen(self._home),
                folder=attempt.as_seen(attempt.workdir),
                inputs=attempt.as_seen(attempt.inputs_folder) if attempt.inputs_folder else None,
                tools=subagent.program_tools,
                args=subagent.args,
                conversation_id=report.conversation_id,
            )
        )
        line: list[str] = []
        chars = 0

        def on_stdout(text: str) -> None:
            """Reads the events. The gateway has already shown the model's text and its tool calls."""
            nonlocal chars
            attempt.progress.note()
            for piece in re.split("(\n)", text):
                if piece == "\n":
                    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):  # not an event
                        self._adapter.read(json.loads("".join(line)), report)
                    line.clear()
                    chars = 0
                elif (chars := chars + len(piece)) <= MAX_OUTPUT_BYTES:
                    line.append(piece)

        def failure() -> str | None:
            return report.error or ("" if report.answer is None else None)  # for "", the error quotes stderr

        argv = [self._adapter.executable, *args]
        if prompt.lstrip().startswith("/"):  # Claude Code would run it as one of its own commands, such as /clear
            prompt = f"Message:\n{prompt}"
        await run_command(attempt, argv, prompt, on_stdout, env=env, own_failure=failure)
        self._answer = report.answer

    async def _save_steps(self, calls: asyncio.Queue[tuple[dict[str, Any], asyncio.Event]]) -> None:
        """Saves before each call that brings new tool results, and lets the call go. Returns if a message has come."""
        seen: set[tuple[int, str]] | None = None  # the results in a turn's first call are those of earlier turns
        while True:
            request, may_go = await calls.get()
            results = set(enumerate(_tool_result_ids(request)))
            new, seen = results - (results if seen is None else seen), results | (seen or set())
            if new and (files := await self._files_with({call_id for _, call_id in new})):
                await self._save(files)
                if (await self._attempt.mailbox.peek()).messages:
                    return
            may_go.set()

    async def _files_with(self, call_ids: set[str]) -> Files | None:
        """Returns the conversation's files once they have the results of these tool calls.

        Returns None if they never do, as when the model call is not the program's own but that of a script.
        """
        form, give_up_at = self._adapter.result_pattern, time.monotonic() + _WRITE_SECONDS
        patterns = [form % re.escape(each.encode(errors="replace")) for each in call_ids] if form else []

        def read() -> Files | None:
            files = self._files.read()
            return files if all(any(re.search(each, text) for text in files.values()) for each in patterns) else None

        while not (files := await asyncio.to_thread(read)) or not self._report.conversation_id:
            if time.monotonic() > give_up_at:
                log.warning("a step was not saved, since the program's conversation does not have it")
                return None
            await asyncio.sleep(_POLL_SECONDS)
        return files

    async def _save(self, files: Files, prompt: str = "") -> None:
        """Saves the conversation and the checkout atomically. `prompt` is the turn's, if the files lack it so far."""
        attempt, task = self._attempt, self._attempt.task
        if spent := attempt.gateway().spent:  # the budget may have cut the last answer off, so a retry must ask again
            raise BudgetExceededError(spent)
        note = {"program": attempt.subagent.program, "id": self._report.conversation_id, "prompt": prompt}
        change = await asyncio.to_thread(self._files.change, files, note | {"folder": attempt.as_seen(attempt.workdir)})
        await attempt.snapshot()
        checkpoint = {"task": [task.id, task.sequence], "answer": self._answer, "failed_checks": self._failed_checks}
        await attempt.save(json.dumps(checkpoint), start=change.start, entries=[change.entry])
        self._files.mark_saved(change)


def _tool_result_ids(request: dict[str, Any]) -> Iterator[str]:
    """Yields the id of each tool call whose result a request has, in any of the gateway's protocols."""
    messages = request.get("messages") or request.get("input")
    for message in messages if isinstance(messages, list) else ():
        match message:
            case {"tool_call_id": str(call_id)} | {"call_id": str(call_id), "output": _}:
                yield call_id
            case {"content": list(blocks)}:
                yield from (
                    str(each["tool_use_id"]) for each in blocks if isinstance(each, dict) and "tool_use_id" in each
                )
