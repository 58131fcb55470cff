"""The supervisor of a local stack: python -m dispatcher.local.supervisor PLAN_AS_JSON

It leads a session of its own, so it is still there to clean up when its owner is killed. It starts the Redis server at
once, and the workers when their plan arrives on stdin as a line of JSON. On an empty line, on SIGTERM, or once its
owner is gone, it stops them all and removes the stack's folder. A second request to stop skips the grace.
"""

from __future__ import annotations

import json
import os
import select
import shutil
import signal
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from dispatcher.local import import_own_workers
from dispatcher.support.startup import collector_paused, exit_quickly, hide_secrets_from_proc, starting_up

import_own_workers()
with starting_up():
    from dispatcher.errors import DispatchError
    from dispatcher.local.stack import MAX_FAILURE_BYTES, SOCKET_NAME, ServerPlan, WorkPlan, last_logged, url_of
    from dispatcher.support.logs import configure_logging
    from workers.process.supervisor import Channel, RestartingProcess, Supervisor

_EXIT_SECONDS = 4.0  # after the grace, to hand tasks back
_SERVER_STOP_SECONDS = 30.0
_SERVER_VARIABLES = ("PATH", "HOME", "TMPDIR", "PYTHON", "LD_", "DYLD_")  # prefixes; the stand-in server is in Python
_REPORT_SECONDS = 2.0  # how long the owner has to read of a failure


class Owner:
    """The process that started the stack, as the supervisor sees it: a pipe on stdin, and its parent process."""

    def __init__(self, supervisor: Supervisor, plan: ServerPlan) -> None:
        self._supervisor = supervisor
        self._pid = plan.owner
        self._failures = plan.failures
        self._input = os.fdopen(os.dup(0), "rb", buffering=0)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)  # so that a handler that reads stdin cannot take the owner's lines

    def wait(self) -> bytes:
        """Waits for the supervisor's next event. Returns the owner's line, or b"" if it has sent none."""
        readable = self._supervisor.wait([self._input])
        line = self._input.readline().strip() if readable else b""
        # The parent is watched as well as the pipe, which a fork of the owner could hold open.
        if (readable and not line) or os.getppid() != self._pid:
            self._supervisor.ask_to_stop()
        return line

    def report(self, failure: DispatchError) -> None:
        """Tells the owner why the stack must stop, and waits, so that the owner reads this before Redis is gone."""
        os.write(self._failures, str(failure).encode(errors="replace")[:MAX_FAILURE_BYTES])
        select.select([self._input], [], [], _REPORT_SECONDS)


def supervise(plan: ServerPlan, supervisor: Supervisor, owner: Owner, exits: ExitStack) -> None:
    server = RestartingProcess("local Redis server", lambda _: supervisor.start(partial(_become_server, plan.argv)))
    # Any server but that of an `up` is killed, since it would take up to 100 ms to notice a SIGTERM.
    stop_signal = signal.SIGTERM if plan.up_file else signal.SIGKILL
    exits.callback(_stop_server, supervisor, server, stop_signal)  # last: workers hand their tasks back to it
    with collector_paused():  # imported here, so that they load while the owner publishes the settings
        from dispatcher.config.loader import read_role_file, role_from
        from workers.process.pool import WorkerPool, WorkerSpec, preload
        from workers.process.worker import kinds_needed

    while not (line := owner.wait()):
        if supervisor.stops:
            return
        try:
            server.check()
        except DispatchError as error:
            raise DispatchError(f"{error}: {last_logged(Path(plan.folder))}") from None

    work = WorkPlan(**json.loads(line))
    url, workspace = url_of(Path(plan.folder, SOCKET_NAME)), Path(work.workspace)

    sys.path += [entry for entry in work.import_path if entry not in sys.path]
    file = Path(work.role)
    role = role_from(work.document or read_role_file(file), file, model=work.model, env=os.environ)
    kinds = {each.kind for each in role.subagents.values()} if work.is_private else kinds_needed(role, None)
    if work.needed_models == []:
        kinds.discard("agent")  # its libraries take seconds to load
    preload(role, kinds, work.needed_models or ())
    given = {"workspace": workspace, "preload": kinds, "is_private": work.is_private, "is_local": True}
    given["publishes_tools"] = work.needed_models is None  # an owner that only runs its tasks never reads the list
    pool = WorkerPool(supervisor, WorkerSpec(role, url, work.namespace, work.grace, given), work.workers)
    exits.callback(pool.stop, _EXIT_SECONDS)
    while not supervisor.stops:
        if server.process:
            server.process.events["ready"] = True  # Redis reports nothing itself, but the owner has reached it
        server.check()
        pool.check()
        owner.wait()


def _become_server(argv: list[str], _: Channel) -> None:
    # The server needs no key, and /proc would show its variables to the tasks' programs.
    needed = {name: value for name, value in os.environ.items() if name.startswith(_SERVER_VARIABLES)}
    os.execve(argv[0], argv, needed | {"LC_ALL": "C"})  # Redis exits if the user's locale is not installed


def _stop_server(supervisor: Supervisor, server: RestartingProcess, number: int) -> None:
    if server.process:
        server.process.signal(number)
        supervisor.end([server.process], _SERVER_STOP_SECONDS)


def main() -> None:
    hide_secrets_from_proc()
    plan = ServerPlan(**json.loads(sys.argv[1]))
    configure_logging(plan.log_level)
    for descriptor in (plan.failures, *plan.locks):
        os.set_inheritable(descriptor, False)
    with ExitStack() as exits:
        exits.callback(shutil.rmtree, plan.folder, ignore_errors=True)
        supervisor = exits.enter_context(Supervisor())
        owner = Owner(supervisor, plan)
        try:
            supervise(plan, supervisor, owner, exits)
        except DispatchError as error:
            owner.report(error)
        finally:
            if plan.up_file:
                Path(plan.up_file).unlink(missing_ok=True)
    exit_quickly(0)


if __name__ == "__main__":
    main()
