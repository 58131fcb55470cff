"""Validates a handler's arguments when they may be a table's cells: text that a person typed or a spreadsheet saved.

pydantic alone refuses some cells whose meaning is plain, such as an empty one, and misreads others, such as a
spreadsheet's day number for a date. `validate` tidies the first kind, and refuses the second.
"""

from __future__ import annotations

import datetime
import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, TypeVar

from pydantic import RootModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from dispatcher.batches.tables import POINT_OR_THOUSANDS
from dispatcher.support.text import LongNumber, read_json, write_json
from dispatcher.support.values import MASK, FieldError, Location, fields_of, input_path, is_secret

T = TypeVar("T")

_ROUNDS = 3  # a cell may be left out, and then be made null
_DATE_FORMATS = ("%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y")  # none has two readings
_NUMBERS = {  # the decimal mark -> the numbers that are written with it
    ".": re.compile(r"[+-]?(\d+|[1-9]\d{0,2}([, '’]\d{3})+)(\.\d+)?"),
    ",": re.compile(r"[+-]?(\d+|[1-9]\d{0,2}([. '’]\d{3})+)(,\d+)?"),
}
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?")
_DAY_OR_MONTH_FIRST = re.compile(r"\d\d?[./-]\d\d?[./-]\d\d")
_NOT_A_DATE = "is a number, not a date; write it as 2030-01-31, or format that column as dates"
_EPOCH = datetime.datetime(1970, 1, 1)
_DAY_SECONDS = 86_400

# Finds what `check_reading` looks for in JSON, apart from dates. Most prompts have none of it, and need no check.
MAY_BE_MISREAD = re.compile(r'\.\d{3}\s*"|\d[\d.]{16}|"\*{10}"')


