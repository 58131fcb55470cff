"""The record of a run: one file of JSON lines, to which the driver and every handler append.

It is kept outside Redis, so no fault reaches it. Times are those of the monotonic clock, which all processes share,
unless their name ends in `_ms` or they come from Redis.
"""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

FILE_NAME = "record.jsonl"

Entry = dict[str, Any]
Entries = Mapping[str, list[Entry]]  # by their kind


class Record:
    """Each entry that it adds has the fields `about`."""

    def __init__(self, folder: Path, **about: object) -> None:
        self.folder = folder
        self._path = folder / FILE_NAME
        self._about = about

    def about(self, **fields: object) -> Record:
        return Record(self.folder, **self._about | fields)

    def add(self, kind: str, **fields: object) -> None:
        line = to_json({"kind": kind, "at": round(time.monotonic(), 6), **self._about, **fields}) + b"\n"
        file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        try:
            os.write(file, line)  # one write, so that the lines of several processes do not mix
        finally:
            os.close(file)

    def follow(self, is_growing: Callable[[], bool]) -> Iterator[Entry]:
        """Yields the entries as they are added."""
        with self._path.open("rb") as file:
            line, may_grow = b"", True
            while True:
                line += file.readline()
                if line.endswith(b"\n"):
                    yield from_json(line)
                    line = b""
                elif not may_grow:
                    return
                elif may_grow := is_growing():
                    time.sleep(0.1)


def grouped(entries: list[Entry], field: str) -> dict[Any, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry[field]].append(entry)
    return groups


def latest(entries: list[Entry], field: str = "task") -> dict[Any, Entry]:
    return {entry[field]: entry for entry in entries}


def today(at: float | None = None) -> int:
    """The number of the UTC day, now or at a time of the record."""
    return int(time.time() - (time.monotonic() - at if at else 0)) // 86_400
