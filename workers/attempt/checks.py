"""Runs a subagent's `setup` in a new checkout, and its `check` on a task's work."""

from __future__ import annotations

import json
import os
import shlex
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Literal

from dispatcher.errors import TaskFailedError
from workers.attempt.attempt import Attempt
from workers.attempt.user_code import locate_program
from workers.programs.program import describe_exit

# Of a long output, the start and the end are kept: compilers put what matters first, and test runners last.
_FIRST_CHARS, _LAST_CHARS = 4000, 8000
_CHARS_IN_ERROR = 1000


async def run_setup(attempt: Attempt) -> None:
    if argv := attempt.subagent.setup:
        failure, output = await _run(attempt, "setup", argv, "")
        if failure:
            raise TaskFailedError.built_in(_with_output(f"the setup {failure}", output), "setup")


def refuse_missing_check(attempt: Attempt) -> None:
    """Fails the task if its check cannot start. Otherwise the agent would be paid, and then told to write the check."""
    if not (check := attempt.subagent.check):
        return
    program, checkout = check.run[0], attempt.checkout
    path = (checkout.path if checkout else attempt.host.role.folder) / program
    if "/" not in program:
        folders = os.pathsep.join(str(attempt.workdir / each) for each in os.get_exec_path())
        problem = None if shutil.which(program, path=folders) else "it is not on the worker's PATH"
    elif os.path.isabs(program) or path.is_symlink():  # these can lead to another file inside a sandbox
        problem = None
    elif path.is_file():
        problem = None if os.access(path, os.X_OK) else "it is not executable: run `chmod +x`"
        if problem and checkout:
            problem += f", and commit that, as the checkout is of {checkout.commit[:10]}"
    elif checkout:
        problem = f"the commit {checkout.commit[:10]} has no such file"
        problem += ", and a checkout has only what is committed or made by `setup`"
    else:
        problem = "the role's folder has no such file"
    if problem:
        raise TaskFailedError.built_in(f"cannot start the check {program!r}: {problem}", "command")


async def run_check(attempt: Attempt, result: str, failed: int) -> str | None:
    """Returns None if the work passes, or else what to tell the agent. After the last try, raises TaskFailedError.

    `failed` is how many of this task's checks have failed before.
    """
    if not (check := attempt.subagent.check):
        return None
    failure, output = await _run(attempt, "check", check.run, result)
    if not failure:
        return None
    if failed + 1 >= check.attempts:
        message = f"the check {failure} on try {failed + 1} of {check.attempts}"
        raise TaskFailedError.built_in(_with_output(message, output), "check_failed")
    return f"Your work did not pass its check: {failure}. Fix the cause, and answer again.\n\n{output}".rstrip()


async def _run(
    attempt: Attempt, name: Literal["setup", "check"], argv: Sequence[str], stdin: str
) -> tuple[str | None, str]:
    """Runs a command as an entry of the transcript. Returns how it failed, if it did, and its output."""
    output = ""

    def collect(text: str) -> None:
        nonlocal output
        attempt.progress.note(text)
        output += text
        if len(output) > _FIRST_CHARS + _LAST_CHARS:
            output = f"{output[:_FIRST_CHARS]}\n[…]\n{output[-_LAST_CHARS:]}"

    command = shlex.join(argv)
    if not attempt.checkout:  # in a checkout, a path names a file of the repository
        argv = locate_program(argv, attempt.host.role.folder.resolve())
    async with attempt.checkout.leaving_out() if attempt.checkout else nullcontext():
        with attempt.transcript.tool_call(name, json.dumps({"command": command})) as step:
            status = await attempt.run_program(
                argv, stdin=stdin.encode(errors="replace"), on_stdout=collect, network=name == "setup"
            )
            step.result, step.error = output, f"{name}_failed" if status else None
    return f"`{command}` {describe_exit(status)}" if status else None, output


def _with_output(message: str, output: str) -> str:
    return f"{message}: {output.strip()[-_CHARS_IN_ERROR:]}" if output.strip() else message
