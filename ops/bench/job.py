"""The job that every queue runs. It notes when it ran in a file, so that no queue is judged by its own account."""

from __future__ import annotations

import asyncio
import os
import struct
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ops.bench.processes import until

_RECORD = struct.Struct("qdd")
_FILE = "ran"  # in the worker's folder
_SECONDS = float(os.environ.get("BENCH_JOB_SECONDS", 0))


class Ran(NamedTuple):
    number: int
    start: float  # time.monotonic(), which all processes share
    end: float


@cache
def _file() -> int:
    return os.open(_FILE, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


async def job(number: str) -> str:
    start = time.monotonic()
    if _SECONDS:
        await asyncio.sleep(_SECONDS)
    os.write(_file(), _RECORD.pack(int(number), start, time.monotonic()))
    return result_of(number)


def result_of(number: int | str) -> str:
    return f"done {number}"


class Journal:
    """The jobs that have ended in a folder, in that order."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE
        self._path.touch()

    def __len__(self) -> int:
        return self._path.stat().st_size // _RECORD.size

    async def reaches(self, count: int, seconds: float = 60) -> None:
        await until(lambda: len(self) >= count, seconds)

    def last(self) -> Ran:
        return Ran(*_RECORD.unpack(self._path.read_bytes()[-_RECORD.size :]))

    def read(self) -> list[Ran]:
        return [Ran(*fields) for fields in _RECORD.iter_unpack(self._path.read_bytes())]
