"""Writes the output file of `map`, and reads it back so that a rerun does only what is missing.

The file is only ever replaced whole, so it is valid at every moment. Between two rewrites each finished step is
appended to a journal beside it, which survives SIGKILL. A CSV file cannot store all that a rerun needs, so the same
results are kept beside it as JSON Lines. An output that leaves the file is first appended to another file beside it, so
nothing that was paid for is ever deleted. While `map` runs, the items and their outputs are in temporary files.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, product
from pathlib import Path
from typing import Any, NamedTuple, Self

from dispatcher.batches import tables
from dispatcher.batches.resume import (
    FILE_KEYS_OF_0_1,
    OTHER_FILES,
    Fingerprints,
    Made,
    files_digest,
    pointers,
    short_digest,
    value_of_0_1,
)
from dispatcher.batches.spool import DiskDict, DiskList
from dispatcher.batches.stages import Item, Stage, each_item
from dispatcher.errors import BudgetExceededError, ConflictError, InvalidInputError
from dispatcher.inputs import Source
from dispatcher.limits import MAX_INPUT_BYTES, MIB
from dispatcher.support.text import csv_lines, plain_cost, read_json, to_text, write_json

_CHANGES = ("patch", "branch")


@dataclass(slots=True)
class StageOutput:
    """What one stage gave for one item. Release 0.1 wrote down only the `value`."""

    value: Any
    version: str | None = None
    task_id: str | None = None
    cost: float | None = None
    unconfirmed: float | None = None
    changes: dict[str, str | None] = field(default_factory=dict)  # its `patch` file and `branch`, if it has a `repo`
    old_key: str | None = None  # its key in the file, if its stage or an earlier one has changed since


@dataclass(frozen=True, slots=True)
class Failure:
    stage: str
    code: str | None
    message: str | None
    answer: str | None = None  # what the step had written, such as JSON that did not fit the schema
    task_id: str | None = None
    cost: float | None = None
    unconfirmed: float | None = None
    changes: dict[str, str | None] = field(default_factory=dict)
    # The step's key, if the budget stopped a program. Redis keeps its conversation and its checkout for a rerun.
    resumable: str | None = None

    @property
    def is_over_budget(self) -> bool:
        return self.code == BudgetExceededError.code


@dataclass(slots=True)
class Row:
    """An item of a `map`, with what it has got in this run or an earlier one."""

    index: int
    text: str  # its value, as JSON
    inputs: list[Source] | None
    cwd: str | None
    fingerprint: str
    input_bytes: int
    outputs: list[StageOutput] = field(default_factory=list)
    failure: Failure | None = None  # kept until the failed step has been run again

    @property
    def item(self) -> Item:
        resumes = self.resumes.task_id if self.resumes else None
        return Item(read_json(self.text), self.inputs, self.cwd, tuple(each.value for each in self.outputs), resumes)

    @property
    def resumes(self) -> Failure | None:
        """The step that a budget stopped, if the next step can go on from it: its prompt and files are unchanged."""
        failure = self.failure
        return failure if failure and failure.resumable and failure.resumable == self.key(len(self.outputs)) else None

    def key(self, stage: int) -> str:
        return self.fingerprint.split(".")[stage + 1]

    @property
    def size(self) -> int:
        """About how many bytes its next step is given."""
        return len(self.text) + self.input_bytes + sum(len(str(output.value)) for output in self.outputs)

    def first_stage(self, matches: Callable[[int, StageOutput], object]) -> int | None:
        return next((stage for stage, output in enumerate(self.outputs) if matches(stage, output)), None)


_Known = DiskDict[tuple[Any, StageOutput]]  # key -> (item, output), for the earlier outputs that no row has taken yet


class OutputFile:
    """The items of a `map`, and inside its `with` block their results. Making one reads all the items.

    The items' inputs must have been hashed, and each stage must name its subagent.
    """

    def __init__(self, path: Path, items: Iterable[Item], stages: Sequence[Stage], *, fresh: bool = False) -> None:
        self.disk = OutputDisk(path)
        self.stages, self.fresh = stages, fresh
        fingerprints, indexes = Fingerprints(stages), count()
        self.rows = DiskList(each_item(items, lambda item: _new_row(next(indexes), item, fingerprints)))
        self.job = fingerprints.job()  # equal for runs with the same items and stages
        self.done = self.failed = self.over_budget = self._resumable = 0  # items
        self.versions = Counter[tuple[int, str | None]]()  # how many outputs each stage has of each version
        self.discarded = 0  # outputs of an earlier run that no longer apply
        self.reopened = False  # whether an item that the file has as completed is not, as after adding a stage
        self.edited = False  # whether the file is a table that someone has changed by hand
        self.batches: dict[str, dict[str, Any]] = {}  # see `note_batch`; on opening, those that a killed run left
        self.request: dict[str, Any] | None = None  # see `note_request`
        self._dropped = DiskDict[dict[str, Any]]()  # the discarded outputs, until the next save
        self._changed = self._saved = False
        self._next_save = 0.0
        self._saving = threading.Lock()  # a save in a thread can outlast the task that began it

    def __enter__(self) -> Self:
        self.disk.lock()
        try:
            self._resume()
        except BaseException:
            self.disk.unlock(keep_notes=True)
            raise
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if self._changed or not (failure or self._saved):  # a run that could not start leaves the file as it was
                self.save()
        finally:
            with self._saving:
                self.disk.unlock(keep_notes=bool(self.batches or (self.request and self.done < len(self.rows))))

    def unfinished(self) -> Iterator[Row]:
        return (row for row in self.rows if len(row.outputs) < len(self.stages))

    @property
    def needs_queue(self) -> bool:
        """Says whether Redis has something for a rerun: a killed run's batches, or steps that it can go on with."""
        return bool(self.batches or self._resumable)

    def add(self, row: Row, stage: int, outcome: StageOutput | Failure) -> None:
        if stage != len(row.outputs):  # a batch that is picked up again also lists steps that are saved
            return
        self._changed = True
        with self._changing(row):
            if isinstance(outcome, Failure):
                row.failure = outcome
                return
            made = {"version": outcome.version, "task_id": outcome.task_id, **_costs([outcome]), **outcome.changes}
            self.disk.append({"key": row.key(stage), "output": outcome.value, **made})
            row.outputs.append(outcome)
            row.failure = None

    @contextmanager
    def _changing(self, row: Row) -> Iterator[None]:
        """Stores the row at the end of the block, and keeps the counts right."""

        def tally(sign: int) -> None:
            self.done += sign * (len(row.outputs) == len(self.stages))
            if failure := row.failure:
                self.failed += sign * (not failure.is_over_budget)
                self.over_budget += sign * failure.is_over_budget
                self._resumable += sign * bool(failure.resumable)
            for stage, output in enumerate(row.outputs):
                self.versions[stage, output.version] += sign

        tally(-1)
        yield
        tally(1)
        self.rows[row.index] = row

    def all_versions(self) -> Made:
        """Yields each output's item, stage and version."""
        return ((row.index, stage, each.version) for row in self.rows for stage, each in enumerate(row.outputs))

    def count_first_stages(self, matches: Callable[[int, StageOutput], object]) -> Counter[int]:
        """Counts the items by their first stage whose output matches."""
        firsts = (row.first_stage(matches) for row in self.rows) if +self.versions else ()
        return Counter(stage for stage in firsts if stage is not None)

    def adopt_versions(self, live: Sequence[Collection[str]]) -> None:
        """Gives each output that has no version the one that all live workers have for its stage, if they agree."""
        for row in self.rows if any(not version for _, version in +self.versions) else ():
            with self._changing(row):
                for output, versions in zip(row.outputs, live, strict=False):
                    if not output.version and len(versions) == 1:
                        (output.version,) = versions

    @property
    def is_mixed(self) -> bool:
        """Says whether the outputs of some stage come from several versions of its subagent."""
        found = {(stage, version) for stage, version in +self.versions if version}
        return len(found) > len(dict(found))

    def discard(self, row: Row, stage: int) -> None:
        """Drops an item's outputs from the given stage on."""
        with self._changing(row):
            for output in row.outputs[stage:]:
                self._drop(row.item.value, output)
            del row.outputs[stage:]
            row.failure = None

    def _drop(self, item: Any, output: StageOutput) -> None:
        self._dropped.add("", {"item": item, "output": output.value, "task_id": output.task_id, "cost": output.cost})
        self.discarded += 1
        self.disk.needs_backup = True

    def note_batch(self, batch: dict[str, Any]) -> None:
        """Writes down that a batch works on this file, so that a rerun can pick it up if this process dies."""
        self.batches[batch["id"]] = batch
        self.disk.append({"batch": batch})

    def forget_batch(self, batch_id: str) -> None:
        del self.batches[batch_id]
        self.disk.append({"batch": None, "id": batch_id})

    def note_request(self, request: dict[str, Any]) -> None:
        """Writes down the job's request and its spend, which a rerun goes on with."""
        self.request = request
        self._changed |= not self.disk.path.exists()  # with no file, even an empty one, a rerun would start afresh
        self.disk.append({"request": request})

    @property
    def save_is_due(self) -> bool:
        return self._changed and time.monotonic() >= self._next_save

    def save(self) -> None:
        with self._saving:
            started = time.monotonic()
            if self._dropped:
                self.disk.keep_dropped(output for _, output in self._dropped.items())
                self._dropped = DiskDict()
            notes = [{"request": self.request}] if self.request else []
            self.disk.rewrite(self._all_lines, notes + [{"batch": each} for each in self.batches.values()])
            self._changed, self._saved = False, True
            # Saving takes at most a fiftieth of the time, however long the file grows.
            self._next_save = time.monotonic() + max(1, 50 * (time.monotonic() - started))

    def _all_lines(self) -> Iterator[dict[str, Any]]:
        return (_line_fields(row, self.stages) for row in self.rows if row.outputs or row.failure)

    def _resume(self) -> None:
        """Reads the file and the journal, and gives each item the earlier outputs that its fingerprint finds."""
        known, identities, completed, has_unversioned = _Known(), DiskDict[None](), 0, False
        failures = DiskDict[Failure]()  # by the last part of their line's fingerprint

        def add_known(key: str, item: Any, output: StageOutput) -> None:
            nonlocal has_unversioned
            has_unversioned |= not output.version
            earlier = known.pop(key)
            known.add(key, (earlier[0] if earlier else item, output))

        for line in self.disk.lines():
            completed += line.completed
            for key, output in line.outputs.items():
                add_known(key, line.item, output)
            if line.outputs:
                identities.add(line.identity, None)
            if line.failure:
                failures.add([line.identity, *line.outputs][-1], line.failure)
        for entry in self.disk.journal():
            if "key" in entry:
                add_known(entry["key"], None, StageOutput(entry["output"], entry.get("version"), *_step_fields(entry)))
            elif "request" in entry:
                self.request = entry["request"]
            elif entry["batch"]:
                self.batches[entry["batch"]["id"]] = entry["batch"]
            else:  # earlier releases had one batch, and gave no id
                self.batches = {key: each for key, each in self.batches.items() if key != entry.get("id", key)}
        if not (self.disk.path.exists() or self.batches or known):  # deleting the file starts afresh
            self.request = None
        if not self.fresh and (known or failures or self.batches):
            self._take(known, failures)
            if has_unversioned or any("format" not in batch for batch in self.batches.values()):
                self._take_from_0_1(known, failures)
            if known:
                self._take_of_changed_stages(known)
                self._take(known, failures)
            ours = +self.versions or any(row.fingerprint.partition(".")[0] in identities for row in self.rows)
            if identities and not ours:
                raise ConflictError(
                    f"{self.disk.shown} holds results for other items or another subagent; "
                    "choose another --out, or pass --fresh to replace them"
                )
        self.reopened = self.done < completed
        self.disk.needs_backup = self.edited = self.disk.table_was_edited()
        for _, (item, output) in known.items():
            self._drop(item, output)

    def _take(self, known: _Known, failures: DiskDict[Failure], keys: Callable[[Item], str] | None = None) -> None:
        """Moves outputs out of `known`, and failures out of `failures`, to the items with matching fingerprints."""
        for row in self.rows:
            parts, outputs = (keys(row.item) if keys else row.fingerprint).split("."), row.outputs
            with self._changing(row):
                while len(outputs) < len(self.stages) and (found := known.pop(parts[len(outputs) + 1])):
                    outputs.append(found[1])
                    row.failure = None
                if len(outputs) < len(self.stages) and not row.failure:
                    row.failure = failures.pop((outputs[-1].old_key if outputs else None) or parts[len(outputs)])

    def _take_of_changed_stages(self, known: _Known) -> None:
        """Gives each unchanged item the outputs in `known` that it got from stages which have changed since."""
        after = DiskDict[_Line]()  # by the last part of their fingerprint that is not in `known`
        for line in self.disk.lines():
            parts = [line.identity, *line.outputs]
            if first := next((number for number, key in enumerate(parts) if key in known), 0):
                after.add(parts[first - 1], line)
        # An earlier release wrote no digest of the files. If its first stage is unchanged, they are what has changed.
        first_stage_is_same = bool(+self.versions)
        for row in self.rows:
            old = after.pop(row.fingerprint.split(".")[len(row.outputs)])
            if old and (row.outputs or old.files == files_digest(row.item) or not (old.files or first_stage_is_same)):
                with self._changing(row):
                    for key in list(old.outputs)[len(row.outputs) : len(self.stages)]:
                        if not (found := known.pop(key)):
                            break
                        row.outputs.append(replace(found[1], old_key=key))

    def _take_from_0_1(self, known: _Known, failures: DiskDict[Failure]) -> None:
        """Takes the outputs that have no version by the fingerprints that release 0.1 gave the items."""
        old = _Known()
        for key, found in known.items():
            if not found[1].version:
                old.add(key, found)
                known.pop(key)
        for trimmed, bare in product((False, True), repeat=2):
            prints = Fingerprints(self.stages)
            self._take(old, failures, partial(prints.as_in_0_1, trimmed=trimmed, bare=bare))
            for batch in self.batches.values():
                if "format" not in batch and batch.get("job") == prints.job():
                    batch["job"] = self.job
        # An output that is left over for an item with an `inputs` or `cwd` key was made with those files, and this run
        # does not attach them.
        left = DiskDict[_Line]()
        for line in self.disk.lines():
            if line.outputs and all(key in old for key in line.outputs):
                left.add(short_digest(line.item), line)
        for row in self.unfinished():
            value = row.item.value
            names_files = isinstance(value, Mapping) and any(map(value.get, FILE_KEYS_OF_0_1))
            if names_files and not (row.outputs or row.inputs or row.cwd):
                forms = (left.pop(short_digest(value_of_0_1(value, trimmed=each))) for each in (False, True))
                if match := next(filter(None, forms), None):
                    taken = filter(None, map(old.pop, list(match.outputs)[: len(self.stages)]))
                    with self._changing(row):
                        row.outputs += [replace(output, version=OTHER_FILES) for _, output in taken]
        for key, found in old.items():
            known.add(key, found)


