"""Reads items from a table: CSV, TSV or a spreadsheet.

`read_delimited` or `read_spreadsheet` gives the rows, and `table_items` finds the header and makes an item of each row
below it. Where a guess could lose or misread a row, they raise `BadLineError` and name the option that settles it.
No table is held in memory: what depends on all the rows is found by reading them once more.
"""

from __future__ import annotations

import csv
import datetime
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dispatcher.errors import InvalidInputError
from dispatcher.limits import MAX_INPUT_BYTES, MAX_SPREADSHEET_BYTES, MIB

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

MAX_TITLE_ROWS = 20
SAMPLED_ROWS = 60  # the header is judged by this many rows

_FIGURE = re.compile(r"[^\w]{0,3}\d[\d\W_TZ]*")  # a number, an amount, a date or a time
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_ADDRESS = re.compile(r"\S+@\S+\.\w+|\w+://\S+")
_SENTENCE = re.compile(r"(?:\S+\s+){4}\S.*|\S+\s.*[?!]|(?:\S+\s+){2}.*\.|.*[。？！]|.{65,}", re.DOTALL)
TOO_LONG = f"it is over {MAX_INPUT_BYTES // MIB} MiB, the limit for one item; pass large text as files"
_TITLE_OR_HEADER = "this may be a title, or the header of one column; delete it, or pass --header"


class Row(NamedTuple):
    """A row that is not empty."""

    line: int  # on which it starts
    cells: list[str]

    @property
    def filled(self) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if cell.strip()]

    @property
    def width(self) -> int:
        return self.filled[-1] + 1


class BadLineError(Exception):
    """A fault in an items file. Its arguments are the line number and the message."""


Rows = Callable[[], Iterator[Row]]  # reads a table from its start


def table_items(read: Rows, header: bool | None, notes: list[str]) -> Iterator[dict[str, str]]:
    """Yields one object for each row, and adds to `notes` how the table was understood.

    `header` says whether the table has a header row. With None, the rows are examined to find out.
    """
    if not (rows := list(islice(read(), MAX_TITLE_ROWS + 1 + SAMPLED_ROWS))):
        return
    if header is False:
        top, start = Row(rows[0].line, [f"column{number + 1}" for number in range(len(rows[0].cells))]), 0
    else:
        position = header_position(rows[:SAMPLED_ROWS], first_if_in_doubt=bool(header))
        top, start = rows[position], position + 1
        if not header:
            _refuse_data_as_header(top, rows[start:][:SAMPLED_ROWS])
        if position:
            notes.append(f"the header is on line {top.line}; the title above it is skipped")
    columns, repeats, last = _columns(top, islice(read(), start, None)), 0, top
    width = top.width
    for last in islice(read(), start, None):
        if len(last.cells) < width or len(last.cells) > len(columns):
            _check_cells(last, top, columns)
        if _repeats(last, top):
            repeats += 1
        else:
            yield {name: last.cells[column] for column, name in columns.items()}
    if repeats:
        notes.append(f"the header is repeated on {repeats:,} later {'line' if repeats == 1 else 'lines'}, skipped")
    if last is not top:
        notes.append(f"the columns are {', '.join(columns.values())}")
        for row, kind in _odd_rows(top, rows[start:], last):
            notes.append(f"line {row.line} reads like {kind}, and is an item like any other")


def _odd_rows(top: Row, body: Sequence[Row], last: Row) -> Iterator[tuple[Row, str]]:
    """Finds a row of units or of totals. Such a row stays an item, but the user who pays for it is told."""
    first = body[0]
    below = [row for row in body[1:SAMPLED_ROWS] if not _repeats(row, top)]
    if not first.cells[0].strip() and _heads_figures(first, below):
        yield first, "a row of units"
    if len(last.filled) > 1 and _TOTAL.fullmatch(last.cells[last.filled[0]].strip()):
        yield last, "a row of totals"


