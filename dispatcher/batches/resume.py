"""Decides which earlier outputs a rerun keeps, whether they are in Redis or in the output file of `map`.

An earlier output is kept if two things hold:

1. All that led to it is unchanged. That is hashed into the name under which the rerun looks for it: the batch's id in
   Redis, and the output's key in the file. In the file, an output of another prompt is out of date, as in 2.
2. Its subagent is unchanged. The subagent's version is known only once a step has run, so it is stored beside the
   output, and `LiveVersions` compares it with the workers' versions.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import PurePosixPath
from typing import Any, Self

from dispatcher.batches import BatchClient, routes_of
from dispatcher.batches.spool import DiskDict
from dispatcher.batches.stages import Item, Stage
from dispatcher.errors import ConflictError
from dispatcher.support.text import LongNumber, derived_id, new_id
from dispatcher.types import Input

# The id, which finds a batch in Redis

CALL_CHARS = 10  # a batch's id ends with this many characters of its call's id
_MATCHED_CHARS = 10  # of the digest; the tools of release 0.2 put no more of it into an id
_NUMBERED_BATCHES = 16  # how many equal batches of one producer can each be found again


def batch_digest(parent: str, content: Mapping[str, Any]) -> str:
    """Hashes what makes a batch the same batch. Stored ids begin with this, so it must never change."""
    return derived_id(json.dumps([parent, content], default=str))


async def batch_id(
    client: BatchClient, digest: str, call: str | None, unfinished: Iterable[str], *, fresh: bool
) -> str:
    """Returns the id of the earlier batch that this one continues, or else a new id.

    An id is the batch's digest, with a suffix that tells equal batches apart. A caller that has an id for its `call`,
    as a running task does, gets DIGEST-CALL, and so the same batch whenever that call is replayed. It continues the
    batch of another call only if it lists that in `unfinished`. A producer's batches are numbered DIGEST, DIGEST-2 and
    so on, and it continues the latest unless that has completed.
    """
    if call:
        earlier = [task.id for task in await client._existing([call])]  # release 0.2 gave a handler's batch this id
        earlier += [each for each in unfinished if each.startswith(digest[:_MATCHED_CHARS])]
        return earlier[0] if earlier else f"{digest}-{call[:CALL_CHARS]}"
    ids = [digest, *(f"{digest}-{number}" for number in range(2, _NUMBERED_BATCHES + 1))]
    taken = {task.id: task for task in await client._existing(ids)}
    latest = max(taken.values(), key=lambda task: (task.created_at, task.sequence), default=None)
    if latest and not fresh and latest.state != "completed" and latest.items and latest.items.run:
        return latest.id
    return next((each for each in ids if each not in taken), new_id())


# The version check

# Stands for the version of an output that release 0.1 made from files which its item does not attach in this run.
# No subagent has this version, so such an output is out of date.
OTHER_FILES = "0"
_JOINING_SECONDS = 0.02

Made = Iterable[tuple[int, int, str | None]]  # each earlier output's item, stage and version, in that order


@dataclass(frozen=True, slots=True)
class LiveVersions:
    """The versions of each stage's subagent that the live workers have."""

    stages: Sequence[Stage]
    by_stage: list[set[str]]  # empty for a subagent that no live worker has

    @classmethod
    async def read(cls, client: BatchClient, stages: Sequence[Stage]) -> Self:
        routes = await routes_of(client, stages)
        if any(route.kind == "command" for route in routes):
            # An edit to a command's script counts at once, but a worker reports it only when it renews its lease.
            await asyncio.sleep(min((await client.config()).settings.lease_ms / 4000, 3))
        # A worker is listed from when it joins, but has no pid and no versions until it first renews its lease.
        workers = (await client.status()).workers
        while not all(each.pid for each in workers):
            await asyncio.sleep(_JOINING_SECONDS)
            workers = (await client.status()).workers
        return cls(stages, [{w.versions[each.id] for w in workers if each.id in w.versions} for each in routes])

    def is_outdated(self, stage: int, version: str | None) -> bool:
        """Says whether an output's version is not that of every live worker."""
        return bool(version and (version == OTHER_FILES or self.by_stage[stage] - {version}))

    def refuse_outdated(self, made: Made, where: str, choices: str) -> None:
        """Raises if a rerun would mix two versions. The message says `where` the results are, and what to pass."""
        outdated, last_item = Counter[tuple[int, str | None]](), None  # counts each item's first such output
        for item, stage, version in made:
            if item != last_item and self.is_outdated(stage, version):
                outdated[stage, version] += 1
                last_item = item
        if not outdated:
            return
        stage = min(stage for stage, _ in outdated)
        subagent, count = self.stages[stage].subagent, len(self.by_stage[stage])
        if any(version == OTHER_FILES for _, version in outdated):
            cause = "an item's `inputs` and `cwd` no longer name files, unless --input-field and --cwd-field say so"
        elif count > 1:
            cause = f"the live workers have {count} different versions of {subagent}"
        else:
            cause = f"{subagent} has changed since (its prompt, model, settings, tools or code)"
        raise ConflictError(f"{outdated.total():,} of the results {where} are out of date: {cause}. Pass {choices}")