def _new_row(index: int, item: Item, fingerprints: Fingerprints) -> Row:
    text = to_text("it", item.value)
    if len(text) > MAX_INPUT_BYTES:
        raise InvalidInputError(f"it is over {MAX_INPUT_BYTES // MIB} MiB; pass large text as its inputs")
    contents = [source.content or b"" for source in item.inputs or ()]
    size = sum(each.stat().st_size if isinstance(each, Path) else len(each) for each in contents)
    return Row(index, text, item.inputs, item.cwd, fingerprints.of(item.value, pointers(item), item.cwd), size)


# The files behind one `--out`


def own_files(path: Path) -> list[Path]:
    """Lists the output and the hidden files beside it, in the order in which `OutputDisk` names them."""
    path = Path(os.path.realpath(path))
    suffixes = ("journal", "next", "old", "jsonl", "jsonl.old", "dropped")
    return [path, *(path.with_name(f".{path.name}.{suffix}") for suffix in suffixes)]


class OutputDisk:
    """Locks, reads and replaces the files. It knows nothing of items or stages."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise InvalidInputError(f"--out {path} is not a regular file")
        if path.suffix.lower() in tables.SUFFIXES and not path.exists():
            raise InvalidInputError(f"cannot write {path}: for a spreadsheet, give --out a name that ends in .csv")
        self.shown = str(path)
        self.path, self._journal_path, self._next, self.backup, *others = own_files(path)
        self._table_json, self._json_backup, self.dropped = others
        self.queue = self.path.with_name(f".{self.path.name}.redis")  # the data of the job's own stack
        self._separator = _SEPARATORS.get(path.suffix.lower())
        self.needs_backup = False

    def lock(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._journal = os.fdopen(os.open(self._journal_path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
        except OSError as error:
            raise InvalidInputError(f"cannot write {self.shown}: {error.strerror}") from None
        try:
            fcntl.flock(self._journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._journal.close()
            raise ConflictError(f"another `dispatcher map` is writing {self.shown}") from None

    def unlock(self, *, keep_notes: bool) -> None:
        self._journal.seek(0)
        if not any(keep_notes or line.startswith(b'{"key"') for line in self._journal):
            self._journal_path.unlink(missing_ok=True)
        self._journal.close()

    def lines(self) -> Iterator[_Line]:
        return (line for _, line in self._read())

    def table_was_edited(self) -> bool:
        """Says whether the CSV file differs from what its JSON Lines give, as after a spreadsheet has saved it."""
        if not (self._separator and self.path.exists() and self._table_json.exists()):
            return False
        written = _table_lines(lambda: (fields for fields, _ in self._read()), self._separator)
        with self.path.open("rb") as file:
            return any(file.read(len(line)) != line for line in written) or bool(file.read(1))

    def journal(self) -> Iterator[dict[str, Any]]:
        """Yields the journal's entries, passing over any that a kill has torn. It must be read before `append`."""
        whole = 0
        for line in self._journal:
            if line.endswith(b"\n"):
                whole += len(line)
                with suppress(ValueError):
                    yield json.loads(line)
        self._journal.truncate(self._journal.seek(whole))

    def append(self, entry: dict[str, Any]) -> None:
        self._journal.write(_json_line(entry))
        self._journal.flush()

    def sync(self) -> None:
        os.fsync(self._journal.fileno())

    def keep_dropped(self, outputs: Iterable[dict[str, Any]]) -> None:
        """Appends outputs that the next rewrite leaves out. The backup is not enough, as the next one replaces it."""
        with self.dropped.open("ab") as file:
            if self.path.exists():
                shutil.copymode(self.path, self.dropped)
            file.writelines(map(_json_line, outputs))
            file.flush()
            os.fsync(file.fileno())

    def rewrite(self, lines: Callable[[], Iterable[dict[str, Any]]], notes: Iterable[dict[str, Any]]) -> None:
        """Replaces the output, and leaves only the `notes` in the journal."""
        if self._separator:
            self._replace(self._table_json, map(_json_line, lines()), self._json_backup)
            self._replace(self.path, _table_lines(lines, self._separator), self.backup)
        else:
            self._replace(self.path, map(_json_line, lines()), self.backup)
        self.needs_backup = False
        # Written before the rest is cut off, so that a kill at any moment leaves the notes.
        self._journal.seek(0)
        self._journal.write(b"".join(map(_json_line, notes)))
        self._journal.truncate()

    def _replace(self, path: Path, lines: Iterable[bytes], backup: Path) -> None:
        with self._next.open("wb") as file:
            if self.path.exists():
                shutil.copymode(self.path, self._next)
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        if self.needs_backup and path.exists():
            shutil.copy(path, backup)
        self._next.replace(path)

    def _read(self) -> Iterator[tuple[dict[str, Any], _Line]]:
        """Yields each line as JSON and parsed. Deleting a table starts afresh, even if its JSON Lines are left."""
        if not self.path.exists():
            return
        ours = False
        with (self._table_json if self._separator and self._table_json.exists() else self.path).open("rb") as file:
            for number, text in enumerate(file, 1):
                if not text.strip():
                    continue
                try:
                    fields = read_json(text.decode("utf-8-sig"))
                    line = _parse_line(fields)
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    if ours and text.startswith(b'{"index": ') and not text.endswith(b"\n"):
                        return  # a copy that was cut short: that item is run again
                    cause = f", or {self._table_json.name} beside it is lost or damaged" if self._separator else ""
                    raise InvalidInputError(
                        f"{self.shown}, line {number}: `dispatcher map` did not write this{cause}, so the file is "
                        "left as it is; choose another --out"
                    ) from None
                ours = True
                yield fields, line