def header_position(rows: Sequence[Row], *, first_if_in_doubt: bool) -> int:
    """Returns the index of the header: the first row that names the columns and has only notes above it, or else 0."""
    for position, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        above, below = rows[:position], rows[position + 1 :]
        if not _names_most(row, below) or not all(_is_note(each, row, above[-1]) for each in above):
            continue
        # A spreadsheet pads its title rows with separators. If the rows above have none, the table may instead be
        # a single column whose cells contain the separator.
        if not above or any(len(each.cells) > 1 for each in above) or _heads_figures(row, below):
            return position
        if any(cell.startswith(" ") for cell in row.cells):  # prose, with a space after each comma
            return 0
        if row.line > above[-1].line + 1 or len(rows[0].cells[0].split()) > 1:
            return position
        if first_if_in_doubt:
            return 0
        raise BadLineError(rows[0].line, _TITLE_OR_HEADER)
    return 0


def _names_most(row: Row, below: Sequence[Row]) -> bool:
    """Says whether `row` has a name for every filled cell of most of the rows below."""
    named = {0, *row.filled}
    fitting = sum(len(each.cells) >= row.width and named.issuperset(each.filled) for each in below)
    return 2 * fitting > len(below)


def _is_note(row: Row, header: Row, last_above: Row) -> bool:
    """Says whether a row above the header has so few cells that it is a title or a note."""
    filled, names = len(row.filled), len(header.filled)
    set_apart = header.line > last_above.line + 1 or row.cells[row.filled[0]].strip().endswith(":")
    return 2 * filled <= names or (filled < names and set_apart)


def _heads_figures(row: Row, below: Sequence[Row]) -> bool:
    """Says whether `row` has a word above a column of figures, which marks it as a header."""
    return any(
        not _FIGURE.fullmatch(row.cells[column].strip()) and cells and all(map(_FIGURE.fullmatch, cells))
        for column in row.filled
        for cells in [_column(below, column, row)]
    )


def _column(rows: Sequence[Row], column: int, header: Row) -> list[str]:
    cells = (row.cells[column].strip() for row in rows if column < len(row.cells) and not _repeats(row, header))
    return [cell[:200] for cell in cells if cell]


def _repeats(row: Row, header: Row) -> bool:
    """Says whether `row` repeats the header, as in joined files. With one column, an equal row counts as an item."""
    return len(header.cells) > 1 and row.cells == header.cells


def _refuse_data_as_header(top: Row, below: Sequence[Row]) -> None:
    """Refuses a first row that reads like data, since an item that is taken for the header would be lost."""
    set_apart = len(below) > 1 and below[0].line > top.line + 1 and below[1].line == below[0].line + 1
    if top.width == 1 and set_apart and len(top.cells[0].split()) > 1:
        raise BadLineError(top.line, _TITLE_OR_HEADER)
    has_figures = _heads_figures(top, below)
    for column in top.filled:
        name, cells = top.cells[column].strip()[:200], _column(below, column, top)
        if (
            _FIGURE.fullmatch(name)
            or _ADDRESS.fullmatch(name)
            or (not has_figures and _SENTENCE.fullmatch(name))
            or (len(top.cells) > 1 and name in cells)
            or (any(map(str.isdigit, name)) and _shape(name) in map(_shape, cells))
        ):
            raise BadLineError(
                top.line,
                f"{name[:40]!r} reads like data, not like a column's name; "
                "pass --no-header if this row is an item, or --header if it names the columns",
            )


def _shape(cell: str) -> str:
    """Replaces each number by 9, so that ids such as T-17 and T-204 compare equal."""
    return re.sub(r"\d+", "9", cell)


def _columns(top: Row, body: Iterable[Row]) -> dict[int, str]:
    """Returns the name of each column that has one, by its position."""
    names = [name.strip() for name in top.cells]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BadLineError(top.line, f"two columns are named {repeated[0]!r}; the header must name each once")
    # The first column may go unnamed: it is the row number that pandas and R write.
    if not names[0] and any(row.cells[0].strip() for row in body):
        names[0] = "row" if "row" not in names else "row number"
    return {column: name for column, name in enumerate(names) if name}


def _check_cells(row: Row, top: Row, columns: dict[int, str]) -> None:
    line, cells = row
    if len(cells) < top.width:
        raise BadLineError(line, f"{len(cells)} of the {top.width} columns that line {top.line} has")
    if stray := [column for column in row.filled if column not in columns]:
        raise BadLineError(
            line,
            f"column {stray[0] + 1} ({cells[stray[0]].strip()[:30]!r}) has no name in line {top.line}; the header "
            "must name every column, and a cell that holds the separator needs double quotes",
        )


