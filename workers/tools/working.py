"""Defines an agent's working tools, which read, change and search files and run shell commands."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import shutil
import sys
import tempfile
import threading
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from pydantic import Field

from dispatcher.errors import InvalidInputError, TaskFailedError
from dispatcher.limits import MAX_INPUT_BYTES, MIB, PAGE_CHARS
from dispatcher.support import paths
from dispatcher.tools.tool import Arguments, ToolReply, tool
from workers.programs import scratch
from workers.programs.program import describe_exit, run_program
from workers.programs.sandbox import WORK, Sandbox
from workers.providers.tokens import as_file


@dataclass
class ToolWorkspace:
    """The folders that one task's tools can reach: its working folder, its inputs, and its saved long replies."""

    cwd: Path
    inputs: Path | None  # the folder of the task's input files
    run_program: Callable[..., Awaitable[int]]  # the attempt's
    sandbox: Sandbox | None = None
    progress: Callable[[], None] = lambda: None
    _kept: tempfile.TemporaryDirectory[str] | None = None
    _keeping: threading.Lock = field(default_factory=threading.Lock)  # parallel calls must share one folder

    def locate(self, path: str) -> tuple[Path, str]:
        """Splits a path to read into its root folder and the path within that root.

        An absolute path is accepted only for an input or a kept reply. An input can also be named by its
        relative name, unless the working folder has a file of that name.
        """
        path = self.from_sandbox(path)
        for root in (self.inputs, self._kept and Path(self._kept.name)):
            if root and (path + "/").startswith(f"{root}/"):
                return root, path[len(str(root)) :].lstrip("/")
        if self.inputs and not _exists_in(self.cwd, path) and _exists_in(self.inputs, path):
            return self.inputs, path
        return self.cwd, path

    def from_sandbox(self, path: str) -> str:
        """Turns a path that a sandboxed command has printed, such as /task/work/a.py, into one that the tools take."""
        if not self.sandbox:
            return path
        return "" if path == str(WORK) else path.removeprefix(f"{WORK}/")

    def writable(self) -> Path:
        """Returns the working folder, if it may be changed."""
        if self.sandbox and self.sandbox.is_read_only:
            raise InvalidInputError("The working folder is read-only.")
        return self.cwd

    def show(self, root: Path, path: str) -> str:
        """Returns the path to show to the model. It is the inverse of `locate`."""
        return path if root == self.cwd else str(root / path)

    def keep(self, text: str) -> Path:
        """Saves text where Read and Grep can reach it until the attempt ends. The same text gets the same path."""
        data = text.encode(errors="replace")
        with self._keeping:
            path = self._kept_folder() / f"reply-{hashlib.sha256(data).hexdigest()[:12]}.txt"
            if not path.exists():
                path.write_bytes(data)
        return path

    def without_cwd(self) -> ToolWorkspace:
        """Returns a copy that reaches only the inputs and the kept replies."""
        with self._keeping:
            return replace(self, cwd=self._kept_folder())

    def _kept_folder(self) -> Path:
        with scratch.setting_up():
            self._kept = self._kept or tempfile.TemporaryDirectory(prefix="dispatch-replies-", dir=scratch.folder)
        return Path(self._kept.name)

    def close(self) -> None:
        if self._kept:
            self._kept.cleanup()


def _exists_in(root: Path, path: str) -> bool:
    try:
        return os.path.exists(paths.resolve(root, path))
    except InvalidInputError:
        return False


# The tools that read and change one file.

_changing = threading.Lock()  # a model's calls run in parallel, and two edits of one file must both land


class ReadArguments(Arguments):
    path: str
    offset: int = Field(0, ge=0)
    """The character to start at: a reply's next_offset."""
    line: int | None = Field(None, ge=1)
    """The line to start at, in place of offset."""


class WriteArguments(Arguments):
    path: str
    content: str


class EditArguments(Arguments):
    path: str
    old_string: str = Field(min_length=1)
    new_string: str
    replace_all: bool = False


