"""Starting processes, and reading what they use from Linux's /proc. The peers' environments import this too."""

from __future__ import annotations

import asyncio
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(more: Mapping[str, str]) -> dict[str, str]:
    """Without the user's own settings, which would change what is measured or name another Redis."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("ROLEBOX_")}
    return {**kept, "PYTHONPATH": str(ROOT), **more}


@contextmanager
def running(command: Sequence[str], folder: Path, env: Mapping[str, str]) -> Iterator[int]:
    """Yields the process id. Its output goes to a file, whose end is shown if the block fails."""
    log = folder / "output.log"
    with log.open("ab") as output:
        process = subprocess.Popen(command, cwd=folder, env=environment(env), stdout=output, stderr=output)
    try:
        yield process.pid
    except Exception as error:
        error.add_note(log.read_text(errors="replace")[-2000:])
        raise
    finally:
        process.kill()
        process.wait()


def cpu_seconds(pid: int) -> float:
    """Of all its threads. This is the clock that clock_getcpuclockid(3) gives; /proc counts only hundredths."""
    return time.clock_gettime(~pid << 3 | 2)


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


async def until(done: Callable[[], object], seconds: float = 60) -> None:
    async with asyncio.timeout(seconds):
        while not done():
            await asyncio.sleep(0.005)


async def until_quiet(*pids: int) -> None:
    """Returns once the processes have finished starting up: they use next to no CPU, and are not waiting for any."""

    def runnable() -> bool:
        threads = [each for pid in pids for each in Path(f"/proc/{pid}/task").glob("*/stat")]
        return any(each.read_text().rpartition(") ")[2].startswith("R") for each in threads)

    async with asyncio.timeout(120):
        while True:
            before = sum(map(cpu_seconds, pids))
            await asyncio.sleep(0.2)
            if sum(map(cpu_seconds, pids)) - before < 0.02 * len(pids) and not runnable():
                return
