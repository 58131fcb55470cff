"""From the record of a run to its violations. Each check yields one line for each that it finds."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import pairwise

from ops.chaos.limits import (
    budgets_hold,
    calls_are_charged,
    daily_limits_hold,
    quota_is_found,
    shares_are_fair,
    sums_agree,
    was_frozen,
)
from ops.chaos.orders import CALLERS, EDITS, MAPPERS, result_of
from ops.chaos.record import Entries, Entry, grouped, latest

# What the manual promises a call before its task fails.
_TRIES_OF_A_CALL = {"provider_unavailable": 7, "rate_limited": 21}
_RECONNECT_MS = 2000  # after Redis is back
_LATE_MS = 40_000  # a wait that has missed its signal looks again after a minute

Check = Callable[[Entries], Iterator[str]]


def run_checks(checks: Iterable[Check], entries: Entries) -> list[str]:
    return [f"{check.__name__}: {line}" for check in checks for line in check(entries)]


def _erased(entries: Entries) -> set[str]:
    requests = latest(entries["erased"], "request")
    return {each["task"] for each in entries["accepted"] if each["order"].get("request") in requests}


def one_end(entries: Entries) -> Iterator[str]:
    """Every acknowledged task has ended, and whoever saw its end saw the one that stands. An erased one is gone."""
    final, seen, erased = latest(entries["final"]), grouped(entries["ended"], "task"), _erased(entries)
    for task in latest(entries["accepted"]):
        if task in erased:
            if task in final:
                yield f"{task} has outlasted its erasure"
        elif task not in final:
            yield f"{task} is lost"
        elif final[task]["ended_at"] is None:
            yield f"{task} is still {final[task]['state']}"
        elif len(ends := {(end["state"], end["ended_at"]) for end in [final[task], *seen[task]]}) > 1:
            yield f"{task} has {len(ends)} ends: {sorted(ends)}"
    for end in (end for end in entries["ended"] if end.get("late_ms", 0) > _LATE_MS):
        yield f"a wait returned {end['late_ms']} ms after {end['task']} had ended"


def right_end(entries: Entries) -> Iterator[str]:
    """A task that did not complete has a reason that the record bears out."""
    accepted, final, cancelled = (latest(entries[kind]) for kind in ("accepted", "final", "cancel"))
    budgeted, limited = latest(entries["budget"], "request"), latest(entries["daily_limit"], "tenant")
    calls, (settings,) = grouped(entries["call"], "name"), entries["settings"]
    failed_parents = {accepted[task].get("parent") for task, end in final.items() if end["state"] != "completed"}
    replacing = {each["order"]["key"] for each in entries["accepted"] if each["order"].get("on_conflict") == "replace"}
    for task, end in final.items():
        if accepted[task]["subagent"] in (*MAPPERS, "page"):  # `rows_once` judges what comes of these
            continue
        order, sync = accepted[task]["order"], accepted[task].get("sync")
        parent = final.get(accepted[task].get("parent", ""))
        outcomes = Counter(call["outcome"] for call in calls.get(order.get("name"), ()))
        was_last_try = end["retries"] + 1 == settings["tries"].get(accepted[task]["subagent"], 1)
        is_to_fail = end["attempts"] <= order.get("failures", 0)
        # In a brown-out, a sync task under a limit fails without a call of its own.
        gave_up = sync and (end["request"] in budgeted or end["tenant"] in limited) and entries["trouble"]
        reasons = {
            None: not is_to_fail or end["ended_at"] is None,
            "exception": (is_to_fail or end.get("lost_a_child")) and was_last_try,
            "command": outcomes["failed"] > end["retries"] and was_last_try,
            "cancelled": task in cancelled,
            "replaced": order.get("key") in replacing,
            "parent_ended": parent and parent["state"] != "completed",
            "items_failed": task in failed_parents,
            "budget_exceeded": end["request"] in budgeted or (sync and end["tenant"] in limited),
            "worker_lost": end["attempts"] - end["retries"] == settings["max_attempts"],
            "stale": outcomes["silent"],
            # Not every worker can run these, and the sync lane does not wait while all that can are away.
            "config": sync and accepted[task]["subagent"] in CALLERS and "no live worker" in str(end["message"]),
        } | {code: outcomes["failed"] >= (1 if sync else tries) for code, tries in _TRIES_OF_A_CALL.items()}
        if not (reasons.get(end["code"]) or (gave_up and end["code"] in ("provider_unavailable", "command"))):
            yield f"{task} ended as {end['state']} ({end['code']}) for no reason: {end['message']}"


def one_result(entries: Entries) -> Iterator[str]:
    """A result is whole, and comes from the task's last attempt, or from an answer that the model finished."""
    executions, starts = latest(entries["started"], "execution"), grouped(entries["started"], "task")
    accepted, calls, streams = latest(entries["accepted"]), latest(entries["call"], "execution"), entries["streamed"]
    completed = latest([end for end in entries["final"] if end["state"] == "completed"])
    for task, end in completed.items():
        subagent, order = accepted[task]["subagent"], accepted[task]["order"]
        is_whole = end["padding"] == order.get("padding", 0)
        if subagent in CALLERS:
            if not (is_whole and _is_answer(calls.get(end["execution"]), order)):
                yield f"{task} has a result that the model never finished"
        elif subagent not in (*MAPPERS, "page", "batch"):
            author = executions.get(end["execution"])
            if not is_whole or not author or author["task"] != task:
                yield f"{task} has a result that it never gave"
            elif author["attempt"] != (last := max(end["attempts"], *(start["attempt"] for start in starts[task]))):
                yield f"{task} has the result of attempt {author['attempt']}, which attempt {last} replaced"
    for task, text in ((stream["task"], stream["text"]) for stream in streams if stream["task"] in completed):
        if text != result_of(completed[task]["execution"], accepted[task]["order"]["padding"]):
            yield f"{task} streamed {text!r}, which is not its result"


