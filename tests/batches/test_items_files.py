import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from dispatcher.batches import items
from dispatcher.batches.items import Format, find_files
from dispatcher.errors import InvalidInputError

FIXTURES = Path(__file__).parent / "fixtures"
ROWS = [{"id": "1", "text": "Zoë, 李"}, {"id": "2", "text": 'say "hi"'}]
ONE, TWO = '{"id": "1", "text": "Zoë, 李"}', r'{"id": "2", "text": "say \"hi\""}'
SAVED = {
    "clean.csv": 'id,text\n1,"Zoë, 李"\n2,"say ""hi"""\n',
    "excel.CSV": '\ufeffid;text;;\r\n1;Zoë, 李;;\r\n;;;\r\n2;"say ""hi""";;\r\n',
    "declared.csv": 'sep=;\nid;text\n1;Zoë, 李\n2;say "hi"',
    "typed.csv": '\nid , text\n\n1, "Zoë, 李"\n2, say "hi"\n\n',
    "joined.csv": 'id,text\r1,"Zoë, 李"\rid,text\r2,say "hi"\r',
    "tabs.tsv": 'id\ttext\n1\tZoë, 李\n2\tsay "hi"\n',
    "windows.jsonl": f"\ufeff{ONE}\r\n\r\n{TWO}",
    "pretty.ndjson": f"{ONE}\n{TWO}\n".replace("{", "{\n  "),
    "a list.json": f"\ufeff[{ONE},\r\n{TWO}]",
    "a list.jsonl": f"[{ONE},\n{TWO}]",
    "title.csv": 'Tickets,\nid,text\n1,"Zoë, 李"\n2,"say ""hi"""\n',
    "notes.csv": 'Tickets, March 2024\nExported by the help desk\n\nid;text\n1;Zoë, 李\n2;"say ""hi"""\n',
    "title.tsv": 'Tickets\nid\ttext\n1\tZoë, 李\n2\tsay "hi"\n',
    "excel.tsv": 'id\ttext\n1\t"Zoë, 李"\n2\t"say ""hi"""\n',
    "lines.json": f"{ONE}\n{TWO}\n",
}


def read_items(*arguments, **options):
    notes = []
    return SimpleNamespace(items=list(items.read_items(*arguments, **options, notes=notes)), notes=notes)


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_items_however_it_was_saved(tmp_path, name):
    assert read_items(saved(tmp_path, name, SAVED[name])).items == ROWS


def test_plain_lines_are_items_and_only_line_ends_divide_them(tmp_path):
    path = saved(tmp_path, "list", "\ufeffone, two \r\n\r\n 007\na\u2028b")
    assert read_items(path).items == ["one, two", "007", "a\u2028b"]


def test_a_cell_may_be_long_and_hold_line_breaks(tmp_path):
    long = "x" * 200_000
    assert read_items(saved(tmp_path, "a.csv", f'text\r\n"a;\r\n{long}"\r\n')).items == [{"text": f"a;\n{long}"}]


def test_a_format_that_is_given_beats_the_extension(tmp_path):
    assert read_items(saved(tmp_path, "a.csv", "a,b\nc"), Format.LINES).items == ["a,b", "c"]


def table(folder, name, content, **options):
    return [list(item.values()) for item in read_items(saved(folder, name, content), **options).items]


@pytest.mark.parametrize(
    ("name", "rows", "cells"),
    [
        ("a.csv", '1,"    return x\n"\n2,  y ', ["    return x\n", "  y "]),
        ("a.csv", '1,"Hello\nthanks, Bob"\n2,', ["Hello\nthanks, Bob", ""]),
        ("a.tsv", '1,"Great" is too kind', ['"Great" is too kind']),
        ("a.tsv", '1,"Yes"\n2,no', ['"Yes"', "no"]),
        ("a.tsv", '1,"It broke.\n2,I want a refund.', ['"It broke.', "I want a refund."]),
        ("a.tsv", '1,"two\nlines"\n2,no', ["two\nlines", "no"]),
    ],
)
def test_a_cell_stays_as_it_stands_in_the_file(tmp_path, name, rows, cells):
    content = f"id,text\n{rows}\n".replace(",", "\t" if name.endswith("tsv") else ",")
    assert [text for _, text in table(tmp_path, name, content)] == cells


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_two_stray_quotes_do_not_merge_rows(tmp_path, name, separator):
    content = 'id,text\n1,"It broke.\n2,I want a refund.\n3,Now."\n'.replace(",", separator)
    with pytest.raises(InvalidInputError, match=r"line 2: a quoted cell takes in 3 lines.*--quotes.*--no-quotes"):
        table(tmp_path, name, content)
    assert table(tmp_path, name, content, quotes=False) == [
        ["1", '"It broke.'],
        ["2", "I want a refund."],
        ["3", 'Now."'],
    ]
    assert len(table(tmp_path, name, content, quotes=True)) == 1


