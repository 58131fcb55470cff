"""Rosters, the board and the cap, with the test as the worker."""

import asyncio

import pytest

from dispatcher import (
    BudgetExceededError,
    ConflictError,
    InvalidInputError,
    LimitError,
    NotFoundError,
    SyncDispatcher,
)
from dispatcher.limits import MAX_TEAM_SIZE, MAX_TEAM_TASKS_KEPT
from tests.support.fleet import YEARS_MS
from tests.support.stage import stage_on_both_servers  # noqa: F401

TRIO = {"ada": "a", "bob": "b", "cy": "a"}
NO_LIMIT = 2147483647


def roster(size):
    return {f"m{number}": "a" for number in range(size)}


async def trio(stage, **settings):
    await stage.client.set_config({"maxActivePerParent": 5} | settings)
    return await stage.client.create_team("audit", parent="p", members=TRIO)


async def give(team, task_id, member=None, **options):
    return await team.assign(task_id, member, task_id=task_id, **options)


async def states(team):
    return {member.name: member.state for member in (await team.status()).members}


async def test_a_roster_past_max_members_is_refused_whole_with_the_numbers(stage):
    await stage.client.set_config({"maxMembers": 6})
    keys = set(stage.redis.keys())
    with pytest.raises(LimitError, match="would have 12 members, and maxMembers is 6"):
        await stage.client.create_team("big", parent="p", members=roster(12))
    assert set(stage.redis.keys()) - keys <= {"dispatch:metrics"}

    team = await stage.client.create_team("big", parent="p", members=roster(6))
    with pytest.raises(LimitError, match="would have 7 members, and maxMembers is 6"):
        await team.add_member("extra", "a")
    await team.remove_member("m0")
    await team.add_member("extra", "a")
    assert list(await states(team)) == ["m1", "m2", "m3", "m4", "m5", "extra"]


async def test_lowering_max_members_keeps_a_team_whole_and_open(stage):
    await trio(stage)
    team = await trio(stage, maxMembers=1)
    await team.add_member("ada", "A")
    assert list(await states(team)) == list(TRIO)


async def test_no_setting_lifts_the_fixed_limit_on_size(stage):
    await stage.client.set_config({"maxMembers": NO_LIMIT})
    team = await stage.client.create_team("big", parent="p", members=roster(MAX_TEAM_SIZE))
    with pytest.raises(LimitError, match=f"no team can have more than {MAX_TEAM_SIZE}"):
        await team.add_member("extra", "a")
    await team.disband()
    assert stage.redis.keys("dispatch:session:*") == []


@pytest.mark.parametrize(
    ("members", "problem"),
    [
        ({"ada": "a", "bob": "nobody"}, 'unknown subagent "nobody"; the role has: a, b'),
        ({"ada": "a", "Captain": "a"}, 'no member can be called "captain"'),
        ({"ada": "@planner"}, "one of the role's subagents"),
        ([("ada", "a"), ("ada", "a")], 'names "ada" twice'),
        ({"ada": "a", "two\nlines": "a"}, "no control character"),
        (["ab"], "each name its subagent"),
        ({"ada": None}, "each name its subagent"),
    ],
)
async def test_a_bad_roster_makes_no_team(stage, members, problem):
    await stage.set(top={"model": "m/a"})
    with pytest.raises(InvalidInputError, match=problem):
        await stage.client.create_team("audit", parent="p", members=members)
    assert await stage.client.teams() == []


async def test_members_count_as_sessions_once_however_many_tasks_they_get(stage):
    await stage.client.set_budget("p", sessions=3)
    team = await trio(stage)
    await give(team, "t1", "ada"), await give(team, "t2"), await team.send("cy", "hello")
    assert len(await stage.drain()) == 3
    assert (await stage.client.usage("p")).sessions == 3
    with pytest.raises(BudgetExceededError):
        await team.add_member("dee", "a")


async def test_a_name_belongs_to_one_request_and_a_member_to_one_subagent(stage):
    team = await trio(stage)
    with pytest.raises(ConflictError, match="is taken"):
        await stage.client.create_team("audit", parent="other")
    with pytest.raises(NotFoundError):
        await stage.client.team("audit", parent="other")
    with pytest.raises(ConflictError, match='already has a member "ada"'):
        await team.add_member("ada", "b")
    with pytest.raises(NotFoundError, match='no member "eve"; it has: ada, bob, cy'):
        await team.assign("work", "eve")
    assert await stage.client.team("audit") == team


async def test_teams_are_listed_for_the_fleet_or_for_a_request(stage):
    for name, parent in [("b:1/..", "p"), ("审计", "q"), ("a", "p")]:
        await stage.client.create_team(name, parent=parent, members={"艾达: 1": "a"})
    assert [team.name for team in await stage.client.teams()] == ["a", "审计", "b:1/.."]
    assert [team.name for team in await stage.client.teams(parent="p")] == ["a", "b:1/.."]