@tool("Read")
async def read(workspace: ToolWorkspace, args: ReadArguments) -> str | ToolReply:
    """Read an image, a PDF, or a page of a text file. The path is from the working folder, or one you were given."""
    return await asyncio.to_thread(_read, workspace, args)


@tool("Write")
async def write(workspace: ToolWorkspace, args: WriteArguments) -> str:
    """Create or replace a file in the working folder. Missing folders are created."""
    return await asyncio.to_thread(_write, workspace.writable(), workspace.from_sandbox(args.path), args)


@tool("Edit")
async def edit(workspace: ToolWorkspace, args: EditArguments) -> str:
    """Replace exact text in a file in the working folder. old_string must occur once, unless replace_all is set."""
    return await asyncio.to_thread(_edit, workspace.writable(), workspace.from_sandbox(args.path), args)


def _read(workspace: ToolWorkspace, args: ReadArguments) -> str | ToolReply:
    data = paths.read_file(*workspace.locate(args.path))
    if file := as_file(data):
        return ToolReply(f"{args.path} is attached.", files=(file,))
    text = data.decode("utf-8-sig", "replace")
    if "\0" in text:
        raise InvalidInputError(f"{args.path!r} is not UTF-8 text, a PDF, or a PNG, JPEG, GIF or WebP image.")
    start = _start_of_line(text, args.line) if args.line else args.offset
    end = start + PAGE_CHARS
    if start >= len(text):
        return f"[Nothing there: the file has {len(text)} characters.]"
    if end >= len(text):
        return text[start:]
    return f"{text[start:end]}\n[{len(text)} characters in all; next_offset={end}]"


def _start_of_line(text: str, line: int) -> int:
    start = 0
    for _ in range(line - 1):
        start = text.find("\n", start) + 1
        if not start:
            return len(text)
    return start


def _write(root: Path, path: str, args: WriteArguments) -> str:
    with _changing:
        _replace(root, path, args.content.encode())
    return f"Wrote {len(args.content)} characters to {args.path}."


def _edit(root: Path, path: str, args: EditArguments) -> str:
    # Edit bytes, so that the rest of the file stays as it was, whatever its encoding.
    old, new = args.old_string.encode(), args.new_string.encode()
    with _changing:
        content = paths.read_file(root, path)
        if 0 < content.count(b"\r\n") == content.count(b"\n"):  # a model writes \n, whatever the file has
            old, new = (text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for text in (old, new))
        count = content.count(old)
        if not count:
            raise InvalidInputError(f"old_string is not in {args.path}. Read the file and copy the text exactly.")
        if count > 1 and not args.replace_all:
            raise InvalidInputError(f"old_string occurs {count} times. Add the lines around it, or set replace_all.")
        if len(content) + count * (len(new) - len(old)) > MAX_INPUT_BYTES:
            raise InvalidInputError(f"The file would be larger than {MAX_INPUT_BYTES // MIB} MiB.")
        _replace(root, path, content.replace(old, new))
    return f"Replaced {count} in {args.path}."


def _replace(root: Path, path: str, content: bytes) -> None:
    """Replaces the file by a rename, so that neither a crash nor a full disk leaves half a file."""
    target = paths.resolve(root, path)
    exists = os.path.exists(target)
    if exists and not os.access(paths.resolve_file(root, path), os.W_OK):
        raise InvalidInputError(f"{path!r} is read-only.")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.touch(0o600 if exists else 0o666)
            draft.write_bytes(content)
            if exists:
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidInputError(f"Cannot write {path!r}: {error.strerror}.") from None


# The tools that find files, by name or by content.

GREP_SECONDS = 20.0
_GREP = [sys.executable, "-I", "-S", "-X", "utf8", "-W", "ignore", str(Path(__file__).with_name("grep_program.py"))]


class GlobArguments(Arguments):
    pattern: str
    """Such as src/**/*.{py,md}"""
    path: str = ""
    """The folder to look in. By default, the working folder and your inputs."""


