"""Injects faults into a fleet under load, and checks the guarantees. Exits with 1 if any is violated."""

from __future__ import annotations

import argparse
import asyncio
import multiprocessing
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import uvloop

from ops.chaos.record import Record
from ops.chaos.run import run
from ops.chaos.verdict import Verdict


def main() -> int:
    parser = argparse.ArgumentParser("ops/dev chaos", description=__doc__)
    parser.add_argument(
        "--seed",
        type=int,
        default=1,
        help="fixes the tasks and the faults; an even one adds Sentinel (default: %(default)s)",
    )
    parser.add_argument("--tasks", type=_count, default=2000, help="at least so many (default: %(default)s)")
    parser.add_argument("--faults", type=_count, default=30, help="about one a second (default: %(default)s)")
    parser.add_argument("--workers", type=_count, default=4, help="processes (default: %(default)s)")
    parser.add_argument("--keep", action="store_true", help="keep the record even if there is no violation")
    parser.add_argument("--judge", type=Path, metavar="FOLDER", help="only judge the record of an earlier run")
    options = vars(parser.parse_args())
    keep, earlier = options.pop("keep"), options.pop("judge")
    if earlier:
        return _judge(earlier, lambda: False)

    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"The record and the logs are in {folder}, which is kept unless the run passes.", flush=True)
    Record(folder).add("began", **options)
    # The judge has a process to itself, so that its work delays no producer and no proxy.
    driver = multiprocessing.get_context("fork").Process(target=_drive, args=(folder, options))
    driver.start()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: driver.terminate())
    try:
        status = _judge(folder, driver.is_alive)
    finally:
        driver.terminate()
    if not (status or keep):
        shutil.rmtree(folder)
    return status


def _drive(folder: Path, options: dict[str, int]) -> None:
    for number in (signal.SIGINT, signal.SIGHUP):  # the judge passes these on, once
        signal.signal(number, lambda *_: None)
    with suppress(asyncio.CancelledError):
        uvloop.run(run(folder, **options))


def _judge(folder: Path, is_running: Callable[[], bool]) -> int:
    started, verdict = time.monotonic(), Verdict(lambda line: print(line, flush=True))
    for entry in Record(folder).follow(is_running):
        verdict.read(entry)
    verdict.conclude()
    print(f"{len(verdict.violations)} violations, in {time.monotonic() - started:.0f} s")
    return 1 if verdict.violations else 0


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number from 1, not {text!r}")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
