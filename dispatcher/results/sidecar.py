"""Copies of long results in the workspace, for readers that would rather open a file than turn pages."""

import hashlib
import os
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path

from dispatcher.limits import MAX_ID_CHARS

# The three kinds of name start with different characters, so one kind cannot pass for another.
_PLAIN_ID = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._-]{{0,{MAX_ID_CHARS - 1}}}")
_OWN_NAME = re.compile(rf"{_PLAIN_ID.pattern}\.txt|_[0-9a-f]{{64}}\.txt|\.[0-9a-f]{{32}}\.tmp")


class Sidecars:
    """The result files of one workspace. Every method blocks: call it from a thread."""

    def __init__(self, workspace: Path) -> None:
        self.folder = workspace.absolute() / ".rolebox" / "state" / "results"

    def path(self, task_id: str) -> Path:
        """Where this task's file is, or would be. An id that is not fit for a file name is replaced by its hash."""
        if _PLAIN_ID.fullmatch(task_id):
            return self.folder / f"{task_id}.txt"
        return self.folder / f"_{hashlib.sha256(task_id.encode(errors='surrogatepass')).hexdigest()}.txt"

    def write(self, task_id: str, text: str) -> Path:
        """Write the file so that a reader sees all of it or none of it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        temporary = self.folder / f".{secrets.token_hex(16)}.tmp"
        try:
            with temporary.open("xb") as file:
                file.write(text.encode(errors="replace"))
                file.flush()
                os.fsync(file.fileno())
            return temporary.replace(self.path(task_id))
        finally:
            temporary.unlink(missing_ok=True)

    def older_than(self, seconds: float) -> list[Path]:
        """The result files, and the leavings of interrupted writes, that were last written so long ago."""
        cutoff = time.time() - seconds
        found = []
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.folder) as entries:
            for entry in entries:
                if _OWN_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):  # another process cleans the same folder
                        if entry.stat(follow_symlinks=False).st_mtime <= cutoff:
                            found.append(Path(entry.path))
        return found