# Numbers

POINT_OR_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_WITH_DECIMAL_POINT = re.compile(r"[+-]?[\d,]*\.\d+")
_WITH_DECIMAL_COMMA = re.compile(r"[+-]?([\d ]+,(\d\d?|\d{4,})|\d{1,3}(\.\d{3})+(,\d+|\.\d{3}))")


def has_doubtful_points(items: Iterable[object]) -> bool:
    """Says whether a table writes 1,5 for 1.5, and has a column in which 1.234 may therefore be a whole number."""
    doubtful, with_points, has_commas = set[str](), set[str](), False
    for item in items:
        for column, cell in item.items() if isinstance(item, dict) else ():
            if isinstance(cell, str) and len(cell) < 40 and ("." in cell or "," in cell):
                if POINT_OR_THOUSANDS.fullmatch(cell := cell.strip()):
                    doubtful.add(column)
                elif _WITH_DECIMAL_POINT.fullmatch(cell):
                    with_points.add(column)
                elif _WITH_DECIMAL_COMMA.fullmatch(cell):
                    has_commas = True
    return has_commas and bool(doubtful - with_points)


# CSV and TSV

_SEPARATORS = "\t;,|"  # on a tie, the one that is rarer inside a cell comes first


def read_delimited(text: Iterable[str], *, tabs: bool, header: bool | None, quotes: bool | None) -> Rows:
    """Returns the rows of a CSV or TSV file, after working out its separator. `text` gives its blocks, repeatedly.

    `tabs` says that the file is named as TSV. `quotes` says whether double quotes enclose cells; None finds out.
    """
    csv.field_size_limit(MAX_INPUT_BYTES)
    head = next(iter(text), "")
    if declared := re.match(r'"?sep=(.)"?\n', head):  # Excel's way to name the separator
        separator, head = declared[1], head[declared.end() - 1 :]
    elif tabs and (header is False or any("\t" in block for block in text)):
        separator = "\t"
    else:
        separator = max(_SEPARATORS, key=lambda each: _rows_that_agree(head, each, header))
        if not _rows_that_agree(head, separator, header):
            separator = "\t" if tabs else ","
    spaced = separator != "\t" and _is_spaced(head, separator)

    def read(quotes: bool) -> Iterator[Row]:
        return _each_row(chain([head], islice(text, 1, None)), separator, quotes=quotes, strict=True, spaced=spaced)

    if quotes is None and any('"' in block for block in text):
        quotes = separator != "\t" or _is_quoted(read)
        return lambda: _unless_rows_merge(read(True), separator) if quotes else read(False)
    return partial(read, bool(quotes))


def each_line(blocks: Iterable[str]) -> Iterator[str]:
    """Yields the lines of a text that comes in blocks, each with its line break."""
    rest, count = "", 0
    for block in blocks:
        *whole, rest = (rest + block).split("\n")
        yield from (line + "\n" for line in whole)
        count += len(whole)
        if len(rest) > MAX_INPUT_BYTES:
            raise BadLineError(count + 1, TOO_LONG)
    if rest:
        yield rest