async def test_board_tasks_go_to_the_first_idle_member_by_priority_then_age(stage):
    team = await trio(stage)
    assert [(await give(team, name)).member for name in ("t1", "t2", "t3")] == ["ada", "bob", "cy"]
    late, urgent = await give(team, "late"), await give(team, "urgent", priority=-1)
    assert (late.waiting_on, urgent.member, urgent.subagent) == ("member", None, None)
    await stage.claim()
    await stage.finish("t2")
    taken = await stage.client.get("urgent")
    assert (taken.member, taken.model, taken.session) == ("bob", "m/b", (await stage.client.get("t2")).session)
    await team.add_member("dee", "a")
    assert (await stage.client.get("late")).member == "dee"


async def test_a_member_takes_its_own_tasks_one_at_a_time(stage):
    team = await trio(stage)
    await give(team, "t1", "ada")
    assert (await give(team, "t2", "ada")).waiting_on == "session"
    assert await stage.claim() == ["t1"]
    await stage.finish("t1")
    assert await stage.claim() == ["t2"]


async def test_a_task_that_waits_for_another_ties_up_no_member_and_falls_with_it(stage):
    team = await trio(stage, maxConcurrentMembers=2)
    await give(team, "first", "bob")
    assert (await give(team, "second", "ada", after=["first"])).waiting_on == "dependency"
    await give(team, "third", after=["second"])
    assert (await give(team, "free")).member == "ada"
    await stage.claim()
    await stage.finish("free"), await stage.finish("first")
    assert await stage.claim() == ["second"]
    await stage.finish("second", "error")
    assert (await stage.client.get("third")).error.code == "dependency_failed"


async def test_a_member_counts_from_when_it_is_given_work(stage):
    team = await trio(stage, maxConcurrentMembers=1, maxConcurrent=1)
    await stage.add("outsider")
    assert (await give(team, "t1", "ada")).waiting_on == "model_full"
    assert (await give(team, "t2", "bob")).waiting_on == (await give(team, "t3")).waiting_on == "team_cap"
    assert await states(team) == {"ada": "working", "bob": "waiting", "cy": "idle"}
    assert await stage.drain() == ["outsider", "t1", "t2", "t3"]


async def test_each_team_has_a_cap_of_its_own(stage):
    first = await trio(stage, maxConcurrentMembers=1)
    second = await stage.client.create_team("other", parent="p", members=TRIO)
    await give(first, "t1"), await give(first, "t2"), await give(second, "t3")
    assert await stage.claim() == ["t1", "t3"]


async def test_tasks_held_by_the_cap_neither_fill_the_queue_nor_expire(stage):
    team = await trio(stage, maxConcurrentMembers=1, maxQueueDepth=0)
    await give(team, "t0", "ada")
    await stage.claim()
    held = [(await give(team, f"t{number}", member)).id for number, member in enumerate(["bob", "cy", None], 1)]
    stage.advance(10**7)
    await stage.store.maintenance.expire_waiters()
    assert [pool.waiting for pool in (await stage.client.status()).pools] == [0, 0]
    await stage.finish("t0")
    assert await stage.drain() == held


async def test_continuing_a_members_session_from_outside_takes_a_place_too(stage):
    team = await trio(stage, maxConcurrentMembers=1)
    await give(team, "t1", "ada")
    await stage.drain()
    await give(team, "t2", "bob")
    assert (await stage.add("t3", session="t1", sync=True)).waiting_on == "team_cap"
    with pytest.raises(InvalidInputError, match='team member, which works only for "p"'):
        await stage.add("t4", parent="other", session="t1")


async def test_raising_the_cap_reaches_every_team(stage):
    await stage.client.set_config({"maxConcurrentMembers": 1})
    teams = [await stage.client.create_team(f"team{n}", parent="p", members=TRIO) for n in range(120)]
    await asyncio.gather(*(team.assign("work") for team in teams for _ in range(3)))
    await stage.client.set_config({"maxConcurrentMembers": 2})
    assert {status.working for status in await asyncio.gather(*(team.status() for team in teams))} == {2}


async def test_a_parked_member_that_is_lost_waits_for_a_place_ahead_of_new_work(stage):
    team = await trio(stage, maxConcurrentMembers=1)
    await give(team, "t1", "ada"), await give(team, "t2", "bob"), await give(team, "t3", "cy", priority=-1000)
    await stage.claim(worker="doomed")
    await stage.store.attempts.park(stage.claims["t1"])
    assert await stage.claim() == ["t3"]
    await give(team, "t4", priority=-1000)
    await stage.lose("doomed")
    assert await stage.claim() == []
    await stage.finish("t3")
    assert await stage.drain() == ["t1", "t4", "t2"]


async def test_the_same_assignment_is_one_task_but_not_on_another_team(stage):
    team = await trio(stage)
    other = await stage.client.create_team("other", parent="p", members=TRIO)
    assert (await give(team, "t1")).sequence == (await give(team, "t1")).sequence
    with pytest.raises(ConflictError):
        await give(other, "t1")
    with pytest.raises(InvalidInputError, match="takes no session"):
        await team.assign("work", session="t1")


async def test_a_member_whose_subagent_left_the_role_fails_its_task_by_name(stage):
    team = await stage.client.create_team("audit", parent="p", members={"bob": "b"})
    stage.role([{"name": "a", "handler": "unused:f"}])
    await stage.publish()
    assert 'subagent "b" of member "bob"' in (await team.assign("work")).error.message