def match_columns(row: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Renames each key that differs from one of `names` only in case, spaces or dashes: "Due Date" is due_date."""
    names = set(names)
    absent = {_folded(name): name for name in names - row.keys()}
    return {key if key in names else absent.pop(_folded(key), key): value for key, value in row.items()}


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


# Cells that pydantic refuses


def validate(adapter: TypeAdapter[T], text: str) -> tuple[T, str]:
    """Validates JSON, after tidying the cells that fail. Returns the value, and the JSON that gave it."""
    emptied: set[Location] = set()
    for _ in range(_ROUNDS):
        try:
            return adapter.validate_json(text), text
        except ValidationError as error:
            faults = error.errors()
            data = None if faults[0]["type"] == "json_invalid" else read_json(text)
            if not sum(_tidy(data, fault, emptied) for fault in faults):
                raise
            text = write_json(data, ensure_ascii=False)
    return adapter.validate_json(text), text


def _tidy(data: Any, fault: ErrorDetails, emptied: set[Location]) -> bool:
    """Rewrites the cell in `data` that a fault is about, and says whether it did. `emptied` has those left out."""
    if fault["type"].startswith("missing"):
        holder, key, location = _find(data, fault["loc"][:-1])
        if (*location, fault["loc"][-1]) not in emptied:
            return False
        (holder[key] if location else data)[fault["loc"][-1]] = None  # the cell is empty, and its field has no default
        return True
    holder, key, location = _find(data, fault["loc"])
    if not location or not isinstance(cell := holder[key], str) or cell != fault["input"]:
        return False
    if fault["type"] in ("unexpected_keyword_argument", "extra_forbidden") or fault["type"].startswith("string"):
        return False  # a field that takes text gets it as it stands
    if not cell.strip() and isinstance(holder, dict):
        del holder[key]
        emptied.add(location)
    else:
        holder[key] = _plain(cell.strip(), fault["type"]) or None
    return holder.get(key) != cell if isinstance(holder, dict) else holder[key] != cell


def _find(data: Any, at: Location) -> tuple[Any, Any, Location]:
    """Follows a fault's location, past the names of a union's choices. Returns the last container, key and location."""
    holder, location = None, list[Any]()
    for key in at:
        if key in (data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()):
            holder, data = data, data[key]
            location.append(key)
    return holder, location[-1] if location else None, tuple(location)


def _plain(cell: str, fault: str) -> str:
    """Returns a number or a date in the form that pydantic reads, if it has only one reading. Otherwise the cell."""
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    if fault in ("int_parsing", "float_parsing", "decimal_parsing"):
        marks = (mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text))
        readings = {re.sub(rf"[^\d{mark}-]", "", text).replace(",", ".") for mark in marks}
        return readings.pop() if len(readings) == 1 else cell
    day, time = re.fullmatch(r"(.*?)( \d\d:\d\d.*)?", text, re.DOTALL).groups("")  # type: ignore[union-attr]
    for form in _DATE_FORMATS if fault.startswith("date") else ():
        with suppress(ValueError):
            return f"{datetime.datetime.strptime(day, form).date()}{time}"
    return cell


def describe(fault: ErrorDetails) -> str:
    """Says what is wrong with a cell that `validate` could not tidy."""
    kind, cell = fault["type"], fault["input"]
    if cell is None and kind.endswith("_type"):
        return f"{fault['msg']}, and it is empty"
    if kind.startswith("date") and _NUMBER.fullmatch(str(cell)) and kind.endswith(("parsing", "inexact")):
        return f"{cell} {_NOT_A_DATE}"
    if kind.startswith("date") and kind.endswith("parsing"):
        why = "its day and month could be in either order" if _DAY_OR_MONTH_FIRST.match(str(cell)) else fault["msg"]
        return f"{why}; write a date as 2030-01-31, and a time after it as 09:30"
    if kind.endswith("parsing") and re.fullmatch(r"\W?\d{1,3},\d{3}", str(cell).strip()):
        return "its comma may mark thousands or decimals; write it as 1234 or as 1.234"
    return fault["msg"]


# Cells that pydantic misreads


def check_reading(given: Any, got: Any, location: Location, *, decimal_commas: bool) -> Any:
    """Raises FieldError if pydantic has misread a part of the JSON `given` as `got`.

    What a user's own validator has made of a cell passes, since it differs from pydantic's reading. pydantic rounds a
    long number on its way to a Decimal, so this returns `given` with each such number as text, which it reads whole.
    """
    parts: Iterable[tuple[Any, Any]] = ()  # keys of `given`, each with what was made of its value
    if isinstance(got, RootModel):
        return check_reading(given, got.root, location, decimal_commas=decimal_commas)
    if given == MASK and is_secret(got):  # as from `model_dump_json`, or from the output file of `map`
        raise FieldError(location, "this is the mask of a secret; send the secret itself")
    if isinstance(given, LongNumber) and isinstance(got, Decimal):
        return str(given)
    if isinstance(given, dict) and (fields := fields_of(type(got))):
        keys = {name: key for name in fields for key in (name, input_path(type(got), name)[0]) if key in given}
        parts = ((key, getattr(got, name, None)) for name, key in keys.items())
    elif isinstance(given, dict) and isinstance(got, Mapping):
        by_text = {str(key): each for key, each in got.items()}
        parts = ((key, by_text.get(key)) for key in given)
    elif isinstance(given, list) and isinstance(got, set | frozenset):
        kept = [each for each in got if isinstance(each, Decimal) or getattr(each, "year", None) == _EPOCH.year]
        parts = ((index, each) for each in kept[:1] for index in range(len(given)))
    elif isinstance(given, list) and isinstance(got, list | tuple):
        parts = zip(range(len(given)), got, strict=False)
    elif not isinstance(got, str) and (problem := _misreading(str(given).strip(), given, got, decimal_commas)):
        raise FieldError(location, problem)
    if not (made := dict(parts)):
        return given
    whole = given.copy()
    for key, each in made.items():
        whole[key] = check_reading(given[key], each, (*location, key), decimal_commas=decimal_commas)
    return whole


def _misreading(cell: str, given: Any, got: Any, decimal_commas: bool) -> str | None:
    if not _NUMBER.fullmatch(cell):
        return None
    number = Decimal(cell)
    if isinstance(got, datetime.time) and 0 <= 3600 * got.hour + 60 * got.minute + got.second - int(number) <= 1:
        return f"{cell} is a number, not a time; write it as 09:30"
    if isinstance(got, datetime.date) and _is_doubtful_unix_time(float(number), got):
        return f"{cell} {_NOT_A_DATE}"
    is_number = got == float(number) if isinstance(got, float) else isinstance(got, int | Decimal) and got == number
    in_doubt = is_number and isinstance(given, str) and POINT_OR_THOUSANDS.fullmatch(cell)
    if in_doubt and (decimal_commas or isinstance(got, int)):
        return f"the point in {cell} may mark thousands or decimals; write numbers with no mark for thousands"
    return None


def _is_doubtful_unix_time(number: float, got: datetime.date) -> bool:
    """Says whether `got` is the number read as Unix time, although it is not one of the years 2001 to 2096."""
    seconds = number / 1000 if abs(number) > 2e10 else number  # as pydantic tells milliseconds from seconds
    days = got.toordinal() - _EPOCH.toordinal()
    return abs(seconds / _DAY_SECONDS - days) < 2 and not 1e9 <= seconds < 4e9
