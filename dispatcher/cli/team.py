"""The `team` commands, which manage a team's members, its board of tasks and its messages."""

from __future__ import annotations

from typing import Annotated

import typer

from dispatcher import Dispatcher
from dispatcher.cli.connect import check_model, client_command, connect
from dispatcher.cli.options import (
    BackgroundFlags,
    Message,
    OfRequest,
    Options,
    Prompt,
    Subagent,
    Tenant,
    Timeout,
    read_argument,
)
from dispatcher.cli.printing import (
    note,
    outcome,
    print_answer,
    print_json,
    print_list,
    print_task,
    shorten,
    table,
    title,
    warn_if_stranded,
    warn_of_no_worker,
)
from dispatcher.errors import InvalidInputError
from dispatcher.limits import MAX_MESSAGE_BYTES, MAX_PROMPT_BYTES
from dispatcher.support.text import one_line
from dispatcher.types import TeamStatus

app = typer.Typer(help="Keep a team of members that remember their conversations.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="TEAM", help="The team's name.")]
Member = Annotated[str, typer.Argument(metavar="MEMBER", help="The member's name.")]


@app.command("create")
@client_command
async def create(
    options: Options,
    name: Name,
    roster: Annotated[list[str] | None, typer.Argument(metavar="MEMBER=SUBAGENT...", help="Its members.")] = None,
    parent: Annotated[str | None, typer.Option(metavar="ID", help="Its request. Default: team-TEAM.")] = None,
    tenant: Tenant = None,
) -> None:
    """Make a team with all of these members, or with none if one is refused."""
    members = [*map(_parse_member, roster or ())]
    async with connect(options) as client:
        team = await client.create_team(name, parent=parent, members=members, tenant=tenant)
        _print_status(options, await team.status())


@app.command("add")
@client_command
async def add(options: Options, client: Dispatcher, name: Name, member: Member, subagent: Subagent) -> None:
    """Add a member."""
    team = await client.team(name)
    await team.add_member(member, subagent)
    _print_status(options, await team.status(), tasks=False)


@app.command("remove")
@client_command
async def remove(options: Options, client: Dispatcher, name: Name, member: Member) -> None:
    """Remove a member, and cancel its tasks."""
    team = await client.team(name)
    await team.remove_member(member)
    _print_status(options, await team.status(), tasks=False)


@app.command("assign")
@client_command
async def assign(
    options: Options,
    name: Name,
    prompt: Prompt,
    flags: BackgroundFlags,
    member: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the first that is idle.")] = None,
) -> None:
    """Put a task on the board and print its id."""
    prompt, given = read_argument("the prompt", prompt, MAX_PROMPT_BYTES), flags.read()
    async with connect(options) as client:
        team = await client.team(name)
        members = (await team.status(tasks=False)).members if options.model else []
        await check_model(client, options, {each.subagent for each in members if member in (None, each.name)})
        task = await team.assign(prompt, member, **given)
        print_task(options, task, task.id)
        await warn_if_stranded(client, task)


@app.command("send")
@client_command
async def send(
    options: Options,
    name: Name,
    member: Annotated[str, typer.Argument(metavar="MEMBER", help="A member's name, or captain.")],
    message: Message,
) -> None:
    """Give a message to a member, waking it if it is idle; print the id of the task that gets it."""
    message = read_argument("the message", message, MAX_MESSAGE_BYTES)
    async with connect(options) as client:
        team = await client.team(name)
        task = await team.send(member, message)
    if task:
        print_task(options, task, task.id)
    elif options.json:
        print_json(None)
    else:
        note(f"The message is in the inbox of {team.request}.")


@app.command("status")
@client_command
async def status(options: Options, client: Dispatcher, name: Name) -> None:
    """Show a team's members and its latest tasks."""
    _print_status(options, await (await client.team(name)).status())


@app.command("list")
@client_command
async def list_teams(options: Options, client: Dispatcher, parent: OfRequest = None) -> None:
    """List the newest teams."""
    teams = await client.teams(parent=parent)
    rows = ((team.name, team.request, len(team.members), team.working, team.live_tasks) for team in teams)
    print_list(options, teams, ("TEAM", "REQUEST", "MEMBERS", "WORKING", "LIVE TASKS"), rows, "No teams.")


@app.command("wait")
@client_command
async def wait(options: Options, client: Dispatcher, name: Name, timeout: Timeout = None) -> None:
    """Wait until the team has nothing left to do, and show its status. Exit 1 unless every task shown completed."""
    team = await client.team(name)
    if not (await client.status()).workers:
        warn_of_no_worker()
    try:
        found, at_rest = await team.wait(timeout), True
    except TimeoutError:
        found, at_rest = await team.status(), False
    _print_status(options, found)
    if not at_rest:
        note(f"The team still has work after {timeout} s.")
    if not at_rest or any(task.state != "completed" for task in found.tasks):
        raise typer.Exit(1)


@app.command("disband")
@client_command
async def disband(options: Options, client: Dispatcher, name: Name) -> None:
    """Cancel the team's tasks and free its name."""
    await (await client.team(name)).disband()
    print_answer(options, {"disbanded": name}, f"disbanded {name}")


def _parse_member(given: str) -> tuple[str, str]:
    name, _, subagent = given.rpartition("=")
    if not (name.strip() and subagent.strip()):
        raise InvalidInputError(f"give each member as NAME=SUBAGENT, such as ada=reviewer, not {given[:80]!r}")
    return name.strip(), subagent.strip()


def _print_status(options: Options, team: TeamStatus, *, tasks: bool = True) -> None:
    if options.json:
        print_json(team)
        return
    size = f"{len(team.members)} of {team.max_members} members"
    working = f"{team.working} of {team.max_concurrent_members}" if team.max_concurrent_members else team.working
    print(one_line(f"team {team.name} (request {team.request}): {size}, {working} working"))
    if members := [(each.name, each.subagent, each.state, each.task and each.task.id) for each in team.members]:
        print("\n" + table(members, ("MEMBER", "SUBAGENT", "STATE", "TASK")))
    if tasks and team.tasks:
        rows = [(t.id, t.member, shorten(outcome(t)), title(t, 60)) for t in team.tasks]
        print("\n" + table(rows, ("TASK", "MEMBER", "STATE", "WHAT")))