@pytest.mark.parametrize(
    "first", ["What is DNA?\tA molecule", "7\tseven", "T-1\tlate", "a@b.example\thi", "great\tpositive", "你好吗？\t好"]
)
def test_a_first_row_that_reads_like_data_is_refused_until_an_option_says_what_it_is(tmp_path, first):
    content = f"{first}\nT-22\tpositive\n"
    with pytest.raises(InvalidInputError, match=r"line 1: .* reads like data.*--no-header.*--header"):
        table(tmp_path, "a.tsv", content)
    assert table(tmp_path, "a.tsv", content, header=False) == [first.split("\t"), ["T-22", "positive"]]
    assert list(read_items(tmp_path / "a.tsv", header=True).items[0]) == first.split("\t")


def test_no_row_of_a_single_column_is_taken_for_a_header_or_a_title(tmp_path):
    assert table(tmp_path, "a.csv", "word\ncat\nword\n") == [["cat"], ["word"]]
    assert table(tmp_path, "a.csv", "comment\nslow; late\nbad; worse\n") == [["slow; late"], ["bad; worse"]]
    assert table(tmp_path, "a.csv", "tags\na;b\nc;d\n", header=True) == [["a;b"], ["c;d"]]


def test_the_notes_say_which_columns_were_found_and_what_was_passed_over(tmp_path):
    found = read_items(saved(tmp_path, "a.csv", "Tickets,\n\nid,size\n,kg\n1,5\nid,size\n2,6\nTotal,11\n"))
    assert [note.partition("a.csv: ")[2] for note in found.notes] == [
        "the header is on line 3; the title above it is skipped",
        "the header is repeated on 1 later line, skipped",
        "the columns are id, size",
        "line 4 reads like a row of units, and is an item like any other",
        "line 8 reads like a row of totals, and is an item like any other",
    ]


def test_a_spreadsheet_gives_text_and_needs_a_sheet_named_only_if_it_has_several():
    assert read_items(FIXTURES / "tickets.xlsx").items == [
        {"id": "1", "text": "Zoë, 李", "opened": "2024-03-01", "amount": "12.5", "paid": "TRUE"},
        {"id": "2", "text": '    say "hi"\nagain', "opened": "2024-03-02 09:30:00", "amount": "1234", "paid": "FALSE"},
        {"id": "3", "text": "007", "opened": "#N/A", "amount": "0.3", "paid": ""},
    ]
    with pytest.raises(InvalidInputError, match="the sheets 'March', 'April'; choose one with --sheet"):
        read_items(FIXTURES / "two-sheets.xlsx")
    assert read_items(FIXTURES / "two-sheets.xlsx", sheet="April").items == [{"id": "2", "text": "later"}]


BAD = {
    "prose.csv": ("comment\nHi, there\nYes, please\n", "line 2: column 2 ('there') has no name in line 1"),
    "one.csv": ("Tickets of March\n\ntext\nlate\n", "line 1: this may be a title"),
    "pasted.csv": ("```csv\nid,text\n1,a\n```\n", "line 1: this is a Markdown code fence"),
    "nul.csv": ("id,text\n1,a\0\n", "line 2: it holds a NUL"),
    "doubt.csv": ("tags\na;b\nc;d\n", "line 1: this may be a title, or the header of one column"),
    "latin.csv": ("id\n1\nZoë\n".encode("cp1252"), "line 3: this is not UTF-8"),
    "wide.txt": ("one".encode("utf-16-le"), "not UTF-8"),
    "unquoted.csv": ("id,text\n1,a\n2,a, b\n", "line 3: column 3 ('b') has no name"),
    "short.csv": ("id,text\n1,a\nthe end\n", "line 3: 1 of the 2 columns"),
    "twice.csv": ("id,id\n1,2\n", "two columns are named 'id'"),
    "open.csv": ('id,text\n1,"a\n2,b\n', "line 2: a double quote is out of place"),
    "header.csv": ("id,text\n", "no items below its header"),
    "cut.jsonl": ('{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: not valid JSON"),
    "words.jsonl": ("1 2\n", "line 1: more than one value"),
    "nan.jsonl": ('1\n{"a": NaN}', "line 2: NaN is not JSON"),
    "comma.json": ("[\n1,\n2,\n]", "line 4: not valid JSON"),
    "object.json": ('{"items": [1]}', "expected a JSON list"),
    "deep.json": ("[" * 100_000, "nested too deeply"),
    "book.xlsx": (b"PK", "as a spreadsheet"),
    "empty.txt": ("\n", "holds no items"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(InvalidInputError, match=f"{name}.*{re.escape(message)}"):
        read_items(saved(tmp_path, name, content))


def test_paths_globs_and_folders_give_each_file_once_and_never_the_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["[id].py", "my src/b.py", "my src/a.py", "my src/deep/c.md", "my src/.env", "my src/out.jsonl"]:
        saved(tmp_path, name, "x")
    found = find_files(["./[id].py", "**/*.py", "my src"], skip=[Path("my src/out.jsonl")])
    assert found == ["[id].py", "my src/a.py", "my src/b.py", "my src/deep/c.md"]
    with pytest.raises(InvalidInputError, match=r"no file matches \*\.rs"):
        find_files(["my src", "*.rs"])
