"""`dispatcher team`, each command in a process of its own."""

import asyncio
import json


async def succeeds(fleet, *arguments, **options):
    done = await fleet.cli(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


async def test_max_members_acts_on_the_next_roster_with_no_restart(fleet):
    fleet.role(maxMembers=16)
    await fleet.worker()
    roster = [f"m{number}=echo" for number in range(12)]
    assert "12 of 16 members" in await succeeds(fleet, "team", "create", "first", *roster)
    await succeeds(fleet, "config", "set", "maxMembers", "6")
    refused = await fleet.cli("team", "create", "second", *roster)
    assert refused.returncode == 1
    assert refused.stderr == 'error: team "second" would have 12 members, and maxMembers is 6\n'
    teams = json.loads(await succeeds(fleet, "team", "list", "--json"))
    assert [(team["name"], len(team["members"])) for team in teams] == [("first", 12)]


async def test_a_team_is_run_from_the_command_line(fleet):
    fleet.role(idleDebounceMs=50)
    await fleet.worker()
    team = await fleet.client.create_team("audit", parent="req", members={"ada": "hold"})
    _, first = await asyncio.gather(
        succeeds(fleet, "team", "add", "audit", "bob", "Echo"),
        succeeds(fleet, "team", "assign", "audit", "go", "--member", "ada"),
    )
    options = ["--member", "bob", "--after", first.strip(), "--task-id", "second"]
    _, woken, early = await asyncio.gather(
        succeeds(fleet, "team", "assign", "audit", "-", *options, stdin="red \x1b[31m text"),
        succeeds(fleet, "team", "send", "audit", "bob", "hello"),
        fleet.cli("team", "wait", "audit", "--timeout", "0"),
    )
    assert early.returncode == 1 and "still has work" in early.stderr
    fleet.open("go")
    shown = await succeeds(fleet, "team", "wait", "audit")
    assert shown.count("completed") == 3 and "\x1b" not in shown
    assert (await fleet.client.output("second")).text == "red \x1b[31m text"
    assert (await fleet.client.output(woken.strip())).text == "hello"

    await team.assign("never", "ada")
    assert "ada" not in await succeeds(fleet, "team", "remove", "audit", "ada")
    assert (await fleet.cli("team", "wait", "audit")).returncode == 1
    await succeeds(fleet, "team", "disband", "audit")
    gone, mistyped = await asyncio.gather(
        fleet.cli("team", "status", "audit"), fleet.cli("team", "create", "audit", "ada")
    )
    assert (gone.returncode, gone.stderr) == (2, 'error: team "audit" is unknown or disbanded\n')
    assert mistyped.returncode == 2 and "NAME=SUBAGENT" in mistyped.stderr
