"""A short chaos run, and proof that each of the judge's checks can fail."""

import subprocess
import sys
from collections import defaultdict

import pytest

from ops.chaos.limits import shares_are_fair
from ops.chaos.orders import SUBAGENTS
from ops.chaos.verdict import Verdict
from tests.support.fleet import ROOT


@pytest.mark.slow
def test_a_short_run_with_every_kind_of_task_and_fault_has_no_violation():
    command = [sys.executable, "-m", "ops.chaos", "--tasks", "300", "--faults", "20", "--workers", "2"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "\n0 violations" in done.stdout
    lists = {line.split()[1]: line.partition(": ")[2] for line in done.stdout.splitlines()[1:] if ": " in line}
    assert {each.split()[0] for each in lists["tasks:"].split(", ")} == {*SUBAGENTS, "batch", "page"} - {"told", "tick"}
    assert len(lists["faults:"].split(", ")) == 17
    assert "batched" in lists["model"]


def entries_of(record):
    """Puts the entries in one file's order. All but the fleet's own are of the request "r"."""
    yield {"kind": "request", "request": "r", "at": 0}
    for kind, entries in record.items():
        for entry in entries:
            is_own = kind not in OF_THE_FLEET and not entry.get("task", "").startswith("tick")
            yield {"kind": kind, "at": 0, **({"request": "r"} if is_own else {}), **entry}
    yield {"kind": "closed", "request": "r", "at": 10}


OF_THE_FLEET = {"settings", "busy", "idle", "crashed", "died", "exited", "thawed", "paused", "daily_limit", "schedule"}
OF_THE_FLEET |= {"redis_down", "tenant_usage", "complaint", "quota", "lost", "kept"}


def judged(entries):
    verdict = Verdict(lambda line: None)
    for entry in entries:
        verdict.read(entry)
    return verdict


def violations(record):
    verdict = judged([*entries_of(record), {"kind": "finished", "at": 11}])
    verdict.conclude()
    return sorted(verdict.violations)


def sound_record():
    """Task "a" ran on a worker that was killed, and then again. Its child "b" is an agent that made one call."""
    final = {"tenant": "t", "state": "completed", "code": None, "message": None, "padding": 0}
    final |= {"model": "m", "created_at": 0, "started_at": 1000, "retries": 0}
    money = {"tenant": "t", "cost": 0.01, "unconfirmed": 0, "reserved": 0}
    call = {"at": 4, "ended": 5, "hung_up": False, "model": "m", "worker": "w", "name": "b", "execution": "b1"}
    call |= {"outcome": "answered", "is_last": True, "batch": None}
    return defaultdict(
        list,
        settings=[{"limits": {"slots m": 1, "calls m": 1, "team": 1, "tenant t": 1}, "max_attempts": 3, "tries": {}}],
        accepted=[
            {"task": "a", "subagent": "tree", "order": {}, "not_before": 1},
            {"task": "b", "subagent": "agent", "order": {"name": "b", "padding": 0}, "parent": "a", "place": 0},
        ],
        started=[
            {"task": "a", "execution": "a1", "attempt": 1, "at": 1},
            {"task": "a", "execution": "a2", "attempt": 2, "at": 3},
        ],
        busy=[span("a1", 1, pid=1), span("a2", 3, pid=2)],
        idle=[{"span": "a2", "at": 6}],
        crashed=[{"pid": 1, "at": 2}],
        died=[{"pid": 1, "reason": "was killed"}],
        exited=[{"pid": 1, "at": 9, "status": -9, "by_itself": False}],
        ended=[{"task": "a", "state": "completed", "ended_at": 9}],
        final=[
            final | {"task": "a", "ended_at": 9, "attempts": 2, "execution": "a2"},
            final | {"task": "b", "ended_at": 8, "attempts": 1, "execution": "b1"},
        ],
        notice=[{"task": "a", "state": "completed", "read_ms": 9, "at": 9}],
        inbox=[{"parent": "a", "notices": [["b", "completed"]]}],
        paused=[{"model": None, "since_ms": 2000, "until_ms": 3000}],
        approved=[{"task": "b", "step": 0, "number": 1, "at": 3}],
        refunded=[{"task": "b", "step": 0, "at": 4}],
        step_began=[{"origin": "a", "number": 0, "pid": 1, "at": 1}],
        step_finished=[{"task": "a", "origin": "a", "number": 0, "result": "r", "at": at} for at in (1.5, 3)],
        answer=[{"task": "a", "number": 0, "text": "t"}] * 2,
        fell_asleep=[{"origin": "a", "until": until} for until in (2.5, 4)],
        woke=[{"origin": "a", "at": 3}],
        heard=[{"task": "a", "origin": "a", "answer": "a"}],
        call=[call, call | {"model": "n", "name": "row", "execution": "row1", "batch": "p"}],
        row=[{"order": {"name": "row", "padding": 0}, "result": "row1", "errors": None}],
        quota=[{"limit": 10, "accepted": 100, "refused": 5, "peak": 10}],
        streamed=[{"task": "b", "text": "b1"}],
        budget=[{"request": "r", "cost": 0.01}],
        daily_limit=[{"tenant": "t", "cost": 0.01, "at": 0}, {"tenant": "t", "cost": 1, "at": 7}],
        billed=[{"request": "r", "tenant": "t", "cost": 0.01, "at": 4, "day": 1}],
        schedule=[{"every_ms": 2000, "since_ms": 1, "until_ms": 21_000}],
        run=[run(2, 4500), run(6), run(8), run(16), run(18)],
        redis_down=[{"since_ms": 10_100, "until_ms": 12_500}],
        told=[
            end | {"report": f"of {end['task']}"}
            for end in [final | {"task": "a", "ended_at": 9}, run(2, 4500), run(6), run(8), run(16), run(18)]
        ],
        usage=[money | {"request": "r"}],
        tenant_usage=[dict(money)],
    )


def span(name, at, pid, limits=("slots m", "team t", "tenant t m")):
    return {"span": name, "task": name[0], "at": at, "pid": pid, "limits": limits}


def run(second, ended_at=None):
    times = {"created_at": second * 1000 + 5, "ended_at": ended_at or second * 1000 + 50}
    return {"task": f"tick-19700101T0000{second:02}Z", "state": "completed", "tenant": None, **times}


def share_a_key(record):
    for accepted, final in zip(record["accepted"], record["final"], strict=True):
        accepted["order"] |= {"key": "k", "seconds": 1}
        final["started_at"] = 1


def erase(record):
    record["accepted"][0]["order"]["request"] = "r"
    record["erased"].append({"request": "r"})


def code(*edits):
    def make_it_a_coder(record):
        record["accepted"][1]["subagent"] = "coder"
        record["final"][1]["patch"] = "+++ b/log\n" + "".join(f"+{edit}\n" for edit in edits)

    return make_it_a_coder


def change(kind, **fields):
    return lambda record: record[kind][0].update(fields)


def repeat(kind, **fields):
    return lambda record: record[kind].append(record[kind][-1] | fields)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda record: record["final"].pop(0), "a is lost"),
        (change("final", state="running", ended_at=None), "a is still running"),
        (erase, "a has outlasted its erasure"),
        (change("ended", ended_at=7), "a has 2 ends"),
        (change("ended", late_ms=60_000), "a wait returned 60000 ms after a had ended"),
        (change("row", result=None), "the row row has the result None"),
        (change("row", result="b1"), "the row row has the result 'b1'"),
        (repeat("call", at=6, execution="row2", batch=None), "the row row was billed 2 times"),
        (code("one", "two", "two", "fixed"), "b has a patch that adds ['one', 'two', 'two', 'fixed']"),
        (code("one", "two"), "b has a patch that adds ['one', 'two']"),
        (change("quota", refused=30), "the provider refused 30 calls"),
        (change("quota", peak=4), "at most 4 calls were open"),
        (lambda record: record["kept"].append({"batch": "p"}), "the provider still has the batch p"),
        (lambda record: record["surprise"].append({"what": "a was not found"}), "a was not found"),
        (change("final", state="cancelled", code="cancelled"), "for no reason"),
        (change("final", state="error", code="worker_lost"), "for no reason"),
        (change("final", state="error", code="internal"), "for no reason"),
        (change("final", state="error", code="provider_unavailable"), "for no reason"),
        (change("final", state="timeout", code="stale"), "for no reason"),
        (change("final", execution="a1"), "result of attempt 1, which attempt 2 replaced"),
        (change("final", execution="b1"), "a result that it never gave"),
        (change("final", padding=None), "a result that it never gave"),
        (lambda record: record["notice"].clear(), "was told []"),
        (repeat("notice"), "was told ['completed', 'completed']"),
        (repeat("notice", task="c"), "never acknowledged"),
        (change("inbox", notices=[]), "a had the children"),
        (repeat("accepted", task="c"), "its child 0 as 2 tasks"),
        (repeat("step_began", at=3), "a ran its step 0 after it had finished"),
        (repeat("step_finished", result="other"), "a got two results of its step 0"),
        (repeat("answer", text="other"), "a got two answers to its call 0"),
        (change("woke", at=2), "a woke 0.500 s too soon"),
        (change("crashed", at=4), "slots m: 2 worked at once"),
        (change("crashed", at=4), "tenant t m: 2 worked at once"),
        (repeat("call", execution="b2", model="m", name="b"), "calls m: 2 worked at once"),
        (repeat("busy", span="c1", at=5, pid=3, limits=["team t"]), "team t: 2 worked at once"),
        (change("call", outcome="failed"), "a result that the model never finished"),
        (change("streamed", text="b1b1"), "which is not its result"),
        (change("accepted", not_before=2), "before its time"),
        (change("paused", since_ms=900), "started during a pause"),
        (share_a_key, "a started while b had the key k"),
        (change("final", state="cancelled", code="replaced"), "for no reason"),
        (
            lambda record: record["told"].pop(0),
            "a has the ends [('completed', 9, 't')] to report, and onEnd was told []",
        ),
        (repeat("told", report="again"), "was told [('completed', 18050, None), ('completed', 18050, None)]"),
        (change("told", state="error"), "was told [('error', 9, 't')]"),
        (repeat("told", report="of a child", task="b"), "b has the ends [] to report"),
        (lambda record: record["run"].pop(1), "the time 6000 has 0 runs"),
        (lambda record: record["redis_down"].clear(), "the time 12000 has 0 runs"),
        (repeat("run", created_at=18_060), "the time 18000 has 2 runs"),
        (change("run", created_at=4001), "submitted 2001 ms after its time"),
        (change("run", ended_at=7000), "while tick-19700101T000002Z was live"),
        (repeat("refunded"), "ran its tool 2 times on 1 approvals"),
        (change("approved", at=5), "ran its tool 1 times on 0 approvals"),
        (change("heard", answer="b"), "a was answered 'b'"),
        (repeat("billed"), "r had been billed $0.020000 at 4.000, over its $0.01"),
        (repeat("billed"), "t had been billed $0.020000 at 4.000, over its $0.01"),
        (change("usage", cost=0.004, unconfirmed=0.004), "r was billed $0.010000, and charged $0.004"),
        (change("usage", cost=0.02, unconfirmed=0.01), "r was billed $0.010000, and charged $0.02"),
        (repeat("usage", request="s", tenant=None), "s was billed $0.000000, and charged $0.01"),
        (repeat("billed", request=None, tenant=None), "the whole bill is $0.020000"),
        (change("tenant_usage", cost=0), "t has a cost of $0, and its requests $0.01"),
        (change("usage", reserved=0.01), "r still has $0.01 reserved"),
        (change("tenant_usage", reserved=0.01), "t still has $0.01 reserved"),
        (repeat("died", pid=2), "worker process 2 died"),
        (change("exited", by_itself=True), "process 1 exited"),
        (lambda record: record["complaint"].append({"pid": 1, "line": "repaired"}), "logged repaired"),
        (lambda record: record["problem"].append({"problem": "still held"}), "still held"),
    ],
)
def test_the_judge_finds_each_kind_of_violation(damage, expected):
    record = sound_record()
    assert violations(record) == []
    damage(record)
    assert expected in "\n".join(violations(record))