def _each_row(text: Iterable[str], separator: str, *, quotes: bool, strict: bool, spaced: bool) -> Iterator[Row]:
    reader = csv.reader(
        each_line(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadLineError(
            line,
            f"a double quote is out of place ({error}); write one inside a cell twice, "
            "or pass --no-quotes if all of this file's quotes are part of the text",
        ) from None


def _first_rows(head: str, separator: str) -> list[Row]:
    return list(islice(_each_row([head], separator, quotes=True, strict=False, spaced=False), SAMPLED_ROWS))


def _is_spaced(head: str, separator: str) -> bool:
    """Says whether the header is typed as "id, text". The space after each separator is then no part of any cell."""
    rows = _first_rows(head, separator)
    later = rows[header_position(rows, first_if_in_doubt=True)].cells[1:] if rows else []
    return bool(later) and all(cell.startswith(" ") for cell in later)


def _rows_that_agree(head: str, separator: str, header: bool | None) -> int:
    """Scores a separator: counts the first rows that it cuts into as many cells as the header. One column scores 0."""
    rows = _first_rows(head, separator)
    try:
        position = 0 if header is False else header_position(rows, first_if_in_doubt=bool(header))
    except BadLineError:
        return 1  # enough to be chosen over a single column, so that the doubt is reported
    width = len(rows[position].cells) if rows else 0
    return sum(len(row.cells) == width for row in rows) if width > 1 else 0


def _is_quoted(read: Callable[[bool], Iterator[Row]]) -> bool:
    """Reads a TSV both with and without quoting, and says whether the first reading fits.

    Spreadsheets and pandas quote a TSV's cells as in CSV. Most other programs write a cell's quotes as they are.
    """
    other_shape = any_bare = any_needed = False
    try:
        for number, (quoted, plain) in enumerate(zip_longest(read(True), read(False))):
            other_shape = other_shape or not (quoted and plain) or len(quoted.cells) != len(plain.cells)
            for cell, raw in () if other_shape else zip(quoted.cells, plain.cells, strict=True):
                # A program that quotes leaves no quote bare, and quotes either every name or the cells that need it.
                any_bare |= cell == raw and '"' in cell
                any_needed |= cell != raw and bool(number == 0 or re.search('[",;]', cell))
    except BadLineError:
        return False
    return other_shape or (any_needed and not any_bare)


def _unless_rows_merge(rows: Iterable[Row], separator: str) -> Iterator[Row]:
    """Refuses a cell of several lines, each of which would make a whole row: its quotes may be two stray ones."""
    for row in rows:
        lines = [line.split(separator) for line in separator.join(row.cells).split("\n") if line.strip()]
        are_rows = len(lines) > 1 and all(len(cells) == len(row.cells) for cells in lines)
        # Commas are common in prose, so there the lines must also start alike, as with 7 and 8 or with T-7 and T-8.
        if are_rows and (separator == "\t" or (len(row.cells) > 1 and len({_shape(each[0]) for each in lines}) == 1)):
            raise BadLineError(
                row.line,
                f"a quoted cell takes in {len(lines)} lines that each read as a row; pass --quotes if they are one "
                "cell, or --no-quotes if this file's quotes are part of the text",
            )
        yield row


# Spreadsheets

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_spreadsheet(path: Path, sheet: str | None) -> Rows:
    from python_calamine import CalamineError, CalamineWorkbook

    if not path.stat().st_size:
        return lambda: iter(())
    try:
        _refuse_huge(path)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            found = _choose_sheet(book, path, sheet)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InvalidInputError(f"cannot read {path} as a spreadsheet ({error}); save its table as CSV") from None

    def read() -> Iterator[Row]:
        cells = (list(map(_cell_text, row)) for row in (found.iter_rows(preserve_errors=True) if found else ()))
        return (Row(line, row) for line, row in enumerate(cells, 1) if any(map(str.strip, row)))

    return read


def _refuse_huge(path: Path) -> None:
    """Checks the unpacked size, since a spreadsheet is compressed and is read into memory whole."""
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_SPREADSHEET_BYTES:
        raise InvalidInputError(f"{path} unpacks to more than the limit of {MAX_SPREADSHEET_BYTES // MIB} MiB")


def _choose_sheet(book: CalamineWorkbook, path: Path, name: str | None) -> CalamineSheet | None:
    """Returns the named sheet, or else the only visible sheet that is not empty."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    if name is not None:
        if name not in book.sheet_names:
            raise InvalidInputError(f"{path} has no sheet {name!r}; it has {', '.join(map(repr, book.sheet_names))}")
        return book.get_sheet_by_name(name, load_merged_cells=False)
    shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    names = [each.name for each in book.sheets_metadata if (each.typ, each.visible) == shown]
    sheets = (book.get_sheet_by_name(each, load_merged_cells=False) for each in names)
    filled = list(islice((sheet for sheet in sheets if sheet.height), 2))
    if len(filled) > 1:
        raise InvalidInputError(f"{path} has the sheets {', '.join(map(repr, names))}; choose one with --sheet")
    return filled[0] if filled else None


def _cell_text(cell: object) -> str:
    """Writes a number with the 15 digits that a spreadsheet keeps, and a date in ISO form whatever its format."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell.is_integer() and abs(cell) < 1e18 else f"{cell:.15g}"
    if isinstance(cell, str | int | datetime.date | datetime.time | datetime.timedelta):
        return str(cell)
    return str(getattr(cell, "value", cell))  # an error, such as #N/A
