"""Carries the files of a program's conversation from one worker to another, as the entries of a session's history.

An entry is a line of JSON and then the blocks of the files that have changed, compressed together. So a step costs
about what it added, whether the program appends to a log or updates a database.
"""

from __future__ import annotations

import base64
import errno
import fnmatch
import json
import os
import stat
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dispatcher.errors import TaskFailedError
from dispatcher.limits import MIB

Files = dict[str, bytes]  # by their paths in the home folder

MAX_CONVERSATION_BYTES = 128 * MIB
_BLOCK_BYTES = 4096
_NOT_A_FILE = (errno.ENOENT, errno.ELOOP, errno.EACCES, errno.ENXIO)  # it is gone, a link, locked or a socket


class Change(NamedTuple):
    start: int  # the entry's position in the history. It replaces all that is there and after it
    entry: str
    hashes: dict[str, list[int]]


class SavedFiles:
    """Tracks which blocks of the files in `home` are saved. The methods block, so call them in a thread."""

    def __init__(self, home: Path, globs: Sequence[str]) -> None:
        self._home = home
        self._globs = globs
        self._hashes: dict[str, list[int]] = {}  # of each saved block
        self._entry_sizes: list[int] = []

    def restore(self, entries: Iterable[str]) -> dict[str, Any]:
        """Writes the files, and returns the last entry's note. Call it before the program has run in the folder."""
        files: dict[str, bytearray] = {}
        note: dict[str, Any] = {}
        for entry in entries:
            head, _, blocks = zlib.decompress(base64.b64decode(entry)).partition(b"\n")
            (note, changed), at = json.loads(head), 0
            files = {name: files.get(name, bytearray()) for name in changed}
            for name, (size, offsets) in changed.items():
                del files[name][size:]
                for offset in offsets:
                    length = min(_BLOCK_BYTES, size - offset)
                    files[name][offset : offset + length], at = blocks[at : at + length], at + length
            self._entry_sizes.append(len(entry))
        for name, content in files.items():
            (self._home / name).parent.mkdir(parents=True, exist_ok=True)
            (self._home / name).write_bytes(content)
            self._hashes[name] = _hash_blocks(bytes(content))
        return note

    def read(self) -> Files:
        """Reads the files as they are now. The program can put anything there, so this follows no link."""
        files, room = {}, MAX_CONVERSATION_BYTES
        for glob in self._globs:
            for name, descriptor in _open_matches(self._home, None, glob.split("/")):
                if (size := os.fstat(descriptor).st_size) > room:
                    message = f"a program's conversation is at most {MAX_CONVERSATION_BYTES // MIB} MiB"
                    raise TaskFailedError.built_in(message, "limit")
                files[name], room = os.pread(descriptor, size, 0), room - size
        return files

    def change(self, files: Files, note: dict[str, Any]) -> Change:
        """Returns the entry that saves `files` with a note. Pass it to `mark_saved` once Redis has it."""
        sizes = self._entry_sizes
        # Start the history afresh each time that it has doubled, to drop the blocks that later ones have replaced.
        start = 0 if sizes and sum(sizes) > 2 * sizes[0] + MIB else len(sizes)
        hashes, changed, blocks = {}, {}, []
        for name, content in files.items():
            hashes[name], saved = _hash_blocks(content), self._hashes.get(name, []) if start else []
            offsets = [n * _BLOCK_BYTES for n, each in enumerate(hashes[name]) if saved[n : n + 1] != [each]]
            changed[name] = len(content), offsets
            blocks += [content[offset : offset + _BLOCK_BYTES] for offset in offsets]
        packed = zlib.compress(b"".join([json.dumps([note, changed]).encode(), b"\n", *blocks]))
        return Change(start, base64.b64encode(packed).decode(), hashes)

    def mark_saved(self, change: Change) -> None:
        self._hashes = change.hashes
        self._entry_sizes[change.start :] = [len(change.entry)]


def _hash_blocks(content: bytes) -> list[int]:
    return [hash(content[offset : offset + _BLOCK_BYTES]) for offset in range(0, len(content), _BLOCK_BYTES)]


def _open_matches(name: Path | str, parent: int | None, glob: list[str]) -> Iterator[tuple[str, int]]:
    """Yields each plain file below `name` that matches the parts of `glob`: its path from there, and a descriptor."""
    try:
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
    except OSError as error:
        if error.errno in _NOT_A_FILE:
            return
        raise
    try:
        mode = os.fstat(descriptor).st_mode
        if not glob and stat.S_ISREG(mode):
            yield "", descriptor
        elif glob and stat.S_ISDIR(mode):
            for child in fnmatch.filter(os.listdir(descriptor), glob[0]):
                for path, found in _open_matches(child, descriptor, glob[1:]):
                    yield f"{child}/{path}".removesuffix("/"), found
    finally:
        os.close(descriptor)