@pytest.mark.parametrize("sync", [True, False])
def test_a_spent_day_may_end_only_a_task_that_cannot_wait(sync):
    record = sound_record()
    record["budget"].clear()
    record["accepted"][1]["sync"] = sync
    record["final"][1]["code"] = "budget_exceeded"
    assert [line.partition(":")[0] for line in violations(record)] == ([] if sync else ["right_end"])


def lose_a_submission(record):
    record["accepted"].append({"task": "c", "subagent": "work", "order": {}, "at": 7})


def lose_an_end(record):
    record["ended"].append({"task": "a", "state": "error", "ended_at": 7, "at": 7})
    record["notice"].insert(0, {"task": "a", "state": "error", "read_ms": 7, "at": 7})
    record["told"].append(record["told"][0] | {"report": "lost", "state": "error", "ended_at": 7, "at": 7})


def lose_an_earlier_answer(record):
    answers = [(1, 7, "lost"), (2, 9, "first"), (2, 9.5, "second")]
    record["answer"] += [{"task": "a", "number": number, "at": at, "text": text} for number, at, text in answers]
    record["started"].insert(0, record["started"][0] | {"at": 9.2})


@pytest.mark.parametrize(
    ("damage", "names"),
    [
        (lose_an_earlier_answer, ["a"]),
        (lose_an_end, ["a", "r"]),
        (repeat("billed", at=7), ["r"]),
        (repeat("refunded", at=7), ["b"]),
        (repeat("inbox", notices=[], at=7), ["a"]),
        (repeat("answer", text="other", at=7), ["a"]),
        (repeat("step_finished", task="a retry", result="other", at=7), ["a retry"]),
        (repeat("busy", span="c1", task="c", at=5.9, pid=3, limits=["team t"]), ["c"]),
    ],
)
def test_a_failover_excuses_only_what_it_lost_and_only_in_its_time(damage, names):
    def found(since, until, names):
        damage(record := sound_record())
        record["lost"].append({"since": since, "at": until, "names": names, "unknown": []})
        return violations(record)

    assert not found(5.5, 7.5, names)
    assert found(5.5, 7.5, ["another"])
    assert found(7.1, 7.5, names)
    assert found(4.2, 4.5, names)


