"""Injects faults into a fleet under load, and checks the guarantees. Exits with 1 if any is violated."""

from __future__ import annotations

import argparse
import asyncio
import logging
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ops.chaos.judge import Entries, peaks, violations
from ops.chaos.record import Record
from ops.chaos.run import run

_SHOWN_A_CHECK = 5


def main() -> int:
    parser = argparse.ArgumentParser("ops/dev chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="fixes the tasks and the faults (default: %(default)s)")
    parser.add_argument("--tasks", type=_count, default=2000, help="at least so many (default: %(default)s)")
    parser.add_argument("--faults", type=_count, default=30, help="about one a second (default: %(default)s)")
    parser.add_argument("--workers", type=_count, default=4, help="processes (default: %(default)s)")
    options = parser.parse_args()

    logging.getLogger("dispatcher").setLevel(logging.ERROR)  # the producers would warn of each outage
    folder, started = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    print(f"Seed {options.seed}. The record and the logs are in {folder}, which is kept if there is a violation.")
    try:
        asyncio.run(run(folder, **vars(options)))
    except (KeyboardInterrupt, asyncio.CancelledError):
        return 130
    entries = Record(folder).read()
    found = violations(entries)
    print(*summary(entries), f"{len(found)} violations, in {time.monotonic() - started:.0f} s", sep="\n")
    for check, count in Counter(line.partition(":")[0] for line in found).items():
        lines = [line[:400] for line in found if line.startswith(check)][:_SHOWN_A_CHECK]
        print(*lines, *([f"{check}: and {count - len(lines)} more"] if count > len(lines) else []), sep="\n")
    if not found:
        shutil.rmtree(folder)
    return 1 if found else 0


def summary(entries: Entries) -> Iterator[str]:
    def listed(counts: Counter[str]) -> str:
        return ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))

    ends = Counter(f"{end['state']} ({end['code']})" if end["code"] else end["state"] for end in entries["final"])
    starts = Counter(entry["task"] for entry in entries["started"])
    yield f"{len({entry['task'] for entry in entries['accepted']})} tasks: {listed(ends)}"
    yield f"{sum(count > 1 for count in starts.values())} tasks started more than once"
    yield f"{len(entries['fault'])} faults: {listed(Counter(entry['name'] for entry in entries['fault']))}"
    found = peaks(entries)
    for name, limit in sorted(entries["settings"][0]["limits"].items()):
        most = max((peak.most for key, peak in found.items() if f"{key} ".startswith(f"{name} ")), default=0)
        yield f"at once, {name}: {most} of {limit}"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number from 1, not {text!r}")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
