"""Keeps a worker's temporary files in one folder, which its supervisor removes however the process ends.

It also tells a shortage on the worker's machine, such as a full disk, from a task's own failure.
"""

from __future__ import annotations

import asyncio
import errno
import fcntl
import os
import shutil
import stat
import subprocess
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from dispatcher.errors import ClaimLostError

_PREFIX = "dispatcher-worker-"
_SECONDS_TO_LOCK = 60  # a younger folder that is still empty may not have been locked yet
# The errors that mean a lack of disk space, descriptors, memory or processes.
_SHORTAGES = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN}

# This process's folder, to pass to `tempfile` as `dir` inside `setting_up`. It is None with no supervisor.
folder: str | None = None
_creating = threading.Lock()


def name_folder() -> str:
    """Returns a path for a new process's folder. `setting_up` creates it, so that a full disk stops no supervisor."""
    return os.path.join(tempfile.gettempdir(), _PREFIX + os.urandom(8).hex())


def _create_folder(path: str) -> None:
    """Creates the folder, and locks it for as long as this process lives, which marks it as in use."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.mkdir(path, 0o700)  # fails if another user has taken the name
    lock = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # a file system with no locks
        fcntl.flock(lock, fcntl.LOCK_EX)


class SetupError(ClaimLostError):
    """The worker lacks something that a task needs, such as disk space. The task is handed back, and does not fail.

    It is a ClaimLostError so that neither an agent's toolbox nor a retry policy takes it for the task's own failure.
    """


@contextmanager
def setting_up() -> Iterator[None]:
    """Creates this process's folder if it is missing, and raises SetupError if the block meets a shortage."""
    with as_setup_error():
        with _creating:
            if folder and not _is_own_folder(folder):
                _create_folder(folder)
        yield


@contextmanager
def as_setup_error() -> Iterator[None]:
    """Raises SetupError for an error in the block that is due to a shortage, or to the loss of the process's folder."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if isinstance(error, OSError):
            is_shortage = error.errno in _SHORTAGES or (folder and not _is_own_folder(folder))
        else:
            is_shortage = "can't start new thread" in str(error)
        if is_shortage:
            raise SetupError(f"it cannot set a task up: {error}") from error
        raise


def _is_own_folder(path: str) -> bool:
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and os.access(path, os.W_OK | os.X_OK)


def make_folder(name: str) -> Path:
    """Makes a new folder for a task, inside the process's."""
    with setting_up():
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=folder)).resolve()


async def remove_folder(path: Path) -> None:
    await asyncio.shield(asyncio.to_thread(_remove, path))


@asynccontextmanager
async def new_folder(name: str) -> AsyncIterator[Path]:
    path = make_folder(name)
    try:
        yield path
    finally:
        await remove_folder(path)


def _remove(path: Path) -> None:
    """Removes a folder that a task has written in, however deep it is and whatever its permissions.

    It follows no link. `tempfile`'s own clean-up does in Python before 3.11.8, and changes the mode of the target.
    """
    with suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, path], stderr=subprocess.DEVNULL, check=False)


def remove_unused_folders() -> None:
    """Removes the folders that were left behind when a whole machine or container was killed."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                found = os.fstat(lock)
                was_locked = found.st_mtime < time.time() - _SECONDS_TO_LOCK or os.listdir(lock)
                if found.st_uid == os.getuid() and was_locked:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(path)
            finally:
                os.close(lock)