@pytest.mark.parametrize("unknown", [["c"], []])
def test_a_failover_may_lose_only_a_task_that_the_replica_never_had(unknown):
    lose_a_submission(record := sound_record())
    record["lost"].append({"since": 6, "at": 8, "names": ["c", "r"], "unknown": unknown})
    assert violations(record) == ([] if unknown else ["one_end: c is lost"])


@pytest.mark.parametrize("unknown", [["c"], []])
def test_a_parent_may_fail_for_want_of_a_child_only_if_that_was_lost(unknown):
    record, error = sound_record(), "NotFoundError: task 'c' is unknown or expired"
    for kind in ("final", "ended", "notice", "told"):
        record[kind][0]["state"] = "error"
    record["final"][0] |= {"code": "exception", "message": error}
    record["complaint"].append({"pid": 1, "line": error})
    record["lost"].append({"since": 6, "at": 8, "names": ["c"], "unknown": unknown})
    assert [line.partition(":")[0] for line in violations(record)] == ([] if unknown else ["nothing_left", "right_end"])


def test_the_end_that_stands_after_a_failover_owes_a_notice_and_a_report_of_its_own():
    lose_an_end(record := sound_record())
    del record["notice"][1], record["told"][0]
    record["lost"].append({"since": 6, "at": 8, "names": ["a", "r"], "unknown": []})
    assert [line.partition(":")[0] for line in violations(record)] == ["ends_reported_once", "one_notice"]