def _is_answer(call: Entry | None, order: Entry) -> bool:
    return bool(call and (call["name"], call["outcome"], call["is_last"]) == (order["name"], "answered", True))


def rows_once(entries: Entries) -> Iterator[str]:
    """Each row of a `map` has its own answer. Once a provider's batch has answered a row, no other call does."""
    calls, by_row = latest(entries["call"], "execution"), grouped(entries["call"], "name")
    for order, result, errors in ((row["order"], row["result"], row["errors"]) for row in entries["row"]):
        execution = str(result).partition(" ")[0]
        if result != result_of(execution, order["padding"]) or not _is_answer(calls.get(execution), order):
            yield f"the row {order['name']} has the result {result!r}: {errors}"
        paid = [
            call for call in by_row[order["name"]] if call["outcome"] == "answered" and not call.get("is_forgotten")
        ]
        if any(call["batch"] for call in sorted(paid, key=lambda call: call["at"])[:-1]):
            yield f"the row {order['name']} was billed {len(paid)} times"


def edits_once(entries: Entries) -> Iterator[str]:
    """The patch of a coding agent that completed has each edit once, the one that its check asked for too."""
    accepted = latest(entries["accepted"])
    for end in entries["final"]:
        if accepted[end["task"]]["subagent"] == "coder" and end["state"] == "completed":
            added = re.findall(r"^\+(\w+)$", end.get("patch", ""), re.MULTILINE)
            if tuple(added) != EDITS:
                yield f"{end['task']} has a patch that adds {added}"


def one_notice(entries: Entries) -> Iterator[str]:
    """A producer is told once of each end. So is a task, of each of its children, if it lives to see them all end."""
    # A retry of a task finds the children that had completed. They told the parent that first dispatched them.
    accepted, final = latest(entries["accepted"][::-1]), latest(entries["final"])
    told, children = grouped(entries["notice"], "task"), defaultdict(list)
    for task, end in final.items():
        if parent := accepted[task].get("parent"):
            children[parent].append([task, end["state"]])
            continue
        states = [notice["state"] for notice in told[task]]
        # `run` takes the notice away as it reads the output, though the inbox's reader may have been quicker.
        if states != [end["state"]] and (states or not accepted[task].get("sync")):
            yield f"{task} ended as {end['state']}, and its parent was told {states}"
    for task in told.keys() - accepted.keys():
        yield f"there is a notice of {task}, which was never acknowledged"
    for inbox in (inbox for inbox in entries["inbox"] if inbox["parent"] in final):
        if sorted(inbox["notices"]) != sorted(children[inbox["parent"]]):
            yield f"{inbox['parent']} had the children {children[inbox['parent']]}, and was told {inbox['notices']}"