# One item's line, as JSON

# The item's digest with that of its files, and then each output's key with the version of the subagent that made it.
_FINGERPRINT = re.compile(r"[0-9a-f]{16}(-[0-9a-f]+)?(\.[0-9a-f]{16}(-[0-9a-f]+)?)*")


class _Line(NamedTuple):
    """A line that an earlier run wrote."""

    identity: str
    files: str  # the digest of the item's files, if it has any and the line has that
    completed: bool
    item: Any
    outputs: dict[str, StageOutput]  # by key, in the order of the stages
    failure: Failure | None


def _line_fields(row: Row, stages: Sequence[Stage]) -> dict[str, Any]:
    item, outputs, failure = row.item, row.outputs, row.failure
    complete = len(outputs) == len(stages)
    steps: list[StageOutput | Failure] = [*outputs, failure] if failure else [*outputs]
    identity, *keys = row.fingerprint.split(".")
    fields = {"index": row.index, "item": item.value}
    if item.inputs and item.value == {}:
        fields["inputs"] = [each.name for each in pointers(item)]
    fields |= {
        "state": "completed" if complete else "error" if failure else "unfinished",
        "result": outputs[-1].value if complete else None,
        "error": failure and {name: getattr(failure, name) for name in ("stage", "code", "message", "answer")},
        "task_id": steps[-1].task_id,
        **_costs(steps),
    }
    if failure and failure.resumable:
        fields["error"] |= {"resumable": True, "fingerprint": failure.resumable}
    fields |= next((step.changes for step in steps[::-1] if step.changes), {})
    if earlier := outputs[:-1] if complete else outputs:
        fields["stages"] = {stage.name: output.value for stage, output in zip(stages, earlier, strict=False)}
    if len(steps) > 1:
        fields["steps"] = [{"task_id": step.task_id, **_costs([step]), **step.changes} for step in steps]
    made_by = ((out.old_key or key, out.version) for key, out in zip(keys, outputs, strict=False))
    pairs = [(identity, files_digest(item)), *made_by]
    return fields | {"fingerprint": ".".join("-".join(filter(None, pair)) for pair in pairs)}