@pytest.mark.parametrize("damage", [change("final", execution="a1"), change("crashed", at=4), repeat("died", pid=2)])
def test_a_violation_is_reported_while_the_run_goes_on(damage):
    damage(record := sound_record())
    assert judged([*entries_of(record), {"kind": "fault", "at": 40}]).violations


def test_a_run_that_stops_early_does_not_pass():
    verdict = judged(entries_of(sound_record()))
    verdict.conclude()
    assert [line.partition(":")[0] for line in verdict.violations] == ["unfinished"]


@pytest.mark.parametrize(("thawed_at", "excused"), [(4, True), (2.5, False)])
def test_a_worker_is_excused_from_a_limit_only_around_its_freeze(thawed_at, excused):
    record = sound_record()
    record["busy"].append(span("c1", 4.1, pid=3))
    record["thawed"].append({"pid": 3, "since": 2, "at": thawed_at})
    assert (violations(record) == []) == excused


@pytest.mark.parametrize(
    ("heavy", "light_waits", "fair"), [(6, True, True), (1, True, False), (90, True, False), (90, False, True)]
)
def test_rivals_share_by_their_weights_while_both_have_waiters(heavy, light_waits, fair):
    record = defaultdict(list)
    for number in range(1, 200):
        tenant, seconds, came_at = [("heavy", heavy, 0), ("light", 1, 0 if light_waits else number)][number % 2]
        record["accepted"].append({"task": number, "subagent": "rival", "order": {"seconds": seconds}})
        times = {"created_at": came_at, "started_at": number, "ended_at": 300}
        record["final"].append({"task": number, "tenant": tenant, "state": "completed", **times})
    assert ([*shares_are_fair(record)] == []) == fair


def test_a_child_that_a_retry_finds_owes_it_no_notice():
    record = sound_record()
    repeat("accepted", parent="retry of a")(record)
    record["inbox"].append({"parent": "retry of a", "notices": []})
    assert violations(record) == []


@pytest.mark.parametrize("state", ["cancelled", "completed"])
@pytest.mark.parametrize(("is_lost", "repeats", "is_excused"), [(True, 1, True), (True, 2, False), (False, 1, False)])
def test_a_page_whose_early_end_was_lost_may_pay_for_a_row_once_more(is_lost, repeats, is_excused, state):
    record = sound_record()
    record["accepted"].append({"task": "p", "subagent": "page", "order": {}})
    record["final"].append(record["final"][0] | {"task": "p"})
    record["notice"] += [record["notice"][0] | {"task": "p", "state": state, "at": 7, "read_ms": 0}] * is_lost
    record["notice"].append(record["notice"][0] | {"task": "p", "at": 7})
    record["lost"].append({"since": 6.5, "at": 7.5, "names": ["p", "r"], "unknown": []})
    for at in range(9, 9 + repeats):
        record["call"].append(record["call"][1] | {"at": at, "ended": at, "execution": f"row{at}", "batch": None})
    assert violations(record) == (
        [] if is_excused else [f"rows_once: the row row was billed {repeats + 1 - is_lost} times"]
    )