def children_once(entries: Entries) -> Iterator[str]:
    """A parent that runs again finds the children that it had."""
    places = Counter((e["parent"], e["place"]) for e in latest(entries["accepted"]).values() if "parent" in e)
    for (parent, place), count in places.items():
        if count > 1:
            yield f"{parent} dispatched its child {place} as {count} tasks"


def steps_once(entries: Entries) -> Iterator[str]:
    """No attempt or manual retry runs a finished step again, gets another result of it, or wakes too soon."""
    finished = {(each["origin"], each["number"]): each for each in entries["step_finished"][::-1]}  # the first of each
    for run in entries["step_began"]:
        first = finished.get((run["origin"], run["number"]))
        if first and first["at"] < run["at"] and not was_frozen(entries, run["pid"], run["at"]):
            yield f"{run['origin']} ran its step {run['number']} after it had finished"
    for each in entries["step_finished"]:
        if each["result"] != finished[each["origin"], each["number"]]["result"]:
            yield f"{each['origin']} got two results of its step {each['number']}"
    sleeps = latest(entries["fell_asleep"][::-1], "origin")
    for woke in entries["woke"]:
        if (early := sleeps[woke["origin"]]["until"] - woke["at"]) > 0.002:
            yield f"{woke['origin']} woke {early:.3f} s too soon"


def answers_replayed(entries: Entries) -> Iterator[str]:
    """A call through the gateway that has been answered gets the same answer in every later attempt."""
    first: dict[tuple[str, int], str] = {}
    retried = {end["task"] for end in entries["final"] if end["retries"]}  # its own failure drops a task's answers
    for each in entries["answer"]:
        if (
            first.setdefault((each["task"], each["number"]), each["text"]) != each["text"]
            and each["task"] not in retried
        ):
            yield f"{each['task']} got two answers to its call {each['number']}"


def starts_wait(entries: Entries) -> Iterator[str]:
    """Nothing starts before its delay is over, or while its model is paused."""
    accepted = latest(entries["accepted"])
    for start in entries["started"]:
        # Redis counts in whole milliseconds.
        if (early := accepted.get(start["task"], {}).get("not_before", 0) - start["at"]) > 0.002:
            yield f"{start['task']} started {early:.3f} s before its time"
    for end in (end for end in entries["final"] if end["started_at"] and end["model"]):
        for pause in entries["paused"]:
            if pause["model"] in (None, end["model"]) and pause["since_ms"] < end["started_at"] < pause["until_ms"] - 1:
                yield f"{end['task']} started during a pause"


def people_decide(entries: Entries) -> Iterator[str]:
    """A tool runs at most once for each approval, and only after it. A question gets its own answer."""
    approvals, runs = grouped(entries["approved"], "task"), Counter[tuple[str, int]]()
    for run in entries["refunded"]:
        task, step = run["task"], run["step"]
        runs[task, step] += 1
        given = {each["number"] for each in approvals[task] if each["step"] == step and each["at"] < run["at"]}
        if runs[task, step] > len(given):
            yield f"{task} ran its tool {runs[task, step]} times on {len(given)} approvals"
    for heard in entries["heard"]:
        if heard["answer"] not in (heard["task"], heard["origin"]):  # a manual retry keeps the first task's answer
            yield f"{heard['task']} was answered {heard['answer']!r}"