async def test_removing_a_member_cancels_its_tasks_alone_and_frees_its_place(stage):
    team = await trio(stage, maxConcurrentMembers=1)
    await give(team, "running", "ada"), await give(team, "next", "ada"), await give(team, "board")
    await give(team, "blocked", "ada", after=["board"])
    await stage.claim()
    await team.remove_member("ada")
    await team.add_member("ada", "a")
    assert await stage.states("running", "next", "blocked", "board") == ["cancelled"] * 3 + ["pending"]
    assert await stage.claim() == []  # its worker is still making the call
    await stage.finish("running", "cancelled")
    assert await stage.claim() == ["board"]
    assert (await team.status()).members[-1].session != (await stage.client.get("running")).session


@pytest.mark.parametrize("verb", ["remove_member", "disband"])
async def test_nothing_starts_while_a_long_dismissal_is_under_way(stage, verb):
    team = await trio(stage)
    tasks = await asyncio.gather(*(team.assign("work", "ada") for _ in range(300)))
    await team._call("team_remove" if verb == "remove_member" else "team_disband", member="ada", id="call")
    assert (await stage.client.usage("p")).live_tasks > 0
    await stage.client.set_config({"maxMembers": 9})  # has every team fill its places
    assert await stage.claim() == []
    assert {task.state for task in await stage.client._existing([task.id for task in tasks])} == {"cancelled"}


async def test_a_repeated_removal_or_disbanding_spares_a_successor_of_the_same_name(stage):
    team = await trio(stage)
    await team.remove_member("ada", call_id="r")
    await team.add_member("ada", "b")
    await team.remove_member("ada", call_id="r")
    assert "ada" in await states(team)
    await team.disband(call_id="d")
    await trio(stage)
    await team.disband(call_id="d")
    assert list(await states(team)) == list(TRIO)


async def test_a_handle_on_a_disbanded_team_cannot_touch_another_requests_team_of_that_name(stage):
    old = await trio(stage, maxConcurrentMembers=1)
    await give(old, "t1"), await give(old, "t2")
    await stage.claim()
    await old.disband()
    new = await stage.client.create_team("audit", parent="other", members=TRIO)
    with pytest.raises(NotFoundError, match="unknown or disbanded"):
        await old.assign("work")
    await old.disband()
    await give(new, "t3")
    await stage.finish("t1", "cancelled")
    assert await stage.drain() == ["t3"]
    assert await stage.states("t1", "t2") == ["cancelled", "cancelled"]
    assert [task.id for task in (await new.status()).tasks] == ["t3"]


async def test_waiting_ends_only_after_the_debounce_and_activity_starts_that_anew(stage):
    team = await trio(stage, idleDebounceMs=600_000)
    await give(team, "t1")
    await stage.claim()
    stage.advance(700_000)
    with pytest.raises(TimeoutError):
        await team.wait(0)
    await stage.finish("t1")
    for _ in range(2):
        stage.advance(500_000)
        with pytest.raises(TimeoutError, match="still has work"):
            await team.wait(0)
        await team.send("captain", "one more thing")
    stage.advance(599_900)
    assert [task.state for task in (await team.wait()).tasks] == ["completed"]


async def test_whoever_waits_learns_that_the_team_was_disbanded(stage):
    team = await trio(stage)
    await give(team, "t1")
    waiting = asyncio.create_task(team.wait())
    await team.disband()
    with pytest.raises(NotFoundError):
        await waiting


async def test_a_team_keeps_its_latest_results_and_no_more(stage):
    team = await trio(stage, resultRetentionMs=1000)
    for number in range(MAX_TEAM_TASKS_KEPT + 2):
        await give(team, f"t{number}", "ada")
        await stage.drain()
        await stage.client.output(f"t{number}")
    stage.advance(2000)
    await stage.store.maintenance.forget()
    assert [task.id for task in await stage.client._existing(["t0", "t1", "t2"])] == ["t2"]
    assert len((await team.status()).tasks) == MAX_TEAM_TASKS_KEPT
    await team.disband()
    stage.advance(2000)
    await stage.store.maintenance.forget()
    assert await stage.client.tasks() == []


async def test_a_team_goes_with_its_request_but_not_while_it_has_work(stage):
    await trio(stage)
    await give(await stage.client.create_team("busy", parent="q"), "t1")
    stage.advance(YEARS_MS)
    await stage.store.maintenance.forget()
    assert [team.name for team in await stage.client.teams()] == ["busy"]


async def test_the_blocking_client_has_the_same_verbs(stage):
    await stage.client.set_config({"idleDebounceMs": 1})
    with SyncDispatcher(stage.url) as client:
        client.create_team("audit", parent="p", members={"ada": "a"}).add_member("bob", "b")
        team = client.team("audit")
        assert team.send("bob", "hurry").member == team.assign("work", "bob").member == "bob"
        team.remove_member("bob")
        assert [task.state for task in team.wait(30).tasks] == ["cancelled", "cancelled"]
        team.disband()
        assert client.teams() == []
