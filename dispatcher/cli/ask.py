"""`dispatcher ask`: gives a goal to the role's planner, shows the tree of its tasks, and prints its report."""

from __future__ import annotations

from typing import Annotated

import typer

from dispatcher.cli.approvals import attend
from dispatcher.cli.connect import connect, find_url
from dispatcher.cli.options import Cwd, Inputs, Options, Parent, Session, Tenant, command, read_argument
from dispatcher.cli.printing import note, print_outcome, spending
from dispatcher.limits import MAX_PROMPT_BYTES
from dispatcher.names import PLANNER
from dispatcher.support.text import new_id
from dispatcher.support.waits import best_effort, first_of


@command
async def ask(
    options: Options,
    goal: Annotated[str, typer.Argument(metavar="GOAL", help="What you want done; - reads it from stdin.")],
    parent: Parent = None,
    tenant: Tenant = None,
    inputs: Inputs = None,
    session: Session = None,
    cwd: Cwd = None,
    max_cost: Annotated[float | None, typer.Option(min=0, metavar="USD", help="The budget of the whole run.")] = None,
) -> None:
    """Give a goal to the planner, which hands the work to subagents, and print its report."""
    from dispatcher.cli.live import TreeView  # rich is slow to import

    goal, task_id = read_argument("the goal", goal, MAX_PROMPT_BYTES), new_id()
    reachable = bool(find_url(options))  # no other command can reach a stack of its own
    async with connect(options, start=True, needs=[PLANNER]) as client:
        # A follow-up stays in its request, where the planner's tools can reach the earlier tasks.
        own = (await client.get(session)).request if session and parent is None else f"ask-{task_id}"
        request = own if parent is None else parent
        if max_cost is not None:
            await client.set_budget(request, cost=max_cost, temporary=not parent and request.startswith("ask-"))
        try:
            task = await client.dispatch(
                PLANNER,
                goal,
                parent=request,
                tenant=tenant,
                task_id=task_id,
                inputs=inputs,
                session=session,
                cwd=cwd,
                attended=True,  # `attend` also declines what nobody can answer, so that the log shows it
            )
            async with TreeView(client, task_id) as view:
                attending = attend(client, task, view.paused, reachable=reachable)
                await first_of(client.wait(task_id), view.follow(), attending, seconds=None)
        except BaseException:  # nobody would be left to read the report
            async with best_effort():
                await client.cancel(task_id)
            raise
        task, used = await client.get(task_id), await client.usage(request)
        if not options.json:
            note(f"Task {task.id}: {used.sessions:,} sessions, {spending(used)}")
        await print_outcome(options, client, task, request_usage=used)