def keys_hold(entries: Entries) -> Iterator[str]:
    """A task starts only after the one before it with its key has ended. `limits_hold` checks the handlers."""
    accepted, lives = latest(entries["accepted"]), defaultdict(list)
    for end in entries["final"]:
        if (key := accepted[end["task"]]["order"].get("key")) and end["started_at"] and end["ended_at"]:
            lives[end["tenant"], key].append((end["started_at"], end["ended_at"], end["task"]))
    for (_, key), own in lives.items():
        for (_, ended_at, first), (started_at, _, second) in pairwise(sorted(own)):
            if started_at < ended_at:
                yield f"{second} started while {first} had the key {key}"


def ends_reported_once(entries: Entries) -> Iterator[str]:
    """The end of each top-level task but a `map`'s page, and nothing else, has one task of `onEnd`, told that end."""
    accepted = latest(entries["accepted"])
    tops = {task for task, each in accepted.items() if "parent" not in each and each["subagent"] != "page"}
    ends = latest([end for end in entries["final"] if end["task"] in tops] + entries["run"])
    reports = grouped(list(latest(entries["told"], "report").values()), "task")  # a report can start more than once
    for task in (ends.keys() | reports.keys()) - _erased(entries):
        told, due = (
            [(each["state"], each["ended_at"], each["tenant"]) for each in found if each]
            for found in (reports[task], [ends.get(task)])
        )
        if told != due:
            yield f"{task} has the ends {due} to report, and onEnd was told {told}"


def times_fired_once(entries: Entries) -> Iterator[str]:
    """Each time has one run, before the next time, unless the last run was live or Redis was down."""
    for schedule in entries["schedule"]:
        every, runs = schedule["every_ms"], sorted(entries["run"], key=lambda run: run["created_at"])
        times = Counter(run["created_at"] // every * every for run in runs)
        for run in runs:
            time = datetime.fromisoformat(run["task"].partition("-")[2]).timestamp() * 1000
            if not time <= run["created_at"] < time + every:
                yield f"{run['task']} was submitted {run['created_at'] - time:.0f} ms after its time"
        for first, second in pairwise(runs):
            if second["created_at"] < (first["ended_at"] or second["created_at"] + 1):
                yield f"{second['task']} was submitted while {first['task']} was live"
        excuses = [(run["created_at"], run["ended_at"] or schedule["until_ms"]) for run in runs]
        excuses += [(down["since_ms"] - every, down["until_ms"] + _RECONNECT_MS) for down in entries["redis_down"]]
        for time in range((int(schedule["since_ms"]) // every + 1) * every, int(schedule["until_ms"]) - every, every):
            if times[time] > 1 or not (times[time] or any(since <= time <= until for since, until in excuses)):
                yield f"the time {time} has {times[time]} runs"


def no_surprise(entries: Entries) -> Iterator[str]:
    """No producer was refused what it had every right to, and the provider keeps nothing of a batch."""
    yield from (entry["what"] for entry in entries["surprise"])
    yield from (f"the provider still has the batch {entry['batch']}" for entry in entries["kept"])


def nothing_left(entries: Entries) -> Iterator[str]:
    """The store is sound and empties itself. No process fell over, and the sweeper had nothing to repair."""
    yield from (entry["problem"] for entry in entries["problem"])
    yield from (f"process {entry['pid']} logged {entry['line']}" for entry in entries["complaint"])
    yield from (f"process {e['pid']} exited with {e['status']}" for e in entries["exited"] if e["by_itself"])
    crashed = latest(entries["crashed"], "pid")
    yield from (f"worker process {e['pid']} died: {e['reason']}" for e in entries["died"] if e["pid"] not in crashed)


OF_A_REQUEST: list[Check] = [
    one_end,
    right_end,
    one_result,
    rows_once,
    edits_once,
    one_notice,
    children_once,
    steps_once,
    answers_replayed,
    starts_wait,
    people_decide,
    ends_reported_once,
    budgets_hold,
    calls_are_charged,
    no_surprise,
    nothing_left,
]
# Of the whole fleet. What the first find in a part of a run, they would find in all of it.
SO_FAR: list[Check] = [keys_hold, daily_limits_hold, quota_is_found, nothing_left]
AT_THE_END: list[Check] = [times_fired_once, shares_are_fair, sums_agree]
