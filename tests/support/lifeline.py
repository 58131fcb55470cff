"""Tells when processes have started and when all of them are gone, without polling for their ids."""

import asyncio
import os


class Lifeline:
    """A named pipe. `hold` is shell text that opens it; the shell and all that it starts keep it open till they die."""

    def __init__(self, folder):
        self.path = folder / "lifeline"
        os.mkfifo(self.path)
        self.hold = f"exec 7>'{self.path}'"
        self.ready = "echo >&7"

    async def started(self):
        self.file = await asyncio.to_thread(open, self.path, "rb", 0)
        assert await self._read() == b"\n"

    async def all_gone(self):
        with self.file:
            assert await self._read() == b""

    async def _read(self):
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.file, readable.set)
        try:
            await asyncio.wait_for(readable.wait(), 20)
        finally:
            loop.remove_reader(self.file)
        return self.file.read(1)
