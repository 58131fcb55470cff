"""Makes a private checkout of a git repository, and turns what a task changes there into a patch.

A checkout's folder has:
    work/   the files, with a `.git` that is the task's to use. The worker never reads that
    git/    the worker's own git directory, whose index stays at the commit

So no hook, setting or filter that the task leaves has any effect on the worker. Both borrow the source's objects.
"""

from __future__ import annotations

import asyncio
import os
import shutil
import stat
import tempfile
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

from dispatcher.errors import TaskFailedError
from dispatcher.limits import MAX_PATCH_BYTES, MIB
from dispatcher.support.git import Git, GitError, is_url, without_login
from workers.programs import scratch

_MAX_CHANGED_BYTES = 32 * MAX_PATCH_BYTES  # changed files that are larger in all are not even read

# How a changed file looks on disk: its size, mode and times, or None if it was deleted.
Stamp = tuple[int, int, int, int] | None


class Sources:
    """The repositories that one worker makes checkouts from. It keeps a clone of each URL until it exits."""

    def __init__(self, role_folder: Path) -> None:
        self._role_folder = role_folder
        self._clones: dict[str, tempfile.TemporaryDirectory[str]] = {}
        self._fetching: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def head(self, repo: str) -> str:
        """Returns the commit that the repository is at now."""
        listed = await Git(Path("/")).text("ls-remote", "--", repo if is_url(repo) else self._path(repo), "HEAD")
        for commit, name in map(str.split, listed.splitlines()):
            if name == "HEAD":
                return commit
        raise GitError(f"the repo {without_login(repo)!r} has no commit on its default branch")

    async def with_commit(self, repo: str, commit: str) -> Path:
        """Returns a repository on this machine that has the commit."""
        if not is_url(repo):
            if await Git(path := self._path(repo)).has_commit(commit):
                return path
            raise GitError(f"{path} on this worker lacks the commit {commit}: fetch it, or give `repo` as a URL")
        async with self._fetching[repo]:
            if repo not in self._clones or not os.path.isdir(self._clones[repo].name):
                clone = tempfile.TemporaryDirectory(prefix="clone-", dir=scratch.folder)
                # With no automatic clean-up, git keeps the objects that checkouts borrow.
                await Git(Path(clone.name))("clone", "--quiet", "--bare", "--config=gc.auto=0", "--", repo, ".")
                self._clones[repo] = clone
            git = Git(Path(self._clones[repo].name))
            if not await git.has_commit(commit):
                await git("fetch", "--quiet", "--", repo, "+refs/heads/*:refs/heads/*", commit)
            return git.folder

    def _path(self, repo: str) -> Path:
        path = (self._role_folder / os.path.expanduser(repo)).resolve()
        if not ((path / ".git").exists() or (path / "objects").is_dir()):
            raise GitError(f"`repo` must be a URL or the top folder of a git repository, and {path} is not")
        return path

    def close(self) -> None:
        for clone in self._clones.values():
            clone.cleanup()


