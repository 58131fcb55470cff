"""Reads what `dispatcher map` is given: files and globs, an items file, stages and schemas."""

import csv
import glob
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import yaml

from dispatcher.config.document import MAX_NESTING
from dispatcher.errors import InvalidInputError
from dispatcher.limits import MAX_INPUT_BYTES, MAX_ITEMS, MAX_PROMPT_BYTES, MIB

MAX_ITEMS_FILE_BYTES = 256 * MIB

_DELIMITERS = "\t;,|"  # on a tie, the one that is rarer inside a column's name comes first


class Format(StrEnum):
    JSONL = "jsonl"
    JSON = "json"
    CSV = "csv"
    LINES = "lines"


_SUFFIXES = {
    ".jsonl": Format.JSONL,
    ".ndjson": Format.JSONL,
    ".json": Format.JSON,
    ".csv": Format.CSV,
    ".tsv": Format.CSV,
}


def find_files(patterns: Sequence[str], skip: Iterable[Path] = ()) -> list[str]:
    """The files that these paths, folders and globs name, in order and once each. `skip` are the command's own."""
    seen = {os.path.realpath(path) for path in skip}
    files = []
    for pattern in patterns:
        pattern = os.path.expanduser(pattern)
        if os.path.isfile(pattern):
            matches = [pattern]
        else:
            wanted = os.path.join(glob.escape(pattern), "**") if os.path.isdir(pattern) else pattern
            matches = sorted(_at_most(filter(os.path.isfile, glob.iglob(wanted, recursive=True)), pattern))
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
    return _at_most(files, "the list of files")


def _read_text(path: Path, most: int) -> str:
    """A file that a user wrote, or standard input for `-`, with its line endings made plain."""
    with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
        data = file.read(most + 1)
    if len(data) > most:
        raise InvalidInputError(f"{path} is over the limit of {most // MIB} MiB; pass large text as files")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise InvalidInputError(f"{path}: this is not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_data(path: Path) -> Any:
    """The value in a JSON or YAML file. Unlike in a role file, numbers are numbers: a schema needs them so."""
    text = _read_text(path, MAX_PROMPT_BYTES)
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


def read_items(path: Path, form: Format | None = None) -> list[Any]:
    """The items of a file. Its extension tells its format; any other file has one item a line."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InvalidInputError(f"{path} is a spreadsheet; export it as CSV (UTF-8)")
    form = form or _SUFFIXES.get(path.suffix.lower(), Format.LINES)
    read = {Format.JSONL: _json_lines, Format.JSON: _json_list, Format.CSV: _table, Format.LINES: _lines}[form]
    try:
        items = _at_most(read(_read_text(path, MAX_ITEMS_FILE_BYTES)), str(path))
    except _BadLineError as error:
        raise InvalidInputError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
    if not items:
        raise InvalidInputError(f"{path} holds no items" + (" below its header row" if form is Format.CSV else ""))
    return items


class _BadLineError(Exception):
    """A line number, and what is wrong there."""


def _at_most(items: Iterable[Any], source: str) -> list[Any]:
    found = list(islice(items, MAX_ITEMS + 1))
    if len(found) > MAX_ITEMS:
        raise InvalidInputError(f"{source} has more than {MAX_ITEMS:,} items, the limit for one batch")
    return found


def _lines(text: str) -> Iterator[str]:
    return filter(None, (match[0].strip() for match in re.finditer(r"[^\n]+", text)))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON; write null")


def _json_values(text: str) -> Iterator[Any]:
    """One JSON value after another, so that records spread over several lines, as jq prints them, are read too."""
    decoder, visible = json.JSONDecoder(parse_constant=_refuse_constant), re.compile(r"[^\s\ufeff]")
    position = 0
    while match := visible.search(text, position):
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
            if position and text.find("\n", position, start) < 0:
                raise ValueError("more than one value; put each item on its own line, and text in double quotes")
        except json.JSONDecodeError as error:
            # A record that lacks its end is only noticed on the next line: name the one where it starts.
            line = error.lineno if text[start : start + 2] in ("[\n", "{\n") else text.count("\n", 0, start) + 1
            where = f"column {error.colno}" if line == error.lineno else f"line {error.lineno}"
            raise _BadLineError(line, f"not valid JSON ({error.msg.removesuffix(' at')} at {where})") from None
        except (ValueError, RecursionError) as error:
            reason = str(error) if isinstance(error, ValueError) else "the JSON is nested too deeply"
            raise _BadLineError(text.count("\n", 0, start) + 1, reason) from None
        position = end
        yield value


def _json_lines(text: str) -> Iterable[Any]:
    values = list(islice(_json_values(text), MAX_ITEMS + 1))
    if len(values) == 1 and isinstance(values[0], list):
        raise _BadLineError(1, "the file is one JSON list; pass --format json to take its elements as the items")
    return values


def _json_list(text: str) -> Iterable[Any]:
    values = list(islice(_json_values(text), MAX_ITEMS + 1))
    if len(values) != 1:
        return values  # JSON Lines under the other extension
    if not isinstance(values[0], list):
        raise _BadLineError(1, "expected a JSON list with one element for each item")
    return values[0]


def _table(text: str) -> Iterator[dict[str, str]]:
    rows = _rows(text)
    header_line, header = next(rows, (0, []))
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise _BadLineError(header_line, f"two columns are named {repeated!r}; the first row must name each once")
    width = max((column + 1 for column, name in enumerate(header) if name), default=0)
    for line, cells in rows:
        if len(cells) < width:
            raise _BadLineError(line, f"{len(cells)} of the {width} columns that line {header_line} names")
        # The first column may go unnamed: it is the row number that pandas and R write.
        for column, cell in enumerate(cells[1:], 1):
            if cell and not (column < width and header[column]):
                raise _BadLineError(
                    line,
                    f"column {column + 1} ({cell[:30]!r}) has no name in line {header_line}; the first row must "
                    "name the columns, and a cell that holds the separator needs double quotes",
                )
        if cells[:width] != header[:width]:  # files joined end to end repeat their header
            yield {name or "row": cell for name, cell in zip(header, cells, strict=False) if name or cell}


def _rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the number of its first line."""
    csv.field_size_limit(MAX_ITEMS_FILE_BYTES)
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to name the separator
        delimiter, text = declared[1], text[declared.end() - 1 :]
    else:
        unquoted = re.sub(r'"[^"]*"', "x", text[:MIB]).lstrip("\n ").partition("\n")[0]
        delimiter = max(_DELIMITERS, key=unquoted.count) if set(unquoted) & set(_DELIMITERS) else ","
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _BadLineError(line, f"a double quote is out of place ({error}); write one inside a cell twice") from None