def _costs(steps: Sequence[StageOutput | Failure]) -> dict[str, float | None]:
    """Returns the fields that say what the steps cost. `unconfirmed` is left out if nothing is."""
    costs = [step.cost for step in steps if step.cost is not None]
    unconfirmed = round(sum(step.unconfirmed or 0 for step in steps), 9)
    return {"cost": round(sum(costs), 9) if costs else None} | ({"unconfirmed": unconfirmed} if unconfirmed else {})


def _step_fields(step: Mapping[str, Any]) -> list[Any]:
    """Returns the fields that a StageOutput and a Failure share, in their order."""
    changes = {name: step[name] for name in _CHANGES if name in step}
    return [*map(step.get, ("task_id", "cost", "unconfirmed")), changes]


def _parse_line(fields: Any) -> _Line:
    """Raises ValueError, LookupError, TypeError or AttributeError for what `map` did not write."""
    if not _FINGERPRINT.fullmatch(fields["fingerprint"]):
        raise ValueError("no fingerprint")
    head, *made_by = fields["fingerprint"].split(".")
    identity, _, files = head.partition("-")
    values = [*fields.get("stages", {}).values(), fields["result"]]
    steps = [_step_fields(step) for step in fields.get("steps") or [fields] * len(values)]
    outputs = {}
    for text, value, step in zip(made_by, values, steps, strict=False):
        key, _, version = text.partition("-")
        outputs[key] = StageOutput(value, version or None, *step)
    error = fields.get("error")
    failure = error and Failure(error["stage"], error["code"], error["message"], error.get("answer"), *steps[-1])
    if error and error.get("resumable"):
        failure = replace(failure, resumable=error.get("fingerprint"))
    return _Line(identity, files, fields.get("state") == "completed", fields.get("item"), outputs, failure)