class GrepArguments(Arguments):
    pattern: str = Field(max_length=10_000)
    """A Python regular expression, matched against each line."""
    path: str = ""
    """A file or a folder. By default, the working folder and your inputs."""
    glob: str = "*"
    """Only such files, as in *.py"""
    ignore_case: bool = False
    files_only: bool = False


@tool("Glob")
async def glob(workspace: ToolWorkspace, args: GlobArguments) -> str:
    """List the files that match a pattern. Wildcards pass over hidden files and node_modules."""
    files = await asyncio.to_thread(_find, workspace, args.path, args.pattern)
    return "\n".join(shown for _, shown in files) or "No file matches."


@tool("Grep")
async def grep(workspace: ToolWorkspace, args: GrepArguments) -> ToolReply:
    """Search text files. Returns path:line:text for each match."""
    files = await asyncio.to_thread(_find, workspace, args.path, args.glob if "/" in args.glob else f"**/{args.glob}")
    job = {**args.model_dump(), "files": files, "max_chars": PAGE_CHARS, "max_bytes": MAX_INPUT_BYTES}
    output: list[str] = []
    try:
        async with asyncio.timeout(GREP_SECONDS):
            status = await run_program(
                _GREP,
                cwd=Path("/"),
                env={},
                stdin=json.dumps(job).encode(),
                on_stdout=output.append,
                idle_seconds=GREP_SECONDS,
            )
    except TimeoutError:
        raise InvalidInputError("The search took too long. Use a simpler pattern, or fewer files.") from None
    if status not in (0, 2):
        raise InvalidInputError("The search ran out of memory. Use a simpler pattern, or fewer files.")
    return ToolReply("".join(output).removesuffix("\n") or "No match.", is_error=status != 0)


def _find(workspace: ToolWorkspace, path: str, pattern: str) -> list[tuple[str, str]]:
    """Returns each matching file's absolute path, with the path to show to the model."""
    starts = [workspace.locate(path)] if path else [(root, "") for root in (workspace.inputs, workspace.cwd) if root]
    found = []
    for root, within in starts:
        start = paths.resolve(root, within)
        if os.path.isdir(start):
            names = [str(PurePosixPath(within, name)) for name in paths.glob(start, pattern)]
        else:
            paths.resolve_file(root, within)
            names = [within]
        found += [(str(root / name), workspace.show(root, name)) for name in names]
    return found


# The shell tool. With no `sandbox`, a role that allows it gives the model the worker's own rights.

MAX_OUTPUT_CHARS = 4 * MIB


class BashArguments(Arguments):
    command: str
    timeout_ms: int = Field(120_000, ge=1, le=600_000)


@tool("Bash")
async def bash(workspace: ToolWorkspace, args: BashArguments) -> ToolReply:
    """Run a shell command in the working folder, and return its output. Whatever it leaves running is stopped."""
    output: list[str] = []
    room = MAX_OUTPUT_CHARS

    def collect(text: str) -> None:
        nonlocal room
        workspace.progress()
        output.append(text[:room])
        room -= len(text)
        if room < 0:
            raise InvalidInputError(f"was stopped after {MAX_OUTPUT_CHARS} characters of output; send it to a file")

    argv = [shutil.which("bash") or "/bin/sh", "-c", args.command]
    try:
        async with asyncio.timeout(args.timeout_ms / 1000):
            status = await workspace.run_program(argv, on_stdout=collect)
        fault = describe_exit(status) if status else None
    except TimeoutError:
        fault = f"was stopped after timeout_ms={args.timeout_ms}"
    except InvalidInputError as error:
        fault = str(error)
    except (TaskFailedError, ValueError) as error:
        fault = f"did not run: {error}"
    text = "".join(output)
    # Put the failure first, since a long reply is cut at its end.
    return ToolReply(f"[The command {fault}.]\n{text}", is_error=True) if fault else ToolReply(text or "[No output.]")
