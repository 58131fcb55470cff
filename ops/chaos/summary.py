"""What a run did, added up. It shows whether the limits were reached, and so tested."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from ops.chaos.limits import Peak, shares
from ops.chaos.record import Entries, latest


class Summary:
    def __init__(self) -> None:
        kinds = "tasks", "ends", "faults", "model calls", "other events", "things undone by failovers"
        self._counts = {name: Counter[str]() for name in kinds}
        self._peaks = Counter[tuple[str, int]]()
        self._uncounted = 0.0  # dollars

    def add_request(self, entries: Entries, seen: Entries) -> None:
        """`entries` are what the failovers have left of all that was `seen`."""
        counts, starts = self._counts, Counter(entry["task"] for entry in seen["started"])
        accepted = latest(entries["accepted"]).values()
        counts["tasks"].update(entry["subagent"] for entry in accepted)
        counts["ends"].update(end["code"] or end["state"] for end in entries["final"])
        counts["model calls"].update("batched" if call["batch"] else call["outcome"] for call in entries["call"])
        counts["other events"].update(
            {
                "tasks of onEnd": len(latest(entries["told"], "report")),
                "handlers that started again": sum(count > 1 for count in starts.values()),
                "steps replayed": len(entries["step_finished"]) - len(latest(entries["step_finished"], "result")),
                "answers replayed": len(entries["answer"]) - len(latest(entries["answer"], "text")),
                "tasks with a key": sum("key" in each["order"] for each in accepted),
                "requests erased while live": len(entries["erased"]),
                "approvals": len(entries["approved"]),
                "maps": bool(entries["row"]),
                "providers' batches": len({call["batch"] for call in entries["call"]} - {None}),
            }
        )
        undone = {kind: len(seen[kind]) - len(entries[kind]) for kind in entries if kind != "final"}
        counts["things undone by failovers"].update(+Counter(undone))
        self._uncounted += _sum(seen["billed"], "cost") - _sum(entries["billed"], "cost")

    def add_peaks(self, peaks: Iterable[Peak]) -> None:
        for peak in peaks:
            self._peaks[peak.kind, peak.limit] = max(self._peaks[peak.kind, peak.limit], peak.most)

    def lines(self, fleet: Entries) -> Iterator[str]:
        self._counts["faults"].update(entry["name"] for entry in fleet["fault"])
        self._counts["other events"].update(
            {
                "runs of the schedule": len(fleet["run"]),
                "deaths of a worker process": len(fleet["died"]),
                "daily limits raised": len(fleet["daily_limit"]) - 1,
            }
        )
        for what, counts in self._counts.items():
            yield f"{counts.total()} {what}: " + ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))
        yield (
            f"${_sum(fleet['billed'], 'cost'):.2f} billed and ${self._uncounted:.2f} more while writes were lost, "
            f"${_sum(fleet['usage'], 'cost'):.2f} charged, ${_sum(fleet['usage'], 'unconfirmed'):.2f} unconfirmed"
        )
        yield "fair share: " + ", ".join(
            f"{tenant} {seconds:.0f} s" for tenant, seconds in sorted(shares(fleet).items())
        )
        for quota in fleet["quota"][-1:]:
            yield "auto: {accepted} calls accepted and {refused} refused, {peak} of {limit} at once".format(**quota)
        yield "at once: " + ", ".join(f"{name} {n} of {limit}" for (name, limit), n in sorted(self._peaks.items()))


def _sum(entries: Iterable[dict[str, float]], field: str) -> float:
    return sum(entry[field] for entry in entries)