def _json_line(fields: dict[str, Any]) -> bytes:
    # A lone surrogate comes out as its JSON escape. NEL, LS and PS are escaped, as some readers end a line there.
    text = write_json(fields, ensure_ascii=False, default=str)
    text = text.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")
    return text.encode(errors="backslashreplace") + b"\n"


# The output as CSV or TSV

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_MOST_FIELDS = 500  # with more keys than this, they are taken for data, and a result gets one column
_OUTCOME = ("state", "error", "answer", "cost", "task_id")

_Part = Callable[[Mapping[str, Any]], Mapping[str, Any]]


def _table_lines(lines: Callable[[], Iterable[Mapping[str, Any]]], separator: str) -> Iterator[bytes]:
    """Yields a table of item columns, result fields and outcome. It calls `lines` twice, to keep none in memory."""
    item_keys, result_keys, outcome_keys = dict[str, Any](), dict[str, Any](), dict.fromkeys(_OUTCOME)
    for fields in lines():
        outcome_keys |= {name: None for name in _CHANGES if name in fields}
        item_keys |= _item(fields)
        result_keys |= _result(fields)
    result: _Part = _result
    if len(result_keys) > _MOST_FIELDS or not result_keys:
        result, result_keys = (lambda fields: fields), {"result": None}
    header = list(item_keys)
    taken = set(header)
    for prefix, keys in (("result", result_keys), ("map", outcome_keys)):
        for name in keys:
            while name in taken:
                name = f"{prefix}.{name}"
            taken.add(name)
            header.append(name)

    parts: list[tuple[_Part, Iterable[str]]] = [(_item, item_keys), (result, result_keys), (_outcome, outcome_keys)]
    rows = ([cells.get(key) for part, keys in parts for cells in [part(each)] for key in keys] for each in lines())
    yield from csv_lines(header, rows, separator)


def _item(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    item = fields["item"]
    return {str(key): each for key, each in item.items()} if isinstance(item, Mapping) else {"item": item}


def _result(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    result = fields["result"]
    if isinstance(result, str) and result.startswith("{"):
        with suppress(ValueError, RecursionError):
            result = read_json(result)  # a handler's JSON arrives as text unless its stage has a schema
    return result if isinstance(result, Mapping) else {} if result is None else {"result": result}


def _outcome(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    error, cost = fields["error"], fields.get("cost")
    return {
        "state": fields["state"],
        "error": error and f"{error['code']}: {error['message']}",
        "answer": error and error.get("answer"),
        "cost": cost and plain_cost(cost),
        **{name: fields.get(name) for name in ("task_id", *_CHANGES)},
    }
