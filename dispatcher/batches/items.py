"""Reads a batch's items from a file or a list of files, attaches the files that they name, and reads JSON or YAML."""

from __future__ import annotations

import codecs
import glob
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn, cast

from dispatcher.batches import frames, tables
from dispatcher.batches.spool import DiskList
from dispatcher.batches.stages import Item, each_item, suggest
from dispatcher.batches.tables import TOO_LONG, BadLineError, each_line, table_items
from dispatcher.errors import InvalidInputError
from dispatcher.inputs import Confined, find_sources
from dispatcher.limits import MAX_INPUT_BYTES, MAX_PROMPT_BYTES, MIB
from dispatcher.support.text import one_line, parse_number
from dispatcher.types import Input


class Format(StrEnum):
    JSONL = "jsonl"
    JSON = "json"
    CSV = "csv"
    TSV = "tsv"
    XLSX = "xlsx"
    PARQUET = "parquet"
    LINES = "lines"


_SUFFIXES = {f".{each}": each for each in Format} | {".ndjson": Format.JSONL}
_SUFFIXES |= dict.fromkeys(tables.SUFFIXES, Format.XLSX)
_TABLES = (Format.CSV, Format.TSV, Format.XLSX)
_GZIP_MARK = b"\x1f\x8b"
_CUT_CHARS = 64  # JSON that fails or ends this near the end of a block may go on in the next
_VISIBLE = re.compile(r"[^\s\ufeff]")


def format_of(path: Path) -> Format | None:
    """Returns the format that the file's name tells, if it tells one."""
    return _SUFFIXES.get(_suffix(path))


def _suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|gzip)$", "", path.name.lower())).suffix


