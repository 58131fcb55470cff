"""Takes out of a record what a failover has undone, so that the judge's checks see what was replicated.

A `lost` entry lasts from when the replica was cut off until it was the master. It has the `names` in the keys that the
old master wrote meanwhile, read from that master's replication stream, and those that the replica had never heard of
(`unknown`). Only what was seen in that time, about one of those names, is in doubt. All else is judged as ever.
"""

from __future__ import annotations

import math
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ops.chaos.limits import WAKING_SECONDS
from ops.chaos.record import Entries, Entry, grouped, latest

_ACTING_SECONDS = 1  # from a reply of the old master until its reader has acted on it


class _Loss(NamedTuple):
    since: float
    until: float
    names: set[str]


class _Doubts:
    def __init__(self, entries: Entries) -> None:
        self.unknown = {name for loss in entries["lost"] for name in loss["unknown"]}
        self.collected = {name for loss in entries["lost"] for name in loss.get("collected", ())}
        self._losses = []
        for loss in entries["lost"]:
            # A worker that was frozen reads the old master's last replies once it thaws.
            thaws = [t["at"] + WAKING_SECONDS for t in entries["thawed"] if t["since"] < loss["at"] < t["at"]]
            until = max([loss["at"] + _ACTING_SECONDS, *thaws])
            self._losses.append(_Loss(loss["since"], until, set(loss["names"])))

    def __call__(self, entry: Entry, field: str = "task") -> bool:
        """Whether an entry, which may have taken some time `since`, could tell of a lost write to its `field`."""
        began = entry.get("since", entry["at"])
        return any(
            loss.since < entry["at"] and began < loss.until and entry[field] in loss.names for loss in self._losses
        )


def counted(entries: Entries) -> Entries:
    """Leaves out the work and the calls whose claim or reservation may be lost, since no limit counts them."""
    first = min((each["at"] for each in entries["busy"] + entries["call"]), default=0)
    recent = [loss for loss in entries["lost"] if loss["at"] > first - 60]
    in_doubt = _Doubts({"lost": recent, "thawed": entries["thawed"]})
    busy = [span for span in entries["busy"] if not in_doubt(span)]
    calls = [call for call in entries["call"] if not (in_doubt(call, "request") or in_doubt(call, "model"))]
    return ChainMap({"busy": busy, "call": calls}, entries)  # type: ignore[arg-type]


def replicated(entries: Entries) -> Entries:
    # The audit also lists a child whose parent was stopped before it could note it.
    accepted = latest(entries["accepted"])
    left = defaultdict(list, entries, final=[end for end in entries["final"] if end["task"] in accepted])
    if not entries["lost"]:
        return left
    in_doubt, final = _Doubts(entries), latest(left["final"])
    ends = final | latest(entries["run"])

    def is_other_end(seen: Entry) -> bool:
        return in_doubt(seen) and seen["ended_at"] != ends.get(seen["task"], {}).get("ended_at")

    def is_uncounted(call: Entry) -> bool:
        return call["batch"] in in_doubt.unknown if call.get("batch") else in_doubt(call, "request")

    def follows_a_lost_answer(answer: Entry) -> bool:
        """The next attempt makes the lost call again, and from there on no call is replayed."""
        starts = [each["at"] for each in entries["started"] if each["task"] == answer["task"]]
        began = max((at for at in starts if at < answer["at"]), default=0)
        own = (each for each in entries["answer"] if each["task"] == answer["task"])
        return any(in_doubt(each) for each in own if began < each["at"] <= answer["at"])

    is_undone = {
        "accepted": lambda each: each["task"] in in_doubt.unknown and not (each["task"] in final or entries["erased"]),
        "ended": is_other_end,
        "told": is_other_end,
        "started": lambda each: in_doubt(each) and each["execution"] != final.get(each["task"], {}).get("execution"),
        "step_finished": in_doubt,
        "answer": follows_a_lost_answer,
        "refunded": in_doubt,
        "streamed": in_doubt,
        "inbox": lambda each: in_doubt(each, "request") or in_doubt(each, "parent"),
        "surprise": lambda each: in_doubt(each, "request"),
        "kept": lambda each: each["batch"] in in_doubt.unknown,
    }
    left.update({kind: [each for each in entries[kind] if not test(each)] for kind, test in is_undone.items()})
    left["complaint"] = complaints(entries)
    left["final"] = [end | {"lost_a_child": _names_one_of(end["message"], in_doubt.unknown)} for end in left["final"]]
    left["notice"] = [*_notices(entries, final, in_doubt)]
    repeats = _repeats_of_pages(entries, final, in_doubt)
    left["call"] = [
        call | {"is_forgotten": is_uncounted(call) or call["batch"] in in_doubt.collected or call in repeats}
        for call in entries["call"]
    ]
    left["billed"] = [
        bill | {"cost": 0, "unreported": True} if is_uncounted(bill) else bill for bill in entries["billed"]
    ]
    return left


def complaints(entries: Entries) -> list[Entry]:
    """Leaves out the traceback of a handler that waited for a child whose submission was lost."""
    unknown = {name for loss in entries["lost"] for name in loss["unknown"]}
    return [each for each in entries["complaint"] if not _names_one_of(each["line"], unknown)]


def _names_one_of(error: str | None, unknown: set[str]) -> bool:
    return not unknown.isdisjoint(re.findall(r"task '([^']+)' is unknown", error or ""))


def _repeats_of_pages(entries: Entries, final: dict[str, Entry], in_doubt: _Doubts) -> list[Entry]:
    """A page of `map` whose early end was lost goes on beside the rerun. Returns each row's last call since then."""
    pages = {each["task"] for each in entries["accepted"] if each["subagent"] == "page"} & final.keys()
    told = (each for each in entries["notice"] if each["task"] in pages and in_doubt(each))
    early = (each for each in told if each["read_ms"] < (final[each["task"]]["ended_at"] or 0))
    since = min((each["at"] for each in early), default=math.inf)
    return [*latest([call for call in entries["call"] if call["at"] > since], "name").values()]


def _notices(entries: Entries, final: dict[str, Entry], in_doubt: _Doubts) -> Iterator[Entry]:
    """Leaves out the notice of an end that was lost, and one that came again because its acknowledgement was."""
    for task, notices in grouped(entries["notice"], "task").items():
        ended_at = final.get(task, {}).get("ended_at")
        for notice in notices:
            is_of_the_end = ended_at and ended_at <= notice["read_ms"] and notice is notices[-1]
            if is_of_the_end or not in_doubt(notice, "request"):
                yield notice
