"""The judge's checks of limits and money. They go by what the handlers and the provider saw, not by Redis's counts."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ops.chaos.orders import RIVALS
from ops.chaos.record import Entries, Entry, grouped, latest

# A worker that thaws may start a claim that it had been sent before it froze, and only then see that its lease is gone.
WAKING_SECONDS = 0.5
# The provider can read a new request before it notices that an earlier caller has hung up.
_HANG_UP_SECONDS = 0.1
# What is shared is slot time, of which a fault can waste some: a slot is held until its worker's lease runs out.
_SHARE_TOLERANCE, _SHARE_SLACK_SECONDS = 0.1, 15
_TRIVIAL_COST = 1e-4  # dollars; the most that one is charged
_MOST_REFUSED, _REFUSED_SLACK = 0.1, 10  # of the calls under `auto`: a share, and so many more
_CALLS_TO_FIND_A_QUOTA = 100
_ROUNDING = 1e-6  # dollars; each call's charge is rounded up to a billionth


class Peak(NamedTuple):
    kind: str
    most: int
    limit: int
    at: float


class Span(NamedTuple):
    start: float
    end: float
    worker: int | str
    limits: list[str]
    entry: Entry


def _spans(entries: Entries) -> Iterator[Span]:
    """Each stretch of a handler's work, and each open call."""
    ends = {entry["span"]: entry["at"] for entry in entries["idle"]}
    exits = grouped(entries["exited"] + entries["crashed"], "pid")
    for span in entries["busy"]:
        start, pid = span["at"], span["pid"]
        end = ends.get(span["span"]) or min((e["at"] for e in exits[pid] if e["at"] > start), default=math.inf)
        yield Span(start, end, pid, span["limits"], span)
    for call in entries["call"]:
        end = (call["ended"] or math.inf) - (_HANG_UP_SECONDS if call["hung_up"] else 0)
        yield Span(call["at"], end, call["worker"], [f"calls {call['model']}"], call)


def spans_after(entries: Entries, time: float) -> Entries:
    """Returns the entries of the spans that had not ended by a time."""
    left = [span.entry for span in _spans(entries) if span.end >= time]
    busy = latest([entry for entry in left if "span" in entry], "span")
    idle = [entry for entry in entries["idle"] if entry["span"] in busy]
    return {"busy": [*busy.values()], "idle": idle, "call": [entry for entry in left if "span" not in entry]}


def was_frozen(entries: Entries, pid: int, at: float) -> bool:
    """Whether a worker was frozen at a time, or had thawed too recently to know that its lease was gone."""
    return any(thaw["pid"] == pid and thaw["since"] < at < thaw["at"] + WAKING_SECONDS for thaw in entries["thawed"])


def peaks(entries: Entries, until: float = math.inf) -> dict[str, Peak]:
    """The most that was under way at once under each limit, leaving out a worker from its freeze until it is awake."""
    thaws, steps = grouped(entries["thawed"], "pid"), defaultdict(list)
    for start, end, worker, names, _ in _spans(entries):
        end = min([end, until, *(thaw["since"] for thaw in thaws[worker] if start < thaw["at"] + WAKING_SECONDS)])
        for name in names if start < end else ():
            steps[name] += [(start, 1), (end, -1)]

    found, limits = {}, entries["settings"][0]["limits"]
    for name, changes in steps.items():
        # "parent MODEL ID", "tenant NAME MODEL", "team ID" and "task ID" each have one limit for any last word.
        kind, count = name if name in limits else name.rpartition(" ")[0], 0
        if kind in limits:
            found[name] = Peak(kind, 0, limits[kind], 0)
            for at, change in sorted(changes):
                if (count := count + change) > found[name].most:
                    found[name] = Peak(kind, count, limits[kind], at)
    return found


def limits_hold(found: dict[str, Peak]) -> Iterator[str]:
    for name, peak in found.items():
        if peak.most > peak.limit:
            yield f"{name}: {peak.most} worked at once at {peak.at:.3f}, and the limit is {peak.limit}"


def shares(entries: Entries) -> Counter[str]:
    """The seconds of work that each rival was given while both had waiters."""
    accepted, seconds = latest(entries["accepted"]), Counter[str]()
    tasks = [end for end in entries["final"] if accepted[end["task"]]["subagent"] == "rival" and end["ended_at"]]
    steps = [(end["created_at"], 1, index) for index, end in enumerate(tasks)]
    steps += [(end["started_at"] or end["ended_at"], -1, index) for index, end in enumerate(tasks)]
    waiting = Counter[str]()
    for _, change, index in sorted(steps):
        end = tasks[index]
        if change < 0 and end["state"] == "completed" and all(waiting[tenant] > 0 for tenant in RIVALS):
            seconds[end["tenant"]] += accepted[end["task"]]["order"]["seconds"]
        waiting[end["tenant"]] += change
    return seconds