class Checkout:
    def __init__(self, folder: Path, commit: str) -> None:
        self.folder = folder
        self.path = folder / "work"
        self.commit = commit
        self.lock = asyncio.Lock()  # hold it to call `patch`
        self.alternates: list[Path] = []  # the source's folders of objects, which git needs to read
        env = {"PATH": os.environ.get("PATH", os.defpath), "GIT_CONFIG_GLOBAL": os.devnull}
        env |= dict.fromkeys(("GIT_CONFIG_NOSYSTEM", "GIT_ATTR_NOSYSTEM", "GIT_LITERAL_PATHSPECS"), "1")
        self.git = Git(self.path, env | {"GIT_DIR": str(folder / "git"), "GIT_WORK_TREE": str(self.path)})
        self._plain_git = Git(self.path, env)
        self._left_out: dict[bytes, Stamp] = {}
        self._last: tuple[dict[bytes, Stamp], bytes] = {}, b""  # the last patch, and the changes that it was made of

    async def create(self, source: Path) -> None:
        await Git(self.folder)("clone", "--quiet", "--shared", "--no-checkout", "--template=", "--", source, "work")
        git = self._plain_git
        await git("remote", "remove", await git.text("remote"))  # or a task could push to the user's repository
        await git("checkout", "--quiet", "--force", "--detach", self.commit)
        counts = (await git.text("-c", "core.quotePath=false", "count-objects", "--verbose")).splitlines()
        self.alternates = [Path(line.partition(" ")[2]) for line in counts if line.startswith("alternate: ")]
        await asyncio.to_thread(shutil.copytree, self.path / ".git", self.folder / "git")

    async def apply(self, patch: bytes) -> None:
        """Puts saved changes back, over whatever has been done to the same files since `create`."""
        tree = await self.git.tree_of(self.commit, patch, self.folder / "tree-index")
        await self._git_with_copy_of_index()("read-tree", "--reset", "-u", self.commit, tree)

    @asynccontextmanager
    async def leaving_out(self) -> AsyncIterator[None]:
        """Leaves out of the patch each file that only the block has changed, until the task changes that file."""
        own = await self._own_changes()
        try:
            yield
        finally:
            self._left_out = {path: stamp for path, stamp in (await self._changes()).items() if path not in own}

    async def patch(self) -> bytes:
        """Returns the difference between the commit and the files as they are now, apart from ignored ones."""
        changes = await self._own_changes()
        if changes == self._last[0]:
            return self._last[1]
        sizes = {path: stamp[0] for path, stamp in changes.items() if stamp}
        if sum(sizes.values()) > _MAX_CHANGED_BYTES:
            raise _too_large(sizes)
        git = self._git_with_copy_of_index()
        if deleted := changes.keys() - sizes.keys():
            await git("update-index", "--force-remove", "-z", "--stdin", stdin=_joined(deleted))
        await git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=_joined(sizes))
        patch = await git("diff-index", "--cached", "--binary", "--find-renames", self.commit, most=MAX_PATCH_BYTES)
        if len(patch) > MAX_PATCH_BYTES:
            raise _too_large(sizes)
        self._last = changes, patch
        return patch

    def _git_with_copy_of_index(self) -> Git:
        # The copy keeps the index's time, by which git notices a file that changed in the second of its checkout.
        return self.git.with_index(Path(shutil.copy2(self.folder / "git/index", self.folder / "index")))

    async def _own_changes(self) -> dict[bytes, Stamp]:
        return dict((await self._changes()).items() - self._left_out.items())

    async def _changes(self) -> dict[bytes, Stamp]:
        """Returns the files that are new, changed or deleted. It skips submodules, whose settings git would obey."""
        listed = await self.git("status", "--porcelain", "-z", "--untracked-files=all", "--ignore-submodules=all")
        lines = listed.split(b"\0")[:-1]
        changes: dict[bytes, Stamp] = {line[3:]: None for line in lines if line[1:2] == b"D"}
        paths = [line[3:] for line in lines if line[1:2] != b"D"]
        while paths:
            stamps, repositories = await asyncio.to_thread(self._look_at, paths)
            changes |= stamps
            paths = await self._files_in(repositories) if repositories else []
        return changes

    def _look_at(self, paths: list[bytes]) -> tuple[dict[bytes, Stamp], list[bytes]]:
        """Returns the stamps of these paths, and those that are folders. git lists a nested repository as a folder."""
        stamps: dict[bytes, Stamp] = dict.fromkeys(path for path in paths if not path.endswith(b"/"))
        root, folders = os.fsencode(self.path), []
        for path in paths:
            try:
                found = os.lstat(os.path.join(root, path))
            except OSError:
                continue
            if stat.S_ISDIR(found.st_mode):
                folders.append(path.rstrip(b"/"))
            elif stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
                stamps[path] = found.st_size, found.st_mode, found.st_mtime_ns, found.st_ctime_ns
        return stamps, folders

    async def _files_in(self, repositories: list[bytes]) -> list[bytes]:
        """Lists the files in nested repositories. git takes one for a plain folder if the index has a file in it."""
        (index := self.folder / "nested-index").unlink(missing_ok=True)
        git, name = self.git.with_index(index), os.urandom(8).hex().encode()
        entries = (b"100644 %s\t%s/%s" % (self.commit.encode(), folder, name) for folder in repositories)
        await git("update-index", "-z", "--index-info", stdin=_joined(entries))
        listed = await git("ls-files", "-z", "--others", "--exclude-standard", "--", *map(os.fsdecode, repositories))
        return [path for path in listed.split(b"\0")[:-1] if path.rstrip(b"/") not in repositories]


def _joined(paths: Iterable[bytes]) -> bytes:
    return b"".join(path + b"\0" for path in paths)


def _too_large(sizes: dict[bytes, int]) -> TaskFailedError:
    by_top = Counter[bytes]()
    for path, size in sizes.items():
        by_top[path.partition(b"/")[0]] += size
    message = f"its changes are too large for a patch, which is at most {MAX_PATCH_BYTES // MIB} MiB"
    for name, size in by_top.most_common(1):
        message += f": {size / MIB:.1f} MiB are in {name.decode(errors='replace')!r}"
    return TaskFailedError.built_in(f"{message}. Put generated files in .gitignore", "patch_too_large")
