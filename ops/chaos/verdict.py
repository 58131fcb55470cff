"""Judges a record while it is being written, and forgets each part once that has been judged.

A request is judged soon after its producer has closed it, and the limits a stretch of time after another. Of the rest
it keeps only what the checks of the whole fleet need, which is little.
"""

from __future__ import annotations

import math
from collections import ChainMap, Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

from ops.chaos.judge import AT_THE_END, OF_A_REQUEST, SO_FAR, run_checks
from ops.chaos.limits import limits_hold, peaks, spans_after
from ops.chaos.losses import complaints, counted, replicated
from ops.chaos.record import Entries, Entry, latest
from ops.chaos.summary import Summary

# By then a frozen or blocked worker has written its last about a request or a span, and each fault has been noted.
_LATE_SECONDS = 20
_EVERY_SECONDS = 10
_SHOWN_A_CHECK = 10
_SPANS = ("busy", "idle", "call")
_CONTEXT = ("thawed", "paused", "trouble", "probe", "lost")  # what the checks of a request need to know of its time
_CONTEXT_SECONDS = 60
_KEPT_OF_AN_END = ("task", "tenant", "state", "created_at", "started_at", "ended_at")


def _no_entries() -> defaultdict[str, list[Entry]]:
    return defaultdict(list)


class Verdict:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.violations = set[str]()
        self._say = say
        self._shown = Counter[str]()
        self._summary = Summary()
        self._open: dict[
            str, defaultdict[str, list[Entry]]
        ] = {}  # the entries of each request that is yet to be judged
        self._closed = deque[Entry]()
        self._judged = set[str]()
        self._spans = _no_entries()
        self._fleet = _no_entries()  # the entries of no producer's request
        self._kept = _no_entries()  # of the requests that have been judged
        self._next_at = 0.0

    def read(self, entry: Entry) -> None:
        kind, request = entry["kind"], entry.get("request")
        if kind == "request":
            self._open[entry["request"]] = _no_entries()
        if kind in _SPANS:
            self._spans[kind].append(entry)
        if request in self._judged:
            self._found([f"nothing_left: {request} was at work long after its last task had ended: {entry}"])
        elif request in self._open:
            self._open[request][kind].append(entry)
        elif kind not in _SPANS:
            self._fleet[kind].append(entry)
        if kind == "closed":
            self._closed.append(entry)
        elif kind == "progress":
            self._say(f"{entry['line']}; {len(self.violations)} violations")
        if kind in ("fault", "closed", "progress") and entry["at"] > self._next_at:
            self._next_at = entry["at"] + _EVERY_SECONDS
            self._judge(entry["at"] - _LATE_SECONDS)

    def conclude(self) -> None:
        if self._fleet["finished"]:
            self._judge(math.inf)
            fleet = replicated(self._fleet)
            self._found(run_checks(OF_A_REQUEST, fleet))  # the runs of the schedule
            self._found(run_checks(AT_THE_END, self._whole(fleet)))
        else:
            self._found([f"unfinished: the run stopped early, and {len(self._open)} requests were not judged"])
        for line in self._summary.lines(self._whole(self._fleet)):
            self._say(line)
        for check, count in self._shown.items():
            self._say(f"{check}: {count} violations")

    def _judge(self, until: float) -> None:
        while self._closed and self._closed[0]["at"] < until:
            self._judge_request(self._closed.popleft()["request"])
        spans = counted(ChainMap({kind: self._spans[kind] for kind in _SPANS}, self._fleet))
        found = peaks(spans, until)
        self._found(f"limits_hold: {line}" for line in limits_hold(found))
        self._summary.add_peaks(found.values())
        self._spans.update(spans_after(spans, until))
        logged = [each for each in complaints(self._fleet) if each["at"] < until]
        self._found(run_checks(SO_FAR, ChainMap({"complaint": logged}, self._whole(self._fleet))))  # type: ignore[arg-type]

    def _judge_request(self, name: str) -> None:
        seen = self._open.pop(name)
        self._judged.add(name)
        since = seen["request"][0]["at"] - _CONTEXT_SECONDS
        seen.update({kind: [each for each in self._fleet[kind] if each["at"] > since] for kind in _CONTEXT})
        seen.update({kind: self._fleet[kind] for kind in ("settings", "daily_limit")})
        entries = replicated(seen)
        self._found(run_checks(OF_A_REQUEST, entries))
        self._summary.add_request(entries, seen)
        for kind, entry in _worth_keeping(entries):
            self._kept[kind].append(entry)

    def _whole(self, fleet: Entries) -> Entries:
        return ChainMap({kind: fleet[kind] + kept for kind, kept in self._kept.items()}, fleet)  # type: ignore[arg-type]

    def _found(self, lines: Iterable[str]) -> None:
        for line in (line for line in lines if line not in self.violations):
            self.violations.add(line)
            self._shown[check := line.partition(":")[0]] += 1
            if self._shown[check] <= _SHOWN_A_CHECK:
                self._say(f"VIOLATION {line[:600]}")


def _worth_keeping(entries: Entries) -> Iterator[tuple[str, Entry]]:
    """Yields the part of a request's entries that the checks of the whole fleet read."""
    accepted = latest(entries["accepted"])
    for end in entries["final"]:
        subagent, order = accepted[end["task"]]["subagent"], accepted[end["task"]]["order"]
        if subagent == "rival" or "key" in order:
            short = {"key": order.get("key"), "seconds": order["seconds"]}
            yield "accepted", {"task": end["task"], "subagent": subagent, "order": short}
            yield "final", {field: end[field] for field in _KEPT_OF_AN_END}
    for bill in entries["billed"]:
        yield "billed", {field: bill[field] for field in ("at", "tenant", "cost", "day")}
    yield from (("usage", usage) for usage in entries["usage"] if usage["cost"] or usage["unconfirmed"])