def read_items(
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    header: bool | None = None,
    quotes: bool | None = None,
    sheet: str | None = None,
    notes: list[str],
) -> Iterator[Any]:
    """Yields the items of a file. Its extension tells its format; a file of no known format has one item a line.

    `header` says whether a table's first row names the columns, `quotes` whether double quotes enclose its cells, and
    `sheet` which sheet of a spreadsheet to read. Each is needed only when a refusal asks for it. After the last item,
    `notes` says how a table was understood.
    """
    path, found, has_items = Path(path), list[str](), False
    if format not in (None, *Format):
        raise InvalidInputError(f"the format must be one of {', '.join(Format)}, not {format!r}")
    if _suffix(path) == ".numbers":
        raise InvalidInputError(f"{path} is a Numbers file; export it as .xlsx or CSV")
    items: Iterable[Any]
    rows: tables.Rows | None = None
    try:
        form = Format(format or (Format.PARQUET if frames.is_parquet(path) else format_of(path) or Format.LINES))
        if header is not None and form not in _TABLES:
            raise InvalidInputError(f"{path} is read as {form}, which has no header; for a table, pass --format csv")
        if form is Format.PARQUET:
            items = frames.read_parquet(path)
        elif form is Format.XLSX:
            items = table_items(rows := tables.read_spreadsheet(path, sheet), header, found)
        else:
            text = DiskList(_read_blocks(path))  # a copy, since standard input can be read only once
            if form is not Format.LINES and text and text[0].startswith("```"):
                raise BadLineError(1, "this is a Markdown code fence; delete it, and the one at the end")
            if form in _TABLES:
                rows = tables.read_delimited(text, tabs=form is Format.TSV, header=header, quotes=quotes)
                items = table_items(rows, header, found)
            else:
                lines = filter(None, map(str.strip, each_line(text)))
                items = lines if form is Format.LINES else _json_items(text, form)
        for item in items:
            has_items = True
            yield item
    except BadLineError as error:
        unit = "row" if form is Format.XLSX else "line"
        raise InvalidInputError(f"{path}, {unit} {error.args[0]}: {error.args[1]}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if not has_items:
        raise InvalidInputError(f"{path} holds no items" + (" below its header row" if rows and any(rows()) else ""))
    notes += [one_line(f"{path}: {note}")[:500] for note in found]


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON; write null")


class _JsonReader:
    """Reads one JSON value after another from a text that comes in blocks. A value may span lines, as jq prints it."""

    def __init__(self, blocks: Iterable[str]) -> None:
        self._decode = json.JSONDecoder(parse_constant=_refuse_constant, parse_float=parse_number).raw_decode
        self._blocks, self._text, self._at = iter(blocks), "", 0
        self._lines_before = self._columns_before = 0  # of the text that has been read and dropped
        self._line_has_value = False

    def peek(self) -> str:
        """Skips white space, and returns the next character, or nothing at the end."""
        while True:
            match = _VISIBLE.search(self._text, self._at)
            start = match.start() if match else len(self._text)
            self._line_has_value &= self._text.find("\n", self._at, start) < 0
            self._at = start
            if match or not self._read_more():
                return self._text[start : start + 1]

    def values(self) -> Iterator[Any]:
        while self.peek():
            if self._line_has_value:
                self._refuse("more than one value; put each item on its own line, and text in double quotes")
            yield self._value()
            self._line_has_value = True

    def elements(self) -> Iterator[Any]:
        """Yields the elements of the list whose bracket is the next character."""
        self._at += 1
        sign = self.peek()
        while sign != "]":
            yield self._value()
            if (sign := self.peek()) not in (",", "]"):
                self._refuse("not valid JSON (a comma or the end of the list is missing)")
            self._at += sign == ","
            self.peek()
        self._at += 1

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
                if end < len(self._text) - _CUT_CHARS or not self._read_more():
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _CUT_CHARS
                if not (may_be_cut and self._read_more()):
                    self._refuse_syntax(error)
            except (ValueError, RecursionError) as error:
                self._refuse(str(error) if isinstance(error, ValueError) else "the JSON is nested too deeply")

    def _read_more(self) -> bool:
        """Drops the text that has been read, and about doubles what is left. At the end, it changes nothing."""
        unread = len(self._text) - self._at
        if unread > MAX_INPUT_BYTES:
            self._refuse(TOO_LONG)
        if more := "".join(islice(self._blocks, 1 + unread // MIB)):
            self._lines_before += (lines := self._text.count("\n", 0, self._at))
            self._columns_before *= not lines
            self._columns_before += self._at - self._text.rfind("\n", 0, self._at) - 1
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _refuse_syntax(self, error: json.JSONDecodeError) -> NoReturn:
        text, start = self._text, self._at
        # A value that lacks its end is only noticed on the next line, so name the line where it starts.
        line = error.lineno if text[start : start + 2] in ("[\n", "{\n") else text.count("\n", 0, start) + 1
        column = error.colno + self._columns_before * (error.lineno == 1)
        where = f"column {column}" if line == error.lineno else f"line {self._lines_before + error.lineno}"
        near = text[max(error.pos - 15, start) : error.pos + 15].strip().partition("\n")[0]
        problem = f"{error.msg.removesuffix(' at')} at {where}, near {near!r}"
        raise BadLineError(self._lines_before + line, f"not valid JSON ({problem})") from None

    def _refuse(self, reason: str) -> NoReturn:
        raise BadLineError(self._lines_before + self._text.count("\n", 0, self._at) + 1, reason) from None


def _json_items(text: Iterable[str], form: Format) -> Iterator[Any]:
    """Returns the elements if the file is one list, and otherwise its values, for .json and .jsonl alike."""
    ahead, reader = _JsonReader(text), _JsonReader(text)
    if ahead.peek() == reader.peek() == "[":
        deque(ahead.elements(), 0)
        if not ahead.peek():
            return reader.elements()
    elif form is Format.JSON and len(list(islice(ahead.values(), 2))) == 1:
        raise BadLineError(1, "expected a JSON list with one element for each item")
    return reader.values()


# Files as items


def find_files(patterns: Sequence[str], skip: Iterable[Path] = ()) -> list[str]:
    """Lists the files that these paths, folders and globs name, in order and once each, apart from those in `skip`."""
    seen = {os.path.realpath(path) for path in skip}
    files = []
    for pattern in patterns:
        pattern = os.path.expanduser(pattern)
        if os.path.isfile(pattern):
            matches = [pattern]
        else:
            wanted = os.path.join(glob.escape(pattern), "**") if os.path.isdir(pattern) else pattern
            matches = sorted(filter(os.path.isfile, glob.iglob(wanted, recursive=True)))
        if not matches and not os.path.isdir(pattern):
            raise InvalidInputError(f"no file matches {pattern}")
        for match in matches:
            if (real := os.path.realpath(match)) in seen:
                continue
            if os.path.getsize(match) > MAX_INPUT_BYTES:
                raise InvalidInputError(f"{match} is over {MAX_INPUT_BYTES // MIB} MiB, the limit for one input")
            seen.add(real)
            files.append(os.path.normpath(match))
    if not files:
        raise InvalidInputError(f"there are no files to work on in {' '.join(patterns)}")
    return files


def file_items(files: list[str], size: int) -> list[Item]:
    """Makes one item of each file, or of each group of `size` files."""
    if size == 1:
        return [Item(file, [file]) for file in files]
    files = sorted(files, key=lambda file: Path(file).parent)  # the files of one folder belong together
    return [Item(group, group) for group in (files[start : start + size] for start in range(0, len(files), size))]


# Attaching files to items


def attach(
    items: Iterable[Any], root: Path, input_field: str | Sequence[str] | None = None, cwd_field: str | None = None
) -> Iterator[Item]:
    """Yields the items, each with its inputs hashed. Text is a path only in the fields that the caller names here."""
    input_fields = [input_field] if isinstance(input_field, str) else list(input_field or ())
    named = [*input_fields, *filter(None, [cwd_field])]
    confined, fields_seen = Confined(root), dict[str, Any]()

    def with_attachments(given: Any) -> Item:
        value = given.value if isinstance(given, Item) else given
        if not named or not isinstance(value, Mapping):
            item = Item.of(given)
            return replace(item, inputs=find_sources(item.inputs)) if item.inputs else item
        fields_seen.update(value)
        cwd = value.get(cwd_field) if cwd_field else None
        if isinstance(cwd, os.PathLike) and not isinstance(given, Item):  # or `Item.of` would attach the folder
            given = {**value, cwd_field: (cwd := os.fspath(cwd))}
        item = Item.of(given)
        sources = find_sources(item.inputs or ())
        for field in input_fields:
            if value.get(field):
                sources += confined.inputs(_without_attached(value[field]))
        return replace(item, inputs=find_sources(sources) or None, cwd=confined.cwd(cwd) if cwd else item.cwd)

    count = 0
    for count, item in enumerate(each_item(items, with_attachments), 1):  # noqa: B007
        yield item
    if count and (missing := [field for field in named if field not in fields_seen]):
        raise InvalidInputError(f"no item has the field {missing[0]!r}; {suggest(missing[0], list(fields_seen))}")


def _without_attached(value: Any) -> Any:
    """Leaves out the Path and Input values, which `Item.of` has attached already."""
    if isinstance(value, Mapping):
        return {name: each for name, each in value.items() if not isinstance(each, os.PathLike | Input)}
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if not isinstance(each, os.PathLike | Input)]


# Any file that a user wrote


def _read_blocks(path: Path) -> Iterator[str]:
    """Yields the UTF-8 text of a file, or of standard input for `-`, unpacked if need be. Line endings become LF."""
    decoder, line = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True), 1
    with cast("io.BufferedReader", sys.stdin.buffer) if str(path) == "-" else path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MARK) else raw
        data = b"start"
        while data:
            try:
                text = decoder.decode(data := file.read(MIB), final=not data)
            except UnicodeDecodeError as error:
                line += error.object.count(b"\n", 0, error.start)
                raise InvalidInputError(f"{path}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
            line += text.partition("\0")[0].count("\n")
            if "\0" in text:
                raise InvalidInputError(
                    f"{path}, line {line}: it holds a NUL; remove that, or if this is not UTF-8, save it so"
                )
            if text:
                yield text


def read_data(path: Path) -> Any:
    """Reads a JSON or YAML file. Unlike in a role file, numbers are numbers: a schema needs them so."""
    import yaml  # every producer imports this module, and few read such a file

    from dispatcher.config.document import MAX_NESTING

    text = "".join(islice(_read_blocks(path), 1 + MAX_PROMPT_BYTES // MIB))
    if len(text.encode()) > MAX_PROMPT_BYTES:
        raise InvalidInputError(f"{path} is over the limit of {MAX_PROMPT_BYTES // MIB} MiB")
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text)
        depth = 0
        for event in yaml.parse(text, Loader=yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.AliasEvent) or depth > MAX_NESTING:  # either can make a small file very costly
                raise ValueError("YAML aliases and very deep nesting are not read; write the values out")
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InvalidInputError(
            f"{path}, line {line}: {error.problem}; put quotes around text that starts with a brace or holds a colon"
        ) from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InvalidInputError(f"cannot read {path}: {error}") from None