# Fingerprints, which find an output in the file of `map`

FILE_KEYS_OF_0_1 = ("inputs", "cwd")  # release 0.1 took these keys out of an item, and attached the files they named


class Fingerprints:
    """Gives each item of a job in turn, joined by dots, a digest that says which item it is and each stage's key.

    A key covers the item, the bytes of its files and the stages so far. So a changed file or prompt is run again from
    that point, and an item that has only moved is not.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._subagent = stages[0].subagent
        self._stages = [short_digest(asdict(stage)) for stage in stages]
        self._seen = DiskDict[int]()
        self._all, self._comma = hashlib.sha256(b"[["), ""

    def of(self, value: Any, inputs: Sequence[Input], cwd: str | None) -> str:
        identity = short_digest(self._subagent, value, [each.name for each in inputs], cwd)
        count = (self._seen.pop(identity) or 0) + 1  # equal items each get an output of their own
        self._seen.add(identity, count)
        parts, last = [identity], short_digest(identity, count, [each.digest for each in inputs])
        for stage in self._stages:
            parts.append(last := short_digest(last, stage))
        fingerprint = ".".join(parts)
        self._all.update(f'{self._comma}"{fingerprint}"'.encode())
        self._comma = ", "
        return fingerprint

    def as_in_0_1(self, item: Item, *, trimmed: bool, bare: bool) -> str:
        """Release 0.1 trimmed a table's cells, and named a file with an absolute path without its folders."""
        inputs = [Input(PurePosixPath(each.name).name, each.digest) if bare else each for each in pointers(item)]
        return self.of(value_of_0_1(item.value, trimmed=trimmed), inputs, item.cwd)

    def job(self) -> str:
        """Returns the `short_digest` of the list of all the fingerprints so far."""
        whole = self._all.copy()
        whole.update(b"]]")
        return whole.hexdigest()[:16]


def value_of_0_1(value: Any, *, trimmed: bool) -> Any:
    """Returns an item's value as release 0.1 read it."""
    if not isinstance(value, Mapping):
        return value
    kept = ((key, each) for key, each in value.items() if key not in FILE_KEYS_OF_0_1)
    return {key: each.strip() if trimmed and isinstance(each, str) else each for key, each in kept}


def _for_digest(value: Any) -> float | str:
    """Hashes a number of up to 17 digits as its float, as stored fingerprints do. Many programs print floats so."""
    return float(value) if isinstance(value, LongNumber) and len(value.as_tuple().digits) <= 17 else str(value)


_sorted_json = json.JSONEncoder(sort_keys=True, default=_for_digest).encode  # `json.dumps` would make one each time


def short_digest(*parts: Any) -> str:
    return hashlib.sha256(_sorted_json(parts).encode()).hexdigest()[:16]


def files_digest(item: Item) -> str:
    """Hashes the bytes of an item's files, so that a rerun can tell an edited file from a changed prompt."""
    return short_digest([each.digest for each in pointers(item)]) if item.inputs else ""


def pointers(item: Item) -> list[Input]:
    """Lists the inputs of an item that `attach` has hashed."""
    return [source.pointer for source in item.inputs or ()]
