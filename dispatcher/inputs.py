"""Reads, hashes and uploads inputs: the files and values that a task points to, which Redis stores once each."""

from __future__ import annotations

import asyncio
import hashlib
import os
import stat
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from dispatcher.errors import InvalidInputError, NotFoundError
from dispatcher.limits import MAX_INPUT_BYTES, MAX_INPUTS, MIB
from dispatcher.store import Store
from dispatcher.store.decode import MissingInputsError
from dispatcher.support import paths
from dispatcher.support.text import to_text
from dispatcher.types import Input

T = TypeVar("T")

# In a list, text is a file's path. In a mapping from names, text is the content, and a file is given as a Path.
Inputs = Iterable[Any] | Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Source:
    """An input, and where to get its content if Redis lacks it. A file is read again then, not kept in memory."""

    pointer: Input
    content: Path | bytes | None
    needs: Sequence[Source] = ()  # inputs that the content points to, which Redis keeps for as long as it


def find_sources(inputs: Inputs) -> list[Source]:
    """Reads and hashes each input. It blocks on the disk."""
    if isinstance(inputs, Mapping):
        named: list[tuple[str | None, Any]] = list(inputs.items())
    else:
        values = [inputs] if isinstance(inputs, str | bytes | os.PathLike) else inputs
        named = [(None, Path(value) if isinstance(value, str) else value) for value in values]
    if len(named) > MAX_INPUTS:
        raise InvalidInputError(f"a task takes at most {MAX_INPUTS} inputs, not {len(named)}")
    return [_source(name, value, number) for number, (name, value) in enumerate(named, 1)]


async def upload(store: Store, sources: Iterable[Source], **owner: str | None) -> None:
    for source in sources:
        if source.content is None:
            raise NotFoundError(f"input {source.pointer.name!r} is unknown or expired: stage it again")
        content = (
            source.content if isinstance(source.content, bytes) else await asyncio.to_thread(_read, source.content)
        )
        stage = partial(store.stage_blob, content, [each.pointer.digest for each in source.needs], **owner)
        if await with_inputs(store, source.needs, stage) != source.pointer.digest:
            raise InvalidInputError(f"input {source.pointer.name!r} changed while it was being sent")


async def with_inputs(store: Store, sources: Sequence[Source], submit: Callable[[], Awaitable[T]]) -> T:
    """Calls `submit`, and if Redis lacks some inputs, uploads those and calls it again.

    Redis checks the inputs last, so nothing is uploaded for a task that it refuses for another reason.
    """
    for _ in range(2):  # a failover can lose the first upload
        try:
            return await submit()
        except MissingInputsError as missing:
            by_digest = {source.pointer.digest: source for source in sources}
            await upload(store, [by_digest[digest] for digest in dict.fromkeys(missing.digests)])
    return await submit()


class Confined:
    """Checks paths that come from outside the program, such as from an HTTP body, against the path rules under `root`.

    It blocks on the disk, and reads each file once.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._files: dict[Path, Source] = {}

    def inputs(self, inputs: Any) -> list[Source]:
        """Reads a list of paths, pointers and JSON values, or an object with contents by file name."""
        if isinstance(inputs, dict):
            return find_sources(inputs)
        values = [inputs] if isinstance(inputs, str) else inputs
        if not isinstance(values, list) or len(values) > MAX_INPUTS:
            raise InvalidInputError(f"inputs must be a list or an object, of at most {MAX_INPUTS}")
        return find_sources([self._input(value) for value in values])

    def cwd(self, cwd: Any) -> str:
        """Checks a folder's path, but not that it exists: the worker may be on another machine."""
        if not isinstance(cwd, str):
            raise InvalidInputError("cwd must be the path of a folder")
        paths.resolve(self._root, cwd)
        return cwd

    def _input(self, value: Any) -> Any:
        if isinstance(value, str):
            if (name := Path(value)) not in self._files:
                self._files[name] = find_sources({str(name): paths.resolve_file(self._root, value)})[0]
            return self._files[name]
        if isinstance(value, dict) and value.keys() == {"name", "digest"} and {*map(type, value.values())} == {str}:
            return Input(**value)
        return value


def _source(name: str | None, value: Any, number: int) -> Source:
    if isinstance(value, Source):
        return value
    if isinstance(value, Input):
        return Source(Input(name or value.name, value.digest), None)
    if isinstance(value, os.PathLike):
        path = Path(value)
        # The name keeps the folders where that is safe, so that src/a.py and tests/a.py stay apart.
        name = name or (path.name if path.is_absolute() or ".." in path.parts else path.as_posix())
        return Source(Input(name, hashlib.sha256(_read(path)).hexdigest()), path.absolute())
    if isinstance(value, bytes):
        name, content = name or f"input-{number}", value
    else:
        name = name or f"input-{number}.json"
        text = value if isinstance(value, str) else to_text(f"input {name!r}", value)
        _check_size(name, len(text), "characters")  # before it is copied
        content = text.encode(errors="replace")
    _check_size(name, len(content))
    return Source(Input(name, hashlib.sha256(content).hexdigest()), content)


def _read(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InvalidInputError(f"input {str(path)!r} is not a regular file")
        _check_size(str(path), status.st_size)
        return path.read_bytes()
    except OSError as error:
        raise InvalidInputError(f"cannot read input {str(path)[:200]!r}: {error.strerror}") from None


def _check_size(name: str, size: int, unit: str = "bytes") -> None:
    if size > MAX_INPUT_BYTES:
        raise InvalidInputError(f"input {name!r} has {size} {unit}, and the limit is {MAX_INPUT_BYTES // MIB} MiB")