def shares_are_fair(entries: Entries) -> Iterator[str]:
    seconds = shares(entries)
    for tenant, weight in RIVALS.items():
        due = seconds.total() * weight / sum(RIVALS.values())
        if seconds[tenant] < due * (1 - _SHARE_TOLERANCE) - _SHARE_SLACK_SECONDS:
            yield f"{tenant} worked for {seconds[tenant]:.0f} s, and its share is {due:.0f} s"


def quota_is_found(entries: Entries) -> Iterator[str]:
    """Under `auto`, the fleet gets near a limit that it was not told, and seldom passes it."""
    for quota in entries["quota"][-1:]:
        if quota["refused"] > _MOST_REFUSED * quota["accepted"] + _REFUSED_SLACK:
            yield f"the provider refused {quota['refused']} calls, and accepted {quota['accepted']}"
        if quota["accepted"] >= _CALLS_TO_FIND_A_QUOTA and quota["peak"] < 0.8 * quota["limit"]:
            yield f"at most {quota['peak']} calls were open, and the provider takes {quota['limit']}"


def _overdrawn(bills: list[Entry], limits: list[Entry]) -> Iterator[str]:
    """Yields the first bill that takes the total past the limit that had been set by then."""
    total, times = 0, [limit["at"] for limit in limits]
    for bill in sorted(bills, key=lambda bill: bill["at"]):
        total += bill["cost"]
        if total > (limit := limits[max(bisect_right(times, bill["at"]) - 1, 0)]["cost"]) + _ROUNDING:
            yield f"had been billed ${total:.6f} at {bill['at']:.3f}, over its ${limit:.2f}"
            return


def budgets_hold(entries: Entries) -> Iterator[str]:
    for request, budgets in grouped(entries["budget"], "request").items():
        yield from (f"{request} {line}" for line in _overdrawn(grouped(entries["billed"], "request")[request], budgets))


def daily_limits_hold(entries: Entries) -> Iterator[str]:
    for tenant, limits in grouped(entries["daily_limit"], "tenant").items():
        for bills in grouped(grouped(entries["billed"], "tenant")[tenant], "day").values():
            yield from (f"{tenant} {line}" for line in _overdrawn(bills, limits))


def calls_are_charged(entries: Entries) -> Iterator[str]:
    """What is charged or unconfirmed covers each request's bill, and no more is charged than billed."""
    bills = grouped(entries["billed"], "request")
    # An answer with no usage is charged an estimate, and a `spend` block that is cancelled all that it reserved.
    inexact = {entry["order"]["request"] for entry in entries["accepted"] if entry["subagent"] == "paid"}
    inexact |= {bill["request"] for bill in entries["billed"] if bill.get("unreported")}
    # The provider cannot tell who pays for a trivial request, which may be charged an estimate too.
    probes = _TRIVIAL_COST * len(entries["probe"]) + _ROUNDING
    for usage in entries["usage"]:
        request, cost, unconfirmed = usage["request"], usage["cost"], usage["unconfirmed"]
        billed = sum(bill["cost"] for bill in bills[request])
        if billed > cost + unconfirmed + _ROUNDING or (request not in inexact and cost > billed + probes):
            yield f"{request} was billed ${billed:.6f}, and charged ${cost} with ${unconfirmed} unconfirmed"
        if usage["reserved"]:
            yield f"{request} still has ${usage['reserved']} reserved"


def sums_agree(entries: Entries) -> Iterator[str]:
    """The whole bill is charged or unconfirmed, and a tenant's sums are those of its requests."""
    billed, tenants = sum(bill["cost"] for bill in entries["billed"]), grouped(entries["usage"], "tenant")
    if billed > (total := sum(each["cost"] + each["unconfirmed"] for each in entries["usage"])) + _ROUNDING:
        yield f"the whole bill is ${billed:.6f}, and ${total:.6f} is charged or unconfirmed"
    for usage in entries["tenant_usage"]:
        for amount in ("cost", "unconfirmed"):
            if abs((total := sum(each[amount] for each in tenants[usage["tenant"]])) - usage[amount]) > _ROUNDING:
                yield f"{usage['tenant']} has a {amount} of ${usage[amount]}, and its requests ${total}"
        if usage["reserved"]:
            yield f"{usage['tenant']} still has ${usage['reserved']} reserved"
