"""Gives an attempt its checkout, with the changes that were saved earlier, and stores its patch when it ends."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from dispatcher.support.git import GitError
from dispatcher.support.waits import best_effort
from workers.attempt.attempt import Attempt
from workers.attempt.checks import refuse_missing_check, run_setup
from workers.programs import scratch
from workers.programs.checkout import Checkout

_LAST_PATCH_SECONDS = 10  # for the patch of a task that has failed or was stopped


@asynccontextmanager
async def checked_out(attempt: Attempt, repo: str) -> AsyncIterator[None]:
    folder = scratch.make_folder("checkout")
    try:
        await _open(attempt, repo, folder)
        try:
            yield
        except BaseException:
            if attempt.stopped != "hand_back":
                async with best_effort(_LAST_PATCH_SECONDS):
                    await _store_patch(attempt)
            raise
        await _store_patch(attempt)
    except GitError as error:
        if "No space left on device" in str(error):
            raise scratch.SetupError(f"it cannot set a task up: {error}") from error
        raise
    finally:
        await scratch.remove_folder(folder)


async def _open(attempt: Attempt, repo: str, folder: Path) -> None:
    store, sources = attempt.store.attempts, attempt.host.sources
    name = hashlib.sha256(repo.encode()).hexdigest()[:16]  # a URL can have a password
    with scratch.as_setup_error():
        commit, patch = await store.open_checkout(attempt.claim, name)
        if not commit:
            commit, patch = await store.open_checkout(attempt.claim, name, await sources.head(repo))
        attempt.checkout = checkout = Checkout(folder, commit)
        await checkout.create(await sources.with_commit(repo, commit))
    attempt.workdir = checkout.path
    if sandbox := attempt.sandbox:
        sandbox.root = checkout.path
        sandbox.readable += checkout.alternates
        checkout.git = replace(checkout.git, prefix=await asyncio.to_thread(sandbox.git_prefix, folder))
    attempt.progress.reset_clock()
    await run_setup(attempt)  # it has the network, so it must run before the task's own changes are back
    refuse_missing_check(attempt)
    if patch:
        await checkout.apply(patch)


async def _store_patch(attempt: Attempt) -> None:
    await attempt.snapshot()
    if attempt.unsaved_patch:
        await attempt.save_with_patch({})
